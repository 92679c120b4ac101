//! Starting the SDK, failing to, and leaving room for the user's tools.

use std::process::Command;

use libtest_mimic::Trial;
use serde_json::json;

use super::script::*;
use crate::support::*;

pub fn cases() -> Vec<Trial> {
    vec![
        case!(a_failed_step_leaves_nothing_running("get_version:1")),
        case!(a_failed_step_leaves_nothing_running("get_version:2")),
        case!(a_failed_step_leaves_nothing_running("query_available_agents:1")),
        case!(a_failed_step_leaves_nothing_running("create_context:1")),
        case!(a_failed_step_leaves_nothing_running("query_callback_tracing_kind_operation_name:1")),
        case!(a_failed_step_leaves_nothing_running("configure_callback_tracing_service:1")),
        case!(a_failed_step_leaves_nothing_running("configure_callback_tracing_service:2")),
        case!(a_failed_step_leaves_nothing_running("configure_callback_tracing_service:3")),
        case!(a_failed_step_leaves_nothing_running("configure_callback_tracing_service:4")),
        case!(a_failed_step_leaves_nothing_running("start_context:1")),
        case!(a_thread_that_cannot_start_leaves_nothing_running, Need::Program("prlimit")),
        case!(without_the_sdk_the_job_runs_and_the_status_says_how_to_get_it),
        case!(an_unknown_version_is_left_alone),
        case!(level_off_starts_nothing_but_another_tool),
        case!(a_launcher_is_left_alone),
        case!(an_inherited_path_of_the_sdk_does_not_start_it),
        case!(work_is_not_called_idle_when_hsa_started_unseen),
        case!(a_child_forked_before_the_first_call_is_measured),
        case!(another_tool_works_beside_ours("global {exported}; init")),
        case!(another_tool_works_beside_ours("table hip_compiler; profiler {exported}; init")),
        case!(another_tool_works_beside_ours("table hip_compiler; profiler {hidden}; init")),
        case!(a_tool_that_is_loaded_privately_with_the_runtime_works),
        case!(a_listed_tool_works_beside_ours),
        case!(a_profiler_that_starts_late_is_not_locked_out),
        case!(an_hsa_tool_keeps_its_place),
        case!(an_earlier_roctracer_keeps_its_place),
        case!(a_later_roctracer_is_given_the_queues),
        case!(the_shims_thread_needs_no_lock_of_the_loaders),
        case!(a_hung_runtime_does_not_keep_the_job_from_exiting),
    ]
}

const AFTERWARDS: &str = "init; kernel 0 @0 @1 k; state; mpi";

#[track_caller]
fn assert_not_measured(command: &Command, expected: &str, cause: &str) -> Vec<Value> {
    let (job, finished) = measure(command);
    let (status, reason) = status(&job);
    assert!(status == expected && reason.contains(cause), "{status}: {reason}");
    assert_eq!(number(&job["host"]["mpiCalls"]), 1.0, "the other adapters go on");
    assert!(job["efficiency"]["parallel"].is_null() && unseen(&job).contains(&"ADAPTER"), "{job:#}");
    finished.accounts()
}

fn a_failed_step_leaves_nothing_running(step: &str) {
    let mut command = play("init; threads; kernel 0 @0 @1 k; state; mpi");
    let cause = if step.contains("operation_name") { "names no HIP call" } else { "failed with status 99" };
    let accounts =
        assert_not_measured(command.env("FAKE_ROCM_FAIL", format!("rocprofiler_{step}")), "FAILED", cause);
    let contexts = if step == "get_version:1" { -1 } else { 0 };
    assert_eq!(accounts, [json!({"threads": 1}), json!({"contexts": contexts})]);
}

/// A thread's stack is as large as the limit, and this one fits no address space.
fn a_thread_that_cannot_start_leaves_nothing_running() {
    let script = play(AFTERWARDS);
    let mut command = Command::new("prlimit");
    command.args(["--stack=4000000000", "--as=2000000000"]).arg(script.get_program()).args(script.get_args());
    assert_eq!(assert_not_measured(&command, "FAILED", "thread"), [json!({"contexts": 0})]);
}

fn an_inherited_path_of_the_sdk_does_not_start_it() {
    let mut command = play("init; state");
    command.env("ROCPROFILER_REGISTER_LIBRARY", NEWEST.fake()).env("GPUTALLY_LEVEL", "off");
    assert_eq!(finish(command.env("LD_PRELOAD", shim())).succeeded().accounts(), [json!({"contexts": -1})]);
}

