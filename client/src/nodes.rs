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

    fn is_at(&self, url: &str) -> bool {
        self.url == url.trim().trim_end_matches('/')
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

/// The nodes that were given, and the members that the last reply named. The first is the one to try.
pub struct Nodes {
    given: Vec<Arc<Node>>,
    known: Mutex<Vec<Arc<Node>>>,
}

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
        Ok(Nodes { given: nodes.clone(), known: Mutex::new(nodes) })
    }

    pub fn current(&self) -> Arc<Node> {
        self.known.lock()[0].clone()
    }

    pub fn all(&self) -> Vec<Arc<Node>> {
        self.known.lock().clone()
    }

    /// Sends a node to the back, unless another call already has.
    pub fn failed(&self, node: &Arc<Node>) {
        node.health.lock().failed = Some(Instant::now());
        let mut nodes = self.known.lock();
        if Arc::ptr_eq(&nodes[0], node) {
            nodes.rotate_left(1);
        }
    }

    /// Adds the members that are new, at the back, and forgets those that have left.
    pub fn learn(&self, members: &str) {
        let (mut nodes, urls) = (self.known.lock(), members.split(','));
        let is_given = |node: &Arc<Node>| self.given.iter().any(|given| Arc::ptr_eq(given, node));
        nodes.retain(|node| is_given(node) || urls.clone().any(|url| node.is_at(url)));
        for url in urls {
            if !nodes.iter().any(|node| node.is_at(url)) {
                // A token that was sent over TLS is never sent without.
                let is_alike = |new: &Arc<Node>| self.given.iter().all(|given| given.has_tls() == new.has_tls());
                nodes.extend(node(url, "http").ok().filter(|new| new.is_at(url)).filter(is_alike));
            }
        }
    }

    /// Brings the leader to the front, which saves each call a hop.
    pub fn follow(&self, url: &str) {
        let mut nodes = self.known.lock();
        let index = nodes.iter().position(|node| node.is_at(url));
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

#[cfg(test)]
mod tests {
    use super::*;

    fn urls(nodes: &Nodes) -> Vec<String> {
        nodes.all().iter().map(|node| node.url.clone()).collect()
    }

    #[test]
    fn members_come_and_go_and_what_was_given_stays() {
        let nodes = Nodes::new(["balancer"], false).unwrap();
        nodes.learn("http://a,http://b/,nonsense,");
        nodes.follow("http://b/");
        assert_eq!(urls(&nodes), ["http://b", "http://balancer", "http://a"]);
        nodes.learn("http://a, http://c");
        assert_eq!(urls(&nodes), ["http://balancer", "http://a", "http://c"]);
    }

    #[test]
    fn a_client_with_tls_learns_no_plain_url() {
        let nodes = Nodes::new(["https://a"], false).unwrap();
        nodes.learn("http://b,https://c");
        nodes.follow("http://b");
        assert_eq!(urls(&nodes), ["https://a", "https://c"]);
    }
}
