//! The leases that a worker holds: kept alive together, and settled as their handlers decide.

use std::collections::HashMap;
use std::time::Duration;

use keelq_api::decode::clip;
use keelq_api::{Code, Delivery, NackAction, Settled, Shipment, limits};
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, mpsc, watch};
use tokio::time::{Instant, sleep};

use super::{Job, Verdict};
use crate::{Client, Result};

/// The refusals that say only that there is no room for now, which is not a message's fault.
const NO_ROOM: [Code; 4] = [Code::EnqueueDisabled, Code::TableFull, Code::DiskFull, Code::Overloaded];
const NO_ROOM_PAUSE: Duration = Duration::from_secs(1);

pub struct Leases {
    client: Client,
    pub length: Duration,
    /// By receipt.
    held: Mutex<HashMap<String, Held>>,
}

struct Held {
    until: watch::Sender<Instant>,
    /// The worker fetches no more than it has room for.
    _room: Option<OwnedSemaphorePermit>,
}

impl Leases {
    pub fn new(client: Client, length: Duration) -> Self {
        Leases { client, length, held: Mutex::default() }
    }

    /// Keeps messages leased until they are settled. They were taken at some time after they were `asked` for.
    pub async fn hold(&self, messages: Vec<Delivery>, asked: Instant, mut room: OwnedSemaphorePermit) -> Vec<Job> {
        let mut receipts = Vec::new();
        let hold = |delivery: Delivery| {
            let (receipt, (until, held_until)) =
                (delivery.receipt.clone().unwrap_or_default(), watch::channel(asked + self.length));
            self.held.lock().insert(receipt.clone(), Held { until, _room: room.split(1) });
            receipts.push(receipt);
            Job { delivery, held_until }
        };
        let jobs = messages.into_iter().map(hold).collect();
        // A long wait cannot be told from a failover, through which the leases ran.
        if asked.elapsed() > self.length / 3 {
            self.extend(receipts).await;
        }
        jobs
    }

    /// Extends all that is held, for ever.
    pub async fn keep(&self) {
        loop {
            sleep(self.length / 3).await;
            let receipts = Vec::from_iter(self.held.lock().keys().cloned());
            self.extend(receipts).await;
        }
    }

    async fn extend(&self, receipts: Vec<String>) {
        if receipts.is_empty() {
            return;
        }
        let sent = Instant::now();
        match self.client.extend(&receipts).lease(self.length).await {
            Ok(Settled { stale, .. }) => {
                self.prolong(&receipts, sent + self.length);
                self.prolong(&stale, sent);
            }
            Err(error) => tracing::warn!("cannot extend the leases: {error}"),
        }
    }

    fn prolong(&self, receipts: &[String], until: Instant) {
        let held = self.held.lock();
        receipts.iter().filter_map(|receipt| held.get(receipt)).for_each(|it| it.until.send_modify(|old| *old = until));
    }

    /// Acks in one call all that was done during the last, until nobody can send any more.
    pub async fn ack_all(&self, mut done: mpsc::UnboundedReceiver<String>) {
        let mut receipts = Vec::new();
        while done.recv_many(&mut receipts, limits::MESSAGES_PER_CALL).await > 0 {
            self.forget(&receipts, self.client.ack(&receipts).await);
            receipts.clear();
        }
    }

    /// Gives back all that is still held, spending no attempts.
    pub async fn release_all(&self) {
        let receipts = Vec::from_iter(self.held.lock().keys().cloned());
        if !receipts.is_empty() {
            self.forget(&receipts, self.client.nack(&receipts).action(NackAction::Release).await);
        }
    }

    /// Carries out a verdict, or nacks with the reason of a failure.
    pub async fn settle(
        &self,
        receipt: String,
        verdict: Result<Verdict, String>,
        done: &mpsc::UnboundedSender<String>,
    ) {
        let is_lost = self.held.lock().get(&receipt).is_none_or(|held| *held.until.borrow() <= Instant::now());
        let nack = self.client.nack([&receipt]);
        let result = match verdict {
            Ok(Verdict::Done) => return drop(done.send(receipt)),
            Ok(Verdict::PassOn(shipments)) => self.pass_on(&receipt, shipments).await,
            Ok(Verdict::Snooze(delay)) => nack.action(NackAction::Release).delay(delay).await,
            Ok(Verdict::Reject(reason)) => nack.action(NackAction::Reject).reason(brief(&reason)).await,
            // It gave up because the cluster was away, which is not the message's fault.
            Err(_) if is_lost => nack.action(NackAction::Release).await,
            Err(reason) => nack.reason(brief(&reason)).await,
        };
        self.forget(&[receipt], result);
    }

    async fn pass_on(&self, receipt: &str, shipments: Vec<Shipment>) -> Result<Settled> {
        let commit = self.client.commit().ack([receipt]);
        match shipments.into_iter().fold(commit, |commit, it| commit.enqueue(it.queue, it.messages)).await {
            Ok(_) => Ok(Settled::default()),
            Err(error) if error.code().is_some_and(|code| NO_ROOM.contains(&code)) => {
                tracing::warn!("a message cannot be passed on for now: {error}");
                // Held meanwhile, so that the worker does not run through the whole queue in vain.
                sleep(NO_ROOM_PAUSE).await;
                self.client.nack([receipt]).action(NackAction::Release).await
            }
            Err(error) if error.code().is_some_and(|code| code != Code::ReceiptStale) => {
                tracing::warn!("a message could not be passed on: {error}");
                self.client.nack([receipt]).reason(brief(&format!("it could not be passed on: {error}"))).await
            }
            Err(error) => Err(error),
        }
    }

    /// Whatever was not settled comes back when its lease ends.
    fn forget(&self, receipts: &[String], result: Result<Settled>) {
        match result {
            Ok(Settled { stale, .. }) if stale.is_empty() => {}
            Ok(Settled { stale, .. }) => tracing::warn!("{} leases were over before they were settled", stale.len()),
            Err(error) => tracing::warn!("{} messages may be delivered again: {error}", receipts.len()),
        }
        let mut held = self.held.lock();
        receipts.iter().for_each(|receipt| drop(held.remove(receipt)));
    }
}

fn brief(reason: &str) -> String {
    clip(reason, limits::TEXT_CHARS - 3)
}
