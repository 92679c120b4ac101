//! One job: its processes and its ledger.

use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use gputally_model::report::{self, Adapter, Gap, JobId};
use gputally_model::{Interval, ProcessNumber, RegionLedger};

use super::Round;
use super::census::{Census, Ranks, device_gaps};
use super::judge::{Judge, Subject};
use super::process::{Ending, Process};
use super::tenure::Tenure;
use super::unregistered::Unregistered;
use super::usage::{Present, Usage, Used};
use crate::jobs::Pid;
use crate::segments::Missed;

/// Ended processes that a job still lists.
const ENDED_PROCESSES: usize = 1024;

#[derive(Serialize, Deserialize)]
pub(super) struct Job {
    pub id: JobId,
    pub record: u64,
    pub uid: u32,
    command: Arc<str>,
    started: SystemTime,
    last_end: Option<SystemTime>,
    /// It runs even without processes, as the job of `run` does until its command ends.
    pub held_open: bool,
    pub running: BTreeMap<ProcessNumber, Process>,
    pub usage: Usage,
    pub tenure: Tenure,
    /// Its values are stored with the view.
    #[serde(skip)]
    listed: BTreeMap<ProcessNumber, Arc<report::Process>>,
    /// The ended processes in `listed`, in the order of their ends.
    listed_ended: VecDeque<ProcessNumber>,
    unlisted: u64,
    ended: Census,
    ranks: Ranks,
    peak_pinned_bytes: Option<u64>,
    refused: Option<(u64, Arc<str>)>,
    #[serde(default)]
    unregistered: Unregistered,
    /// `None` when something has changed. A job that has ended keeps its view.
    #[serde(skip)]
    view: Option<Arc<report::Job>>,
    /// The time for which no daemon was watching it.
    unwatched: Duration,
    judge: Judge,
}

impl Job {
    pub fn new(id: JobId, record: u64, uid: u32, command: Arc<str>, started: SystemTime) -> Self {
        Self {
            id,
            record,
            uid,
            command,
            started,
            last_end: None,
            held_open: false,
            running: BTreeMap::new(),
            usage: Usage::default(),
            tenure: Tenure::default(),
            listed: BTreeMap::new(),
            listed_ended: VecDeque::new(),
            unlisted: 0,
            ended: Census::default(),
            ranks: Ranks::default(),
            peak_pinned_bytes: None,
            refused: None,
            unregistered: Unregistered::default(),
            view: None,
            unwatched: Duration::ZERO,
            judge: Judge::new(started),
        }
    }

    /// When it ended, once that is published.
    pub fn ended(&self) -> Option<SystemTime> {
        self.view.as_ref()?.ended
    }

    /// The serials of its view's processes.
    pub fn serials(&self) -> Vec<ProcessNumber> {
        self.listed.keys().copied().collect()
    }

    /// Takes back what is stored apart from it. `unwatched` is the time since its checkpoint.
    pub fn restore(&mut self, view: Arc<report::Job>, serials: Vec<ProcessNumber>, unwatched: Interval) {
        self.listed = serials.into_iter().zip(view.processes.iter().cloned()).collect();
        for (serial, process) in &mut self.running {
            self.listed.get(serial).inspect(|view| process.restore(view, unwatched.start));
        }
        let unwatched = if view.ended.is_none() { unwatched } else { Interval::default() };
        self.usage.ledger.resume(view.timeline.clone(), unwatched);
        self.unwatched += unwatched.length();
        self.view = Some(view);
    }

    /// A measure of the memory that it takes, in units of about a kilobyte.
    pub fn weight(&self) -> usize {
        let waypoints = self.view.as_ref().map_or(0, |view| view.timeline.points().len());
        let devices: usize = self.listed.values().map(|process| process.devices.len()).sum();
        let rows = self.view.as_ref().map_or(0, |view| view.timeline.process_rows());
        4 + self.listed.len()
            + rows / 10
            + self.usage.regions.weight()
            + (devices + waypoints * (1 + self.usage.devices.len())) / 4
    }

