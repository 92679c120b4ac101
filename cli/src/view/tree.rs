//! The efficiency tree.

use gputally_api::fields::{Efficiency as E, Field};
use gputally_proto::v1::Job;
use itertools::Itertools;

const BAR_CELLS: u8 = 20;
/// A difference too small to show in two decimals.
const TOLERANCE: f64 = 0.005;

pub struct Node {
    pub depth: usize,
    pub field: &'static Field<Job>,
    pub value: f64,
}

/// The efficiencies that the job has, each before its factors. Each is the product of those under it.
pub fn nodes(job: &Job) -> Vec<Node> {
    let known =
        E::ALL.iter().filter_map(|field| Some(Node { depth: field.depth, field, value: field.value(job)? }));
    // The ranks' efficiency is a factor of the host's only if it equals what MPI costs all threads.
    // Otherwise "Outside MPI" is that factor, and the ranks get a tree of their own, between the host's and the GPUs'.
    let differs = |all: f64| E::MPI.value(job).is_none_or(|ranks| (all - ranks).abs() > TOLERANCE);
    if !E::OUTSIDE_MPI.value(job).is_some_and(differs) {
        return known.filter(|node| node.field.path != E::<Job>::OUTSIDE_MPI.path).collect();
    }
    let is_of = |node: &Node, family| node.field.path.trim_start_matches("/efficiency/").starts_with(family);
    let raised = known.map(|node| Node { depth: node.depth - usize::from(is_of(&node, "mpi")), ..node });
    raised.sorted_by_key(|node| (is_of(node, "gpu"), is_of(node, "mpi"))).collect()
}

pub fn tree(job: &Job) -> String {
    let (nodes, mut text) = (nodes(job), String::new());
    let width = nodes.iter().map(|node| 3 * node.depth + node.field.title.len()).max().unwrap_or(0);
    for (index, &Node { depth, field, value }) in nodes.iter().enumerate() {
        let branches = (1..=depth).map(|level| {
            let next = nodes[index + 1..].iter().find(|later| later.depth <= level);
            match (level == depth, next.is_some_and(|next| next.depth == level)) {
                (true, true) => "├─ ",
                (true, false) => "└─ ",
                (false, true) => "│  ",
                (false, false) => "   ",
            }
        });
        let label = branches.collect::<String>() + field.title;
        text += &format!("  {label:<width$}  {value:.2}  {}  {}\n", bar(value), field.meaning);
    }
    text
}

fn bar(fraction: f64) -> String {
    let filled = |cell| f64::from(cell) + 0.5 <= fraction * f64::from(BAR_CELLS);
    (0..BAR_CELLS).map(|cell| if filled(cell) { '█' } else { '░' }).collect()
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use gputally_api::wire::Wire;
    use gputally_model::{Additive, Lanes, Sums, ThreadTotals};
    use proptest::prelude::*;

    use super::*;

    /// A process of one second, and whether it is a rank. The first thread is the main one, and the others are workers.
    fn process() -> impl Strategy<Value = (Lanes, bool)> {
        let time = || prop_oneof![Just(0), 0..300_u64, Just(1000)].prop_map(Duration::from_millis);
        let thread =
            [(); 5].map(|()| time()).prop_map(|[mpi, gpu_runtime, serial_idle, barrier, scheduling]| {
                ThreadTotals {
                    worker: true,
                    mpi,
                    gpu_runtime,
                    serial_idle,
                    barrier,
                    scheduling,
                    ..ThreadTotals::default()
                }
            });
        let lanes = prop::collection::vec(thread, 1..4).prop_map(|mut threads| {
            threads[0].worker = false;
            Lanes::fold(Duration::from_secs(1), &threads)
        });
        (lanes, prop::bool::weighted(0.8))
    }

    proptest! {
        #[test]
        fn each_is_the_product_of_those_under_it(
            hosts in prop::collection::vec(prop::collection::vec(process(), 1..4), 1..3),
        ) {
            let each = hosts.iter().map(|processes| {
                let mut sums = Sums::default();
                for (lanes, is_rank) in processes {
                    sums.host = sums.host.plus(lanes.host);
                    if *is_rank {
                        sums.mpi.add(lanes.main);
                    }
                }
                sums
            });
            let sums = each.reduce(|mut all, next| { all.merge(&next); all }).unwrap();
            let efficiency = gputally_model::Efficiency::of(&sums).encode();
            let nodes = nodes(&Job { efficiency, ..Job::default() });
            prop_assert_eq!(Some(nodes[0].value), sums.host.shares().useful);
            for (index, node) in nodes.iter().enumerate() {
                let below = nodes[index + 1..].iter().take_while(|later| later.depth > node.depth);
                let factors = below.filter(|later| later.depth == node.depth + 1).map(|factor| factor.value);
                let product = factors.reduce(|one, other| one * other).unwrap_or(node.value);
                let tolerance = if index == 0 { TOLERANCE } else { 0.0 } + 1e-9;
                prop_assert!((product - node.value).abs() <= tolerance, "{} is {}, not {product}", node.field.title, node.value);
            }
        }
    }
}
