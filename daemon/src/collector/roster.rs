//! Every job that the daemon knows, and which process is in which.

mod noted;
mod scheduled;
mod stored;
#[cfg(test)]
mod stored_tests;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use gputally_model::report::{self, Adapter, JobId, ProcessEnd};
use gputally_model::{DeviceId, DeviceIndex, ProcessNumber, Samples};

use super::Round;
use super::archive::Archive;
use super::events::serial_number;
use super::job::Job;
use super::process::{Ending, Process};
use crate::history::{Holder, Holders};
use crate::jobs::{Identity, JobKey, Life, Pid, Registration, Resolver, Run, Stat};
use crate::segments::{Admitted, Clock, Missed};
use crate::snapshot::Glance;

/// The most that finished jobs may weigh together: see [`Job::weight`].
const FINISHED_WEIGHT: usize = 6144;

/// A job's place in the order of discovery.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct JobNumber(u64);

#[derive(Default)]
pub(super) struct Roster {
    pub resolvers: Vec<Box<dyn Resolver>>,
    jobs: BTreeMap<JobNumber, Job>,
    numbers: HashMap<JobKey, JobNumber>,
    /// The running processes.
    homes: HashMap<ProcessNumber, JobNumber>,
    by_pid: HashMap<Pid, ProcessNumber>,
    /// The segments that an earlier daemon was done with, though their processes ran on.
    counted: Vec<(Life, u64)>,
    /// The last job number or serial that was given out.
    counter: u64,
    /// The latest job's place in the history.
    record: u64,
    pub forgotten: u64,
    /// Ended jobs are in the history too.
    is_archived: bool,
    /// The records of the jobs that have been registered since the last update.
    registered: Vec<u64>,
}

impl Roster {
    pub fn running_processes(&self) -> usize {
        self.homes.len()
    }

    /// What the threads are doing now. `None` if some process must be read in full.
    pub fn glance(&mut self, clock: &Clock) -> Option<Glance> {
        let mut glance = Glance::with_capacity(self.homes.len());
        for process in self.jobs.values_mut().flat_map(|job| job.running.values_mut()) {
            glance.insert(process.identity.pid.0, process.glance(clock)?);
        }
        Some(glance)
    }

    pub fn jobs(&self) -> impl Iterator<Item = &Job> {
        self.jobs.values()
    }

    /// The registrations of the jobs that run.
    pub fn registrations(&self) -> HashMap<JobId, Registration> {
        let running = self.jobs().filter(|job| job.ended().is_none());
        running.filter_map(|job| Some((job.id.clone(), job.tenure.registration.clone()?))).collect()
    }

    /// Makes `run`'s command the only job.
    pub fn open_run(&mut self, run: Run, command: Arc<str>, round: &Round) {
        let number = self.number(run.key().clone(), &command, round);
        let start_time = Stat::of(run.root()).map_or(0, |stat| stat.start_time);
        let launcher = Some(Life { pid: run.root(), start_time });
        self.jobs.entry(number).and_modify(|job| {
            (job.held_open, job.tenure.launcher) = (true, launcher);
            job.usage.ledger.keep_full_resolution();
        });
        self.resolvers = vec![Box::new(run)];
    }

