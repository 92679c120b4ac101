//! The regions of a report: a table of their host time, and one of the device work launched in them.

use gputally_proto::v1::{Job, JobDevice, Region};

use super::table::Column::{Figure, Optional, Text};
use super::table::Table;
use super::text::{bytes, number, or_absent, paragraph, seconds};

const INDENT: &str = "  ";
const MOST_ROWS: usize = 40;

/// The longest regions, in the job's order.
fn shown(job: &Job) -> Vec<&Region> {
    let mut regions: Vec<_> = job.regions.iter().enumerate().collect();
    regions.sort_by(|(_, one), (_, other)| other.elapsed_seconds.total_cmp(&one.elapsed_seconds));
    regions.truncate(MOST_ROWS);
    regions.sort_by_key(|&(index, _)| index);
    regions.into_iter().map(|(_, region)| region).collect()
}

pub fn host(job: &Job) -> String {
    if job.regions.is_empty() {
        return String::new();
    }
    let mut table = Table::new(
        INDENT,
        [
            Text("REGION"),
            Optional("NOW"),
            Figure("ENTRIES"),
            Figure("ELAPSED"),
            Figure("PARALLEL"),
            Optional("MPI COMM"),
            Optional("MPI BALANCE"),
            Optional("OPENMP"),
            Optional("OFFLOAD"),
        ],
    );
    for region in shown(job) {
        let figures = region.efficiency.unwrap_or_default();
        table.row([
            name(region),
            or_absent(region.open.then_some("open"), str::to_owned),
            number(region.entries),
            seconds(region.elapsed_seconds),
            fraction(figures.parallel),
            fraction(figures.mpi_communication),
            fraction(figures.mpi_load_balance),
            fraction(figures.openmp_parallel),
            fraction(figures.device_offload),
        ]);
    }
    let left_out = job.regions.len().saturating_sub(MOST_ROWS);
    let note = || paragraph(INDENT, &format!("Shorter regions that only the JSON lists: {left_out}."));
    table.to_string() + &(left_out > 0).then(note).unwrap_or_default()
}

/// Each row adds up the region's devices.
pub fn devices(job: &Job) -> String {
    let mut table = Table::new(
        INDENT,
        [
            Text("REGION"),
            Figure("KERNELS"),
            Figure("COMPUTE"),
            Figure("COPY"),
            Optional("UNKNOWN"),
            Figure("TO DEVICE"),
            Figure("TO HOST"),
            Figure("PARALLEL"),
            Optional("BALANCE"),
        ],
    );
    for region in shown(job) {
        let time = |part: fn(&JobDevice) -> Option<f64>| {
            region.devices.iter().filter_map(part).reduce(|sum, more| sum + more)
        };
        let count = |part: fn(&JobDevice) -> Option<u64>| {
            region.devices.iter().filter_map(part).reduce(u64::saturating_add)
        };
        let size = |part| or_absent(count(part), |count| bytes(count as f64));
        let figures = region.efficiency.unwrap_or_default();
        if region.devices.iter().any(may_have_worked) {
            table.row([
                name(region),
                or_absent(count(|device| device.kernels), number),
                or_absent(time(|device| device.kernel_seconds), seconds),
                or_absent(time(|device| device.copy_seconds), seconds),
                or_absent(time(|device| device.unknown_seconds).filter(|&time| time > 0.0), seconds),
                size(|device| device.host_to_device_bytes),
                size(|device| device.device_to_host_bytes),
                fraction(figures.gpu_parallel),
                fraction(figures.gpu_load_balance.filter(|_| region.devices.len() > 1)),
            ]);
        }
    }
    if table.has_figures() { table.to_string() } else { String::new() }
}

fn may_have_worked(device: &JobDevice) -> bool {
    let counts = [device.kernels, device.collective_kernels, device.copies, device.fills];
    counts.into_iter().any(|count| count != Some(0)) || device.unknown_seconds > Some(0.0)
}

/// A name is quoted where its edges could not be seen otherwise.
pub fn name(Region { name, .. }: &Region) -> String {
    if name.is_empty() || name.trim() != name { format!("\"{name}\"") } else { name.clone() }
}

fn fraction(value: Option<f64>) -> String {
    or_absent(value, |value| format!("{value:.2}"))
}
