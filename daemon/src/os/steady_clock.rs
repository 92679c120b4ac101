//! A time of day that does not jump when the system's clock is set.
//!
//! The collector and the history stamp everything in *steady time*: the date of the boot, as the boot's first
//! daemon saw it, plus the uptime. The difference of two stamps is therefore a true duration. Clients get the
//! stamps with a [`Correction`], which makes them agree with the system's clock as it is now.

use std::time::{Duration, SystemTime};

use gputally_model::report::{Event, Job};
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

/// A smaller change of the system's clock is passed over, so that the noise of a reading moves no stamp.
pub(crate) const TOLERANCE: Duration = Duration::from_millis(20);

/// The time since the boot, with any in suspend. NTP slews it with the system's clock, and never steps it.
pub(crate) fn uptime() -> Duration {
    Duration::try_from(clock_gettime(ClockId::Boottime)).unwrap_or_default()
}

/// Tells this boot from others. Empty if the kernel does not say.
pub(crate) fn boot_id() -> String {
    procfs::sys::kernel::random::boot_id().unwrap_or_default()
}

pub(crate) fn micros(length: Duration) -> i64 {
    length.as_micros().try_into().unwrap_or(i64::MAX)
}

pub(crate) fn unix_micros(time: SystemTime) -> i64 {
    micros(time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default())
}

/// A number above `previous`. It follows the time, so that it grows across restarts with nothing stored.
pub(crate) fn serial_number(previous: u64, time: SystemTime) -> u64 {
    unix_micros(time).cast_unsigned().max(previous + 1)
}

/// A moment that another program noted: by the system's clock, and by the uptime if that is of this boot.
#[derive(Clone, Copy)]
pub(crate) struct Stamp {
    pub time: SystemTime,
    pub uptime: Option<Duration>,
}

/// The microseconds by which the system's clock is ahead of steady time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Correction(pub i64);

impl Correction {
    /// Turns steady time into the system's.
    pub fn apply(self, time: SystemTime) -> SystemTime {
        shift(time, self.0)
    }

    pub fn apply_to_job(self, mut job: Job) -> Job {
        if self != Self(0) {
            job.adjust_times(|time| self.apply(time));
        }
        job
    }

    pub fn apply_to_event(self, event: Event) -> Event {
        Event { time: self.apply(event.time), ..event }
    }

    /// Turns the system's time into steady time.
    pub fn undo(self, time: SystemTime) -> SystemTime {
        shift(time, self.0.saturating_neg())
    }
}

/// The result is after 1970 began, since filters take that moment for "no limit".
fn shift(time: SystemTime, micros: i64) -> SystemTime {
    let length = Duration::from_micros(micros.unsigned_abs());
    let shifted = if micros < 0 { time.checked_sub(length) } else { time.checked_add(length) };
    shifted.unwrap_or(time).max(SystemTime::UNIX_EPOCH + Duration::from_micros(1))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct SteadyClock {
    /// The steady time of the boot, in microseconds since 1970.
    pub booted: i64,
    pub correction: Correction,
}

impl SteadyClock {
    /// A clock that agrees with the system's.
    pub fn new() -> Self {
        Self { booted: boot_date(), correction: Correction(0) }
    }

    /// The steady time at this uptime.
    pub fn at(&self, uptime: Duration) -> SystemTime {
        shift(SystemTime::UNIX_EPOCH + uptime, self.booted)
    }

    /// The steady time of a [`Stamp`].
    pub fn steady_time(&self, Stamp { time, uptime }: Stamp) -> SystemTime {
        uptime.map_or(self.correction.undo(time), |uptime| self.at(uptime))
    }

    /// Renews the correction if the system's clock has been set.
    pub fn follow(&mut self) {
        let (ahead, tolerance) = (boot_date().saturating_sub(self.booted), micros(TOLERANCE));
        let step = ahead.saturating_sub(self.correction.0);
        if step.saturating_abs() > tolerance {
            tracing::info!("the system's clock was set by {:+.3} s", step as f64 / 1e6);
            self.correction = Correction(if ahead.saturating_abs() > tolerance { ahead } else { 0 });
        }
    }
}

/// The date of the boot by the system's clock, from the least interrupted of a few readings.
fn boot_date() -> i64 {
    let readings = [(); 3].map(|()| {
        let (before, now, after) = (uptime(), SystemTime::now(), uptime());
        (after - before, unix_micros(now) - micros(before))
    });
    readings.into_iter().fold(readings[0], Ord::min).1
}
