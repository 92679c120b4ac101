//! Looks at jobs' cgroups and processes on a thread of its own, and finds the jobs that use no device.

use std::collections::{HashMap, HashSet};
use std::io;
use std::sync::{Arc, Mutex, PoisonError, mpsc};
use std::time::{Duration, Instant};

use gputally_model::Nanos;

use super::hearings::Hearings;
use super::{Cgroups, Grant, JobKey, Life, Pid, Stat, user_of};
use crate::segments::{cpu_time, monotonic};

/// The CPU time that a look at known jobs may take, and a search for others. One that takes more is
/// that much rarer, up to a limit.
const ALLOWANCE: Duration = Duration::from_millis(2);
const SEARCH_ALLOWANCE: Duration = Duration::from_micros(500);
const RAREST: f64 = 15.0;
/// A pod's `pause` container runs as this user.
const PAUSE_USER: u32 = 65535;

/// A job that the collector wants to hear of.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Subject {
    pub key: JobKey,
    pub cgroups: Vec<String>,
    /// The one of those that an operator named.
    pub named_cgroup: Option<String>,
    /// The process whose life is the job's.
    pub root: Option<Life>,
    /// Those that use a runtime or a device.
    pub processes: Vec<Life>,
}

#[derive(Debug, Default)]
pub(crate) struct Finding {
    pub cgroups: Vec<String>,
    /// Whether its cgroup has a process or its root process lives. `None` without either.
    pub is_alive: Option<bool>,
    pub members: Vec<Life>,
    /// The user and the name of its oldest process that is not the scheduler's own, else of its oldest.
    pub first: Option<(u32, Arc<str>)>,
    /// The ID by number of a job whose cgroup is named by its SLUID.
    pub alias: Option<String>,
    /// Its cgroup's CPU time.
    pub cpu: Option<Duration>,
    /// Each process's, where there is none.
    pub process_cpu: Vec<(Life, Duration)>,
    pub memory_bytes: Option<u64>,
    /// The character devices that its cgroup allows.
    pub device_files: Vec<(u32, u32)>,
    /// What its processes' variables say.
    pub grant: Grant,
    pub nodes: Option<u32>,
}

pub(crate) struct Report {
    /// All of it was seen after this.
    pub began: Nanos,
    pub findings: HashMap<JobKey, Finding>,
}

#[derive(Default)]
struct Desk {
    subjects: Vec<Subject>,
    /// Whether to search for more jobs.
    searches: bool,
    report: Option<Report>,
}

/// The collector's end. Dropping it ends the thread, without waiting.
pub(crate) struct Survey {
    desk: Arc<Mutex<Desk>>,
    wake: mpsc::SyncSender<()>,
}

impl Survey {
    pub fn start(cgroups: Arc<Cgroups>, every: Duration) -> io::Result<Self> {
        let (desk, (wake, woken)) = (Arc::<Mutex<Desk>>::default(), mpsc::sync_channel(1));
        let surveyor = Surveyor { cgroups, desk: Arc::clone(&desk), hearings: HashMap::new() };
        std::thread::Builder::new().name("survey".into()).spawn(move || surveyor.run(every, &woken))?;
        Ok(Self { desk, wake })
    }

    /// Says what to look at from now on, and takes the report that waits.
    pub fn exchange(&self, subjects: Vec<Subject>, searches: bool) -> Option<Report> {
        let mut desk = self.desk.lock().unwrap_or_else(PoisonError::into_inner);
        if desk.subjects.is_empty() && !desk.searches && (searches || !subjects.is_empty()) {
            let _ = self.wake.try_send(());
        }
        (desk.subjects, desk.searches) = (subjects, searches);
        desk.report.take()
    }
}

struct Surveyor {
    cgroups: Arc<Cgroups>,
    desk: Arc<Mutex<Desk>>,
    hearings: HashMap<JobKey, Hearings>,
}

