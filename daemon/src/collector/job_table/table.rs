//! The table itself: admits processes, updates jobs, and forgets the oldest that have ended.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use gputally_model::report::{self, JobId, ProcessEnd, Step};
use gputally_model::{DeviceId, DeviceIndex, Nanos, ProcessNumber, Samples};

use super::scheduled::Role;
use crate::collector::context::PollContext;
use crate::collector::job::Job;
use crate::collector::memory::{JOB_BYTES, MemoryShares, USED_UP};
use crate::collector::process::Process;
use crate::collector::process_exit::ProcessExit;
use crate::history::{QuotaHolder, QuotaHolders};
use crate::jobs::{JobKey, Registration, Resolver, Run};
use crate::os::steady_clock::serial_number;
use crate::os::{Clock, Pid, ProcessInfo, ProcessKey, Stat};
use crate::segments::{Admitted, Missed, Reservation, TorchRank};
use crate::snapshot::ThreadStates;

/// The most that finished jobs may weigh together: see [`Job::weight`].
const MAX_FINISHED_WEIGHT: usize = 6144;

/// A job's place in the order of discovery.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct JobNumber(pub u64);

#[derive(Default)]
pub(crate) struct JobTable {
    pub resolver: Option<Resolver>,
    pub(super) jobs: BTreeMap<JobNumber, Box<Job>>,
    pub(super) numbers: HashMap<JobKey, JobNumber>,
    /// The job of each running process.
    pub(super) job_of: HashMap<ProcessNumber, JobNumber>,
    pub(super) by_pid: HashMap<Pid, ProcessNumber>,
    /// The segments that are in ended jobs' figures though their processes ran on, and must not count again.
    pub(super) counted: Vec<(ProcessKey, u64)>,
    /// The last job or process number that was given out.
    pub(super) counter: u64,
    /// The latest job's record number in the history.
    pub(super) record: u64,
    pub forgotten: u64,
    /// Ended jobs are in the history too.
    pub has_history: bool,
    /// The records of the jobs that have been registered since the last checkpoints.
    pub registered: Vec<u64>,
    /// A job has ended since the last trim.
    any_ended: bool,
    pub memory: MemoryShares,
    /// When the log last told of a job that is not listed.
    pub(super) unlisted_logged: Option<Nanos>,
}

impl JobTable {
    pub fn running_processes(&self) -> usize {
        self.job_of.len()
    }

    /// What the threads are doing now. `None` if some process must be read in full.
    pub fn quick_poll(&mut self, clock: &Clock) -> Option<ThreadStates> {
        let mut states = ThreadStates::with_capacity(self.job_of.len());
        for process in self.jobs.values_mut().flat_map(|job| job.running.values_mut()) {
            states.insert(process.identity.pid.0, process.quick_poll(clock)?);
        }
        Some(states)
    }

    /// Whether some process's ring could overflow before the next routine poll.
    pub fn is_filling(&self) -> bool {
        self.jobs().flat_map(|job| job.running.values()).any(|process| process.is_filling())
    }

    pub fn jobs(&self) -> impl Iterator<Item = &Job> {
        self.jobs.values().map(Box::as_ref)
    }

    pub fn jobs_mut(&mut self) -> impl Iterator<Item = &mut Job> {
        self.jobs.values_mut().map(Box::as_mut)
    }

    /// The registrations of the jobs that run.
    pub fn registrations(&self) -> HashMap<JobId, Registration> {
        let running = self.jobs().filter(|job| job.ended().is_none());
        running.filter_map(|job| Some((job.id.clone(), job.lifecycle.registration.clone()?))).collect()
    }

    /// Makes `run`'s command the only job.
    pub fn open_run(&mut self, run: Run, command: Arc<str>, poll: &PollContext) {
        let number = self.number(run.key.clone(), &command, poll);
        let start_time = Stat::of(run.root).map_or(0, |stat| stat.start_time);
        let launcher = Some(ProcessKey { pid: run.root, start_time });
        self.jobs.entry(number).and_modify(|job| {
            (job.held_open, job.lifecycle.launcher) = (true, launcher);
            job.was_signalled = Some(false);
            job.usage.ledger.keep_full_resolution();
        });
        self.resolver = Some(Resolver::Run(run));
    }

