//! What outlasts a daemon: checkpoints, ended jobs and events.

mod checkpoints;
mod clock;
mod eviction;
mod released;
mod restarts;
mod storage;

use std::path::Path;
use std::time::{Duration, SystemTime};

use libtest_mimic::Trial;
use rusqlite::Connection;

use crate::lifetimes::{has_ended, steps};
use crate::support::{Daemon, Running, Value, wait_for};

const FILE: &str = "history.db";
const OFTEN: &str = "[history]\ncheckpoint_every = \"1s\"\n";

pub fn cases() -> Vec<Trial> {
    [
        checkpoints::cases(),
        clock::cases(),
        eviction::cases(),
        released::cases(),
        restarts::cases(),
        storage::cases(),
    ]
    .into_iter()
    .flatten()
    .collect()
}

fn database(directory: &Path) -> Connection {
    let database = Connection::open(directory.join(FILE)).unwrap();
    database.busy_timeout(Duration::from_secs(60)).unwrap();
    database
}

/// Waits until a row of the job passes an SQL condition.
fn await_row(directory: &Path, id: &str, condition: &str) {
    let query = format!("SELECT 1 FROM jobs WHERE id = ?1 AND {condition}");
    wait_for("the job's row", || database(directory).query_row(&query, [id], |_| Ok(())).ok());
}

/// Waits for a checkpoint with all that has happened so far.
fn await_checkpoint(daemon: &Daemon, id: &str) {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_micros();
    await_row(daemon.dir(), id, &format!("until_us > {now}"));
}

/// Runs a process to its end, and gives its job's report.
fn ended_job(daemon: &Daemon, script: &str) -> Value {
    let mut process = Running::start(&mut steps(daemon, script));
    assert!(process.wait().success());
    let listed = daemon.process_when(process.pid(), has_ended);
    daemon.query(&["report", id(&listed["jobId"])])
}

fn id(value: &Value) -> &str {
    value.as_str().unwrap()
}
