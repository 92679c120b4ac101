//! One job's cumulative sums.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::occupancy::{MAX_INTERVALS, Occupancy};
use crate::timeline::{CompactHostSums, EndedRank, PastTimes, ProcessNumber, TimelinePoint};
use crate::{
    Additive, Busy, DeviceCounts, DeviceSums, HostSums, Interval, Lanes, MpiSums, Nanos, Samples, Timeline,
    Work,
};

/// Ended ranks that windows can still tell apart. Older ones stay in every sum.
const MAX_ENDED_RANKS: usize = 1024;

/// A device's place in a ledger, and in the `devices` of its [`Sums`](crate::Sums).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DeviceIndex(pub usize);

/// A process's host time so far.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct ProcessTime {
    /// The process's number in its job.
    #[serde(rename = "serial")]
    pub number: ProcessNumber,
    /// The process's measured span.
    pub span: Interval,
    /// The process's lanes over that span.
    pub lanes: Lanes,
    /// Whether the process is an MPI rank.
    pub rank: bool,
}

#[derive(Debug, Default, Serialize, Deserialize)]
struct DeviceLedger {
    occupancy: Occupancy,
    /// `None` until a process traces the device.
    counts: Option<DeviceCounts>,
    samples: Samples,
    /// The job holds the device and has never used it, so its time is known without a trace.
    #[serde(default, rename = "spare")]
    unused: bool,
    /// The earliest point from which any process may still report intervals. Reset at each update.
    complete: Nanos,
}

/// Takes a job's reports in any order, and turns them into a [`Timeline`] at each [`Ledger::update`].
/// All times are given on the node's clock, and kept on the job's.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Ledger {
    /// The timeline is stored with the job's figures, and comes back through [`Ledger::resume`].
    #[serde(skip)]
    timeline: Timeline,
    devices: Vec<DeviceLedger>,
    /// The hull of ended processes' spans and of all device work.
    fixed_span: Option<Interval>,
    ended_host: HostSums,
    ended_mpi: MpiSums,
    /// The time without a daemon, if the job was suspended when that began.
    #[serde(skip)]
    unwatched: Interval,
}

impl Ledger {
    /// Keeps the whole timeline about as fine as its end, at up to three times the memory.
    pub fn keep_full_resolution(&mut self) {
        self.timeline.full_resolution = true;
    }

    /// The intervals that the devices keep.
    pub fn interval_count(&self) -> usize {
        self.devices.iter().map(|device| device.occupancy.interval_count()).sum()
    }

    /// Stops the job's clock, unless it is stopped. Nothing counts until [`Ledger::end_suspension`].
    pub fn suspend(&mut self, at: Nanos) {
        self.timeline.clock.stop(at);
    }

    /// Lets the job's clock go on.
    pub fn end_suspension(&mut self, at: Nanos) {
        self.timeline.clock.start(at);
        self.record_unwatched();
    }

    /// Whether the job's clock is stopped.
    pub fn is_suspended(&self) -> bool {
        self.timeline.clock.is_stopped()
    }

    /// A point of the node's time on the job's clock.
    pub fn job_time(&self, at: Nanos) -> Nanos {
        self.timeline.clock.point(at)
    }

    /// Counts one more device for the job. Its work is unknown until [`Ledger::count`] is called.
    pub fn add_device(&mut self) -> DeviceIndex {
        self.devices.push(DeviceLedger { complete: Nanos::NEVER, ..DeviceLedger::default() });
        DeviceIndex(self.devices.len() - 1)
    }

    /// Says whether the job holds the device and has never used it. Its time is then idle, unless
    /// [`Work::Unknown`] is recorded.
    pub fn set_unused(&mut self, device: DeviceIndex, unused: bool) {
        self.devices[device.0].unused = unused;
    }

    /// Adds to a device's counts, and so marks it as traced.
    pub fn count(&mut self, device: DeviceIndex, more: DeviceCounts) {
        let counts = &mut self.devices[device.0].counts;
        *counts = counts.plus(Some(more));
    }

    /// Adds to what the driver has said of a device.
    pub fn sample(&mut self, device: DeviceIndex, more: Samples) {
        let samples = &mut self.devices[device.0].samples;
        *samples = samples.plus(more);
    }

