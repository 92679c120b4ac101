//! For how long a device has been idle. Time without evidence counts as busy.

use std::time::Duration;

use gputally_model::{Additive, Nanos};
use serde::{Deserialize, Serialize};

use super::series::Series;
use crate::settings::Verdicts;

/// What is known of a device at one tick.
#[derive(Clone, Copy)]
pub(super) struct Sign {
    /// The busy share of the time since the last tick, as far as `traced` may leave work out.
    pub unseen: Option<f64>,
    /// All the time so far in which the job's traced work ran, or may have.
    pub traced: Duration,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Idleness {
    /// The time in which it was seen to be idle, and [`Sign::traced`].
    pub series: Series,
    since: Option<Nanos>,
    /// The latest tick had evidence.
    current: bool,
}

impl Idleness {
    pub fn new(now: Nanos, sign: Sign) -> Self {
        Self { series: Series::new(now, [Duration::ZERO, sign.traced]), since: None, current: false }
    }

    /// `watched` is the time since the last tick, or zero if the daemon was away.
    pub fn update(&mut self, now: Nanos, watched: Duration, sign: Sign, settings: &Verdicts) {
        let rested = sign.unseen.map_or(Duration::ZERO, |busy| watched.mul_f64(1.0 - busy));
        self.series.push(now, [self.series.sums()[0].plus(rested), sign.traced], settings.idle_after);
        self.since = self.idle_over(false, settings).map(|length| self.since.unwrap_or(now.before(length)));
        self.current = sign.unseen.is_some();
    }

    /// Up to `now`, or over the `whole` job. Zero unless it is at least `idle_after`.
    pub fn idle_for(&self, now: Nanos, whole: bool, settings: &Verdicts) -> Duration {
        let recent = self.since.filter(|_| self.current).map(|since| now.since(since));
        if whole { self.idle_over(true, settings) } else { recent }.unwrap_or_default()
    }

    fn idle_over(&self, whole: bool, settings: &Verdicts) -> Option<Duration> {
        let (length, [rested, traced]) = self.series.growth(whole);
        let busy = length.minus(rested).max(traced);
        (rested >= settings.idle_after.mul_f64(1.0 - settings.idle_below)
            && length >= settings.idle_after
            && busy < length.mul_f64(settings.idle_below))
        .then_some(length)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    /// The ticks, a second apart, at which a device is idle by the default settings.
    fn idle_ticks(seconds: u32, sign: impl Fn(u32) -> (Option<f64>, u32)) -> Vec<u32> {
        let (settings, at) = (Verdicts::default(), |tick| Nanos(0).after(SECOND * tick));
        let sign = |tick| Sign { unseen: sign(tick).0, traced: SECOND * sign(tick).1 };
        let mut device = Idleness::new(at(0), sign(0));
        let is_idle = |&tick: &u32| {
            device.update(at(tick), SECOND, sign(tick), &settings);
            !device.idle_for(at(tick), false, &settings).is_zero()
        };
        (1..=seconds).filter(is_idle).collect()
    }

    #[test]
    fn idleness_takes_its_whole_time_and_bears_a_little_use() {
        assert_eq!(idle_ticks(602, |_| (Some(0.005), 0)), [600, 601, 602]);
        assert_eq!(idle_ticks(2000, |_| (Some(0.02), 0)), [0; 0]);
        assert_eq!(idle_ticks(2000, |tick| (Some(0.0), tick / 50)), [0; 0], "work that samples miss");
    }

    #[test]
    fn time_without_evidence_is_not_idle() {
        let ticks = idle_ticks(1300, |tick| ((!(500..560).contains(&tick)).then_some(0.0), 0));
        assert!((1150..=1190).contains(&ticks[0]), "{}", ticks[0]);
        assert_eq!(idle_ticks(602, |tick| ((tick != 601).then_some(0.0), 0)), [600, 602]);
    }
}
