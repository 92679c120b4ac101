//! Takes the time for which a job was suspended out of its figures.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::additive::take;
use crate::{Additive, HostSums, Interval, Lanes, Nanos, RankSums};

/// Past this many, the oldest suspensions are joined. Only points that lie between those become inexact.
const MAX_SUSPENSIONS: usize = 64;

/// A clock that agrees with the node's until the job is first suspended, and stands still whenever it is.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct JobClock {
    /// The suspensions that are over, oldest first: each in the node's time, and the job's time at its end.
    past: Arc<Vec<(Interval, Nanos)>>,
    /// When the present suspension began, in the node's time.
    stopped: Option<Nanos>,
}

impl JobClock {
    pub fn is_stopped(&self) -> bool {
        self.stopped.is_some()
    }

    pub fn stop(&mut self, at: Nanos) {
        let earliest = self.past.last().map_or(at, |(during, _)| during.end);
        self.stopped.get_or_insert(at.max(earliest));
    }

    pub fn start(&mut self, at: Nanos) {
        let Some(start) = self.stopped.take() else { return };
        let suspension = (Interval { start, end: at.max(start) }, self.point(start));
        let past = Arc::make_mut(&mut self.past);
        past.push(suspension);
        if past.len() > MAX_SUSPENSIONS {
            let (oldest, _) = past.remove(0);
            past[0].0.start = oldest.start;
        }
    }

    /// What the clock showed at a point of the node's time.
    pub fn point(&self, at: Nanos) -> Nanos {
        let at = at.min(self.stopped.unwrap_or(Nanos::NEVER));
        match self.past[..self.past.partition_point(|(during, _)| during.start < at)].last() {
            Some(&(during, shown)) if at != Nanos::NEVER => shown.after(at.since(during.end)),
            _ => at,
        }
    }

    pub fn interval(&self, interval: Interval) -> Interval {
        Interval { start: self.point(interval.start), end: self.point(interval.end) }
    }

    /// For how long the clock had stood still when it began to go on from `shown`.
    pub fn lag_at(&self, shown: Nanos) -> Duration {
        let before = self.past.iter().rfind(|(_, at_end)| *at_end <= shown);
        before.map_or(Duration::ZERO, |&(during, at_end)| during.end.since(at_end))
    }
}

/// The part of a cumulative figure that built up while its job was suspended.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Excluded<T>(Option<Box<T>>);

impl<T: Additive> Excluded<T> {
    /// The `figure` less that part. Give the previous result as `held` if the job has been suspended since.
    pub fn apply(&mut self, figure: T, held: Option<T>) -> T {
        if let Some(held) = held {
            self.0 = Some(Box::new(figure.minus(held)));
        }
        self.0.as_deref().map_or(figure, |&part| figure.minus(part))
    }
}

/// As [`Excluded`], for a process's lanes. Their calls all count.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ExcludedLanes(Option<Box<(HostSums, RankSums)>>);

impl ExcludedLanes {
    /// Whether nothing is left out.
    pub fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    /// See [`Excluded::apply`].
    pub fn apply(&mut self, lanes: Lanes, held: Option<Lanes>) -> Lanes {
        if let Some(held) = held {
            let part = HostSums { mpi_calls: 0, gpu_runtime_calls: 0, ..lanes.host.minus(held.host) };
            self.0 = Some(Box::new((part, lanes.main.since(held.main))));
        }
        let Some(&(part, main)) = self.0.as_deref() else { return lanes };
        let mut host = lanes.host.minus(part);
        // A worker that has started since is a lane for the whole span, and was idle until its start.
        let later = lanes.main.lanes.saturating_sub(main.lanes);
        let idle = take(&mut host.worker_lanes, main.span.saturating_mul(later));
        let waiting = take(&mut host.workers_waiting, main.mpi.saturating_mul(later));
        take(&mut host.openmp_serial_idle, idle.minus(waiting));
        if !lanes.host.is_certain() {
            host.uncertain = host.useful;
        }
        Lanes { host, main: lanes.main.since(main) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ThreadTotals;

    #[test]
    fn the_clock_keeps_the_jobs_length_through_any_number_of_suspensions() {
        let mut clock = JobClock::default();
        for turn in 1..=1000 {
            clock.stop(Nanos(turn * 10));
            assert_eq!(clock.point(Nanos::NEVER), clock.point(Nanos(turn * 10)));
            clock.start(Nanos(turn * 10 + 7));
        }
        let shown = [5, 10_003, 10_009].map(|at| clock.point(Nanos(at)).0);
        assert_eq!(shown, [5, 10_000 - 999 * 7, 10_009 - 1000 * 7]);
        assert_eq!(clock.lag_at(Nanos(shown[2])), Duration::from_nanos(7000));
    }

    #[test]
    fn a_worker_that_starts_after_a_suspension_does_not_bring_it_back() {
        let secs = Duration::from_secs;
        let main = |mpi| ThreadTotals { mpi: secs(mpi), ..ThreadTotals::default() };
        let worker = |idle| ThreadTotals { worker: true, serial_idle: secs(idle), ..ThreadTotals::default() };
        // Of 10 s of suspension, the main thread spent all or none in MPI.
        for in_mpi in [10, 0] {
            let mut excluded = ExcludedLanes::default();
            excluded
                .apply(Lanes::fold(secs(13), &[main(1 + in_mpi)]), Some(Lanes::fold(secs(3), &[main(1)])));
            let later = excluded.apply(Lanes::fold(secs(15), &[main(1 + in_mpi), worker(13)]), None);
            assert_eq!(later, Lanes::fold(secs(5), &[main(1), worker(3)]));
        }
    }
}
