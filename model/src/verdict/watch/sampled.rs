//! A device's shares where its work is not traced, from the driver's samples and what its hosts did meanwhile.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::series::Series;
use crate::additive::share;
use crate::verdict::Shares;
use crate::{Additive, Nanos};

/// What is known of a device that is the job's alone, for the time since the last tick.
#[derive(Clone, Copy, Debug, Default)]
pub struct UseSample {
    /// The driver's utilisation. It counts a collective that spins, and leaves out copies.
    pub utilization: f64,
    /// The device did nothing but wait for another rank.
    pub is_waiting: bool,
    /// The time for which a host waited for the device, while it was also copying.
    pub waited: Duration,
    /// The device's process had entered fewer collectives than a peer on this node.
    pub is_late: bool,
}

/// Follows one device of one job.
#[derive(Serialize, Deserialize)]
pub struct UseTracker {
    /// All time and the sampled time; the busy and the waiting time; the hosts' waits and the late time.
    series: [Series; 3],
}

impl UseTracker {
    /// Starts with no sample.
    pub fn new(now: Nanos) -> Self {
        Self { series: std::array::from_fn(|_| Series::new(now, Default::default())) }
    }

    /// Takes a sample as holding for the `elapsed` time, or notes that there was none.
    pub fn update(&mut self, now: Nanos, elapsed: Duration, sample: Option<UseSample>, window: Duration) {
        let covered = if sample.is_some() { elapsed } else { Duration::ZERO };
        let UseSample { utilization, is_waiting, waited, is_late } = sample.unwrap_or_default();
        let busy = covered.mul_f64(utilization);
        let more = [
            [elapsed, covered],
            [busy, busy * is_waiting.into()],
            [waited.min(covered), covered * is_late.into()],
        ];
        for (series, more) in self.series.iter_mut().zip(more) {
            series.push(now, [0, 1].map(|which| series.sums()[which].plus(more[which])), window);
        }
    }

    /// The shares over the window or the `whole` job, and the share of that time in which the process was late.
    /// `None` unless most of the time was sampled.
    pub fn shares(&self, whole: bool) -> Option<(Shares, f64)> {
        let [[all, covered], [busy, waiting], [waited, late]] =
            self.series.each_ref().map(|it| it.growth(whole).1);
        let of = |part| share(part, covered).filter(|_| covered >= all / 2);
        // While no kernel runs, a host that copies can only be waiting for its copies.
        let shares = Shares {
            kernel: of(busy.minus(waiting))?,
            collective: of(waiting)?,
            copy: of(waited.minus(busy))?,
        };
        Some((shares, of(late)?))
    }

    /// Frees all but the whole job's sums.
    pub fn release(&mut self) {
        self.series.iter_mut().for_each(Series::release);
    }
}
