//! The node's GPU start-up lock, between real processes.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use libtest_mimic::Trial;
use rustix::process::Signal;

use crate::support::*;

const VARIABLE: &str = "GPUTALLY_STARTUP_LOCK";
const PYTHON: Need = Need::Tool("venv/bin/python");

pub fn cases() -> Vec<Trial> {
    let (setpriv, unshare) = (Need::Program("setpriv"), Need::Program("unshare"));
    vec![
        case!(killing_the_holder_lets_the_next_process_in_at_once),
        case!(a_forked_child_neither_holds_nor_frees_it),
        case!(unlocking_and_exec_free_it),
        case!(it_belongs_to_a_thread_and_nests),
        case!(unlocking_leaves_a_reused_descriptor_alone),
        case!(a_refusal_gives_its_cause),
        case!(another_user_waits_for_the_same_lock, Need::Root, setpriv),
        case!(runs_share_it_without_a_daemon, Need::Root, unshare),
        case!(a_run_shares_the_daemons_lock_and_reports_its_wait),
        case!(python_takes_it, PYTHON),
        case!(python_can_be_interrupted, PYTHON),
        case!(fortran_takes_it, Need::Program("gfortran")),
    ]
}

fn program() -> PathBuf {
    let library = compile("workloads/stub_mpi.c", &["-shared", "-fPIC"]).display().to_string();
    compile("workloads/startup_lock.c", &[&format!("-I{}", repo("shim/include").display()), &library])
}

#[track_caller]
fn ask(process: &mut Running, line: &str) -> String {
    process.send_line(line);
    process.read_line()
}

#[track_caller]
fn holder(command: &mut Command) -> Running {
    let mut process = Running::start(command);
    assert_eq!(ask(&mut process, "lock 0"), "held");
    process
}

/// A daemon, a process that holds its lock, and one that does not.
fn contest() -> (Daemon, Running, Running) {
    let daemon = Daemon::start();
    let first = holder(&mut daemon.injected(program()));
    let mut second = Running::start(&mut daemon.injected(program()));
    assert_eq!(ask(&mut second, "lock 0.02"), "ETIMEDOUT");
    (daemon, first, second)
}

fn kill(process: &mut Running) {
    process.signal(Signal::KILL);
    process.wait();
}

fn when_waiting(daemon: &Daemon, process: &Running) -> Value {
    daemon.process_when(process.pid(), |found| found["threads"][0]["state"] == "THREAD_STATE_STARTUP_LOCK")
}

fn killing_the_holder_lets_the_next_process_in_at_once() {
    let (daemon, mut first, mut second) = contest();
    // A single try finds it free, with no daemon at work to notice the death.
    daemon.pause();
    kill(&mut first);
    assert_eq!(ask(&mut second, "lock 0"), "held");
    daemon.process.signal(Signal::CONT);

    let mut third = Running::start(&mut daemon.injected(program()));
    third.send_line("lock 100");
    assert_eq!(when_waiting(&daemon, &third)["threads"][0]["call"], "gputally_startup_lock");
    kill(&mut second);
    assert_eq!(third.read_line(), "held");
}

fn a_forked_child_neither_holds_nor_frees_it() {
    let (_daemon, mut first, mut second) = contest();
    assert_eq!(ask(&mut first, "fork"), "ETIMEDOUT");
    assert_eq!(ask(&mut second, "lock 0"), "ETIMEDOUT");
    kill(&mut first);
    assert_eq!(ask(&mut second, "lock 0"), "held");
}

fn unlocking_and_exec_free_it() {
    let (_daemon, mut first, mut second) = contest();
    // This child runs no fork handlers, so it keeps the file open.
    ask(&mut first, "clone");
    ask(&mut first, "unlock");
    assert_eq!(ask(&mut second, "lock 0"), "held");
    ask(&mut second, "exec");
    assert_eq!(ask(&mut first, "lock 0"), "held");
}

fn it_belongs_to_a_thread_and_nests() {
    let (_daemon, mut first, mut second) = contest();
    assert_eq!(ask(&mut first, "lock 0"), "held");
    ask(&mut first, "unlock");
    assert_eq!(ask(&mut first, "thread"), "ETIMEDOUT");
    ask(&mut second, "unlock");
    assert_eq!(ask(&mut second, "lock 0"), "ETIMEDOUT");
    ask(&mut first, "unlock");
    assert_eq!(ask(&mut first, "thread"), "held");
    assert_eq!(ask(&mut second, "lock 0"), "held");
}

fn unlocking_leaves_a_reused_descriptor_alone() {
    let (_daemon, mut first, _) = contest();
    assert_eq!(ask(&mut first, "reuse"), "done");
    assert_eq!(ask(&mut first, "lock 0"), "held");
}

fn a_refusal_gives_its_cause() {
    let mut alone = Running::start(&mut Command::new(program()));
    assert_eq!([ask(&mut alone, "lock 100"), ask(&mut alone, "unlock")], ["ENOSYS", "done"]);

    let directory = scratch();
    let mut command = Command::new(program());
    command
        .env("LD_PRELOAD", shim())
        .env("GPUTALLY_LEVEL", "off")
        .env(VARIABLE, directory.path().join("a/lock"));
    let mut process = Running::start(&mut command);
    let answers = ["lock -1", "lock nan", "lock inf"].map(|line| ask(&mut process, line));
    assert_eq!(answers, ["EINVAL", "EINVAL", "ENOENT"]);
    // The lock works at any level, and a file made under a strict umask is still everyone's.
    std::fs::create_dir(directory.path().join("a")).unwrap();
    assert_eq!(ask(&mut process, "lock inf"), "held");
    assert_eq!(directory.path().join("a/lock").metadata().unwrap().permissions().mode() & 0o777, 0o444);
}

