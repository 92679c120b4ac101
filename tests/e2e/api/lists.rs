//! Pages, windows and bad requests.

use gputally_proto::v1::{
    GetJobRequest, ListDevicesRequest, ListJobsRequest, ListProcessesRequest, WatchRequest,
};
use libtest_mimic::Trial;
use tonic::Code;

use super::{connect, waiting_rank};
use crate::devices::fake_nvml::{FakeNvml, NVML, uuid};
use crate::lifetimes::{has_ended, steps};
use crate::support::{Daemon, Running, Value, assert_near, case, items, number, wait_for};

pub fn cases() -> Vec<Trial> {
    vec![
        case!(pages_give_each_process_once_while_others_end),
        case!(pages_give_the_devices_in_pci_order, NVML),
        case!(a_window_covers_the_end_of_a_job),
        case!(bad_requests_are_refused_by_name),
    ]
}

#[tokio::main(flavor = "current_thread")]
async fn pages_give_each_process_once_while_others_end() {
    let daemon = Daemon::start();
    let (mut ranks, ids): (Vec<_>, Vec<_>) = (0..5).map(|_| waiting_rank(&daemon, "init")).unzip();
    ranks.sort_by_key(|rank| rank.pid());
    let expected: Vec<_> = ranks.iter().map(|rank| rank.pid()).collect();

    let mut client = connect(&daemon).await;
    let mut request = ListProcessesRequest { page_size: 2, job_id: ids[0].clone(), ..Default::default() };
    let mut pages = Vec::new();
    loop {
        let page = client.list_processes(request.clone()).await.unwrap().into_inner();
        pages.push(page.processes.iter().map(|process| process.pid).collect::<Vec<_>>());
        if page.next_page_token.is_empty() {
            break;
        }
        request.page_token = page.next_page_token;
        // A token that counted places would now skip a process.
        let sent = ranks.remove(0).pid();
        daemon.process_when(sent, has_ended);
    }
    assert_eq!(pages, expected.chunks(2).collect::<Vec<_>>());
}

#[tokio::main(flavor = "current_thread")]
async fn pages_give_the_devices_in_pci_order() {
    let fake = FakeNvml::with_cards(3);
    fake.set("0.pci 00000000:F0:00.0");
    let daemon = fake.daemon();
    wait_for("every card", || {
        let listed = daemon.query(&["gpus"]);
        (0..3).all(|card| items(&listed["devices"]).iter().any(|one| one["id"] == uuid(card))).then_some(())
    });
    let (mut client, mut page_token) = (connect(&daemon).await, String::new());
    for card in [1, 2, 0] {
        let page =
            client.list_devices(ListDevicesRequest { page_size: 1, page_token }).await.unwrap().into_inner();
        assert_eq!(page.devices.iter().map(|device| device.id.clone()).collect::<Vec<_>>(), [uuid(card)]);
        page_token = page.next_page_token;
    }
}

fn a_window_covers_the_end_of_a_job() {
    let daemon = Daemon::start();
    let mut rank = Running::start(&mut steps(&daemon, "init wait recv"));
    let lasted = |listed: &Value| listed["elapsedSeconds"].as_f64() > Some(1.0);
    let id = daemon.process_when(rank.pid(), lasted)["jobId"].as_str().unwrap().to_owned();
    rank.send_line("");
    daemon.process_when(rank.pid(), |listed| number(&listed["host"]["mpiSeconds"]) > 3.0);

    let [whole, end] =
        [&["report", &id][..], &["report", &id, "--window", "1s"]].map(|query| daemon.query(query));
    assert!(whole["windowSeconds"].is_null() && number(&whole["host"]["usefulSeconds"]) > 0.99, "{whole}");
    assert_eq!(end["windowSeconds"], 1.0);
    assert_near("useful time in the window", number(&end["host"]["usefulSeconds"]), 0.0, 0.01);
    assert_near(
        "MPI time in the window",
        number(&end["host"]["mpiSeconds"]),
        number(&end["elapsedSeconds"]),
        0.01,
    );
}

#[tokio::main(flavor = "current_thread")]
async fn bad_requests_are_refused_by_name() {
    let daemon = Daemon::start();
    let mut client = connect(&daemon).await;
    let mut refusals = Vec::new();
    for (page_size, token, field) in
        [(-1, "", "page_size"), (0, "junk", "page_token"), (0, "devices/x", "page_token")]
    {
        let request = ListJobsRequest { page_size, page_token: token.into(), ..Default::default() };
        refusals.push((client.list_jobs(request).await.err(), field));
    }
    for bad in [0.0, -1.0, f64::NAN, f64::INFINITY] {
        let request = GetJobRequest { id: "run:0".into(), window_seconds: Some(bad), ..Default::default() };
        refusals.push((client.get_job(request).await.err(), "window_seconds"));
        let request = WatchRequest { interval_seconds: Some(bad), ..Default::default() };
        refusals.push((client.watch(request).await.err(), "interval_seconds"));
    }
    for (refusal, field) in refusals {
        let status = refusal.expect(field);
        assert!(status.code() == Code::InvalidArgument && status.message().contains(field), "{status}");
    }
}
