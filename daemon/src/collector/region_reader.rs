//! Carries a segment's regions, and the device work launched in them, into its job's ledgers.

use std::collections::BTreeMap;

use gputally_model::ProcessName;
use gputally_model::report::{Dropped, Drops};
use gputally_model::{
    Additive, Busy, DeviceCounts, DeviceIndex, DeviceProgress, Interval, PendingRegionWork, RegionLedger,
    RegionTime, UnreportedWork, Work,
};
use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

use super::region_rounds::Turn;
use super::regions::Regions;
use crate::segments::{
    DeviceCopy, DeviceCursor, HostState, MAX_SET_ENTRIES, RegionCursor, Segment, region_name,
};

/// An entry of the region table.
#[derive(Serialize, Deserialize)]
struct RegionEntry {
    /// The region's index in the job, if there was room.
    index: Option<u16>,
    /// A crowded job keeps this only where the segment would not give it again.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    state: Option<Box<RegionState>>,
}

#[derive(Default, Serialize, Deserialize)]
struct RegionState {
    #[serde(rename = "visits")]
    cursor: RegionCursor,
    /// Device work that is not reported yet, by the job's index of the device.
    #[serde(rename = "arrears")]
    pending: BTreeMap<usize, PendingRegionWork>,
    /// What was unreported at the last reading.
    awaited: Vec<(DeviceIndex, UnreportedWork)>,
}

impl RegionState {
    fn is_needed(&self) -> bool {
        self.cursor.is_needed() || self.pending.values().any(PendingRegionWork::has_lost)
    }

    /// Gives the job what the latest reading found.
    fn report(&mut self, process: ProcessName, report: Report, ledger: &mut RegionLedger) {
        match report {
            Report::Running => {
                ledger.add_running(process, &self.cursor.time);
                self.awaited.iter().for_each(|&(device, work)| ledger.expect(device, work));
            }
            Report::Final { is_in_round } => {
                ledger.retire(process, &self.cursor.time, is_in_round);
                for &(device, work) in &self.awaited {
                    ledger.lose(device, self.pending.entry(device.0).or_default().mark_lost(work));
                }
            }
        }
    }
}

#[derive(Clone, Copy)]
enum Report {
    Running,
    /// `is_in_round` says that the present round has an earlier reading of the process.
    Final {
        is_in_round: bool,
    },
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
    #[serde(default)]
    turn: Turn,
    /// The begins of the regions whose state is not kept, at the latest reading.
    #[serde(default)]
    unkept_begins: u64,
    /// The begins of the regions for which the job had no room, at that reading.
    #[serde(default)]
    dropped_begins: u64,
    /// The entries that have been found, and those with a state.
    #[serde(skip)]
    found: usize,
    #[serde(skip)]
    states: usize,
    /// The regions that were open at that reading, in the order in which they were entered.
    #[serde(skip)]
    open: Vec<(usize, RegionTime)>,
}

impl RegionReader {
    pub fn after_reset() -> Self {
        Self { was_reset: true, ..Self::default() }
    }