    /// Takes a segment, and gives its process if that is running.
    pub fn admit(&mut self, admitted: Admitted, poll: &PollContext) -> Option<&mut Process> {
        if self.counted.contains(&(ProcessKey::of(&admitted.owner), admitted.inode)) {
            return None;
        }
        if let Some(&process_number) = self.by_pid.get(&admitted.owner.pid)
            && self.process(process_number).is_some_and(|known| known.awaits(&admitted))
        {
            let process =
                self.jobs.get_mut(self.job_of.get(&process_number)?)?.running.get_mut(&process_number)?;
            process.resume(admitted, poll.clock);
            return Some(process);
        }
        let (number, step) = self.place_if_room(&admitted.owner, poll)?;
        let gone = admitted.watch.has_exited(&admitted.owner);
        let mut process = Process::with_segment(self.next_number(), admitted, poll.clock);
        process.step = step;
        let (process_number, pid) = (process.number(), process.identity.pid);
        let unseen = |cause| ProcessExit { cause, just_now: false };
        let mut ending = process.poll_end(poll).map(|ending| unseen(ending.cause));
        ending = ending.or(gone.then_some(unseen(ProcessEnd::Killed)));

        if let Some(rival) = self.by_pid.get(&pid).and_then(|&process_number| self.process(process_number)) {
            let same_process = rival.identity.start_time == process.identity.start_time;
            process.is_torch_rank = same_process && rival.is_torch_rank;
            let superseded = unseen(if same_process { ProcessEnd::Replaced } else { ProcessEnd::Killed });
            match rival.number() {
                other if !rival.has_segment() => self.forget(other),
                _ if ending.is_some() => {}
                other if rival.started <= process.started => self.end(other, superseded, poll),
                _ => ending = Some(superseded),
            }
        }
        if let Some(ending) = ending {
            self.memory.charge(self.jobs.get_mut(&number)?, |job| {
                job.add(process);
                job.end(process_number, ending, poll);
            });
            return None;
        }
        self.add(number, process);
        self.jobs.get_mut(&number)?.running.get_mut(&process_number).map(Box::as_mut)
    }

    /// The job and step of a process for which there is memory. Any other counts as refused in its job.
    fn place_if_room(&mut self, process: &ProcessInfo, poll: &PollContext) -> Option<(JobNumber, Step)> {
        let has_room = self.memory.room(process.uid) > JOB_BYTES;
        let (number, step) =
            self.place(process, if has_room { Role::Listed } else { Role::Unmeasured }, poll)?;
        let job = self.jobs.get_mut(&number)?;
        if self.memory.charge(job, |job| job.memory.is_used_up(&job.usage)) {
            job.note_refusal(process, USED_UP.into());
            return None;
        }
        Some((number, step))
    }

    /// Takes a rank that was found from outside, and gives its process if no segment tells of its end.
    pub fn add_torch_rank(
        &mut self,
        (rank, reservation): (TorchRank, Option<Reservation>),
        poll: &PollContext,
    ) -> Option<&mut Process> {
        let pid = rank.process.pid;
        if !self.by_pid.contains_key(&pid) && reservation.is_some() {
            let place = self.place_if_room(&rank.process, poll)?;
            self.add_without_segment(rank.process.clone(), place, poll);
        }
        let number = self.by_pid.get(&pid)?;
        let process = self.jobs.get_mut(self.job_of.get(number)?)?.running.get_mut(number)?;
        (process.identity.start_time == rank.process.start_time && process.take_torch_rank(rank, reservation))
            .then_some(process)
    }

    pub fn note_missed(&mut self, missed: &Missed) {
        self.jobs.values_mut().for_each(|job| job.note_missed(missed));
    }

    /// Adds the processes that only a driver lists.
    pub fn add_listed(&mut self, poll: &PollContext) {
        for &pid in poll.listings.keys() {
            // A driver's list can be older than the death of a process on it.
            if !self.by_pid.contains_key(&pid)
                && Stat::of(pid).is_some_and(|stat| !stat.is_over())
                && let Some(identity) = ProcessInfo::of(pid)
                && let Some(place) = self.place(&identity, Role::Listed, poll)
            {
                self.add_without_segment(identity, place, poll);
            }
        }
    }

    fn add_without_segment(
        &mut self,
        identity: ProcessInfo,
        (number, step): (JobNumber, Step),
        poll: &PollContext,
    ) {
        let mut process = Process::without_segment(self.next_number(), identity, poll.clock);
        process.step = step;
        self.add(number, process);
    }

    /// Gives microjoules to a process's job, if that uses the device.
    pub fn charge(&mut self, pid: Pid, device: &DeviceId, amount: u64) -> bool {
        let home = self.by_pid.get(&pid).and_then(|process_number| self.job_of.get(process_number));
        let Some(usage) = home.and_then(|number| Some(&mut self.jobs.get_mut(number)?.usage)) else {
            return false;
        };
        let index = usage.devices.iter().position(|used| used.device.id == *device);
        let more = Samples { energy_microjoules: Some(amount), ..Samples::default() };
        index.map(|index| usage.ledger.sample(DeviceIndex(index), more)).is_some()
    }

    pub fn end(&mut self, process_number: ProcessNumber, ending: ProcessExit, poll: &PollContext) {
        if let Some(job) = self.leave(process_number).and_then(|number| self.jobs.get_mut(&number)) {
            self.memory.charge(job, |job| job.end(process_number, ending, poll));
        }
    }

