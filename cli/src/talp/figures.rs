//! One of TALP's regions. A figure of an unused model has TALP's value for that, and an unknown one is null.

use gputally_proto::v1::{Efficiency, HostTime, JobDevice, MpiTime, OpenmpTime};
use serde_json::{Map, Value};

pub struct Figures<'a> {
    /// Lanes, which TALP calls CPUs.
    pub cpus: u64,
    pub nodes: usize,
    pub ranks: u64,
    pub measurements: u64,
    pub elapsed: f64,
    pub host: Option<&'a HostTime>,
    pub mpi: Option<&'a MpiTime>,
    pub efficiency: Efficiency,
    pub devices: &'a [JobDevice],
    /// OpenMP was used, and could not be measured.
    pub misses_openmp: bool,
}

type Fields = Vec<(&'static str, Value)>;

impl Figures<'_> {
    pub fn to_json(&self) -> Value {
        let fields = [self.general(), self.mpi(), self.openmp(), self.gpu()].into_iter().flatten();
        fields.map(|(key, value)| (key.to_owned(), value)).collect::<Map<_, _>>().into()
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
            ("elapsedTime", nanoseconds(Some(self.elapsed.max(1e-9)))),
            ("usefulTime", nanoseconds(self.host.and_then(|host| host.useful_seconds))),
            ("parallelEfficiency", self.efficiency.parallel.into()),
        ]
    }

    fn mpi(&self) -> Fields {
        let unused = (self.host.is_some() && self.mpi.is_none()).then_some(1.0);
        let Efficiency { mpi_parallel, mpi_communication, mpi_load_balance, .. } = self.efficiency;
        // On one node, all imbalance is within it.
        let within = self.efficiency.mpi_balance_within_nodes.or(mpi_load_balance);
        let between = self.efficiency.mpi_balance_between_nodes.or(mpi_load_balance.map(|_| 1.0));
        let best_node = mpi_parallel.map(|mean| mean / between.filter(|&it| it > 0.0).unwrap_or(1.0));
        let inside =
            |outside: Option<f64>| nanoseconds(outside.or(unused).map(|part| (1.0 - part) * self.elapsed));
        vec![
            ("numMpiRanks", self.ranks.into()),
            ("numMpiCalls", self.host.map(|host| host.mpi_calls).into()),
            ("mpiTime", nanoseconds(self.host.map(|host| host.mpi_seconds))),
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
        let measured = self.host.and_then(|host| host.openmp);
        let unused = (self.host.is_some() && measured.is_none() && !self.misses_openmp).then_some(1.0);
        let time = |part: fn(OpenmpTime) -> f64| nanoseconds(measured.map(part).or(unused.and(Some(0.0))));
        vec![
            ("numOmpThreads", measured.map(|_| self.cpus).or(unused.and(Some(0))).into()),
            ("mpiWorkerIdleTime", time(|openmp| openmp.waiting_for_mpi_seconds)),
            ("ompLoadImbalanceTime", time(|openmp| openmp.imbalance_seconds)),
            ("ompSchedulingTime", time(|openmp| openmp.scheduling_seconds)),
            ("ompSerializationTime", time(|openmp| openmp.serial_idle_seconds)),
            ("ompParallelEfficiency", self.efficiency.openmp_parallel.or(unused).into()),
            ("ompLoadBalance", self.efficiency.openmp_load_balance.or(unused).into()),
            ("ompSchedulingEfficiency", self.efficiency.openmp_scheduling.or(unused).into()),
            ("ompSerializationEfficiency", self.efficiency.openmp_serialization.or(unused).into()),
        ]
    }

    fn gpu(&self) -> Fields {
        let calls = self.host.and_then(|host| host.gpu_runtime_calls);
        // Where calls went unseen, so may devices have.
        let is_known = calls.is_some() || !self.devices.is_empty();
        let unused = (is_known && self.devices.is_empty()).then_some(0.0);
        // Without kernels, two of the ratios are of nothing.
        let no_kernels = self.efficiency.gpu_parallel.filter(|&share| share == 0.0).or(unused);
        let over_devices = |part: fn(&JobDevice) -> Option<f64>, join: fn(f64, f64) -> f64| {
            let joined =
                self.devices.iter().try_fold(0.0, |so_far, device| Some(join(so_far, part(device)?)));
            nanoseconds(joined.filter(|_| is_known))
        };
        let add = |first, second| first + second;
        let active = |device: &JobDevice| Some(device.kernel_seconds? + communication(device)?);
        let no_offload = (calls == Some(0)).then_some(1.0);
        vec![
            ("numGpus", self.devices.len().into()),
            ("numGpuRuntimeCalls", calls.into()),
            ("gpuRuntimeTime", nanoseconds(self.host.and_then(|host| host.gpu_runtime_seconds))),
            ("gpuUsefulTime", over_devices(|device| device.kernel_seconds, add)),
            ("gpuCommunicationTime", over_devices(communication, add)),
            ("maxGpuUsefulTime", over_devices(|device| device.kernel_seconds, f64::max)),
            ("maxGpuActiveTime", over_devices(active, f64::max)),
            ("deviceOffloadEfficiency", self.efficiency.device_offload.or(no_offload).into()),
            ("gpuParallelEfficiency", self.efficiency.gpu_parallel.or(unused).into()),
            ("gpuLoadBalance", self.efficiency.gpu_load_balance.or(no_kernels).into()),
            ("gpuCommunicationEfficiency", self.efficiency.gpu_communication.or(no_kernels).into()),
            ("gpuOrchestrationEfficiency", self.efficiency.gpu_orchestration.or(unused).into()),
        ]
    }
}

fn communication(device: &JobDevice) -> Option<f64> {
    Some(device.collective_seconds? + device.copy_seconds?)
}

fn nanoseconds(seconds: Option<f64>) -> Value {
    seconds.map(|seconds| rounded(seconds * 1e9)).into()
}

#[allow(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "the cast saturates")]
pub fn rounded(number: f64) -> u64 {
    number.round() as u64
}
