//! The faults of a run, drawn from its seed and from nothing that happens.

use std::time::Duration;

use rand::rngs::StdRng;
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{RngExt, SeedableRng};

use super::Fault;

/// Rounds without end. Each kind of fault opens one before any opens another.
pub struct Schedule {
    rng: StdRng,
    faults: Vec<Fault>,
    deck: Vec<Fault>,
}

/// Up to three faults, one on top of another. The cluster then recovers in full before the next round.
#[derive(Debug, PartialEq)]
pub struct Round {
    pub calm: Duration,
    pub strikes: Vec<Strike>,
}

/// One fault.
#[derive(Debug, PartialEq)]
pub struct Strike {
    pub fault: Fault,
    /// Its victim is the leader, if there is one.
    pub at_leader: bool,
    /// Seeds whatever else has to be chosen.
    pub dice: u64,
    /// How long until the next strike, or the end of the round.
    pub then: Duration,
}

impl Schedule {
    /// The same seed and faults give the same rounds.
    pub fn new(seed: u64, faults: &[Fault]) -> Self {
        Schedule { rng: StdRng::seed_from_u64(seed), faults: faults.to_vec(), deck: Vec::new() }
    }

    fn strike(&mut self, fault: Fault) -> Strike {
        // A node takes a moment to notice its clock.
        let millis = if fault == Fault::Clock { 2_500..4_000 } else { 100..2_500 };
        let then = Duration::from_millis(self.rng.random_range(millis));
        Strike { fault, at_leader: self.rng.random_bool(0.6), dice: self.rng.random(), then }
    }
}

impl Iterator for Schedule {
    type Item = Round;

    fn next(&mut self) -> Option<Round> {
        if self.deck.is_empty() {
            self.deck = self.faults.clone();
            self.deck.shuffle(&mut self.rng);
        }
        let mut chosen = vec![self.deck.pop()?];
        for _ in 0..self.rng.random_range(0..3) {
            let extra = self.faults.choose(&mut self.rng).copied();
            chosen.extend(extra.filter(|extra| chosen.iter().all(|fault| fault.goes_with(*extra))));
        }
        let strikes = chosen.into_iter().map(|fault| self.strike(fault)).collect();
        Some(Round { calm: Duration::from_millis(self.rng.random_range(200..1_200)), strikes })
    }
}

#[cfg(test)]
mod tests {
    use clap::ValueEnum;

    use super::*;

    #[test]
    fn a_seed_gives_one_schedule_that_has_every_fault_and_spares_a_majority() {
        let all = Fault::value_variants();
        let rounds = |seed| Vec::from_iter(Schedule::new(seed, all).take(20 * all.len()));
        assert_eq!(rounds(1), rounds(1));
        assert_ne!(rounds(1), rounds(2));
        let mut openers = Vec::from_iter(rounds(1)[..all.len()].iter().map(|round| round.strikes[0].fault));
        openers.sort();
        assert_eq!(openers, all);
        assert!(rounds(1).iter().all(|round| round.strikes.iter().filter(|it| it.fault.costs_a_voter()).count() < 2));
    }
}
