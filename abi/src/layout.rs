//! The segment's format.
//!
//! A segment is a memfd named [`NAME`], sealed against shrinking and growing, and written by one
//! process. It is a [`Fixed`] part followed by the interval ring, and then by optional parts. Everything
//! is a [`Word`] in the machine's byte order, starts as zero, and costs no memory until it is touched. Spare
//! words, unassigned codes and further optional parts are room to grow in; any other change needs a new
//! [`VERSION`].

use core::mem::{offset_of, size_of};

use crate::codes::{Bytes, Moment, Runtime, State, Tally, Work};
use crate::overlap::Overlap;
use crate::region::{Region, RegionSet, SetWork};
use crate::word::{Text, Word};

/// The memfd's name, which `/proc/PID/fd` shows as `/memfd:gputally (deleted)`.
pub const NAME: &core::ffi::CStr = c"gputally";
/// The file beside a node daemon's socket that programs lock while they start their GPUs.
pub const STARTUP_LOCK: &str = "startup.lock";
/// The first word of a finished header.
pub const MAGIC: u64 = u64::from_ne_bytes(*b"GPUTALLY");
/// The version that this crate writes.
pub const VERSION: u64 = 1;

/// Threads that can be measured at once.
pub const SLOTS: usize = 1024;
/// Entries in the device table.
pub const DEVICES: usize = 128;
/// [`Device::ordinal`] until the runtime has said what it is.
pub const UNKNOWN_ORDINAL: u32 = u32::MAX;
/// Entries in the region table.
pub const REGIONS: usize = 256;
/// Distinct sets of open regions.
pub const REGION_SETS: usize = 1024;
/// Pairs of a set of regions and a device.
pub const SET_WORK: usize = 2048;
/// Words of call names.
pub const NAME_WORDS: usize = 8192;
/// The most bytes in a call's name, with its NUL.
pub const NAME_BYTES: usize = 64;
/// Records in the largest ring, which takes 8 MiB.
pub const MAX_RECORDS: usize = 1 << 18;
/// Records in the smallest ring.
pub const MIN_RECORDS: usize = 1 << 10;
/// Room for [`State`] codes.
pub const STATES: usize = 16;
/// Room for [`Work`] codes.
pub const WORK_KINDS: usize = 8;
/// Room for [`Bytes`] codes.
pub const BYTE_KINDS: usize = 24;

/// Where the ring starts.
pub const RING_OFFSET: usize = size_of::<Fixed>().next_multiple_of(4096);

/// The most bytes in a segment, with its optional parts.
pub const MAX_SIZE: usize = segment_size(MAX_RECORDS) + (16 << 20);

/// The size of a segment whose ring has `records` records, without optional parts.
pub const fn segment_size(records: usize) -> usize {
    RING_OFFSET + records * size_of::<Record>()
}

/// Everything before the ring.
#[repr(C)]
pub struct Fixed {
    /// Who the process is, and how much of each part is in use.
    pub header: Header,
    /// One for each thread that has called a runtime.
    pub slots: [Slot; SLOTS],
    /// One for each runtime's local ordinal.
    pub devices: [Device; DEVICES],
    /// One for each slot.
    pub span_totals: [SpanTotals; SLOTS],
    /// Call names, each ended by a NUL and starting on a word. Word 0 is the empty name.
    pub names: [Word; NAME_WORDS],
    /// The job's own marked regions.
    pub regions: [Region; REGIONS],
    /// What an interval's tag stands for: a bit for each region open at launch. Set 0 is empty.
    pub region_sets: [RegionSet; REGION_SETS],
    /// What each device did for each of those sets but the empty one.
    pub set_work: [SetWork; SET_WORK],
}

/// The parts that follow the header, in the order of [`Header::parts`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Part {
    Slots,
    Devices,
    SpanTotals,
    Names,
    Regions,
    RegionSets,
    SetWork,
    Ring,
}

impl Part {
    /// Every part.
    pub const ALL: [Self; 8] = [
        Self::Slots,
        Self::Devices,
        Self::SpanTotals,
        Self::Names,
        Self::Regions,
        Self::RegionSets,
        Self::SetWork,
        Self::Ring,
    ];

    /// The part's offset in bytes, an entry's size in bytes and the number of entries.
    pub const fn shape(self, records: usize) -> [usize; 3] {
        match self {
            Self::Slots => [offset_of!(Fixed, slots), size_of::<Slot>(), SLOTS],
            Self::Devices => [offset_of!(Fixed, devices), size_of::<Device>(), DEVICES],
            Self::SpanTotals => [offset_of!(Fixed, span_totals), size_of::<SpanTotals>(), SLOTS],
            Self::Names => [offset_of!(Fixed, names), size_of::<Word>(), NAME_WORDS],
            Self::Regions => [offset_of!(Fixed, regions), size_of::<Region>(), REGIONS],
            Self::RegionSets => [offset_of!(Fixed, region_sets), size_of::<RegionSet>(), REGION_SETS],
            Self::SetWork => [offset_of!(Fixed, set_work), size_of::<SetWork>(), SET_WORK],
            Self::Ring => [RING_OFFSET, size_of::<Record>(), records],
        }
    }
}

