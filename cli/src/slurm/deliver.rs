//! Fetches the reports of ended jobs from the daemon, and clears their notes.

use std::path::Path;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, anyhow, bail, ensure};
use gputally_api::wire;
use gputally_daemon::settings::Slurm;
use gputally_daemon::spool::Note;
use gputally_proto::v1 as pb;
use pbjson_types::Timestamp;
use rustix::io::Errno;
use tonic::{Code, Response};

use super::notes::{Spool, with_time};
use super::report_file;
use crate::client::{Client, Service};
use crate::print;

/// How long a responsive daemon may take to end a job. After its start it first waits for its drivers.
const JOB_END_TIMEOUT: Duration = Duration::from_secs(20);
const MIN_BACKOFF: Duration = Duration::from_millis(40);
/// The age at which a pending report is dropped, so that a node with no daemon does not fill its spool.
const MAX_NOTE_AGE: Duration = Duration::from_secs(7 * 24 * 60 * 60);

/// Writes the report of the note `first`, and then the other pending reports.
#[tokio::main(flavor = "current_thread")]
pub async fn flush(runtime_dir: &Path, settings: &Slurm, spool: &Spool, first: Option<&Path>) -> Result<()> {
    let mut pending = spool.pending()?;
    let is_stale = |note: &Note| note.ended.is_some_and(|ended| ended + MAX_NOTE_AGE < SystemTime::now());
    pending.retain(|(path, note)| !is_stale(note) || std::fs::remove_file(path).is_err());
    if pending.is_empty() {
        return Ok(());
    }
    pending.sort_by_key(|(path, _)| Some(path.as_path()) != first);
    let client = Client::connect(runtime_dir).await?;
    let (mut lock, mut failures, mut progress) = (None, 0, Instant::now());
    let mut report_failure = |error| {
        print::error(&if first.is_some() { with_time(error) } else { error });
        failures += 1;
    };
    for (path, note) in pending {
        if Some(path.as_path()) != first && lock.is_none() {
            lock = spool.lock(first.is_none());
            if lock.is_none() {
                break;
            }
        }
        if !path.exists() {
            continue;
        }
        // A daemon that does not answer for one job will not for the next.
        let written = match report(&client, &note, progress).await? {
            // With no Prolog, a requeued job has not run here again, so the daemon's job is an earlier run.
            Some(_) if note.started.is_none() && note.restarts > 0 => Ok(()),
            Some(job) => write(settings, &note, &job),
            None if note.started.is_none() => Ok(()),
            None => {
                report_failure(anyhow!("the daemon has not ended {} yet; its log may say why", note.id()));
                continue;
            }
        };
        progress = Instant::now();
        let will_retry = written.as_ref().is_err_and(is_transient);
        if let Err(error) = written {
            let yet = if will_retry { " yet" } else { "" };
            report_failure(error.context(format!("no report was written for {}{yet}", note.id())));
        }
        if !will_retry {
            let _ = std::fs::remove_file(path);
        }
    }
    ensure!(
        failures == 0,
        "reports not written: {failures}; `gputally report ID --json` gives those that the daemon has"
    );
    Ok(())
}

/// Whether the error comes from the file system's state, and not from the path or its permissions.
fn is_transient(error: &anyhow::Error) -> bool {
    let transient = [Errno::NOSPC, Errno::DQUOT, Errno::ROFS, Errno::IO, Errno::STALE, Errno::TIMEDOUT];
    error.downcast_ref().and_then(Errno::from_io_error).is_some_and(|code| transient.contains(&code))
}

/// The final report of the note's run, or `None` if the daemon has none by [`JOB_END_TIMEOUT`] after `since`.
async fn report(client: &Client, note: &Note, since: Instant) -> Result<Option<pb::Job>> {
    loop {
        let mut found = job(client, &note.id()).await?;
        if found.as_ref().is_some_and(|job| is_later(job, note)) {
            found = earlier_run(client, note).await?.or(found.filter(|job| job.end_time.is_some()));
        }
        match found {
            Some(job) if job.end_time.is_some() && time(job.end_time) >= note.started => {
                return Ok(Some(job));
            }
            None if note.started.is_none() => return Ok(None),
            _ if since.elapsed() >= JOB_END_TIMEOUT => return Ok(None),
            _ => tokio::time::sleep(MIN_BACKOFF.max(since.elapsed() / 8)).await,
        }
    }
}

async fn job(client: &Client, id: &str) -> Result<Option<pb::Job>> {
    let request = pb::GetJobRequest { id: id.to_owned(), ..Default::default() };
    let if_known =
        async |service: &mut Service, request: pb::GetJobRequest| match service.get_job(request).await {
            Err(status) if [Code::NotFound, Code::Unavailable].contains(&status.code()) => {
                Ok(Response::new(None))
            }
            answer => Ok(answer?.map(|answer| answer.job)),
        };
    client.call(if_known, request).await
}

fn is_later(job: &pb::Job, note: &Note) -> bool {
    note.started.is_some() && time(job.start_time) > note.ended
}

/// Once a job is requeued, its ID means the next run, and the note's is listed as `ID~N`.
async fn earlier_run(client: &Client, note: &Note) -> Result<Option<pb::Job>> {
    let ended_after = note.started.map(|time| Timestamp { nanos: 0, ..wire::timestamp(time) });
    let request = pb::ListJobsRequest { include_ended: true, ended_after, ..Default::default() };
    let plain = |id: &str| id.split('~').next().unwrap_or(id).to_owned();
    let is_this_run = |job: &pb::Job| {
        (plain(&job.id) == note.id() || job.alias == Some(note.id()))
            && time(job.end_time) >= note.started
            && !is_later(job, note)
    };
    let Some(run) = client.jobs(&request).await?.jobs.into_iter().find(is_this_run) else { return Ok(None) };
    // The other nodes' files have the plain ID.
    Ok(job(client, &run.id).await?.map(|job| pb::Job { id: plain(&job.id), ..job }))
}

fn time(stamp: Option<Timestamp>) -> Option<SystemTime> {
    stamp.map(wire::decode_timestamp)
}

fn write(settings: &Slurm, note: &Note, job: &pb::Job) -> Result<()> {
    if !settings.reports {
        return Ok(());
    }
    if job.uid != note.uid || is_later(job, note) {
        bail!("another job has that ID by now; `gputally jobs --all` lists both");
    }
    report_file::write(&settings.report_dir, note, &print::json(job)?)
        .with_context(|| format!("cannot write under {}", settings.report_dir.display()))
}
