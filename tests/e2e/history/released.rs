//! What earlier releases stored still opens whole.
//!
//! Each folder in `tests/fixtures/history` has a release's configuration, a database that its daemon wrote
//! before it was killed, and what it had said of the ended jobs and the events. They are never changed.

use std::fs;

use libtest_mimic::Trial;
use rustix::process::Signal;

use super::{FILE, database, id};
use crate::support::*;

pub fn cases() -> Vec<Trial> {
    vec![
        case!(ended_jobs_and_events_read_as_they_did("1")),
        case!(a_running_jobs_checkpoint_is_taken_up("1")),
    ]
}

/// A daemon on a copy of the release's files, and the release's own answers.
fn upgraded(release: &str, boot: &str) -> (Daemon, Value) {
    let stored = |name: &str| fs::read(repo(&format!("tests/fixtures/history/{release}/{name}"))).unwrap();
    let mut daemon = Daemon::configured(&String::from_utf8(stored("gputally.toml")).unwrap());
    daemon.stop(Signal::TERM);
    fs::write(daemon.dir().join(FILE), stored(FILE)).unwrap();
    database(daemon.dir()).execute("UPDATE jobs SET boot = ?1 WHERE running", [boot]).unwrap();
    daemon.restart();
    (daemon, serde_json::from_slice(&stored("answers.json")).unwrap())
}

/// A later release may add fields, and nothing else.
#[track_caller]
fn assert_keeps(now: &Value, then: &Value, path: &str) {
    match then {
        Value::Object(fields) => {
            fields.iter().for_each(|(name, then)| assert_keeps(&now[name], then, &format!("{path}.{name}")));
        }
        Value::Array(list) => {
            assert_eq!(items(now).len(), list.len(), "{path}");
            items(now).iter().zip(list).for_each(|(now, then)| assert_keeps(now, then, path));
        }
        _ => assert_eq!(now, then, "{path}"),
    }
}

fn ended_jobs_and_events_read_as_they_did(release: &str) {
    let (daemon, answers) = upgraded(release, "another");
    assert!(!items(&answers["ended"]).is_empty() && !items(&answers["events"]).is_empty());
    for then in items(&answers["ended"]) {
        assert_keeps(&daemon.query(&["report", id(&then["id"]), "--timeline"]), then, "job");
    }
    let events = daemon.query(&["events"]);
    for (now, then) in
        items(&events["events"])[..items(&answers["events"]).len()].iter().zip(items(&answers["events"]))
    {
        assert_keeps(now, then, "event");
    }
}

fn a_running_jobs_checkpoint_is_taken_up(release: &str) {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap();
    let (daemon, answers) = upgraded(release, boot.trim());
    let then = &answers["running"];
    // Only a daemon that has read the checkpoint looks for the job's process.
    let job = wait_for("the process to be missed", || {
        Some(daemon.query(&["report", id(&then["id"])])).filter(|job| job["runningProcessCount"] == 0)
    });
    assert!(!daemon.log().contains("ends at its last checkpoint"), "{}", daemon.log());
    assert_eq!(job["totals"]["mpi"]["calls"], then["totals"]["mpi"]["calls"]);
    assert_eq!(job["processes"][0]["pid"], then["processes"][0]["pid"]);
}
