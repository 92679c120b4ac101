//! The efficiency tree.

use gputally_proto::v1::{Efficiency, Job};

const BAR_CELLS: u8 = 20;

pub struct Node {
    pub depth: usize,
    pub name: &'static str,
    /// Its name in the JSON.
    pub field: &'static str,
    pub value: f64,
    pub hint: &'static str,
}

/// Those that have a figure, each before its factors.
pub fn nodes(figures: &Efficiency) -> Vec<Node> {
    #[rustfmt::skip]
    let nodes = [
        (0, "Host parallel", "parallel", figures.parallel, "time spent on the program's own work"),
        (1, "MPI parallel", "mpiParallel", figures.mpi_parallel, "time outside MPI"),
        (2, "Communication", "mpiCommunication", figures.mpi_communication, "the same, for the busiest rank"),
        (2, "Load balance", "mpiLoadBalance", figures.mpi_load_balance, "the mean rank against the busiest"),
        (3, "Between nodes", "mpiBalanceBetweenNodes", figures.mpi_balance_between_nodes, "the mean rank against the busiest node"),
        (3, "Within nodes", "mpiBalanceWithinNodes", figures.mpi_balance_within_nodes, "that node against the busiest rank"),
        (1, "OpenMP parallel", "openmpParallel", figures.openmp_parallel, "time outside OpenMP's waits"),
        (2, "Serialisation", "openmpSerialization", figures.openmp_serialization, "what serial sections leave"),
        (2, "Load balance", "openmpLoadBalance", figures.openmp_load_balance, "what barriers leave"),
        (2, "Scheduling", "openmpScheduling", figures.openmp_scheduling, "what handing out work leaves"),
        (1, "Device offload", "deviceOffload", figures.device_offload, "what calls of the GPU runtime leave"),
        (0, "GPU parallel", "gpuParallel", figures.gpu_parallel, "device time spent in kernels"),
        (1, "Load balance", "gpuLoadBalance", figures.gpu_load_balance, "the mean device against the busiest"),
        (1, "Communication", "gpuCommunication", figures.gpu_communication, "what copies and collectives leave"),
        (1, "Orchestration", "gpuOrchestration", figures.gpu_orchestration, "time the busiest device had work"),
        (0, "GPU allocation use", "gpuAllocationUse", figures.gpu_allocation_use, "kernels against the time held"),
    ];
    let node = |(depth, name, field, value, hint): (_, _, _, Option<f64>, _)| {
        Some(Node { depth, name, field, value: value?, hint })
    };
    nodes.into_iter().filter_map(node).collect()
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
