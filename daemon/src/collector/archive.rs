//! What the collector hands to the history, and when.

use std::sync::Arc;

use super::Round;
use crate::history::{History, Status};
use crate::snapshot::{Event, EventKind};

pub(super) struct Archive {
    history: History,
    /// What the events have said of the history so far.
    told: Status,
}

impl Archive {
    pub fn new(history: History) -> Self {
        Self { history, told: Status::default() }
    }

    /// Raises an event if the history has failed, recovered or first lost something.
    pub fn check(&mut self, round: &Round) {
        let (status, raise) =
            (self.history.status(), |said| round.events.raise(Event::of_node(EventKind::History, said)));
        if status.failure != self.told.failure {
            raise(status.failure.clone().unwrap_or_else(|| "The history works again.".to_owned()));
        }
        status.loss.iter().filter(|_| self.told.loss.is_none()).cloned().for_each(raise);
        self.told = status;
    }

    pub fn save(&mut self, events: Vec<Arc<Event>>) {
        self.history.save(Vec::new(), events);
    }

    pub fn close(&self) {
        self.history.close();
    }
}
