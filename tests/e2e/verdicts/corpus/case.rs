//! The format of the files in `tests/corpus/cases`. Each table is one case, named by its key.

use std::collections::BTreeMap;
use std::fs;

use serde::Deserialize;

use crate::support::{Value, items, number, repo};
use crate::verdicts::{diagnosis_kind, kind, text};

/// A job, and the truth about it.
#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Case {
    /// A file of `tests/corpus/programs`, or a program on `PATH`, and then its arguments.
    pub command: String,
    /// Without this, the program starts with no launcher.
    pub ranks: Option<u32>,
    /// Both MPIs, unless given. Empty for a program that uses `runtime` instead.
    pub mpis: Option<Vec<MpiName>>,
    pub runtime: Option<Runtime>,
    /// More flags for the compiler.
    #[serde(default)]
    pub flags: Vec<String>,
    #[serde(default)]
    pub environment: BTreeMap<String, String>,
    /// A shell command that runs to its end first. Like the next two, it runs in the job's directory, with
    /// `$QUIET_SECONDS`, `$PYTHON` and `$PROGRAMS`. The job's output goes to `output.log` there.
    pub prepare: Option<String>,
    /// A shell command that runs beside the job, and is no part of it.
    pub outside: Option<String>,
    /// The job's script, in which `"$@"` starts the ranks.
    pub script: Option<String>,
    /// Whether `gputally run` starts the job and gives its final report. Otherwise the job is registered.
    #[serde(default)]
    pub under_run: bool,
    #[serde(default)]
    pub default_thresholds: bool,
    /// The daemon's `verdicts.spin_is_hang`.
    #[serde(default)]
    pub spin_is_hang: bool,
    /// Who ends the job, once `verdict` has been given, or any verdict if there is none to expect.
    pub interrupted_by: Option<Interrupter>,
    pub truth: Truth,
    /// What the job must be given while it runs. A job that hangs must also keep it.
    pub verdict: Option<Expected>,
    /// What its final report must say.
    #[serde(rename = "final")]
    pub last: Option<Expected>,
    /// Kinds that must never be given, besides those that `truth` rules out.
    #[serde(default)]
    pub never: Vec<String>,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum MpiName {
    OpenMpi,
    Mpich,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Runtime {
    OpenMp,
    OpenCl,
    /// CUDA and NCCL at level `states`, on fake GPUs. The program starts its `ranks` itself.
    Nccl,
    /// PyTorch on gloo. torchrun starts the `ranks`.
    Torch,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Interrupter {
    /// `SIGINT` to the job's process group.
    Terminal,
    /// `SIGTERM` to each of the job's processes.
    Scheduler,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Truth {
    /// The job ends well, if it is left alone.
    Works,
    /// The job ends well, and does no work.
    Sleeps,
    /// The job never ends, and the evidence can prove that.
    Deadlocks,
    /// The job never ends, in calls that the analysis does not follow.
    Hangs,
    Crashes,
}

impl Truth {
    pub fn ends_well(self) -> bool {
        matches!(self, Self::Works | Self::Sleeps)
    }

    pub fn never_ends(self) -> bool {
        matches!(self, Self::Deadlocks | Self::Hangs)
    }
}

/// A verdict, in as much detail as the truth settles.
#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Expected {
    /// One kind, or several with `|` between them. So is `diagnosis`.
    pub kind: String,
    pub diagnosis: Option<String>,
    pub culprits: Option<Vec<u32>>,
    /// What the reason must contain.
    #[serde(default)]
    pub words: Vec<String>,
    /// Labels of source lines whose file and number the reason must give. `@label` in a comment marks one.
    #[serde(default)]
    pub lines: Vec<String>,
    /// How soon after the last progress it must be given.
    pub within_seconds: Option<f64>,
}

impl Expected {
    pub fn matches(&self, verdict: &Value) -> bool {
        let is_among = |choices: &str, given: &str| choices.split('|').any(|choice| choice == given);
        is_among(&self.kind, kind(verdict))
            && self.diagnosis.as_ref().is_none_or(|choices| is_among(choices, diagnosis_kind(verdict)))
            && self.culprits.as_ref().is_none_or(|ranks| *ranks == culprits(verdict))
            && self.words.iter().all(|word| text(&verdict["reason"]).contains(word))
    }

    /// Adds the places of `lines` to `words`.
    fn locate(&mut self, file: &str) {
        for label in &self.lines {
            let source = fs::read_to_string(repo("tests/corpus/programs").join(file)).unwrap();
            let found = source.lines().position(|line| line.contains(&format!("@{label}")));
            self.words
                .push(format!("{file}:{}", found.unwrap_or_else(|| panic!("no @{label} in {file}")) + 1));
        }
    }
}

/// The ranks that a verdict blames, in order.
pub fn culprits(verdict: &Value) -> Vec<u32> {
    let all = items(&verdict["diagnosis"]["culpritRanks"]).iter();
    let named = items(&verdict["culprits"]).iter().filter_map(|process| process.get("rank"));
    let mut ranks: Vec<u32> =
        all.chain(named).map(|rank| number(rank).to_string().parse().unwrap()).collect();
    ranks.sort_unstable();
    ranks.dedup();
    ranks
}

impl Case {
    pub fn program(&self) -> &str {
        self.command.split(' ').next().unwrap()
    }
}

/// All cases, by name.
pub fn load() -> BTreeMap<String, Case> {
    let mut all = BTreeMap::new();
    for entry in fs::read_dir(repo("tests/corpus/cases")).unwrap() {
        let path = entry.unwrap().path();
        let cases: BTreeMap<String, Case> = toml::from_str(&fs::read_to_string(&path).unwrap())
            .unwrap_or_else(|error| panic!("{}: {error}", path.display()));
        for (name, mut case) in cases {
            assert!(!case.truth.never_ends() || case.verdict.is_some(), "{name} needs a verdict to wait for");
            let file = case.program().to_owned();
            case.verdict.iter_mut().chain(&mut case.last).for_each(|expected| expected.locate(&file));
            assert!(all.insert(name.clone(), case).is_none(), "two cases are named {name}");
        }
    }
    all
}
