//! Runs a case's job under a daemon, and records what is said of it.

use std::process::ExitStatus;
use std::time::{Duration, Instant};

use rustix::process::Signal;
use rustix::time::{ClockId, clock_gettime};

use super::case::{Case, Interrupter, Runtime, Truth};
use super::program;
use crate::nccl::fake;
use crate::support::{Daemon, Mpi, Running, Value, finish};
use crate::verdicts::batch::{BatchJob, Workplace};
use crate::verdicts::{CONFIG, QUIET, THRESHOLD, kind, verdict_events};

/// For how long after its last progress a hung job may lack its verdict. The limit only turns a miss into a failure.
const PATIENCE_SECONDS: f64 = 90.0;
/// The same for any job's whole life.
const LONGEST_RUN: Duration = Duration::from_secs(180);

/// What was seen of one run.
#[derive(Default)]
pub struct Record {
    /// Each verdict that differed from the one before.
    pub verdicts: Vec<Value>,
    /// The kinds that events told of, which miss none between two queries.
    pub events: Vec<String>,
    /// The first verdict that was as expected, and the seconds from the last progress to it.
    pub found: Option<(Value, Option<f64>)>,
    /// The verdict in the final report, if the job ended.
    pub last: Option<Value>,
    pub status: Option<ExitStatus>,
    /// The largest share of its time that a rank says it waited for a CPU.
    pub starved: f64,
    pub output: String,
}

pub fn watch(case: &Case, mpi: Option<Mpi>) -> Record {
    let place = Workplace::new(QUIET);
    let mut ranks = program::command(case, mpi, place.path());
    let cards = matches!(case.runtime, Some(Runtime::Nccl)).then(|| fake::cards(8));
    cards.iter().zip(case.ranks).for_each(|(cards, count)| fake::on_gpus(&mut ranks, cards, count));
    if let Some(script) = &case.prepare {
        finish(&mut place.shell(script)).succeeded();
    }
    let config = if case.default_thresholds { "jobs.end_grace = 1" } else { CONFIG };
    let config = &[config, if case.spin_is_hang { "verdicts.spin_is_hang = true" } else { "" }].join("\n");
    let daemon = match &cards {
        Some(cards) => fake::daemon(cards, config),
        None => Daemon::configured(config),
    };
    let _outside = case.outside.as_ref().map(|script| Running::start(&mut place.shell(script)));
    let script = case.script.as_deref().unwrap_or(r#"exec "$@""#);
    let mut job = match case.under_run {
        true => BatchJob::run(&daemon, place, script, &ranks),
        false => BatchJob::register(&daemon, "test:1", place, script, &ranks),
    };

    let mut record = follow(case, &daemon, &mut job);
    if let Some(interrupter) = case.interrupted_by.filter(|_| record.status.is_none()) {
        match interrupter {
            Interrupter::Terminal => job.signal_group(Signal::INT),
            Interrupter::Scheduler => job.signal_all(Signal::TERM),
        }
        job.await_end();
    }
    if job.status().is_some() {
        let saved =
            || serde_json::from_slice(&std::fs::read(job.place.path().join("report.json")).unwrap()).unwrap();
        let mut report: Value = if case.under_run { saved() } else { job.final_report(&daemon) };
        record.last = Some(report["verdict"].take());
    }
    record.events = verdict_events(&daemon, &job.id);
    record.starved = job.place.accounts("starved").into_iter().fold(0.0, f64::max);
    record.output = job.place.output();
    record
}

/// Asks for the verdict until the job ends by itself, or there is no more to learn.
fn follow(case: &Case, daemon: &Daemon, job: &mut BatchJob) -> Record {
    let (mut record, began, mut expected_since) = (Record::default(), Instant::now(), None);
    // A hang that cannot be proved is watched for as long as a working job's quiet phase.
    let hold = if case.truth == Truth::Hangs { QUIET - THRESHOLD } else { THRESHOLD / 3 };
    while began.elapsed() < LONGEST_RUN {
        std::thread::sleep(Duration::from_millis(150));
        record.status = job.status();
        if record.status.is_some() {
            break;
        }
        let verdict = job.report(daemon).get("verdict").cloned().unwrap_or_default();
        let quiet =
            job.place.accounts("progress").into_iter().reduce(f64::max).map(|last| monotonic() - last);
        let is_expected = match &case.verdict {
            Some(expected) => expected.matches(&verdict),
            None => quiet.is_some() && !["", "UNKNOWN"].contains(&kind(&verdict)),
        };
        if is_expected && case.verdict.is_some() {
            record.found.get_or_insert_with(|| (verdict.clone(), quiet));
        }
        expected_since = is_expected.then(|| expected_since.unwrap_or_else(Instant::now));
        let differs = |last: &Value| ["kind", "reason"].iter().any(|field| last[field] != verdict[field]);
        if !verdict.is_null() && record.verdicts.last().is_none_or(differs) {
            record.verdicts.push(verdict);
        }
        let has_held = expected_since.is_some_and(|since| since.elapsed() >= hold);
        let is_overdue = quiet.is_some_and(|seconds| seconds > PATIENCE_SECONDS);
        if (case.truth.never_ends() || case.interrupted_by.is_some()) && (has_held || is_overdue) {
            break;
        }
    }
    record
}

/// The clock on which the programs note their progress, in seconds.
fn monotonic() -> f64 {
    Duration::try_from(clock_gettime(ClockId::Monotonic)).unwrap().as_secs_f64()
}
