//! The reader's half. It copies before it checks, bounds every retry and never writes.
//!
//! What it returns is consistent but still the job's own word: the caller bounds times and counts.

use core::fmt;
use core::mem::size_of;
use core::sync::atomic::Ordering::Acquire;

use crate::clock::Ticks;
use crate::codes::{Bytes, ClockKind, Exit, Level, Role, Runtime, State, Work, device_flag};
use crate::layout::{
    Activity, BYTE_KINDS, Device, Header, Interval, MAGIC, MAX_RECORDS, MAX_SIZE, MIN_RECORDS, Part, Record,
    STATES, Slot, SpanTotals, Totals, VERSION, WORK_KINDS, segment_size,
};
use crate::word::{TextCopy, Word, fence, until_nul};

/// Why a file is not a segment that this version can read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Invalid {
    /// The file has this many bytes, fewer than any segment.
    Truncated(u64),
    /// The file has this many bytes, more than any segment.
    Oversized(u64),
    /// The writer has not finished the header. A later look may succeed.
    Unfinished,
    /// The file does not start with the magic number.
    Garbage,
    /// The segment has this ABI version.
    Version(u64),
    /// The named part of its header is wrong.
    Header(&'static str),
}

impl fmt::Display for Invalid {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Truncated(size) => {
                write!(out, "truncated: {size} bytes, where the least is {}", segment_size(MIN_RECORDS))
            }
            Self::Oversized(size) => {
                write!(out, "oversized: {size} bytes, where the most is {MAX_SIZE}")
            }
            Self::Unfinished => write!(out, "its header is blank"),
            Self::Garbage => write!(out, "it does not start with the magic number"),
            Self::Version(found) if found > VERSION => {
                write!(out, "ABI version {found} is newer than this daemon's {VERSION}; upgrade the daemon")
            }
            Self::Version(found) => write!(out, "there is no ABI version {found}"),
            Self::Header(what) => write!(out, "its header has a bad {what}"),
        }
    }
}

impl core::error::Error for Invalid {}

/// What a valid header says of its segment. Keep this copy: the header can change afterwards.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Format {
    /// The ring's capacity, a power of two.
    pub records: usize,
    /// What its ticks count.
    pub clock: ClockKind,
    /// How much the process measures.
    pub level: Level,
    /// The shapes of the optional parts that this version knows. That of an absent one is all zeros.
    pub optional: [[usize; 3]; 3],
}

impl Format {
    /// Checks a file by its size and its first 16 bytes, before any of it is mapped.
    pub fn precheck(size: u64, start: [u8; 16]) -> Result<(), Invalid> {
        let [magic, version] = words(&start);
        if magic == MAGIC && version != VERSION {
            Err(Invalid::Version(version))
        } else if size < segment_size(MIN_RECORDS) as u64 {
            Err(Invalid::Truncated(size))
        } else if size > MAX_SIZE as u64 {
            Err(Invalid::Oversized(size))
        } else if magic == 0 {
            Err(Invalid::Unfinished)
        } else if magic != MAGIC {
            Err(Invalid::Garbage)
        } else {
            Ok(())
        }
    }

    /// Checks the header of a file of `size` bytes that passed [`Format::precheck`].
    pub fn check(size: u64, header: &Header) -> Result<Self, Invalid> {
        if header.magic.get() != MAGIC {
            return Err(Invalid::Garbage);
        }
        let bad_parts = Err(Invalid::Header("table of parts"));
        let number = |word: &Word| usize::try_from(word.peek()).unwrap_or(usize::MAX);
        let shapes = header.parts.each_ref().map(|extent| extent.shape.each_ref().map(number));
        let [_, _, records] = shapes[Part::Ring as usize];
        if !records.is_power_of_two()
            || !(MIN_RECORDS..=MAX_RECORDS).contains(&records)
            || Part::ALL.into_iter().zip(shapes).any(|(part, shape)| shape != part.shape(records))
        {
            return bad_parts;
        }
        // An optional part that this version does not know is passed over.
        let mut end = segment_size(records);
        for &[offset, entry, count] in shapes.iter().skip(Part::ALL.len()).filter(|&&shape| shape != [0; 3]) {
            if offset != end {
                return bad_parts;
            }
            end = end.saturating_add(entry.saturating_mul(count));
        }
        if end as u64 != size {
            return Err(Invalid::Header("size"));
        }
        let clock = ClockKind::from_code(header.clock.peek()).ok_or(Invalid::Header("clock"))?;
        let level = Level::from_code(header.level.peek()).ok_or(Invalid::Header("level"))?;
        Ok(Self { records, clock, level, optional: [0, 1, 2].map(|index| shapes[Part::ALL.len() + index]) })
    }
}

