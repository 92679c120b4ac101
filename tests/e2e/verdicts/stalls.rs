//! MPI jobs that make no progress, under their launchers.

use libtest_mimic::Trial;
use rustix::process::{Pid, Signal, kill_process};

use super::{CONFIG, THRESHOLD, WatchedJob, ranks, says, text};
use crate::lifetimes::steps;
use crate::support::Mpi::{Mpich, Open};
use crate::support::{Daemon, Mpi, Need, Running, Value, case, finish, items, number, wait_for};

pub fn cases() -> Vec<Trial> {
    vec![
        case!(a_deadlock_is_stalled(Open, "recv recv", "2 ranks wait in MPI_Recv"), Open.need()),
        case!(a_deadlock_is_stalled(Mpich, "recv recv", "2 ranks wait in MPI_Recv"), Mpich.need()),
        case!(a_deadlock_is_stalled(Open, "poll poll", "2 ranks poll"), Open.need()),
        case!(a_deadlock_is_stalled(Mpich, "poll doze", "2 ranks poll"), Mpich.need()),
        case!(a_rank_that_exits_on_a_signal_leaves_its_stall_in_the_report, Open.need()),
        case!(the_sleeper_is_named_and_its_waking_ends_the_stall, Open.need()),
        case!(
            work_is_waited_for("write recv", "rank 0 has done I/O", "rank 1 waits in MPI_Recv"),
            Open.need()
        ),
        case!(work_is_waited_for("doze compute", "rank 1 has computed", "rank 0 polls"), Open.need()),
        case!(work_is_waited_for("probe doze", "rank 0 has computed", "rank 1 polls"), Open.need()),
        case!(work_is_waited_for("thread doze", "rank 0 has computed", "rank 1 polls"), Open.need()),
        case!(work_is_waited_for("child doze", "rank 0 has computed", "rank 1 polls"), Open.need()),
        case!(the_first_verdict_rests_on_a_second_of_metrics),
        case!(a_job_with_ranks_elsewhere_is_only_waiting),
        case!(a_process_beside_the_ranks_is_waited_for),
        case!(
            spinning_threads_are_found_in_a_pid_namespace,
            Open.need(),
            Need::Root,
            Need::Program("unshare")
        ),
        case!(a_suspended_job_is_not_stalled, Open.need()),
        case!(a_stall_outlasts_a_restart_and_is_told_once),
        case!(time_without_a_daemon_does_not_make_a_stall),
    ]
}

fn start(mpi: Mpi, roles: &str) -> WatchedJob {
    WatchedJob::start(Daemon::configured(CONFIG), ranks(mpi, roles))
}

/// Rank 0 of `total`, asleep in `MPI_Recv`.
fn lone_rank(config: &str, total: &str) -> WatchedJob {
    let daemon = Daemon::configured(config);
    let mut command = steps(&daemon, "init recv finalize");
    let process = Running::start(command.env("PMI_RANK", "0").env("PMI_SIZE", total));
    let pid = process.pid();
    WatchedJob::new(daemon, process, pid)
}

/// A registered shell that runs `script` after a line of input. Its arguments start a rank that waits.
fn scripted_rank(config: &str, script: &str) -> WatchedJob {
    let daemon = Daemon::configured(config);
    let (rank, mut shell) = (steps(&daemon, "init recv finalize"), daemon.injected("sh"));
    shell.args(["-c", &format!("read -r _; {script}"), "sh"]).arg(rank.get_program()).args(rank.get_args());
    let process = Running::start(shell.envs([("PMI_RANK", "0"), ("PMI_SIZE", "1")]));
    let user = rustix::process::geteuid().as_raw().to_string();
    daemon.query(&["register", "test:1", "--user", &user, "--pid", &process.pid().to_string()]);
    WatchedJob { process, daemon, id: "test:1".into() }
}

fn pause(verdict: &Value, field: &str) -> f64 {
    number(&verdict["evidence"]["pause"][field])
}

fn pids(job: &WatchedJob) -> Vec<Pid> {
    let report = job.daemon.query(&["report", &job.id]);
    let ranks = items(&report["processes"]).iter().filter(|process| !process["rank"].is_null());
    ranks.map(|rank| Pid::from_raw(rank["pid"].as_i64().unwrap().try_into().unwrap()).unwrap()).collect()
}

fn a_deadlock_is_stalled(mpi: Mpi, roles: &str, words: &str) {
    let job = start(mpi, roles);
    let verdict = job.becomes("STALLED", &[words]);
    assert!(pause(&verdict, "quietSeconds") >= THRESHOLD.as_secs_f64());
    assert!(text(&verdict["advice"]).contains("stack trace") && verdict["since"].is_string(), "{verdict}");
    assert!(job.changes().contains(&"STALLED".into()));

    for rank in pids(&job) {
        let _ = kill_process(rank, Signal::KILL);
        // The daemon sees them die one by one.
        job.daemon.process_when(rank.as_raw_pid().cast_unsigned(), crate::lifetimes::has_ended);
    }
    let last = job.last_verdict();
    assert!(says(&last, "STALLED", &[words]), "its final report says why it was killed: {last}");
    let shown = |query: &[&str]| finish(job.daemon.client().args(query)).succeeded().stdout;
    let (jobs, report) = (shown(&["jobs", "--all"]), shown(&["report", &job.id]));
    assert!(jobs.lines().any(|line| line.starts_with(&job.id) && line.contains("STALLED")), "{jobs}");
    assert!(report.find("STALLED").unwrap() < report.find("Efficiency").unwrap(), "{report}");
}

