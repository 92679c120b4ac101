//! The efficiencies, which a job, a region, a node and a timeline slice all have.

use std::marker::PhantomData;

use gputally_proto::v1 as pb;

use super::field::{Field, SharedMetric, fields};

/// A message with an `efficiency` field.
pub trait HasEfficiency: 'static {
    /// That field.
    fn ratios(&self) -> Option<&pb::Efficiency>;
}

macro_rules! has_efficiency {
    ($($message:ty),*) => {$(
        impl HasEfficiency for $message {
            fn ratios(&self) -> Option<&pb::Efficiency> {
                self.efficiency.as_ref()
            }
        }
    )*};
}
has_efficiency!(pb::Job, pb::Region, pb::NodePart, pb::Slice);

const KIND: SharedMetric = ("gputally_job_efficiency_ratio", "kind", "An efficiency on this node");

/// The efficiency fields of a message of type `T`.
pub struct Efficiency<T>(PhantomData<T>);

impl<T: HasEfficiency> Efficiency<T> {
    /// The efficiencies that sum up a node or a timeline slice.
    pub const SUMMARY: &[Field<T>] = &[Self::HOST, Self::MPI, Self::GPU];

    fields! {
        /// Every efficiency, each before its factors.
        ALL: T = |it|
        HOST: "Host parallel", Ratio, "/efficiency/parallel", it.ratios()?.parallel,
            "1 = no time goes to a runtime's calls", short("Host eff"), series(KIND, "parallel");
        OUTSIDE_MPI: "Outside MPI", Ratio, "/efficiency/outsideMpi", it.ratios()?.outside_mpi,
            "1 = no thread loses time to MPI", depth(1), series(KIND, "outside_mpi");
        MPI: "MPI parallel", Ratio, "/efficiency/mpiParallel", it.ratios()?.mpi_parallel,
            "1 = no rank spends time in MPI", depth(1), short("MPI eff"), series(KIND, "mpi_parallel");
        MPI_COMMUNICATION: "MPI communication eff.", Ratio, "/efficiency/mpiCommunication", it.ratios()?.mpi_communication,
            "1 = the busiest rank is never in MPI", depth(2), short("MPI comm eff"), series(KIND, "mpi_communication");
        MPI_BALANCE: "MPI load balance", Ratio, "/efficiency/mpiLoadBalance", it.ratios()?.mpi_load_balance,
            "1 = all ranks work equally long", depth(2), short("MPI balance"), series(KIND, "mpi_load_balance");
        BETWEEN_NODES: "Between nodes", Ratio, "/efficiency/mpiBalanceBetweenNodes", it.ratios()?.mpi_balance_between_nodes,
            "1 = all nodes work equally long", depth(3);
        WITHIN_NODES: "Within nodes", Ratio, "/efficiency/mpiBalanceWithinNodes", it.ratios()?.mpi_balance_within_nodes,
            "1 = the busiest node's ranks are even", depth(3);
        OPENMP: "OpenMP parallel", Ratio, "/efficiency/openmpParallel", it.ratios()?.openmp_parallel,
            "1 = no thread loses time to OpenMP", depth(1), short("OpenMP eff"), series(KIND, "openmp_parallel");
        OPENMP_SERIAL: "OpenMP serialisation", Ratio, "/efficiency/openmpSerialization", it.ratios()?.openmp_serialization,
            "1 = no thread idles in serial sections", depth(2), series(KIND, "openmp_serialization");
        OPENMP_BALANCE: "OpenMP load balance", Ratio, "/efficiency/openmpLoadBalance", it.ratios()?.openmp_load_balance,
            "1 = no thread waits for another", depth(2), series(KIND, "openmp_load_balance");
        OPENMP_SCHEDULING: "OpenMP scheduling", Ratio, "/efficiency/openmpScheduling", it.ratios()?.openmp_scheduling,
            "1 = handing out work takes no time", depth(2), series(KIND, "openmp_scheduling");
        OFFLOAD: "Device offload eff.", Ratio, "/efficiency/deviceOffload", it.ratios()?.device_offload,
            "1 = the host spends no time in GPU calls", depth(1), short("Offload eff"), series(KIND, "device_offload");
        GPU: "GPU parallel", Ratio, "/efficiency/gpuParallel", it.ratios()?.gpu_parallel,
            "1 = the GPUs run kernels all the time", short("GPU eff"), series(KIND, "gpu_parallel");
        GPU_BALANCE: "GPU load balance", Ratio, "/efficiency/gpuLoadBalance", it.ratios()?.gpu_load_balance,
            "1 = all GPUs run kernels equally long", depth(1), short("GPU balance"), series(KIND, "gpu_load_balance");
        GPU_COMMUNICATION: "GPU communication eff.", Ratio, "/efficiency/gpuCommunication", it.ratios()?.gpu_communication,
            "1 = copies and collectives add no time", depth(1), series(KIND, "gpu_communication");
        GPU_ORCHESTRATION: "GPU orchestration", Ratio, "/efficiency/gpuOrchestration", it.ratios()?.gpu_orchestration,
            "1 = the busiest GPU always has work", depth(1), series(KIND, "gpu_orchestration");
        ALLOCATION_USE: "GPU allocation use", Ratio, "/efficiency/gpuAllocationUse", it.ratios()?.gpu_allocation_use,
            "1 = kernels run whenever a GPU is held", series(KIND, "gpu_allocation_use");
    }
}
