//! A daemon that dies or is restarted in mid-job.

use gputally_proto::v1::{EndJobRequest, RegisterJobRequest};
use libtest_mimic::Trial;
use rustix::process::Signal;
use serde_json::json;

use super::{OFTEN, await_checkpoint, await_row, database, ended_job, id};
use crate::api::{connect, waiting_rank};
use crate::cuda::script::{NEWEST, assert_numbers, play, unseen};
use crate::lifetimes::{has_ended, reach, steps};
use crate::support::*;

pub fn cases() -> Vec<Trial> {
    vec![
        case!(host_totals_are_neither_lost_nor_doubled(Signal::KILL)),
        case!(host_totals_are_neither_lost_nor_doubled(Signal::TERM)),
        case!(device_work_counts_once_and_the_gap_is_marked, NEWEST.need()),
        case!(a_process_that_ends_unseen_keeps_its_checkpoint),
        case!(a_process_that_calls_exec_unseen_is_two),
        case!(a_process_that_is_not_found_again_stays_at_its_checkpoint),
        case!(a_registration_outlasts_the_daemon_and_so_does_its_end),
        case!(a_schedulers_job_that_ends_unseen_ends_where_it_was_last_seen),
        case!(a_session_of_short_processes_is_not_saved_at_each_end),
        case!(an_ended_job_is_there_as_it_was),
        case!(after_a_reboot_a_job_ends_at_its_checkpoint_and_its_id_is_free),
    ]
}

fn host_totals_are_neither_lost_nor_doubled(signal: Signal) {
    let mut daemon = Daemon::configured(OFTEN);
    let mut hung = Running::start(&mut steps(&daemon, "init barrier wait barrier recv finalize"));
    let began = reach(&mut hung, "init");
    daemon.process_when(hung.pid(), |_| true);
    let before = ended_job(&daemon, "init barrier barrier barrier finalize");
    let job = id(&before["id"]);
    await_checkpoint(&daemon, job);
    hung.send_line("");
    reach(&mut hung, "wait");
    let blocked = reach(&mut hung, "barrier");
    daemon.process_when(hung.pid(), |process| process["threads"][0]["call"] == "MPI_Recv");

    let mut waited = 0.0;
    for _ in 0..3 {
        daemon.stop(signal);
        daemon.restart();
        assert_eq!(daemon.query(&["report", job])["state"], "JOB_STATE_RUNNING");
        daemon.process_when(hung.pid(), |process| process["threads"][0]["call"] == "MPI_Recv");
        let report = daemon.query(&["report", job]);
        assert_numbers(&report, json!({"processCount": 2, "runningProcessCount": 1}));
        assert_eq!(report["startTime"], before["startTime"]);
        assert_eq!(report["host"]["mpiCalls"], "6");
        assert!(number(&report["host"]["mpiSeconds"]) > waited);
        waited = number(&report["host"]["mpiSeconds"]);
    }
    let checked = daemon.process_when(hung.pid(), |_| true);
    hung.send_line("");
    let freed = reach(&mut hung, "recv");
    let finished = reach(&mut hung, "finalize");
    let process = daemon.process_when(hung.pid(), has_ended);
    assert_eq!(process["state"], "PROCESS_STATE_EXITED");

    let report = daemon.query(&["report", job]);
    let other = items(&report["processes"]).iter().find(|other| other["pid"] != hung.pid()).unwrap();
    assert!(items(&before["processes"]).contains(other), "{other:#} {before:#}");
    let seconds = |of: &Value, state: &str| number(&of["host"][state]);
    // The workload reads its clock just outside each call.
    assert!(seconds(&process, "mpiSeconds") >= seconds(&checked, "mpiSeconds"));
    assert_near("the wait", seconds(&process, "mpiSeconds"), freed - blocked, 0.2);
    assert_near("the span", number(&process["elapsedSeconds"]), finished - began, 0.2);
    for state in ["mpiSeconds", "usefulSeconds"] {
        assert_near(state, seconds(&report, state), seconds(&process, state) + seconds(other, state), 1e-6);
    }
    assert_eq!(unseen(&report), ["DAEMON_DOWN"]);
}

fn device_work_counts_once_and_the_gap_is_marked() {
    let mut daemon = Daemon::configured(OFTEN);
    let script = "init; begin all; @200 kernel 0 @0 @200 k; copy 0 @0 @100 HTOD 8 PINNED DEVICE 1; wait; wait
        @600 kernel 0 @100 @400 k; copy 0 @500 @600 HTOD 8 PINNED DEVICE 1; say second; wait; wait";
    let mut process = Running::start(daemon.inject(&mut play(script)));
    let listed =
        daemon.process_when(process.pid(), |listed| listed["devices"][0]["hostToDeviceBytes"] == "8");
    let job = id(&listed["jobId"]);
    await_checkpoint(&daemon, job);
    daemon.stop(Signal::KILL);
    process.send_line(" ");
    assert_eq!(process.read_line(), "second");
    daemon.restart();
    daemon.process_when(process.pid(), |listed| listed["devices"][0]["hostToDeviceBytes"] == "16");
    assert!(process.wait().success());
    daemon.process_when(process.pid(), has_ended);

    let report = daemon.query(&["report", job]);
    let device = &report["devices"][0];
    let exact = json!({"kernels": 2, "kernelSeconds": 0.4, "copySeconds": 0.1, "hostToDeviceBytes": 16});
    assert_numbers(device, exact);
    assert!(number(&device["unknownSeconds"]) > 0.0, "{device:#}");
    assert!(unseen(&report).contains(&"DAEMON_DOWN"), "{report:#}");
    assert_numbers(&report["regions"][0], json!({"entries": 1, "processCount": 1}));
}

