//! Jobs whose ranks are spread over several daemons, judged by `gputally report --merge`.

use std::path::Path;
use std::process::Command;

use libtest_mimic::Trial;

use super::batch::{BatchJob, Workplace};
use super::{
    CONFIG, QUIET, THRESHOLD, await_verdict, claims_a_hang, diagnosis_kind, launch, says, verdict_events,
};
use crate::support::Mpi::Open;
use crate::support::{Daemon, Running, Value, case, finish, gputally, items, scratch, shim, wait_for};

pub fn cases() -> Vec<Trial> {
    vec![
        case!(the_odd_rank_is_named_wherever_it_runs(&[0, 1, 2]), Open.need()),
        case!(the_odd_rank_is_named_wherever_it_runs(&[1, 2, 0]), Open.need()),
        case!(a_node_without_ranks_leaves_a_deadlock_standing, Open.need()),
        case!(a_rank_that_died_on_another_node_is_named, Open.need()),
        case!(reports_saved_at_different_times_make_no_deadlock, Open.need()),
        case!(a_job_with_ranks_elsewhere_is_only_waiting, Open.need()),
    ]
}

/// Registers a rank with the daemon in `$NODES` at its place. The shell outlives the rank, as a job's script would.
const RANK_SCRIPT: &str = r#"
    node=$(echo "$NODES" | cut -d: -f$((OMPI_COMM_WORLD_RANK + 1)))
    GPUTALLY_RUNTIME_DIR=$node "$GPUTALLY" register test:1 --user "$(id -u)" --pid $$ --nodes "$NODE_COUNT"
    LD_PRELOAD=$SHIM GPUTALLY_SOCKETS=$node/shim.sock "$@"
    exec sleep 600"#;

/// One Open MPI job, of which each daemon has one rank.
pub struct SpreadJob {
    _ranks: BatchJob,
    pub daemons: Vec<Daemon>,
}

impl SpreadJob {
    pub const ID: &str = "test:1";

    /// `placement` has each rank's node. `config` adds to the daemons' short thresholds.
    pub fn start(config: &str, placement: &[usize], program: &str) -> Self {
        let daemons: Vec<_> =
            placement.iter().map(|_| Daemon::configured(&format!("{CONFIG}{config}"))).collect();
        let nodes: Vec<_> = placement.iter().map(|&node| daemons[node].dir().to_str().unwrap()).collect();
        let (place, plain) = (Workplace::new(QUIET * 2), launch(Open, 1, program));
        let mut command = Open.launch(placement.len().try_into().unwrap(), "sh");
        command.args(["-c", RANK_SCRIPT, "sh"]).args(plain.get_args().skip(2));
        command.env("NODES", nodes.join(":")).env("NODE_COUNT", nodes.len().to_string());
        command.env("GPUTALLY", gputally().get_program()).env("SHIM", shim());
        place.enter(&mut command).env("OMPI_MCA_orte_enable_recovery", "1");
        let ranks = BatchJob::start(command, place, |_| Self::ID.to_owned());
        for daemon in &daemons {
            wait_for("the node's rank", || {
                (!items(&ranks.report(daemon)["processes"]).is_empty()).then_some(())
            });
        }
        Self { _ranks: ranks, daemons }
    }
}

/// Saves a node's report in `directory`, and gives that node's own verdict.
fn save(daemon: &Daemon, node: usize, directory: &Path) -> Value {
    let mut report = daemon.query(&["report", SpreadJob::ID]);
    std::fs::write(directory.join(format!("n{node}.json")), report.to_string()).unwrap();
    report["verdict"].take()
}

fn merge(directory: &Path) -> Value {
    let answer = finish(gputally().args(["report", "--json", "--merge"]).arg(directory)).succeeded();
    serde_json::from_str::<Value>(&answer.stdout).unwrap()["verdict"].take()
}

