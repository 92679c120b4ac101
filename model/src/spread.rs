//! How a time differs among a job's processes.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{Additive, ProcessName};

/// How one time differs among the processes that have any.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Spread {
    /// The number of those processes.
    pub processes: u64,
    /// The least time of any.
    pub least: Duration,
    /// The most time of any.
    pub most: Duration,
    /// The process with the most time.
    pub slowest: ProcessName,
}

impl Spread {
    /// The spread of one process's time.
    pub fn of(process: ProcessName, time: Duration) -> Self {
        Self { processes: 1, least: time, most: time, slowest: process }
    }

    /// The spread over the processes of both.
    #[must_use]
    pub fn merge(self, other: Self) -> Self {
        let Self { most, slowest, .. } = if other.most > self.most { other } else { self };
        Self {
            processes: self.processes.plus(other.processes),
            least: self.least.min(other.least),
            most,
            slowest,
        }
    }
}
