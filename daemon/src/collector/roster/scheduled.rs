//! The jobs that a scheduler begins and ends: those with a cgroup, and those that are registered.

use std::sync::Arc;
use std::time::Duration;

use gputally_model::Nanos;
use gputally_model::report::{Event, EventKind, JobId, ProcessEnd, Step};

use super::{JobNumber, Roster};
use crate::collector::Round;
use crate::collector::holdings::Holdings;
use crate::collector::job::Job;
use crate::collector::process::Ending;
use crate::collector::registrar::Declined;
use crate::jobs::{Cgroups, Enrolment, Finding, Identity, JobKey, Life, Placement, Stat, Survey, can_own};

/// The most registered jobs that run at once. One that nobody ends would stay for ever.
const MOST_REGISTERED: usize = 4096;
/// How long a process that outlives its job is watched for, beyond the grace period.
const VIGIL: Duration = Duration::from_secs(60);

/// The key of a job that root vouches for.
fn vouched(name: &str) -> JobKey {
    JobKey { name: name.to_owned(), uid: 0, instance: 0 }
}

impl Roster {
    /// The job of a process, and its step there. A registration comes before all resolvers.
    pub(super) fn place(&mut self, process: &Identity, round: &Round) -> Option<(JobNumber, Step)> {
        let placements = self.resolvers.iter().filter_map(|resolver| resolver.resolve(process));
        let placement = placements.into_iter().find(|placement| self.accepts(placement, process))?;
        let step = Step { name: placement.step.clone(), task: placement.task };
        let takes = |job: &Job| {
            job.tenure.end(round).is_none()
                && job.tenure.registration.as_ref().is_some_and(|it| it.takes(process, job.uid))
        };
        let registered = self.jobs.iter().rev().find(|(_, job)| takes(job)).map(|(&number, _)| number);
        let owner = placement.owner.or(can_own(process.uid).then_some(process.uid));
        let number = match (registered, &placement.cgroup) {
            (Some(number), _) => number,
            (None, None) => return Some((self.number(placement.key, &process.command, round), step)),
            (None, Some(cgroup)) => {
                let number = self.open(placement.key, owner, &process.command, round);
                let tenure = &mut self.jobs.get_mut(&number)?.tenure;
                if !placement.is_claimed || !tenure.is_scheduled() {
                    tenure.add_cgroups(std::slice::from_ref(cgroup));
                    tenure.enliven(round.clock.now());
                }
                number
            }
        };
        Some((number, step))
    }

    /// A job that an operator has ended takes no more processes, and a dead process's word counts only
    /// for a job of its own user's. That holds for root too, who may be a container's.
    fn accepts(&self, placement: &Placement, process: &Identity) -> bool {
        let job = self.numbers.get(&placement.key).and_then(|number| self.jobs.get(number));
        let owner = job.map(|job| job.uid).filter(|&uid| uid != 0).or(placement.owner);
        !job.is_some_and(|job| job.tenure.is_closed())
            && (!placement.is_claimed || owner.unwrap_or(0) == process.uid)
    }

    /// The job of a cgroup. It is root's until its `owner` is known.
    fn open(&mut self, key: JobKey, owner: Option<u32>, command: &Arc<str>, round: &Round) -> JobNumber {
        let is_anothers =
            |job: &Job| job.ended().is_some() && job.uid != 0 && owner.is_some_and(|it| it != job.uid);
        if let Some(&number) = self.numbers.get(&key).filter(|it| self.jobs.get(it).is_some_and(is_anothers))
        {
            self.retire(number);
        }
        let number = self.succeed(key, command, round);
        self.jobs.entry(number).and_modify(|job| job.adopt(owner, command));
        number
    }

    /// As [`Self::number`], but a new job takes the ID of an earlier run that the history has.
    fn succeed(&mut self, key: JobKey, command: &Arc<str>, round: &Round) -> JobNumber {
        if self.is_archived && key.uid == 0 && !self.numbers.contains_key(&key) {
            let is_over = |job: &Job| job.ended().is_some() && job.tenure.survivors.is_empty();
            self.jobs.retain(|_, job| !is_over(job) || job.id.as_str() != key.name);
            self.numbers.retain(|_, number| self.jobs.contains_key(number));
        }
        self.number(key, command, round)
    }

    /// Lets a later job have this one's keys.
    fn retire(&mut self, number: JobNumber) {
        self.numbers.retain(|_, own| *own != number);
        self.jobs.entry(number).and_modify(|job| job.tenure.key = None);
    }

