//! Works out which job a user means by part of an ID, or by none.

use std::time::Duration;

use anyhow::{Result, bail};
use gputally_api::wire::decode_timestamp;
use gputally_proto::v1::{GetJobRequest, Job, ListJobsRequest};
use itertools::Itertools;

use crate::client::{Client, NoSuchJob, time_ago};

/// The latest job is looked for among those of the last day first, since the whole history can be long.
const RECENT: Duration = Duration::from_secs(24 * 60 * 60);
const MAX_NAMED: usize = 5;

/// The ID of the job that `given` names, or of the user's latest job.
pub async fn resolve(client: &Client, given: Option<&str>) -> Result<String> {
    let Some(given) = given else { return latest(client).await };
    let missing = match client.job(GetJobRequest { id: given.to_owned(), ..Default::default() }).await {
        Err(error) if error.is::<NoSuchJob>() => error,
        found => return found.map(|_| given.to_owned()),
    };
    let jobs = client.jobs(&ListJobsRequest { include_ended: true, ..Default::default() }).await?.jobs;
    match matching(&jobs, given)[..] {
        [] => Err(missing),
        [id] => Ok(id.to_owned()),
        ref ids => {
            let more = if ids.len() > MAX_NAMED { ", …" } else { "" };
            let named = ids.iter().take(MAX_NAMED).join(", ");
            bail!("\"{given}\" fits {} jobs ({named}{more}); give more of the ID", ids.len())
        }
    }
}

async fn latest(client: &Client) -> Result<String> {
    let user = rustix::process::geteuid().as_raw();
    for ended_after in [Some(time_ago(RECENT)), None] {
        let request = ListJobsRequest { include_ended: true, ended_after, ..Default::default() };
        let own = client.jobs(&request).await?.jobs.into_iter().filter(|job| job.uid == user);
        if let Some(job) = own.max_by_key(|job| job.start_time.map(decode_timestamp)) {
            return Ok(job.id);
        }
    }
    bail!("you have no job on this node; `gputally jobs --all` lists those that you may see")
}

/// The IDs that have `given` after their kind, or else those that start with it, with or without their kind.
fn matching<'a>(jobs: &'a [Job], given: &str) -> Vec<&'a str> {
    let without_kind = |id: &'a str| id.split_once(':').map_or(id, |(_, name)| name);
    // Job 12 is not job 123.
    let is_number = given.rsplit(':').next().is_some_and(|name| name.parse::<u64>().is_ok());
    let starts = |id: &str| {
        let splits_number = |rest: &str| {
            is_number && rest.split(['.', '@']).next().is_some_and(|it| it.parse::<u64>().is_ok())
        };
        !given.is_empty() && id.strip_prefix(given).is_some_and(|rest| !splits_number(rest))
    };
    let find = |fits: &dyn Fn(&'a str) -> bool| -> Vec<&'a str> {
        // An ID with a tilde is that of an earlier job whose ID has been used again.
        let current = jobs.iter().filter(|job| !job.id.contains('~'));
        let fitting = current.filter(|job| fits(&job.id) || job.alias.as_deref().is_some_and(fits));
        fitting.map(|job| &*job.id).collect()
    };
    let exact = find(&|id| without_kind(id) == given);
    if exact.is_empty() { find(&|id| starts(id) || starts(without_kind(id))) } else { exact }
}

#[test]
fn a_number_or_a_prefix_names_a_job() {
    let ids = "slurm:12 slurm:123 slurm:12~4 run:123 pbs:77.server docker:45ab3 docker:45ac0 launch:900";
    let jobs: Vec<_> = ids.split(' ').map(|id| Job { id: id.into(), ..Job::default() }).collect();
    for (given, expected) in [
        ("12", "slurm:12"),
        ("123", "slurm:123 run:123"),
        ("77", "pbs:77.server"),
        ("45ab", "docker:45ab3"),
        ("45", "docker:45ab3 docker:45ac0"),
        ("la", "launch:900"),
        ("9", ""),
        ("launch:90", ""),
        ("", ""),
    ] {
        assert_eq!(matching(&jobs, given).join(" "), expected, "{given}");
    }
}
