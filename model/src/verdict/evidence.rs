//! What a verdict rests on. Nodes merge theirs, and the merged evidence is judged like any other.

use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use super::death::{DeathCause, FirstDeath};
use super::pause::StallEvidence;
use super::process::{ProcessEvidence, ProcessState};
use crate::additive::share;
use crate::process_facts::CpuUse;
use crate::{Additive, DeviceId, DeviceTime, HostSums, MpiSums, ProcessName};

/// All that is known of a job. The default knows nothing.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Evidence {
    /// When the evidence was gathered. `None` in a report from before that was recorded.
    #[serde(default)]
    pub time: Option<SystemTime>,
    /// The time that `hosts` and the devices' shares cover.
    pub window: Duration,
    /// How much of the job this is.
    pub reach: Coverage,
    /// What has gone on since its last progress, in short.
    pub pause: StallEvidence,
    /// What each process does, while the job makes no progress. Otherwise only the ranks that are long blocked.
    #[serde(default)]
    pub processes: Vec<ProcessEvidence>,
    /// The first of its ranks to end abnormally, unless the job has gone on since.
    #[serde(default)]
    pub first_death: Option<FirstDeath>,
    /// Whether the job's processes here run.
    #[serde(default)]
    pub presence: Presence,
    /// The job has ended. `pause` and `processes` are then from just before that.
    #[serde(default)]
    pub has_ended: bool,
    /// The job's processes.
    pub hosts: Hosts,
    /// The devices that it holds, or has used in the window.
    pub devices: Vec<DeviceUse>,
    /// Why figures are missing, if some are. It is the reason of an `UNKNOWN` that they cause.
    pub missing: Option<String>,
}

impl Evidence {
    /// Adds the same job's evidence from other nodes.
    pub fn merge(&mut self, mut other: Self) {
        self.window = self.window.max(other.window);
        self.reach.merge(&other.reach);
        match (self.presence, other.presence) {
            (_, Presence::Absent) => {}
            (Presence::Absent, _) => (self.time, self.pause) = (other.time, other.pause),
            _ => {
                // Only the time that both cover proves anything of the whole job.
                let earlier = self.time.into_iter().chain(other.time).min();
                [&mut *self, &mut other].into_iter().for_each(|evidence| evidence.rewind(earlier));
                self.pause.merge(&other.pause);
            }
        }
        self.presence = self.presence.min(other.presence);
        self.has_ended &= other.has_ended;
        self.processes.append(&mut other.processes);
        self.first_death =
            self.first_death.take().into_iter().chain(other.first_death).reduce(FirstDeath::merge);
        self.hosts.merge(&other.hosts);
        self.devices.append(&mut other.devices);
        self.missing = self.missing.take().or(other.missing);
    }

    /// As [`Self::merge`], for another pod. Kubernetes ends a job's pods one by one, with `SIGKILL` if they
    /// ignore `SIGTERM`, so what the others do after one was killed does not show that it failed.
    pub fn merge_pod(&mut self, other: Self) {
        let first = self.first_death.iter().chain(&other.first_death).min_by_key(|death| death.at).cloned();
        self.merge(other);
        self.first_death =
            first.filter(|death| death.cause == DeathCause::Unclear).or(self.first_death.take());
    }

    /// For how long every measured process has been seen in its present state.
    pub fn steady_for(&self) -> Duration {
        let measured = self.processes.iter().filter(|it| !it.is_auxiliary && !it.has_ended());
        measured.map(|process| process.state_for).min().unwrap_or_default()
    }

    /// Leaves out what was seen after `time`.
    fn rewind(&mut self, time: Option<SystemTime>) {
        let later = self.time.zip(time).and_then(|(own, time)| own.duration_since(time).ok());
        if let Some(by) = later.filter(|by| !by.is_zero()) {
            let StallEvidence { quiet_for, waited_for, calm_for, .. } = &mut self.pause;
            let own = self.processes.iter_mut().flat_map(|it| [&mut it.state_for, &mut it.rested_for]);
            own.chain([quiet_for, waited_for, calm_for]).for_each(|length| *length = length.minus(by));
        }
        self.time = time;
    }

    /// Turns the final evidence of a node on which the job has ended into what holds for it now.
    pub fn mark_gone(&mut self) {
        (self.presence, self.pause) = (Presence::Absent, StallEvidence::default());
        self.processes.retain(|process| process.mpi.is_some() || !process.nccl.is_empty());
        for process in self.processes.iter_mut().filter(|it| !it.has_ended()) {
            (process.state, process.waits) = (ProcessState::Ended(None), Vec::new());
        }
    }
}

/// Whether a job has processes on the nodes that some evidence covers. Nodes merge to the least.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Presence {
    /// Some process runs.
    #[default]
    Running,
    /// Every process is stopped or frozen.
    Suspended,
    /// No measured process is there, so these nodes say nothing about progress.
    Absent,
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
    /// The job has used MPI or a collective kernel, and may have peers that nothing has counted.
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
    /// The processes' use of CPUs. `None` in a report from before that was measured.
    #[serde(default)]
    pub cpu: Option<CpuUse>,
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
        self.cpu = self.cpu.plus(other.cpu);
    }

    /// The time of the lanes that are not OpenMP workers.
    pub(super) fn main_lanes(&self) -> Duration {
        self.time.states().total().minus(self.time.worker_lanes)
    }

    /// The shares of the lanes' time that were spent on a CPU, and waiting for one.
    pub(super) fn cpu_shares(&self) -> Option<(f64, f64)> {
        let (cpu, all) = (self.cpu?, self.time.states().total());
        let main_share = share(self.main_lanes(), all).filter(|&share| share > 0.0)?;
        let lanes = Some(cpu.covered.as_secs_f64() / main_share).filter(|&lanes| lanes > 0.0)?;
        // A process may have more busy threads than lanes.
        let whole = lanes.max(cpu.running.plus(cpu.queued).as_secs_f64());
        Some((cpu.running.as_secs_f64() / whole, cpu.queued.as_secs_f64() / whole))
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
    /// The job's work on it, where that was traced or sampled.
    pub shares: Option<Shares>,
    /// The shares rest on the driver's samples, which count a short wait in a collective as a kernel.
    #[serde(default)]
    pub is_sampled: bool,
    /// With sampled shares and NCCL: the share of the time in which its process lagged behind a peer on its node.
    #[serde(default)]
    pub late: Option<f64>,
    /// The latest XID since the job began.
    #[serde(default)]
    pub xid: Option<u32>,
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
