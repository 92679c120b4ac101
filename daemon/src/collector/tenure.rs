//! A job's standing with its scheduler: how long it lives, and what it takes of the host meanwhile.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use gputally_model::report::Resources;
use gputally_model::{Additive, Nanos};
use serde::{Deserialize, Serialize};

use super::Round;
use super::holdings::Holdings;
use crate::jobs::{Finding, JobKey, Life, Pid, Registration, Stat, Subject, waited_cpu};

/// A job has one path in most hierarchies, and a pod may have one for each container.
const MOST_CGROUPS: usize = 32;

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Tenure {
    /// The key under which the survey reports on it.
    pub key: Option<JobKey>,
    pub alias: Option<Arc<str>>,
    pub registration: Option<Registration>,
    cgroups: Vec<String>,
    /// The command of `gputally run`.
    pub launcher: Option<Life>,
    /// Its processes at the latest survey, whether they use a runtime or not.
    #[serde(skip)]
    pub members: Vec<Life>,
    /// When it was last known to have a process.
    alive: Option<Nanos>,
    /// Since when it has been known to have none.
    empty_since: Option<Nanos>,
    /// This daemon, and not only an earlier one, has seen it with a process.
    #[serde(skip)]
    was_seen_alive: bool,
    /// When it last had a process, if it lost them all while no daemon was watching.
    #[serde(default)]
    vanished: Option<Nanos>,
    /// When Slurm's Prolog ran for it. Such a job lasts until its Epilog, with processes or without.
    #[serde(default)]
    pub term: Option<SystemTime>,
    /// When an operator ended it.
    closed: Option<Nanos>,
    /// The processes that were running when it ended, and since when, until an event has told of them.
    pub survivors: Vec<(Life, Nanos)>,
    /// Those of them that had a segment, with its inode. Their time so far is in this job's figures.
    #[serde(default)]
    pub counted: Vec<(Life, u64)>,
    pub holdings: Holdings,
    nodes: Option<u32>,
    meter: Meter,
}

impl Tenure {
    /// Whether a scheduler decides when it ends. Any other job ends with its last process.
    pub fn is_scheduled(&self) -> bool {
        self.registration.is_some() || !self.cgroups.is_empty()
    }

    /// The process whose descendants are the job's.
    pub fn root(&self) -> Option<Life> {
        self.registration.as_ref().and_then(|it| it.root).or(self.launcher)
    }

    pub fn is_closed(&self) -> bool {
        self.closed.is_some()
    }

    /// Whether it was ended by an operator, and has left nothing behind by which it could be found.
    pub fn is_spent(&self) -> bool {
        self.is_closed() && (self.cgroups.is_empty() || self.empty_since.is_some())
    }

    /// The moment from which it accrues nothing.
    pub fn until(&self) -> Option<Nanos> {
        self.closed.into_iter().chain(self.empty_since).chain(self.vanished).min()
    }

    /// When a scheduled job ended.
    pub fn end(&self, round: &Round) -> Option<Nanos> {
        let is_past = |since: Nanos| round.clock.now().since(since) >= round.settings.jobs.end_grace;
        self.until().filter(|_| self.is_closed() || self.empty_since.is_some_and(is_past))
    }

    pub fn close(&mut self, now: Nanos) {
        self.closed.get_or_insert(now);
    }

    /// `missed` is the first part of the term, in which no daemon knew of the job.
    pub fn begin_term(&mut self, started: SystemTime, missed: Duration) {
        (self.term, self.empty_since, self.vanished) = (Some(started), None, None);
        self.holdings.missed += missed;
    }

    pub fn add_cgroups(&mut self, paths: &[String]) {
        for path in paths {
            if !self.cgroups.contains(path) && self.cgroups.len() < MOST_CGROUPS {
                self.cgroups.push(path.clone());
            }
        }
    }

    /// It has a process `now`.
    pub fn enliven(&mut self, now: Nanos) {
        (self.alive, self.empty_since) = (self.alive.max(Some(now)), None);
        (self.was_seen_alive, self.vanished) = (true, None);
    }

    pub fn register(&mut self, later: Registration, now: Nanos) {
        self.add_cgroups(later.cgroup.as_slice());
        if later.root.is_some() {
            self.enliven(now);
        }
        self.registration.get_or_insert_default().amend(later);
        self.holdings.reconsider();
    }

