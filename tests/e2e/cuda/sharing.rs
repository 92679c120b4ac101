//! Finding CUPTI, failing to start it, and leaving it to the user's profiler.

use std::process::Command;

use libtest_mimic::Trial;
use serde_json::json;

use super::script::*;
use crate::devices::fake_nvml::{FakeNvml, NVML};
use crate::support::*;

pub fn cases() -> Vec<Trial> {
    let cuda = NEWEST.need();
    vec![
        case!(a_failed_step_leaves_nothing_behind("cuptiSubscribe"), cuda),
        case!(a_failed_step_leaves_nothing_behind("cuptiActivityRegisterCallbacks"), cuda),
        case!(a_failed_step_leaves_nothing_behind("cuptiActivityEnable"), cuda),
        case!(a_failed_step_leaves_nothing_behind("cuptiEnableDomain"), cuda),
        case!(a_failed_step_leaves_nothing_behind("cuptiEnableCallback"), cuda),
        case!(a_thread_that_cannot_start_leaves_nothing_behind, cuda),
        case!(without_cupti_the_status_says_how_to_get_it, cuda),
        case!(a_cupti_that_the_job_has_loaded_is_preferred, cuda),
        case!(the_job_still_gets_its_own_cupti, cuda),
        case!(cupti_is_never_loaded_by_its_soname, cuda),
        case!(the_cupti_of_the_jobs_own_wheels_keeps_its_soname, cuda),
        case!(a_library_that_is_no_cupti_keeps_its_soname, cuda),
        case!(cupti_is_found_in_cuda_home("lib"), cuda),
        case!(cupti_is_found_in_cuda_home("extras/CUPTI/lib64"), cuda),
        case!(another_tool_keeps_the_hook_and_is_named, cuda),
        case!(an_earlier_profiler_keeps_cupti(true), cuda),
        case!(an_earlier_profiler_keeps_cupti(false), cuda),
        case!(a_later_profiler_is_given_cupti(true), cuda),
        case!(a_later_profiler_is_given_cupti(false), cuda),
        case!(a_profiler_may_start_while_the_shim_does, cuda),
        case!(the_shims_thread_takes_no_signal, cuda),
        case!(work_through_another_api_is_not_hidden, cuda, NVML),
        case!(a_hung_cupti_does_not_keep_the_job_from_exiting, cuda),
    ]
}

const AFTERWARDS: &str = "init; state; threads; mpi host";

#[track_caller]
fn assert_failed_cleanly(command: &Command, cause: &str) {
    let (job, finished) = measure(command);
    let clean = json!({"subscribed": 0, "kinds": 0, "buffers": 0, "flushesOnMainThread": 0});
    assert_eq!(finished.accounts(), [clean, json!({"threads": 1})]);
    let (status, reason) = status(&job["processes"][0]);
    assert!(status == "FAILED" && reason.contains(cause), "{status}: {reason}");
    assert_eq!(number(&job["host"]["mpiCalls"]), 1.0, "the other adapters go on");
    assert!(job["host"]["gpuRuntimeSeconds"].is_null() && job["efficiency"]["parallel"].is_null(), "{job:#}");
    assert!(unseen(&job).contains(&"ADAPTER"));
}

fn a_failed_step_leaves_nothing_behind(function: &str) {
    assert_failed_cleanly(play(AFTERWARDS).env("FAKE_CUPTI_FAIL", function), "CUPTI error 999");
}

/// A thread's stack is as large as the limit, and this one fits no address space.
fn a_thread_that_cannot_start_leaves_nothing_behind() {
    let script = play(AFTERWARDS);
    let mut command = Command::new("prlimit");
    command.args(["--stack=4000000000", "--as=2000000000"]).arg(script.get_program()).args(script.get_args());
    assert_failed_cleanly(command.env("GPUTALLY_CUPTI", NEWEST.fake_cupti()), "thread");
}

fn without_cupti_the_status_says_how_to_get_it() {
    assert_failed_cleanly(
        play(AFTERWARDS).env("GPUTALLY_CUPTI", "/nonexistent/libcupti.so"),
        "/nonexistent/libcupti.so",
    );
    assert_failed_cleanly(
        play(AFTERWARDS).env("GPUTALLY_CUPTI", "libm.so.6"),
        "no libcupti that loads: libm.so.6",
    );
    let installed = "/usr/local/cuda /opt/cuda /usr/include/cupti.h";
    if !installed.split(' ').any(|path| std::path::Path::new(path).exists()) {
        assert_failed_cleanly(play(AFTERWARDS).env("GPUTALLY_CUPTI", ""), "pip install nvidia-cuda-cupti");
    }
}

