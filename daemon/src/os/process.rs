//! Who a process is, as the kernel tells it.
//!
//! A process chooses its own name, which may be no UTF-8, so these files are read as bytes.

use std::ffi::{OsStr, OsString};
use std::io::{self, ErrorKind, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use gputally_model::process_facts::ExitStatus;
use procfs::FromRead;
use procfs::process::StatFlags;
use serde::{Deserialize, Serialize};

use super::cgroup_namespace::with_host_paths;
use super::lineage::Lineage;
use super::reader::{Lock, batch, guarded, is_stuck};

/// The most bytes that are read of one file.
const MAX_BYTES: u64 = 16 << 20;

/// A process's ID in the daemon's PID namespace.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, derive_more::Display,
)]
pub(crate) struct Pid(pub u32);

impl Pid {
    pub fn for_kernel(self) -> Option<rustix::process::Pid> {
        rustix::process::Pid::from_raw(self.0.try_into().ok()?)
    }

    /// Reads a file under `/proc/PID`. The error is `TimedOut` while the read would block.
    pub fn read(self, file: &str) -> io::Result<Vec<u8>> {
        let needs = match file {
            _ if !proc_is_ours() => return Err(ErrorKind::NotFound.into()),
            "environ" | "cmdline" | "maps" => Lock::Memory(self.0),
            "cgroup" => Lock::Cgroups,
            _ => Lock::Exec(self.0),
        };
        let path = format!("/proc/{self}/{file}");
        guarded(needs, move || {
            let mut bytes = Vec::with_capacity(2048);
            std::fs::File::open(&path)?.take(MAX_BYTES).read_to_end(&mut bytes).map(|_| bytes)
        })
    }

    /// As [`Self::read`], at half the cost for a file of under a page that is given in one piece.
    pub fn read_line(self, file: &str) -> io::Result<Vec<u8>> {
        const SHORT: usize = 256;
        let path = format!("/proc/{self}/{file}");
        let start = guarded(Lock::Exec(self.0), move || {
            let mut bytes = [0; 2 * SHORT];
            std::fs::File::open(&path)?.read(&mut bytes).map(|length| bytes[..length].to_vec())
        })?;
        if start.len() < SHORT { Ok(start) } else { self.read(file) }
    }

    /// As [`Self::read`], with any bytes that are not UTF-8 replaced.
    pub fn read_text(self, file: &str) -> io::Result<String> {
        Ok(String::from_utf8_lossy(&self.read(file)?).into_owned())
    }

    /// The target of a link under `/proc/PID`.
    pub(super) fn read_link(self, file: &str) -> Option<PathBuf> {
        let path = format!("/proc/{self}/{file}");
        guarded(Lock::Exec(self.0), move || std::fs::read_link(&path)).ok()
    }

    /// The text of `/proc/PID/cgroup`, with the host's paths.
    pub fn cgroups(self) -> io::Result<String> {
        Ok(with_host_paths(&self.read_text("cgroup")?))
    }

    /// The IDs of the process's threads, the first one first.
    pub fn threads(self) -> impl Iterator<Item = u32> {
        let entries = std::fs::read_dir(format!("/proc/{self}/task")).into_iter().flatten();
        entries.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
    }

    /// The children of all of the process's threads.
    pub fn children(self) -> Vec<Self> {
        self.threads().flat_map(|thread| self.children_of(thread).unwrap_or_default()).collect()
    }

    /// The children of one of the process's threads.
    pub(super) fn children_of(self, thread: u32) -> io::Result<Vec<Self>> {
        let list = self.read_text(&format!("task/{thread}/children"))?;
        Ok(list.split_whitespace().flat_map(str::parse).map(Self).collect())
    }

    /// The CPU time of the process's threads, living or ended, to the nanosecond.
    pub fn cpu_time(self) -> Option<Duration> {
        super::syscalls::process_cpu_time(self.for_kernel()?.as_raw_pid())
    }

    /// Whether the process exists, but its files cannot be read since it is stuck inside `exec`.
    pub fn is_stuck(self) -> bool {
        is_stuck(Lock::Exec(self.0))
    }
}

/// One process, as against a later one with its ID.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct ProcessKey {
    pub pid: Pid,
    pub start_time: u64,
}