/// Merges the daemons' reports until the result is `STALLED`.
#[track_caller]
fn merged_stall(daemons: &[Daemon]) -> Value {
    let directory = scratch();
    let ask = || {
        for (node, daemon) in daemons.iter().enumerate() {
            save(daemon, node, directory.path());
        }
        merge(directory.path())
    };
    await_verdict("a merged stall", ask, |verdict| says(verdict, "STALLED", &[]))
}

#[track_caller]
fn assert_blames(verdict: &Value, diagnosis: &str, rank: usize, words: &[&str]) {
    assert_eq!(diagnosis_kind(verdict), diagnosis, "{verdict:#}");
    assert_eq!(items(&verdict["diagnosis"]["culpritRanks"]), [rank], "{verdict:#}");
    assert!(says(verdict, "STALLED", words), "{verdict:#}");
}

/// The last rank is in `MPI_Recv`, and the others in `MPI_Barrier`.
fn the_odd_rank_is_named_wherever_it_runs(placement: &[usize]) {
    let job = SpreadJob::start("", placement, "messages.c receive_beside_barrier");
    assert_blames(&merged_stall(&job.daemons), "DEADLOCK", 2, &["0-1", "MPI_Barrier", "rank 2", "MPI_Recv"]);
}

fn a_node_without_ranks_leaves_a_deadlock_standing() {
    let daemons = [(); 2].map(|()| Daemon::configured(CONFIG));
    let ranks = launch(Open, 3, "messages.c receive_beside_barrier");
    let _ranks =
        BatchJob::register(&daemons[0], SpreadJob::ID, Workplace::new(QUIET), r#"exec "$@""#, &ranks);
    let sleeper = Running::start(daemons[1].inject(&mut Command::new("cat")));
    let (user, pid) = (rustix::process::geteuid().as_raw().to_string(), sleeper.pid().to_string());
    daemons[0].query(&["register", SpreadJob::ID, "--user", &user, "--nodes", "2"]);
    daemons[1].query(&["register", SpreadJob::ID, "--user", &user, "--nodes", "2", "--pid", &pid]);
    assert_blames(&merged_stall(&daemons), "DEADLOCK", 2, &["MPI_Barrier", "MPI_Recv"]);
}

fn a_rank_that_died_on_another_node_is_named() {
    let job = SpreadJob::start("", &[0, 1], "halo.c killed");
    assert_blames(&merged_stall(&job.daemons), "PEER_GONE", 1, &["MPI_Allreduce", "rank 1"]);
}

/// The ranks work in turns, and each node's report is saved while its rank waits for the other.
fn reports_saved_at_different_times_make_no_deadlock() {
    let (job, directory) = (SpreadJob::start("", &[0, 1], "blockers.c turns"), scratch());
    for node in [1, 0] {
        let ask = || save(&job.daemons[node], node, directory.path());
        await_verdict("the rank's wait", ask, |verdict| says(verdict, "WAITING", &["MPI_Recv"]));
        std::thread::sleep(THRESHOLD / 2);
        assert!(says(&ask(), "WAITING", &["MPI_Recv"]));
    }
    let verdict = merge(directory.path());
    assert!(!claims_a_hang(&verdict), "{verdict:#}");
}

fn a_job_with_ranks_elsewhere_is_only_waiting() {
    let job = SpreadJob::start("", &[0, 1], "messages.c receive_cycle");
    merged_stall(&job.daemons);
    for daemon in &job.daemons {
        let ask = || daemon.query(&["report", SpreadJob::ID])["verdict"].take();
        let verdict = await_verdict("the node's own verdict", ask, |it| says(it, "WAITING", &["MPI_Recv"]));
        let reach = &verdict["evidence"]["reach"];
        assert_eq!(diagnosis_kind(&verdict), "INCOMPLETE", "{verdict:#}");
        assert_eq!((&reach["ranks"], &reach["totalRanks"]), (&1.into(), &2.into()));
        assert!(!verdict_events(daemon, SpreadJob::ID).contains(&"STALLED".into()));
    }
}
