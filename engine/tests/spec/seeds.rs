//! Seeds for the random tests, and the dice that they throw.

use std::time::{Duration, Instant};

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

/// Runs a test with the seeds below `runs`, unless `SEED` or `SOAK_SECONDS` says otherwise.
pub fn each(runs: u64, test: impl Fn(&mut Dice)) {
    let number = |name| std::env::var(name).ok().map(|text| text.parse::<u64>().expect(name));
    let run = |seed| {
        println!("SEED={seed}");
        test(&mut Dice::new(seed));
    };
    match (number("SEED"), number("SOAK_SECONDS")) {
        (Some(seed), _) => run(seed),
        (None, Some(seconds)) => {
            let end = Instant::now() + Duration::from_secs(seconds);
            while Instant::now() < end {
                run(rand::random());
            }
        }
        (None, None) => (0..runs).for_each(run),
    }
}

pub struct Dice(StdRng);

impl Dice {
    pub fn new(seed: u64) -> Self {
        Dice(StdRng::seed_from_u64(seed))
    }

    pub fn below(&mut self, limit: usize) -> usize {
        self.0.random_range(0..limit)
    }

    pub fn percent(&mut self, chance: usize) -> bool {
        self.below(100) < chance
    }

    pub fn pick<T: Clone>(&mut self, items: &[T]) -> T {
        items[self.below(items.len())].clone()
    }

    /// One of the items, `chance` times in a hundred.
    pub fn maybe<T: Clone>(&mut self, chance: usize, items: &[T]) -> Option<T> {
        (!items.is_empty() && self.percent(chance)).then(|| self.pick(items))
    }

    /// One of the last `few` items, if there are any.
    pub fn recent<T: Clone>(&mut self, few: usize, items: &[T]) -> Option<T> {
        self.maybe(100, &items[items.len().saturating_sub(few)..])
    }
}
