//! From the SDK's callbacks to a job's figures.

use std::process::Command;

use libtest_mimic::Trial;
use serde_json::json;

use super::script::*;
use crate::support::*;

pub fn cases() -> Vec<Trial> {
    let mut cases = vec![
        case!(our_declarations_match_the_fake(Sdk(0))),
        case!(our_declarations_match_the_fake(Sdk(1))),
        case!(our_declarations_match_the_headers_in_tritons_wheel, Need::Tool(TRITONS_HEADERS)),
        case!(a_release_with_many_calls_and_misnamed_copies_is_measured),
        case!(overlapping_kernels_and_a_copy(Sdk(0))),
        case!(overlapping_kernels_and_a_copy(Sdk(1))),
        case!(two_ranks_with_a_gpu_each),
        case!(two_ranks_take_turns_on_one_gpu),
        case!(one_rank_with_two_gpus),
        case!(a_gpu_that_hardly_works_is_idle),
        case!(collective_kernels_are_kept_apart(Sdk(0))),
        case!(collective_kernels_are_kept_apart(Sdk(1))),
        case!(bytes_are_told_apart(Sdk(0))),
        case!(bytes_are_told_apart(Sdk(1))),
        case!(copies_that_run_as_kernels_say_that_their_bytes_are_missing),
        case!(nested_calls_are_counted_once(Sdk(0))),
        case!(nested_calls_are_counted_once(Sdk(1))),
        case!(assert_only_a_successful_poll_is_progress(play, "hipEventQuery")),
        case!(a_long_kernel_is_unknown_and_then_credited_to_when_it_ran),
        case!(unfinished_work_is_unknown("lose; @700 idle")),
        case!(unfinished_work_is_unknown("@700 die")),
        case!(time_before_the_work_in_flight_becomes_known),
        case!(work_with_no_device_or_no_times_is_shown_as_dropped),
        case!(level_states_records_no_device_work("GPUTALLY_LEVEL")),
        case!(level_states_records_no_device_work("GPUTALLY_CUDA_HIP_LEVEL")),
    ];
    if std::env::var_os(REAL_HEADERS).is_some() {
        cases.push(case!(our_declarations_match_the_real_headers));
    }
    cases
}

const TRITONS_HEADERS: &str = "rocm/include";
/// The compiler's flags for the whole of AMD's headers, which no package that the tests install has.
const REAL_HEADERS: &str = "ROCPROFILER_CFLAGS";

fn assert_declarations_match(compiler: &mut Command, headers: &[&str]) {
    let checks = declaration_checks("shim/src/hip/api.rs");
    assert!(checks.lines().count() > 40);
    let includes: String = headers.iter().map(|header| format!("#include <{header}>\n")).collect();
    compiler.arg("-I").arg(repo("tests/fakes"));
    assert_compiles(compiler, &format!("{includes}#include <rocprofiler_records.h>\n{checks}"));
}

fn our_declarations_match_the_fake(sdk: Sdk) {
    assert_declarations_match(Command::new("cc").args(sdk.flags()), &["rocprofiler.h"]);
}

fn our_declarations_match_the_real_headers() {
    let mut compiler = Command::new("c++");
    compiler.args(std::env::var(REAL_HEADERS).unwrap().split_whitespace()).arg("-D__HIP_PLATFORM_AMD__");
    assert_declarations_match(
        &mut compiler,
        &["rocprofiler-sdk/rocprofiler.h", "rocprofiler-sdk/registration.h"],
    );
}

/// They are those of the SDK 1.2, without the payloads of dispatches and copies.
fn our_declarations_match_the_headers_in_tritons_wheel() {
    let checks = declaration_checks("shim/src/hip/api.rs");
    let checks =
        Vec::from_iter(checks.lines().filter(|it| !it.contains("(Dispatch,") && !it.contains("(Copy,")));
    assert!(checks.len() > 35);
    let includes = ["version", "agent", "callback_tracing", "registration"]
        .map(|it| format!("#include <rocprofiler-sdk/{it}.h>\n"));
    let lacking = "typedef int rocprofiler_callback_tracing_kernel_dispatch_data_t, rocprofiler_callback_tracing_memory_copy_data_t;";
    let mut compiler = Command::new("c++");
    compiler
        .arg("-D__HIP_PLATFORM_AMD__")
        .arg("-I")
        .arg(tools(TRITONS_HEADERS))
        .arg("-I")
        .arg(repo("tests/fakes"));
    let source =
        format!("{}{lacking}\n#include <rocprofiler_records.h>\n{}\n", includes.concat(), checks.join("\n"));
    assert_compiles(&mut compiler, &source);
}

