//! `keelq-chaos`: runs a real cluster through faults, or checks a history that another script recorded.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, bail};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Args, Parser, ValueEnum};
use keelq_chaos::check::{Verdict, check};
use keelq_chaos::cluster::built;
use keelq_chaos::faults::Fault;
use keelq_chaos::history::{self, Record};
use keelq_chaos::run::{Plan, run};
use keelq_chaos::timeline;
use keelq_client::api::Seconds;
use tokio::signal::unix::{SignalKind, signal};

/// Shows that keelq loses nothing that it has confirmed.
#[derive(Parser)]
#[command(name = "keelq-chaos", version)]
#[command(after_help = "Exit codes: 0 the history is sound, 1 it is not, 2 wrong usage or no verdict.")]
enum Command {
    /// Start a cluster on loopback, run clients and faults against it, and check what they saw
    #[command(after_help = "Example:\n  keelq-chaos run --seed 7 --duration 60s --faults kill,pause,isolate")]
    Run(Run),
    /// Check a history that was recorded earlier, or by another script
    #[command(after_help = "Example:\n  keelq-chaos check history.jsonl --timeline timeline.html")]
    Check {
        file: PathBuf,
        /// Also write its timeline here
        #[arg(long, value_name = "FILE")]
        timeline: Option<PathBuf>,
    },
}

#[derive(Args)]
struct Run {
    /// Decides the schedule of faults [default: random]
    #[arg(long)]
    seed: Option<u64>,
    /// How long faults go on; draining and checking follow
    #[arg(long, default_value = "60s")]
    duration: Seconds,
    /// Which faults, separated by commas [default: all]
    #[arg(long, value_enum, value_delimiter = ',')]
    faults: Vec<Fault>,
    /// How many voters
    #[arg(long, default_value = "3", value_parser = PossibleValuesParser::new(["3", "5"]).try_map(|it| it.parse::<usize>()))]
    nodes: usize,
    /// The binary to test [default: the keelq beside this program]
    #[arg(long, value_name = "PATH")]
    keelq: Option<PathBuf>,
    /// Where the history and the timeline go, and the logs of a failed run [default: chaos-runs/SEED]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
}

// Nodes are killed when the thread that started them ends, so all are started on this one.
#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let verdict = match Command::parse() {
        Command::Run(args) => interruptible(run_and_check(args)).await,
        Command::Check { file, timeline } => {
            history::read(&file).and_then(|records| judge(&file.display().to_string(), &records, timeline.as_deref()))
        }
    };
    match verdict {
        Ok(verdict) => ExitCode::from(u8::from(!verdict.is_sound())),
        Err(error) => {
            eprintln!("keelq-chaos: {error:#}");
            ExitCode::from(2)
        }
    }
}

async fn run_and_check(args: Run) -> Result<Verdict> {
    let seed = args.seed.unwrap_or_else(|| rand::random::<u32>().into());
    let faults = if args.faults.is_empty() { Fault::value_variants().to_vec() } else { args.faults };
    let keelq = args.keelq.map_or_else(|| built("keelq"), Ok)?;
    let out = args.out.unwrap_or_else(|| format!("chaos-runs/{seed}").into());
    fs::create_dir_all(&out).with_context(|| format!("cannot create {}", out.display()))?;
    let title = format!("seed {seed}, {} nodes, {:?}", args.nodes, args.duration.0);
    println!("run       {title}\nfiles     {}", out.display());
    let (records, cluster) = run(&Plan { keelq, nodes: args.nodes, seed, duration: args.duration.0, faults }).await?;
    history::write(&out.join("history.jsonl"), &records)?;
    let verdict = judge(&title, &records, Some(&out.join("timeline.html")))?;
    for (index, node) in cluster.nodes.iter().enumerate().filter(|_| !verdict.is_sound()) {
        fs::write(out.join(format!("{}.log", node.name)), cluster.log(index))?;
    }
    Ok(verdict)
}

fn judge(title: &str, records: &[Record], page: Option<&Path>) -> Result<Verdict> {
    let verdict = check(records)?;
    println!("{verdict}");
    if let Some(page) = page {
        let html = timeline::render(title, records, &verdict);
        fs::write(page, html).with_context(|| format!("cannot write {}", page.display()))?;
    }
    Ok(verdict)
}

/// Drops the work at a signal, which ends its nodes and unmounts their disks.
async fn interruptible<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let mut signals = Vec::new();
    for kind in [SignalKind::interrupt(), SignalKind::terminate(), SignalKind::hangup()] {
        let mut signal = signal(kind)?;
        signals.push(Box::pin(async move { signal.recv().await }));
    }
    tokio::select! {
        result = work => result,
        _ = futures_util::future::select_all(signals) => bail!("interrupted"),
    }
}
