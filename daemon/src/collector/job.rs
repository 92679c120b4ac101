//! One job: its processes and its ledger.

use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet, HashSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use gputally_model::report::{self, Adapter, JobId, ProcessEnd};
use gputally_model::{Interval, ProcessNumber};

use super::command_line::CommandLine;
use super::context::{PollContext, REPORT_COPIES};
use super::costs::JobCosts;
use super::cpu_meter::CpuContext;
use super::evidence::{VerdictTracker, stack_targets};
use super::exits::Exits;
use super::lifecycle::Lifecycle;
use super::memory::{JobMemory, USED_UP};
use super::process::Process;
use super::process_exit::ProcessExit;
use super::process_totals::{ProcessTotals, Ranks};
use super::span_figures::JobContext;
use super::suspension::JobSuspension;
use super::unmeasured::UnmeasuredProcesses;
use super::unregistered::Unregistered;
use super::usage::Usage;
use crate::jobs::{is_sandbox_command, is_schedulers_command};
use crate::os::{Pid, ProcessInfo, ProcessKey, is_launcher};
use crate::segments::Missed;
use crate::stacks::Targets;

/// Ended processes that a job still lists.
const MAX_ENDED_PROCESSES: usize = 1024;

#[derive(Serialize, Deserialize)]
pub(super) struct Job {
    pub id: JobId,
    pub record: u64,
    pub uid: u32,
    pub command: Arc<str>,
    /// The command line of the process whose name `command` is.
    #[serde(default)]
    pub command_line: CommandLine,
    pub started: SystemTime,
    pub last_end: Option<SystemTime>,
    /// The job runs even without processes, as the job of `run` does until its command ends.
    pub held_open: bool,
    /// Whether the job was cancelled, where that is known: `gputally run` got a signal, or the pod was deleted.
    #[serde(skip)]
    pub was_signalled: Option<bool>,
    #[serde(skip)]
    pub exits: Exits,
    #[serde(default)]
    pub suspension: JobSuspension,
    /// Boxed, because a map keeps room for eleven entries even when it is empty.
    pub running: BTreeMap<ProcessNumber, Box<Process>>,
    pub usage: Usage,
    #[serde(default)]
    pub costs: JobCosts,
    #[serde(rename = "tenure")]
    pub lifecycle: Lifecycle,
    /// The processes that the report lists. They are stored with the report.
    #[serde(skip)]
    pub listed: BTreeMap<ProcessNumber, Arc<report::Process>>,
    /// The ended processes in `listed`, in the order of their ends.
    listed_ended: VecDeque<ProcessNumber>,
    pub unlisted: u64,
    pub ended: ProcessTotals,
    pub ranks: Ranks,
    pub peak_pinned_bytes: Option<u64>,
    pub refused: Option<(u64, Arc<str>)>,
    #[serde(default)]
    pub unregistered: Unregistered,
    #[serde(default)]
    pub unmeasured: UnmeasuredProcesses,
    /// No scheduler holds the job open, and its figures and verdict have ended with its last listed process.
    /// They stay as they are until another is added, even if unmeasured processes keep the job running.
    #[serde(default)]
    pub has_final_figures: bool,
    /// The latest report, or `None` when something has changed. A job that has ended keeps its report.
    #[serde(skip)]
    pub view: Option<Arc<report::Job>>,
    /// The latest report of a pod of a group, even when something has changed.
    #[serde(skip)]
    pub grouped_view: Option<Arc<report::Job>>,
    /// The time for which no daemon was watching the job.
    pub unwatched: Duration,
    #[serde(rename = "judge")]
    pub verdicts: VerdictTracker,
    /// What was lost with unreadable parts of a checkpoint, in words for the report.
    #[serde(default)]
    pub lost: BTreeSet<Arc<str>>,
    #[serde(skip)]
    pub memory: JobMemory,
    /// See [`Self::suspendable`].
    #[serde(skip)]
    pub suspendable: Option<Arc<[ProcessKey]>>,
}

