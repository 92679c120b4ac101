//! MPI jobs that are stopped by a signal, or frozen in a cgroup.

use std::fs;
use std::path::{Path, PathBuf};

use libtest_mimic::Trial;
use rustix::process::Signal;

use self::Means::{FreezerV1, FreezerV2, Sigstop};
use super::batch::BatchJob;
use super::{CONFIG, THRESHOLD, WatchedJob, launch, says};
use crate::jobs::node::V2;
use crate::support::Mpi::{Mpich, Open};
use crate::support::{Daemon, Need, case, number, wait_for};

pub fn cases() -> Vec<Trial> {
    let v1 = Need::File("/sys/fs/cgroup/freezer/tasks");
    vec![
        case!(suspended_time_does_not_count(Sigstop), Open.need()),
        case!(suspended_time_does_not_count(FreezerV1), Open.need(), Need::Root, v1),
        case!(suspended_time_does_not_count(FreezerV2), Open.need(), Need::Root, V2),
        case!(a_deadlock_is_found_again_after_a_suspension, Mpich.need()),
    ]
}

#[derive(Clone, Copy)]
enum Means {
    Sigstop,
    FreezerV1,
    FreezerV2,
}

/// A suspended job. Dropping this resumes it.
struct Suspension<'a> {
    job: &'a BatchJob,
    means: Means,
    cgroup: Option<PathBuf>,
}

impl<'a> Suspension<'a> {
    fn begin(job: &'a BatchJob, means: Means) -> Self {
        let hierarchy = match means {
            Sigstop => None,
            FreezerV1 => Some(Path::new("/sys/fs/cgroup/freezer")),
            FreezerV2 => Some(Path::new("/sys/fs/cgroup/unified")),
        };
        let cgroup = hierarchy.map(|top| top.join(format!("gputally-test-{}-frozen", std::process::id())));
        if let Some(cgroup) = &cgroup {
            fs::create_dir(cgroup).unwrap();
            move_all(job, cgroup);
        }
        let suspension = Self { job, means, cgroup };
        suspension.set(true);
        suspension
    }

    fn set(&self, suspended: bool) {
        let write = |file: &str, [off, on]: [&str; 2]| {
            fs::write(self.cgroup.as_ref().unwrap().join(file), if suspended { on } else { off }).unwrap();
        };
        match self.means {
            Sigstop => self.job.signal_all(if suspended { Signal::STOP } else { Signal::CONT }),
            FreezerV1 => write("freezer.state", ["THAWED", "FROZEN"]),
            FreezerV2 => write("cgroup.freeze", ["0", "1"]),
        }
    }
}

impl Drop for Suspension<'_> {
    fn drop(&mut self) {
        self.set(false);
        if let Some(cgroup) = &self.cgroup {
            wait_for("an empty cgroup", || {
                move_all(self.job, cgroup.parent().unwrap());
                fs::remove_dir(cgroup).ok()
            });
        }
    }
}

fn move_all(job: &BatchJob, cgroup: &Path) {
    for pid in job.processes() {
        let _ = fs::write(cgroup.join("cgroup.procs"), pid.as_raw_pid().to_string());
    }
}

/// Two balanced ranks work for 3 s, and are suspended for over 7 s with one inside MPI and one outside.
/// If that time counted, their balance would be under 0.65.
fn suspended_time_does_not_count(means: Means) {
    let mut job = WatchedJob::batch(Daemon::configured(CONFIG), &launch(Open, 2, "efficiency.c two_halves"));
    wait_for("the first half", || job.process.place.accounts("halfway").pop());
    let suspension = Suspension::begin(&job.process, means);
    fs::write(job.process.place.path().join("resume"), "").unwrap();
    job.stays("SUSPENDED", &[]);
    std::thread::sleep(THRESHOLD * 2);
    assert!(says(&job.verdict(), "SUSPENDED", &[]));
    drop(suspension);

    assert!(job.process.await_end().success());
    let report = job.process.final_report(&job.daemon);
    assert!(number(&report["efficiency"]["mpiLoadBalance"]) > 0.72, "{:#}", report["efficiency"]);
    assert!(!says(&report["verdict"], "SUSPENDED|WAITING|UNDERUSED", &[]), "{:#}", report["verdict"]);
    job.assert_never(&["STALLED", "IDLE"]);
}

fn a_deadlock_is_found_again_after_a_suspension() {
    let job = WatchedJob::batch(Daemon::configured(CONFIG), &launch(Mpich, 2, "messages.c receive_cycle"));
    job.becomes("STALLED", &[]);
    let suspension = Suspension::begin(&job.process, Sigstop);
    job.stays("SUSPENDED", &[]);
    drop(suspension);
    job.becomes("STALLED", &["MPI_Recv"]);
}
