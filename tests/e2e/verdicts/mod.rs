//! Real programs earn each verdict, under thresholds of seconds.

mod devices;
mod efficiency;
mod stalls;

use std::process::Command;
use std::time::{Duration, Instant};

use libtest_mimic::Trial;

use crate::support::{Daemon, Mpi, Running, Value, items, wait_for};

/// Each of the thresholds in [`CONFIG`].
const THRESHOLD: Duration = Duration::from_secs(2);
const CONFIG: &str =
    "verdicts = { window = 2, stall_after = 2, idle_after = 2 }\nhistory.checkpoint_every = \"200ms\"\n";

pub fn cases() -> Vec<Trial> {
    [stalls::cases(), efficiency::cases(), devices::cases()].into_iter().flatten().collect()
}

/// The launcher's command for `workloads/stuck.c`.
fn ranks(mpi: Mpi, roles: &str) -> Command {
    let mut command =
        mpi.launch(roles.split(' ').count().try_into().unwrap(), mpi.compile("workloads/stuck.c", &[]));
    command.args(roles.split(' '));
    command
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn kind(verdict: &Value) -> &str {
    text(&verdict["kind"]).trim_start_matches("VERDICT_KIND_")
}

/// Whether it is of this kind, for a reason that has each of `words`.
fn says(verdict: &Value, expected: &str, words: &[&str]) -> bool {
    kind(verdict) == expected && words.iter().all(|word| text(&verdict["reason"]).contains(word))
}

/// A job under a daemon.
struct WatchedJob {
    process: Running,
    daemon: Daemon,
    id: String,
}

impl WatchedJob {
    /// The job of the process `pid`, which is `process` or one that it started.
    fn new(daemon: Daemon, process: Running, pid: u32) -> Self {
        let id = text(&daemon.process_when(pid, |_| true)["jobId"]).to_owned();
        Self { process, daemon, id }
    }

    /// Starts a program with the shim, and waits for its first line.
    fn start(daemon: Daemon, mut command: Command) -> Self {
        let mut process = Running::start(daemon.inject(&mut command));
        let pid = process.read_line().parse().unwrap_or(process.pid());
        Self::new(daemon, process, pid)
    }

    fn verdict(&self) -> Value {
        self.daemon.query(&["report", &self.id])["verdict"].clone()
    }

    /// Waits for the job's end, and gives the verdict of its final report.
    fn last_verdict(&self) -> Value {
        let ended =
            || Some(self.daemon.query(&["report", &self.id])).filter(|job| job["state"] == "JOB_STATE_ENDED");
        wait_for("the job's end", ended)["verdict"].clone()
    }

    /// Waits until `accept` holds. A failure's output has the verdicts that came instead.
    #[track_caller]
    fn when(&self, what: &str, mut accept: impl FnMut(&Value) -> bool) -> Value {
        let mut seen = Seen(Vec::new());
        wait_for(what, || {
            std::thread::sleep(Duration::from_millis(75));
            let verdict = self.verdict();
            seen.0.pop_if(|last| kind(last) == kind(&verdict));
            seen.0.push(verdict.clone());
            accept(&verdict).then_some(verdict)
        })
    }

    #[track_caller]
    fn becomes(&self, expected: &str, words: &[&str]) -> Value {
        self.when(&format!("{expected} with {words:?}"), |verdict| says(verdict, expected, words))
    }

    /// Waits until the verdict has stayed the same for longer than any threshold.
    #[track_caller]
    fn stays(&self, expected: &str, words: &[&str]) -> Value {
        let mut first = (Value::Null, Instant::now());
        self.when(&format!("{expected} with {words:?} to last"), |verdict| {
            if first.0 != verdict["since"] || !says(verdict, expected, words) {
                first = (verdict["since"].clone(), Instant::now());
            }
            first.1.elapsed() > THRESHOLD * 3 / 2
        })
    }

    /// The kinds that events have told of, in order.
    fn changes(&self) -> Vec<String> {
        let answer = self.daemon.query(&["events"]);
        let events = items(&answer["events"]).iter().filter(|event| event["kind"] == "EVENT_KIND_VERDICT");
        let own = events.filter(|event| event["jobIds"][0] == *self.id);
        own.map(|event| text(&event["verdict"]).trim_start_matches("VERDICT_KIND_").to_owned()).collect()
    }

    #[track_caller]
    fn assert_never(&self, kinds: &[&str]) {
        let changes = self.changes();
        assert!(!changes.iter().any(|kind| kinds.contains(&kind.as_str())), "{changes:?}");
    }
}

struct Seen(Vec<Value>);

impl Drop for Seen {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.0.iter().rev().take(8).rev().for_each(|verdict| eprintln!("{verdict}"));
        }
    }
}
