//! All that is known of each device, for `gputally gpus --long`.

use gputally_proto::v1::{Backend, Device, DeviceProcess, Reading, ReadingStatus, XidTally};

use super::gpus::{backend_lines, current, description, health, vendor};
use super::text::{bytes, paragraph, percent, words};

type Show = fn(f64) -> String;

pub fn gpu_detail(devices: &[Device], backends: &[Backend]) -> String {
    let version = |backend: &Backend| {
        Some(paragraph(vendor(backend), &format!("driver {}", backend.driver_version.as_ref()?)))
    };
    let footer = backends.iter().filter_map(version).collect::<String>() + &backend_lines(devices, backends);
    let none = devices.is_empty().then(|| "No devices.\n".to_owned());
    let parts = devices.iter().map(block).chain(none).chain((!footer.is_empty()).then_some(footer));
    parts.collect::<Vec<_>>().join("\n")
}

fn block(device: &Device) -> String {
    let hertz: Show = |hertz| format!("{:.0} MHz", hertz / 1e6);
    let (watts, count): (Show, Show) = (|watts| format!("{watts:.0} W"), |count| count.to_string());
    let reason = device.health.as_ref().map(|health| &health.reason).filter(|reason| !reason.is_empty());
    let throttles = device.throttle_reasons().map(|reason| words(reason.as_str_name(), "THROTTLE_REASON_"));
    let estimated = if device.energy_estimated { ", estimated from power" } else { "" };
    let lines = [
        ("Health", health(device) + &reason.map(|reason| format!(": {reason}")).unwrap_or_default()),
        ("Busy", figure(&device.utilization, percent)),
        ("SM activity", figure(&device.sm_activity, percent)),
        ("SM occupancy", figure(&device.sm_occupancy, percent)),
        ("Tensor activity", figure(&device.tensor_activity, percent)),
        ("Memory activity", figure(&device.memory_activity, percent)),
        ("Memory used", figure(&device.memory_used_bytes, bytes)),
        ("Memory in all", figure(&device.memory_total_bytes, bytes)),
        ("Power", figure(&device.power_watts, watts)),
        ("Power limit", figure(&device.power_limit_watts, watts)),
        (
            "Energy",
            figure(&device.energy_joules, |joules| {
                format!("{:.1} Wh since the daemon started{estimated}", joules / 3600.0)
            }),
        ),
        ("Temperature", figure(&device.temperature_celsius, |degrees| format!("{degrees:.0} °C"))),
        ("SM clock", figure(&device.sm_clock_hertz, hertz)),
        ("Memory clock", figure(&device.memory_clock_hertz, hertz)),
        ("Throttled by", listed(&device.throttle_count, throttles)),
        ("ECC corrected", figure(&device.ecc_corrected_errors, count)),
        ("ECC uncorrected", figure(&device.ecc_uncorrected_errors, count)),
        ("XIDs", figure(&device.xid_count, count)),
    ];
    let xids = device.xids.iter().map(xid);
    let processes = [("Processes".to_owned(), figure(&device.process_count, count))]
        .into_iter()
        .chain(device.processes.iter().map(process));
    let lines = lines.into_iter().map(|(name, text)| (name.to_owned(), text)).chain(xids).chain(processes);
    let lines: String = lines.map(|(name, text)| paragraph(&format!("  {name:17}"), &text)).collect();
    paragraph("", &device.id) + &paragraph("  ", &description(device)) + &lines
}

/// The value, or why there is none.
fn figure(reading: &Option<Reading>, show: impl FnOnce(f64) -> String) -> String {
    current(reading).map_or_else(
        || match reading {
            Some(reading) if reading.status() != ReadingStatus::Unspecified => {
                let status = words(reading.status().as_str_name(), "READING_STATUS_");
                if reading.reason.is_empty() { status } else { format!("{status} ({})", reading.reason) }
            }
            _ => "unknown".to_owned(),
        },
        show,
    )
}

fn listed(count: &Option<Reading>, items: impl Iterator<Item = String>) -> String {
    figure(
        count,
        |count| if count == 0.0 { "nothing".to_owned() } else { items.collect::<Vec<_>>().join(", ") },
    )
}

fn xid(xid: &XidTally) -> (String, String) {
    (format!("  XID {}", xid.code), format!("{} × {}", xid.count, xid.meaning))
}

fn process(process: &DeviceProcess) -> (String, String) {
    let facts = [
        process.job_id.clone(),
        process.memory_bytes.map(|held| bytes(held as f64)),
        process.utilization.map(|share| format!("{} busy", percent(share))),
        process.occupancy.map(|share| format!("{} of the compute units", percent(share))),
        process.graphics_only.then(|| "graphics only".to_owned()),
    ];
    let facts: Vec<_> = facts.into_iter().flatten().collect();
    (format!("  PID {}", process.pid), if facts.is_empty() { "listed".to_owned() } else { facts.join(", ") })
}
