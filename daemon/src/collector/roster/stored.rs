//! A job's checkpoint. It holds all that the collector knows of the job, down to its place in each
//! process's ring, so that a restart is no different from a pause.

use std::sync::Arc;

use gputally_model::report::{self};
use gputally_model::{Interval, Nanos, ProcessNumber};
use serde::{Deserialize, Serialize};

use super::{JobNumber, Roster};
use crate::collector::job::Job;
use crate::history::{Checkpoint, Restored};
use crate::jobs::JobKey;
use crate::segments::Clock;

/// Later releases must read this too: a new field of it, or of anything in it, needs a default.
#[derive(Serialize, Deserialize)]
pub(super) struct State<K, J> {
    at: Nanos,
    clock: (u64, Nanos),
    counter: u64,
    number: u64,
    keys: Vec<K>,
    serials: Vec<ProcessNumber>,
    job: J,
}

impl Roster {
    /// The checkpoint of a job that has just been updated to this view.
    pub fn checkpoint(&self, view: &Arc<report::Job>, clock: &Clock) -> Option<Checkpoint> {
        let (number, job) = self.jobs.iter().find(|(_, job)| job.record == view.record)?;
        let state = State {
            at: clock.now(),
            clock: clock.origin(),
            counter: self.counter,
            number: number.0,
            keys: self.numbers.iter().filter(|(_, own)| *own == number).map(|(key, _)| key).collect(),
            serials: job.serials(),
            job,
        };
        let state = serde_json::to_vec(&state)
            .inspect_err(|error| tracing::error!("cannot save {}: {error}", job.id));
        Some(Checkpoint { view: Arc::clone(view), state: state.unwrap_or_default().into() })
    }

    /// Takes back an earlier daemon's jobs. Gives the final form of those that ran and cannot be gone on with.
    pub fn restore(&mut self, restored: Restored, clock: &mut Clock) -> Vec<Checkpoint> {
        self.record = restored.latest_record;
        let mut abandoned = Vec::new();
        for Checkpoint { view, state } in restored.jobs {
            match serde_json::from_slice::<State<JobKey, Job>>(&state) {
                Ok(state) if self.has_room_for(&state) => self.take_back(state, view, clock),
                _ if view.ended.is_some() => {}
                outcome => {
                    let why = outcome
                        .map_or_else(|error| error.to_string(), |_| "a later job has its place".into());
                    tracing::warn!("job {} ends at its last checkpoint: {why}", view.id);
                    abandoned.push(Checkpoint {
                        view: Arc::new(Arc::unwrap_or_clone(view).cut_short()),
                        state: Arc::new([]),
                    });
                }
            }
        }
        abandoned
    }

    /// It has none if a daemon in between could not read the history, and began the job anew.
    fn has_room_for(&self, State { number, keys, job, .. }: &State<JobKey, Job>) -> bool {
        !self.jobs.contains_key(&JobNumber(*number))
            && self.jobs.values().all(|other| other.id != job.id)
            && keys.iter().all(|key| !self.numbers.contains_key(key))
            && job.running.values().all(|process| !self.homes.contains_key(&process.serial()))
    }

    fn take_back(&mut self, state: State<JobKey, Job>, view: Arc<report::Job>, clock: &mut Clock) {
        let (number, mut job) = (JobNumber(state.number), state.job);
        clock.adopt(state.clock);
        job.restore(view, state.serials, Interval { start: state.at, end: clock.now() });
        for process in job.running.values() {
            self.homes.insert(process.serial(), number);
            self.by_pid.entry(process.identity.pid).or_insert(process.serial());
        }
        self.counted.extend(&job.tenure.counted);
        self.counter = self.counter.max(state.counter);
        self.numbers.extend(state.keys.into_iter().map(|key| (key, number)));
        self.jobs.insert(number, job);
    }
}
