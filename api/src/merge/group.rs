//! The pods of one Kubernetes workload, which are jobs of their own to the daemons.

use std::cmp::Reverse;
use std::collections::HashSet;

use gputally_model::report::pod::{self, Group};
use gputally_proto::v1::{Job, JobState, VerdictKind};
use itertools::Itertools;

use super::part::Part;
use crate::wire::decode_timestamp;

/// The ID of the group, if the parts are two or more of its pods.
pub fn id(parts: &[Part]) -> Option<String> {
    let group = parts.iter().map(|(_, job)| Group::of(&job.labels)).all_equal_value().ok()??;
    (!parts.iter().map(|(_, job)| &job.id).all_equal()).then(|| group.id())
}

/// Names each part after its pod, and leaves out a pod that has ended if a later one has taken over its ranks or its work.
pub fn current_pods(mut parts: Vec<Part>) -> Vec<Part> {
    parts.sort_by_key(|(_, job)| Reverse(job.start_time.map(decode_timestamp)));
    let retried = retried(&parts);
    let mut later = HashSet::new();
    parts.retain(|(_, job)| {
        let ranks = shared_ranks(job);
        let has_ended = job.state() == JobState::Ended || job.running_process_count == 0;
        let is_replaced = has_ended && !ranks.is_disjoint(&later);
        later.extend(ranks);
        !is_replaced && !retried.contains(&job.id)
    });
    let named = parts.into_iter().map(|(node, job)| (job.labels.get(pod::POD).cloned().unwrap_or(node), job));
    named.sorted_by(|one, other| one.0.cmp(&other.0)).collect()
}

/// The pods that have failed on their own, and after which another pod was started for the same work.
/// A controller makes its name in the same way, but for the random last part.
fn retried(parts: &[Part]) -> HashSet<String> {
    let start = |job: &Job| job.start_time.map(decode_timestamp);
    let stem = |job: &Job| Some(job.labels.get(pod::POD)?.rsplit_once('-')?.0.to_owned());
    let pods = parts.iter().map(|(_, job)| job);
    let latest = pods.clone().map(|job| (stem(job), start(job))).into_grouping_map().max();
    let is_retried = |job: &&Job| {
        let last_end = job.processes.iter().filter_map(|it| it.end_time).map(decode_timestamp).max();
        job.verdict.as_ref().is_some_and(|verdict| verdict.kind() == VerdictKind::Failed)
            && job.running_process_count == 0
            && shared_ranks(job).is_empty()
            && last_end.is_some_and(|end| latest[&stem(job)] > Some(end))
    };
    pods.filter(is_retried).map(|job| job.id.clone()).collect()
}

/// Whether the pods have every rank of their launch, so that no node which gave no answer has one.
pub fn has_all_ranks(parts: &[Part]) -> bool {
    let seen = parts.iter().flat_map(|(_, job)| shared_ranks(job)).unique().count();
    parts.iter().filter_map(|(_, job)| job.total_ranks).max().is_some_and(|total| seen >= total as usize)
}

/// A pod's ranks, unless it has all of its launch's, as in a sweep of independent runs.
fn shared_ranks(job: &Job) -> HashSet<u32> {
    let is_part = job.total_ranks.is_some_and(|total| job.local_ranks < total);
    job.processes.iter().filter_map(|process| process.rank).filter(|_| is_part).collect()
}
