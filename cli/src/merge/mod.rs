//! One report from those of a job's nodes: `report --nodes` and `report --merge`.

pub mod decode;
mod figures;
pub mod files;
mod hostlist;
mod identity;
pub mod remote;
mod verdict;

use std::collections::{HashMap, HashSet};

use anyhow::{Result, bail};
use gputally_proto::v1::{self as pb, Job, JobState, UnseenKind};

use self::figures::Figures;

/// The nodes that one line names.
const NAMED: usize = 8;

/// A node's name, and its report or a clause that says why there is none.
pub type Answer = (String, Result<Job, String>);
type Part = (String, Job);

/// Where the reports come from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Origin {
    Files,
    Daemons,
}

impl Origin {
    /// What an error calls a node's report.
    fn name(self, node: &str) -> String {
        if self == Self::Files { format!("{node}.json") } else { node.to_owned() }
    }
}

pub fn merge(answers: Vec<Answer>, origin: Origin) -> Result<Job> {
    let (mut parts, mut missing) = (Vec::<Part>::new(), Vec::new());
    for (node, answer) in answers {
        match answer {
            Ok(job) => parts.push((node, job)),
            Err(problem) => missing.push((node, problem)),
        }
    }
    let parts = identity::without_copies(parts, origin);
    let absences = by_text(missing.iter().map(|(node, problem)| (node, problem.as_str(), ())));
    if parts.is_empty() {
        let causes: Vec<_> =
            absences.iter().map(|(nodes, problem, ())| format!("{nodes}: {problem}")).collect();
        bail!("no node gave a report ({})", causes.join("; "));
    }
    identity::check(&parts, origin)?;
    let mut job = add_up(&parts);
    job.verdict = verdict::merge(&parts, missing.len(), job.state() == JobState::Ended);
    job.unseen = unseen(&job, &parts, &absences, missing.len());
    job.nodes = parts.iter().map(|(node, part)| summary(node, part)).collect();
    job.nodes.extend(missing.into_iter().map(|(name, problem)| pb::NodePart {
        name,
        problem,
        ..Default::default()
    }));
    Ok(job)
}

/// As in a daemon, a number counts once however many of the job's steps have a rank of that number.
fn ranks(parts: &[Part]) -> u32 {
    let mut seen = HashSet::new();
    let each = parts.iter().map(|(_, job)| {
        let own: HashSet<_> = job.processes.iter().filter_map(|row| row.rank).collect();
        let repeated = own.into_iter().filter(|&rank| !seen.insert(rank)).count();
        job.local_ranks.saturating_sub(repeated.try_into().unwrap_or(u32::MAX))
    });
    each.fold(0, u32::saturating_add)
}

fn add_up(parts: &[Part]) -> Job {
    let jobs = || parts.iter().map(|(_, job)| job);
    let (first, running) = (&parts[0].1, jobs().any(|job| job.state() != JobState::Ended));
    let allocation = jobs().filter_map(|job| job.allocation.clone()).reduce(|one, other| pb::Allocation {
        evidence: one.evidence.max(other.evidence),
        held_seconds: one.held_seconds.max(other.held_seconds),
        unconfirmed_devices: one.unconfirmed_devices.saturating_add(other.unconfirmed_devices),
        unconfirmed_reason: one.unconfirmed_reason.or(other.unconfirmed_reason),
    });
    let whole = parts.iter().map(|(node, job)| {
        (
            node.as_str(),
            job,
            Figures {
                elapsed: job.elapsed_seconds,
                host: job.host,
                mpi: job.mpi,
                devices: job.devices.clone(),
            },
        )
    });
    let held = allocation.as_ref().filter(|_| {
        jobs()
            .all(|job| job.efficiency.is_some_and(|it| it.gpu_allocation_use.is_some()) || job.host.is_none())
    });
    let (figures, efficiency) = figures::merge(whole.collect(), held.map(|held| held.held_seconds));
    let rows = parts.iter().flat_map(|(node, job)| {
        job.processes.iter().map(|row| pb::Process { node: Some(node.clone()), ..row.clone() })
    });
    let mut processes: Vec<_> = rows.collect();
    processes.sort_by_key(|row| (row.rank.is_none(), row.rank));
    let (regions, mut steps) = (regions(parts), HashSet::new());
    let order = |time: &pbjson_types::Timestamp| (time.seconds, time.nanos);
    Job {
        id: first.id.clone(),
        hostname: list(&parts.iter().map(|(node, _)| node).collect::<Vec<_>>()),
        uid: first.uid,
        command: first.command.clone(),
        state: if running { JobState::Running } else { JobState::Ended }.into(),
        start_time: jobs().filter_map(|job| job.start_time).min_by_key(order),
        end_time: jobs().filter_map(|job| job.end_time).max_by_key(order).filter(|_| !running),
        elapsed_seconds: figures.elapsed,
        window_seconds: first.window_seconds,
        host: figures.host,
        mpi: figures.mpi,
        efficiency: Some(efficiency),
        devices: figures.devices,
        totals: jobs().filter_map(|job| job.totals).reduce(figures::totals),
        local_ranks: ranks(parts),
        total_ranks: jobs().filter_map(|job| job.total_ranks).max(),
        process_count: jobs().map(|job| job.process_count).fold(0, u64::saturating_add),
        running_process_count: jobs().map(|job| job.running_process_count).fold(0, u32::saturating_add),
        processes,
        region_count: regions.len().try_into().unwrap_or(u32::MAX),
        regions,
        allocation,
        total_nodes: jobs().filter_map(|job| job.total_nodes).max(),
        resources: jobs().map(|job| job.resources.unwrap_or_default()).reduce(figures::resources),
        alias: first.alias.clone(),
        labels: first.labels.clone(),
        steps: jobs().flat_map(|job| &job.steps).filter(|step| steps.insert(*step)).cloned().collect(),
        ..Job::default()
    }
}

