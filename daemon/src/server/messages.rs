//! The API's messages for what only a daemon knows: its node, devices and events, as one caller may see them.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, SystemTime};

use gputally_api::wire::{MAX_TIMESTAMP_SECONDS, timestamp, verdict_kind};
use gputally_model::report::{Event, EventKind, HealthState, Job, Vendor};
use gputally_proto::v1::{self as pb, EventKind as Kind};

use super::access::Caller;
use crate::devices::{
    Backend, BackendState, GpuProcess, Partition, Reading, ReadingStatus, Throttle, XidCause, XidCount,
    explain_xid,
};
use crate::handles::Handles;
use crate::history::History;
use crate::segments::Refusal;
use crate::snapshot::{Device, Snapshot};

const RUNTIME_ONLY: &str = "only a runtime knows this device";

/// Declares functions that give the API's number for the variant of the same name.
macro_rules! same_variants {
    ($($name:ident($from:ident) -> $to:ident: $($variant:ident)+;)*) => {$(
        fn $name(value: $from) -> i32 {
            match value {
                $($from::$variant => pb::$to::$variant.into(),)+
            }
        }
    )*};
}

same_variants! {
    vendor(Vendor) -> Vendor: Nvidia Amd;
    backend_state(BackendState) -> BackendState: Starting Active Degraded Absent Failed Released;
    health_state(HealthState) -> HealthState: Healthy Degraded Unresponsive Lost Released Unknown;
    reading_status(ReadingStatus) -> ReadingStatus: Ok Stale Unsupported Lost;
    refusal_cause(Refusal) -> RefusalCause:
        BadMessage NotMemfd Unsealed Truncated Oversized Garbage Version NotOwner Limit Unreadable;
    throttle(Throttle) -> ThrottleReason:
        Idle ClockSetting PowerCap SyncBoost Thermal HardwareSlowdown HardwareThermal PowerBrake Other;
}

/// The node and its devices as an operator sees them, for readers within this process.
pub fn overview(handles: &Handles, snapshot: &Snapshot) -> (pb::Node, Vec<pb::Device>) {
    (node(handles, snapshot, &Caller::ROOT), devices(snapshot, &Caller::ROOT))
}

pub fn node(handles: &Handles, snapshot: &Snapshot, caller: &Caller) -> pb::Node {
    let refused = &handles.refusals;
    let backend = |backend: &Backend| pb::Backend {
        vendor: vendor(backend.vendor),
        state: backend_state(backend.state),
        reason: backend.reason.clone(),
        driver_version: backend.driver_version.clone(),
    };
    let refusal = |&(cause, count)| pb::SegmentRefusal { cause: refusal_cause(cause), count };
    pb::Node {
        hostname: snapshot.node.hostname.clone(),
        version: env!("CARGO_PKG_VERSION").to_owned(),
        start_time: Some(timestamp(snapshot.node.started)),
        snapshot_time: Some(timestamp(snapshot.taken)),
        backends: snapshot.inventory.backends.iter().map(backend).collect(),
        caller_is_operator: caller.is_operator,
        accepted_segments: snapshot.segments_accepted,
        refused_segments: snapshot.refusals.iter().map(refusal).collect(),
        forgotten_jobs: snapshot.jobs_forgotten,
        history: Some(history(handles.history.as_ref())),
        surroundings: Some(pb::Surroundings {
            kubernetes: snapshot
                .pods
                .as_ref()
                .map(|pods| pb::KubernetesStatus { problems: pods.problems.clone() }),
            ..super::surroundings::surroundings()
        }),
        api_refusals: Some(pb::ApiRefusals {
            connections: refused.connections.load(Relaxed),
            watchers: refused.watchers.load(Relaxed),
            calls: refused.calls.load(Relaxed),
            requests: refused.requests.load(Relaxed),
            unread_bytes: refused.unread_bytes.load(Relaxed),
        }),
    }
}

