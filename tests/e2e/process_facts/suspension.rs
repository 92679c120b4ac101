//! The time for which a job is stopped or frozen is in none of its figures.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use libtest_mimic::Trial;
use rustix::process::{Pid, Signal};

use crate::lifetimes::{reach, steps};
use crate::support::*;

const PAUSE: Duration = Duration::from_millis(2500);
/// Twice the detection's delay on a busy machine.
const TOLERANCE: f64 = 0.8;

#[derive(Clone, Copy)]
enum By {
    Signal,
    FreezerV1,
    FreezerV2,
    SignalOverARestart,
}

pub fn cases() -> Vec<Trial> {
    use By::{FreezerV1, FreezerV2, SignalOverARestart};
    vec![
        case!(suspended_time_is_left_out(By::Signal)),
        case!(suspended_time_is_left_out(SignalOverARestart)),
        case!(suspended_time_is_left_out(FreezerV1), Need::Root, Need::File("/sys/fs/cgroup/freezer/tasks")),
        case!(suspended_time_is_left_out(FreezerV2), Need::Root),
        case!(a_job_with_one_running_process_is_not_suspended),
        case!(a_run_is_suspended_only_if_its_command_stops_too(true)),
        case!(a_run_is_suspended_only_if_its_command_stops_too(false)),
    ]
}

/// A cgroup that is thawed and removed when the test ends.
struct Freezer {
    directory: PathBuf,
    /// The file that freezes, with its values for thawed and frozen.
    switch: (&'static str, [&'static str; 2]),
}

impl Freezer {
    fn holding(pid: u32, by: By) -> Option<Self> {
        let hybrid = Path::new("/sys/fs/cgroup/unified");
        let (root, switch) = match by {
            By::FreezerV1 => (Path::new("/sys/fs/cgroup/freezer"), ("freezer.state", ["THAWED", "FROZEN"])),
            By::FreezerV2 if hybrid.exists() => (hybrid, ("cgroup.freeze", ["0", "1"])),
            By::FreezerV2 => (Path::new("/sys/fs/cgroup"), ("cgroup.freeze", ["0", "1"])),
            _ => return None,
        };
        let directory = root.join(format!("gputally-test-{pid}"));
        std::fs::create_dir(&directory).unwrap();
        std::fs::write(directory.join("cgroup.procs"), pid.to_string()).unwrap();
        Some(Self { directory, switch })
    }

    fn set(&self, frozen: bool) {
        std::fs::write(self.directory.join(self.switch.0), self.switch.1[usize::from(frozen)]).unwrap();
    }
}

impl Drop for Freezer {
    fn drop(&mut self) {
        self.set(false);
        let pids = std::fs::read_to_string(self.directory.join("cgroup.procs")).unwrap_or_default();
        pids.lines().for_each(|pid| _ = std::fs::write(self.directory.with_file_name("cgroup.procs"), pid));
        let _ = std::fs::remove_dir(&self.directory);
    }
}

fn report_when(daemon: &Daemon, id: &str, accept: impl Fn(&Value) -> bool) -> Value {
    wait_for("the report", || Some(daemon.query(&["report", id, "--timeline"])).filter(&accept))
}

