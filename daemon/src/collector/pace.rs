//! When the collector reads every process (a full poll), and when only its threads' states (a quick poll).
//!
//! A full poll costs many times what a quick one does, so the more processes there are, the rarer it is.

use std::time::Duration;

use gputally_model::Nanos;

/// The longest time for which a thread's change of state goes unseen.
const QUICK_POLL_PERIOD: Duration = Duration::from_millis(200);
/// The time between two full polls, for each running process.
const PER_PROCESS: Duration = Duration::from_millis(4);
const MAX_PERIOD: Duration = Duration::from_secs(1);
/// A longer time between two steps of the collector means that the daemon was stopped.
pub(super) const MAX_PAUSE: Duration = Duration::from_millis(500);

/// Why the next full poll is wanted.
#[derive(Clone, Copy)]
pub(super) enum Urgency {
    Routine,
    /// A process has come or gone, or the daemon is that of a `run`, whose timeline is no finer than its polls.
    Change,
    /// A command waits for its answer.
    Command,
}

pub(super) struct Pace {
    pub last_full: Nanos,
    /// The latest poll of either kind.
    pub last_poll: Nanos,
}

impl Pace {
    pub fn at(now: Nanos) -> Self {
        Self { last_full: now, last_poll: now }
    }

    pub fn full_poll_due(&self, processes: usize, urgency: Urgency) -> Nanos {
        self.last_full.after(match urgency {
            Urgency::Routine if processes == 0 => MAX_PERIOD,
            Urgency::Routine => period(processes),
            Urgency::Change => period(processes) / 2,
            Urgency::Command => QUICK_POLL_PERIOD / 2,
        })
    }

    pub fn quick_poll_due(&self, processes: usize) -> Option<Nanos> {
        (processes > 0).then(|| self.last_poll.after(QUICK_POLL_PERIOD))
    }

    /// The time that a full poll at `now` covers: that since the last, unless the daemon was stopped.
    pub fn span(&self, now: Nanos) -> Duration {
        self.last_poll.since(self.last_full) + now.since(self.last_poll).min(MAX_PAUSE)
    }
}

fn period(processes: usize) -> Duration {
    PER_PROCESS.saturating_mul(processes.try_into().unwrap_or(u32::MAX)).clamp(QUICK_POLL_PERIOD, MAX_PERIOD)
}
