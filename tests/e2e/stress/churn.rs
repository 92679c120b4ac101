//! Short processes without end.

use std::fs;

use gputally_proto::v1::node_service_client::NodeServiceClient;
use gputally_proto::v1::{GetJobRequest, GetNodeRequest, WatchRequest};
use libtest_mimic::Trial;
use rustix::thread::{CapabilitySet, remove_capability_from_bounding_set};

use super::size;
use crate::api::{connect, endpoint, waiting_rank};
use crate::lifetimes::steps;
use crate::metrics::Exporter;
use crate::support::{Need, case, finish, wait_for};

/// So many fit in the socket's backlog.
const BATCH: usize = 100;
/// What the allocator and SQLite's cache may keep once every table is full.
const SLACK_KIB: usize = 6 << 10;

pub fn cases() -> Vec<Trial> {
    vec![case!(short_processes_and_a_stalled_watcher_leave_the_daemon_flat, Need::Root)]
}

#[derive(Debug)]
struct ResourceUse {
    memory_kib: usize,
    descriptors: usize,
    mappings: usize,
    segments: usize,
    series: usize,
}

impl ResourceUse {
    fn of(exporter: &Exporter) -> Self {
        let path = |name| format!("/proc/{}/{name}", exporter.daemon.process.pid());
        let (status, maps) =
            (fs::read_to_string(path("status")).unwrap(), fs::read_to_string(path("maps")).unwrap());
        let memory = status.lines().find_map(|line| line.strip_prefix("RssAnon:")?.split_whitespace().next());
        // Other tests make cgroups, and jobs in them.
        let is_own =
            |line: &&str| !line.contains("job_id=") || line.contains("\"run:") || line.contains("\"session:");
        Self {
            memory_kib: memory.unwrap().parse().unwrap(),
            descriptors: fs::read_dir(path("fd")).unwrap().count(),
            mappings: maps.lines().count(),
            segments: maps.matches("memfd:gputally").count(),
            series: exporter.page().lines().filter(is_own).count(),
        }
    }
}

fn short_processes_and_a_stalled_watcher_leave_the_daemon_flat() {
    apart(|| {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let exporter = Exporter::start("", |_| {});
        let daemon = &exporter.daemon;
        let (_rank, id) = waiting_rank(daemon, "init");
        let mut client = runtime.block_on(connect(daemon));
        let _stalled = runtime.block_on(async {
            let narrow = endpoint(daemon).initial_stream_window_size(128).connect().await.unwrap();
            let request = WatchRequest { interval_seconds: Some(0.1), ..Default::default() };
            NodeServiceClient::new(narrow).watch(request).await.unwrap()
        });

        // Half of them are a job each, and half join the waiting rank's.
        let mut batch = daemon.injected("sh");
        let children = |kind: &str| {
            let command = steps(daemon, format!("child {kind}barrier exit ").repeat(BATCH / 2).trim_end());
            let words = std::iter::once(command.get_program()).chain(command.get_args());
            words.map(|word| shlex::try_quote(word.to_str().unwrap()).unwrap()).collect::<Vec<_>>().join(" ")
        };
        batch.arg("-c").arg(format!("{} && env -u GPUTALLY_RUN {}", children(""), children("session ")));
        let (mut started, mut node_client) = (0, client.clone());
        let mut run_until = |processes: usize| {
            while started < processes {
                finish(&mut batch).succeeded();
                started += BATCH;
                wait_for("the batch", || {
                    let node = runtime
                        .block_on(node_client.get_node(GetNodeRequest {}))
                        .unwrap()
                        .into_inner()
                        .node?;
                    (node.accepted_segments > started as u64).then_some(())
                });
            }
            exporter.when("the short jobs' end", |series| !series.keys().any(|it| it.contains("\"session:")));
            wait_for("their segments to go", || {
                Some(ResourceUse::of(&exporter)).filter(|it| it.segments == 1)
            })
        };

        let (warm, all) = (size(3000, 20_000), size(6000, 100_000));
        let (before, after) = (run_until(warm), run_until(all));
        if super::full_size().is_some() {
            println!("after {warm}: {before:?}\nafter {all}: {after:?}");
        }
        assert!(after.memory_kib <= before.memory_kib + SLACK_KIB, "{before:?} {after:?}");
        // A thread may be in the middle of a look at a file, or have a buffer mapped.
        assert!(after.descriptors <= before.descriptors + 8, "{before:?} {after:?}");
        assert!(after.mappings <= before.mappings + 8, "{before:?} {after:?}");
        assert!(after.series <= before.series + 8, "{before:?} {after:?}");
        let request = GetJobRequest { id, ..Default::default() };
        wait_for("a call of each process that joined the rank's job", || {
            let job = runtime.block_on(client.get_job(request.clone())).unwrap().into_inner().job?;
            (job.host?.mpi_calls == all as u64 / 2 + 1).then_some(())
        });
    });
}

/// Runs a test whose daemons cannot look into other tests' processes, which have a capability that its own lack.
fn apart(test: impl FnOnce() + Send) {
    let confined = || {
        remove_capability_from_bounding_set(CapabilitySet::SYS_PTRACE).unwrap();
        test();
    };
    // The bounding set is a thread's own.
    std::thread::scope(|scope| scope.spawn(confined).join())
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic));
}
