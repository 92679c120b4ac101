//! Turns a segment's ticks into time on `CLOCK_MONOTONIC`.

use std::time::{Duration, SystemTime};

use gputally_abi::clock::{Ticks, cycles};
use gputally_abi::codes::ClockKind;
use gputally_model::Nanos;
use rustix::time::{ClockId, clock_gettime};

use super::steady_clock::{SteadyClock, uptime};

/// Over a shorter time than this, the rate would be off by more than a few parts in a million.
const FIRST_BASELINE: Duration = Duration::from_millis(10);

/// The time now.
pub(crate) fn monotonic() -> Nanos {
    let time = clock_gettime(ClockId::Monotonic);
    Nanos(time.tv_sec.cast_unsigned() * 1_000_000_000 + time.tv_nsec.cast_unsigned())
}

/// Measures the cycle counter's rate over the daemon's whole life, so it gets ever more exact.
pub(crate) struct Clock {
    origin: (Ticks, Nanos),
    cycles: Scale,
    steady: SteadyClock,
    /// The steady time of the last reading.
    wall: SystemTime,
}

impl Clock {
    pub fn new() -> Self {
        Self::continuing(SteadyClock::new())
    }

    /// Goes on in an earlier daemon's steady time.
    pub fn continuing(steady: SteadyClock) -> Self {
        let origin = both_clocks();
        let cycles = Scale { anchor: origin, nanos_per_tick: 0.0 };
        Self { origin, cycles, steady, wall: steady.at(uptime()) }
    }

    /// Takes a new reading. A first call within [`FIRST_BASELINE`] waits for the rest of it, unless
    /// every process is younger than the clock, which bounds the error at that of one reading.
    pub fn refine(&mut self, older_processes: bool) {
        if older_processes {
            std::thread::sleep(FIRST_BASELINE.saturating_sub(monotonic().since(self.origin.1)));
        }
        let anchor = both_clocks();
        let ticks = anchor.0.0.saturating_sub(self.origin.0.0);
        if ticks == 0 {
            // The counter was reset, as by a suspend. The rate holds until it is measured again.
            (self.origin, self.cycles.anchor) = (anchor, anchor);
        } else {
            self.cycles =
                Scale { anchor, nanos_per_tick: (anchor.1.0 - self.origin.1.0) as f64 / ticks as f64 };
        }
        self.wall = self.steady.at(uptime());
        self.steady.follow();
    }

    /// Where the measurement of the rate starts: the cycle counter, and the time then.
    pub fn origin(&self) -> (u64, Nanos) {
        (self.origin.0.0, self.origin.1)
    }

    /// Measures from an earlier daemon's origin, unless the rate has changed since, as by a suspend.
    /// Otherwise a restart would shift the times of a month-old job by seconds.
    pub fn adopt(&mut self, (ticks, time): (u64, Nanos)) {
        const AGREEMENT: f64 = 2e-4;
        let (Ticks(anchor), now) = self.cycles.anchor;
        let rate = now.0.saturating_sub(time.0) as f64 / anchor.saturating_sub(ticks) as f64;
        if time < self.origin.1 && (rate / self.cycles.nanos_per_tick - 1.0).abs() < AGREEMENT {
            (self.origin, self.cycles.nanos_per_tick) = ((Ticks(ticks), time), rate);
        }
    }

    /// The time of the last reading.
    pub fn now(&self) -> Nanos {
        self.cycles.anchor.1
    }

    pub fn scale(&self, kind: ClockKind) -> Scale {
        match kind {
            ClockKind::Cycles => self.cycles,
            ClockKind::Monotonic => Scale { anchor: (Ticks(self.now().0), self.now()), nanos_per_tick: 1.0 },
        }
    }

    pub fn steady(&self) -> SteadyClock {
        self.steady
    }

    /// The [steady time](super::steady_clock) at `point`.
    pub fn wall(&self, point: Nanos) -> SystemTime {
        self.wall + point.since(self.now()) - self.now().since(point)
    }
}

/// Of a few tries, the one that was least interrupted.
fn both_clocks() -> (Ticks, Nanos) {
    let tries = [(); 4].map(|()| {
        let (before, time, after) = (cycles().0, monotonic(), cycles().0);
        (after.wrapping_sub(before), Ticks(before.midpoint(after)), time)
    });
    let (_, ticks, time) = tries.into_iter().fold(tries[0], Ord::min);
    (ticks, time)
}

/// Converts one clock's ticks.
#[derive(Clone, Copy)]
pub(crate) struct Scale {
    anchor: (Ticks, Nanos),
    nanos_per_tick: f64,
}

impl Scale {
    /// The nanoseconds in a number of ticks.
    #[allow(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "the cast saturates")]
    pub fn nanos(&self, ticks: u64) -> u64 {
        (ticks as f64 * self.nanos_per_tick) as u64
    }

    /// What the clock showed at `point`.
    #[allow(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "the cast saturates")]
    pub fn ticks(&self, point: Nanos) -> Ticks {
        let (Ticks(anchor), Nanos(time)) = self.anchor;
        let distance = (point.0.abs_diff(time) as f64 / self.nanos_per_tick) as u64;
        Ticks(if point.0 < time { anchor.saturating_sub(distance) } else { anchor.saturating_add(distance) })
    }

    /// When the clock showed `ticks`.
    pub fn point(&self, ticks: Ticks) -> Nanos {
        let (Ticks(anchor), Nanos(time)) = self.anchor;
        let distance = self.nanos(ticks.0.abs_diff(anchor));
        Nanos(if ticks.0 < anchor { time.saturating_sub(distance) } else { time.saturating_add(distance) })
    }
}
