//! Adds up the nodes' sums, and derives the ratios again.

use gputally_model::{DeviceSums, Efficiency, Sums};
use gputally_proto::v1::{self as pb, UnseenKind};

use super::part::Part;
use crate::wire::{self, Wire};

/// What a job and a region have in common.
pub struct Figures {
    pub elapsed: f64,
    pub host: Option<pb::HostTime>,
    pub mpi: Option<pb::MpiTime>,
    pub devices: Vec<pb::JobDevice>,
}

impl Figures {
    pub fn of_job(job: &pb::Job) -> Self {
        Self { elapsed: job.elapsed_seconds, host: job.host, mpi: job.mpi, devices: job.devices.clone() }
    }

    pub fn of_region(it: &pb::Region) -> Self {
        Self { elapsed: it.elapsed_seconds, host: it.host, mpi: it.mpi, devices: it.devices.clone() }
    }

    fn sums(&self, held: Option<f64>) -> Sums {
        let times = self.devices.iter().map(wire::decode_device_time);
        Sums {
            elapsed: wire::decode_seconds(self.elapsed),
            host: self.host.as_ref().map(wire::decode_host).unwrap_or_default(),
            mpi: wire::decode_mpi(self.mpi),
            devices: times.map(|time| DeviceSums { time, counts: None }).collect(),
            held: held.map(wire::decode_seconds),
        }
    }
}

/// `parts` has each node with the figures of its job, or of one of that job's regions.
pub fn merge(parts: Vec<(&Part, Figures)>, held: Option<f64>) -> (Figures, pb::Efficiency) {
    // A node on which nothing was measured has only the time for which the job was there.
    let measured = parts.iter().any(|(_, part)| part.host.is_some());
    let spans = parts.iter().filter(|(_, part)| part.host.is_some() == measured);
    let elapsed = spans.map(|(_, part)| part.elapsed).fold(0.0, f64::max);
    let (mut sums, mut devices) = (Sums::default(), Vec::new());
    for ((node, job), mut part) in parts {
        for device in &mut part.devices {
            device.node = Some(node.clone());
            fit_to_span(device, elapsed, part.host.is_some(), saw_all_work(job));
        }
        sums.merge(&part.sums(held));
        devices.append(&mut part.devices);
    }
    let host = measured.then(|| wire::host(&sums.host));
    (Figures { elapsed, host, mpi: wire::mpi(&sums.mpi), devices }, Efficiency::of(&sums).encode())
}

/// For how long the job held the node's GPUs, if the node could tell how much of that time it used.
pub fn held(job: &pb::Job) -> Option<f64> {
    job.efficiency?.gpu_allocation_use.and(job.allocation.as_ref()).map(|it| it.held_seconds)
}

/// A node's own ratios. They are derived again where the sums allow, since a saved report may have used earlier formulas.
pub fn node_efficiency(job: &pb::Job) -> Option<pb::Efficiency> {
    let (given, sums) = (job.efficiency?, Figures::of_job(job).sums(held(job)));
    let has_sums = job.host.is_some() && sums.host.is_complete();
    Some(if has_sums { Efficiency::of(&sums).encode() } else { given })
}

/// Whether the node would have seen any work that the job did outside its span there.
pub fn saw_all_work(job: &pb::Job) -> bool {
    use UnseenKind::{DaemonDown, RefusedSegments, StillRunning, UntracedDevice};
    !job.unseen
        .iter()
        .any(|gap| matches!(gap.kind(), DaemonDown | RefusedSegments | StillRunning | UntracedDevice))
}

/// Makes a device's seconds add up to the whole job's, as one daemon would have counted them.
fn fit_to_span(device: &mut pb::JobDevice, elapsed: f64, measured: bool, saw_all_work: bool) {
    let (Some(span), Some(complete)) = (wire::device_span(device), &mut device.complete) else { return };
    let (idle, unknown) =
        (device.idle_seconds.get_or_insert_default(), device.unknown_seconds.get_or_insert_default());
    if span > elapsed && !measured {
        [idle, unknown, &mut complete.seconds].into_iter().for_each(|part| *part *= elapsed / span);
    } else if span < elapsed && saw_all_work {
        [idle, &mut complete.seconds].into_iter().for_each(|part| *part += elapsed - span);
    } else if span < elapsed {
        *unknown += elapsed - span;
    }
}
