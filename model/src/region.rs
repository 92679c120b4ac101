//! One region's cumulative sums, over all of a job's processes.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::occupancy::{MAX_INTERVALS, Occupancy};
use crate::timeline::PastTimes;
use crate::{
    Additive, Busy, DeviceCounts, DeviceIndex, DeviceSums, DeviceTime, Interval, Lanes, Nanos, ProcessName,
    Spread, Sums, UnreportedWork, Work,
};

/// The intervals that all of a job's regions keep between two updates.
const MAX_SHARED_INTERVALS: usize = 1 << 18;

/// What one process has done in a region so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RegionTime {
    /// How often the process has entered.
    pub entries: u64,
    /// Whether the process is inside now.
    pub open: bool,
    /// The process's lanes over the time that it has spent inside.
    pub lanes: Lanes,
    /// Whether the process is an MPI rank.
    pub rank: bool,
}

impl RegionTime {
    /// The time that the process has spent inside.
    pub fn elapsed(&self) -> Duration {
        self.lanes.main.span
    }
}

/// The time of any number of processes in a region, and the work that they launched.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RegionSums {
    /// How often the processes have entered.
    pub entries: u64,
    /// Whether any process is inside now.
    pub open: bool,
    /// The number of processes.
    pub processes: u64,
    /// How many of them are MPI ranks.
    pub ranks: u64,
    /// `elapsed` is the longest time of any process. The devices share one span, which is longer where work outlasted that.
    pub sums: Sums,
    /// Which of the job's devices each of `sums.devices` is.
    pub devices: Vec<DeviceIndex>,
    /// How the processes' times inside differ. It covers fewer than `processes` if an earlier release summed some.
    #[serde(default)]
    pub spread: Option<Spread>,
}

impl RegionSums {
    fn add(&mut self, process: ProcessName, time: &RegionTime) {
        let own = Spread::of(process, time.elapsed());
        self.spread = Some(self.spread.map_or(own, |others| others.merge(own)));
        self.entries = self.entries.plus(time.entries);
        self.open |= time.open;
        self.processes += 1;
        self.sums.elapsed = self.sums.elapsed.max(time.elapsed());
        self.sums.host = self.sums.host.plus(time.lanes.host);
        if time.rank {
            self.ranks += 1;
            self.sums.mpi.add(time.lanes.main);
        }
    }
}

#[derive(Debug, Default, Serialize, Deserialize)]
struct RegionDevice {
    occupancy: Occupancy,
    /// `None` until a process traces the device.
    counts: Option<DeviceCounts>,
    /// The end of the last interval.
    latest: Nanos,
    /// Since the last update: from when intervals are pending, and the largest uncertain time of any process.
    #[serde(rename = "awaited")]
    pending: Option<(Nanos, Duration)>,
    /// The largest uncertain time from any process's lost work.
    lost: Duration,
}

impl RegionDevice {
    fn update(&mut self, now: Nanos, limit: usize) -> DeviceSums {
        let (complete, pending) = self.pending.take().unwrap_or((Nanos::NEVER, Duration::ZERO));
        let all = Interval { start: Nanos(0), end: self.latest.max(now) };
        let mut no_timeline = PastTimes { points: &mut Default::default(), device: 0 };
        let time = self.occupancy.update(now, all, complete, limit, &mut no_timeline);
        // The sweep also measures the time between entries, which is not the region's.
        let incomplete = pending.plus(self.lost).max(time.busy_while_incomplete.total());
        DeviceSums { time: self.counts.map(|_| DeviceTime { incomplete, ..time }), counts: self.counts }
    }
}

/// Takes the reports on one region in any order, and sums them at each [`RegionLedger::update`].
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct RegionLedger {
    ended: RegionSums,
    /// Those and the running processes that have reported since the last update, once any has.
    #[serde(skip)]
    reported: Option<Box<RegionSums>>,
    devices: BTreeMap<usize, RegionDevice>,
}

impl RegionLedger {
    /// Takes, for the next update, the time of a running process.
    pub fn add_running(&mut self, process: ProcessName, time: &RegionTime) {
        self.reported.get_or_insert_with(|| Box::new(self.ended.clone())).add(process, time);
    }

