//! What a checkpoint keeps across a restart, and what becomes of one that is partly unreadable.

use std::io::Read;

use flate2::Compression;
use flate2::read::{GzDecoder, GzEncoder};
use libtest_mimic::Trial;
use rustix::process::Signal;
use serde_json::json;

use super::{OFTEN, await_checkpoint, database, ended_job, id};
use crate::lifetimes::{has_ended, steps};
use crate::support::*;

pub fn cases() -> Vec<Trial> {
    vec![
        case!(a_job_goes_on_without("/job/judge", "4", None)),
        case!(a_job_goes_on_without("/job/running/*", "4", Some("a process"))),
        case!(a_job_goes_on_without("/job/usage/regions", "4", Some("the regions"))),
        case!(a_job_goes_on_without("/job/tenure/holdings", "4", Some("the allocation"))),
        case!(a_job_goes_on_without("/job/usage/ledger", "2", Some("the processes that had ended"))),
        case!(labels_are_bounded_and_outlast_their_process_and_the_daemon),
    ]
}

/// Changes the checkpoint of a running job. The daemon has other tests' jobs too.
fn edit_checkpoint(daemon: &Daemon, job: &str, edit: impl FnOnce(&mut Value)) {
    let database = database(daemon.dir());
    let packed: Vec<u8> = database
        .query_row("SELECT state FROM jobs WHERE running AND id = ?1", [job], |row| row.get(0))
        .unwrap();
    let mut state = serde_json::from_reader(GzDecoder::new(&packed[..])).unwrap();
    edit(&mut state);
    let mut packed = Vec::new();
    GzEncoder::new(state.to_string().as_bytes(), Compression::fast()).read_to_end(&mut packed).unwrap();
    database.execute("UPDATE jobs SET state = ?1 WHERE running AND id = ?2", (packed, job)).unwrap();
}

/// The job has one process that has ended and one that waits, with two MPI calls each.
fn a_job_goes_on_without(part: &str, mpi_calls: &str, lost: Option<&str>) {
    let mut daemon = Daemon::configured(OFTEN);
    let mut rank = Running::start(&mut steps(&daemon, "init barrier recv finalize"));
    daemon.process_when(rank.pid(), |listed| listed["threads"][0]["call"] == "MPI_Recv");
    let before = ended_job(&daemon, "init barrier barrier finalize");
    let job = id(&before["id"]);
    await_checkpoint(&daemon, job);
    daemon.stop(Signal::TERM);
    edit_checkpoint(&daemon, job, |state| {
        let process = state["job"]["running"].as_object().unwrap().keys().next().unwrap().clone();
        *state.pointer_mut(&part.replace('*', &process)).unwrap() = json!("of another form");
    });

    // The second restart shows that the next checkpoint is whole, and keeps the notice.
    for _ in 0..2 {
        daemon.restart();
        daemon.process_when(rank.pid(), |listed| listed["threads"][0]["call"] == "MPI_Recv");
        let report = daemon.query(&["report", job]);
        assert_eq!(report["state"], "JOB_STATE_RUNNING");
        assert_eq!(report["runningProcessCount"], 1);
        assert_eq!(report["host"]["mpiCalls"], mpi_calls);
        let unseen = report["unseen"].to_string();
        assert_eq!(unseen.contains("could not be read"), lost.is_some(), "{unseen}");
        assert!(unseen.contains(lost.unwrap_or_default()), "{unseen}");
        daemon.stop(Signal::TERM);
    }
    daemon.restart();
    assert!(rank.wait().success());
    assert_eq!(daemon.process_when(rank.pid(), has_ended)["state"], "PROCESS_STATE_EXITED");
}

fn labels_are_bounded_and_outlast_their_process_and_the_daemon() {
    let mut daemon = Daemon::configured(&format!("{OFTEN}[jobs]\nsurvey_every = '100ms'"));
    let account = "é".repeat(500);
    let slurm = [("SLURM_JOB_ID", "7"), ("SLURM_JOB_PARTITION", "gpu"), ("SLURM_JOB_ACCOUNT", &account)];
    let mut labelled = Running::start(
        steps(&daemon, "init recv finalize").envs(slurm).env("SLURM_JOB_NAME", "fit --token=sesame"),
    );
    let plain = Running::start(&mut steps(&daemon, "init recv finalize"));
    let job = id(&daemon.process_when(plain.pid(), |_| true)["jobId"]).to_owned();
    let stored = |daemon: &Daemon| {
        await_checkpoint(daemon, &job);
        let packed: Vec<u8> = database(daemon.dir())
            .query_row("SELECT detail FROM jobs WHERE id = ?1", [&job], |row| row.get(0))
            .unwrap();
        serde_json::from_reader::<_, Value>(GzDecoder::new(&packed[..])).unwrap()["labels"].take()
    };
    let labels = json!({"slurm_account": "é".repeat(127) + "…", "slurm_job_name": "fit --token=***", "slurm_partition": "gpu"});
    wait_for("the labels", || (stored(&daemon) == labels).then_some(()));
    assert!(labelled.wait().success());
    daemon.process_when(labelled.pid(), has_ended);
    daemon.stop(Signal::TERM);
    daemon.restart();
    assert_eq!(stored(&daemon), labels);
}
