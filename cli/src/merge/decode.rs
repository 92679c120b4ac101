//! From the API's sums back to the model's. A file may hold any number, so each is brought into range.

use std::time::Duration;

use gputally_model::{Additive, Busy, DeviceSums, DeviceTime, HostSums, MpiSums};
use gputally_proto::v1 as pb;

/// Longer than any job, and short enough to add up over any number of nodes.
const LONGEST: f64 = 1e13;

pub fn time(seconds: f64) -> Duration {
    Duration::try_from_secs_f64(seconds.clamp(0.0, LONGEST)).unwrap_or_default()
}

pub fn fraction(value: f64) -> f64 {
    if value > 0.0 { value.min(1.0) } else { 0.0 }
}

pub fn host(host: &pb::HostTime) -> HostSums {
    let openmp = host.openmp.unwrap_or_default();
    HostSums {
        useful: time(host.useful_seconds.unwrap_or(0.0)),
        mpi: time(host.mpi_seconds),
        gpu_runtime: time(host.gpu_runtime_seconds.unwrap_or(0.0)),
        openmp_serial_idle: time(openmp.serial_idle_seconds),
        openmp_imbalance: time(openmp.imbalance_seconds),
        openmp_scheduling: time(openmp.scheduling_seconds),
        workers_waiting: time(openmp.waiting_for_mpi_seconds),
        worker_lanes: time(openmp.worker_seconds),
        // The API says only that there is doubt, and not how much.
        uncertain: Duration::from_nanos(host.useful_seconds.is_none().into()),
        mpi_calls: host.mpi_calls,
        gpu_runtime_calls: host.gpu_runtime_calls.unwrap_or(0),
    }
}

pub fn mpi(mpi: Option<pb::MpiTime>) -> MpiSums {
    let mpi = mpi.unwrap_or_default();
    MpiSums {
        weight: time(mpi.span_seconds),
        outside: time(mpi.outside_seconds),
        best_rank: fraction(mpi.best_rank_outside),
        best_node: None,
    }
}

/// The seconds that a device's figures cover, if it has any.
pub fn span(device: &pb::JobDevice) -> Option<f64> {
    [
        device.kernel_seconds,
        device.collective_seconds,
        device.copy_seconds,
        device.idle_seconds,
        device.unknown_seconds,
    ]
    .into_iter()
    .sum()
}

/// Its time alone, which is all that efficiencies rest on.
pub fn device(device: &pb::JobDevice) -> DeviceSums {
    let busy = |[kernel, collective, copy]: [f64; 3]| Busy {
        kernel: time(kernel),
        collective: time(collective),
        copy: time(copy),
    };
    let time = span(device).zip(device.complete).map(|(span, complete)| {
        let all = busy([device.kernel_seconds(), device.collective_seconds(), device.copy_seconds()]);
        let known = busy([complete.kernel_seconds, complete.collective_seconds, complete.copy_seconds]);
        DeviceTime {
            span: time(span),
            busy: all,
            incomplete: time(span - complete.seconds),
            busy_while_incomplete: all.minus(known),
            estimated: time(device.estimated_seconds()),
        }
    });
    DeviceSums { time, counts: None }
}
