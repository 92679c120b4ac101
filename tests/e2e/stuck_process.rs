//! A process that is stuck in the kernel, so that reads of its files in `/proc` block.

use libtest_mimic::Trial;

use crate::lifetimes::{has_ended, steps};
use crate::support::{Daemon, Need, Running, case, compile_serial, wait_for};

pub fn cases() -> Vec<Trial> {
    vec![case!(
        a_rank_that_is_stuck_in_exec_costs_only_its_own_readings,
        Need::Root,
        Need::File("/dev/fuse"),
        Need::Program("unshare")
    )]
}

fn a_rank_that_is_stuck_in_exec_costs_only_its_own_readings() {
    let daemon = Daemon::configured("verdicts.stall_after = 2\njobs.survey_every = '100ms'");
    let file = tempfile::NamedTempFile::new().unwrap();
    let mut command = daemon.injected("unshare");
    let mut rank =
        Running::start(command.arg("--mount").arg(compile_serial("workloads/stuck_exec.c")).arg(file.path()));
    assert_eq!(rank.read_line(), "init");
    let job = daemon.process_when(rank.pid(), |_| true)["jobId"].as_str().unwrap().to_owned();
    rank.send_line("");
    assert_eq!(rank.read_line(), "stuck");

    // The judge reads the files of a rank that makes no progress, and says so when it cannot.
    wait_for("the verdict's evidence", || {
        daemon.query(&["report", &job])["verdict"]
            .to_string()
            .contains("is stuck in the kernel")
            .then_some(())
    });
    let mut other = Running::start(&mut steps(&daemon, "init barrier finalize"));
    assert!(other.wait().success());
    assert_eq!(daemon.process_when(other.pid(), has_ended)["state"], "PROCESS_STATE_EXITED");
    assert!(!has_ended(&daemon.process_when(rank.pid(), |_| true)));
}
