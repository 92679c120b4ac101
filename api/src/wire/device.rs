//! A job's work on one device. A merge keeps each device's row whole, so only the times are decoded.

use std::time::Duration;

use gputally_model::report::JobDevice;
use gputally_model::{Additive, Busy, DeviceSums, DeviceTime};
use gputally_proto::v1 as pb;

use super::allocation;
use super::scalar::decode_seconds;

/// What a job or a region did on one device, without the driver's samples.
pub fn device(used: &JobDevice, DeviceSums { time, counts }: &DeviceSums) -> pb::JobDevice {
    let seconds = |part: fn(&DeviceTime) -> Duration| time.as_ref().map(|time| part(time).as_secs_f64());
    let migrations = counts.and_then(|counts| counts.migrations);
    pb::JobDevice {
        device_id: used.device.id.to_string(),
        name: used.device.name.clone(),
        kernel_seconds: seconds(|time| time.busy.kernel),
        collective_seconds: seconds(|time| time.busy.collective),
        copy_seconds: seconds(|time| time.busy.copy),
        idle_seconds: seconds(DeviceTime::idle),
        unknown_seconds: seconds(DeviceTime::unknown),
        estimated_seconds: seconds(|time| time.estimated),
        complete: time.map(|time| pb::CompleteTime {
            seconds: time.known().as_secs_f64(),
            kernel_seconds: time.known_busy().kernel.as_secs_f64(),
            collective_seconds: time.known_busy().collective.as_secs_f64(),
            copy_seconds: time.known_busy().copy.as_secs_f64(),
        }),
        kernels: counts.map(|counts| counts.kernels),
        collective_kernels: counts.map(|counts| counts.collectives),
        copies: counts.map(|counts| counts.copies),
        fills: counts.map(|counts| counts.fills),
        host_to_device_bytes: counts.map(|counts| counts.host_to_device_bytes),
        device_to_host_bytes: counts.map(|counts| counts.device_to_host_bytes),
        device_to_device_bytes: counts.map(|counts| counts.device_to_device_bytes),
        peer_to_peer_bytes: counts.map(|counts| counts.peer_to_peer_bytes),
        filled_bytes: counts.map(|counts| counts.filled_bytes),
        copy_split: counts.and_then(|counts| counts.split).map(|split| pb::CopySplit {
            synchronous_bytes: split.synchronous,
            asynchronous_bytes: split.asynchronous,
            pageable_bytes: split.pageable,
            pinned_bytes: split.pinned,
            managed_bytes: split.managed,
        }),
        migrated_to_device_bytes: migrations.map(|moved| moved.to_device),
        migrated_to_host_bytes: migrations.map(|moved| moved.to_host),
        peak_memory_bytes: used.peak_memory_bytes,
        sampled_utilization: None,
        estimated_energy_joules: None,
        allocated: used.allocated,
        used: used.used,
        allocation_evidence: used.evidence.map(allocation::evidence),
        node: None,
    }
}

/// The seconds that a device's times cover, if it has times.
pub fn device_span(device: &pb::JobDevice) -> Option<f64> {
    let busy = device.kernel_seconds? + device.collective_seconds? + device.copy_seconds?;
    Some(busy + device.idle_seconds? + device.unknown_seconds?)
}

/// All the work that was seen on a device, if it has times.
pub fn decode_busy(device: &pb::JobDevice) -> Option<Busy> {
    Some(busy(device.kernel_seconds?, device.collective_seconds?, device.copy_seconds?))
}

/// The inverse of [`device`] for the times, which are all that efficiencies need.
pub fn decode_device_time(device: &pb::JobDevice) -> Option<DeviceTime> {
    let pb::CompleteTime { seconds, kernel_seconds, collective_seconds, copy_seconds } = device.complete?;
    let (span, all) = (decode_seconds(device_span(device)?), decode_busy(device)?);
    Some(DeviceTime {
        span,
        busy: all,
        incomplete: span.minus(decode_seconds(seconds)),
        busy_while_incomplete: all.minus(busy(kernel_seconds, collective_seconds, copy_seconds)),
        estimated: decode_seconds(device.estimated_seconds()),
    })
}

fn busy(kernel: f64, collective: f64, copy: f64) -> Busy {
    let [kernel, collective, copy] = [kernel, collective, copy].map(decode_seconds);
    Busy { kernel, collective, copy }
}
