//! The regions of one job.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use gputally_model::report::Region;
use gputally_model::{DeviceIndex, Nanos, RegionLedger, RegionTime};
use serde::{Deserialize, Serialize};

use super::context::PollContext;
use super::region_rounds::Rounds;

const MAX_REGIONS: usize = 512;
/// Pairs of a region and a device.
const MAX_PAIRS: usize = 4096;
/// Ended processes' times in regions that are listed one by one, as well as in the sums.
const MAX_ENDED_REGION_TIMES: usize = 1 << 14;
/// Additions of one kind to regions' ledgers between two updates, for each [`BUDGET_PERIOD`] or part of one.
const BUDGET: usize = 1 << 20;
const BUDGET_PERIOD: Duration = Duration::from_millis(250);
const MAX_PERIODS: u128 = 10;
/// Less than finished jobs may weigh together, so that no job is forgotten as soon as it ends.
const MAX_WEIGHT: usize = 3072;

/// The additions of one kind that have been made since the last update.
#[derive(Default)]
pub(super) struct Budget {
    spent: usize,
    /// The additions that are allowed beyond [`BUDGET`].
    more: usize,
}

impl Budget {
    pub fn is_spent(&self) -> bool {
        self.spent >= BUDGET + self.more
    }

    pub fn spend(&mut self) {
        self.spent += 1;
    }
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Regions {
    indices: HashMap<Arc<str>, usize>,
    names: Vec<Arc<str>>,
    pub ledgers: Vec<RegionLedger>,
    pairs: usize,
    #[serde(rename = "ended_stays")]
    ended_times: usize,
    #[serde(skip)]
    pub for_intervals: Budget,
    #[serde(skip)]
    pub for_counts: Budget,
    #[serde(default)]
    pub rounds: Rounds,
    /// The sums from the latest round. They are stored with the report.
    #[serde(skip)]
    pub shown: Vec<Region>,
    /// The intervals that the ledgers kept after that round.
    #[serde(skip)]
    intervals: usize,
}

impl Regions {
    /// The region's index, which is new if the job has not entered it before. `None` past the limit.
    pub fn index(&mut self, name: &str) -> Option<usize> {
        if !self.indices.contains_key(name) && self.names.len() < MAX_REGIONS {
            let name = Arc::from(name);
            self.indices.insert(Arc::clone(&name), self.names.len());
            self.names.push(name);
            self.ledgers.push(RegionLedger::default());
        }
        self.indices.get(name).copied()
    }

    /// The region's ledger, unless there is no room in it for the device.
    pub fn on(&mut self, index: usize, device: DeviceIndex) -> Option<&mut RegionLedger> {
        let ledger = &mut self.ledgers[index];
        if !ledger.has(device) {
            if self.pairs == MAX_PAIRS {
                return None;
            }
            self.pairs += 1;
            ledger.count(device, None);
        }
        Some(ledger)
    }

    /// Drops the region times of a process that has ended, unless there is room to list them.
    pub fn keep(&mut self, region_times: &mut Vec<(usize, RegionTime)>) {
        if self.ended_times + region_times.len() > MAX_ENDED_REGION_TIMES {
            *region_times = Vec::new();
        }
        self.ended_times += region_times.len();
    }

    /// Gives back the room of region times that are no longer listed.
    pub fn forget(&mut self, region_times: &[(usize, RegionTime)]) {
        self.ended_times -= region_times.len();
    }

    /// See [`Job::weight`](super::job::Job::weight).
    pub fn weight(&self) -> usize {
        (self.names.len() + self.pairs + self.ended_times / 4).min(MAX_WEIGHT)
    }

    /// At most so many intervals are in the ledgers.
    pub fn interval_count(&self) -> usize {
        self.intervals + self.for_intervals.spent
    }

    /// Call this before the running processes are read. With `at_once`, the poll reads all of their regions.
    pub fn begin_poll(&mut self, poll: &PollContext, is_run: bool, at_once: bool) {
        self.set_budget(poll.period);
        self.rounds.begin_poll(poll, is_run);
        if at_once {
            self.ledgers.iter_mut().for_each(RegionLedger::forget_running);
            self.rounds.hurry();
        }
    }

    /// Raises the budgets for a poll that covers a longer time, as on a crowded node.
    pub fn set_budget(&mut self, period: Duration) {
        let further = (period.as_millis() / BUDGET_PERIOD.as_millis()).min(MAX_PERIODS - 1);
        let more = BUDGET * usize::try_from(further).unwrap_or(0);
        (self.for_intervals.more, self.for_counts.more) = (more, more);
    }

    /// The regions' sums, which are new if a round is over.
    pub fn end_poll(&mut self, now: Nanos, job_span: Duration) -> Vec<Region> {
        if self.rounds.end_poll() {
            self.renew(now, job_span);
        }
        self.shown.clone()
    }

    fn renew(&mut self, now: Nanos, job_span: Duration) {
        (self.for_intervals, self.for_counts) = Default::default();
        let room = RegionLedger::room(&self.ledgers);
        let totals = self.ledgers.iter_mut().map(|ledger| ledger.update(now, job_span, room));
        self.shown =
            self.names.iter().cloned().zip(totals).map(|(name, totals)| Region { name, totals }).collect();
        self.intervals = self.ledgers.iter().map(RegionLedger::interval_count).sum();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rarer_poll_has_a_larger_budget_up_to_a_limit() {
        let allowed = |millis| {
            let mut regions = Regions::default();
            regions.set_budget(Duration::from_millis(millis));
            while !regions.for_intervals.is_spent() {
                regions.for_intervals.spend();
            }
            regions.for_intervals.spent / BUDGET
        };
        assert_eq!([200, 600, 1000, 60_000].map(allowed), [1, 3, 5, 10]);
    }
}
