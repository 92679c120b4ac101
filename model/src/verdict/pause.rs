//! A summary of what has gone on since a job's last progress.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::process::{Activity, ProcessEvidence, ProcessState};
use crate::ProcessName;

/// The members of a [`Group`] that are named.
pub(super) const NAMED: usize = 4;

/// Any number of processes, of which the first few are named.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Group {
    /// How many there are.
    pub count: u32,
    /// The first of them, in order.
    pub named: Vec<ProcessName>,
}

impl Group {
    fn merge(&mut self, other: &Self) {
        let count = self.count.saturating_add(other.count);
        *self = Self { count, ..self.named.iter().chain(&other.named).copied().collect() };
    }
}

impl FromIterator<ProcessName> for Group {
    fn from_iter<T: IntoIterator<Item = ProcessName>>(all: T) -> Self {
        let mut named: Vec<_> = all.into_iter().collect();
        let count = named.len().try_into().unwrap_or(u32::MAX);
        named.sort_unstable();
        named.truncate(NAMED);
        named.shrink_to_fit();
        Self { count, named }
    }
}

/// How a process waits.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Wait {
    /// Inside this call.
    In(String),
    /// By polls that find nothing.
    Polling,
    /// The process has device work in flight.
    InFlight,
}

/// A driver's readings of a device that has work in flight.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct PowerDraw {
    /// The device's utilisation, from 0 to 1.
    pub utilization: Option<f64>,
    /// The device's power.
    pub watts: f64,
    /// The most power that it may draw.
    pub limit_watts: f64,
}

/// What has gone on since a job's last progress.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct StallEvidence {
    /// For how long no device work and no MPI operation has completed. Zero where that cannot be told.
    pub quiet_for: Duration,
    /// The longest that any process has been waiting.
    pub waited_for: Duration,
    /// For how long no process has been seen at work.
    pub calm_for: Duration,
    /// The processes that wait in MPI or for a device.
    pub waiting: Group,
    /// How most of them wait. `None` too where merged nodes differ on that.
    pub wait: Option<Wait>,
    /// The processes that are at work.
    pub active: Group,
    /// What the most active of them does, and for how long it has done so.
    pub activity: Option<(Activity, Duration)>,
    /// The processes that do neither.
    pub resting: Group,
    /// The device with work in flight that draws the largest share of its limit.
    pub draw: Option<PowerDraw>,
    /// Why it is unknown what some process does, if that is so.
    pub blind: Option<String>,
    /// Whether a device that spins is taken to hang, because the site says so.
    #[serde(default)]
    pub spin_is_hang: bool,
}

impl StallEvidence {
    /// For how long there has been both no progress and a wait for it.
    pub fn stuck_for(&self) -> Duration {
        self.quiet_for.min(self.waited_for)
    }

    /// Sums up what `processes` do.
    pub fn of(quiet_for: Duration, processes: &[ProcessEvidence], draw: Option<PowerDraw>) -> Self {
        let running = || processes.iter().filter(|process| !process.has_ended());
        let waiting = || running().filter(|process| process.is_waiting());
        let activities = || {
            running().filter_map(|process| match process.state {
                ProcessState::Working(activity) => Some((process, activity)),
                _ => None,
            })
        };
        let mut waits = BTreeMap::<Wait, usize>::new();
        for process in waiting() {
            let wait = process.waits.first().map_or(Wait::InFlight, |wait| match wait.is_polling {
                true => Wait::Polling,
                false => Wait::In(wait.call.to_string()),
            });
            *waits.entry(wait).or_default() += 1;
        }
        let resting = running().filter(|process| !process.is_waiting() && !process.is_working());
        Self {
            quiet_for,
            waited_for: waiting().map(|process| process.state_for).max().unwrap_or_default(),
            calm_for: running().map(|process| process.rested_for).min().unwrap_or_default(),
            waiting: waiting().map(|process| process.name).collect(),
            wait: waits.into_iter().rev().max_by_key(|(_, count)| *count).map(|(wait, _)| wait),
            active: activities().map(|(process, _)| process.name).collect(),
            activity: activities()
                .map(|(process, activity)| (activity, process.state_for))
                .max_by_key(|it| it.1),
            resting: resting.map(|process| process.name).collect(),
            draw,
            blind: running().find_map(ProcessEvidence::doubt),
            spin_is_hang: false,
        }
    }

    pub(super) fn merge(&mut self, other: &Self) {
        self.quiet_for = self.quiet_for.min(other.quiet_for);
        self.waited_for = self.waited_for.max(other.waited_for);
        self.calm_for = self.calm_for.min(other.calm_for);
        if self.waiting.count == 0 {
            self.wait.clone_from(&other.wait);
        } else if other.waiting.count > 0 && other.wait != self.wait {
            self.wait = None;
        }
        self.waiting.merge(&other.waiting);
        self.active.merge(&other.active);
        self.resting.merge(&other.resting);
        self.activity = self.activity.into_iter().chain(other.activity).max_by_key(|activity| activity.1);
        self.draw = PowerDraw::highest(self.draw.into_iter().chain(other.draw));
        self.blind = self.blind.take().or_else(|| other.blind.clone());
        self.spin_is_hang |= other.spin_is_hang;
    }
}

impl PowerDraw {
    /// The power as a share of the limit.
    pub fn share(&self) -> f64 {
        self.watts / self.limit_watts
    }

    /// The one with the largest share.
    pub fn highest(all: impl Iterator<Item = Self>) -> Option<Self> {
        all.max_by(|one, other| one.share().total_cmp(&other.share()))
    }
}
