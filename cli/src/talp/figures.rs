//! One of TALP's regions. An unused programming model has TALP's placeholder values; an unknown figure is null.

use std::time::Duration;

use gputally_api::wire::decode_seconds;
use gputally_model::{Additive, Busy, HostSums};
use gputally_proto::v1::Efficiency;
use serde_json::{Map, Value};

pub struct Figures {
    /// Lanes, which TALP calls CPUs.
    pub cpus: u64,
    pub nodes: usize,
    pub ranks: u64,
    pub measurements: u64,
    pub elapsed: f64,
    pub host: Option<HostSums>,
    pub has_mpi: bool,
    pub efficiency: Efficiency,
    /// `None` for a device whose work is unknown.
    pub devices: Vec<Option<Busy>>,
    /// OpenMP was used, and could not be measured.
    pub misses_openmp: bool,
}

type Fields = Vec<(&'static str, Value)>;

impl Figures {
    pub fn to_json(&self) -> Value {
        let fields = [self.general(), self.mpi(), self.openmp(), self.gpu()].into_iter().flatten();
        fields.map(|(key, value)| (key.to_owned(), value)).collect::<Map<_, _>>().into()
    }

    /// The host sums, if their useful and GPU runtime time are known.
    fn certain_host(&self) -> Option<HostSums> {
        self.host.filter(HostSums::is_certain)
    }

    fn general(&self) -> Fields {
        vec![
            ("numCpus", self.cpus.into()),
            ("numNodes", self.nodes.into()),
            ("numMeasurements", self.measurements.into()),
            // As from a TALP without hardware counters, which TALP-Pages knows.
            ("cycles", 0.into()),
            ("instructions", 0.into()),
            // TALP-Pages divides by this, and stops at a zero.
            ("elapsedTime", nanoseconds(Some(decode_seconds(self.elapsed).max(Duration::from_nanos(1))))),
            ("usefulTime", nanoseconds(self.certain_host().map(|host| host.useful))),
            ("parallelEfficiency", self.efficiency.parallel.into()),
        ]
    }

    fn mpi(&self) -> Fields {
        let unused = (self.host.is_some() && !self.has_mpi).then_some(1.0);
        let Efficiency { mpi_parallel, mpi_communication, mpi_load_balance, .. } = self.efficiency;
        // On one node, all imbalance is within it.
        let within = self.efficiency.mpi_balance_within_nodes.or(mpi_load_balance);
        let between = self.efficiency.mpi_balance_between_nodes.or(mpi_load_balance.map(|_| 1.0));
        let best_node = mpi_parallel.map(|mean| mean / between.filter(|&it| it > 0.0).unwrap_or(1.0));
        let inside = |outside: Option<f64>| {
            nanoseconds(outside.or(unused).map(|part| decode_seconds((1.0 - part) * self.elapsed)))
        };
        vec![
            ("numMpiRanks", self.ranks.into()),
            ("numMpiCalls", self.host.map(|host| host.mpi_calls).into()),
            ("mpiTime", nanoseconds(self.host.map(|host| host.mpi))),
            ("minMpiNormdProc", inside(mpi_communication)),
            ("minMpiNormdNode", inside(best_node)),
            ("mpiParallelEfficiency", mpi_parallel.or(unused).into()),
            ("mpiCommunicationEfficiency", mpi_communication.or(unused).into()),
            ("mpiLoadBalance", mpi_load_balance.or(unused).into()),
            ("mpiLoadBalanceIn", within.or(unused).into()),
            ("mpiLoadBalanceOut", between.or(unused).into()),
        ]
    }

    fn openmp(&self) -> Fields {
        let measured = self.host.filter(HostSums::has_openmp);
        let unused = (self.host.is_some() && measured.is_none() && !self.misses_openmp).then_some(1.0);
        let time = |part: fn(HostSums) -> Duration| {
            nanoseconds(measured.map(part).or(unused.and(Some(Duration::ZERO))))
        };
        vec![
            ("numOmpThreads", measured.map(|_| self.cpus).or(unused.and(Some(0))).into()),
            ("mpiWorkerIdleTime", time(|host| host.workers_waiting)),
            ("ompLoadImbalanceTime", time(|host| host.openmp_imbalance)),
            ("ompSchedulingTime", time(|host| host.openmp_scheduling)),
            ("ompSerializationTime", time(|host| host.openmp_serial_idle)),
            ("ompParallelEfficiency", self.efficiency.openmp_parallel.or(unused).into()),
            ("ompLoadBalance", self.efficiency.openmp_load_balance.or(unused).into()),
            ("ompSchedulingEfficiency", self.efficiency.openmp_scheduling.or(unused).into()),
            ("ompSerializationEfficiency", self.efficiency.openmp_serialization.or(unused).into()),
        ]
    }

    fn gpu(&self) -> Fields {
        let calls = self.certain_host().map(|host| host.gpu_runtime_calls);
        // If GPU calls were not seen, an empty list of devices proves nothing.
        let is_known = calls.is_some() || !self.devices.is_empty();
        let unused = (is_known && self.devices.is_empty()).then_some(0.0);
        // Without kernels, two of the ratios have no denominator.
        let no_kernels = self.efficiency.gpu_parallel.filter(|&share| share == 0.0).or(unused);
        let over_devices = |part: fn(Busy) -> Duration, join: fn(Duration, Duration) -> Duration| {
            let joined =
                self.devices.iter().try_fold(Duration::ZERO, |sum, busy| Some(join(sum, part((*busy)?))));
            nanoseconds(joined.filter(|_| is_known))
        };
        let no_offload = (calls == Some(0)).then_some(1.0);
        vec![
            ("numGpus", self.devices.len().into()),
            ("numGpuRuntimeCalls", calls.into()),
            ("gpuRuntimeTime", nanoseconds(self.certain_host().map(|host| host.gpu_runtime))),
            ("gpuUsefulTime", over_devices(|busy| busy.kernel, Duration::plus)),
            ("gpuCommunicationTime", over_devices(|busy| busy.collective.plus(busy.copy), Duration::plus)),
            ("maxGpuUsefulTime", over_devices(|busy| busy.kernel, Duration::max)),
            ("maxGpuActiveTime", over_devices(|busy| busy.total(), Duration::max)),
            ("deviceOffloadEfficiency", self.efficiency.device_offload.or(no_offload).into()),
            ("gpuParallelEfficiency", self.efficiency.gpu_parallel.or(unused).into()),
            ("gpuLoadBalance", self.efficiency.gpu_load_balance.or(no_kernels).into()),
            ("gpuCommunicationEfficiency", self.efficiency.gpu_communication.or(no_kernels).into()),
            ("gpuOrchestrationEfficiency", self.efficiency.gpu_orchestration.or(unused).into()),
        ]
    }
}

fn nanoseconds(time: Option<Duration>) -> Value {
    time.map(|time| u64::try_from(time.as_nanos()).unwrap_or(u64::MAX)).into()
}
