//! `keelq subscriber`.

use anyhow::Result;
use clap::Subcommand;
use keelq_client::api::{Paging, Subscriber, SubscriberOptions, Subscribers, Uuid};

use crate::context::{Context, InTxn};
use crate::output::{columns, or_dash};

#[derive(Subcommand)]
pub enum Command {
    /// Add a subscriber, or replace its rule and keep its messages
    #[command(after_help = "Example:\n  keelq subscriber add events billing --rule \"payload.total > 100\"")]
    Add {
        queue: String,
        name: String,
        /// A condition that a message must meet to reach it
        #[arg(long)]
        rule: Option<String>,
        /// Kept and shown, as in AQ
        #[arg(long)]
        address: Option<String>,
        /// Kept and shown, as in AQ
        #[arg(long)]
        protocol: Option<i64>,
        /// Commit this transaction together with the change
        #[arg(long)]
        txn: Option<Uuid>,
    },
    /// List a queue's subscribers, with their counts
    List { queue: String },
    /// Remove a subscriber and its messages
    Remove {
        queue: String,
        name: String,
        /// Commit this transaction together with the change
        #[arg(long)]
        txn: Option<Uuid>,
    },
}

pub async fn run(command: Command, context: &Context) -> Result<()> {
    let client = context.client().await?;
    match command {
        Command::Add { queue, name, rule, address, protocol, txn } => {
            let change = client.queue(queue).subscribe(&name, SubscriberOptions { address, protocol, rule });
            context.change(&client, InTxn::committing(txn), change, |added| list(std::slice::from_ref(added))).await
        }
        Command::List { queue } => {
            let (mut paging, mut all) = (Paging::default(), Vec::new());
            loop {
                let page = client.queue(&queue).subscribers(&paging).await?;
                all.extend(page.subscribers);
                paging.cursor = page.cursor;
                if paging.cursor.is_none() {
                    return context
                        .output
                        .print(&Subscribers { subscribers: all, cursor: None }, |all| list(&all.subscribers));
                }
            }
        }
        Command::Remove { queue, name, txn } => {
            let change = client.queue(queue).unsubscribe(&name);
            context.change(&client, InTxn::committing(txn), change, |_| format!("removed subscriber {name}\n")).await
        }
    }
}

fn list(subscribers: &[Subscriber]) -> String {
    let row = |Subscriber { name, address, rule, counts, .. }: &Subscriber| {
        let [waiting, ready, held] = [counts.waiting, counts.ready, counts.held].map(|count| count.to_string());
        [name.clone(), waiting, ready, held, or_dash(address.as_ref()), or_dash(rule.as_ref())]
    };
    columns(["NAME", "WAITING", "READY", "HELD", "ADDRESS", "RULE"], subscribers.iter().map(row))
}
