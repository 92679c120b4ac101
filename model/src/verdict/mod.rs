//! A job's verdict: a pure function of its [`Evidence`] and the [`Thresholds`].

mod death;
mod diagnosis;
mod evidence;
mod losses;
mod nccl;
mod node_part;
mod pause;
mod process;
mod stall;
mod torch;
mod wait_for;
pub mod watch;
mod words;

use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use self::death::{DeathCause, FirstDeath};
pub use self::diagnosis::{Diagnosis, DiagnosisKind, WaitGroup};
pub use self::evidence::{Coverage, DeviceUse, Evidence, Hosts, Presence, Shares};
pub use self::losses::too_little;
pub use self::node_part::{Needed, NodePart, Tally};
pub use self::pause::{Group, PowerDraw, StallEvidence, Wait};
pub use self::process::{Activity, ProcessEvidence, ProcessState, Spin, ThreadWait};
pub use self::stall::looks_hung;
pub use self::words::{HOW_TO_START, names};
use self::words::{devices, percent, time};
use crate::process_facts::ExitStatus;
use crate::{DeviceId, ProcessName};

/// Where one verdict turns into another.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Thresholds {
    /// How long a job may make no progress before it can be stalled.
    pub stall_after: Duration,
    /// How long its devices may be unused before it is idle.
    pub idle_after: Duration,
    /// The busy fraction below which a device is unused.
    pub idle_below: f64,
    /// The efficiency from which a job is computing.
    pub computing_from: f64,
}

impl Thresholds {
    /// How long a job may make no progress before its verdict says who waits for whom.
    pub fn diagnose_after(&self) -> Duration {
        self.stall_after.min(Duration::from_secs(10))
    }
}

/// What a job is doing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[strum(serialize_all = "SCREAMING_SNAKE_CASE")]
pub enum Kind {
    /// The evidence is missing or stale.
    #[default]
    Unknown,
    /// The job makes no progress, and the evidence shows that it never will.
    Stalled,
    /// The job makes no progress, but may yet, or some evidence is missing.
    Waiting,
    /// The job uses none of its devices.
    Idle,
    /// The driver shows use, and no more is known.
    Active,
    /// The job is efficient.
    Computing,
    /// Most is lost to uneven work.
    Imbalanced,
    /// Most is lost to communication.
    CommunicationBound,
    /// Most is lost to copies.
    TransferBound,
    /// Most is lost to devices waiting for busy hosts.
    HostBound,
    /// Most is lost to devices and hosts that have nothing to do.
    Underused,
    /// One of the job's ranks crashed or aborted.
    Failed,
    /// The job is stopped or frozen.
    Suspended,
    /// Most is lost to waiting for a CPU.
    CpuStarved,
}

/// What a job is doing, why that is thought, and what to try.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Verdict {
    /// What it is doing.
    pub kind: Kind,
    /// One sentence with the evidence.
    pub reason: String,
    /// What to try. Empty if nothing is amiss.
    pub advice: String,
    /// The share of the window that the largest loss takes, where that decided.
    pub loss: Option<f64>,
    /// Up to four of the processes at fault.
    pub culprits: Vec<ProcessName>,
    /// The devices that it holds and has left idle for `idle_after`, whatever the kind.
    pub idle_devices: Vec<DeviceId>,
    /// Who waits for whom, while the job makes no progress.
    #[serde(default)]
    pub diagnosis: Option<Diagnosis>,
}

impl Verdict {
    /// The first rule that holds decides. One whose evidence is missing gives [`Kind::Unknown`].
    pub fn of(evidence: &Evidence, thresholds: &Thresholds) -> Self {
        let held = || evidence.devices.iter().filter(|device| device.held);
        let idle: Vec<_> = held().filter(|device| device.idle_for >= thresholds.idle_after).collect();
        // Workers may come and go on other devices, while their parent stays on an idle one.
        let was_busy = |device: &DeviceUse| {
            !device.held && device.shares.is_none_or(|shares| shares.busy() >= thresholds.idle_below)
        };
        let is_all_idle = !idle.is_empty()
            && idle.len() == held().count()
            && !evidence.devices.iter().any(was_busy)
            && losses::compiling(&evidence.hosts) < 0.5;
        let by_figures = || {
            (is_all_idle.then(|| Self::idle(&idle, evidence, thresholds)))
                .or_else(|| losses::judge(evidence, thresholds))
                .or_else(|| Self::active(evidence, thresholds))
                .unwrap_or_else(|| Self::without_figures(evidence))
        };
        let may_be_timeout = evidence.first_death.as_ref().is_some_and(FirstDeath::may_be_timeout);
        let verdict = match (stall::judge(evidence, thresholds), Self::after_death(evidence)) {
            _ if evidence.presence == Presence::Suspended => Self::new(
                Kind::Suspended,
                "all of its processes are stopped or frozen",
                "resume it, or end it",
            ),
            (Some(stall), _) if stall.verdict.kind == Kind::Stalled => stall.verdict,
            // A hang that no death caused is what the ranks were killed for.
            (Some(stall), _) if stall.is_hang && !stall.follows_death => stall.verdict,
            // The rank whose watchdog gave up first is no more at fault than the others.
            (Some(stall), Some(death))
                if death.kind == Kind::Failed && may_be_timeout && stall.looks_hung(evidence, thresholds) =>
            {
                let reason = format!("{}; until then, {}", death.reason, stall.verdict.reason);
                let advice = "look in the job's output; after a timeout, check the order of its NCCL calls, the network and the GPUs";
                Self { kind: Kind::Failed, reason, advice: advice.into(), ..stall.verdict }
            }
            (Some(stall), Some(death)) if death.kind == Kind::Failed => {
                Self { diagnosis: stall.verdict.diagnosis, ..death }
            }
            (Some(stall), _) if !stall.is_asleep => stall.verdict,
            // Unused devices say more about a job that sleeps than its waits do.
            (Some(stall), _) => Some(by_figures())
                .filter(|it| is_all_idle || it.kind == Kind::Underused && !evidence.devices.is_empty())
                .unwrap_or(stall.verdict),
            (None, Some(death)) if death.kind == Kind::Failed || !is_all_idle => death,
            (None, _) => by_figures(),
        };
        Self { idle_devices: idle.iter().map(|device| device.id.clone()).collect(), ..verdict }
    }

