//! `keelq bench`: messages a second, enqueued, dequeued and acknowledged, through the public client.

use std::cell::{Cell, RefCell};
use std::time::Duration;

use anyhow::{Result, ensure};
use bytes::Bytes;
use clap::ValueEnum;
use futures_util::future::try_join_all;
use hdrhistogram::Histogram;
use keelq_client::api::{QueueOptions, Seconds, limits};
use keelq_client::{Client, Message, Queue, Uuid};
use serde::Serialize;
use tokio::time::{Instant, sleep};

use crate::context::Context;

/// Producers pause when they are this far ahead, so that the figure is not that of filling a queue.
const LEAD: u64 = 10_000;
/// The consumer's holding is split over this many fetch loops, so that one fetches while another acks.
const FETCHERS: usize = 2;
const DRAIN_PATIENCE: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
#[command(after_help = "Example:\n  keelq bench --workload bulk --duration 8s")]
pub struct Args {
    #[arg(long, value_enum, default_value = "bulk")]
    workload: Workload,
    #[arg(long, default_value = "8s")]
    duration: Seconds,
    /// The bytes of a payload
    #[arg(long, default_value_t = 256, value_parser = clap::value_parser!(u32).range(..=limits::DEFAULT_PAYLOAD_BYTES as i64))]
    size: u32,
}

#[derive(Clone, Copy, ValueEnum, Serialize)]
#[serde(rename_all = "snake_case")]
enum Workload {
    /// 1 producer, 1 message a call; consumers hold at most 10
    Serial,
    /// 64 producers, 1 message a call; consumers hold at most 500
    Crowd,
    /// 8 producers, 100 messages a call; consumers hold at most 1,000
    Bulk,
}

#[derive(Serialize)]
struct Report {
    workload: Workload,
    messages: u64,
    messages_per_second: f64,
    enqueue_p50_ms: f64,
    enqueue_p99_ms: f64,
}

/// A set of ids, as its size and a sum that any lost, doubled or foreign id changes.
#[derive(Clone, Copy, Default, PartialEq)]
struct Tally {
    count: u64,
    sum: u128,
}

fn tally(cell: &Cell<Tally>, ids: impl Iterator<Item = Uuid>) {
    let scramble = |id: Uuid| id.as_u128().rotate_left(64).wrapping_pow(3);
    cell.set(
        ids.fold(cell.get(), |Tally { count, sum }, id| Tally {
            count: count + 1,
            sum: sum.wrapping_add(scramble(id)),
        }),
    );
}

struct Run {
    client: Client,
    queue: Queue,
    payload: Bytes,
    end: Instant,
    sent: Cell<Tally>,
    acked: Cell<Tally>,
    /// Microseconds.
    latencies: RefCell<Histogram<u64>>,
}

pub async fn run(args: Args, context: &Context) -> Result<()> {
    let client = context.client().await?;
    let queue = client.queue(format!("bench-{:08x}", rand::random::<u32>()));
    queue.create(QueueOptions::default()).await?;
    let payload = (0..args.size).map(|_| rand::random::<u8>()).collect();
    let (sent, acked, latencies) = (Cell::default(), Cell::default(), Histogram::new(3)?.into());
    let run =
        Run { client, queue: queue.clone(), payload, end: Instant::now() + args.duration.0, sent, acked, latencies };
    let report = tokio::select! {
        report = run.measure(&args) => report,
        () = crate::serve::termination()? => Err(anyhow::anyhow!("interrupted")),
    };
    queue.delete().force().await?;
    context.output.print(
        &report?,
        |Report { messages_per_second: rate, enqueue_p50_ms: p50, enqueue_p99_ms: p99, .. }| {
            format!("{rate:.0} messages a second all the way through; enqueue p50 {p50:.2} ms, p99 {p99:.2} ms\n")
        },
    )
}

impl Run {
    async fn measure(&self, args: &Args) -> Result<Report> {
        let (producers, batch, holding) = match args.workload {
            Workload::Serial => (1, 1, 10),
            Workload::Crowd => (64, 1, 500),
            Workload::Bulk => (8, 100, 1_000),
        };
        let (began, consuming) =
            (Instant::now(), try_join_all((0..FETCHERS).map(|_| self.consume(holding / FETCHERS))));
        let producing = async {
            try_join_all((0..producers).map(|_| self.produce(batch))).await?;
            let rate = self.acked.get().count as f64 / began.elapsed().as_secs_f64();
            while self.acked.get().count < self.sent.get().count && self.end.elapsed() < DRAIN_PATIENCE {
                sleep(Duration::from_millis(5)).await;
            }
            anyhow::Ok(rate)
        };
        let messages_per_second = tokio::select! {
            rate = producing => rate?,
            Err(error) = consuming => return Err(error),
        };
        let (sent, acked, left) = (self.sent.get(), self.acked.get(), self.queue.info().await?.counts);
        let is_sound = sent == acked && left == Default::default();
        ensure!(is_sound, "what came out ({} messages) is not what went in ({})", acked.count, sent.count);
        let [enqueue_p50_ms, enqueue_p99_ms] =
            [0.5, 0.99].map(|q| self.latencies.borrow().value_at_quantile(q) as f64 / 1e3);
        Ok(Report {
            workload: args.workload,
            messages: sent.count,
            messages_per_second,
            enqueue_p50_ms,
            enqueue_p99_ms,
        })
    }

    async fn produce(&self, batch: usize) -> Result<()> {
        while Instant::now() < self.end {
            if self.sent.get().count > self.acked.get().count + LEAD {
                sleep(Duration::from_millis(1)).await;
                continue;
            }
            let began = Instant::now();
            let reply = self.queue.enqueue_all(vec![Message::bytes(self.payload.clone()); batch]).await?;
            self.latencies.borrow_mut().record(began.elapsed().as_micros() as u64)?;
            tally(&self.sent, reply.ids.into_iter());
        }
        Ok(())
    }

    async fn consume(&self, max: usize) -> Result<()> {
        loop {
            let mut messages = self.queue.dequeue().max(max).await?.messages;
            ensure!(messages.iter().all(|message| *message.bytes() == self.payload), "a payload came back changed");
            let settled = self.client.ack(messages.iter_mut().filter_map(|message| message.receipt.take())).await?;
            ensure!(settled.stale.is_empty(), "a lease ran out before its ack");
            tally(&self.acked, messages.iter().map(|message| message.id));
        }
    }
}
