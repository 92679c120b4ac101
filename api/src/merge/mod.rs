//! One report from those of a job's nodes.
//!
//! Rows of processes and devices are carried over. Every other message is built with all of its fields
//! named, so a new field does not compile until it has a rule. Keep `..Default::default()` out of this module.

mod figures;
mod group;
mod identity;
mod job;
mod part;
mod verdict;

use anyhow::{Result, bail};
use gputally_proto::v1::Job;
use itertools::{Either, Itertools};

pub use self::part::Origin;
use self::part::{grouped, list};

/// A node's name, and its report or a clause that says why there is none.
pub type Answer = (String, Result<Job, String>);

/// Fails if no node gave a report, or if the reports are not of one job.
pub fn merge(answers: Vec<Answer>, origin: Origin) -> Result<Job> {
    let (parts, missing): (_, Vec<_>) = answers.into_iter().partition_map(|(node, answer)| match answer {
        Ok(job) => Either::Left((node, job)),
        Err(problem) => Either::Right((node, problem)),
    });
    let parts = identity::without_copies(parts, origin);
    if parts.is_empty() {
        let problems = grouped(missing.iter().map(|(node, problem)| (problem, node)));
        let causes = problems.iter().map(|(problem, nodes)| format!("{}: {problem}", list(nodes))).join("; ");
        bail!("no node gave a report ({causes})");
    }
    if let Some(id) = group::id(&parts) {
        identity::check_pods(&parts, origin)?;
        let pods = group::current_pods(parts);
        let missing = if group::has_all_ranks(&pods) { &[] } else { &missing[..] };
        return Ok(Job { id, alias: None, ..job::merge(pods, missing) });
    }
    identity::check(&parts, origin)?;
    Ok(job::merge(parts, &missing))
}