    pub fn subject(&self, processes: impl Iterator<Item = Life>) -> Option<Subject> {
        Some(Subject {
            key: self.key.clone()?,
            cgroups: self.cgroups.clone(),
            named_cgroup: self.registration.as_ref().and_then(|it| it.cgroup.clone()),
            root: self.registration.as_ref().and_then(|it| it.root),
            processes: processes.chain(self.launcher).collect(),
        })
    }

    /// Takes what the survey has found since `began`.
    pub fn take(&mut self, finding: &Finding, began: Nanos) {
        self.add_cgroups(&finding.cgroups);
        let is_whole = finding.cgroups.len() >= self.cgroups.len();
        match finding.is_alive {
            Some(true) => self.enliven(began),
            // A cgroup that has never had a process is waiting for its job.
            Some(false) if self.term.is_some() && !self.is_closed() => {}
            Some(false) if is_whole && (self.is_closed() || self.alive.is_some_and(|at| at < began)) => {
                if self.empty_since.is_none() && !self.was_seen_alive && !self.is_closed() {
                    self.vanished = self.alive;
                }
                self.empty_since.get_or_insert(began);
            }
            _ => {}
        }
        self.nodes = self.nodes.max(finding.nodes);
        self.members = finding.members.clone();
        self.holdings.take(finding);
        self.meter.take(finding);
    }

    pub fn nodes(&self) -> Option<u32> {
        self.registration.as_ref().and_then(|it| it.nodes).or(self.nodes)
    }

    pub fn resources(&self, has_ended: bool) -> Resources {
        let Meter { earlier_cgroups, cgroup, gone, running, memory_bytes, peak_memory_bytes, .. } =
            &self.meter;
        let by_cgroup = cgroup.map(|time| time.plus(*earlier_cgroups));
        let by_process = running.values().map(|(_, time)| *time).chain(*gone).reduce(Additive::plus);
        // A command of `run` that has been waited for is counted in full, with all that it waited for.
        let by_wait = self.launcher.filter(|_| has_ended).and_then(|_| waited_cpu());
        Resources {
            cpu: by_cgroup.max(by_process).max(by_wait),
            is_cgroups: by_cgroup.is_some(),
            memory_bytes: memory_bytes.filter(|_| !has_ended),
            peak_memory_bytes: *peak_memory_bytes,
        }
    }
}

/// Keeps a job's CPU time from falling when its cgroup or its processes go.
#[derive(Default, Serialize, Deserialize)]
struct Meter {
    cgroup: Option<Duration>,
    /// The cgroup was missing at the latest look. Slurm makes it anew for each step, unless there is an extern one.
    lapsed: bool,
    earlier_cgroups: Duration,
    /// Each process's start time and CPU time.
    running: BTreeMap<Pid, (u64, Duration)>,
    gone: Option<Duration>,
    memory_bytes: Option<u64>,
    peak_memory_bytes: Option<u64>,
}

impl Meter {
    fn take(&mut self, finding: &Finding) {
        if std::mem::replace(&mut self.lapsed, finding.cpu.is_none()) && finding.cpu.is_some() {
            let earlier = self.cgroup.take_if(|earlier| Some(*earlier) > finding.cpu);
            self.earlier_cgroups = self.earlier_cgroups.plus(earlier.unwrap_or_default());
        }
        self.cgroup = self.cgroup.max(finding.cpu);
        let present = finding.process_cpu.iter().map(|(life, time)| (life.pid, (life.start_time, *time)));
        for (pid, (start_time, time)) in std::mem::replace(&mut self.running, present.collect()) {
            if self.running.get(&pid).is_some_and(|now| now.0 == start_time) {
                continue;
            }
            // One that has only left its devices may come back, with all of its time.
            if Stat::of(pid).is_some_and(|stat| stat.is_of(Life { pid, start_time })) {
                self.running.insert(pid, (start_time, time));
            } else {
                self.gone = self.gone.plus(Some(time));
            }
        }
        self.memory_bytes = finding.memory_bytes;
        self.peak_memory_bytes = self.peak_memory_bytes.max(finding.memory_bytes);
    }
}
