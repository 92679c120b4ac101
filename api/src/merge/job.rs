//! The rule by which each field of a job and of its regions is merged.

use std::collections::{BTreeMap, HashMap, HashSet};

use gputally_model::Spread;
use gputally_model::costs::{Costs, REPORTED};
use gputally_model::stacks::Stacks;
use gputally_proto::v1::{self as pb, Job, JobState, UnseenKind};
use itertools::Itertools;

use super::figures::{self, Figures};
use super::part::{Part, grouped, list};
use super::{identity, verdict};
use crate::wire::{self, Wire, decode_timestamp};

/// A node that gave no report, and why.
type Missing = (String, String);

/// `parts` must not be empty.
pub fn merge(parts: Vec<Part>, missing: &[Missing]) -> Job {
    let mut merged = without_rows(&parts, missing);
    // The rows are most of a large job's report, so they are moved and not copied.
    merged.processes.reserve_exact(parts.iter().map(|(_, job)| job.processes.len()).sum());
    let places = HashMap::<_, _>::from_iter(merged.regions.iter().map(|it| it.name.clone()).zip(0..));
    for (node, job) in parts {
        let rows = job.processes.into_iter().map(|row| pb::Process { node: Some(node.clone()), ..row });
        merged.processes.extend(rows);
        for region in job.regions {
            merged.regions[places[&region.name]].processes.extend(region.processes);
        }
    }
    merged.processes.sort_by_cached_key(|row| (row.rank.is_none(), row.rank));
    for region in &mut merged.regions {
        region.processes.sort_by_cached_key(|row| (row.rank.is_none(), row.rank));
    }
    wire::with_fitted_advice(merged)
}

fn without_rows(parts: &[Part], missing: &[Missing]) -> Job {
    let jobs = || parts.iter().map(|(_, job)| job);
    let first = &parts[0].1;
    // A node may know only one of a job's two IDs, or have seen only the scheduler's processes, which are root's.
    let named = jobs().find(|job| job.alias.is_some()).unwrap_or(first);
    let owned = jobs().find(|job| job.uid != 0).unwrap_or(first);
    let running = jobs().any(|job| job.state() != JobState::Ended);
    let allocation = jobs().filter_map(|job| job.allocation.clone()).reduce(wire::merge_allocation);
    let is_known = jobs().all(|job| figures::held(job).is_some() || job.host.is_none());
    let held = allocation.as_ref().filter(|_| is_known).map(|it| it.held_seconds);
    let each = parts.iter().map(|part| (part, Figures::of_job(&part.1)));
    let (figures, efficiency) = figures::merge(each.collect(), held);
    let regions = regions(parts);
    let (local_ranks, total_ranks) = (ranks(parts), total_ranks(parts));
    let total_nodes = jobs().filter_map(|job| job.total_nodes).max();
    let kept = wire::stacks(Stacks::merge(jobs().filter_map(wire::decode_job_stacks).collect()).as_ref());
    let [calls, call_sites, kernels] = wire::costs(&Costs::sum(jobs().map(wire::decode_costs), REPORTED));
    Job {
        calls,
        call_sites,
        kernels,
        stacks: kept.stacks,
        stacks_time: kept.time,
        stacks_omitted_threads: kept.omitted_threads,
        id: named.id.clone(),
        alias: named.alias.clone(),
        hostname: list(parts.iter().map(|(node, _)| node)),
        uid: owned.uid,
        command: owned.command.clone(),
        state: if running { JobState::Running } else { JobState::Ended }.into(),
        start_time: jobs().filter_map(|job| job.start_time).min_by_key(|&time| decode_timestamp(time)),
        end_time: jobs()
            .filter_map(|job| job.end_time)
            .max_by_key(|&time| decode_timestamp(time))
            .filter(|_| !running),
        elapsed_seconds: figures.elapsed,
        suspended_seconds: jobs().map(|job| job.suspended_seconds).fold(0.0, f64::max),
        window_seconds: first.window_seconds,
        host: figures.host,
        mpi: figures.mpi,
        efficiency: Some(efficiency),
        devices: figures.devices,
        totals: jobs().filter_map(|job| job.totals).reduce(wire::merge_totals),
        local_ranks,
        total_ranks,
        process_count: jobs().map(|job| job.process_count).fold(0, u64::saturating_add),
        running_process_count: jobs().map(|job| job.running_process_count).fold(0, u32::saturating_add),
        processes: Vec::new(),
        unseen: unseen(parts, missing, total_nodes, local_ranks, total_ranks),
        region_count: regions.len().try_into().unwrap_or(u32::MAX),
        regions,
        // The nodes' slices begin at different times, and their clocks may disagree.
        timeline: Vec::new(),
        verdict: verdict::merge(parts, missing.len(), !running),
        allocation,
        total_nodes,
        resources: jobs().map(|job| job.resources.unwrap_or_default()).reduce(wire::merge_resources),
        labels: labels(parts),
        steps: jobs().flat_map(|job| &job.steps).unique().cloned().collect(),
        nodes: parts.iter().map(node).chain(missing.iter().map(missing_node)).collect(),
    }
}

