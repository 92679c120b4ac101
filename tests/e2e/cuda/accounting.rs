//! From CUPTI's callbacks and records to a job's figures.

use libtest_mimic::Trial;
use serde_json::json;

use super::script::*;
use crate::support::*;

pub fn cases() -> Vec<Trial> {
    let cuda = NEWEST.need();
    vec![
        case!(overlapping_kernels_and_a_copy(Cuda(11)), Cuda(11).need()),
        case!(overlapping_kernels_and_a_copy(Cuda(12)), Cuda(12).need()),
        case!(overlapping_kernels_and_a_copy(Cuda(13)), cuda),
        case!(two_ranks_with_a_gpu_each, cuda),
        case!(two_ranks_take_turns_on_one_gpu, cuda),
        case!(one_rank_with_two_gpus, cuda),
        case!(a_gpu_with_a_context_and_no_work_is_idle, cuda),
        case!(collective_kernels_are_kept_apart, cuda),
        case!(bytes_are_told_apart, cuda),
        case!(nested_calls_are_counted_once, cuda),
        case!(assert_only_a_successful_poll_is_progress(play, "cudaEventQuery"), cuda),
        case!(assert_only_a_successful_poll_is_progress(play, "cuStreamQuery"), cuda),
        case!(a_long_kernel_is_unknown_and_then_credited_to_when_it_ran, cuda),
        case!(unfinished_work_is_unknown("state"), cuda),
        case!(unfinished_work_is_unknown("die"), cuda),
        case!(a_process_that_only_asks_about_devices_has_no_lane, cuda),
        case!(dropped_records_are_shown, cuda),
        case!(launches_that_leave_no_record_are_not_idleness, cuda),
        case!(a_kernel_after_the_last_flush_is_not_idleness, cuda),
        case!(a_graph_that_the_device_may_launch_is_not_idleness("cuGraphInstantiateWithFlags"), cuda),
        case!(a_graph_that_the_device_may_launch_is_not_idleness("cuGraphInstantiateWithParams"), cuda),
        case!(after_cuptis_own_end_time_is_unknown, cuda),
        case!(pinned_memory_is_followed, cuda),
        case!(mpi_calls_on_device_buffers_are_counted_when_asked, cuda),
        case!(level_states_records_no_device_work("GPUTALLY_LEVEL"), cuda),
        case!(level_states_records_no_device_work("GPUTALLY_CUDA_HIP_LEVEL"), cuda),
        case!(a_recording_from_a_real_gpu_gives_the_programs_own_account, cuda),
    ]
}

/// The records come out of order, and the earliest comes several flushes late.
fn overlapping_kernels_and_a_copy(cuda: Cuda) {
    let script = "init; copy 0 @500 @800 HTOD 4096 PINNED DEVICE 1; kernel 0 @200 @600 second
        @900 kernel 0 @0 @400 first; @1000 state";
    let (job, finished) = measure(&cuda.play(script));
    assert_case(&job, [0.6, 1.0, 0.75, 0.8]);
    assert_numbers(&job["devices"][0], json!({"kernels": 2, "copySeconds": 0.2, "hostToDeviceBytes": 4096}));
    assert_eq!(finished.accounts()[0]["flushesOnMainThread"], 0);
}

fn two_ranks_with_a_gpu_each() {
    let script = "ranks 2; init
        0: kernel 0 @0 @800 k; 0: copy 0 @800 @900 DTOH 8 DEVICE PINNED 1
        1: kernel 1 @0 @400 k; 1: copy 1 @400 @500 DTOH 8 DEVICE PINNED 1; @1000 flush";
    assert_case(&measure(&play(script)).0, [0.6, 0.75, 0.8 / 0.9, 0.9]);
}

fn two_ranks_take_turns_on_one_gpu() {
    let (job, _) =
        measure(&play("ranks 2; init; 0: kernel 0 @0 @500 k; 1: kernel 0 @500 @1000 k; @1001 flush"));
    assert_case(&job, [1.0, 1.0, 1.0, 1.0]);
    assert_eq!(items(&job["devices"]).len(), 1);
}

fn one_rank_with_two_gpus() {
    let mut command = play("init; kernel 0 @0 @800 k; kernel 1 @100 @900 k; @1000 flush");
    let (job, _) = measure(command.env("FAKE_CUDA_CARDS", "735"));
    assert_case(&job, [0.8, 1.0, 1.0, 0.8]);
    let map = items(&job["processes"][0]["devices"])
        .iter()
        .map(|seen| json!([seen["localId"], seen["deviceId"], seen["used"]]));
    assert_eq!(map.collect::<Value>(), json!([[0, card(7), true], [1, card(3), true], [2, card(5), false]]));
}

