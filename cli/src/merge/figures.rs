//! Adds up the nodes' sums, and derives the ratios again.

use gputally_api::wire;
use gputally_model::{Efficiency, Sums};
use gputally_proto::v1::{self as pb, UnseenKind};

use super::decode;

/// What a job and a region have in common.
pub struct Figures {
    pub elapsed: f64,
    pub host: Option<pb::HostTime>,
    pub mpi: Option<pb::MpiTime>,
    pub devices: Vec<pb::JobDevice>,
}

/// `parts` has each node's name, its job, and the figures of that job or of one of its regions.
pub fn merge(parts: Vec<(&str, &pb::Job, Figures)>, held: Option<f64>) -> (Figures, pb::Efficiency) {
    // A node on which nothing was measured has only the time for which the job was there.
    let measured = parts.iter().any(|(.., part)| part.host.is_some());
    let spans = parts.iter().filter(|(.., part)| part.host.is_some() == measured);
    let elapsed = spans.map(|(.., part)| part.elapsed).fold(0.0, f64::max);
    let (mut sums, mut devices) = (Sums { held: held.map(decode::time), ..Sums::default() }, Vec::new());
    for (node, job, mut part) in parts {
        for device in &mut part.devices {
            device.node = Some(node.to_owned());
            fit(device, elapsed, part.host.is_some(), is_whole(job));
        }
        sums.merge(&Sums {
            elapsed: decode::time(elapsed),
            host: part.host.as_ref().map(decode::host).unwrap_or_default(),
            mpi: decode::mpi(part.mpi),
            devices: part.devices.iter().map(decode::device).collect(),
            held: None,
        });
        devices.append(&mut part.devices);
    }
    let mut ratios = Efficiency::of(&sums);
    if !sums.host.uncertain.is_zero() {
        // These rest on time that a node left out of its report.
        ratios.outside_mpi = None;
        (ratios.openmp_parallel, ratios.openmp_serialization) = (None, None);
        (ratios.openmp_load_balance, ratios.openmp_scheduling) = (None, None);
    }
    let host = measured.then(|| wire::host(&sums.host));
    (Figures { elapsed, host, mpi: wire::mpi(&sums.mpi), devices }, wire::efficiency(&ratios))
}

/// A node's own ratios. Those of its host time are derived again, as a file may have them by earlier formulas.
pub fn of_node(job: &pb::Job) -> Option<pb::Efficiency> {
    let given = job.efficiency?;
    let Some(host) = job.host.filter(|host| host.useful_seconds.is_some()) else { return Some(given) };
    let now =
        Efficiency::of(&Sums { host: decode::host(&host), mpi: decode::mpi(job.mpi), ..Sums::default() });
    Some(pb::Efficiency {
        parallel: now.parallel,
        outside_mpi: now.outside_mpi,
        openmp_parallel: now.openmp_parallel,
        openmp_serialization: now.openmp_serialization,
        openmp_load_balance: now.openmp_load_balance,
        openmp_scheduling: now.openmp_scheduling,
        device_offload: now.device_offload,
        ..given
    })
}

/// Whether the node would have seen any work that the job did outside its span there.
pub fn is_whole(job: &pb::Job) -> bool {
    use UnseenKind::{DaemonDown, RefusedSegments, StillRunning, UntracedDevice};
    !job.unseen
        .iter()
        .any(|gap| matches!(gap.kind(), DaemonDown | RefusedSegments | StillRunning | UntracedDevice))
}

/// Makes a device's seconds add up to the whole job's, as one daemon would have counted them.
fn fit(device: &mut pb::JobDevice, elapsed: f64, measured: bool, whole: bool) {
    let (Some(span), Some(complete)) = (decode::span(device), &mut device.complete) else { return };
    let (idle, unknown) =
        (device.idle_seconds.get_or_insert_default(), device.unknown_seconds.get_or_insert_default());
    if span > elapsed && !measured {
        [idle, unknown, &mut complete.seconds].into_iter().for_each(|part| *part *= elapsed / span);
    } else if span < elapsed && whole {
        [idle, &mut complete.seconds].into_iter().for_each(|part| *part += elapsed - span);
    } else if span < elapsed {
        *unknown += elapsed - span;
    }
}

/// The two joined, or whichever there is.
fn either<T>(one: Option<T>, other: Option<T>, join: impl FnMut(T, T) -> T) -> Option<T> {
    one.into_iter().chain(other).reduce(join)
}

pub fn totals(one: pb::Totals, other: pb::Totals) -> pb::Totals {
    let calls = |pick: fn(&pb::Totals) -> Option<pb::CallTotal>| {
        either(pick(&one), pick(&other), |one, other| pb::CallTotal {
            seconds: one.seconds + other.seconds,
            calls: one.calls.saturating_add(other.calls),
        })
    };
    let count = |pick: fn(&pb::Totals) -> Option<u64>| either(pick(&one), pick(&other), u64::saturating_add);
    let dropped = |pick: fn(pb::Drops) -> u64| {
        pick(one.dropped.unwrap_or_default()).saturating_add(pick(other.dropped.unwrap_or_default()))
    };
    pb::Totals {
        mpi: calls(|it| it.mpi),
        gpu_launch: calls(|it| it.gpu_launch),
        gpu_copy: calls(|it| it.gpu_copy),
        gpu_sync: calls(|it| it.gpu_sync),
        gpu_memory: calls(|it| it.gpu_memory),
        gpu_other: calls(|it| it.gpu_other),
        startup_lock: calls(|it| it.startup_lock),
        startup_seconds: either(one.startup_seconds, other.startup_seconds, f64::max),
        shutdown_seconds: either(one.shutdown_seconds, other.shutdown_seconds, f64::max),
        pinned_bytes: count(|it| it.pinned_bytes),
        peak_pinned_bytes: count(|it| it.peak_pinned_bytes),
        mpi_device_buffer_calls: count(|it| it.mpi_device_buffer_calls),
        dropped: Some(pb::Drops {
            threads: dropped(|it| it.threads),
            devices: dropped(|it| it.devices),
            records: dropped(|it| it.records),
            intervals: dropped(|it| it.intervals),
            command_times: dropped(|it| it.command_times),
            pinned_allocations: dropped(|it| it.pinned_allocations),
            regions: dropped(|it| it.regions),
            unmatched_region_ends: dropped(|it| it.unmatched_region_ends),
        }),
    }
}

/// A figure that one node lacks is unknown for the job.
pub fn resources(one: pb::Resources, other: pb::Resources) -> pb::Resources {
    let both = |one: Option<u64>, other| one.zip(other).map(|(one, other)| one.saturating_add(other));
    pb::Resources {
        cpu_seconds: [one.cpu_seconds, other.cpu_seconds].into_iter().sum(),
        cpu_from_cgroup: one.cpu_from_cgroup && other.cpu_from_cgroup,
        memory_bytes: both(one.memory_bytes, other.memory_bytes),
        peak_memory_bytes: both(one.peak_memory_bytes, other.peak_memory_bytes),
    }
}
