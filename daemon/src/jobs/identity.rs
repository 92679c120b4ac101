//! Who a process is, as the kernel tells it.
//!
//! A process chooses its own name, which may be no UTF-8, so these files are read as bytes.

use std::fmt;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock, OnceLock};
use std::time::Duration;

use procfs::FromRead;
use procfs::process::StatFlags;
use serde::{Deserialize, Serialize};

/// A process's ID in the daemon's PID namespace.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct Pid(pub u32);

impl fmt::Display for Pid {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(out)
    }
}

impl Pid {
    pub fn for_kernel(self) -> Option<rustix::process::Pid> {
        rustix::process::Pid::from_raw(self.0.try_into().ok()?)
    }

    pub fn read(self, file: &str) -> Option<Vec<u8>> {
        proc_is_ours().then(|| std::fs::read(format!("/proc/{self}/{file}")).ok())?
    }
}

/// One process, as against a later one with its ID.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Life {
    pub pid: Pid,
    pub start_time: u64,
}

impl Life {
    pub fn of(process: &Identity) -> Self {
        Self { pid: process.pid, start_time: process.start_time }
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
    parent: Pid,
    session: u32,
    pub start_time: u64,
    /// Its first thread is exiting, or a zombie.
    pub dying: bool,
    pub threads: i64,
    /// User and system time: its own, and that of the children that it has waited for.
    pub cpu: Duration,
    pub children_cpu: Duration,
    pub resident_bytes: u64,
}

impl Stat {
    pub fn of(pid: Pid) -> Option<Self> {
        let text = String::from_utf8_lossy(&pid.read("stat")?).into_owned();
        let stat = procfs::process::Stat::from_read(text.as_bytes()).ok()?;
        let time =
            |ticks: u64| Duration::from_millis(ticks.saturating_mul(1000) / procfs::ticks_per_second());
        Some(Self {
            cpu: time(stat.utime.saturating_add(stat.stime)),
            children_cpu: time(stat.cutime.saturating_add(stat.cstime).try_into().unwrap_or(0)),
            resident_bytes: stat.rss.saturating_mul(procfs::page_size()),
            parent: Pid(stat.ppid.try_into().ok()?),
            session: stat.session.try_into().unwrap_or(0),
            start_time: stat.starttime,
            dying: stat.flags & StatFlags::PF_EXITING.bits() != 0,
            threads: stat.num_threads,
            command: stat.comm,
        })
    }

    pub fn life(&self, pid: Pid) -> Life {
        Life { pid, start_time: self.start_time }
    }

    /// Whether this is that process, and it still runs.
    pub fn is_of(&self, life: Life) -> bool {
        self.start_time == life.start_time && !self.is_over()
    }

    /// A process lives on after its first thread has called `pthread_exit`.
    pub fn is_over(&self) -> bool {
        self.dying && self.threads <= 1
    }
}

/// What resolvers go by. For a process that is already gone, all but `pid` and `uid` is its own claim.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Identity {
    pub pid: Pid,
    /// Its ID in its own PID namespace.
    pub inner_pid: u64,
    /// In clock ticks since boot.
    pub start_time: u64,
    pub uid: u32,
    pub command: Arc<str>,
    pub login_session: Option<u32>,
    pub process_session: u32,
    /// The tag of the `gputally run` that its segment says it is under.
    pub run: Option<u64>,
    /// How its segment came. `None` without one.
    pub way_in: Option<WayIn>,
    /// Its `/proc/PID/cgroup`. `None` once it is exiting, when cgroup v1 no longer says.
    #[serde(skip)]
    pub cgroups: Option<Arc<str>>,
    /// The same as its segment has it, which stands in for that.
    #[serde(skip)]
    pub claimed_cgroups: Option<Arc<str>>,
}

/// How the daemon came by a segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum WayIn {
    Socket,
    Sweep,
}

impl Identity {
    /// The identity of a process that still exists, with its effective user.
    pub fn of(pid: Pid) -> Option<Self> {
        let status = pid.read("status")?;
        let session = pid.read("sessionid").and_then(|text| str::from_utf8(&text).ok()?.trim().parse().ok());
        let cgroups = pid.read("cgroup").map(|text| String::from_utf8_lossy(&text).into());
        // Last, since a process that is reaped meanwhile would seem to have no session.
        let stat = Stat::of(pid)?;
        Some(Self {
            pid,
            inner_pid: numbers(&status, "NSpid:").next_back().unwrap_or(pid.0).into(),
            start_time: stat.start_time,
            uid: numbers(&status, "Uid:").nth(1)?,
            command: stat.command.into(),
            login_session: session.filter(|&session| session != u32::MAX),
            process_session: stat.session,
            run: None,
            way_in: None,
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
pub(super) fn user_of(pid: Pid) -> Option<u32> {
    numbers(&pid.read("status")?, "Uid:").next()
}

/// Whether `pid` is `root`, or has it among its living ancestors.
pub(crate) fn descends_from(pid: Pid, root: Pid) -> bool {
    const GENERATIONS: usize = 256;
    let line = std::iter::successors(Some(pid), |&pid| Some(Stat::of(pid)?.parent).filter(|pid| pid.0 != 0));
    line.take(GENERATIONS).any(|ancestor| ancestor == root)
}

/// A process's environment, once [`file_later`] has read it.
pub(crate) fn environment_later(pid: Pid) -> Option<Arc<OnceLock<Option<Vec<u8>>>>> {
    let answer = Arc::new(OnceLock::new());
    let place = Arc::clone(&answer);
    file_later(pid, "environ", move |bytes| _ = place.set(bytes)).map(|()| answer)
}

/// Reads `environ` or `cmdline` on another thread, since the read waits for the process's memory
/// map, which a hung driver can hold for ever. `None` if too many reads are under way.
pub(super) fn file_later(
    pid: Pid,
    file: &'static str,
    deliver: impl FnOnce(Option<Vec<u8>>) + Send + 'static,
) -> Option<()> {
    const MOST_READERS: usize = 16;
    static READERS: AtomicUsize = AtomicUsize::new(0);

    READERS.fetch_update(Relaxed, Relaxed, |count| (count < MOST_READERS).then_some(count + 1)).ok()?;
    let reader = std::thread::Builder::new().name(file.into()).spawn(move || {
        deliver(pid.read(file).filter(|bytes| !bytes.is_empty()));
        READERS.fetch_sub(1, Relaxed);
    });
    reader.inspect_err(|_| _ = READERS.fetch_sub(1, Relaxed)).ok().map(drop)
}
