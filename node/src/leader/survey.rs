//! What the leader knows of its members: whether they answer, their clocks and their free space.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicI64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use keelq_api::{Code, Problem};
use keelq_raft_store::NodeId;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, interval, timeout};

use crate::leadership::SILENCE;
use crate::node::Node;
use crate::peer::{Link, Status};

const INTERVAL: Duration = Duration::from_millis(250);
/// How long a new leader that has a majority's clocks waits for the rest.
const STRAGGLERS: Duration = Duration::from_millis(20);
/// A payload is on disk in the log, in the state, and once more while it is being compacted.
const COPIES: i64 = 3;

#[derive(Default)]
pub struct Survey {
    reports: Mutex<BTreeMap<NodeId, Report>>,
    /// The members that have answered, or failed to, at least once.
    asked: Mutex<BTreeMap<NodeId, bool>>,
    news: Notify,
    /// What enqueues may still take before the next reports.
    allowance: AtomicI64,
}

#[derive(Clone)]
pub struct Report {
    pub status: Status,
    pub at: Instant,
}

/// The free space beyond what is kept so that a backlog can still be drained. It may be negative.
pub fn spare_bytes(free: u64, size: u64) -> i64 {
    let reserve = (size / 20).clamp(384 << 20, 4 << 30).min(size / 2);
    free as i64 - reserve as i64
}

impl Survey {
    /// A member's last report, however old.
    pub fn last(&self, id: NodeId) -> Option<Report> {
        self.reports.lock().get(&id).cloned()
    }

    /// A member's last report, if it is in touch.
    pub fn fresh(&self, id: NodeId) -> Option<Report> {
        self.last(id).filter(|report| report.at.elapsed() < SILENCE)
    }

    /// Takes disk space for an enqueue, unless a voter is short of it.
    pub fn allow(&self, bytes: usize) -> Result<(), Problem> {
        let take = |left: i64| Some(left - bytes as i64 * COPIES).filter(|left| *left >= 0);
        self.allowance.fetch_update(Relaxed, Relaxed, take).map(drop).map_err(|_| {
            Code::DiskFull
                .because("a node is short of disk space, so enqueues are refused; drain or purge, or add space")
        })
    }

    /// Waits for enough clocks to set cluster time by.
    pub async fn first_round(&self, node: &Node) {
        let voters: Vec<_> = node.roles().membership_config.voter_ids().collect();
        let until = async |is_enough: &(dyn Fn(&BTreeMap<NodeId, bool>) -> bool + Sync)| loop {
            let news = self.news.notified();
            if is_enough(&self.asked.lock()) {
                break;
            }
            news.await;
        };
        until(&|asked| voters.iter().filter(|id| asked.get(id) == Some(&true)).count() > voters.len() / 2).await;
        timeout(STRAGGLERS, until(&|asked| voters.iter().all(|id| asked.contains_key(id)))).await.ok();
        self.steer(node, true);
    }

    /// Asks each member for its status, again and again. A silent one does not hold up the others.
    pub async fn run(&self, node: &Node) {
        let (mut rounds, mut asking) = (interval(INTERVAL), FuturesUnordered::new());
        rounds.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        // A member that is being asked has no entry with a value.
        let mut links = BTreeMap::<NodeId, Option<Option<Link>>>::new();
        loop {
            tokio::select! {
                _ = rounds.tick() => {
                    self.note(node.id, Some(node.status()));
                    self.steer(node, false);
                    let members = node.roles().membership_config;
                    links.retain(|id, _| members.get_node(id).is_some());
                    for (&id, member) in members.nodes().filter(|(id, _)| **id != node.id) {
                        let Some(mut link) = links.entry(id).or_insert(Some(None)).take() else { continue };
                        let address = member.address.clone();
                        asking.push(async move { (id, node.dialer.status(id, &address, &mut link).await.ok(), link) });
                    }
                }
                Some((id, status, link)) = asking.next() => {
                    links.insert(id, Some(link));
                    self.note(id, status);
                }
            }
        }
    }

    fn note(&self, id: NodeId, status: Option<Status>) {
        self.asked.lock().insert(id, status.is_some());
        self.reports.lock().extend(status.map(|status| (id, Report { status, at: Instant::now() })));
        self.news.notify_waiters();
    }

    fn steer(&self, node: &Node, is_first: bool) {
        let voters: Vec<_> = node.roles().membership_config.voter_ids().collect();
        let reports: Vec<_> = voters.iter().filter_map(|&id| self.fresh(id)).collect();
        let spare = reports.iter().map(|report| spare_bytes(report.status.free_bytes, report.status.disk_bytes));
        self.allowance.store(spare.min().unwrap_or(0), Relaxed);
        // A cluster of one has no second opinion, so it believes its wall clock only at the start.
        if is_first || voters.len() > 1 {
            let walls = reports.iter().map(|report| report.status.wall + report.at.elapsed().into());
            node.local.clock.steer(voters.len(), walls.collect());
        }
    }
}