    /// Registers a job, or adds to one that runs under the same name.
    pub fn register(
        &mut self,
        order: Enrolment,
        cgroups: &Cgroups,
        round: &Round,
    ) -> Result<JobId, Declined> {
        if !round.can_resolve && order.devices.as_ref().is_some_and(|devices| !devices.is_empty()) {
            return Err(Declined::NotNow("the drivers have not listed their devices yet; try again".into()));
        }
        let registration = order.check(cgroups, round.inventory).map_err(Declined::Invalid)?;
        // Flux's cgroups are not root's, so its jobs have keys of their users'.
        let names = std::iter::once(&order.id).chain(&order.alias);
        let users = |name: &str| JobKey { uid: order.uid, ..vouched(name) };
        let forms = |name: &String| [vouched(name), users(name), users(&format!("{name}@{}", order.uid))];
        let keys: Vec<_> = names.flat_map(forms).collect();
        let known: Vec<_> = keys.iter().filter_map(|key| self.numbers.get(key).copied()).collect();
        let (running, ended): (Vec<_>, Vec<_>) = known
            .into_iter()
            .partition(|it| self.jobs.get(it).is_some_and(|job| job.tenure.end(round).is_none()));
        let is_registered = |job: &&Job| job.tenure.registration.is_some() && job.ended().is_none();
        if running.is_empty() && self.jobs().filter(is_registered).count() >= MOST_REGISTERED {
            let why = format!("{MOST_REGISTERED} registered jobs are running; end those that are over");
            return Err(Declined::NotNow(why));
        }
        let owner = running.first().and_then(|number| self.jobs.get(number)).map(|job| job.uid);
        if let Some(owner) = owner.filter(|&owner| owner != 0 && owner != order.uid) {
            let why = format!("{} is running as user {owner}, not {}; end it first", order.id, order.uid);
            return Err(Declined::Invalid(why));
        }
        ended.into_iter().for_each(|number| self.retire(number));
        let number =
            running.first().copied().unwrap_or_else(|| self.succeed(vouched(&order.id), &"".into(), round));
        keys.into_iter().for_each(|key| _ = self.numbers.entry(key).or_insert(number));

        let job = self.jobs.get_mut(&number).ok_or_else(|| Declined::NoSuchJob(order.id.clone()))?;
        let other_name = order.alias.into_iter().chain([order.id]).find(|name| name != job.id.as_str());
        job.tenure.alias = other_name.map(Arc::from).or(job.tenure.alias.take());
        let root = registration.root.and_then(|root| Stat::of(root.pid));
        root.inspect(|root| job.adopt(None, &root.command.as_str().into()));
        job.tenure.register(registration, round.clock.now());
        job.describe(order.uid, order.command.map(Arc::from));
        self.registered.push(job.record);
        Ok(job.id.clone())
    }

    /// Ends a scheduler's job. To end one twice changes nothing.
    pub fn close(&mut self, id: &str, round: &Round) -> Result<JobId, Declined> {
        let by_id = || self.jobs.iter().find(|(_, job)| job.id.as_str() == id).map(|(number, _)| number);
        let number = self.numbers.get(&vouched(id)).or_else(by_id).copied();
        let id: String = id.chars().take(200).collect();
        let missing =
            || Declined::NoSuchJob(format!("no job \"{id}\" is running; `gputally jobs` lists them"));
        let job = number.and_then(|number| self.jobs.get_mut(&number)).ok_or_else(missing)?;
        if !job.tenure.is_scheduled() {
            return Err(Declined::Invalid(format!(
                "{id} is no scheduler's job, and ends with its last process"
            )));
        }
        job.tenure.close(round.clock.now());
        Ok(job.id.clone())
    }

    /// Takes the survey's news, and ends the jobs that are over.
    pub fn follow(&mut self, survey: &Survey, may_search: bool, round: &Round) {
        let is_followed = |job: &&Job| job.ended().is_none() || job.tenure.is_closed();
        let subject = |job: &Job| job.tenure.subject(job.running.values().map(|it| Life::of(&it.identity)));
        let subjects: Vec<_> = self.jobs().filter(is_followed).filter_map(subject).collect();
        let is_registered = |job: &Job| job.tenure.registration.is_some() && job.ended().is_none();
        let searches = may_search && (!round.inventory.cards.is_empty() || self.jobs().any(is_registered));
        if let Some(report) = survey.exchange(subjects, searches) {
            for (key, finding) in report.findings {
                self.take(key, &finding, report.began, round);
            }
        }
        let is_due = |job: &Job| job.tenure.key.is_some() && job.tenure.is_spent() && job.ended().is_some();
        for number in self.numbers_where(is_due) {
            self.retire(number);
        }
        for number in self.numbers_where(|job| !job.running.is_empty() && job.tenure.end(round).is_some()) {
            self.evict(number, round);
        }
        self.jobs.values_mut().for_each(|job| watch_survivors(job, round));
    }

