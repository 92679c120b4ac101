//! The methods on jobs, which are found in memory and then in the history.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use gputally_api::wire;
use gputally_model::costs::Costs;
use gputally_model::report::{Job, JobId, Process};
use gputally_model::secrets;
use gputally_proto::v1 as pb;
use tokio::sync::oneshot;
use tonic::Status;

use super::access::{Answer, Call, Caller};
use super::messages;
use super::page::Page;
use crate::commands::{Command, CommandError, JobCommand};
use crate::handles::Handles;
use crate::history::{JobFilter, StoredJob};
use crate::jobs::RegisterRequest;
use crate::places::Demangler;
use crate::snapshot::Snapshot;

/// The right is checked before any look at the request, so that the answer tells nothing of other users' jobs.
const CHANGE_JOBS: &str = "register and end jobs";
/// Comes between a job's ID and its record in a page's keys, and sorts before any letter of an ID.
const SEPARATOR: char = '\u{1}';
/// After this, a report gives the kernels' names as they are.
const DEMANGLE_TIMEOUT: Duration = Duration::from_secs(3);

fn window(seconds: Option<f64>) -> Result<Option<Duration>, Status> {
    let window = |seconds| {
        let window = Duration::try_from_secs_f64(seconds).ok().filter(|window| !window.is_zero());
        window.ok_or_else(|| {
            Status::invalid_argument("window_seconds must be positive, or absent for the whole job")
        })
    };
    seconds.map(window).transpose()
}