impl Job {
    pub fn new(id: JobId, record: u64, uid: u32, command: Arc<str>, started: SystemTime) -> Self {
        Self {
            id,
            record,
            uid,
            command,
            command_line: CommandLine::default(),
            costs: JobCosts::default(),
            started,
            last_end: None,
            held_open: false,
            was_signalled: None,
            exits: Exits::default(),
            suspension: JobSuspension::default(),
            running: BTreeMap::new(),
            usage: Usage::default(),
            lifecycle: Lifecycle::default(),
            listed: BTreeMap::new(),
            listed_ended: VecDeque::new(),
            unlisted: 0,
            ended: ProcessTotals::default(),
            ranks: Ranks::default(),
            peak_pinned_bytes: None,
            refused: None,
            unregistered: Unregistered::default(),
            unmeasured: UnmeasuredProcesses::default(),
            has_final_figures: false,
            view: None,
            grouped_view: None,
            unwatched: Duration::ZERO,
            verdicts: VerdictTracker::new(started),
            lost: BTreeSet::new(),
            memory: JobMemory::default(),
            suspendable: None,
        }
    }

    /// When the job ended, once that is published.
    pub fn ended(&self) -> Option<SystemTime> {
        self.view.as_ref()?.ended
    }

    /// Whether the job runs and makes no progress.
    pub fn is_held_up(&self) -> bool {
        !self.running.is_empty() && !self.verdicts.verdict.evidence.processes.is_empty()
    }

    /// The numbers of the processes in the report, in its order.
    pub fn process_numbers(&self) -> Vec<ProcessNumber> {
        self.listed.keys().copied().collect()
    }

    /// Restores the parts that are stored with the report. `unwatched` is the time since the checkpoint.
    pub fn restore(
        &mut self,
        view: Arc<report::Job>,
        process_numbers: Vec<ProcessNumber>,
        unwatched: Interval,
    ) {
        self.listed = process_numbers.into_iter().zip(view.processes.iter().cloned()).collect();
        for (process_number, process) in &mut self.running {
            self.listed.get(process_number).inspect(|view| process.restore(view, unwatched.start));
        }
        let unwatched = if view.ended.is_none() { unwatched } else { Interval::default() };
        self.usage.ledger.resume(view.timeline.clone(), unwatched);
        self.unwatched += unwatched.length();
        self.verdicts.restore(&view);
        self.costs.restore(&view.costs);
        self.usage.regions.shown.clone_from(&view.regions);
        self.view = Some(view);
    }

    /// Takes the ends of its processes, so far and from now on, for the result of a cancellation.
    pub fn cancel(&mut self) {
        self.was_signalled = Some(true);
        self.verdicts.cancel();
    }

    pub fn stack_targets(&self) -> Targets {
        stack_targets(self.record, self.uid, &self.running, &self.listed, &self.lifecycle)
    }

    /// Starts the regions afresh, with all that refers to them by index.
    pub fn reset_regions(&mut self) {
        self.usage.regions = Default::default();
        self.running.values_mut().for_each(|process| process.reset_regions());
        self.listed.values_mut().for_each(|process| Arc::make_mut(process).regions.clear());
    }

    /// Starts all measurements afresh. The processes that still run are then counted whole, from their segments.
    pub fn reset_measurements(&mut self) {
        let fresh =
            Self::new(self.id.clone(), self.record, self.uid, Arc::clone(&self.command), self.started);
        let old = std::mem::replace(self, fresh);
        (self.lifecycle, self.unwatched, self.lost) = (old.lifecycle, old.unwatched, old.lost);
        self.unmeasured = old.unmeasured;
    }

    /// An estimate of the bytes that the job takes while it runs.
    pub fn memory(&self) -> usize {
        if self.ended().is_some() { 0 } else { self.memory.total(&self.usage) }
    }

    /// The memory that the job takes once it has ended, in units of about a kilobyte.
    pub fn weight(&self) -> usize {
        let waypoints = self.view.as_ref().map_or(0, |view| view.timeline.points().len());
        let devices: usize = self.listed.values().map(|process| process.devices.len()).sum();
        let rows = self.view.as_ref().map_or(0, |view| view.timeline.process_rows());
        let frames = self.verdicts.stacks().map_or(0, |stacks| stacks.frame_count());
        4 + self.listed.len()
            + frames / 4
            + self.costs.size_estimate() / 1024
            + rows / 10
            + self.usage.regions.weight()
            + (devices + waypoints * (1 + self.usage.devices.len())) / 4
    }

    /// Takes the owner and command from the job's cgroup, while the job is unregistered and still counts as root's.
    pub fn adopt(&mut self, owner: Option<u32>, command: &Arc<str>) {
        let owner = owner.filter(|_| self.uid == 0 && self.lifecycle.registration.is_none());
        let is_unknown =
            self.command.is_empty() || is_sandbox_command(&self.command) && self.command != *command;
        let command = (owner.is_some() || is_unknown).then(|| Arc::clone(command));
        self.describe(owner.unwrap_or(self.uid), command);
    }

