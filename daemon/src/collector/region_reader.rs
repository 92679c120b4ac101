//! Carries a segment's regions, and the device work launched in them, into its job's ledgers.

use std::collections::BTreeMap;

use gputally_model::report::{Dropped, Drops};
use gputally_model::{
    Additive, Busy, DeviceCounts, DeviceIndex, DeviceProgress, Interval, PendingRegionWork, RegionTime,
    UnreportedWork, Work,
};
use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

use super::regions::Regions;
use crate::segments::{
    DeviceCopy, DeviceCursor, HostState, MAX_SET_ENTRIES, RegionCursor, Segment, region_name,
};

/// An entry of the region table.
#[derive(Default, Serialize, Deserialize)]
struct RegionEntry {
    /// The region's index in the job, if there was room.
    index: Option<usize>,
    #[serde(rename = "visits")]
    cursor: RegionCursor,
    /// Device work that is not reported yet, by the job's index of the device.
    #[serde(rename = "arrears")]
    pending: BTreeMap<usize, PendingRegionWork>,
    /// What was unreported at the last reading.
    awaited: Vec<(DeviceIndex, UnreportedWork)>,
}

/// A set of regions, and a position in the device table.
pub(super) type Tag = (usize, usize);

/// One process's region table and sets.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct RegionReader {
    #[serde(rename = "marks")]
    entries: Vec<Option<RegionEntry>>,
    #[serde(with = "indexmap::map::serde_seq")]
    work: IndexMap<Tag, (DeviceIndex, DeviceCursor)>,
    /// Intervals that the job had no time to add to its regions.
    skipped: u64,
    /// Pairs of a region and a device for which the job had no room.
    unplaced: u64,
    /// Intervals were read before the regions were reset, so only their summed durations are left.
    #[serde(default)]
    was_reset: bool,
}

impl RegionReader {
    pub fn after_reset() -> Self {
        Self { was_reset: true, ..Self::default() }
    }

