//! A job's verdict: a pure function of its [`Evidence`] and the [`Thresholds`].

mod evidence;
mod losses;
mod pause;
mod words;

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use self::evidence::{
    Activity, Coverage, DeviceUse, Evidence, Group, Hosts, PowerDraw, ProcessName, Shares, StallEvidence,
    Wait,
};
use self::words::{devices, percent, time};
use crate::DeviceId;

/// Where one verdict turns into another.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Thresholds {
    /// How long a job may make no progress before it is stalled or waiting.
    pub stall_after: Duration,
    /// How long its devices may be unused before it is idle.
    pub idle_after: Duration,
    /// The busy fraction below which a device is unused.
    pub idle_below: f64,
    /// The efficiency from which a job is computing.
    pub computing_from: f64,
}

/// What a job is doing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kind {
    /// The evidence is missing or stale.
    #[default]
    Unknown,
    /// The job makes no progress, and nothing in it is active.
    Stalled,
    /// The job makes no progress, but some of it is active or out of sight.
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
}

impl fmt::Display for Kind {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.pad(match self {
            Self::Unknown => "UNKNOWN",
            Self::Stalled => "STALLED",
            Self::Waiting => "WAITING",
            Self::Idle => "IDLE",
            Self::Active => "ACTIVE",
            Self::Computing => "COMPUTING",
            Self::Imbalanced => "IMBALANCED",
            Self::CommunicationBound => "COMMUNICATION_BOUND",
            Self::TransferBound => "TRANSFER_BOUND",
            Self::HostBound => "HOST_BOUND",
            Self::Underused => "UNDERUSED",
        })
    }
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
    /// The processes that the others wait for.
    pub culprits: Vec<ProcessName>,
    /// The devices that it holds and has left idle for `idle_after`, whatever the kind.
    pub idle_devices: Vec<DeviceId>,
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
        let all_idle =
            !idle.is_empty() && idle.len() == held().count() && !evidence.devices.iter().any(was_busy);
        let verdict = pause::judge(evidence, thresholds)
            .or_else(|| all_idle.then(|| Self::idle(&idle, evidence, thresholds)))
            .or_else(|| losses::judge(evidence, thresholds))
            .or_else(|| Self::active(evidence, thresholds))
            .unwrap_or_else(|| Self::without_figures(evidence));
        Self { idle_devices: idle.iter().map(|device| device.id.clone()).collect(), ..verdict }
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
        Self::new(
            Kind::Idle,
            seen,
            "end the job or give its devices back; if it should be using them, see why it is not",
        )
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
        let is_measured = !evidence.hosts.time.useful.is_zero();
        Self::new(
            Kind::Unknown,
            reason,
            if is_measured { "see what the report lists as unseen" } else { words::MEASURE },
        )
    }
}
