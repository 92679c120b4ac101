//! The calls that a scheduler makes: `RegisterJob`, `EndJob` and `PickDevices`.

use gputally_api::wire;
use gputally_model::report::Vendor;
use gputally_model::secrets;
use gputally_proto::v1 as pb;
use tonic::Status;

use super::access::Caller;
use super::messages;
use crate::commands::{CommandError, JobCommand};
use crate::handles::Handles;
use crate::jobs::{PickRequest, RegisterRequest};
use crate::snapshot::Snapshot;

pub async fn register(
    handles: &Handles,
    caller: &Caller,
    request: pb::RegisterJobRequest,
) -> Result<pb::RegisterJobResponse, Status> {
    let pb::RegisterJobRequest { id, uid, pid, cgroup, devices, total_nodes, command, alias } = request;
    check_operator(caller)?;
    let uid = uid.ok_or_else(|| Status::invalid_argument("give the job's user in uid"))?;
    let devices = devices.map(|list| list.names);
    let command = command.map(|text| secrets::mask(&text));
    let order = RegisterRequest { id, alias, uid, command, pid, cgroup, devices, nodes: total_nodes };
    Ok(pb::RegisterJobResponse { job: ask(handles, JobCommand::Register(Box::new(order))).await? })
}

pub async fn end(
    handles: &Handles,
    caller: &Caller,
    request: pb::EndJobRequest,
) -> Result<pb::EndJobResponse, Status> {
    check_operator(caller)?;
    Ok(pb::EndJobResponse { job: ask(handles, JobCommand::End(request.id)).await? })
}

/// This comes before any look at the request, so that the answer tells nothing of other users' jobs.
fn check_operator(caller: &Caller) -> Result<(), Status> {
    caller.may("register and end jobs")
}

async fn ask(handles: &Handles, command: JobCommand) -> Result<Option<pb::Job>, Status> {
    let id = handles.commands.ask(command).await.map_err(|error| match error {
        CommandError::Invalid(why) => Status::invalid_argument(why),
        CommandError::NoSuchJob(why) => Status::not_found(why),
        CommandError::NotNow(why) => Status::unavailable(why),
    })?;
    let snapshot = handles.snapshot();
    Ok(snapshot
        .job(id.as_str())
        .map(|job| wire::report(&snapshot.node.hostname, job, None, wire::Timelines::None)))
}

pub fn pick(
    snapshot: &Snapshot,
    caller: &Caller,
    request: pb::PickDevicesRequest,
) -> Result<pb::PickDevicesResponse, Status> {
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
    let cards = pick.pick(&snapshot.inventory, &reserved).map_err(Status::failed_precondition)?;
    let variable = match cards.first().map(|card| card.vendor) {
        Some(Vendor::Amd) => "ROCR_VISIBLE_DEVICES",
        _ => "CUDA_VISIBLE_DEVICES",
    };
    let listed = cards.iter().filter_map(|card| snapshot.devices.iter().find(|device| device.id == card.id));
    Ok(pb::PickDevicesResponse {
        devices: listed.map(|device| messages::device(snapshot, device, caller)).collect(),
        variable: variable.to_owned(),
        value: cards.iter().filter_map(|card| PickRequest::name(card)).collect::<Vec<_>>().join(","),
    })
}
