//! When the collector reads every process (a full poll). The more processes there are, the rarer that is.

use std::time::Duration;

use gputally_model::Nanos;

/// The least time between two routine polls, and the time between two checks for a ring that is filling.
const MIN_PERIOD: Duration = Duration::from_millis(200);
/// The time between two full polls, for each running process.
const PER_PROCESS: Duration = Duration::from_millis(12);
const MAX_PERIOD: Duration = Duration::from_secs(3);
/// The most while a job is being diagnosed.
const DIAGNOSIS_PERIOD: Duration = Duration::from_secs(1);
/// The time between two full polls of a node without processes.
const EMPTY_PERIOD: Duration = Duration::from_secs(1);
/// A longer time between two steps of the collector means that the daemon was stopped.
pub(super) const MAX_PAUSE: Duration = Duration::from_millis(500);

/// Why the next full poll is wanted.
#[derive(Clone, Copy)]
pub(super) enum Urgency {
    Routine,
    /// A job makes no progress, and its diagnosis needs samples.
    Diagnosis,
    /// A process has come or gone, or the daemon is that of a `run`, whose timeline is no finer than its polls.
    Change,
    /// Both of those.
    DiagnosisAndChange,
    /// A command waits for its answer.
    Command,
}

pub(super) struct Pace {
    pub last_full: Nanos,
    /// The latest poll or check of the rings.
    pub last_check: Nanos,
}

impl Pace {
    pub fn at(now: Nanos) -> Self {
        Self { last_full: now, last_check: now }
    }

    pub fn full_poll_due(&self, processes: usize, urgency: Urgency) -> Nanos {
        self.last_full.after(match urgency {
            Urgency::Routine if processes == 0 => EMPTY_PERIOD,
            Urgency::Routine => period(processes),
            Urgency::Diagnosis => period(processes).min(DIAGNOSIS_PERIOD),
            Urgency::Change => period(processes) / 2,
            Urgency::DiagnosisAndChange => (period(processes) / 2).min(DIAGNOSIS_PERIOD),
            Urgency::Command => MIN_PERIOD / 2,
        })
    }

    pub fn check_due(&self, processes: usize) -> Option<Nanos> {
        (processes > 0).then(|| self.last_check.after(MIN_PERIOD))
    }

    /// The time that a full poll at `now` covers: that since the last, unless the daemon was stopped.
    pub fn span(&self, now: Nanos) -> Duration {
        self.last_check.since(self.last_full) + now.since(self.last_check).min(MAX_PAUSE)
    }
}

fn period(processes: usize) -> Duration {
    PER_PROCESS.saturating_mul(processes.try_into().unwrap_or(u32::MAX)).clamp(MIN_PERIOD, MAX_PERIOD)
}
