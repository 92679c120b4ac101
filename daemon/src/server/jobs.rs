//! Finds jobs, in memory and then in the history.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use gputally_api::wire;
use gputally_model::report::{Job, JobId};
use gputally_proto::v1 as pb;
use tonic::Status;

use super::access::Caller;
use super::messages;
use super::page::Page;
use crate::handles::Handles;
use crate::history::{JobFilter, StoredJob};
use crate::snapshot::Snapshot;

/// Comes between a job's ID and its record in a page's keys, and sorts before any letter of an ID.
const SEPARATOR: char = '\u{1}';

pub fn window(seconds: Option<f64>) -> Result<Option<Duration>, Status> {
    let window = |seconds| {
        let window = Duration::try_from_secs_f64(seconds).ok().filter(|window| !window.is_zero());
        window.ok_or_else(|| {
            Status::invalid_argument("window_seconds must be positive, or absent for the whole job")
        })
    };
    seconds.map(window).transpose()
}

pub async fn find(
    handles: &Handles,
    snapshot: &Snapshot,
    caller: &Caller,
    id: &str,
) -> Result<Arc<Job>, Status> {
    let missing = match caller.job(snapshot, id) {
        Ok(job) => return Ok(Arc::clone(job)),
        Err(missing) => missing,
    };
    let Some((history, scope)) = handles.history.as_ref().zip(caller.stored_jobs(snapshot)) else {
        return Err(missing);
    };
    let id = id.to_owned();
    let found = history.ask(caller.is_operator, move |store| {
        match (store.job(&id, None, scope)?, JobId::split(&id)) {
            (None, Some((id, number))) => store.job(id, Some(number), scope),
            (found, _) => Ok(found),
        }
    });
    match found.await {
        Ok(Some(stored)) => {
            let live = snapshot.jobs.iter().find(|job| job.record == stored.job.record);
            Ok(live.cloned().unwrap_or_else(|| named(snapshot, caller, stored)))
        }
        Ok(None) => Err(missing),
        Err(problem) => Err(Status::unavailable(format!("the job is not in memory. {problem}"))),
    }
}

pub async fn list(
    handles: &Handles,
    snapshot: &Snapshot,
    caller: &Caller,
    request: pb::ListJobsRequest,
) -> Result<pb::ListJobsResponse, Status> {
    let mut page = Page::new("jobs", request.page_size, &request.page_token)?;
    let (window, ended_after) =
        (window(request.window_seconds)?, messages::time("ended_after", request.ended_after)?);
    let wanted = |job: &&Arc<Job>| job.ended.is_none_or(|end| request.include_ended && end > ended_after);
    let live = caller.jobs(snapshot).filter(wanted);
    let mut jobs: Vec<_> = live.map(|job| (key(job.id.as_str(), job.record), Arc::clone(job))).collect();
    let mut history_problem = String::new();
    let scope = caller.stored_jobs(snapshot).filter(|_| request.include_ended);
    if let Some((history, scope)) = handles.history.as_ref().zip(scope) {
        let (id, record) = page.after().and_then(|key| key.rsplit_once(SEPARATOR)).unwrap_or_default();
        let filter = JobFilter {
            scope,
            after: (id.to_owned(), record.parse().unwrap_or(0)),
            ended_after,
            in_full: window.is_some(),
            limit: page.size(),
        };
        let live: HashSet<_> = snapshot.jobs.iter().map(|job| job.record).collect();
        let found =
            history.ask(caller.is_operator, move |store| store.jobs(&filter, |it| !live.contains(&it)));
        match found.await {
            Ok(batch) => {
                page.stop_at(batch.stopped_at.map(|(id, record)| key(&id, record)));
                let keyed =
                    |one: StoredJob| (key(one.job.id.as_str(), one.job.record), named(snapshot, caller, one));
                jobs.extend(batch.items.into_iter().map(keyed));
                history_problem = history.status().problem();
            }
            Err(problem) => history_problem = problem,
        }
    }
    let (jobs, next_page_token) =
        page.of(jobs.into_iter(), |job| wire::job(&snapshot.node.hostname, &job, window));
    Ok(pb::ListJobsResponse { jobs, next_page_token, history_problem })
}

fn key(id: &str, record: u64) -> String {
    format!("{id}{SEPARATOR}{record:020}")
}

/// An ID means the latest job that had it, of those that the caller sees.
fn named(
    snapshot: &Snapshot,
    caller: &Caller,
    StoredJob { number, superseded, mut job }: StoredJob,
) -> Arc<Job> {
    if superseded || snapshot.job(job.id.as_str()).is_some_and(|live| caller.sees(live)) {
        job.id = job.id.numbered(number);
    }
    Arc::new(job)
}
