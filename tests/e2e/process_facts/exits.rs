//! Exit statuses, and the order of deaths.

use std::process::Command;

use libtest_mimic::Trial;
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions};

use crate::lifetimes::{has_ended, reach, steps};
use crate::support::*;

/// The first kernel that gives a pidfd for a peer that has been reaped.
const KEEPS_STATUSES: Need = Need::Kernel(6, 16);

pub fn cases() -> Vec<Trial> {
    vec![
        case!(a_zombie_gives_its_status_and_a_killed_rank_its_call),
        case!(a_process_that_came_and_went_unseen_has_its_status, KEEPS_STATUSES),
        case!(a_daemon_that_may_not_trace_waits_for_the_reaping, KEEPS_STATUSES, Need::Root),
        case!(run_has_its_commands_status_without_pidfds, Need::Program("strace")),
        case!(deaths_that_are_seen_at_once_keep_their_order),
    ]
}

fn waiting_rank(daemon: &Daemon) -> Running {
    let mut rank = Running::start(&mut steps(daemon, "init recv"));
    reach(&mut rank, "init");
    daemon.process_when(rank.pid(), |process| process["lastCall"] == "MPI_Recv");
    rank
}

fn a_zombie_gives_its_status_and_a_killed_rank_its_call() {
    let daemon = Daemon::start();
    let rank = waiting_rank(&daemon);
    rank.signal(Signal::USR1);
    let process = daemon.process_when(rank.pid(), has_ended);
    assert_eq!(
        process["exit"],
        serde_json::json!({"signal": Signal::USR1.as_raw(), "description": "SIGUSR1"})
    );
    let report = finish(daemon.client().args(["report", process["jobId"].as_str().unwrap()])).stdout;
    assert!(report.contains("SIGUSR1") && report.contains("LAST CALL"), "{report}");
    assert!(finish(daemon.client().args(["ps", "--all"])).stdout.contains("SIGUSR1"));
}

fn a_process_that_came_and_went_unseen_has_its_status() {
    let daemon = Daemon::start();
    daemon.pause();
    // The workload exits with 2 at a step that it does not know.
    let ended =
        [("init kill", "SIGKILL"), ("init fail", "exit 2"), ("init", "exit 0")].map(|(script, status)| {
            let mut process = Running::start(&mut steps(&daemon, script));
            process.wait();
            (process.pid(), status)
        });
    daemon.process.signal(Signal::CONT);
    for (pid, status) in ended {
        assert_eq!(daemon.process_when(pid, has_ended)["exit"]["description"], status);
    }
}

/// To such a daemon `/proc` shows every zombie's status as zero.
fn a_daemon_that_may_not_trace_waits_for_the_reaping() {
    let mut daemon = Daemon::start();
    daemon.stop(Signal::TERM);
    let mut limited = Command::new("setpriv");
    limited.args(["--bounding-set", "-sys_ptrace", env!("CARGO_BIN_EXE_gputally"), "daemon", "--config"]);
    daemon.process = Running::start(limited.arg(daemon.config_file()).arg("--runtime-dir").arg(daemon.dir()));
    wait_for("the daemon", || finish(daemon.client().arg("jobs")).status.success().then_some(()));
    let mut rank = waiting_rank(&daemon);
    rank.signal(Signal::TERM);
    assert!(daemon.process_when(rank.pid(), has_ended)["exit"].is_null());
    rank.wait();
    daemon.process_when(rank.pid(), |process| process["exit"]["description"] == "SIGTERM");
}

fn run_has_its_commands_status_without_pidfds() {
    let mut old_kernel = Command::new("strace");
    old_kernel.args(["-f", "-o", "/dev/null", "-e", "inject=pidfd_open,ioctl:error=ENOSYS"]);
    old_kernel.arg(env!("CARGO_BIN_EXE_gputally")).env("GPUTALLY_RUNTIME_DIR", "/nonexistent");
    old_kernel.envs(gputally().get_envs().filter_map(|(name, value)| Some((name, value?))));
    let (job, _) =
        measure_with(old_kernel, Command::new(compile_serial("workloads/steps.c")).args(["init", "fail"]));
    assert_eq!(job["processes"][0]["exit"]["code"], 2);
}

fn deaths_that_are_seen_at_once_keep_their_order() {
    let daemon = Daemon::start();
    let ranks = [(); 5].map(|()| waiting_rank(&daemon));
    daemon.pause();
    let order = [3, 0, 4, 2, 1].map(|index| &ranks[index]);
    for rank in order {
        rank.signal(Signal::KILL);
        let pid = Pid::from_raw(rank.pid().cast_signed()).unwrap();
        rustix::process::waitid(WaitId::Pid(pid), WaitIdOptions::EXITED | WaitIdOptions::NOWAIT).unwrap();
    }
    // After a long pause the daemon cannot take the time of its reading for that of a death.
    std::thread::sleep(std::time::Duration::from_millis(600));
    daemon.process.signal(Signal::CONT);
    let end =
        |rank: &Running| daemon.process_when(rank.pid(), has_ended)["endTime"].as_str().unwrap().to_owned();
    let ends = order.map(end);
    assert!(ends.is_sorted_by(|one, next| one < next), "{ends:?}");
}
