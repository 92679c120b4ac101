//! The figures of what a job did on one GPU.

use std::collections::HashMap;

use gputally_proto::v1::{Job, JobDevice};

use super::field::Shown::{Always, IfPositive};
use super::field::{SharedMetric, fields};

fields! {
    /// The GPU's time by state.
    TIME: JobDevice = |gpu|
    KERNELS: "Kernels", Count, "/kernels", gpu.kernels,
        "Kernels run, without collective ones", shown(Always), metric("gputally_job_device_kernels_total");
    COMPUTE: "Compute", Seconds, "/kernelSeconds", gpu.kernel_seconds, "Time in which a kernel ran", shown(Always);
    COLLECTIVE: "Collective", Seconds, "/collectiveSeconds", gpu.collective_seconds,
        "Time in which only collective kernels ran", shown(IfPositive);
    COPY: "Copy", Seconds, "/copySeconds", gpu.copy_seconds, "Time in which only copies or fills ran", shown(Always);
    IDLE: "Idle", Seconds, "/idleSeconds", gpu.idle_seconds, "Time in which none of the job's work ran", shown(Always);
    UNKNOWN: "Unknown", Seconds, "/unknownSeconds", gpu.unknown_seconds,
        "Time in which work may have run unseen", shown(IfPositive);
    SAMPLED: "Sampled", Ratio, "/sampledUtilization", gpu.sampled_utilization,
        "The driver's mean utilisation, for a GPU that no process traced";
}

const DIRECTION: SharedMetric =
    ("gputally_job_device_copied_bytes_total", "direction", "What the job has copied");

fields! {
    /// The GPU's copies, memory and energy.
    DATA: JobDevice = |gpu|
    TO_DEVICE: "To device", Bytes, "/hostToDeviceBytes", gpu.host_to_device_bytes,
        "Copied from the host", shown(Always), series(DIRECTION, "host_to_device");
    TO_HOST: "To host", Bytes, "/deviceToHostBytes", gpu.device_to_host_bytes,
        "Copied to the host", shown(Always), series(DIRECTION, "device_to_host");
    ON_DEVICES: "On devices", Bytes, "/deviceToDeviceBytes", gpu.device_to_device_bytes,
        "Copied within the GPU, or between it and another", shown(Always), series(DIRECTION, "device_to_device");
    PEAK_MEMORY: "Peak memory", Bytes, "/peakMemoryBytes", gpu.peak_memory_bytes,
        "The most GPU memory that the job held at once", metric("gputally_job_device_peak_memory_bytes");
    ENERGY: "Est. energy", Joules, "/estimatedEnergyJoules", gpu.estimated_energy_joules,
        "The job's estimated share of the GPU's energy", metric("gputally_job_device_energy_joules_total");
}

fields! {
    /// The copies in detail.
    COPY_DETAILS: JobDevice = |gpu|
    COPIES: "Copies", Count, "/copies", gpu.copies, "Copies and mappings made", shown(IfPositive);
    PEER_TO_PEER: "Peer to peer", Bytes, "/peerToPeerBytes", gpu.peer_to_peer_bytes,
        "Copied between two GPUs", shown(IfPositive);
    SYNCHRONOUS: "Synchronous", Bytes, "/copySplit/synchronousBytes", gpu.copy_split?.synchronous_bytes,
        "Copied by calls that waited for the copy", shown(IfPositive);
    ASYNCHRONOUS: "Asynchronous", Bytes, "/copySplit/asynchronousBytes", gpu.copy_split?.asynchronous_bytes,
        "Copied by calls that did not wait", shown(IfPositive);
    PAGEABLE: "Pageable", Bytes, "/copySplit/pageableBytes", gpu.copy_split?.pageable_bytes,
        "Copied from or to pageable memory", shown(IfPositive);
    PINNED: "Pinned", Bytes, "/copySplit/pinnedBytes", gpu.copy_split?.pinned_bytes,
        "Copied from or to pinned memory", shown(IfPositive);
    MANAGED: "Managed", Bytes, "/copySplit/managedBytes", gpu.copy_split?.managed_bytes,
        "Copied from or to managed memory", shown(IfPositive);
    MIGRATED_IN: "Migrated in", Bytes, "/migratedToDeviceBytes", gpu.migrated_to_device_bytes,
        "Moved to the GPU by unified memory", shown(IfPositive);
    MIGRATED_OUT: "Migrated out", Bytes, "/migratedToHostBytes", gpu.migrated_to_host_bytes,
        "Moved to the host by unified memory", shown(IfPositive);
}

const WORK: SharedMetric = (
    "gputally_job_device_busy_ratio",
    "work",
    "The share of the last minute's known time in which the job's work ran on the GPU",
);

fields! {
    /// The busy shares of the time for which all of the GPU's records have arrived.
    BUSY: JobDevice = |gpu|
    COMPUTE_SHARE: "Compute %", Ratio, "", share(gpu, gpu.complete?.kernel_seconds),
        "The share of time in kernels", series(WORK, "kernel");
    COLLECTIVE_SHARE: "Collective %", Ratio, "", share(gpu, gpu.complete?.collective_seconds),
        "The share of time in collective kernels", series(WORK, "collective");
    COPY_SHARE: "Copy %", Ratio, "", share(gpu, gpu.complete?.copy_seconds),
        "The share of time in copies and fills", series(WORK, "copy");
}

fn share(gpu: &JobDevice, seconds: f64) -> Option<f64> {
    gpu.complete.filter(|known| known.seconds > 0.0).map(|known| seconds / known.seconds)
}

/// Each GPU's busy share according to the traces of these jobs, by device ID.
pub fn traced_utilization(jobs: &[Job]) -> HashMap<String, f64> {
    let mut busy = HashMap::<_, f64>::new();
    for gpu in jobs.iter().flat_map(|job| &job.devices) {
        for share in BUSY.iter().filter_map(|field| field.value(gpu)) {
            let sum = busy.entry(gpu.device_id.clone()).or_default();
            *sum = (*sum + share).min(1.0);
        }
    }
    busy
}