/// A job with one rank that has made two MPI calls and waits, whose daemon has been killed.
fn orphan(script: &str) -> (Daemon, Running, String) {
    let mut daemon = Daemon::configured(OFTEN);
    let rank = Running::start(&mut steps(&daemon, &format!("init barrier recv {script}")));
    let listed = daemon.process_when(rank.pid(), |listed| listed["threads"][0]["call"] == "MPI_Recv");
    await_checkpoint(&daemon, id(&listed["jobId"]));
    daemon.stop(Signal::KILL);
    (daemon, rank, id(&listed["jobId"]).to_owned())
}

fn a_process_that_ends_unseen_keeps_its_checkpoint() {
    let (mut daemon, mut rank, job) = orphan("barrier finalize");
    assert!(rank.wait().success());
    daemon.restart();
    let report = daemon.query(&["report", &job]);
    assert_eq!(report["state"], "JOB_STATE_ENDED");
    assert_eq!(report["processes"][0]["state"], "PROCESS_STATE_LOST");
    assert_eq!(report["host"]["mpiCalls"], "2");
    assert_eq!(report["host"], report["processes"][0]["host"]);
    assert!(report["unseen"].to_string().contains("1 process stop at the last checkpoint"), "{report:#}");
}

fn a_process_that_calls_exec_unseen_is_two() {
    let (mut daemon, mut rank, job) = orphan("exec init barrier barrier wait finalize");
    rank.send_line("");
    for step in ["recv", "barrier", "barrier"] {
        reach(&mut rank, step);
    }
    daemon.restart();
    daemon.process_when(rank.pid(), |listed| !items(&listed["threads"]).is_empty());
    let report = daemon.query(&["report", &job]);
    let states: Vec<_> = items(&report["processes"]).iter().map(|process| id(&process["state"])).collect();
    assert_eq!(states, ["PROCESS_STATE_LOST", "PROCESS_STATE_RUNNING"]);
    assert_eq!(report["host"]["mpiCalls"], "4");
}

fn a_process_that_is_not_found_again_stays_at_its_checkpoint() {
    let (mut daemon, mut rank, job) = orphan("close barrier wait");
    rank.send_line("");
    reach(&mut rank, "close");
    daemon.restart();
    let report = daemon.query(&["report", &job]);
    assert_eq!((id(&report["state"]), id(&report["host"]["mpiCalls"])), ("JOB_STATE_RUNNING", "2"));
    assert!(report["unseen"].to_string().contains("1 process stop at the last checkpoint"), "{report:#}");
    assert!(items(&daemon.process_when(rank.pid(), |_| true)["threads"]).is_empty());
    assert!(rank.wait().success());
    assert_eq!(daemon.process_when(rank.pid(), has_ended)["host"], report["host"]);
}

#[tokio::main(flavor = "current_thread")]
async fn a_registration_outlasts_the_daemon_and_so_does_its_end() {
    let (job, mut daemon) = ("queue:1", Daemon::configured("[history]\ncheckpoint_every = \"1h\""));
    let mut root = Running::start(&mut steps(&daemon, "wait child init barrier wait finalize exit wait"));
    let uid = Some(rustix::process::getuid().as_raw());
    // A scheduler's prologue knows the job, and only its task hook knows the process.
    for pid in [None, Some(root.pid())] {
        let request =
            RegisterJobRequest { id: job.into(), uid, pid, total_nodes: Some(2), ..Default::default() };
        let asked = std::time::SystemTime::UNIX_EPOCH.elapsed().unwrap().as_micros();
        connect(&daemon).await.register_job(request).await.unwrap();
        await_row(daemon.dir(), job, &format!("until_us > {asked}"));
    }
    daemon.stop(Signal::KILL);
    root.send_line("");
    reach(&mut root, "barrier");
    daemon.restart();
    let report = wait_for("the child", || {
        Some(daemon.query(&["report", job])).filter(|it| it["host"]["mpiCalls"] == "1")
    });
    assert_numbers(&report, json!({"processCount": 1, "totalNodes": 2}));

    connect(&daemon).await.end_job(EndJobRequest { id: job.into() }).await.unwrap();
    let ended = daemon.query(&["report", job]);
    await_row(daemon.dir(), job, "NOT running");
    daemon.stop(Signal::KILL);
    daemon.restart();
    assert_eq!(daemon.query(&["report", job]), ended);
    // The child runs on, and its time must not count again in another job.
    let all = daemon.query(&["ps", "--all"]);
    let rows = items(&all["processes"]).iter().filter(|it| it["pid"] == ended["processes"][0]["pid"]);
    assert_eq!(rows.map(|it| id(&it["state"])).collect::<Vec<_>>(), ["PROCESS_STATE_OUTLIVED_JOB"]);
}

