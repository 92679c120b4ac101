//! The figures of a report's other rows: processes, regions, costs, nodes and timeline slices.

use gputally_proto::v1::{Cost, HostTime, Job, NodePart, Process, Region, Slice};

use super::efficiency::Efficiency;
use super::field::Shown::{Always, IfPositive};
use super::field::{Field, fields};
use super::job_device::ENERGY;

fields! {
    /// A process's host time.
    PROCESS: Process = |it|
    PROCESS_ELAPSED: "Elapsed", Seconds, "/elapsedSeconds", it.elapsed_seconds, "The time that the figures cover", shown(Always);
    USEFUL: "Useful", Seconds, "/host/usefulSeconds", it.host?.useful_seconds, "Time outside every runtime", shown(Always);
    MPI: "MPI", Seconds, "/host/mpiSeconds", in_mpi(it)?.mpi_seconds, "Time in MPI calls", shown(IfPositive);
    MPI_IDLE: "MPI idle", Seconds, "/host/openmp/waitingForMpiSeconds", in_mpi(it)?.openmp?.waiting_for_mpi_seconds,
        "Time that OpenMP workers idled while their rank was in MPI", shown(IfPositive);
    MPI_CALLS: "MPI calls", Count, "/host/mpiCalls", in_mpi(it)?.mpi_calls, "MPI calls, on any thread", shown(IfPositive);
    OPENMP: "OpenMP", Seconds, "/host/openmpSeconds", it.host.filter(|host| host.openmp.is_some())?.openmp_seconds,
        "Time lost to OpenMP's waits and scheduling", shown(IfPositive);
    GPU_API: "GPU API", Seconds, "/host/gpuRuntimeSeconds", on_gpu(it)?.gpu_runtime_seconds,
        "Time in calls of a GPU runtime", shown(IfPositive);
    GPU_CALLS: "GPU calls", Count, "/host/gpuRuntimeCalls", on_gpu(it)?.gpu_runtime_calls,
        "Calls of a GPU runtime, on any thread", shown(IfPositive);
    PROCESS_CPU: "On CPU", Seconds, "/totals/cpuSeconds", it.totals?.cpu_seconds, "Time on a CPU while measured";
    PROCESS_RUN_QUEUE: "CPU wait", Seconds, "/totals/runQueueSeconds", it.totals?.run_queue_seconds,
        "Time that threads were ready to run but had no CPU";
}

/// The host time of a process that was seen to use MPI. A zero in any other's may mean that its MPI was not measured.
fn in_mpi(process: &Process) -> Option<HostTime> {
    process.host.filter(|host| process.mpi.is_some() || host.mpi_calls > 0)
}

/// The host time of a process that was seen to call a GPU runtime.
fn on_gpu(process: &Process) -> Option<HostTime> {
    process.host.filter(|host| host.gpu_runtime_calls > Some(0))
}

fields! {
    /// A region's size.
    REGION: Region = |it|
    ENTRIES: "Entries", Count, "/entries", it.entries, "How often the region was entered, in all processes";
    REGION_ELAPSED: "Elapsed", Seconds, "/elapsedSeconds", it.elapsed_seconds, "The time that the figures cover";
}

fields! {
    /// How the time in a region differs among processes.
    REGION_SPREAD: Region = |it|
    REGION_MIN: "Min", Seconds, "/spread/minSeconds", it.spread?.min_seconds, "The least time of any one process";
    REGION_MAX: "Max", Seconds, "/spread/maxSeconds", it.spread?.max_seconds, "The most time of any one process";
}

fields! {
    /// What a function, a call site or a kernel has cost.
    COST: Cost = |it|
    COST_TIME: "Time", Seconds, "/seconds", it.seconds, "The durations, summed over all processes and threads", shown(Always);
    COST_COUNT: "Count", Count, "/count", it.count, "The number of calls or kernels";
    COST_UNTIMED: "Untimed", Count, "/untimedCount", it.untimed_count, "Kernels that have no duration", shown(IfPositive);
    COST_BYTES: "Bytes", Bytes, "/bytes", it.bytes, "The data that the calls moved";
}

fields! {
    /// How that cost differs among processes.
    COST_SPREAD: Cost = |it|
    COST_MIN: "Min", Seconds, "/spread/minSeconds", it.spread?.min_seconds, "The least time of any one process";
    COST_MAX: "Max", Seconds, "/spread/maxSeconds", it.spread?.max_seconds, "The most time of any one process";
}

/// The fields of a spread over processes, unless the job has only one.
pub fn if_several<T>(job: &Job, spread: &'static [Field<T>]) -> &'static [Field<T>] {
    if job.process_count > 1 { spread } else { &[] }
}

/// The host efficiencies that a table of regions has room for.
pub const REGION_EFFICIENCY: &[Field<Region>] = &[
    Efficiency::HOST.shown(Always),
    Efficiency::MPI_COMMUNICATION,
    Efficiency::MPI_BALANCE,
    Efficiency::OPENMP,
    Efficiency::OFFLOAD,
];

fields! {
    /// A node's part in a merged report.
    NODE: NodePart = |it|
    NODE_ELAPSED: "Elapsed", Seconds, "/elapsedSeconds", it.elapsed_seconds, "The time that the figures cover";
    NODE_RANKS: "Ranks", Count, "/ranks", it.ranks, "The MPI ranks seen on the node";
    NODE_DEVICES: "Devices", Count, "/devices", it.devices, "The GPUs that the job has held or used on the node";
}

/// Energy is read once a second, so a slice shorter than this could hold twice its share.
const MIN_POWER_SECONDS: f64 = 5.0;

fields! {
    /// A timeline slice.
    SLICE: Slice = |it|
    LENGTH: "Length", Seconds, "/seconds", it.seconds, "The slice's length";
    POWER: "Est. power", Watts, "", (it.seconds >= MIN_POWER_SECONDS).then_some(ENERGY.total(&it.devices)? / it.seconds),
        "The job's estimated share of its GPUs' power";
}
