//! What the daemon costs a node with 8 GPUs, and how promptly it answers.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::Path;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use gputally_proto::v1::node_service_client::NodeServiceClient;
use gputally_proto::v1::{GetJobRequest, ListJobsRequest, ListProcessesRequest, WatchRequest};
use tokio::runtime::Runtime;
use tonic::transport::{Channel, Endpoint};
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_client::HealthClient;

use crate::fake_nvml::FakeNvml;
use crate::support::{Daemon, Running, compile, compile_serial, repo, wait_for};
use crate::table::{Table, percentile, row};

const GPUS: usize = 8;
/// The daemon checks new jobs and processes more often, so measuring starts after this time.
const WARM_UP: Duration = Duration::from_secs(70);
/// The measured time, which includes a checkpoint of each job.
const MEASURE_FOR: Duration = Duration::from_secs(30);
/// The same for 256 processes. Their threads' CPU times are read all at once, about every 70 s, and a shorter
/// time would hold that work in some runs and not in others.
const MEASURE_256_FOR: Duration = Duration::from_secs(210);
/// How long each of the processes lives that come and go.
const VISIT: Duration = Duration::from_millis(500);
const SCRAPE_EVERY: Duration = Duration::from_secs(15);

pub struct Node {
    writers: Vec<Running>,
    daemon: Daemon,
    channel: Channel,
    runtime: Runtime,
    nvml: FakeNvml,
}

/// Percent of a core, and megabytes.
struct Cost {
    cpu: f64,
    memory: f64,
}

impl Node {
    fn start(writers: usize, rate: u64) -> Self {
        let mut node = Self::with_daemon(|_| {});
        node.add_writers(writers, rate);
        node
    }

    pub fn with_daemon(adjust: impl FnOnce(&mut Command)) -> Self {
        let nvml = FakeNvml::with_cards(GPUS);
        let daemon = Daemon::configured_with("metrics = { listen = 0, public_jobs = true }", |command| {
            nvml.script(command).arg("--nvml-library").arg(FakeNvml::library()).env_remove("FAKE_NVML_CALLS");
            adjust(command);
        });
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let address = format!("unix://{}", daemon.dir().join("api.sock").display());
        let channel =
            runtime.block_on(async { Endpoint::from_shared(address).unwrap().connect().await.unwrap() });
        Self { writers: Vec::new(), daemon, channel, runtime, nvml }
    }

    /// Starts writers that take the GPUs in turn, each with `rate` kernels a second.
    pub fn add_writers(&mut self, count: usize, rate: u64) {
        self.writers.extend((0..count).map(|index| start_writer(self.daemon.dir(), index, rate)));
        for gpu in 0..GPUS {
            let pids =
                self.writers.iter().skip(gpu).step_by(GPUS).map(|writer| format!(" {}:4096", writer.pid()));
            self.nvml.set(&format!("{gpu}.compute{}", pids.take(32).collect::<String>()));
        }
        let running = || self.jobs().iter().map(|job| job.running_process_count as usize).sum::<usize>();
        wait_for("every writer", || (running() >= self.writers.len()).then_some(()));
    }

    fn client(&self) -> NodeServiceClient<Channel> {
        NodeServiceClient::new(self.channel.clone())
    }

    fn jobs(&self) -> Vec<gputally_proto::v1::Job> {
        self.runtime.block_on(self.client().list_jobs(ListJobsRequest::default())).unwrap().into_inner().jobs
    }

    fn scrape(&self) {
        let log = self.daemon.log();
        let address = log.split_once("http://").unwrap().1.split_once('/').unwrap().0;
        let (mut stream, mut page) = (TcpStream::connect(address).unwrap(), String::new());
        stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").unwrap();
        stream.read_to_string(&mut page).unwrap();
        assert!(page.contains("gputally_jobs"));
    }

    /// Lets time pass, with a watcher and a scraper if it has any writers.
    pub fn run_for(&self, time: Duration) {
        if self.writers.is_empty() {
            return std::thread::sleep(time);
        }
        self.runtime.block_on(async {
            let mut updates = self.client().watch(WatchRequest::default()).await.unwrap().into_inner();
            let (began, mut scrapes) = (Instant::now(), 0);
            while began.elapsed() < time {
                updates.message().await.unwrap();
                if began.elapsed() > SCRAPE_EVERY * scrapes {
                    self.scrape();
                    scrapes += 1;
                }
            }
        });
    }

    /// The daemon's own cost, and that of its pollers together.
    fn costs(&self) -> [Cost; 2] {
        self.costs_over(MEASURE_FOR)
    }

