//! Verdicts that rest on a driver's readings.

use std::process::Command;
use std::time::Instant;

use libtest_mimic::Trial;
use rustix::process::Signal;

use super::{CONFIG, THRESHOLD, WatchedJob, says};
use crate::cuda::script::{NEWEST, card, play};
use crate::devices::fake_nvml::{FakeNvml, GPU_IS_LOST, NOT_SUPPORTED, NVML, uuid};
use crate::support::{Daemon, Running, Value, case, items, wait_for};

pub fn cases() -> Vec<Trial> {
    vec![
        case!(holding_memory_is_not_use, NVML),
        case!(a_device_without_a_reading_is_never_idle(NOT_SUPPORTED, "unsupported"), NVML),
        case!(a_device_that_stops_answering_is_no_longer_idle("hang", "stale"), NVML),
        case!(a_device_that_stops_answering_is_no_longer_idle(GPU_IS_LOST, "lost"), NVML),
        case!(a_job_is_not_idle_between_two_workers, NVML),
        case!(an_unused_allocation_is_idle, NVML),
        case!(an_unused_allocation_on_one_of_two_nodes_is_only_flagged, NVML),
        case!(devices_that_a_busy_job_leaves_unused_are_named, NVML, NEWEST.need()),
        case!(time_without_a_daemon_is_not_idle, NVML),
        case!(a_long_kernel_is_waited_for_at_any_power, NVML, NEWEST.need()),
        case!(a_queue_of_kernels_is_no_stall, NVML, NEWEST.need()),
        case!(a_job_that_completes_rare_kernels_is_not_idle, NVML, NEWEST.need()),
        case!(the_samples_of_a_shared_device_are_not_the_jobs, NVML, NEWEST.need()),
        case!(a_suspended_job_is_not_idle, NVML, NEWEST.need()),
        case!(a_busy_device_whose_work_is_not_traced_is_no_stall, NVML, NEWEST.need()),
    ]
}

fn daemon(fake: &FakeNvml) -> Daemon {
    fake.configured_daemon(CONFIG)
}

/// A process without the shim that holds memory on each of two cards.
fn holder(script: &str) -> (FakeNvml, WatchedJob) {
    let (fake, process) = (FakeNvml::with_cards(2), Running::start(&mut Command::new("cat")));
    let pid = process.pid();
    fake.set(&format!("0.compute {pid}:1073741824\n1.compute {pid}:1073741824\n0.utilization 0\n{script}"));
    let job = WatchedJob::new(daemon(&fake), process, pid);
    (fake, job)
}

fn holding_memory_is_not_use() {
    let (fake, job) = holder("1.utilization 80");
    let verdict = job.when("one idle device", |verdict| !items(&verdict["idleDeviceIds"]).is_empty());
    assert!(says(&verdict, "ACTIVE", &["2 devices 40% busy"]), "{verdict}");
    assert_eq!(items(&verdict["idleDeviceIds"]), [uuid(0)]);
    job.assert_never(&["IDLE"]);
    fake.set("1.utilization 0");
    job.becomes("IDLE", &[&uuid(0), &uuid(1)]);
    fake.set("1.utilization 50");
    job.becomes("ACTIVE", &[]);
}

/// The job stays on an idle card, and has just left a busy one.
fn a_job_is_not_idle_between_two_workers() {
    let (fake, process) = (FakeNvml::with_cards(2), Running::start(&mut Command::new("cat")));
    let pid = process.pid();
    fake.set(&format!("0.compute {pid}:1\n1.compute {pid}:1\n0.utilization 0\n1.utilization 80"));
    let job = WatchedJob::new(fake.configured_daemon("verdicts.idle_after = 2"), process, pid);
    job.when("one idle device", |verdict| items(&verdict["idleDeviceIds"]) == [uuid(0)]);
    fake.set("1.compute\n1.utilization 0");
    job.when("the card to be left", |verdict| verdict["evidence"]["devices"][1]["held"] != true);
    job.stays("ACTIVE", &[]);
    job.assert_never(&["IDLE"]);
}

