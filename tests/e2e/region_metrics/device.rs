//! Device work in regions, on PoCL.

use std::process::Command;

use libtest_mimic::Trial;
use rustix::process::Signal;

use super::{job_when, live, program, region, steps};
use crate::opencl::{POCL, on_pocl, only};
use crate::support::{Daemon, Value, assert_near, case, measure, number};

pub fn cases() -> Vec<Trial> {
    vec![
        case!(each_region_has_the_work_that_was_launched_in_it, POCL),
        case!(processes_work_on_one_device_is_united, POCL),
        case!(intervals_past_a_rounds_allowance_are_estimated, POCL),
        case!(work_that_runs_after_its_region_is_still_the_regions, POCL),
        case!(work_in_flight_at_a_kill_is_unknown, POCL),
        case!(lost_intervals_leave_a_regions_times_estimated, POCL),
    ]
}

fn device<'a>(job: &'a Value, name: &str) -> &'a Value {
    &region(job, name)["devices"][0]
}

fn each_region_has_the_work_that_was_launched_in_it() {
    let (job, finished) = measure(&steps(
        "launch 1 write 1 finish account +outer +left launch 2 write 20 finish account \
         +right launch 4 write 400 finish account -left launch 8 write 8000 finish account -right \
         +none -none -outer launch 1 finish",
    ));
    let seconds: Vec<_> =
        finished.accounts().iter().map(|account| number(&account["kernelSeconds"])).collect();
    for (name, kernels, bytes, parts) in [
        ("outer", 14.0, 8420.0, 1..4),
        ("left", 6.0, 420.0, 1..3),
        ("right", 12.0, 8400.0, 2..4),
        ("none", 0.0, 0.0, 0..0),
    ] {
        let found = only(&region(&job, name)["devices"]);
        assert_eq!(
            (number(&found["kernels"]), number(&found["hostToDeviceBytes"])),
            (kernels, bytes),
            "{name}"
        );
        let expected: f64 = seconds[parts].iter().sum();
        assert_near(name, number(&found["kernelSeconds"]), expected, 0.02 * expected);
        assert_eq!((number(&found["unknownSeconds"]), number(&found["estimatedSeconds"])), (0.0, 0.0));
        let share = expected / number(&region(&job, name)["elapsedSeconds"]);
        assert_near(name, number(&region(&job, name)["efficiency"]["gpuParallel"]), share, 0.03);
    }
    assert!(number(&region(&job, "outer")["host"]["gpuRuntimeSeconds"]) > 0.0);
    assert!(finished.stderr.contains("\nDevice work launched in regions\n"), "{}", finished.stderr);
}

fn processes_work_on_one_device_is_united() {
    let mut command = on_pocl(Command::new("sh"), "pthread");
    let script = r#"for _ in 1 2 3; do "$0" +all launch 40 finish -all & done; wait"#;
    let (job, _) = measure(command.args(["-c", script]).arg(program()));
    assert_eq!(
        (&region(&job, "all")["processCount"], &device(&job, "all")["kernels"]),
        (&"3".into(), &"120".into())
    );
    assert_eq!(device(&job, "all")["kernelSeconds"], only(&job["devices"])["kernelSeconds"]);
}

/// Runs `script` while the daemon is stopped, and gives the job once it has ended.
fn unwatched(script: &str) -> Value {
    let daemon = Daemon::start();
    let mut flood = steps(&format!("launch 1 finish wait {script}"));
    flood.env("POCL_DEVICES", "basic");
    let mut running = live(&daemon, flood);
    job_when(&daemon, running.pid(), |job| job["devices"][0]["kernels"] == "1");
    daemon.pause();
    running.send_line("");
    assert!(running.wait().success());
    daemon.process.signal(Signal::CONT);
    job_when(&daemon, running.pid(), |job| job["state"] == "JOB_STATE_ENDED")
}

/// The kernels times the regions exceed the allowance of even the slowest round.
fn intervals_past_a_rounds_allowance_are_estimated() {
    let begins: Vec<_> = (0..200).map(|name| format!("+{name}")).collect();
    let job = unwatched(&format!("{} flood 60000 finish", begins.join(" ")));
    let (all, last) = (number(&job["devices"][0]["kernelSeconds"]), device(&job, "199"));
    assert!(last["kernels"] == "60000" && number(&last["estimatedSeconds"]) > 0.0, "{last}");
    assert!(number(&last["estimatedSeconds"]) < number(&last["kernelSeconds"]).min(all), "{last}");
    assert!(job["unseen"].to_string().contains("came too fast"), "{}", job["unseen"]);
}

fn work_that_runs_after_its_region_is_still_the_regions() {
    let (job, finished) = measure(&steps("gate +launch launch 40 -launch +wait open finish -wait account"));
    let all = number(&finished.accounts()[0]["kernelSeconds"]);
    let (launch, kernels) = (region(&job, "launch"), number(&device(&job, "launch")["kernelSeconds"]));
    assert!(kernels > number(&launch["elapsedSeconds"]) && kernels < all, "{launch:#}");
    assert_eq!(
        (&device(&job, "launch")["kernels"], &device(&job, "wait")["kernels"]),
        (&"40".into(), &"0".into())
    );
    assert_eq!(number(&launch["efficiency"]["gpuParallel"]), 1.0);
    assert_eq!(number(&device(&job, "launch")["idleSeconds"]), 0.0);
}

fn work_in_flight_at_a_kill_is_unknown() {
    let daemon = Daemon::start();
    let mut running = live(&daemon, steps("+done launch 2 finish -done wait +stuck gate wait"));
    job_when(&daemon, running.pid(), |job| {
        let done = device(job, "done");
        done["kernels"] == "2" && done["unknownSeconds"] == 0.0 && region(job, "done")["open"] == false
    });
    running.send_line("");
    let unknown = |job: &Value| device(job, "stuck").get("unknownSeconds").map_or(0.0, number);
    job_when(&daemon, running.pid(), |job| unknown(job) > 0.5);
    running.signal(Signal::KILL);
    running.wait();

    let job = job_when(&daemon, running.pid(), |job| job["state"] == "JOB_STATE_ENDED");
    assert!(unknown(&job) > 0.5 && region(&job, "stuck")["efficiency"]["gpuParallel"].is_null(), "{job:#}");
    assert_eq!(number(&device(&job, "done")["unknownSeconds"]), 0.0, "{job:#}");
    assert!(number(&region(&job, "done")["efficiency"]["gpuParallel"]) > 0.0);
}

fn lost_intervals_leave_a_regions_times_estimated() {
    let job = unwatched("+lost flood 1000 finish -lost +kept flood 262144 finish -kept");
    let (lost, kept) = (device(&job, "lost"), device(&job, "kept"));
    assert_eq!((number(&lost["kernels"]), number(&kept["kernels"])), (1000.0, 262_144.0));
    assert!(
        number(&lost["kernelSeconds"]) > 0.0 && lost["estimatedSeconds"] == lost["kernelSeconds"],
        "{lost}"
    );
    assert!(number(&kept["kernelSeconds"]) > 0.0 && number(&kept["estimatedSeconds"]) == 0.0, "{kept}");
}
