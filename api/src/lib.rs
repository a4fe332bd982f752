//! What travels between a keelq client and a node: requests, replies, error codes and limits.
//!
//! Every name here is part of the HTTP API and is kept for good. Requests refuse unknown fields, so
//! that a typo is an error. Replies accept them, so that an old client can read a newer node.

mod calls;
mod catalog;
mod cluster;
pub mod decode;
mod error;
pub mod limits;
mod message;
mod name;
mod time;
mod words;

pub use calls::*;
pub use catalog::*;
pub use cluster::*;
pub use error::{Code, Problem};
pub use message::*;
pub use name::{Consumer, Name};
pub use time::{Seconds, Timestamp, Wait};
pub use uuid::Uuid;
pub use words::*;

/// The request header that makes a write safe to repeat.
pub const IDEMPOTENCY_KEY_HEADER: &str = "idempotency-key";

/// The reply header that holds the leader's URL.
pub const LEADER_HEADER: &str = "keelq-leader";
