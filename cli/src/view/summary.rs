//! One screen on a job of many nodes.

use std::cmp::Reverse;
use std::collections::HashSet;

use gputally_proto::v1::{Job, NodePart};
use itertools::Itertools;

use super::report::{sections, title};
use super::text::{INDENT, paragraph};
use super::verdict::verdict;
use super::{nodes, stacks, tree};

/// A job with more nodes gets a summary.
pub const MANY_NODES: usize = 16;
/// The most nodes, and the most gaps, that are listed.
const MAX_ROWS: usize = 4;

pub fn summary(job: &Job) -> String {
    let more = job.unseen.len().checked_sub(MAX_ROWS).filter(|&more| more > 0);
    let gaps = job.unseen.iter().take(MAX_ROWS).map(|gap| gap.description.clone());
    let gaps = gaps.chain(more.map(|more| format!("And {more} more.")));
    let body = sections([
        ("Verdict".to_owned(), verdict(job)),
        ("Stacks".to_owned(), stacks::of_job(job)),
        ("Efficiency".to_owned(), tree::tree(job)),
        ("Nodes".to_owned(), node_summary(job)),
        ("Not seen".to_owned(), gaps.map(|gap| paragraph("  - ", &gap)).collect()),
    ]);
    let note = paragraph(INDENT, "This is a summary. --long, --json and --html have every node and rank.");
    format!("{}{body}\n{note}", title(job))
}

/// The count of each verdict, where the ranks at fault are, and the nodes that stand out.
fn node_summary(job: &Job) -> String {
    let counts = job.nodes.iter().counts_by(nodes::own_verdict).into_iter();
    let counts = counts.map(|(verdict, count)| (Reverse(count), verdict)).sorted();
    let counts = counts.map(|(Reverse(count), verdict)| format!("{count} {verdict}")).join(", ");
    let groups = job.verdict.iter().flat_map(|it| &it.diagnosis).flat_map(|it| &it.groups);
    let ranks = HashSet::<_>::from_iter(groups.filter(|it| it.culprit).flat_map(|it| &it.ranks));
    let placed = job.processes.iter().filter_map(|it| it.rank.zip(it.node.as_ref()));
    let at_fault = Vec::from_iter(placed.filter(|(rank, _)| ranks.contains(rank)).unique().take(MAX_ROWS));
    let places = at_fault.iter().map(|(rank, node)| format!("rank {rank} on {node}")).join(", ");
    let more = if ranks.len() > at_fault.len() { ", and more" } else { "" };
    let places = if places.is_empty() { places } else { format!(" At fault: {places}{more}.") };
    let guilty = job.nodes.iter().filter(|node| at_fault.iter().any(|(_, name)| **name == node.name));
    let shown = guilty.chain(odd_nodes(&job.nodes)).unique_by(|node| &node.name).take(MAX_ROWS);
    paragraph(INDENT, &format!("{counts}.{places} These stand out:")) + &nodes::table(shown)
}

/// The most and the least efficient nodes of the rarest verdicts. A node that the others wait for is the most efficient.
fn odd_nodes(all: &[NodePart]) -> impl Iterator<Item = &NodePart> {
    let efficiency =
        |node: &NodePart| node.efficiency.and_then(|it| it.gpu_parallel.or(it.parallel)).unwrap_or(0.0);
    let groups = all.iter().into_group_map_by(|node| nodes::own_verdict(node)).into_iter();
    let rarest_first = groups.sorted_by_key(|(verdict, nodes)| (nodes.len(), verdict.clone()));
    rarest_first.flat_map(move |(_, mut nodes)| {
        nodes.sort_by(|one, other| efficiency(other).total_cmp(&efficiency(one)));
        nodes.drain(1..nodes.len().saturating_sub(1).max(1));
        nodes
    })
}