fn without_the_sdk_the_job_runs_and_the_status_says_how_to_get_it() {
    let command = NEWEST.play_on(Rocm::WithoutSdk, AFTERWARDS);
    assert_not_measured(&command, "FAILED", "install ROCm's rocprofiler-sdk");
}

fn an_unknown_version_is_left_alone() {
    let mut command = play(AFTERWARDS);
    let cause = "rocprofiler-sdk 2.x is newer";
    assert_eq!(
        assert_not_measured(command.env("FAKE_ROCM_MAJOR", "2"), "FAILED", cause),
        [json!({"contexts": -1})]
    );
    command.env("ROCP_TOOL_LIBRARIES", profiler("EXPORTED"));
    assert_eq!(assert_not_measured(&command, "FAILED", cause), [json!({"contexts": 1}), json!({"heard": 1})]);
}

/// A build of `workloads/hip_profiler.c`, linked against the library that it uses.
fn profiler(variant: &str) -> String {
    let (library, name) = match variant {
        "ROCTRACER" => {
            (NEWEST.library("fakes/roctracer.c", &["-Wl,-soname,libroctracer64.so"]), "libroctracer64.so")
        }
        _ => (NEWEST.fake(), "librocprofiler-sdk.so"),
    };
    let _ = std::os::unix::fs::symlink(&library, library.with_file_name(name));
    let search = format!("-Wl,-rpath,{}", library.parent().unwrap().display());
    text(&NEWEST.library("workloads/hip_profiler.c", &[&format!("-D{variant}"), &text(&library), &search]))
}

fn level_off_starts_nothing_but_another_tool() {
    let mut command = play("init; state");
    command.env("LD_PRELOAD", shim()).env("GPUTALLY_LEVEL", "off");
    assert_eq!(finish(&mut command).succeeded().accounts(), [json!({"contexts": -1})]);
    command.env("ROCP_TOOL_LIBRARIES", profiler("EXPORTED"));
    assert_eq!(finish(&mut command).succeeded().accounts(), [json!({"contexts": 1}), json!({"heard": 1})]);
}

fn a_launcher_is_left_alone() {
    let (job, finished) = measure(&NEWEST.play_on(Rocm::WithoutHip, "table hsa; state; threads"));
    assert_eq!(
        finished.accounts(),
        [json!({"taken": false}), json!({"contexts": -1}), json!({"threads": 1})]
    );
    assert!(items(&job["processes"]).is_empty(), "{job:#}");

    // With HIP loaded the SDK must start, but nothing is measured until HIP is called.
    let (job, finished) = measure(&play("table hsa; threads"));
    assert_eq!(finished.accounts(), [json!({"taken": true}), json!({"threads": 1})]);
    assert!(items(&job["processes"]).is_empty(), "{job:#}");
}

fn work_is_not_called_idle_when_hsa_started_unseen() {
    let script = format!(
        "table hsa; load {}; table hip; enter hipLaunchKernel; kernel 0 @0 @1 k; exit hipLaunchKernel",
        hip_library()
    );
    let (job, _) = measure(&NEWEST.play_on(Rocm::WithoutHip, &script));
    assert!(matches!(status(&job), ("PARTIAL", reason) if reason.contains("FORCE_LOAD")), "{job:#}");
    assert_eq!(number(&job["host"]["gpuRuntimeCalls"]), 1.0);
    assert!(items(&job["devices"]).is_empty(), "{job:#}");

    let mut command = NEWEST.play_on(Rocm::WithoutHip, &script.replace("@0 @1", "0 0"));
    let (job, _) = measure(command.env("ROCPROFILER_REGISTER_FORCE_LOAD", "1"));
    assert_eq!((status(&job).0, number(&job["devices"][0]["kernels"])), ("ACTIVE", 1.0));
}

fn a_child_forked_before_the_first_call_is_measured() {
    let (job, _) = measure(&play("table hsa; ranks 2; init; kernel 0 @0 @1 k; @2 idle"));
    assert_eq!([number(&job["processCount"]), number(&job["devices"][0]["kernels"])], [2.0, 2.0]);
}

#[track_caller]
fn assert_both_measured(command: &Command) {
    let (job, finished) = measure(command);
    let accounts = finished.accounts();
    assert_eq!(accounts.last(), Some(&json!({"heard": 1})));
    assert!(accounts.iter().all(|account| account.get("profiler").is_none_or(|result| result == 0)));
    assert_eq!((status(&job).0, number(&job["devices"][0]["kernels"])), ("ACTIVE", 1.0));
}

