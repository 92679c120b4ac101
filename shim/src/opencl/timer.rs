//! Converts a device's timestamps to `CLOCK_MONOTONIC`.
//!
//! The device's timer has any origin, and drifts. Each command bounds the offset from both sides:
//! it was queued after its call began, and it ended before we heard of that. One offset serves the
//! whole device and moves only when a bound forces it, so commands keep their distances.

use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

/// The two clocks' rates differ by less than one part in this many.
const DRIFT: u64 = 1024;

/// A command's times on the device's timer.
#[derive(Clone, Copy)]
pub struct Stamps {
    pub queued: u64,
    pub start: u64,
    pub end: u64,
}

/// What to add to the device's time, modulo 2^64. Zero until the first command.
#[derive(Default)]
pub struct Timer(AtomicU64);

impl Timer {
    /// The start and end of a command whose call began at `entered`, unless its stamps are absurd.
    pub fn convert(
        &self,
        Stamps { queued, start, end }: Stamps,
        entered: u64,
        now: u64,
    ) -> Option<(u64, u64)> {
        let (duration, elapsed) = (end.checked_sub(start)?, now.checked_sub(entered)?);
        // The allowance is for coarse timers.
        if end == 0 || duration > elapsed.saturating_add(elapsed / 16).saturating_add(1_000_000) {
            return None;
        }
        let waited =
            start.checked_sub(queued).filter(|&waited| queued != 0 && waited <= elapsed).unwrap_or(0);
        let earliest = entered.saturating_add(waited - waited / DRIFT);
        let latest = now.checked_sub(duration)?;

        let offset = self.0.load(Relaxed);
        let guess = if offset == 0 { entered.saturating_add(waited) } else { start.wrapping_add(offset) };
        let placed = guess.max(earliest).min(latest);
        if placed != guess || offset == 0 {
            self.0.store(placed.wrapping_sub(start), Relaxed);
        }
        Some((placed, placed + duration))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: u64 = 1_000_000_000;

    /// Runs 1 s commands that are queued 2 us into their calls and heard of 30 us after their ends.
    fn worst_error(device_time: impl Fn(u64) -> u64, depth: u64) -> u64 {
        let timer = Timer::default();
        let errors = (0..3600).map(|number| {
            let start = (1000 + 2 * number) * SECOND;
            let entered = start - number % depth * 2 * SECOND - 10_000;
            let [queued, on_device, end] = [entered + 2000, start, start + SECOND].map(&device_time);
            let stamps = Stamps { queued, start: on_device, end };
            let (from, to) = timer.convert(stamps, entered, start + SECOND + 30_000).unwrap();
            assert_eq!(to - from, end - on_device);
            from.abs_diff(start)
        });
        errors.max().unwrap()
    }

    #[test]
    fn any_origin_is_found() {
        for origin in [0, 139_000_000, 1_700_000_000 * SECOND, (900 * SECOND).wrapping_neg()] {
            assert!(worst_error(|host| host.wrapping_add(origin), 10) <= 2000, "{origin}");
        }
    }

    #[test]
    fn drift_does_not_add_up() {
        // 50 parts in a million come to 360 ms over the run.
        assert!(worst_error(|host| host + host / 20_000, 1) < 100_000);
        assert!(worst_error(|host| host - host / 20_000, 1) < 100_000);
        assert!(worst_error(|host| host + host / 20_000, 10) < 1_000_000);
        assert!(worst_error(|host| host - host / 20_000, 10) < 1_000_000);
    }

    #[test]
    fn a_timer_that_is_reset_is_found_again() {
        let reset =
            |host| if host < 2000 * SECOND - SECOND / 2 { host + SECOND } else { host - 1990 * SECOND };
        assert!(worst_error(reset, 1) <= 2100);
    }

    #[test]
    fn absurd_stamps_give_no_interval() {
        for (start, end) in [(0, 0), (9, 8), (0, 500 * SECOND), (1, u64::MAX)] {
            assert_eq!(Timer::default().convert(Stamps { queued: 0, start, end }, SECOND, 2 * SECOND), None);
        }
    }
}
