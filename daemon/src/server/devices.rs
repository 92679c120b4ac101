//! The methods on devices and their drivers.

use std::sync::Arc;
use std::time::Duration;

use gputally_api::wire;
use gputally_model::report::Vendor;
use gputally_proto::v1::{self as pb, RuntimeKind};
use tonic::Status;

use super::access::{Answer, Call};
use super::messages;
use super::page::Page;
use crate::jobs::PickRequest;
use crate::snapshot::{Device, Snapshot};

const CHANGE_DRIVERS: &str = "release or reclaim the drivers";
const DEFAULT_LEASE: Duration = Duration::from_secs(10 * 60);
const MAX_LEASE: Duration = Duration::from_secs(24 * 60 * 60);

/// How long a killed poller may take to exit. Clients wait longer.
const EXIT_TIMEOUT: Duration = Duration::from_secs(8);

pub async fn list(call: Call<'_>, request: pb::ListDevicesRequest) -> Answer<pb::ListDevicesResponse> {
    let Call { snapshot, caller, .. } = call;
    let page = Page::new("devices", request.page_size, &request.page_token)?;
    let keyed = snapshot.devices.iter().map(|device| (device_key(snapshot, device), device));
    let (devices, next_page_token) = page.of(keyed, |device| messages::device(snapshot, device, caller));
    Ok(pb::ListDevicesResponse { devices, next_page_token })
}

/// PCI order, with each card before its partitions, and devices without an address last.
fn device_key(snapshot: &Snapshot, device: &Device) -> String {
    let is_partition = snapshot.inventory.gpu(&device.id).is_some_and(|gpu| gpu.parent.is_some());
    let address = device.pci.map_or_else(|| "~".to_owned(), |pci| format!("{:0>16}", pci.to_string()));
    format!("{address} {} {}", u8::from(is_partition), device.id)
}

pub async fn resolve(call: Call<'_>, request: pb::ResolveDeviceRequest) -> Answer<pb::ResolveDeviceResponse> {
    let Call { snapshot, caller, .. } = call;
    let pb::ResolveDeviceRequest { pid, local_id, runtime } = request;
    let wanted = RuntimeKind::try_from(runtime)
        .map_err(|_| Status::invalid_argument("runtime is not a RuntimeKind"))?;
    let mut processes = caller.jobs(snapshot).flat_map(|job| &job.processes);
    let Some(process) = processes.find(|process| process.pid == pid && process.ended.is_none()) else {
        let why = format!("no running process {pid}{} has used a runtime or a device", caller.scope());
        return Err(Status::not_found(why));
    };

    let candidates = process.devices.iter().filter_map(|entry| {
        let (runtime, ordinal) = entry.local?;
        let runtime = wire::runtime_kind(runtime);
        (ordinal == local_id && [RuntimeKind::Unspecified, runtime].contains(&wanted))
            .then_some((runtime, &entry.device))
    });
    let unknown = || {
        let why = process.unmapped_reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default();
        Status::not_found(format!("process {pid} is not known to have a device {local_id}{why}"))
    };
    let (runtime, found) =
        candidates.clone().min_by_key(|(_, device)| device.evidence).ok_or_else(unknown)?;
    if candidates.clone().any(|(_, other)| other.id != found.id) {
        return Err(Status::invalid_argument(format!(
            "the runtimes of process {pid} mean different devices by {local_id}; say which runtime"
        )));
    }
    // The node lists a device that only a runtime knows once it is used, not when it is merely seen.
    let unlisted = Device { identity: Arc::clone(found), unattributed_joules: None, jobs: Vec::new() };
    let device = snapshot.devices.iter().find(|device| device.id == found.id).unwrap_or(&unlisted);
    Ok(pb::ResolveDeviceResponse {
        device: Some(messages::device(snapshot, device, caller)),
        evidence: wire::evidence(found.evidence).into(),
        runtime: runtime.into(),
    })
}