    /// Sets the owner and command, and reopens an ended job.
    pub fn describe(&mut self, uid: u32, command: Option<Arc<str>>) {
        self.uid = uid;
        if let Some(command) = command.filter(|command| *command != self.command) {
            (self.command, self.command_line) = (command, CommandLine::default());
        }
        self.view = None;
    }

    /// The scheduler's prolog ran at `started`, and up to `missed` has gone by since then without a daemon.
    pub fn set_prolog(&mut self, started: SystemTime, missed: Duration) {
        let missed = missed.min(self.started.duration_since(started).unwrap_or_default());
        self.lifecycle.set_prolog(started, missed);
        self.started = self.started.min(started);
        self.unwatched += missed;
    }

    /// Takes the job's command from a new process, unless it was given or an earlier process has said it.
    fn note_command(&mut self, process: &ProcessInfo, is_rank: bool) {
        let is_given =
            self.held_open || self.lifecycle.registration.as_ref().is_some_and(|it| !it.lacks_command);
        let name = &process.command;
        let is_launchers = !is_given && (self.command_line.is_launchers || is_launcher(&self.command));
        if is_schedulers_command(&self.command) || is_launchers {
            (self.command, self.command_line) = (Arc::clone(name), CommandLine::default());
        }
        self.adopt(None, name);
        let is_session = ["session:", "sid:"].iter().any(|kind| self.id.as_str().starts_with(kind));
        let is_ancestor =
            |other: &Process| process.lineage.ancestors.contains(&ProcessKey::of(&other.identity));
        if self.command == *name && self.command_line.text.is_none() && !is_given {
            self.command_line = CommandLine::of(process);
        } else if is_session && !is_rank && !self.running.values().any(|other| is_ancestor(other)) {
            self.command_line.follow_with(process, &self.command);
        }
    }

    pub fn add(&mut self, mut process: Process) {
        if self.awaits_first_process() {
            (self.command, self.command_line) =
                (Arc::clone(&process.identity.command), CommandLine::default());
        }
        if std::mem::take(&mut self.has_final_figures) && self.listed.is_empty() {
            // The figures begin with the first listed process.
            self.unmeasured.first_seen = Some(std::mem::replace(&mut self.started, process.started_wall));
            self.verdicts = VerdictTracker::new(self.started);
        }
        self.note_command(&process.identity, process.rank.0.is_some());
        for other in self.running.values_mut() {
            process.compare_ranks(other);
            other.compare_ranks(&process);
        }
        if process.has_segment() {
            self.unregistered.note_arrival(&process.identity);
            self.unmeasured.remove(ProcessKey::of(&process.identity));
        }
        self.memory.processes += process.memory();
        self.running.insert(process.number(), Box::new(process));
        self.view = None;
    }

    /// Forgets a process that a driver listed, now that its segment has been found.
    pub fn forget(&mut self, process_number: ProcessNumber) {
        self.running.remove(&process_number);
        self.listed.remove(&process_number);
    }

    pub fn note_refusal(&mut self, process: &ProcessInfo, reason: Arc<str>) {
        if self.add_unmeasured(process, true) {
            count_refusal(&mut self.refused, reason);
        }
    }

    pub fn note_unmeasured(&mut self, process: &ProcessInfo, adapter: Adapter) {
        self.unregistered.note_unmeasured(process.pid, adapter);
        self.add_unmeasured(process, false);
    }

    /// Remembers a process that is not measured. Gives true if this is its first refusal.
    fn add_unmeasured(&mut self, process: &ProcessInfo, was_refused: bool) -> bool {
        if self.awaits_first_process() && self.command_line.text.is_none() {
            self.note_command(process, false);
        }
        self.view = None;
        self.unmeasured.add(ProcessKey::of(process), was_refused)
    }

    /// Whether the job ends with its last process, and not when a scheduler or `run` says so.
    pub fn ends_by_itself(&self) -> bool {
        !self.held_open && !self.lifecycle.is_scheduled()
    }

    /// Whether the job ends by itself, and has had only unmeasured processes so far.
    fn awaits_first_process(&self) -> bool {
        self.ends_by_itself() && self.running.is_empty() && self.listed.is_empty()
    }

