//! When a scheduler's job begins and ends, and the CPU time and memory that it uses meanwhile.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use gputally_model::report::Resources;
use gputally_model::{Additive, Nanos};
use serde::{Deserialize, Serialize};

use super::allocation::AllocationTracker;
use super::context::PollContext;
use crate::jobs::{JobKey, JobStatus, PollTarget, Registration, waited_cpu};
use crate::os::{Pid, ProcessKey};

/// A job has one path in most hierarchies, and a pod may have one for each container.
const MAX_CGROUPS: usize = 32;

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Lifecycle {
    /// The key under which the cgroup poller reports on the job.
    pub key: Option<JobKey>,
    pub alias: Option<Arc<str>>,
    #[serde(default)]
    pub labels: BTreeMap<String, String>,
    pub registration: Option<Registration>,
    cgroups: Vec<String>,
    /// The command of `gputally run`.
    pub launcher: Option<ProcessKey>,
    /// The job's processes at the latest cgroup poll, whether they use a runtime or not.
    #[serde(skip)]
    pub members: Vec<ProcessKey>,
    /// When the job was last known to have a process.
    alive: Option<Nanos>,
    /// Since when the job has been known to have no process.
    empty_since: Option<Nanos>,
    /// This daemon, and not only an earlier one, has seen the job with a process.
    #[serde(skip)]
    was_seen_alive: bool,
    /// When the job last had a process, if it lost them all while no daemon was watching.
    #[serde(default)]
    vanished: Option<Nanos>,
    /// When the scheduler's prolog ran. Such a job lasts until its epilog, with processes or without.
    #[serde(default, rename = "term")]
    pub prolog_at: Option<SystemTime>,
    /// When an operator ended the job.
    closed: Option<Nanos>,
    /// The processes that outlived the job, and since when, until an event has reported them.
    pub survivors: Vec<(ProcessKey, Nanos)>,
    /// The survivors that had a segment, with its inode. Their time so far is in this job's figures.
    #[serde(default)]
    pub counted: Vec<(ProcessKey, u64)>,
    #[serde(rename = "holdings")]
    pub allocation: AllocationTracker,
    nodes: Option<u32>,
    meter: ResourceMeter,
}

impl Lifecycle {
    /// Whether a scheduler decides when the job ends. Any other job ends with its last process.
    pub fn is_scheduled(&self) -> bool {
        self.registration.is_some() || !self.cgroups.is_empty()
    }

    /// The process whose descendants are the job's.
    pub fn root(&self) -> Option<ProcessKey> {
        self.registration.as_ref().and_then(|it| it.root).or(self.launcher)
    }

    pub fn is_closed(&self) -> bool {
        self.closed.is_some()
    }

    /// Whether an operator has ended the job, and no cgroup with processes is left of it.
    pub fn is_gone_for_good(&self) -> bool {
        self.is_closed() && (self.cgroups.is_empty() || self.empty_since.is_some())
    }

    /// The moment from which nothing more counts for the job.
    pub fn until(&self) -> Option<Nanos> {
        self.closed.into_iter().chain(self.empty_since).chain(self.vanished).min()
    }

    /// When a scheduled job ended.
    pub fn end(&self, poll: &PollContext) -> Option<Nanos> {
        let is_past = |since: Nanos| poll.clock.now().since(since) >= poll.settings.jobs.end_grace;
        self.until().filter(|_| self.is_closed() || self.empty_since.is_some_and(is_past))
    }

    pub fn close(&mut self, now: Nanos) {
        self.closed.get_or_insert(now);
    }

    /// `missed` is the time after the prolog in which no daemon knew of the job.
    pub fn set_prolog(&mut self, started: SystemTime, missed: Duration) {
        (self.prolog_at, self.empty_since, self.vanished) = (Some(started), None, None);
        self.allocation.missed += missed;
    }

    pub fn add_cgroups(&mut self, paths: &[String]) {
        for path in paths {
            if !self.cgroups.contains(path) && self.cgroups.len() < MAX_CGROUPS {
                self.cgroups.push(path.clone());
            }
        }
    }

    /// Notes that the job has a process `now`.
    pub fn mark_alive(&mut self, now: Nanos) {
        (self.alive, self.empty_since) = (self.alive.max(Some(now)), None);
        (self.was_seen_alive, self.vanished) = (true, None);
    }

    pub fn register(&mut self, later: Registration, now: Nanos) {
        self.add_cgroups(later.cgroup.as_slice());
        if later.root.is_some() {
            self.mark_alive(now);
        }
        self.registration.get_or_insert_with(|| later.clone()).amend(later);
        self.allocation.reconsider();
    }

