//! The gRPC API, through real clients.

pub mod access;
mod clients;
mod energy;
mod events;
mod example;
mod limits;
mod lists;
mod secrets;
mod watch;

use std::process::Command;

use gputally_proto::v1::node_service_client::NodeServiceClient;
use libtest_mimic::Trial;
use tonic::transport::{Channel, Endpoint};

use crate::lifetimes::steps;
use crate::support::{Daemon, Finished, Need, Running, Value, finish};

pub const GRPCURL: &str = "conda/bin/grpcurl";
pub const NEEDS_GRPCURL: Need = Need::Tool(GRPCURL);

pub fn cases() -> Vec<Trial> {
    [
        access::cases(),
        clients::cases(),
        energy::cases(),
        events::cases(),
        example::cases(),
        limits::cases(),
        lists::cases(),
        secrets::cases(),
        watch::cases(),
    ]
    .into_iter()
    .flatten()
    .collect()
}

/// A process that takes the steps `before`, and then waits in `MPI_Recv`. Gives its job's ID too.
pub fn waiting_rank(daemon: &Daemon, before: &str) -> (Running, String) {
    let rank = Running::start(&mut steps(daemon, &format!("{before} recv finalize")));
    let listed = daemon.process_when(rank.pid(), |listed| listed["threads"][0]["call"] == "MPI_Recv");
    (rank, listed["jobId"].as_str().unwrap().to_owned())
}

fn address(daemon: &Daemon) -> String {
    format!("unix://{}", daemon.dir().join("api.sock").display())
}

/// Calls a method of `NodeService`, which `grpcurl` knows only by reflection.
fn grpcurl(mut program: Command, daemon: &Daemon, method: &str, request: Value) -> Finished {
    program.args(["-plaintext", "-d", &request.to_string(), &address(daemon)]);
    finish(program.arg(format!("gputally.v1.NodeService/{method}")))
}

pub fn endpoint(daemon: &Daemon) -> Endpoint {
    Endpoint::from_shared(address(daemon)).unwrap()
}

pub async fn connect(daemon: &Daemon) -> NodeServiceClient<Channel> {
    NodeServiceClient::new(endpoint(daemon).connect().await.unwrap())
}
