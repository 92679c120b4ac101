//! A job's GPU allocation, CPU time and memory.

use gputally_model::report::{Allocation, AllocationEvidence, Resources};
use gputally_proto::v1 as pb;

pub(super) fn allocation(allocation: &Allocation) -> pb::Allocation {
    pb::Allocation {
        evidence: evidence(allocation.evidence),
        held_seconds: allocation.held.as_secs_f64(),
        unconfirmed_devices: allocation.unconfirmed.as_ref().map_or(0, |(count, _)| *count),
        unconfirmed_reason: allocation.unconfirmed.as_ref().map(|(_, reason)| reason.to_string()),
    }
}

/// The job's evidence is the weakest node's.
pub fn merge_allocation(one: pb::Allocation, other: pb::Allocation) -> pb::Allocation {
    use pb::AllocationEvidence::{DeviceCgroup, DeviceFiles, Kubelet, Registration, Variables};
    let weakness = |evidence: &i32| {
        [Registration, Kubelet, DeviceCgroup, DeviceFiles, Variables]
            .iter()
            .position(|&it| i32::from(it) == *evidence)
    };
    pb::Allocation {
        evidence: std::cmp::max_by_key(one.evidence, other.evidence, weakness),
        held_seconds: one.held_seconds.max(other.held_seconds),
        unconfirmed_devices: one.unconfirmed_devices.saturating_add(other.unconfirmed_devices),
        unconfirmed_reason: one.unconfirmed_reason.or(other.unconfirmed_reason),
    }
}

pub(super) fn evidence(evidence: AllocationEvidence) -> i32 {
    i32::from(match evidence {
        AllocationEvidence::Registration => pb::AllocationEvidence::Registration,
        AllocationEvidence::DeviceCgroup => pb::AllocationEvidence::DeviceCgroup,
        AllocationEvidence::Kubelet => pb::AllocationEvidence::Kubelet,
        AllocationEvidence::DeviceFiles => pb::AllocationEvidence::DeviceFiles,
        AllocationEvidence::Variables => pb::AllocationEvidence::Variables,
    })
}

pub(super) fn resources(resources: Resources) -> pb::Resources {
    pb::Resources {
        cpu_seconds: resources.cpu.map(|time| time.as_secs_f64()),
        cpu_from_cgroup: resources.cpu_from_cgroup,
        memory_bytes: resources.memory_bytes,
        peak_memory_bytes: resources.peak_memory_bytes,
    }
}

/// A figure that one node lacks is unknown for the job.
pub fn merge_resources(one: pb::Resources, other: pb::Resources) -> pb::Resources {
    let both = |one: Option<u64>, other| one.zip(other).map(|(one, other)| one.saturating_add(other));
    pb::Resources {
        cpu_seconds: [one.cpu_seconds, other.cpu_seconds].into_iter().sum(),
        cpu_from_cgroup: one.cpu_from_cgroup && other.cpu_from_cgroup,
        memory_bytes: both(one.memory_bytes, other.memory_bytes),
        peak_memory_bytes: both(one.peak_memory_bytes, other.peak_memory_bytes),
    }
}
