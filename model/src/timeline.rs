//! A job's cumulative sums through time. A window is the difference of two of them.

use std::sync::Arc;
use std::time::Duration;

use crate::occupancy::Past;
use crate::{Additive, DeviceSums, DeviceTime, HostSums, Interval, MpiSums, Nanos, RankSums, Serial, Sums};

/// The least time between two checkpoints.
const STEP: Duration = Duration::from_secs(1);
/// Checkpoints are at most this fraction of their age apart, so a month takes about 150.
const DETAIL: u32 = 8;

/// The sums from the job's start up to a point.
#[derive(Clone, Debug, Default)]
pub(crate) struct Checkpoint {
    pub at: Nanos,
    pub host: HostSums,
    pub mpi: MpiSums,
    /// The ranks that were running, by serial.
    pub ranks: Vec<(Serial, RankSums)>,
    pub devices: Vec<DeviceSums>,
}

/// A rank that has ended.
#[derive(Clone, Copy, Debug)]
pub(crate) struct EndedRank {
    pub serial: Serial,
    pub seen_at: Nanos,
    pub sums: RankSums,
}

/// A bounded series of cumulative sums that coarsens with age. A clone shares most of its memory.
#[derive(Clone, Debug, Default)]
pub struct Timeline {
    pub(crate) span: Option<Interval>,
    pub(crate) past: Arc<Vec<Arc<Checkpoint>>>,
    pub(crate) latest: Arc<Checkpoint>,
    pub(crate) ended_ranks: Arc<Vec<EndedRank>>,
}

impl Timeline {
    /// From the first measured moment to the last, if there is one.
    pub fn span(&self) -> Option<Interval> {
        self.span
    }

    /// The points at which a window can start exactly, oldest first.
    pub fn checkpoints(&self) -> impl ExactSizeIterator<Item = Nanos> {
        self.past.iter().map(|checkpoint| checkpoint.at)
    }

    /// The sums over the whole span.
    pub fn whole(&self) -> Sums {
        self.difference(&Checkpoint::default(), self.latest.mpi.best_rank)
    }

    /// The sums over about the last `length` of the span. `elapsed` gives the true length, since
    /// the window starts at the nearest checkpoint.
    pub fn last(&self, length: Duration) -> Sums {
        let span = self.span.unwrap_or_default();
        let wanted = span.end.before(length);
        let distance = |at: Nanos| at.0.abs_diff(wanted.0);
        // The newest sums may be a checkpoint too, from which nothing has been measured.
        let earlier = self.past.iter().filter(|from| from.at < span.end.min(self.latest.at));
        let nearest = earlier.min_by_key(|from| distance(from.at));
        let Some(from) =
            nearest.filter(|from| from.at > span.start && distance(from.at) < distance(span.start))
        else {
            return self.whole();
        };
        let ended = self.ended_ranks.iter().filter(|rank| rank.seen_at > from.at);
        let ranks = self.latest.ranks.iter().copied().chain(ended.map(|rank| (rank.serial, rank.sums)));
        let shares = ranks.filter_map(|(serial, sums)| {
            let earlier = from.ranks.binary_search_by_key(&serial, |rank| rank.0);
            earlier.map_or(sums, |index| sums.since(from.ranks[index].1)).outside_mpi()
        });
        self.difference(from, shares.fold(0.0, f64::max))
    }

    fn difference(&self, from: &Checkpoint, best_rank: f64) -> Sums {
        let (span, to) = (self.span.unwrap_or_default(), &self.latest);
        let elapsed = span.end.since(span.start.max(from.at));
        let devices = to.devices.iter().enumerate().map(|(index, device)| {
            let sums = device.minus(from.devices.get(index).copied().unwrap_or_default());
            DeviceSums { time: sums.time.map(|time| time.within(elapsed)), ..sums }
        });
        let (weight, outside) =
            (to.mpi.weight.minus(from.mpi.weight), to.mpi.outside.minus(from.mpi.outside));
        Sums {
            elapsed,
            host: to.host.minus(from.host),
            mpi: MpiSums { weight, outside, best_rank, best_node: None },
            devices: devices.collect(),
            held: None,
        }
    }

    pub(crate) fn push(&mut self, latest: Checkpoint) {
        let now = latest.at;
        self.latest = Arc::new(latest);
        if self.past.last().is_some_and(|last| now.since(last.at) < STEP) {
            return;
        }
        let past = Arc::make_mut(&mut self.past);
        past.push(Arc::clone(&self.latest));
        for index in (1..past.len() - 1).rev() {
            if past[index + 1].at.since(past[index - 1].at) <= now.since(past[index + 1].at) / DETAIL {
                past.remove(index);
            }
        }
    }
}

/// One device's column of a timeline's checkpoints.
pub(crate) struct Column<'a> {
    pub past: &'a mut Arc<Vec<Arc<Checkpoint>>>,
    pub device: usize,
}

impl Past for Column<'_> {
    fn len(&self) -> usize {
        self.past.len()
    }

    fn first_after(&self, point: Nanos) -> usize {
        self.past.partition_point(|checkpoint| checkpoint.at <= point)
    }

    fn at(&self, index: usize) -> Nanos {
        self.past[index].at
    }

    fn get(&self, index: usize) -> DeviceTime {
        self.past[index].devices.get(self.device).and_then(|sums| sums.time).unwrap_or_default()
    }

    fn set(&mut self, index: usize, time: DeviceTime) {
        if self.get(index) != time {
            let devices = &mut Arc::make_mut(&mut Arc::make_mut(self.past)[index]).devices;
            devices.resize(devices.len().max(self.device + 1), DeviceSums::default());
            devices[self.device].time = Some(time);
        }
    }
}
