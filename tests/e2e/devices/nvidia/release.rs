//! An operator makes the daemon let go of the driver.

use std::process::Command;

use gputally_proto::v1::ReleaseDriversRequest;
use libtest_mimic::Trial;
use rustix::process::Signal;
use tonic::Code;

use super::{GpuJob, NVIDIA, device_that_is, events_when, has_health};
use crate::api::access::{STRANGER, acting_as};
use crate::devices::fake_nvml::{FakeNvml, NVML, mig_uuid, uuid};
use crate::devices::{STALE, backend_in, call, device_when, processes};
use crate::lifetimes::has_ended;
use crate::support::{Daemon, Finished, Need, Running, case, finish, gputally, scratch, wait_for};

pub fn cases() -> Vec<Trial> {
    vec![
        case!(the_driver_is_closed_and_a_new_layout_is_found_afterwards, NVML),
        case!(a_lease_ends_by_itself, NVML),
        case!(a_process_that_dies_meanwhile_leaves_the_gpu_and_the_others_stay, NVML),
        case!(a_command_runs_while_even_a_hung_driver_is_closed, NVML, Need::Program("flock")),
        case!(a_commands_end_leaves_another_lease_running, NVML),
        case!(only_an_operator_may, NVML, Need::Root, Need::Program("setpriv")),
        case!(a_lease_has_limits),
    ]
}

fn release(daemon: &Daemon, arguments: &[&str]) -> Finished {
    finish(daemon.client().arg("release").args(arguments))
}

fn the_driver_is_closed_and_a_new_layout_is_found_afterwards() {
    let fake = FakeNvml::with_cards(1);
    fake.divide(0, &[('a', 1, 0)]);
    fake.set("0.xids");
    let mut daemon = fake.daemon();
    device_that_is(&daemon, &mig_uuid('a'), "HEALTHY", "");
    fake.set("0.xids 158");
    device_that_is(&daemon, &uuid(0), "DEGRADED", "XID 158");
    assert!(fake.is_open());

    let first = release(&daemon, &["--for", "1h"]).succeeded();
    assert!(!fake.is_open());
    assert_eq!(release(&daemon, &["--for", "1m"]), first, "the lease was shortened");
    assert_eq!(device_that_is(&daemon, &uuid(0), "RELEASED", "until")["powerWatts"]["status"], STALE);
    backend_in(&daemon, NVIDIA, "BACKEND_STATE_RELEASED");
    backend_in(&daemon, "VENDOR_AMD", "BACKEND_STATE_ABSENT");
    fake.divide(0, &[('b', 3, 0), ('c', 5, 0)]);
    assert_eq!(fake.starts().len(), 1);

    assert!(release(&daemon, &["--end"]).succeeded().stdout.contains("loading"));
    for id in [uuid(0), mig_uuid('b'), mig_uuid('c')] {
        device_that_is(&daemon, &id, "HEALTHY", "");
    }
    device_that_is(&daemon, &mig_uuid('a'), "LOST", "no longer lists");
    assert!(release(&daemon, &["--end"]).succeeded().stdout.contains("were not released"));
    assert!(!daemon.log().contains("WARN NVIDIA"), "{}", daemon.log());

    release(&daemon, &[]).succeeded();
    daemon.process.signal(Signal::TERM);
    assert!(daemon.process.wait().success());
}

/// A loaded machine may sleep through so short a lease, and the command then says so.
fn a_lease_ends_by_itself() {
    let fake = FakeNvml::with_cards(1);
    let daemon = fake.daemon();
    device_that_is(&daemon, &uuid(0), "HEALTHY", "");
    wait_for("a lease", || release(&daemon, &["--for", "3s"]).status.success().then_some(()));
    device_that_is(&daemon, &uuid(0), "HEALTHY", "");
    assert!(fake.starts().len() > 1);
    let events = events_when(&daemon, "DEVICE_HEALTH", 2);
    assert!(has_health(&events[0], "RELEASED") && has_health(&events[1], "HEALTHY"), "{events:?}");
}

