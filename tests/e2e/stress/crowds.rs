//! Jobs with very many regions.

use std::fs;

use libtest_mimic::Trial;

use super::{full_size, size};
use crate::support::{Daemon, Running, Value, case, compile, items, number, repo, wait_for};

const REGIONS: usize = 250;

pub fn cases() -> Vec<Trial> {
    let mut cases = vec![case!(a_crowded_jobs_regions_are_summed_exactly)];
    // Any other daemon on the machine would find these processes too, so the test must run alone.
    cases.extend(full_size().map(|_| case!(a_user_gets_only_a_share_of_the_daemons_memory)));
    cases
}

fn start(daemon: &Daemon, processes: usize, mode: &str) -> Running {
    let include = format!("-I{}", repo("shim/include").display());
    let mut command = daemon.injected(compile("workloads/many_regions.c", &[&include]));
    let mut job = Running::start(command.args([&processes.to_string(), &REGIONS.to_string(), mode]));
    assert_eq!(job.read_line(), "ready");
    job
}

fn job_of(daemon: &Daemon, parent: &Running) -> String {
    let children = fs::read_to_string(format!("/proc/{0}/task/{0}/children", parent.pid())).unwrap();
    let first = children.split(' ').next().unwrap().parse().unwrap();
    daemon.process_when(first, |_| true)["jobId"].as_str().unwrap().to_owned()
}

fn a_crowded_jobs_regions_are_summed_exactly() {
    let (daemon, processes) = (Daemon::start(), size(80, 500));
    let mut job = start(&daemon, processes, "once");
    let id = job_of(&daemon, &job);
    let is_exact = |report: &Value| {
        let has_all = |region: &Value| {
            ["entries", "processCount"].map(|it| number(&region[it])) == [processes as f64; 2]
        };
        items(&report["regions"]).iter().filter(|region| has_all(region)).count() == REGIONS
    };
    wait_for("exact sums, with rows for the open region alone", || {
        let report = Some(daemon.query(&["report", &id])).filter(is_exact)?;
        let rows = |region: &Value| items(&region["processes"]).len();
        let expected = |region: &Value| if region["name"] == "phase 0" { processes } else { 0 };
        items(&report["regions"]).iter().all(|region| rows(region) == expected(region)).then_some(())
    });
    job.wait();
    let report = wait_for("the job's end", || {
        Some(daemon.query(&["report", &id])).filter(|report| report["state"] == "JOB_STATE_ENDED")
    });
    assert!(is_exact(&report), "{:#}", report["regions"][0]);
}

fn a_user_gets_only_a_share_of_the_daemons_memory() {
    let daemon = Daemon::start();
    let job = start(&daemon, 3000, "open");
    let id = job_of(&daemon, &job);
    wait_for("the notice of the processes that were left out", || {
        let jobs = daemon.query(&["jobs"]);
        let job = items(&jobs["jobs"]).iter().find(|job| job["id"] == *id)?;
        job["unseen"].to_string().contains("share of the daemon's memory").then_some(())
    });
    // The peak comes with a checkpoint, of which there is one every 30 s.
    std::thread::sleep(std::time::Duration::from_secs(40));
    let status = fs::read_to_string(format!("/proc/{}/status", daemon.process.pid())).unwrap();
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.split_whitespace().next());
    let peak_mib = peak.unwrap().parse::<usize>().unwrap() >> 10;
    println!("the daemon's peak: {peak_mib} MiB");
    assert!(peak_mib <= 1024 - 256, "the other users' share must still fit in 1 GiB");
}
