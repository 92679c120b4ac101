//! A validated segment, mapped read-only.

#![allow(unsafe_code)]

use std::cell::Cell;
use std::fs::File;
use std::io;
use std::mem::offset_of;
use std::os::unix::fs::FileExt;

use gputally_abi::codes::{Level, Tally, process_flag};
use gputally_abi::layout::{Fixed, Part, REGIONS, RING_OFFSET, SET_WORK, Slot, UNKNOWN_ORDINAL};
use gputally_abi::read::{DeviceCopy, Format, Invalid, SlotCopy};
use gputally_abi::region::{Region, RegionCopy};
use gputally_abi::{AnyBits, Word};
use memmap2::{Mmap, MmapOptions, UncheckedAdvice};
use rustix::process::{Flock, FlockType};

use super::lingering::LingeringSegments;
use crate::os::{Clock, Scale};

const CACHE_LINE: usize = 64;
/// The smallest size of a page.
const PAGE: usize = 4096;
/// The most pairs of a set of regions and a device that a segment has counts for.
pub(crate) const MAX_SET_ENTRIES: usize = SET_WORK;

/// Reading an untouched page through a mapping allocates it. So only the header and the used
/// slots, devices and regions, with their sets, are read through [`Segment::fixed`], and the rest
/// through [`Segment::read`].
pub(crate) struct Segment {
    file: File,
    mapping: Mmap,
    pub(super) format: Format,
    /// The most entries that have been read through the mapping, by [`Part`]. The process can lower its own marks.
    highest_marks: [Cell<usize>; Part::ALL.len()],
    /// A bit for each page of the region table on which an unwritten entry was read.
    unwritten_region_pages: Cell<u64>,
    user: Option<(u32, LingeringSegments)>,
}

const _: () = assert!(REGIONS * size_of::<Region>() <= PAGE * u64::BITS as usize);

impl Drop for Segment {
    fn drop(&mut self) {
        if let Some((uid, lingering)) = &self.user {
            lingering.add(&self.file, *uid, self.mapped_bytes());
        }
    }
}

impl Segment {
    /// Maps a file on tmpfs that is sealed against shrinking, and that passed [`Format::precheck`].
    pub(super) fn map(file: File, size: u64) -> io::Result<Result<Self, Invalid>> {
        // SAFETY: the file cannot shrink below the mapping, which is only ever read through atomics.
        let mapping = unsafe { MmapOptions::new().len(RING_OFFSET).map(&file) }?;
        Ok(Format::check(size, &view(&mapping).header).map(|format| Self {
            file,
            mapping,
            format,
            highest_marks: Default::default(),
            unwritten_region_pages: Cell::new(0),
            user: None,
        }))
    }

    pub(super) fn fixed(&self) -> &Fixed {
        view(&self.mapping)
    }

    /// Has the segment count against its user once it is dropped, for as long as it lingers.
    pub(super) fn count_against(&mut self, uid: u32, lingering: LingeringSegments) {
        self.user = Some((uid, lingering));
    }

    /// A part's high-water mark, for reading that many entries through the mapping.
    pub(super) fn used(&self, part: Part) -> usize {
        let (used, highest) = (self.fixed().header.used(part), &self.highest_marks[part as usize]);
        highest.set(highest.get().max(used));
        used
    }

    /// Brings further slots into use. Call this only where the process's memory is counted afterwards.
    pub fn find_slots(&self) {
        self.used(Part::Slots);
    }

    /// The slots that [`Self::find_slots`] has found.
    pub(super) fn found_slots(&self) -> &[Slot] {
        &self.fixed().slots[..self.highest_marks[Part::Slots as usize].get()]
    }

    /// The size of the pages that have been read through the mapping, all of which the daemon may have allocated.
    /// Pages of the region table count only if an unwritten entry was read, since the others can be unmapped again.
    pub fn mapped_bytes(&self) -> usize {
        let fixed = self.fixed();
        let entries = [
            (Part::Slots, size_of_val(&fixed.slots[0]) + size_of_val(&fixed.span_totals[0])),
            (Part::Devices, size_of_val(&fixed.devices[0])),
            (Part::RegionSets, size_of_val(&fixed.region_sets[0])),
            (Part::SetWork, size_of_val(&fixed.set_work[0])),
        ];
        let bytes = |(part, size): (Part, usize)| self.highest_marks[part as usize].get() * size;
        let pages: usize = entries.map(|entry| bytes(entry).div_ceil(PAGE)).iter().sum();
        PAGE * (1 + pages + self.unwritten_region_pages.get().count_ones() as usize)
    }

    /// Loads the first `bytes` of each slot in use. Another core wrote them last, and here they are all
    /// waited for at once rather than one by one.
    pub(super) fn warm(&self, bytes: usize) {
        for slot in self.found_slots() {
            for offset in (0..bytes.min(size_of_val(slot))).step_by(CACHE_LINE) {
                // SAFETY: the offset is that of a word in the slot.
                std::hint::black_box(
                    unsafe { &*std::ptr::from_ref(slot).byte_add(offset).cast::<Word>() }.get(),
                );
            }
        }
    }

    pub(super) fn read(&self, offset: usize, bytes: &mut [u8]) -> io::Result<()> {
        self.file.read_exact_at(bytes, offset as u64)
    }