    /// Takes a segment, and gives its process if that is running.
    pub fn admit(&mut self, admitted: Admitted, round: &Round) -> Option<&mut Process> {
        if self.counted.contains(&(Life::of(&admitted.owner), admitted.inode)) {
            return None;
        }
        if let Some(&serial) = self.by_pid.get(&admitted.owner.pid)
            && self.process(serial).is_some_and(|known| known.awaits(&admitted))
        {
            let process = self.jobs.get_mut(self.homes.get(&serial)?)?.running.get_mut(&serial)?;
            process.resume(admitted, round.clock);
            return Some(process);
        }
        let (number, step) = self.place(&admitted.owner, round)?;
        let gone = admitted.watch.has_exited(&admitted.owner);
        let mut process = Process::with_segment(self.next_serial(), admitted, round.clock);
        process.step = step;
        let (serial, pid) = (process.serial(), process.identity.pid);
        let unseen = |cause| Ending { cause, just_now: false };
        let mut ending = process.poll_end(round).map(|ending| unseen(ending.cause));
        ending = ending.or(gone.then_some(unseen(ProcessEnd::Killed)));

        if let Some(rival) = self.by_pid.get(&pid).and_then(|&serial| self.process(serial)) {
            let same_process = rival.identity.start_time == process.identity.start_time;
            let superseded = unseen(if same_process { ProcessEnd::Replaced } else { ProcessEnd::Killed });
            match rival.serial() {
                rival_serial if !rival.has_segment() => self.forget(rival_serial),
                _ if ending.is_some() => {}
                rival_serial if rival.started <= process.started => self.end(rival_serial, superseded, round),
                _ => ending = Some(superseded),
            }
        }
        if let Some(ending) = ending {
            let job = self.jobs.get_mut(&number)?;
            job.add(process);
            job.end(serial, ending, round);
            return None;
        }
        self.add(number, process);
        self.jobs.get_mut(&number)?.running.get_mut(&serial)
    }

    pub fn note_refusal(&mut self, sender: &Identity, reason: Arc<str>, round: &Round) {
        if let Some(job) = self.place(sender, round).and_then(|(number, _)| self.jobs.get_mut(&number)) {
            job.note_refusal(reason);
        }
    }

    /// Takes a process in which a look from outside found a runtime that is not measured.
    pub fn note_unmeasured(&mut self, process: &Identity, adapter: Adapter, round: &Round) {
        let known = self.by_pid.get(&process.pid).and_then(|&serial| self.process(serial));
        if !known.is_some_and(Process::has_segment)
            && let Some(job) = self.place(process, round).and_then(|(number, _)| self.jobs.get_mut(&number))
        {
            job.note_unmeasured(process.pid, adapter);
        }
    }

    pub fn note_missed(&mut self, missed: &Missed) {
        self.jobs.values_mut().for_each(|job| job.note_missed(missed));
    }

    /// Takes the processes that only a driver knows of.
    pub fn add_listed(&mut self, round: &Round) {
        for &pid in round.listings.keys() {
            // A driver's list can be older than the death of a process on it.
            if !self.by_pid.contains_key(&pid)
                && Stat::of(pid).is_some_and(|stat| !stat.is_over())
                && let Some(identity) = Identity::of(pid)
                && let Some((number, step)) = self.place(&identity, round)
            {
                let mut process = Process::without_segment(self.next_serial(), identity, round.clock);
                process.step = step;
                self.add(number, process);
            }
        }
    }

    /// Gives microjoules to a process's job, if that uses the device.
    pub fn charge(&mut self, pid: Pid, device: &DeviceId, amount: u64) -> bool {
        let home = self.by_pid.get(&pid).and_then(|serial| self.homes.get(serial));
        let Some(Job { usage, .. }) = home.and_then(|number| self.jobs.get_mut(number)) else { return false };
        let index = usage.devices.iter().position(|used| used.device.id == *device);
        let more = Samples { energy_microjoules: Some(amount), ..Samples::default() };
        index.map(|index| usage.ledger.sample(DeviceIndex(index), more)).is_some()
    }

    pub fn end(&mut self, serial: ProcessNumber, ending: Ending, round: &Round) {
        if let Some(job) = self.leave(serial) {
            job.end(serial, ending, round);
        }
    }

    /// Reads every running process, and gives the views of [`Self::jobs`]. The archive sees them before any is forgotten.
    pub fn update(&mut self, round: &Round, mut archive: Option<&mut Archive>) -> Vec<Arc<report::Job>> {
        let running = self.jobs.values().flat_map(|job| job.running.values());
        let ends: Vec<_> =
            running.filter_map(|process| Some((process.serial(), process.poll_end(round)?))).collect();
        for (serial, ending) in ends {
            self.end(serial, ending, round);
        }
        let (mut views, mut any_ended) = (BTreeMap::new(), false);
        for (&number, job) in &mut self.jobs {
            let had_ended = job.ended().is_some();
            views.insert(number, job.update(round));
            any_ended |= !had_ended && job.ended().is_some() && !job.held_open;
        }
        self.is_archived = archive.is_some();
        let registered = std::mem::take(&mut self.registered);
        if let Some(archive) = &mut archive {
            registered.into_iter().for_each(|record| archive.hasten(record));
            archive.save_jobs(views.values(), self, round);
        }
        if any_ended {
            self.trim(|number| archive.as_ref().is_none_or(|archive| archive.has(&views[&number])));
            views.retain(|number, _| self.jobs.contains_key(number));
        }
        views.into_values().collect()
    }

