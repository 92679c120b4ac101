//! One screen on a job of many nodes.

use gputally_api::wire::decode_job_stacks;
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
        (
            "Stacks".to_owned(),
            decode_job_stacks(job).map(|it| stacks::stacks(&it, false)).unwrap_or_default(),
        ),
        ("Efficiency".to_owned(), tree::tree(job)),
        (format!("Nodes that stand out, of {}", job.nodes.len()), nodes::table(odd_nodes(&job.nodes))),
        ("Not seen".to_owned(), gaps.map(|gap| paragraph("  - ", &gap)).collect()),
    ]);
    title(job)
        + &body
        + "\n"
        + &paragraph(INDENT, "This is a summary. --long, --json and --html have every node and rank.")
}

/// The most and the least efficient nodes of the rarest verdicts. A node that the others wait for is the most efficient.
fn odd_nodes(all: &[NodePart]) -> Vec<&NodePart> {
    let efficiency =
        |node: &NodePart| node.efficiency.and_then(|it| it.gpu_parallel.or(it.parallel)).unwrap_or(0.0);
    let groups = all.iter().into_group_map_by(|node| nodes::own_verdict(node)).into_iter();
    let rarest_first = groups.sorted_by_key(|(verdict, nodes)| (nodes.len(), verdict.clone()));
    let ends = rarest_first.flat_map(|(_, mut nodes)| {
        nodes.sort_by(|one, other| efficiency(other).total_cmp(&efficiency(one)));
        nodes.drain(1..nodes.len().saturating_sub(1).max(1));
        nodes
    });
    ends.take(MAX_ROWS).collect()
}
