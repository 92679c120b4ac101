//! Counts and times that add up over threads and processes.

use std::time::Duration;

use gputally_abi::codes::State;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use strum::{EnumCount, EnumIter, EnumMessage, IntoEnumIterator};

use crate::Additive;
use crate::process_facts::CpuUse;

/// Sums over processes and all their threads.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Totals {
    /// Time in each state within the span.
    pub time: StateTimes,
    /// Calls in each state within the span.
    pub calls: StateCalls,
    /// For an MPI rank: from the first runtime call to the return of `MPI_Init`. A job has the longest.
    pub startup: Option<Duration>,
    /// For an MPI rank: from the call of `MPI_Finalize` to the end. A job has the longest.
    pub shutdown: Option<Duration>,
    /// Pinned host memory that running processes hold, where it is counted.
    pub pinned_bytes: Option<u64>,
    /// The most pinned memory at once. For a job, as far as polling shows.
    pub peak_pinned_bytes: Option<u64>,
    /// MPI calls whose buffer was device memory, where they are counted.
    pub mpi_device_buffer_calls: Option<u64>,
    /// The most measured threads that each process had at once. `None` in totals from before they were counted.
    #[serde(default)]
    pub threads: Option<u64>,
    /// What went unmeasured.
    pub drops: Drops,
    /// CPU time and run-queue wait within the span, as far as it was sampled.
    #[serde(default)]
    pub cpu: CpuUse,
}

/// Time by [`State`]. Useful time is not among them: it is what they leave.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct StateTimes(
    // In 64 bits of nanoseconds, the sum over a large job's nodes would saturate at 584 years.
    #[serde(serialize_with = "write_nanos", deserialize_with = "read_nanos")] pub [Duration; State::ALL.len()],
);

impl StateTimes {
    /// The time in one state.
    pub fn get(&self, state: State) -> Duration {
        self.0[state as usize]
    }
}

impl Additive for StateTimes {
    fn plus(self, other: Self) -> Self {
        Self(std::array::from_fn(|state| self.0[state].plus(other.0[state])))
    }

    fn minus(self, earlier: Self) -> Self {
        Self(std::array::from_fn(|state| self.0[state].minus(earlier.0[state])))
    }
}

/// Calls by [`State`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct StateCalls(#[serde(deserialize_with = "padded")] pub [u64; State::ALL.len()]);

impl StateCalls {
    /// The calls in one state.
    pub fn get(&self, state: State) -> u64 {
        self.0[state as usize]
    }
}

/// A kind of thing that went unmeasured. Reports print each kind's comment before its count.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, EnumCount, EnumIter, EnumMessage)]
pub enum Dropped {
    /// Threads whose calls are in no figure
    Threads, // They had no slot or no clock.
    /// Devices whose work is in no figure
    Devices,
    /// Records that the vendor's library dropped, whose work is in no figure
    VendorRecords,
    /// Device intervals that were lost, so that counts are exact but times estimated
    Intervals,
    /// Device commands without times, which are counted but in no busy time
    CommandTimes,
    /// Begins of regions that had no name, were lost with their process, or for which there was no room
    Regions,
    /// Regions that were ended without having begun
    UnmatchedRegions,
    /// Names of regions that were too long, and were shortened
    RegionNames,
    /// Device commands that were launched in regions, but are in no region's figures
    RegionCommands,
    /// Entries into regions that are counted but not timed
    RegionVisits,
    /// Device intervals that came too fast, so that regions' times are estimated
    RegionIntervals,
    /// Devices that a region's figures leave out for lack of room
    RegionDevices, // Each counts once for each region.
    /// Pinned allocations whose bytes are in no figure
    PinnedAllocations,
}

/// Counts by [`Dropped`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Drops(#[serde(deserialize_with = "padded")] pub [u64; Dropped::COUNT]);

impl Drops {
    /// How many of one kind.
    pub fn get(&self, what: Dropped) -> u64 {
        self.0[what as usize]
    }

    /// Counts more of one kind.
    pub fn add(&mut self, what: Dropped, count: u64) {
        self.0[what as usize] = self.get(what).plus(count);
    }

    /// Every kind with its count.
    pub fn iter(&self) -> impl Iterator<Item = (Dropped, u64)> {
        Dropped::iter().zip(self.0)
    }
}

impl Totals {
    /// The two together. The peak is the larger, since the two need not have come at once.
    pub fn plus(&self, other: &Self) -> Self {
        fn add<T: Additive, const N: usize>(one: [T; N], other: [T; N]) -> [T; N] {
            std::array::from_fn(|index| one[index].plus(other[index]))
        }
        // Empty totals have no threads. Others that lack the count leave the sum unknown.
        let threads = |part: &Self| part.threads.or_else(|| (*part == Self::default()).then_some(0));
        Self {
            time: self.time.plus(other.time),
            calls: StateCalls(add(self.calls.0, other.calls.0)),
            startup: self.startup.max(other.startup),
            shutdown: self.shutdown.max(other.shutdown),
            pinned_bytes: self.pinned_bytes.plus(other.pinned_bytes),
            peak_pinned_bytes: self.peak_pinned_bytes.max(other.peak_pinned_bytes),
            mpi_device_buffer_calls: self.mpi_device_buffer_calls.plus(other.mpi_device_buffer_calls),
            threads: threads(self).zip(threads(other)).map(|(one, other)| one.plus(other)),
            drops: Drops(add(self.drops.0, other.drops.0)),
            cpu: self.cpu.plus(other.cpu),
        }
    }

    /// Adds the same job's totals from another node. Each node has its own memory, so the peaks add up.
    pub fn merge(&self, other: &Self) -> Self {
        Self { peak_pinned_bytes: self.peak_pinned_bytes.plus(other.peak_pinned_bytes), ..self.plus(other) }
    }
}

/// Reads an array that was stored when there were fewer kinds.
fn padded<'de, D: Deserializer<'de>, const N: usize>(stored: D) -> Result<[u64; N], D::Error> {
    let stored = Vec::deserialize(stored)?;
    Ok(std::array::from_fn(|index| stored.get(index).copied().unwrap_or(0)))
}

fn read_nanos<'de, D: Deserializer<'de>, const N: usize>(stored: D) -> Result<[Duration; N], D::Error> {
    Ok(padded(stored)?.map(Duration::from_nanos))
}

fn write_nanos<S: Serializer>(times: &[Duration], out: S) -> Result<S::Ok, S::Error> {
    out.collect_seq(times.iter().map(|time| u64::try_from(time.as_nanos()).unwrap_or(u64::MAX)))
}
