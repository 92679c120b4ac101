//! Counts the process's pinned host memory. Freeing names no size, so each allocation is remembered.

use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};

use gputally_abi::codes::Tally;

use super::api::Context;
use crate::process::Process;

const CAPACITY: usize = 1 << 16;

/// A list that fills from its start, so that a few allocations touch one page. Searching it costs
/// far less than the driver takes to pin or free.
pub struct Pinned {
    reached: AtomicUsize,
    addresses: [AtomicUsize; CAPACITY],
    sizes_and_contexts: [[AtomicUsize; 2]; CAPACITY],
}

impl Pinned {
    pub fn add(&self, process: Process, address: usize, size: usize, context: Context) {
        if address == 0 {
            return;
        }
        let take = |place: &AtomicUsize| {
            place.load(Relaxed) == 0 && place.compare_exchange(0, address, AcqRel, Relaxed).is_ok()
        };
        let header = process.header();
        let Some(index) = self.addresses.iter().position(take) else {
            header.tally(Tally::DroppedPinned).add(1);
            return;
        };
        let [own_size, own_context] = &self.sizes_and_contexts[index % CAPACITY];
        own_size.store(size, Relaxed);
        own_context.store(context, Relaxed);
        self.reached.fetch_max(index + 1, AcqRel);
        let before = header.tally(Tally::PinnedBytes).add(size as u64);
        header.tally(Tally::PeakPinnedBytes).raise(before.wrapping_add(size as u64));
    }

    pub fn remove(&self, process: Process, address: usize) {
        self.remove_where(process, |own_address, _| own_address == address);
    }

    /// A context takes its pinned memory with it.
    pub fn remove_context(&self, process: Process, context: Context) {
        self.remove_where(process, |_, own_context| own_context == context);
    }

    fn remove_where(&self, process: Process, matches: impl Fn(usize, Context) -> bool) {
        for (place, [size, context]) in
            self.addresses.iter().zip(&self.sizes_and_contexts).take(self.reached.load(Acquire))
        {
            let address = place.load(Acquire);
            if address != 0 && matches(address, context.load(Relaxed)) {
                let size = size.swap(0, Relaxed) as u64;
                process.header().tally(Tally::PinnedBytes).add(size.wrapping_neg());
                let _ = place.compare_exchange(address, 0, AcqRel, Relaxed);
            }
        }
    }
}
