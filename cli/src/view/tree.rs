//! The efficiency tree.

use gputally_proto::v1::{Efficiency, Job};

const BAR_CELLS: u8 = 20;
/// A difference too small to show in two decimals.
const UNSEEN: f64 = 0.005;

pub struct Node {
    pub depth: usize,
    pub name: &'static str,
    /// Its name in the JSON.
    pub field: &'static str,
    pub value: f64,
    pub hint: &'static str,
}

/// Those that have a figure, each before its factors. Each is the product of those under it.
pub fn nodes(figures: &Efficiency) -> Vec<Node> {
    // The ranks' figures are a factor of the host's only if they tell what MPI costs all lanes.
    let is_apart = |all: &f64| figures.mpi_parallel.is_none_or(|ranks| (all - ranks).abs() > UNSEEN);
    let outside_mpi = figures.outside_mpi.filter(is_apart);
    let top = usize::from(outside_mpi.is_none());
    let host = [(0, "Host parallel", "parallel", figures.parallel, "time spent on the program's own work")];
    #[rustfmt::skip]
    let mpi = [
        (top, "MPI parallel", "mpiParallel", figures.mpi_parallel, ["the ranks' time outside MPI", "time outside MPI"][top]),
        (top + 1, "Communication", "mpiCommunication", figures.mpi_communication, "the same, for the busiest rank"),
        (top + 1, "Load balance", "mpiLoadBalance", figures.mpi_load_balance, "the mean rank against the busiest"),
        (top + 2, "Between nodes", "mpiBalanceBetweenNodes", figures.mpi_balance_between_nodes, "the mean rank against the busiest node"),
        (top + 2, "Within nodes", "mpiBalanceWithinNodes", figures.mpi_balance_within_nodes, "that node against the busiest rank"),
    ];
    #[rustfmt::skip]
    let other_factors = [
        (1, "Outside MPI", "outsideMpi", outside_mpi, "counting work done beside MPI calls"),
        (1, "OpenMP parallel", "openmpParallel", figures.openmp_parallel, "time outside OpenMP's waits"),
        (2, "Serialisation", "openmpSerialization", figures.openmp_serialization, "what serial sections leave"),
        (2, "Load balance", "openmpLoadBalance", figures.openmp_load_balance, "1 = no thread waits for another"),
        (2, "Scheduling", "openmpScheduling", figures.openmp_scheduling, "what handing out work leaves"),
        (1, "Device offload", "deviceOffload", figures.device_offload, "what calls of the GPU runtime leave"),
    ];
    #[rustfmt::skip]
    let devices = [
        (0, "GPU parallel", "gpuParallel", figures.gpu_parallel, "device time spent in kernels"),
        (1, "Load balance", "gpuLoadBalance", figures.gpu_load_balance, "the mean device against the busiest"),
        (1, "Communication", "gpuCommunication", figures.gpu_communication, "what copies and collectives leave"),
        (1, "Orchestration", "gpuOrchestration", figures.gpu_orchestration, "time the busiest device had work"),
        (0, "GPU allocation use", "gpuAllocationUse", figures.gpu_allocation_use, "kernels against the time held"),
    ];
    let groups: [&[_]; 4] = if top == 0 {
        [&host, &other_factors, &mpi, &devices]
    } else {
        [&host, &mpi, &other_factors, &devices]
    };
    let node = |(depth, name, field, value, hint): (_, _, _, Option<f64>, _)| {
        Some(Node { depth, name, field, value: value?, hint })
    };
    groups.concat().into_iter().filter_map(node).collect()
}

pub fn tree(job: &Job) -> String {
    let nodes = nodes(&job.efficiency.unwrap_or_default());
    let (mut text, width) = (String::new(), if nodes.iter().any(|node| node.depth > 2) { 24 } else { 22 });
    for (index, &Node { depth, name, value, hint, .. }) in nodes.iter().enumerate() {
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
        let label = branches.collect::<String>() + name;
        text += &format!("  {label:<width$}{value:.2}  {}  {hint}\n", bar(value));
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

    /// A process of one second, and whether it is a rank. Its first thread leads the others.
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
            let nodes = nodes(&wire::efficiency(&gputally_model::Efficiency::of(&sums)));
            prop_assert_eq!(Some(nodes[0].value), sums.host.shares().useful);
            for (index, node) in nodes.iter().enumerate() {
                let below = nodes[index + 1..].iter().take_while(|later| later.depth > node.depth);
                let factors = below.filter(|later| later.depth == node.depth + 1).map(|factor| factor.value);
                let product = factors.reduce(|one, other| one * other).unwrap_or(node.value);
                let tolerance = if index == 0 { UNSEEN } else { 0.0 } + 1e-9;
                prop_assert!((product - node.value).abs() <= tolerance, "{} is {}, not {product}", node.field, node.value);
            }
        }
    }
}
