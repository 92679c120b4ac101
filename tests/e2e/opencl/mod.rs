//! The OpenCL adapter against PoCL. Each workload keeps its own account, to which the report is held.

mod counts;
mod harmless;
mod live;
mod overflow;
mod programs;

use std::path::{Path, PathBuf};
use std::process::Command;

use libtest_mimic::Trial;

use crate::support::{Finished, Need, Value, assert_near, compile, items, measure, number};

pub const POCL: Need = Need::File("/etc/OpenCL/vendors/pocl.icd");
const COUNTS: [&str; 7] = [
    "kernels",
    "copies",
    "fills",
    "hostToDeviceBytes",
    "deviceToHostBytes",
    "deviceToDeviceBytes",
    "filledBytes",
];

#[derive(Clone, Copy, PartialEq)]
enum LayerPosition {
    Above,
    Below,
}

pub fn cases() -> Vec<Trial> {
    [counts::cases(), live::cases(), overflow::cases(), harmless::cases(), programs::cases()]
        .into_iter()
        .flatten()
        .collect()
}

fn program(name: &str) -> PathBuf {
    compile(&format!("workloads/opencl_{name}.c"), &["-lOpenCL"])
}

/// Shows a command PoCL alone, with two threads for each device.
pub fn on_pocl(mut command: Command, devices: &str) -> Command {
    command.env("OCL_ICD_VENDORS", "/etc/OpenCL/vendors/pocl.icd").env("POCL_DEVICES", devices);
    command.env("POCL_CACHE_DIR", Path::new(env!("CARGO_TARGET_TMPDIR")).join("pocl"));
    command.env("POCL_MAX_PTHREAD_COUNT", "2");
    command
}

fn workload(name: &str, arguments: &[&str]) -> Command {
    let mut command = on_pocl(Command::new(program(name)), "pthread");
    command.args(arguments);
    command
}

/// The workload with another layer above or below the shim. A loader calls the last one first.
fn layered(workload: &Command, place: LayerPosition, quirk: &str) -> Command {
    let other = compile("workloads/opencl_layer.c", &["-shared", "-fPIC"]);
    let (other, ours) = (other.display(), "${LD_PRELOAD}");
    let layers =
        if place == LayerPosition::Below { format!("{other}:{ours}") } else { format!("{ours}:{other}") };
    let mut command = Command::new("sh");
    command.arg("-c").arg(format!("OPENCL_LAYERS={layers} exec \"$@\"")).arg("sh");
    command.arg(workload.get_program()).args(workload.get_args()).env("LAYER_QUIRK", quirk);
    command.envs(workload.get_envs().filter_map(|(name, value)| Some((name, value?))));
    command
}

#[track_caller]
pub fn only(list: &Value) -> &Value {
    let [item] = items(list) else { panic!("expected one item in {list:#}") };
    item
}

#[track_caller]
fn assert_counts(device: &Value, account: &Value) {
    for field in COUNTS.into_iter().filter(|field| !account[field].is_null()) {
        assert_eq!(number(&device[field]), number(&account[field]), "{field} in {device:#}");
    }
}

#[track_caller]
fn assert_times(device: &Value, account: &Value) {
    let expected = number(&account["kernelSeconds"]);
    assert!(expected > 0.0);
    assert_near("kernelSeconds", number(&device["kernelSeconds"]), expected, 0.02 * expected);
    assert_eq!(number(&device["estimatedSeconds"]), 0.0);
}

/// Measures a workload that uses one device, and checks the counts.
#[track_caller]
fn measure_exactly(workload: &Command) -> (Value, Finished) {
    let (job, finished) = measure(workload);
    assert_counts(only(&job["devices"]), &finished.accounts()[0]);
    (job, finished)
}

#[track_caller]
fn assert_partial(job: &Value, words: &str) {
    let runtime = only(&only(&job["processes"])["runtimes"]);
    assert_eq!(runtime["status"], "RUNTIME_STATUS_PARTIAL");
    assert!(runtime["reason"].as_str().unwrap().contains(words), "{runtime}");
}