pub async fn find(Call { handles, snapshot, caller }: Call<'_>, id: &str) -> Answer<Arc<Job>> {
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

pub async fn list(call: Call<'_>, request: pb::ListJobsRequest) -> Answer<pb::ListJobsResponse> {
    let Call { handles, snapshot, caller } = call;
    let mut page = Page::new("jobs", request.page_size, &request.page_token)?;
    let (window, ended_after) =
        (window(request.window_seconds)?, messages::time("ended_after", request.ended_after)?);
    let wanted = |job: &&Arc<Job>| job.ended.is_none_or(|end| request.include_ended && end > ended_after);
    let live = caller.jobs(snapshot).filter(wanted);
    let mut jobs: Vec<_> = live.map(|job| (key(job.id.as_str(), job.record), Arc::clone(job))).collect();
    let mut history_problem = String::new();
    let scope = caller.stored_jobs(snapshot).filter(|_| request.include_ended);
    if let Some((history, scope)) = handles.history.as_ref().zip(scope) {
        let (id, record) = page.after.and_then(|key| key.rsplit_once(SEPARATOR)).unwrap_or_default();
        let filter = JobFilter {
            scope,
            after: (id.to_owned(), record.parse().unwrap_or(0)),
            ended_after,
            in_full: window.is_some(),
            limit: page.size,
        };
        let live: HashSet<_> = snapshot.jobs.iter().map(|job| job.record).collect();
        let found =
            history.ask(caller.is_operator, move |store| store.jobs(&filter, |it| !live.contains(&it)));
        match found.await {
            Ok(batch) => {
                page.stop = batch.stopped_at.map(|(id, record)| key(&id, record));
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
fn named(snapshot: &Snapshot, caller: &Caller, stored: StoredJob) -> Arc<Job> {
    let StoredJob { number, superseded, mut job } = stored;
    if superseded || snapshot.job(job.id.as_str()).is_some_and(|live| caller.sees(live)) {
        job.id = job.id.numbered(number);
    }
    Arc::new(job)
}

pub async fn get(call: Call<'_>, request: pb::GetJobRequest) -> Answer<pb::GetJobResponse> {
    let window = window(request.window_seconds)?;
    let mut found = find(call, &request.id).await?;
    if !call.caller.sees_stacks() {
        Arc::make_mut(&mut found).stacks = None;
    }
    if found.costs.kernels.rows.iter().any(Demangler::is_mangled) {
        let (demangler, mut costs) = (Arc::clone(&call.handles.demangler), Costs::clone(&found.costs));
        let work = async {
            let mut demangler = demangler.lock_owned().await;
            let (reply, answer) = oneshot::channel();
            let fill_in = move || {
                demangler.fill_in(&mut costs.kernels.rows);
                let _ = reply.send(costs);
            };
            std::thread::Builder::new().name("demangle".into()).spawn(fill_in).ok()?;
            answer.await.ok()
        };
        if let Ok(Some(costs)) = tokio::time::timeout(DEMANGLE_TIMEOUT, work).await {
            Arc::make_mut(&mut found).costs = Arc::new(costs);
        }
    }
    let timelines = match (request.include_timeline, request.include_process_timelines) {
        (_, true) => wire::Timelines::Processes,
        (true, false) => wire::Timelines::Job,
        (false, false) => wire::Timelines::None,
    };
    Ok(pb::GetJobResponse {
        job: Some(wire::report(&call.snapshot.node.hostname, &found, window, timelines)),
    })
}

pub async fn get_stacks(call: Call<'_>, request: pb::GetStacksRequest) -> Answer<pb::GetStacksResponse> {
    if !call.caller.sees_stacks() {
        call.caller.may("see a job's stacks")?;
    }
    let job = find(call, &request.job_id).await?;
    if job.ended.is_some() {
        return Ok(wire::stacks(job.stacks.as_deref()));
    }
    let (reply, answer) = oneshot::channel();
    call.handles.commands.send(Command::Stacks(job.record, reply));
    let outcome =
        answer.await.map_err(|_| Status::unavailable("the job has just ended, or the daemon is stopping"))?;
    Ok(wire::stacks(Some(&outcome.map_err(Status::failed_precondition)?.merged)))
}

pub async fn list_processes(
    call: Call<'_>,
    request: pb::ListProcessesRequest,
) -> Answer<pb::ListProcessesResponse> {
    let page = Page::new("processes", request.page_size, &request.page_token)?;
    let call = Call { snapshot: &call.handles.snapshot_with_threads().await, ..call };
    let jobs = match request.job_id.as_str() {
        "" => call.caller.jobs(call.snapshot).cloned().collect(),
        id => vec![find(call, id).await?],
    };
    let keyed = jobs.iter().flat_map(|job| keyed_processes(job, request.include_ended));
    let (processes, next_page_token) =
        page.of(keyed, |(job, process)| wire::process(job, process, call.snapshot.threads(process)));
    Ok(pb::ListProcessesResponse { processes, next_page_token })
}

/// A PID comes again after `exec`, so the key also counts its lives.
fn keyed_processes(job: &Job, include_ended: bool) -> impl Iterator<Item = (String, (&Job, &Process))> {
    let mut lives = HashMap::<u32, u32>::new();
    job.processes.iter().filter_map(move |process| {
        let life = lives.entry(process.pid).or_default();
        *life += 1;
        let listed = include_ended || process.ended.is_none();
        listed.then(|| (format!("{} {:010} {life:06}", job.id, process.pid), (job, &**process)))
    })
}

pub async fn register(call: Call<'_>, request: pb::RegisterJobRequest) -> Answer<pb::RegisterJobResponse> {
    let pb::RegisterJobRequest { id, uid, pid, cgroup, devices, total_nodes, command, alias } = request;
    call.caller.may(CHANGE_JOBS)?;
    let uid = uid.ok_or_else(|| Status::invalid_argument("give the job's user in uid"))?;
    let devices = devices.map(|list| list.names);
    let command = command.map(|text| secrets::mask(&text));
    let order = RegisterRequest { id, alias, uid, command, pid, cgroup, devices, nodes: total_nodes };
    Ok(pb::RegisterJobResponse { job: ask(call.handles, JobCommand::Register(Box::new(order))).await? })
}

pub async fn end(call: Call<'_>, request: pb::EndJobRequest) -> Answer<pb::EndJobResponse> {
    call.caller.may(CHANGE_JOBS)?;
    Ok(pb::EndJobResponse { job: ask(call.handles, JobCommand::End(request.id)).await? })
}

async fn ask(handles: &Handles, command: JobCommand) -> Result<Option<pb::Job>, Status> {
    let id = handles.commands.ask(command).await.map_err(|error| match error {
        CommandError::Invalid(why) => Status::invalid_argument(why),
        CommandError::NoSuchJob(why) => Status::not_found(why),
        CommandError::NotNow(why) => Status::unavailable(why),
    })?;
    let snapshot = handles.snapshot();
    let job = snapshot.job(id.as_str());
    Ok(job.map(|job| wire::report(&snapshot.node.hostname, job, None, wire::Timelines::None)))
}
