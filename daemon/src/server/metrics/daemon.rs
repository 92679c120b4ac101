//! The daemon's own series: what it costs, and what it has turned away.

use std::time::Duration;

use gputally_api::fields::epoch_seconds;
use gputally_proto::v1 as pb;
use procfs::process::Process;

use super::page::{Page, Subject, flag};
use crate::os::{Pid, Stat};

pub fn write(page: &mut Page, node: &pb::Node, age: Duration, connections_dropped: u64) {
    let mut series = page.node();
    series.with("version", &node.version).put("gputally_build_info", "The daemon's version.", 1.0);
    series.put("process_start_time_seconds", "When the daemon started.", epoch_seconds(node.start_time));
    #[rustfmt::skip]
    let figures = [
        ("gputally_snapshot_age_seconds", "The time since the daemon last collected.", age.as_secs_f64()),
        ("gputally_segments_accepted_total", "Processes' segments that were taken.", node.accepted_segments as f64),
        ("gputally_jobs_forgotten_total", "Ended jobs dropped from memory.", node.forgotten_jobs as f64),
        ("gputally_metrics_connections_dropped_total", "Clients cut off here.", connections_dropped as f64),
    ];
    for (name, help, value) in figures {
        series.put(name, help, value);
    }
    let refused =
        |cause| node.refused_segments.iter().find(|it| it.cause() == cause).map_or(0.0, |it| it.count as f64);
    series.put_each(
        "gputally_segments_refused_total",
        "cause",
        "Processes' segments that were refused.",
        refused,
    );
    let pb::ApiRefusals { connections, watchers, requests, calls, unread_bytes } =
        node.api_refusals.unwrap_or_default();
    let limits = [
        ("connections", connections),
        ("watchers", watchers),
        ("request_size", requests),
        ("calls", calls),
        ("unread_bytes", unread_bytes),
    ];
    for (limit, count) in limits {
        let mut series = series.with("limit", limit);
        series.put("gputally_api_refusals_total", "Refusals of gRPC clients.", count as f64);
    }
    let is_state = |state| flag(node.history.as_ref().is_some_and(|it| it.state() == state));
    series.put_each("gputally_history_state", "state", "1 for the history's state.", is_state);
    cost(&mut series);
}

fn cost(series: &mut Subject) -> Option<()> {
    let (own, own_stat) = (Process::myself().ok()?, || Stat::of(Pid(std::process::id())));
    let stat = own_stat()?;
    series.put("process_cpu_seconds_total", "The daemon's CPU time.", stat.cpu.as_secs_f64());
    series.put("process_resident_memory_bytes", "The daemon's resident memory.", stat.resident_bytes as f64);
    series.put("process_open_fds", "The daemon's open files.", own.fd_count().ok().map(|count| count as f64));

    let children = children(&own)?;
    // A child that was reaped meanwhile would be in neither sum, and the counter would seem to be reset.
    let ended = Some(own_stat()?.children_cpu).filter(|&time| time == stat.children_cpu)?;
    let running: Duration = children.iter().map(|child| child.cpu).sum();
    let cpu = (ended + running).as_secs_f64();
    series.put(
        "gputally_pollers_cpu_seconds_total",
        "The CPU time of the daemon's children: driver pollers, and readers of stacks and symbols.",
        cpu,
    );
    let resident = children.iter().map(|child| child.resident_bytes).sum::<u64>() as f64;
    series.put(
        "gputally_pollers_resident_memory_bytes",
        "The resident memory of the daemon's children: driver pollers, and readers of stacks and symbols.",
        resident,
    );
    Some(())
}

/// `None` on a kernel that does not list them.
fn children(own: &Process) -> Option<Vec<Stat>> {
    own.task_main_thread().ok()?.children().ok()?;
    let pids = own.tasks().ok()?.flatten().flat_map(|thread| thread.children().unwrap_or_default());
    Some(pids.filter_map(|pid| Stat::of(Pid(pid))).collect())
}