fn history(history: Option<&History>) -> pb::History {
    let status = history.map(History::status);
    let state = match &status {
        None => pb::HistoryState::Disabled,
        Some(status) if status.failure.is_some() => pb::HistoryState::Failing,
        Some(_) => pb::HistoryState::Ok,
    };
    pb::History { state: state.into(), problem: status.unwrap_or_default().problem() }
}

pub fn devices(snapshot: &Snapshot, caller: &Caller) -> Vec<pb::Device> {
    snapshot.devices.iter().map(|it| device(snapshot, it, caller)).collect()
}

/// A device, with only those jobs and processes on it that the caller may see.
pub fn device(snapshot: &Snapshot, device: &Device, caller: &Caller) -> pb::Device {
    let gpu = snapshot.inventory.gpu(&device.id);
    let jobs = device.jobs.iter().filter_map(|&index| snapshot.jobs.get(index));
    let jobs: Vec<&Job> = jobs.map(|job| &**job).filter(|job| caller.sees(job)).collect();
    let listed = gpu.and_then(|gpu| gpu.processes.value.as_deref()).unwrap_or_default();
    let readings = gpu.map(|gpu| &gpu.readings);
    let throttles = readings.and_then(|readings| readings.throttles.value.as_deref()).unwrap_or_default();
    let (gpu_instance_id, compute_instance_id, partition_number) = match gpu.and_then(|gpu| gpu.partition) {
        Some(Partition::Mig { gpu_instance, compute_instance, .. }) => {
            (Some(gpu_instance), Some(compute_instance), None)
        }
        Some(Partition::Amd { number }) => (None, None, Some(number)),
        None => (None, None, None),
    };
    let (health, reason) =
        gpu.map_or((HealthState::Unknown, RUNTIME_ONLY), |gpu| (gpu.health.state, &gpu.health.reason));
    let holders = caller.jobs(snapshot).filter(|job| job.holds(&device.id));
    let xids = || gpu.into_iter().flat_map(|gpu| &gpu.xids);
    pb::Device {
        id: device.id.to_string(),
        name: device.name.clone(),
        vendor: device.vendor.map(vendor),
        pci_address: device.pci.map(|pci| pci.to_string()),
        uuid: gpu.and_then(|gpu| gpu.uuid.clone()),
        parent_id: gpu.and_then(|gpu| Some(gpu.parent.as_ref()?.to_string())),
        index: gpu.and_then(|gpu| gpu.index),
        minor_number: gpu.and_then(|gpu| gpu.minor),
        utilization: reading(readings.map(|it| &it.utilization), |&share| share),
        memory_used_bytes: reading(readings.map(|it| &it.memory_used_bytes), |&bytes| bytes as f64),
        memory_total_bytes: reading(readings.map(|it| &it.memory_total_bytes), |&bytes| bytes as f64),
        power_watts: reading(readings.map(|it| &it.power_watts), |&watts| watts),
        temperature_celsius: reading(readings.map(|it| &it.temperature_celsius), |&degrees| degrees),
        process_count: reading(gpu.map(|gpu| &gpu.processes), |all| all.len() as f64),
        processes: listed.iter().filter_map(|found| process(found, &jobs, caller)).collect(),
        job_ids: jobs.iter().map(|job| job.id.to_string()).collect(),
        holder_job_ids: holders.map(|job| job.id.to_string()).collect(),
        reserved: snapshot.reserved().any(|id| *id == device.id),
        health: Some(pb::DeviceHealth { state: health_state(health), reason: reason.to_owned() }),
        power_limit_watts: reading(readings.map(|it| &it.power_limit_watts), |&watts| watts),
        energy_joules: reading(readings.map(|it| &it.energy_joules), |&joules| joules),
        unattributed_energy_joules: device.unattributed_joules,
        energy_estimated: gpu.is_some_and(|gpu| gpu.energy_estimated),
        sm_activity: reading(readings.map(|it| &it.sm_activity), |&share| share),
        sm_occupancy: reading(readings.map(|it| &it.sm_occupancy), |&share| share),
        tensor_activity: reading(readings.map(|it| &it.tensor_activity), |&share| share),
        memory_activity: reading(readings.map(|it| &it.memory_activity), |&share| share),
        sm_clock_hertz: reading(readings.map(|it| &it.sm_clock_hertz), |&hertz| hertz),
        memory_clock_hertz: reading(readings.map(|it| &it.memory_clock_hertz), |&hertz| hertz),
        throttle_count: reading(readings.map(|it| &it.throttles), |all| all.len() as f64),
        throttle_reasons: throttles.iter().copied().map(throttle).collect(),
        ecc_corrected_errors: reading(readings.map(|it| &it.ecc_corrected), |&count| count as f64),
        ecc_uncorrected_errors: reading(readings.map(|it| &it.ecc_uncorrected), |&count| count as f64),
        xid_count: reading(readings.map(|it| &it.xid_watch), |()| {
            xids().map(|(_, xid)| xid.count).sum::<u64>() as f64
        }),
        xids: xids().map(tally).collect(),
        gpu_instance_id,
        compute_instance_id,
        partition_number,
    }
}