fn a_release_with_many_calls_and_misnamed_copies_is_measured() {
    let script = "init; enter hipGetLastError; exit hipGetLastError; enter hipMalloc; exit hipMalloc
        copy -1 0 @1 @2 1; copy 0 -1 @1 @2 2; @3 idle";
    let (usual, _) = measure(&play(script));
    let (job, _) = measure(play(script).env("FAKE_ROCM_QUIRKS", "1"));
    assert_numbers(
        &job["devices"][0],
        json!({"hostToDeviceBytes": 1, "deviceToHostBytes": 2, "deviceToDeviceBytes": 0}),
    );
    assert_eq!(job["host"]["gpuRuntimeCalls"], usual["host"]["gpuRuntimeCalls"]);
    assert!(number(&job["host"]["gpuRuntimeCalls"]) > 0.0 && status(&job) == ("ACTIVE", ""), "{job:#}");
}

/// The ends come several rounds late, and the earliest comes last.
fn overlapping_kernels_and_a_copy(sdk: Sdk) {
    let script = "init; hold; kernel 0 @0 @400 first; kernel 0 @200 @600 second; copy -1 0 @500 @800 4096
        @900 release; @1000 idle";
    let (job, _) = measure(&sdk.play(script));
    assert_case(&job, [0.6, 1.0, 0.75, 0.8]);
    assert_numbers(&job["devices"][0], json!({"kernels": 2, "copySeconds": 0.2, "hostToDeviceBytes": 4096}));
    assert_eq!(status(&job), ("ACTIVE", ""));
}

fn two_ranks_with_a_gpu_each() {
    let script = "ranks 2; init
        0: kernel 0 @0 @800 k; 0: copy 0 -1 @800 @900 8
        1: kernel 1 @0 @400 k; 1: copy 1 -1 @400 @500 8; @1000 idle";
    assert_case(&measure(&play(script)).0, [0.6, 0.75, 0.8 / 0.9, 0.9]);
}

fn two_ranks_take_turns_on_one_gpu() {
    let (job, _) =
        measure(&play("ranks 2; init; 0: kernel 0 @0 @500 k; 1: kernel 0 @500 @1000 k; @1001 idle"));
    assert_case(&job, [1.0, 1.0, 1.0, 1.0]);
    assert_eq!(items(&job["devices"]).len(), 1);
}

fn one_rank_with_two_gpus() {
    let (job, _) = measure(&play("init; kernel 0 @0 @800 k; kernel 1 @100 @900 k; @1000 idle"));
    assert_case(&job, [0.8, 1.0, 1.0, 0.8]);
}

fn a_gpu_that_hardly_works_is_idle() {
    let (job, _) = measure(&play("init; kernel 0 @0 @800 k; copy -1 1 1 2 8; @1000 idle"));
    assert_case(&job, [0.4, 0.5, 1.0, 0.8]);
}

fn collective_kernels_are_kept_apart(sdk: Sdk) {
    let script = "init; kernel 0 @0 @100 compute.kd; kernel 0 @50 @150 _Z21ncclDevKernel_Generic.kd
        kernel 0 @150 @200 _Z16rccl_main_kernel.kd; kernel 0 @200 @250 my_halo_swap.kd; @300 idle";
    let (job, _) = measure(sdk.play(script).env("GPUTALLY_COLLECTIVE_KERNELS", "halo"));
    let expected =
        json!({"kernels": 1, "kernelSeconds": 0.1, "collectiveKernels": 3, "collectiveSeconds": 0.15});
    assert_numbers(&job["devices"][0], expected);
}

fn bytes_are_told_apart(sdk: Sdk) {
    let script = "init; copy -1 0 @1 @2 1; copy 0 -1 @1 @2 2; copy 0 0 @1 @2 4; copy 0 1 @1 @2 8
        copy -1 -1 @1 @2 16; @3 idle";
    let (job, _) = measure(&sdk.play(script));
    let [device] = items(&job["devices"]) else { panic!("{job:#}") };
    let expected = json!({"hostToDeviceBytes": 1, "deviceToHostBytes": 2, "deviceToDeviceBytes": 12,
        "peerToPeerBytes": 8, "copies": 4});
    assert_numbers(device, expected);
    assert!(device["copySplit"].is_null() && job["totals"]["pinnedBytes"].is_null(), "{job:#}");
}

fn copies_that_run_as_kernels_say_that_their_bytes_are_missing() {
    let script = "init; kernel 0 @0 @100 __amd_rocclr_copyBuffer.kd
        kernel 0 @100 @150 __amd_rocclr_fillBufferAligned.kd; @200 idle";
    let (job, _) = measure(&play(script));
    assert_numbers(&job["devices"][0], json!({"kernels": 0, "copies": 1, "fills": 1, "copySeconds": 0.15}));
    assert!(matches!(status(&job), ("PARTIAL", reason) if reason.contains("no bytes")), "{job:#}");
    assert_eq!(unseen(&job), ["ADAPTER"]);
}

