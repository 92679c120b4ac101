//! Numbers the events that the collector raises, and keeps the latest.

use std::cell::RefCell;
use std::sync::Arc;
use std::time::SystemTime;

use crate::snapshot::{Event, RecentEvents};

/// The events that stay in memory.
const RECENT: usize = 1024;

pub(super) struct Events {
    raised: RefCell<Vec<Event>>,
    pub recent: Arc<RecentEvents>,
}

impl Events {
    /// `stored` is the history's greatest sequence number.
    pub fn new(stored: u64) -> Self {
        let after = stored.max(serial_number(0, SystemTime::now()));
        Self {
            raised: RefCell::default(),
            recent: Arc::new(RecentEvents { after, ..RecentEvents::default() }),
        }
    }

    /// Adds an event to the next snapshot.
    pub fn raise(&self, event: Event) {
        self.raised.borrow_mut().push(event);
    }

    /// Moves the events that were raised into `recent`, and gives them.
    pub fn publish(&mut self, time: SystemTime) -> Vec<Arc<Event>> {
        let numbered = self.raised.get_mut().drain(..).map(|event| {
            let recent = Arc::make_mut(&mut self.recent);
            let event = Arc::new(Event { sequence: serial_number(recent.latest(), time), time, ..event });
            recent.events.push_back(Arc::clone(&event));
            if recent.events.len() > RECENT
                && let Some(oldest) = recent.events.pop_front()
            {
                (recent.after, recent.displaced) = (oldest.sequence, oldest.sequence);
            }
            event
        });
        numbered.collect()
    }
}

/// A number above `previous`. It follows the time of day, so that it grows across restarts with nothing stored.
pub(super) fn serial_number(previous: u64, time: SystemTime) -> u64 {
    let micros = time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_micros();
    u64::try_from(micros).unwrap_or(0).max(previous + 1)
}
