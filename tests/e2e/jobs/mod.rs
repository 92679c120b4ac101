//! Schedulers' jobs and their devices, on real cgroups.

mod allocation;
mod containers;
mod launches;
mod membership;
pub mod node;
mod other_users;
mod pick;
mod registration;
mod schedulers;

use libtest_mimic::Trial;

use crate::support::{Daemon, Finished, Need, Value, finish, items, wait_for};

const ALICE: u32 = 64_001;
const BOB: u32 = 64_002;
const SETPRIV: Need = Need::Program("setpriv");
const SCOPE: &str = "system.slice/slurmstepd.scope";

/// A case that needs a [`node::Node`].
macro_rules! on_node {
    ($($case:tt)*) => {
        $crate::support::case!(
            $($case)*,
            $crate::support::Need::Root,
            super::SETPRIV,
            super::node::V1,
            super::node::V2,
            $crate::devices::fake_nvml::NVML
        )
    };
}
use on_node;

pub fn cases() -> Vec<Trial> {
    let all = [
        allocation::cases,
        containers::cases,
        launches::cases,
        membership::cases,
        pick::cases,
        registration::cases,
        schedulers::cases,
        other_users::cases,
    ];
    all.into_iter().flat_map(|cases| cases()).collect()
}

/// Waits until the job exists and `accept` holds for its report.
#[track_caller]
fn job_when(daemon: &Daemon, id: &str, accept: impl Fn(&Value) -> bool) -> Value {
    wait_for(&format!("job {id}"), || {
        serde_json::from_str(&command(daemon, &format!("report {id} --json")).stdout).ok().filter(&accept)
    })
}

/// Runs the binary with these words, once the daemon has heard from its drivers.
fn command(daemon: &Daemon, words: &str) -> Finished {
    wait_for("the drivers", || {
        let finished = finish(daemon.client().args(words.split_whitespace()));
        (!finished.stderr.contains("have not listed their devices yet")).then_some(finished)
    })
}

pub fn has_ended(job: &Value) -> bool {
    job["state"] == "JOB_STATE_ENDED"
}

fn job_of(daemon: &Daemon, pid: u32) -> String {
    daemon.process_when(pid, |_| true)["jobId"].as_str().unwrap().to_owned()
}

/// The sorted IDs of the job's devices for which a flag is set.
pub fn devices(job: &Value, flag: &str) -> Vec<String> {
    let flagged = items(&job["devices"]).iter().filter(|device| device[flag] == true);
    let mut ids: Vec<_> = flagged.map(|device| device["deviceId"].as_str().unwrap().to_owned()).collect();
    ids.sort();
    ids
}