/// Each node knows how many ranks were launched, but only its own spawned ones.
fn total_ranks(parts: &[Part]) -> Option<u32> {
    let spawned = |job: &Job| {
        u32::try_from(job.processes.iter().filter(|row| row.spawned && row.rank.is_some()).count())
            .unwrap_or(0)
    };
    let launched =
        parts.iter().filter_map(|(_, job)| Some(job.total_ranks?.saturating_sub(spawned(job)))).max();
    Some(parts.iter().map(|(_, job)| spawned(job)).fold(launched?, u32::saturating_add))
}

/// As in a daemon, a rank number counts once however many of the job's steps have it.
fn ranks(parts: &[Part]) -> u32 {
    let mut seen = HashSet::new();
    let each = parts.iter().map(|(_, job)| {
        let own = job.processes.iter().filter_map(|row| row.rank.filter(|_| !row.spawned));
        let repeated = own.unique().filter(|&rank| !seen.insert(rank)).count();
        job.local_ranks.saturating_sub(repeated.try_into().unwrap_or(u32::MAX))
    });
    each.fold(0, u32::saturating_add)
}

/// The labels on which no two nodes disagree. Each node's own are in its [`pb::NodePart`].
fn labels(parts: &[Part]) -> BTreeMap<String, String> {
    let by_name = grouped(parts.iter().flat_map(|(_, job)| &job.labels)).into_iter();
    let agreed = by_name.filter(|(_, values)| values.iter().all_equal());
    agreed.map(|(name, values)| (name.clone(), values[0].clone())).collect()
}

fn regions(parts: &[Part]) -> Vec<pb::Region> {
    let all =
        parts.iter().flat_map(|part| part.1.regions.iter().map(move |region| (&region.name, (part, region))));
    let merged = grouped(all).into_iter().map(|(name, on_nodes)| {
        let regions = || on_nodes.iter().map(|(_, region)| *region);
        let each = on_nodes.iter().map(|&(part, region)| (part, Figures::of_region(region)));
        let (figures, efficiency) = figures::merge(each.collect(), None);
        let spreads: Option<Vec<_>> =
            regions().map(|region| region.spread.as_ref().map(Spread::decode)).collect();
        pb::Region {
            spread: spreads.and_then(|all| all.into_iter().reduce(Spread::merge)).encode(),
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
            processes: Vec::new(),
        }
    });
    merged.collect()
}

fn node((name, job): &Part) -> pb::NodePart {
    pb::NodePart {
        name: name.clone(),
        problem: String::new(),
        state: job.state,
        elapsed_seconds: Some(job.elapsed_seconds),
        ranks: Some(job.local_ranks),
        devices: job.devices.len().try_into().ok(),
        efficiency: figures::node_efficiency(job),
        verdict: job.verdict.as_ref().map(|verdict| verdict.kind),
        labels: job.labels.clone(),
    }
}

fn missing_node((name, problem): &Missing) -> pb::NodePart {
    pb::NodePart {
        name: name.clone(),
        problem: problem.clone(),
        state: JobState::Unspecified.into(),
        elapsed_seconds: None,
        ranks: None,
        devices: None,
        efficiency: None,
        verdict: None,
        labels: BTreeMap::new(),
    }
}

/// What the merge lacks, and then each of the nodes' own gaps once, with the nodes that have it.
fn unseen(
    parts: &[Part],
    missing: &[Missing],
    total_nodes: Option<u32>,
    ranks: u32,
    total_ranks: Option<u32>,
) -> Vec<pb::Unseen> {
    let mut gaps = Vec::new();
    let mut add = |kind: i32, description| gaps.push(pb::Unseen { kind, description });
    let [node_missing, ranks_elsewhere] =
        [UnseenKind::NodeMissing, UnseenKind::RanksElsewhere].map(i32::from);
    for (problem, nodes) in grouped(missing.iter().map(|(node, problem)| (problem, node))) {
        add(node_missing, format!("The figures leave out {}: {problem}.", list(nodes)));
    }
    if let Some(warning) = identity::command_warning(parts) {
        add(UnseenKind::DifferentCommands.into(), warning);
    }
    if let Some(total) = total_nodes.filter(|&total| parts.len() + missing.len() < total as usize) {
        add(node_missing, format!("The figures cover {} of the job's {total} nodes.", parts.len()));
    }
    if let Some(total) = total_ranks.filter(|&total| ranks < total) {
        add(ranks_elsewhere, format!("The figures cover {ranks} of {total} ranks."));
    }
    let own = parts.iter().flat_map(|(node, job)| job.unseen.iter().map(move |gap| (gap, node)));
    for (gap, nodes) in grouped(own.filter(|(gap, _)| gap.kind != ranks_elsewhere)) {
        add(gap.kind, format!("{}: {}", list(nodes), gap.description));
    }
    gaps
}