    /// Takes the word of its cgroup for who runs what in it, while all that is known is root's.
    pub fn adopt(&mut self, owner: Option<u32>, command: &Arc<str>) {
        let owner = owner.filter(|_| self.uid == 0 && self.tenure.registration.is_none());
        let command = (owner.is_some() || self.command.is_empty()).then(|| Arc::clone(command));
        self.describe(owner.unwrap_or(self.uid), command);
    }

    /// It goes on, if it had ended.
    pub fn describe(&mut self, uid: u32, command: Option<Arc<str>>) {
        self.uid = uid;
        self.command = command.unwrap_or_else(|| Arc::clone(&self.command));
        self.view = None;
    }

    /// Slurm's Prolog ran at `started`, and up to `missed` has gone by since then without a daemon.
    pub fn begin_term(&mut self, started: SystemTime, missed: Duration) {
        let missed = missed.min(self.started.duration_since(started).unwrap_or_default());
        self.tenure.begin_term(started, missed);
        self.started = self.started.min(started);
        self.unwatched += missed;
    }

    pub fn add(&mut self, process: Process) {
        // Slurm's own names for what it starts say nothing of the job.
        if ["slurm_script", "slurmstepd"].contains(&&*self.command) {
            self.command = Arc::clone(&process.identity.command);
        }
        self.adopt(None, &process.identity.command);
        if process.has_segment() {
            self.unregistered.note_arrival(&process.identity);
        }
        self.running.insert(process.serial(), process);
        self.view = None;
    }

    /// Forgets a process that a driver listed, now that its segment has been found.
    pub fn forget(&mut self, serial: ProcessNumber) {
        self.running.remove(&serial);
        self.listed.remove(&serial);
    }

    pub fn note_refusal(&mut self, reason: Arc<str>) {
        self.refused = Some((self.refused.take().map_or(1, |(count, _)| count + 1), reason));
        self.view = None;
    }

    pub fn note_unmeasured(&mut self, pid: Pid, adapter: Adapter) {
        if self.unregistered.note_unmeasured(pid, adapter) {
            self.view = None;
        }
    }

    pub fn note_missed(&mut self, missed: &Missed) {
        if self.unregistered.note_missed(missed, self.ended().is_none().then_some(self.uid)) {
            self.view = None;
        }
    }

    /// Reads a process for the last time, and lets go of its segment.
    pub fn end(&mut self, serial: ProcessNumber, ending: Ending, round: &Round) {
        let Some(mut process) = self.running.remove(&serial) else { return };
        self.usage.regions.allow_for(round.period);
        let mut report = process.read(round, Some(ending), &mut self.usage);
        report.member.inspect(|member| self.usage.ledger.retire(round.clock.now(), member));
        self.ended.add(&report.view);
        self.judge.note_end(serial, &report.view, round.clock.now());
        self.ranks.add(process.rank);
        self.started = self.started.min(report.view.started);
        self.last_end = self.last_end.max(report.view.ended.map(|(when, _)| when));
        self.usage.regions.keep(&mut report.view.regions);
        self.listed.insert(serial, Arc::new(report.view));
        self.listed_ended.push_back(serial);
        if self.listed_ended.len() > ENDED_PROCESSES {
            let oldest = self.listed_ended.pop_front().and_then(|oldest| self.listed.remove(&oldest));
            oldest.inspect(|oldest| self.usage.regions.forget(&oldest.regions));
            self.unlisted += 1;
        }
        self.view = None;
    }

