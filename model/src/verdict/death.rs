//! Whether a job has failed, going by the first of its ranks to end abnormally.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use crate::ProcessName;
use crate::process_facts::{CpuUse, ExitStatus};

/// The signals by which users and schedulers cancel a job: `SIGHUP`, `SIGINT`, `SIGQUIT` and `SIGTERM`.
const CANCELLING: [i32; 4] = [1, 2, 3, 15];
const SIGABRT: i32 = 6;
const SIGKILL: i32 = 9;
const SIGRTMAX: i32 = 64;
/// A shell or a signal handler that passes a signal on exits with the signal's number plus this.
const SIGNAL_BASE: i32 = 128;
/// Ranks that are killed together end within this time.
pub(super) const TOGETHER: Duration = Duration::from_millis(500);
/// A rank that calls `MPI_Abort` may end this long after those that the launcher kills for it.
const ABORT_DELAY: Duration = Duration::from_secs(5);
/// A launcher learns of a rank's end when its sockets close, which is before the kernel reports that end.
/// On busy CPUs, the ranks that the launcher then kills can be reported this much sooner.
const EXIT_DELAY: Duration = Duration::from_millis(100);
/// A rank's CPU is busy if the rank waits for it for one part in this many of its time.
const BUSY_PARTS: u32 = 20;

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
    /// One rank was killed, and its launcher killed the rest so soon that their order is unknown.
    Tie,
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

    /// Whether the rank ended itself, as one does whose watchdog gives up.
    pub fn may_be_timeout(&self) -> bool {
        self.cause == DeathCause::Failure
            && match self.status {
                Some(ExitStatus::Signal(signal)) => signal == SIGABRT,
                Some(ExitStatus::Code(code)) => {
                    !(SIGNAL_BASE..=SIGNAL_BASE + SIGRTMAX).contains(&code) || code == SIGNAL_BASE + SIGABRT
                }
                Some(ExitStatus::Aborted(_)) => true,
                None => false,
            }
    }

    /// Takes into account that all ranks were killed, and that their launcher ended with `status`.
    /// A launcher passes on the signal that killed the first rank, unless it did the killing itself.
    pub fn note_launcher(&mut self, status: ExitStatus) {
        let is_own = matches!(status, ExitStatus::Code(code) if code % SIGNAL_BASE != SIGKILL);
        if is_own && matches!(self.cause, DeathCause::Failure | DeathCause::Tie) {
            self.cause = DeathCause::Launcher;
        }
    }

    /// Takes into account that a `later` rank, which had the use of `cpu`, may in truth have been killed first.
    pub fn note_rival(&mut self, later: &Self, cpu: CpuUse) {
        let is_close = later.at.duration_since(self.at).unwrap_or_default() < EXIT_DELAY;
        let is_busy = cpu.queued.saturating_mul(BUSY_PARTS) >= cpu.covered;
        let are_ranks = self.process.rank.is_some() && later.process.rank.is_some();
        if self.cause == DeathCause::Failure
            && self.is_kill()
            && later.is_kill()
            && are_ranks
            && is_close
            && is_busy
        {
            self.cause = DeathCause::Tie;
        }
    }

    /// Whether this rank, which left without `MPI_Finalize`, is why the launcher ended the `other`.
    pub fn explains(&self, other: &Self) -> bool {
        match other.at.duration_since(self.at) {
            Ok(gap) => {
                gap < ABORT_DELAY
                    && (other.is_kill() || other.cause == DeathCause::Cancellation && gap >= TOGETHER)
            }
            Err(sooner) => other.is_kill() && sooner.duration() < EXIT_DELAY,
        }
    }

    /// The one of two deaths that led to the other.
    #[must_use]
    pub fn merge(self, other: Self) -> Self {
        let (first, second) = if other.at < self.at { (other, self) } else { (self, other) };
        let gap = second.at.duration_since(first.at).unwrap_or_default();
        let is_abort =
            matches!(second.status, Some(ExitStatus::Aborted(_))) && second.cause == DeathCause::Failure;
        let is_overtaken = first.is_kill()
            && !second.is_kill()
            && second.cause == DeathCause::Failure
            && gap < if is_abort { ABORT_DELAY } else { EXIT_DELAY };
        match first.cause {
            DeathCause::Failure | DeathCause::Tie | DeathCause::Unclear if is_overtaken => second,
            DeathCause::Failure | DeathCause::Tie => first,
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
