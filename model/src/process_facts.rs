//! What the kernel and a program's files say of a process.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::additive::additive;

/// How a process ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum ExitStatus {
    /// The process exited with this status.
    Code(i32),
    /// The process was ended by this signal.
    Signal(i32),
    /// The process called `MPI_Abort` with this error code, however it then ended.
    Aborted(i32),
}

additive! {
    /// The scheduler's account of processes, with their threads and their children that are not measured.
    pub struct CpuUse {
        /// The time that the account covers, counted once for each process. Zero if nothing is known.
        covered: Duration,
        /// The threads' time on a CPU.
        running: Duration,
        /// The threads' time in a run queue, ready but without a CPU.
        queued: Duration,
    }
}

/// What a process, with its children that are not measured, did between two samples.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ProcessChange {
    /// The time between the samples.
    pub elapsed: Duration,
    /// The threads at the later sample.
    pub threads: Vec<ThreadChange>,
    /// The CPU time that threads and children which have ended certainly used.
    pub ended_cpu: Duration,
    /// The bytes that went through files and sockets. Output to a terminal or a log is left out, and so are
    /// reads of `/proc` and `/sys`.
    pub data_bytes: u64,
}

/// What one thread did between two samples.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ThreadChange {
    /// The thread's ID in the daemon's PID namespace.
    pub id: u32,
    /// The thread's ID as the segment has it. `None` in a child.
    pub inner_id: Option<u32>,
    /// The thread is the first of its process, or another thread waits for its end or its mutex.
    pub is_essential: bool,
    /// The thread's name.
    pub name: Arc<str>,
    /// The thread's time on a CPU.
    pub cpu: Duration,
    /// How often the thread went to sleep.
    pub sleeps: u64,
    /// How often it has done so in its life.
    pub all_sleeps: u64,
    /// The thread's calls that read, of any size.
    pub reads: u64,
    /// Those that wrote.
    pub writes: u64,
    /// The thread's state at the later sample.
    pub state: ThreadState,
}

/// A thread's state in the kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ThreadState {
    /// On a CPU, or ready for one.
    Runnable,
    /// Stopped by a signal or a debugger, or frozen.
    Stopped,
    /// Asleep.
    Blocked(Blocked),
}

/// What a sleeping thread waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Blocked {
    /// A mutex that one of the process's threads holds, or such a thread's end, with no time limit.
    Mutex,
    /// A child's end, with no time limit.
    Child,
    /// Any other futex in the process's own memory, such as a condition or a semaphore, with no time limit.
    Lock,
    /// A pipe or an eventfd that only the process and its children can write to, with no time limit.
    OwnPipe,
    /// A sleep, or one of the waits above with a time limit.
    Timer,
    /// A futex or a semaphore that other processes can reach.
    SharedMemory,
    /// A signal.
    Signal,
    /// A lock on a file.
    FileLock,
    /// A pipe, a FIFO or a terminal whose other end may be outside the process and its children.
    Pipe,
    /// A socket.
    Socket,
    /// A disk or a file server.
    Disk,
    /// Any other system call.
    Other,
}

/// A place in a program.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Place {
    /// The demangled name of the function. Empty without symbols.
    pub function: Arc<str>,
    /// The source file's path. Empty without debug information.
    pub file: Arc<str>,
    /// The line in that file.
    pub line: Option<u32>,
    /// The file name of the program or library.
    pub module: Arc<str>,
    /// The address within the module, as `addr2line` takes it.
    pub address: u64,
}

/// All that is known of the place: "halo_x at /src/halo.c:41", or "solver+0x11a9".
impl std::fmt::Display for Place {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        if !self.function.is_empty() {
            write!(out, "{} at ", self.function)?;
        }
        match (&*self.file, self.line) {
            ("", _) => write!(out, "{}+{:#x}", self.module, self.address),
            (file, Some(line)) => write!(out, "{file}:{line}"),
            (file, None) => out.write_str(file),
        }
    }
}

impl Place {
    /// Whether the place is in Python or one of its modules, where it says nothing of the user's code.
    pub fn is_in_interpreter(&self) -> bool {
        ["python", "libpython"].iter().any(|name| self.module.starts_with(name))
            || self.module.contains(".cpython-")
    }

    /// The most exact name of the place in one word: "halo.c:41", else the function, else "solver+0x11a9".
    pub fn short(&self) -> String {
        match (self.file.rsplit('/').next().unwrap_or_default(), self.line) {
            ("", _) if self.function.is_empty() => format!("{}+{:#x}", self.module, self.address),
            ("", _) => self.function.to_string(),
            (file, Some(line)) => format!("{file}:{line}"),
            (file, None) => file.into(),
        }
    }
}
