//! Carries a segment's regions, and the device work launched in them, into its job's ledgers.

use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, HashMap};

use gputally_abi::layout::{Part, SET_WORK};
use gputally_abi::read::DeviceCopy;
use gputally_model::report::{Dropped, Drops};
use gputally_model::{
    Additive, Busy, DeviceCounts, DeviceIndex, DeviceProgress, Interval, PendingRegionWork, RegionTime,
    UnreportedWork, Work,
};

use super::regions::Regions;
use crate::segments::{Entry, Host, Segment, Visits, region_name};

/// An entry of the region table.
#[derive(Serialize, Deserialize)]
struct Mark {
    /// Its place in the job, if there was room.
    index: Option<usize>,
    visits: Visits,
    /// By the job's index of the device.
    arrears: BTreeMap<usize, PendingRegionWork>,
    /// What was unreported at the last reading.
    awaited: Vec<(DeviceIndex, UnreportedWork)>,
}

/// A set of regions, and a position in the device table.
pub(super) type Tag = (usize, usize);

/// One process's region table and sets.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Marks {
    marks: Vec<Option<Mark>>,
    #[serde(with = "super::archive::pairs")]
    work: HashMap<Tag, (DeviceIndex, Entry)>,
    /// Intervals that the job had no time to add to its regions.
    skipped: u64,
    /// Pairs of a region and a device for which the job had no room.
    unplaced: u64,
}

impl Marks {
    /// Finds the regions that are new. Any set that was seen before this call holds no others.
    pub fn find(&mut self, segment: &Segment, regions: &mut Regions) {
        let fixed = segment.fixed();
        self.marks.resize_with(self.marks.len().max(fixed.header.used(Part::Regions)), || None);
        for position in 0..self.marks.len() {
            if self.marks[position].is_none()
                && let Some(copy) = fixed.regions[position].copy()
            {
                let index = regions.index(&region_name(copy.name.bytes()));
                // The shim enters a name once. A second entry would count the process twice.
                let index = index.filter(|_| self.marks.iter().flatten().all(|mark| mark.index != index));
                self.marks[position] = Some(Mark {
                    index,
                    visits: Visits::default(),
                    arrears: BTreeMap::new(),
                    awaited: Vec::new(),
                });
            }
        }
    }

    pub fn is_empty(&self) -> bool {
        self.marks.is_empty()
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
        for position in members(segment, tag) {
            regions.for_counts.spend();
            if let Some(Some(Mark { index: Some(index), arrears, .. })) = self.marks.get_mut(position)
                && let Some(ledger) = regions.on(*index, device)
            {
                ledger.count(device, Some(more));
                if more.untimed > 0 {
                    let work = UnreportedWork { during: recent, doubt: recent.length() };
                    ledger.lose(device, arrears.entry(device.0).or_default().mark_lost(work));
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
        for index in indices(&self.marks, segment, tag) {
            regions.for_intervals.spend();
            regions.on(index, device).into_iter().for_each(|ledger| ledger.record(device, work, interval));
        }
    }

    /// Adds the durations of intervals that were `missed` or skipped, once the ring is read to its end.
    pub fn estimate(&mut self, segment: &Segment, missed: bool, regions: &mut Regions) {
        for (&tag, (device, entry)) in self.work.iter_mut().filter(|_| missed || self.skipped > 0) {
            let lost = entry.take_lost();
            for index in indices(&self.marks, segment, tag).take_while(|_| lost != Busy::default()) {
                regions.on(index, *device).into_iter().for_each(|ledger| ledger.estimate(*device, lost));
            }
        }
    }

    /// Reads the stays, after the ring, and gives them to the job: for good, if this is the `last` time.
    /// Each of the process's `devices` comes with counts of nothing, if it is traced.
    pub fn read(
        &mut self,
        segment: &Segment,
        host: &Host,
        devices: &[(DeviceIndex, Option<DeviceCounts>, DeviceProgress)],
        last: bool,
        regions: &mut Regions,
    ) -> Vec<(usize, RegionTime)> {
        let mut stays = Vec::new();
        let mut unplaced = 0;
        for (mark, entry) in self.marks.iter_mut().zip(&segment.fixed().regions) {
            let Some(Mark { index, visits, arrears, awaited }) = mark else { continue };
            awaited.clear();
            entry.copy().inspect(|copy| visits.read(copy, host));
            let Some(index) = *index else { continue };
            let stay = RegionTime { open: visits.stay.open && !last, ..visits.stay };
            stays.push((index, stay));
            for &(device, nothing, progress) in devices {
                let Some(ledger) = regions.on(index, device) else {
                    unplaced += 1;
                    continue;
                };
                ledger.count(device, nothing);
                let arrears = arrears.entry(device.0).or_default();
                let work = arrears.update(stay.elapsed(), visits.last_inside, progress, host.until);
                awaited.extend(work.map(|work| (device, work)));
            }
        }
        self.unplaced = self.unplaced.max(unplaced);
        self.report(last, regions);
        stays
    }

    /// Gives the job what the latest reading found: for good, if this is the `last` time.
    pub fn report(&mut self, last: bool, regions: &mut Regions) {
        for Mark { index, visits, arrears, awaited } in self.marks.iter_mut().flatten() {
            let Some(ledger) = index.map(|index| &mut regions.ledgers[index]) else { continue };
            if last {
                ledger.retire(visits.stay);
                for &(device, work) in &*awaited {
                    ledger.lose(device, arrears.entry(device.0).or_default().mark_lost(work));
                }
            } else {
                ledger.add_running(visits.stay);
                awaited.iter().for_each(|&(device, work)| ledger.expect(device, work));
            }
        }
    }

    pub fn add_drops(&self, drops: &mut Drops) {
        let mut add = |what: Dropped, count: u64| drops.0[what as usize] = drops.get(what).plus(count);
        add(Dropped::RegionIntervals, self.skipped);
        add(Dropped::RegionDevices, self.unplaced);
        for mark in self.marks.iter().flatten().filter(|mark| mark.index.is_none()) {
            add(Dropped::Regions, mark.visits.stay.entries);
        }
    }

    fn entry(&mut self, tag: Tag, device: DeviceIndex) -> Option<&mut Entry> {
        (self.work.len() < SET_WORK || self.work.contains_key(&tag))
            .then(|| &mut self.work.entry(tag).or_insert_with(|| (device, Entry::default())).1)
    }
}

/// The positions in the region table of a set's regions.
fn members(segment: &Segment, (set, _): Tag) -> impl Iterator<Item = usize> {
    segment.fixed().region_sets.get(set).into_iter().flat_map(|set| set.copy().members())
}

/// The job's indices of a set's regions.
fn indices(marks: &[Option<Mark>], segment: &Segment, tag: Tag) -> impl Iterator<Item = usize> {
    members(segment, tag).filter_map(|position| marks.get(position)?.as_ref()?.index)
}
