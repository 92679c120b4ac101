//! A job's cumulative sums through time. A window is the difference of two of them.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::suspension::JobClock;
use crate::{
    Additive, DeviceSums, DeviceTime, HostStates, HostSums, Interval, MpiSums, Nanos, RankSums, Samples, Sums,
};

/// The least time between two points.
const MIN_STEP: Duration = Duration::from_secs(1);
/// Points are at most their age over this apart, so a month takes about 150.
const AGE_DIVISOR: u32 = 8;
/// At full resolution, points are also at most the job's length over this apart, which takes up to 150 more.
const LENGTH_DIVISOR: u32 = 80;

/// Tells a job's processes apart, where a PID may be reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ProcessNumber(pub u64);

/// The sums from the job's start up to a point.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct TimelinePoint {
    pub at: Nanos,
    pub host: HostSums,
    pub mpi: MpiSums,
    /// The ranks that were running, by number.
    pub ranks: Vec<(ProcessNumber, RankSums)>,
    /// All the processes that were running, by number.
    #[serde(default)]
    pub processes: Vec<(ProcessNumber, CompactHostSums)>,
    pub devices: Vec<DeviceSums>,
    pub samples: Vec<Samples>,
}

/// A process's [`HostSums`] in little memory, as nanoseconds: useful, MPI, GPU runtime, OpenMP and uncertain.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct CompactHostSums([u64; 5]);

impl CompactHostSums {
    pub fn of(host: &HostSums) -> Self {
        let HostStates { useful, gpu_runtime, openmp, mpi } = host.states();
        let parts = [useful, mpi, gpu_runtime, openmp, host.uncertain];
        Self(parts.map(|time| time.as_nanos().try_into().unwrap_or(u64::MAX)))
    }
}

/// A rank that has ended.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct EndedRank {
    #[serde(rename = "serial")]
    pub number: ProcessNumber,
    pub seen_at: Nanos,
    pub sums: RankSums,
}

/// A job's figures between two points of its timeline.
#[derive(Clone, Debug)]
pub struct Window {
    /// How long before the timeline's last update the window begins, with the time suspended since.
    pub age: Duration,
    /// The window's length. `sums.elapsed` is the part of it that was measured from inside.
    pub length: Duration,
    /// What was measured from inside.
    pub sums: Sums,
    /// What the driver said. The samples match the `devices` of `sums`, one for one.
    pub samples: Vec<Samples>,
    /// The rank that spent the largest share of the window outside MPI.
    pub straggler: Option<ProcessNumber>,
}

/// A bounded series of cumulative sums that coarsens with age. A clone shares most of its memory.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Timeline {
    pub(crate) span: Option<Interval>,
    pub(crate) past: Arc<Vec<Arc<TimelinePoint>>>,
    pub(crate) latest: Arc<TimelinePoint>,
    pub(crate) ended_ranks: Arc<Vec<EndedRank>>,
    /// The clock of all the timeline's points, which leaves out the time for which the job was suspended.
    #[serde(default)]
    pub(crate) clock: JobClock,
    /// The time for which the job had been suspended at the last update.
    #[serde(default)]
    pub(crate) suspended: Duration,
    /// Whether old points stay dense enough for a chart.
    #[serde(skip)]
    pub(crate) full_resolution: bool,
}

impl Timeline {
    /// From the first measured moment to the last, if there is one. A suspension puts the job's clock behind the node's.
    pub fn span(&self) -> Option<Interval> {
        self.span
    }

    /// The time for which the job has been suspended, which is in none of the sums.
    pub fn suspended(&self) -> Duration {
        self.suspended
    }

    /// Whether the job was suspended at the last update.
    pub fn is_suspended(&self) -> bool {
        self.clock.is_stopped()
    }

    /// The points at which a window can start exactly, oldest first.
    pub fn points(&self) -> impl ExactSizeIterator<Item = Nanos> {
        self.past.iter().map(|point| point.at)
    }

    /// The sums over the whole span.
    pub fn whole(&self) -> Sums {
        self.difference(None, &self.latest)
    }

    /// What the driver said of each device over the whole job.
    pub fn samples(&self) -> &[Samples] {
        &self.latest.samples
    }

    /// About the last `length` of a job: up to now if it is `running`, else up to the end of its span.
    pub fn window(&self, length: Duration, running: bool) -> Window {
        let end = self.span.filter(|_| !running).map_or(self.latest.at, |span| span.end);
        let distance = |at: Nanos| at.0.abs_diff(end.before(length).0);
        // The newest sums may be a point too, from which nothing has been measured.
        let earlier = self.past.iter().filter(|from| from.at < end.min(self.latest.at));
        let nearest = earlier.min_by_key(|from| distance(from.at));
        let start = self.span.filter(|_| !running).map_or(self.start(), |span| span.start);
        let from = nearest.filter(|from| from.at > start && distance(from.at) < distance(start));
        self.window_between(from.map(Arc::as_ref), &self.latest)
    }

    /// The whole job, cut at every point, oldest first.
    pub fn slices(&self) -> impl Iterator<Item = Window> {
        let starts = std::iter::once(None).chain(self.slice_ends().map(Some));
        starts.zip(self.slice_ends()).map(|(from, to)| self.window_between(from, to))
    }

