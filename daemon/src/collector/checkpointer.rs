//! Decides when jobs are saved to the history, and reports the history's troubles as events.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use bytesize::ByteSize;
use gputally_model::report::{Event, EventKind, Job};
use gputally_model::{DeviceId, Nanos};

use super::context::PollContext;
use super::job_table::JobTable;
use crate::history::{Evicted, History, Restored, Status};
use crate::os::{Clock, cpu_time};

/// The least time between two checkpoints of a running job.
const MIN_PERIOD: Duration = Duration::from_secs(1);
/// After a checkpoint, a job waits this many times as long as that took, unless one is due anyway.
const BACKOFF_FACTOR: u32 = 1000;
/// The further wait for each byte, which the history's thread has to compress and write.
const BACKOFF_PER_BYTE: Duration = Duration::from_micros(10);
/// The least time between two events that tell of deletions for lack of space.
const EVICTION_NOTICE_EVERY: Duration = Duration::from_secs(3600);

/// The figures that cannot be read again from segments, and so are saved soon after they change.
#[derive(PartialEq)]
struct KeyFigures {
    processes: u64,
    running: usize,
    devices: usize,
    reserved: Vec<DeviceId>,
    nodes: Option<u32>,
    labels: usize,
    ended: Option<SystemTime>,
    is_suspended: bool,
}

impl KeyFigures {
    fn of(job: &Job) -> Self {
        Self {
            processes: job.unlisted_processes.saturating_add(job.processes.len() as u64),
            running: job.processes.iter().filter(|process| process.ended.is_none()).count(),
            devices: job.devices.len(),
            reserved: job.allocation.as_ref().map(|it| it.reserved.clone()).unwrap_or_default(),
            nodes: job.nodes,
            labels: job.labels.len(),
            ended: job.ended,
            is_suspended: job.timeline.is_suspended(),
        }
    }
}

struct Saved {
    key_figures: KeyFigures,
    updated: SystemTime,
    at: Nanos,
    backoff: Duration,
}

pub(super) struct Checkpointer {
    history: History,
    /// What the events have said of the history so far.
    reported: Status,
    /// When an event last told of deletions for lack of space.
    eviction_reported: Option<Nanos>,
    /// The latest checkpoint of each job in memory, by record.
    saved: HashMap<u64, Saved>,
}

impl Checkpointer {
    /// Also fills the job table with the jobs that an earlier daemon saved.
    pub fn new(history: History, restored: Restored, job_table: &mut JobTable, clock: &mut Clock) -> Self {
        let saved = restored.jobs.iter().map(|job| {
            let (key_figures, updated) = (KeyFigures::of(&job.view), job.view.updated);
            (job.view.record, Saved { key_figures, updated, at: Nanos(0), backoff: MIN_PERIOD })
        });
        let saved = saved.collect();
        history.set_clock(clock.steady());
        history.save(job_table.restore(restored, clock), Vec::new());
        Self { history, reported: Status::default(), eviction_reported: None, saved }
    }

    /// Saves the jobs that are due. `jobs` are the reports of all jobs in the table.
    pub fn save_jobs(&mut self, jobs: &[Arc<Job>], job_table: &mut JobTable, poll: &PollContext) {
        // A job that has just been registered is due at once.
        job_table.registered.drain(..).for_each(|record| _ = self.saved.remove(&record));
        let (now, mut checkpoints) = (poll.clock.now(), Vec::new());
        for job in jobs {
            let due = self.saved.get(&job.record).is_none_or(|saved| {
                let age = now.since(saved.at);
                // A session's job ends with each of its processes, so only its first end is urgent.
                let has_just_ended = job.ended.is_some() && saved.key_figures.ended.is_none();
                saved.updated != job.updated
                    && (poll.last
                        || age >= poll.settings.history.checkpoint_every
                        || (age >= saved.backoff || has_just_ended)
                            && saved.key_figures != KeyFigures::of(job))
            });
            if due {
                let began = cpu_time();
                checkpoints.extend(job_table.checkpoint(job, poll.clock));
                let packing = BACKOFF_PER_BYTE * job.size_estimate().try_into().unwrap_or(u32::MAX);
                let backoff = MIN_PERIOD.max((cpu_time() - began) * BACKOFF_FACTOR + packing);
                let saved =
                    Saved { key_figures: KeyFigures::of(job), updated: job.updated, at: now, backoff };
                self.saved.insert(job.record, saved);
            }
        }
        if !checkpoints.is_empty() {
            self.saved = jobs.iter().filter_map(|job| self.saved.remove_entry(&job.record)).collect();
        }
        self.history.save(checkpoints, Vec::new());
    }

    /// Whether the history has been given this very view.
    pub fn has(&self, job: &Job) -> bool {
        self.saved.get(&job.record).is_some_and(|saved| saved.updated == job.updated)
    }

    /// Keeps the history's clock right. Raises an event if the history has failed, recovered, first lost
    /// something or run out of space.
    pub fn check(&mut self, poll: &PollContext) {
        self.history.set_clock(poll.clock.steady());
        let (status, raise) =
            (self.history.status(), |message| poll.events.raise(Event::of_node(EventKind::History, message)));
        if status.failure != self.reported.failure {
            raise(status.failure.clone().unwrap_or_else(|| "The history works again.".to_owned()));
        }
        status.loss.iter().filter(|_| self.reported.loss.is_none()).cloned().for_each(raise);
        self.reported = status;
        let now = poll.clock.now();
        if self.eviction_reported.is_none_or(|reported| now.since(reported) >= EVICTION_NOTICE_EVERY)
            && let Some(Evicted { jobs, events, greatest_holder }) = self.history.take_evicted()
        {
            let size = ByteSize(poll.settings.history.max_size).display().si();
            let message = format!(
                "The history is full at {size}, so it deletes the oldest jobs and events of whoever holds most, \
                 before history.keep_for has passed. Newly deleted jobs: {jobs}; events: {events}. \
                 Raise history.max_size to keep more."
            );
            // Everyone sees the event, so only the log names a user.
            let holder = greatest_holder.map(|it| format!(" The greatest share: {it}.")).unwrap_or_default();
            tracing::warn!("{message}{holder}");
            raise(message);
            self.eviction_reported = Some(now);
        }
    }

    /// See [`History::unwritten_jobs`].
    pub fn unwritten_jobs(&self) -> Vec<(u32, usize)> {
        self.history.unwritten_jobs()
    }

    pub fn save_events(&self, events: Vec<Arc<Event>>) {
        self.history.save(Vec::new(), events);
    }

    pub fn close(&self) {
        self.history.close();
    }
}