fn regions(parts: &[Part]) -> Vec<pb::Region> {
    let all =
        parts.iter().flat_map(|part| part.1.regions.iter().map(move |region| (&region.name, (part, region))));
    let merged = grouped(all).into_iter().map(|(name, namesakes)| {
        let regions = || namesakes.iter().map(|(_, region)| *region);
        let each = namesakes.iter().map(|((node, job), it)| {
            (
                node.as_str(),
                job,
                Figures {
                    elapsed: it.elapsed_seconds,
                    host: it.host,
                    mpi: it.mpi,
                    devices: it.devices.clone(),
                },
            )
        });
        let (figures, efficiency) = figures::merge(each.collect(), None);
        let mut processes: Vec<_> = regions().flat_map(|region| region.processes.clone()).collect();
        processes.sort_by_key(|row| (row.rank.is_none(), row.rank));
        pb::Region {
            name: name.clone(),
            entries: regions().map(|region| region.entries).fold(0, u64::saturating_add),
            open: regions().any(|region| region.open),
            process_count: regions().map(|region| region.process_count).fold(0, u64::saturating_add),
            local_ranks: regions().map(|region| region.local_ranks).fold(0, u64::saturating_add),
            elapsed_seconds: figures.elapsed,
            host: figures.host,
            mpi: figures.mpi,
            efficiency: Some(efficiency),
            devices: figures.devices,
            processes,
        }
    });
    merged.collect()
}

fn summary(node: &str, job: &Job) -> pb::NodePart {
    pb::NodePart {
        name: node.to_owned(),
        problem: String::new(),
        state: job.state,
        elapsed_seconds: Some(job.elapsed_seconds),
        ranks: Some(job.local_ranks),
        devices: job.devices.len().try_into().ok(),
        efficiency: figures::of_node(job),
        verdict: job.verdict.as_ref().map(|verdict| verdict.kind),
    }
}

fn unseen(job: &Job, parts: &[Part], absences: &[(String, &str, ())], absent: usize) -> Vec<pb::Unseen> {
    let gap = |kind: UnseenKind, description| pb::Unseen { kind: kind.into(), description };
    let left_out = |(nodes, problem, ()): &(_, _, _)| format!("The figures leave out {nodes}: {problem}.");
    let mut gaps: Vec<_> = absences.iter().map(|it| gap(UnseenKind::NodeMissing, left_out(it))).collect();
    gaps.extend(identity::doubt(parts).map(|description| gap(UnseenKind::DifferentCommands, description)));
    if let Some(total) = job.total_nodes.filter(|&total| parts.len() + absent < total as usize) {
        gaps.push(gap(
            UnseenKind::NodeMissing,
            format!("The figures cover {} of the job's {total} nodes.", parts.len()),
        ));
    }
    if let Some(total) = job.total_ranks.filter(|&total| job.local_ranks < total) {
        gaps.push(gap(
            UnseenKind::RanksElsewhere,
            format!("The figures cover {} of {total} ranks.", job.local_ranks),
        ));
    }
    let own = parts
        .iter()
        .flat_map(|(node, job)| job.unseen.iter().map(move |it| (node, it.description.as_str(), it.kind)));
    let own = by_text(own.filter(|(.., kind)| *kind != UnseenKind::RanksElsewhere as i32));
    gaps.extend(
        own.into_iter()
            .map(|(nodes, said, kind)| pb::Unseen { kind, description: format!("{nodes}: {said}") }),
    );
    gaps
}

/// Each text once, with the nodes that gave it.
fn by_text<'a, K: Copy + Eq + std::hash::Hash>(
    all: impl Iterator<Item = (&'a String, &'a str, K)>,
) -> Vec<(String, &'a str, K)> {
    let groups = grouped(all.map(|(node, text, kind)| ((text, kind), node)));
    groups.into_iter().map(|((text, kind), nodes)| (list(&nodes), text, kind)).collect()
}

/// The values of each key, in the order in which the keys first came.
fn grouped<K: Copy + Eq + std::hash::Hash, V>(all: impl Iterator<Item = (K, V)>) -> Vec<(K, Vec<V>)> {
    let (mut groups, mut places) = (Vec::<(K, Vec<V>)>::new(), HashMap::new());
    for (key, value) in all {
        let place = *places.entry(key).or_insert_with(|| {
            groups.push((key, Vec::new()));
            groups.len() - 1
        });
        groups[place].1.push(value);
    }
    groups
}

fn list(nodes: &[&String]) -> String {
    let named: Vec<_> = nodes.iter().take(NAMED).map(|node| node.as_str()).collect();
    let more = nodes.len() - named.len();
    named.join(", ") + &if more > 0 { format!(" and {more} more") } else { String::new() }
}
