//! Finds segments by looking through `/proc/PID/fd`.
//!
//! A process is looked at soon after it appears and then ever more rarely, since most programs call
//! their runtime early or never.

use std::collections::{HashMap, HashSet};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use gputally_abi::layout::NAME;
use rustix::fs::{AtFlags, Dev, Dir, MemfdFlags, Mode, OFlags, StatxFlags};

use super::admit::SegmentHolder;
use super::look_budget::LookBudget;
use super::queues::Missed;
use super::refusal::Refusal;
use super::registry::{Inode, Registry};
use super::torch_ranks::TorchRank;
use super::{admit, torch_ranks, unmeasured};
use crate::os::{Discovery, Lock, Pid, ProcessInfo, cpu_time, descends_from, guarded, proc_is_ours};

/// The least time between two rounds, and between two looks at one process.
const MIN_PERIOD: Duration = Duration::from_secs(1);
/// The most time between two looks at one process.
const MAX_PERIOD: Duration = Duration::from_secs(300);
/// A round stops after this much CPU time, except the first.
const ROUND_BUDGET: Duration = Duration::from_millis(30);
/// The pause after a round is this many times its CPU time, so sweeping takes at most 1% of a core.
/// The pause is twice as long while the [`LookBudget`] takes its half of that.
const BACKOFF_FACTOR: u32 = 100;
/// The most descriptors of one process that are looked at.
const MAX_DESCRIPTORS: usize = 1 << 16;

/// Whose descriptors may be looked at.
#[derive(Clone, Copy)]
pub(crate) enum SweepScope {
    Everyone,
    DescendantsOf(Pid),
}

pub(super) enum Request {
    Sweep(SweepScope),
    /// A process has registered without a descriptor.
    LookAt(SegmentHolder),
    /// Dropping the sender says that all earlier requests are served.
    Tell(#[expect(dead_code, reason = "it is only dropped")] mpsc::Sender<()>),
}

struct NextLook {
    due: Instant,
    pause: Duration,
}

pub(super) struct Sweeper {
    registry: Arc<Registry>,
    /// Takes the processes in which to look for a runtime that is not measured.
    unmeasured: mpsc::SyncSender<Pid>,
    /// The device number of every memfd.
    memfd_device: Dev,
    next_looks: HashMap<Pid, NextLook>,
    /// The ranks of `torch.distributed` that the collector has been told of.
    torch_ranks: HashSet<Pid>,
    /// The ranks whose refusal has been counted.
    refused_ranks: HashSet<Pid>,
    /// The kernel's latest PID when the processes were last listed.
    latest_pid: Option<String>,
    /// `None` until rounds are asked for.
    scope: Option<SweepScope>,
    next_round: Instant,
    look_budget: LookBudget,
}

impl Sweeper {
    pub fn new(registry: Arc<Registry>) -> io::Result<Self> {
        // Hardened kernels refuse a memfd without the second flag, and old ones one with it.
        let sample = rustix::fs::memfd_create("sample", MemfdFlags::CLOEXEC | MemfdFlags::NOEXEC_SEAL)
            .or_else(|_| rustix::fs::memfd_create("sample", MemfdFlags::CLOEXEC))?;
        let (memfd_device, unmeasured) =
            (rustix::fs::fstat(sample)?.st_dev, unmeasured::start(Arc::clone(&registry))?);
        Ok(Self {
            registry,
            unmeasured,
            memfd_device,
            next_looks: HashMap::new(),
            torch_ranks: HashSet::new(),
            refused_ranks: HashSet::new(),
            latest_pid: None,
            scope: None,
            next_round: Instant::now() + MAX_PERIOD,
            look_budget: LookBudget::default(),
        })
    }

    pub fn run(&mut self, requests: &mpsc::Receiver<Request>) {
        loop {
            match requests.recv_timeout(self.next_round.saturating_duration_since(Instant::now())) {
                Ok(request) => self.serve(request),
                Err(mpsc::RecvTimeoutError::Timeout) => {}
                Err(mpsc::RecvTimeoutError::Disconnected) => return,
            }
            // Requests may never let up, so a round does not wait for the queue to be empty.
            if Instant::now() >= self.next_round {
                let factor = BACKOFF_FACTOR * if self.look_budget.is_in_use(Instant::now()) { 2 } else { 1 };
                let pause = self.scope.map_or(MAX_PERIOD, |scope| self.round(scope, ROUND_BUDGET) * factor);
                self.next_round = Instant::now() + pause.max(MIN_PERIOD);
            }
        }
    }

    fn serve(&mut self, request: Request) {
        match request {
            Request::LookAt(holder) => {
                if !self.look_at(holder) {
                    self.registry.note_missed(Missed::one_of(holder.uid));
                }
            }
            Request::Sweep(scope) if proc_is_ours() => {
                self.scope = Some(scope);
                // A command that has just started has nothing to find yet.
                if matches!(scope, SweepScope::Everyone) {
                    self.round(scope, Duration::MAX);
                }
                self.next_round = Instant::now() + MIN_PERIOD;
            }
            Request::Sweep(_) => tracing::warn!("/proc is not this PID namespace's, so it is not searched"),
            Request::Tell(_) => {}
        }
    }