fn a_gpu_with_a_context_and_no_work_is_idle() {
    let (job, _) = measure(&play("init; resource 1 1; kernel 0 @0 @800 k; @1000 flush"));
    assert_case(&job, [0.4, 0.5, 1.0, 0.8]);
}

fn collective_kernels_are_kept_apart() {
    let script = "init; kernel 0 @0 @100 compute; kernel 0 @50 @200 _Z24ncclDevKernel_AllReduce_Sum
        kernel 0 @200 @250 my_halo_swap; @300 flush";
    let (job, _) = measure(play(script).env("GPUTALLY_COLLECTIVE_KERNELS", "other, halo"));
    let expected =
        json!({"kernels": 1, "kernelSeconds": 0.1, "collectiveKernels": 2, "collectiveSeconds": 0.15});
    assert_numbers(&job["devices"][0], expected);
}

fn bytes_are_told_apart() {
    // Migrations are switched on by the shim's thread, which the first line from the test waits for.
    let script = "init; wait; copy 0 @1 @2 HTOD 1 PAGEABLE DEVICE 0; copy 0 @1 @2 HTOA 2 PINNED DEVICE 1
        copy 0 @1 @2 DTOH 4 DEVICE PINNED 1; copy 0 @1 @2 DTOD 8 MANAGED DEVICE 0; copy 0 @1 @2 PTOP 16 DEVICE DEVICE 1
        copy 0 @1 @2 HTOH 32 PAGEABLE PINNED 0; fill 0 @1 @2 64; migrate 0 HTOD 128; migrate 0 DTOH 256; @3 flush";
    let daemon = Daemon::start();
    let mut process = Running::start(daemon.inject(&mut play(script)).env("GPUTALLY_CUDA_MIGRATIONS", "1"));
    daemon.process_when(process.pid(), |process| !items(&process["devices"]).is_empty());
    assert!(process.wait().success());
    let ended = daemon.process_when(process.pid(), |process| !process["endTime"].is_null());
    let device = &daemon.query(&["report", ended["jobId"].as_str().unwrap()])["devices"][0];
    let expected = json!({"hostToDeviceBytes": 3, "deviceToHostBytes": 4, "deviceToDeviceBytes": 24, "peerToPeerBytes": 16,
        "filledBytes": 64, "copies": 5, "fills": 1, "migratedToDeviceBytes": 128, "migratedToHostBytes": 256});
    assert_numbers(device, expected);
    let split = json!({"synchronousBytes": 9, "asynchronousBytes": 22, "pageableBytes": 1, "pinnedBytes": 6, "managedBytes": 8});
    assert_numbers(&device["copySplit"], split);

    let (job, _) = measure(&play(script));
    assert!(job["devices"][0]["migratedToDeviceBytes"].is_null(), "migrations are opt-in");
}

fn nested_calls_are_counted_once() {
    let script = "init; exit cudaFree
        enter cudaLaunchKernel; enter cuLaunchKernel; kernel 0 @0 @1 k; exit cuLaunchKernel; exit cudaLaunchKernel
        enter cuMemcpyHtoD_v2; exit cuMemcpyHtoD_v2; enter cudaMalloc; enter cuMemAlloc_v2; exit cuMemAlloc_v2; exit cudaMalloc
        enter cudaGetLastError; exit cudaGetLastError; enter cudaStreamCreate; exit cudaStreamCreate; child
        enter cudaStreamSynchronize; enter cuStreamSynchronize; wait; exit cuStreamSynchronize; exit cudaStreamSynchronize";
    let daemon = Daemon::start();
    let process = Running::start(daemon.inject(&mut play(script)));
    let blocked = daemon
        .process_when(process.pid(), |process| process["threads"][0]["state"] == "THREAD_STATE_GPU_SYNC");
    assert_eq!(blocked["threads"][0]["call"], "cudaStreamSynchronize");
    assert_eq!(items(&blocked["threads"]).len(), 1, "the shim's own thread is not measured");
    for class in ["gpuLaunch", "gpuCopy", "gpuMemory", "gpuOther", "gpuSync"] {
        assert_eq!(number(&blocked["totals"][class]["calls"]), 1.0, "{class}");
    }
    let job = daemon.query(&["report", blocked["jobId"].as_str().unwrap()]);
    assert_eq!(number(&job["processCount"]), 1.0, "the forked child is not measured");
}

