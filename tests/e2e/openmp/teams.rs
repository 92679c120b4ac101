//! Lanes and efficiencies, against the workload's own account.

use libtest_mimic::Trial;

use super::*;
use crate::scripted::{runtime_status, unseen};

pub fn cases() -> Vec<Trial> {
    let clang = need_clang();
    vec![
        case!(efficiencies_match("imbalance", 4, [1.0, 0.625]), clang),
        case!(efficiencies_match("serial", 4, [0.625, 1.0]), clang),
        case!(efficiencies_match("sizes", 4, [0.6, 0.79]), clang),
        case!(efficiencies_match("pause", 3, [0.67, 0.81]), clang),
        case!(only_work_is_useful("tasks", 3, 1.4), clang),
        case!(only_work_is_useful("nested", 4, 2.4), clang),
        case!(only_work_is_useful("league", 2, 0.6), clang),
        case!(threads_that_lead_in_turn_share_their_lanes, clang),
        case!(a_region_has_only_its_own_part_of_each_lane, clang),
        case!(a_forked_child_has_lanes_of_its_own, clang),
        case!(a_worker_turns_idle_when_its_region_ends, clang),
        case!(a_hybrid_program_is_measured("late"), clang, Mpi::Open.need()),
        case!(a_hybrid_program_is_measured("early"), clang, Mpi::Open.need()),
        case!(the_outermost_call_decides, clang, Mpi::Open.need()),
        case!(a_gcc_program_is_measured_on_llvms_runtime("$LD_PRELOAD:libomp.so.5"), clang),
        case!(a_gcc_program_is_measured_on_llvms_runtime("libomp.so.5:$LD_PRELOAD"), clang),
        case!(a_privately_loaded_runtime_is_measured, clang, Need::Tool("venv/bin/python")),
    ]
}

fn lanes(process: &Value) -> f64 {
    (1.0 + number(&process["host"]["openmp"]["workerSeconds"]) / number(&process["elapsedSeconds"])).round()
}

/// The program cannot time its runtime's start or its own exit, which are serial, and slow on a busy machine.
fn whole_account(job: &Value, finished: &Finished) -> Value {
    let mut own = finished.accounts().remove(0);
    let ends = number(&job["elapsedSeconds"]) - number(&own["span"]);
    assert!((-0.01..1.0).contains(&ends), "{ends}");
    for name in ["span", "useful"] {
        own[name] = (number(&own[name]) + ends).into();
    }
    own
}

/// Compares with the accounts of processes that each have `lanes` lanes.
#[track_caller]
fn assert_efficiencies(efficiency: &Value, accounts: &[Value], lanes: u32) {
    let sum = |name: &str| accounts.iter().map(|own| number(&own[name])).sum::<f64>();
    let all = f64::from(lanes) * (sum("span") - sum("mpi"));
    let (outside, before_scheduling) = (sum("useful"), all - sum("scheduling"));
    let before_barriers = before_scheduling - sum("barrier");
    for (name, expected) in [
        ("parallel", sum("useful") / (f64::from(lanes) * sum("span"))),
        ("openmpParallel", outside / all),
        ("openmpSerialization", outside / before_barriers),
        ("openmpLoadBalance", before_barriers / before_scheduling),
        ("openmpScheduling", before_scheduling / all),
    ] {
        assert_near(name, number(&efficiency[name]), expected, 0.03);
    }
}

/// The planned figures hold only as far as the machine wakes sleepers on time.
fn efficiencies_match(name: &str, threads: u32, [serialization, balance]: [f64; 2]) {
    let (job, finished) = measure(&teams(name));
    assert_efficiencies(&job["efficiency"], &[whole_account(&job, &finished)], threads);
    assert_near("serialisation", number(&job["efficiency"]["openmpSerialization"]), serialization, 0.2);
    assert_near("load balance", number(&job["efficiency"]["openmpLoadBalance"]), balance, 0.2);
    assert_eq!(lanes(&job["processes"][0]), f64::from(threads));
    assert_eq!(number(&job["totals"]["threads"]), f64::from(threads));
    assert_eq!(unseen(&job), [""; 0]);
    assert!(finished.stderr.contains("OpenMP parallel"), "{}", finished.stderr);
}

fn only_work_is_useful(name: &str, threads: u32, idle: f64) {
    let (job, finished) = measure(&teams(name));
    let own = &whole_account(&job, &finished);
    let all = f64::from(threads) * number(&own["span"]);
    assert_eq!(lanes(&job["processes"][0]), f64::from(threads));
    assert_near("parallel", number(&job["efficiency"]["parallel"]), number(&own["useful"]) / all, 0.03);
    assert_near("idle time", number(&job["host"]["openmp"]["serialIdleSeconds"]), idle, 0.2 * all);
}

/// Each leader's slot is free when the next starts, and a worker must not take it.
fn threads_that_lead_in_turn_share_their_lanes() {
    let (job, finished) = measure(&teams("threads"));
    assert_eq!(lanes(&job["processes"][0]), 2.0);
    assert_efficiencies(&job["efficiency"], &[whole_account(&job, &finished)], 2);
}

