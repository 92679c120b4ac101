//! `NodeService`. Each call answers from one snapshot, and reaches jobs only through its [`Caller`].

use std::collections::HashMap;
use std::sync::Arc;

use gputally_api::wire;
use gputally_model::report::{Job, Process};
use gputally_proto::v1::node_service_server::NodeService;
use gputally_proto::v1::{self as pb, RuntimeKind};
use tonic::{Request, Response, Status};

use super::access::Caller;
use super::connections::Peer;
use super::page::Page;
use super::{drivers, events, jobs, messages, scheduling, watch};
use crate::handles::Handles;
use crate::snapshot::{Device, Snapshot};

type Answer<T> = Result<Response<T>, Status>;

pub struct Service {
    pub handles: Handles,
}

impl Service {
    fn open<T>(&self, request: Request<T>) -> Result<(Arc<Snapshot>, Caller, T), Status> {
        let caller = Peer::caller(&request)?;
        Ok((self.handles.snapshot(), caller, request.into_inner()))
    }
}

#[tonic::async_trait]
impl NodeService for Service {
    type WatchStream = watch::Updates;

    async fn get_node(&self, request: Request<pb::GetNodeRequest>) -> Answer<pb::GetNodeResponse> {
        let (snapshot, caller, _) = self.open(request)?;
        Ok(pb::GetNodeResponse { node: Some(messages::node(&self.handles, &snapshot, &caller)) }.into())
    }

    async fn list_devices(
        &self,
        request: Request<pb::ListDevicesRequest>,
    ) -> Answer<pb::ListDevicesResponse> {
        let (snapshot, caller, request) = self.open(request)?;
        let page = Page::new("devices", request.page_size, &request.page_token)?;
        let keyed = snapshot.devices.iter().map(|device| (device_key(&snapshot, device), device));
        let (devices, next_page_token) =
            page.of(keyed, |device| messages::device(&snapshot, device, &caller));
        Ok(pb::ListDevicesResponse { devices, next_page_token }.into())
    }

    async fn resolve_device(
        &self,
        request: Request<pb::ResolveDeviceRequest>,
    ) -> Answer<pb::ResolveDeviceResponse> {
        let (snapshot, caller, request) = self.open(request)?;
        resolve(&snapshot, &caller, request).map(Response::new)
    }

    async fn list_jobs(&self, request: Request<pb::ListJobsRequest>) -> Answer<pb::ListJobsResponse> {
        let (snapshot, caller, request) = self.open(request)?;
        jobs::list(&self.handles, &snapshot, &caller, request).await.map(Response::new)
    }

    async fn get_job(&self, request: Request<pb::GetJobRequest>) -> Answer<pb::GetJobResponse> {
        let (snapshot, caller, request) = self.open(request)?;
        let window = jobs::window(request.window_seconds)?;
        let found = jobs::find(&self.handles, &snapshot, &caller, &request.id).await?;
        let timelines = match (request.include_timeline, request.include_process_timelines) {
            (_, true) => wire::Timelines::Processes,
            (true, false) => wire::Timelines::Job,
            (false, false) => wire::Timelines::None,
        };
        Ok(pb::GetJobResponse { job: Some(wire::report(&snapshot.node.hostname, &found, window, timelines)) }
            .into())
    }

    async fn list_processes(
        &self,
        request: Request<pb::ListProcessesRequest>,
    ) -> Answer<pb::ListProcessesResponse> {
        let (snapshot, caller, request) = self.open(request)?;
        let page = Page::new("processes", request.page_size, &request.page_token)?;
        let jobs = match request.job_id.as_str() {
            "" => caller.jobs(&snapshot).cloned().collect(),
            id => vec![jobs::find(&self.handles, &snapshot, &caller, id).await?],
        };
        let keyed = jobs.iter().flat_map(|job| keyed_processes(job, request.include_ended));
        let (processes, next_page_token) =
            page.of(keyed, |(job, process)| wire::process(job, process, snapshot.threads(process)));
        Ok(pb::ListProcessesResponse { processes, next_page_token }.into())
    }

