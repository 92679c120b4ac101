//! Shares out the CPU time for looking at the processes that register without a descriptor.
//!
//! A user may take as much of a burst as is then still free. So one user gets at most half, and cannot crowd out another.

use std::collections::HashMap;
use std::time::{Duration, Instant};

/// The CPU time that all users may take before a pause.
const BURST: Duration = Duration::from_secs(1);
/// The next burst begins after this many times the CPU time of the last, so the looks take at most 0.5% of a core.
const BACKOFF_FACTOR: u32 = 200;

#[derive(Default)]
pub(super) struct LookBudget {
    /// The CPU time of this burst, by user.
    spent: HashMap<u32, Duration>,
    ends: Option<Instant>,
}

impl LookBudget {
    /// Whether earlier looks still count.
    pub fn is_in_use(&self, now: Instant) -> bool {
        self.ends.is_some_and(|end| now < end)
    }

    pub fn allows(&self, uid: u32, now: Instant) -> bool {
        let own = self.spent.get(&uid).copied().unwrap_or_default();
        !self.is_in_use(now) || own < BURST.saturating_sub(self.spent.values().sum())
    }

    pub fn spend(&mut self, uid: u32, cpu: Duration, now: Instant) {
        if !self.is_in_use(now) {
            *self = Self::default();
        }
        *self.spent.entry(uid).or_default() += cpu;
        *self.ends.get_or_insert(now) += cpu * BACKOFF_FACTOR;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_user_waits_in_proportion_to_the_time_taken() {
        let (mut budget, start) = (LookBudget::default(), Instant::now());
        budget.spend(1, BURST * 2, start);
        let end = start + BURST * 2 * BACKOFF_FACTOR;
        assert_eq!([end - BURST, end].map(|now| budget.allows(1, now)), [false, true]);
        budget.spend(1, BURST / 4, end);
        assert!(budget.is_in_use(end) && budget.allows(1, end));
    }
}
