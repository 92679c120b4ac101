//! Lets go of the drivers for a time. A card cannot be reset, nor its MIG layout changed, nor its
//! driver unloaded, while a poller has it open.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use super::board::Board;

/// A time for which no poller runs. It ends by itself, so that monitoring cannot be left off.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lease {
    /// Greater for each request, and after a restart too.
    pub number: u64,
    /// When it ends.
    pub end: SystemTime,
    /// The same, on a clock that nobody sets.
    pub(super) deadline: Instant,
}

/// The operators' hold on the pollers. No call waits for one.
#[derive(Clone)]
pub struct Control(pub(super) Arc<Board>);

impl Control {
    /// Ends the pollers, and starts none for `length`. The answer has the end of the longest lease.
    /// [`Backend::holds_driver`](super::Backend::holds_driver) tells when they are gone.
    pub fn release(&self, length: Duration) -> Lease {
        self.0.release(SystemTime::now() + length, Instant::now() + length)
    }

    /// Ends the lease with this number, or all of them, and says whether any was running.
    pub fn reclaim(&self, number: Option<u64>) -> bool {
        self.0.reclaim(number)
    }
}

impl fmt::Debug for Control {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("Control")
    }
}