fn a_rank_that_exits_on_a_signal_leaves_its_stall_in_the_report() {
    let job = start(Open, "quit");
    job.becomes("STALLED", &[]);
    kill_process(pids(&job)[0], Signal::TERM).unwrap();
    let last = job.last_verdict();
    assert!(says(&last, "STALLED", &["MPI_Recv"]), "{last}");
}

fn the_sleeper_is_named_and_its_waking_ends_the_stall() {
    let mut job = start(Open, "sleep poll doze");
    let verdict = job.becomes("STALLED", &["2 ranks poll", "rank 0 neither waits nor works"]);
    assert_eq!(verdict["culprits"][0]["rank"], 0);
    job.process.send_line("");
    assert!(job.process.wait().success());
    job.when("the stall's end", |verdict| !says(verdict, "STALLED", &[]));
    assert_ne!(job.changes().last().unwrap(), "STALLED");
}

fn work_is_waited_for(roles: &str, worker: &str, waiter: &str) {
    let job = start(Open, roles);
    job.stays("WAITING", &[worker, waiter]);
    job.assert_never(&["STALLED"]);
}

fn a_job_with_ranks_elsewhere_is_only_waiting() {
    let job = lone_rank(CONFIG, "4");
    job.stays("WAITING", &["1 of its 4 ranks"]);
    job.assert_never(&["STALLED"]);
    let verdict =
        job.when("evidence to merge", |verdict| pause(verdict, "calmSeconds") >= THRESHOLD.as_secs_f64());
    let evidence = &verdict["evidence"];
    assert_eq!((&evidence["reach"]["ranks"], &evidence["reach"]["totalRanks"]), (&1.into(), &4.into()));
    assert_eq!(evidence["pause"]["call"], "MPI_Recv");
    assert_eq!(number(&evidence["thresholds"]["stallAfterSeconds"]), THRESHOLD.as_secs_f64());
}

fn spinning_threads_are_found_in_a_pid_namespace() {
    let (daemon, launcher) = (Daemon::configured(CONFIG), ranks(Open, "recv poll"));
    let mut command = daemon.injected("unshare");
    command.args(["--pid", "--fork", "--mount-proc", "--kill-child"]);
    let process = Running::start(command.arg(launcher.get_program()).args(launcher.get_args()));
    let id = daemon.process.pid();
    let job = WatchedJob { process, id: format!("run:{id}"), daemon };
    wait_for("the job", || {
        finish(job.daemon.client().args(["report", &job.id])).status.success().then_some(())
    });
    job.becomes("STALLED", &["2 ranks"]);
}

fn a_suspended_job_is_not_stalled() {
    let job = start(Open, "recv recv");
    job.when("both to wait", |verdict| verdict["evidence"]["pause"]["waiting"]["count"] == 2);
    let signal = |signal| pids(&job).into_iter().for_each(|rank| kill_process(rank, signal).unwrap());
    signal(Signal::STOP);
    job.stays("UNKNOWN", &["suspended"]);
    signal(Signal::CONT);
    job.becomes("STALLED", &[]);
}

fn a_stall_outlasts_a_restart_and_is_told_once() {
    let mut job = lone_rank(CONFIG, "1");
    let before = job.stays("STALLED", &["rank 0 waits in MPI_Recv"]);
    job.daemon.stop(Signal::TERM);
    job.daemon.restart();
    let after = job.becomes("STALLED", &[]);
    assert_eq!(after["since"], before["since"]);
    assert_eq!(job.changes().iter().filter(|kind| *kind == "STALLED").count(), 1);
}

/// The segment proves the wait, but not that the rank was at rest.
fn time_without_a_daemon_does_not_make_a_stall() {
    let mut job = lone_rank(&format!("{CONFIG}history.enabled = false"), "1");
    job.daemon.stop(Signal::KILL);
    std::thread::sleep(THRESHOLD * 2);
    let restarted = std::time::Instant::now();
    job.daemon.restart();
    job.daemon.process_when(job.process.pid(), |_| true);
    let verdict = job.becomes("STALLED", &[]);
    assert!(restarted.elapsed() >= THRESHOLD * 9 / 10);
    assert!(pause(&verdict, "quietSeconds") > pause(&verdict, "calmSeconds") + THRESHOLD.as_secs_f64());
}

/// The loop is the rank's sibling, and has no shim.
fn a_process_beside_the_ranks_is_waited_for() {
    let mut job = scripted_rank(CONFIG, r#"(while :; do :; done) & echo $!; "$@"; true"#);
    job.process.send_line("");
    let sibling = job.process.read_line();
    job.stays("WAITING", &[&format!("{sibling} has computed"), "rank 0 waits"]);
    job.assert_never(&["STALLED"]);
    kill_process(Pid::from_raw(sibling.parse().unwrap()).unwrap(), Signal::KILL).unwrap();
    job.becomes("STALLED", &["rank 0 waits"]);
}

fn the_first_verdict_rests_on_a_second_of_metrics() {
    let mut job = scripted_rank("", r#"exec "$@""#);
    job.becomes("UNKNOWN", &["no process"]);
    job.process.send_line("");
    let first = job.when("a verdict", |verdict| !says(verdict, "UNKNOWN", &[]));
    assert!(number(&first["evidence"]["windowSeconds"]) >= 0.9, "{first}");
}