    /// Copies `count` values, which the caller has bounded, without allocating the pages that they lie on.
    pub(super) fn copy<T: AnyBits>(&self, offset: usize, count: usize) -> Option<Vec<T>> {
        // SAFETY: any bits are a valid `T`, so the values may start as zeros and be overwritten as bytes.
        unsafe {
            let mut values = Vec::<T>::with_capacity(count);
            values.as_mut_ptr().write_bytes(0, count);
            let bytes = std::slice::from_raw_parts_mut(values.as_mut_ptr().cast(), count * size_of::<T>());
            self.read(offset, bytes).ok()?;
            values.set_len(count);
            Some(values)
        }
    }

    /// Whether the writer took its lock and has lost it, by `exec` or by exiting. An error counts as no.
    pub fn has_lost_lock(&self) -> bool {
        self.fixed().header.flags.get() & process_flag::LOCKED != 0
            && matches!(rustix::process::fcntl_getlk(&self.file, &Flock::from(FlockType::ReadLock)), Ok(None))
    }

    pub fn scale(&self, clock: &Clock) -> Scale {
        clock.scale(self.format.clock)
    }

    /// The level falls once the process uses a runtime for which the site has a lower one.
    pub fn level(&self) -> Level {
        Level::from_code(self.fixed().header.level.get()).unwrap_or(self.format.level)
    }

    /// The process's rank, and the number of ranks.
    pub fn rank(&self) -> (Option<u32>, Option<u32>) {
        let header = &self.fixed().header;
        let rank = header.rank.get().checked_sub(1).and_then(|rank| rank.try_into().ok());
        (rank, header.ranks.get().try_into().ok().filter(|&ranks| ranks > 0))
    }

    pub fn is_spawned(&self) -> bool {
        self.fixed().header.flags.get() & process_flag::SPAWNED != 0
    }

    /// The activity records that the vendor's library has dropped.
    pub fn dropped_records(&self) -> u64 {
        self.fixed().header.tally(Tally::DroppedRecords).get()
    }

    pub fn slots(&self) -> impl Iterator<Item = SlotCopy> {
        self.found_slots().iter().map(|slot| slot.copy())
    }

    /// The ready entries of the device table whose positions are `wanted`.
    pub fn devices(&self, wanted: impl Fn(usize) -> bool) -> impl Iterator<Item = (usize, DeviceCopy)> {
        let positions = (0..self.used(Part::Devices)).filter(move |&position| wanted(position));
        positions.filter_map(|position| Some((position, self.fixed().devices.get(position)?.copy()?)))
    }

    /// The counts for each set of regions and position in the device table that `wanted` gives a key for.
    pub fn set_counts<K>(&self, wanted: impl Fn((usize, usize)) -> Option<K>) -> Vec<(K, DeviceCopy)> {
        let fixed = self.fixed();
        let copies = fixed.set_work[..self.used(Part::SetWork)].iter().filter_map(|entry| {
            let tag @ (_, position) = entry.set_and_device()?;
            Some((wanted(tag)?, entry.copy(&fixed.devices.get(position)?.copy()?)))
        });
        copies.collect()
    }

    pub fn region_count(&self) -> usize {
        self.fixed().header.used(Part::Regions)
    }

    pub fn region(&self, position: usize) -> Option<RegionCopy> {
        let copy = self.fixed().regions.get(position)?.copy();
        let page = u64::from(copy.is_none()) << (position * size_of::<Region>() / PAGE);
        self.unwritten_region_pages.set(self.unwritten_region_pages.get() | page);
        copy
    }

    /// Unmaps the region table's pages until they are next read, so that they do not count as the daemon's memory.
    pub fn release_regions(&self) {
        let start = offset_of!(Fixed, regions).next_multiple_of(rustix::param::page_size());
        let length = size_of_val(&self.fixed().regions) - (start - offset_of!(Fixed, regions));
        // SAFETY: the mapping is of a shared file, so the pages keep their contents.
        let _ = unsafe { self.mapping.unchecked_advise_range(UncheckedAdvice::DontNeed, start, length) };
    }

    /// The positions in the region table of a set's regions. A set beyond the high-water mark has none.
    pub fn set_members(&self, set: usize) -> impl Iterator<Item = usize> {
        self.fixed().region_sets[..self.used(Part::RegionSets)]
            .get(set)
            .into_iter()
            .flat_map(|set| set.copy().members())
    }
}

/// The number by which the process's runtime knows a device.
pub(crate) fn ordinal(device: &DeviceCopy) -> Option<u32> {
    device.ordinal.try_into().ok().filter(|&ordinal| ordinal != UNKNOWN_ORDINAL)
}

/// A count that the process wrote, cut to a table's capacity.
pub(super) fn at_most(count: &Word, capacity: usize) -> usize {
    usize::try_from(count.get()).map_or(capacity, |count| count.min(capacity))
}

fn view(mapping: &Mmap) -> &Fixed {
    // SAFETY: the mapping is page-aligned and covers a `Fixed`, all of which is atomic words that
    // are valid with any bits. The daemon only loads from them.
    unsafe { &*mapping.as_ptr().cast() }
}
