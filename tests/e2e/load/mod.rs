//! `gputally load`, on PoCL and on a fake CUDA driver.

mod cuda;
mod pocl;

use std::process::Command;

use libtest_mimic::Trial;

use crate::support::{Finished, Value, finish};

pub fn cases() -> Vec<Trial> {
    [cuda::cases(), pocl::cases()].into_iter().flatten().collect()
}

fn account(finished: &Finished) -> Value {
    serde_json::from_str(&finished.stdout).unwrap_or_else(|_| panic!("{finished:#?}"))
}

#[track_caller]
fn assert_refused(command: &mut Command, words: &str) -> Finished {
    let finished = finish(command);
    assert!(!finished.status.success() && finished.stderr.contains(words), "{finished:#?}");
    finished
}
