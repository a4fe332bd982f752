//! Which node to try next.

use std::sync::Arc;
use std::time::Duration;

use hyper::Uri;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::{Error, Result};

/// A leader's URL that has failed is not followed for this long: it may be one that only the nodes can reach.
const SHUNNED: Duration = Duration::from_secs(2);

pub struct Node {
    pub url: String,
    /// Locked through a probe, so that there is one at a time.
    pub probing: tokio::sync::Mutex<()>,
    health: Mutex<Health>,
}

#[derive(Default)]
struct Health {
    heard: Option<Instant>,
    failed: Option<Instant>,
}

impl Node {
    pub fn has_tls(&self) -> bool {
        self.url.starts_with("https:")
    }

    pub fn heard(&self) {
        self.health.lock().heard = Some(Instant::now());
    }

    pub fn was_heard_since(&self, instant: Instant) -> bool {
        self.health.lock().heard >= Some(instant)
    }

    pub fn has_failed_since(&self, instant: Instant) -> bool {
        self.health.lock().failed >= Some(instant)
    }
}

/// The nodes that were given, and those that replies have named as leaders. The first is the one to try.
pub struct Nodes(Mutex<Vec<Arc<Node>>>);

impl Nodes {
    pub fn new(urls: impl IntoIterator<Item = impl AsRef<str>>, needs_tls: bool) -> Result<Self> {
        let scheme = if needs_tls { "https" } else { "http" };
        let nodes: Vec<_> = urls.into_iter().map(|url| node(url.as_ref(), scheme)).collect::<Result<_>>()?;
        if let Some(plain) = nodes.iter().find(|node| needs_tls && !node.has_tls()) {
            return Err(Error::Invalid(format!("a TLS authority is given, but {} is not an https URL", plain.url)));
        }
        if nodes.is_empty() {
            return Err(Error::Invalid("give the URL of at least one node".into()));
        }
        Ok(Nodes(Mutex::new(nodes)))
    }

    pub fn current(&self) -> Arc<Node> {
        self.0.lock()[0].clone()
    }

    pub fn all(&self) -> Vec<Arc<Node>> {
        self.0.lock().clone()
    }

    /// Sends a node to the back, unless another call already has.
    pub fn failed(&self, node: &Arc<Node>) {
        node.health.lock().failed = Some(Instant::now());
        let mut nodes = self.0.lock();
        if Arc::ptr_eq(&nodes[0], node) {
            nodes.rotate_left(1);
        }
    }

    /// Brings the leader to the front, which saves each call a hop.
    pub fn follow(&self, url: &str) {
        let mut nodes = self.0.lock();
        let index = nodes.iter().position(|node| node.url == url).or_else(|| {
            // A token that was sent over TLS is never sent without.
            let is_alike = |new: &Arc<Node>| new.url == url && nodes.iter().all(|old| old.has_tls() == new.has_tls());
            let new = node(url, "http").ok().filter(is_alike)?;
            nodes.push(new);
            Some(nodes.len() - 1)
        });
        let is_shunned = |index: usize| nodes[index].health.lock().failed.is_some_and(|at| at.elapsed() < SHUNNED);
        if let Some(index) = index.filter(|&index| index > 0 && !is_shunned(index)) {
            nodes[..=index].rotate_right(1);
        }
    }
}

fn node(url: &str, scheme: &str) -> Result<Arc<Node>> {
    let given = url.trim().trim_end_matches('/');
    let url = if given.contains("://") { given.to_owned() } else { format!("{scheme}://{given}") };
    match url.parse::<Uri>() {
        Ok(uri)
            if matches!(url.split_once(':'), Some(("http" | "https", _)))
                && uri.host().is_some_and(|host| !host.is_empty()) =>
        {
            Ok(Arc::new(Node { url, probing: Default::default(), health: Mutex::default() }))
        }
        _ => Err(Error::Invalid(format!("{given:?} is not a node's URL, such as http://127.0.0.1:7420"))),
    }
}