impl ProcessKey {
    pub fn of(process: &ProcessInfo) -> Self {
        Self { pid: process.pid, start_time: process.start_time }
    }

    /// `None` once the process has been reaped, and while it is stuck.
    pub fn stat(self) -> Option<Stat> {
        Stat::of(self.pid).filter(|stat| stat.start_time == self.start_time)
    }

    /// Whether the process has not been reaped yet.
    pub fn exists(self) -> bool {
        self.stat().is_some()
    }

    /// The exit status of a process that is exiting, or is a zombie.
    pub(super) fn unreaped_status(self) -> Option<ExitStatus> {
        // The file shows a zero to a reader that may not trace the process, which may not read this link either.
        let stat = batch(move || self.pid.read_link("ns/pid").and_then(|_| self.stat()))?;
        // The status is stored a moment after a process has begun to exit.
        let is_stored =
            |status: &i32| stat.dying && *status != 0 || stat.is_over() && matches!(stat.state, 'Z' | 'X');
        stat.wait_status.filter(is_stored).map(ExitStatus::from_wait_status)
    }

    /// A process that is stuck counts as running.
    pub fn is_running(self) -> bool {
        Stat::read(self.pid, "stat")
            .map_or_else(|error| error.kind() == ErrorKind::TimedOut, |it| it.is_of(self))
    }
}

/// Whether `/proc` shows the daemon's own PID namespace. If not, its numbers are other processes'.
pub(crate) fn proc_is_ours() -> bool {
    static OURS: LazyLock<bool> = LazyLock::new(|| {
        std::fs::read_link("/proc/self")
            .is_ok_and(|link| link.as_os_str() == &*std::process::id().to_string())
    });
    *OURS
}

/// What `/proc/PID/stat` says.
pub(crate) struct Stat {
    pub command: String,
    /// The scheduling state's letter, such as `R` or `D`.
    pub state: char,
    pub parent: Pid,
    pub session: u32,
    pub start_time: u64,
    /// The first thread is exiting, or a zombie.
    pub dying: bool,
    /// The process has not called `exec` since it was forked.
    pub is_fork: bool,
    pub threads: i64,
    /// User and system time: its own, and that of the children that it has waited for.
    pub cpu: Duration,
    pub children_cpu: Duration,
    pub resident_bytes: u64,
    wait_status: Option<i32>,
}

impl Stat {
    pub fn of(pid: Pid) -> Option<Self> {
        Self::read(pid, "stat").ok()
    }

    /// For a process whose first thread has ended.
    pub fn of_second_thread(pid: Pid) -> Option<Self> {
        Self::read(pid, &format!("task/{}/stat", pid.threads().nth(1)?)).ok()
    }

    /// `file` is `stat`, or a thread's `task/TID/stat`.
    pub(super) fn read(pid: Pid, file: &str) -> io::Result<Self> {
        let text = pid.read_text(file)?;
        let stat = procfs::process::Stat::from_read(text.as_bytes()).map_err(io::Error::other)?;
        let time =
            |ticks: u64| Duration::from_millis(ticks.saturating_mul(1000) / procfs::ticks_per_second());
        Ok(Self {
            state: stat.state,
            cpu: time(stat.utime.saturating_add(stat.stime)),
            children_cpu: time(stat.cutime.saturating_add(stat.cstime).try_into().unwrap_or(0)),
            resident_bytes: stat.rss.saturating_mul(procfs::page_size()),
            parent: Pid(stat.ppid.cast_unsigned()),
            session: stat.session.try_into().unwrap_or(0),
            start_time: stat.starttime,
            dying: stat.flags & StatFlags::PF_EXITING.bits() != 0,
            is_fork: stat.flags & StatFlags::PF_FORKNOEXEC.bits() != 0,
            threads: stat.num_threads,
            wait_status: stat.exit_code,
            command: stat.comm,
        })
    }

    pub fn key(&self, pid: Pid) -> ProcessKey {
        ProcessKey { pid, start_time: self.start_time }
    }

    /// Whether this is that process, and it still runs.
    pub fn is_of(&self, key: ProcessKey) -> bool {
        self.start_time == key.start_time && !self.is_over()
    }

    /// A process lives on after its first thread has called `pthread_exit`.
    pub fn is_over(&self) -> bool {
        self.dying && self.threads <= 1
    }
}

