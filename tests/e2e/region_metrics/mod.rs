//! What the daemon makes of a job's regions. Each workload keeps its own account.

mod device;
mod host;
mod limits;

use std::path::PathBuf;
use std::process::Command;

use libtest_mimic::Trial;

use crate::opencl::on_pocl;
use crate::support::{Daemon, Running, Value, compile, items, repo, wait_for};

pub fn cases() -> Vec<Trial> {
    [host::cases(), device::cases(), limits::cases()].into_iter().flatten().collect()
}

fn include() -> String {
    format!("-I{}", repo("shim/include").display())
}

fn program() -> PathBuf {
    compile("workloads/region_steps.c", &[&include(), "-lOpenCL"])
}

fn steps(script: &str) -> Command {
    let mut command = on_pocl(Command::new(program()), "pthread");
    command.args(script.split(' '));
    command
}

/// Starts the steps under a daemon, and lets them reach their first `wait`.
fn live(daemon: &Daemon, mut steps: Command) -> Running {
    let mut running = Running::start(daemon.inject(&mut steps));
    assert_eq!(running.read_line(), "waiting");
    running
}

fn job_when(daemon: &Daemon, pid: u32, accept: impl Fn(&Value) -> bool) -> Value {
    let process = daemon.process_when(pid, |_| true);
    let report = ["report", process["jobId"].as_str().unwrap()];
    wait_for("the job's regions", || Some(daemon.query(&report)).filter(&accept))
}

/// Null if the job has no such region.
fn region<'a>(job: &'a Value, name: &str) -> &'a Value {
    items(&job["regions"]).iter().find(|region| region["name"] == name).unwrap_or(&Value::Null)
}
