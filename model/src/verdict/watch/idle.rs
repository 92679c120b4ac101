//! For how long a device has been idle. Time without evidence counts as busy.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::series::Series;
use crate::verdict::Thresholds;
use crate::{Additive, Nanos};

/// What is known of a device at one tick.
#[derive(Clone, Copy)]
pub struct IdleSample {
    /// The busy share of the time since the last tick, as far as `traced` may leave work out.
    pub unseen: Option<f64>,
    /// All the time so far in which the job's traced work ran, or may have.
    pub traced: Duration,
    /// A count that grows whenever the job completes work on the device, or may have.
    pub completed: u64,
}

/// Follows one device of one job.
#[derive(Serialize, Deserialize)]
pub struct IdleTracker {
    /// The time in which it was seen to be idle, and [`IdleSample::traced`].
    pub series: Series,
    since: Option<Nanos>,
    /// The latest tick had evidence.
    current: bool,
    /// [`IdleSample::completed`], and when it last changed.
    #[serde(default)]
    completed: Option<(u64, Nanos)>,
}

impl IdleTracker {
    /// Starts with the first sample.
    pub fn new(now: Nanos, sample: IdleSample) -> Self {
        Self {
            series: Series::new(now, [Duration::ZERO, sample.traced]),
            since: None,
            current: false,
            completed: None,
        }
    }

    /// `watched` is the time since the last tick, or zero if the daemon was away.
    pub fn update(&mut self, now: Nanos, watched: Duration, sample: IdleSample, thresholds: &Thresholds) {
        let rested = sample.unseen.map_or(Duration::ZERO, |busy| watched.mul_f64(1.0 - busy));
        self.series.push(now, [self.series.sums()[0].plus(rested), sample.traced], thresholds.idle_after);
        if sample.completed != self.completed.map_or(0, |(count, _)| count) {
            self.completed = Some((sample.completed, now));
        }
        let since_work = self.completed.map_or(Duration::MAX, |(_, at)| now.since(at));
        let length = self.idle_over(false, thresholds).filter(|_| since_work >= thresholds.idle_after);
        self.since = length.map(|length| self.since.unwrap_or(now.before(length.min(since_work))));
        self.current = sample.unseen.is_some();
    }

    /// Up to `now`, or over the `whole` job. Zero unless it is at least `idle_after`.
    pub fn idle_for(&self, now: Nanos, whole: bool, thresholds: &Thresholds) -> Duration {
        let recent = self.since.filter(|_| self.current).map(|since| now.since(since));
        // A job that completed work not long before its end was using the device.
        let has_worked = self.completed.is_some_and(|(_, at)| now.since(at) < thresholds.idle_after);
        if whole { self.idle_over(true, thresholds).filter(|_| !has_worked) } else { recent }
            .unwrap_or_default()
    }

    fn idle_over(&self, whole: bool, thresholds: &Thresholds) -> Option<Duration> {
        let (length, [rested, traced]) = self.series.growth(whole);
        let busy = length.minus(rested).max(traced);
        (rested >= thresholds.idle_after.mul_f64(1.0 - thresholds.idle_below)
            && length >= thresholds.idle_after
            && busy < length.mul_f64(thresholds.idle_below))
        .then_some(length)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);
    const THRESHOLDS: Thresholds = Thresholds {
        stall_after: Duration::from_secs(300),
        idle_after: Duration::from_secs(600),
        idle_below: 0.01,
        computing_from: 0.7,
    };

    /// The ticks, a second apart, at which a device is idle by the default thresholds.
    fn idle_ticks(seconds: u32, sample: impl Fn(u32) -> (Option<f64>, u32)) -> Vec<u32> {
        let (thresholds, at) = (THRESHOLDS, |tick| Nanos(0).after(SECOND * tick));
        let sample = |tick| IdleSample {
            unseen: sample(tick).0,
            traced: SECOND * sample(tick).1,
            completed: sample(tick).1.into(),
        };
        let mut device = IdleTracker::new(at(0), sample(0));
        let is_idle = |&tick: &u32| {
            device.update(at(tick), SECOND, sample(tick), &thresholds);
            !device.idle_for(at(tick), false, &thresholds).is_zero()
        };
        (1..=seconds).filter(is_idle).collect()
    }

    #[test]
    fn idleness_takes_its_whole_time_and_bears_a_little_use() {
        assert_eq!(idle_ticks(602, |_| (Some(0.005), 0)), [600, 601, 602]);
        assert_eq!(idle_ticks(2000, |_| (Some(0.02), 0)), [0; 0]);
        assert_eq!(idle_ticks(2000, |tick| (Some(0.0), tick / 50)), [0; 0], "work that samples miss");
        assert_eq!(idle_ticks(2000, |tick| (Some(0.0), tick / 500)), [0; 0], "a little work that completes");
    }

    #[test]
    fn time_without_evidence_is_not_idle() {
        let ticks = idle_ticks(1300, |tick| ((!(500..560).contains(&tick)).then_some(0.0), 0));
        assert!((1150..=1190).contains(&ticks[0]), "{}", ticks[0]);
        assert_eq!(idle_ticks(602, |tick| ((tick != 601).then_some(0.0), 0)), [600, 602]);
    }
}