/// What places a process in a job. For a process that is already gone, all but `pid` and `uid` is its own claim.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct ProcessInfo {
    pub pid: Pid,
    /// The process's ID in its own PID namespace.
    pub inner_pid: u64,
    /// In clock ticks since boot.
    pub start_time: u64,
    pub uid: u32,
    pub command: Arc<str>,
    pub login_session: Option<u32>,
    pub process_session: u32,
    /// Empty for a process that is already gone.
    #[serde(default)]
    pub lineage: Lineage,
    /// The tag of the `gputally run` that its segment says it is under.
    pub run: Option<u64>,
    /// How the process's segment was found. `None` without one.
    #[serde(rename = "way_in")]
    pub discovery: Option<Discovery>,
    /// The text of `/proc/PID/cgroup`. `None` once the process is exiting, when cgroup v1 no longer says.
    #[serde(skip)]
    pub cgroups: Option<Arc<str>>,
    /// The segment's copy of that text, which stands in for it.
    #[serde(skip)]
    pub claimed_cgroups: Option<Arc<str>>,
}

/// How the daemon found a segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Discovery {
    Socket,
    Sweep,
}

impl ProcessInfo {
    /// The process's arguments, with only the last part of its program's path. `None` once it is gone.
    pub fn arguments(&self) -> Option<Vec<OsString>> {
        let bytes = self.pid.read("cmdline").ok().filter(|_| ProcessKey::of(self).is_running())?;
        // A process that sets its title pads it with NULs.
        let end = bytes.iter().rposition(|&byte| byte != 0)?;
        let mut words: Vec<OsString> =
            bytes[..=end].split(|&byte| byte == 0).map(|word| OsStr::from_bytes(word).into()).collect();
        if !words[0].as_bytes().contains(&b' ') {
            words[0] = Path::new(&words[0]).file_name()?.into();
        }
        Some(words)
    }

    /// The identity of a process that still exists, with its effective user.
    pub fn of(pid: Pid) -> Option<Self> {
        batch(move || Self::read(pid))
    }

    fn read(pid: Pid) -> Option<Self> {
        let status = pid.read("status").ok()?;
        let session = pid.read_text("sessionid").ok().and_then(|text| text.trim().parse().ok());
        let cgroups = match pid.cgroups() {
            // Without its cgroups, the process would be put in the wrong job.
            Err(error) if error.kind() == ErrorKind::TimedOut => return None,
            text => text.ok().map(Arc::from),
        };
        // Last, since a process that is reaped meanwhile would seem to have no session.
        let stat = Stat::of(pid)?;
        Some(Self {
            pid,
            lineage: Lineage::of(pid, &stat),
            inner_pid: numbers(&status, "NSpid:").next_back().unwrap_or(pid.0).into(),
            start_time: stat.start_time,
            uid: numbers(&status, "Uid:").nth(1)?,
            command: stat.command.into(),
            login_session: session.filter(|&session| session != u32::MAX),
            process_session: stat.session,
            run: None,
            discovery: None,
            cgroups: cgroups.filter(|_| !stat.dying),
            claimed_cgroups: None,
        })
    }
}

/// The numbers on one line of `/proc/PID/status`.
pub(crate) fn numbers<'a>(status: &'a [u8], name: &str) -> impl DoubleEndedIterator<Item = u32> + use<'a> {
    let line = status.split(|&byte| byte == b'\n').find_map(|line| line.strip_prefix(name.as_bytes()));
    let words = line.and_then(|line| str::from_utf8(line).ok()).unwrap_or_default().split_whitespace();
    words.filter_map(|word| word.parse().ok())
}

/// A process's real user, which a set-uid program does not change.
pub(crate) fn user_of(pid: Pid) -> Option<u32> {
    numbers(&pid.read("status").ok()?, "Uid:").next()
}

/// Whether `pid` is `root`, or has it among its living ancestors.
pub(crate) fn descends_from(pid: Pid, root: Pid) -> bool {
    const GENERATIONS: usize = 256;
    let parent = |&pid: &Pid| Some(Stat::of(pid)?.parent).filter(|pid| pid.0 != 0);
    batch(move || std::iter::successors(Some(pid), parent).take(GENERATIONS).any(|ancestor| ancestor == root))
}
