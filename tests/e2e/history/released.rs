//! What earlier releases stored still opens whole.
//!
//! Each directory in `tests/fixtures/history` has a release's configuration, a database that its daemon wrote
//! while jobs ran, and what it had said of the jobs and the events. They are never changed.
//! `record.sh` there makes a new one.

use std::fs;

use libtest_mimic::Trial;
use rustix::process::Signal;

use super::{FILE, database, id};
use crate::support::*;

pub fn cases() -> Vec<Trial> {
    vec![
        case!(ended_jobs_and_events_read_as_they_did("1")),
        case!(a_running_jobs_checkpoint_is_taken_up("1")),
        case!(ended_jobs_and_events_read_as_they_did("2")),
        case!(a_running_jobs_checkpoint_is_taken_up("2")),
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
        // The first release's ratios for OpenMP in a rank did not multiply. They come from sums, which are compared.
        Value::Object(fields)
            if fields.contains_key("openmpParallel") && fields.contains_key("mpiParallel") =>
        {
            let is_corrected = |name: &str| name == "parallel" || name.starts_with("openmp");
            for (name, then) in fields {
                assert!(
                    if is_corrected(name) {
                        now[name].is_number()
                    } else {
                        now[name].as_f64() == then.as_f64()
                    },
                    "{path}.{name}"
                );
            }
        }
        Value::Object(fields) => {
            fields.iter().for_each(|(name, then)| assert_keeps(&now[name], then, &format!("{path}.{name}")));
        }
        Value::Array(list) => {
            assert_eq!(items(now).len(), list.len(), "{path}");
            items(now).iter().zip(list).for_each(|(now, then)| assert_keeps(now, then, path));
        }
        Value::Number(then) => assert_eq!(now.as_f64(), then.as_f64(), "{path}"),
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
    let running = &answers["running"];
    for then in running.as_array().map_or(std::slice::from_ref(running), Vec::as_slice) {
        // Only a daemon that has read the checkpoint looks for the job's processes.
        let job = wait_for("the processes to be missed", || {
            Some(daemon.query(&["report", id(&then["id"])])).filter(|job| job["runningProcessCount"] == 0)
        });
        assert!(!daemon.log().contains("ends at its last checkpoint"), "{}", daemon.log());
        assert_eq!(job["startTime"], then["startTime"]);
        assert_eq!(job["processes"][0]["pid"], then["processes"][0]["pid"]);
        // A rank that polls made more calls between the answer and the checkpoint.
        if !then["verdict"]["reason"].to_string().contains("polls") {
            assert_eq!(job["totals"]["mpi"]["calls"], then["totals"]["mpi"]["calls"]);
        }
        assert_eq!(job["allocation"]["evidence"], then["allocation"]["evidence"]);
        assert_same(
            &job["devices"],
            &then["devices"],
            &["deviceId", "allocated", "kernels", "hostToDeviceBytes"],
        );
        assert_same(&job["regions"], &then["regions"], &["name", "entries"]);
    }
}

/// Two lists agree in these fields.
#[track_caller]
fn assert_same(now: &Value, then: &Value, fields: &[&str]) {
    let pick = |list: &Value| -> Vec<Value> {
        let rows = list.as_array().into_iter().flatten();
        rows.flat_map(|row| fields.iter().map(|field| row[field].clone())).collect()
    };
    assert_eq!(pick(now), pick(then));
}