impl Header {
    /// How the process said that it would end, with the status or the error code.
    #[allow(clippy::cast_possible_truncation)]
    pub fn declared_exit(&self) -> Option<(Exit, i32)> {
        let word = self.exit.get();
        Some((Exit::from_code(word >> 32)?, word as i32))
    }

    /// How many entries of a part before the ring are in use.
    pub fn used(&self, part: Part) -> usize {
        let [_, _, capacity] = part.shape(0);
        usize::try_from(self.claimed(part).get()).map_or(capacity, |claimed| claimed.min(capacity))
    }
}

/// A private copy of [`Totals`], indexed by [`State`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TotalsCopy {
    /// Ticks in each state.
    pub ticks: [u64; STATES],
    /// Calls begun in each state.
    pub calls: [u64; STATES],
}

impl Totals {
    fn copy(&self) -> TotalsCopy {
        TotalsCopy {
            ticks: self.ticks.each_ref().map(Word::peek),
            calls: self.calls.each_ref().map(Word::peek),
        }
    }
}

impl SpanTotals {
    /// `at_begin` and `at_end` from the bytes of one entry.
    pub fn decode(bytes: &[u8]) -> [TotalsCopy; 2] {
        let array = |index: usize| words(bytes.get(index * STATES * size_of::<u64>()..).unwrap_or_default());
        [0, 2].map(|first| TotalsCopy { ticks: array(first), calls: array(first + 1) })
    }
}

/// A call's name, from up to `NAME_BYTES` bytes read at its place.
pub fn call_name(bytes: &[u8]) -> &[u8] {
    until_nul(bytes)
}

/// The fields of a [`SlotCopy`] that tell what its thread is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct SlotHead {
    pub thread: u32,
    pub current: Option<(Activity, Ticks)>,
    pub progress: Ticks,
}

/// A private copy of a [`Slot`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SlotCopy {
    /// The thread's ID in its PID namespace, or 0 if the slot is free.
    pub thread: u32,
    /// How the slot counts.
    pub role: Role,
    /// What the thread is doing and since when. `None` if it was caught in mid-update on every try,
    /// as when it is stopped or killed there; the totals are good all the same.
    pub current: Option<(Activity, Ticks)>,
    /// When a call last made progress.
    pub progress: Ticks,
    /// When the last blocking wait for a device began, of those that have returned. 0 if there was none.
    pub waited: Ticks,
    /// The totals, without the open call's time.
    pub totals: TotalsCopy,
    /// The ticks that earlier threads left in `totals`.
    pub inherited: [u64; STATES],
}

impl Activity {
    #[inline]
    #[allow(clippy::cast_possible_truncation)]
    pub(crate) const fn from_word(word: u64) -> Self {
        Self(word as u32)
    }

    /// When this activity, begun at `since`, turned into serial idle time. See [`Slot::dismissed`].
    #[inline]
    pub(crate) fn idle_from(self, since: Ticks, dismissed: u64) -> Option<Ticks> {
        (dismissed != 0 && self.index() == State::OpenMpBarrier as usize)
            .then(|| Ticks(dismissed.max(since.0)))
    }
}

/// The words of a slot that were read under its lock.
pub(crate) struct Current {
    activity: Activity,
    since: Ticks,
    total: u64,
    /// For a worker that has been dismissed: since when it is idle, and that state's total.
    idle: Option<(Ticks, u64)>,
}

impl Current {
    /// The open activity, its start and its state's total.
    #[inline]
    pub(crate) fn open(&self) -> (Activity, Ticks, u64) {
        let idle = |(from, total)| (Activity::new(State::OpenMpSerialIdle, 0), from, total);
        self.idle.map_or((self.activity, self.since, self.total), idle)
    }