/// One worker is idle when the region begins, and two start inside it.
fn a_region_has_only_its_own_part_of_each_lane() {
    let (job, finished) = measure(&teams("marked"));
    assert_efficiencies(&job["regions"][0]["efficiency"], &finished.accounts(), 4);
}

fn a_forked_child_has_lanes_of_its_own() {
    let (job, finished) = measure(&teams("fork"));
    assert_eq!(finished.accounts().len(), 2);
    for (own, threads) in finished.accounts().iter().zip([2.0, 3.0]) {
        let process = items(&job["processes"]).iter().find(|process| process["pid"] == own["pid"]).unwrap();
        let (host, tolerance) = (&process["host"], 0.03 * threads * number(&own["span"]));
        assert_eq!(lanes(process), threads);
        assert_eq!(runtime_status(process, "OPENMP").0, "ACTIVE");
        assert_near(
            "barriers",
            number(&host["openmp"]["imbalanceSeconds"]),
            number(&own["barrier"]),
            tolerance,
        );
    }
}

fn a_worker_turns_idle_when_its_region_ends() {
    let daemon = Daemon::start();
    let mut process = Running::start(daemon.inject(&mut teams("live")));
    let time = |process: &Value, name: &str| process["host"]["openmp"][name].as_f64().unwrap_or(0.0);
    let worker_is = |process: &Value, state: &str| {
        let is = |thread: &Value| thread["openmpWorker"] == true && thread["state"] == state;
        items(&process["threads"]).iter().any(is)
    };
    assert_eq!(process.read_line(), "inside");
    daemon.process_when(process.pid(), |found| {
        worker_is(found, "THREAD_STATE_OPENMP_BARRIER") && time(found, "imbalanceSeconds") > 0.3
    });
    process.send_line("");
    assert_eq!(process.read_line(), "outside");
    let idle = |found: &Value| time(found, "serialIdleSeconds");
    let first =
        daemon.process_when(process.pid(), |found| worker_is(found, "THREAD_STATE_OPENMP_SERIAL_IDLE"));
    let later = daemon.process_when(process.pid(), |found| idle(found) > idle(&first) + 0.5);
    assert!(process.wait().success());
    let last = daemon.process_when(process.pid(), |found| !found["endTime"].is_null());
    for found in [&later, &last] {
        assert_near("barriers", time(found, "imbalanceSeconds"), time(&first, "imbalanceSeconds"), 0.1);
    }
}

fn hybrid(name: &str) -> Command {
    two_ranks("openmp_teams", name)
}

/// The workers start before `MPI_Init` or after it, and more of them after `MPI_Finalize`.
fn a_hybrid_program_is_measured(start: &str) {
    let (job, finished) = measure(&hybrid(start));
    let accounts = finished.accounts();
    assert_efficiencies(&job["efficiency"], &accounts, 2);
    let outside = |own: &Value| 1.0 - number(&own["mpi"]) / number(&own["span"]);
    let mean = (outside(&accounts[0]) + outside(&accounts[1])) / 2.0;
    assert_near("MPI parallel", number(&job["efficiency"]["mpiParallel"]), mean, 0.03);
    assert_near("MPI parallel", mean, 0.8, 0.1);
}

/// MPI in a task that runs at a barrier, and a parallel region inside an MPI call.
fn the_outermost_call_decides() {
    let (job, finished) = measure(&hybrid("nesting"));
    let mpi: f64 = finished.accounts().iter().map(|own| number(&own["mpi"])).sum();
    assert!(mpi > 1.2, "{mpi}");
    assert_near("MPI time", number(&job["host"]["mpiSeconds"]), mpi, 0.1);
    assert_eq!(number(&job["host"]["mpiCalls"]), 4.0);
}

fn a_gcc_program_is_measured_on_llvms_runtime(preload: &str) {
    let program = compile("workloads/openmp_teams.c", &["-fopenmp"]);
    let mut command = passive(Command::new("sh"));
    command.arg("-c").arg(format!("LD_PRELOAD={preload} exec \"$0\" imbalance")).arg(program);
    let (job, finished) = measure(&command);
    assert_efficiencies(&job["efficiency"], &[whole_account(&job, &finished)], 4);
    assert_eq!(unseen(&job), [""; 0]);
}

fn a_privately_loaded_runtime_is_measured() {
    let library = clang("openmp_teams", &["-fopenmp", "-shared", "-fPIC"]);
    let script = "import ctypes, sys; ctypes.CDLL(sys.argv[1]).main(1, (ctypes.c_char_p * 1)(b'imbalance'))";
    let mut command = passive(Command::new(tools("venv/bin/python")));
    let (job, finished) = measure(command.args(["-c", script]).arg(library));
    assert_efficiencies(&job["efficiency"], &[whole_account(&job, &finished)], 4);
}
