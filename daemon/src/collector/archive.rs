//! What the collector hands to the history, and when.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use bytesize::ByteSize;
use gputally_model::report::{Event, EventKind, Job};
use gputally_model::{DeviceId, Nanos};

use super::Round;
use super::roster::Roster;
use crate::history::{Evicted, History, Restored, Status};
use crate::segments::{Clock, cpu_time};

/// The least time between two checkpoints of a running job.
const SOONEST: Duration = Duration::from_secs(1);
/// A job rests this many times as long as its checkpoint took, unless one is due anyway.
const REST: u32 = 1000;
/// And this long for each byte, which the history's thread has to pack and write.
const REST_PER_BYTE: Duration = Duration::from_micros(10);
/// The least time between two events that tell of deletions for lack of space.
const EVICTION_NOTICE_EVERY: Duration = Duration::from_secs(3600);

/// What cannot be read again from segments, and so is saved soon after it changes.
#[derive(PartialEq)]
struct Outline {
    processes: u64,
    running: usize,
    devices: usize,
    reserved: Vec<DeviceId>,
    nodes: Option<u32>,
    ended: Option<SystemTime>,
}

impl Outline {
    fn of(job: &Job) -> Self {
        Self {
            processes: job.unlisted_processes.saturating_add(job.processes.len() as u64),
            running: job.processes.iter().filter(|process| process.ended.is_none()).count(),
            devices: job.devices.len(),
            reserved: job.allocation.as_ref().map(|it| it.reserved.clone()).unwrap_or_default(),
            nodes: job.nodes,
            ended: job.ended,
        }
    }
}

struct Saved {
    outline: Outline,
    updated: SystemTime,
    at: Nanos,
    rest: Duration,
}

pub(super) struct Archive {
    history: History,
    /// What the events have said of the history so far.
    told: Status,
    /// When an event last told of deletions for lack of space.
    told_of_eviction: Option<Nanos>,
    /// The latest checkpoint of each job in memory, by record.
    saved: HashMap<u64, Saved>,
}

impl Archive {
    /// Also gives the roster what an earlier daemon left.
    pub fn new(history: History, restored: Restored, roster: &mut Roster, clock: &mut Clock) -> Self {
        let saved = restored.jobs.iter().map(|job| {
            let (outline, updated) = (Outline::of(&job.view), job.view.updated);
            (job.view.record, Saved { outline, updated, at: Nanos(0), rest: SOONEST })
        });
        let saved = saved.collect();
        history.set_clock(clock.steady());
        history.save(roster.restore(restored, clock), Vec::new());
        Self { history, told: Status::default(), told_of_eviction: None, saved }
    }

    /// Saves the jobs that are due. `jobs` are the views of all in the roster.
    pub fn save_jobs<'a>(
        &mut self,
        jobs: impl Iterator<Item = &'a Arc<Job>> + Clone,
        roster: &Roster,
        round: &Round,
    ) {
        let (now, mut checkpoints) = (round.clock.now(), Vec::new());
        for job in jobs.clone() {
            let due = self.saved.get(&job.record).is_none_or(|saved| {
                let age = now.since(saved.at);
                // A session's job ends with each of its processes, so only its first end is urgent.
                let has_just_ended = job.ended.is_some() && saved.outline.ended.is_none();
                saved.updated != job.updated
                    && (round.last
                        || age >= round.settings.history.checkpoint_every
                        || (age >= saved.rest || has_just_ended) && saved.outline != Outline::of(job))
            });
            if due {
                let began = cpu_time();
                checkpoints.extend(roster.checkpoint(job, round.clock));
                let packing = REST_PER_BYTE * job.size_estimate().try_into().unwrap_or(u32::MAX);
                let rest = SOONEST.max((cpu_time() - began) * REST + packing);
                self.saved.insert(
                    job.record,
                    Saved { outline: Outline::of(job), updated: job.updated, at: now, rest },
                );
            }
        }
        if !checkpoints.is_empty() {
            self.saved = jobs.filter_map(|job| self.saved.remove_entry(&job.record)).collect();
        }
        self.history.save(checkpoints, Vec::new());
    }

    /// Makes a job due at once.
    pub fn hasten(&mut self, record: u64) {
        self.saved.remove(&record);
    }

    /// Whether the history has been given this very view.
    pub fn has(&self, job: &Job) -> bool {
        self.saved.get(&job.record).is_some_and(|saved| saved.updated == job.updated)
    }

    /// Keeps the history's clock right. Raises an event if the history has failed, recovered, first lost
    /// something or run out of space.
    pub fn check(&mut self, round: &Round) {
        self.history.set_clock(round.clock.steady());
        let (status, raise) =
            (self.history.status(), |said| round.events.raise(Event::of_node(EventKind::History, said)));
        if status.failure != self.told.failure {
            raise(status.failure.clone().unwrap_or_else(|| "The history works again.".to_owned()));
        }
        status.loss.iter().filter(|_| self.told.loss.is_none()).cloned().for_each(raise);
        self.told = status;
        let now = round.clock.now();
        if self.told_of_eviction.is_none_or(|told| now.since(told) >= EVICTION_NOTICE_EVERY)
            && let Some(Evicted { jobs, events, greatest_holder }) = self.history.take_evicted()
        {
            let size = ByteSize(round.settings.history.max_size).display().si();
            let said = format!(
                "The history is full at {size}, so it deletes the oldest jobs and events of whoever holds most, \
                 before history.keep_for has passed. Newly deleted jobs: {jobs}; events: {events}. \
                 Raise history.max_size to keep more."
            );
            // Everyone sees the event, so only the log names a user.
            let holder = greatest_holder.map(|it| format!(" The greatest share: {it}.")).unwrap_or_default();
            tracing::warn!("{said}{holder}");
            raise(said);
            self.told_of_eviction = Some(now);
        }
    }

    pub fn save_events(&self, events: Vec<Arc<Event>>) {
        self.history.save(Vec::new(), events);
    }

    pub fn close(&self) {
        self.history.close();
    }
}

/// Stores a map whose keys JSON cannot hold as a list of pairs.
pub(super) mod pairs {
    use std::collections::HashMap;
    use std::hash::Hash;

    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    pub fn serialize<K: Serialize, V: Serialize, S: Serializer>(
        map: &HashMap<K, V>,
        out: S,
    ) -> Result<S::Ok, S::Error> {
        out.collect_seq(map)
    }

    pub fn deserialize<'de, K, V, D>(stored: D) -> Result<HashMap<K, V>, D::Error>
    where
        K: Deserialize<'de> + Eq + Hash,
        V: Deserialize<'de>,
        D: Deserializer<'de>,
    {
        Vec::deserialize(stored).map(HashMap::from_iter)
    }
}
