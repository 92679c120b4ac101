//! More samples than the API's pace allows.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use super::reading::walk;
use crate::os::{Pid, ProcessInfo, ProcessKey, monotonic};

const CHILD: [&str; 3] = ["--ignored", "--exact", "stacks::tests::child"];

/// The test binary stands in for `gputally`, and this test for its hidden subcommand.
#[test]
#[ignore = "the other tests run this as their child process"]
fn child() {
    super::stacks_main();
}

fn reader() -> Command {
    let mut command = Command::new("/proc/self/exe");
    command.args(CHILD);
    command
}

fn reader_that_is_killed() -> Command {
    let mut command = Command::new("timeout");
    command.args(["--signal=KILL", &format!("0.0{:03}1", monotonic().0 % 200)]);
    command.arg(std::env::current_exe().unwrap()).args(CHILD);
    command
}

#[test]
fn a_wait_is_never_interrupted_even_if_the_reader_is_killed() {
    let directory = tempfile::tempdir().unwrap();
    let (source, program) = (
        concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/workloads/epoll_waiter.c"),
        directory.path().join("waiter"),
    );
    assert!(Command::new("cc").args([source, "-pthread", "-o"]).arg(&program).status().unwrap().success());
    let mut job = Command::new(program).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    BufReader::new(job.stdout.as_mut().unwrap()).read_line(&mut String::new()).unwrap();
    let process = ProcessInfo::of(Pid(job.id())).unwrap();

    let is_whole = |command| {
        walk(ProcessKey::of(&process), process.uid, command)
            .is_ok_and(|walked| matches!(&walked.threads[..], [(main, frames, _), _] if main.problem.is_none() && frames.len() > 2))
    };
    assert_eq!((0..1000).filter(|_| is_whole(reader)).count(), 1000);
    assert!((0..200).filter(|_| !is_whole(reader_that_is_killed)).count() > 0, "no reader was killed");
    drop(job.stdin.take());
    assert!(job.wait().unwrap().success());
}