    async fn list_events(&self, request: Request<pb::ListEventsRequest>) -> Answer<pb::ListEventsResponse> {
        let (snapshot, caller, request) = self.open(request)?;
        events::list(&self.handles, &snapshot, &caller, request).await.map(Response::new)
    }

    async fn release_drivers(
        &self,
        request: Request<pb::ReleaseDriversRequest>,
    ) -> Answer<pb::ReleaseDriversResponse> {
        let (_, caller, request) = self.open(request)?;
        drivers::release(&self.handles, &caller, request).await.map(Response::new)
    }

    async fn reclaim_drivers(
        &self,
        request: Request<pb::ReclaimDriversRequest>,
    ) -> Answer<pb::ReclaimDriversResponse> {
        let (_, caller, request) = self.open(request)?;
        drivers::reclaim(&self.handles, &caller, request).map(Response::new)
    }

    async fn pick_devices(
        &self,
        request: Request<pb::PickDevicesRequest>,
    ) -> Answer<pb::PickDevicesResponse> {
        let (snapshot, caller, request) = self.open(request)?;
        scheduling::pick(&snapshot, &caller, request).map(Response::new)
    }

    async fn register_job(
        &self,
        request: Request<pb::RegisterJobRequest>,
    ) -> Answer<pb::RegisterJobResponse> {
        let (_, caller, request) = self.open(request)?;
        scheduling::register(&self.handles, &caller, request).await.map(Response::new)
    }

    async fn end_job(&self, request: Request<pb::EndJobRequest>) -> Answer<pb::EndJobResponse> {
        let (_, caller, request) = self.open(request)?;
        scheduling::end(&self.handles, &caller, request).await.map(Response::new)
    }

    async fn watch(&self, request: Request<pb::WatchRequest>) -> Answer<Self::WatchStream> {
        watch::start(self.handles.clone(), Peer::caller(&request)?, request.into_inner()).map(Response::new)
    }
}

/// PCI order, with each card before its partitions, and devices without an address last.
fn device_key(snapshot: &Snapshot, device: &Device) -> String {
    let is_partition = snapshot.inventory.card(&device.id).is_some_and(|card| card.parent.is_some());
    let address = device.pci.map_or_else(|| "~".to_owned(), |pci| format!("{:0>16}", pci.to_string()));
    format!("{address} {} {}", u8::from(is_partition), device.id)
}

/// A PID comes again after `exec`, so the key also counts its lives.
fn keyed_processes(job: &Job, include_ended: bool) -> impl Iterator<Item = (String, (&Job, &Process))> {
    let mut lives = HashMap::<u32, u32>::new();
    job.processes.iter().filter_map(move |process| {
        let life = lives.entry(process.pid).or_default();
        *life += 1;
        let listed = include_ended || process.ended.is_none();
        listed.then(|| (format!("{} {:010} {life:06}", job.id, process.pid), (job, &**process)))
    })
}

fn resolve(
    snapshot: &Snapshot,
    caller: &Caller,
    pb::ResolveDeviceRequest { pid, local_id, runtime }: pb::ResolveDeviceRequest,
) -> Result<pb::ResolveDeviceResponse, Status> {
    let wanted = RuntimeKind::try_from(runtime)
        .map_err(|_| Status::invalid_argument("runtime is not a RuntimeKind"))?;
    let mut processes = caller.jobs(snapshot).flat_map(|job| &job.processes);
    let process =
        processes.find(|process| process.pid == pid && process.ended.is_none()).ok_or_else(|| {
            Status::not_found(format!(
                "no running process {pid}{} has used a runtime or a device",
                caller.scope()
            ))
        })?;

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
    let unlisted = Device {
        id: found.id.clone(),
        name: found.name.clone(),
        vendor: found.vendor,
        pci: found.pci,
        unattributed_joules: None,
        jobs: Vec::new(),
    };
    let device = snapshot.devices.iter().find(|device| device.id == found.id).unwrap_or(&unlisted);
    Ok(pb::ResolveDeviceResponse {
        device: Some(messages::device(snapshot, device, caller)),
        evidence: wire::evidence(found.evidence).into(),
        runtime: runtime.into(),
    })
}
