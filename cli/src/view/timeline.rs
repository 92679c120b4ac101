//! A job's timeline, a row for each slice.

use gputally_proto::v1::{Job, JobDevice, Slice};

use super::table::Column::{Figure, Optional};
use super::table::Table;
use super::text::{number, or_absent, percent, seconds, time};

/// Energy comes in steps of a second, of which a shorter slice could hold twice its share.
const POWER_SECONDS: f64 = 5.0;

pub fn timeline(job: &Job) -> String {
    if job.timeline.is_empty() {
        return String::new();
    }
    let mut table = Table::new(
        "  ",
        [
            Figure("FROM"),
            Figure("LENGTH"),
            Optional("HOST EFF"),
            Optional("MPI EFF"),
            Optional("GPU EFF"),
            Optional("KERNELS"),
            Optional("UNKNOWN"),
            Optional("SAMPLED"),
            Optional("POWER"),
        ],
    );
    for slice in &job.timeline {
        let efficiency = slice.efficiency.unwrap_or_default();
        let energy =
            total(slice, |device| device.estimated_energy_joules).filter(|_| slice.seconds >= POWER_SECONDS);
        table.row([
            time(slice.start_time.unwrap_or_default()),
            seconds(slice.seconds),
            or_absent(efficiency.parallel, percent),
            or_absent(efficiency.mpi_parallel, percent),
            or_absent(efficiency.gpu_parallel, percent),
            or_absent(
                slice.devices.iter().filter_map(|device| device.kernels).reduce(u64::saturating_add),
                number,
            ),
            or_absent(mean(slice, |device| device.unknown_seconds).filter(|&time| time > 0.0), seconds),
            or_absent(mean(slice, |device| device.sampled_utilization), percent),
            or_absent(energy, |joules| format!("{:.0} W", joules / slice.seconds)),
        ]);
    }
    table.to_string()
}

/// Over the devices that have the figure.
fn total(slice: &Slice, figure: fn(&JobDevice) -> Option<f64>) -> Option<f64> {
    slice.devices.iter().filter_map(figure).reduce(|one, other| one + other)
}

fn mean(slice: &Slice, figure: fn(&JobDevice) -> Option<f64>) -> Option<f64> {
    total(slice, figure).map(|total| total / slice.devices.iter().filter_map(figure).count() as f64)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_short_slice_shows_no_power() {
        let slice = |seconds, joules| {
            let device = JobDevice { estimated_energy_joules: Some(joules), ..JobDevice::default() };
            Slice { seconds, devices: vec![device], ..Slice::default() }
        };
        let shown =
            timeline(&Job { timeline: vec![slice(10.0, 3000.0), slice(1.0, 600.0)], ..Job::default() });
        assert!(shown.contains("300 W") && !shown.contains("600 W"), "{shown}");
    }
}
