//! OpenMP on LLVM's real runtime, and what is said where it cannot be measured.

mod locks;
mod offload;
mod regions;
mod teams;
mod unmeasured;

use std::path::{Path, PathBuf};
use std::process::Command;

use libtest_mimic::Trial;

use crate::support::*;

pub fn cases() -> Vec<Trial> {
    [teams::cases(), locks::cases(), offload::cases(), regions::cases(), unmeasured::cases()]
        .into_iter()
        .flatten()
        .collect()
}

/// The compiler and its libraries' directory, in the order in which `scripts/setup.sh` prefers them.
fn llvm() -> (&'static str, &'static str) {
    let all = [
        ("clang-19", "/usr/lib/llvm-19/lib"),
        ("clang-20", "/usr/lib/llvm-20/lib"),
        ("clang-18", "/usr/lib/llvm-18/lib"),
    ];
    all.into_iter().find(|(_, directory)| Path::new(directory).join("libomp.so").exists()).unwrap_or(all[0])
}

pub fn need_clang() -> Need {
    Need::Program(llvm().0)
}

pub fn clang(source: &str, flags: &[&str]) -> PathBuf {
    compile_with(llvm().0, &format!("workloads/{source}.c"), flags)
}

/// Waiting threads sleep, so that they take no core from those that are due to wake.
fn passive(mut command: Command) -> Command {
    command.env("OMP_WAIT_POLICY", "passive");
    command
}

fn scenario(program: &Path, name: &str) -> Command {
    let mut command = passive(Command::new(program));
    command.arg(name);
    command
}

fn teams(name: &str) -> Command {
    scenario(&clang("openmp_teams", &["-fopenmp"]), name)
}

pub fn two_ranks(source: &str, scenario: &str) -> Command {
    let shown = |what: &str| finish(Command::new("mpicc.openmpi").arg(what)).succeeded().stdout;
    let flags = format!("-fopenmp -DWITH_MPI {} {}", shown("--showme:compile"), shown("--showme:link"));
    let program = clang(source, &flags.split_whitespace().collect::<Vec<_>>());
    let mut command = passive(Mpi::Open.launch(2, program));
    command.arg(scenario);
    command
}

#[track_caller]
fn assert_says(job: &Value, parts: &[&str]) {
    let says = |gap: &Value| parts.iter().all(|part| gap["description"].as_str().unwrap().contains(part));
    assert!(items(&job["unseen"]).iter().any(says), "no {parts:?} in {:#}", job["unseen"]);
}
