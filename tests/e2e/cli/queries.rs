//! The queries' tables and errors, against a running daemon.

use libtest_mimic::Trial;
use rustix::process::Signal;

use super::assert_fails;
use crate::lifetimes::{has_ended, steps};
use crate::support::{Daemon, Running, case, finish, gputally, items, scratch, wait_for};

pub fn cases() -> Vec<Trial> {
    vec![
        case!(the_tables_show_a_waiting_rank_and_all_shows_its_end),
        case!(errors_name_the_cause_and_the_next_step),
        case!(a_stopped_daemon_is_not_waited_for),
        case!(a_closed_pipe_is_no_error_and_a_full_disk_is),
    ]
}

fn the_tables_show_a_waiting_rank_and_all_shows_its_end() {
    let daemon = Daemon::start();
    let mut rank = Running::start(&mut steps(&daemon, "rename init recv"));
    let pid = rank.pid();
    let listed = daemon.process_when(pid, |listed| listed["threads"][0]["call"] == "MPI_Recv");
    let id = listed["jobId"].as_str().unwrap();
    let table = |arguments: &[&str]| finish(daemon.client().args(arguments)).succeeded().stdout;
    for query in [&["jobs"][..], &["ps"], &["report", id]] {
        let text = table(query);
        assert!(text.contains(id) && !text.contains('\x1b'), "{text:?}");
    }
    let row = |text: String| {
        text.lines().find(|line| line.trim_start().starts_with(&format!("{pid} "))).map(str::to_owned)
    };
    assert!(row(table(&["ps", "--job", id])).unwrap().contains("MPI_Recv"));

    rank.wait();
    daemon.process_when(pid, has_ended);
    assert_eq!(row(table(&["ps"])), None);
    assert!(row(table(&["ps", "--all"])).unwrap().contains("exit 0"));
    let is_listed = |query: &[&str]| items(&daemon.query(query)["jobs"]).iter().any(|job| job["id"] == id);
    wait_for("the job's end", || (!is_listed(&["jobs"])).then_some(()));
    assert!(is_listed(&["jobs", "--all"]));
}

fn errors_name_the_cause_and_the_next_step() {
    let (daemon, directory) = (Daemon::start(), scratch());
    assert_fails(&finish(gputally().arg("jobs")), 1, &["no daemon at /nonexistent/api.sock", "gputally run"]);
    let query = |arguments: &[&str]| finish(daemon.client().args(arguments));
    assert_fails(&query(&["report", "x\x1b"]), 1, &[r#"no job "x\u{1b}""#, "gputally jobs --all"]);
    assert_fails(&query(&["ps", "--job", "run:0"]), 1, &["no job \"run:0\""]);
    assert_fails(&query(&["report", "run:0", "--window", "soon"]), 2, &["soon", "5m"]);
    assert_fails(&query(&["run", "--sysfs", "/nonexistent", "true"]), 2, &["--sysfs", "no such directory"]);
    let mut command = gputally();
    command.args(["daemon", "--operators-group", "no-such-group", "--runtime-dir"]).arg(directory.path());
    assert_fails(&finish(&mut command), 1, &["no group \"no-such-group\"", "groupadd"]);
}

fn a_stopped_daemon_is_not_waited_for() {
    let daemon = Daemon::start();
    daemon.process.signal(Signal::STOP);
    assert_fails(&finish(daemon.client().arg("gpus")), 1, &["api.sock does not answer", "stopped"]);
}

fn a_closed_pipe_is_no_error_and_a_full_disk_is() {
    let daemon = Daemon::start();
    let (_, closed) = std::io::pipe().unwrap();
    assert_eq!(finish(daemon.client().arg("jobs").stdout(closed)).succeeded().stderr, "");
    let full = std::fs::File::create("/dev/full").unwrap();
    assert_fails(&finish(daemon.client().arg("jobs").stdout(full)), 1, &["standard output", "No space"]);
}
