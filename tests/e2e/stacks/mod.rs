//! Stacks of real processes.

mod frames;
mod kept;
mod safety;

use std::process::Command;

use libtest_mimic::Trial;

use crate::support::{Daemon, Running, Value, items, wait_for};

const JOB: &str = "stacks:1";

pub fn cases() -> Vec<Trial> {
    [frames::cases(), kept::cases(), safety::cases()].into_iter().flatten().collect()
}

/// Starts a command without the shim as a job of this user. Gives the process ID that it prints.
fn start(daemon: &Daemon, user: u32, command: &mut Command) -> (Running, u32) {
    let mut job = Running::start(command);
    let pid = job.read_line().trim().parse().unwrap();
    daemon.query(&["register", JOB, "--user", &user.to_string(), "--pid", &job.pid().to_string()]);
    (job, pid)
}

fn own_user() -> u32 {
    rustix::process::geteuid().as_raw()
}

/// The stack of a process's first thread.
fn main_stack(answer: &Value, pid: u32) -> Option<&Value> {
    items(&answer["stacks"])
        .iter()
        .find(|it| it["mainThread"] == true && items(&it["pids"]).contains(&pid.into()))
}

/// Reads stacks until that of the process's first thread is accepted.
fn stack_when(daemon: &Daemon, pid: u32, accept: impl Fn(&Value) -> bool) -> Value {
    wait_for("the stack", || {
        main_stack(&daemon.query(&["stacks", JOB]), pid).filter(|it| accept(it)).cloned()
    })
}

pub fn own_functions(stack: &Value) -> Vec<&str> {
    let own = items(&stack["frames"]).iter().filter(|frame| frame["ownCode"] == true);
    own.map(|frame| frame["function"].as_str().unwrap()).collect()
}