    /// Reads the running processes and gives the job's view.
    pub fn update(&mut self, round: &Round) -> Arc<report::Job> {
        if let Some(view) = self.view.as_ref().filter(|view| view.ended.is_some()) {
            return Arc::clone(view);
        }
        self.usage.regions.allow_for(round.period);
        self.usage.devices.iter_mut().for_each(|used| used.now = Present::default());
        let (mut census, mut members) = (self.ended.clone(), Vec::with_capacity(self.running.len()));
        for (&serial, process) in &mut self.running {
            let report = process.read(round, None, &mut self.usage);
            census.add(&report.view);
            census.lost += u64::from(process.is_missed());
            members.extend(report.member);
            self.ranks.add(process.rank);
            self.started = self.started.min(report.view.started);
            self.listed.insert(serial, Arc::new(report.view));
        }
        self.usage.sample(round.inventory, round.period);
        let registered = self.tenure.registration.as_ref().and_then(|it| it.devices.as_ref());
        let until = self.tenure.until().and_then(|until| Some(round.clock.wall(until)).max(self.last_end));
        self.tenure.holdings.update(registered, until.is_none(), &mut self.usage, round);
        let timeline = self.usage.ledger.update(round.clock.now(), members).clone();
        let mut sums = timeline.whole();
        let regions = self.usage.regions.update(round.clock.now(), sums.elapsed);

        let now = round.clock.wall(round.clock.now());
        let ended = match (self.held_open, self.running.is_empty()) {
            (true, _) => round.last.then_some(now),
            (false, _) if self.tenure.is_scheduled() => self.tenure.end(round).and(until),
            (false, empty) => empty.then(|| self.last_end.unwrap_or(now)),
        };
        let ended = ended.map(|ended| ended.max(self.started));
        self.unregistered.unmeasured().for_each(|adapter| census.add_trouble(adapter));
        let mut gaps = census.gaps(&self.ranks, self.refused.as_ref());
        gaps.extend(self.unregistered.gap());
        gaps.extend(device_gaps(&self.usage, &sums, ended.is_none()));
        gaps.extend((!self.unwatched.is_zero()).then_some(Gap::DaemonDown(self.unwatched)));
        if self.running.is_empty() && ended.is_some() {
            self.usage.ledger.release();
            self.usage.regions.ledgers.iter_mut().for_each(RegionLedger::release);
        } else if ended.is_some() {
            gaps.push(Gap::StillRunning(self.running.len() as u64));
        }
        let pinned = census.totals.pinned_bytes.max(census.totals.peak_pinned_bytes);
        self.peak_pinned_bytes = pinned.and(self.peak_pinned_bytes.max(pinned));
        let until = ended.or(until.filter(|_| self.running.is_empty())).unwrap_or(now);
        let lifetime = until.duration_since(self.started).unwrap_or_default();
        let allocation = self.tenure.holdings.view(lifetime, &self.usage, &mut sums);

        let mut view = report::Job {
            id: self.id.clone(),
            record: self.record,
            updated: now,
            uid: self.uid,
            command: Arc::clone(&self.command),
            started: self.started,
            ended,
            elapsed: timeline.span().map_or(lifetime, |span| span.length()),
            timeline,
            totals: report::Totals { peak_pinned_bytes: self.peak_pinned_bytes, ..census.totals },
            devices: self.usage.devices.iter().map(Used::view).collect(),
            sums,
            processes: self.listed.values().cloned().collect(),
            unlisted_processes: self.unlisted,
            ranks_here: self.ranks.here(&census),
            ranks_total: self.ranks.total,
            alias: self.tenure.alias.clone(),
            labels: BTreeMap::new(),
            nodes: self.tenure.nodes(),
            allocation,
            resources: self.tenure.resources(ended.is_some()),
            gaps,
            regions,
            verdict: Arc::clone(&self.judge.judgement),
        };
        let subject = Subject {
            view: &view,
            running: &self.running,
            listed: &self.listed,
            usage: &self.usage,
            tenure: &self.tenure,
        };
        self.judge.update(&subject, round);
        view.verdict = Arc::clone(&self.judge.judgement);
        Arc::clone(self.view.insert(Arc::new(view)))
    }
}
