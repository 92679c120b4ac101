//! The `Watch` stream.

use gputally_proto::v1::node_service_client::NodeServiceClient;
use gputally_proto::v1::watch_response::Update;
use gputally_proto::v1::{JobState, Snapshot, WatchRequest, WatchResponse};
use libtest_mimic::Trial;
use rustix::process::Signal;
use tonic::transport::Channel;
use tonic::{Code, Status, Streaming};

use super::{connect, endpoint, waiting_rank};
use crate::support::{Daemon, case};

pub fn cases() -> Vec<Trial> {
    vec![
        case!(a_jobs_end_is_sent_once),
        case!(a_lagging_client_is_told_so_and_holds_up_no_other),
        case!(a_signal_stops_the_daemon_and_tells_its_watchers(Signal::TERM)),
        case!(a_signal_stops_the_daemon_and_tells_its_watchers(Signal::INT)),
    ]
}

async fn watch(mut client: NodeServiceClient<Channel>, seconds: f64) -> Streaming<WatchResponse> {
    let request = WatchRequest { interval_seconds: Some(seconds), ..Default::default() };
    client.watch(request).await.unwrap().into_inner()
}

pub async fn next(stream: &mut Streaming<WatchResponse>) -> Result<Snapshot, Status> {
    let Update::Snapshot(snapshot) = stream.message().await?.expect("a status").update.unwrap();
    Ok(snapshot)
}

#[tokio::main(flavor = "current_thread")]
async fn a_jobs_end_is_sent_once() {
    let daemon = Daemon::start();
    let (mut rank, id) = waiting_rank(&daemon, "init barrier");
    let mut stream = watch(connect(&daemon).await, 0.1).await;
    let mut job = async || next(&mut stream).await.unwrap().jobs.into_iter().find(|job| job.id == id);
    let mut last = job().await.unwrap();
    assert_eq!(last.state(), JobState::Running);
    assert!(rank.wait().success());
    while last.state() == JobState::Running {
        last = job().await.expect("the job until its end");
    }
    assert_eq!(last.host.unwrap().mpi_calls, 2);
    assert_eq!(job().await, None);
}

#[tokio::main(flavor = "current_thread")]
async fn a_lagging_client_is_told_so_and_holds_up_no_other() {
    let daemon = Daemon::start();
    let _busy = waiting_rank(&daemon, "init");
    // With so small a window, a client that does not read holds the stream up at once.
    let narrow = endpoint(&daemon).initial_stream_window_size(128).connect().await.unwrap();
    let mut slow = watch(NodeServiceClient::new(narrow), 0.1).await;
    let mut prompt = watch(connect(&daemon).await, 0.1).await;
    for _ in 0..40 {
        next(&mut prompt).await.unwrap();
    }
    for _ in 0..10 {
        if let Err(status) = next(&mut slow).await {
            assert!(
                status.code() == Code::ResourceExhausted && status.message().contains("lagging"),
                "{status}"
            );
            return;
        }
    }
    panic!("the lagging client was not ended");
}

#[tokio::main(flavor = "current_thread")]
async fn a_signal_stops_the_daemon_and_tells_its_watchers(signal: Signal) {
    let mut daemon = Daemon::start();
    let mut stream = watch(connect(&daemon).await, 3600.0).await;
    assert!(next(&mut stream).await.unwrap().time.is_some());
    daemon.process.signal(signal);
    let status = next(&mut stream).await.unwrap_err();
    assert_eq!((status.code(), status.message()), (Code::Unavailable, "the daemon is stopping"));
    assert!(daemon.process.wait().success(), "{}", daemon.log());
    assert!(!daemon.dir().join("api.sock").exists());
}
