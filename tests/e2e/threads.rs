//! A process is in MPI while any of its threads is.

use std::process::Command;

use libtest_mimic::Trial;

use crate::openmp::{clang, need_clang};
use crate::support::*;

pub fn cases() -> Vec<Trial> {
    vec![
        case!(the_main_lane_has_every_threads_calls("turns")),
        case!(the_main_lane_has_every_threads_calls("overlap")),
        case!(the_main_lane_has_every_threads_calls("cancelled")),
        case!(a_rank_has_its_workers_calls_too, need_clang()),
    ]
}

/// Gives the job, and the workload's own account.
fn assert_rank_time(command: &mut Command) -> (Value, Value) {
    let (job, finished) = measure(command);
    let own = finished.accounts().remove(0);
    for figures in [&job, &job["regions"][0]] {
        let share = 1.0 - number(&figures["efficiency"]["mpiParallel"]);
        assert_near("time in MPI", share * number(&job["elapsedSeconds"]), number(&own["mpi"]), 0.08);
    }
    (job, own)
}

fn the_main_lane_has_every_threads_calls(scenario: &str) {
    let (job, own) = assert_rank_time(Command::new(compile_serial("workloads/turns.c")).arg(scenario));
    for seconds in [&job["host"]["mpiSeconds"], &job["regions"][0]["host"]["mpiSeconds"], &own["told"]] {
        assert_near("MPI time", number(seconds), number(&own["mpi"]), 0.08);
    }
}

fn a_rank_has_its_workers_calls_too() {
    let stub = compile("workloads/stub_mpi.c", &["-shared", "-fPIC"]);
    let program = clang("turns", &["-fopenmp", stub.to_str().unwrap()]);
    assert_rank_time(Command::new(program).arg("workers").env("OMP_WAIT_POLICY", "passive"));
}
