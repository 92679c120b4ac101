//! Finds the pods that `NAMESPACE/NAME` means: one pod, or else those of a group.

use anyhow::Result;
use gputally_api::merge::{Answer, Origin, merge};
use gputally_api::wire::decode_timestamp;
use gputally_model::report::pod::{self, Group};
use gputally_proto::v1::{GetJobRequest, Job, ListJobsRequest};
use itertools::{Either, Itertools};

use crate::client::{Client, NoSuchJob};

/// A node's name, and its pods or a clause that says why they are unknown.
pub type NodePods = (String, Result<Vec<Job>, String>);

pub fn is_pod_name(id: &str) -> bool {
    id.contains('/') && !id.contains(':')
}

/// The pods of one daemon that the request's ID may mean. There may be none.
pub async fn on_node(client: &Client, request: &GetJobRequest) -> Result<Vec<Job>> {
    match client.job(request.clone()).await {
        Err(error) if error.is::<NoSuchJob>() => {}
        found => return Ok(vec![found?]),
    }
    let mut jobs = client.jobs(&ListJobsRequest { include_ended: true, ..Default::default() }).await?.jobs;
    jobs.retain(|job| Group::of(&job.labels).is_some_and(|group| group.id() == request.id));
    let mut pods = Vec::new();
    for job in of_latest_group(jobs) {
        pods.push(client.job(GetJobRequest { id: job.id, ..request.clone() }).await?);
    }
    Ok(pods)
}

/// One report from all that the nodes have. `None` if they all answered, and have nothing.
pub fn joined(id: &str, nodes: Vec<NodePods>) -> Result<Option<Job>> {
    let (found, silent): (Vec<_>, Vec<Answer>) =
        nodes.into_iter().partition_map(|(node, answer)| match answer {
            Ok(pods) => Either::Left(pods),
            Err(problem) => Either::Right((node, Err(problem))),
        });
    let (named, grouped): (Vec<_>, Vec<_>) =
        found.into_iter().flatten().partition(|job| job.id == id || job.alias.as_deref() == Some(id));
    if let Some(pod) = named.into_iter().max_by_key(start) {
        return Ok(Some(pod));
    }
    let mut pods = of_latest_group(grouped);
    if silent.is_empty() && pods.len() <= 1 {
        return Ok(pods.pop());
    }
    let pods = pods.into_iter().map(|job| (job.labels.get(pod::POD).unwrap_or(&job.id).clone(), Ok(job)));
    merge(pods.chain(silent).collect(), Origin::Daemons).map(Some)
}

/// A name that has been used again means its latest workload.
fn of_latest_group(mut jobs: Vec<Job>) -> Vec<Job> {
    let uid = |job: &Job| job.labels.get(pod::GROUP_UID).cloned();
    let latest = jobs.iter().max_by_key(|job| start(job)).map(uid);
    jobs.retain(|job| Some(uid(job)) == latest);
    jobs
}

fn start(job: &Job) -> Option<std::time::SystemTime> {
    job.start_time.map(decode_timestamp)
}