    /// The verdict on a job that has lost a rank, once the others have stopped. `None` if it was cancelled.
    fn after_death(evidence: &Evidence) -> Option<Self> {
        let FirstDeath { process, status, cause, last_call, .. } = evidence.first_death.as_ref()?;
        let has_survivors = !evidence.has_ended && evidence.presence != Presence::Absent;
        if *cause == DeathCause::Cancellation
            || has_survivors && evidence.pause.quiet_for < 2 * death::TOGETHER
        {
            return None;
        }
        if *cause == DeathCause::Launcher {
            let reason = "its launcher killed all of its ranks, as after a fatal MPI error in one of them";
            return Some(Self::new(Kind::Failed, reason, "look in the job's output for the error message"));
        }
        if *cause == DeathCause::Tie {
            let reason = "its ranks were killed by SIGKILL, too close together to tell which came first";
            return Some(Self::new(Kind::Failed, reason, "see whether the job ran out of memory"));
        }
        let end = match status {
            Some(ExitStatus::Code(0)) => "exited without MPI_Finalize".into(),
            Some(ExitStatus::Code(code)) => format!("exited with status {code}"),
            Some(signal @ ExitStatus::Signal(_)) => format!("was killed by {signal}"),
            Some(ExitStatus::Aborted(code)) => format!("called MPI_Abort with error code {code}"),
            None => "was killed".into(),
        };
        let last_call = last_call.as_ref().filter(|call| !call.starts_with("MPI_Abort"));
        let last_call = last_call.map(|call| format!(", with {call} as its last call")).unwrap_or_default();
        let seen = format!("{process} {end}{last_call}");
        Some(if *cause == DeathCause::Failure || has_survivors {
            let advice = "look in the job's output for that process's error message";
            Self { culprits: vec![*process], ..Self::new(Kind::Failed, seen, advice) }
        } else {
            let reason = format!("{seen}, and nothing says whether the job failed or was cancelled");
            Self::new(Kind::Unknown, reason, "if nobody cancelled it, see whether it ran out of memory")
        })
    }

    fn new(kind: Kind, reason: impl Into<String>, advice: &str) -> Self {
        Self { kind, reason: reason.into(), advice: advice.into(), ..Self::default() }
    }

    fn idle(idle: &[&DeviceUse], evidence: &Evidence, thresholds: &Thresholds) -> Self {
        let length = time(idle.iter().map(|device| device.idle_for).min().unwrap_or_default());
        let (which, below) = (devices(idle), percent(thresholds.idle_below));
        let has = if idle.len() == 1 { "has" } else { "have" };
        let seen = format!("{which} {has} been under {below} busy for {length}");
        if let more @ 1.. = evidence.reach.unconfirmed_devices {
            let reason = format!("{seen}, but it holds {more} more that cannot be told");
            return Self::new(Kind::Unknown, reason, "see what the report says of its allocation");
        }
        if evidence.reach.lacks_nodes() {
            let reason = format!("{seen}, but {}", words::out_of_sight(&evidence.reach));
            return Self::new(Kind::Unknown, reason, "ask the job's other nodes about their devices");
        }
        let advice = "end the job or give its devices back; if it should be using them, see why it is not";
        Self::new(Kind::Idle, seen, advice)
    }

    fn active(evidence: &Evidence, thresholds: &Thresholds) -> Option<Self> {
        let sampled: Vec<_> = evidence.devices.iter().filter_map(|device| device.sampled).collect();
        sampled.iter().any(|&share| share >= thresholds.idle_below).then(|| {
            let mean = percent(sampled.iter().sum::<f64>() / sampled.len() as f64);
            let reason = format!(
                "the driver shows {} {mean} busy over {}, which a hung collective would show too",
                words::count(sampled.len(), "device"),
                time(evidence.window),
            );
            Self::new(Kind::Active, reason, words::MEASURE)
        })
    }

    fn without_figures(evidence: &Evidence) -> Self {
        let is_sampled = |device: &DeviceUse| device.sampled.is_some();
        let reason = match &evidence.missing {
            Some(missing) => missing,
            None if !evidence.devices.is_empty() && evidence.devices.iter().all(is_sampled) => {
                "the driver shows no use of its devices, but not for long enough to call them idle"
            }
            None if !evidence.devices.is_empty() => "the work on its devices is neither traced nor sampled",
            None if !evidence.hosts.time.uncertain.is_zero() => "its calls of a GPU runtime were not seen",
            None => "no process has been measured",
        };
        let advice = match evidence.hosts.time.useful.is_zero() {
            _ if reason.ends_with(losses::TOO_LITTLE) => "see the start-up and shut-down times in the report",
            true => words::MEASURE,
            false => "see what the report lists under \"Not seen\"",
        };
        Self::new(Kind::Unknown, reason, advice)
    }
}
