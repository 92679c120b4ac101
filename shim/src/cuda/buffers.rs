//! The buffers that CUPTI fills with activity records.
//!
//! CUPTI puts a record in a buffer during the call that gives the device its work. A flush closes
//! the current buffers, and each comes back at the first flush after all its records are finished.
//! So the buffers that CUPTI still holds bound the start of all work that is yet to be reported.

use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicPtr, AtomicU64, AtomicUsize};

use super::Session;
use super::api::Context;
use crate::os::memory::Mapping;

const COUNT: usize = 2048;
const SIZE: usize = 512 << 10;

/// `Buffer::floor` for one that CUPTI has given back.
const RETURNED: u64 = u64::MAX;

struct Buffer {
    /// The floor at the time of lending, or 0 while it is free.
    floor: AtomicU64,
    /// Mapped at first use.
    memory: AtomicPtr<u8>,
    filled: AtomicUsize,
}

pub struct Buffers {
    reached: AtomicUsize,
    /// No work whose record is yet to be written starts before this, on `CLOCK_MONOTONIC`.
    pub floor: AtomicU64,
    all: [Buffer; COUNT],
}

impl Buffers {
    fn used(&self) -> impl Iterator<Item = &Buffer> {
        self.all.iter().take(self.reached.load(Acquire))
    }

    fn lend(&self) -> Option<*mut u8> {
        let floor = self.floor.load(Acquire).max(1);
        let take = |buffer: &&Buffer| {
            buffer.floor.load(Relaxed) == 0
                && buffer.floor.compare_exchange(0, floor, AcqRel, Relaxed).is_ok()
        };
        let (index, buffer) = self.all.iter().enumerate().find(|(_, buffer)| take(buffer))?;
        if buffer.memory.load(Relaxed).is_null() {
            let Ok(mapping) = Mapping::private(SIZE) else {
                buffer.floor.store(0, Release);
                return None;
            };
            buffer.memory.store(mapping.start(), Relaxed);
            mapping.keep();
        }
        self.reached.fetch_max(index + 1, AcqRel);
        Some(buffer.memory.load(Relaxed))
    }

    /// Calls `read` with the memory and the filled size of each returned
    /// buffer, and frees it. Gives the lowest floor of those that CUPTI still holds.
    pub fn collect(&self, mut read: impl FnMut(*mut u8, usize)) -> Option<u64> {
        let mut oldest = None;
        for buffer in self.used() {
            match buffer.floor.load(Acquire) {
                0 => {}
                RETURNED => {
                    read(buffer.memory.load(Relaxed), buffer.filled.load(Relaxed));
                    buffer.floor.store(0, Release);
                }
                time => oldest = Some(time.min(oldest.unwrap_or(time))),
            }
        }
        oldest
    }
}

/// Runs on the job's threads. With no buffer, CUPTI drops records and counts them.
pub unsafe extern "C" fn on_request(memory: &mut *mut u8, size: &mut usize, most_records: &mut usize) {
    let lent = Session::current().and_then(|(session, _)| session.buffers.lend());
    (*memory, *size) = lent.map_or((core::ptr::null_mut(), 0), |lent| (lent, SIZE));
    *most_records = 0;
}

/// Runs on any thread, so it leaves the reading to the worker.
pub unsafe extern "C" fn on_complete(_: Context, _: u32, memory: *mut u8, _: usize, filled: usize) {
    let Some((session, _)) = Session::current() else { return };
    if let Some(buffer) = session.buffers.used().find(|buffer| buffer.memory.load(Relaxed) == memory) {
        buffer.filled.store(filled, Relaxed);
        buffer.floor.store(RETURNED, Release);
    }
}
