//! How the cluster forms and looks after its list of members.
//!
//! A node's id is born with its data directory. One that has lost its disk is therefore a new node,
//! which has promised nothing: it joins as a learner, and once it has caught up it takes the place of
//! the member with its name.

mod belonging;
mod roster;

pub use belonging::belong;
pub use roster::{admit, hand_over, promote, remove};
