//! Devices, with only those jobs and processes on them that the caller may see.

use gputally_api::wire::timestamp;
use gputally_model::report::{HealthState, Job, Vendor};
use gputally_proto::v1 as pb;

use crate::devices::{
    CardProcess, Health, Partition, Reading, ReadingStatus, Throttle, XidCause, XidCount, explain_xid,
};
use crate::server::access::Caller;
use crate::snapshot::{Device, Snapshot};

const RUNTIME_ONLY: &str = "only a runtime knows this device";

pub(crate) fn device(snapshot: &Snapshot, device: &Device, caller: &Caller) -> pb::Device {
    let card = snapshot.inventory.card(&device.id);
    let jobs = device.jobs.iter().filter_map(|&index| snapshot.jobs.get(index));
    let jobs: Vec<&Job> = jobs.map(|job| &**job).filter(|job| caller.sees(job)).collect();
    let listed = card.and_then(|card| card.processes.value.as_deref()).unwrap_or_default();
    let detail = card.map(|card| &card.detail);
    let throttles = detail.and_then(|detail| detail.throttles.value.as_deref()).unwrap_or_default();
    let (gpu_instance_id, compute_instance_id, partition_number) = match card.and_then(|card| card.partition)
    {
        Some(Partition::Mig { gpu_instance, compute_instance, .. }) => {
            (Some(gpu_instance), Some(compute_instance), None)
        }
        Some(Partition::Amd { number }) => (None, None, Some(number)),
        None => (None, None, None),
    };
    let xids = || card.into_iter().flat_map(|card| &card.xids);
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
        holder_job_ids: caller
            .jobs(snapshot)
            .filter(|job| job.holds(&device.id))
            .map(|job| job.id.to_string())
            .collect(),
        reserved: snapshot.reserved().any(|id| *id == device.id),
        health: Some(health(card.map(|card| &card.health))),
        power_limit_watts: reading(card.map(|card| &card.power_limit_watts), |&watts| watts),
        energy_joules: reading(card.map(|card| &card.energy_joules), |&joules| joules),
        unattributed_energy_joules: device.unattributed_joules,
        energy_estimated: card.is_some_and(|card| card.energy_estimated),
        sm_activity: reading(detail.map(|detail| &detail.sm_activity), |&share| share),
        sm_occupancy: reading(detail.map(|detail| &detail.sm_occupancy), |&share| share),
        tensor_activity: reading(detail.map(|detail| &detail.tensor_activity), |&share| share),
        memory_activity: reading(detail.map(|detail| &detail.memory_activity), |&share| share),
        sm_clock_hertz: reading(detail.map(|detail| &detail.sm_clock_hertz), |&hertz| hertz),
        memory_clock_hertz: reading(detail.map(|detail| &detail.memory_clock_hertz), |&hertz| hertz),
        throttle_count: reading(detail.map(|detail| &detail.throttles), |all| all.len() as f64),
        throttle_reasons: throttles.iter().map(|&reason| throttle(reason).into()).collect(),
        ecc_corrected_errors: reading(detail.map(|detail| &detail.ecc_corrected), |&count| count as f64),
        ecc_uncorrected_errors: reading(detail.map(|detail| &detail.ecc_uncorrected), |&count| count as f64),
        xid_count: reading(detail.map(|detail| &detail.xid_watch), |()| {
            xids().map(|(_, xid)| xid.count).sum::<u64>() as f64
        }),
        xids: xids().map(tally).collect(),
        gpu_instance_id,
        compute_instance_id,
        partition_number,
    }
}

fn health(health: Option<&Health>) -> pb::DeviceHealth {
    let (state, reason) =
        health.map_or((HealthState::Unknown, RUNTIME_ONLY), |health| (health.state, &health.reason));
    pb::DeviceHealth { state: health_state(state).into(), reason: reason.to_owned() }
}

pub(super) fn health_state(state: HealthState) -> pb::HealthState {
    match state {
        HealthState::Healthy => pb::HealthState::Healthy,
        HealthState::Degraded => pb::HealthState::Degraded,
        HealthState::Unresponsive => pb::HealthState::Unresponsive,
        HealthState::Lost => pb::HealthState::Lost,
        HealthState::Released => pb::HealthState::Released,
        HealthState::Unknown => pb::HealthState::Unknown,
    }
}

fn throttle(reason: Throttle) -> pb::ThrottleReason {
    match reason {
        Throttle::Idle => pb::ThrottleReason::Idle,
        Throttle::ClockSetting => pb::ThrottleReason::ClockSetting,
        Throttle::PowerCap => pb::ThrottleReason::PowerCap,
        Throttle::SyncBoost => pb::ThrottleReason::SyncBoost,
        Throttle::Thermal => pb::ThrottleReason::Thermal,
        Throttle::HardwareSlowdown => pb::ThrottleReason::HardwareSlowdown,
        Throttle::HardwareThermal => pb::ThrottleReason::HardwareThermal,
        Throttle::PowerBrake => pb::ThrottleReason::PowerBrake,
        Throttle::Other => pb::ThrottleReason::Other,
    }
}

pub(super) fn tally((&code, &XidCount { count, latest }): (&u32, &XidCount)) -> pb::XidTally {
    let (meaning, blame) = explain_xid(code);
    pb::XidTally {
        code,
        count,
        latest_time: Some(timestamp(latest)),
        meaning: meaning.to_owned(),
        hardware_fault: blame == XidCause::Hardware,
    }
}

fn process(found: &CardProcess, visible: &[&Job], caller: &Caller) -> Option<pb::DeviceProcess> {
    let runs_it = |job: &&&Job| job.processes.iter().any(|own| own.pid == found.pid && own.ended.is_none());
    let job_id = visible.iter().find(runs_it).map(|job| job.id.to_string());
    (caller.sees_all() || job_id.is_some()).then_some(pb::DeviceProcess {
        pid: found.pid,
        job_id,
        memory_bytes: found.memory_bytes,
        graphics_only: found.graphics_only,
        utilization: found.utilization,
        occupancy: found.occupancy,
    })
}

/// Always present, so that a client always finds a status.
fn reading<T>(reading: Option<&Reading<T>>, number: impl Fn(&T) -> f64) -> Option<pb::Reading> {
    let Some(reading) = reading else {
        return Some(pb::Reading {
            status: pb::ReadingStatus::Unsupported.into(),
            reason: RUNTIME_ONLY.to_owned(),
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