    fn costs_over(&self, time: Duration) -> [Cost; 2] {
        self.run_for(WARM_UP);
        let pid = self.daemon.process.pid().to_string();
        let pollers: Vec<_> = read_thread_files(&pid, "children")
            .iter()
            .flat_map(|list| list.split_whitespace())
            .map(str::to_owned)
            .collect();
        let seconds = |pids: &[String]| {
            let times = pids.iter().flat_map(|pid| read_thread_files(pid, "schedstat"));
            times.map(|line| line.split(' ').next().unwrap().parse::<f64>().unwrap() / 1e9).sum::<f64>()
        };
        let groups = [(vec![pid], "Rss:"), (pollers, "Anonymous:")];
        let (before, began) = (groups.each_ref().map(|(pids, _)| seconds(pids)), Instant::now());
        self.run_for(time);
        std::array::from_fn(|group| {
            let (pids, field) = &groups[group];
            let cpu = 100.0 * (seconds(pids) - before[group]) / began.elapsed().as_secs_f64();
            assert!(cpu > 0.0, "no CPU time was counted for {pids:?}");
            Cost { cpu, memory: pids.iter().map(|pid| megabytes(pid, field)).sum() }
        })
    }

    /// The 99th percentiles of `GetJob` and of a health check, in microseconds, asked in turns.
    fn latencies(&self) -> [f64; 2] {
        let request = GetJobRequest { id: self.jobs()[0].id.clone(), ..Default::default() };
        let (mut client, mut health, mut times) =
            (self.client(), HealthClient::new(self.channel.clone()), [vec![], vec![]]);
        self.runtime.block_on(async {
            for _ in 0..5000 {
                for (is_job, times) in [true, false].into_iter().zip(&mut times) {
                    // The sleep spreads the queries over many readings and bursts.
                    std::thread::sleep(Duration::from_millis(1));
                    let began = Instant::now();
                    if is_job {
                        client.get_job(request.clone()).await.unwrap();
                    } else {
                        health.check(HealthCheckRequest::default()).await.unwrap();
                    }
                    times.push(began.elapsed().as_secs_f64() * 1e6);
                }
            }
        });
        times.map(|times| percentile(times, 99))
    }
}

fn start_writer(runtime_dir: &Path, index: usize, rate: u64) -> Running {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.arg("--writer").args([index / GPUS, index % GPUS].map(|number| number.to_string()));
    Running::start(command.arg(rate.to_string()).env("GPUTALLY_SOCKETS", runtime_dir.join("shim.sock")))
}

fn read_thread_files(pid: &str, file: &str) -> Vec<String> {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    threads.filter_map(|thread| fs::read_to_string(thread.path().join(file)).ok()).collect()
}

fn megabytes(pid: &str, field: &str) -> f64 {
    let text = fs::read_to_string(format!("/proc/{pid}/smaps_rollup")).unwrap();
    let kib = text
        .lines()
        .find_map(|line| line.strip_prefix(field)?.split_whitespace().next()?.parse::<f64>().ok());
    kib.unwrap() * 1024.0 / 1e6
}

pub fn idle(table: &mut Table) {
    let [own, pollers] = Node::start(0, 1).costs();
    table.add(row("Daemon with 8 devices and no job", own.cpu, "%").at_most(0.1, "of a core"));
    table.add(row("  its resident memory", own.memory, "MB").at_most(15.0, ""));
    table.add(row("  its pollers, with the fake NVML's own work", pollers.cpu, "%"));
    table.add(row("  their own memory", pollers.memory, "MB"));
}

pub fn processes(table: &mut Table) {
    let node = Node::start(256, 10);
    let ([some, _], [job, health]) = (node.costs_over(MEASURE_256_FOR), node.latencies());
    drop(node);
    table.add(
        row("With 256 processes x 8 threads, watched and scraped", some.cpu, "%").at_most(0.7, "of a core"),
    );
    table.add(row("  its resident memory", some.memory, "MB").at_most(30.0, ""));
    table.add(
        row("  GetJob of 32 ranks, 99th percentile", job, "us").at_most(2.0 * health, "2 x a health check's"),
    );
    let [many, _] = Node::start(2560, 10).costs();
    table.add(row("With 2,560 processes", many.cpu, "%").at_most(10.0 * some.cpu, "10 x that with 256"));
    table.add(
        row("  its resident memory", many.memory, "MB").at_most(10.0 * some.memory, "10 x that with 256"),
    );
}

