//! How far a device's intervals are complete. The SDK gives a command's times only as it ends, so
//! time after the oldest command in flight was enqueued is unknown.
//!
//! Commands are not listed, but counted in two generations. A new one begins whenever the older has
//! emptied, and nothing in flight is then older than the one that remains.

use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::{AtomicU64, AtomicUsize};

use crate::device::Device;

/// Allows for the error in the SDK's conversion of device time.
const SLACK_NANOS: u64 = 1_000_000;

#[derive(Default)]
pub struct InFlight {
    current: AtomicUsize,
    in_flight: [AtomicU64; 2],
    began: [AtomicU64; 2],
}

/// The generation that a command is counted in.
#[derive(Clone, Copy)]
pub struct Generation(pub usize);

impl InFlight {
    /// Counts a command before it can start.
    #[inline]
    pub fn begin(&self) -> Generation {
        let current = self.current.load(SeqCst) % 2;
        self.in_flight[current].fetch_add(1, SeqCst);
        Generation(current)
    }

    /// Call it after the command's interval is written.
    #[inline]
    pub fn end(&self, Generation(generation): Generation) {
        self.in_flight[generation % 2].fetch_sub(1, SeqCst);
    }

    /// Gives a new bound if there is one. `now` was read before this call. Only the worker calls it.
    pub fn turn(&self, now: u64) -> Option<u64> {
        let current = self.current.load(SeqCst) % 2;
        let older = (current + 1) % 2;
        if self.in_flight[older].load(SeqCst) > 0 {
            return None;
        }
        let is_idle = self.in_flight[current].load(SeqCst) == 0;
        self.began[older].store(now, Relaxed);
        self.current.store(older, SeqCst);
        Some(if is_idle { now } else { self.began[current].load(Relaxed) })
    }
}

/// Publishes that no command still to end was enqueued before `bound`.
pub fn publish(device: Device, bound: u64) {
    device.entry.complete_until.raise(bound.saturating_sub(SLACK_NANOS));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_bound_follows_a_device_that_is_never_idle_and_passes_no_command() {
        let flight = InFlight::default();
        assert_eq!(flight.turn(10), Some(10));
        let long = flight.begin();
        assert_eq!(flight.turn(20), Some(10));
        let (short, next) = (flight.begin(), flight.begin());
        flight.end(short);
        assert_eq!(flight.turn(30), None);
        flight.end(long);
        assert_eq!(flight.turn(40), Some(20));
        flight.end(next);
        assert_eq!(flight.turn(50), Some(50));
    }
}
