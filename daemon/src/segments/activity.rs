//! Reads a segment's device side: the device table and the interval ring.

use serde::{Deserialize, Serialize};
use std::time::Duration;

use gputally_abi::codes::{Bytes, Work as Kind, device_flag};
use gputally_abi::layout::{Part, RING_OFFSET, Record};
use gputally_abi::read::{Cursor, DeviceCopy};
use gputally_model::{Additive, Busy, ByteSplit, DeviceCounts, Interval, Migrations, Nanos, Work};

use super::mapping::Segment;
use crate::os::monotonic;

/// How long a writer has to finish a record.
const WRITE_TIMEOUT: Duration = Duration::from_secs(1);
/// How far a device's clock may put work outside its process's life.
const SKEW: Duration = Duration::from_secs(1);
/// Records in one read.
const BATCH: usize = 1024;

/// One entry of the device table, as a series of increments.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct DeviceCursor {
    /// The highest counts that the entry has shown. `None` unless the device is traced.
    pub counts: Option<DeviceCounts>,
    /// Nanoseconds by [`Work`]: the table's sums, those of the intervals read, and those estimated.
    summed: [u64; 3],
    read: [u64; 3],
    estimated: [u64; 3],
}

impl DeviceCursor {
    /// Takes a new copy, and gives the counts that it adds.
    pub fn update(&mut self, copy: &DeviceCopy) -> Option<DeviceCounts> {
        let more = copy.has(device_flag::TRACED).then(|| counts(copy)).minus(self.counts);
        self.counts = self.counts.plus(more);
        let moved = copy.nanos(Kind::Copy).plus(copy.nanos(Kind::Fill));
        self.summed = [copy.nanos(Kind::Kernel), copy.nanos(Kind::Collective), moved];
        more
    }

    /// Notes that an interval came through the ring.
    pub fn saw(&mut self, work: Work, length: u64) {
        self.read[work as usize] = self.read[work as usize].plus(length);
    }

    /// The durations that the ring has lost since this was last asked.
    pub fn take_lost(&mut self) -> Busy {
        let [kernel, collective, copy] = std::array::from_fn(|work| {
            let lost = self.summed[work].minus(self.read[work]).minus(self.estimated[work]);
            self.estimated[work] += lost;
            Duration::from_nanos(lost)
        });
        Busy { kernel, collective, copy }
    }
}

fn counts(copy: &DeviceCopy) -> DeviceCounts {
    DeviceCounts {
        kernels: copy.count(Kind::Kernel),
        collectives: copy.count(Kind::Collective),
        copies: copy.count(Kind::Copy),
        fills: copy.count(Kind::Fill),
        untimed: copy.untimed,
        host_to_device_bytes: copy.bytes(Bytes::HostToDevice),
        device_to_host_bytes: copy.bytes(Bytes::DeviceToHost),
        device_to_device_bytes: copy.bytes(Bytes::DeviceToDevice),
        peer_to_peer_bytes: copy.bytes(Bytes::PeerToPeer),
        filled_bytes: copy.bytes(Bytes::Filled),
        split: copy.has(device_flag::SPLITS_BYTES).then(|| ByteSplit {
            synchronous: copy.bytes(Bytes::Synchronous),
            asynchronous: copy.bytes(Bytes::Asynchronous),
            pageable: copy.bytes(Bytes::Pageable),
            pinned: copy.bytes(Bytes::Pinned),
            managed: copy.bytes(Bytes::Managed),
        }),
        migrations: copy.has(device_flag::COUNTS_MIGRATIONS).then(|| Migrations {
            to_device: copy.bytes(Bytes::MigratedToDevice),
            to_host: copy.bytes(Bytes::MigratedToHost),
        }),
    }
}

/// The daemon's place in a ring.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Ring {
    cursor: Cursor,
    /// The records that were claimed when the ring was last read to its end.
    read_to: u64,
    /// Since when an unfinished record has been in the way, and how many were claimed then.
    stuck: Option<(Nanos, u64)>,
}

impl Ring {
    /// The number of records so far. Each belongs to an entry that is in the table by now.
    pub fn claimed(segment: &Segment) -> u64 {
        segment.fixed().header.claimed(Part::Ring).get()
    }

    /// Whether so many records wait that the ring could overflow before the next routine poll.
    pub fn is_filling(&self, segment: &Segment) -> bool {
        Self::claimed(segment).saturating_sub(self.read_to) > segment.format.records as u64 / 8
    }

    /// Records that were lost.
    pub fn missed(&self) -> u64 {
        self.cursor.missed()
    }

    /// Hands over the new records below `claimed`, and says whether that was all of them. `found`
    /// gets the indices of the set of regions and the entry, the work, the interval within reason,
    /// and its length as written.
    pub fn drain(
        &mut self,
        segment: &Segment,
        claimed: u64,
        first_call: Nanos,
        last: bool,
        mut found: impl FnMut((usize, usize), Work, Interval, u64),
    ) -> bool {
        if claimed <= self.read_to {
            return true;
        }
        let now = monotonic();
        if last {
            self.cursor.give_up_before(claimed);
        } else if let Some((_, overdue)) = self.stuck.take_if(|(since, _)| now.since(*since) > WRITE_TIMEOUT)
        {
            self.cursor.give_up_before(overdue);
        }
        let (earliest, latest) = (first_call.before(SKEW), now.after(SKEW));
        let fetch = |index, bytes: &mut [u8]| segment.read(RING_OFFSET + index * size_of::<Record>(), bytes);
        let buffer = &mut [[0; size_of::<Record>()]; BATCH];
        let drained = self.cursor.drain(claimed, segment.format.records, buffer, fetch, |record| {
            let work = match record.work {
                Kind::Kernel => Work::Kernel,
                Kind::Collective => Work::Collective,
                Kind::Copy | Kind::Fill => Work::Copy,
            };
            let interval =
                Interval { start: Nanos(record.start).max(earliest), end: Nanos(record.end).min(latest) };
            found(
                (record.regions.into(), record.device.into()),
                work,
                interval,
                record.end.minus(record.start),
            );
        });
        let whole = drained.unwrap_or(false);
        if whole {
            (self.read_to, self.stuck) = (claimed, None);
        } else {
            self.stuck.get_or_insert((now, claimed));
        }
        whole
    }
}
