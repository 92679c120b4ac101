//! More short processes at once than a socket's queue holds.

use std::process::Command;

use libtest_mimic::Trial;
use rustix::process::Signal;

use crate::scripted::unseen;
use crate::support::*;

/// Several times what a queue holds.
const BURST: u32 = 1500;

pub fn cases() -> Vec<Trial> {
    vec![
        case!(run_counts_them_all),
        case!(a_stopped_run_does_not_hold_them_up_and_says_so),
        case!(a_stopped_daemon_says_so_and_counts_another_users, Need::Root, Need::Program("setpriv")),
    ]
}

fn burst(count: u32) -> Command {
    let mut command = Command::new(compile_serial("workloads/burst.c"));
    command.arg(count.to_string());
    command
}

fn run_counts_them_all() {
    let (job, _) = measure(&burst(BURST));
    assert_eq!([&job["processCount"], &job["host"]["mpiCalls"]].map(number), [f64::from(BURST); 2]);
    assert_eq!(unseen(&job), [""; 0]);
}

fn a_stopped_run_does_not_hold_them_up_and_says_so() {
    let json = tempfile::NamedTempFile::new().unwrap();
    let mut command = gputally();
    command.arg("run").arg("--json").arg(json.path()).args([
        "--",
        "sh",
        "-c",
        "echo started; exec \"$0\" 300",
    ]);
    let mut run = Running::start(command.arg(burst(0).get_program()).stderr(std::process::Stdio::null()));
    assert_eq!(run.read_line(), "started");
    run.pause();
    run.send_line("");
    assert_eq!(run.read_line(), "over");
    run.signal(Signal::CONT);
    assert!(run.wait().success());
    let job: Value = serde_json::from_slice(&std::fs::read(json.path()).unwrap()).unwrap();
    assert_eq!(unseen(&job), ["MISSED_PROCESSES"]);
}

fn a_stopped_daemon_says_so_and_counts_another_users() {
    let daemon = Daemon::start();
    let stub = compile("workloads/stub_mpi.c", &["-shared", "-fPIC", "-Wl,-soname,stub_mpi"]);
    let program = compile("workloads/burst.c", &[stub.to_str().unwrap(), "-Wl,-rpath,$ORIGIN"]);
    finish(Command::new("install").args([program, stub, shim()]).arg(daemon.dir())).succeeded();
    daemon.pause();
    for (user, count) in [(61_001, 300), (61_002, 100)] {
        let mut command = daemon.injected("setpriv");
        command.arg(format!("--reuid={user}")).arg(daemon.dir().join("burst")).arg(count.to_string());
        finish(command.env("LD_PRELOAD", daemon.dir().join("libgputally.so"))).succeeded();
    }
    daemon.process.signal(Signal::CONT);

    let job_when = |user: u32, accept: &dyn Fn(&Value) -> bool| {
        wait_for("the user's job", || {
            let all = daemon.query(&["jobs", "--all"]);
            items(&all["jobs"]).iter().find(|job| job["uid"] == user && accept(job)).cloned()
        })
    };
    job_when(61_001, &|job| unseen(job) == ["MISSED_PROCESSES"]);
    assert_eq!(unseen(&job_when(61_002, &|job| job["processCount"] == "100")), [""; 0]);
}