fn another_tool_works_beside_ours(start: &str) {
    let start = start.replace("{exported}", &profiler("EXPORTED")).replace("{hidden}", &profiler("HIDDEN"));
    assert_both_measured(&play(&format!("{start}; kernel 0 @0 @1 k; @2 idle")));
}

/// PyTorch's profiler is in a library that needs ROCm's, and Python loads it privately.
fn a_tool_that_is_loaded_privately_with_the_runtime_works() {
    let tool = profiler("EXPORTED");
    let search = format!("-Wl,-rpath,{}", NEWEST.fake().parent().unwrap().display());
    let runtime =
        NEWEST.library("fakes/rocm_runtime.c", &["-DWITH_HIP", "-Wl,--no-as-needed", &tool, &search]);
    let mut command = Command::new(compile_serial("workloads/hip_script.c"));
    command.arg(runtime).args(lines("init; kernel 0 @0 @1 k; @2 idle"));
    let bare = finish(&mut command).succeeded();
    assert_eq!(bare.accounts(), [json!({"heard": 1})]);
    assert_both_measured(&command);
    assert_eq!(finish(command.env("LD_PRELOAD", shim()).env("GPUTALLY_LEVEL", "off")), bare);
}

fn a_listed_tool_works_beside_ours() {
    assert_both_measured(
        play("init; kernel 0 @0 @1 k; @2 idle").env("ROCP_TOOL_LIBRARIES", profiler("EXPORTED")),
    );
}

fn a_profiler_that_starts_late_is_not_locked_out() {
    let mut command = play(&format!("load {0}; init; profiler {0}; state; mpi", profiler("HIDDEN")));
    let bare = finish(&mut command).succeeded().accounts();
    assert_eq!(bare[..2], [json!({"profiler": 0}), json!({"contexts": 1})]);
    assert_eq!(assert_not_measured(&command, "STEPPED_ASIDE", "FORCE_LOAD"), bare);
}

fn an_hsa_tool_keeps_its_place() {
    let mut command = play("table hsa; init; state; mpi");
    let accounts =
        assert_not_measured(command.env("HSA_TOOLS_LIB", "libtool.so"), "STEPPED_ASIDE", "HSA_TOOLS_LIB");
    assert_eq!(accounts, [json!({"taken": false}), json!({"contexts": -1})]);
}

fn an_earlier_roctracer_keeps_its_place() {
    let command = play(&format!("profiler {}; {AFTERWARDS}", profiler("ROCTRACER")));
    let accounts = assert_not_measured(&command, "STEPPED_ASIDE", "roctracer");
    assert_eq!(accounts, [json!({"profiler": 321}), json!({"contexts": -1})]);
}

fn a_later_roctracer_is_given_the_queues() {
    let script = format!(
        "init; kernel 0 @0 @100 k; enter hipFree; @150 profiler {}; exit hipFree; state; mpi
        kernel 0 @200 @300 unseen; @900 idle",
        profiler("ROCTRACER")
    );
    let (job, finished) = measure(&play(&script));
    assert_eq!(finished.accounts(), [json!({"profiler": 321}), json!({"contexts": 0})]);
    assert_eq!(status(&job).0, "STEPPED_ASIDE");
    assert_numbers(&job["devices"][0], json!({"kernels": 1, "kernelSeconds": 0.1}));
    assert!(number(&job["devices"][0]["unknownSeconds"]) > 0.0, "{job:#}");
    assert_eq!(number(&job["host"]["mpiCalls"]), 1.0);
}

/// A child that was forked while the thread held it would hang in its first `dlopen` or C++ exception.
fn the_shims_thread_needs_no_lock_of_the_loaders() {
    let daemon = Daemon::start();
    let process = Running::start(daemon.inject(&mut play("init; locked kernel 0 @0 @1 k")));
    daemon.process_when(process.pid(), |process| process["devices"][1]["localId"] == 1);
}

fn a_hung_runtime_does_not_keep_the_job_from_exiting() {
    let (job, _) = measure(play("init; kernel 0 @0 @1 k; @2 idle").env("FAKE_HIP_HANGS", "1"));
    assert_eq!(number(&job["devices"][0]["kernels"]), 1.0);
    assert!(job["processes"][0]["devices"][0]["localId"].is_null(), "{job:#}");
}
