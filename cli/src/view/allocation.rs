//! What a job holds, beside what it uses.

use gputally_api::fields::job::{GPUS_HELD, GPUS_USED};
use gputally_api::fields::names;
use gputally_api::text::seconds;
use gputally_model::report::SHARDS_LABEL;
use gputally_proto::v1::{AllocationEvidence, Job, JobDevice};

use super::table::Column::{Gpu, Text};
use super::table::Table;
use super::text::{INDENT, counted, figure, paragraph};

/// The GPUs that the job has used and, if known, those that it holds: "2/4".
pub fn used_of_held(job: &Job) -> String {
    let held = GPUS_HELD.value(job).map(|held| format!("/{}", figure(GPUS_HELD.unit, held)));
    figure(GPUS_USED.unit, GPUS_USED.value(job)) + &held.unwrap_or_default()
}

/// Whether the job holds the device, and whether it uses it.
pub fn usage(job: &Job, device: &JobDevice) -> &'static str {
    match (device.allocated, device.used) {
        (true, true) => "held, used",
        (true, false) if device.unknown_seconds > device.idle_seconds => "held, use unknown",
        (true, false) => "held, unused",
        (false, _) if job.allocation.as_ref().is_none_or(|held| held.unconfirmed_devices > 0) => "used",
        (false, _) => "used, not held",
    }
}

pub fn allocation(job: &Job) -> String {
    if job.allocation.is_none() {
        return String::new();
    }
    let table =
        Table::new(INDENT, &job.devices).column(Gpu, names::gpu).column(Text("Use"), |it| usage(job, it));
    table.to_string() + &notes(job).iter().map(|note| paragraph(INDENT, note)).collect::<String>()
}

/// Sentences on how long the job has held its GPUs, and how that is known.
pub fn notes(job: &Job) -> Vec<String> {
    let Some(allocation) = &job.allocation else { return Vec::new() };
    let source = match allocation.evidence() {
        AllocationEvidence::Registration => "its registration",
        AllocationEvidence::DeviceCgroup => "its device cgroup",
        AllocationEvidence::Kubelet => "the kubelet",
        AllocationEvidence::DeviceFiles => "its container's device files",
        AllocationEvidence::Variables => "its scheduler's environment variables",
        AllocationEvidence::Unspecified => "its scheduler",
    };
    let holds_any = GPUS_HELD.value(job) > Some(0.0);
    let lead =
        if holds_any { format!("Held for {}", seconds(allocation.held_seconds)) } else { "None held".into() };
    let count = counted(allocation.unconfirmed_devices.into(), "device", "devices");
    let unconfirmed =
        allocation.unconfirmed_reason.as_ref().map(|why| format!("{count} unconfirmed: {why}."));
    let is_shared = holds_any && job.labels.contains_key(SHARDS_LABEL);
    let shared =
        is_shared.then(|| "It was given only a share, and other jobs may hold the same GPUs.".to_owned());
    [format!("{lead}, according to {source}.")].into_iter().chain(shared).chain(unconfirmed).collect()
}