impl Surveyor {
    fn run(mut self, every: Duration, woken: &mpsc::Receiver<()>) {
        let (mut pause, mut next_search) = (None, Instant::now());
        let rest = |since: Duration, allowance| {
            every.mul_f64((cpu_time() - since).div_duration_f64(allowance).clamp(1.0, RAREST))
        };
        loop {
            let is_over = match pause {
                Some(pause) => woken.recv_timeout(pause) == Err(mpsc::RecvTimeoutError::Disconnected),
                None => woken.recv().is_err(),
            };
            if is_over {
                return;
            }
            let (began, start) = (monotonic(), cpu_time());
            let (subjects, searches) = {
                let desk = self.desk.lock().unwrap_or_else(PoisonError::into_inner);
                (desk.subjects.clone(), desk.searches)
            };
            let mut findings = subjects.iter().map(|it| (it.key.clone(), self.examine(it))).collect();
            pause = (searches || !subjects.is_empty()).then(|| rest(start, ALLOWANCE));

            let (is_due, start) = (Instant::now() >= next_search, cpu_time());
            if searches && is_due {
                self.search(&subjects, &mut findings);
                next_search = Instant::now() + rest(start, SEARCH_ALLOWANCE);
            }
            if is_due {
                self.hearings.retain(|key, _| findings.contains_key(key));
            }
            self.desk.lock().unwrap_or_else(PoisonError::into_inner).report =
                Some(Report { began, findings });
        }
    }

    /// Adds the jobs that are no subjects, and the cgroups that subjects are not known to have.
    fn search(&mut self, subjects: &[Subject], findings: &mut HashMap<JobKey, Finding>) {
        let mut found = HashMap::<JobKey, (HashSet<String>, Option<u32>)>::new();
        for placement in self.cgroups.search() {
            let (paths, owner) = found.entry(placement.key).or_default();
            paths.extend(placement.cgroup);
            *owner = owner.or(placement.owner);
        }
        for (key, (paths, owner)) in found {
            let known = subjects.iter().find(|subject| subject.key == key).cloned();
            let blank = || Subject {
                key,
                cgroups: Vec::new(),
                named_cgroup: None,
                root: None,
                processes: Vec::new(),
            };
            let mut subject = known.unwrap_or_else(blank);
            let more: Vec<_> = paths.into_iter().filter(|path| !subject.cgroups.contains(path)).collect();
            if !more.is_empty() {
                subject.cgroups.extend(more);
                let mut finding = self.examine(&subject);
                finding.first.iter_mut().for_each(|(user, _)| *user = owner.unwrap_or(*user));
                findings.insert(subject.key, finding);
            }
        }
    }

    fn examine(&mut self, subject: &Subject) -> Finding {
        let contents = self.cgroups.contents(&subject.cgroups, subject.named_cgroup.as_deref());
        let living = |life: &Life| Some((life.pid, Stat::of(life.pid).filter(|stat| stat.is_of(*life))?));
        let root = subject.root.as_ref().and_then(living);
        let is_alive = root.is_some() || !contents.members.is_empty() || contents.is_obscure;

        let mut members: Vec<_> =
            contents.members.iter().filter_map(|&pid| Some((pid, Stat::of(pid)?))).collect();
        if members.is_empty() {
            members.extend(root.into_iter().chain(subject.processes.iter().filter_map(living)));
        }
        members.sort_by_key(|(pid, stat)| (stat.start_time, *pid));
        members.dedup_by_key(|(pid, _)| *pid);
        let resident = members.iter().map(|(_, stat)| stat.resident_bytes).reduce(u64::saturating_add);
        let process_cpu =
            members.iter().filter(|_| contents.cpu.is_none()).map(|(pid, stat)| (stat.life(*pid), stat.cpu));

        let mut finding = Finding {
            cgroups: subject.cgroups.clone(),
            is_alive: (subject.root.is_some() || !subject.cgroups.is_empty()).then_some(is_alive),
            members: members.iter().map(|(pid, stat)| stat.life(*pid)).collect(),
            first: if subject.cgroups.is_empty() { None } else { first(&members) },
            cpu: contents.cpu,
            process_cpu: process_cpu.collect(),
            memory_bytes: contents.memory_bytes.or(resident),
            device_files: contents.device_files.into_iter().collect(),
            ..Finding::default()
        };
        self.hearings.entry(subject.key.clone()).or_default().hear(&subject.key, &members, &mut finding);
        finding
    }
}

fn first(members: &[(Pid, Stat)]) -> Option<(u32, Arc<str>)> {
    const MOST_ASKED: usize = 32;
    let mut users = members.iter().take(MOST_ASKED).filter_map(|(pid, stat)| Some((user_of(*pid)?, stat)));
    let owners = users.clone().find(|&(user, _)| can_own(user));
    let (user, stat) = owners.or_else(|| users.next().map(|(_, stat)| (0, stat)))?;
    Some((user, stat.command.as_str().into()))
}

/// Whether a process of this user in a job's cgroup shows whose job it is.
pub(crate) fn can_own(user: u32) -> bool {
    ![0, PAUSE_USER].contains(&user)
}
