//! The jobs that a scheduler begins and ends: those with a cgroup, and those that are registered.

use std::sync::Arc;
use std::time::Duration;

use gputally_model::Nanos;
use gputally_model::report::{Event, EventKind, JobId, ProcessEnd, Step};

use super::table::{JobNumber, JobTable};
use crate::collector::allocation::AllocationTracker;
use crate::collector::context::PollContext;
use crate::collector::job::Job;
use crate::collector::process_exit::ProcessExit;
use crate::commands::CommandError;
use crate::jobs::{CgroupPoller, Cgroups, JobKey, JobStatus, Placement, RegisterRequest, can_own};
use crate::os::{ProcessInfo, ProcessKey, Stat};

/// The most registered jobs that run at once. One that nobody ends would stay for ever.
const MAX_REGISTERED: usize = 4096;
/// How long a process that outlives its job is watched for, beyond the grace period.
const SURVIVOR_TIMEOUT: Duration = Duration::from_secs(60);

/// What a process is placed in a job for.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Role {
    Listed,
    /// Such a process gets no job where [`JobTable::takes_unmeasured`] says no.
    Unmeasured,
}

/// The key of a job whose name root has given.
pub(super) fn root_key(name: &str) -> JobKey {
    JobKey { name: name.to_owned(), uid: 0, instance: 0 }
}

impl JobTable {
    /// The job of a process, and its step there. A registration comes before the resolver.
    pub(super) fn place(
        &mut self,
        process: &ProcessInfo,
        role: Role,
        poll: &PollContext,
    ) -> Option<(JobNumber, Step)> {
        let resolver = self.resolver.as_ref()?;
        let is_registered = |placement: &Placement| {
            self.job_with(&placement.key).is_some_and(|job| {
                job.lifecycle.registration.is_some()
                    && job.uid == process.uid
                    && job.lifecycle.end(poll).is_none()
            })
        };
        let nested = resolver.nested(process).into_iter().rfind(is_registered);
        let placement = nested.or_else(|| resolver.resolve(process, |it| self.accepts(it, process)))?;
        let step = Step { name: placement.step.clone(), task: placement.task };
        let takes = |job: &Job| {
            job.lifecycle.end(poll).is_none()
                && job.lifecycle.registration.as_ref().is_some_and(|it| it.takes(process, job.uid))
        };
        let registered = self.jobs.iter().rev().find(|(_, job)| takes(job)).map(|(&number, _)| number);
        if role == Role::Unmeasured && registered.is_none() && !self.takes_unmeasured(&placement.key, poll) {
            return None;
        }
        let owner = placement.owner.or(can_own(process.uid).then_some(process.uid));
        let number = match (registered, &placement.cgroup) {
            (Some(number), _) => number,
            (None, None) => return Some((self.number(placement.key, &process.command, poll), step)),
            (None, Some(cgroup)) => {
                let number = self.open(placement.key, owner, &process.command, poll);
                let lifecycle = &mut self.jobs.get_mut(&number)?.lifecycle;
                if !placement.is_claimed || !lifecycle.is_scheduled() {
                    lifecycle.add_cgroups(std::slice::from_ref(cgroup));
                    lifecycle.mark_alive(poll.clock.now());
                }
                number
            }
        };
        Some((number, step))
    }

    /// A job that an operator has ended takes no more processes, and a dead process's own claim counts only
    /// for a job of its own user. That holds for root too, who may be a container's root.
    fn accepts(&self, placement: &Placement, process: &ProcessInfo) -> bool {
        let job = self.job_with(&placement.key);
        let owner = job.map(|job| job.uid).filter(|&uid| uid != 0).or(placement.owner);
        !job.is_some_and(|job| job.lifecycle.is_closed())
            && (!placement.is_claimed || owner.unwrap_or(0) == process.uid)
    }

    /// Finds or creates the job of a cgroup. The job counts as root's until its `owner` is known.
    fn open(&mut self, key: JobKey, owner: Option<u32>, command: &Arc<str>, poll: &PollContext) -> JobNumber {
        let is_other_users =
            |job: &Job| job.ended().is_some() && job.uid != 0 && owner.is_some_and(|it| it != job.uid);
        if self.job_with(&key).is_some_and(is_other_users) {
            self.retire(self.numbers[&key]);
        }
        let number = self.open_next_run(key, command, poll);
        self.jobs.entry(number).and_modify(|job| job.adopt(owner, command));
        number
    }

    /// As [`Self::number`], but a new job takes the ID of an earlier run that the history has.
    fn open_next_run(&mut self, key: JobKey, command: &Arc<str>, poll: &PollContext) -> JobNumber {
        if self.has_history && key.uid == 0 && !self.numbers.contains_key(&key) {
            let is_over = |job: &Job| job.ended().is_some() && job.lifecycle.survivors.is_empty();
            self.jobs.retain(|_, job| !is_over(job) || job.id.as_str() != key.name);
            self.numbers.retain(|_, number| self.jobs.contains_key(number));
        }
        self.number(key, command, poll)
    }