    /// Finds the regions that are new. Any set that was seen before this call holds no others.
    pub fn find(&mut self, segment: &Segment, regions: &mut Regions) {
        if self.found == segment.region_count() {
            return;
        }
        self.entries.resize_with(self.entries.len().max(segment.region_count()), || None);
        for position in 0..self.entries.len() {
            if self.entries[position].is_none()
                && let Some(copy) = segment.region(position)
            {
                let index = regions.index(&region_name(copy.name.bytes())).and_then(|it| it.try_into().ok());
                // The shim enters a name once. A second entry would count the process twice.
                let index =
                    index.filter(|_| self.entries.iter().flatten().all(|region| region.index != index));
                self.entries[position] = Some(RegionEntry { index, state: None });
            }
        }
        self.found = self.entries.iter().flatten().count();
        if regions.rounds.is_crowded {
            segment.release_regions();
        }
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// An estimate of the bytes that are kept, with a checkpoint, for a process that uses so many `devices`.
    pub fn memory(&self, devices: usize) -> usize {
        96 * self.entries.len() + (2048 + 768 * devices) * self.states + 1024 * self.work.len()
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
            if let Some(Some(RegionEntry { index: Some(index), state })) = self.entries.get_mut(position)
                && let Some(ledger) = regions.on((*index).into(), device)
            {
                ledger.count(device, Some(more));
                if more.untimed > 0 {
                    let work = UnreportedWork { during: recent, uncertain: recent.length() };
                    let pending = state.get_or_insert_default().pending.entry(device.0).or_default();
                    ledger.lose(device, pending.mark_lost(work));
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

    /// What the process reports now, or `None` if it is not its turn.
    fn take_turn(&mut self, last: bool, regions: &mut Regions) -> Option<Report> {
        if last {
            return Some(Report::Final { is_in_round: regions.rounds.has_read(&self.turn) });
        }
        regions.rounds.take_turn(&mut self.turn, self.entries.len()).then_some(Report::Running)
    }

    /// Reads the times in regions, after the ring, and adds them to the job: for good, if this is the `last` time.
    /// Each of the process's `devices` comes with zero counts, if it is traced. Gives the process's rows.
    pub fn read(
        &mut self,
        (segment, process): (&Segment, ProcessName),
        host: impl FnOnce() -> HostState,
        devices: &[(DeviceIndex, Option<DeviceCounts>, DeviceProgress)],
        last: bool,
        regions: &mut Regions,
    ) -> Vec<(usize, RegionTime)> {
        let Some(report) = self.take_turn(last, regions) else { return self.open.clone() };
        let (host, is_crowded, was_whole) = (host(), regions.rounds.is_crowded, self.unkept_begins == 0);
        let (mut rows, mut unplaced, mut spare) = (Vec::new(), 0, None::<Box<RegionState>>);
        (self.unkept_begins, self.dropped_begins, self.states) = (0, 0, 0);
        for (position, entry) in self.entries.iter_mut().enumerate() {
            let Some(entry) = entry else { continue };
            // A region that was closed when a suspension began has none of it.
            let was_suspended = host.was_suspended && (was_whole || entry.state.is_some());
            let mut state = entry.state.take().or_else(|| spare.take()).unwrap_or_default();
            let RegionState { cursor, pending, awaited } = &mut *state;
            awaited.clear();
            segment.region(position).inspect(|copy| cursor.read(copy, &host, was_suspended));
            let time = RegionTime { open: cursor.time.open && !last, ..cursor.time };
            let Some(index) = entry.index.map(usize::from) else {
                self.dropped_begins = self.dropped_begins.plus(time.entries);
                continue;
            };
            if !is_crowded || last || time.open {
                rows.push((cursor.opened, (index, time)));
            }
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
            state.report(process, report, &mut regions.ledgers[index]);
            if !is_crowded || state.is_needed() {
                (entry.state, self.states) = (Some(state), self.states + 1);
            } else {
                self.unkept_begins = self.unkept_begins.plus(time.entries);
                *spare.insert(state).as_mut() = RegionState::default();
            }
        }
        if is_crowded {
            segment.release_regions();
        }
        self.unplaced = self.unplaced.max(unplaced);
        rows.sort_by_key(|&(opened, _)| opened);
        self.open = rows.iter().map(|&(_, row)| row).filter(|(_, time)| is_crowded && time.open).collect();
        rows.into_iter().map(|(_, row)| row).collect()
    }

    /// Stands in for [`Self::read`] where the segment cannot be read. Gives the begins that the sums then lack.
    pub fn repeat(&mut self, process: ProcessName, last: bool, regions: &mut Regions) -> u64 {
        if let Some(report) = self.take_turn(last, regions) {
            for entry in self.entries.iter_mut().flatten() {
                if let (Some(index), Some(state)) = (entry.index, &mut entry.state) {
                    state.report(process, report, &mut regions.ledgers[usize::from(index)]);
                }
            }
        }
        self.unkept_begins
    }

    pub fn add_drops(&self, drops: &mut Drops) {
        drops.add(Dropped::RegionIntervals, self.skipped);
        drops.add(Dropped::RegionDevices, self.unplaced);
        drops.add(Dropped::Regions, self.dropped_begins);
    }

    fn entry(&mut self, tag: Tag, device: DeviceIndex) -> Option<&mut DeviceCursor> {
        (self.work.len() < MAX_SET_ENTRIES || self.work.contains_key(&tag))
            .then(|| &mut self.work.entry(tag).or_insert_with(|| (device, DeviceCursor::default())).1)
    }
}

/// The job's indices of a set's regions.
fn indices(entries: &[Option<RegionEntry>], segment: &Segment, tag: Tag) -> impl Iterator<Item = usize> {
    segment.set_members(tag.0).filter_map(|position| entries.get(position)?.as_ref()?.index).map(usize::from)
}
