//! A job's checkpoint holds all that the collector knows of the job, down to its position in each
//! process's ring, so that a restart is no different from a pause.

use std::sync::Arc;

use gputally_model::{Interval, Nanos, ProcessNumber, report};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::scheduled::root_key;
use super::table::{JobNumber, JobTable};
use super::upgrade::{VERSION, salvage, upgrade};
use crate::collector::job::Job;
use crate::history::{Checkpoint, Restored};
use crate::jobs::JobKey;
use crate::os::{Clock, Pid, Stat};

/// The JSON pointers whose members are decoded one by one if the whole cannot be.
const DIVISIBLE: [&str; 5] = ["", "/job", "/job/running", "/job/usage", "/job/tenure"];
const MEASUREMENTS: &str = "the processes that had ended, and the times of work on devices";

/// A later release must read this too: give a new field a default, or raise [`VERSION`].
#[derive(Serialize, Deserialize)]
pub(super) struct State<J = Job> {
    #[serde(default)]
    version: u64,
    at: Nanos,
    clock: (u64, Nanos),
    counter: u64,
    number: u64,
    keys: Vec<JobKey>,
    #[serde(rename = "serials")]
    process_numbers: Vec<ProcessNumber>,
    job: J,
}

impl JobTable {
    /// The checkpoint of a job that has just been updated to this view.
    pub fn checkpoint(&self, view: &Arc<report::Job>, clock: &Clock) -> Option<Checkpoint> {
        let (number, job) = self.jobs.iter().find(|(_, job)| job.record == view.record)?;
        let keys =
            self.numbers.iter().filter(|(_, own)| *own == number).map(|(key, _)| key.clone()).collect();
        let state = State {
            version: VERSION,
            at: clock.now(),
            clock: clock.origin(),
            counter: self.counter,
            number: number.0,
            keys,
            process_numbers: job.process_numbers(),
            job,
        };
        let state = serde_json::to_vec(&state)
            .inspect_err(|error| tracing::error!("cannot save {}: {error}", job.id));
        Some(Checkpoint { view: Arc::clone(view), state: state.unwrap_or_default().into() })
    }

    /// Restores an earlier daemon's jobs. Gives the final reports of running jobs that cannot be resumed.
    pub fn restore(&mut self, restored: Restored, clock: &mut Clock) -> Vec<Checkpoint> {
        self.record = restored.latest_record;
        let mut abandoned = Vec::new();
        for Checkpoint { view, state } in restored.jobs {
            match decode(&state, &view, clock) {
                Ok((state, lost)) if self.has_room_for(&state) => self.resume_job(state, &lost, view, clock),
                _ if view.ended.is_some() => {}
                outcome => {
                    let why = outcome.err().unwrap_or("a later job has its place".into());
                    tracing::warn!("job {} ends at its last checkpoint: {why}", view.id);
                    abandoned.push(Checkpoint {
                        view: Arc::new(Arc::unwrap_or_clone(view).cut_short()),
                        state: Arc::default(),
                    });
                }
            }
        }
        abandoned
    }

    /// The job's ID, keys or numbers are taken if a daemon in between could not read the history, and began it anew.
    fn has_room_for(&self, State { number, keys, job, .. }: &State) -> bool {
        !self.jobs.contains_key(&JobNumber(*number))
            && self.jobs.values().all(|other| other.id != job.id)
            && keys.iter().all(|key| !self.numbers.contains_key(key))
            && job.running.values().all(|process| !self.job_of.contains_key(&process.number()))
    }

    fn resume_job(&mut self, state: State, lost: &[String], view: Arc<report::Job>, clock: &mut Clock) {
        let (number, mut job) = (JobNumber(state.number), state.job);
        clock.adopt(state.clock);
        let numbers =
            state.process_numbers.iter().map(|it| it.0).chain((number.0 != view.record).then_some(number.0));
        self.counter = numbers.fold(self.counter.max(state.counter), u64::max);
        job.restore(
            Arc::clone(&view),
            state.process_numbers.clone(),
            Interval { start: state.at, end: clock.now() },
        );
        for path in lost {
            tracing::warn!("job {} goes on without {path} of its checkpoint, which cannot be read", job.id);
            job.lost.extend(describe(path).map(Arc::from));
            if path == "/job/usage/regions" {
                job.reset_regions();
            }
        }
        if needs_reset(lost, &view, &state.process_numbers) {
            job.lost.insert(MEASUREMENTS.into());
            job.reset_measurements();
        }
        for (&process_number, process) in state.process_numbers.iter().zip(&view.processes) {
            if process.ended.is_none() && !job.running.contains_key(&process_number) {
                job.forget(process_number);
            }
        }
        for process in job.running.values() {
            self.job_of.insert(process.number(), number);
            self.by_pid.entry(process.identity.pid).or_insert(process.number());
        }
        self.counted.extend(&job.lifecycle.counted);
        self.numbers.extend(state.keys.into_iter().map(|key| (key, number)));
        self.jobs.insert(number, Box::new(job));
    }
}