fn suspended_time_is_left_out(by: By) {
    let mut daemon = Daemon::start();
    let mut rank = Running::start(&mut daemon.injected(compile_serial("workloads/suspended.c")));
    rank.read_line();
    let freezer = Freezer::holding(rank.pid(), by);
    let id = daemon.process_when(rank.pid(), |it| it["lastCall"] == "MPI_Recv")["jobId"].clone();
    let id = id.as_str().unwrap();

    freezer.as_ref().map_or_else(|| rank.pause(), |freezer| freezer.set(true));
    let began = Instant::now();
    let first = report_when(&daemon, id, |job| number(&job["suspendedSeconds"]) > 0.0);
    if matches!(by, By::SignalOverARestart) {
        daemon.stop(Signal::TERM);
        std::thread::sleep(PAUSE / 2);
        daemon.restart();
    }
    let last = report_when(&daemon, id, |job| number(&job["suspendedSeconds"]) > PAUSE.as_secs_f64());
    for path in ["/elapsedSeconds", "/host/mpiSeconds", "/regions/0/elapsedSeconds"] {
        let [first, last] = [&first, &last].map(|job| number(job.pointer(path).unwrap()));
        assert_near(path, last, first, 0.001);
    }
    freezer.as_ref().map_or_else(|| rank.signal(Signal::CONT), |freezer| freezer.set(false));
    let paused = began.elapsed().as_secs_f64();
    report_when(&daemon, id, |job| number(&job["elapsedSeconds"]) > number(&last["elapsedSeconds"]) + 0.3);
    rank.send_line("");
    let own = number(&serde_json::from_str::<Value>(&rank.read_line()).unwrap()["mpi"]) - paused;

    let job = report_when(&daemon, id, |job| job["state"] == "JOB_STATE_ENDED");
    assert_near("the suspended time", number(&job["suspendedSeconds"]), paused, TOLERANCE);
    let slices: f64 = items(&job["timeline"]).iter().map(|slice| number(&slice["host"]["mpiSeconds"])).sum();
    assert_near("the slices' time", slices, own, TOLERANCE);
    for path in [
        "/elapsedSeconds",
        "/host/mpiSeconds",
        "/mpi/spanSeconds",
        "/totals/mpi/seconds",
        "/totals/cpuCoveredSeconds",
        "/processes/0/elapsedSeconds",
        "/regions/0/elapsedSeconds",
        "/regions/0/host/mpiSeconds",
    ] {
        assert_near(path, number(job.pointer(path).unwrap_or(&Value::Null)), own, TOLERANCE);
    }
    assert!(finish(daemon.client().args(["report", id])).stdout.contains("Suspended"));
}

fn a_job_with_one_running_process_is_not_suspended() {
    let daemon = Daemon::start();
    let ranks = [(); 3].map(|()| Running::start(&mut steps(&daemon, "init recv")));
    let listed =
        ranks.each_ref().map(|rank| daemon.process_when(rank.pid(), |it| it["lastCall"] == "MPI_Recv"));
    let id = listed[0]["jobId"].as_str().unwrap();
    let runs_on = || {
        let before = number(&daemon.query(&["report", id])["elapsedSeconds"]);
        report_when(&daemon, id, |job| number(&job["elapsedSeconds"]) > before + 1.0)
    };
    ranks[..2].iter().for_each(Running::pause);
    assert_eq!(runs_on()["suspendedSeconds"], 0.0);
    ranks[2].pause();
    report_when(&daemon, id, |job| number(&job["suspendedSeconds"]) > 0.0);
    ranks[1].signal(Signal::CONT);
    runs_on();
}

/// The daemon of `run` is stopped with the job, as by Ctrl-Z or `scontrol suspend`.
fn a_run_is_suspended_only_if_its_command_stops_too(with_command: bool) {
    let folder = scratch();
    let json = folder.path().join("report.json");
    let mut command = gputally();
    command.arg("run").arg("--json").arg(&json).arg("--").arg(compile_serial("workloads/steps.c"));
    let mut run = Running::start(command.args(["init", "recv"]).stderr(std::process::Stdio::null()));
    let began = reach(&mut run, "init");
    std::thread::sleep(Duration::from_millis(500));
    let pid = Pid::from_raw(run.pid().cast_signed()).unwrap();
    let send = if with_command { rustix::process::kill_process_group } else { rustix::process::kill_process };
    send(pid, Signal::STOP).unwrap();
    let stopped = Instant::now();
    std::thread::sleep(PAUSE);
    send(pid, Signal::CONT).unwrap();
    let paused = if with_command { stopped.elapsed().as_secs_f64() } else { 0.0 };
    std::thread::sleep(Duration::from_millis(500));
    run.send_line("");
    let own = reach(&mut run, "recv") - began - paused;
    run.wait();
    let job: Value = serde_json::from_slice(&std::fs::read(json).unwrap()).unwrap();
    assert_near("the suspended time", number(&job["suspendedSeconds"]), paused, TOLERANCE);
    for seconds in [&job["elapsedSeconds"], &job["host"]["mpiSeconds"]] {
        assert_near("the time in MPI", number(seconds), own, TOLERANCE);
    }
}
