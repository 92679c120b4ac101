//! The efficiency tree.

use gputally_api::fields::{Efficiency as E, Field};
use gputally_proto::v1::Job;

const BAR_CELLS: u8 = 20;
/// A difference too small to show in two decimals.
const TOLERANCE: f64 = 0.005;

pub struct Node {
    pub depth: usize,
    pub field: Field<Job>,
    pub value: f64,
}

/// The efficiencies that the job has, each before its factors. Each is the product of those under it.
pub fn nodes(job: &Job) -> Vec<Node> {
    // The ranks' efficiency is a factor of the host's only if it equals what MPI costs all threads.
    // Otherwise "Outside MPI" is that factor, and the ranks get a tree of their own.
    let differs = |all: f64| E::MPI.value(job).is_none_or(|ranks| (all - ranks).abs() > TOLERANCE);
    let mpi_is_apart = E::OUTSIDE_MPI.value(job).is_some_and(differs);
    let mpi = |depth: usize| {
        let parts = [
            (0, E::MPI),
            (1, E::MPI_COMMUNICATION),
            (1, E::MPI_BALANCE),
            (2, E::BETWEEN_NODES),
            (2, E::WITHIN_NODES),
        ];
        Vec::from(parts.map(|(below, field)| (depth + below, field)))
    };
    let (first_factor, own_tree) =
        if mpi_is_apart { (vec![(1, E::OUTSIDE_MPI)], mpi(0)) } else { (mpi(1), Vec::new()) };
    let other_factors = [
        (1, E::OPENMP),
        (2, E::OPENMP_SERIAL),
        (2, E::OPENMP_BALANCE),
        (2, E::OPENMP_SCHEDULING),
        (1, E::OFFLOAD),
    ];
    let gpus = [
        (0, E::GPU),
        (1, E::GPU_BALANCE),
        (1, E::GPU_COMMUNICATION),
        (1, E::GPU_ORCHESTRATION),
        (0, E::ALLOCATION_USE),
    ];
    let all = [(0, E::HOST)].into_iter().chain(first_factor).chain(other_factors).chain(own_tree).chain(gpus);
    all.filter_map(|(depth, field)| Some(Node { depth, value: field.value(job)?, field })).collect()
}

pub fn tree(job: &Job) -> String {
    let (nodes, mut text) = (nodes(job), String::new());
    let width = nodes.iter().map(|node| 3 * node.depth + node.field.title.len()).max().unwrap_or(0);
    for (index, &Node { depth, ref field, value }) in nodes.iter().enumerate() {
        let branches = (1..=depth).map(|level| {
            let continues = nodes[index + 1..]
                .iter()
                .find(|later| later.depth <= level)
                .is_some_and(|later| later.depth == level);
            match (level == depth, continues) {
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

    use gputally_api::wire;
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
            let efficiency = Some(wire::efficiency(&gputally_model::Efficiency::of(&sums)));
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
