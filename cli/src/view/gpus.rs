//! The table of GPUs, for `gputally gpus`.

use gputally_api::fields::Field;
use gputally_api::fields::device::{BUSY, MEMORY_SIZE, MEMORY_USED, POWER, PROCESSES, TEMPERATURE};
use gputally_api::text::seconds;
use gputally_proto::v1::{Backend, BackendState, Device, HealthState, Reading, ReadingStatus, Vendor};

use super::table::Column::{Figure, Gpu};
use super::table::Table;
use super::text::{figure, joined, paragraph, words};

const COLUMNS: [Field<Device>; 4] = [BUSY, MEMORY_USED, POWER, TEMPERATURE];

pub fn gpus(devices: &[Device], backends: &[Backend]) -> String {
    let memory = |device| match MEMORY_USED.value(device).and(MEMORY_SIZE.value(device)) {
        Some(_) => format!("{} / {}", cell(&MEMORY_USED, device), cell(&MEMORY_SIZE, device)),
        None => cell(&MEMORY_USED, device),
    };
    let table = Table::new("", devices)
        .column(Gpu, |device| &device.id)
        .column(Figure("Health"), health)
        .column(Figure(BUSY.short_title), |device| cell(&BUSY, device))
        .column(Figure(MEMORY_USED.short_title), memory)
        .column(Figure(POWER.short_title), |device| cell(&POWER, device))
        .column(Figure(TEMPERATURE.short_title), |device| cell(&TEMPERATURE, device))
        .notes(|device| [description(device)])
        .notes(|device| {
            device.health.clone().filter(|it| it.state() == HealthState::Degraded).map(|it| it.reason)
        })
        .notes(read_failure);
    let text = if devices.is_empty() { "No devices.\n".to_owned() } else { table.to_string() };
    text + &backend_lines(devices, backends)
}

/// A line for each back end that has a problem.
pub fn backend_lines(devices: &[Device], backends: &[Backend]) -> String {
    let has_problem = |backend: &&Backend| match backend.state() {
        BackendState::Active | BackendState::Unspecified => false,
        state => state != BackendState::Absent || devices.is_empty(),
    };
    let line = |backend: &Backend| {
        let reason = if backend.reason.is_empty() { String::new() } else { format!(" ({})", backend.reason) };
        paragraph(vendor(backend), &(words(backend.state().as_str_name(), "BACKEND_STATE_") + &reason))
    };
    backends.iter().filter(has_problem).map(line).collect()
}

pub fn vendor(backend: &Backend) -> &'static str {
    match backend.vendor() {
        Vendor::Nvidia => "NVIDIA: ",
        Vendor::Amd => "AMD: ",
        Vendor::Unspecified => "Another vendor: ",
    }
}

pub fn health(device: &Device) -> String {
    words(health_state(device).as_str_name(), "HEALTH_STATE_")
}

pub fn health_state(device: &Device) -> HealthState {
    device.health.as_ref().map_or(HealthState::Unknown, |health| health.state())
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
    let instance = device.gpu_instance_id.zip(device.compute_instance_id);
    let parts = [
        Some(device.name.clone()).filter(|name| !name.is_empty()),
        device.pci_address.clone(),
        device.parent_id.as_ref().map(|parent| format!("part of {parent}")),
        instance.map(|(gpu, compute)| format!("instance {gpu}/{compute}")),
        processes.map(|count| format!("{count} {}", if count == 1.0 { "process" } else { "processes" })),
        match &device.holder_job_ids[..] {
            [] => device.reserved.then(|| "held".to_owned()),
            ids => Some(format!("held by {}", ids.join(" "))),
        },
        (!device.job_ids.is_empty()).then(|| format!("used by {}", device.job_ids.join(" "))),
    ];
    joined(parts).unwrap_or_default()
}

/// Why a reading is missing, and for how long it has been.
fn read_failure(device: &Device) -> Option<String> {
    let failing = |reading: &&Reading| matches!(reading.status(), ReadingStatus::Stale | ReadingStatus::Lost);
    let reading = COLUMNS.iter().filter_map(|field| field.reading(device)).find(failing)?;
    let age =
        reading.age_seconds.map_or("never read".into(), |age| format!("last read {} ago", seconds(age)));
    Some(format!("{}; {age}", reading.reason))
}
