//! OpenCL programs that use their device well or badly.

use std::process::Command;

use libtest_mimic::Trial;

use super::{CONFIG, WatchedJob, says};
use crate::opencl::{POCL, on_pocl};
use crate::support::{Daemon, case, compile, measure};

pub fn cases() -> Vec<Trial> {
    vec![
        case!(a_job_that_leaves_its_device_idle_ends_as_idle, POCL),
        case!(a_command_that_uses_no_runtime_is_unknown),
        case!(an_opencl_program_is("kernels", "COMPUTING", "kernels ran"), POCL),
        case!(an_opencl_program_is("copies", "TRANSFER_BOUND", "copies"), POCL),
        case!(an_opencl_program_is("host", "HOST_BOUND", "busy on the CPU"), POCL),
        case!(an_opencl_program_is("sleep", "UNDERUSED", "slept"), POCL),
        case!(an_opencl_program_is("once", "IDLE", "under 1% busy"), POCL),
        case!(an_opencl_program_is("endless", "WAITING", "clFinish"), POCL),
        case!(an_opencl_program_is("blocked", "WAITING", "clFinish"), POCL),
    ]
}

fn a_command_that_uses_no_runtime_is_unknown() {
    let (job, finished) = measure(&Command::new("true"));
    assert!(finished.stderr.contains("UNKNOWN"), "{}", finished.stderr);
    assert!(says(&job["verdict"], "UNKNOWN", &["no process has used a runtime"]), "{job:#}");
}

fn opencl(pattern: &str) -> Command {
    let mut command = on_pocl(Command::new(compile("workloads/opencl_bound.c", &["-lOpenCL"])), "pthread");
    command.arg(pattern);
    command
}

/// The generous threshold bears the pauses of a loaded machine, which count as use.
fn a_job_that_leaves_its_device_idle_ends_as_idle() {
    let daemon = Daemon::configured("verdicts = { idle_after = 2, idle_below = 0.5 }");
    let mut job = WatchedJob::start(daemon, opencl("once"));
    let running = job.stays("IDLE", &[]);
    assert!(job.process.wait().success());
    let last = job.last_verdict();
    assert!(says(&last, "IDLE", &[]) && last["since"] == running["since"], "{last}");
}

fn an_opencl_program_is(pattern: &str, expected: &str, words: &str) {
    let job = WatchedJob::start(Daemon::configured(CONFIG), opencl(pattern));
    job.stays(expected, &[words]);
    job.assert_never(&["STALLED"]);
}
