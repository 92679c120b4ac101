//! CPU time and run-queue wait, against a workload's own account.

use std::process::Command;

use libtest_mimic::Trial;
use rustix::process::Signal;

use crate::support::*;

const SCHEDSTAT: Need = Need::File("/proc/self/schedstat");

pub fn cases() -> Vec<Trial> {
    vec![
        case!(cpu_use_is_the_workloads_own("crowded"), SCHEDSTAT),
        case!(cpu_use_is_the_workloads_own("brief"), SCHEDSTAT),
        case!(cpu_use_is_the_workloads_own("measured"), SCHEDSTAT),
        case!(a_short_run_has_its_cpu_use_from_init_on, SCHEDSTAT),
    ]
}

fn covered(process: &Value) -> f64 {
    process["totals"]["cpuCoveredSeconds"].as_f64().unwrap_or(0.0)
}

fn cpu_use_is_the_workloads_own(pattern: &str) {
    let mut daemon = Daemon::start();
    let mut rank = Running::start(daemon.injected(compile_serial("workloads/cpu_use.c")).arg(pattern));
    let pid = rank.pid();
    daemon.process_when(pid, |process| covered(process) > 0.0);
    rank.send_line("");
    let own: Value = serde_json::from_str(&rank.read_line()).unwrap();
    // The second sample from now is of the finished work, even if the first was under way.
    let next_sample = |daemon: &Daemon| {
        let before = covered(&daemon.process_when(pid, |_| true));
        daemon.process_when(pid, |process| covered(process) > before)
    };
    next_sample(&daemon);
    let check = |process: Value| {
        let [cpu, queued] = ["cpuSeconds", "runQueueSeconds"].map(|name| number(&process["totals"][name]));
        assert_near("CPU time", cpu, number(&own["cpu"]), 0.06);
        if pattern == "crowded" {
            assert_near("run-queue wait", queued, number(&own["queued"]), 0.2 * number(&own["queued"]));
        }
    };
    check(next_sample(&daemon));
    daemon.stop(Signal::TERM);
    daemon.restart();
    check(next_sample(&daemon));
}

fn a_short_run_has_its_cpu_use_from_init_on() {
    let (job, finished) = measure(Command::new(compile_serial("workloads/cpu_use.c")).arg("second"));
    let [covered, cpu, queued] =
        ["cpuCoveredSeconds", "cpuSeconds", "runQueueSeconds"].map(|name| number(&job["totals"][name]));
    let elapsed = number(&job["elapsedSeconds"]);
    assert!(covered > 0.3 * elapsed && covered < elapsed + 0.2, "{covered} of {elapsed}");
    assert!(cpu <= number(&finished.accounts()[0]["cpu"]) + 0.05, "{cpu}");
    assert_near("a busy thread's time", cpu + queued, covered, 0.25 * covered);
    assert!(finished.stderr.contains("CPU WAIT"), "{}", finished.stderr);
}
