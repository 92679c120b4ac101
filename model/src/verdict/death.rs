//! Whether a job has failed, going by the first of its ranks to end abnormally.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use super::process::ProcessName;
use crate::process_facts::ExitStatus;

/// The signals by which users and schedulers cancel a job: `SIGHUP`, `SIGINT`, `SIGQUIT` and `SIGTERM`.
const CANCELLING: [i32; 4] = [1, 2, 3, 15];
const SIGKILL: i32 = 9;
/// A shell or a signal handler that passes a signal on exits with the signal's number plus this.
const SIGNAL_BASE: i32 = 128;
/// Ranks that are killed together end within this time.
pub(super) const TOGETHER: Duration = Duration::from_millis(500);
/// A rank that calls `MPI_Abort` may end this long after those that the launcher kills for it.
const ABORT_DELAY: Duration = Duration::from_secs(5);

/// The abnormal end of a rank.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FirstDeath {
    /// Which rank it was.
    pub process: ProcessName,
    /// How the rank ended. `None` if it was killed, and the kernel does not say by what.
    pub status: Option<ExitStatus>,
    /// When the rank ended.
    pub at: SystemTime,
    /// Why the rank ended.
    pub cause: DeathCause,
    /// The rank's last call of a runtime.
    pub last_call: Option<Arc<str>>,
}

/// Why a rank ended abnormally.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum DeathCause {
    /// The rank crashed or aborted, or it alone was killed.
    Failure,
    /// The job was cancelled.
    Cancellation,
    /// The rank's launcher killed all ranks, because one that cannot be told had reported a fatal error.
    Launcher,
    /// The rank was killed or left early, which a failure and a cancellation can both cause.
    Unclear,
}

impl DeathCause {
    /// `None` for a normal exit. `was_signalled` says whether the job was told to end, where that is known.
    pub fn of(status: Option<ExitStatus>, was_signalled: Option<bool>) -> Option<Self> {
        let signal = match status {
            Some(ExitStatus::Code(0)) => return None,
            Some(ExitStatus::Code(code)) => code.saturating_sub(SIGNAL_BASE),
            Some(ExitStatus::Signal(signal)) => signal,
            Some(ExitStatus::Aborted(_)) => 0,
            None => SIGKILL,
        };
        Some(match was_signalled {
            Some(true) => Self::Cancellation,
            _ if CANCELLING.contains(&signal) => Self::Cancellation,
            _ if status.is_none() => Self::Unclear,
            None if signal == SIGKILL => Self::Unclear,
            _ => Self::Failure,
        })
    }
}

impl FirstDeath {
    /// Whether the rank was killed in a way that it could not handle.
    pub fn is_kill(&self) -> bool {
        self.status.is_none_or(|status| status == ExitStatus::Signal(SIGKILL))
    }

    /// Takes into account that all ranks were killed, and that their launcher ended with `status`.
    /// A launcher passes on the signal that killed the first rank, unless it did the killing itself.
    pub fn note_launcher(&mut self, status: ExitStatus) {
        let is_own = matches!(status, ExitStatus::Code(code) if code % SIGNAL_BASE != SIGKILL);
        if is_own && self.cause == DeathCause::Failure {
            self.cause = DeathCause::Launcher;
        }
    }

    /// Whether this rank, which left without `MPI_Finalize`, is why the launcher ended the `next`.
    pub fn explains(&self, next: &Self) -> bool {
        let gap = next.at.duration_since(self.at).unwrap_or_default();
        gap < ABORT_DELAY && (next.is_kill() || next.cause == DeathCause::Cancellation && gap >= TOGETHER)
    }

    /// The one of two deaths that led to the other.
    #[must_use]
    pub fn merge(self, other: Self) -> Self {
        let (first, second) = if other.at < self.at { (other, self) } else { (self, other) };
        let gap = second.at.duration_since(first.at).unwrap_or_default();
        let is_abort =
            matches!(second.status, Some(ExitStatus::Aborted(_))) && second.cause == DeathCause::Failure;
        match first.cause {
            DeathCause::Failure => first,
            DeathCause::Launcher if second.cause == DeathCause::Failure => second,
            _ if is_abort && gap < ABORT_DELAY => second,
            // A cancellation would have killed both at once, and in the same way.
            DeathCause::Unclear
                if first.status.is_some_and(|status| status != ExitStatus::Code(0))
                    && first.process != second.process
                    && (gap >= TOGETHER || second.cause != DeathCause::Unclear) =>
            {
                Self { cause: DeathCause::Failure, ..first }
            }
            _ => first,
        }
    }
}
