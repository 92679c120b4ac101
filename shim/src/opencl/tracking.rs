//! The part of the adapter's state that goes with a segment. A forked child starts with none.

use core::sync::atomic::AtomicU64;

use gputally_abi::codes::Runtime;
use gputally_abi::layout::DEVICES;

use super::devices::UsedDevice;
use super::pending::QueueCommands;
use super::table::Table;
use crate::os::memory::Zeroed;
use crate::process::{Process, ProcessPart};

/// Queues whose commands can be followed at once.
pub const TRACKS: usize = 1024;

pub struct Arena {
    /// By ordinal.
    pub devices: [UsedDevice; DEVICES],
    /// By queue. A track holds one queue's commands that have not been counted yet.
    pub tracks: Table<QueueCommands, TRACKS>,
    /// Bytes given to a context of several devices before any of them had a queue.
    pub unplaced_bytes: AtomicU64,
}

// SAFETY: atomics only.
unsafe impl Zeroed for Arena {}
// SAFETY: no other part has that index.
unsafe impl ProcessPart for Arena {
    const INDEX: usize = 2;
}

/// Like a [`Process`], it is stale after a fork.
#[derive(Clone, Copy)]
pub struct Tracking {
    pub process: Process,
    pub arena: &'static Arena,
}

impl Tracking {
    #[inline]
    pub fn existing() -> Option<Self> {
        Process::existing().map(Self::of)
    }

    #[inline]
    pub fn get() -> Option<Self> {
        Process::get().map(Self::of)
    }

    /// As [`Tracking::get`], at level `full` only.
    #[inline]
    pub fn full() -> Option<Self> {
        Self::get().filter(|tracking| tracking.process.traces(Runtime::OpenCl))
    }

    #[inline]
    fn of(process: Process) -> Self {
        Self { process, arena: process.part() }
    }

    /// False in a child that was forked since. It inherits its parent's segment, so its own lies elsewhere.
    pub fn is_current(self) -> bool {
        Process::existing().is_some_and(|process| core::ptr::eq(process.segment, self.process.segment))
    }

    pub fn now(self) -> u64 {
        self.process.clock().nanos()
    }
}
