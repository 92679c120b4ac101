//! The hardware's series. Each has the device's ID as its only label of identity.

use gputally_proto::v1 as pb;

use super::page::{Page, Subject, all, flag, word};
use crate::snapshot::Snapshot;

pub fn write(page: &mut Page, snapshot: &Snapshot, node: &pb::Node, listed: &[pb::Device]) {
    let mut page = page.node();
    for backend in &node.backends {
        let mut driver = page.with("vendor", vendor(backend.vendor()));
        for state in all::<pb::BackendState>() {
            driver.with("state", word(state.as_str_name(), "BACKEND_STATE_")).put(
                "gputally_driver_state",
                "1 for the state in which the reader of a vendor's driver is.",
                flag(backend.state() == state),
            );
        }
        if let Some(version) = &backend.driver_version {
            driver.with("version", version).put("gputally_driver_info", "The driver's version.", 1.0);
        }
    }
    for (known, device) in snapshot.devices.iter().zip(listed) {
        // Jobs name the devices that no driver lists, and a partition that is gone will not return.
        if snapshot.inventory.card(&known.id).is_some_and(|card| !card.is_former_partition()) {
            let mut series = page.with("device", &device.id);
            identity(&mut series, device);
            readings(&mut series, device);
            faults(&mut series, device);
        }
    }
}

fn vendor(vendor: pb::Vendor) -> String {
    word(vendor.as_str_name(), "VENDOR_")
}

/// A stale reading keeps its last value, which must not pass for a new one.
fn current(reading: &Option<pb::Reading>) -> Option<f64> {
    reading.as_ref().filter(|reading| reading.status() == pb::ReadingStatus::Ok)?.value
}

fn identity(series: &mut Subject, device: &pb::Device) {
    series
        .with("vendor", vendor(device.vendor()))
        .with("model", &device.name)
        .with("pci_address", device.pci_address())
        .with("index", device.index.map(|index| index.to_string()).unwrap_or_default())
        .with("parent", device.parent_id())
        .put("gputally_device_info", "What the device is.", 1.0);
    series.put(
        "gputally_device_held",
        "1 if a running job holds the device, or may.",
        flag(device.reserved || !device.holder_job_ids.is_empty()),
    );
}

fn readings(series: &mut Subject, device: &pb::Device) {
    #[rustfmt::skip]
    let readings = [
        ("gputally_device_utilization_ratio", "The share of time in which it was busy.", &device.utilization),
        ("gputally_device_sm_activity_ratio", "The share of multiprocessors with work.", &device.sm_activity),
        ("gputally_device_sm_occupancy_ratio", "Resident warps, of the most that fit.", &device.sm_occupancy),
        ("gputally_device_tensor_activity_ratio", "How busy its tensor cores were.", &device.tensor_activity),
        ("gputally_device_memory_activity_ratio", "How busy its memory was.", &device.memory_activity),
        ("gputally_device_memory_used_bytes", "Device memory in use.", &device.memory_used_bytes),
        ("gputally_device_memory_size_bytes", "Device memory in all.", &device.memory_total_bytes),
        ("gputally_device_power_watts", "Power draw.", &device.power_watts),
        ("gputally_device_power_limit_watts", "The most power that it may draw.", &device.power_limit_watts),
        ("gputally_device_energy_joules_total", "Energy used since it was first read.", &device.energy_joules),
        ("gputally_device_temperature_celsius", "The die's temperature.", &device.temperature_celsius),
        ("gputally_device_sm_clock_hertz", "The multiprocessors' clock.", &device.sm_clock_hertz),
        ("gputally_device_memory_clock_hertz", "The memory's clock.", &device.memory_clock_hertz),
        ("gputally_device_processes", "The processes that the driver lists on it.", &device.process_count),
    ];
    for (name, help, reading) in readings {
        series.put(name, help, current(reading));
    }
}

fn faults(series: &mut Subject, device: &pb::Device) {
    let health = device.health.as_ref().map(pb::DeviceHealth::state);
    for state in all::<pb::HealthState>() {
        series.with("state", word(state.as_str_name(), "HEALTH_STATE_")).put(
            "gputally_device_health",
            "1 for the state of the device's health.",
            flag(health == Some(state)),
        );
    }
    for reason in all::<pb::ThrottleReason>() {
        series.with("reason", word(reason.as_str_name(), "THROTTLE_REASON_")).put(
            "gputally_device_throttled",
            "1 for each reason that holds the clocks down.",
            current(&device.throttle_count).map(|_| flag(device.throttle_reasons().any(|own| own == reason))),
        );
    }
    for (kind, errors) in
        [("corrected", &device.ecc_corrected_errors), ("uncorrected", &device.ecc_uncorrected_errors)]
    {
        series.with("kind", kind).put(
            "gputally_device_ecc_errors_total",
            "Memory errors since the driver was loaded or the card reset.",
            current(errors),
        );
    }
    series.put("gputally_device_xids_total", "XID errors of any code.", current(&device.xid_count));
    for xid in &device.xids {
        let mut code = series.with("code", xid.code.to_string());
        code.put("gputally_device_xids_by_code_total", "XID errors of one code.", xid.count as f64);
    }
}