    /// Gives true if the sender's segment was found. A sender whose user has no time left waits for a round.
    fn look_at(&mut self, sender: SegmentHolder) -> bool {
        if !self.look_budget.allows(sender.uid, Instant::now()) {
            return false;
        }
        let began = cpu_time();
        let has_segment = self.scan(sender.pid, Some(sender)).unwrap_or(false);
        // `run` serves one user, and counts every process.
        if !matches!(self.scope, Some(SweepScope::DescendantsOf(_))) {
            self.look_budget.spend(sender.uid, cpu_time() - began, Instant::now());
        }
        has_segment
    }

    /// Looks at the processes that are due, the longest due first. Gives the CPU time that it took.
    fn round(&mut self, scope: SweepScope, budget: Duration) -> Duration {
        let (began, now) = (cpu_time(), Instant::now());
        self.list(now);
        let due = self.next_looks.iter().map(|(&pid, next)| (next.due, pid));
        let mut due: Vec<_> = due.filter(|&(due, _)| due <= now).collect();
        due.sort_unstable();
        let listed = cpu_time();
        for (_, pid) in due.into_iter().take_while(|_| cpu_time() - listed < budget) {
            let wanted = match scope {
                SweepScope::Everyone => true,
                SweepScope::DescendantsOf(root) => descends_from(pid, root),
            };
            // The process may be gone, or beyond the daemon's rights. Either is normal.
            if wanted
                && self.scan(pid, None).is_ok_and(|has_segment| !has_segment)
                && unmeasured::has_threads(pid)
            {
                let _ = self.unmeasured.try_send(pid);
            }
            if wanted && let Some(rank) = torch_ranks::find(pid, |pid| self.torch_ranks.contains(&pid)) {
                self.offer(rank);
            }
            self.next_looks.entry(pid).and_modify(|next| {
                let pause = if wanted { next.pause } else { MAX_PERIOD };
                *next = NextLook { due: now + pause, pause: MAX_PERIOD.min(pause * 2) };
            });
        }
        cpu_time() - began
    }

    /// Hands a rank to the collector. One that finds its user at the limit is offered again at a later look.
    fn offer(&mut self, rank: TorchRank) {
        let pid = rank.process.pid;
        match self.registry.reserve_rank(rank.process.uid) {
            Ok(reservation) => {
                self.torch_ranks.insert(pid);
                self.registry.note_torch_rank(rank, Some(reservation));
            }
            // A segment has its own reservation, or its own refusal.
            Err(_) if self.scan(pid, None).unwrap_or(false) => self.registry.note_torch_rank(rank, None),
            Err(refused) if self.refused_ranks.insert(pid) => {
                self.registry.refuse_rank(rank.process, refused)
            }
            Err(_) => {}
        }
    }

    /// Brings the list of processes up to date, unless none has been started since.
    fn list(&mut self, now: Instant) {
        let load = std::fs::read_to_string("/proc/loadavg").ok();
        let latest_pid = load.and_then(|load| Some(load.split_whitespace().next_back()?.to_owned()));
        // Some container runtimes serve a made-up file, with 0 there.
        if latest_pid.as_ref().is_some_and(|pid| pid != "0") && latest_pid == self.latest_pid {
            return;
        }
        self.latest_pid = latest_pid;
        let entries = std::fs::read_dir("/proc").into_iter().flatten().flatten();
        let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).map(Pid);
        let next =
            |pid| (pid, self.next_looks.remove(&pid).unwrap_or(NextLook { due: now, pause: MIN_PERIOD }));
        self.next_looks = pids.filter(|pid| pid.0 != std::process::id()).map(next).collect();
        for ranks in [&mut self.torch_ranks, &mut self.refused_ranks] {
            ranks.retain(|pid| self.next_looks.contains_key(pid));
        }
    }

    /// Gives true if the process holds a segment.
    fn scan(&self, pid: Pid, sender: Option<SegmentHolder>) -> io::Result<bool> {
        let found = guarded(Lock::Exec(pid.0), move || segment_descriptors(pid))?;
        found.iter().for_each(|descriptor| _ = self.consider(descriptor, pid, sender));
        Ok(!found.is_empty())
    }

    fn consider(&self, found: impl AsFd, pid: Pid, sender: Option<SegmentHolder>) -> io::Result<()> {
        let (device, inode) = device_and_inode(&found)?;
        if device != self.memfd_device || self.registry.knows(inode) {
            return Ok(());
        }
        let file = admit::reopen(found.as_fd())?;
        let mut magic = [0; 8];
        file.read_at(&mut magic, 0)?;
        if magic == [0; 8] {
            // The segment's writer is still setting it up.
            return Ok(());
        }
        let found_holder =
            || Some(SegmentHolder { pid, uid: ProcessInfo::of(pid)?.uid, discovery: Discovery::Sweep });
        if let Some(holder) = sender.or_else(found_holder)
            && let Err(refused) = admit::admit(&self.registry, file, holder, None)
            // Forked children and other daemons hold segments that are not theirs.
            && refused.0 != Refusal::NotOwner
        {
            self.registry.refuse(pid, holder.uid, Some(inode), refused);
        }
        Ok(())
    }
}

