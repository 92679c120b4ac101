//! The table of devices.

use gputally_proto::v1::{Backend, BackendState, Device, HealthState, Reading, ReadingStatus, Vendor};

use super::table::Column::{Figure, Text};
use super::table::Table;
use super::text::{bytes, paragraph, percent, seconds, words};

pub fn gpus(devices: &[Device], backends: &[Backend]) -> String {
    let mut table = Table::new(
        "",
        [Text("DEVICE"), Figure("HEALTH"), Figure("BUSY"), Figure("MEMORY"), Figure("POWER"), Figure("TEMP")],
    );
    for device in devices {
        let total = device.memory_total_bytes.as_ref().and_then(|total| total.value);
        let of_total = total.map(|total| format!(" / {}", bytes(total))).unwrap_or_default();
        table.row([
            device.id.clone(),
            health(device),
            cell(&device.utilization, percent),
            cell(&device.memory_used_bytes, |used| bytes(used) + &of_total),
            cell(&device.power_watts, |watts| format!("{watts:.0} W")),
            cell(&device.temperature_celsius, |degrees| format!("{degrees:.0} °C")),
        ]);
        table.note(description(device));
        let degraded = device.health.as_ref().filter(|health| health.state() == HealthState::Degraded);
        if let Some(health) = degraded {
            table.note(health.reason.clone());
        }
        if let Some(trouble) = trouble(device) {
            table.note(trouble);
        }
    }

    let text = if devices.is_empty() { "No devices.\n".to_owned() } else { table.to_string() };
    text + &backend_lines(devices, backends)
}

/// A line for each back end that is not in order.
pub fn backend_lines(devices: &[Device], backends: &[Backend]) -> String {
    let mut text = String::new();
    for backend in backends {
        let state = match backend.state() {
            BackendState::Absent if devices.is_empty() => "absent",
            BackendState::Starting => "starting",
            BackendState::Degraded => "degraded",
            BackendState::Failed => "failed",
            BackendState::Released => "released",
            _ => continue,
        };
        let reason = if backend.reason.is_empty() { String::new() } else { format!(" ({})", backend.reason) };
        text += &paragraph(vendor(backend), &format!("{state}{reason}"));
    }
    text
}

pub fn vendor(backend: &Backend) -> &'static str {
    match backend.vendor() {
        Vendor::Nvidia => "NVIDIA: ",
        Vendor::Amd => "AMD: ",
        Vendor::Unspecified => "Another vendor: ",
    }
}

pub fn health(device: &Device) -> String {
    match device.health.as_ref().map(|health| health.state()) {
        None | Some(HealthState::Unspecified) => "unknown".to_owned(),
        Some(state) => words(state.as_str_name(), "HEALTH_STATE_"),
    }
}

pub fn current(reading: &Option<Reading>) -> Option<f64> {
    reading.as_ref().filter(|reading| reading.status() == ReadingStatus::Ok)?.value
}

/// A stale value is not shown, since it would pass for a current one.
pub fn cell(reading: &Option<Reading>, show: impl Fn(f64) -> String) -> String {
    match reading.as_ref().map(|reading| (reading.status(), reading.value)) {
        Some((ReadingStatus::Ok, Some(value))) => show(value),
        Some((ReadingStatus::Stale, _)) => "stale".to_owned(),
        Some((ReadingStatus::Unsupported, _)) => "n/a".to_owned(),
        Some((ReadingStatus::Lost, _)) => "lost".to_owned(),
        _ => "unknown".to_owned(),
    }
}

pub fn description(device: &Device) -> String {
    let processes = current(&device.process_count).filter(|&count| count > 0.0);
    let parts = [
        Some(device.name.clone()).filter(|name| !name.is_empty()),
        device.pci_address.clone(),
        device.parent_id.as_ref().map(|parent| format!("part of {parent}")),
        device
            .gpu_instance_id
            .zip(device.compute_instance_id)
            .map(|(gpu, compute)| format!("instance {gpu}/{compute}")),
        processes.map(|count| format!("{count} {}", if count == 1.0 { "process" } else { "processes" })),
        match &device.holder_job_ids[..] {
            [] => device.reserved.then(|| "held".to_owned()),
            ids => Some(format!("held by {}", ids.join(" "))),
        },
        (!device.job_ids.is_empty()).then(|| format!("used by {}", device.job_ids.join(" "))),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join(", ")
}

fn trouble(device: &Device) -> Option<String> {
    let readings =
        [&device.utilization, &device.memory_used_bytes, &device.power_watts, &device.temperature_celsius];
    let failing = |reading: &&Reading| matches!(reading.status(), ReadingStatus::Stale | ReadingStatus::Lost);
    let reading = readings.into_iter().flatten().find(failing)?;
    let age = reading
        .age_seconds
        .map_or_else(|| "never read".to_owned(), |age| format!("last read {} ago", seconds(age)));
    Some(format!("{}; {age}", reading.reason))
}
