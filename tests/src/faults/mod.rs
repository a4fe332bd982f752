//! What is done to a cluster, and when.

mod nemesis;
mod schedule;

use std::fmt;

use clap::ValueEnum;

pub use nemesis::{Nemesis, flip_bit};
pub use schedule::{Round, Schedule, Strike};

/// A kind of fault.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
pub enum Fault {
    /// SIGKILL to one node
    Kill,
    /// SIGKILL to every node
    KillAll,
    /// SIGTERM to one node
    Stop,
    /// SIGSTOP to one node
    Pause,
    /// One node is cut off from the rest
    Isolate,
    /// One node cannot send, or cannot receive
    OneWay,
    /// Two nodes cannot reach each other, but both reach the rest
    Partial,
    /// One node's links are delayed
    Slow,
    /// One node's wall clock jumps by up to a day
    Clock,
    /// One node loses all its files
    Wipe,
    /// A bit flips in one node's files
    Flip,
    /// A member is added or removed
    Members,
    /// One node or all lose power, and what they had not fsynced (needs root)
    Power,
    /// One node's disk fills up (needs root)
    DiskFull,
}

impl Fault {
    /// It costs a node its vote for a while. Two of them at once could cost the cluster its majority for good.
    fn costs_a_voter(self) -> bool {
        matches!(self, Fault::Wipe | Fault::Flip | Fault::Members)
    }

    /// Whether the two may be in force together.
    fn goes_with(self, other: Fault) -> bool {
        // With one clock wrong and a right one away, a restarted cluster has no majority to set its time by.
        let confuses_time = |a: Fault, b: Fault| a == Fault::Clock && matches!(b, Fault::KillAll | Fault::Power);
        let costs_two_voters = self.costs_a_voter() && other.costs_a_voter();
        self != other && !costs_two_voters && !confuses_time(self, other) && !confuses_time(other, self)
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.to_possible_value().map_or(Ok(()), |value| f.pad(value.get_name()))
    }
}
