//! A ring that overflows while the daemon is stopped.

use libtest_mimic::Trial;
use rustix::process::Signal;

use super::{POCL, assert_counts, on_pocl, only, program};
use crate::lifetimes::has_ended;
use crate::support::{Daemon, Running, Value, assert_near, case, items, number};

pub fn cases() -> Vec<Trial> {
    vec![case!(lost_intervals_leave_counts_exact_and_times_estimated, POCL)]
}

fn lost_intervals_leave_counts_exact_and_times_estimated() {
    let daemon = Daemon::start();
    // The last of these is a device that no other test uses, and it runs kernels on the caller's thread.
    let mut flood = Running::start(&mut on_pocl(daemon.injected(program("flood")), &["basic"; 12].join(" ")));
    daemon.process_when(flood.pid(), |process| process["devices"][0]["kernels"] == "1");
    daemon.pause();
    flood.send_line("");
    let account: Value = serde_json::from_str(&flood.read_line()).unwrap();
    assert!(flood.wait().success());
    daemon.process.signal(Signal::CONT);

    let process = daemon.process_when(flood.pid(), has_ended);
    let lost = number(&account["kernels"]) - 1.0 - gputally_abi::layout::MAX_RECORDS as f64;
    assert_eq!(number(&process["totals"]["dropped"]["intervals"]), lost);
    let job = daemon.query(&["report", process["jobId"].as_str().unwrap()]);
    let id = &only(&process["devices"])["deviceId"];
    let device = items(&job["devices"]).iter().find(|device| device["deviceId"] == *id).unwrap();
    assert_counts(device, &account);
    let expected = number(&account["kernelSeconds"]);
    assert_near("kernelSeconds", number(&device["kernelSeconds"]), expected, 0.02 * expected);
    assert!(number(&device["estimatedSeconds"]) > 0.0, "{device}");
    assert!(items(&job["unseen"]).iter().any(|unseen| unseen["kind"] == "UNSEEN_KIND_ESTIMATED_DEVICE_TIME"));
}
