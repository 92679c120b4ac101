//! Finds the entry in which a thread adds up its calls of one function from one place.

use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicPtr, AtomicU16};

use gputally_abi::costs::{CALLS, COSTS_PART, CallEntry, Tables, call_flag, call_key};
use gputally_abi::layout::{Activity, Slot};

use super::Thread;
use crate::process::Process;

/// Twice the entries, so that a search always meets a free place.
const PLACES: usize = 2 * CALLS;
/// Later entries are kept for new functions, whose call sites are then not told apart.
const MAX_SITES: u64 = CALLS as u64 * 3 / 4;

/// A hash table of the entries' indexes. Only an entry's own thread adds it.
pub struct CallIndex {
    tables: AtomicPtr<Tables>,
    places: [AtomicU16; PLACES],
}

impl CallIndex {
    /// Must come before any search.
    pub fn open(&self, process: Process) {
        if let Some(tables) = process.cost_tables() {
            self.tables.store(core::ptr::from_ref(tables).cast_mut(), Release);
        }
    }

    #[inline(always)]
    fn tables(&self) -> Option<&'static Tables> {
        // SAFETY: null, or a part of a segment that is never unmapped.
        unsafe { self.tables.load(Acquire).as_ref() }
    }

    /// The entry and its index, or else the free place at which the search ended.
    #[inline(always)]
    pub fn find(&self, key: u64, caller: u64) -> Result<(usize, &'static CallEntry), usize> {
        #[allow(clippy::cast_possible_truncation)]
        let mut place =
            ((caller ^ key).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - PLACES.ilog2())) as usize;
        let tables = self.tables.load(Acquire);
        loop {
            let index = usize::from(self.places[place % PLACES].load(Acquire));
            if index == 0 {
                return Err(place);
            }
            // SAFETY: an index is stored only once there are tables, and only if it lies within them. A fork
            // that wiped the pointer before it was read has wiped the indexes too.
            let entry = unsafe { (*tables).calls.get_unchecked(index) };
            if entry.caller.settled() == caller && entry.key.settled() == key {
                return Ok((index, entry));
            }
            place = place.wrapping_add(1);
        }
    }

    /// Makes an entry whose search ended at `place`. Index 0 stands for all that find no room.
    #[cold]
    #[inline(never)]
    fn add(&self, tables: &Tables, key: u64, caller: u64, place: usize) -> usize {
        if caller != 0 && tables.head.calls.get() >= MAX_SITES {
            return self
                .find(key, 0)
                .map_or_else(|place| self.add(tables, key, 0, place), |(index, _)| index);
        }
        let index = u16::try_from(tables.head.calls.add(1).saturating_add(1)).unwrap_or(u16::MAX);
        let Some(entry) = tables.calls.get(usize::from(index)) else { return 0 };
        entry.caller.set(caller);
        entry.key.publish(key);
        if let Some(process) = Process::existing().filter(|_| caller != 0) {
            process.header().parts[COSTS_PART].claimed.add(1);
        }
        let mut place = place;
        while self.places[place % PLACES].compare_exchange(0, index, Release, Relaxed).is_err() {
            place = place.wrapping_add(1);
        }
        index.into()
    }
}

impl Thread {
    #[inline(always)]
    fn call_index(&self) -> Option<&'static CallIndex> {
        // SAFETY: null, or pages that are never unmapped.
        unsafe { self.caches.load(Relaxed).as_ref() }.map(|caches| &caches.calls)
    }

    /// Counts the outermost call that the thread is about to enter.
    #[inline(always)]
    pub(super) fn count_call(&self, slot: &Slot, activity: Activity, caller: u64) {
        let Some((index, tables)) = self.call_index().and_then(|index| Some((index, index.tables()?))) else {
            return;
        };
        let place = core::ptr::from_ref(self).addr() / size_of::<Self>() % gputally_abi::layout::SLOTS;
        let key = call_key(activity.0, if self.is_first.load(Relaxed) { 0 } else { place + 1 });
        let found =
            index.find(key, caller).map_or_else(|free| index.add(tables, key, caller, free), |it| it.0);
        let entry = &tables.calls[found % CALLS];
        if found == 0 {
            _ = entry.count.add(1)
        } else {
            entry.count.add_alone(1)
        }
        slot.cost_entry.set(found as u64 + 1);
    }

    /// The entry of the thread's open call, and whether other threads write it too.
    #[inline(always)]
    fn open_entry(&self, slot: &Slot) -> Option<(&'static CallEntry, bool)> {
        let index = usize::try_from(slot.cost_entry.get().checked_sub(1)?).ok()?;
        Some((self.call_index()?.tables()?.calls.get(index)?, index == 0))
    }

    /// Adds the time of the call that has just ended.
    #[inline(always)]
    pub(super) fn time_call(&self, slot: &Slot, ticks: u64) {
        if let Some((entry, is_shared)) = self.open_entry(slot) {
            if is_shared { _ = entry.ticks.add(ticks) } else { entry.ticks.add_alone(ticks) }
        }
    }

    /// Gives the bytes that the present call moves, or `None` if they are unknown. Only an outermost call counts.
    #[inline]
    pub fn size_call(&self, bytes: Option<u64>) {
        let open = self.slot().filter(|_| self.is_in_outermost_call()).and_then(|slot| self.open_entry(slot));
        let Some((entry, false)) = open else { return };
        entry.bytes.add_alone(bytes.unwrap_or(0));
        entry
            .flags
            .set(entry.flags.get() | if bytes.is_some() { call_flag::SIZED } else { call_flag::UNSIZED });
    }
}
