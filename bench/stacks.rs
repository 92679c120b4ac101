//! How long the stacks of a hung PyTorch job take, beside py-spy.

use std::process::Command;
use std::time::{Duration, Instant};

use rustix::process::Signal;

use crate::support::{Daemon, Running, finish, items, repo, scratch, tools, wait_for};
use crate::table::{Table, percentile, row};

const RANKS: usize = 8;
const READINGS: usize = 5;

pub fn stacks(table: &mut Table) {
    let (daemon, directory, mut torchrun) =
        (Daemon::start(), scratch(), Command::new(repo("tests/workloads/torchrun.sh")));
    torchrun.arg(RANKS.to_string()).current_dir(&directory);
    let mut job = Running::start(torchrun.arg(repo("tests/corpus/programs/ddp.py")).arg("skip"));
    let user = rustix::process::geteuid().as_raw().to_string();
    daemon.query(&["register", "bench:1", "--user", &user, "--pid", &job.pid().to_string(), "--nodes", "1"]);
    job.read_line();
    let report = wait_for("the hang", || {
        Some(daemon.query(&["report", "bench:1"])).filter(|it| it["stacksTime"].is_string())
    });
    let seconds = |work: &dyn Fn()| {
        let began = Instant::now();
        work();
        began.elapsed().as_secs_f64()
    };
    let ours = (0..READINGS).map(|_| {
        // The daemon pauses after a reading.
        std::thread::sleep(Duration::from_secs(3));
        seconds(&|| assert!(daemon.query(&["stacks", "bench:1"]).to_string().contains("waitRecv")))
    });
    let ours = percentile(ours.collect(), 50);
    let ranks =
        Vec::from_iter(items(&report["processes"]).iter().filter(|process| process["rank"].is_number()));
    assert_eq!(ranks.len(), RANKS);
    let theirs = seconds(&|| {
        for rank in &ranks {
            let mut dump = Command::new(tools("venv/bin/py-spy"));
            finish(dump.args(["dump", "--native", "--pid", &rank["pid"].to_string()])).succeeded();
        }
    });
    job.signal(Signal::TERM);
    job.wait();
    table.add(row("Stacks of 8 PyTorch ranks, 16 workers and torchrun", ours, "s").at_most(1.0, ""));
    table.add(row("  py-spy dump --native, on the 8 ranks alone", theirs, "s"));
}