/// Where a part is, and how much of it is in use.
#[repr(C)]
pub struct Extent {
    /// As [`Part::shape`] gives it.
    pub shape: [Word; 3],
    /// Entries ever claimed, which can pass the capacity. `SpanTotals` goes by `Slots`.
    pub claimed: Word,
}

/// The first page.
#[repr(C, align(4096))]
pub struct Header {
    /// [`MAGIC`], written once all up to `run` is.
    pub magic: Word,
    /// [`VERSION`]. These first two words are the same in every version.
    pub version: Word,
    /// A `ClockKind`.
    pub clock: Word,
    /// A `Level`.
    pub level: Word,
    /// The process's ID in its own PID namespace.
    pub pid: Word,
    /// Field 22 of its `/proc/PID/stat`, or 0 where it could not read that.
    pub start_time: Word,
    /// The process's rank plus one, or 0 where the launcher gave none.
    pub rank: Word,
    /// The number of ranks on all nodes, or 0 where the launcher gave none.
    pub ranks: Word,
    /// The process's audit session plus one, or 0 where it has none.
    pub login_session: Word,
    /// The process's session, in its own PID namespace.
    pub process_session: Word,
    /// The process's name.
    pub command: Text<2>,
    /// The start of its `/proc/PID/cgroup`.
    pub cgroup: Text<160>,
    /// `GPUTALLY_RUN`: the tag of the `gputally run` that it is under, or 0. Its low 32 bits are the
    /// run's process ID.
    pub run: Word,
    /// Bits from `process_flag`.
    pub flags: Word,
    pub(crate) overlap: Overlap,
    /// An `Exit` from bit 32 up and its status or error code below, or 0.
    pub(crate) exit: Word,
    pub(crate) moments: [Word; 8],
    pub(crate) tallies: [Word; 16],
    pub(crate) adapters: [Adapter; 8],
    /// Indexed by [`Part`], and then the optional parts in their order. An absent one is all zeros.
    pub parts: [Extent; 12],
}

/// An adapter's status.
#[repr(C)]
pub struct Adapter {
    /// A `Status`, published after its reason.
    pub status: Word,
    /// What went wrong and what to do about it.
    pub reason: Text<31>,
}

/// Time and calls by [`State`]. Each word only grows.
#[derive(Default)]
#[repr(C)]
pub struct Totals {
    /// Ticks in calls that have ended.
    pub ticks: [Word; STATES],
    /// Calls begun.
    pub calls: [Word; STATES],
}

/// One thread's state, under a sequence lock. A later thread reuses it and adds to its totals.
#[derive(Default)]
#[repr(C, align(64))]
pub struct Slot {
    /// Odd while the thread is writing.
    pub sequence: Word,
    /// The thread's ID in its PID namespace, 0 while the slot is free, with its `Role` from bit 32 up.
    pub owner: Word,
    /// An [`Activity`].
    pub activity: Word,
    /// When the activity began, in ticks.
    pub since: Word,
    /// When a call last made progress, in ticks. A poll that finds nothing makes none.
    pub progress: Word,
    /// When an OpenMP worker's team ended, in ticks, or 0. From then on its wait at a barrier is
    /// serial idle time. The team's primary thread sets it, outside the lock, and the worker clears it.
    pub dismissed: Word,
    /// When the last [blocking wait](Activity::blocking) began, of those that have returned, in ticks, or 0.
    pub waited: Word,
    /// One more than the index of the open call's [entry](crate::costs::CallEntry), or 0 if it has none. The word
    /// is outside the lock, and means nothing in the useful state.
    pub cost_entry: Word,
    /// The totals of every thread that has had the slot.
    pub totals: Totals,
    /// `totals.ticks` as the present thread found them.
    pub inherited: [Word; STATES],
}

/// A slot's totals, open call included, at the two ends of an MPI rank's measured span.
#[repr(C)]
pub struct SpanTotals {
    /// At `Moment::SpanBegan`.
    pub at_begin: Totals,
    /// At `Moment::SpanEnded`.
    pub at_end: Totals,
}

/// A [`State`] in the low byte, above it the word of [`Fixed::names`] that names the call, and a flag at the top.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Activity(pub u32);