fn a_long_kernel_is_unknown_and_then_credited_to_when_it_ran() {
    // The buffer is held until the test says so, whatever the clock does.
    let record = |start: u64, end: u64| {
        let words = [10, 0, start * 1_000_000, end * 1_000_000];
        words
            .iter()
            .flat_map(|word: &u64| word.to_le_bytes())
            .map(|byte| format!("{byte:02x}"))
            .collect::<String>()
    };
    let script = format!(
        "init; resource 1 0; request 0; @4000 say ended; wait; record 0 {} k; complete 0; wait",
        record(0, 4000)
    );
    assert_long_kernel_is_credited_late(&mut play(&script));
}

fn unfinished_work_is_unknown(ending: &str) {
    let script = format!("init; resource 1 0; kernel 0 @0 @600000 endless; @700 {ending}");
    let (job, _) = measure_with(gputally(), &play(&script));
    assert!(number(&job["devices"][0]["unknownSeconds"]) > 0.0, "{job:#}");
    assert!(unseen(&job).contains(&"UNKNOWN_DEVICE_TIME"));
}

fn a_process_that_only_asks_about_devices_has_no_lane() {
    let script = "ranks 2; init; enter cudaGetDeviceCount; exit cudaGetDeviceCount; 1: enter cudaMalloc; 1: exit cudaMalloc";
    let (job, _) = measure(&play(script));
    let measured: Vec<_> =
        items(&job["processes"]).iter().filter(|process| !process["host"].is_null()).collect();
    assert_eq!((measured.len(), number(&job["host"]["gpuRuntimeCalls"])), (1, 2.0), "{job:#}");
}

fn dropped_records_are_shown() {
    let (job, finished) = measure(&play("init; kernel 0 @0 @10 k; drop 5; @300 drop 2"));
    assert_eq!(number(&job["totals"]["dropped"]["records"]), 7.0);
    assert!(unseen(&job).contains(&"DROPPED") && finished.stderr.contains('7'), "{}", finished.stderr);
    assert!(number(&job["devices"][0]["unknownSeconds"]) > 0.0, "their time is not idle: {job:#}");
}

fn launches_that_leave_no_record_are_not_idleness() {
    let launch = "init; resource 1 0; enter cudaLaunchKernel";
    let (job, _) = measure(&play(&format!("{launch}; exit cudaLaunchKernel 0; @700 flush")));
    assert!(number(&job["devices"][0]["unknownSeconds"]) > 0.0, "{job:#}");
    let (job, _) = measure(&play(&format!("{launch}; exit cudaLaunchKernel 1; @300 flush")));
    assert_eq!(number(&job["devices"][0]["unknownSeconds"]), 0.0, "a failed launch runs nothing");
}

/// A static object's destructor launches it, after the shim's own exit handler.
fn a_kernel_after_the_last_flush_is_not_idleness() {
    let script =
        "at-exit exit cudaLaunchKernel; at-exit enter cudaLaunchKernel; init; kernel 0 @0 @1 k; @2 flush";
    let (job, _) = measure(&play(script));
    assert_eq!(unseen(&job), ["UNKNOWN_DEVICE_TIME"]);
}

fn pinned_memory_is_followed() {
    let pin = |name, result, address, size| format!("enter {name}; exit {name} {result} {address} {size}");
    let steps = [
        pin("cuMemHostAlloc", 0, 4096, 1000),
        pin("cuMemHostRegister_v2", 0, 8192, 200),
        pin("cuMemAllocHost_v2", 0, 12288, 30),
        pin("cuMemHostAlloc", 2, 16384, 50000),
        "enter cuMemFreeHost 0 4096; exit cuMemFreeHost 0 4096; enter cuMemFreeHost 0 999; exit cuMemFreeHost 1 999".into(),
    ];
    let daemon = Daemon::start();
    let script = format!("init; {}; wait; resource 2 0; wait", steps.join(";"));
    let mut process = Running::start(daemon.inject(&mut play(&script)));
    let totals =
        &daemon.process_when(process.pid(), |process| process["totals"]["pinnedBytes"] == "230")["totals"];
    assert_eq!(totals["peakPinnedBytes"], "1230");
    process.send_line("");
    daemon.process_when(process.pid(), |process| process["totals"]["pinnedBytes"] == "0");
}