    pub fn poll_target(&self, processes: impl Iterator<Item = ProcessKey>) -> Option<PollTarget> {
        Some(PollTarget {
            key: self.key.clone()?,
            cgroups: self.cgroups.clone(),
            named_cgroup: self.registration.as_ref().and_then(|it| it.cgroup.clone()),
            root: self.registration.as_ref().and_then(|it| it.root),
            processes: processes.chain(self.launcher).collect(),
        })
    }

    /// Takes what the cgroup poller has found since `began`.
    pub fn take(&mut self, status: &JobStatus, began: Nanos) {
        self.add_cgroups(&status.cgroups);
        let is_whole = status.cgroups.len() >= self.cgroups.len();
        match status.is_alive {
            Some(true) => self.mark_alive(began),
            // A cgroup that has never had a process is waiting for its job.
            Some(false) if self.prolog_at.is_some() && !self.is_closed() => {}
            Some(false) if is_whole && (self.is_closed() || self.alive.is_some_and(|at| at < began)) => {
                if self.empty_since.is_none() && !self.was_seen_alive && !self.is_closed() {
                    self.vanished = self.alive;
                }
                self.empty_since.get_or_insert(began);
            }
            _ => {}
        }
        self.nodes = self.nodes.max(status.hints.nodes);
        status.hints.add_labels_to(&mut self.labels);
        self.members = status.members.clone();
        self.meter.take(status);
    }

    /// Takes the names of the pod that the job is, if it is one. Its measured processes are in these `steps`.
    pub fn name_pod<'a>(&mut self, steps: impl Iterator<Item = &'a str>, poll: &PollContext) {
        if let Some(pod) = self.key.as_ref().and_then(|key| poll.pod(key)) {
            self.alias.get_or_insert_with(|| pod.alias().into());
            // The kubelet forgets a pod's GPUs once that has finished.
            let is_over = self.until().is_some() || pod.gpus.is_empty() && self.allocation.is_from_kubelet();
            let labels = pod.labels(steps).filter(|(name, _)| !is_over || !self.labels.contains_key(name));
            self.labels.extend(Vec::from_iter(labels));
        }
    }

    pub fn nodes(&self) -> Option<u32> {
        self.registration.as_ref().and_then(|it| it.nodes).or(self.nodes)
    }

    pub fn resources(&self, has_ended: bool) -> Resources {
        let ResourceMeter { earlier_cgroups, cgroup, gone, running, memory_bytes, peak_memory_bytes, .. } =
            &self.meter;
        let by_cgroup = cgroup.map(|time| time.plus(*earlier_cgroups));
        let by_process = running.values().map(|(_, time)| *time).chain(*gone).reduce(Additive::plus);
        // A command of `run` that has been waited for is counted in full, with all that it waited for.
        let by_wait = self.launcher.filter(|_| has_ended).and_then(|_| waited_cpu());
        Resources {
            cpu: by_cgroup.max(by_process).max(by_wait),
            cpu_from_cgroup: by_cgroup.is_some(),
            memory_bytes: memory_bytes.filter(|_| !has_ended),
            peak_memory_bytes: *peak_memory_bytes,
        }
    }
}

/// Keeps a job's CPU time from falling when its cgroup or its processes go.
#[derive(Default, Serialize, Deserialize)]
struct ResourceMeter {
    cgroup: Option<Duration>,
    /// The cgroup was missing at the latest poll. A scheduler may make it anew for each step.
    lapsed: bool,
    earlier_cgroups: Duration,
    /// Each process's start time and CPU time.
    running: BTreeMap<Pid, (u64, Duration)>,
    gone: Option<Duration>,
    memory_bytes: Option<u64>,
    peak_memory_bytes: Option<u64>,
}

impl ResourceMeter {
    fn take(&mut self, status: &JobStatus) {
        if std::mem::replace(&mut self.lapsed, status.cpu.is_none()) && status.cpu.is_some() {
            let earlier = self.cgroup.take_if(|earlier| Some(*earlier) > status.cpu);
            self.earlier_cgroups = self.earlier_cgroups.plus(earlier.unwrap_or_default());
        }
        self.cgroup = self.cgroup.max(status.cpu);
        let present = status.process_cpu.iter().map(|(key, time)| (key.pid, (key.start_time, *time)));
        for (pid, (start_time, time)) in std::mem::replace(&mut self.running, present.collect()) {
            if self.running.get(&pid).is_some_and(|now| now.0 == start_time) {
                continue;
            }
            // A process that has only left its devices may come back, with all of its time.
            if (ProcessKey { pid, start_time }).is_running() {
                self.running.insert(pid, (start_time, time));
            } else {
                self.gone = self.gone.plus(Some(time));
            }
        }
        self.memory_bytes = status.memory_bytes;
        self.peak_memory_bytes = self.peak_memory_bytes.max(status.memory_bytes);
    }
}