    /// A process's time in each of [`Self::slices`], and whether its useful time is certain there.
    /// `last` is the process's sums up to `end`, where its span now ends.
    pub fn process_slices(
        &self,
        number: ProcessNumber,
        end: Nanos,
        last: &HostSums,
    ) -> impl Iterator<Item = (HostStates, bool)> {
        let (last, mut before) = (CompactHostSums::of(last), CompactHostSums::default());
        self.slice_ends().map(move |point| {
            let now = match point.processes.binary_search_by_key(&number, |process| process.0) {
                Ok(index) => point.processes[index].1,
                Err(_) if point.at >= end || point.at == self.latest.at => last,
                Err(_) => before,
            };
            let before = std::mem::replace(&mut before, now);
            let [useful, mpi, gpu_runtime, openmp, uncertain] =
                std::array::from_fn(|part| Duration::from_nanos(now.0[part].minus(before.0[part])));
            (HostStates { useful, gpu_runtime, openmp, mpi }, uncertain.is_zero())
        })
    }

    /// The number of process rows in all of the timeline's points.
    pub fn process_rows(&self) -> usize {
        self.past.iter().map(|point| point.processes.len()).sum()
    }

    fn slice_ends(&self) -> impl Iterator<Item = &TimelinePoint> {
        let inner = self.past.iter().filter(|point| self.start() < point.at && point.at < self.latest.at);
        inner.chain([&self.latest]).map(Arc::as_ref)
    }

    /// The same sums over the whole span, with no windows.
    #[must_use]
    pub fn without_past(&self) -> Self {
        Self {
            span: self.span,
            latest: Arc::clone(&self.latest),
            suspended: self.suspended,
            ..Self::default()
        }
    }

    /// The first update, or the start of the span if that is earlier.
    fn start(&self) -> Nanos {
        let first = self.past.first().unwrap_or(&self.latest).at;
        self.span.map_or(first, |span| span.start.min(first))
    }

    fn window_between(&self, from: Option<&TimelinePoint>, to: &TimelinePoint) -> Window {
        let start = from.map_or(self.start(), |from| from.at);
        let earlier = |index| from.and_then(|from| from.samples.get(index).copied()).unwrap_or_default();
        let sampled = |index: usize| {
            // A device's work can be booked to points from before it was known, which have no sample of it.
            let samples = to.samples.get(index).copied().unwrap_or_default().minus(earlier(index));
            // A GPU always draws power, so a share that has not grown was not metered.
            Samples { energy_microjoules: samples.energy_microjoules.filter(|&energy| energy > 0), ..samples }
        };
        Window {
            age: self.latest.at.since(start).plus(self.suspended.minus(self.clock.lag_at(start))),
            length: to.at.since(start),
            sums: self.difference(from, to),
            straggler: self.best_rank(from.unwrap_or(&TimelinePoint::default()), to).map(|best| best.0),
            samples: (0..to.devices.len()).map(sampled).collect(),
        }
    }

    fn difference(&self, from: Option<&TimelinePoint>, to: &TimelinePoint) -> Sums {
        let best_rank =
            from.map_or(to.mpi.best_rank, |from| self.best_rank(from, to).map_or(0.0, |best| best.1));
        let (span, origin) = (self.span.unwrap_or_default(), TimelinePoint::default());
        let from = from.unwrap_or(&origin);
        // Processes are read a little after the time of an update.
        let end = if to.at < self.latest.at { span.end.min(to.at) } else { span.end };
        let elapsed = end.since(span.start.max(from.at));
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

    /// The rank that spent the largest share of its time outside MPI, and that share.
    fn best_rank(&self, from: &TimelinePoint, to: &TimelinePoint) -> Option<(ProcessNumber, f64)> {
        let ended = self.ended_ranks.iter().filter(|rank| from.at < rank.seen_at && rank.seen_at <= to.at);
        let ranks = to.ranks.iter().copied().chain(ended.map(|rank| (rank.number, rank.sums)));
        let shares = ranks.filter_map(|(number, sums)| {
            let earlier = from.ranks.binary_search_by_key(&number, |rank| rank.0);
            Some((number, earlier.map_or(sums, |index| sums.since(from.ranks[index].1)).outside_mpi()?))
        });
        shares.max_by(|one, other| one.1.total_cmp(&other.1))
    }

    pub(crate) fn push(&mut self, latest: TimelinePoint) {
        let now = latest.at;
        self.latest = Arc::new(latest);
        let max_gap =
            if self.full_resolution { now.since(self.start()) / LENGTH_DIVISOR } else { Duration::MAX };
        if self.past.last().is_some_and(|last| now.since(last.at) < MIN_STEP.min(max_gap / 2)) {
            return;
        }
        let past = Arc::make_mut(&mut self.past);
        past.push(Arc::clone(&self.latest));
        for index in (1..past.len() - 1).rev() {
            if past[index + 1].at.since(past[index - 1].at)
                <= (now.since(past[index + 1].at) / AGE_DIVISOR).min(max_gap)
            {
                past.remove(index);
            }
        }
    }
}

/// One device's cumulative time at each of a timeline's points.
pub(crate) struct PastTimes<'a> {
    pub points: &'a mut Arc<Vec<Arc<TimelinePoint>>>,
    pub device: usize,
}

impl PastTimes<'_> {
    pub fn first_after(&self, point: Nanos) -> usize {
        self.points.partition_point(|past| past.at <= point)
    }

    pub fn get(&self, index: usize) -> DeviceTime {
        self.points[index].devices.get(self.device).and_then(|sums| sums.time).unwrap_or_default()
    }

    pub fn set(&mut self, index: usize, time: DeviceTime) {
        if self.get(index) != time {
            let devices = &mut Arc::make_mut(&mut Arc::make_mut(self.points)[index]).devices;
            devices.resize(devices.len().max(self.device + 1), DeviceSums::default());
            devices[self.device].time = Some(time);
        }
    }
}
