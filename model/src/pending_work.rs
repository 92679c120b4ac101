//! How much of a process's time in a region may have device work that is not yet reported.
//!
//! A command names its regions only once it has ended, so what is in flight has to be inferred.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{Additive, Interval, Nanos};

/// How far a process has reported its work on a device.
#[derive(Clone, Copy, Debug)]
pub struct DeviceProgress {
    /// The process's intervals are complete up to here.
    pub complete: Nanos,
    /// The commands that the process has submitted and those that have ended, where the runtime pairs them.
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
    /// How much of the region's time that work makes uncertain.
    #[serde(rename = "doubt")]
    pub uncertain: Duration,
}

/// Tracks one process's time in one region against its progress on one device.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct PendingRegionWork {
    /// The part of the time in the region that the device has accounted for.
    settled: Duration,
    /// A moment, and the time in the region by then, which is settled once the device gets there.
    next: (Nanos, Duration),
    last_inside: Nanos,
    /// The commands that had been submitted by the first reading after `last_inside`.
    #[serde(rename = "given")]
    submitted: u64,
    lost: Duration,
    lost_until: Nanos,
}

impl PendingRegionWork {
    /// What is unreported at `now`, for a process that has spent `elapsed` in the region up to `last_inside`.
    pub fn update(
        &mut self,
        elapsed: Duration,
        last_inside: Nanos,
        progress: DeviceProgress,
        now: Nanos,
    ) -> Option<UnreportedWork> {
        let (submitted, ended) = progress.commands.unwrap_or_default();
        if last_inside > self.last_inside {
            (self.last_inside, self.submitted) = (last_inside, submitted);
        }
        if progress.complete >= self.next.0 {
            (self.settled, self.next) = (self.next.1, (last_inside, elapsed));
        }
        let during = Interval { start: progress.complete, end: now };
        let uncertain = if ended < self.submitted {
            during.length()
        } else {
            elapsed.minus(self.settled).min(last_inside.since(progress.complete))
        };
        (!uncertain.is_zero()).then_some(UnreportedWork { during, uncertain })
    }

    /// Whether any work will never be reported.
    pub fn has_lost(&self) -> bool {
        !self.lost.is_zero()
    }

    /// Records that `work` will never be reported. The result has the uncertain time of all work lost so far.
    pub fn mark_lost(&mut self, work: UnreportedWork) -> UnreportedWork {
        self.lost = self.lost.plus(work.uncertain.min(work.during.end.since(self.lost_until)));
        self.lost_until = self.lost_until.max(work.during.end);
        UnreportedWork { uncertain: self.lost, ..work }
    }
}
