//! The system's clock is set, or is wrong from the start. Only the programs under test see that.

use std::os::unix::fs::FileExt;
use std::process::Command;
use std::time::{Instant, SystemTime};

use libtest_mimic::Trial;
use rustix::process::Signal;

use super::{await_row, database, ended_job, id};
use crate::lifetimes::{reach, steps};
use crate::support::*;

const HOUR: i64 = 3600;
const DAY: i64 = 24 * HOUR;
const YEAR: i64 = 365 * DAY;
const JOB: &str = "queue:1";

pub fn cases() -> Vec<Trial> {
    vec![
        case!(a_jump_changes_no_duration(HOUR, "running")),
        case!(a_jump_changes_no_duration(-HOUR, "running")),
        case!(a_jump_changes_no_duration(40 * DAY, "stopped")),
        case!(a_jump_changes_no_duration(-40 * DAY, "stopped")),
        case!(a_brief_jump_deletes_nothing("running")),
        case!(a_brief_jump_deletes_nothing("stopped")),
        case!(a_brief_jump_deletes_nothing("rebooted")),
        case!(stamps_are_put_right_with_the_clock(-50 * YEAR)),
        case!(stamps_are_put_right_with_the_clock(50 * YEAR)),
        case!(a_job_from_the_future_gives_up_its_id_and_grows_old),
        case!(slurms_epilog_ends_a_job_across_a_jump(40 * DAY), Need::Root),
        case!(slurms_epilog_ends_a_job_across_a_jump(-HOUR), Need::Root),
    ]
}

/// A daemon whose clock the test sets.
struct Node {
    daemon: Daemon,
    offset: tempfile::NamedTempFile,
}

fn offset_clock(command: &mut Command, offset: &tempfile::NamedTempFile) {
    command.env("LD_PRELOAD", compile("workloads/clock_offset.c", &["-shared", "-fPIC"]));
    command.env("CLOCK_OFFSET", offset.path());
}

impl Node {
    fn start(config: &str, seconds: i64) -> Self {
        let offset = tempfile::NamedTempFile::new().unwrap();
        offset.as_file().write_all_at(&seconds.to_ne_bytes(), 0).unwrap();
        Self { daemon: Daemon::configured_with(config, |command| offset_clock(command, &offset)), offset }
    }

    /// Sets the clock ahead of the true time, while the daemon is "running", "stopped" or "rebooted".
    fn set_clock(&mut self, seconds: i64, daemon_is: &str) {
        if daemon_is != "running" {
            self.daemon.stop(Signal::TERM);
        }
        if daemon_is == "rebooted" {
            let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap();
            let (boot, earlier) = (boot.trim(), fastrand::u64(..));
            let rename = format!(
                "UPDATE jobs SET boot = '{earlier}' WHERE boot = '{boot}';
                 UPDATE events SET boot = '{earlier}' WHERE boot = '{boot}';
                 UPDATE calendar SET body = replace(body, '{boot}', '{earlier}')"
            );
            database(self.daemon.dir()).execute_batch(&rename).unwrap();
        }
        self.offset.as_file().write_all_at(&seconds.to_ne_bytes(), 0).unwrap();
        if daemon_is != "running" {
            self.daemon.restart();
        }
        // A job's end makes the daemon read its clock, and write and prune its history.
        let marker = format!("marker:{}", fastrand::u64(..));
        self.register(&marker, &[]);
        self.daemon.query(&["end", &marker]);
        await_row(self.daemon.dir(), &marker, "NOT running");
        self.daemon.query(&["jobs", "--all"]);
    }

    fn register(&self, job: &str, flags: &[&str]) {
        let user = rustix::process::geteuid().as_raw().to_string();
        self.daemon.query(&[&["register", job, "--user", &user, "--devices", ""], flags].concat());
    }

    fn rows(&self, job: &str) -> u64 {
        let query = "SELECT count(*) FROM jobs WHERE id = ?1";
        database(self.daemon.dir()).query_row(query, [job], |row| row.get(0)).unwrap()
    }
}

fn now() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs_f64()
}

fn seconds(stamp: &Value) -> f64 {
    let stamp: pbjson_types::Timestamp = serde_json::from_value(stamp.clone()).unwrap();
    stamp.seconds as f64 + f64::from(stamp.nanos) / 1e9
}

/// Every stamp in the report is from `since` to now, by a clock that is `ahead` seconds ahead.
#[track_caller]
fn assert_stamped(job: &Value, since: f64, ahead: i64) {
    let both = |of: &Value| [of["startTime"].clone(), of["endTime"].clone()];
    let spans: Vec<_> = items(&job["processes"]).iter().chain([job]).map(both).collect();
    assert!(spans.iter().all(|[start, end]| seconds(start) <= seconds(end)), "{job:#}");
    for stamp in spans.iter().flatten().chain([&job["verdict"]["since"]]) {
        assert!((since - 0.5..now() + 0.5).contains(&(seconds(stamp) - ahead as f64)), "{stamp} in {job:#}");
    }
}