#[tokio::main(flavor = "current_thread")]
async fn a_schedulers_job_that_ends_unseen_ends_where_it_was_last_seen() {
    let (job, mut daemon) = ("queue:1", Daemon::configured(&format!("{OFTEN}[jobs]\nend_grace = 1")));
    let root = Running::start(&mut steps(&daemon, "wait"));
    let (uid, pid) = (Some(rustix::process::getuid().as_raw()), Some(root.pid()));
    let request = RegisterJobRequest { id: job.into(), uid, pid, ..Default::default() };
    connect(&daemon).await.register_job(request).await.unwrap();
    await_checkpoint(&daemon, job);
    daemon.stop(Signal::KILL);
    let killed = std::time::SystemTime::UNIX_EPOCH.elapsed().unwrap().as_micros();
    drop(root);
    daemon.restart();
    await_row(daemon.dir(), job, &format!("NOT running AND until_us < {killed}"));
}

fn a_session_of_short_processes_is_not_saved_at_each_end() {
    let daemon = Daemon::start();
    let job = id(&ended_job(&daemon, "init finalize")["id"]).to_owned();
    let changes = "CREATE TABLE saves (at); CREATE TRIGGER noted AFTER UPDATE ON jobs WHEN new.id = '{job}'
                   BEGIN INSERT INTO saves VALUES (new.until_us); END";
    database(daemon.dir()).execute_batch(&changes.replace("{job}", &job)).unwrap();
    let began = std::time::Instant::now();
    for _ in 0..40 {
        assert!(Running::start(&mut steps(&daemon, "init finalize")).wait().success());
        std::thread::sleep(std::time::Duration::from_millis(100));
    }
    let last = std::time::SystemTime::UNIX_EPOCH.elapsed().unwrap().as_micros();
    ended_job(&daemon, "init finalize");
    await_row(daemon.dir(), &job, &format!("NOT running AND until_us > {last}"));
    let saves: u64 =
        database(daemon.dir()).query_row("SELECT count(*) FROM saves", [], |row| row.get(0)).unwrap();
    assert!((1..=2 * began.elapsed().as_secs() + 4).contains(&saves), "{saves} in {:?}", began.elapsed());
}

fn an_ended_job_is_there_as_it_was() {
    let mut daemon = Daemon::start();
    let job = id(&ended_job(&daemon, "rename init barrier finalize")["id"]).to_owned();
    await_row(daemon.dir(), &job, "NOT running");
    let views = |daemon: &Daemon| {
        let listed = items(&daemon.query(&["jobs", "--all"])["jobs"])
            .iter()
            .filter(|it| it["id"] == *job)
            .cloned()
            .collect();
        [
            daemon.query(&["report", &job, "--timeline"]),
            daemon.query(&["ps", "--all", "--job", &job]),
            Value::Array(listed),
        ]
    };
    let before = views(&daemon);
    assert!(!items(&before[0]["timeline"]).is_empty() && items(&before[2]).len() == 1);
    for boot in ["boot", "'another'"] {
        daemon.stop(Signal::KILL);
        database(daemon.dir()).execute(&format!("UPDATE jobs SET boot = {boot}"), []).unwrap();
        daemon.restart();
        assert_eq!(views(&daemon), before);
    }
    let lists =
        |since: &str| daemon.query(&["jobs", "--since", since]).to_string().contains(&format!("\"{job}\""));
    assert!(lists("1d") && !lists("1ms"));
}

fn after_a_reboot_a_job_ends_at_its_checkpoint_and_its_id_is_free() {
    let (mut daemon, rank, job) = orphan("finalize");
    drop(rank);
    database(daemon.dir()).execute("UPDATE jobs SET boot = 'another'", []).unwrap();
    daemon.restart();
    let old = daemon.query(&["report", &job]);
    assert_eq!((id(&old["state"]), id(&old["host"]["mpiCalls"])), ("JOB_STATE_ENDED", "2"));
    assert_eq!(unseen(&old), ["DAEMON_DOWN"]);

    let (_rank, again) = waiting_rank(&daemon, "init");
    assert_eq!(daemon.query(&["report", &again])["host"]["mpiCalls"], "1");
    let jobs = daemon.query(&["jobs", "--all"]);
    let earlier =
        items(&jobs["jobs"]).iter().map(|it| id(&it["id"])).find(|it| it.starts_with(&format!("{job}~")));
    assert_eq!((again, &daemon.query(&["report", earlier.unwrap()])["host"]), (job, &old["host"]));
}
