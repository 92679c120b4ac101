//! Who a process is, as the kernel tells it.
//!
//! A process chooses its own name, which may be no UTF-8, so these files are read as bytes.

use serde::{Deserialize, Serialize};
use std::fmt;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock, OnceLock};

use procfs::FromRead;
use procfs::process::StatFlags;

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

    fn read(self, file: &str) -> Option<Vec<u8>> {
        proc_is_ours().then(|| std::fs::read(format!("/proc/{self}/{file}")).ok())?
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
    command: String,
    parent: Pid,
    session: u32,
    pub start_time: u64,
    /// Its first thread is exiting, or a zombie.
    pub dying: bool,
    threads: i64,
}

impl Stat {
    pub fn of(pid: Pid) -> Option<Self> {
        let text = String::from_utf8_lossy(&pid.read("stat")?).into_owned();
        let stat = procfs::process::Stat::from_read(text.as_bytes()).ok()?;
        Some(Self {
            parent: Pid(stat.ppid.try_into().ok()?),
            session: stat.session.try_into().unwrap_or(0),
            start_time: stat.starttime,
            dying: stat.flags & StatFlags::PF_EXITING.bits() != 0,
            threads: stat.num_threads,
            command: stat.comm,
        })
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
        // Last, since a process that is reaped meanwhile would seem to have no session.
        let stat = Stat::of(pid)?;
        let numbers = |name: &str| {
            let line =
                status.split(|&byte| byte == b'\n').find_map(|line| line.strip_prefix(name.as_bytes()));
            let words =
                line.and_then(|line| str::from_utf8(line).ok()).unwrap_or_default().split_whitespace();
            words.filter_map(|word| word.parse::<u32>().ok())
        };
        Some(Self {
            pid,
            inner_pid: numbers("NSpid:").next_back().unwrap_or(pid.0).into(),
            start_time: stat.start_time,
            uid: numbers("Uid:").nth(1)?,
            command: stat.command.into(),
            login_session: session.filter(|&session| session != u32::MAX),
            process_session: stat.session,
            run: None,
            way_in: None,
        })
    }
}

/// Whether `pid` is `root`, or has it among its living ancestors.
pub(crate) fn descends_from(pid: Pid, root: Pid) -> bool {
    const GENERATIONS: usize = 256;
    let line = std::iter::successors(Some(pid), |&pid| Some(Stat::of(pid)?.parent).filter(|pid| pid.0 != 0));
    line.take(GENERATIONS).any(|ancestor| ancestor == root)
}

/// Reads a process's environment on another thread, since the read waits for the process's memory
/// map, which a hung driver can hold for ever. `None` if too many reads are under way.
pub(crate) fn environment_later(pid: Pid) -> Option<Arc<OnceLock<Option<Vec<u8>>>>> {
    const MOST_READERS: usize = 16;
    static READERS: AtomicUsize = AtomicUsize::new(0);

    READERS.fetch_update(Relaxed, Relaxed, |count| (count < MOST_READERS).then_some(count + 1)).ok()?;
    let answer = Arc::new(OnceLock::new());
    let place = Arc::clone(&answer);
    let reader = std::thread::Builder::new().name("environment".into()).spawn(move || {
        place.get_or_init(|| pid.read("environ").filter(|bytes| !bytes.is_empty()));
        READERS.fetch_sub(1, Relaxed);
    });
    reader.inspect_err(|_| _ = READERS.fetch_sub(1, Relaxed)).ok().map(|_| answer)
}
