//! Where OpenMP cannot be measured, the report says why, and other tools still run.

use libtest_mimic::Trial;

use super::*;
use crate::lifetimes::{has_ended, reach, steps};
use crate::scripted::unseen;

pub fn cases() -> Vec<Trial> {
    let clang = need_clang();
    vec![
        case!(libgomp_is_reported_with_its_fix),
        case!(libgomp_is_noticed_from_outside),
        case!(a_libgomp_process_keeps_its_job_running_and_changes_no_figure),
        case!(libgomp_that_starts_no_worker_is_passed_over),
        case!(libgomp_is_reported_in_a_rank, Mpi::Mpich.need()),
        case!(another_tool_wins("OMP_TOOL_LIBRARIES"), clang),
        case!(another_tool_wins("LD_PRELOAD"), clang),
        case!(a_tool_in_the_program_wins, clang),
        case!(a_tool_in_a_private_library_wins, clang, Need::Tool("venv/bin/python")),
        case!(disabling_tools_is_obeyed, clang),
        case!(regions_after_a_hard_pause_are_reported, clang),
        case!(an_ordinary_exit_is_no_pause, clang),
        case!(a_runtime_without_the_events_is_reported, clang),
    ]
}

#[track_caller]
fn assert_unmeasured(command: &Command, reason: &[&str]) -> Finished {
    let (job, finished) = measure(command);
    assert_says(&job, reason);
    assert_eq!(unseen(&job), ["ADAPTER"]);
    assert!(job["efficiency"]["openmpParallel"].is_null(), "{job:#}");
    finished
}

fn libgomp_is_reported_with_its_fix() {
    let command = scenario(&compile("workloads/openmp_teams.c", &["-fopenmp"]), "brief");
    assert_unmeasured(
        &command,
        &["OpenMP was not measured in 1 process", "libgomp", "libomp.so.5 to LD_PRELOAD"],
    );
}

/// Starts a program that waits inside libgomp. Gives it with its job's ID, once that job is listed as running.
fn start_with_libgomp(daemon: &Daemon) -> (Running, String) {
    let mut command = scenario(&compile("workloads/openmp_teams.c", &["-fopenmp"]), "live");
    let running = Running::start(daemon.inject(&mut command));
    let id = format!("run:{}", daemon.process.pid());
    let job = wait_for("the job", || {
        items(&daemon.query(&["jobs"])["jobs"]).iter().find(|job| job["id"] == id).cloned()
    });
    assert_says(&job, &["OpenMP was not measured in 1 process", "libgomp"]);
    (running, id)
}

fn libgomp_is_noticed_from_outside() {
    let mut daemon = Daemon::start();
    let (mut running, id) = start_with_libgomp(&daemon);
    daemon.stop(rustix::process::Signal::TERM);
    daemon.restart();
    let state = || daemon.query(&["report", &id])["state"].clone();
    assert_eq!(state(), "JOB_STATE_RUNNING");
    assert!(running.wait().success());
    wait_for("the job's end", || (state() == "JOB_STATE_ENDED").then_some(()));
}

fn a_libgomp_process_keeps_its_job_running_and_changes_no_figure() {
    let daemon = Daemon::start();
    let (mut bystander, id) = start_with_libgomp(&daemon);
    let before = daemon.query(&["report", &id]);
    let mut measured = Running::start(&mut steps(&daemon, "barrier recv"));
    reach(&mut measured, "barrier");
    daemon.process_when(measured.pid(), |_| true);
    measured.signal(rustix::process::Signal::ABORT);
    daemon.process_when(measured.pid(), has_ended);
    let during = daemon.query(&["report", &id]);
    assert_eq!([&during["state"], &during["verdict"]["kind"]], ["JOB_STATE_RUNNING", "VERDICT_KIND_UNKNOWN"]);
    assert!(during["command"].as_str().unwrap().ends_with("barrier recv"), "{during:#}");

    assert!(bystander.wait().success());
    let after = wait_for("the job's end", || {
        Some(daemon.query(&["report", &id])).filter(|job| job["state"] == "JOB_STATE_ENDED")
    });
    assert_eq!(after["verdict"]["kind"], "VERDICT_KIND_FAILED", "{after:#}");
    assert_eq!(after["startTime"].as_str().unwrap(), before["startTime"]);
    for field in ["elapsedSeconds", "host", "efficiency"] {
        assert_eq!(after[field], during[field], "{field}");
    }
}

fn libgomp_that_starts_no_worker_is_passed_over() {
    let (job, _) = measure(Command::new("true").env("LD_PRELOAD", "libgomp.so.1"));
    assert_eq!(unseen(&job), ["NO_RUNTIME"]);
}

fn libgomp_is_reported_in_a_rank() {
    let mut command =
        Mpi::Mpich.launch(2, Mpi::Mpich.compile("workloads/openmp_teams.c", &["-fopenmp", "-DWITH_MPI"]));
    command.arg("late");
    assert_unmeasured(&passive(command), &["OpenMP was not measured in 2 processes", "libgomp"]);
}

fn another_tool_wins(variable: &str) {
    let tool = clang("openmp_tool", &["-shared", "-fPIC"]);
    let finished =
        assert_unmeasured(teams("brief").env(variable, tool), &["OpenMP was left to another tool"]);
    assert_eq!(finished.stdout.matches("the other tool runs").count(), 1);
}

fn a_tool_in_the_program_wins() {
    let tool = repo("tests/workloads/openmp_tool.c");
    let program = clang("openmp_teams", &["-fopenmp", tool.to_str().unwrap()]);
    let finished = assert_unmeasured(&scenario(&program, "brief"), &["OpenMP was left to another tool"]);
    assert!(finished.stdout.contains("the other tool runs"));
}

fn a_tool_in_a_private_library_wins() {
    let tool = repo("tests/workloads/openmp_tool.c");
    let library = clang("openmp_teams", &["-fopenmp", "-shared", "-fPIC", tool.to_str().unwrap()]);
    let script = "import ctypes, sys; ctypes.CDLL(sys.argv[1]).main(1, (ctypes.c_char_p * 1)(b'brief'))";
    let mut command = Command::new(tools("venv/bin/python"));
    let finished = assert_unmeasured(command.args(["-c", script]).arg(library), &["left to another tool"]);
    assert!(finished.stdout.contains("the other tool runs"));
}

fn disabling_tools_is_obeyed() {
    assert_unmeasured(teams("brief").env("OMP_TOOL", "disabled"), &["OMP_TOOL is disabled"]);
}

fn regions_after_a_hard_pause_are_reported() {
    assert_says(&measure(&teams("resume")).0, &["omp_pause_resource"]);
}

/// A runtime that is preloaded first also ends first.
fn an_ordinary_exit_is_no_pause() {
    let program = compile("workloads/openmp_teams.c", &["-fopenmp"]);
    let script = "LD_PRELOAD=libomp.so.5:$LD_PRELOAD exec \"$0\" helper";
    let (job, _) = measure(Command::new("sh").args(["-c", script]).arg(program));
    assert_eq!(unseen(&job), [""; 0]);
}

fn a_runtime_without_the_events_is_reported() {
    let mut command = Command::new(clang("openmp_runtime", &[]));
    assert_unmeasured(command.args(["none", "sm_90"]), &["does not report regions"]);
}
