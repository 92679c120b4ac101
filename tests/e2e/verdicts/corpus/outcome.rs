//! Compares what was said of a job with the truth.

use super::case::{Case, Expected, Truth, culprits};
use super::watch::Record;
use crate::support::Value;
use crate::verdicts::{claims_a_hang, diagnosis_kind, kind, text};

const EFFICIENCY_KINDS: [&str; 5] =
    ["COMPUTING", "IMBALANCED", "COMMUNICATION_BOUND", "UNDERUSED", "CPU_STARVED"];
/// The share of its time that a rank may wait for a CPU, before a loaded machine can change its efficiency.
const STARVED_FROM: f64 = 0.05;

pub struct Outcome {
    pub case: Case,
    pub record: Record,
}

impl Outcome {
    /// The verdict by which the case is listed, and what it should have been.
    pub fn given(&self) -> (Option<&Value>, Option<&Expected>) {
        let Self { case, record } = self;
        let running = record.found.as_ref().map(|(verdict, _)| verdict).or(record.verdicts.last());
        match &case.verdict {
            Some(expected) if case.truth.never_ends() && case.last.is_none() => {
                (record.verdicts.last(), Some(expected))
            }
            Some(expected) if !case.truth.never_ends() => (running, Some(expected)),
            _ => (record.last.as_ref(), case.last.as_ref()),
        }
    }

    /// The seconds from the last progress to the expected diagnosis.
    pub fn delay(&self) -> Option<f64> {
        self.record.found.as_ref().filter(|(verdict, _)| !diagnosis_kind(verdict).is_empty())?.1
    }

    fn verdicts(&self) -> impl Iterator<Item = &Value> {
        self.record.verdicts.iter().chain(&self.record.last)
    }

    fn was_ever(&self, wanted: &str) -> bool {
        self.verdicts().map(kind).chain(self.record.events.iter().map(String::as_str)).any(|it| it == wanted)
    }

    pub fn is_false_alarm(&self) -> bool {
        self.case.truth.ends_well() && (self.was_ever("STALLED") || self.was_ever("IDLE"))
    }

    /// A job that hangs or crashes may have computed before.
    pub fn is_false_all_clear(&self) -> bool {
        match self.case.truth {
            Truth::Works => false,
            Truth::Sleeps => self.was_ever("COMPUTING"),
            _ => self.verdicts().last().is_some_and(|verdict| kind(verdict) == "COMPUTING"),
        }
    }

    /// All that is wrong with the verdicts, or with the job's own behaviour.
    pub fn faults(&self) -> Vec<String> {
        let Self { case, record } = self;
        let mut faults = Vec::new();
        let mut check = |is_wrong: bool, fault: &str| faults.extend(is_wrong.then(|| fault.to_owned()));

        let succeeds = match case.truth {
            Truth::Crashes => Some(false),
            truth => (truth.ends_well() && case.interrupted_by.is_none()).then_some(true),
        };
        let succeeded = record.status.map(|status| status.success());
        check(
            succeeded != succeeds,
            &format!("the job is not as the case says: its status is {:?}", record.status),
        );
        check(self.is_false_alarm(), "a working job was called STALLED or IDLE");
        check(self.is_false_all_clear(), "a job that does no work was called COMPUTING");
        if case.truth.ends_well() {
            check(self.verdicts().any(claims_a_hang), "a working job was said to hang");
            let crashes_once = case.verdict.as_ref().is_some_and(|expected| expected.kind == "FAILED");
            check(!crashes_once && self.was_ever("FAILED"), "a job that did not crash was called FAILED");
        }
        case.never.iter().for_each(|kind| check(self.was_ever(kind), &format!("the job was called {kind}")));

        if let Some(expected) = &case.verdict {
            let is_kept = record.verdicts.last().is_some_and(|verdict| expected.matches(verdict));
            let is_missed = record.found.is_none() || case.truth.never_ends() && !is_kept;
            check(is_missed, &format!("expected {} with {:?}", expected.summary(), expected.words));
            if let Some((limit, delay)) = expected.within_seconds.zip(self.delay()) {
                check(delay > limit, &format!("the diagnosis took {delay:.1} s, not {limit} s at most"));
            }
        }
        if let Some(expected) = &case.last {
            let is_right =
                |verdict: &Value| expected.matches(verdict) || self.load_explains(expected, verdict);
            let fault = format!("expected a final {} with {:?}", expected.summary(), expected.words);
            check(!record.last.as_ref().is_some_and(is_right), &fault);
        }
        faults
    }

    /// Whether other work on the machine can truthfully have changed one kind of efficiency into another.
    fn load_explains(&self, expected: &Expected, verdict: &Value) -> bool {
        self.record.starved > STARVED_FROM
            && self.case.truth == Truth::Works
            && expected.kind != "CPU_STARVED"
            && [&expected.kind, kind(verdict)].iter().all(|kind| EFFICIENCY_KINDS.contains(kind))
    }

    /// The faults, with all that helps to understand them. Empty if there are none.
    pub fn explanation(&self) -> String {
        let faults = self.faults();
        if faults.is_empty() {
            return String::new();
        }
        let mut verdicts: Vec<_> = self.record.verdicts.iter().rev().collect();
        verdicts.dedup_by_key(|verdict| summary(verdict));
        let line = |verdict: &Value| format!("  {}: {}\n", summary(verdict), text(&verdict["reason"]));
        let running: String = verdicts.into_iter().rev().map(line).collect();
        let last: String = self.record.last.iter().map(line).collect();
        let output: Vec<_> = self.record.output.lines().take(12).collect();
        format!(
            "{}\nVerdicts:\n{running}Final verdict:\n{last}Events: {:?}\nOutput:\n  {}\n",
            faults.join("\n"),
            self.record.events,
            output.join("\n  ")
        )
    }
}

fn describe(kind: &str, diagnosis: &str, culprits: &[u32]) -> String {
    let culprits = if culprits.is_empty() { String::new() } else { format!("{culprits:?}").replace(' ', "") };
    [kind, diagnosis, &culprits].into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join(" ")
}

/// A verdict's kind, diagnosis and culprits.
pub fn summary(verdict: &Value) -> String {
    describe(kind(verdict), diagnosis_kind(verdict), &culprits(verdict))
}

impl Expected {
    pub fn summary(&self) -> String {
        let is_any = self.kind.split('|').eq(EFFICIENCY_KINDS);
        let (diagnosis, culprits) = (self.diagnosis.as_deref(), self.culprits.as_deref());
        describe(
            if is_any { "any efficiency" } else { &self.kind },
            diagnosis.unwrap_or(""),
            culprits.unwrap_or(&[]),
        )
    }
}
