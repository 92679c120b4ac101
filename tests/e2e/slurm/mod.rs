//! Slurm's hooks and the containers' configuration, as a package installs them.

mod all_nodes;
mod cluster;
pub mod containers;
mod hooks;
mod real;

use std::fs;
use std::path::Path;

use libtest_mimic::Trial;

use crate::support::{Value, finish, gputally, repo, scratch, wait_for};

pub const NOBODY: u32 = 65_534;
/// The packaged shim's entry in `LD_PRELOAD`.
pub const PRELOAD: &str = if cfg!(target_arch = "x86_64") {
    "/usr/lib/gputally/preload/${PLATFORM}/libgputally.so"
} else {
    "/usr/lib/gputally/libgputally.so"
};

pub fn cases() -> Vec<Trial> {
    [real::cases, all_nodes::cases, hooks::cases, containers::cases]
        .into_iter()
        .flat_map(|cases| cases())
        .collect()
}

/// Puts the shim, the hooks and the containers' files under `root`, where a package has them.
fn install(root: &Path) {
    let directory = root.join("usr/lib/gputally");
    fs::create_dir_all(&directory).unwrap();
    let mut copy = std::process::Command::new("cp");
    let made = scratch();
    finish(gputally().arg("package-files").arg(made.path())).succeeded();
    copy.arg("-r")
        .args([made.path().join("lib/."), repo("deploy/slurm"), repo("deploy/containers")])
        .arg(&directory);
    finish(&mut copy).succeeded();
}

/// Waits for a report of the Epilog's.
#[track_caller]
fn report(file: &Path) -> Value {
    wait_for(&file.display().to_string(), || Some(serde_json::from_slice(&fs::read(file).ok()?).unwrap()))
}

fn misses_the_daemon(job: &Value) -> bool {
    job["unseen"].to_string().contains("DAEMON_DOWN")
}
