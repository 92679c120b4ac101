//! Tells a program its own host totals.

use core::ffi::c_int;

use gputally_abi::codes::{ClockKind, Runtime, Status};
use gputally_abi::lanes::Family;

use crate::clock::Anchor;
use crate::process::Process;

/// `struct gputally_totals`. Fields are only ever added, at the end.
#[repr(C)]
struct Totals {
    size: u64,
    elapsed_seconds: f64,
    useful_seconds: f64,
    mpi_seconds: f64,
    gpu_runtime_seconds: f64,
    openmp_seconds: f64,
    lanes: u64,
    mpi_calls: u64,
    gpu_runtime_calls: u64,
}

/// Fills as much of `totals` as its `size` allows, and sets that to how much it was.
///
/// # Safety
/// `totals` is null, or has as many bytes as its first field says.
#[unsafe(no_mangle)]
unsafe extern "C" fn gputally_read_totals(totals: *mut u64) -> c_int {
    // SAFETY: the caller's promise.
    let Some(&room) = (unsafe { totals.as_ref() }).filter(|&&room| room >= 8) else { return 0 };
    let Some(mut found) = super::timing_process().and_then(read) else { return 0 };
    found.size = found.size.min(room & !7);
    let words = usize::try_from(found.size / 8).unwrap_or(0);
    // SAFETY: both have that many words.
    unsafe { totals.copy_from_nonoverlapping((&raw const found).cast(), words) };
    1
}

#[allow(clippy::cast_precision_loss)]
fn read(process: Process) -> Option<Totals> {
    let (first, now) = (process.anchor(), Anchor::now(process.clock()));
    let nanos_a_tick = match process.clock().kind() {
        ClockKind::Monotonic => 1.0,
        ClockKind::Cycles => {
            now.nanos.saturating_sub(first.nanos) as f64
                / now.ticks.0.saturating_sub(first.ticks.0).max(1) as f64
        }
    };
    let seconds = |ticks: u64| ticks as f64 * nanos_a_tick / 1e9;
    let sums = process.segment.span(now.ticks)?;
    let of = |family: Family| sums.main[family as usize].saturating_add(sums.workers[family as usize]);
    let (mpi, gpu_runtime) = (of(Family::Mpi), of(Family::GpuRuntime));
    let openmp = [Family::SerialIdle, Family::Barrier, Family::Scheduling]
        .map(of)
        .into_iter()
        .fold(0, u64::saturating_add);
    let all = sums.elapsed.saturating_add(sums.worker_lanes);
    let useful = [mpi, gpu_runtime, openmp].into_iter().fold(all, u64::saturating_sub);

    let is_blind = |runtime| {
        Status::from_code(process.header().adapter(runtime).status.get()).is_some_and(Status::has_stopped)
    };
    let misses_gpu_calls =
        Runtime::ALL.iter().any(|&runtime| runtime.traits().drives_gpu && is_blind(runtime));
    let unless = |unknown: bool, ticks| if unknown { f64::NAN } else { seconds(ticks) };
    Some(Totals {
        size: size_of::<Totals>() as u64,
        elapsed_seconds: seconds(sums.elapsed),
        useful_seconds: unless(misses_gpu_calls || is_blind(Runtime::Mpi), useful),
        mpi_seconds: unless(is_blind(Runtime::Mpi), mpi),
        gpu_runtime_seconds: unless(misses_gpu_calls, gpu_runtime),
        openmp_seconds: unless(is_blind(Runtime::OpenMp), openmp),
        lanes: sums.worker_count.saturating_add(1),
        mpi_calls: sums.mpi_calls,
        gpu_runtime_calls: sums.gpu_runtime_calls,
    })
}
