//! Regions: their part of the format, with its writer and its reader.
//!
//! A [`Region`] has host time. Device work belongs to the [`RegionSet`] that was open at its launch:
//! each interval names its set, and [`SetWork`] has each set's exact counts on each device. A
//! region's device work is that of all the sets that hold it.

use core::sync::atomic::Ordering::{Acquire, Release};

use crate::clock::Ticks;
use crate::codes::{Bytes, Work, device_flag};
use crate::lanes::{FAMILIES, LaneSums, LaneTotals};
use crate::layout::{BYTE_KINDS, Fixed, REGIONS, WORK_KINDS};
use crate::read::DeviceCopy;
use crate::word::{Text, TextCopy, Word, fence};

/// The most bytes in a region's name.
pub const REGION_NAME_BYTES: usize = 128;

/// A named part of the program, with the host time that passed while it was open.
#[repr(C, align(64))]
pub struct Region {
    /// Written before the first entry is counted.
    pub name: Text<{ REGION_NAME_BYTES / 8 }>,
    /// Odd while a thread is writing `since` or `sums`. `at_open` changes only while the region is closed.
    sequence: Word,
    /// When the open visit began, in ticks, or 0 while the region is closed.
    since: Word,
    /// Begins that [`Region::open`] counted.
    visits: Word,
    /// All other begins.
    reentries: Word,
    /// Of the visits that have ended. Each word only grows.
    elapsed: Word,
    worker_lanes: Word,
    sums: LaneWords,
    /// The process's totals at `since`.
    at_open: LaneWords,
    /// When the last visit ended, in ticks.
    left: Word,
    /// `any_in_mpi` of the visits that have ended, and of the process's totals at `since`.
    any_in_mpi: Word,
    any_in_mpi_at_open: Word,
    /// The [stamp](Fixed::lanes_stamp) that the process had with the totals in `at_open`, or 0.
    stamp: Word,
}

#[repr(C)]
struct LaneWords {
    main: [Word; FAMILIES],
    mpi_calls: Word,
    gpu_runtime_calls: Word,
    worker_count: Word,
    workers: [Word; FAMILIES],
}

impl LaneWords {
    #[inline]
    fn load(&self, any_in_mpi: &Word) -> LaneTotals {
        LaneTotals {
            any_in_mpi: any_in_mpi.peek(),
            main: self.main.each_ref().map(Word::peek),
            workers: self.workers.each_ref().map(Word::peek),
            worker_count: self.worker_count.peek(),
            worker_age: 0,
            mpi_calls: self.mpi_calls.peek(),
            gpu_runtime_calls: self.gpu_runtime_calls.peek(),
        }
    }

    #[inline]
    fn store(&self, totals: &LaneTotals) {
        self.main.iter().zip(totals.main).for_each(|(word, value)| word.set(value));
        self.workers.iter().zip(totals.workers).for_each(|(word, value)| word.set(value));
        self.worker_count.set(totals.worker_count);
        self.mpi_calls.set(totals.mpi_calls);
        self.gpu_runtime_calls.set(totals.gpu_runtime_calls);
    }
}

/// One thread at a time may call these, except for [`Region::reenter`].
impl Region {
    /// Begins a visit, and counts `entries` begins.
    #[inline(always)]
    pub fn open(&self, now: Ticks, segment: &Fixed, entries: u64) {
        if !self.has_totals_of(segment) {
            self.save_totals(now, segment);
        }
        self.sequence.guard(|| {
            self.since.set(now.0.max(1));
            self.visits.grow(entries);
        });
    }

    /// Whether `at_open` is still right, because the process has called no runtime since.
    #[inline(always)]
    fn has_totals_of(&self, segment: &Fixed) -> bool {
        segment.lanes_stamp() == Some(self.stamp.peek())
    }

    /// Readers ignore what this writes while the region is closed.
    #[inline(never)]
    fn save_totals(&self, now: Ticks, segment: &Fixed) {
        let (stamp, lanes) = (segment.lanes_stamp(), segment.lanes(now));
        fence(Release);
        self.at_open.store(&lanes);
        self.any_in_mpi_at_open.set(lanes.any_in_mpi);
        self.stamp.set(stamp.filter(|_| lanes.worker_count == 0).unwrap_or(0));
    }

    /// Counts a begin that opens no visit.
    #[inline]
    pub fn reenter(&self) {
        self.reentries.add(1);
    }

    /// Ends the visit.
    #[inline(always)]
    pub fn close(&self, now: Ticks, segment: &Fixed) {
        if !self.has_totals_of(segment) {
            return self.close_after_calls(now, segment);
        }
        self.sequence.guard(|| self.end_visit(now, now.0.saturating_sub(self.since.peek())));
    }

    #[inline(always)]
    fn end_visit(&self, now: Ticks, elapsed: u64) {
        self.left.set(now.0);
        self.since.set(0);
        self.elapsed.grow(elapsed);
    }

    #[inline(never)]
    fn close_after_calls(&self, now: Ticks, segment: &Fixed) {
        let at_open = self.at_open.load(&self.any_in_mpi_at_open);
        let visit = segment.lanes(now).since(&at_open, now.0.saturating_sub(self.since.peek()));
        self.sequence.guard(|| {
            self.end_visit(now, visit.elapsed);
            self.sums.main.iter().zip(visit.main).for_each(|(word, ticks)| word.grow(ticks));
            self.any_in_mpi.grow(visit.any_in_mpi);
            self.sums.mpi_calls.grow(visit.mpi_calls);
            self.sums.gpu_runtime_calls.grow(visit.gpu_runtime_calls);
            if visit.worker_count != 0 {
                self.worker_lanes.grow(visit.worker_lanes);
                self.sums.workers.iter().zip(visit.workers).for_each(|(word, ticks)| word.grow(ticks));
                self.sums.worker_count.set(self.sums.worker_count.peek().max(visit.worker_count));
            }
        });
    }
}