    /// The barrier's total, for a worker that has yet to add its last wait to it.
    #[inline]
    pub(crate) fn ended_barrier(&self) -> Option<u64> {
        self.idle.map(|(from, _)| self.total.saturating_add(from.0.saturating_sub(self.since.0)))
    }
}

impl Slot {
    const TRIES: usize = if cfg!(test) { 1 } else { 32 };

    /// The activity, its start and its state's total, unless the writer is always in the way.
    #[inline]
    pub(crate) fn current(&self) -> Option<Current> {
        // The guarded stretch is a few loads, so that a thread that makes a call every 50 ns is
        // still caught between two updates. Only the open state's total must agree with the rest.
        let guarded = || {
            let before = self.sequence.get();
            let (activity, since) = (Activity::from_word(self.activity.peek()), Ticks(self.since.peek()));
            let total = self.totals.ticks[activity.index()].peek();
            let idle = activity.idle_from(since, self.dismissed.peek());
            let idle = idle.map(|from| (from, self.totals.ticks[State::OpenMpSerialIdle as usize].peek()));
            fence(Acquire);
            (before.is_multiple_of(2) && self.sequence.peek() == before).then_some(Current {
                activity,
                since,
                total,
                idle,
            })
        };
        (0..Self::TRIES).find_map(|_| guarded())
    }

    /// As [`Slot::copy`], without the totals, which are most of the slot.
    #[inline]
    pub fn head(&self) -> SlotHead {
        let current =
            self.current().map(|current| current.open()).map(|(activity, since, _)| (activity, since));
        SlotHead { thread: self.thread(), current, progress: Ticks(self.progress.peek()) }
    }

    #[inline]
    fn thread(&self) -> u32 {
        u32::try_from(self.owner.peek() & u64::from(u32::MAX)).unwrap_or(0)
    }

    /// Copies the slot, without ever waiting for its writer.
    pub fn copy(&self) -> SlotCopy {
        let current = self.current();
        let mut totals = self.totals.copy();
        let current = current.map(|current| {
            let (activity, since, total) = current.open();
            totals.ticks[activity.index()] = total;
            if let Some(barrier) = current.ended_barrier() {
                totals.ticks[State::OpenMpBarrier as usize] = barrier;
            }
            (activity, since)
        });
        SlotCopy {
            thread: self.thread(),
            role: Role::from_code(self.owner.peek() >> 32).unwrap_or(Role::Plain),
            current,
            progress: Ticks(self.progress.peek()),
            waited: Ticks(self.waited.peek()),
            totals,
            inherited: self.inherited.each_ref().map(Word::peek),
        }
    }
}

impl SlotCopy {
    /// All but the role and the totals.
    pub fn head(&self) -> SlotHead {
        SlotHead { thread: self.thread, current: self.current, progress: self.progress }
    }

    /// The totals with the open call's time up to `now`.
    pub fn totals_at(&self, now: Ticks) -> TotalsCopy {
        let mut totals = self.totals;
        if let Some((activity, since)) = self.current.filter(|(open, _)| open.state() != Some(State::Useful))
        {
            let total = &mut totals.ticks[activity.index()];
            *total = total.saturating_add(now.0.saturating_sub(since.0));
        }
        totals
    }
}

/// A private copy of a [`Device`], whose fields have the same meanings.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct DeviceCopy {
    pub flags: u64,
    pub runtime: Runtime,
    pub ordinal: u64,
    pub pci: Option<u64>,
    pub uuid: Option<[u8; 16]>,
    pub vendor: u64,
    pub namesakes: u64,
    pub name: TextCopy<16>,
    pub submitted: u64,
    pub completed: u64,
    pub complete_until: u64,
    pub untimed: u64,
    pub(crate) counts: [u64; WORK_KINDS],
    pub(crate) nanos: [u64; WORK_KINDS],
    pub(crate) bytes: [u64; BYTE_KINDS],
}

