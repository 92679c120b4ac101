//! Jobs that make no progress, in tests that take more steps than a case of the corpus can.

use std::process::Command;

use libtest_mimic::Trial;
use rustix::process::Signal;

use super::batch::{BatchJob, Workplace, append};
use super::{CONFIG, THRESHOLD, WatchedJob, diagnosis_kind, launch, says, text};
use crate::cuda::script::NEWEST;
use crate::devices::fake_nvml::NVML;
use crate::lifetimes::steps;
use crate::nccl::fake;
use crate::support::Mpi::{Mpich, Open};
use crate::support::{Daemon, Need, Running, Value, case, finish, items, number};

pub fn cases() -> Vec<Trial> {
    vec![
        case!(the_diagnosis_has_each_groups_call_peer_and_place, Mpich.need()),
        case!(a_killed_jobs_report_says_why_it_was_killed, Open.need()),
        case!(a_blockers_waking_ends_the_wait, Open.need()),
        case!(a_wait_in_an_unknown_mpi_is_never_stalled),
        case!(the_first_verdict_rests_on_a_second_of_metrics),
        case!(
            a_hang_is_found_in_a_pid_namespace("messages.c receive_cycle", "DEADLOCK"),
            Open.need(),
            Need::Root,
            UNSHARE
        ),
        case!(
            a_hang_is_found_in_a_pid_namespace("blockers.c mutex", "BLOCKER_STILL"),
            Open.need(),
            Need::Root,
            UNSHARE
        ),
        case!(a_stall_outlasts_a_restart_and_is_told_once, Open.need()),
        case!(a_hung_collective_is_a_stall_after_a_restart_too, NEWEST.need(), NVML),
        case!(time_without_a_daemon_does_not_make_a_stall, Open.need()),
    ]
}

const UNSHARE: Need = Need::Program("unshare");

fn start(ranks: &Command) -> WatchedJob<BatchJob> {
    WatchedJob::batch(Daemon::configured(CONFIG), ranks)
}

fn the_diagnosis_has_each_groups_call_peer_and_place() {
    let verdict = start(&launch(Mpich, 3, "halo.c tag")).becomes("STALLED", &[]);
    let [most, odd] = items(&verdict["diagnosis"]["groups"]) else { panic!("{verdict:#}") };
    let has = |group: &Value, fields: Value| {
        fields
            .as_object()
            .unwrap()
            .iter()
            .for_each(|(name, value)| assert_eq!(&group[name], value, "{group:#}"));
    };
    // A barrier comes before the ten steps' sums.
    has(most, serde_json::json!({"ranks": [0, 1], "call": "MPI_Allreduce", "number": "11"}));
    has(odd, serde_json::json!({"ranks": [2], "call": "MPI_Recv", "peer": 1, "tag": 7, "culprit": true}));
    assert!([most, odd].iter().all(|group| group["communicator"] == "MPI_COMM_WORLD"), "{verdict:#}");
    let place = &odd["place"];
    assert!(text(&place["function"]).starts_with("exchange") && place["module"] == "halo", "{place:#}");
    assert!(text(&place["file"]).ends_with("halo.c") && number(&place["line"]) > 0.0, "{place:#}");
    assert!(!text(&verdict["advice"]).is_empty() && verdict["since"].is_string(), "{verdict:#}");
}

fn a_killed_jobs_report_says_why_it_was_killed() {
    let mut job = start(&launch(Open, 2, "messages.c receive_cycle"));
    job.becomes("STALLED", &["MPI_Recv"]);
    assert!(job.changes().contains(&"STALLED".into()));
    job.process.signal_all(Signal::KILL);
    job.process.await_end();
    let last = job.last_verdict();
    assert!(says(&last, "STALLED", &["MPI_Recv"]) && diagnosis_kind(&last) == "DEADLOCK", "{last}");
    let shown = |query: &[&str]| finish(job.daemon.client().args(query)).succeeded().stdout;
    let (jobs, report) = (shown(&["jobs", "--all"]), shown(&["report", &job.id]));
    assert!(jobs.lines().any(|line| line.starts_with(&job.id) && line.contains("STALLED")), "{jobs}");
    assert!(report.find("STALLED").unwrap() < report.find("Efficiency").unwrap(), "{report}");
}

