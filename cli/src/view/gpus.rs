//! The table of GPUs, for `gputally gpus`.

use gputally_api::fields::Field;
use gputally_api::fields::device::{BUSY, MEMORY_SIZE, MEMORY_USED, POWER, PROCESSES, TEMPERATURE};
use gputally_api::text::seconds;
use gputally_proto::v1::{Backend, BackendState, Device, HealthState, Reading, ReadingStatus, Vendor};

use super::table::Column::{Figure, Gpu};
use super::table::Table;
use super::text::{figure, paragraph, words};

const COLUMNS: [Field<Device>; 4] = [BUSY, MEMORY_USED, POWER, TEMPERATURE];

pub fn gpus(devices: &[Device], backends: &[Backend]) -> String {
    let [busy, memory, power, temperature] = COLUMNS.map(|field| Figure(field.short_title));
    let mut table = Table::new("", [Gpu, Figure("Health"), busy, memory, power, temperature]);
    for device in devices {
        let [busy, mut memory, power, temperature] = COLUMNS.map(|field| cell(&field, device));
        if MEMORY_USED.value(device).and(MEMORY_SIZE.value(device)).is_some() {
            memory = format!("{memory} / {}", cell(&MEMORY_SIZE, device));
        }
        table.row([device.id.clone(), health(device), busy, memory, power, temperature]);
        table.note(description(device));
        let degraded = device.health.as_ref().filter(|health| health.state() == HealthState::Degraded);
        if let Some(health) = degraded {
            table.note(health.reason.clone());
        }
        if let Some(failure) = read_failure(device) {
            table.note(failure);
        }
    }

    let text = if devices.is_empty() { "No devices.\n".to_owned() } else { table.to_string() };
    text + &backend_lines(devices, backends)
}

/// A line for each back end that has a problem.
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

/// A reading's value, or a word for why there is none. A stale value would pass for a current one.
pub fn cell(field: &Field<Device>, device: &Device) -> String {
    match field.reading(device).map(|reading| (reading.status(), reading.value)) {
        Some((ReadingStatus::Ok, Some(value))) => figure(field.unit, value),
        Some((ReadingStatus::Stale, _)) => "stale".to_owned(),
        Some((ReadingStatus::Unsupported, _)) => "n/a".to_owned(),
        Some((ReadingStatus::Lost, _)) => "lost".to_owned(),
        _ => "unknown".to_owned(),
    }
}

pub fn description(device: &Device) -> String {
    let processes = PROCESSES.value(device).filter(|&count| count > 0.0);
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

/// Why a reading is missing, and for how long it has been.
fn read_failure(device: &Device) -> Option<String> {
    let failing = |reading: &&Reading| matches!(reading.status(), ReadingStatus::Stale | ReadingStatus::Lost);
    let reading = COLUMNS.iter().filter_map(|field| field.reading(device)).find(failing)?;
    let age = reading
        .age_seconds
        .map_or_else(|| "never read".to_owned(), |age| format!("last read {} ago", seconds(age)));
    Some(format!("{}; {age}", reading.reason))
}
