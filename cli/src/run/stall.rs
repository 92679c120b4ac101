//! `--kill-on-stall`: ends the command once its verdict is `STALLED`.

use std::time::{Duration, Instant};

use gputally_daemon::{Daemon, server};
use gputally_model::verdict::Kind;
use gputally_proto::v1::Job;
use procfs::process::{Process, Stat};
use rustix::process::{Pid, Signal};

use crate::print;

/// How long a stalled job is left for its stacks to be read.
const STACKS_TIME: Duration = Duration::from_secs(10);
/// How long its processes have between `SIGTERM` and `SIGKILL`.
const GRACE: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct StallWatch {
    since: Option<Instant>,
    /// The report from just before the command was ended.
    pub report: Option<Job>,
}

impl StallWatch {
    /// Looks at the verdict, and ends the `command` with all that it has started if that is due.
    pub fn check(&mut self, daemon: &Daemon, command: u32) {
        let snapshot = daemon.handles().snapshot();
        let stalled = snapshot.jobs.first().filter(|job| job.verdict.verdict.kind == Kind::Stalled);
        self.since = stalled.and(self.since.or(Some(Instant::now())));
        let Some((job, since)) = stalled.zip(self.since).filter(|_| self.report.is_none()) else { return };
        if job.stacks.is_some() || since.elapsed() >= STACKS_TIME {
            self.report = server::report(&snapshot);
            print::aside("gputally: the command has stalled, so --kill-on-stall ends it\n");
            daemon.cancel_run();
            let running = job.processes.iter().filter(|process| process.ended.is_none());
            end(running.map(|process| process.pid).chain([command]));
        }
    }
}

fn stat(pid: i32) -> Option<Stat> {
    Process::new(pid).ok()?.stat().ok()
}

/// The present state of a process that was seen earlier, unless it has ended.
fn living(earlier: &Stat) -> Option<Stat> {
    stat(earlier.pid)
        .filter(|now| now.starttime == earlier.starttime && (now.state != 'Z' || now.num_threads > 1))
}

/// The processes and all of their descendants.
fn with_descendants(mut all: Vec<Stat>) -> Vec<Stat> {
    let everyone =
        procfs::process::all_processes().into_iter().flatten().filter_map(|it| it.ok()?.stat().ok());
    let mut others: Vec<_> = everyone.filter(|other| all.iter().all(|it| it.pid != other.pid)).collect();
    let mut next = 0;
    while let Some(parent) = all.get(next).map(|it| it.pid) {
        all.extend(others.extract_if(.., |other| other.ppid == parent));
        next += 1;
    }
    all
}

fn end(roots: impl Iterator<Item = u32>) {
    let roots = std::collections::BTreeSet::from_iter(roots);
    let mut left: Vec<_> = roots.into_iter().filter_map(|pid| stat(pid.try_into().ok()?)).collect();
    // A stopped process takes its signal only once it goes on.
    for signals in [&[Signal::TERM, Signal::CONT][..], &[Signal::KILL]] {
        left = with_descendants(left);
        for pid in left.iter().filter_map(|process| Pid::from_raw(living(process)?.pid)) {
            signals.iter().for_each(|&signal| _ = rustix::process::kill_process(pid, signal));
        }
        let start = Instant::now();
        while !left.is_empty() && start.elapsed() < GRACE {
            std::thread::sleep(Duration::from_millis(20));
            left = left.iter().filter_map(living).collect();
        }
    }
}