    /// Forgets what the running processes have reported since the last update.
    pub fn forget_running(&mut self) {
        self.reported = None;
        self.devices.values_mut().for_each(|device| device.pending = None);
    }

    /// Takes the final time of a process. If it `has_reported` since the last update, the next still has that report.
    pub fn retire(&mut self, process: ProcessName, time: &RegionTime, has_reported: bool) {
        let sums =
            self.reported.as_deref_mut().filter(|_| !has_reported).into_iter().chain([&mut self.ended]);
        sums.for_each(|sums| sums.add(process, &RegionTime { open: false, ..*time }));
    }

    /// Counts the device for the region, and adds to its counts. `None` is from a process that does not trace it.
    pub fn count(&mut self, device: DeviceIndex, more: Option<DeviceCounts>) {
        let counts = &mut self.device(device).counts;
        *counts = counts.plus(more);
    }

    /// Adds an interval of work that was launched in the region, whenever it ran.
    pub fn record(&mut self, device: DeviceIndex, work: Work, interval: Interval) {
        let device = self.device(device);
        device.latest = device.latest.max(interval.end);
        device.occupancy.add(work, interval);
    }

    /// Adds the summed durations of intervals that were lost.
    pub fn estimate(&mut self, device: DeviceIndex, busy: Busy) {
        self.device(device).occupancy.add_estimate(busy);
    }

    /// Says, for the next update, that a running process may still report work.
    pub fn expect(&mut self, device: DeviceIndex, work: UnreportedWork) {
        let pending = &mut self.device(device).pending;
        let (from, uncertain) = pending.unwrap_or((Nanos::NEVER, Duration::ZERO));
        *pending = Some((from.min(work.during.start), uncertain.max(work.uncertain)));
    }

    /// Says that work will never be reported. `work.uncertain` covers all of this process's lost work.
    pub fn lose(&mut self, device: DeviceIndex, work: UnreportedWork) {
        let device = self.device(device);
        device.occupancy.add(Work::Unknown, work.during);
        device.lost = device.lost.max(work.uncertain);
    }

    /// Whether the device counts for the region.
    pub fn has(&self, device: DeviceIndex) -> bool {
        self.devices.contains_key(&device.0)
    }

    /// The intervals that the region keeps.
    pub fn interval_count(&self) -> usize {
        self.devices.values().map(|device| device.occupancy.interval_count()).sum()
    }

    /// The intervals of one kind that each device of each region may keep, so that all of them
    /// together stay within one bound.
    pub fn room<'a>(regions: impl IntoIterator<Item = &'a Self>) -> usize {
        let devices = regions.into_iter().flat_map(|region| region.devices.values());
        let counts = devices.map(|device| device.occupancy.interval_count()).filter(|&count| count > 0);
        let (holders, all) = counts.fold((0, 0), |(holders, all), count| (holders + 1, all + count));
        if all <= MAX_SHARED_INTERVALS { MAX_INTERVALS } else { (MAX_SHARED_INTERVALS / 4 / holders).max(1) }
    }

    /// The sums at `now`. No estimate passes `job_span`, and `limit` is from [`Self::room`].
    pub fn update(&mut self, now: Nanos, job_span: Duration, limit: usize) -> RegionSums {
        let mut region = self.reported.take().map_or_else(|| self.ended.clone(), |sums| *sums);
        region.devices = self.devices.keys().copied().map(DeviceIndex).collect();
        let sums = &mut region.sums;
        sums.devices = self.devices.values_mut().map(|device| device.update(now, limit)).collect();
        let busiest = sums.devices.iter().filter_map(|device| Some(device.time?.busy.total())).max();
        let span = sums.elapsed.max(busiest.unwrap_or_default().min(job_span));
        for device in &mut sums.devices {
            device.time = device.time.map(|time| time.within(span));
        }
        region
    }

    /// Frees the intervals of a job whose processes have all ended, after its last update.
    pub fn release(&mut self) {
        for device in self.devices.values_mut() {
            device.occupancy.release(Interval { start: Nanos(0), end: device.latest });
        }
    }

    fn device(&mut self, index: DeviceIndex) -> &mut RegionDevice {
        self.devices.entry(index.0).or_default()
    }
}