impl Device {
    /// Copies the entry, if it is ready. Read the time before this, and the ring after it.
    pub fn copy(&self) -> Option<DeviceCopy> {
        let flags = Some(self.flags.get()).filter(|flags| flags & device_flag::READY != 0)?;
        let (completed, submitted) = (self.completed.get(), self.submitted.get());
        let uuid = self.uuid.copy().padded().try_into().ok();
        Some(DeviceCopy {
            flags,
            runtime: Runtime::from_code(self.runtime.peek())?,
            ordinal: self.ordinal.peek(),
            pci: (flags & device_flag::HAS_PCI != 0).then(|| self.pci.peek()),
            uuid: uuid.filter(|_| flags & device_flag::HAS_UUID != 0),
            vendor: self.vendor.peek(),
            namesakes: self.namesakes.peek(),
            name: self.name.copy(),
            submitted,
            completed,
            complete_until: self.complete_until.get(),
            untimed: self.untimed.peek(),
            counts: self.counts.each_ref().map(Word::peek),
            nanos: self.nanos.each_ref().map(Word::peek),
            bytes: self.bytes.each_ref().map(Word::peek),
        })
    }
}

impl DeviceCopy {
    /// Whether a bit from `device_flag` is set.
    pub fn has(&self, flag: u64) -> bool {
        self.flags & flag != 0
    }

    /// The time up to which the device's intervals are all in the ring, for a copy taken at `now`.
    pub fn complete_at(&self, now: u64) -> u64 {
        let drained = self.has(device_flag::PAIRS_WORK) && self.submitted == self.completed;
        if drained { now } else { self.complete_until.min(now) }
    }

    /// Commands of one kind that have ended.
    pub fn count(&self, work: Work) -> u64 {
        self.counts[work as usize]
    }

    /// The summed durations of those commands, in nanoseconds.
    pub fn nanos(&self, work: Work) -> u64 {
        self.nanos[work as usize]
    }

    /// Bytes of one kind.
    pub fn bytes(&self, kind: Bytes) -> u64 {
        self.bytes[kind as usize]
    }
}

/// A reader's place in a ring.
#[derive(Debug, Default)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Cursor {
    next: u64,
    missed: u64,
    /// Records before this number have had their time to be finished.
    due: u64,
}

impl Cursor {
    /// Records that were overwritten, or never finished, before they were read.
    pub fn missed(&self) -> u64 {
        self.missed
    }

    /// Stops waiting for the unfinished records below `claimed`: their writer is dead or stopped.
    pub fn give_up_before(&mut self, claimed: u64) {
        self.due = claimed;
    }

    /// Hands over the records below `claimed`, in order, from a ring of `records` records.
    ///
    /// `fetch(index, bytes)` fills `bytes` from record `index` on; `buffer` is room for it. The work
    /// is bounded by the ring's size. Returns false if it stopped at a record that is still being
    /// written, so that later ones are not yet seen.
    pub fn drain<E>(
        &mut self,
        claimed: u64,
        records: usize,
        buffer: &mut [[u8; size_of::<Record>()]],
        mut fetch: impl FnMut(usize, &mut [u8]) -> Result<(), E>,
        mut found: impl FnMut(Interval),
    ) -> Result<bool, E> {
        let oldest = claimed.saturating_sub(records as u64).max(self.next);
        self.missed = self.missed.saturating_add(oldest - self.next);
        self.next = oldest;
        while self.next < claimed && !buffer.is_empty() {
            let index = usize::try_from(self.next % records as u64).unwrap_or(0);
            let left = usize::try_from(claimed - self.next).unwrap_or(records);
            let count = left.min(records - index).min(buffer.len());
            fetch(index, buffer[..count].as_flattened_mut())?;
            for bytes in &buffer[..count] {
                match Interval::decode(self.next, words(bytes)) {
                    Some(interval) => found(interval),
                    // In the older half of a full ring it was overwritten while we copied.
                    None if self.next < self.due || claimed - self.next > records as u64 / 2 => {
                        self.missed = self.missed.saturating_add(1);
                    }
                    None => return Ok(false),
                }
                self.next += 1;
            }
        }
        Ok(true)
    }
}

fn words<const N: usize>(bytes: &[u8]) -> [u64; N] {
    let mut chunks = bytes.as_chunks().0.iter();
    core::array::from_fn(|_| chunks.next().map_or(0, |&chunk| u64::from_ne_bytes(chunk)))
}
