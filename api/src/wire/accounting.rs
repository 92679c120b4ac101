//! The sums and ratios that jobs and processes share.

use gputally_abi::codes::State;
use gputally_model::report::{Dropped, Totals};
use gputally_model::{Efficiency, HostSums, MpiSums};
use gputally_proto::v1 as pb;

pub const GPU_STATES: [State; 5] =
    [State::GpuLaunch, State::GpuCopy, State::GpuSync, State::GpuMemory, State::GpuOther];

/// Host time.
pub fn host(host: &HostSums) -> pb::HostTime {
    let used_openmp = !(host.worker_lanes.is_zero() && host.openmp().is_zero());
    let is_sure = host.uncertain.is_zero();
    pb::HostTime {
        useful_seconds: is_sure.then_some(host.useful.as_secs_f64()),
        mpi_seconds: host.mpi.as_secs_f64(),
        openmp_seconds: host.openmp().as_secs_f64(),
        gpu_runtime_seconds: is_sure.then_some(host.gpu_runtime.as_secs_f64()),
        mpi_calls: host.mpi_calls,
        gpu_runtime_calls: is_sure.then_some(host.gpu_runtime_calls),
        openmp: used_openmp.then_some(pb::OpenmpTime {
            serial_idle_seconds: host.openmp_serial_idle.as_secs_f64(),
            imbalance_seconds: host.openmp_imbalance.as_secs_f64(),
            scheduling_seconds: host.openmp_scheduling.as_secs_f64(),
            waiting_for_mpi_seconds: host.workers_waiting.as_secs_f64(),
            worker_seconds: host.worker_lanes.as_secs_f64(),
        }),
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

/// The ratios.
pub fn efficiency(figures: &Efficiency) -> pb::Efficiency {
    pb::Efficiency {
        parallel: figures.parallel,
        outside_mpi: figures.outside_mpi,
        mpi_parallel: figures.mpi_parallel,
        mpi_communication: figures.mpi_communication,
        mpi_load_balance: figures.mpi_load_balance,
        mpi_balance_between_nodes: figures.mpi_balance_between_nodes,
        mpi_balance_within_nodes: figures.mpi_balance_within_nodes,
        openmp_parallel: figures.openmp_parallel,
        openmp_serialization: figures.openmp_serialization,
        openmp_load_balance: figures.openmp_load_balance,
        openmp_scheduling: figures.openmp_scheduling,
        device_offload: figures.device_offload,
        gpu_parallel: figures.gpu_parallel,
        gpu_load_balance: figures.gpu_load_balance,
        gpu_communication: figures.gpu_communication,
        gpu_orchestration: figures.gpu_orchestration,
        gpu_allocation_use: figures.gpu_allocation_use,
    }
}

pub fn totals(totals: &Totals) -> pb::Totals {
    let total = |state| pb::CallTotal {
        seconds: totals.time.get(state).as_secs_f64(),
        calls: totals.calls.get(state),
    };
    let entered = |state| total(state) != pb::CallTotal::default();
    let gpu = |state| GPU_STATES.into_iter().any(entered).then(|| total(state));
    pb::Totals {
        mpi: entered(State::Mpi).then(|| total(State::Mpi)),
        gpu_launch: gpu(State::GpuLaunch),
        gpu_copy: gpu(State::GpuCopy),
        gpu_sync: gpu(State::GpuSync),
        gpu_memory: gpu(State::GpuMemory),
        gpu_other: gpu(State::GpuOther),
        startup_lock: entered(State::StartupLock).then(|| total(State::StartupLock)),
        startup_seconds: totals.startup.map(|time| time.as_secs_f64()),
        shutdown_seconds: totals.shutdown.map(|time| time.as_secs_f64()),
        pinned_bytes: totals.pinned_bytes,
        peak_pinned_bytes: totals.peak_pinned_bytes,
        mpi_device_buffer_calls: totals.mpi_device_buffer_calls,
        dropped: Some(pb::Drops {
            threads: totals.drops.get(Dropped::Threads),
            devices: totals.drops.get(Dropped::Devices),
            records: totals.drops.get(Dropped::VendorRecords),
            intervals: totals.drops.get(Dropped::Intervals),
            command_times: totals.drops.get(Dropped::CommandTimes),
            pinned_allocations: totals.drops.get(Dropped::PinnedAllocations),
            regions: totals.drops.get(Dropped::Regions),
            unmatched_region_ends: totals.drops.get(Dropped::UnmatchedRegions),
        }),
    }
}
