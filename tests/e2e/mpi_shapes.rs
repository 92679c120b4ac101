//! MPI programs with sessions, with spawned ranks, or with little of their time in MPI's span.

use std::process::Command;

use libtest_mimic::Trial;
use serde_json::json;

use crate::support::Mpi::{Mpich, Open};
use crate::support::*;

pub fn cases() -> Vec<Trial> {
    vec![
        case!(every_use_of_a_session_is_measured("open work close", 1.0), Mpich.need()),
        case!(
            every_use_of_a_session_is_measured("open work init world finalize work close", 3.0),
            Mpich.need()
        ),
        case!(every_use_of_a_session_is_measured("init open work close world finalize", 2.0), Mpich.need()),
        case!(every_use_of_a_session_is_measured("init world open finalize work close", 2.0), Mpich.need()),
        case!(a_session_after_the_end_of_another_is_measured),
        case!(spawned_ranks_are_counted, Open.need(), Need::Root),
        case!(a_moment_in_mpi_gives_no_verdict_on_a_long_job, Mpich.need()),
    ]
}

fn run(steps: &str) -> Value {
    measure(Mpich.launch(2, Mpich.compile("workloads/mpi_shapes.c", &[])).args(steps.split(' '))).0
}

/// In each round of work, rank 0 sleeps for 0.75 s and rank 1 for 0.25 s.
fn every_use_of_a_session_is_measured(steps: &str, rounds: f64) {
    let job = run(steps);
    let useful = |rank| {
        let row = items(&job["processes"]).iter().find(|row| row["rank"] == rank).unwrap();
        number(&row["host"]["usefulSeconds"])
    };
    assert!(useful(0) >= 0.75 * rounds && useful(1) >= 0.25 * rounds, "{job:#}");
    let balance = (useful(0) + useful(1)) / 2.0 / useful(0);
    assert_near("load balance", number(&job["efficiency"]["mpiLoadBalance"]), balance, 0.1);
}

/// The real MPIs here cannot start again once they have ended.
fn a_session_after_the_end_of_another_is_measured() {
    let daemon = Daemon::start();
    let mut process = Running::start(&mut crate::lifetimes::steps(&daemon, "init finalize wait open recv"));
    daemon.process_when(process.pid(), |it| !it["totals"]["shutdownSeconds"].is_null());
    process.send_line("");
    daemon.process_when(process.pid(), |it| {
        it["totals"]["shutdownSeconds"].is_null() && number(&it["host"]["mpiSeconds"]) > 0.3
    });
}

fn spawned_ranks_are_counted() {
    // Ranks of different launches reach each other only over TCP.
    let mut command = Command::new("unshare");
    command.args(["--net", "sh", "-c", r#"ip link set lo up && exec "$@""#, "sh", "mpirun.openmpi"]);
    command.args(
        "--allow-run-as-root --oversubscribe --bind-to none --mca pml ob1 --mca btl self,tcp".split(' '),
    );
    command
        .args(["--mca", "btl_tcp_if_include", "lo", "-np", "2"])
        .arg(Open.compile("workloads/mpi_shapes.c", &[]));
    let (job, _) = measure(command.args(["init", "spawn", "finalize"]));
    let spawned = items(&job["processes"]).iter().filter(|row| row["spawned"] == true).count();
    assert_eq!(json!([job["localRanks"], job["totalRanks"], spawned]), json!([4, 4, 2]), "{job:#}");
}

fn a_moment_in_mpi_gives_no_verdict_on_a_long_job() {
    let verdict = &run("init finalize sleep")["verdict"];
    assert!(
        verdict["kind"] == "VERDICT_KIND_UNKNOWN" && verdict["reason"].to_string().contains("were measured"),
        "{verdict}"
    );
}