    /// Reads every running process, and gives the views of [`Self::jobs`].
    pub fn update(&mut self, poll: &PollContext) -> Vec<Arc<report::Job>> {
        let running = self.jobs.values().flat_map(|job| job.running.values());
        let ends: Vec<_> =
            running.filter_map(|process| Some((process.number(), process.poll_end(poll)?))).collect();
        for (process_number, ending) in ends {
            self.end(process_number, ending, poll);
        }
        let pods: Vec<_> = self.jobs().filter_map(|job| job.grouped_view.clone()).collect();
        self.memory.recount(self.jobs.values().map(Box::as_ref));
        let update = |job: &mut Box<Job>| {
            let had_ended = job.ended().is_some();
            let view = match had_ended {
                true => job.update(&pods, poll),
                false => self.memory.charge(job, |job| job.update(&pods, poll)),
            };
            self.any_ended |= !had_ended && view.ended.is_some() && !job.held_open;
            view
        };
        self.jobs.values_mut().map(update).collect()
    }

    /// Forgets the oldest ended jobs of the user whose jobs take most memory, so that no user crowds out another.
    /// `views` are those of the last update, and lose the same jobs.
    pub fn trim(&mut self, views: &mut Vec<Arc<report::Job>>, may_go: impl Fn(&report::Job) -> bool) {
        if !std::mem::take(&mut self.any_ended) {
            return;
        }
        let (holders, mut by_user) =
            (QuotaHolders::current(), HashMap::<QuotaHolder, (usize, Vec<_>)>::new());
        let all: Vec<_> = self.jobs.keys().copied().zip(views.drain(..)).collect();
        for ((&number, job), (_, view)) in self.jobs.iter().zip(&all) {
            if let Some(ended) = job.ended().filter(|_| may_go(view)) {
                let (weight, (total, jobs)) =
                    (job.weight(), by_user.entry(holders.of_user(job.uid)).or_default());
                *total += weight;
                jobs.push((std::cmp::Reverse(ended), number, weight));
            }
        }
        by_user.values_mut().for_each(|(_, jobs)| jobs.sort_unstable());
        while by_user.values().map(|user| user.0).sum::<usize>() > MAX_FINISHED_WEIGHT {
            let Some((total, jobs)) = by_user.values_mut().max_by_key(|user| user.0) else { break };
            let Some((_, number, weight)) = jobs.pop() else { break };
            *total -= weight;
            self.jobs.remove(&number);
            self.forgotten += 1;
        }
        self.numbers.retain(|_, number| self.jobs.contains_key(number));
        let kept = all.into_iter().filter(|(number, _)| self.jobs.contains_key(number));
        views.extend(kept.map(|(_, view)| view));
    }

    pub(super) fn number(&mut self, key: JobKey, command: &Arc<str>, poll: &PollContext) -> JobNumber {
        if let Some(&number) = self.numbers.get(&key) {
            return number;
        }
        let id = self.free_id(&key);
        let (number, now) = (JobNumber(self.next_number().0), poll.clock.wall(poll.clock.now()));
        self.record = serial_number(self.record, now);
        let mut job = Job::new(JobId(id.into()), self.record, key.uid, Arc::clone(command), now);
        job.lifecycle.key = Some(key.clone());
        self.memory.add(job.uid, job.memory());
        self.jobs.insert(number, Box::new(job));
        self.numbers.insert(key, number);
        number
    }

    /// A job's ID: its name, with `@UID` if another user's job has that, and then a count if that is taken too.
    /// A scheduler may give a name out again to another user, and its job then gets no `@UID`.
    fn free_id(&self, JobKey { name, uid, .. }: &JobKey) -> String {
        let namesakes = self.jobs.values().filter(|job| job.id.as_str().starts_with(name));
        let owners: HashMap<_, _> = namesakes.map(|job| (job.id.as_str(), job)).collect();
        let is_other_users = owners
            .get(name.as_str())
            .is_some_and(|job| job.uid != *uid && !(*uid == 0 && job.lifecycle.is_scheduled()));
        let stem = if is_other_users { format!("{name}@{uid}") } else { name.clone() };
        let (mut id, mut count) = (stem.clone(), 1);
        while owners.contains_key(id.as_str()) {
            count += 1;
            id = format!("{stem}.{count}");
        }
        id
    }

    fn next_number(&mut self) -> ProcessNumber {
        self.counter += 1;
        ProcessNumber(self.counter)
    }

    pub(super) fn process(&self, process_number: ProcessNumber) -> Option<&Process> {
        self.jobs.get(self.job_of.get(&process_number)?)?.running.get(&process_number).map(Box::as_ref)
    }

    fn add(&mut self, number: JobNumber, process: Process) {
        if let Some(job) = self.jobs.get_mut(&number) {
            self.job_of.insert(process.number(), number);
            self.by_pid.insert(process.identity.pid, process.number());
            self.memory.charge(job, |job| job.add(process));
        }
    }

    fn forget(&mut self, process_number: ProcessNumber) {
        if let Some(job) = self.leave(process_number).and_then(|number| self.jobs.get_mut(&number)) {
            job.forget(process_number);
        }
    }

    /// Removes a process from the indices, and gives its job.
    fn leave(&mut self, process_number: ProcessNumber) -> Option<JobNumber> {
        let number = self.job_of.remove(&process_number)?;
        self.by_pid.remove(&self.jobs.get(&number)?.running.get(&process_number)?.identity.pid);
        Some(number)
    }
}