fn tally((&code, &XidCount { count, latest }): (&u32, &XidCount)) -> pb::XidTally {
    let (meaning, blame) = explain_xid(code);
    pb::XidTally {
        code,
        count,
        latest_time: Some(timestamp(latest)),
        meaning: meaning.to_owned(),
        hardware_fault: blame == XidCause::Hardware,
    }
}

fn process(found: &GpuProcess, visible: &[&Job], caller: &Caller) -> Option<pb::DeviceProcess> {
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
        let (status, reason) = (pb::ReadingStatus::Unsupported.into(), RUNTIME_ONLY.to_owned());
        return Some(pb::Reading { status, reason, ..pb::Reading::default() });
    };
    Some(pb::Reading {
        value: reading.value.as_ref().map(number),
        status: reading_status(reading.status),
        age_seconds: reading.at.map(|at| at.elapsed().as_secs_f64()),
        reason: reading.reason.clone(),
    })
}

pub fn event(event: &Event, caller: &Caller) -> pb::Event {
    let jobs = caller.jobs_in(event);
    let of = |kind: Kind| pb::Event {
        sequence: event.sequence,
        time: Some(timestamp(event.time)),
        kind: kind.into(),
        message: event.message.clone(),
        job_ids: jobs.map(ToString::to_string).collect(),
        device_id: event.device.as_ref().map(ToString::to_string).unwrap_or_default(),
        ..pb::Event::default()
    };
    match event.kind {
        EventKind::ProcessOutlivedJob { pid } => pb::Event { pid: Some(pid), ..of(Kind::ProcessOutlivedJob) },
        EventKind::History => of(Kind::History),
        EventKind::Verdict { from, to, ref diagnosis } => pb::Event {
            diagnosis: diagnosis.as_ref().map(gputally_api::wire::diagnosis),
            verdict: Some(verdict_kind(to).into()),
            previous_verdict: Some(verdict_kind(from).into()),
            ..of(Kind::Verdict)
        },
        EventKind::DeviceHealth { state, ref reason, previous } => pb::Event {
            health: Some(pb::DeviceHealth { state: health_state(state), reason: reason.clone() }),
            previous_health: previous.map(health_state),
            ..of(Kind::DeviceHealth)
        },
        EventKind::Xid { code, count } => {
            pb::Event { xid: Some(tally((&code, &XidCount { count, latest: event.time }))), ..of(Kind::Xid) }
        }
    }
}

/// A request's time, which is the earliest there is if it is absent.
pub fn time(field: &str, time: Option<pbjson_types::Timestamp>) -> Result<SystemTime, tonic::Status> {
    let pbjson_types::Timestamp { seconds, nanos } = time.unwrap_or_default();
    let nanos =
        u32::try_from(nanos).ok().filter(|&nanos| nanos < 1_000_000_000 && seconds <= MAX_TIMESTAMP_SECONDS);
    let nanos =
        nanos.ok_or_else(|| tonic::Status::invalid_argument(format!("{field} is not a valid timestamp")))?;
    Ok(SystemTime::UNIX_EPOCH
        + seconds.try_into().map_or(Duration::ZERO, |seconds| Duration::new(seconds, nanos)))
}