impl Activity {
    /// Outside every call.
    pub const USEFUL: Self = Self(0);

    /// A state and a name.
    #[inline]
    pub const fn new(state: State, name: u16) -> Self {
        Self(state as u32 | (name as u32) << 8)
    }

    /// The same call, marked as one that returns only once a device has finished earlier work.
    pub const fn blocking(self) -> Self {
        Self(self.0 | 1 << 31)
    }

    /// The state, if it is a known one.
    pub const fn state(self) -> Option<State> {
        State::from_code((self.0 & 0xff) as u64)
    }

    /// The word at which the call's name starts.
    pub const fn name(self) -> usize {
        (self.0 >> 8) as usize % NAME_WORDS
    }

    #[inline]
    pub(crate) const fn index(self) -> usize {
        self.0 as usize % STATES
    }
}

/// A device as one runtime of one process knows it. Any thread may add to its counts.
#[repr(C, align(64))]
pub struct Device {
    /// Bits from `device_flag`.
    pub flags: Word,
    /// A `Runtime`.
    pub runtime: Word,
    /// The number by which the process knows the device in that runtime, or [`UNKNOWN_ORDINAL`].
    pub ordinal: Word,
    /// The PCI domain in bits 16 up, the bus in bits 8 to 15, the device in 3 to 7, the function in 0 to 2.
    pub pci: Word,
    /// The 16 bytes of the vendor's UUID.
    pub uuid: Text<2>,
    /// The PCI vendor ID, or 0.
    pub vendor: Word,
    /// How many devices of the same name the runtime lists before this one.
    pub namesakes: Word,
    /// The runtime's description.
    pub name: Text<16>,
    /// Commands given to the device.
    pub submitted: Word,
    /// Commands that have ended. It grows after their counts and intervals are written.
    pub completed: Word,
    /// No interval still to come starts before this time, in nanoseconds on `CLOCK_MONOTONIC`.
    pub complete_until: Word,
    /// Commands that are counted but have no interval and no duration.
    pub untimed: Word,
    spare: [Word; 4],
    pub(crate) counts: [Word; WORK_KINDS],
    pub(crate) nanos: [Word; WORK_KINDS],
    pub(crate) bytes: [Word; BYTE_KINDS],
}

/// One entry of the ring: a start, an end, a description and a stamp.
///
/// Record number `n` is at index `n` modulo the capacity. The stamp is a hash of `n` and the other
/// three words, so a record that is stale, half written or overwritten fails its check however it
/// was copied.
#[derive(Default)]
#[repr(C)]
pub struct Record(pub(crate) [Word; 4]);

/// A stretch of device activity.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Interval {
    /// The index in the device table.
    pub device: u16,
    /// What ran.
    pub work: Work,
    /// The index in [`Fixed::region_sets`].
    pub regions: u16,
    /// Nanoseconds on `CLOCK_MONOTONIC`.
    pub start: u64,
    /// Nanoseconds on `CLOCK_MONOTONIC`.
    pub end: u64,
}

impl Interval {
    /// The words of record number `number`.
    #[inline]
    pub fn encode(&self, number: u64) -> [u64; 4] {
        let what = u64::from(self.device) | u64::from(self.regions) << 16 | (self.work as u64) << 32;
        [self.start, self.end, what, stamp(number, [self.start, self.end, what])]
    }

    /// The interval, if `words` are record number `number`, whole.
    #[allow(clippy::cast_possible_truncation)]
    pub fn decode(number: u64, [start, end, what, stamped]: [u64; 4]) -> Option<Self> {
        let work = Work::from_code(what >> 32)?;
        (stamped == stamp(number, [start, end, what])).then_some(Self {
            device: what as u16,
            regions: (what >> 16) as u16,
            work,
            start,
            end,
        })
    }
}

#[inline]
fn stamp(number: u64, words: [u64; 3]) -> u64 {
    let mix = |hash: u64| (hash ^ hash >> 32).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    words.into_iter().fold(mix(!number), |hash, word| mix(hash ^ word))
}

impl Header {
    /// When a moment came, in ticks, or 0.
    #[inline]
    pub fn moment(&self, moment: Moment) -> &Word {
        &self.moments[moment as usize]
    }

    /// One of the process's counts.
    #[inline]
    pub fn tally(&self, tally: Tally) -> &Word {
        &self.tallies[tally as usize]
    }

    /// An adapter's status.
    #[inline]
    pub fn adapter(&self, runtime: Runtime) -> &Adapter {
        &self.adapters[runtime as usize]
    }

    /// A part's high-water mark.
    #[inline]
    pub fn claimed(&self, part: Part) -> &Word {
        &self.parts[part as usize].claimed
    }
}

impl Device {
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
}
