//! What a node tells Prometheus. Counters are kept as things happen, and gauges are read at each scrape.

use std::sync::atomic::AtomicU64;
use std::time::Duration;

use keelq_api::{self as api, Counts, Totals};
use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

use crate::leader::spare_bytes;
use crate::leadership::Leadership;
use crate::node::Node;
use crate::service::describe;

/// Only so many queues, the deepest, get series of their own.
const QUEUES: usize = 1_000;

type Total = fn(Totals) -> u64;
type Labels = Vec<(&'static str, String)>;

pub struct Metrics {
    pub elections: Counter,
    pub fsyncs: Histogram,
    pub commits: Histogram,
    calls: Family<Labels, Counter>,
}

impl Default for Metrics {
    fn default() -> Self {
        // From 0.1 ms to 13 s.
        let latencies = || Histogram::new(exponential_buckets(1e-4, 2.0, 18));
        Metrics { elections: Counter::default(), fsyncs: latencies(), commits: latencies(), calls: Family::default() }
    }
}

impl Metrics {
    /// Both must come from short, fixed lists.
    pub fn count_call(&self, route: String, code: &str) {
        self.calls.get_or_create(&vec![("route", route), ("code", code.to_owned())]).inc();
    }
}

/// The page, in OpenMetrics text. Only a leader is given queues, so that none is counted three times.
pub fn render(node: &Node, queues: Option<Vec<api::Queue>>) -> String {
    let (mut page, kept) = (Page(Registry::with_prefix("keelq")), &node.local.metrics);
    page.0.register("elections", "Times that this node has begun to lead", kept.elections.clone());
    page.0.register("fsync_seconds", "Writes of the log, with their fsync", kept.fsyncs.clone());
    page.0.register("commit_seconds", "From proposing a log entry until it is applied", kept.commits.clone());
    page.0.register("calls", "Calls that this node has answered itself, by route and code", kept.calls.clone());
    page.node(node);
    queues.into_iter().for_each(|queues| page.queues(queues));
    let mut text = String::new();
    // Writing to a string cannot fail.
    encode(&mut text, &page.0).ok();
    text
}

struct Page(Registry);

impl Page {
    fn node(&mut self, node: &Node) {
        let (status, progress, members) = (node.status(), node.progress(), describe(node).members);
        let is_leader = matches!(*node.leadership.borrow(), Leadership::Leading(_));
        let spare = spare_bytes(status.free_bytes, status.disk_bytes);
        for (name, help, value) in [
            ("is_leader", "Whether this node leads", f64::from(is_leader)),
            ("has_leader", "Whether this node is in touch with a leader", f64::from(status.leader.is_some())),
            ("term", "The Raft term", progress.vote.leader_id().term as f64),
            ("applied_index", "The last log entry that is applied here", status.applied.unwrap_or(0) as f64),
            ("disk_bytes", "The size of the data directory's file system", status.disk_bytes as f64),
            ("disk_free_bytes", "What is free on it", status.free_bytes as f64),
            ("disk_spare_bytes", "What may still be used before enqueues are refused", spare as f64),
            ("log_bytes", "The size of the log's files", node.log.size() as f64),
            ("state_bytes", "The size of the state's files", node.dir.state_bytes() as f64),
        ] {
            self.gauges(name, help, [(Vec::new(), value)]);
        }
        self.gauges("build_info", "The release", [(vec![("version", status.version)], 1.0)]);
        let members =
            members.iter().filter(|_| is_leader).map(|member| (vec![("member", member.name.clone())], member));
        let lags = members.clone().map(|(labels, member)| (labels, member.lag.unwrap_or(0) as f64));
        self.gauges("member_lag_entries", "Log entries that a member is not known to have", lags);
        let silence = |member: &api::Member| member.last_contact.map_or(f64::INFINITY, |time| time.0.as_secs_f64());
        self.gauges(
            "member_silence_seconds",
            "Since a member last answered",
            members.map(|(labels, it)| (labels, silence(it))),
        );
    }

    fn queues(&mut self, mut queues: Vec<api::Queue>) {
        self.gauges("queues", "How many queues there are", [(Vec::new(), queues.len() as f64)]);
        queues.sort_by_key(|it| {
            std::cmp::Reverse((depths(it.counts).iter().map(|(_, n)| n).sum::<u64>(), it.totals.enqueued))
        });
        queues.truncate(QUEUES);
        let labelled = queues.iter().map(|queue| (vec![("queue", queue.name.clone())], queue));
        let by_state = labelled.clone().flat_map(|(labels, queue)| {
            depths(queue.counts)
                .map(|(state, count)| ([&labels[..], &[("state", state.into())]].concat(), count as f64))
        });
        self.gauges("queue_messages", "Messages in a queue, by state", by_state);
        let age = |queue: &api::Queue| queue.oldest_ready_age.map_or(Duration::ZERO, |age| age.0).as_secs_f64();
        let ages = labelled.clone().map(|(labels, queue)| (labels, age(queue)));
        self.gauges("queue_oldest_ready_age_seconds", "The age of a queue's oldest ready message", ages);
        let totals: [(_, _, Total); 3] = [
            ("queue_enqueued", "Messages that have arrived in a queue", |totals| totals.enqueued),
            ("queue_consumed", "Messages that have been consumed", |totals| totals.consumed),
            ("queue_failed", "Deliveries that ended in a nack, a rollback or a lapse", |totals| totals.failed),
        ];
        for (name, help, total) in totals {
            let family = Family::<Labels, Counter>::default();
            for (labels, queue) in labelled.clone() {
                family.get_or_create(&labels).inc_by(total(queue.totals));
            }
            self.0.register(name, help, family);
        }
    }

    fn gauges(&mut self, name: &str, help: &str, values: impl IntoIterator<Item = (Labels, f64)>) {
        let family = Family::<Labels, Gauge<f64, AtomicU64>>::default();
        for (labels, value) in values {
            family.get_or_create(&labels).set(value);
        }
        self.0.register(name, help, family);
    }
}

fn depths(Counts { waiting, ready, held, processed, expired }: Counts) -> [(&'static str, u64); 5] {
    [("waiting", waiting), ("ready", ready), ("held", held), ("processed", processed), ("expired", expired)]
}