fn mpi_calls_on_device_buffers_are_counted_when_asked() {
    // The fake driver aborts if it is asked before `cuInit`.
    let mut command = play("mpi device; init; mpi device; mpi host; mpi device; queries");
    let (job, finished) = measure(&command);
    assert!(job["totals"]["mpiDeviceBufferCalls"].is_null());
    assert_eq!(finished.accounts()[0]["queries"], 0);
    let (job, _) = measure(command.env("GPUTALLY_MPI_DEVICE_BUFFERS", "1"));
    assert_eq!(
        (number(&job["totals"]["mpiDeviceBufferCalls"]), number(&job["host"]["mpiCalls"])),
        (2.0, 4.0)
    );
    let (job, _) = measure(play("init; fortran").env("GPUTALLY_MPI_DEVICE_BUFFERS", "1"));
    assert_eq!(
        (number(&job["totals"]["mpiDeviceBufferCalls"]), number(&job["host"]["mpiCalls"])),
        (2.0, 2.0)
    );
}

fn level_states_records_no_device_work(variable: &str) {
    let mut command =
        play("init; resource 1 0; enter cudaLaunchKernel; kernel 0 @0 @1 k; exit cudaLaunchKernel; state");
    let (job, finished) = measure(command.env(variable, "states"));
    assert_eq!(finished.accounts()[0]["kinds"], 0);
    assert_eq!(job["processes"][0]["level"], "LEVEL_STATES");
    assert_eq!(number(&job["host"]["gpuRuntimeCalls"]), 1.0);
    assert_eq!(job["devices"][0]["deviceId"], card(0));
    assert!(job["devices"][0]["kernels"].is_null() && job["efficiency"]["gpuParallel"].is_null(), "{job:#}");

    let (job, _) = measure(command.env("GPUTALLY_LEVEL", "full"));
    assert_eq!(number(&job["devices"][0]["kernels"]), 1.0, "the job's own choice comes first");
}

fn a_recording_from_a_real_gpu_gives_the_programs_own_account() {
    let read = |name: &str| std::fs::read_to_string(repo("tests/fixtures/cuda").join(name)).unwrap();
    let (job, _) = measure(&play(&format!("init\n{}", read("known.txt"))));
    let own: Value = serde_json::from_str(&read("known.json")).unwrap();
    assert_numbers(&job["devices"][0], own["device"].clone());
    assert_numbers(&job["devices"][0]["copySplit"], own["copySplit"].clone());
    assert_numbers(&job["totals"], own["totals"].clone());
    assert_eq!(job["totals"]["gpuLaunch"]["calls"], "15", "9 kernels, 2 more captured, and 4 graph launches");
    assert_eq!(unseen(&job), [""; 0]);
}

fn a_graph_that_the_device_may_launch_is_not_idleness(call: &str) {
    let unknown_with = |flags: u32| {
        let script =
            format!("init; kernel 0 @0 @100 k; @600 enter {call}; exit {call} 0 0 {flags}; @1600 state");
        let (job, _) = measure(&play(&script));
        (number(&job["devices"][0]["unknownSeconds"]), status(&job["processes"][0]).0.to_owned())
    };
    let (plain, on_device) = (unknown_with(1), unknown_with(5));
    assert!(plain.0 < 0.1 && plain.1 == "ACTIVE", "{plain:?}");
    assert!(on_device.0 >= 0.9 && on_device.1 == "PARTIAL", "{on_device:?}");
}

fn after_cuptis_own_end_time_is_unknown() {
    let daemon = Daemon::start();
    let script = "init; kernel 0 @0 @100 k; wait; enter cudaStreamSynchronize; fatal; say failed; wait";
    let mut process = Running::start(daemon.inject(&mut play(script)));
    let seen = daemon.process_when(process.pid(), |process| process["devices"][0]["kernels"] == "1");
    process.send_line("");
    process.read_line();
    let failed = daemon.process_when(process.pid(), |process| status(process).0 == "FAILED");
    assert!(
        status(&failed).1.contains("fatal error") && failed["host"]["usefulSeconds"].is_null(),
        "{failed:#}"
    );
    let report = || daemon.query(&["report", seen["jobId"].as_str().unwrap()]);
    wait_for("unknown time", || (number(&report()["devices"][0]["unknownSeconds"]) > 1.0).then_some(()));
    process.send_line("");
    assert!(process.wait().success());
}
