//! The commands, as a user meets them.

mod env;
pub mod install;
mod live;
mod queries;
mod reports;
pub mod talp;
mod transparency;

use std::process::Command;

use libtest_mimic::Trial;

use crate::support::{Finished, gputally};

pub fn cases() -> Vec<Trial> {
    [
        env::cases(),
        install::cases(),
        live::cases(),
        queries::cases(),
        reports::cases(),
        talp::cases(),
        transparency::cases(),
    ]
    .into_iter()
    .flatten()
    .collect()
}

/// `gputally run`, with these arguments.
fn run(arguments: &[&str]) -> Command {
    let mut command = gputally();
    command.arg("run").args(arguments);
    command
}

/// A shell script in [`gputally`]'s environment, with the binary as `$0`.
fn shell(script: &str) -> Command {
    let (model, mut command) = (gputally(), Command::new("sh"));
    for (name, value) in model.get_envs() {
        match value {
            Some(value) => command.env(name, value),
            None => command.env_remove(name),
        };
    }
    command.args(["-c", script]).arg(model.get_program());
    command
}

#[track_caller]
fn assert_fails(finished: &Finished, status: i32, words: &[&str]) {
    assert_eq!((finished.status.code(), finished.stdout.as_str()), (Some(status), ""), "{finished:?}");
    assert!(words.iter().all(|word| finished.stderr.contains(word)), "{words:?} in {}", finished.stderr);
}
