//! The daemon under more than a node should ever bring. `make stress` runs these at their full size.

mod churn;
mod crowds;
mod kills;

use libtest_mimic::Trial;

pub fn cases() -> Vec<Trial> {
    [churn::cases(), crowds::cases(), kills::cases()].into_iter().flatten().collect()
}

/// `make stress` sets this to its seed.
fn full_size() -> Option<u64> {
    std::env::var("STRESS_SEED").ok().map(|seed| seed.parse().expect("the seed is a whole number"))
}

fn size(quick: usize, full: usize) -> usize {
    full_size().map_or(quick, |_| full)
}

fn random() -> fastrand::Rng {
    fastrand::Rng::with_seed(full_size().unwrap_or(1))
}
