//! `gputally doctor`: each check's sound and failing side.

mod drivers;
mod node;

use std::process::Command;

use libtest_mimic::Trial;

use crate::support::{Value, finish, items};

pub fn cases() -> Vec<Trial> {
    [drivers::cases(), node::cases()].into_iter().flatten().collect()
}

struct Diagnosis(Value);

/// Runs the doctor, whose exit status must follow its findings. Unless a test waits for a hang, it is patient.
#[track_caller]
fn doctor(command: &mut Command, flags: &[&str]) -> Diagnosis {
    command.args(["doctor", "--json"]).args(flags);
    if !flags.contains(&"--timeout") {
        command.args(["--timeout", "2m"]);
    }
    if !flags.contains(&"--config") {
        command.args(["--config", "/dev/null"]);
    }
    let finished = finish(command);
    let answer: Value = serde_json::from_str(&finished.stdout).unwrap_or_else(|_| panic!("{finished:#?}"));
    let has_failed = items(&answer["checks"]).iter().any(|check| check["status"] == "failed");
    assert_eq!(finished.status.code(), Some(has_failed.into()), "{finished:#?}");
    assert_eq!(answer["status"] == "failed", has_failed);
    Diagnosis(answer)
}

impl Diagnosis {
    /// Asserts a check's status, and that its detail or cure has each of `words`.
    #[track_caller]
    fn has(&self, name: &str, status: &str, words: &[&str]) -> &Self {
        let check = items(&self.0["checks"]).iter().find(|check| check["name"] == name).unwrap();
        let text = format!("{} {}", check["detail"], check["cure"]);
        assert!(
            check["status"] == status && words.iter().all(|word| text.contains(word)),
            "{name} of {:#}",
            self.0
        );
        assert_eq!(check["cure"].is_string(), ["warning", "failed"].contains(&status), "{check}");
        self
    }
}
