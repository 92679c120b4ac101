//! Writers that are killed and stopped at random, and a daemon that is killed under them.

use std::collections::HashMap;
use std::time::Duration;

use gputally_proto::v1::node_service_client::NodeServiceClient;
use gputally_proto::v1::{self as pb, ProcessState, ThreadState};
use libtest_mimic::Trial;
use rustix::process::Signal;
use tempfile::NamedTempFile;
use tokio::runtime::Runtime;
use tonic::transport::Channel;

use super::{random, size};
use crate::api::{connect, waiting_rank};
use crate::support::{Daemon, Running, case, compile_serial, wait_for};

const WRITERS: usize = 4;
/// Each has two threads, and so as many calls that have begun and are not in its own account.
const THREADS: u64 = 2;
/// A new daemon measures the cycle counter's rate anew, which shifts every time by a little.
const DRIFT: f64 = 2e-4;

pub fn cases() -> Vec<Trial> {
    vec![
        case!(killed_and_stopped_writers_tear_no_reading_and_lower_no_total),
        case!(a_killed_daemon_harms_no_job_and_lowers_no_total),
    ]
}

struct Writer {
    process: Running,
    account: NamedTempFile,
    is_stopped: bool,
}

impl Writer {
    fn start(daemon: &Daemon) -> Self {
        let account = NamedTempFile::new().unwrap();
        let process =
            Running::start(daemon.injected(compile_serial("workloads/busy_rank.c")).arg(account.path()));
        let writer = Self { process, account, is_stopped: false };
        wait_for("its first calls", || (writer.calls() > 0).then_some(()));
        writer
    }

    fn calls(&self) -> u64 {
        let bytes = std::fs::read(self.account.path()).unwrap();
        bytes.as_chunks().0.iter().map(|&word| u64::from_ne_bytes(word)).sum()
    }

    fn stop_or_continue(&mut self) {
        self.process.signal(if self.is_stopped { Signal::CONT } else { Signal::STOP });
        self.is_stopped = !self.is_stopped;
    }
}

/// A client that checks every answer, and compares it with the one before.
struct CheckingClient {
    runtime: Runtime,
    client: NodeServiceClient<Channel>,
    job: String,
    /// The latest totals of the job, its region and each process, with the number of the daemon that gave them.
    totals: HashMap<String, (usize, [f64; 3])>,
    daemons: usize,
}

impl CheckingClient {
    fn new(daemon: &Daemon, job: String) -> Self {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        Self { client: runtime.block_on(connect(daemon)), runtime, job, totals: HashMap::new(), daemons: 0 }
    }

    fn turn_to(&mut self, daemon: &Daemon) {
        (self.client, self.daemons) = (self.runtime.block_on(connect(daemon)), self.daemons + 1);
    }

    fn query(&mut self) -> pb::Job {
        let request = pb::GetJobRequest { id: self.job.clone(), ..Default::default() };
        let job = self.runtime.block_on(self.client.get_job(request)).unwrap().into_inner().job.unwrap();
        self.check("the job".into(), job.host, job.elapsed_seconds);
        for region in &job.regions {
            self.check(format!("the region {}", region.name), region.host, 0.0);
        }
        for process in job.processes.iter().filter(|process| process.host.is_some()) {
            let (host, elapsed) = (process.host.unwrap(), process.elapsed_seconds());
            let shared_out = host.useful_seconds() + host.mpi_seconds;
            assert!((shared_out - elapsed).abs() < 0.02, "{process:?}");
            self.check(format!("process {}", process.pid), process.host, elapsed);
        }

        let request = pb::ListProcessesRequest { job_id: self.job.clone(), ..Default::default() };
        let listed = self.runtime.block_on(self.client.list_processes(request)).unwrap().into_inner();
        for thread in listed.processes.iter().flat_map(|process| &process.threads) {
            let is_whole = match (thread.state.map(|_| thread.state()), thread.call.as_deref()) {
                (None | Some(ThreadState::Useful), call) => call.is_none(),
                (Some(ThreadState::Mpi), call) => matches!(call, Some("MPI_Barrier" | "MPI_Recv")),
                (Some(ThreadState::MpiSetup), call) => matches!(call, Some("MPI_Init" | "MPI_Finalize")),
                _ => false,
            };
            assert!(is_whole, "{thread:?}");
        }
        job
    }

