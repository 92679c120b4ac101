//! Events, in `ListEvents`, `Watch` and `gputally events`. XIDs stand for every kind.

use std::process::Command;

use gputally_proto::v1::{Event, ListEventsRequest, RegisterJobRequest, WatchRequest};
use libtest_mimic::Trial;
use rustix::process::Signal;
use tonic::Code;

use super::access::{OWNER, STRANGER, acting_as};
use super::watch::next;
use super::{connect, waiting_rank};
use crate::devices::fake_nvml::{FakeNvml, NVML, uuid};
use crate::support::*;

pub fn cases() -> Vec<Trial> {
    vec![
        case!(pages_give_each_event_once_across_a_restart, NVML),
        case!(a_watcher_gets_each_event_once_and_can_catch_up, NVML),
        case!(the_command_filters_and_follows_across_a_restart, NVML),
        case!(a_job_is_named_by_its_alias_in_events_watches_and_the_history, NVML),
        case!(only_its_owner_learns_which_job_an_event_hit, NVML, Need::Root, Need::Program("setpriv")),
    ]
}

/// A node with two cards, which can be made to have XIDs.
struct Node {
    fake: FakeNvml,
    daemon: Daemon,
    xids: [String; 2],
}

impl Node {
    fn start() -> Self {
        let fake = FakeNvml::with_cards(2);
        fake.set("0.xids\n1.xids");
        Self { daemon: fake.daemon(), fake, xids: Default::default() }
    }

    fn xid(&mut self, card: usize, code: u32) {
        let listens = |device: &Value| device["xidCount"]["status"] == "READING_STATUS_OK";
        wait_for("a listener", || listens(&self.daemon.query(&["gpus"])["devices"][card]).then_some(()));
        self.xids[card] += &format!(" {code}");
        self.fake.set(&format!("{card}.xids{}", self.xids[card]));
        wait_for("the XID", || self.codes(&[]).contains(&code).then_some(()));
    }

    fn codes(&self, filter: &[&str]) -> Vec<u32> {
        let answer = self.daemon.query(&[&["events"], filter].concat());
        codes(&serde_json::from_value::<Vec<Event>>(answer["events"].clone()).unwrap())
    }

    fn restart(&mut self) {
        self.daemon.stop(Signal::TERM);
        self.daemon.restart();
    }

    /// A rank on the first card, and its job's ID.
    fn rank(&self, steps: &str) -> (Running, String) {
        let (rank, id) = waiting_rank(&self.daemon, steps);
        self.fake.set(&format!("0.compute {}:4096", rank.pid()));
        self.daemon.process_when(rank.pid(), |listed| !items(&listed["devices"]).is_empty());
        (rank, id)
    }
}

fn codes(events: &[Event]) -> Vec<u32> {
    events.iter().filter_map(|event| Some(event.xid.as_ref()?.code)).collect()
}

#[tokio::main(flavor = "current_thread")]
async fn pages_give_each_event_once_across_a_restart() {
    let mut node = Node::start();
    [13, 31, 43].into_iter().for_each(|code| node.xid(0, code));
    node.restart();
    [45, 68].into_iter().for_each(|code| node.xid(1, code));
    let mut client = connect(&node.daemon).await;
    let mut list = async |mut request: ListEventsRequest| {
        let mut events = Vec::new();
        loop {
            let page = client.list_events(request.clone()).await.unwrap().into_inner();
            assert!(page.events.len() <= 2 && page.history_problem.is_empty());
            events.extend(page.events);
            request.page_token = page.next_page_token;
            if request.page_token.is_empty() {
                return events;
            }
        }
    };
    let request = ListEventsRequest { page_size: 2, ..Default::default() };
    let all = list(request.clone()).await;
    assert_eq!(codes(&all), [13, 31, 43, 45, 68]);
    assert!(all.is_sorted_by(|one, other| one.sequence < other.sequence));
    let second = all.iter().find(|event| event.xid.as_ref().is_some_and(|xid| xid.code == 31)).unwrap();
    let by_sequence = ListEventsRequest { after_sequence: second.sequence, ..request.clone() };
    for later in [by_sequence, ListEventsRequest { after_time: second.time, ..request }] {
        assert_eq!(codes(&list(later).await), [43, 45, 68]);
    }
}