/// Opens the files of a process whose links are those of a segment.
fn segment_descriptors(pid: Pid) -> io::Result<Vec<OwnedFd>> {
    /// More than a process inherits through any chain of forks.
    const MAX_SEGMENTS: usize = 64;
    let wanted = [b"/memfd:", NAME.to_bytes(), b" (deleted)"].concat();
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
    let directory = rustix::fs::open(format!("/proc/{pid}/fd"), flags, Mode::empty())?;
    let (mut buffer, mut found) = (Vec::new(), Vec::new());
    for entry in Dir::read_from(&directory)?.take(MAX_DESCRIPTORS) {
        let entry = entry?;
        let link = rustix::fs::readlinkat(&directory, entry.file_name(), buffer);
        buffer = link.map(std::ffi::CString::into_bytes).unwrap_or_default();
        if buffer == wanted && found.len() < MAX_SEGMENTS {
            // A path-only descriptor calls into no file system, whatever the link is by now.
            let flags = OFlags::PATH | OFlags::CLOEXEC;
            found.extend(rustix::fs::openat(&directory, entry.file_name(), flags, Mode::empty()));
        }
    }
    Ok(found)
}

/// A file's device and inode, without asking a remote file system where the kernel can avoid that.
fn device_and_inode(file: impl AsFd) -> io::Result<(Dev, Inode)> {
    match rustix::fs::statx(&file, "", AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC, StatxFlags::INO) {
        Ok(stat) => Ok((rustix::fs::makedev(stat.stx_dev_major, stat.stx_dev_minor), Inode(stat.stx_ino))),
        Err(rustix::io::Errno::NOSYS) => {
            Ok(rustix::fs::fstat(&file).map(|stat| (stat.st_dev, Inode(stat.st_ino)))?)
        }
        Err(error) => Err(error.into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn look_at_this_process(uid: u32) -> Request {
        Request::LookAt(SegmentHolder { pid: Pid(std::process::id()), uid, discovery: Discovery::Socket })
    }

    #[test]
    fn a_rank_past_its_users_limit_is_refused_once_and_taken_when_there_is_room() {
        let registry = Arc::new(Registry::new().unwrap());
        let mut sweeper = Sweeper::new(Arc::clone(&registry)).unwrap();
        let mut child =
            std::process::Command::new("cat").stdin(std::process::Stdio::piped()).spawn().unwrap();
        let process = ProcessInfo::of(Pid(child.id())).unwrap();
        let mut offer = || {
            let (process, watch) = (process.clone(), crate::os::ExitWatch::Polled);
            sweeper.offer(TorchRank { process, watch, rank: (Some(0), None) });
            let arrivals = registry.take_arrivals();
            (arrivals.torch_ranks.len(), arrivals.refusals.len())
        };
        let mut others = Vec::from_iter((0..5000).map_while(|_| registry.reserve_rank(process.uid).ok()));
        assert!(registry.reserve(Inode(1), process.uid).is_err());
        assert_eq!([offer(), offer()], [(0, 1), (0, 0)]);
        others.pop();
        assert_eq!(offer(), (1, 0));
        child.wait().unwrap();
    }

    #[test]
    fn a_round_runs_while_requests_wait() {
        let mut sweeper = Sweeper::new(Arc::new(Registry::new().unwrap())).unwrap();
        sweeper.scope = Some(SweepScope::DescendantsOf(Pid(std::process::id())));
        sweeper.next_round = Instant::now();
        let (sender, requests) = mpsc::channel();
        sender.send(look_at_this_process(1)).unwrap();
        drop(sender);
        sweeper.run(&requests);
        assert!(!sweeper.next_looks.is_empty());
    }

    #[test]
    fn one_users_registrations_take_limited_time_and_keep_no_one_else_out() {
        let registry = Arc::new(Registry::new().unwrap());
        let mut sweeper = Sweeper::new(Arc::clone(&registry)).unwrap();
        let _unfinished_segment = rustix::fs::memfd_create(NAME, MemfdFlags::CLOEXEC).unwrap();
        let mut is_missed = |uid| {
            sweeper.serve(look_at_this_process(uid));
            registry.take_arrivals().missed.iter().any(|missed| missed.concerns(uid))
        };
        let began = cpu_time();
        assert!(!is_missed(1));
        while !is_missed(1) {
            assert!(cpu_time() - began < Duration::from_secs(10), "the looks have no limit");
        }
        assert!(!is_missed(2));
    }
}