    /// Forgets the oldest finished jobs of whichever user's weigh most, so that none crowds out another.
    fn trim(&mut self, may_go: impl Fn(JobNumber) -> bool) {
        let (holders, mut by_user) = (Holders::current(), HashMap::<Holder, (usize, Vec<_>)>::new());
        for (&number, job) in &self.jobs {
            if let Some(ended) = job.ended().filter(|_| may_go(number)) {
                let (weight, (total, jobs)) =
                    (job.weight(), by_user.entry(holders.of_user(job.uid)).or_default());
                *total += weight;
                jobs.push((std::cmp::Reverse(ended), number, weight));
            }
        }
        by_user.values_mut().for_each(|(_, jobs)| jobs.sort_unstable());
        while by_user.values().map(|user| user.0).sum::<usize>() > FINISHED_WEIGHT {
            let Some((total, jobs)) = by_user.values_mut().max_by_key(|user| user.0) else { break };
            let Some((_, number, weight)) = jobs.pop() else { break };
            *total -= weight;
            self.jobs.remove(&number);
            self.forgotten += 1;
        }
        self.numbers.retain(|_, number| self.jobs.contains_key(number));
    }

    fn number(&mut self, key: JobKey, command: &Arc<str>, round: &Round) -> JobNumber {
        if let Some(&number) = self.numbers.get(&key) {
            return number;
        }
        let id = self.free_id(&key);
        let (number, now) = (JobNumber(self.next_serial().0), round.clock.wall(round.clock.now()));
        self.record = serial_number(self.record, now);
        self.jobs.insert(number, Job::new(JobId(id.into()), self.record, key.uid, Arc::clone(command), now));
        self.jobs.entry(number).and_modify(|job| job.tenure.key = Some(key.clone()));
        self.numbers.insert(key, number);
        number
    }

    /// The name, with `@UID` if another user's job has it, and then a count if that is taken too.
    /// A scheduler's name is its own, whoever it gave it to before.
    fn free_id(&self, JobKey { name, uid, .. }: &JobKey) -> String {
        let namesakes = self.jobs.values().filter(|job| job.id.as_str().starts_with(name));
        let owners: HashMap<_, _> = namesakes.map(|job| (job.id.as_str(), job)).collect();
        let is_anothers = owners
            .get(name.as_str())
            .is_some_and(|job| job.uid != *uid && !(*uid == 0 && job.tenure.is_scheduled()));
        let stem = if is_anothers { format!("{name}@{uid}") } else { name.clone() };
        let (mut id, mut count) = (stem.clone(), 1);
        while owners.contains_key(id.as_str()) {
            count += 1;
            id = format!("{stem}.{count}");
        }
        id
    }

    fn next_serial(&mut self) -> ProcessNumber {
        self.counter += 1;
        ProcessNumber(self.counter)
    }

    fn process(&self, serial: ProcessNumber) -> Option<&Process> {
        self.jobs.get(self.homes.get(&serial)?)?.running.get(&serial)
    }

    fn add(&mut self, number: JobNumber, process: Process) {
        if let Some(job) = self.jobs.get_mut(&number) {
            self.homes.insert(process.serial(), number);
            self.by_pid.insert(process.identity.pid, process.serial());
            job.add(process);
        }
    }

    fn forget(&mut self, serial: ProcessNumber) {
        if let Some(job) = self.leave(serial) {
            job.forget(serial);
        }
    }

    /// Strikes a process from the indices, and gives its job.
    fn leave(&mut self, serial: ProcessNumber) -> Option<&mut Job> {
        let job = self.jobs.get_mut(&self.homes.remove(&serial)?)?;
        self.by_pid.remove(&job.running.get(&serial)?.identity.pid);
        Some(job)
    }
}