    /// Useful time is no total, but what the others leave.
    fn check(&mut self, whose: String, host: Option<pb::HostTime>, elapsed: f64) {
        let Some(host) = host else { return };
        let now = [host.mpi_calls as f64, host.mpi_seconds, elapsed];
        let Some((daemon, before)) = self.totals.insert(whose.clone(), (self.daemons, now)) else { return };
        // A call or a region counts as open while its thread is stopped between reading the clock and publishing
        // the end. Only the daemon that saw that keeps the excess, so the next may give less MPI time.
        let floors = if daemon == self.daemons { [1.0; 3] } else { [1.0, 0.0, 1.0 - DRIFT] };
        let holds = (0..3).all(|total| now[total] >= before[total] * floors[total]);
        assert!(holds, "the calls, MPI time and span of {whose} went from {before:?} to {now:?}");
    }

    fn wait_until(&mut self, writer: &Writer, state: ProcessState) -> pb::Process {
        let is_it = |found: &pb::Process| found.pid == writer.process.pid() && found.state() == state;
        wait_for("the writer's row", || self.query().processes.into_iter().rfind(is_it))
    }

    /// Lets the writers end, and gives the calls that they have made.
    fn see_off(&mut self, writers: Vec<Writer>) -> u64 {
        let see_off = |mut writer: Writer| {
            writer.process.signal(Signal::CONT);
            assert!(writer.process.wait().success());
            assert_eq!(
                self.wait_until(&writer, ProcessState::Exited).host.unwrap().mpi_calls,
                writer.calls()
            );
            writer.calls()
        };
        writers.into_iter().map(see_off).sum()
    }
}

fn killed_and_stopped_writers_tear_no_reading_and_lower_no_total() {
    let (daemon, mut random) = (Daemon::start(), random());
    let (_anchor, job) = waiting_rank(&daemon, "init");
    let (mut checker, mut calls) = (CheckingClient::new(&daemon, job), 1);
    let mut writers: Vec<_> = (0..WRITERS).map(|_| Writer::start(&daemon)).collect();
    let mut signals = size(60, 1000);
    while signals > 0 {
        std::thread::sleep(Duration::from_millis(random.u64(..60)));
        checker.query();
        let writer = &mut writers[random.usize(..WRITERS)];
        if random.u8(..3) > 0 {
            writer.stop_or_continue();
            signals -= usize::from(writer.is_stopped);
            continue;
        }
        writer.process.signal(Signal::KILL);
        writer.process.wait();
        let counted = checker.wait_until(writer, ProcessState::Killed).host.unwrap().mpi_calls;
        assert!(
            (writer.calls()..=writer.calls() + THREADS).contains(&counted),
            "{counted} of {}",
            writer.calls()
        );
        checker.totals.remove(&format!("process {}", writer.process.pid()));
        (*writer, calls, signals) = (Writer::start(&daemon), calls + counted, signals - 1);
    }
    calls += checker.see_off(writers);
    assert_eq!(checker.query().host.unwrap().mpi_calls, calls);
    assert!(!daemon.log().contains("panicked"), "{}", daemon.log());
}

fn a_killed_daemon_harms_no_job_and_lowers_no_total() {
    let (mut daemon, mut random) = (Daemon::configured("history.checkpoint_every = '1s'"), random());
    let (_anchor, job) = waiting_rank(&daemon, "init");
    let mut checker = CheckingClient::new(&daemon, job);
    let mut writers: Vec<_> = (0..WRITERS).map(|_| Writer::start(&daemon)).collect();
    writers.iter().for_each(|writer| _ = checker.wait_until(writer, ProcessState::Running));
    for _ in 0..size(6, 100) {
        for _ in 0..random.u8(..12) {
            std::thread::sleep(Duration::from_millis(random.u64(..200)));
            writers[random.usize(..WRITERS)].stop_or_continue();
            checker.query();
        }
        daemon.stop(Signal::KILL);
        daemon.restart();
        checker.turn_to(&daemon);
    }
    let calls = checker.see_off(writers) + 1;
    assert_eq!(checker.query().host.unwrap().mpi_calls, calls);
    assert!(!daemon.log().contains("panicked"), "{}", daemon.log());
}
