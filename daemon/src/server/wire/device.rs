//! Devices, with only those jobs and processes on them that the caller may see.

use gputally_proto::v1 as pb;

use crate::Snapshot;
use crate::devices::{CardProcess, Evidence, Reading, ReadingStatus, Vendor};
use crate::server::access::Caller;
use crate::snapshot::{Device, Job};

pub(in crate::server) fn device(snapshot: &Snapshot, device: &Device, caller: Caller) -> pb::Device {
    let card = snapshot.inventory.card(&device.id);
    let jobs = device.jobs.iter().filter_map(|&index| snapshot.jobs.get(index));
    let jobs: Vec<&Job> = jobs.map(|job| &**job).filter(|job| caller.sees(job)).collect();
    let listed = card.and_then(|card| card.processes.value.as_deref()).unwrap_or_default();
    pb::Device {
        id: device.id.to_string(),
        name: device.name.clone(),
        vendor: device.vendor.map(|maker| vendor(maker).into()),
        pci_address: device.pci.map(|pci| pci.to_string()),
        uuid: card.and_then(|card| card.uuid.clone()),
        parent_id: card.and_then(|card| Some(card.parent.as_ref()?.to_string())),
        index: card.and_then(|card| card.index),
        minor_number: card.and_then(|card| card.minor),
        utilization: reading(card.map(|card| &card.utilization), |&share| share),
        memory_used_bytes: reading(card.map(|card| &card.memory_used_bytes), |&bytes| bytes as f64),
        memory_total_bytes: reading(card.map(|card| &card.memory_total_bytes), |&bytes| bytes as f64),
        power_watts: reading(card.map(|card| &card.power_watts), |&watts| watts),
        temperature_celsius: reading(card.map(|card| &card.temperature_celsius), |&degrees| degrees),
        process_count: reading(card.map(|card| &card.processes), |all| all.len() as f64),
        processes: listed.iter().filter_map(|found| process(found, &jobs, caller)).collect(),
        job_ids: jobs.iter().map(|job| job.id.to_string()).collect(),
    }
}

fn process(found: &CardProcess, visible: &[&Job], caller: Caller) -> Option<pb::DeviceProcess> {
    let runs_it = |job: &&&Job| job.processes.iter().any(|own| own.pid == found.pid && own.ended.is_none());
    let job_id = visible.iter().find(runs_it).map(|job| job.id.to_string());
    (caller.is_operator || job_id.is_some()).then_some(pb::DeviceProcess {
        pid: found.pid,
        job_id,
        memory_bytes: found.memory_bytes,
        graphics_only: found.graphics_only,
    })
}

/// Always present, so that a client always finds a status.
fn reading<T>(reading: Option<&Reading<T>>, number: impl Fn(&T) -> f64) -> Option<pb::Reading> {
    let Some(reading) = reading else {
        return Some(pb::Reading {
            status: pb::ReadingStatus::Unsupported.into(),
            reason: "only a runtime knows this device".to_owned(),
            ..pb::Reading::default()
        });
    };
    let status = match reading.status {
        ReadingStatus::Ok => pb::ReadingStatus::Ok,
        ReadingStatus::Stale => pb::ReadingStatus::Stale,
        ReadingStatus::Unsupported => pb::ReadingStatus::Unsupported,
        ReadingStatus::Lost => pb::ReadingStatus::Lost,
    };
    Some(pb::Reading {
        value: reading.value.as_ref().map(number),
        status: status.into(),
        age_seconds: reading.at.map(|at| at.elapsed().as_secs_f64()),
        reason: reading.reason.clone(),
    })
}

pub(super) fn vendor(vendor: Vendor) -> pb::Vendor {
    match vendor {
        Vendor::Nvidia => pb::Vendor::Nvidia,
        Vendor::Amd => pb::Vendor::Amd,
    }
}

pub(in crate::server) fn evidence(evidence: Evidence) -> pb::DeviceEvidence {
    match evidence {
        Evidence::Uuid => pb::DeviceEvidence::Uuid,
        Evidence::PciAddress => pb::DeviceEvidence::PciAddress,
        Evidence::Description => pb::DeviceEvidence::Description,
        Evidence::VisibleUuid => pb::DeviceEvidence::VisibleUuid,
        Evidence::DriverProcess => pb::DeviceEvidence::DriverProcess,
        Evidence::VisibleIndex => pb::DeviceEvidence::VisibleIndex,
    }
}
