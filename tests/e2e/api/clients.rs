//! Clients that share no code with the daemon.

use std::process::Command;

use libtest_mimic::Trial;
use serde_json::json;
use tonic_reflection::pb::v1alpha::ServerReflectionRequest;
use tonic_reflection::pb::v1alpha::server_reflection_client::ServerReflectionClient;
use tonic_reflection::pb::v1alpha::server_reflection_request::MessageRequest;
use tonic_reflection::pb::v1alpha::server_reflection_response::MessageResponse;

use super::{GRPCURL, NEEDS_GRPCURL, address, endpoint, grpcurl, waiting_rank};
use crate::support::{Daemon, Need, Value, case, finish, items, repo, scratch, tools};

const PYTHON: &str = "venv/bin/python";

pub fn cases() -> Vec<Trial> {
    vec![
        case!(grpcurl_queries_by_reflection, NEEDS_GRPCURL),
        case!(a_python_client_queries_and_parses_the_json_form, Need::Tool(PYTHON)),
        case!(the_older_reflection_is_served_too),
    ]
}

fn grpcurl_queries_by_reflection() {
    let daemon = Daemon::start();
    let (rank, id) = waiting_rank(&daemon, "init");
    let plain = |arguments: &[&str]| {
        let mut command = Command::new(tools(GRPCURL));
        finish(command.args(["-plaintext", &address(&daemon)]).args(arguments)).succeeded().stdout
    };
    assert!(plain(&["list"]).lines().any(|line| line == "gputally.v1.NodeService"));
    assert!(plain(&["grpc.health.v1.Health/Check"]).contains("\"SERVING\""));
    let described = plain(&["describe", "gputally.v1.Device"]);
    assert!(described.contains("Power draw, in watts"), "{described}");

    let call = |method, request| -> Value {
        let finished = grpcurl(Command::new(tools(GRPCURL)), &daemon, method, request).succeeded();
        serde_json::from_str(&finished.stdout).unwrap()
    };
    assert_eq!(call("GetNode", json!({}))["node"]["version"], env!("CARGO_PKG_VERSION"));
    assert!(items(&call("ListJobs", json!({"pageSize": 1000}))["jobs"]).iter().any(|job| job["id"] == id));
    let job = &call("GetJob", json!({"id": id}))["job"];
    assert!(items(&job["processes"]).iter().any(|row| row["pid"] == rank.pid()), "{job}");
}

fn a_python_client_queries_and_parses_the_json_form() {
    let (daemon, stubs) = (Daemon::start(), scratch());
    let mut protoc = Command::new(tools(PYTHON));
    protoc.args(["-m", "grpc_tools.protoc", "-I."]).current_dir(repo("proto"));
    protoc
        .args(["--python_out", "--grpc_python_out"].map(|flag| format!("{flag}={}", stubs.path().display())));
    let files = std::fs::read_dir(repo("proto/gputally/v1")).unwrap();
    protoc.args(files.map(|file| format!("gputally/v1/{}", file.unwrap().file_name().display())));
    finish(&mut protoc).succeeded();

    let (rank, id) = waiting_rank(&daemon, "init");
    let mut client = Command::new(tools(PYTHON));
    client.arg(repo("tests/workloads/api_client.py")).env("PYTHONPATH", stubs.path());
    client.arg(daemon.dir().join("api.sock")).arg(rank.pid().to_string());
    client.arg(daemon.query(&["report", &id]).to_string());
    let expected = json!({
        "health": "SERVING", "call": "MPI_Recv", "sameStart": true,
        "hasMpiFigure": true, "hasGpuFigure": false, "watched": [id],
    });
    assert_eq!(finish(&mut client).succeeded().accounts(), [expected]);
}

#[tokio::main(flavor = "current_thread")]
async fn the_older_reflection_is_served_too() {
    let daemon = Daemon::start();
    let mut client = ServerReflectionClient::new(endpoint(&daemon).connect().await.unwrap());
    let symbol = MessageRequest::FileContainingSymbol("gputally.v1.NodeService".into());
    let request = ServerReflectionRequest { host: String::new(), message_request: Some(symbol) };
    let mut answers = client.server_reflection_info(tokio_stream::once(request)).await.unwrap().into_inner();
    let answer = answers.message().await.unwrap().unwrap().message_response;
    assert!(matches!(answer, Some(MessageResponse::FileDescriptorResponse(_))), "{answer:?}");
}
