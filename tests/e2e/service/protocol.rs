//! The daemon's side of reloads, notifications and passed sockets, with the test in systemd's place.

use std::fs;
use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixDatagram, UnixListener};
use std::process::Command;
use std::time::Duration;

use libtest_mimic::Trial;
use rustix::process::Signal;

use crate::jobs::node::{Layout, Tree, V1};
use crate::lifetimes::steps;
use crate::support::*;

pub fn cases() -> Vec<Trial> {
    vec![
        case!(a_reload_applies_what_it_can_and_a_bad_file_changes_nothing),
        case!(the_watchdog_starves_while_the_collector_is_stuck, Need::Root, V1),
        case!(a_socket_that_clients_would_not_find_is_refused),
        case!(a_daemon_does_not_take_the_socket_from_systemd),
    ]
}

fn a_reload_applies_what_it_can_and_a_bad_file_changes_nothing() {
    let daemon = Daemon::configured("verdicts.stall_after = 6");
    let job = Running::start(&mut steps(&daemon, "init recv"));
    let id = daemon.process_when(job.pid(), |_| true)["jobId"].clone();
    let threshold = || {
        daemon.query(&["report", id.as_str().unwrap()])["verdict"]["evidence"]["thresholds"]["stallAfterSeconds"].clone()
    };
    let reload = |text: &str, words: &str| {
        let before = daemon.log().len();
        fs::write(daemon.config_file(), text).unwrap();
        daemon.process.signal(Signal::HUP);
        wait_for(words, || Some(daemon.log().split_off(before)).filter(|news| news.contains(words)))
    };
    wait_for("the first threshold", || (threshold() == 6.0).then_some(()));

    let text = "verdicts.stall_after = 8\njobs.survey_every = 9";
    let news = reload(text, "changed verdicts.stall_after\n");
    assert!(news.contains("a restart is needed for jobs.survey_every\n"), "{news}");
    wait_for("the new threshold", || (threshold() == 8.0).then_some(()));

    let news = reload("verdicts.stall_after = 7\nverdicts.window = 'soon'", "the old settings stay");
    assert!(news.contains("line 2: verdicts.window cannot be"), "{news}");
    let news = reload(text, "changed nothing");
    assert!(news.contains("a restart is needed for jobs.survey_every\n"), "{news}");
    assert_eq!(threshold(), 8.0);
}

fn the_watchdog_starves_while_the_collector_is_stuck() {
    let (cgroups, directory) = (Tree::new(Layout::V1), scratch());
    let path = directory.path().join("notify");
    let systemd = UnixDatagram::bind(&path).unwrap();
    let mut daemon = Daemon::start_with(|command| {
        let mut shell = Command::new("sh");
        shell.args(["-c", r#"WATCHDOG_PID=$$ exec "$@""#, "sh"]).arg(command.get_program());
        shell.args(command.get_args()).stderr(std::process::Stdio::null());
        shell.env("NOTIFY_SOCKET", &path).env("WATCHDOG_USEC", "400000");
        *command = shell;
    });
    let hear = |seconds| {
        let mut message = [0; 256];
        systemd.set_read_timeout(Some(Duration::from_secs(seconds))).unwrap();
        let length = systemd.recv(&mut message).ok()?;
        Some(String::from_utf8_lossy(&message[..length]).lines().next()?.to_owned())
    };
    assert_eq!([hear(120).unwrap(), hear(120).unwrap()], ["READY=1", "WATCHDOG=1"]);

    let threads = fs::read_dir(format!("/proc/{}/task", daemon.process.pid())).unwrap();
    let is_collector =
        |thread: &fs::DirEntry| fs::read(thread.path().join("comm")).is_ok_and(|name| name == b"collector\n");
    let collector = threads.flatten().find(is_collector).unwrap().file_name();
    let freezer = cgroups.make("stuck").remove(0);
    fs::write(freezer.join("tasks"), collector.as_encoded_bytes()).unwrap();
    fs::write(freezer.join("freezer.state"), "FROZEN").unwrap();
    // Earlier messages may still be queued. A daemon that went on feeding would never leave 3 s between two.
    let starved = (0..30).any(|_| hear(3).is_none());
    fs::write(freezer.join("freezer.state"), "THAWED").unwrap();
    assert!(starved);
    assert_eq!(hear(120).unwrap(), "WATCHDOG=1");

    daemon.process.signal(Signal::TERM);
    while hear(120).unwrap() != "STOPPING=1" {}
    assert!(daemon.process.wait().success());
}

fn a_socket_that_clients_would_not_find_is_refused() {
    let directory = scratch();
    let listener = UnixListener::bind(directory.path().join("elsewhere.sock")).unwrap();
    let mut command = Command::new("sh");
    let script = r#"LISTEN_PID=$$ LISTEN_FDS=1 exec "$0" daemon --config /dev/null --runtime-dir "$1" 3<&0"#;
    command.args(["-c", script, env!("CARGO_BIN_EXE_gputally")]).arg(directory.path());
    let refused = finish(command.stdin(OwnedFd::from(listener)));
    assert_eq!(refused.status.code(), Some(1));
    assert!(refused.stderr.contains("elsewhere.sock, but clients will look for"), "{refused:?}");
}

fn a_daemon_does_not_take_the_socket_from_systemd() {
    let directory = scratch();
    let path = directory.path().join("api.sock");
    let _listener = UnixListener::bind(&path).unwrap();
    let refused =
        finish(gputally().args(["daemon", "--config", "/dev/null", "--runtime-dir"]).arg(directory.path()));
    assert!(refused.stderr.contains("systemctl stop gputally.socket"), "{refused:?}");
    assert!(!refused.status.success() && path.exists());
}
