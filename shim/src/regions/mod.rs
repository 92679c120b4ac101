//! Regions, and the rest of the interface that a program can call: `shim/include/gputally.h`.

mod index;
mod nvtx;
mod open_count;
mod tags;
mod totals;

use core::ffi::c_char;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

use gputally_abi::codes::Tally;
use gputally_abi::layout::{Part, REGIONS};
use gputally_abi::region::{REGION_NAME_BYTES, Region};

use self::index::{Hash, Index};
use self::open_count::OpenCount;
use self::tags::Tags;
pub use self::tags::{Launches, Tag};
use crate::os::libc;
use crate::os::memory::Zeroed;
use crate::process::{Process, ProcessPart};
use crate::text::Text;
use crate::thread::Thread;
use crate::thread::usual::UsualThread;

/// Part of the process's state, and so wiped by a fork.
#[repr(C)]
pub struct Regions {
    /// Begins that were dropped and have not been ended.
    dropped_open: AtomicU64,
    open_counts: [OpenCount; REGIONS],
    names: Index<REGIONS, { 4 * REGIONS }>,
    tags: Tags,
}

// SAFETY: zeros are no regions, and no other part has that index.
unsafe impl Zeroed for Regions {}
// SAFETY: as above.
unsafe impl ProcessPart for Regions {
    const INDEX: usize = 1;
}

/// An entry of the region table.
#[derive(Clone, Copy)]
struct RegionId(usize);

/// # Safety
/// `name` is null or a C string.
#[unsafe(no_mangle)]
unsafe extern "C" fn gputally_region_begin(name: *const c_char) {
    let Some(process) = timing_process() else { return };
    // SAFETY: the caller's promise.
    match RegionId::named(process, unsafe { libc::bytes(name) }) {
        Some(region) => region.begin(process),
        None => {
            process.part::<Regions>().dropped_open.fetch_add(1, Relaxed);
            process.header().tally(Tally::DroppedRegions).add(1);
        }
    }
}

/// # Safety
/// `name` is null or a C string.
#[unsafe(no_mangle)]
unsafe extern "C" fn gputally_region_end(name: *const c_char) {
    let Some(process) = timing_process() else { return };
    let regions = process.part::<Regions>();
    // SAFETY: the caller's promise.
    match regions.names.find(Hash::of_bytes(unsafe { libc::bytes(name) })) {
        Some(index) => RegionId(index).end(process),
        None if regions.dropped_open.fetch_update(Relaxed, Relaxed, |open| open.checked_sub(1)).is_ok() => {}
        None => unmatched(process),
    }
}

#[cold]
#[unsafe(no_mangle)]
pub extern "C" fn gputally_thread_observe() {
    if Process::get().is_some() {
        libc::unnoticed(Thread::observe);
    }
}

/// The process, if the calling thread can read its clock. A thread with a slot has been checked.
#[inline(always)]
fn timing_process() -> Option<Process> {
    if UsualThread::current().is_some() { Process::existing() } else { timing_process_of_other_thread() }
}

#[inline(never)]
fn timing_process_of_other_thread() -> Option<Process> {
    let has_slot = Thread::current().is_some();
    Process::existing().filter(|process| has_slot || process.clock().is_readable())
}

fn unmatched(process: Process) {
    process.header().tally(Tally::UnmatchedRegions).add(1);
}

impl RegionId {
    /// Finds or adds a region. `None` if the name is empty or the table is full.
    #[inline(always)]
    fn named(process: Process, name: &[u8]) -> Option<Self> {
        let hash = Some(Hash::of_bytes(name)).filter(|_| !name.is_empty())?;
        let write = |index: usize, is_first: bool| {
            let Some(region) = process.segment.regions.get(index) else { return };
            if name.len() <= REGION_NAME_BYTES {
                region.name.set(name);
            } else {
                region.name.set(shortened(name, hash).as_ref());
                process.header().tally(Tally::ShortenedRegions).add(is_first.into());
            }
            process.header().claimed(Part::Regions).raise(index as u64 + 1);
        };
        process.part::<Regions>().names.find_or_add(hash, write).map(Self)
    }

    #[inline(always)]
    fn entry(self, process: Process) -> &'static Region {
        &process.segment.regions[self.0 % REGIONS]
    }

    #[inline(always)]
    fn begin(self, process: Process) {
        process.part::<Regions>().open_counts[self.0 % REGIONS].begin(process, self);
    }

    #[inline(always)]
    fn end(self, process: Process) {
        if !process.part::<Regions>().open_counts[self.0 % REGIONS].end(process, self) {
            unmatched(process);
        }
    }
}

/// The start of a long name, cut between characters, and a number that tells it from others that start alike.
fn shortened(name: &[u8], hash: Hash) -> Text<{ REGION_NAME_BYTES + 1 }> {
    const KEPT: usize = REGION_NAME_BYTES - "...#4294967295".len();
    let starts_character = |at: &usize| name.get(*at).is_some_and(|byte| byte & 0xc0 != 0x80);
    let cut = (KEPT - 3..=KEPT).rfind(starts_character).unwrap_or(KEPT);
    Text::new().and(name.get(..cut).unwrap_or(name)).and("...#").and_number(hash.bits() >> 32)
}
