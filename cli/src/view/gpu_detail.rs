//! All that is known of each device, for `gputally gpus --long`.

use gputally_api::fields::current;
use gputally_api::fields::device::{ENERGY, PROCESSES, READINGS, XIDS};
use gputally_proto::v1::{Backend, Device, DeviceProcess, Reading, ReadingStatus, XidTally};
use itertools::Itertools;

use super::gpus::{backend_lines, description, health, vendor};
use super::text::{bytes, figure, joined, paragraph, percent, words};

pub fn gpu_detail(devices: &[Device], backends: &[Backend]) -> String {
    let version = |backend: &Backend| {
        Some(paragraph(vendor(backend), &format!("driver {}", backend.driver_version.as_ref()?)))
    };
    let footer = backends.iter().filter_map(version).collect::<String>() + &backend_lines(devices, backends);
    let none = devices.is_empty().then(|| "No devices.\n".to_owned());
    devices.iter().map(block).chain(none).chain((!footer.is_empty()).then_some(footer)).join("\n")
}

fn block(device: &Device) -> String {
    let reason = device.health.as_ref().map(|health| &health.reason).filter(|reason| !reason.is_empty());
    let throttles = joined(device.throttle_reasons().map(|it| words(it.as_str_name(), "THROTTLE_REASON_")));
    let throttles =
        value_or_reason(device.throttle_count.as_ref(), |_| throttles.unwrap_or("nothing".into()));
    let health = [&health(device)].into_iter().chain(reason).join(": ");
    let mut lines = vec![("Health".to_owned(), health), ("Throttled by".to_owned(), throttles)];
    for field in READINGS {
        let remark = match (field.path == ENERGY.path, device.energy_estimated) {
            (false, _) => "",
            (true, false) => " since the daemon started",
            (true, true) => " since the daemon started, estimated from power",
        };
        let text = value_or_reason(field.reading(device), |value| figure(field.unit, value) + remark);
        lines.push((field.title.to_owned(), text));
        lines.extend(device.xids.iter().filter(|_| field.path == XIDS.path).map(xid));
        lines.extend(device.processes.iter().filter(|_| field.path == PROCESSES.path).map(process));
    }
    let lines: String = lines.iter().map(|(name, text)| paragraph(&format!("  {name:17}"), text)).collect();
    paragraph("", &device.id) + &paragraph("  ", &description(device)) + &lines
}

fn value_or_reason(reading: Option<&Reading>, show: impl FnOnce(f64) -> String) -> String {
    let Some(reading) = reading.filter(|reading| reading.status() != ReadingStatus::Unspecified) else {
        return "unknown".to_owned();
    };
    let status = words(reading.status().as_str_name(), "READING_STATUS_");
    let reason = if reading.reason.is_empty() { status } else { format!("{status} ({})", reading.reason) };
    current(reading).map_or(reason, show)
}

fn xid(xid: &XidTally) -> (String, String) {
    (format!("  XID {}", xid.code), format!("{} × {}", xid.count, xid.meaning))
}

fn process(process: &DeviceProcess) -> (String, String) {
    let facts = [
        process.job_id.clone(),
        process.memory_bytes.map(bytes),
        process.utilization.map(|share| format!("{} busy", percent(share))),
        process.occupancy.map(|share| format!("{} of the compute units", percent(share))),
        process.graphics_only.then(|| "graphics only".to_owned()),
    ];
    (format!("  PID {}", process.pid), joined(facts).unwrap_or("listed".into()))
}
