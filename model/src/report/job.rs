//! A job's report.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use derive_more::Display;
use serde::{Deserialize, Serialize};

use super::{Allocation, AllocationEvidence, DeviceIdentity, Gap, JobVerdict, Process, Resources, Totals};
use crate::costs::Costs;
use crate::stacks::Stacks;
use crate::verdict::ProcessEvidence;
use crate::{DeviceId, RegionSums, Sums, Timeline};

/// A job's ID, such as `run:4711` or `session:12`.
#[derive(Clone, Debug, Display, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct JobId(pub Arc<str>);

impl JobId {
    /// The text of the ID.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// The ID of a job in the history whose original ID has been reused.
    pub fn numbered(&self, number: u64) -> Self {
        Self(format!("{self}~{number}").into())
    }

    /// Undoes [`Self::numbered`].
    pub fn split(id: &str) -> Option<(&str, u64)> {
        id.rsplit_once('~').and_then(|(id, number)| Some((id, number.parse().ok()?)))
    }
}

/// One user's processes that belong together.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Job {
    /// Unique in the snapshot.
    pub id: JobId,
    /// Unique in the history, where an ID can come again. A later job has a greater one.
    pub record: u64,
    /// When these figures were taken.
    pub updated: SystemTime,
    /// The job's owner.
    pub uid: u32,
    /// The command line given to `run`, else the name of its first process.
    pub command: Arc<str>,
    /// That first process's command line, with its secrets masked, where it could be read.
    #[serde(default)]
    pub command_line: Option<Arc<str>>,
    /// When the job was first seen at work.
    pub started: SystemTime,
    /// When the job ended. `None` while it runs.
    pub ended: Option<SystemTime>,
    /// The measured span, or from `started` on where nothing was measured, less `suspended`.
    pub elapsed: Duration,
    /// The time for which the job was stopped or frozen, which is in no other figure.
    #[serde(default)]
    pub suspended: Duration,
    /// The sums over the whole span. Its `devices` match this job's, one for one.
    pub sums: Sums,
    /// Gives the sums of windows, whose `devices` match this job's too.
    pub timeline: Timeline,
    /// The totals of the job's processes, added up.
    pub totals: Totals,
    /// The devices that the job has held or used, in the order in which that became known.
    pub devices: Vec<JobDevice>,
    /// The job's running processes and the latest of those that have ended, in the order of discovery.
    pub processes: Vec<Arc<Process>>,
    /// Ended processes that are no longer listed. They stay in every sum.
    pub unlisted_processes: u64,
    /// The MPI ranks seen on this node.
    #[serde(rename = "ranks_here")]
    pub local_ranks: u32,
    /// The ranks on all nodes, where the launcher said.
    #[serde(rename = "ranks_total")]
    pub total_ranks: Option<u32>,
    /// Another ID of the same job.
    pub alias: Option<Arc<str>>,
    /// What the job's scheduler says of the job, by name. The values may be the job's own text.
    #[serde(default)]
    pub labels: BTreeMap<String, String>,
    /// The number of the job's nodes, where its scheduler said.
    pub nodes: Option<u32>,
    /// The job's claim on devices, where anything tells of one.
    pub allocation: Option<Allocation>,
    /// The job's CPU time and memory.
    pub resources: Resources,
    /// What was not seen.
    pub gaps: Vec<Gap>,
    /// The job's regions, in the order in which they were first seen.
    pub regions: Vec<Region>,
    /// The costliest calls, call sites and kernels.
    #[serde(default)]
    pub costs: Arc<Costs>,
    /// The job's verdict.
    #[serde(rename = "judgement")]
    pub verdict: Arc<JobVerdict>,
    /// The job's stacks from when it was held up.
    #[serde(default)]
    pub stacks: Option<Arc<Stacks>>,
}

/// The regions of one name in all of a job's processes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Region {
    /// Unique in the job.
    pub name: Arc<str>,
    /// The sums over the whole job.
    pub totals: RegionSums,
}

/// A device that a job has held or used. Its time and counts are in [`Job::sums`], at the same index.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JobDevice {
    /// The device's identity.
    pub device: Arc<DeviceIdentity>,
    /// Whether the job is known to hold the device, or to have held it.
    pub allocated: bool,
    /// How that is known.
    pub evidence: Option<AllocationEvidence>,
    /// Whether a process of the job has been seen on the device.
    pub used: bool,
    /// The most memory that the job's processes held at once, where the driver says.
    pub peak_memory_bytes: Option<u64>,
}

impl Job {
    /// Whether the job holds the device now.
    pub fn holds(&self, device: &DeviceId) -> bool {
        let Some(allocation) = self.allocation.as_ref().filter(|_| self.ended.is_none()) else {
            return false;
        };
        (allocation.evidence == AllocationEvidence::Variables || allocation.reserved.contains(device))
            && self.devices.iter().any(|own| own.allocated && own.device.id == *device)
    }

    /// The part of the job that a list shows.
    pub fn summary(&self) -> Self {
        Self {
            timeline: self.timeline.without_past(),
            processes: Vec::new(),
            verdict: Arc::new(self.verdict.summary()),
            stacks: None,
            costs: Arc::default(),
            unlisted_processes: self.unlisted_processes.saturating_add(self.processes.len() as u64),
            ..self.clone()
        }
    }

    /// An estimate of the bytes that the job takes, in memory and as JSON.
    pub fn size_estimate(&self) -> usize {
        let processes: usize = self.processes.iter().map(|process| process.size_estimate()).sum();
        let points =
            self.timeline.points().len() * (1 + self.devices.len()) + self.timeline.process_rows() / 2;
        let waits: usize = self.verdict.evidence.processes.iter().map(ProcessEvidence::size_estimate).sum();
        let frames = self.stacks.as_ref().map_or(0, |stacks| stacks.frame_count());
        let regions: usize = self.regions.iter().map(|region| 4 + 2 * region.totals.devices.len()).sum();
        256 * (16 + frames + regions + points) + processes + waits + self.costs.size_estimate()
    }

    /// Changes every time of day in the report.
    pub fn adjust_times(&mut self, adjust: impl Fn(SystemTime) -> SystemTime) {
        let apply = |time: &mut SystemTime| *time = adjust(*time);
        let JobVerdict { since, evidence, .. } = Arc::make_mut(&mut self.verdict);
        evidence.time.iter_mut().chain(evidence.first_death.iter_mut().map(|it| &mut it.at)).for_each(apply);
        [&mut self.updated, &mut self.started, since].into_iter().chain(&mut self.ended).for_each(apply);
        self.stacks.iter_mut().for_each(|stacks| apply(&mut Arc::make_mut(stacks).taken));
        for process in self.processes.iter_mut().map(Arc::make_mut) {
            apply(&mut process.started);
            process.ended.iter_mut().for_each(|(time, _)| apply(time));
        }
    }

    /// Ends the job at its checkpoint, if it was running then. For a job that no later daemon has resumed.
    pub fn cut_short(mut self) -> Self {
        if self.ended.is_none() {
            self.ended = Some(self.updated);
            self.gaps.push(Gap::CutShort);
            self.regions.iter_mut().for_each(|region| region.totals.open = false);
            for process in self.processes.iter_mut().filter(|process| process.ended.is_none()) {
                Arc::make_mut(process).mark_lost(self.updated);
            }
        }
        self
    }
}
