//! The buffers that CUPTI fills with activity records.
//!
//! CUPTI puts a record in a buffer when the work is launched, and returns the buffer only once all
//! its records are finished. Two things follow. No work still to be reported began before the
//! oldest buffer that CUPTI holds was handed out. And while a device's queue is never empty, a
//! buffer comes back only when it is full, so buffers are sized to fill within a round.

use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicPtr, AtomicU64, AtomicUsize};

use super::Session;
use super::api::Context;
use crate::os::memory::Mapping;

const COUNT: usize = 2048;
const SMALLEST: usize = 1 << 10;
const LARGEST: usize = 256 << 10;

/// `Buffer::lent_at` for one that CUPTI has given back.
const RETURNED: u64 = u64::MAX;

struct Buffer {
    /// When CUPTI was given it, on `CLOCK_MONOTONIC`; 0 while it is free.
    lent_at: AtomicU64,
    /// Mapped at first use.
    memory: AtomicPtr<u8>,
    filled: AtomicUsize,
}

pub struct Buffers {
    reached: AtomicUsize,
    /// The bytes of records that the last round found, and the bytes lent since.
    recent_bytes: AtomicUsize,
    all: [Buffer; COUNT],
}

impl Buffers {
    fn used(&self) -> impl Iterator<Item = &Buffer> {
        self.all.iter().take(self.reached.load(Acquire))
    }

    fn lend(&self, now: u64) -> Option<(*mut u8, usize)> {
        let take = |buffer: &&Buffer| {
            buffer.lent_at.load(Relaxed) == 0
                && buffer.lent_at.compare_exchange(0, now, AcqRel, Relaxed).is_ok()
        };
        let (index, buffer) = self.all.iter().enumerate().find(|(_, buffer)| take(buffer))?;
        if buffer.memory.load(Relaxed).is_null() {
            let Ok(mapping) = Mapping::private(LARGEST) else {
                buffer.lent_at.store(0, Release);
                return None;
            };
            buffer.memory.store(mapping.start(), Relaxed);
            mapping.keep();
        }
        self.reached.fetch_max(index + 1, AcqRel);
        let size = (self.recent_bytes.load(Relaxed) / 4).clamp(SMALLEST, LARGEST) & !7;
        self.recent_bytes.fetch_add(size, Relaxed);
        Some((buffer.memory.load(Relaxed), size))
    }

    /// Calls `read` with the memory and the filled size of each returned
    /// buffer, and frees it. Gives the time at which the oldest buffer that CUPTI still has was lent.
    pub fn collect(&self, mut read: impl FnMut(*mut u8, usize)) -> Option<u64> {
        let (mut oldest, mut bytes) = (None, 0_usize);
        for buffer in self.used() {
            match buffer.lent_at.load(Acquire) {
                0 => {}
                RETURNED => {
                    let filled = buffer.filled.load(Relaxed);
                    read(buffer.memory.load(Relaxed), filled);
                    bytes = bytes.saturating_add(filled);
                    buffer.lent_at.store(0, Release);
                }
                time => oldest = Some(time.min(oldest.unwrap_or(time))),
            }
        }
        self.recent_bytes.store(bytes, Relaxed);
        oldest
    }
}

/// Runs on the job's threads. With no buffer, CUPTI drops records and counts them.
pub unsafe extern "C" fn on_request(memory: &mut *mut u8, size: &mut usize, most_records: &mut usize) {
    let lent =
        Session::current().and_then(|(session, process)| session.buffers.lend(process.clock().nanos()));
    (*memory, *size) = lent.unwrap_or((core::ptr::null_mut(), 0));
    *most_records = 0;
}

/// Runs on any thread, so it leaves the reading to the worker.
pub unsafe extern "C" fn on_complete(_: Context, _: u32, memory: *mut u8, _: usize, filled: usize) {
    let Some((session, _)) = Session::current() else { return };
    if let Some(buffer) = session.buffers.used().find(|buffer| buffer.memory.load(Relaxed) == memory) {
        buffer.filled.store(filled, Relaxed);
        buffer.lent_at.store(RETURNED, Release);
    }
}