fn a_jump_changes_no_duration(jump: i64, daemon_is: &str) {
    let (mut node, began) = (Node::start("", 0), now());
    let mut rank = Running::start(&mut steps(&node.daemon, "wait init wait finalize"));
    node.register(JOB, &["--pid", &rank.pid().to_string()]);
    rank.send_line("");
    reach(&mut rank, "init");
    node.daemon.process_when(rank.pid(), |_| true);
    let jumping = Instant::now();
    node.set_clock(jump, daemon_is);
    let least = jumping.elapsed().as_secs_f64();
    assert!(rank.wait().success());
    node.daemon.query(&["end", JOB]);

    let job = node.daemon.query(&["report", JOB]);
    assert_stamped(&job, began, jump);
    let lasted = seconds(&job["endTime"]) - seconds(&job["startTime"]);
    for length in [lasted, number(&job["elapsedSeconds"]), number(&job["allocation"]["heldSeconds"])] {
        assert!((least..now() - began).contains(&length), "{length} in {job:#}");
    }
}

fn a_brief_jump_deletes_nothing(daemon_is: &str) {
    let mut node = Node::start("", 0);
    let job = ended_job(&node.daemon, "init finalize");
    await_row(node.daemon.dir(), id(&job["id"]), "NOT running");
    node.set_clock(40 * DAY, daemon_is);
    node.set_clock(0, "running");
    assert_eq!(node.rows(id(&job["id"])), 1);
    assert_eq!(node.daemon.query(&["report", id(&job["id"])]), job);
}

fn stamps_are_put_right_with_the_clock(wrong: i64) {
    let (began, mut node) = (now(), Node::start("", wrong));
    let mut rank = Running::start(&mut steps(&node.daemon, "init wait finalize"));
    let job = id(&node.daemon.process_when(rank.pid(), |_| true)["jobId"]).to_owned();
    let event =
        |node: &Node| items(&node.daemon.query(&["events", "--job", &job])["events"]).first().cloned();
    wait_for("the first verdict", || event(&node));
    assert!(rank.wait().success());
    await_row(node.daemon.dir(), &job, "NOT running");

    for daemon_is in ["running", "stopped", "rebooted"] {
        node.set_clock(0, daemon_is);
        assert_stamped(&node.daemon.query(&["report", &job]), began, 0);
        assert!((began..now()).contains(&seconds(&event(&node).unwrap()["time"])), "{daemon_is}");
        for list in ["jobs", "events"] {
            let lists = |since| {
                node.daemon.query(&[list, "--since", since]).to_string().contains(&format!("\"{job}\""))
            };
            assert!(lists("1h") && !lists("1ms"), "{list}, {daemon_is}");
        }
    }
}

fn a_job_from_the_future_gives_up_its_id_and_grows_old() {
    let mut node = Node::start("history.keep_for = '3s'", 50 * YEAR);
    node.register(JOB, &["--command", "first"]);
    node.daemon.query(&["end", JOB]);
    node.set_clock(0, "rebooted");
    node.register(JOB, &["--command", "second"]);
    node.set_clock(0, "rebooted");
    let latest = "SELECT until_us FROM jobs WHERE id = ?1 ORDER BY record DESC";
    let latest = database(node.daemon.dir()).query_row(latest, [JOB], |row| row.get::<_, f64>(0));
    // A slow machine may have let both grow old already.
    assert!(latest.unwrap_or(0.0) / 1e6 < now());
    wait_for("daemons that each live briefly to delete both", || {
        node.set_clock(0, "stopped");
        (node.rows(JOB) == 0).then_some(())
    });
}

fn slurms_epilog_ends_a_job_across_a_jump(jump: i64) {
    let (directory, began) = (scratch(), now());
    let config =
        format!("[slurm]\nspool_dir = '{0}/spool'\nreport_dir = '{0}/reports'", directory.path().display());
    let mut node = Node::start(&config, 0);
    let hook = |node: &Node, name| {
        let mut command = node.daemon.client();
        command.args(["slurm", name, "--config"]).arg(node.daemon.config_file());
        command.envs([("SLURM_JOB_ID", "920001"), ("SLURM_JOB_USER", "root"), ("SLURMD_NODENAME", "n1")]);
        offset_clock(command.envs([("SLURM_JOB_UID", "0"), ("SLURM_JOB_GID", "0")]), &node.offset);
        finish(&mut command).succeeded();
    };
    hook(&node, "prolog");
    await_row(node.daemon.dir(), "slurm:920001", "running");
    node.set_clock(jump, "stopped");
    hook(&node, "epilog");
    let report =
        wait_for("the report", || std::fs::read(directory.path().join("reports/920001/n1.json")).ok());
    assert_stamped(&serde_json::from_slice(&report).unwrap(), began, jump);
    assert_eq!(node.rows("slurm:920001"), 1);
}
