//! The messages between the daemon and the child process that walks one process's stacks.

use serde::{Deserialize, Serialize};

use crate::os::ProcessKey;

/// The most frames of one thread that are kept, of each language.
pub(super) const MAX_FRAMES: usize = 256;

/// A thread's registers, and the words from its stack pointer up, at one moment.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Registers {
    pub instruction: u64,
    pub stack: u64,
    /// The kernel does not give this for a sleeping thread.
    pub frame: Option<u64>,
    pub words: Vec<u64>,
}

/// The child's standard output is the process's memory, open for reading.
#[derive(Serialize, Deserialize)]
pub(super) struct Request {
    pub process: ProcessKey,
    /// Each thread's ID in its own PID namespace, and its registers. The first thread comes first.
    pub threads: Vec<(u32, Option<Registers>)>,
}

/// The child answers once with Python's frames, and again with the native ones too.
pub(super) type Answer = Vec<Walk>;

/// One thread's frames, from the innermost.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Walk {
    /// An address within each frame's current instruction.
    pub native: Vec<u64>,
    pub python: Vec<PythonCall>,
    pub native_problem: Option<String>,
    pub python_problem: Option<String>,
    /// The user's code in these frames neither communicates nor wakes another thread.
    pub is_passive: bool,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct PythonCall {
    pub function: String,
    pub file: String,
    pub line: Option<u32>,
    /// Native code made the call.
    pub is_entry: bool,
}
