//! Carries a segment's device activity into its job's ledger.

use std::sync::Arc;

use gputally_abi::codes::{Runtime, Status, device_flag};
use gputally_model::ProcessName;
use gputally_model::report::{Adapter, DeviceIdentity, Dropped, Drops, ProcessDevice};
use gputally_model::{
    Additive, DeviceCounts, DeviceId, DeviceIndex, DeviceProgress, Interval, Nanos, RegionTime, Work,
};
use serde::{Deserialize, Serialize};

use super::region_reader::RegionReader;
use super::usage::Usage;
use crate::devices::Inventory;
use crate::segments::{DeviceCopy, DeviceCursor, HostState, Ring, Segment, ordinal};

#[derive(Serialize, Deserialize)]
struct DeviceRow {
    local: Option<(Runtime, u32)>,
    device: Arc<DeviceIdentity>,
    entry: DeviceCursor,
    used: bool,
    /// The device's index in the ledger, once it is used, if there was room.
    index: Option<DeviceIndex>,
    /// The commands submitted and those completed, where the runtime pairs them.
    commands: Option<(u64, u64)>,
    /// The process's count of dropped records when this row was last read.
    dropped: u64,
    /// The device's intervals up to this time are in the ledger.
    complete: Nanos,
    /// What `complete` becomes once the ring is read.
    promised: Nanos,
}

/// One process's device table, ring and regions.
#[derive(Serialize, Deserialize)]
pub(super) struct DeviceReader {
    rows: Vec<Option<DeviceRow>>,
    ring: Ring,
    #[serde(rename = "marks")]
    regions: RegionReader,
    first_call: Nanos,
}

impl DeviceReader {
    pub fn new(first_call: Nanos) -> Self {
        Self { rows: Vec::new(), ring: Ring::default(), regions: RegionReader::default(), first_call }
    }

    /// Reads the table and then the ring. `now` was taken before either.
    pub fn read(
        &mut self,
        segment: &Segment,
        adapters: &[Adapter],
        now: Nanos,
        last: bool,
        inventory: &Inventory,
        usage: &mut Usage,
    ) {
        for (position, copy) in segment.devices(|_| true) {
            let row = self.update_row(position, &copy, now, inventory, usage);
            let adapter = adapters.iter().find(|adapter| adapter.runtime == copy.runtime);
            let stopped =
                adapter.is_some_and(|own| matches!(own.status, Status::Failed | Status::SteppedAside));
            row.promised = match copy.has(device_flag::TRACED) {
                false if row.used => row.complete,
                false => now,
                true if stopped => Nanos(copy.complete_until).min(now),
                true => Nanos(copy.complete_at(now.0)),
            };
        }
        let tagged = segment.set_counts(|tag @ (_, position)| {
            let row = self.rows.get(position)?.as_ref()?;
            Some(((tag, row.index?), Interval { start: row.complete, end: now }))
        });
        let claimed = Ring::claimed(segment);
        self.regions.find(segment, &mut usage.regions);
        for ((place, recent), copy) in tagged {
            // Counts are cumulative, so they can wait for a later poll.
            if usage.regions.for_counts.is_spent() && !last {
                break;
            }
            self.regions.count(segment, place, &copy, recent, &mut usage.regions);
        }
        let unused =
            |position: usize| !self.rows.get(position).and_then(Option::as_ref).is_some_and(|row| row.used);
        for (position, copy) in segment.devices(unused).collect::<Vec<_>>() {
            self.update_row(position, &copy, now, inventory, usage);
        }

        // CUPTI does not say which device's records it dropped.
        let dropped = segment.dropped_records();
        for row in self.rows.iter_mut().flatten() {
            if let (Some(index), Some((Runtime::Cuda, _))) = (row.index, row.local)
                && std::mem::replace(&mut row.dropped, dropped) < dropped
            {
                usage.ledger.record(index, Work::Unknown, Interval { start: row.complete, end: now });
            }
        }

        let record = |tag @ (set, position): (usize, usize), work, interval, length| {
            let Some(Some(DeviceRow { entry, index: Some(index), .. })) = self.rows.get_mut(position) else {
                return;
            };
            entry.saw(work, length);
            usage.ledger.record(*index, work, interval);
            if set != 0 {
                self.regions.record(segment, (tag, *index), (work, interval, length), &mut usage.regions);
            }
        };
        let whole = self.ring.drain(segment, claimed, self.first_call, last, record);
        if whole {
            self.regions.estimate(segment, self.ring.missed() > 0, &mut usage.regions);
        }
        for row in self.rows.iter_mut().flatten().filter(|_| whole) {
            row.complete = row.complete.max(row.promised);
            if let Some(index) = row.index.filter(|_| self.ring.missed() > 0) {
                usage.ledger.estimate(index, row.entry.take_lost());
            }
        }
    }

    pub fn reset_regions(&mut self) {
        self.regions = RegionReader::after_reset();
    }

