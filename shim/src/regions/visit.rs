//! Opens and closes a visit, for the thread that holds the region's gate.
//!
//! The main lane has the largest total of its threads. That stands still while a thread with a smaller
//! one is in a runtime, so each thread's own totals at the visit's start are kept too.

use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

use gputally_abi::lanes::{FAMILIES, Family};
use gputally_abi::layout::REGIONS;

use super::RegionId;
use crate::process::Process;

const KEPT_SLOTS: usize = 128;
const KEPT: [Family; 2] = [Family::Mpi, Family::GpuRuntime];

/// By slot and then by region, so that each thread takes one page. A new slot's totals start at zero, as these do.
#[repr(transparent)]
pub struct Starts([[[AtomicU64; KEPT.len()]; REGIONS]; KEPT_SLOTS]);

impl Starts {
    /// Each family's index, with its total.
    #[inline]
    fn of(&self, slot: usize, region: RegionId) -> impl Iterator<Item = (usize, &AtomicU64)> {
        let totals = self.0.get(slot).map_or(&[][..], |regions| &regions[region.0 % REGIONS]);
        KEPT.into_iter().map(|family| family as usize).zip(totals)
    }
}

#[inline(never)]
pub fn open(process: Process, region: RegionId, entries: u64) {
    let (now, starts) = (process.clock().ticks(), &process.regions().starts);
    let lanes = process.segment.lanes_and_threads(now, |slot, ticks| {
        starts.of(slot, region).for_each(|(family, start)| start.store(ticks[family % FAMILIES], Relaxed));
    });
    region.entry(process).open(now, &lanes, entries);
}

#[inline(never)]
pub fn close(process: Process, region: RegionId) {
    let (now, starts) = (process.clock().ticks(), &process.regions().starts);
    let mut gains = [0; FAMILIES];
    let lanes = process.segment.lanes_and_threads(now, |slot, ticks| {
        for (family, start) in starts.of(slot, region) {
            let most = &mut gains[family % FAMILIES];
            *most = ticks[family % FAMILIES].saturating_sub(start.load(Relaxed)).max(*most);
        }
    });
    region.entry(process).close(now, &lanes, &gains);
}
