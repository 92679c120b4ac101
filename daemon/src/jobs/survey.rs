//! Looks at jobs' cgroups and processes on a thread of its own, and finds the jobs that use no device.

use std::collections::{HashMap, HashSet};
use std::io;
use std::sync::{Arc, Mutex, PoisonError, mpsc};
use std::time::{Duration, Instant};

use gputally_model::Nanos;

use super::schedulers::{self, Scheduler};
use super::{Cgroups, Grant, JobKey, Life, Pid, Stat, Variables, file_later, user_of};
use crate::segments::{cpu_time, monotonic};

/// The pause after looking at known jobs, and after searching for others, as multiples of their CPU time.
const REST: u32 = 300;
const SEARCH_REST: u32 = 1500;
const LONGEST_REST: Duration = Duration::from_secs(30);
/// The most processes of one job whose variables are read in a round.
const READS_FOR_EACH_JOB: usize = 8;
/// How long a round waits in all for files that a hung driver can block.
const PATIENCE: Duration = Duration::from_secs(1);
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
        let surveyor =
            Surveyor { cgroups, desk: Arc::clone(&desk), heard: HashMap::new(), deadline: Instant::now() };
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

/// What one process's variables and title said.
#[derive(Default)]
struct Heard {
    grant: Grant,
    nodes: Option<u32>,
    alias: Option<String>,
}

/// A process has new variables after `exec`, which changes its name.
type Incarnation = (Life, String);

struct Surveyor {
    cgroups: Arc<Cgroups>,
    desk: Arc<Mutex<Desk>>,
    heard: HashMap<JobKey, HashMap<Incarnation, Heard>>,
    /// When the present round's patience runs out.
    deadline: Instant,
}

impl Surveyor {
    fn run(mut self, every: Duration, woken: &mpsc::Receiver<()>) {
        let (mut pause, mut next_search) = (None, Instant::now());
        let rest = |since: Duration, factor| ((cpu_time() - since) * factor).min(LONGEST_REST).max(every);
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
            self.deadline = Instant::now() + PATIENCE;
            let mut findings = subjects.iter().map(|it| (it.key.clone(), self.examine(it))).collect();
            pause = (searches || !subjects.is_empty()).then(|| rest(start, REST));

            let (is_due, start) = (Instant::now() >= next_search, cpu_time());
            if searches && is_due {
                self.search(&subjects, &mut findings);
                next_search = Instant::now() + rest(start, SEARCH_REST);
            }
            if is_due {
                self.heard.retain(|key, _| findings.contains_key(key));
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
        let life = |(pid, stat): &(Pid, Stat)| Life { pid: *pid, start_time: stat.start_time };
        let process_cpu = members.iter().filter(|_| contents.cpu.is_none()).map(|it| (life(it), it.1.cpu));

        let mut finding = Finding {
            cgroups: subject.cgroups.clone(),
            is_alive: (subject.root.is_some() || !subject.cgroups.is_empty()).then_some(is_alive),
            first: first(&members).filter(|_| !subject.cgroups.is_empty()),
            cpu: contents.cpu,
            process_cpu: process_cpu.collect(),
            memory_bytes: contents.memory_bytes.or(resident),
            device_files: contents.device_files.into_iter().collect(),
            ..Finding::default()
        };
        let mut before = self.heard.remove(&subject.key).unwrap_or_default();
        let (mut after, mut reads) = (HashMap::new(), 0..READS_FOR_EACH_JOB);
        for member in &members {
            let incarnation = (life(member), member.1.command.clone());
            let read = || reads.next().and_then(|_| self.hear(&subject.key, member));
            if let Some(heard) = before.remove(&incarnation).or_else(read) {
                finding.grant.add(heard.grant.clone());
                finding.nodes = finding.nodes.max(heard.nodes);
                finding.alias = finding.alias.or(heard.alias.clone());
                after.insert(incarnation, heard);
            }
        }
        self.heard.insert(subject.key.clone(), after);
        finding
    }

    /// `None` if it is to be tried again.
    fn hear(&self, job: &JobKey, (pid, stat): &(Pid, Stat)) -> Option<Heard> {
        // Only root's word may join two names of a job.
        if stat.command == "slurmstepd" && job.name.starts_with("slurm:s") && user_of(*pid) == Some(0) {
            let alias = schedulers::job_in_title(&self.read(*pid, "cmdline")?)?;
            return Some(Heard { alias: Some(alias), ..Heard::default() });
        }
        let bytes = self.read(*pid, "environ")?;
        let variables = Variables(&bytes);
        let is_marked = |it: &&dyn Scheduler| it.marker().is_some_and(|name| variables.get(name).is_some());
        let source = job.name.split(':').next();
        let own = schedulers::ALL.into_iter().find(|scheduler| Some(scheduler.source()) == source);
        let scheduler = own.or_else(|| schedulers::ALL.into_iter().find(is_marked));
        let nodes = scheduler.and_then(|it| it.nodes(variables)).max(variables.number("GROUP_WORLD_SIZE"));
        let mut grant = scheduler.map(|it| it.grant(variables)).unwrap_or_default();
        // A run or a session may be one of several in its scheduler's job, which holds the devices for all.
        let is_narrowed =
            variables.visible_devices().is_some_and(|list| list.split(',').count() < grant.len());
        if own.is_none() && (is_narrowed || variables.rank().1 > Some(1)) {
            grant = Grant::default();
        }
        Some(Heard { grant, nodes: nodes.filter(|&nodes| nodes > 0), alias: None })
    }

    /// Empty if the file cannot be read, or blocks: a process that hangs is not asked again.
    fn read(&self, pid: Pid, file: &'static str) -> Option<Vec<u8>> {
        let patience = self.deadline.checked_duration_since(Instant::now())?;
        let (sender, answer) = mpsc::channel();
        file_later(pid, file, move |bytes| _ = sender.send(bytes))?;
        Some(answer.recv_timeout(patience.max(PATIENCE)).ok().flatten().unwrap_or_default())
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
