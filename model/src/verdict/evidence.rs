//! What a verdict rests on. Nodes merge theirs, and the merged evidence is judged like any other.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::additive::share;
use crate::{Additive, DeviceId, DeviceTime, HostSums, MpiSums};

/// The members of a [`Group`] that are named.
const NAMED: usize = 4;

/// All that is known of a job. The default knows nothing.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Evidence {
    /// The time that `hosts` and the devices' shares cover.
    pub window: Duration,
    /// How much of the job this is.
    pub reach: Coverage,
    /// What has gone on since its last progress.
    pub pause: StallEvidence,
    /// The job's processes.
    pub hosts: Hosts,
    /// The devices that it holds, or has used in the window.
    pub devices: Vec<DeviceUse>,
    /// Why figures are missing, if some are. It is the reason of an `UNKNOWN` that they cause.
    pub missing: Option<String>,
}

impl Evidence {
    /// Adds the same job's evidence from other nodes.
    pub fn merge(&mut self, other: &Self) {
        self.window = self.window.max(other.window);
        self.reach.merge(&other.reach);
        self.pause.merge(&other.pause);
        self.hosts.merge(&other.hosts);
        self.devices.extend_from_slice(&other.devices);
        self.missing = self.missing.take().or_else(|| other.missing.clone());
    }
}

/// How much of a job the evidence covers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Coverage {
    /// The nodes whose evidence is in.
    pub nodes: u32,
    /// The job's nodes, where its scheduler said.
    pub total_nodes: Option<u32>,
    /// Nodes that were asked and did not answer. Whoever merges counts them.
    pub silent_nodes: u32,
    /// The ranks of its present launch that were seen.
    pub ranks: u32,
    /// That launch's ranks on all nodes, where its launcher said.
    pub total_ranks: Option<u32>,
    /// The job has used MPI or a collective kernel, so it may have peers that nothing has counted.
    pub communicates: bool,
    /// Devices that it holds and that cannot be told.
    pub unconfirmed_devices: u32,
}

impl Coverage {
    /// Whether something says that the job has nodes that are left out.
    pub(super) fn lacks_nodes(&self) -> bool {
        self.silent_nodes > 0
            || self.total_nodes.map_or(Some(self.ranks) < self.total_ranks, |total| self.nodes < total)
    }

    /// Whether the job may have ranks that are left out.
    pub fn may_lack_ranks(&self) -> bool {
        self.lacks_nodes()
            || Some(self.ranks) < self.total_ranks
            || self.communicates && self.total_nodes.or(self.total_ranks).is_none()
    }

    fn merge(&mut self, other: &Self) {
        *self = Self {
            nodes: self.nodes.saturating_add(other.nodes),
            total_nodes: self.total_nodes.max(other.total_nodes),
            silent_nodes: self.silent_nodes.saturating_add(other.silent_nodes),
            ranks: self.ranks.saturating_add(other.ranks),
            total_ranks: self.total_ranks.max(other.total_ranks),
            communicates: self.communicates || other.communicates,
            unconfirmed_devices: self.unconfirmed_devices.saturating_add(other.unconfirmed_devices),
        };
    }
}

/// A process, which goes by its rank if it has one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ProcessName {
    /// The process's rank, where its launcher gave one.
    pub rank: Option<u32>,
    /// The process's ID on its node.
    pub pid: u32,
}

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

/// What a process does that may yet end the others' wait.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Activity {
    /// The process uses the CPU outside any wait.
    Computing,
    /// The process reads or writes.
    Io,
    /// The process's device has work in flight and draws high power.
    Kernel,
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
    /// For how long every process has been seen to be inactive.
    pub calm_for: Duration,
    /// The processes that wait, and are not active.
    pub waiting: Group,
    /// How most of them wait.
    pub wait: Option<Wait>,
    /// The processes that are active, or were less than `stall_after` ago.
    pub active: Group,
    /// What the most active of them does, and for how long it has done so.
    pub activity: Option<(Activity, Duration)>,
    /// The processes that neither wait nor are active.
    pub resting: Group,
    /// The device with work in flight that draws the largest share of its limit.
    pub draw: Option<PowerDraw>,
    /// Why some process could be active unseen, if one could.
    pub blind: Option<String>,
}

impl StallEvidence {
    /// For how long there has been both no progress and a wait for it.
    pub fn stuck_for(&self) -> Duration {
        self.quiet_for.min(self.waited_for)
    }

    fn merge(&mut self, other: &Self) {
        self.quiet_for = self.quiet_for.min(other.quiet_for);
        self.waited_for = self.waited_for.max(other.waited_for);
        self.calm_for = self.calm_for.min(other.calm_for);
        if other.waiting.count > self.waiting.count {
            self.wait.clone_from(&other.wait);
        }
        self.waiting.merge(&other.waiting);
        self.active.merge(&other.active);
        self.resting.merge(&other.resting);
        self.activity = self.activity.into_iter().chain(other.activity).max_by_key(|activity| activity.1);
        self.draw = PowerDraw::highest(self.draw.into_iter().chain(other.draw));
        self.blind = self.blind.take().or_else(|| other.blind.clone());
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

/// A job's processes over the window.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Hosts {
    /// The time of the processes' lanes.
    pub time: HostSums,
    /// The ranks' time.
    pub mpi: MpiSums,
    /// The rank with the largest share outside MPI.
    pub straggler: Option<ProcessName>,
    /// The time for which samples stand, each of a process that was not waiting for a device.
    pub sampled: Duration,
    /// The part of that in which it was on the CPU, ready for it, or waiting for a disk.
    pub busy: Duration,
}

impl Hosts {
    fn merge(&mut self, other: &Self) {
        if other.mpi.best_rank > self.mpi.best_rank {
            self.straggler = other.straggler;
        }
        self.time = self.time.plus(other.time);
        self.mpi.merge_node(&other.mpi);
        self.sampled = self.sampled.plus(other.sampled);
        self.busy = self.busy.plus(other.busy);
    }
}

/// One device over the window.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DeviceUse {
    /// Which device it is.
    pub id: DeviceId,
    /// The device is allocated to the job, or one of the job's processes is on it.
    pub held: bool,
    /// The job's process on it, if there is just one.
    pub user: Option<ProcessName>,
    /// The job's work on it, where that was traced.
    pub shares: Option<Shares>,
    /// The driver's mean utilisation, from 0 to 1, if it is current.
    pub sampled: Option<f64>,
    /// For how long it has been idle, up to now and for certain.
    pub idle_for: Duration,
}

/// A device's work as shares of its known time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Shares {
    /// Kernels that compute.
    pub kernel: f64,
    /// Collective kernels.
    pub collective: f64,
    /// Copies and fills.
    pub copy: f64,
}

impl Shares {
    /// `None` if the time is mostly unknown.
    pub fn of(time: &DeviceTime) -> Option<Self> {
        let (known, busy) =
            (Some(time.known()).filter(|&known| known >= time.incomplete)?, time.known_busy());
        Some(Self {
            kernel: share(busy.kernel, known)?,
            collective: share(busy.collective, known)?,
            copy: share(busy.copy, known)?,
        })
    }

    pub(super) fn busy(&self) -> f64 {
        self.kernel + self.collective + self.copy
    }
}
