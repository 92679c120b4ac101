//! What a job holds, beside what it uses.

use gputally_proto::v1::{AllocationEvidence, Job, JobDevice};

use super::table::Column::Text;
use super::table::Table;
use super::text::{bytes, counted, number, paragraph, seconds};

const INDENT: &str = "  ";

/// The devices that it has used, and after a stroke those that it holds, where that is known.
pub fn count(job: &Job) -> String {
    let used = job.devices.iter().filter(|device| device.used || !device.allocated).count();
    let held = job.devices.iter().filter(|device| device.allocated).count();
    match &job.allocation {
        Some(allocation) => format!("{used}/{}", held + allocation.unconfirmed_devices as usize),
        None => number(used),
    }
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

pub fn devices(job: &Job) -> String {
    let Some(allocation) = &job.allocation else { return String::new() };
    let mut table = Table::new(INDENT, [Text("DEVICE"), Text("USE")]);
    for device in &job.devices {
        table.row([device.device_id.clone(), usage(job, device).to_owned()]);
    }
    let source = match allocation.evidence() {
        AllocationEvidence::Registration => "its registration",
        AllocationEvidence::DeviceCgroup => "its device cgroup",
        AllocationEvidence::Variables => "its scheduler's variables",
        AllocationEvidence::Unspecified => "its scheduler",
    };
    let mut text = if job.devices.is_empty() { String::new() } else { table.to_string() };
    let holds_any = allocation.unconfirmed_devices > 0 || job.devices.iter().any(|device| device.allocated);
    let lead =
        if holds_any { format!("Held for {}", seconds(allocation.held_seconds)) } else { "None held".into() };
    text += &paragraph(INDENT, &format!("{lead}, according to {source}."));
    if let Some(reason) = &allocation.unconfirmed_reason {
        let count = counted(allocation.unconfirmed_devices.into(), "device", "devices");
        text += &paragraph(INDENT, &format!("{count} unconfirmed: {reason}."));
    }
    text
}

/// One line of what the scheduler and the kernel say of the whole job.
pub fn facts(job: &Job) -> String {
    let resources = job.resources.unwrap_or_default();
    let size = |count: u64| bytes(count as f64);
    let facts = [
        job.alias.as_ref().map(|alias| format!("also {alias}")),
        job.total_nodes.map(|nodes| counted(nodes.into(), "node", "nodes")),
        (!job.steps.is_empty()).then(|| counted(job.steps.len() as u64, "step", "steps")),
        resources.cpu_seconds.map(|time| format!("CPU time {}", seconds(time))),
        resources.memory_bytes.map(|count| format!("memory {}", size(count))),
        resources.peak_memory_bytes.map(|count| format!("peak memory {}", size(count))),
    ];
    let facts: Vec<_> = facts.into_iter().flatten().collect();
    if facts.is_empty() { String::new() } else { paragraph(INDENT, &facts.join(", ")) }
}
