//! How much of a process's stay in a region a device has not yet accounted for.
//!
//! A command names its regions only once it has ended, so what is in flight has to be inferred.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{Additive, Interval, Nanos};

/// How far a process has reported its work on a device.
#[derive(Clone, Copy, Debug)]
pub struct DeviceProgress {
    /// Its intervals are complete up to here.
    pub complete: Nanos,
    /// The commands that it has given and those that have ended, where the runtime pairs them.
    pub commands: Option<(u64, u64)>,
}

impl DeviceProgress {
    /// The progress of a process that reaches the device through two runtimes.
    #[must_use]
    pub fn and(self, other: Self) -> Self {
        let both = self.commands.into_iter().chain(other.commands);
        Self {
            complete: self.complete.min(other.complete),
            commands: both.reduce(|one, other| (one.0.plus(other.0), one.1.plus(other.1))),
        }
    }
}

/// What a process may have launched in a region without reporting it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct UnreportedWork {
    /// When that work may have run.
    pub during: Interval,
    /// How much of the region's time that leaves in doubt.
    pub doubt: Duration,
}

/// Follows one process's stay in one region against its progress on one device.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct PendingRegionWork {
    /// The part of the stay that the device has accounted for.
    settled: Duration,
    /// A moment, and the length of the stay by then, which is settled once the device gets there.
    next: (Nanos, Duration),
    last_inside: Nanos,
    /// The commands that had been given by the first reading after `last_inside`.
    given: u64,
    lost: Duration,
    lost_until: Nanos,
}

impl PendingRegionWork {
    /// What is unreported at `now`, of a stay of length `stay` whose last moment was `last_inside`.
    pub fn update(
        &mut self,
        stay: Duration,
        last_inside: Nanos,
        progress: DeviceProgress,
        now: Nanos,
    ) -> Option<UnreportedWork> {
        let (given, ended) = progress.commands.unwrap_or_default();
        if last_inside > self.last_inside {
            (self.last_inside, self.given) = (last_inside, given);
        }
        if progress.complete >= self.next.0 {
            (self.settled, self.next) = (self.next.1, (last_inside, stay));
        }
        let during = Interval { start: progress.complete, end: now };
        let doubt = if ended < self.given {
            during.length()
        } else {
            stay.minus(self.settled).min(last_inside.since(progress.complete))
        };
        (!doubt.is_zero()).then_some(UnreportedWork { during, doubt })
    }

    /// Writes work off, and gives it with the doubt of all that has been written off so far.
    pub fn mark_lost(&mut self, work: UnreportedWork) -> UnreportedWork {
        self.lost = self.lost.plus(work.doubt.min(work.during.end.since(self.lost_until)));
        self.lost_until = self.lost_until.max(work.during.end);
        UnreportedWork { doubt: self.lost, ..work }
    }
}
