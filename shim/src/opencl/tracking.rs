//! The part of the adapter's state that goes with a segment. A forked child starts with none.

use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicU64, AtomicUsize};

use gputally_abi::codes::Runtime;
use gputally_abi::layout::DEVICES;

use super::devices::UsedDevice;
use super::pending::QueueCommands;
use super::table::{Lazy, Table};
use crate::os::memory::Zeroed;
use crate::process::Process;

/// Queues whose commands can be followed at once.
pub const TRACKS: usize = 1024;

static CURRENT: Lazy<Arena> = Lazy::new();

pub struct Arena {
    /// The address of the segment. A child inherits its parent's mapping, so its own lies elsewhere.
    segment: AtomicUsize,
    /// By ordinal.
    pub devices: [UsedDevice; DEVICES],
    /// By queue.
    pub tracks: Table<QueueCommands, TRACKS>,
    /// Bytes given to a context of several devices before any of them had a queue.
    pub unplaced_bytes: AtomicU64,
}

// SAFETY: atomics only.
unsafe impl Zeroed for Arena {}

/// Like a [`Process`], it is stale after a fork.
#[derive(Clone, Copy)]
pub struct Tracking {
    pub process: Process,
    pub arena: &'static Arena,
}

impl Tracking {
    #[inline]
    pub fn existing() -> Option<Self> {
        Self::pair(Process::existing()?, CURRENT.existing()?)
    }

    #[inline]
    pub fn get() -> Option<Self> {
        Self::existing().or_else(Self::start)
    }

    /// As [`Tracking::get`], at level `full` only.
    #[inline]
    pub fn full() -> Option<Self> {
        Self::get().filter(|tracking| tracking.process.traces(Runtime::OpenCl))
    }

    #[cold]
    fn start() -> Option<Self> {
        let (process, old) = (Process::get()?, CURRENT.existing());
        old.and_then(|arena| Self::pair(process, arena)).or_else(|| {
            let arena = CURRENT.replace(old, |arena| arena.segment.store(segment(process), Relaxed));
            if arena.is_none() {
                super::report_partial(
                    process,
                    "out of memory, so OpenCL devices and their work are not seen",
                );
            }
            Self::pair(process, arena?)
        })
    }

    #[inline]
    fn pair(process: Process, arena: &'static Arena) -> Option<Self> {
        (arena.segment.load(Relaxed) == segment(process)).then_some(Self { process, arena })
    }

    /// False in a child that was forked since.
    pub fn is_current(self) -> bool {
        Process::existing().is_some_and(|process| segment(process) == segment(self.process))
    }

    pub fn now(self) -> u64 {
        self.process.clock().nanos()
    }
}

fn segment(process: Process) -> usize {
    core::ptr::from_ref(process.segment).addr()
}
