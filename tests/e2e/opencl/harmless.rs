//! The program, and other tools, see what they would without the layer.

use std::process::Command;

use libtest_mimic::Trial;

use super::LayerPosition::{Above, Below};
use super::{COUNTS, LayerPosition, POCL, assert_partial, layered, measure_exactly, only, workload};
use crate::support::{case, finish, gputally, items, measure, measure_with, number, repo, scratch, shim};

pub fn cases() -> Vec<Trial> {
    vec![
        case!(declarations_match_the_headers, POCL),
        case!(an_unprofilable_queue_is_made_as_asked, POCL),
        case!(making_a_queue_waits_for_no_kernel, POCL),
        case!(profiling_cannot_be_observed, POCL),
        case!(profiling_cannot_be_observed_under_a_stricter_runtime, POCL),
        case!(switching_profiling_works_as_without_the_shim, POCL),
        case!(another_layer_keeps_working(Above), POCL),
        case!(another_layer_keeps_working(Below), POCL),
        case!(level_states_lists_devices_and_traces_none, POCL),
        case!(level_off_measures_nothing, POCL),
        case!(listing_devices_is_no_use_of_them, POCL),
    ]
}

/// Has the C compiler check every index, number of arguments and constant in the adapter's source.
fn declarations_match_the_headers() {
    let source = |name: &str| std::fs::read_to_string(repo("shim/src/opencl").join(name)).unwrap();
    let (mut checks, mut calls, mut constants) = (String::new(), 0, 0);
    for line in source("calls.rs").split_once("\ncalls! {").unwrap().1.lines().map(str::trim) {
        let Some((index, row)) = line.split_once(' ').filter(|(index, _)| index.parse::<u8>().is_ok()) else {
            continue;
        };
        let (name, arguments) = row.split_once(')').unwrap().0.split_once('(').unwrap();
        let zeros = vec!["0"; arguments.split(' ').count()].join(",");
        checks +=
            &format!("_Static_assert(offsetof(cl_icd_dispatch, {name}) == {index} * sizeof(void *));\n");
        checks += &format!("table->{name}({zeros});\n");
        calls += 1;
    }
    for line in source("constants.rs").lines().filter_map(|line| line.strip_prefix("pub const CL_")) {
        let (name, value) =
            (line.split_once(':').unwrap().0, line.split_once('=').unwrap().1.replace(['_', ';'], ""));
        checks += &format!("_Static_assert(CL_{name} == {value});\n");
        constants += 1;
    }
    assert!(calls > 80 && constants > 40, "found only {calls} calls and {constants} constants");

    let directory = scratch();
    let file = directory.path().join("check.c");
    let start = "#define CL_TARGET_OPENCL_VERSION 300\n#include <CL/cl_layer.h>\n#include <stddef.h>
        _Static_assert(sizeof(cl_device_pci_bus_info_khr) == 16 && CL_UUID_SIZE_KHR == 16);
        _Static_assert(sizeof(cl_device_topology_amd) == 24 && offsetof(cl_device_topology_amd, pcie.bus) == 21);";
    std::fs::write(&file, format!("{start}\nvoid check(cl_icd_dispatch *table) {{\n{checks}}}")).unwrap();
    finish(Command::new("cc").args(["-std=c2x", "-fsyntax-only"]).arg(file)).succeeded();
}

fn an_unprofilable_queue_is_made_as_asked() {
    let (job, _) = measure_exactly(&layered(&workload("queues", &["failed"]), Below, "unprofiled"));
    assert_partial(&job, "could not be profiled");
    assert!(
        number(&only(&job["devices"])["unknownSeconds"]) > 0.0,
        "work without times is not idleness: {job:#}"
    );
}

fn making_a_queue_waits_for_no_kernel() {
    let (job, _) = measure_exactly(workload("queues", &["beside"]).env("POCL_MAX_PTHREAD_COUNT", "1"));
    assert_eq!(only(&only(&job["processes"])["runtimes"])["status"], "RUNTIME_STATUS_ACTIVE");
}

fn profiling_cannot_be_observed() {
    let plain = finish(&mut workload("observer", &[])).succeeded();
    assert!(plain.stdout.contains("NULL) = -7") && !plain.stdout.contains("references <= 3 = 0"));
    let (job, measured) = measure_exactly(&workload("observer", &[]));
    assert_eq!(measured.stdout, plain.stdout);
    assert!(number(&only(&job["devices"])["kernelSeconds"]) > 0.0);
    assert_eq!(only(&only(&job["processes"])["runtimes"])["status"], "RUNTIME_STATUS_ACTIVE");
}

fn profiling_cannot_be_observed_under_a_stricter_runtime() {
    let mut command = layered(&workload("observer", &[]), Below, "strict");
    let (job, measured) = measure_exactly(&command);
    let plain = finish(&mut command).succeeded();
    assert!(plain.stdout.contains("1, &time, NULL) = -30") && plain.stdout.contains("bytes: -51"));
    let promised =
        |text: &str| Vec::from_iter(text.lines().filter(|it| !it.contains("references")).map(str::to_owned));
    assert_eq!(promised(&measured.stdout), promised(&plain.stdout));
    assert!(number(&only(&job["devices"])["kernelSeconds"]) > 0.0);
}

fn switching_profiling_works_as_without_the_shim() {
    let mut command = layered(&workload("observer", &["switches"]), Below, "switchable");
    let (job, measured) = measure_exactly(&command);
    let plain = finish(&mut command).succeeded();
    assert!(plain.stdout.contains("time != 0 = 1") && plain.stdout.contains("time != 0 = 0"));
    assert_eq!(measured.stdout, plain.stdout);
    assert!(items(&job["unseen"]).iter().all(|unseen| unseen["kind"] != "UNSEEN_KIND_DROPPED"), "{job:#}");
}

fn another_layer_keeps_working(place: LayerPosition) {
    let (_, finished) = measure_exactly(&layered(&workload("observer", &[]), place, ""));
    let kernels = &finished.accounts()[0]["kernels"];
    assert!(finished.stdout.ends_with(&format!("the other layer saw {kernels} kernels\n")), "{finished:#?}");
}

fn level_states_lists_devices_and_traces_none() {
    // Were it asked to profile, this runtime would refuse, and the adapter would say so.
    let mut command = layered(&workload("queues", &["ends-by", "finish"]), Below, "unprofiled");
    let (job, _) = measure(command.env("GPUTALLY_LEVEL", "states"));
    let process = only(&job["processes"]);
    assert_eq!(only(&process["runtimes"])["status"], "RUNTIME_STATUS_ACTIVE");
    assert_eq!(only(&process["devices"])["used"], true);
    assert!(
        COUNTS.iter().chain(&["idleSeconds"]).all(|field| only(&job["devices"])[field].is_null()),
        "{job:#}"
    );
    assert_eq!(number(&job["totals"]["gpuSync"]["calls"]), 1.0);
}

fn level_off_measures_nothing() {
    let plain = finish(&mut workload("observer", &[])).succeeded();
    let mut injected = workload("observer", &[]);
    assert_eq!(finish(injected.env("OPENCL_LAYERS", shim()).env("GPUTALLY_LEVEL", "off")), plain);
    let (job, _) = measure_with(gputally(), workload("queues", &["failed"]).env("GPUTALLY_LEVEL", "off"));
    assert!(job["host"].is_null() && items(&job["devices"]).is_empty(), "{job:#}");
}

fn listing_devices_is_no_use_of_them() {
    let (job, _) = measure(&workload("queues", &["list"]));
    assert!(job["host"].is_null() && items(&job["processes"]).is_empty(), "{job:#}");
}
