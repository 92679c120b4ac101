//! The daemon, its sockets and what the kernel allows.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use libtest_mimic::Trial;
use rustix::process::Signal;

use super::doctor;
use crate::support::{Daemon, Need, Running, case, finish, gputally, scratch, wait_for};

const UNSHARE: Need = Need::Program("unshare");
const SETPRIV: Need = Need::Program("setpriv");

pub fn cases() -> Vec<Trial> {
    vec![
        case!(without_a_daemon_it_warns_and_still_injects),
        case!(a_sound_daemon_sees_the_child),
        case!(a_bad_configuration_is_named_by_line),
        case!(a_stopped_or_dead_daemon_fails),
        case!(a_file_that_hangs_does_not_hang_it),
        case!(it_works_in_a_container, Need::Root, Need::Program("unshare")),
        case!(bad_sockets_fail),
        case!(a_child_that_cannot_report_fails),
        case!(the_daemons_capabilities_count_and_not_the_callers, Need::Root, SETPRIV, UNSHARE),
        case!(missing_cgroups_and_closed_devices_and_a_slow_clock_are_found, Need::Root, SETPRIV, UNSHARE),
        case!(a_shifted_clock_fails, Need::Root, UNSHARE, Need::File("/proc/self/ns/time")),
    ]
}

/// `command`, started by the program and arguments in `before`.
fn under(before: &[&str], command: &Command) -> Command {
    let mut outer = Command::new(before[0]);
    outer.args(&before[1..]).arg(command.get_program());
    outer.envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
    outer
}

fn without_a_daemon_it_warns_and_still_injects() {
    let temporary = scratch();
    doctor(gputally().env("TMPDIR", temporary.path()), &[])
        .has("daemon", "warning", &["/nonexistent/api.sock", "systemctl"])
        .has("sockets", "skipped", &[])
        .has("injection", "ok", &["a private daemon"]);
    assert_eq!(fs::read_dir(temporary.path()).unwrap().count(), 0);

    let strict = finish(gputally().args(["doctor", "--strict", "--config", "/dev/null"]));
    assert_eq!(strict.status.code(), Some(1));
    assert!(
        strict.stdout.contains("WARNING  daemon ") && strict.stdout.contains("Cure: start it"),
        "{strict:?}"
    );
}

fn a_sound_daemon_sees_the_child() {
    let daemon = Daemon::start();
    doctor(&mut daemon.client(), &[])
        .has("configuration", "ok", &[])
        .has("daemon", "ok", &[env!("CARGO_PKG_VERSION")])
        .has("injection", "ok", &["the node's daemon"]);
    assert!(daemon.query(&["ps", "--all"]).to_string().contains("\"doctor-"));
    assert!(!daemon.log().contains("refus"), "{}", daemon.log());
}

fn a_bad_configuration_is_named_by_line() {
    let directory = scratch();
    let file = directory.path().join("gputally.toml");
    fs::write(&file, "[verdicts]\nstal_after = 1").unwrap();
    doctor(&mut gputally(), &["--config", file.to_str().unwrap()])
        .has("configuration", "failed", &["line 2", "stall_after"])
        .has("injection", "ok", &[]);

    fs::write(&file, "").unwrap();
    fs::set_permissions(&file, std::os::unix::fs::PermissionsExt::from_mode(0o640)).unwrap();
    doctor(&mut gputally(), &["--config", file.to_str().unwrap()]).has(
        "configuration",
        "warning",
        &["chmod o+r"],
    );
}

fn a_stopped_or_dead_daemon_fails() {
    let mut daemon = Daemon::start();
    daemon.pause();
    doctor(&mut daemon.client(), &["--timeout", "2s"]).has(
        "daemon",
        "failed",
        &["no answer in 2s", "restart"],
    );
    daemon.stop(Signal::KILL);
    doctor(&mut daemon.client(), &[]).has("daemon", "failed", &["no daemon at"]).has("injection", "ok", &[]);
}

fn a_file_that_hangs_does_not_hang_it() {
    let directory = scratch();
    let pipe = directory.path().join("pipe");
    finish(Command::new("mkfifo").arg(&pipe)).succeeded();
    doctor(&mut gputally(), &["--timeout", "100ms", "--config", pipe.to_str().unwrap()])
        .has("configuration", "failed", &["did not end"])
        .has("cupti", "skipped", &[]);
}

