//! What one user can make the daemon hold.

use std::collections::HashSet;
use std::fs;
use std::os::unix::fs::MetadataExt;

use libtest_mimic::Trial;
use rustix::process::{Pid, Resource, Rlimit, prlimit};

use crate::lifetimes::{has_ended, reach, steps};
use crate::support::{Daemon, Need, Running, Value, case, items, wait_for};

pub fn cases() -> Vec<Trial> {
    vec![
        case!(one_users_segments_are_capped_and_keep_no_one_else_out, Need::Root),
        case!(the_user_with_most_finished_jobs_loses_the_oldest, Need::Root),
        case!(a_segment_that_outlives_its_process_is_watched_until_it_is_freed),
    ]
}

pub fn limit_descriptors(daemon: &Daemon, most: u64) {
    let limit = Rlimit { current: Some(most), maximum: Some(most) };
    prlimit(Pid::from_raw(daemon.process.pid().cast_signed()), Resource::Nofile, limit).unwrap();
}

/// Waits for a process that does nothing but call a barrier, and gives it as listed.
fn counted(daemon: &Daemon, before: &str) -> Value {
    let mut process = Running::start(&mut steps(daemon, &format!("{before} barrier")));
    assert!(process.wait().success());
    daemon.process_when(process.pid(), has_ended)
}

fn one_users_segments_are_capped_and_keep_no_one_else_out() {
    let daemon = Daemon::start();
    limit_descriptors(&daemon, 400);
    let waiting = || {
        let mut process = Running::start(&mut steps(&daemon, "nobody barrier recv"));
        reach(&mut process, "barrier");
        process
    };
    let crowd: Vec<_> = (0..110).map(|_| waiting()).collect();
    wait_for("a refusal", || {
        daemon.log().contains("user 65534: its user has 100 measured processes").then_some(())
    });
    counted(&daemon, "init");
    let listed = daemon.query(&["ps"]);
    let held = items(&listed["processes"]).iter().filter(|process| process["uid"] == 65534).count();
    assert!((1..=100).contains(&held), "{held}");

    drop(crowd);
    let next = waiting();
    daemon.process_when(next.pid(), |_| true);
}

fn the_user_with_most_finished_jobs_loses_the_oldest() {
    const JOBS: usize = 1500;
    let daemon = Daemon::start();
    let (anothers, oldest) = (counted(&daemon, "session nobody"), counted(&daemon, "session"));
    for _ in 0..JOBS / 100 {
        // A hundred at a time fit in the socket's backlog.
        counted(&daemon, &format!("{}session", "child session barrier exit ".repeat(99)));
    }
    let newest = counted(&daemon, "session");

    let listed = daemon.query(&["ps", "--all"]);
    let is_kept = |process| items(&listed["processes"]).contains(&process);
    assert_eq!([anothers, oldest, newest].map(is_kept), [true, false, true]);
    // The list of jobs has the history's too.
    let kept: HashSet<_> = items(&listed["processes"]).iter().map(|process| &process["jobId"]).collect();
    let kept = kept.len();
    assert!((500..JOBS).contains(&kept), "{kept}");
}

fn a_segment_that_outlives_its_process_is_watched_until_it_is_freed() {
    let daemon = Daemon::start();
    let mut process = Running::start(&mut steps(&daemon, "barrier recv"));
    daemon.process_when(process.pid(), |_| true);
    let entries = |directory: String| fs::read_dir(directory).unwrap().flatten().map(|entry| entry.path());
    let path = entries(format!("/proc/{}/fd", process.pid()))
        .find(|path| path.read_link().is_ok_and(|link| link.to_string_lossy().contains("memfd:gputally")));
    let segment = fs::File::open(path.unwrap()).unwrap();
    let watch = format!(" ino:{:x} ", segment.metadata().unwrap().ino());
    let is_watched = || {
        entries(format!("/proc/{}/fdinfo", daemon.process.pid())).any(|path| {
            fs::read_to_string(path).is_ok_and(|info| {
                info.lines().any(|line| line.starts_with("inotify") && line.contains(&watch))
            })
        })
    };
    assert!(process.wait().success());
    wait_for("a watch on the segment", || is_watched().then_some(()));
    drop(segment);
    wait_for("the end of the watch", || (!is_watched()).then_some(()));
}
