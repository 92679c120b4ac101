//! NVTX ranges, through NVIDIA's own headers and Python package.

use std::process::Command;

use libtest_mimic::Trial;
use serde_json::json;

use super::{assert_drops, assert_regions, serial_mpi};
use crate::support::*;

pub fn cases() -> Vec<Trial> {
    let headers = Need::Tool("nvtx/nvidia");
    vec![
        case!(every_kind_of_range_is_a_region, headers),
        case!(misused_ranges_are_counted, headers),
        case!(ranges_are_left_alone_unless_asked_for, headers),
        case!(the_python_package_makes_regions, Need::Tool("venv/bin/python")),
        case!(another_tools_hook_is_kept),
        case!(a_mistyped_switch_is_refused),
    ]
}

fn ranges() -> Command {
    let include = format!("-isystem{}", tools("nvtx/nvidia/cu13/include").display());
    Command::new(compile("workloads/nvtx_ranges.c", &[&include, &serial_mpi()]))
}

fn every_kind_of_range_is_a_region() {
    let (job, finished) = measure(ranges().env("GPUTALLY_NVTX", "1"));
    let pushed = [("outer", 2, 3), ("lib:registered", 2, 1), ("wide é 🙂", 1, 2), ("left open", 1, 0)];
    let started = [("overlap", 2, 1), ("λ:w", 1, 2), ("handed", 1, 0)];
    assert_regions(&job, &[&pushed[..], &started].concat());
    assert_drops(&job, [0, 0]);
    assert_eq!(finished.accounts(), [json!({"levels": [0, 0, 1, 0, 1, 0]})]);
}

fn misused_ranges_are_counted() {
    let (job, finished) = measure(ranges().arg("misuse").env("GPUTALLY_NVTX", "1"));
    assert_regions(&job, &[("kept", 1, 1), ("deep", 999, 0)]);
    assert_drops(&job, [4 + 100, 2]);
    assert_eq!(finished.accounts(), [json!({"pop": -1})]);
}

fn ranges_are_left_alone_unless_asked_for() {
    let (job, finished) = measure(&ranges());
    assert_regions(&job, &[]);
    assert_eq!(finished.stdout, finish(&mut ranges()).succeeded().stdout);
}

fn the_python_package_makes_regions() {
    let mut command = Command::new(tools("venv/bin/python"));
    let (job, _) = measure(command.arg(repo("tests/workloads/nvtx_ranges.py")).env("GPUTALLY_NVTX", "1"));
    assert_regions(
        &job,
        &[("decorated", 2, 0), ("model:inside", 2, 0), ("pushed", 1, 0), ("model:started", 1, 0)],
    );
    assert_drops(&job, [0, 0]);
}

fn another_tools_hook_is_kept() {
    let env =
        |hook| finish(gputally().arg("env").env("GPUTALLY_NVTX", "on").env("NVTX_INJECTION64_PATH", hook));
    let (ours, theirs) = (env("").succeeded(), env("/profiler.so").succeeded());
    assert!(ours.stdout.contains("export NVTX_INJECTION64_PATH=") && ours.stdout.contains("GPUTALLY_NVTX=1"));
    assert!(!theirs.stdout.contains("NVTX") && theirs.stderr.contains("another tool"), "{theirs:?}");
}

fn a_mistyped_switch_is_refused() {
    let refused = finish(gputally().arg("env").env("GPUTALLY_NVTX", "ture"));
    assert!(!refused.status.success() && refused.stderr.contains("set it to 1 or 0"), "{refused:?}");
}
