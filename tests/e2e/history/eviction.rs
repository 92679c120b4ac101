//! Whose jobs and events go when the file is full.

use std::fs;

use libtest_mimic::Trial;
use rustix::process::Signal;

use super::{FILE, await_row, database, ended_job, id};
use crate::support::*;

const MAX_SIZE: u64 = 1_000_000;
const MODEST: u32 = 61_001;
/// FreeIPA's first subordinate UID.
const SUBORDINATE: &str = "2147483648 + n";

pub fn cases() -> Vec<Trial> {
    vec![
        case!(a_flood_deletes_only_its_own("jobs", "61002")),
        case!(a_flood_deletes_only_its_own("jobs", SUBORDINATE)),
        case!(a_flood_deletes_only_its_own("events", "61002")),
        case!(a_flood_deletes_only_its_own("events", "NULL")),
        case!(running_jobs_that_fill_the_file_cost_no_other_user),
    ]
}

/// A stopped daemon whose history has one ended job. It is not root's, who also has other tests' jobs.
fn stopped() -> Daemon {
    let mut daemon = Daemon::configured(&format!("history.max_size = {MAX_SIZE}"));
    let job = ended_job(&daemon, "init finalize");
    daemon.stop(Signal::TERM);
    let database = database(daemon.dir());
    database.execute("DELETE FROM jobs WHERE id != ?1", [id(&job["id"])]).unwrap();
    database.execute_batch("DELETE FROM events; UPDATE jobs SET number = 0, uid = 61003").unwrap();
    daemon
}

/// Copies the job for each `n` in the range. A greater `n` is later, and all are before the job.
fn add_jobs(daemon: &Daemon, range: [u32; 2], uid: &str, running: bool) {
    let values = format!(
        "NULL, n, 'copy:' || n, {uid}, boot, {running}, until_us - 1000000 + n, summary, detail, state, alias"
    );
    add(daemon, "jobs", range, &values);
}

/// `owner` is NULL for XIDs.
fn add_events(daemon: &Daemon, range: [u32; 2], owner: &str, kind: &str) {
    let body = format!(
        r#"json_object('sequence', n, 'time', json('{{"secs_since_epoch":1,"nanos_since_epoch":0}}'), 'owner', {owner},
           'kind', json('{kind}'), 'jobs', json_array(), 'message', hex(zeroblob(200)))"#
    );
    add(daemon, "events", range, &format!("n, until_us - 1000000 + n, {owner}, {body}, boot"));
}

fn add(daemon: &Daemon, table: &str, [first, last]: [u32; 2], values: &str) {
    let insert = format!(
        "WITH RECURSIVE copies (n) AS (SELECT {first} UNION ALL SELECT n + 1 FROM copies WHERE n < {last})
         INSERT INTO {table} SELECT {values} FROM jobs, copies WHERE number = 0"
    );
    database(daemon.dir()).execute_batch(&insert).unwrap();
}

fn count(daemon: &Daemon, rows: &str) -> u64 {
    database(daemon.dir()).query_row(&format!("SELECT count(*) FROM {rows}"), [], |row| row.get(0)).unwrap()
}

/// Has the daemon write, and waits until it has pruned after that.
fn end_a_job(daemon: &Daemon, job: &str) {
    daemon.query(&["register", job, "--user", "61003"]);
    daemon.query(&["end", job]);
    await_row(daemon.dir(), job, "NOT running");
    daemon.query(&["jobs", "--all"]);
}

fn a_flood_deletes_only_its_own(table: &str, owner: &str) {
    let mut daemon = stopped();
    add_jobs(&daemon, [1, 3], &MODEST.to_string(), false);
    add_events(&daemon, [1, 3], &MODEST.to_string(), r#"{"ProcessOutlivedJob":{"pid":1}}"#);
    add_events(&daemon, [4, 6], "NULL", r#"{"DeviceHealth":{"state":"Lost","reason":""}}"#);
    let flood = |daemon: &Daemon, first| match table {
        "jobs" => add_jobs(daemon, [first, first + 500], owner, false),
        _ => add_events(daemon, [first, first + 3000], owner, r#"{"Xid":{"code":31,"count":1}}"#),
    };
    flood(&daemon, 10_000);
    daemon.restart();
    let notices = |daemon: &Daemon| count(daemon, "events WHERE body LIKE '%The history is full at 1.0 MB%'");
    wait_for("the event", || (notices(&daemon) > 0).then_some(()));
    end_a_job(&daemon, "queue:1");
    flood(&daemon, 20_000);
    end_a_job(&daemon, "queue:2");
    end_a_job(&daemon, "queue:3");
    daemon.stop(Signal::TERM);

    assert!((MAX_SIZE / 2..=MAX_SIZE).contains(&fs::metadata(daemon.dir().join(FILE)).unwrap().len()));
    assert_eq!(count(&daemon, &format!("jobs WHERE uid = {MODEST}")), 3);
    assert_eq!(count(&daemon, "events WHERE sequence <= 6"), 6);
    let key = if table == "jobs" { "record" } else { "sequence" };
    let left = |range| count(&daemon, &format!("{table} WHERE {key} BETWEEN {range}"));
    assert!(left("10000 AND 19999") == 0 && left("20000 AND 29999") > 0);
    assert_eq!(notices(&daemon), 1);
}

fn running_jobs_that_fill_the_file_cost_no_other_user() {
    let mut daemon = stopped();
    add_jobs(&daemon, [1, 3], &MODEST.to_string(), false);
    daemon.restart();
    end_a_job(&daemon, "queue:1");
    add_jobs(&daemon, [100, 599], "61002", true);
    end_a_job(&daemon, "queue:2");
    assert!(fs::metadata(daemon.dir().join(FILE)).unwrap().len() > MAX_SIZE);
    assert_eq!(count(&daemon, "jobs WHERE id LIKE 'copy:%'"), 503);
}
