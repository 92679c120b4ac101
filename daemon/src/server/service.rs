//! `NodeService`: which function answers each method.

use gputally_proto::v1 as pb;
use gputally_proto::v1::node_service_server::NodeService;
use tonic::{Request, Response, Status};

use super::access::{Answer, Call, Caller};
use super::{devices, events, jobs, messages, watch};
use crate::handles::Handles;

pub struct Service(pub Handles);

macro_rules! methods {
    ($($method:ident($request:ty) -> $response:ty = $answer:path;)*) => {
        #[tonic::async_trait]
        impl NodeService for Service {
            type WatchStream = watch::Updates;

            $(async fn $method(&self, request: Request<$request>) -> Answer<Response<$response>> {
                // `limits::pass` has confirmed the caller.
                let (_, extensions, request) = request.into_parts();
                let unknown = || Status::unauthenticated("the connection has no credentials");
                let caller = extensions.get::<Caller>().ok_or_else(unknown)?;
                let call = Call { handles: &self.0, snapshot: &self.0.snapshot(), caller };
                $answer(call, request).await.map(Response::new)
            })*
        }
    };
}

methods! {
    get_node(pb::GetNodeRequest) -> pb::GetNodeResponse = get_node;
    list_devices(pb::ListDevicesRequest) -> pb::ListDevicesResponse = devices::list;
    resolve_device(pb::ResolveDeviceRequest) -> pb::ResolveDeviceResponse = devices::resolve;
    pick_devices(pb::PickDevicesRequest) -> pb::PickDevicesResponse = devices::pick;
    release_drivers(pb::ReleaseDriversRequest) -> pb::ReleaseDriversResponse = devices::release;
    reclaim_drivers(pb::ReclaimDriversRequest) -> pb::ReclaimDriversResponse = devices::reclaim;
    list_jobs(pb::ListJobsRequest) -> pb::ListJobsResponse = jobs::list;
    get_job(pb::GetJobRequest) -> pb::GetJobResponse = jobs::get;
    get_stacks(pb::GetStacksRequest) -> pb::GetStacksResponse = jobs::get_stacks;
    list_processes(pb::ListProcessesRequest) -> pb::ListProcessesResponse = jobs::list_processes;
    register_job(pb::RegisterJobRequest) -> pb::RegisterJobResponse = jobs::register;
    end_job(pb::EndJobRequest) -> pb::EndJobResponse = jobs::end;
    list_events(pb::ListEventsRequest) -> pb::ListEventsResponse = events::list;
    watch(pb::WatchRequest) -> watch::Updates = watch::start;
}

async fn get_node(call: Call<'_>, _: pb::GetNodeRequest) -> Answer<pb::GetNodeResponse> {
    Ok(pb::GetNodeResponse { node: Some(messages::node(call.handles, call.snapshot, call.caller)) })
}