/// A private copy of a [`Region`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RegionCopy {
    /// The name, in no promised encoding.
    pub name: TextCopy<{ REGION_NAME_BYTES / 8 }>,
    /// Times that it was begun.
    pub entries: u64,
    /// The visits that have ended.
    pub ended: LaneSums,
    /// When the last of them ended.
    pub left: Ticks,
    /// When the open visit began, and the process's totals then. `None` if there is none, or if
    /// the writer was in the way on every try; `ended` is then right to within one visit.
    pub open: Option<(Ticks, LaneTotals)>,
}

impl Region {
    const TRIES: usize = 8;

    /// Copies the region, without ever waiting for a writer. `None` until it has been begun.
    pub fn copy(&self) -> Option<RegionCopy> {
        let guarded = || {
            let before = self.sequence.get();
            let (ended, since, at_open) =
                (self.ended(), self.since.peek(), self.at_open.load(&self.any_in_mpi_at_open));
            fence(Acquire);
            (before.is_multiple_of(2) && self.sequence.peek() == before)
                .then_some((ended, (since != 0).then_some((Ticks(since), at_open))))
        };
        let entries = Some(self.visits.get().saturating_add(self.reentries.get())).filter(|&n| n != 0)?;
        let (ended, open) = (0..Self::TRIES).find_map(|_| guarded()).unwrap_or_else(|| (self.ended(), None));
        Some(RegionCopy { name: self.name.copy(), entries, ended, left: Ticks(self.left.peek()), open })
    }

    fn ended(&self) -> LaneSums {
        let LaneTotals { main, any_in_mpi, workers, worker_count, mpi_calls, gpu_runtime_calls, .. } =
            self.sums.load(&self.any_in_mpi);
        let (elapsed, worker_lanes) = (self.elapsed.peek(), self.worker_lanes.peek());
        LaneSums {
            elapsed,
            main,
            any_in_mpi,
            worker_lanes,
            workers,
            worker_count,
            mpi_calls,
            gpu_runtime_calls,
        }
    }
}

impl RegionCopy {
    /// All the visits, the open one up to `now`. `lanes` is `Fixed::lanes(now)`.
    pub fn sums_at(&self, now: Ticks, lanes: &LaneTotals) -> LaneSums {
        match self.open.filter(|(since, _)| *since <= now) {
            Some((since, at_open)) => self.ended.plus(&lanes.since(&at_open, now.0 - since.0)),
            None => self.ended,
        }
    }
}

/// A bit for each entry of the region table. It is written before anything refers to it.
#[repr(transparent)]
pub struct RegionSet([Word; REGIONS / 64]);

/// A private copy of a [`RegionSet`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RegionSetCopy(pub [u64; REGIONS / 64]);

impl RegionSet {
    /// Writes the set.
    pub fn set(&self, members: &RegionSetCopy) {
        self.0.iter().zip(members.0).for_each(|(word, bits)| word.publish(bits));
    }

    /// Copies the set.
    #[inline]
    pub fn copy(&self) -> RegionSetCopy {
        RegionSetCopy(self.0.each_ref().map(Word::get))
    }
}

impl RegionSetCopy {
    /// The indices of the set's regions in the table.
    pub fn members(self) -> impl Iterator<Item = usize> {
        (0..).step_by(64).zip(self.0).flat_map(|(first, bits)| {
            let rests = core::iter::successors(Some(bits), |rest| Some(rest & rest.wrapping_sub(1)));
            rests.take_while(|&rest| rest != 0).map(move |rest| first + rest.trailing_zeros() as usize)
        })
    }
}

/// The part of a device's counts that was launched in one set of regions. Any thread may add to it.
#[repr(C, align(64))]
pub struct SetWork {
    /// The index of the set from bit 16 up, and that of the device below. Zero means nothing.
    pub key: Word,
    /// Commands that are counted but have no interval and no duration.
    pub untimed: Word,
    counts: [Word; WORK_KINDS],
    nanos: [Word; WORK_KINDS],
    bytes: [Word; BYTE_KINDS],
}

impl SetWork {
    /// The key of a set and a device.
    #[inline]
    pub const fn key_of(set: u16, device: u16) -> u64 {
        (set as u64) << 16 | device as u64
    }

    /// Commands of one kind that have ended.
    #[inline]
    pub fn count(&self, work: Work) -> &Word {
        &self.counts[work as usize]
    }

    /// The summed durations of those commands, in nanoseconds.
    #[inline]
    pub fn nanos(&self, work: Work) -> &Word {
        &self.nanos[work as usize]
    }

    /// Bytes of one kind.
    #[inline]
    pub fn bytes(&self, kind: Bytes) -> &Word {
        &self.bytes[kind as usize]
    }

    /// The indices of its set and its device, once it has them. Both may lie outside their tables.
    pub fn set_and_device(&self) -> Option<(usize, usize)> {
        let key = usize::try_from(self.key.get()).ok().filter(|&key| key != 0)?;
        Some((key >> 16, key & 0xffff))
    }

    /// The copy of its device, with only this entry's counts. Migrations have no launch, so no set has any.
    pub fn copy(&self, device: &DeviceCopy) -> DeviceCopy {
        DeviceCopy {
            flags: device.flags & !device_flag::COUNTS_MIGRATIONS,
            untimed: self.untimed.peek(),
            counts: self.counts.each_ref().map(Word::peek),
            nanos: self.nanos.each_ref().map(Word::peek),
            bytes: self.bytes.each_ref().map(Word::peek),
            ..*device
        }
    }
}
