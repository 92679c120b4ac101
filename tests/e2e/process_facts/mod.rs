//! What the kernel says of processes: exit statuses, CPU use and suspension. Also the time spent compiling kernels.

mod cpu;
mod exits;
mod suspension;

use std::process::Command;

use libtest_mimic::Trial;

use crate::opencl::{POCL, on_pocl};
use crate::support::*;

pub fn cases() -> Vec<Trial> {
    let own = vec![case!(time_spent_compiling_is_named, POCL)];
    [own, cpu::cases(), exits::cases(), suspension::cases()].into_iter().flatten().collect()
}

fn time_spent_compiling_is_named() {
    let mut workload = on_pocl(Command::new(compile("workloads/opencl_compile.c", &["-lOpenCL"])), "pthread");
    let (job, finished) = measure(workload.env("POCL_KERNEL_CACHE", "0"));
    let own = number(&finished.accounts()[0]["compile"]);
    for seconds in [&job["host"]["gpuCompileSeconds"], &job["totals"]["gpuCompile"]["seconds"]] {
        assert_near("compile time", number(seconds), own, 0.05 * own);
    }
    assert_eq!(number(&job["totals"]["gpuCompile"]["calls"]), 1.0);
    assert!(number(&job["host"]["gpuRuntimeSeconds"]) > number(&job["host"]["gpuCompileSeconds"]));
    assert!(finished.stderr.contains("GPU API compile"), "{}", finished.stderr);
}