fn a_device_without_a_reading_is_never_idle(answer: &str, why: &str) {
    let (_fake, job) = holder(&format!("1.utilization {answer}\n1.memory {answer}"));
    job.when("the other device to be idle", |verdict| items(&verdict["idleDeviceIds"]) == [uuid(0)]);
    let verdict = job.stays("UNKNOWN", &[&uuid(1), why]);
    assert!(!items(&verdict["idleDeviceIds"]).contains(&uuid(1).into()));
    job.assert_never(&["IDLE"]);
}

fn a_device_that_stops_answering_is_no_longer_idle(answer: &str, why: &str) {
    let (fake, job) = holder("1.utilization 0");
    job.becomes("IDLE", &[]);
    fake.set(&format!("1.utilization {answer}"));
    job.stays("UNKNOWN", &[&uuid(1), why]);
}

const REGISTERED: &str = "test:1";

/// Tells the daemon that `process`, with all that it starts, holds `devices`.
fn register(daemon: Daemon, process: Running, devices: &[String], nodes: &str) -> WatchedJob {
    let (user, pid) = (rustix::process::geteuid().as_raw().to_string(), process.pid().to_string());
    let devices = devices.join(",");
    daemon.query(&[
        "register",
        REGISTERED,
        "--user",
        &user,
        "--pid",
        &pid,
        "--devices",
        &devices,
        "--nodes",
        nodes,
    ]);
    WatchedJob { process, daemon, id: REGISTERED.into() }
}

fn await_gpu(daemon: &Daemon, id: &str) {
    let is_read = |card: &Value| card["id"] == id && card["utilization"]["status"] == "READING_STATUS_OK";
    wait_for(id, || items(&daemon.query(&["gpus"])["devices"]).iter().any(is_read).then_some(()));
}

/// A job that holds two cards and never touches them.
fn unused_allocation(nodes: &str) -> (FakeNvml, WatchedJob) {
    let fake = FakeNvml::with_cards(3);
    fake.set("0.utilization 0\n1.utilization 0");
    let daemon = daemon(&fake);
    await_gpu(&daemon, &uuid(2));
    let job = register(daemon, Running::start(&mut Command::new("cat")), &[uuid(0), uuid(1)], nodes);
    (fake, job)
}

fn an_unused_allocation_is_idle() {
    let (_fake, job) = unused_allocation("1");
    job.becomes("IDLE", &[&uuid(0), &uuid(1)]);
    assert_eq!(job.changes()[0], "IDLE");
}

fn an_unused_allocation_on_one_of_two_nodes_is_only_flagged() {
    let (_fake, job) = unused_allocation("2");
    assert_eq!(items(&job.stays("UNKNOWN", &["1 of its 2 nodes"])["idleDeviceIds"]), [uuid(0), uuid(1)]);
    job.assert_never(&["IDLE"]);
}

fn devices_that_a_busy_job_leaves_unused_are_named() {
    let fake = FakeNvml::with_cards(2);
    fake.set(&format!("0.uuid {}\n0.utilization 90\n1.utilization 0", card(0)));
    let kernels = (0..1200).map(|step| format!("@{0} kernel 0 @{0} @{1} k; ", step * 100, step * 100 + 90));
    let mut command = play(&format!("wait; init; resource 1 0; {} wait", kernels.collect::<String>()));
    let daemon = daemon(&fake);
    let process = Running::start(daemon.inject(&mut command));
    await_gpu(&daemon, &uuid(1));
    let mut job = register(daemon, process, &[card(0), uuid(1)], "1");
    job.process.send_line("");
    job.stays("IMBALANCED", &["1 of its 2 devices went unused", &uuid(1)]);
    job.when("the flag", |verdict| items(&verdict["idleDeviceIds"]) == [uuid(1)]);
}

fn time_without_a_daemon_is_not_idle() {
    let (_fake, mut job) = holder("1.utilization 0");
    job.becomes("IDLE", &[]);
    job.daemon.stop(Signal::TERM);
    std::thread::sleep(THRESHOLD);
    let restarted = Instant::now();
    job.daemon.restart();
    job.becomes("IDLE", &[]);
    assert!(restarted.elapsed() >= THRESHOLD * 9 / 10);
}

