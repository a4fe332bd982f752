//! A keelq node.
//!
//! ```text
//! front door (any node)      parses and checks limits; a follower forwards to the leader
//!   -> service (leader)      prepares an op, or answers a read after a barrier
//!   -> sequencer             packs all waiting commands into one entry, and stamps cluster time
//!   -> openraft              replicates while the leader's own fsync runs
//!   -> engine (every node)   applies; its effects wake blocked dequeuers and the time manager
//! ```
//!
//! A front door only translates to and from the service. No queue rule lives in this crate.

mod clock;
mod compaction;
mod http;
mod leader;
mod leadership;
mod membership;
mod metrics;
mod node;
mod options;
mod peer;
mod seal;
mod server;
mod service;
mod socket;
mod sqs;
mod tls;
mod waiters;

pub use options::Options;
pub use server::{Error, run};
pub use tls::Tls;
pub use tokio_util::sync::CancellationToken;
