//! A process's descriptors, from `/proc` alone. The files themselves are never touched, since their server may hang.

use std::collections::HashMap;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::Duration;

use gputally_model::{Additive, Nanos};

use crate::os::clock::monotonic;
use crate::os::process::Pid;
use crate::os::reader::{Lock, guarded};
use crate::os::tasks::number;

/// The most descriptors that are read of one process.
pub(super) const MAX_DESCRIPTORS: usize = 16_384;
/// A table is kept this long for each of its descriptors beyond the first [`FREE_DESCRIPTORS`].
const KEEP_FOR_EACH: Duration = Duration::from_millis(5);
const FREE_DESCRIPTORS: usize = 128;

/// The directory of a process or a thread in `/proc`.
#[derive(Clone)]
pub(super) struct ProcDir {
    pub pid: Pid,
    thread: Option<u32>,
}

/// What a descriptor refers to. A pipe and a socket have their inode.
pub(super) enum Target {
    Pipe(u64),
    Socket(u64),
    Event,
    Timer,
    Signals,
    Terminal,
    /// A regular file, a directory or a FIFO, outside the kernel's own file systems.
    File(String),
    Other,
}

impl ProcDir {
    pub fn of_process(pid: Pid) -> Self {
        Self { pid, thread: None }
    }

    pub fn of_thread(pid: Pid, thread: u32) -> Self {
        Self { pid, thread: Some(thread) }
    }

    /// A file's path below `/proc/PID`.
    pub fn file(&self, name: &str) -> String {
        self.thread.map_or_else(|| name.to_owned(), |thread| format!("task/{thread}/{name}"))
    }

    fn path(&self, name: &str) -> String {
        format!("/proc/{}/{}", self.pid, self.file(name))
    }

    pub fn text(&self, name: &str) -> io::Result<String> {
        self.pid.read_text(&self.file(name))
    }

    pub fn link(&self, name: &str) -> Option<String> {
        Some(self.pid.read_link(&self.file(name))?.to_string_lossy().into_owned())
    }

    /// The first `limit` entries of a directory whose names are numbers.
    pub fn numbers(&self, name: &str, limit: usize) -> io::Result<Vec<u32>> {
        let path = self.path(name);
        guarded(Lock::Exec(self.pid.0), move || {
            let entries = std::fs::read_dir(&path)?.take(limit);
            Ok(entries.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok()).collect())
        })
    }

    pub fn memory(&self, address: u64, length: usize) -> Option<Vec<u8>> {
        let path = self.path("mem");
        let read = move || {
            let mut bytes = vec![0; length];
            if length > 0 {
                std::fs::File::open(&path)?.read_exact_at(&mut bytes, address)?;
            }
            Ok(bytes)
        };
        guarded(Lock::Memory(self.pid.0), read).ok()
    }

    pub fn target(&self, descriptor: u32) -> Option<Target> {
        let link = self.link(&format!("fd/{descriptor}"))?;
        let inode = |kind| link.strip_prefix(kind)?.strip_suffix(']')?.parse().ok();
        let is_under = |directories: &[&str]| directories.iter().any(|directory| link.starts_with(directory));
        let channel = inode("pipe:[").map(Target::Pipe).or_else(|| inode("socket:[").map(Target::Socket));
        Some(channel.unwrap_or_else(|| match link.as_str() {
            "anon_inode:[eventfd]" => Target::Event,
            "anon_inode:[timerfd]" => Target::Timer,
            "anon_inode:[signalfd]" => Target::Signals,
            _ if is_under(&["/dev/pts/", "/dev/ptmx", "/dev/tty", "/dev/console"]) => Target::Terminal,
            _ if is_under(&["/dev/", "/proc/", "/sys/"]) && !is_under(&["/dev/shm/"]) => Target::Other,
            _ if is_under(&["/"]) => Target::File(link.clone()),
            _ => Target::Other,
        }))
    }

    /// A descriptor's `open` flags, and the rest of its `fdinfo`.
    pub fn info(&self, descriptor: u32) -> Option<(i32, String)> {
        let info = self.text(&format!("fdinfo/{descriptor}")).ok()?;
        let flags = info.lines().find_map(|line| line.strip_prefix("flags:"))?;
        Some((i32::from_str_radix(flags.trim(), 8).ok()?, info))
    }
}

/// The descriptors through which a process may move data.
#[derive(Default)]
pub(super) struct Descriptors {
    /// The time until which this reading is kept.
    expires: Nanos,
    /// The sockets' inodes.
    pub sockets: Vec<u64>,
    /// The position in each open file that is no log or directory.
    positions: HashMap<(u32, String), u64>,
}

impl Descriptors {
    /// Reads the table again, unless it is a long one and was read lately.
    pub fn renew(directory: &ProcDir, previous: Option<&Arc<Self>>) -> Arc<Self> {
        let now = monotonic();
        if let Some(previous) = previous.filter(|previous| now < previous.expires) {
            return Arc::clone(previous);
        }
        let all = directory.numbers("fd", MAX_DESCRIPTORS).unwrap_or_default();
        let keep = KEEP_FOR_EACH * all.len().saturating_sub(FREE_DESCRIPTORS).try_into().unwrap_or(0);
        let expires = Nanos(now.0 + u64::try_from(keep.as_nanos()).unwrap_or(0));
        let mut table = Self { expires, ..Self::default() };
        for descriptor in all {
            match directory.target(descriptor) {
                Some(Target::Socket(inode)) => table.sockets.push(inode),
                Some(Target::File(path)) if !matches!(descriptor, 1 | 2) && !path.ends_with(".log") => {
                    // A directory's position is no count of bytes.
                    let info = directory
                        .info(descriptor)
                        .filter(|(flags, _)| flags & (libc::O_APPEND | libc::O_DIRECTORY) == 0);
                    let position = info.and_then(|(_, info)| number(&info, "pos:"));
                    table.positions.extend(position.map(|position| ((descriptor, path), position)));
                }
                _ => {}
            }
        }
        Arc::new(table)
    }

    /// How far the positions in files have moved.
    pub fn advance_since(&self, before: Option<&Self>) -> u64 {
        let earlier = |file| before.and_then(|before| before.positions.get(file)).copied().unwrap_or(0);
        self.positions.iter().map(|(file, position)| position.abs_diff(earlier(file))).fold(0, Additive::plus)
    }
}