fn it_works_in_a_container() {
    let (daemon, mut command) = (Daemon::start(), Command::new("unshare"));
    let client = daemon.client();
    command.arg("--map-root-user").arg(client.get_program());
    command.envs(client.get_envs().filter_map(|(name, value)| Some((name, value?))));
    doctor(&mut command, &[]).has("injection", "ok", &["arrived"]);
}

fn bad_sockets_fail() {
    let daemon = Daemon::start();
    fs::set_permissions(daemon.dir(), Permissions::from_mode(0o700)).unwrap();
    fs::set_permissions(daemon.dir().join("api.sock"), Permissions::from_mode(0o600)).unwrap();
    doctor(&mut daemon.client(), &[]).has("sockets", "warning", &["chmod o+x", "chmod 666"]);
    fs::set_permissions(daemon.dir(), Permissions::from_mode(0o777)).unwrap();
    fs::remove_file(daemon.dir().join("shim.sock")).unwrap();
    fs::remove_dir_all(daemon.dir().join("shim.sock.d")).unwrap();
    doctor(&mut daemon.client(), &[]).has("sockets", "failed", &["chmod o-w", "shim.sock is missing"]).has(
        "injection",
        "failed",
        &["reached no daemon"],
    );
}

fn a_child_that_cannot_report_fails() {
    let daemon = Daemon::start();
    doctor(daemon.client().env("GPUTALLY_SOCKETS", daemon.dir().join("old.sock")), &[])
        .has("injection", "failed", &["old.sock", "GPUTALLY_SOCKETS"])
        .has("cupti", "skipped", &[]);
    doctor(daemon.client().env("GPUTALLY_LEVEL", "ful"), &[]).has(
        "injection",
        "failed",
        &["ful", "set it to"],
    );
    doctor(daemon.client().env("GPUTALLY_LEVEL", "off"), &[]).has("injection", "warning", &["is off"]);
}

fn the_daemons_capabilities_count_and_not_the_callers() {
    const POWERLESS: [&str; 2] = ["setpriv", "--bounding-set=-sys_ptrace"];
    let directory = scratch();
    let mut client = gputally();
    client.env("GPUTALLY_RUNTIME_DIR", directory.path());
    // As in a container, the only cgroups that are mounted are the namespace's own.
    let script = r#"umount --lazy /sys/fs/cgroup && mount -t cgroup2 none /sys/fs/cgroup && exec "$@""#;
    let container = ["unshare", "--cgroup", "--mount", "--propagation=private", "sh", "-c", script, "sh"];
    let mut daemon = under(&[&container[..], &POWERLESS].concat(), &client);
    let _daemon =
        Running::start(daemon.args(["daemon", "--config", "/dev/null"]).stderr(std::process::Stdio::null()));
    wait_for("the daemon", || finish(under(&["env"], &client).arg("gpus")).status.success().then_some(()));
    doctor(&mut client, &[])
        .has("permissions", "failed", &["lacks CAP_SYS_PTRACE,", "AmbientCapabilities"])
        .has("cgroups", "warning", &["--cgroupns=host"]);

    let daemon = Daemon::start();
    doctor(&mut under(&POWERLESS, &daemon.client()), &[]).has("permissions", "ok", &[]).has(
        "cgroups",
        "ok",
        &[],
    );
}

fn missing_cgroups_and_closed_devices_and_a_slow_clock_are_found() {
    let directory = scratch();
    let script = r#"set -e
        mkdir dev; touch dev/null dev/kfd; chmod 0 dev/kfd; echo hpet > source
        mount --bind /dev/null dev/null; mount --rbind dev /dev
        mount --bind source /sys/devices/system/clocksource/clocksource0/current_clocksource
        umount --lazy /sys/fs/cgroup
        exec setpriv --bounding-set=-dac_override "$@""#;
    let mut command =
        under(&["unshare", "--mount", "--propagation=private", "sh", "-c", script, "sh"], &gputally());
    doctor(command.current_dir(directory.path()), &[])
        .has("cgroups", "failed", &["/sys/fs/cgroup"])
        .has("permissions", "warning", &["/dev/kfd"])
        .has("clock", "warning", &["hpet", "clocksource="]);
}

fn a_shifted_clock_fails() {
    let daemon = Daemon::start();
    let mut shifted = under(&["unshare", "--time", "--fork", "--monotonic=1000"], &daemon.client());
    doctor(&mut shifted, &["--timeout", "5s"]).has("clock", "failed", &["1000 s"]);
}