/// Rank 0 computes until the file "resume" exists.
fn held_up() -> WatchedJob<BatchJob> {
    let job = start(&launch(Open, 2, "efficiency.c two_halves"));
    job.when("rank 1 to wait", |verdict| says(verdict, "WAITING", &["MPI_Barrier"]));
    job
}

fn a_blockers_waking_ends_the_wait() {
    let mut job = held_up();
    std::fs::write(job.process.place.path().join("resume"), "").unwrap();
    assert!(job.process.await_end().success());
    let last = job.last_verdict();
    assert!(!says(&last, "WAITING|STALLED", &[]) && last["diagnosis"].is_null(), "{last}");
    job.assert_never(&["STALLED"]);
}

/// The segments prove that nothing completed meanwhile, but the blocker was at work.
fn time_without_a_daemon_does_not_make_a_stall() {
    let mut job = held_up();
    job.daemon.stop(Signal::TERM);
    std::thread::sleep(THRESHOLD * 2);
    job.daemon.restart();
    assert_eq!(diagnosis_kind(&job.stays("WAITING", &["MPI_Barrier"])), "BLOCKER_AT_WORK");
    job.assert_never(&["STALLED"]);
}

/// The only rank of the serial stub, asleep in `MPI_Recv`.
fn stub_rank(daemon: &Daemon) -> Command {
    let mut command = steps(daemon, "init recv finalize");
    command.envs([("PMI_RANK", "0"), ("PMI_SIZE", "1")]);
    command
}

fn a_wait_in_an_unknown_mpi_is_never_stalled() {
    let daemon = Daemon::configured(CONFIG);
    let process = Running::start(&mut stub_rank(&daemon));
    let pid = process.pid();
    let job = WatchedJob::new(daemon, process, pid);
    assert_eq!(diagnosis_kind(&job.stays("WAITING", &["MPI_Recv"])), "INCOMPLETE");
    job.assert_never(&["STALLED"]);
}

fn the_first_verdict_rests_on_a_second_of_metrics() {
    let (daemon, place) = (Daemon::configured(""), Workplace::new(THRESHOLD));
    let script = r#"until [ -e go ]; do sleep 0.05; done; sleep 600 | "$@""#;
    let process = BatchJob::register(&daemon, "test:1", place, script, &stub_rank(&daemon));
    let job = WatchedJob { id: process.id.clone(), process, daemon };
    job.becomes("UNKNOWN", &["no process"]);
    std::fs::write(job.process.place.path().join("go"), "").unwrap();
    let first = job.when("a verdict", |verdict| !says(verdict, "UNKNOWN", &[]));
    assert!(number(&first["evidence"]["windowSeconds"]) >= 0.9, "{first}");
}

/// The ranks' threads have other IDs in their segments than in the daemon's `/proc`.
fn a_hang_is_found_in_a_pid_namespace(program: &str, diagnosis: &str) {
    let mut command = Command::new("unshare");
    command.args(["--pid", "--fork", "--mount-proc", "--kill-child"]);
    let job = start(append(&mut command, &launch(Open, 2, program)));
    assert_eq!(diagnosis_kind(&job.becomes("STALLED", &[])), diagnosis);
}

fn a_stall_outlasts_a_restart_and_is_told_once() {
    let mut job = start(&launch(Open, 1, "messages.c wildcards_only"));
    let before = job.stays("STALLED", &["rank 0", "MPI_Recv"]);
    job.daemon.stop(Signal::TERM);
    job.daemon.restart();
    let after = job.stays("STALLED", &["rank 0", "MPI_Recv"]);
    assert_eq!((&after["since"], diagnosis_kind(&after)), (&before["since"], "DEADLOCK"));
    assert_eq!(job.changes().iter().filter(|kind| *kind == "STALLED").count(), 1);
}

fn a_hung_collective_is_a_stall_after_a_restart_too() {
    let (cards, program) = (fake::cards(4), fake::link("corpus/programs/training.c", &fake::library("nccl")));
    let mut ranks = Command::new(program);
    fake::on_gpus(ranks.arg("network_down"), &cards, 4);
    let mut job =
        WatchedJob::batch(fake::daemon(&cards, &format!("{CONFIG}verdicts.spin_is_hang = true")), &ranks);
    job.stays("STALLED", &["none has left it"]);
    job.daemon.stop(Signal::TERM);
    job.daemon.restart();
    job.stays("STALLED", &["none has left it"]);
}