    /// Adds an interval. Work outside the processes' spans widens the job's.
    pub fn record(&mut self, device: DeviceIndex, work: Work, interval: Interval) {
        let interval = self.timeline.clock.interval(interval);
        if work != Work::Unknown && interval.start < interval.end {
            self.widen(interval);
        }
        self.devices[device.0].occupancy.add(work, interval);
    }

    /// Adds the summed durations of intervals that were lost.
    pub fn estimate(&mut self, device: DeviceIndex, busy: Busy) {
        self.devices[device.0].occupancy.add_estimate(busy);
    }

    /// Says, for the next update, that a process may still report intervals from `point` on.
    pub fn expect_from(&mut self, device: DeviceIndex, point: Nanos) {
        let (point, complete) = (self.job_time(point), &mut self.devices[device.0].complete);
        *complete = point.min(*complete);
    }

    /// Takes the final host time of a process, which later updates must leave out.
    pub fn retire(&mut self, now: Nanos, process: &ProcessTime) {
        let now = self.job_time(now);
        self.widen(self.timeline.clock.interval(process.span));
        self.ended_host = self.ended_host.plus(process.lanes.host);
        if process.rank {
            self.ended_mpi.add(process.lanes.main);
            let ranks = Arc::make_mut(&mut self.timeline.ended_ranks);
            ranks.push(EndedRank { number: process.number, seen_at: now, sums: process.lanes.main });
            if ranks.len() > MAX_ENDED_RANKS {
                ranks.drain(..MAX_ENDED_RANKS / 4);
            }
        }
    }

    /// Brings the timeline up to `now`, with the processes that are running.
    pub fn update(&mut self, now: Nanos, running: impl IntoIterator<Item = ProcessTime>) -> &Timeline {
        self.timeline.suspended = now.since(self.job_time(now));
        let (now, mut span) = (self.job_time(now), self.fixed_span);
        let mut latest =
            TimelinePoint { at: now, host: self.ended_host, mpi: self.ended_mpi, ..TimelinePoint::default() };
        for process in running {
            let own = self.timeline.clock.interval(process.span);
            span = Some(own.hull(span.unwrap_or(own)));
            latest.host = latest.host.plus(process.lanes.host);
            latest.processes.push((process.number, CompactHostSums::of(&process.lanes.host)));
            if process.rank {
                latest.mpi.add(process.lanes.main);
                latest.ranks.push((process.number, process.lanes.main));
            }
        }
        latest.ranks.sort_by_key(|rank| rank.0);
        latest.processes.sort_by_key(|process| process.0);
        for (index, device) in self.devices.iter_mut().enumerate() {
            let complete = std::mem::replace(&mut device.complete, Nanos::NEVER);
            let mut past = PastTimes { points: &mut self.timeline.past, device: index };
            let time =
                device.occupancy.update(now, span.unwrap_or_default(), complete, MAX_INTERVALS, &mut past);
            let time = (device.unused || device.counts.is_some()).then_some(time);
            latest.devices.push(DeviceSums { time, counts: device.counts });
            latest.samples.push(device.samples);
        }
        self.timeline.span = span;
        self.timeline.push(latest);
        &self.timeline
    }

    /// Continues from the last update's timeline. Any device may have done work in `unwatched` that is never reported.
    pub fn resume(&mut self, timeline: Timeline, unwatched: Interval) {
        (self.timeline, self.unwatched) = (timeline, unwatched);
        if !self.is_suspended() {
            self.record_unwatched();
        }
    }

    fn record_unwatched(&mut self) {
        let unwatched = self.timeline.clock.interval(std::mem::take(&mut self.unwatched));
        self.devices.iter_mut().for_each(|device| device.occupancy.add(Work::Unknown, unwatched));
    }

    /// Frees the intervals of a job whose processes have all ended, after its last update.
    pub fn release(&mut self) {
        let span = self.timeline.span.unwrap_or_default();
        self.devices.iter_mut().for_each(|device| device.occupancy.release(span));
    }

    /// Whether incomplete time of the device was folded to bound memory, and so stays incomplete.
    pub fn was_forced(&self, device: DeviceIndex) -> bool {
        self.devices[device.0].occupancy.forced
    }

    fn widen(&mut self, interval: Interval) {
        self.fixed_span = Some(interval.hull(self.fixed_span.unwrap_or(interval)));
    }
}
