//! Counts a region's open begins, and lets one thread at a time write its entry.
//!
//! A thread that finds another writing changes only the count. The writer looks at the count again
//! before it leaves, and opens or closes the region for the other. So no thread waits.

use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};

use gputally_abi::codes::Tally;

use super::RegionId;
use crate::process::Process;

/// A thread is writing.
const BUSY: u64 = 1;
/// A visit has begun that the writer has not seen yet.
const UNSEEN: u64 = 2;
/// One open begin.
const ONE: u64 = 4;

#[repr(transparent)]
pub struct OpenCount(AtomicU64);

impl OpenCount {
    #[inline(always)]
    pub fn is_open(&self) -> bool {
        self.0.load(Relaxed) >= ONE
    }

    #[inline(always)]
    pub fn begin(&self, process: Process, region: RegionId) {
        let before = self.0.fetch_update(AcqRel, Acquire, |state| {
            Some(match state {
                0 => ONE | BUSY,
                BUSY => ONE | BUSY | UNSEEN,
                _ => state.wrapping_add(ONE),
            })
        });
        if before != Ok(0) {
            return region.entry(process).reenter();
        }
        open(process, region, 1);
        if self.0.compare_exchange(ONE | BUSY, ONE, AcqRel, Acquire).is_err() {
            self.catch_up(process, region, true);
        }
    }

    /// Gives false if the region is not open.
    #[inline(always)]
    pub fn end(&self, process: Process, region: RegionId) -> bool {
        let before = self.0.fetch_update(AcqRel, Acquire, |state| {
            state.checked_sub(ONE).map(|rest| if rest < ONE { BUSY } else { rest })
        });
        if before == Ok(ONE) {
            close(process, region);
            if self.0.compare_exchange(BUSY, 0, AcqRel, Acquire).is_err() {
                self.catch_up(process, region, false);
            }
        } else if before == Ok(ONE | BUSY | UNSEEN) {
            process.header().tally(Tally::UntimedVisits).add(1);
        }
        before.is_ok()
    }

    /// Makes the entry agree with the count, and stops being the writer.
    #[cold]
    fn catch_up(&self, process: Process, region: RegionId, mut shown_open: bool) {
        loop {
            let state = self.0.fetch_and(!UNSEEN, AcqRel) & !UNSEEN;
            match (shown_open, state >= ONE) {
                (false, true) => open(process, region, 0),
                (true, false) => close(process, region),
                _ if self.0.compare_exchange(state, state & !BUSY, AcqRel, Acquire).is_ok() => return,
                _ => {}
            }
            shown_open = state >= ONE;
        }
    }
}

/// Opens a visit. Only the writer calls this, and [`close`].
#[inline(always)]
fn open(process: Process, region: RegionId, entries: u64) {
    region.entry(process).open(process.clock().ticks(), process.segment, entries);
}

#[inline(always)]
fn close(process: Process, region: RegionId) {
    region.entry(process).close(process.clock().ticks(), process.segment);
}
