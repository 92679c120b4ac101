//! Polls jobs' cgroups and processes on a thread of its own, and finds the jobs that use no device.

use std::collections::{HashMap, HashSet};
use std::io;
use std::sync::{Arc, Mutex, mpsc};
use std::time::{Duration, Instant};

use gputally_model::Nanos;

use super::cgroups::Cgroups;
use super::env_cache::{EnvCache, JobHints};
use super::placement::{JobKey, Placement};
use super::schedulers::is_sandbox_command;
use crate::os::{Pid, ProcessKey, Stat, batch, cpu_time, lock, monotonic, user_of};

/// The CPU time that a poll of known jobs may take, and a search for others. One that takes more is
/// that much rarer, up to a limit.
const BUDGET: Duration = Duration::from_millis(2);
const SEARCH_BUDGET: Duration = Duration::from_micros(500);
/// The same for a search after cgroups have come or gone.
const CHANGE_BUDGET: Duration = Duration::from_millis(40);
/// A job's cgroup may be made this long before it has a process that shows its GPUs.
const STARTING: Duration = Duration::from_secs(30);
/// The most by which an overrun of a budget multiplies the time between polls.
const MAX_BACKOFF: f64 = 15.0;
/// A pod's `pause` container runs as this user.
const PAUSE_USER: u32 = 65535;

/// A job that the collector wants polled.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct PollTarget {
    pub key: JobKey,
    pub cgroups: Vec<String>,
    /// The cgroup that an operator named.
    pub named_cgroup: Option<String>,
    /// The process that the job ends with.
    pub root: Option<ProcessKey>,
    /// The processes that use a runtime or a device.
    pub processes: Vec<ProcessKey>,
}

#[derive(Debug, Default)]
pub(crate) struct JobStatus {
    pub cgroups: Vec<String>,
    /// Whether the job's cgroup has a process or its root process lives. `None` without either.
    pub is_alive: Option<bool>,
    pub members: Vec<ProcessKey>,
    /// The user and name of the job's oldest process that is not the scheduler's own, else of its oldest.
    pub first: Option<(u32, Arc<str>)>,

    /// The cgroup's CPU time.
    pub cpu: Option<Duration>,
    /// Each process's CPU time, where the cgroup gives none.
    pub process_cpu: Vec<(ProcessKey, Duration)>,
    pub memory_bytes: Option<u64>,
    /// The character devices that the cgroup allows.
    pub device_files: Vec<(u32, u32)>,
    pub hints: JobHints,
}

pub(crate) struct PollResult {
    /// Every status was read after this time.
    pub began: Nanos,
    pub statuses: HashMap<JobKey, JobStatus>,
}

#[derive(Default)]
struct Mailbox {
    targets: Vec<PollTarget>,
    /// Whether to search for more jobs.
    searches: bool,
    /// The jobs that are known to be about to come, and are searched for at every poll.
    awaited: Vec<String>,
    result: Option<PollResult>,
}

/// The collector's end. Dropping it ends the thread, without waiting.
pub(crate) struct CgroupPoller {
    mailbox: Arc<Mutex<Mailbox>>,
    wake: mpsc::SyncSender<()>,
}

impl CgroupPoller {
    pub fn start(cgroups: Arc<Cgroups>, every: Duration) -> io::Result<Self> {
        let (mailbox, (wake, woken)) = (Arc::<Mutex<Mailbox>>::default(), mpsc::sync_channel(1));
        let worker = Worker { cgroups, mailbox: Arc::clone(&mailbox), ..Worker::default() };
        std::thread::Builder::new().name("cgroups".into()).spawn(move || worker.run(every, &woken))?;
        Ok(Self { mailbox, wake })
    }

    /// Sets the jobs to poll from now on, and takes the latest result.
    pub fn exchange(
        &self,
        targets: Vec<PollTarget>,
        searches: bool,
        awaited: Vec<String>,
    ) -> Option<PollResult> {
        let mut mailbox = lock(&self.mailbox);
        if mailbox.targets.is_empty() && !mailbox.searches && (searches || !targets.is_empty()) {
            let _ = self.wake.try_send(());
        }
        (mailbox.targets, mailbox.searches, mailbox.awaited) = (targets, searches, awaited);
        mailbox.result.take()
    }
}

#[derive(Default)]
struct Worker {
    cgroups: Arc<Cgroups>,
    mailbox: Arc<Mutex<Mailbox>>,
    env_cache: HashMap<JobKey, EnvCache>,
    /// The jobs that the latest search found, and when each was first found.
    found: HashMap<JobKey, FoundJob>,
}

struct FoundJob {
    cgroups: HashSet<String>,
    owner: Option<u32>,
    since: Instant,
}

