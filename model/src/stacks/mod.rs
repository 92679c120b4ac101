//! Stacks: their merged form, whose code each frame is, and what they prove of a process.

mod facts;
mod merge;
mod own_code;
mod python;
mod python_source;

use std::sync::Arc;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

pub use self::facts::StackFacts;
pub use self::python::{PythonFrame, interleave};
pub use self::python_source::is_passive_python;
use crate::process_facts::Place;

/// One call on a stack.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Frame {
    /// Where it is. The module of a Python frame is `python`.
    pub place: Place,
    /// The frame is Python's, and not native.
    pub is_python: bool,
    /// The frame is in the user's own code, and not in a library.
    pub is_own: bool,
}

/// One thread at one moment.
#[derive(Clone, Debug, Default)]
pub struct ThreadStack {
    /// The thread's ID in the daemon's PID namespace.
    pub id: u32,
    /// The thread's name.
    pub name: Arc<str>,
    /// How often the thread had gone to sleep, if it was asleep. While that count stands, so does the stack.
    pub sleeps: Option<u64>,
    /// If the thread waits for a lock: whether that wait has a time limit.
    pub has_time_limit: bool,
    /// The user's code on the stack has been read, and neither communicates nor wakes another thread.
    pub is_passive: bool,
    /// The frames, from the innermost.
    pub frames: Vec<Frame>,
    /// Why frames are missing, if some are.
    pub problem: Option<Arc<str>>,
}

/// One process at one moment.
#[derive(Clone, Debug, Default)]
pub struct ProcessStacks {
    /// The process's ID in the daemon's PID namespace.
    pub pid: u32,
    /// The rank that the process is, or works for.
    pub rank: Option<u32>,
    /// The rank or measured process that started this one, as it does a data loader's worker.
    pub parent: Option<u32>,
    /// The process's threads. If it could not be read, one without frames says why.
    pub threads: Vec<ThreadStack>,
}

/// Threads that are in the same place.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Stack {
    /// The ranks of the threads' processes, in order.
    pub ranks: Vec<u32>,
    /// The IDs of those processes, in order.
    pub pids: Vec<u32>,
    /// The number of threads.
    pub threads: u32,
    /// The threads' name, without a number at its end.
    pub thread_name: Arc<str>,
    /// Each thread is the first of its process.
    pub is_main_thread: bool,
    /// The processes are children of ranks, or of other measured processes.
    pub is_child: bool,
    /// The threads were on a CPU or ready for one.
    pub is_running: bool,
    /// The frames that all have, from the innermost.
    pub frames: Vec<Frame>,
    /// The threads were running in different places further in.
    pub inner_frames_differ: bool,
    /// Why frames are missing, if some are.
    pub problem: Option<Arc<str>>,
}

/// A job's stacks.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Stacks {
    /// When they were read.
    pub taken: SystemTime,
    /// The rarest come first, and libraries' threads last.
    pub groups: Vec<Stack>,
    /// The threads that are in no group, for want of room.
    pub omitted_threads: u32,
}

impl Stacks {
    /// The number of frames in all groups.
    pub fn frame_count(&self) -> usize {
        self.groups.iter().map(|group| group.frames.len()).sum()
    }
}

impl Stack {
    /// Whether the threads run the user's program, and are not a library's helpers.
    pub fn is_programs(&self) -> bool {
        self.is_main_thread && !self.is_child || self.frames.iter().any(|frame| frame.is_own)
    }
}
