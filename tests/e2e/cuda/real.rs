//! NVIDIA's own headers, driver and CUPTI. With no GPU they show loading and safe failure, and no more.

use std::path::Path;
use std::process::Command;

use libtest_mimic::Trial;

use super::script::*;
use crate::support::*;

const LIBCUDA: &str = "libcuda/cuda-compat";

pub fn cases() -> Vec<Trial> {
    let libcuda = Need::Tool(LIBCUDA);
    vec![
        case!(our_declarations_match_the_headers(Cuda(11)), Cuda(11).need()),
        case!(our_declarations_match_the_headers(Cuda(12)), Cuda(12).need()),
        case!(our_declarations_match_the_headers(Cuda(13)), Cuda(13).need()),
        case!(cupti_is_found_beside_a_shared_runtime(Cuda(11), "11.0"), Cuda(11).need(), libcuda),
        case!(cupti_is_found_beside_a_shared_runtime(Cuda(12), "12"), Cuda(12).need(), libcuda),
        case!(cupti_is_found_beside_a_shared_runtime(Cuda(13), "13"), Cuda(13).need(), libcuda),
        case!(a_static_runtime_and_its_forked_child_load_the_shim, NEWEST.need(), libcuda),
    ]
}

fn our_declarations_match_the_headers(cuda: Cuda) {
    let checks = declaration_checks("shim/src/cuda/api.rs");
    // CUDA 11 has neither CUPTI's notice of its own end, nor graphs that a device launches.
    let is_newer =
        |line: &str| ["_STATE", "Instantiate", "INSTANTIATE"].iter().any(|part| line.contains(part));
    let checks = Vec::from_iter(checks.lines().filter(|line| cuda.0 > 11 || !is_newer(line))).join("\n");
    assert!(checks.lines().count() > 80);
    assert_compiles(
        Command::new("cc").args(cuda.includes()),
        &format!("#include \"cupti_records.h\"\n{checks}"),
    );
}

/// Runs the program on the real driver, bare and measured. Gives the job.
fn run_unchanged(program: &Path, arguments: &[&str], cupti: &str) -> Value {
    // For root, the driver would make /dev/nvidiactl on a machine that has none.
    let mut command = Command::new("setpriv");
    if rustix::process::geteuid().is_root() {
        command.args(["--bounding-set=-mknod", "--inh-caps=-mknod"]);
    }
    command.arg(program).args(arguments).env("GPUTALLY_CUPTI", cupti);
    command.env("LD_LIBRARY_PATH", tools(LIBCUDA)).env("CUDA_VISIBLE_DEVICES", "");
    let bare = finish(&mut command).succeeded();
    let (job, measured) = measure(&command);
    assert_eq!(measured.stdout, bare.stdout);
    job
}

#[track_caller]
fn assert_subscription_failed(process: &Value) {
    let (status, reason) = status(process);
    // Where this driver does find a GPU, the subscription works.
    if status != "ACTIVE" || !Path::new("/dev/nvidiactl").exists() {
        assert_eq!(status, "FAILED");
        assert!(reason.starts_with("cuptiSubscribe failed with CUPTI error "), "{reason}");
    }
}

fn cupti_is_found_beside_a_shared_runtime(cuda: Cuda, version: &str) {
    let directory = format!("{}/lib", cuda.directory("runtime"));
    let flags = [&format!("{directory}/libcudart.so.{version}"), &format!("-Wl,-rpath,{directory}"), "-ldl"];
    let job = run_unchanged(&cuda.compile("workloads/cuda_start.c", &flags), &[], "");
    assert_subscription_failed(&job["processes"][0]);
}

fn a_static_runtime_and_its_forked_child_load_the_shim() {
    let directory = format!("{}/lib", NEWEST.directory("runtime"));
    let flags = [&format!("{directory}/libcudart_static.a"), "-ldl", "-lrt", "-lstdc++"];
    let program = NEWEST.compile("workloads/cuda_start.c", &flags);
    let job = run_unchanged(&program, &["fork"], &format!("{directory}/libcupti.so.13"));
    let processes = items(&job["processes"]);
    assert_eq!(processes.len(), 2, "{job:#}");
    assert_subscription_failed(&processes[0]);
    assert!(status(&processes[1]).1.contains("forked"), "{job:#}");
}
