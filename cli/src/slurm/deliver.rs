//! Fetches the reports of ended jobs from the daemon, and clears their notes.

use std::path::Path;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, bail, ensure};
use gputally_daemon::spool::Note;
use gputally_proto::v1 as pb;
use tonic::{Code, Response};

use super::notes::Spool;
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
    let (mut lock, mut failures) = (None, 0);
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
        let written = match report(&client, &note).await? {
            Some(job) => write(site, &note, &job),
            None if note.started.is_none() => Ok(()),
            None => {
                print::warning(&format!("the daemon has not ended {} yet; its log may say why", note.id()));
                failures += 1;
                continue;
            }
        };
        if let Err(error) = written {
            print::error(&error.context(format!("no report was written for {}", note.id())));
            failures += 1;
        }
        let _ = std::fs::remove_file(path);
    }
    ensure!(
        failures == 0,
        "reports not written: {failures}; `gputally report ID --json` gives those that the daemon has"
    );
    Ok(())
}

/// The job's final report, or `None` if the daemon has none.
async fn report(client: &Client, note: &Note) -> Result<Option<pb::Job>> {
    let (request, began) = (pb::GetJobRequest { id: note.id(), ..Default::default() }, Instant::now());
    while began.elapsed() < PATIENCE {
        let answer = client.call(async |service| match service.get_job(request.clone()).await {
            Err(status) if [Code::NotFound, Code::Unavailable].contains(&status.code()) => {
                Ok(Response::new(None))
            }
            answer => Ok(answer?.map(|answer| answer.job)),
        });
        match answer.await? {
            Some(job) if job.end_time.is_some() && time(job.end_time) >= note.started => {
                return Ok(Some(job));
            }
            None if note.started.is_none() => return Ok(None),
            _ => tokio::time::sleep(RETRY.max(began.elapsed() / 8)).await,
        }
    }
    Ok(None)
}

fn time(stamp: Option<pbjson_types::Timestamp>) -> Option<SystemTime> {
    let (seconds, nanos) = (stamp?.seconds.try_into().ok()?, stamp?.nanos.try_into().ok()?);
    SystemTime::UNIX_EPOCH.checked_add(Duration::new(seconds, nanos))
}

fn write(site: &Site, note: &Note, job: &pb::Job) -> Result<()> {
    if !site.settings.slurm.reports {
        return Ok(());
    }
    if job.uid != note.uid || note.started.is_some() && time(job.start_time) > note.ended {
        bail!("another job has that ID by now; `gputally jobs --all` lists both");
    }
    place::write(&site.settings.slurm.report_dir, note, &print::json(job)?)
        .with_context(|| format!("cannot write under {}", site.settings.slurm.report_dir.display()))
}
