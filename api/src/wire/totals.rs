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
        threads: totals.threads,
        dropped: Some(drops(&totals.drops)),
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
        threads,
        dropped,
        cpu_covered_seconds,
        cpu_seconds,
        run_queue_seconds,
    } = totals;
    let [covered, running, queued] = [cpu_covered_seconds, cpu_seconds, run_queue_seconds]
        .map(|time| time.map(decode_seconds).unwrap_or_default());
    let (mut time, mut calls) = (StateTimes::default(), StateCalls::default());
    let gpu =
        GPU_STATES.into_iter().zip([gpu_launch, gpu_copy, gpu_sync, gpu_memory, gpu_other, gpu_compile]);
    for (state, total) in gpu.chain([(State::Mpi, mpi), (State::StartupLock, startup_lock)]) {
        let pb::CallTotal { seconds, calls: count } = total.unwrap_or_default();
        (time.0[state as usize], calls.0[state as usize]) = (decode_seconds(seconds), count);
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
        drops: decode_drops(dropped.unwrap_or_default()),
        cpu: CpuUse { covered, running, queued },
    }
}

/// Adds two nodes' totals. What went unmeasured is unknown for the job if one node does not say.
pub fn merge_totals(one: pb::Totals, other: pb::Totals) -> pb::Totals {
    let sum = totals(&decode_totals(one).merge(&decode_totals(other)));
    pb::Totals { dropped: one.dropped.and(other.dropped).and(sum.dropped), ..sum }
}

/// Makes both directions from one list of the message's fields, each with the kind that it counts.
macro_rules! drop_fields {
    ($($field:ident: $kind:ident),*) => {
        fn drops(drops: &Drops) -> pb::Drops {
            pb::Drops { $($field: drops.get(Dropped::$kind)),* }
        }

        fn decode_drops(message: pb::Drops) -> Drops {
            let mut drops = Drops::default();
            $(drops.0[Dropped::$kind as usize] = message.$field;)*
            drops
        }
    };
}
drop_fields! {
    threads: Threads, devices: Devices, records: VendorRecords, intervals: Intervals, command_times: CommandTimes,
    pinned_allocations: PinnedAllocations, regions: Regions, unmatched_region_ends: UnmatchedRegions
}