fn nested_calls_are_counted_once(sdk: Sdk) {
    let script = "init; enter hipLaunchKernel; enter hipModuleLaunchKernel; kernel 0 @0 @1 k
        exit hipModuleLaunchKernel; exit hipLaunchKernel; enter hipMemcpy_spt; exit hipMemcpy_spt
        enter hipMalloc; exit hipMalloc; enter hipGetLastError; exit hipGetLastError
        enter hipEventQuery; exit hipEventQuery 600; child
        enter hipStreamSynchronize; enter hipEventQuery; wait; exit hipEventQuery; exit hipStreamSynchronize";
    let daemon = Daemon::start();
    let process = Running::start(daemon.inject(&mut sdk.play(script)));
    // The ordinals show that the shim's thread has made its own HIP calls.
    let blocked = daemon.process_when(process.pid(), |process| {
        process["threads"][0]["call"] == "hipStreamSynchronize" && process["devices"][1]["localId"] == 1
    });
    assert_eq!(blocked["threads"][0]["state"], "THREAD_STATE_GPU_SYNC");
    assert_eq!(items(&blocked["threads"]).len(), 1, "only the job's own thread is measured");
    for (class, calls) in
        [("gpuLaunch", 1), ("gpuCopy", 1), ("gpuMemory", 1), ("gpuOther", 1), ("gpuSync", 2)]
    {
        assert_eq!(number(&blocked["totals"][class]["calls"]), f64::from(calls), "{class}");
    }
    let job = daemon.query(&["report", blocked["jobId"].as_str().unwrap()]);
    assert_eq!(number(&job["processCount"]), 1.0, "the forked child is not measured");
}

fn a_long_kernel_is_unknown_and_then_credited_to_when_it_ran() {
    assert_long_kernel_is_credited_late(&mut play(
        "init; hold; kernel 0 @0 @4000 k; @4000 say ended; wait; release; wait",
    ));
}

fn unfinished_work_is_unknown(ending: &str) {
    let (job, _) = measure_with(gputally(), &play(&format!("init; kernel 0 @0 @600000 endless; {ending}")));
    assert!(number(&job["devices"][0]["unknownSeconds"]) > 0.0, "{job:#}");
    assert!(unseen(&job).contains(&"UNKNOWN_DEVICE_TIME"));
}

/// Each kernel is enqueued before the one before it ends, so only the shim's rounds can move the bound.
fn time_before_the_work_in_flight_becomes_known() {
    let kernel = |at: u32| format!("@{at} kernel 0 @{} @{} k;", at + 400, at + 500);
    let chain: String = (0..3000).step_by(300).map(kernel).collect();
    let script = format!("init; {chain} kernel 0 @3200 @600000 endless; wait");
    let daemon = Daemon::start();
    let process = Running::start(daemon.inject(&mut play(&script)));
    let id = daemon.process_when(process.pid(), |_| true)["jobId"].as_str().unwrap().to_owned();
    wait_for("the gaps between the kernels to be idle", || {
        let device = &daemon.query(&["report", &id])["devices"][0];
        (device["kernels"] == "10" && number(&device["idleSeconds"]) > 0.6).then_some(())
    });
}

fn work_with_no_device_or_no_times_is_shown_as_dropped() {
    let (job, _) =
        measure(&play("init; kernel 9 @0 @1 k; copy -1 9 @0 @1 8; kernel 0 0 0 untimed; @10 idle"));
    assert_numbers(&job["totals"]["dropped"], json!({"records": 2, "commandTimes": 1}));
    assert_numbers(&job["devices"][0], json!({"kernels": 1, "kernelSeconds": 0}));
    assert!(unseen(&job).contains(&"DROPPED"));
}

fn level_states_records_no_device_work(variable: &str) {
    let mut command = play("init; enter hipLaunchKernel; kernel 1 @0 @1 k; exit hipLaunchKernel; @2 idle");
    let (job, _) = measure(command.env(variable, "states"));
    assert_eq!(job["processes"][0]["level"], "LEVEL_STATES");
    assert_eq!(number(&job["host"]["gpuRuntimeCalls"]), 2.0);
    let [device] = items(&job["devices"]) else { panic!("{job:#}") };
    assert_eq!(device["deviceId"], crate::devices::fake_sysfs::uuid(1));
    assert!(device["kernels"].is_null() && job["efficiency"]["gpuParallel"].is_null(), "{job:#}");
}
