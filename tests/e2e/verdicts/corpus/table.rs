//! The table of true against given verdicts that `make verdicts` prints.

use std::collections::BTreeSet;
use std::sync::Mutex;

use super::Run;
use super::case::Truth;
use super::outcome::{Outcome, summary};

/// A run takes two to four ranks, most of which spin.
const CORES_PER_RUN: usize = 4;

/// Plays the runs, and fails if any verdict is wrong.
pub fn print(runs: &[Run]) {
    assert!(!runs.is_empty(), "no case has such a name");
    println!();
    print_row(["CASE", "TRUTH", "EXPECTED", "GIVEN", "AFTER", ""]);
    let (waiting, outcomes) = (Mutex::new(runs.iter()), Mutex::new(Vec::new()));
    let next = || waiting.lock().unwrap().next();
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    std::thread::scope(|scope| {
        for _ in 0..(cores / CORES_PER_RUN).max(2) {
            scope.spawn(|| {
                while let Some(run) = next() {
                    let outcome = run.play();
                    print_outcome(&run.name, &outcome);
                    outcomes.lock().unwrap().push((run.name.as_str(), outcome));
                }
            });
        }
    });

    let outcomes = outcomes.into_inner().unwrap();
    let wrong: Vec<_> = outcomes.iter().filter(|(_, outcome)| !outcome.faults().is_empty()).collect();
    wrong.iter().for_each(|(name, outcome)| print!("\n{name}: {}", outcome.explanation()));
    print_totals(&outcomes);
    assert!(wrong.is_empty(), "{} of {} runs were wrong", wrong.len(), runs.len());
}

fn print_row([name, truth, expected, given, after, mark]: [&str; 6]) {
    println!("{}", format!("{name:48} {truth:9} {expected:36} {given:32} {after:>6} {mark}").trim_end());
}

fn print_outcome(name: &str, outcome: &Outcome) {
    let (given, expected) = outcome.given();
    print_row([
        name,
        &format!("{:?}", outcome.case.truth).to_lowercase(),
        &expected.map_or("no alarm".to_owned(), |expected| expected.summary()),
        &given.map_or("none".to_owned(), summary),
        &outcome.delay().map_or(String::new(), |seconds| format!("{seconds:.1} s")),
        if outcome.faults().is_empty() { "" } else { "WRONG" },
    ]);
}

fn print_totals(outcomes: &[(&str, Outcome)]) {
    let total = |label: &str, among: fn(Truth) -> bool, counts: fn(&Outcome) -> bool| {
        let group: Vec<_> = outcomes.iter().map(|(_, it)| it).filter(|it| among(it.case.truth)).collect();
        println!("{label}: {} of {}", group.iter().filter(|it| counts(it)).count(), group.len());
    };
    let cases: BTreeSet<_> = outcomes.iter().map(|(name, _)| name.split("::").next()).collect();
    println!("\nCases: {}", cases.len());
    total("Runs with right verdicts", |_| true, |outcome| outcome.faults().is_empty());
    total("Working jobs called STALLED or IDLE", Truth::ends_well, Outcome::is_false_alarm);
    total("Provable hangs named rightly", |truth| truth == Truth::Deadlocks, |it| it.faults().is_empty());
    total(
        "Hung, crashed or sleeping jobs called COMPUTING",
        |it| it != Truth::Works,
        Outcome::is_false_all_clear,
    );
    for (thresholds, is_default) in [("thresholds of 2 s", false), ("the default thresholds", true)] {
        let group = outcomes.iter().filter(|(_, outcome)| outcome.case.default_thresholds == is_default);
        let delays = group.filter_map(|(name, outcome)| Some((name, outcome.delay()?)));
        if let Some((name, seconds)) = delays.max_by(|one, other| one.1.total_cmp(&other.1)) {
            println!("Slowest diagnosis at {thresholds}: {seconds:.1} s after the last progress ({name})");
        }
    }
}
