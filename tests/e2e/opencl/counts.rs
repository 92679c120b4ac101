//! Counts, bytes and device time.

use std::collections::BTreeSet;
use std::process::Command;

use libtest_mimic::Trial;

use super::LayerPosition::Below;
use super::{
    POCL, assert_counts, assert_partial, assert_times, layered, measure_exactly, on_pocl, only, program,
    workload,
};
use crate::support::{case, items, measure, number};

const SEVEN: &str = "pthread pthread pthread pthread basic basic basic";

pub fn cases() -> Vec<Trial> {
    vec![
        case!(seven_devices_have_exact_counts_and_times, POCL),
        case!(overlapping_queues_count_once, POCL),
        case!(a_foreign_timer_is_converted, POCL),
        case!(counts_are_exact_when("failed"), POCL),
        case!(counts_are_exact_when("churn"), POCL),
        case!(counts_are_exact_without_callbacks("finish"), POCL),
        case!(counts_are_exact_without_callbacks("wait"), POCL),
        case!(counts_are_exact_without_callbacks("read"), POCL),
        case!(counts_are_exact_without_callbacks("poll"), POCL),
        case!(a_forked_child_counts_for_itself, POCL),
        case!(a_sub_device_counts_as_its_root, POCL),
        case!(too_many_queues_lose_only_times, POCL),
        case!(extension_commands_are_declared_unseen, POCL),
    ]
}

fn seven_devices_have_exact_counts_and_times() {
    let (job, finished) = measure(&on_pocl(Command::new(program("transfers")), SEVEN));
    assert_eq!(finished.stdout.matches("images\nSVM\n").count(), 7, "PoCL lacks a kind of transfer");
    let (process, accounts) = (only(&job["processes"]), finished.accounts());
    assert_eq!([items(&job["devices"]).len(), items(&process["devices"]).len(), accounts.len()], [7; 3]);
    for local in items(&process["devices"]) {
        let device =
            items(&job["devices"]).iter().find(|device| device["deviceId"] == local["deviceId"]).unwrap();
        let account = &accounts[usize::try_from(local["localId"].as_u64().unwrap()).unwrap()];
        assert_counts(device, account);
        assert_times(device, account);
        assert_eq!(number(&local["commandsInFlight"]), 0.0);
    }

    assert_eq!(only(&process["runtimes"])["status"], "RUNTIME_STATUS_ACTIVE");
    let calls = |class: &str| number(&job["totals"][class]["calls"]);
    let sum = |field: &str| accounts.iter().map(|account| number(&account[field])).sum::<f64>();
    // Each device has two calls of clSetKernelArg, one refused write and three calls of clFinish.
    assert_eq!(calls("gpuLaunch"), sum("kernels") + 14.0);
    assert_eq!(calls("gpuCopy"), sum("copies") + sum("fills") + 7.0);
    assert_eq!(calls("gpuSync"), 21.0);
    assert!(calls("gpuMemory") > 0.0 && calls("gpuOther") > 0.0);
}

fn overlapping_queues_count_once() {
    let (job, finished) = measure_exactly(&workload("queues", &["overlap"]));
    let account = &finished.accounts()[0];
    assert!(
        number(&account["summedSeconds"]) > 1.1 * number(&account["kernelSeconds"]),
        "no overlap: {account}"
    );
    assert_times(only(&job["devices"]), account);
}

fn a_foreign_timer_is_converted() {
    let (job, finished) = measure_exactly(&layered(&workload("queues", &["overlap"]), Below, "timer"));
    assert_times(only(&job["devices"]), &finished.accounts()[0]);
}

fn counts_are_exact_when(scenario: &str) {
    let (job, _) = measure_exactly(&workload("queues", &[scenario]));
    let process = only(&job["processes"]);
    assert_eq!(only(&process["runtimes"])["status"], "RUNTIME_STATUS_ACTIVE");
    assert_eq!(number(&only(&process["devices"])["commandsInFlight"]), 0.0);
}

fn counts_are_exact_without_callbacks(ending: &str) {
    let (job, _) = measure_exactly(&layered(&workload("queues", &["ends-by", ending]), Below, "silent"));
    assert!(number(&only(&job["devices"])["kernelSeconds"]) > 0.0);
}

fn a_forked_child_counts_for_itself() {
    let (job, _) = measure_exactly(workload("queues", &["forked"]).env("POCL_DEVICES", "basic"));
    let kernels =
        items(&job["processes"]).iter().map(|process| only(&process["devices"])["kernels"].to_string());
    assert_eq!(kernels.collect::<BTreeSet<_>>(), [r#""3""#.into(), r#""5""#.into()].into());
}

fn a_sub_device_counts_as_its_root() {
    let (job, _) = measure_exactly(workload("queues", &["part"]).env("POCL_DEVICES", "basic pthread"));
    assert_eq!(only(&only(&job["processes"])["devices"])["localId"], 1);
}

fn too_many_queues_lose_only_times() {
    assert_partial(&measure_exactly(&workload("queues", &["crowd"])).0, "too many OpenCL queues");
}

fn extension_commands_are_declared_unseen() {
    assert_partial(&measure(&workload("queues", &["extension"])).0, "clEnqueueCommandBufferKHR");
}
