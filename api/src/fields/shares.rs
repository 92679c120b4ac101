//! Time by state, as the shares that bars and charts are drawn from.

use std::time::Duration;

use gputally_model::{Additive, HostShares, HostSums};
use gputally_proto::v1::{HostTime, JobDevice, Process, ProcessSlice, Region, Slice};
use strum::Display;

use super::field::{SharedMetric, Unit, fields};
use super::job_device::TIME;
use super::rows;
use crate::wire::{decode_host, decode_seconds};

const STATE: SharedMetric = (
    "gputally_job_host_time_ratio",
    "state",
    "The share of the job's host time in a state, over the last minute",
);

fields! {
    /// The shares of host time.
    HOST: HostShares = |it|
    USEFUL: "Useful %", Ratio, "", it.useful, "The share of time outside every runtime", series(STATE, "useful");
    GPU_API: "GPU API %", Ratio, "", it.gpu_runtime, "The share of time in GPU calls", series(STATE, "gpu_runtime");
    OPENMP: "OpenMP %", Ratio, "", it.openmp, "The share of time lost to OpenMP", series(STATE, "openmp");
    MPI: "MPI %", Ratio, "", it.mpi, "The share of time lost to MPI", series(STATE, "mpi");
}

/// One part of a bar.
#[allow(missing_docs, reason = "each has its name in a legend")]
#[derive(Clone, Copy, PartialEq, Eq, Display)]
#[strum(serialize_all = "lowercase")]
pub enum State {
    Useful,
    #[strum(to_string = "GPU API")]
    GpuRuntime,
    #[strum(to_string = "OpenMP")]
    Openmp,
    #[strum(to_string = "MPI")]
    Mpi,
    Compute,
    Copy,
    Collective,
    /// What the driver saw of a GPU that no process traced.
    Sampled,
    Unknown,
}

impl State {
    /// The parts of a process's bar.
    pub const HOST: [Self; 5] = [Self::Useful, Self::GpuRuntime, Self::Openmp, Self::Mpi, Self::Unknown];
    /// The parts of a GPU's bar.
    pub const DEVICE: [Self; 5] = [Self::Compute, Self::Copy, Self::Collective, Self::Sampled, Self::Unknown];
}

/// A share for each of [`State::HOST`] or [`State::DEVICE`]. Whatever a GPU's shares lack of 1 is idle time.
pub type Bar = [f64; 5];

const UNKNOWN: Bar = [0.0, 0.0, 0.0, 0.0, 1.0];

/// The shares of a process's whole life. As with its times, a runtime that it was not seen to use has none.
pub fn of_process(process: &Process) -> HostShares {
    let all = of_host(process.host.as_ref(), process.elapsed_seconds);
    let mpi = all.mpi.filter(|&share| share > 0.0 || rows::MPI.value(process).is_some());
    let gpu_runtime = all.gpu_runtime.filter(|&share| share > 0.0 || rows::GPU_API.value(process).is_some());
    HostShares { mpi, gpu_runtime, ..all }
}

/// `span` is the processes' measured time. It gives the whole where useful time is unknown.
fn of_host(time: Option<&HostTime>, span: Option<f64>) -> HostShares {
    let Some((time, span)) = time.zip(span) else { return HostShares::default() };
    let mut sums = decode_host(time);
    if time.useful_seconds.is_none() {
        let in_runtimes = sums.states().total().minus(sums.useful);
        sums.useful = decode_seconds(span).plus(sums.worker_lanes).minus(in_runtimes);
    }
    sums.shares()
}

/// The bar of a process's whole life.
pub fn process_bar(process: &Process) -> Bar {
    host_bar(of_process(process))
}

/// The bar of the host time in a region.
pub fn region_bar(region: &Region) -> Bar {
    host_bar(of_host(region.host.as_ref(), Some(region.elapsed_seconds * region.process_count as f64)))
}

/// The bar of a process's time in one timeline slice.
pub fn process_slice_bar(time: &ProcessSlice) -> Bar {
    let [all, gpu_runtime, openmp, mpi] =
        [time.seconds, time.gpu_runtime_seconds(), time.openmp_seconds, time.mpi_seconds].map(decode_seconds);
    let mut sums = HostSums { gpu_runtime, openmp_imbalance: openmp, mpi, ..HostSums::default() };
    sums.useful = all.minus(sums.states().total());
    sums.uncertain = if time.useful_seconds.is_none() { all } else { Duration::ZERO };
    host_bar(sums.shares())
}

fn host_bar(HostShares { useful, gpu_runtime, openmp, mpi }: HostShares) -> Bar {
    let known = [useful, gpu_runtime, openmp, mpi].map(Option::unwrap_or_default);
    let unknown = if useful.is_some() { 0.0 } else { (1.0 - known.iter().sum::<f64>()).max(0.0) };
    [known[0], known[1], known[2], known[3], unknown]
}

/// The bar of a job's time on a GPU.
pub fn gpu_bar(gpu: &JobDevice) -> Bar {
    let whole = traced_seconds(gpu);
    match gpu.sampled_utilization {
        // No process traced the GPU, so the driver's samples replace what would be unknown or idle.
        Some(busy) if whole > 0.0 => [0.0, 0.0, 0.0, busy, (gpu.unknown_seconds() / whole - busy).max(0.0)],
        Some(busy) => [0.0, 0.0, 0.0, busy, 0.0],
        None if whole > 0.0 => {
            [gpu.kernel_seconds(), gpu.copy_seconds(), gpu.collective_seconds(), 0.0, gpu.unknown_seconds()]
                .map(|seconds| seconds / whole)
        }
        None => UNKNOWN,
    }
}

/// The share of a timeline slice for which one of its GPUs was measured.
pub fn measured(slice: &Slice, gpu: &JobDevice) -> f64 {
    let is_traced = gpu.sampled_utilization.is_none() && gpu.idle_seconds.is_some();
    if is_traced { (traced_seconds(gpu) / slice.seconds).min(1.0) } else { 1.0 }
}

fn traced_seconds(gpu: &JobDevice) -> f64 {
    TIME.iter().filter(|field| field.unit == Unit::Seconds).filter_map(|field| field.value(gpu)).sum()
}
