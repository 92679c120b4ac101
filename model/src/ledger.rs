//! One job's running account.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::occupancy::{MOST_INTERVALS, Occupancy};
use crate::timeline::{Column, CompactHostSums, EndedRank, TimelinePoint};
use crate::{
    Additive, Busy, DeviceCounts, DeviceSums, HostSums, Interval, Lanes, MpiSums, Nanos, Samples, Timeline,
    Work,
};

/// Ended ranks that windows can still tell apart. Older ones stay in every sum.
const ENDED_RANKS: usize = 1024;

/// Tells a job's processes apart, where a PID may come again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ProcessNumber(pub u64);

/// A device's place in a ledger, and in the `devices` of its [`Sums`](crate::Sums).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DeviceIndex(pub usize);

/// A process's host time so far.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct ProcessTime {
    /// Which process it is.
    pub serial: ProcessNumber,
    /// Its measured span.
    pub span: Interval,
    /// Its lanes over that span.
    pub lanes: Lanes,
    /// Whether it is an MPI rank.
    pub rank: bool,
}

#[derive(Debug, Serialize, Deserialize)]
struct Device {
    occupancy: Occupancy,
    /// `None` until a process traces the device.
    counts: Option<DeviceCounts>,
    samples: Samples,
    /// The job holds it and has never used it, so its time is known without a trace.
    #[serde(default)]
    spare: bool,
    /// The least that a process has promised since the last update.
    complete: Nanos,
}

/// Takes a job's reports in any order, and turns them into a [`Timeline`] at each [`Ledger::update`].
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Ledger {
    /// It is stored with the job's figures, and comes back through [`Ledger::resume`].
    #[serde(skip)]
    timeline: Timeline,
    devices: Vec<Device>,
    /// The hull of ended processes' spans and of all device work.
    fixed_span: Option<Interval>,
    ended_host: HostSums,
    ended_mpi: MpiSums,
}

impl Ledger {
    /// Keeps the whole timeline about as fine as its end, at up to three times the memory.
    pub fn keep_full_resolution(&mut self) {
        self.timeline.is_fine = true;
    }

    /// Counts one more device for the job. Its work is unknown until [`Ledger::count`] is called.
    pub fn add_device(&mut self) -> DeviceIndex {
        self.devices.push(Device {
            occupancy: Occupancy::default(),
            counts: None,
            samples: Samples::default(),
            spare: false,
            complete: Nanos::NEVER,
        });
        DeviceIndex(self.devices.len() - 1)
    }

    /// Says whether the job holds the device and has never used it. Its time is then idle, unless
    /// [`Work::Unknown`] is recorded.
    pub fn set_unused(&mut self, device: DeviceIndex, spare: bool) {
        self.devices[device.0].spare = spare;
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
        let complete = &mut self.devices[device.0].complete;
        *complete = point.min(*complete);
    }

    /// Takes the final host time of a process, which later updates must leave out.
    pub fn retire(&mut self, now: Nanos, member: &ProcessTime) {
        self.widen(member.span);
        self.ended_host = self.ended_host.plus(member.lanes.host);
        if member.rank {
            self.ended_mpi.add(member.lanes.main);
            let ranks = Arc::make_mut(&mut self.timeline.ended_ranks);
            ranks.push(EndedRank { serial: member.serial, seen_at: now, sums: member.lanes.main });
            if ranks.len() > ENDED_RANKS {
                ranks.drain(..ENDED_RANKS / 4);
            }
        }
    }

    /// Brings the timeline up to `now`, with the processes that are running.
    pub fn update(&mut self, now: Nanos, running: impl IntoIterator<Item = ProcessTime>) -> &Timeline {
        let mut span = self.fixed_span;
        let mut latest =
            TimelinePoint { at: now, host: self.ended_host, mpi: self.ended_mpi, ..TimelinePoint::default() };
        for member in running {
            span = Some(member.span.hull(span.unwrap_or(member.span)));
            latest.host = latest.host.plus(member.lanes.host);
            latest.processes.push((member.serial, CompactHostSums::of(&member.lanes.host)));
            if member.rank {
                latest.mpi.add(member.lanes.main);
                latest.ranks.push((member.serial, member.lanes.main));
            }
        }
        latest.ranks.sort_by_key(|rank| rank.0);
        latest.processes.sort_by_key(|process| process.0);
        for (index, device) in self.devices.iter_mut().enumerate() {
            let complete = std::mem::replace(&mut device.complete, Nanos::NEVER);
            let mut past = Column { past: &mut self.timeline.past, device: index };
            let time =
                device.occupancy.update(now, span.unwrap_or_default(), complete, MOST_INTERVALS, &mut past);
            let time = (device.spare || device.counts.is_some()).then_some(time);
            latest.devices.push(DeviceSums { time, counts: device.counts });
            latest.samples.push(device.samples);
        }
        self.timeline.span = span;
        self.timeline.push(latest);
        &self.timeline
    }

    /// Goes on from the last update's timeline. Any device may have done work in `unwatched` that is never reported.
    pub fn resume(&mut self, timeline: Timeline, unwatched: Interval) {
        self.timeline = timeline;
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