    /// Lets a later job have this one's keys.
    fn retire(&mut self, number: JobNumber) {
        self.numbers.retain(|_, own| *own != number);
        self.jobs.entry(number).and_modify(|job| job.lifecycle.key = None);
    }

    /// Registers a job, or adds to one that runs under the same name.
    pub fn register(
        &mut self,
        request: RegisterRequest,
        cgroups: &Cgroups,
        poll: &PollContext,
    ) -> Result<JobId, CommandError> {
        if !poll.can_resolve && request.devices.as_ref().is_some_and(|devices| !devices.is_empty()) {
            return Err(CommandError::NotNow(
                "the drivers have not listed their devices yet; try again".into(),
            ));
        }
        let registration = request.check(cgroups, poll.inventory).map_err(CommandError::Invalid)?;
        // Flux's cgroups are not root's, so its jobs have keys of their users'.
        let names = std::iter::once(&request.id).chain(&request.alias);
        let users = |name: &str| JobKey { uid: request.uid, ..root_key(name) };
        let forms = |name: &String| [root_key(name), users(name), users(&format!("{name}@{}", request.uid))];
        let keys: Vec<_> = names.flat_map(forms).collect();
        let known = keys.iter().filter_map(|key| self.numbers.get(key).copied());
        let runs = |it: &JobNumber| self.jobs.get(it).is_some_and(|job| job.lifecycle.end(poll).is_none());
        let (running, ended): (Vec<_>, Vec<_>) = known.partition(runs);
        if running.is_empty() && self.registered_jobs().count() >= MAX_REGISTERED {
            let why = format!("{MAX_REGISTERED} registered jobs are running; end those that are over");
            return Err(CommandError::NotNow(why));
        }
        let owner = running.first().and_then(|number| self.jobs.get(number)).map(|job| job.uid);
        if let Some(owner) = owner.filter(|&owner| owner != 0 && owner != request.uid) {
            let why = format!("{} is running as user {owner}, not {}; end it first", request.id, request.uid);
            return Err(CommandError::Invalid(why));
        }
        ended.into_iter().for_each(|number| self.retire(number));
        let number = running.first().copied();
        let number = number.unwrap_or_else(|| self.open_next_run(root_key(&request.id), &"".into(), poll));
        keys.into_iter().for_each(|key| _ = self.numbers.entry(key).or_insert(number));

        let job = self.jobs.get_mut(&number).ok_or_else(|| CommandError::NoSuchJob(request.id.clone()))?;
        let other_name = request.alias.into_iter().chain([request.id]).find(|name| name != job.id.as_str());
        job.lifecycle.alias = other_name.map(Arc::from).or(job.lifecycle.alias.take());
        let root = registration.root.and_then(|root| Stat::of(root.pid));
        root.inspect(|root| job.adopt(None, &root.command.as_str().into()));
        job.lifecycle.register(registration, poll.clock.now());
        job.describe(request.uid, request.command.map(Arc::from));
        self.registered.extend(self.has_history.then_some(job.record));
        Ok(job.id.clone())
    }

    /// Ends a scheduler's job. To end one twice changes nothing.
    pub fn close(&mut self, id: &str, poll: &PollContext) -> Result<JobId, CommandError> {
        let by_id = || self.jobs.iter().find(|(_, job)| job.id.as_str() == id).map(|(number, _)| number);
        let number = self.numbers.get(&root_key(id)).or_else(by_id).copied();
        let id: String = id.chars().take(200).collect();
        let missing =
            || CommandError::NoSuchJob(format!("no job \"{id}\" is running; `gputally jobs` lists them"));
        let job = number.and_then(|number| self.jobs.get_mut(&number)).ok_or_else(missing)?;
        if !job.lifecycle.is_scheduled() {
            return Err(CommandError::Invalid(format!(
                "{id} is no scheduler's job, and ends with its last process"
            )));
        }
        job.lifecycle.close(poll.clock.now());
        Ok(job.id.clone())
    }

    /// Takes the cgroup poller's results, and ends the jobs that are over.
    pub fn follow(&mut self, poller: &CgroupPoller, may_search: bool, poll: &PollContext) {
        let is_followed =
            |job: &&Job| job.ended().is_none() && !job.has_final_figures || job.lifecycle.is_closed();
        let poll_target = |job: &Job| {
            job.lifecycle.poll_target(job.running.values().map(|it| ProcessKey::of(&it.identity)))
        };
        let targets: Vec<_> = self.jobs().filter(is_followed).filter_map(poll_target).collect();
        let searches =
            may_search && (!poll.inventory.gpus.is_empty() || self.registered_jobs().next().is_some());
        let holders = poll.pods.iter().flat_map(|pods| &pods.by_job).filter(|(_, pod)| !pod.gpus.is_empty());
        let awaited =
            holders.map(|(id, _)| id.clone()).filter(|id| !self.numbers.contains_key(&root_key(id)));
        if let Some(report) = poller.exchange(targets, searches, awaited.collect()) {
            for (key, status) in report.statuses {
                self.take(key, &status, report.began, poll);
            }
        }
        let is_due = |job: &Job| {
            job.lifecycle.key.is_some() && job.lifecycle.is_gone_for_good() && job.ended().is_some()
        };
        for number in self.numbers_where(is_due) {
            self.retire(number);
        }
        for number in self.numbers_where(|job| !job.running.is_empty() && job.lifecycle.end(poll).is_some()) {
            self.evict(number, poll);
        }
        self.jobs.values_mut().for_each(|job| watch_survivors(job, poll));
    }

