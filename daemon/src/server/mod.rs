//! The gRPC server, which reads snapshots and is the only part of the daemon that knows wire types.

mod access;
mod client_socket;
mod connections;
mod devices;
mod events;
mod identify;
mod jobs;
mod limits;
mod messages;
mod metrics;
mod page;
mod pod_events;
mod sender;
mod service;
mod surroundings;
mod tcp;
mod unread;
mod watch;

use std::io;
use std::os::unix::net::UnixListener;
use std::sync::Arc;
use std::time::Duration;

use gputally_api::wire;
use gputally_proto::v1::node_service_server::NodeServiceServer;
use gputally_proto::v1::{DESCRIPTORS, Job};

use tokio_stream::wrappers::ReceiverStream;
use tonic::service::Routes;
use tonic::transport::Server;
use tonic_reflection::server::Builder as Reflection;

pub use self::identify::{Identifier, group_id};

use self::limits::{REQUEST_BYTES, STREAMS_PER_CONNECTION};
pub use self::messages::overview;
pub use self::metrics::{check_metrics, serve_metrics};
pub use self::pod_events::post_pod_events;
use self::service::Service;
pub use self::surroundings::surroundings;
pub use self::tcp::Tcp;
use crate::handles::Handles;
use crate::places::Demangler;
use crate::snapshot::Snapshot;

/// How long clients have to take their last answers once the collector has stopped.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_millis(500);

/// Serves `NodeService`, health and reflection until the collector stops.
pub async fn serve(
    listener: UnixListener,
    tcp: Option<Tcp>,
    handles: Handles,
    identifier: Identifier,
) -> io::Result<()> {
    let (accepted, connections) = tokio::sync::mpsc::channel(1);
    let refusals = Arc::clone(&handles.refusals);
    let budget = limits::budget(Arc::clone(&refusals));
    tcp.map(|tcp| tcp.accept(Arc::clone(&budget), Arc::clone(&refusals), accepted.clone())).transpose()?;
    connections::accept(listener, identifier, handles.clone(), budget, accepted)?;
    let (health, health_service) = tonic_health::server::health_reporter();
    health.set_serving::<NodeServiceServer<Service>>().await;
    let reflection = || {
        Reflection::configure()
            .register_encoded_file_descriptor_set(DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let v1 = reflection().build_v1().map_err(io::Error::other)?;
    let v1alpha = reflection().build_v1alpha().map_err(io::Error::other)?;
    let service = NodeServiceServer::new(Service(handles.clone()));
    let server = Server::builder()
        .max_concurrent_streams(STREAMS_PER_CONNECTION)
        .layer(tower::layer::layer_fn(move |routes: Routes| {
            let refusals = Arc::clone(&refusals);
            tower::service_fn(move |request| limits::pass(routes.clone(), Arc::clone(&refusals), request))
        }))
        .add_service(service.max_decoding_message_size(REQUEST_BYTES))
        .add_service(health_service.max_decoding_message_size(REQUEST_BYTES))
        .add_service(v1.max_decoding_message_size(REQUEST_BYTES))
        .add_service(v1alpha.max_decoding_message_size(REQUEST_BYTES))
        .serve_with_incoming_shutdown(ReceiverStream::new(connections), handles.stopped());
    let timeout = async {
        handles.stopped().await;
        tokio::time::sleep(SHUTDOWN_TIMEOUT).await;
    };
    tokio::select! {
        served = server => served.map_err(io::Error::other),
        () = timeout => Ok(()),
    }
}

/// The report on a private daemon's command, with all its timelines.
pub fn report(snapshot: &Snapshot) -> Option<Job> {
    let mut job = gputally_model::report::Job::clone(snapshot.jobs.first()?);
    Demangler::default().fill_in(&mut Arc::make_mut(&mut job.costs).kernels.rows);
    Some(wire::report(&snapshot.node.hostname, &job, None, wire::Timelines::Processes))
}
