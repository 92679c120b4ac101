//! Time by state, as the shares that a bar or a chart is drawn from.

use std::time::Duration;

use gputally_api::wire;
use gputally_model::{Additive, HostShares, HostSums};
use gputally_proto::v1::{HostTime, JobDevice, ProcessSlice};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum State {
    Useful,
    GpuRuntime,
    Openmp,
    Mpi,
    Kernel,
    Copy,
    Collective,
    /// What the driver saw of a device that no process traced.
    Sampled,
    Unknown,
}

impl State {
    pub const HOST: [Self; 5] = [Self::Useful, Self::GpuRuntime, Self::Openmp, Self::Mpi, Self::Unknown];
    pub const DEVICE: [Self; 5] = [Self::Kernel, Self::Copy, Self::Collective, Self::Sampled, Self::Unknown];

    pub fn name(self) -> &'static str {
        match self {
            Self::Useful => "useful",
            Self::GpuRuntime => "GPU API",
            Self::Openmp => "OpenMP",
            Self::Mpi => "MPI",
            Self::Kernel => "kernels",
            Self::Copy => "copies",
            Self::Collective => "collectives",
            Self::Sampled => "sampled busy",
            Self::Unknown => "unknown",
        }
    }
}

/// In the order of [`State::HOST`] or [`State::DEVICE`]. What a device's leave of 1 is idle time.
pub type Shares = [f64; 5];

pub const UNKNOWN: Shares = [0.0, 0.0, 0.0, 0.0, 1.0];

/// Of a process that was measured for `span` seconds.
pub fn host(time: Option<&HostTime>, span: Option<f64>) -> Shares {
    let Some((time, span)) = time.zip(span) else { return UNKNOWN };
    let mut sums = wire::decode_host(time);
    if !sums.is_complete() {
        sums.useful = wire::decode_seconds(span).plus(sums.worker_lanes).minus(sums.states().total());
    }
    drawn(&sums)
}

pub fn slice(time: &ProcessSlice) -> Shares {
    let [all, gpu_runtime, openmp, mpi] =
        [time.seconds, time.gpu_runtime_seconds(), time.openmp_seconds, time.mpi_seconds]
            .map(wire::decode_seconds);
    let mut sums = HostSums { gpu_runtime, openmp_imbalance: openmp, mpi, ..HostSums::default() };
    sums.useful = all.minus(sums.states().total());
    sums.uncertain = if time.useful_seconds.is_none() { all } else { Duration::ZERO };
    drawn(&sums)
}

fn drawn(sums: &HostSums) -> Shares {
    let HostShares { useful, gpu_runtime, openmp, mpi } = sums.shares();
    let known = [useful, gpu_runtime, openmp, mpi].map(Option::unwrap_or_default);
    let unknown = if useful.is_some() { 0.0 } else { (1.0 - known.iter().sum::<f64>()).max(0.0) };
    [known[0], known[1], known[2], known[3], unknown]
}

pub fn device(device: &JobDevice) -> Shares {
    let parts = [
        device.kernel_seconds(),
        device.copy_seconds(),
        device.collective_seconds(),
        0.0,
        device.unknown_seconds(),
    ];
    let whole = parts.iter().sum::<f64>() + device.idle_seconds();
    match device.sampled_utilization {
        // No process traced it, so the driver's word comes before what would be unknown or idle.
        Some(busy) if whole > 0.0 => {
            [0.0, 0.0, 0.0, busy, (device.unknown_seconds() / whole - busy).max(0.0)]
        }
        Some(busy) => [0.0, 0.0, 0.0, busy, 0.0],
        None if whole > 0.0 => parts.map(|seconds| seconds / whole),
        None => UNKNOWN,
    }
}

#[test]
fn a_device_that_the_driver_saw_busy_is_not_drawn_idle() {
    let held = JobDevice { sampled_utilization: Some(0.25), idle_seconds: Some(8.0), ..JobDevice::default() };
    assert_eq!(device(&held), [0.0, 0.0, 0.0, 0.25, 0.0]);
    let untraced = JobDevice { unknown_seconds: Some(8.0), ..held };
    assert_eq!(device(&untraced), [0.0, 0.0, 0.0, 0.25, 0.25]);
}
