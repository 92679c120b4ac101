//! When the collector reads every process, and when it only glances at their threads.
//!
//! A reading costs many times what a glance does, so the more processes there are, the rarer readings are.

use std::time::Duration;

use gputally_model::Nanos;

/// The longest time for which a thread's change of state goes unseen.
const GLANCE: Duration = Duration::from_millis(200);
/// The time between two readings, for each running process.
const PER_PROCESS: Duration = Duration::from_millis(4);
const RAREST: Duration = Duration::from_secs(1);
/// A turn that comes later than this after the one before follows a stop of the daemon.
pub(super) const LONGEST_PAUSE: Duration = Duration::from_millis(500);

/// Why the next reading is wanted.
#[derive(Clone, Copy)]
pub(super) enum Urge {
    Routine,
    /// A process has come or gone, or the daemon is that of a `run`, whose timeline is no finer than its readings.
    News,
    /// Someone waits for it.
    Order,
}

pub(super) struct Pace {
    pub read: Nanos,
    /// The latest reading or glance.
    pub looked: Nanos,
}

impl Pace {
    pub fn at(now: Nanos) -> Self {
        Self { read: now, looked: now }
    }

    pub fn reading_due(&self, processes: usize, urge: Urge) -> Nanos {
        self.read.after(match urge {
            Urge::Routine if processes == 0 => RAREST,
            Urge::Routine => period(processes),
            Urge::News => period(processes) / 2,
            Urge::Order => GLANCE / 2,
        })
    }

    pub fn glance_due(&self, processes: usize) -> Option<Nanos> {
        (processes > 0).then(|| self.looked.after(GLANCE))
    }

    /// The time for which a reading at `now` stands: that since the last, unless the daemon was stopped.
    pub fn span(&self, now: Nanos) -> Duration {
        self.looked.since(self.read) + now.since(self.looked).min(LONGEST_PAUSE)
    }
}

fn period(processes: usize) -> Duration {
    PER_PROCESS.saturating_mul(processes.try_into().unwrap_or(u32::MAX)).clamp(GLANCE, RAREST)
}