fn another_user_waits_for_the_same_lock() {
    let (daemon, mut first, _) = contest();
    // The build's own directories may be closed to that user.
    let directory = scratch();
    let copy = |file: &Path| {
        let copy = directory.path().join(file.file_name().unwrap());
        finish(Command::new("install").arg(file).arg(&copy)).succeeded();
        copy
    };
    let include = format!("-I{}", repo("shim/include").display());
    let program = compile("workloads/startup_lock.c", &[&include, "-DWITHOUT_MPI"]);
    let mut command = daemon.injected("setpriv");
    command.args(["--reuid=65534", "--regid=65534", "--clear-groups"]).arg(copy(&program));
    let mut other = Running::start(command.env("LD_PRELOAD", copy(&shim())));
    assert_eq!(ask(&mut other, "lock 0"), "ETIMEDOUT");
    ask(&mut first, "unlock");
    assert_eq!([ask(&mut other, "lock 0"), ask(&mut first, "lock 0")], ["held", "ETIMEDOUT"]);
}

fn runs_share_it_without_a_daemon() {
    let script = r#"mount -t tmpfs none /dev/shm && { echo lock 0; read -r _ <"$2"; } | "$0" run -- "$1" | {
        head -n 1; echo lock 0 | "$0" run -- "$1"; ls /dev/shm; echo >"$2"; }"#;
    let directory = scratch();
    let fifo = directory.path().join("fifo");
    finish(Command::new("mkfifo").arg(&fifo)).succeeded();
    let (mut command, binary) = (Command::new("unshare"), gputally());
    command.envs(binary.get_envs().filter_map(|(name, value)| Some((name, value?))));
    command.args(["-m", "sh", "-c", script]).arg(binary.get_program()).arg(program()).arg(fifo);
    assert_eq!(finish(&mut command).succeeded().stdout, "held\nETIMEDOUT\ngputally-startup.lock\n");
}

fn a_run_shares_the_daemons_lock_and_reports_its_wait() {
    let (daemon, _first, _) = contest();
    let mut command = Command::new("sh");
    // A rank's span starts afresh at MPI_Init, but its wait before that still shows.
    command.args(["-c", r#"printf 'lock 0.3\ninit\nlock 0.2\nwaited\n' | "$0""#]).arg(program());
    let (job, finished) = measure_with(daemon.client(), &command);
    let (answers, waited) = finished.stdout.trim().rsplit_once('\n').unwrap();
    assert_eq!(answers, "ETIMEDOUT\ndone\nETIMEDOUT");
    for totals in [&job["totals"], &job["processes"][0]["totals"]] {
        let seconds = number(&totals["startupLock"]["seconds"]);
        assert!((0.495..waited.parse::<f64>().unwrap() + 0.005).contains(&seconds), "{waited}: {totals}");
        assert_eq!(number(&totals["startupLock"]["calls"]), 2.0);
    }
    assert!(number(&job["host"]["gpuRuntimeSeconds"]) > 0.195, "{job:#}");
    assert!(items(&job["processes"][0]["runtimes"]).len() == 1, "{job:#}");
    assert!(finished.stderr.contains("waiting for the GPU start-up lock"), "{}", finished.stderr);
}

fn python() -> Command {
    let mut command = Command::new(tools("venv/bin/python"));
    command.arg("-B").arg(repo("tests/workloads/startup_lock.py")).env("PYTHONPATH", repo("shim/python"));
    command
}

fn python_takes_it() {
    let alone = finish(&mut python()).succeeded();
    assert_eq!((&*alone.stdout, &*alone.stderr), ("False False False False\n", ""));

    let directory = scratch();
    let (job, finished) = measure(python().env(VARIABLE, directory.path().join("lock")));
    assert_eq!(finished.stdout, "True True False True\n");
    assert_eq!(number(&job["totals"]["startupLock"]["calls"]), 4.0);

    let (_, finished) = measure(python().env(VARIABLE, directory.path().join("no/lock")));
    assert!(finished.stdout.starts_with("False") && finished.stderr.contains("No such file"), "{finished:?}");
}

fn python_can_be_interrupted() {
    let (daemon, _first, _) = contest();
    let mut process = Running::start(daemon.inject(python().arg("wait")));
    when_waiting(&daemon, &process);
    process.signal(Signal::INT);
    assert_eq!(process.read_line(), "interrupted");
    daemon.process_when(process.pid(), |found| found["threads"][0]["state"] == "THREAD_STATE_USEFUL");
}

fn fortran_takes_it() {
    let directory = scratch();
    let mut build = Command::new("gfortran");
    build.args([repo("shim/fortran/gputally.f90"), repo("tests/workloads/startup_lock.f90")]);
    finish(build.current_dir(&directory)).succeeded();
    let mut command = Command::new(directory.path().join("a.out"));
    assert_eq!(finish(command.env(VARIABLE, directory.path().join("lock"))).succeeded().stdout, "FF\n");
    assert_eq!(measure(&command).1.stdout, "TF\n");
}
