//! Waiting for a lock is not useful time.

use libtest_mimic::Trial;

use super::*;
use crate::scripted::unseen;

const OLD_RUNTIME: &str = "libomp-14/usr/lib/llvm-14/lib/libomp.so.5";

pub fn cases() -> Vec<Trial> {
    let (clang, old) = (need_clang(), Need::Tool(OLD_RUNTIME));
    vec![
        case!(only_work_is_useful("critical"), clang),
        case!(only_work_is_useful("ordered"), clang),
        case!(only_work_is_useful("lock"), clang),
        case!(only_work_is_useful("nested"), clang),
        case!(only_work_is_useful("tests"), clang),
        case!(only_work_is_useful_on_llvm_14("lock"), old),
        case!(only_work_is_useful_on_llvm_14("nested"), old),
        case!(only_work_is_useful_on_llvm_14("tests"), old),
        case!(a_free_lock_is_no_wait, clang),
        case!(a_deadlock_is_stalled, clang),
    ]
}

fn assert_only_work_is_useful(command: &Command) {
    let (job, finished) = measure(command);
    let all = 4.0 * number(&job["elapsedSeconds"]);
    let useful = number(&finished.accounts()[0]["useful"]);
    assert_near("parallel", number(&job["efficiency"]["parallel"]), useful / all, 0.05);
    assert_eq!(unseen(&job), [""; 0]);
}

fn only_work_is_useful(name: &str) {
    assert_only_work_is_useful(&scenario(&clang("openmp_locks", &["-fopenmp"]), name));
}

/// That runtime announces a failed `omp_test_lock` as the beginning of a wait.
fn only_work_is_useful_on_llvm_14(name: &str) {
    let program = compile("workloads/openmp_locks.c", &["-fopenmp"]);
    assert_only_work_is_useful(scenario(&program, name).env("LD_PRELOAD", tools(OLD_RUNTIME)));
}

/// On a crowded machine the thread loses the CPU inside some of its acquisitions, and those are waits.
fn a_free_lock_is_no_wait() {
    let command = scenario(&clang("openmp_locks", &["-fopenmp"]), "alone");
    wait_for("a run that is nearly all useful", || {
        (number(&measure(&command).0["efficiency"]["parallel"]) > 0.8).then_some(())
    });
}

fn a_deadlock_is_stalled() {
    let daemon = Daemon::configured("verdicts = { window = 2, stall_after = 2 }");
    let mut command = scenario(&clang("openmp_locks", &["-fopenmp"]), "deadlock");
    let running = Running::start(daemon.inject(&mut command));
    let waits = |thread: &Value| thread["state"] == "THREAD_STATE_OPENMP_LOCK";
    let process = daemon
        .process_when(running.pid(), |it| items(&it["threads"]).iter().filter(|it| waits(it)).count() == 2);
    let verdict = wait_for("a stall", || {
        let verdict = daemon.query(&["report", process["jobId"].as_str().unwrap()])["verdict"].take();
        (verdict["kind"] == "VERDICT_KIND_STALLED").then_some(verdict)
    });
    assert!(verdict["reason"].as_str().unwrap().contains("omp_set_lock"), "{verdict}");
}