#[tokio::main(flavor = "current_thread")]
async fn a_watcher_gets_each_event_once_and_can_catch_up() {
    let mut node = Node::start();
    node.xid(0, 13);
    let mut client = connect(&node.daemon).await;
    let mark = client.list_events(ListEventsRequest::default()).await.unwrap().into_inner().latest_sequence;
    node.xid(0, 31);
    let request =
        |after_sequence| WatchRequest { interval_seconds: Some(1.0), after_sequence, ..Default::default() };
    let mut from_mark = client.watch(request(Some(mark))).await.unwrap().into_inner();
    let mut from_now = client.watch(request(None)).await.unwrap().into_inner();
    assert_eq!(codes(&next(&mut from_mark).await.unwrap().events), [31]);
    node.xid(1, 43);
    node.xid(0, 45);
    for stream in [&mut from_mark, &mut from_now] {
        let mut seen = Vec::new();
        while !seen.contains(&45) {
            seen.extend(codes(&next(stream).await.unwrap().events));
        }
        seen.extend(codes(&next(stream).await.unwrap().events));
        assert_eq!(seen, [43, 45]);
    }
    node.restart();
    let refusal = connect(&node.daemon).await.watch(request(Some(mark))).await.unwrap_err();
    assert!(refusal.code() == Code::OutOfRange && refusal.message().contains("ListEvents"), "{refusal}");
}

fn the_command_filters_and_follows_across_a_restart() {
    let mut node = Node::start();
    let (_rank, job) = node.rank("init");
    node.xid(0, 13);
    node.xid(1, 31);
    assert_eq!(node.codes(&["--job", &job]), [13]);
    assert_eq!(node.codes(&["--device", &uuid(1), "--since", "1h"]), [31]);
    assert_eq!(node.codes(&["--device", "0"]), [13]);
    assert_eq!(node.codes(&["--since", "1ms"]), [0; 0]);
    let warning = |filter: [&str; 2]| {
        finish(node.daemon.client().args(["events", "--since", "1ms"]).args(filter)).succeeded().stderr
    };
    assert_eq!(warning(["--job", &job]) + &warning(["--device", &uuid(0)]), "");
    assert!(
        warning(["--job", "queue:7"]).contains("no job") && warning(["--device", "9"]).contains("no device")
    );

    let mut follower =
        Running::start(node.daemon.client().args(["events", "--follow", "--device", &uuid(0)]));
    let line = follower.read_line();
    assert!(line.contains(&format!("Z xid {job} {}: XID 13", uuid(0))), "{line}");
    node.restart();
    node.xid(0, 43);
    assert!(follower.read_line().contains("XID 43"));

    let piped = ["-c", "\"$0\" events --follow --json | head -1", env!("CARGO_BIN_EXE_gputally")];
    let first =
        finish(Command::new("sh").args(piped).env("GPUTALLY_RUNTIME_DIR", node.daemon.dir())).succeeded();
    assert_eq!(first.accounts()[0], node.daemon.query(&["events"])["events"][0]);
}

#[tokio::main(flavor = "current_thread")]
async fn a_job_is_named_by_its_alias_in_events_watches_and_the_history() {
    let (id, alias) = ("queue:first", "queue:1");
    let mut node = Node::start();
    let mut client = connect(&node.daemon).await;
    let process = Running::start(&mut Command::new("cat"));
    let request = RegisterJobRequest {
        id: id.into(),
        alias: Some(alias.into()),
        uid: Some(rustix::process::getuid().as_raw()),
        pid: Some(process.pid()),
        ..Default::default()
    };
    client.register_job(request).await.unwrap();
    node.fake.set(&format!("0.compute {}:4096", process.pid()));
    node.daemon.process_when(process.pid(), |listed| !items(&listed["devices"]).is_empty());
    node.xid(0, 31);
    let request = WatchRequest { job_id: alias.into(), ..Default::default() };
    let watched = next(&mut client.watch(request).await.unwrap().into_inner()).await.unwrap();
    assert_eq!(watched.jobs.iter().map(|job| &job.id).collect::<Vec<_>>(), [id]);
    assert_eq!(node.codes(&["--job", alias]), [31]);

    drop((client, process));
    node.daemon.stop(Signal::TERM);
    let database = rusqlite::Connection::open(node.daemon.dir().join("history.db")).unwrap();
    database.execute("UPDATE jobs SET boot = 'another'", []).unwrap();
    node.daemon.restart();
    assert_eq!(node.daemon.query(&["report", alias])["id"], id);
    assert_eq!(node.codes(&["--job", alias]), [31]);
}

fn only_its_owner_learns_which_job_an_event_hit() {
    let mut node = Node::start();
    let (_rank, job) = node.rank("nobody init");
    node.xid(0, 31);
    let program = node.daemon.reachable_binary();
    for _memory_then_history in 0..2 {
        for user in [OWNER, STRANGER] {
            let events = |filter: &[&str]| {
                let mut command = acting_as(user, &program);
                command.arg("events").args(filter).env("GPUTALLY_RUNTIME_DIR", node.daemon.dir());
                finish(&mut command).succeeded().stdout
            };
            assert!(events(&[]).contains("XID 31"));
            assert_eq!(events(&[]).contains(&job), user == OWNER);
            assert_eq!(events(&["--job", &job]).contains("XID 31"), user == OWNER);
        }
        node.restart();
    }
}
