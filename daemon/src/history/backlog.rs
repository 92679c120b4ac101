//! What waits to be written. It is bounded, since the disk may stay full.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Checkpoint;
use crate::snapshot::Event;

const MOST_BYTES: usize = 32 << 20;
const MOST_EVENTS: usize = 1 << 14;

#[derive(Default)]
pub(super) struct Backlog {
    /// The latest checkpoint of each job, by record.
    jobs: BTreeMap<u64, Checkpoint>,
    events: VecDeque<Arc<Event>>,
    bytes: usize,
    /// Since when something has waited without an attempt to write it.
    since: Option<Instant>,
    /// Ended jobs and events that found no room.
    pub dropped: u64,
}

impl Backlog {
    pub fn add(&mut self, jobs: Vec<Checkpoint>, events: Vec<Arc<Event>>) {
        self.since.get_or_insert_with(Instant::now);
        for job in jobs {
            self.bytes += bytes(&job);
            self.bytes -= self.jobs.insert(job.view.record, job).as_ref().map_or(0, bytes);
        }
        while self.bytes > MOST_BYTES
            && self.jobs.len() > 1
            && let Some((_, oldest)) = self.jobs.pop_first()
        {
            self.bytes -= bytes(&oldest);
            self.dropped += u64::from(oldest.view.ended.is_some());
        }
        self.events.extend(events);
        let surplus = self.events.len().saturating_sub(MOST_EVENTS);
        self.dropped += self.events.drain(..surplus).len() as u64;
    }

    pub fn waited(&self) -> Duration {
        self.since.map(|since| since.elapsed()).unwrap_or_default()
    }

    /// All that waits. It stays here until it is [`Self::written`].
    pub fn peek(&mut self) -> (Vec<Checkpoint>, Vec<Arc<Event>>) {
        self.since = None;
        (self.jobs.values().cloned().collect(), self.events.iter().cloned().collect())
    }

    pub fn written(&mut self, jobs: &[Checkpoint], events: &[Arc<Event>]) {
        for job in jobs {
            let record = job.view.record;
            if self.jobs.get(&record).is_some_and(|latest| Arc::ptr_eq(&latest.state, &job.state)) {
                self.jobs.remove(&record);
                self.bytes -= bytes(job);
            }
        }
        let latest = events.last().map_or(0, |event| event.sequence);
        self.events.retain(|event| event.sequence > latest);
    }
}

fn bytes(job: &Checkpoint) -> usize {
    job.state.len() + job.view.bulk()
}
