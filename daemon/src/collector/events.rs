//! Numbers the events that the collector raises, and keeps the latest.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::sync::Arc;

use gputally_model::report::Event;

use crate::history::Eviction;
use crate::os::Clock;
use crate::os::steady_clock::{Correction, serial_number};
use crate::snapshot::RecentEvents;

/// The events that stay in memory.
const RECENT: usize = 1024;

#[derive(Default)]
pub(super) struct Events {
    raised: RefCell<Vec<Event>>,
    /// The latest events, in steady time.
    kept: VecDeque<Arc<Event>>,
    /// The correction that `recent` has.
    correction: Correction,
    pub recent: Arc<RecentEvents>,
}

impl Events {
    /// No earlier daemon has given out a sequence number above `after`.
    pub fn new(after: u64) -> Self {
        Self { recent: Arc::new(RecentEvents { after, ..RecentEvents::default() }), ..Self::default() }
    }

    /// Adds an event to the next snapshot.
    pub fn raise(&self, event: Event) {
        self.raised.borrow_mut().push(event);
    }

    /// Moves the events that were raised into `recent`, and gives them in steady time.
    pub fn publish(&mut self, clock: &Clock, has_history: bool) -> Vec<Arc<Event>> {
        let (time, correction) = (clock.wall(clock.now()), clock.steady().correction);
        let mut sequence = self.recent.latest();
        let numbered = self.raised.get_mut().drain(..).map(|event| {
            sequence = serial_number(sequence, time);
            Arc::new(Event { sequence, time, ..event })
        });
        let numbered: Vec<_> = numbered.collect();
        if std::mem::replace(&mut self.correction, correction) != correction || !numbered.is_empty() {
            self.kept.extend(numbered.iter().cloned());
            let displaced = self.trim(has_history).max(self.recent.displaced);
            let corrected = |event: &Arc<Event>| match correction {
                Correction(0) => Arc::clone(event),
                _ => Arc::new(correction.apply_to_event(Event::clone(event))),
            };
            let (after, events) =
                (self.recent.after.max(displaced), self.kept.iter().map(corrected).collect());
            self.recent = Arc::new(RecentEvents { after, displaced, events });
        }
        numbered
    }

    /// Drops the events beyond [`RECENT`], and gives the greatest sequence number among them, or zero.
    /// Without a history they are lost, so they are taken from whoever has most.
    fn trim(&mut self, has_history: bool) -> u64 {
        let surplus = self.kept.len().saturating_sub(RECENT);
        if has_history || surplus == 0 {
            return self.kept.drain(..surplus).next_back().map_or(0, |event| event.sequence);
        }
        Eviction::trim_events(&mut self.kept, RECENT)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use gputally_model::report::EventKind;

    #[test]
    fn without_a_history_one_users_events_do_not_push_out_anothers() {
        let mut events = Events::new(0);
        for owner in [1].into_iter().chain([2; 2 * RECENT]) {
            events.raise(Event { owner: Some(owner), ..Event::of_node(EventKind::History, String::new()) });
        }
        let published = events.publish(&Clock::new(), false);
        let expected = published[..1].iter().chain(&published[RECENT + 2..]);
        assert!(events.recent.since(0).eq(expected));
        assert_eq!(events.recent.displaced, published[RECENT + 1].sequence);
    }
}
