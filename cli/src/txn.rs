//! `keelq txn`.

use anyhow::Result;
use clap::Subcommand;
use keelq_client::api::{Paging, Seconds, Transaction, Transactions, Uuid};

use crate::context::Context;
use crate::output::{columns, or_dash};

#[derive(Subcommand)]
pub enum Command {
    /// Begin a transaction and print its id
    #[command(after_help = "\
Example:
  txn=$(keelq txn begin)
  keelq dequeue orders --txn $txn | keelq enqueue invoices --lines - --txn $txn
  keelq txn commit $txn")]
    Begin {
        /// It is rolled back this long after its last change [default: 60s]
        #[arg(long, value_name = "DURATION")]
        timeout: Option<Seconds>,
    },
    /// List the open transactions
    List,
    /// Start a transaction's timeout again
    Extend {
        txn: Uuid,
        /// A new length for it
        #[arg(long, value_name = "DURATION")]
        timeout: Option<Seconds>,
    },
    /// Make all of a transaction happen
    Commit { txn: Uuid },
    /// Undo all of a transaction
    Rollback { txn: Uuid },
}

pub async fn run(command: Command, context: &Context) -> Result<()> {
    let (client, output) = (context.client().await?, context.output);
    let ended = async |id| output.print(&client.transaction(id).info().await?, |txn| format!("{}\n", txn.state));
    match command {
        Command::Begin { timeout } => {
            let begun = context.keyed(client.begin_detached(timeout.map(|timeout| timeout.0))).await?;
            output.print(&begun, |begun| format!("{}\n", begun.txn))
        }
        Command::List => {
            let (mut paging, mut all) = (Paging::default(), Vec::new());
            loop {
                let page = client.transactions(&paging).await?;
                all.extend(page.transactions);
                paging.cursor = page.cursor;
                if paging.cursor.is_none() {
                    return output
                        .print(&Transactions { transactions: all, cursor: None }, |all| list(&all.transactions));
                }
            }
        }
        Command::Extend { txn, timeout } => {
            let extended = context.keyed(client.transaction(txn).extend(timeout.map(|timeout| timeout.0))).await?;
            output.print(&extended, |extended| list(std::slice::from_ref(extended)))
        }
        Command::Commit { txn } => {
            client.transaction(txn).commit().await?;
            ended(txn).await
        }
        Command::Rollback { txn } => {
            client.transaction(txn).rollback().await?;
            ended(txn).await
        }
    }
}

fn list(transactions: &[Transaction]) -> String {
    let row = |txn: &Transaction| {
        [
            txn.txn.to_string(),
            or_dash(txn.owner.as_ref()),
            or_dash(txn.entries),
            or_dash(txn.begin_time),
            or_dash(txn.deadline),
        ]
    };
    columns(["TXN", "OWNER", "ENTRIES", "BEGAN", "DEADLINE"], transactions.iter().map(row))
}
