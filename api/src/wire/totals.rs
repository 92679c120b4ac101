//! Counts and times over all threads. Nodes merge through [`Totals::merge`].

use std::time::Duration;

use gputally_abi::codes::State;
use gputally_model::process_facts::CpuUse;
use gputally_model::report::{Dropped, Drops, StateCalls, StateTimes, Totals};
use gputally_proto::v1 as pb;

use super::scalar::decode_seconds;

pub(super) const GPU_STATES: [State; 6] =
    [State::GpuLaunch, State::GpuCopy, State::GpuSync, State::GpuMemory, State::GpuOther, State::GpuCompile];

/// A job's or a process's totals.
pub fn totals(totals: &Totals) -> pb::Totals {
    let total = |state| pb::CallTotal {
        seconds: totals.time.get(state).as_secs_f64(),
        calls: totals.calls.get(state),
    };
    let entered = |state| total(state) != pb::CallTotal::default();
    let gpu = |state| GPU_STATES.into_iter().any(entered).then(|| total(state));
    let sampled = |time: Duration| (!totals.cpu.covered.is_zero()).then_some(time.as_secs_f64());
    let mut dropped = pb::Drops::default();
    drop_fields(&mut dropped).for_each(|(kind, count)| *count = totals.drops.get(kind));
    pb::Totals {
        mpi: entered(State::Mpi).then(|| total(State::Mpi)),
        gpu_launch: gpu(State::GpuLaunch),
        gpu_copy: gpu(State::GpuCopy),
        gpu_sync: gpu(State::GpuSync),
        gpu_memory: gpu(State::GpuMemory),
        gpu_other: gpu(State::GpuOther),
        gpu_compile: entered(State::GpuCompile).then(|| total(State::GpuCompile)),
        startup_lock: entered(State::StartupLock).then(|| total(State::StartupLock)),
        startup_seconds: totals.startup.map(|time| time.as_secs_f64()),
        shutdown_seconds: totals.shutdown.map(|time| time.as_secs_f64()),
        pinned_bytes: totals.pinned_bytes,
        peak_pinned_bytes: totals.peak_pinned_bytes,
        mpi_device_buffer_calls: totals.mpi_device_buffer_calls,
        dropped: Some(dropped),
        cpu_covered_seconds: sampled(totals.cpu.covered),
        cpu_seconds: sampled(totals.cpu.running),
        run_queue_seconds: sampled(totals.cpu.queued),
    }
}

/// The inverse of [`totals`]. The states and drops that the message has no field for are zero.
pub fn decode_totals(totals: pb::Totals) -> Totals {
    let pb::Totals {
        mpi,
        gpu_launch,
        gpu_copy,
        gpu_sync,
        gpu_memory,
        gpu_other,
        gpu_compile,
        startup_lock,
        startup_seconds,
        shutdown_seconds,
        pinned_bytes,
        peak_pinned_bytes,
        mpi_device_buffer_calls,
        dropped,
        cpu_covered_seconds,
        cpu_seconds,
        run_queue_seconds,
    } = totals;
    let [covered, running, queued] = [cpu_covered_seconds, cpu_seconds, run_queue_seconds]
        .map(|time| time.map(decode_seconds).unwrap_or_default());
    let (mut time, mut calls, mut drops) = (StateTimes::default(), StateCalls::default(), Drops::default());
    let gpu =
        GPU_STATES.into_iter().zip([gpu_launch, gpu_copy, gpu_sync, gpu_memory, gpu_other, gpu_compile]);
    for (state, total) in gpu.chain([(State::Mpi, mpi), (State::StartupLock, startup_lock)]) {
        let pb::CallTotal { seconds, calls: count } = total.unwrap_or_default();
        (time.0[state as usize], calls.0[state as usize]) = (decode_seconds(seconds), count);
    }
    for (kind, count) in drop_fields(&mut dropped.unwrap_or_default()) {
        drops.0[kind as usize] = *count;
    }
    Totals {
        time,
        calls,
        startup: startup_seconds.map(decode_seconds),
        shutdown: shutdown_seconds.map(decode_seconds),
        pinned_bytes,
        peak_pinned_bytes,
        mpi_device_buffer_calls,
        drops,
        cpu: CpuUse { covered, running, queued },
    }
}

/// Each field of the message with the kind that it counts, for both directions.
fn drop_fields(drops: &mut pb::Drops) -> impl Iterator<Item = (Dropped, &mut u64)> {
    let pb::Drops {
        threads,
        devices,
        records,
        intervals,
        command_times,
        pinned_allocations,
        regions,
        unmatched_region_ends,
    } = drops;
    [
        (Dropped::Threads, threads),
        (Dropped::Devices, devices),
        (Dropped::VendorRecords, records),
        (Dropped::Intervals, intervals),
        (Dropped::CommandTimes, command_times),
        (Dropped::PinnedAllocations, pinned_allocations),
        (Dropped::Regions, regions),
        (Dropped::UnmatchedRegions, unmatched_region_ends),
    ]
    .into_iter()
}
