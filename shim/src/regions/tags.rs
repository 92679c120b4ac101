//! Says in which regions a device's command was launched.

use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::{Acquire, Release};

use gputally_abi::layout::{Part, REGION_SETS, SET_WORK};
use gputally_abi::region::{RegionSetCopy, SetWork};

use super::Regions;
use super::index::{Hash, Index};
use crate::process::Process;

/// The regions that were open at some moment: an index in the table of sets.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Tag(pub u16);

#[repr(C)]
pub struct Tags {
    /// The empty set is not among them.
    sets: Index<{ REGION_SETS - 1 }, { 2 * REGION_SETS }>,
    work: Index<SET_WORK, { 2 * SET_WORK }>,
}

impl Tag {
    /// No region was open.
    pub const NONE: Self = Self(0);
    /// Which regions were open is not known.
    const LOST: Self = Self((1 << Self::BITS) - 1);
    /// Every tag fits in this many bits.
    pub const BITS: u32 = 11;

    /// The regions that are open now. Take it on the launching thread, inside the launching call.
    #[inline]
    pub fn now(process: Process) -> Self {
        match process.header().used(Part::Regions) {
            0 => Self::NONE,
            regions => Self::of_open(process, regions),
        }
    }

    #[inline(never)]
    fn of_open(process: Process, regions: usize) -> Self {
        let mut set = RegionSetCopy::default();
        for (index, open_count) in process.part::<Regions>().open_counts.iter().enumerate().take(regions) {
            set.0[index / 64] |= u64::from(open_count.is_open()) << (index % 64);
        }
        if set == RegionSetCopy::default() {
            return Self::NONE;
        }
        let found = process.part::<Regions>().tags.sets.find_or_add(Hash::of_words(set.0), |number, _| {
            process.segment.region_sets.get(number + 1).inspect(|entry| entry.set(&set));
            process.header().claimed(Part::RegionSets).raise(number as u64 + 2);
        });
        found.and_then(|number| u16::try_from(number + 1).ok()).map_or(Self::LOST, Self)
    }

    /// The counts of these regions on a device. `None` for no region, and where there is no room.
    #[inline]
    pub fn work(self, process: Process, device: u16) -> Option<&'static SetWork> {
        if self == Self::NONE || self == Self::LOST {
            return None;
        }
        let (key, table) = (SetWork::key_of(self.0, device), &process.segment.set_work);
        let index = process.part::<Regions>().tags.work.find_or_add(Hash::of_words([key]), |index, _| {
            table.get(index).inspect(|entry| entry.key.publish(key));
            process.header().claimed(Part::SetWork).raise(index as u64 + 1);
        });
        table.get(index?)
    }
}

const LAUNCH_BITS: u32 = 19;
const PLACE_MASK: u32 = (1 << LAUNCH_BITS) - 1;

/// The tags of a runtime's latest calls, by their serial numbers, for commands that are reported
/// later under such a number. It starts as zeros, and is not touched until the process has a region.
pub struct Launches([AtomicU32; 1 << LAUNCH_BITS]);

impl Launches {
    /// A place holds the high bits of its latest call's number, and that call's tag.
    #[inline]
    fn place(&self, call: u32) -> &AtomicU32 {
        &self.0[(call & PLACE_MASK) as usize]
    }

    /// Notes the regions that are open, as a call begins.
    #[inline(always)]
    pub fn note(&self, process: Process, call: impl FnOnce() -> u32) {
        if process.header().claimed(Part::Regions).get() != 0 {
            let call = call();
            self.place(call).store(call & !PLACE_MASK | u32::from(Tag::now(process).0), Release);
        }
    }

    /// The regions that were open at a call.
    #[inline]
    #[allow(clippy::cast_possible_truncation)]
    pub fn tag(&self, process: Process, call: u32) -> Tag {
        let noted =
            if process.header().used(Part::Regions) == 0 { 0 } else { self.place(call).load(Acquire) };
        match (noted & !PLACE_MASK).wrapping_sub(call & !PLACE_MASK).cast_signed() {
            0 => Tag(noted as u16),
            1.. if noted != 0 => Tag::LOST,
            _ => Tag::NONE,
        }
    }
}

const _: () = assert!(REGION_SETS <= Tag::LOST.0 as usize);