    fn numbers_where(&self, holds: impl Fn(&Job) -> bool) -> Vec<JobNumber> {
        self.jobs.iter().filter(|(_, job)| holds(job)).map(|(&number, _)| number).collect()
    }

    fn take(&mut self, key: JobKey, finding: &Finding, began: Nanos, round: &Round) {
        let by_alias = finding.alias.as_ref().and_then(|alias| self.numbers.get(&vouched(alias)));
        let is_running = |number: &&JobNumber| self.jobs.get(number).is_some_and(|job| job.ended().is_none());
        if let Some(&number) = by_alias.filter(is_running) {
            self.numbers.entry(key.clone()).or_insert(number);
        }
        let known = self.numbers.get(&key).and_then(|number| self.jobs.get(number));
        let is_news = |job: &Job| job.tenure.until().is_some_and(|until| until < began);
        let (owner, command) = finding.first.clone().unzip();
        let (owner, command) = (owner.filter(|&uid| uid != 0), command.unwrap_or_else(|| "".into()));
        let number = match known {
            Some(job) if job.ended().is_none() || job.tenure.is_closed() => self.numbers[&key],
            Some(job) if !is_news(job) => return,
            _ if finding.is_alive == Some(true) && Holdings::shows_any(finding, round) => {
                self.open(key.clone(), owner, &command, round)
            }
            _ => return,
        };
        if let Some(alias) = &finding.alias {
            self.numbers.entry(vouched(alias)).or_insert(number);
        }
        let Some(job) = self.jobs.get_mut(&number) else { return };
        let names = finding.alias.iter().chain([&key.name]).filter(|_| finding.alias.is_some());
        let other_name = names.into_iter().find(|name| *name != job.id.as_str());
        job.tenure.alias = job.tenure.alias.take().or(other_name.map(|name| name.as_str().into()));
        if job.tenure.key.as_ref() != Some(&key) {
            return job.tenure.add_cgroups(&finding.cgroups);
        }
        job.tenure.take(finding, began);
        if finding.first.is_some() && job.tenure.end(round).is_none() {
            job.adopt(owner, &command);
        }
    }

    /// Takes the processes out of a job that has ended. One that a driver lists is then placed anew.
    fn evict(&mut self, number: JobNumber, round: &Round) {
        let running = self.jobs.get(&number).into_iter().flat_map(|job| job.running.values());
        let processes: Vec<_> = running.map(|it| (it.serial(), Life::of(&it.identity), it.inode())).collect();
        for (serial, life, inode) in processes {
            let cause = match Stat::of(life.pid).is_some_and(|stat| stat.is_of(life)) {
                true => ProcessEnd::Outlived,
                false if inode.is_some() => ProcessEnd::Killed,
                false => ProcessEnd::LeftDevices,
            };
            self.end(serial, Ending { cause, just_now: true }, round);
            self.jobs.entry(number).and_modify(|Job { tenure, .. }| {
                tenure.survivors.push((life, round.clock.now()));
                tenure.counted.extend(inode.map(|inode| (life, inode)));
            });
        }
    }
}

/// Raises an event for each device on which a process is still listed a grace period after its job's end.
/// A process that is stuck in its exit counts too.
fn watch_survivors(job: &mut Job, round: &Round) {
    let grace = round.settings.jobs.end_grace;
    job.tenure.survivors.retain(|&(life, since)| {
        let age = round.clock.now().since(since);
        if age < grace {
            return true;
        }
        let Some(stat) = Stat::of(life.pid).filter(|stat| stat.start_time == life.start_time) else {
            return false;
        };
        let mut is_pending = age < grace.saturating_add(VIGIL);
        for card in &round.inventory.cards {
            if card.processes.fresh().is_some_and(|all| all.iter().any(|it| it.pid == life.pid.0)) {
                let (pid, name, id) = (life.pid.0, &stat.command, &job.id);
                let message =
                    format!("Process {pid} ({name}) is still on {} after the end of job {id}.", card.id);
                let event = Event::of_job(id, job.uid, EventKind::ProcessOutlivedJob { pid }, message);
                round.events.raise(Event { device: Some(card.id.clone()), ..event });
                is_pending = false;
            }
        }
        is_pending
    });
}