fn a_process_that_dies_meanwhile_leaves_the_gpu_and_the_others_stay() {
    let fake = FakeNvml::with_cards(2);
    let daemon = fake.daemon();
    let [mut dying, staying] = ["0", "1"].map(|card| GpuJob::on(card, &fake, &daemon));
    release(&daemon, &[]).succeeded();
    dying.process.wait();
    daemon.process_when(dying.pid(), has_ended);
    device_when(&daemon, &uuid(0), |card| processes(card).is_empty());
    assert!(!has_ended(&daemon.process_when(staying.pid(), |_| true)));
}

fn a_command_runs_while_even_a_hung_driver_is_closed() {
    let fake = FakeNvml::with_cards(2);
    fake.set("1.power hang");
    let daemon = fake.daemon();
    device_that_is(&daemon, &uuid(0), "HEALTHY", "");
    let reset =
        ["--", "flock", "--nonblock", fake.device_file().to_str().unwrap(), "sh", "-c", "echo reset; exit 7"]
            .map(str::to_owned);
    let done = finish(daemon.client().arg("release").args(reset));
    assert_eq!((done.status.code(), &*done.stdout, &*done.stderr), (Some(7), "reset\n", ""));
    device_that_is(&daemon, &uuid(0), "HEALTHY", "");

    let missing = release(&daemon, &["--", "/nonexistent"]);
    assert!(!missing.status.success() && missing.stderr.contains("cannot run /nonexistent"), "{missing:?}");
    device_that_is(&daemon, &uuid(0), "HEALTHY", "");
}

fn a_commands_end_leaves_another_lease_running() {
    let fake = FakeNvml::with_cards(1);
    let daemon = fake.daemon();
    device_that_is(&daemon, &uuid(0), "HEALTHY", "");
    let mut slow = Running::start(daemon.client().args(["release", "--", "sh", "-c", "echo began; cat"]));
    assert_eq!(slow.read_line(), "began");
    let first = device_that_is(&daemon, &uuid(0), "RELEASED", "until")["health"].clone();
    release(&daemon, &["--for", "1h", "--", "true"]).succeeded();
    wait_for("the first lease's end", || {
        let health = daemon.query(&["gpus"])["devices"][0]["health"].clone();
        assert_eq!(health["state"], first["state"]);
        (health == first).then_some(())
    });
    assert!(!fake.is_open() && slow.wait().success());
    device_that_is(&daemon, &uuid(0), "HEALTHY", "");
}

fn only_an_operator_may() {
    let (fake, directory) = (FakeNvml::with_cards(1), scratch());
    let program = directory.path().join("gputally");
    finish(Command::new("cp").arg(gputally().get_program()).arg(&program)).succeeded();
    let daemon = fake.daemon_with(|command| _ = command.args(["--operators-group", "65530"]));
    let release_as = |user, arguments: &[&str]| {
        finish(
            acting_as(user, &program).arg("--runtime-dir").arg(daemon.dir()).arg("release").args(arguments),
        )
    };
    let is_refused = |done: Finished| {
        !done.status.success() && done.stdout.is_empty() && done.stderr.contains("operators' group")
    };
    device_that_is(&daemon, &uuid(0), "HEALTHY", "");

    assert!(is_refused(release_as(STRANGER, &["--", "echo", "ran"])) && fake.is_open());
    release_as("--reuid=65533 --regid=65530 --clear-groups", &[]).succeeded();
    assert!(is_refused(release_as(STRANGER, &["--end"])) && !fake.is_open());
    assert!(release(&daemon, &["--end"]).succeeded().stdout.contains("loading"));
}

fn a_lease_has_limits() {
    let daemon = Daemon::start();
    for seconds in [0.0, -1.0, f64::NAN, f64::INFINITY, 86_401.0] {
        let request = ReleaseDriversRequest { lease_seconds: Some(seconds) };
        assert_eq!(
            call(&daemon, async |client| client.release_drivers(request).await),
            Err(Code::InvalidArgument)
        );
    }
    assert!(release(&daemon, &["--for", "2d"]).stderr.contains("a day at most"));
    assert!(release(&daemon, &["--end"]).succeeded().stdout.contains("were not released"));
}
