//! Nomad: `nomad.slice/[POOL.slice/]ALLOCATION.TASK.scope`, and `nomad/[POOL/]ALLOCATION.TASK` on cgroup v1.

use super::scheduler::{Scheduler, is_hex};

/// A job is one allocation, and its tasks are its steps.
pub(super) const NOMAD: Scheduler = Scheduler {
    source: "nomad",
    job,
    step: |directory, _| (allocation_and_task(directory).map(|(_, task)| task.to_owned()), None),
    ..Scheduler::PLAIN
};

fn job(above: &[&str], directory: &str) -> Option<String> {
    let is_under_nomad = above.iter().rev().take(2).any(|it| ["nomad", "nomad.slice"].contains(it));
    allocation_and_task(directory).filter(|_| is_under_nomad).map(|(allocation, _)| allocation.to_owned())
}

fn allocation_and_task(directory: &str) -> Option<(&str, &str)> {
    let (allocation, task) = directory.strip_suffix(".scope").unwrap_or(directory).split_once('.')?;
    (allocation.len() == 36 && is_hex(&allocation.replace('-', ""), 32)).then_some((allocation, task))
}
