//! Counts and times over all threads. Nodes merge through [`Totals::merge`].

use gputally_abi::codes::State;
use gputally_model::report::{Dropped, Drops, StateCalls, StateTimes, Totals};
use gputally_proto::v1 as pb;

use super::scalar::decode_seconds;

pub(super) const GPU_STATES: [State; 5] =
    [State::GpuLaunch, State::GpuCopy, State::GpuSync, State::GpuMemory, State::GpuOther];

/// A job's or a process's totals.
pub fn totals(totals: &Totals) -> pb::Totals {
    let total = |state| pb::CallTotal {
        seconds: totals.time.get(state).as_secs_f64(),
        calls: totals.calls.get(state),
    };
    let entered = |state| total(state) != pb::CallTotal::default();
    let gpu = |state| GPU_STATES.into_iter().any(entered).then(|| total(state));
    let mut dropped = pb::Drops::default();
    drop_fields(&mut dropped).for_each(|(kind, count)| *count = totals.drops.get(kind));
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
        threads: totals.threads,
        dropped: Some(dropped),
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
        startup_lock,
        startup_seconds,
        shutdown_seconds,
        pinned_bytes,
        peak_pinned_bytes,
        mpi_device_buffer_calls,
        threads,
        dropped,
    } = totals;
    let (mut time, mut calls, mut drops) = (StateTimes::default(), StateCalls::default(), Drops::default());
    let gpu = GPU_STATES.into_iter().zip([gpu_launch, gpu_copy, gpu_sync, gpu_memory, gpu_other]);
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
        threads,
        drops,
    }
}

/// Adds two nodes' totals. What went unmeasured is unknown for the job if one node does not say.
pub fn merge_totals(one: pb::Totals, other: pb::Totals) -> pb::Totals {
    let sum = totals(&decode_totals(one).merge(&decode_totals(other)));
    pb::Totals { dropped: one.dropped.and(other.dropped).and(sum.dropped), ..sum }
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