/// Decodes a checkpoint, with fresh parts in place of those that cannot be read. Gives their JSON pointers too.
fn decode(bytes: &[u8], view: &report::Job, clock: &Clock) -> Result<(State, Vec<String>), String> {
    let stored = upgrade(serde_json::from_slice(bytes).map_err(|error| error.to_string())?)?;
    match State::deserialize(&stored) {
        Ok(state) => return Ok((state, Vec::new())),
        Err(error) if view.ended.is_some() => return Err(error.to_string()),
        Err(_) => {}
    }
    let (now, key) = (clock.now(), root_key(view.id.as_str()));
    let users_key = (view.uid != 0).then(|| JobKey { uid: view.uid, ..key.clone() });
    let fresh = State {
        version: VERSION,
        at: now.before(clock.wall(now).duration_since(view.updated).unwrap_or_default()),
        clock: clock.origin(),
        counter: 0,
        // A record is a time in microseconds, which the counter never reaches.
        number: view.record,
        keys: std::iter::once(key).chain(users_key).collect(),
        process_numbers: Vec::new(),
        job: Job::new(view.id.clone(), view.record, view.uid, Arc::clone(&view.command), view.started),
    };
    let (mut whole, mut lost) = (serde_json::to_value(fresh).map_err(|error| error.to_string())?, Vec::new());
    let is_valid = |value: &Value| <State>::deserialize(value).is_ok();
    salvage(&mut whole, &stored, "", &DIVISIBLE, &is_valid, &mut lost);
    let state = <State>::deserialize(&whole).map_err(|error| error.to_string())?;
    // A job that is over is better served by the figures of its last report than by none.
    let runs =
        |process: &Arc<report::Process>| process.ended.is_none() && Stat::of(Pid(process.pid)).is_some();
    if needs_reset(&lost, view, &state.process_numbers)
        && !state.job.lifecycle.is_scheduled()
        && !view.processes.iter().any(runs)
    {
        return Err(format!("{} cannot be read", lost.join(", ")));
    }
    Ok((state, lost))
}

/// Whether the rest of the measurements would be wrong without the `lost` parts. A process that is read anew
/// would add its work on devices to the ledger a second time.
fn needs_reset(lost: &[String], view: &report::Job, process_numbers: &[ProcessNumber]) -> bool {
    let processes = process_numbers.iter().zip(&view.processes);
    let on_devices =
        processes.filter(|(_, process)| process.devices.iter().any(|device| device.counts.is_some()));
    let paths: Vec<_> =
        on_devices.map(|(process_number, _)| format!("/job/running/{}", process_number.0)).collect();
    lost.iter().any(|path| match path.as_str() {
        "/serials" | "/job" | "/job/running" | "/job/ended" => true,
        "/job/usage" | "/job/usage/ledger" | "/job/usage/devices" => true,
        _ => paths.contains(path),
    })
}

/// What the report lacks without a part of the checkpoint. `None` if it lacks nothing, or [`MEASUREMENTS`].
fn describe(path: &str) -> Option<&'static str> {
    match path.split('/').skip(1).collect::<Vec<_>>()[..] {
        ["job", "running", _] => Some("a process, unless that still runs"),
        ["job", "usage", "regions"] => Some("the regions"),
        ["job", "unmeasured"] => Some("the processes that are not measured"),
        ["job", "costs"] => Some("the calls and kernels of the processes that had ended"),
        ["job", "tenure", "holdings"] => Some("the allocation"),
        ["job", "tenure", "meter"] => Some("CPU time and memory"),
        ["job"] | ["job", "tenure", ..] => Some("the job's registration, cgroups and labels"),
        [
            "job",
            "judge" | "running" | "usage" | "ended" | "id" | "record" | "uid" | "command" | "started",
            ..,
        ] => None,
        ["job", _] => Some("the job's counts and peaks"),
        _ => None,
    }
}