/// A CUDA program on a card of 400 W, whose readings `script` sets.
fn cuda_job(level: &str, script: &str, program: &str) -> (FakeNvml, WatchedJob) {
    let fake = FakeNvml::with_cards(1);
    fake.set(&format!("0.uuid {}\n0.limit 400000\n{script}", card(0)));
    let mut command = play(&format!("init; resource 1 0; say ready; {program}; wait"));
    command.env("GPUTALLY_LEVEL", level);
    let job = WatchedJob::start(daemon(&fake), command);
    fake.set(&format!("0.compute {}:4096", job.process.pid()));
    (fake, job)
}

const BUSY_AT_LOW_POWER: &str = "0.utilization 100\n0.power 70000";
const LONG_KERNEL: &str = "kernel 0 @0 @900000 search; enter cudaStreamSynchronize";

fn a_long_kernel_is_waited_for_at_any_power() {
    let (fake, job) = cuda_job("full", BUSY_AT_LOW_POWER, LONG_KERNEL);
    for power in ["70000", "380000", NOT_SUPPORTED] {
        fake.set(&format!("0.power {power}"));
        job.stays("WAITING", &["cudaStreamSynchronize"]);
    }
    job.assert_never(&["STALLED", "IDLE"]);
}

fn a_busy_device_whose_work_is_not_traced_is_no_stall() {
    let (_fake, job) = cuda_job("states", BUSY_AT_LOW_POWER, LONG_KERNEL);
    job.stays("WAITING", &["cudaStreamSynchronize"]);
    job.assert_never(&["STALLED", "IDLE"]);
}

/// CUPTI holds a buffer back until all of its kernels have ended, so none is seen to complete.
fn a_queue_of_kernels_is_no_stall() {
    let kernels = (0..1200).map(|step| format!("kernel 0 @{} @{} step; ", step * 100, step * 100 + 100));
    let program = format!("{} enter cudaDeviceSynchronize", kernels.collect::<String>());
    let (_fake, job) = cuda_job("full", BUSY_AT_LOW_POWER, &program);
    job.stays("WAITING|COMPUTING", &[]);
    job.assert_never(&["STALLED", "IDLE"]);
}

/// The kernels take 0.6% of the time, which is under `idle_below`.
fn a_job_that_completes_rare_kernels_is_not_idle() {
    let kernels = (0..240).map(|step| format!("@{0} kernel 0 @{0} @{1} infer; ", step * 500, step * 500 + 3));
    let (_fake, job) = cuda_job("full", "0.utilization 0", &kernels.collect::<String>());
    job.stays("UNDERUSED", &[]);
    job.assert_never(&["STALLED", "IDLE"]);
}

/// Ten launches a second, for two minutes.
fn launches() -> String {
    (0..1200).map(|step| format!("@{} enter cudaLaunchKernel; exit cudaLaunchKernel; ", step * 100)).collect()
}

fn the_samples_of_a_shared_device_are_not_the_jobs() {
    let (fake, job) = cuda_job("states", "0.utilization 95", &launches());
    job.becomes("COMPUTING", &["sampled"]);
    let other = Running::start(&mut Command::new("cat"));
    fake.set(&format!("0.compute {}:4096 {}:4096", job.process.pid(), other.pid()));
    let verdict = job.stays("ACTIVE", &[]);
    assert!(verdict["evidence"]["devices"][0]["kernelShare"].is_null(), "{verdict}");
}

fn a_suspended_job_is_not_idle() {
    let (fake, job) = cuda_job("states", "0.utilization 95", &launches());
    job.becomes("COMPUTING", &["sampled"]);
    job.process.pause();
    fake.set("0.utilization 0");
    job.stays("SUSPENDED", &[]);
    fake.set("0.utilization 95");
    job.process.signal(Signal::CONT);
    job.stays("COMPUTING", &[]);
    job.assert_never(&["STALLED", "IDLE"]);
}
