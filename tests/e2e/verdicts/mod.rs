//! Real programs earn each verdict, under thresholds of seconds.

mod batch;
mod corpus;
mod devices;
mod efficiency;
pub mod merged;
mod random;
mod stalls;
mod suspension;

use std::process::Command;
use std::time::{Duration, Instant};

use libtest_mimic::Trial;

use self::batch::{BatchJob, Workplace};
use crate::support::{Daemon, Mpi, Running, Value, items, wait_for};

/// Each of the thresholds in [`CONFIG`].
const THRESHOLD: Duration = Duration::from_secs(2);
const CONFIG: &str = "verdicts.window = 2
    verdicts.stall_after = 2
    verdicts.idle_after = 2
    history.checkpoint_every = '200ms'
    jobs.end_grace = '500ms'
";
/// How long a working job goes without progress.
const QUIET: Duration = Duration::from_secs(5);

pub fn cases() -> Vec<Trial> {
    let steps =
        [stalls::cases(), merged::cases(), suspension::cases(), efficiency::cases(), devices::cases()];
    [corpus::cases(), random::cases()].into_iter().chain(steps).flatten().collect()
}

/// The launcher's command for a C program of `tests/corpus/programs` and its scenario, as in `"halo.c tag"`.
pub fn launch(mpi: Mpi, ranks: u32, command: &str) -> Command {
    let (source, scenario) = command.split_once(' ').unwrap();
    let mut command =
        mpi.launch(ranks, mpi.compile(&format!("corpus/programs/{source}"), &["-g", "-fopenmp"]));
    command.arg(scenario);
    command
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn kind(verdict: &Value) -> &str {
    text(&verdict["kind"]).trim_start_matches("VERDICT_KIND_")
}

/// Empty without a diagnosis.
pub fn diagnosis_kind(verdict: &Value) -> &str {
    text(&verdict["diagnosis"]["kind"]).trim_start_matches("DIAGNOSIS_KIND_")
}

/// Whether the verdict says that the job will never end, even if `stall_after` has not yet passed.
fn claims_a_hang(verdict: &Value) -> bool {
    kind(verdict) == "STALLED"
        || ["DEADLOCK", "COLLECTIVE_MISMATCH", "COLLECTIVE_HUNG", "PEER_GONE", "BLOCKER_STILL"]
            .contains(&diagnosis_kind(verdict))
}

/// Whether the verdict is of one of the kinds that `|` separates, for a reason that has each of `words`.
fn says(verdict: &Value, expected: &str, words: &[&str]) -> bool {
    expected.split('|').any(|choice| choice == kind(verdict))
        && words.iter().all(|word| text(&verdict["reason"]).contains(word))
}

/// The kinds that a job's events have told of, in order.
fn verdict_events(daemon: &Daemon, id: &str) -> Vec<String> {
    let answer = daemon.query(&["events"]);
    let events = items(&answer["events"]).iter().filter(|event| event["kind"] == "EVENT_KIND_VERDICT");
    let own = events.filter(|event| event["jobIds"][0] == id);
    own.map(|event| text(&event["verdict"]).trim_start_matches("VERDICT_KIND_").to_owned()).collect()
}

/// Waits until `accept` holds for what `ask` gives. A failure's output has the verdicts that came instead.
#[track_caller]
fn await_verdict(
    what: &str,
    mut ask: impl FnMut() -> Value,
    mut accept: impl FnMut(&Value) -> bool,
) -> Value {
    let mut seen = Seen::default();
    wait_for(what, || {
        std::thread::sleep(Duration::from_millis(75));
        let verdict = ask();
        seen.add(&verdict);
        accept(&verdict).then_some(verdict)
    })
}

/// A job under a daemon.
struct WatchedJob<Process = Running> {
    process: Process,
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
}

impl WatchedJob<BatchJob> {
    /// Registers and starts the launcher's command.
    fn batch(daemon: Daemon, ranks: &Command) -> Self {
        let process = BatchJob::register(&daemon, "test:1", Workplace::new(QUIET), r#"exec "$@""#, ranks);
        Self { id: process.id.clone(), process, daemon }
    }
}

impl<Process> WatchedJob<Process> {
    fn verdict(&self) -> Value {
        self.daemon.query(&["report", &self.id])["verdict"].clone()
    }

    /// Waits for the job's end, and gives the verdict of its final report.
    fn last_verdict(&self) -> Value {
        let ended =
            || Some(self.daemon.query(&["report", &self.id])).filter(|job| job["state"] == "JOB_STATE_ENDED");
        wait_for("the job's end", ended)["verdict"].clone()
    }

    #[track_caller]
    fn when(&self, what: &str, accept: impl FnMut(&Value) -> bool) -> Value {
        await_verdict(what, || self.verdict(), accept)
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

    fn changes(&self) -> Vec<String> {
        verdict_events(&self.daemon, &self.id)
    }

    #[track_caller]
    fn assert_never(&self, kinds: &[&str]) {
        let changes = self.changes();
        assert!(!changes.iter().any(|kind| kinds.contains(&kind.as_str())), "{changes:?}");
    }
}

/// The latest verdict of each kind in turn, for a failure's output.
#[derive(Default)]
struct Seen(Vec<Value>);

impl Seen {
    fn add(&mut self, verdict: &Value) {
        self.0.pop_if(|last| kind(last) == kind(verdict));
        self.0.push(verdict.clone());
    }
}

impl Drop for Seen {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.0.iter().rev().take(8).rev().for_each(|verdict| eprintln!("{verdict}"));
        }
    }
}