fn a_cupti_that_the_job_has_loaded_is_preferred() {
    let (_, finished) = measure(play("load; init; state").env("GPUTALLY_CUPTI", "/nonexistent/libcupti.so"));
    assert_eq!(finished.accounts()[0]["subscribed"], 1);
}

fn linked_profiler() -> String {
    let cupti = NEWEST.fake_cupti();
    let link = cupti.with_file_name("libcupti.so.13");
    let _ = std::os::unix::fs::symlink(&cupti, &link);
    let search = format!("-Wl,--disable-new-dtags,-rpath,{}", cupti.parent().unwrap().display());
    let flags = ["-shared", "-fPIC", link.to_str().unwrap(), &search];
    format!("profiler {}", NEWEST.compile("workloads/cuda_profiler.c", &flags).display())
}

/// The shim finds one copy on the library path, and the job later asks for another by its soname.
fn the_job_still_gets_its_own_cupti() {
    let directory = scratch();
    std::fs::copy(NEWEST.fake_cupti(), directory.path().join("libcupti.so.13")).unwrap();
    let script = play(&format!("init; state; {}; state", linked_profiler()));
    let mut command = Command::new("env");
    command
        .arg(format!("LD_LIBRARY_PATH={}", directory.path().display()))
        .arg(script.get_program())
        .args(script.get_args());
    let (job, finished) = measure(&command);
    let [before, profiler, after] = &finished.accounts()[..] else { panic!("{finished:?}") };
    assert_eq!([&before["subscribed"], &profiler["profiler"], &after["subscribed"]], [0, 0, 1]);
    assert_eq!(status(&job["processes"][0]).0, "STEPPED_ASIDE");
}

/// The loader would find this copy by its soname, as it does one in its cache, and then give it to the job too.
fn cupti_is_never_loaded_by_its_soname() {
    let directory = scratch();
    std::fs::copy(NEWEST.fake_cupti(), directory.path().join("libcupti.so.13")).unwrap();
    let script = play(&format!("init; {}; state", linked_profiler()));
    let loader = if cfg!(target_arch = "x86_64") {
        "/lib64/ld-linux-x86-64.so.2"
    } else {
        "/lib/ld-linux-aarch64.so.1"
    };
    let mut command = Command::new(loader);
    command.arg("--library-path").arg(directory.path()).arg(script.get_program()).args(script.get_args());
    assert_eq!(measure(&command).1.accounts()[1]["subscribed"], 1, "the profiler has the job's own copy");
}

/// Where its search path misses them, PyTorch loads its wheels' libraries by path, and then needs their sonames.
fn the_cupti_of_the_jobs_own_wheels_keeps_its_soname() {
    let packages = scratch();
    let [runtime, cupti] =
        ["cuda_runtime", "cuda_cupti"].map(|wheel| packages.path().join("nvidia").join(wheel).join("lib"));
    [&runtime, &cupti].into_iter().for_each(|directory| std::fs::create_dir_all(directory).unwrap());
    let (runtime, cupti) = (runtime.join("libcudart.so.13"), cupti.join("libcupti.so.13"));
    std::fs::copy(format!("{}/lib/libcudart.so.13", NEWEST.directory("runtime")), &runtime).unwrap();
    std::os::unix::fs::symlink(NEWEST.fake_cupti(), &cupti).unwrap();
    let script =
        format!("load {}; init; state; load {}; load libcupti.so.13", runtime.display(), cupti.display());
    assert_eq!(measure(play(&script).env("GPUTALLY_CUPTI", "")).1.accounts()[0]["subscribed"], 1);
}

/// The job has loaded the library by its path, and later asks for it by its soname.
fn a_library_that_is_no_cupti_keeps_its_soname() {
    let library = compile("fakes/roctracer.c", &["-shared", "-fPIC", "-Wl,-soname,libother.so"]);
    let mut command = play(&format!("load {}; init; load libother.so", library.display()));
    let (job, _) = measure(command.env("GPUTALLY_CUPTI", &library));
    assert!(status(&job["processes"][0]).1.starts_with("GPUTALLY_CUPTI names no libcupti"), "{job:#}");
}

fn cupti_is_found_in_cuda_home(below: &str) {
    let home = scratch();
    std::fs::create_dir_all(home.path().join(below)).unwrap();
    std::os::unix::fs::symlink(NEWEST.fake_cupti(), home.path().join(below).join("libcupti.so.13")).unwrap();
    let (_, finished) = measure(play("init; state").env("GPUTALLY_CUPTI", "").env("CUDA_HOME", home.path()));
    assert_eq!(finished.accounts()[0]["subscribed"], 1);
}