pub fn churn(table: &mut Table) {
    let (node, is_over) = (Node::start(256, 10), AtomicBool::new(false));
    let mut visitor = node.daemon.injected(compile_serial("workloads/steps.c"));
    visitor.args(["barrier", "wait"]);
    let [own, _] = std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_over.load(Ordering::Relaxed) {
                let mut running = Running::start(&mut visitor);
                std::thread::sleep(VISIT);
                running.wait();
            }
        });
        let costs = node.costs_over(MEASURE_256_FOR);
        is_over.store(true, Ordering::Relaxed);
        costs
    });
    assert!(node.daemon.query(&["jobs", "--all"]).to_string().contains("steps"), "no visitor was measured");
    table
        .add(row("With 256 processes, while 2 a second come and go", own.cpu, "%").at_most(1.5, "of a core"));
}

pub fn hung(table: &mut Table) {
    let node = Node::start(256, 0);
    let [own, _] = node.costs_over(MEASURE_256_FOR);
    assert!(node.jobs().iter().all(|job| job.verdict.as_ref().is_some_and(|it| it.diagnosis.is_some())));
    table.add(row("With 256 hung processes, being diagnosed", own.cpu, "%").at_most(2.0, "of a core"));
}

pub fn regions(table: &mut Table) {
    let (mut node, include) = (Node::start(0, 1), format!("-I{}", repo("shim/include").display()));
    let mut command = node.daemon.injected(compile("workloads/many_regions.c", &["-O2", &include]));
    let mut job = Running::start(command.args(["2500", "250", "loop"]));
    assert_eq!(job.read_line(), "ready");
    node.writers.push(job);
    let [own, _] = node.costs();
    let is_whole =
        |job: &gputally_proto::v1::Job| (job.running_process_count, job.region_count) == (2500, 250);
    assert!(
        node.jobs()
            .iter()
            .any(|job| is_whole(job) && job.unseen.iter().all(|it| !it.description.contains("memory")))
    );
    table.add(row("With 2,500 processes x 250 regions", own.cpu, "%").at_most(10.0, "of a core"));
    table.add(row("  its resident memory", own.memory, "MB").at_most(268.0, "256 MiB"));
}

pub fn intervals(table: &mut Table) {
    let node = Node::start(5, 200_000);
    let ([own, _], [job, health]) = (node.costs(), node.latencies());
    let jobs = node.jobs();
    let dropped = jobs.iter().map(|job| job.totals.unwrap().dropped.unwrap().intervals).sum::<u64>();
    assert!(
        jobs.iter().flat_map(|job| &job.devices).map(|device| device.kernels()).sum::<u64>() > 40_000_000
    );
    table.add(row("With 5 x 200,000 intervals a second, in bursts", own.cpu, "%").at_most(6.0, "of a core"));
    table.add(row("  intervals dropped", dropped as f64, "").at_most(0.0, ""));
    table.add(row("  its resident memory", own.memory, "MB"));
    table.add(row("  GetJob, 99th percentile", job, "us").at_most(2.0 * health, "2 x a health check's"));
}

/// The longest time from a rank's entry into a call until a query shows it, with the real shim on a busy node.
pub fn freshness(table: &mut Table) {
    const CHANGES: u64 = 40;
    let node = Node::start(256, 10);
    let mut command = node.daemon.injected(compile_serial("workloads/steps.c"));
    let steps = (0..=CHANGES).flat_map(|_| ["recv", "wait"]);
    let mut rank = Running::start(command.arg("session").args(steps).env_remove("GPUTALLY_RUN"));
    let id = node.daemon.process_when(rank.pid(), |_| true)["jobId"].as_str().unwrap().to_owned();
    let request = ListProcessesRequest { job_id: id, ..Default::default() };
    let is_in_call = || {
        let answer =
            node.runtime.block_on(node.client().list_processes(request.clone())).unwrap().into_inner();
        answer.processes[0].threads[0].call.is_some()
    };
    wait_for("the first call", || is_in_call().then_some(()));
    let delays = (0..CHANGES).map(|change| {
        // Each change falls on another part of the daemon's polling cycle.
        std::thread::sleep(Duration::from_millis(change * 37 % 200));
        let began = Instant::now();
        rank.send_line("");
        while is_in_call() == (change % 2 == 0) {
            std::thread::sleep(Duration::from_millis(1));
        }
        began.elapsed().as_secs_f64() * 1e3
    });
    table.add(
        row("A change of state reaches a query, at worst", percentile(delays.collect(), 100), "ms")
            .at_most(250.0, ""),
    );
}
