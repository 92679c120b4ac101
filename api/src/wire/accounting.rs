//! The sums and ratios that jobs, regions and processes share.

use std::time::Duration;

use gputally_model::{Efficiency, HostSums, MpiSums};
use gputally_proto::v1 as pb;

use super::convert::{conversions, messages};
use super::scalar::{decode_fraction, decode_seconds};

/// Host time.
pub fn host(host: &HostSums) -> pb::HostTime {
    let is_certain = host.is_certain();
    pb::HostTime {
        useful_seconds: is_certain.then_some(host.useful.as_secs_f64()),
        mpi_seconds: host.mpi.as_secs_f64(),
        openmp_seconds: host.openmp().as_secs_f64(),
        gpu_runtime_seconds: is_certain.then_some(host.gpu_runtime.as_secs_f64()),
        gpu_compile_seconds: (!host.gpu_compile.is_zero()).then_some(host.gpu_compile.as_secs_f64()),
        mpi_calls: host.mpi_calls,
        gpu_runtime_calls: is_certain.then_some(host.gpu_runtime_calls),
        openmp: host.has_openmp().then_some(pb::OpenmpTime {
            serial_idle_seconds: host.openmp_serial_idle.as_secs_f64(),
            imbalance_seconds: host.openmp_imbalance.as_secs_f64(),
            scheduling_seconds: host.openmp_scheduling.as_secs_f64(),
            waiting_for_mpi_seconds: host.workers_waiting.as_secs_f64(),
            worker_seconds: host.worker_lanes.as_secs_f64(),
        }),
        uncertain: (!is_certain && host.is_complete()).then_some(pb::UncertainTime {
            seconds: host.uncertain.as_secs_f64(),
            max_useful_seconds: host.useful.as_secs_f64(),
            min_gpu_runtime_seconds: host.gpu_runtime.as_secs_f64(),
            min_gpu_runtime_calls: host.gpu_runtime_calls,
        }),
    }
}

/// The inverse of [`host`].
pub fn decode_host(host: &pb::HostTime) -> HostSums {
    let pb::HostTime {
        useful_seconds,
        mpi_seconds,
        openmp_seconds: _,
        gpu_runtime_seconds,
        gpu_compile_seconds,
        mpi_calls,
        gpu_runtime_calls,
        openmp,
        uncertain,
    } = *host;
    let pb::OpenmpTime {
        serial_idle_seconds,
        imbalance_seconds,
        scheduling_seconds,
        waiting_for_mpi_seconds,
        worker_seconds,
    } = openmp.unwrap_or_default();
    let pb::UncertainTime { seconds, max_useful_seconds, min_gpu_runtime_seconds, min_gpu_runtime_calls } =
        uncertain.unwrap_or_default();
    HostSums {
        useful: decode_seconds(useful_seconds.unwrap_or(max_useful_seconds)),
        mpi: decode_seconds(mpi_seconds),
        gpu_runtime: decode_seconds(gpu_runtime_seconds.unwrap_or(min_gpu_runtime_seconds)),
        gpu_compile: gpu_compile_seconds.map(decode_seconds).unwrap_or_default(),
        openmp_serial_idle: decode_seconds(serial_idle_seconds),
        openmp_imbalance: decode_seconds(imbalance_seconds),
        openmp_scheduling: decode_seconds(scheduling_seconds),
        workers_waiting: decode_seconds(waiting_for_mpi_seconds),
        worker_lanes: decode_seconds(worker_seconds),
        uncertain: match decode_seconds(seconds) {
            Duration::ZERO if useful_seconds.is_none() => HostSums::UNREPORTED,
            time => time,
        },
        mpi_calls,
        gpu_runtime_calls: gpu_runtime_calls.unwrap_or(min_gpu_runtime_calls),
    }
}

/// The ranks' time, if there are any.
pub fn mpi(mpi: &MpiSums) -> Option<pb::MpiTime> {
    (!mpi.weight.is_zero()).then_some(pb::MpiTime {
        span_seconds: mpi.weight.as_secs_f64(),
        outside_seconds: mpi.outside.as_secs_f64(),
        best_rank_outside: mpi.best_rank,
    })
}

/// The inverse of [`mpi`], for one node.
pub fn decode_mpi(mpi: Option<pb::MpiTime>) -> MpiSums {
    let pb::MpiTime { span_seconds, outside_seconds, best_rank_outside } = mpi.unwrap_or_default();
    MpiSums {
        weight: decode_seconds(span_seconds),
        outside: decode_seconds(outside_seconds),
        best_rank: decode_fraction(best_rank_outside),
        best_node: None,
    }
}

conversions! {
    HostSums => Option<pb::HostTime>: |sums| Some(host(sums)), |time| time.as_ref().map(decode_host).unwrap_or_default();
    MpiSums => Option<pb::MpiTime>: mpi, |time| decode_mpi(*time);
}

messages! {
    Efficiency => pb::Efficiency {
        parallel, outside_mpi, device_offload,
        mpi_parallel, mpi_communication, mpi_load_balance, mpi_balance_between_nodes, mpi_balance_within_nodes,
        openmp_parallel, openmp_serialization, openmp_load_balance, openmp_scheduling,
        gpu_parallel, gpu_load_balance, gpu_communication, gpu_orchestration, gpu_allocation_use
    };
}
