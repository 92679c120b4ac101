//! What one client can make the server hold.

use std::io::{Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use gputally_proto::v1::node_service_client::NodeServiceClient;
use gputally_proto::v1::{
    ApiRefusals, GetJobRequest, GetNodeRequest, GetNodeResponse, ListJobsRequest, RegisterJobRequest,
    WatchRequest,
};
use libtest_mimic::Trial;
use prost::Message;
use rustix::net::SendFlags;
use rustix::process::{Signal, Uid};
use tonic::transport::Channel;
use tonic::{Code, IntoRequest, Streaming};

use super::access::{OWNER, STRANGER, acting_as};
use super::connect;
use crate::refusals::{lingering_socket, send_with};
use crate::support::{Daemon, Need, case, finish, wait_for};

/// The user that [`STRANGER`] is.
const STRANGER_ID: u32 = 65533;

pub fn cases() -> Vec<Trial> {
    vec![
        case!(
            one_users_connections_are_capped_and_keep_no_one_else_out,
            Need::Root,
            Need::Program("setpriv")
        ),
        case!(one_users_watchers_are_capped_and_keep_no_one_else_out, Need::Root),
        case!(one_users_unread_answers_are_capped_and_keep_no_one_else_out, Need::Root),
        case!(unread_answers_are_capped_in_bytes, Need::Root),
        case!(clients_that_fill_the_budget_for_answers_are_cut_off, Need::Root),
        case!(a_descriptor_sent_to_the_api_holds_up_nobody(0, SendFlags::empty()), Need::Root),
        case!(a_descriptor_sent_to_the_api_holds_up_nobody(0, SendFlags::OOB), Need::Root),
        // The connection is past the limit and its surplus, so the daemon closes it unread.
        case!(a_descriptor_sent_to_the_api_holds_up_nobody(72, SendFlags::empty()), Need::Root),
        case!(a_request_that_is_too_large_is_refused_alone),
        case!(a_connection_is_told_how_many_calls_it_may_have_at_once),
    ]
}

fn socket_of(uid: u32, daemon: &Daemon) -> UnixStream {
    let socket = daemon.dir().join("api.sock");
    let connect = std::thread::spawn(move || {
        rustix::thread::set_thread_uid(Uid::from_raw(uid)).unwrap();
        UnixStream::connect(socket).unwrap()
    });
    connect.join().unwrap()
}

async fn client_of(uid: u32, daemon: &Daemon) -> NodeServiceClient<Channel> {
    NodeServiceClient::new(channel_of(uid, daemon, None).await)
}

/// The daemon may send no more than `window` bytes of an answer ahead of their reading.
async fn channel_of(uid: u32, daemon: &Daemon, window: Option<u32>) -> Channel {
    let mut socket = Some(socket_of(uid, daemon));
    let connector = tower::service_fn(move |_| {
        let socket = socket.take().expect("one connection");
        socket.set_nonblocking(true).unwrap();
        std::future::ready(tokio::net::UnixStream::from_std(socket).map(hyper_util::rt::TokioIo::new))
    });
    let endpoint = Channel::from_static("http://localhost").initial_stream_window_size(window);
    endpoint.connect_with_connector(connector).await.unwrap()
}

async fn refusals(daemon: &Daemon) -> ApiRefusals {
    let answer = connect(daemon).await.get_node(GetNodeRequest {}).await.unwrap().into_inner();
    answer.node.unwrap().api_refusals.unwrap()
}

#[tokio::main(flavor = "current_thread")]
async fn one_users_connections_are_capped_and_keep_no_one_else_out() {
    let daemon = Daemon::start();
    let program = daemon.reachable_binary();
    let ask = |user| finish(acting_as(user, &program).arg("jobs").env("GPUTALLY_RUNTIME_DIR", daemon.dir()));
    let mut held: Vec<_> = (0..64).map(|_| socket_of(STRANGER_ID, &daemon)).collect();
    assert_eq!(refusals(&daemon).await.connections, 0);

    // The daemon ends each that is past the limit.
    let surplus: Vec<_> = (0..100).map(|_| socket_of(STRANGER_ID, &daemon)).collect();
    surplus.into_iter().for_each(|mut socket| _ = socket.read_to_end(&mut Vec::new()));
    assert_eq!(refusals(&daemon).await.connections, 100);
    wait_for("the reason", || ask(STRANGER).stderr.contains("you hold 64 connections").then_some(()));
    ask(OWNER).succeeded();
    held.pop();
    wait_for("room for a connection", || ask(STRANGER).status.success().then_some(()));
}

#[tokio::main(flavor = "current_thread")]
async fn one_users_watchers_are_capped_and_keep_no_one_else_out() {
    let daemon = Daemon::start();
    let request = WatchRequest { interval_seconds: Some(3600.0), ..Default::default() };
    let (mut clients, mut held) =
        ([client_of(STRANGER_ID, &daemon).await, client_of(STRANGER_ID, &daemon).await], vec![]);
    for number in 0..32 {
        held.push(clients[number % 2].watch(request.clone()).await.unwrap());
    }
    let status = clients[0].watch(request.clone()).await.unwrap_err();
    assert!(status.code() == Code::ResourceExhausted && status.message().contains("32 watches"), "{status}");
    assert_eq!(refusals(&daemon).await, ApiRefusals { watchers: 1, ..Default::default() });
    client_of(STRANGER_ID - 1, &daemon).await.watch(request.clone()).await.unwrap();

    held.pop();
    let room = async { while clients[1].watch(request.clone()).await.is_err() {} };
    tokio::time::timeout(std::time::Duration::from_secs(120), room).await.expect("room for a watcher");
}

#[tokio::main(flavor = "current_thread")]
async fn one_users_unread_answers_are_capped_and_keep_no_one_else_out() {
    let daemon = Daemon::start();
    let mut narrow = tonic::client::Grpc::new(channel_of(STRANGER_ID, &daemon, Some(1)).await);
    let mut unread = Vec::new();
    for _ in 0..16 {
        // As a stream, the answer is read only when it is asked for.
        let codec = tonic_prost::ProstCodec::<_, GetNodeResponse>::default();
        let (request, path) = (GetNodeRequest {}.into_request(), "/gputally.v1.NodeService/GetNode");
        narrow.ready().await.unwrap();
        unread.push(narrow.server_streaming(request, path.parse().unwrap(), codec).await.unwrap());
    }
    let mut client = client_of(STRANGER_ID, &daemon).await;
    let status = client.get_node(GetNodeRequest {}).await.unwrap_err();
    assert!(status.code() == Code::ResourceExhausted && status.message().contains("16 calls"), "{status}");
    assert_eq!(refusals(&daemon).await, ApiRefusals { calls: 1, ..Default::default() });
    client_of(STRANGER_ID - 1, &daemon).await.get_node(GetNodeRequest {}).await.unwrap();

    // One place is enough for any number of calls that are read.
    unread.pop().unwrap().into_inner().message().await.unwrap().unwrap();
    let mut calls = tokio::task::JoinSet::new();
    for mut client in std::iter::repeat_n(client, 40) {
        calls.spawn(async move { client.get_node(GetNodeRequest {}).await.unwrap() });
    }
    assert_eq!(calls.join_all().await.len(), 40);
}

/// Registers jobs that fill a page of the list, which is about 1 MiB. Gives the page's size.
async fn register_a_page_of_jobs(daemon: &Daemon) -> usize {
    let mut calls = tokio::task::JoinSet::new();
    for connection in 0..16 {
        for (number, mut client) in std::iter::repeat_n(connect(daemon).await, 56).enumerate() {
            let (id, command) = (format!("test:{connection}.{number:0100}"), Some("x".repeat(1024)));
            let request = RegisterJobRequest { id, uid: Some(STRANGER_ID), command, ..Default::default() };
            calls.spawn(async move { client.register_job(request).await.unwrap() });
        }
    }
    calls.join_all().await;
    client_of(STRANGER_ID, daemon).await.list_jobs(whole_page()).await.unwrap().get_ref().encoded_len()
}

fn whole_page() -> ListJobsRequest {
    ListJobsRequest { page_size: 1000, ..Default::default() }
}

/// Makes a call as a stream, whose answer is read only when it is asked for.
async fn leave_unread(channel: &Channel, path: &str, request: impl Message + 'static) -> Streaming<()> {
    let mut client = tonic::client::Grpc::new(channel.clone());
    client.ready().await.unwrap();
    let codec = tonic_prost::ProstCodec::default();
    client.server_streaming(request.into_request(), path.parse().unwrap(), codec).await.unwrap().into_inner()
}

#[tokio::main(flavor = "current_thread")]
async fn unread_answers_are_capped_in_bytes() {
    let daemon = Daemon::start();
    let page = register_a_page_of_jobs(&daemon).await;
    let (shut, mut client) =
        (channel_of(STRANGER_ID, &daemon, Some(0)).await, client_of(STRANGER_ID, &daemon).await);
    let mut held = Vec::new();
    for _ in 0..15 {
        held.push(leave_unread(&shut, "/gputally.v1.NodeService/ListJobs", whole_page()).await);
    }
    client.get_node(GetNodeRequest {}).await.unwrap();

    // A watch's last message counts even when it has been read. These alone would stay within the limit.
    let (mut watches, request) =
        (vec![], WatchRequest { interval_seconds: Some(3600.0), ..Default::default() });
    let status = loop {
        assert!(watches.len() * page < 20 << 20, "{} watches of {page} bytes", watches.len());
        let mut watch = client.watch(request.clone()).await.unwrap().into_inner();
        match watch.message().await {
            Ok(_) => watches.push(watch),
            Err(status) => break status,
        }
    };
    assert!(status.code() == Code::ResourceExhausted && status.message().contains("32.0 MiB"), "{status}");
    assert_eq!(client.get_node(GetNodeRequest {}).await.unwrap_err().code(), Code::ResourceExhausted);
    assert_eq!(refusals(&daemon).await, ApiRefusals { unread_bytes: 2, ..Default::default() });
    client_of(STRANGER_ID - 1, &daemon).await.get_node(GetNodeRequest {}).await.unwrap();

    drop(held);
    let room = async { while client.list_jobs(whole_page()).await.is_err() {} };
    tokio::time::timeout(std::time::Duration::from_secs(120), room).await.expect("room for an answer");
}

#[tokio::main(flavor = "current_thread")]
async fn clients_that_fill_the_budget_for_answers_are_cut_off() {
    /// A request of the reflection service, whose answer has `host` twice.
    #[derive(Clone, Message)]
    struct Echoed {
        #[prost(string, tag = "1")]
        host: String,
        #[prost(string, tag = "7")]
        list_services: String,
    }
    let daemon = Daemon::start();
    let mut held = Vec::new();
    // Each user holds 3.8 MiB, and the first a little more.
    for user in 0..35 {
        let shut = channel_of(STRANGER_ID - user, &daemon, Some(0)).await;
        let request =
            Echoed { host: "x".repeat(if user == 0 { 63_000 } else { 62_000 }), list_services: "*".into() };
        let path = "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo";
        held.extend(
            futures_util::future::join_all((0..32).map(|_| leave_unread(&shut, path, request.clone()))).await,
        );
        if user == 32 {
            assert_eq!(refusals(&daemon).await, ApiRefusals::default());
        }
    }
    let end = tokio::time::timeout(std::time::Duration::from_secs(120), held[0].message()).await;
    end.expect("the end of the largest holder's connection").unwrap_err();
    assert!(refusals(&daemon).await.unread_bytes > 0);
    for uid in [STRANGER_ID - 35, STRANGER_ID] {
        client_of(uid, &daemon).await.get_node(GetNodeRequest {}).await.unwrap();
    }
}

/// The descriptor's close blocks, and its sender has made `earlier` connections before.
fn a_descriptor_sent_to_the_api_holds_up_nobody(earlier: usize, flags: SendFlags) {
    let daemon = Daemon::start();
    let (lingering, _peer) = lingering_socket();
    // The daemon's close must be the last one.
    daemon.pause();
    let _held: Vec<_> = (0..earlier).map(|_| socket_of(STRANGER_ID, &daemon)).collect();
    let mut socket = socket_of(STRANGER_ID, &daemon);
    send_with(&socket, b"P", &[lingering.as_fd()], flags);
    drop(lingering);
    daemon.process.signal(Signal::CONT);

    socket.set_nonblocking(true).unwrap();
    let is_open = |error: std::io::Error| error.kind() == std::io::ErrorKind::WouldBlock;
    wait_for("the connection's end", || {
        (!socket.read_to_end(&mut Vec::new()).is_err_and(is_open)).then_some(())
    });
    daemon.query(&["jobs"]);
}

#[tokio::main(flavor = "current_thread")]
async fn a_request_that_is_too_large_is_refused_alone() {
    let daemon = Daemon::start();
    let mut client = connect(&daemon).await;
    let mut ask = async |length| {
        client.get_job(GetJobRequest { id: "x".repeat(length), ..Default::default() }).await.unwrap_err()
    };
    let status = ask(1 << 20).await;
    assert!(status.code() == Code::OutOfRange && status.message().contains("65536 bytes"), "{status}");
    assert_eq!(ask(65_000).await.code(), Code::NotFound);
    assert_eq!(refusals(&daemon).await, ApiRefusals { requests: 1, ..Default::default() });
}

/// The server's first HTTP/2 frame holds its settings, each a name of 2 bytes and a value of 4.
fn a_connection_is_told_how_many_calls_it_may_have_at_once() {
    const SETTINGS: u8 = 4;
    const MAX_CONCURRENT_STREAMS: u8 = 3;
    let daemon = Daemon::start();
    let mut socket = UnixStream::connect(daemon.dir().join("api.sock")).unwrap();
    socket.write_all(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n").unwrap();
    let mut header = [0; 9];
    socket.read_exact(&mut header).unwrap();
    assert_eq!(header[3], SETTINGS);
    let mut settings = vec![0; u32::from_be_bytes([0, header[0], header[1], header[2]]) as usize];
    socket.read_exact(&mut settings).unwrap();
    assert!(settings.as_chunks().0.contains(&[0, MAX_CONCURRENT_STREAMS, 0, 0, 0, 64]), "{settings:?}");
}
