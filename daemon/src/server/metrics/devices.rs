//! The hardware's series. Each has the device's ID as its only label of identity.

use gputally_api::fields;
use gputally_proto::v1 as pb;

use super::page::{Page, Subject, flag, word};
use crate::snapshot::Snapshot;

pub fn write(page: &mut Page, snapshot: &Snapshot, node: &pb::Node, listed: &[pb::Device]) {
    let mut page = page.node();
    for backend in &node.backends {
        let mut driver = page.with("vendor", word(backend.vendor()));
        let help = "1 for the state in which the reader of a vendor's driver is.";
        driver.put_each("gputally_driver_state", "state", help, |state| flag(backend.state() == state));
        if let Some(version) = &backend.driver_version {
            driver.with("version", version).put("gputally_driver_info", "The driver's version.", 1.0);
        }
    }
    for (known, device) in snapshot.devices.iter().zip(listed) {
        // Jobs name the devices that no driver lists, and a partition that is gone will not return.
        if snapshot.inventory.gpu(&known.id).is_some_and(|gpu| !gpu.is_former_partition()) {
            let mut series = page.with("device", &device.id);
            identity(&mut series, device);
            series.put_fields(fields::device::READINGS, device);
            faults(&mut series, device);
        }
    }
}

fn identity(series: &mut Subject, device: &pb::Device) {
    series
        .with("vendor", word(device.vendor()))
        .with("model", &device.name)
        .with("pci_address", device.pci_address())
        .with("index", device.index.map(|index| index.to_string()).unwrap_or_default())
        .with("parent", device.parent_id())
        .put("gputally_device_info", "What the device is.", 1.0);
    let is_held = device.reserved || !device.holder_job_ids.is_empty();
    series.put("gputally_device_held", "1 if a running job holds the device, or may.", flag(is_held));
}

fn faults(series: &mut Subject, device: &pb::Device) {
    let is_state = |state| flag(device.health.as_ref().is_some_and(|it| it.state() == state));
    series.put_each("gputally_device_health", "state", "1 for the state of the device's health.", is_state);
    let is_known = device.throttle_count.as_ref().and_then(fields::current).is_some();
    series.put_each(
        "gputally_device_throttled",
        "reason",
        "1 for each reason that holds the clocks down.",
        |reason| is_known.then(|| flag(device.throttle_reasons().any(|own| own == reason))),
    );
    for xid in &device.xids {
        let mut code = series.with("code", xid.code.to_string());
        code.put("gputally_device_xids_by_code_total", "XID errors of one code.", xid.count as f64);
    }
}