impl Worker {
    fn run(mut self, every: Duration, woken: &mpsc::Receiver<()>) {
        let (mut pause, mut counts) = (None, Vec::new());
        let [mut next_search, mut next_for_change] = [Instant::now(); 2];
        let backoff = |since: Duration, budget| {
            every.mul_f64((cpu_time() - since).div_duration_f64(budget).clamp(1.0, MAX_BACKOFF))
        };
        loop {
            if woken.recv_timeout(pause.unwrap_or(Duration::MAX)) == Err(mpsc::RecvTimeoutError::Disconnected)
            {
                return;
            }
            let (began, start) = (monotonic(), cpu_time());
            let (targets, searches, awaited) = {
                let mailbox = lock(&self.mailbox);
                (mailbox.targets.clone(), mailbox.searches, mailbox.awaited.clone())
            };
            let mut statuses: HashMap<_, _> =
                targets.iter().map(|it| (it.key.clone(), self.poll_job(it))).collect();
            pause = (searches || !targets.is_empty()).then(|| backoff(start, BUDGET));

            let (now, start) = (Instant::now(), cpu_time());
            if searches {
                let (is_due, latest) = (now >= next_search, self.cgroups.counts());
                // The counts stay the same where one job takes another's place.
                let has_changed = latest != counts || statuses.values().any(|it| it.is_alive == Some(false));
                if is_due || !awaited.is_empty() || has_changed && now >= next_for_change {
                    self.search(now);
                    (counts, next_for_change) = (latest, now + backoff(start, CHANGE_BUDGET) - every);
                }
                let is_wanted = |key: &JobKey, found: &FoundJob| {
                    is_due || now - found.since < STARTING || awaited.contains(&key.name)
                };
                self.poll_found(&targets, is_wanted, &mut statuses);
                if is_due {
                    next_search = Instant::now() + backoff(start, SEARCH_BUDGET);
                }
            }
            self.env_cache.retain(|key, _| statuses.contains_key(key) || self.found.contains_key(key));
            lock(&self.mailbox).result = Some(PollResult { began, statuses });
        }
    }

    fn search(&mut self, now: Instant) {
        let earlier = std::mem::take(&mut self.found);
        for Placement { key, cgroup, owner, .. } in self.cgroups.search() {
            let since = earlier.get(&key).map_or(now, |found| found.since);
            let found =
                self.found.entry(key).or_insert(FoundJob { cgroups: HashSet::new(), owner: None, since });
            found.cgroups.extend(cgroup);
            found.owner = found.owner.or(owner);
        }
    }

    /// Adds the jobs that are no targets, and the cgroups that targets are not known to have.
    fn poll_found(
        &mut self,
        targets: &[PollTarget],
        is_wanted: impl Fn(&JobKey, &FoundJob) -> bool,
        statuses: &mut HashMap<JobKey, JobStatus>,
    ) {
        let wanted = self.found.iter().filter(|(key, found)| is_wanted(key, found));
        for (key, paths, owner) in
            Vec::from_iter(wanted.map(|(key, it)| (key.clone(), it.cgroups.clone(), it.owner)))
        {
            let known = targets.iter().find(|target| target.key == key).cloned();
            let mut target = known.unwrap_or(PollTarget { key, ..PollTarget::default() });
            let more: Vec<_> = paths.into_iter().filter(|path| !target.cgroups.contains(path)).collect();
            if !more.is_empty() {
                target.cgroups.extend(more);
                let mut status = self.poll_job(&target);
                status.first.iter_mut().for_each(|(user, _)| *user = owner.unwrap_or(*user));
                statuses.insert(target.key, status);
            }
        }
    }

    fn poll_job(&mut self, target: &PollTarget) -> JobStatus {
        let is_own = |path: &&String| {
            target.key.instance == 0 || self.cgroups.instance(path) == Some(target.key.instance)
        };
        let cgroups = Vec::from_iter(target.cgroups.iter().filter(is_own).cloned());
        let contents = self.cgroups.contents(&cgroups, target.named_cgroup.as_deref());
        let root = target.root.filter(|root| root.is_running());
        let is_alive = root.is_some() || !contents.members.is_empty() || contents.is_incomplete;

        let (in_cgroup, known) =
            (contents.members, Vec::from_iter(root.iter().chain(&target.processes).copied()));
        let mut members = batch(move || {
            let living = |key: &ProcessKey| Some((key.pid, key.stat().filter(|stat| !stat.is_over())?));
            let members: Vec<_> = in_cgroup.iter().filter_map(|&pid| Some((pid, Stat::of(pid)?))).collect();
            if members.is_empty() { known.iter().filter_map(living).collect() } else { members }
        });
        members.sort_by_key(|(pid, stat)| (stat.start_time, *pid));
        members.dedup_by_key(|(pid, _)| *pid);
        let resident = members.iter().map(|(_, stat)| stat.resident_bytes).reduce(u64::saturating_add);
        let process_cpu =
            members.iter().filter(|_| contents.cpu.is_none()).map(|(pid, stat)| (stat.key(*pid), stat.cpu));

        JobStatus {
            cgroups: target.cgroups.clone(),
            is_alive: (target.root.is_some() || !target.cgroups.is_empty()).then_some(is_alive),
            members: members.iter().map(|(pid, stat)| stat.key(*pid)).collect(),
            first: if target.cgroups.is_empty() { None } else { owner_and_command(&members) },
            cpu: contents.cpu,
            process_cpu: process_cpu.collect(),
            memory_bytes: contents.memory_bytes.or(resident),
            device_files: contents.device_files.into_iter().collect(),
            hints: self.env_cache.entry(target.key.clone()).or_default().hints(&target.key, &members),
        }
    }
}

/// See [`JobStatus::first`].
fn owner_and_command(members: &[(Pid, Stat)]) -> Option<(u32, Arc<str>)> {
    const MAX_PROCESSES: usize = 32;
    let users = members.iter().take(MAX_PROCESSES).filter_map(|(pid, stat)| Some((user_of(*pid)?, stat)));
    let programs = users.clone().filter(|(_, stat)| !is_sandbox_command(&stat.command));
    let owners = programs.clone().find(|&(user, _)| can_own(user));
    let (user, stat) = owners.or_else(|| programs.chain(users).next().map(|(_, stat)| (0, stat)))?;
    Some((user, stat.command.as_str().into()))
}

/// Whether a process of this user in a job's cgroup shows whose job it is.
pub(crate) fn can_own(user: u32) -> bool {
    ![0, PAUSE_USER].contains(&user)
}
