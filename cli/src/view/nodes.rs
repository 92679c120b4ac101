//! The nodes of a merged report.

use std::borrow::Cow;

use gputally_proto::v1::{Job, NodePart};

use super::table::Column::{Optional, Text};
use super::table::Table;
use super::text::{number, or_absent, percent, seconds};

pub fn nodes(job: &Job) -> String {
    if job.nodes.is_empty() {
        return String::new();
    }
    let columns = [
        Text("NODE"),
        Optional("ELAPSED"),
        Optional("RANKS"),
        Optional("GPUS"),
        Optional("HOST EFF"),
        Optional("MPI EFF"),
        Optional("GPU EFF"),
        Text("OWN VERDICT"),
    ];
    let mut table = Table::new("  ", columns);
    for node in &job.nodes {
        let efficiency = node.efficiency.unwrap_or_default();
        table.row([
            node.name.clone(),
            or_absent(node.elapsed_seconds, seconds),
            or_absent(node.ranks, number),
            or_absent(node.devices, number),
            or_absent(efficiency.parallel, percent),
            or_absent(efficiency.mpi_parallel, percent),
            or_absent(efficiency.gpu_parallel, percent),
            own_verdict(node),
        ]);
    }
    table.to_string()
}

pub fn own_verdict(node: &NodePart) -> String {
    if !node.problem.is_empty() {
        return "(no report)".to_owned();
    }
    or_absent(node.verdict, |_| node.verdict().as_str_name().trim_start_matches("VERDICT_KIND_").to_owned())
}

/// The job with its nodes' names before its devices' IDs, which only a node keeps apart.
pub fn with_placed_devices(job: &Job) -> Cow<'_, Job> {
    let mut job = Cow::Borrowed(job);
    if !job.nodes.is_empty() {
        for device in &mut job.to_mut().devices {
            device.device_id = format!("{}/{}", device.node(), device.device_id);
        }
    }
    job
}