    /// Finds the regions that are new. Any set that was seen before this call holds no others.
    pub fn find(&mut self, segment: &Segment, regions: &mut Regions) {
        self.entries.resize_with(self.entries.len().max(segment.region_count()), || None);
        for position in 0..self.entries.len() {
            if self.entries[position].is_none()
                && let Some(copy) = segment.region(position)
            {
                let index = regions.index(&region_name(copy.name.bytes()));
                // The shim enters a name once. A second entry would count the process twice.
                let index =
                    index.filter(|_| self.entries.iter().flatten().all(|region| region.index != index));
                self.entries[position] = Some(RegionEntry { index, ..RegionEntry::default() });
            }
        }
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// Takes a copy of a set's counts. A command without times ran within `recent`.
    pub fn count(
        &mut self,
        segment: &Segment,
        (tag, device): (Tag, DeviceIndex),
        copy: &DeviceCopy,
        recent: Interval,
        regions: &mut Regions,
    ) {
        let more = self.entry(tag, device).and_then(|entry| entry.update(copy));
        let Some(more) = more.filter(|more| more.minus(*more) != *more) else { return };
        for position in segment.set_members(tag.0) {
            regions.for_counts.spend();
            if let Some(Some(RegionEntry { index: Some(index), pending, .. })) =
                self.entries.get_mut(position)
                && let Some(ledger) = regions.on(*index, device)
            {
                ledger.count(device, Some(more));
                if more.untimed > 0 {
                    let work = UnreportedWork { during: recent, uncertain: recent.length() };
                    ledger.lose(device, pending.entry(device.0).or_default().mark_lost(work));
                }
            }
        }
    }

    /// Takes an interval from the ring, whose length as written was `length`.
    pub fn record(
        &mut self,
        segment: &Segment,
        (tag, device): (Tag, DeviceIndex),
        (work, interval, length): (Work, Interval, u64),
        regions: &mut Regions,
    ) {
        if regions.for_intervals.is_spent() {
            self.skipped += 1;
            return;
        }
        self.entry(tag, device).into_iter().for_each(|entry| entry.saw(work, length));
        for index in indices(&self.entries, segment, tag) {
            regions.for_intervals.spend();
            regions.on(index, device).into_iter().for_each(|ledger| ledger.record(device, work, interval));
        }
    }

    /// Adds the durations of intervals that were `missed` or skipped, once the ring is read to its end.
    pub fn estimate(&mut self, segment: &Segment, missed: bool, regions: &mut Regions) {
        for (&tag, (device, entry)) in
            self.work.iter_mut().filter(|_| missed || self.was_reset || self.skipped > 0)
        {
            let lost = entry.take_lost();
            for index in indices(&self.entries, segment, tag).take_while(|_| lost != Busy::default()) {
                regions.on(index, *device).into_iter().for_each(|ledger| ledger.estimate(*device, lost));
            }
        }
    }

    /// Reads the times in regions, after the ring, and adds them to the job: for good, if this is the `last` time.
    /// Each of the process's `devices` comes with zero counts, if it is traced.
    pub fn read(
        &mut self,
        segment: &Segment,
        host: &HostState,
        devices: &[(DeviceIndex, Option<DeviceCounts>, DeviceProgress)],
        last: bool,
        regions: &mut Regions,
    ) -> Vec<(usize, RegionTime)> {
        let mut region_times = Vec::new();
        let mut unplaced = 0;
        for (position, region) in self.entries.iter_mut().enumerate() {
            let Some(RegionEntry { index, cursor, pending, awaited }) = region else { continue };
            awaited.clear();
            segment.region(position).inspect(|copy| cursor.read(copy, host));
            let Some(index) = *index else { continue };
            let time = RegionTime { open: cursor.time.open && !last, ..cursor.time };
            region_times.push((cursor.opened, (index, time)));
            for &(device, zero, progress) in devices {
                let Some(ledger) = regions.on(index, device) else {
                    unplaced += 1;
                    continue;
                };
                ledger.count(device, zero);
                let pending = pending.entry(device.0).or_default();
                let work = pending.update(time.elapsed(), cursor.last_inside, progress, host.until);
                awaited.extend(work.map(|work| (device, work)));
            }
        }
        self.unplaced = self.unplaced.max(unplaced);
        self.report(last, regions);
        region_times.sort_by_key(|&(opened, _)| opened);
        region_times.into_iter().map(|(_, time)| time).collect()
    }

    /// Gives the job what the latest reading found: for good, if this is the `last` time.
    pub fn report(&mut self, last: bool, regions: &mut Regions) {
        for RegionEntry { index, cursor, pending, awaited } in self.entries.iter_mut().flatten() {
            let Some(ledger) = index.map(|index| &mut regions.ledgers[index]) else { continue };
            if last {
                ledger.retire(cursor.time);
                for &(device, work) in &*awaited {
                    ledger.lose(device, pending.entry(device.0).or_default().mark_lost(work));
                }
            } else {
                ledger.add_running(cursor.time);
                awaited.iter().for_each(|&(device, work)| ledger.expect(device, work));
            }
        }
    }

    pub fn add_drops(&self, drops: &mut Drops) {
        let mut add = |what: Dropped, count: u64| drops.0[what as usize] = drops.get(what).plus(count);
        add(Dropped::RegionIntervals, self.skipped);
        add(Dropped::RegionDevices, self.unplaced);
        for region in self.entries.iter().flatten().filter(|region| region.index.is_none()) {
            add(Dropped::Regions, region.cursor.time.entries);
        }
    }

    fn entry(&mut self, tag: Tag, device: DeviceIndex) -> Option<&mut DeviceCursor> {
        (self.work.len() < MAX_SET_ENTRIES || self.work.contains_key(&tag))
            .then(|| &mut self.work.entry(tag).or_insert_with(|| (device, DeviceCursor::default())).1)
    }
}

/// The job's indices of a set's regions.
fn indices(entries: &[Option<RegionEntry>], segment: &Segment, tag: Tag) -> impl Iterator<Item = usize> {
    segment.set_members(tag.0).filter_map(|position| entries.get(position)?.as_ref()?.index)
}