    pub fn note_missed(&mut self, missed: &Missed) {
        if self.unregistered.note_missed(missed, self.ended().is_none().then_some(self.uid)) {
            self.view = None;
        }
    }

    /// The processes that must all be stopped for the job to be suspended: the measured ones, or else those
    /// that drivers list, or else all that are known.
    pub fn suspendable(&mut self) -> Arc<[ProcessKey]> {
        let known = self.suspendable.take().filter(|_| self.view.is_some());
        let found = known.unwrap_or_else(|| self.find_suspendable().into());
        Arc::clone(self.suspendable.insert(found))
    }

    fn find_suspendable(&self) -> Vec<ProcessKey> {
        let running = |wanted: fn(&report::Process) -> bool| -> Vec<_> {
            let running = self.running.iter();
            let found = running.filter(|(process_number, _)| {
                self.listed.get(process_number).is_none_or(|view| wanted(view))
            });
            found.map(|(_, process)| ProcessKey::of(&process.identity)).collect()
        };
        let mut found =
            running(|view| view.host.is_some() || view.totals.startup.is_some() || view.is_torch_rank);
        if found.is_empty() {
            found = running(|view| view.level.is_none());
        }
        if found.is_empty() { self.lifecycle.members.clone() } else { found }
    }

    /// Reads a process for the last time, and lets go of its segment.
    pub fn end(&mut self, process_number: ProcessNumber, ending: ProcessExit, poll: &PollContext) {
        let Some(mut process) = self.running.remove(&process_number) else { return };
        self.memory.processes = self.memory.processes.saturating_sub(process.memory());
        if self.memory.is_used_up(&self.usage)
            && process.give_up(self.listed.get(&process_number).map(Arc::as_ref), poll.clock.now())
        {
            count_refusal(&mut self.refused, USED_UP.into());
        }
        self.usage.regions.set_budget(poll.period);
        let ended = self.ended_count();
        let cpu = &|| CpuContext { measured: measured_pids(&self.listed), ended };
        let context = JobContext { was_suspended: self.suspension.holds_figures, cpu_pace: None, cpu };
        let mut report = process.read(poll, Some(ending), &context, &mut self.usage);
        if process.was_watched {
            self.exits.order(&mut report.view);
        }
        report.member.inspect(|member| self.usage.ledger.retire(poll.clock.now(), member));
        self.ended.add(&report.view);
        // Such a process is counted as refused.
        self.ended.lost = self.ended.lost.saturating_sub(process.is_given_up.into());
        self.memory.report += REPORT_COPIES * report.view.size_estimate();
        self.costs.retire(&mut process, poll);
        self.verdicts.note_end(&report.view, process.segment(poll.clock).map(|(segment, _)| segment));
        self.ranks.add(&report.view, process.rank);
        self.started = self.started.min(report.view.started);
        self.last_end = self.last_end.max(report.view.ended.map(|(when, _)| when));
        let key = ProcessKey::of(&process.identity);
        let lacks_status = ending.cause == ProcessEnd::Killed && report.view.exit.is_none();
        if let Some(watch) = process.into_watch().filter(|_| lacks_status) {
            self.exits.await_reaping(process_number, key, watch, poll.clock.now());
        }
        self.usage.regions.keep(&mut report.view.regions);
        self.listed.insert(process_number, Arc::new(report.view));
        self.listed_ended.push_back(process_number);
        if self.listed_ended.len() > MAX_ENDED_PROCESSES {
            let oldest = self.listed_ended.pop_front().and_then(|oldest| self.listed.remove(&oldest));
            oldest.inspect(|oldest| self.usage.regions.forget(&oldest.regions));
            self.unlisted += 1;
        }
        self.view = None;
    }

    pub(super) fn ended_count(&self) -> u64 {
        self.unlisted + self.listed_ended.len() as u64
    }
}

pub(super) fn count_refusal(refused: &mut Option<(u64, Arc<str>)>, reason: Arc<str>) {
    *refused = Some((refused.take().map_or(1, |(count, _)| count + 1), reason));
}

pub(super) fn measured_pids(listed: &BTreeMap<ProcessNumber, Arc<report::Process>>) -> Arc<HashSet<Pid>> {
    Arc::new(
        listed.values().filter(|process| process.level.is_some()).map(|process| Pid(process.pid)).collect(),
    )
}
