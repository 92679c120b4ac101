//! Jobs with very many regions, and the memory that jobs can make the daemon take.

use std::fs;
use std::mem::offset_of;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use gputally_abi::layout::{Extent, Header, Part};
use libtest_mimic::Trial;

use super::{full_size, size};
use crate::support::{
    Daemon, Need, Running, Value, case, compile, finish, items, number, repo, shim, wait_for,
};

const REGIONS: usize = 250;

pub fn cases() -> Vec<Trial> {
    let mut cases = vec![case!(a_crowded_jobs_regions_are_summed_exactly)];
    // Any other daemon on the machine would find these processes too, so the test must run alone.
    cases.extend(
        full_size().map(|_| case!(users_at_their_limits_keep_the_daemon_within_its_bound, Need::Root)),
    );
    cases
}

fn program() -> PathBuf {
    compile("workloads/many_regions.c", &[&format!("-I{}", repo("shim/include").display())])
}

fn start(command: &mut Command, processes: usize, mode: &str) -> Running {
    let mut job = Running::start(command.args([&processes.to_string(), &REGIONS.to_string(), mode]));
    assert_eq!(job.read_line(), "ready");
    job
}

fn children(parent: &Running) -> Vec<u32> {
    let children = fs::read_to_string(format!("/proc/{0}/task/{0}/children", parent.pid())).unwrap();
    children.split_whitespace().map(|pid| pid.parse().unwrap()).collect()
}

fn a_crowded_jobs_regions_are_summed_exactly() {
    let (daemon, processes) = (Daemon::start(), size(80, 500));
    let mut job = start(&mut daemon.injected(program()), processes, "once");
    let id = daemon.process_when(children(&job)[0], |_| true)["jobId"].as_str().unwrap().to_owned();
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

/// Starts a job of that user's. Other users cannot reach the build directory, so it runs copies.
fn start_as(daemon: &Daemon, uid: u32, processes: usize, mode: &str) -> Running {
    let [program, library] = [program(), shim()].map(|file| {
        let copy = daemon.dir().join(format!("{uid}-{}", file.file_name().unwrap().display()));
        finish(Command::new("cp").arg(file).arg(&copy)).succeeded();
        copy
    });
    let mut command = daemon.injected(program);
    start(command.env("LD_PRELOAD", library).uid(uid).gid(uid).current_dir("/"), processes, mode)
}

/// The segments of a job's processes.
fn segments(parent: &Running) -> impl Iterator<Item = PathBuf> {
    children(parent).into_iter().flat_map(|pid| {
        let mut files = fs::read_dir(format!("/proc/{pid}/fd")).unwrap().map(|file| file.unwrap().path());
        files.find(|file| fs::read_link(file).unwrap().to_string_lossy().starts_with("/memfd:"))
    })
}

/// Has a process's segment say that all its tables are in use, so that whoever reads them pays for their pages.
fn claim_everything(pid: u32) {
    let maps = fs::read_to_string(format!("/proc/{pid}/maps")).unwrap();
    let mapping = maps.lines().rfind(|line| line.contains("/memfd:") && line.contains(" 00000000 ")).unwrap();
    let header = u64::from_str_radix(mapping.split_once('-').unwrap().0, 16).unwrap();
    let memory = fs::File::options().write(true).open(format!("/proc/{pid}/mem")).unwrap();
    for part in [Part::Slots, Part::Devices, Part::Regions, Part::RegionSets, Part::SetWork] {
        let count =
            offset_of!(Header, parts) + part as usize * size_of::<Extent>() + offset_of!(Extent, claimed);
        memory.write_all_at(&u64::from(u32::MAX).to_ne_bytes(), header + count as u64).unwrap();
    }
}

fn users_at_their_limits_keep_the_daemon_within_its_bound() {
    let daemon = Daemon::start();
    let await_notice = |uid: u32| {
        wait_for("the notice of the processes that were left out", || {
            let is_told = |job: &&Value| job["unseen"].to_string().contains("share of the daemon's memory");
            let jobs = daemon.query(&["jobs"]);
            items(&jobs["jobs"]).iter().filter(is_told).any(|job| job["uid"] == uid).then_some(())
        });
    };
    let mut jobs = vec![start_as(&daemon, 64_001, 2000, "open")];
    await_notice(64_001);
    let liar = start_as(&daemon, 64_002, 800, "once");
    let allocated = || segments(&liar).map(|file| fs::metadata(file).unwrap().blocks() * 512).sum::<u64>();
    daemon.process_when(children(&liar)[0], |_| true);
    let before = allocated();
    children(&liar).into_iter().for_each(claim_everything);
    await_notice(64_002);
    for uid in 64_003..64_013 {
        jobs.push(start_as(&daemon, uid, 500, "open"));
        await_notice(uid);
    }
    // The peak comes with a checkpoint, of which there is one every 30 s.
    std::thread::sleep(std::time::Duration::from_secs(65));
    let status = fs::read_to_string(format!("/proc/{}/status", daemon.process.pid())).unwrap();
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.split_whitespace().next());
    let (peak_mib, in_segments_mib) =
        (peak.unwrap().parse::<u64>().unwrap() >> 10, (allocated() - before) >> 20);
    println!("the daemon's peak: {peak_mib} MiB, and {in_segments_mib} MiB that it allocated in segments");
    assert!(in_segments_mib > 0, "the false claims were never read");
    assert!(peak_mib + in_segments_mib <= 1024);
}
