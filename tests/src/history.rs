//! What clients did and saw, and what was done to the cluster meanwhile: one JSON object a line.
//!
//! The manual's page on chaos describes the format, so that other scripts can write it.

use std::fs::File;
use std::io::{BufRead, BufReader, BufWriter, Write};
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

/// Seconds, on one monotonic clock for the whole history.
pub type Time = f64;

/// One line of a history.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Record {
    pub start: Time,
    pub end: Time,
    pub outcome: Outcome,
    #[serde(flatten)]
    pub event: Event,
}

/// What a caller knows of its call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    /// It did not happen, and never will.
    Refused,
    /// It may have happened, or may yet.
    Unknown,
    /// It happened between its start and its end.
    Confirmed,
}

/// A call, or something else that is worth noting.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "snake_case", deny_unknown_fields)]
pub enum Event {
    Enqueue {
        queue: String,
        messages: Vec<Sent>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        txn: Option<String>,
    },
    Dequeue(Dequeue),
    Ack(Settle),
    Nack(Settle),
    Commit {
        txn: String,
    },
    Rollback {
        txn: String,
    },
    /// A look for one message, in any state.
    Read {
        queue: String,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        consumer: Option<String>,
        value: String,
        found: bool,
    },
    /// Each member's hash of its state at one log index.
    Verify {
        hashes: Vec<String>,
    },
    /// It lasted from its start to its end. A refused one was skipped.
    Fault {
        name: String,
        #[serde(default)]
        detail: String,
    },
    /// From its start, this node led, or none did.
    Leader {
        name: Option<String>,
    },
    /// A node ended, or the cluster did not recover, for no reason that a fault gives.
    Failure {
        detail: String,
    },
}

/// A message going in.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Sent {
    /// What tells it from every other message of its queue.
    pub value: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub key: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub delay: Option<Time>,
    /// Who is to get it, on a queue with several consumers.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub consumers: Vec<String>,
    /// The id that the enqueue's reply gave it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub id: Option<String>,
}

/// A dequeue that removes, and would take any message.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Dequeue {
    pub queue: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub consumer: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub txn: Option<String>,
    /// The messages are consumed by this call.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub immediate: bool,
    /// The lease, or the transaction's timeout.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lease: Option<Time>,
    /// How many it may have taken, if its outcome is unknown: 1, unless given.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub max: Option<usize>,
    #[serde(default)]
    pub messages: Vec<Got>,
}

/// A message coming out.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Got {
    pub value: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub receipt: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub id: Option<String>,
    /// As the reply gave it. 1 shows that nobody can have held the message before.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub deliveries: Option<u32>,
}

/// An ack or a nack.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Settle {
    pub receipts: Vec<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub stale: Vec<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub txn: Option<String>,
}

impl Event {
    /// Whether a client of the queues made it.
    pub fn is_call(&self) -> bool {
        !matches!(self, Event::Verify { .. } | Event::Fault { .. } | Event::Leader { .. } | Event::Failure { .. })
    }
}

/// Collects records from many tasks.
#[derive(Clone)]
pub struct Recorder {
    began: Instant,
    records: Arc<Mutex<Vec<Record>>>,
}

impl Default for Recorder {
    fn default() -> Self {
        Recorder { began: Instant::now(), records: Arc::default() }
    }
}

impl Recorder {
    /// The time to give as the start of what is about to be done.
    pub fn now(&self) -> Time {
        self.began.elapsed().as_micros() as f64 / 1e6
    }

    /// Notes something that ends now.
    pub fn record(&self, start: Time, outcome: Outcome, event: Event) {
        let record = Record { start, end: self.now(), outcome, event };
        self.records.lock().push(record);
    }

    /// Notes something that has no length.
    pub fn note(&self, event: Event) {
        self.record(self.now(), Outcome::Confirmed, event);
    }

    /// All that has been recorded, in the order in which it ended.
    pub fn take(&self) -> Vec<Record> {
        std::mem::take(&mut self.records.lock())
    }
}

/// Reads a history. Blank lines and a byte order mark are passed over.
pub fn read(path: &Path) -> Result<Vec<Record>> {
    let file = File::open(path).with_context(|| format!("cannot read {}", path.display()))?;
    let mut records = Vec::new();
    for (index, line) in BufReader::new(file).lines().enumerate() {
        let place = || format!("{}, line {}", path.display(), index + 1);
        let line = line.with_context(|| format!("{}: it must be UTF-8", place()))?;
        let line = line.trim_start_matches('\u{feff}').trim();
        if !line.is_empty() {
            let record: Record = serde_json::from_str(line).with_context(place)?;
            ensure!(record.start <= record.end, "{}: it ends before it starts", place());
            records.push(record);
        }
    }
    Ok(records)
}

/// Writes a history.
pub fn write(path: &Path, records: &[Record]) -> Result<()> {
    let mut file = BufWriter::new(File::create(path).with_context(|| format!("cannot write {}", path.display()))?);
    for record in records {
        serde_json::to_writer(&mut file, record)?;
        file.write_all(b"\n")?;
    }
    Ok(file.flush()?)
}
