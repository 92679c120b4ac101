//! Offload to LLVM's host devices, and from a scripted runtime for what they never report.

use libtest_mimic::Trial;
use serde_json::json;

use super::*;
use crate::cuda::script::{NEWEST, play};
use crate::scripted::{assert_numbers, unseen};

pub fn cases() -> Vec<Trial> {
    let clang = need_clang();
    vec![
        case!(each_device_has_its_bytes_and_times, clang),
        case!(hidden_helpers_are_no_lanes, clang),
        case!(an_rpath_alone_is_reported, clang),
        case!(level_states_counts_no_device_work, clang),
        case!(the_ends_decide_the_direction("emi", "generic-64bit", true), clang),
        case!(the_ends_decide_the_direction("older", "generic-64bit", false), clang),
        case!(the_ends_decide_the_direction("emi", "sm_90", false), clang),
        case!(work_that_cupti_traces_is_left_to_it("sm_90", 0), clang, NEWEST.need()),
        case!(work_that_cupti_traces_is_left_to_it("generic-64bit", 2), clang, NEWEST.need()),
    ]
}

fn by_rpath() -> Command {
    let target = format!("-fopenmp-targets={}-pc-linux-gnu", std::env::consts::ARCH);
    let flags = ["-fopenmp", &target, &format!("-Wl,-rpath,{}", llvm().1)];
    passive(Command::new(clang("openmp_target", &flags)))
}

fn connected() -> Command {
    let mut command = by_rpath();
    command.env("LD_LIBRARY_PATH", llvm().1);
    command
}

#[track_caller]
fn device(job: &Value, ordinal: u32) -> &Value {
    let is_it = |device: &&Value| device["deviceId"].as_str().unwrap().ends_with(&format!(":{ordinal}"));
    items(&job["devices"]).iter().find(is_it).unwrap_or_else(|| panic!("no device {ordinal} in {job:#}"))
}

/// Bytes to the device, to the host and between devices, and kernels.
fn counts([to, from, between, kernels]: [u32; 4]) -> Value {
    json!({"hostToDeviceBytes": to, "deviceToHostBytes": from, "deviceToDeviceBytes": between, "kernels": kernels})
}

/// LLVM stages the copy from device 2 to device 1 through the host.
fn each_device_has_its_bytes_and_times() {
    let (job, finished) = measure(&connected());
    assert_eq!(items(&job["devices"]).len(), 3);
    assert_eq!(device(&job, 1)["deviceId"], "openmp:generic-64bit:1");
    assert_numbers(device(&job, 0), counts([1000, 8, 0, 1]));
    assert_numbers(device(&job, 1), counts([20000 + 64, 8 + 300 + 20000, 0, 1]));
    assert_numbers(device(&job, 2), counts([4096, 64, 0, 0]));
    assert_numbers(device(&job["regions"][0], 0), counts([1000, 8, 0, 1]));
    let own = &finished.accounts()[0];
    let (first, second) = (number(&own["first"]), number(&own["second"]));
    assert_near("the first kernel", number(&device(&job, 0)["kernelSeconds"]), first, 0.05);
    assert_near("the second kernel", number(&device(&job, 1)["kernelSeconds"]), second, 0.05);
    assert_near("time in the runtime", number(&job["host"]["gpuRuntimeSeconds"]), first + second, 0.15);
    assert_eq!(number(&job["totals"]["gpuLaunch"]["calls"]), 2.0);
    assert_eq!(number(&job["totals"]["gpuMemory"]["calls"]), 4.0);
    assert_eq!(unseen(&job), [""; 0]);
}

fn hidden_helpers_are_no_lanes() {
    let (job, finished) = measure(connected().arg("nowait"));
    let own = &finished.accounts()[0];
    assert_eq!(job["host"]["openmp"]["workerSeconds"].as_f64().unwrap_or(0.0), 0.0, "{job:#}");
    assert!(number(&job["host"]["usefulSeconds"]) > number(&own["second"]) - 0.05, "{job:#}");
    assert_near("the kernel", number(&device(&job, 0)["kernelSeconds"]), number(&own["first"]), 0.05);
}

/// The search for `libomp.so` starts from libLLVM, and so fails where that is found in the system's own directory.
fn an_rpath_alone_is_reported() {
    let system = format!("/usr/lib/{}-linux-gnu", std::env::consts::ARCH);
    let (job, _) = measure(by_rpath().env("LD_LIBRARY_PATH", system));
    assert!(items(&job["devices"]).is_empty(), "{job:#}");
    assert_says(&job, &["offload is in no figure", "libomp.so", "LD_LIBRARY_PATH"]);
}

fn level_states_counts_no_device_work() {
    let (job, _) = measure(connected().env("GPUTALLY_LEVEL", "states"));
    assert!(device(&job, 0)["kernels"].is_null(), "{job:#}");
    assert_eq!(number(&job["totals"]["gpuLaunch"]["calls"]), 2.0);
}

fn the_ends_decide_the_direction(callbacks: &str, kind: &str, is_timed: bool) {
    let (job, _) = measure(Command::new(clang("openmp_runtime", &[])).args([callbacks, kind]));
    assert_numbers(device(&job, 0), counts([1000, 0, 230, 0]));
    assert_numbers(device(&job, 0), json!({"peerToPeerBytes": 200}));
    assert_numbers(device(&job, 1), counts([0, 4, 0, 1]));
    assert_eq!(number(&job["totals"]["gpuMemory"]["calls"]), 2.0);
    assert_eq!(!job["efficiency"]["gpuParallel"].is_null(), is_timed, "{job:#}");
    assert_eq!(number(&device(&job, 1)["idleSeconds"]) > 0.1, is_timed, "{job:#}");
}

fn work_that_cupti_traces_is_left_to_it(kind: &str, counted_here: usize) {
    let mut command = Command::new(clang("openmp_runtime", &[]));
    command.args(["emi", kind]).arg(play("").get_args().next().unwrap());
    let (job, _) = measure(command.env("GPUTALLY_CUPTI", NEWEST.fake_cupti()));
    let is_ours = |device: &&Value| device["deviceId"].as_str().unwrap().starts_with("openmp:");
    assert_eq!(items(&job["devices"]).iter().filter(is_ours).count(), counted_here, "{job:#}");
    assert_eq!(number(&job["totals"]["gpuLaunch"]["calls"]), 1.0);
}