    /// Adds the process's time in regions to the job. Call this after any [`Self::read`].
    pub fn read_regions(
        &mut self,
        (segment, process): (&Segment, ProcessName),
        host: impl FnOnce() -> HostState,
        last: bool,
        usage: &mut Usage,
    ) -> Vec<(usize, RegionTime)> {
        self.regions.find(segment, &mut usage.regions);
        if self.regions.is_empty() {
            return Vec::new();
        }
        let mut devices: Vec<(DeviceIndex, Option<DeviceCounts>, DeviceProgress)> = Vec::new();
        for (row, index) in self.used() {
            let zero = row.entry.counts.map(|all| DeviceCounts { migrations: None, ..all.minus(all) });
            let own = DeviceProgress { complete: row.complete, commands: row.commands };
            match devices.iter_mut().find(|device| device.0 == index) {
                Some((_, counts, progress)) => (*counts, *progress) = (counts.plus(zero), progress.and(own)),
                None => devices.push((index, zero, own)),
            }
        }
        self.regions.read((segment, process), host, &devices, last, &mut usage.regions)
    }

    /// See [`RegionReader::repeat`].
    pub fn repeat_regions(&mut self, process: ProcessName, last: bool, usage: &mut Usage) -> u64 {
        self.regions.repeat(process, last, &mut usage.regions)
    }

    /// An estimate of the bytes that are kept.
    pub fn memory(&self) -> usize {
        1536 * self.rows.len() + self.regions.memory(self.rows.len())
    }

    fn update_row(
        &mut self,
        position: usize,
        copy: &DeviceCopy,
        now: Nanos,
        inventory: &Inventory,
        usage: &mut Usage,
    ) -> &mut DeviceRow {
        if self.rows.len() <= position {
            self.rows.resize_with(position + 1, || None);
        }
        let row = self.rows[position].get_or_insert_with(|| DeviceRow {
            local: None,
            device: Arc::new(inventory.resolve(copy)),
            entry: DeviceCursor::default(),
            used: false,
            index: None,
            commands: None,
            dropped: 0,
            complete: self.first_call,
            promised: self.first_call,
        });

        row.local = row.local.or(ordinal(copy).map(|ordinal| (copy.runtime, ordinal)));
        if !row.used && copy.has(device_flag::USED) {
            (row.used, row.index) = (true, usage.index(&row.device, inventory));
        }
        if let Some(index) = row.index
            && let Some(more) = row.entry.update(copy)
        {
            usage.ledger.count(index, more);
            if more.untimed > 0 {
                usage.ledger.record(index, Work::Unknown, Interval { start: row.complete, end: now });
            }
        }
        row.commands = copy.has(device_flag::PAIRS_WORK).then_some((copy.submitted, copy.completed));
        row
    }

    /// Tells the job what this running process may still report.
    pub fn expect_more(&self, usage: &mut Usage) {
        for (row, index) in self.used() {
            usage.ledger.expect_from(index, row.complete);
            let present = &mut usage.devices[index.0].now;
            present.in_use = true;
            present.untraced |= row.entry.counts.is_none();
        }
    }

    /// What the process had not reported when it ended stays unknown.
    pub fn close(&self, end: Nanos, usage: &mut Usage) {
        for (row, index) in self.used() {
            usage.ledger.record(index, Work::Unknown, Interval { start: row.complete, end });
            usage.devices[index.0].was_untraced |= row.entry.counts.is_none();
        }
    }

    fn used(&self) -> impl Iterator<Item = (&DeviceRow, DeviceIndex)> {
        self.rows.iter().flatten().filter_map(|row| Some((row, row.index?)))
    }

    pub fn uses(&self, device: &DeviceId) -> bool {
        self.rows.iter().flatten().any(|row| row.used && row.device.id == *device)
    }

    pub fn complete_until(&self, device: &DeviceId) -> Option<Nanos> {
        let rows = self.used().filter(|(row, _)| row.device.id == *device && row.entry.counts.is_some());
        rows.map(|(row, _)| row.complete).min()
    }

    pub fn is_filling(&self, segment: &Segment) -> bool {
        self.ring.is_filling(segment)
    }

    pub fn uses_any(&self) -> bool {
        self.rows.iter().flatten().any(|row| row.used)
    }

    pub fn add_drops(&self, drops: &mut Drops) {
        self.regions.add_drops(drops);
        drops.add(Dropped::Intervals, self.ring.missed());
        for row in self.rows.iter().flatten() {
            drops.add(Dropped::Devices, (row.used && row.index.is_none()).into());
            drops.add(Dropped::CommandTimes, row.entry.counts.map_or(0, |counts| counts.untimed));
        }
    }

    pub fn view(&self) -> impl Iterator<Item = ProcessDevice> {
        self.rows.iter().flatten().map(|row| ProcessDevice {
            local: row.local,
            device: Arc::clone(&row.device),
            used: row.used,
            counts: row.entry.counts,
            in_flight: row.commands.map(|(given, ended)| given.minus(ended)),
            memory_bytes: None,
        })
    }
}