fn another_tool_keeps_the_hook_and_is_named() {
    let (job, finished) = measure(play("init; state; mpi host").env("CUDA_INJECTION64_PATH", "/other.so"));
    assert_eq!(finished.accounts()[0]["subscribed"], 0);
    assert!(unseen(&job) == ["ADAPTER"] && finished.stderr.contains("/other.so"), "{}", finished.stderr);
}

fn profiler(is_linked: bool) -> String {
    if is_linked { linked_profiler() } else { "profiler".to_owned() }
}

fn an_earlier_profiler_keeps_cupti(is_linked: bool) {
    let (job, finished) = measure(&play(&format!("{}; init; state", profiler(is_linked))));
    let state = json!({"subscribed": 1, "kinds": 0, "buffers": 0, "flushesOnMainThread": 0});
    assert_eq!(finished.accounts(), [json!({"profiler": 0}), state]);
    assert_eq!(status(&job["processes"][0]).0, "STEPPED_ASIDE");
}

/// The profiler starts in the middle of a CUDA call, whose end the shim then never sees.
fn a_later_profiler_is_given_cupti(is_linked: bool) {
    let script = format!(
        "init; kernel 0 @0 @100 k; enter cudaFree; @150 {}; state; mpi host; @900 flush",
        profiler(is_linked)
    );
    let (job, finished) = measure(&play(&script));
    let state = json!({"subscribed": 1, "kinds": 0, "buffers": 0, "flushesOnMainThread": 0});
    assert_eq!(finished.accounts(), [json!({"profiler": 0}), state]);
    assert_eq!(status(&job["processes"][0]).0, "STEPPED_ASIDE");
    assert!(job["totals"]["peakPinnedBytes"].is_null(), "later allocations are not seen: {job:#}");
    assert_near("the work before", number(&job["devices"][0]["kernelSeconds"]), 0.1, 0.002);
    assert!(
        number(&job["devices"][0]["unknownSeconds"]) > 0.0 && unseen(&job).contains(&"ADAPTER"),
        "{job:#}"
    );
    assert_eq!(number(&job["host"]["mpiCalls"]), 1.0);
}

fn a_profiler_may_start_while_the_shim_does() {
    let mut command = play(&format!("soon {}; init; join; state", linked_profiler()));
    command.env("FAKE_CUPTI_SLOW", "cuptiActivityRegisterCallbacks").env("GPUTALLY_CUDA_MIGRATIONS", "1");
    let (job, finished) = measure(&command);
    let state = json!({"subscribed": 1, "kinds": 0, "buffers": 0, "flushesOnMainThread": 0});
    assert_eq!(finished.accounts(), [json!({"profiler": 0}), state]);
    assert_eq!(status(&job["processes"][0]).0, "STEPPED_ASIDE");
}

/// The job blocks them only once the thread runs, to read them with `sigwait` or `signalfd`.
fn the_shims_thread_takes_no_signal() {
    let (_, finished) = measure(&play("init; threads; @50 signals; @100 flush"));
    assert_eq!(finished.accounts(), [json!({"threads": 2}), json!({"taken": 0})]);
}

fn a_hung_cupti_does_not_keep_the_job_from_exiting() {
    let (job, finished) = measure(&play("init; resource 1 0; @100 hang; say done"));
    assert_eq!(finished.stdout, "done\n");
    assert!(unseen(&job).contains(&"UNKNOWN_DEVICE_TIME"), "{job:#}");
}

/// NVIDIA's OpenCL starts CUDA, and then works past it. Under a loader without layers only the driver sees that.
fn work_through_another_api_is_not_hidden() {
    let nvml = FakeNvml::with_cards(1);
    nvml.set(&format!("0.uuid {}", card(0)));
    let daemon = nvml.daemon();
    let mut process = Running::start(daemon.inject(&mut play("init; mpi host; resource 1 0; wait")));
    daemon.process_when(process.pid(), |process| !items(&process["devices"]).is_empty());
    nvml.set(&format!("0.compute {}:4096", process.pid()));
    let listed = daemon.process_when(process.pid(), |process| {
        !process["host"].is_null() && process["host"]["usefulSeconds"].is_null()
    });
    let report = || daemon.query(&["report", listed["jobId"].as_str().unwrap()]);
    assert_eq!(report()["devices"][0]["deviceId"], card(0));
    assert!(unseen(&report()).contains(&"UNTRACED_DEVICE"), "{:#}", report());

    // The driver may also list a CUDA process a moment before its context is reported.
    process.send_line("");
    wait_for("the doubt to go", || Some(report()).filter(|job| !job["efficiency"]["parallel"].is_null()));
    assert!(!unseen(&report()).contains(&"UNTRACED_DEVICE"), "{:#}", report());
}
