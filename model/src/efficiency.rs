//! The POP efficiencies, derived from sums.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::additive::{ratio, share};
use crate::{Additive, DeviceSums, HostSums, MpiSums};

/// Everything that a job's efficiencies are derived from, over its span or a window.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Sums {
    /// The measured time.
    pub elapsed: Duration,
    /// Host time.
    pub host: HostSums,
    /// The ranks.
    pub mpi: MpiSums,
    /// Each device that counts for the job.
    pub devices: Vec<DeviceSums>,
    /// For how long the job has held those devices, where it has an allocation.
    pub held: Option<Duration>,
}

impl Sums {
    /// Adds the same job's sums from other nodes.
    pub fn merge(&mut self, other: &Self) {
        self.elapsed = self.elapsed.max(other.elapsed);
        self.host = self.host.plus(other.host);
        self.mpi.merge_node(&other.mpi);
        self.devices.extend(&other.devices);
        self.held = self.held.max(other.held);
    }
}

/// Fractions from 0 to 1. One that does not apply, or cannot be known, is `None`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Efficiency {
    /// The useful share of all lanes' time: `outside_mpi` times `openmp_parallel` times `device_offload`.
    pub parallel: Option<f64>,
    /// The share of all lanes' time that MPI leaves. It is `mpi_parallel` unless lanes work beside the ranks' calls.
    pub outside_mpi: Option<f64>,
    /// The ranks' mean share outside MPI: the product of the next two.
    pub mpi_parallel: Option<f64>,
    /// The best rank's share outside MPI.
    pub mpi_communication: Option<f64>,
    /// The mean rank against the best.
    pub mpi_load_balance: Option<f64>,
    /// The mean rank against the best node's mean, for merged nodes.
    pub mpi_balance_between_nodes: Option<f64>,
    /// The best node's mean against the best rank, for merged nodes.
    pub mpi_balance_within_nodes: Option<f64>,
    /// What OpenMP's overheads leave of the time outside MPI: the product of the next three.
    pub openmp_parallel: Option<f64>,
    /// What workers' idling outside parallel regions leaves.
    pub openmp_serialization: Option<f64>,
    /// What waiting at barriers and locks leaves.
    pub openmp_load_balance: Option<f64>,
    /// What scheduling leaves.
    pub openmp_scheduling: Option<f64>,
    /// What calls of a GPU runtime leave of the time outside MPI and OpenMP's overheads.
    pub device_offload: Option<f64>,
    /// The devices' mean share in kernels: the product of the next three.
    pub gpu_parallel: Option<f64>,
    /// The mean device against the one with the most kernel time.
    pub gpu_load_balance: Option<f64>,
    /// The most kernel time against the most busy time.
    pub gpu_communication: Option<f64>,
    /// The busiest device's busy share.
    pub gpu_orchestration: Option<f64>,
    /// The devices' mean kernel time against the time for which the job held them.
    pub gpu_allocation_use: Option<f64>,
}

impl Efficiency {
    /// Derives every figure that applies.
    pub fn of(sums: &Sums) -> Self {
        let mut figures = Self::of_host(&sums.host, &sums.mpi);
        figures.add_mpi(&sums.mpi);
        figures.add_devices(sums);
        figures
    }

    /// Takes the losses off all lanes' time one after another, so that the factors multiply to the useful share.
    fn of_host(host: &HostSums, ranks: &MpiSums) -> Self {
        if !host.is_complete() {
            return Self::default();
        }
        let states = host.states();
        // A worker that waits at a barrier for a thread in MPI is MPI's loss, and must not be OpenMP's as well.
        let barrier_for_mpi = ranks.weight.minus(ranks.outside).minus(states.mpi).min(host.openmp_imbalance);
        let working = states.useful.plus(states.gpu_runtime);
        let with_serial = working.plus(host.openmp_serial_idle);
        let outside_mpi = working.plus(states.openmp).minus(barrier_for_mpi);
        let with_imbalance = outside_mpi.minus(host.openmp_scheduling);
        let mut figures = Self { parallel: host.shares().useful, ..Self::default() };
        if !ranks.weight.plus(states.mpi).is_zero() {
            figures.outside_mpi = share(outside_mpi, states.total());
        }
        if host.has_openmp() {
            figures.openmp_parallel = share(working, outside_mpi);
            figures.openmp_serialization = share(working, with_serial);
            figures.openmp_load_balance = share(with_serial, with_imbalance);
            figures.openmp_scheduling = share(with_imbalance, outside_mpi);
        }
        if host.is_certain() && (host.gpu_runtime_calls > 0 || !host.gpu_runtime.is_zero()) {
            figures.device_offload = share(states.useful, working);
        }
        figures
    }

    fn add_mpi(&mut self, mpi: &MpiSums) {
        let Some(mean) = mpi.mean() else { return };
        let best = mpi.best_rank.max(mean);
        self.mpi_parallel = Some(mean);
        self.mpi_communication = Some(best);
        self.mpi_load_balance = ratio(mean, best);
        let best_node = mpi.best_node.map(|node| node.max(mean).min(best));
        self.mpi_balance_between_nodes = best_node.and_then(|node| ratio(mean, node));
        self.mpi_balance_within_nodes = best_node.and_then(|node| ratio(node, best));
    }

    /// Each device's shares are of its own known time. If one device is mostly unknown, so are all the GPU ratios.
    fn add_devices(&mut self, sums: &Sums) -> Option<()> {
        let (mut count, mut kernels, mut max_kernel, mut max_busy) = (0_u32, 0.0, 0.0_f64, 0.0_f64);
        let mut kernel_time = Duration::ZERO;
        for device in &sums.devices {
            let time = device.time.filter(|time| time.known() >= time.incomplete)?;
            let busy = time.known_busy();
            let kernel = share(busy.kernel, time.known())?;
            count += 1;
            kernels += kernel;
            max_kernel = max_kernel.max(kernel);
            max_busy = max_busy.max(share(busy.total(), time.known())?);
            kernel_time = kernel_time.plus(time.busy.kernel);
        }
        let mean = ratio(kernels, f64::from(count))?;
        self.gpu_parallel = Some(mean);
        self.gpu_load_balance = ratio(mean, max_kernel);
        self.gpu_communication = ratio(max_kernel, max_busy);
        self.gpu_orchestration = Some(max_busy);
        self.gpu_allocation_use = sums.held.and_then(|held| share(kernel_time / count, held));
        Some(())
    }
}
