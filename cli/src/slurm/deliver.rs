//! Fetches the reports of ended jobs from the daemon, and clears their notes.

use std::path::Path;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, anyhow, bail, ensure};
use gputally_daemon::spool::Note;
use gputally_proto::v1 as pb;
use rustix::io::Errno;
use tonic::{Code, Response};

use super::notes::{Spool, dated};
use super::{Site, place};
use crate::client::Client;
use crate::print;

/// How long a daemon that answers may take to end a job. After its start it first waits for its drivers.
const PATIENCE: Duration = Duration::from_secs(20);
const RETRY: Duration = Duration::from_millis(40);
/// The age at which a report is given up, so that a node with no daemon does not fill its spool.
const OLDEST: Duration = Duration::from_secs(7 * 24 * 60 * 60);

/// Writes the report of the note `first`, and then the others that are owed.
#[tokio::main(flavor = "current_thread")]
pub async fn flush(site: &Site, spool: &Spool, first: Option<&Path>) -> Result<()> {
    let mut owed = spool.owed()?;
    let is_stale = |note: &Note| note.ended.is_some_and(|ended| ended + OLDEST < SystemTime::now());
    owed.retain(|(path, note)| !is_stale(note) || std::fs::remove_file(path).is_err());
    if owed.is_empty() {
        return Ok(());
    }
    owed.sort_by_key(|(path, _)| Some(path.as_path()) != first);
    let client = Client::connect(&site.runtime_dir).await?;
    let (mut lock, mut failures, mut progress) = (None, 0, Instant::now());
    let mut complain = |error| {
        print::error(&if first.is_some() { dated(error) } else { error });
        failures += 1;
    };
    for (path, note) in owed {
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
            // With no Prolog, a requeued job has not run here again, and the daemon's is an earlier run.
            Some(_) if note.started.is_none() && note.restarts > 0 => Ok(()),
            Some(job) => write(site, &note, &job),
            None if note.started.is_none() => Ok(()),
            None => {
                complain(anyhow!("the daemon has not ended {} yet; its log may say why", note.id()));
                continue;
            }
        };
        progress = Instant::now();
        let is_still_owed = written.as_ref().is_err_and(may_pass);
        if let Err(error) = written {
            let yet = if is_still_owed { " yet" } else { "" };
            complain(error.context(format!("no report was written for {}{yet}", note.id())));
        }
        if !is_still_owed {
            let _ = std::fs::remove_file(path);
        }
    }
    ensure!(
        failures == 0,
        "reports not written: {failures}; `gputally report ID --json` gives those that the daemon has"
    );
    Ok(())
}

/// Whether the fault is the file system's, and not that of the path or its rights.
fn may_pass(error: &anyhow::Error) -> bool {
    let passing = [Errno::NOSPC, Errno::DQUOT, Errno::ROFS, Errno::IO, Errno::STALE, Errno::TIMEDOUT];
    error.downcast_ref().and_then(Errno::from_io_error).is_some_and(|code| passing.contains(&code))
}

/// The final report of the note's run, or `None` if the daemon has none by [`PATIENCE`] after `since`.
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
            _ if since.elapsed() >= PATIENCE => return Ok(None),
            _ => tokio::time::sleep(RETRY.max(since.elapsed() / 8)).await,
        }
    }
}

async fn job(client: &Client, id: &str) -> Result<Option<pb::Job>> {
    let request = pb::GetJobRequest { id: id.to_owned(), ..Default::default() };
    let answer = client.call(async |service| match service.get_job(request).await {
        Err(status) if [Code::NotFound, Code::Unavailable].contains(&status.code()) => {
            Ok(Response::new(None))
        }
        answer => Ok(answer?.map(|answer| answer.job)),
    });
    answer.await
}

fn is_later(job: &pb::Job, note: &Note) -> bool {
    note.started.is_some() && time(job.start_time) > note.ended
}

/// Once a job is requeued, its ID means the next run, and the note's is listed as `ID~N`.
async fn earlier_run(client: &Client, note: &Note) -> Result<Option<pb::Job>> {
    let since = note.started.and_then(|started| started.duration_since(SystemTime::UNIX_EPOCH).ok());
    let seconds = since.unwrap_or_default().as_secs().cast_signed();
    let ended_after = Some(pbjson_types::Timestamp { seconds, nanos: 0 });
    let mut request = pb::ListJobsRequest { include_ended: true, ended_after, ..Default::default() };
    let plain = |id: &str| id.split('~').next().unwrap_or(id).to_owned();
    loop {
        let page = client.call(async |service| service.list_jobs(request.clone()).await).await?;
        let is_it = |job: &&pb::Job| {
            (plain(&job.id) == note.id() || job.alias == Some(note.id()))
                && time(job.end_time) >= note.started
                && !is_later(job, note)
        };
        if let Some(run) = page.jobs.iter().find(is_it) {
            // The other nodes' files have the plain ID.
            return Ok(job(client, &run.id).await?.map(|job| pb::Job { id: plain(&job.id), ..job }));
        }
        if page.next_page_token.is_empty() {
            return Ok(None);
        }
        request.page_token = page.next_page_token;
    }
}

fn time(stamp: Option<pbjson_types::Timestamp>) -> Option<SystemTime> {
    let (seconds, nanos) = (stamp?.seconds.try_into().ok()?, stamp?.nanos.try_into().ok()?);
    SystemTime::UNIX_EPOCH.checked_add(Duration::new(seconds, nanos))
}

fn write(site: &Site, note: &Note, job: &pb::Job) -> Result<()> {
    if !site.settings.slurm.reports {
        return Ok(());
    }
    if job.uid != note.uid || is_later(job, note) {
        bail!("another job has that ID by now; `gputally jobs --all` lists both");
    }
    place::write(&site.settings.slurm.report_dir, note, &print::json(job)?)
        .with_context(|| format!("cannot write under {}", site.settings.slurm.report_dir.display()))
}