    pub(super) fn job_with(&self, key: &JobKey) -> Option<&Job> {
        self.jobs.get(self.numbers.get(key)?).map(Box::as_ref)
    }

    /// The jobs that are registered and have not ended.
    fn registered_jobs(&self) -> impl Iterator<Item = &Job> {
        self.jobs().filter(|job| job.lifecycle.registration.is_some() && job.ended().is_none())
    }

    fn numbers_where(&self, holds: impl Fn(&Job) -> bool) -> Vec<JobNumber> {
        self.jobs.iter().filter(|(_, job)| holds(job)).map(|(&number, _)| number).collect()
    }

    fn take(&mut self, key: JobKey, status: &JobStatus, began: Nanos, poll: &PollContext) {
        let by_alias = status.hints.alias.as_ref().and_then(|alias| self.numbers.get(&root_key(alias)));
        let is_running = |number: &&JobNumber| self.jobs.get(number).is_some_and(|job| job.ended().is_none());
        if let Some(&number) = by_alias.filter(is_running) {
            self.numbers.entry(key.clone()).or_insert(number);
        }
        let is_new = |job: &Job| job.lifecycle.until().is_some_and(|until| until < began);
        let (owner, command) = status.first.clone().unzip();
        let (owner, command) = (owner.filter(|&uid| uid != 0), command.unwrap_or_else(|| "".into()));
        let number = match self.job_with(&key) {
            Some(job) if job.ended().is_none() || job.lifecycle.is_closed() => self.numbers[&key],
            Some(job) if !is_new(job) => return,
            _ if status.is_alive == Some(true) && AllocationTracker::shows_any(&key, status, poll) => {
                self.open(key.clone(), owner, &command, poll)
            }
            _ => return,
        };
        if let Some(alias) = &status.hints.alias {
            self.numbers.entry(root_key(alias)).or_insert(number);
        }
        let Some(job) = self.jobs.get_mut(&number) else { return };
        let names = status.hints.alias.iter().chain([&key.name]).filter(|_| status.hints.alias.is_some());
        let other_name = names.into_iter().find(|name| *name != job.id.as_str());
        job.lifecycle.alias = job.lifecycle.alias.take().or(other_name.map(|name| name.as_str().into()));
        if job.lifecycle.key.as_ref() != Some(&key) {
            return job.lifecycle.add_cgroups(&status.cgroups);
        }
        job.lifecycle.take(status, began);
        job.lifecycle.allocation.take(&key, status, poll);
        if status.first.is_some() && job.lifecycle.end(poll).is_none() {
            job.adopt(owner, &command);
        }
    }

    /// Takes the processes out of a job that has ended. One that a driver lists is then placed anew.
    fn evict(&mut self, number: JobNumber, poll: &PollContext) {
        let running = self.jobs.get(&number).into_iter().flat_map(|job| job.running.values());
        let processes: Vec<_> =
            running.map(|it| (it.number(), ProcessKey::of(&it.identity), it.inode())).collect();
        for (process_number, key, inode) in processes {
            let cause = match key.is_running() {
                true => ProcessEnd::Outlived,
                false if inode.is_some() => ProcessEnd::Killed,
                false => ProcessEnd::LeftDevices,
            };
            self.end(process_number, ProcessExit { cause, just_now: true }, poll);
            self.jobs.entry(number).and_modify(|job| {
                let lifecycle = &mut job.lifecycle;
                lifecycle.survivors.push((key, poll.clock.now()));
                lifecycle.counted.extend(inode.map(|inode| (key, inode)));
            });
        }
    }
}

/// Raises an event for each device on which a process is still listed a grace period after its job's end.
/// A process that is stuck in its exit counts too.
fn watch_survivors(job: &mut Job, poll: &PollContext) {
    let grace = poll.settings.jobs.end_grace;
    job.lifecycle.survivors.retain(|&(key, since)| {
        let age = poll.clock.now().since(since);
        if age < grace {
            return true;
        }
        let Some(stat) = Stat::of(key.pid).filter(|stat| stat.start_time == key.start_time) else {
            return key.pid.is_stuck();
        };
        let mut is_pending = age < grace.saturating_add(SURVIVOR_TIMEOUT);
        for gpu in &poll.inventory.gpus {
            if gpu.processes.fresh().is_some_and(|all| all.iter().any(|it| it.pid == key.pid.0)) {
                let (pid, name, id) = (key.pid.0, &stat.command, &job.id);
                let message =
                    format!("Process {pid} ({name}) is still on {} after the end of job {id}.", gpu.id);
                let event = Event::of_job(id, job.uid, EventKind::ProcessOutlivedJob { pid }, message);
                poll.events.raise(Event { device: Some(gpu.id.clone()), ..event });
                is_pending = false;
            }
        }
        is_pending
    });
}