pub async fn pick(call: Call<'_>, request: pb::PickDevicesRequest) -> Answer<pb::PickDevicesResponse> {
    let Call { snapshot, caller, .. } = call;
    let vendor = match pb::Vendor::try_from(request.vendor) {
        Ok(pb::Vendor::Unspecified) => None,
        Ok(pb::Vendor::Nvidia) => Some(Vendor::Nvidia),
        Ok(pb::Vendor::Amd) => Some(Vendor::Amd),
        Err(_) => return Err(Status::invalid_argument("vendor is not a Vendor")),
    };
    if !snapshot.inventory.settled() || snapshot.inventory.backends.is_empty() {
        return Err(Status::unavailable("the drivers have not listed their devices yet; try again"));
    }
    let pick = PickRequest {
        count: request.count.max(1) as usize,
        vendor,
        free_bytes: request.min_free_memory_bytes,
    };
    let reserved: Vec<_> = snapshot.reserved().collect();
    let gpus = pick.pick(&snapshot.inventory, &reserved).map_err(Status::failed_precondition)?;
    let variable = match gpus.first().map(|gpu| gpu.vendor) {
        Some(Vendor::Amd) => "ROCR_VISIBLE_DEVICES",
        _ => "CUDA_VISIBLE_DEVICES",
    };
    let listed = gpus.iter().filter_map(|gpu| snapshot.devices.iter().find(|device| device.id == gpu.id));
    Ok(pb::PickDevicesResponse {
        devices: listed.map(|device| messages::device(snapshot, device, caller)).collect(),
        variable: variable.to_owned(),
        value: gpus.iter().filter_map(|gpu| PickRequest::name(gpu)).collect::<Vec<_>>().join(","),
    })
}

pub async fn release(
    call: Call<'_>,
    request: pb::ReleaseDriversRequest,
) -> Answer<pb::ReleaseDriversResponse> {
    let Call { handles, caller, .. } = call;
    caller.may(CHANGE_DRIVERS)?;
    let length = request.lease_seconds.map_or(Ok(DEFAULT_LEASE), Duration::try_from_secs_f64).ok();
    let length = length.filter(|length| !length.is_zero() && *length <= MAX_LEASE);
    let length = length
        .ok_or_else(|| Status::invalid_argument("a lease must be longer than 0 s, and a day at most"))?;
    let (mut snapshots, lease) = (handles.snapshots.clone(), handles.drivers.release(length));
    tracing::info!("{caller} has released the drivers for {} s", length.as_secs_f64());

    let is_later = |snapshot: &Snapshot| snapshot.inventory.leases >= lease.number;
    let holders = |snapshot: &Snapshot| {
        let holding = snapshot.inventory.backends.iter().filter(|backend| backend.holds_driver);
        holding.map(|backend| backend.vendor.to_string()).collect::<Vec<_>>()
    };
    let is_settled = |snapshot: &Arc<Snapshot>| {
        is_later(snapshot) && (!snapshot.inventory.released || holders(snapshot).is_empty())
    };
    let _ = tokio::time::timeout(EXIT_TIMEOUT, snapshots.wait_for(is_settled)).await;
    let snapshot = snapshots.borrow();
    match &holders(&snapshot)[..] {
        _ if !is_later(&snapshot) => Err(Status::unavailable("the collector does not answer")),
        _ if !snapshot.inventory.released => {
            Err(Status::failed_precondition("the lease is over already; ask for a longer one"))
        }
        [] => Ok(pb::ReleaseDriversResponse {
            lease_end_time: Some(wire::timestamp(lease.end)),
            lease_id: lease.number,
        }),
        vendors => Err(Status::failed_precondition(format!(
            "the lease has begun, but the {} poller is stuck in the kernel and still holds the driver; \
             try again, or reboot the node",
            vendors.join(" and the ")
        ))),
    }
}

pub async fn reclaim(
    call: Call<'_>,
    request: pb::ReclaimDriversRequest,
) -> Answer<pb::ReclaimDriversResponse> {
    call.caller.may(CHANGE_DRIVERS)?;
    Ok(pb::ReclaimDriversResponse { was_released: call.handles.drivers.reclaim(request.lease_id) })
}
