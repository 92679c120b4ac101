//! Tells loggers from the other threads that wake on timers.
//!
//! A thread that wakes and writes nothing is watching something, such as a clock, a flag or a file's arrival, and
//! may act on it. So may one that reads.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::Additive;
use crate::process_facts::ProcessChange;

/// The threads of a process that have woken without that leading to any progress.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct WokenThreads(BTreeMap<u32, Wakes>);

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
struct Wakes {
    /// The thread wrote, and did not read, when it last woke.
    reports: bool,
    /// The thread read in the latest interval. A sample can fall between that and its next sleep.
    has_read: bool,
    /// The same for writing.
    has_written: bool,
    /// The time since the interval in which the thread last woke.
    asleep_for: Duration,
    /// The longest time from one such interval's end to the next one's.
    period: Duration,
}

impl WokenThreads {
    pub fn update(&mut self, change: &ProcessChange) {
        let each = change.threads.iter().filter_map(|thread| {
            let before = self.0.get(&thread.id).copied().or((thread.sleeps > 0).then(Wakes::default))?;
            let (has_read, has_written) = (thread.reads > 0, thread.writes > 0);
            let asleep_for = before.asleep_for.plus(change.elapsed);
            let wakes = match thread.sleeps {
                0 => Wakes { has_read, has_written, asleep_for, ..before },
                _ => Wakes {
                    reports: (has_written || before.has_written) && !has_read && !before.has_read,
                    has_read,
                    has_written,
                    asleep_for: Duration::ZERO,
                    period: before.period.max(asleep_for),
                },
            };
            Some((thread.id, wakes))
        });
        self.0 = each.collect();
    }

    pub fn contains(&self, thread: u32) -> bool {
        self.0.contains_key(&thread)
    }

    /// Whether a thread only writes whenever it wakes, and keeps to its rhythm.
    pub fn is_logger(&self, thread: u32) -> bool {
        self.0.get(&thread).is_some_and(|it| it.reports && it.asleep_for <= it.period.saturating_mul(2))
    }
}
