//! The first screen: the devices, and under them the jobs.

use std::collections::VecDeque;

use gputally_api::fields::device::{BUSY, MEMORY_SIZE, MEMORY_USED, POWER, PROCESSES, TEMPERATURE};
use gputally_api::fields::job::{GPUS_USED, RUNNING_PROCESSES, START_TIME, age};
use gputally_api::fields::{Efficiency, Field, names};
use gputally_api::text::seconds;
use gputally_proto::v1::{Device, HealthState, Job};
use ratatui::prelude::*;

use super::feed::Sample;
use super::rows::Kind::{Figure, Name, Ordinal, Rest, Text as Words};
use super::rows::{Cell, Column, Row, column};
use super::state::{Focus, Top, owners};
use super::{bars, job};
use crate::view::text::{ABSENT, escaped, number, percent};
use crate::view::{allocation, gpus, verdict};

const GIB: f64 = (1u64 << 30) as f64;
const MAX_HISTORY_HEIGHT: u16 = 4;

const DEVICES: [Column; 9] = [
    column("#", Ordinal, 0),
    column("Device", Name, 0),
    column("Model", Words(22), 96),
    column(BUSY.short_title, Figure, 0),
    column("History", Rest(8), 48),
    column(MEMORY_USED.short_title, Figure, 66),
    column(POWER.short_title, Figure, 74),
    column(TEMPERATURE.short_title, Figure, 110),
    column("Owner", Words(30), 0),
];

const JOBS: [Column; 9] = [
    column("Job", Words(24), 0),
    column("User", Words(10), 66),
    column("Verdict", Words(19), 0),
    column("Age", Figure, 56),
    column(GPUS_USED.short_title, Figure, 72),
    column(RUNNING_PROCESSES.short_title, Figure, 90),
    column(Efficiency::<Job>::HOST.short_title, Figure, 0),
    column(Efficiency::<Job>::GPU.short_title, Figure, 0),
    column("Command", Rest(8), 80),
];

pub fn draw(frame: &mut Frame, area: Rect, top: &mut Top) {
    let Some(sample) = &top.sample else { return };
    let problems = gpus::backend_lines(&sample.devices, &sample.node.backends);
    let notes: Vec<_> =
        problems.lines().take(2).map(|line| Line::from(format!(" {line}")).yellow()).collect();
    let [count, noted] =
        [sample.devices.len(), notes.len()].map(|count| u16::try_from(count).unwrap_or(u16::MAX));
    let room = (area.height / 2).saturating_sub(1 + noted).max(1);
    let height = (room / count.max(1)).clamp(1, MAX_HISTORY_HEIGHT);
    let below = if area.height < 16 { 0 } else { 4 };
    let heights =
        [(1 + (count * height).clamp(1, room)).into(), (noted + 1).into(), Constraint::Fill(1), below.into()];
    let [upper, between, lower, detail] = area.layout(&Layout::vertical(heights));

    let names = names::short_gpus(&Vec::from_iter(sample.devices.iter().map(|it| escaped(&it.id))));
    let rows = sample.devices.iter().zip(&names).enumerate();
    let rows = rows.map(|(place, (it, name))| device_row(sample, place, it, name, top.history.get(&it.id)));
    let (has_focus, empty) = (top.focus == Focus::Devices, [" No devices.", " No device matches."]);
    let lines = top.devices.lines(&DEVICES, rows.collect(), upper, height.into(), has_focus, empty);
    frame.render_widget(Text::from(lines), upper);
    let more = top.devices.visible_range().filter(|_| top.focus != Focus::Devices);
    let more =
        more.map(|visible_range| Line::from(format!(" Devices {visible_range}; Tab scrolls them")).dim());
    frame.render_widget(Text::from_iter(notes.into_iter().chain(more)), between);

    let rows = sample.jobs.iter().map(|job| job_row(sample, job)).collect();
    let empty = [" No jobs are running; a adds those that have ended.", " No job matches."];
    let lines = top.jobs.lines(&JOBS, rows, lower, 1, top.focus == Focus::Jobs, empty);
    frame.render_widget(Text::from(lines), lower);

    let details = match top.focus {
        Focus::Devices => top.selected_device().map(device_details),
        _ => sample.jobs.iter().find(|it| Some(it.id.as_str()) == top.jobs.selected()).map(job::verdict),
    };
    let lines = job::wrapped(details.unwrap_or_default(), detail.width, detail.height);
    let spare = usize::from(detail.height).saturating_sub(lines.len());
    frame.render_widget(Text::from_iter(vec![Line::default(); spare].into_iter().chain(lines)), detail);
}

fn device_details(device: &Device) -> Vec<(Span<'static>, String)> {
    let reason =
        device.health.as_ref().map(|health| health.reason.as_str()).filter(|reason| !reason.is_empty());
    let health = reason.map(|reason| (format!("{}:", gpus::health(device)).yellow(), reason.to_owned()));
    [(escaped(&device.id).bold(), gpus::description(device))].into_iter().chain(health).collect()
}

fn device_row<'a>(
    sample: &Sample,
    place: usize,
    device: &Device,
    name: &str,
    history: Option<&'a VecDeque<Option<f64>>>,
) -> Row<'a> {
    let reading =
        |field: Field<Device>| Cell::text(&gpus::cell(&field, device)).sorted_by(field.value(device));
    let busy = match (BUSY.value(device), sample.busy(device)) {
        (None, Some(traced)) => Cell::figure(Some(traced), |share| format!("~{}", percent(share))),
        _ => reading(BUSY),
    };
    let history = match gpus::health_state(device) {
        HealthState::Lost | HealthState::Unresponsive | HealthState::Released | HealthState::Degraded => {
            Cell::text(&gpus::health(device).to_uppercase()).styled(Style::new().red().bold())
        }
        _ => Cell::painted(move |width, height| {
            history.map(|it| bars::history(it, width, height)).unwrap_or_default()
        }),
    };
    let of_size = MEMORY_SIZE.value(device).map(|size| format!("/{:.0}", size / GIB)).unwrap_or_default();
    let memory = match MEMORY_USED.value(device) {
        None => reading(MEMORY_USED),
        used => Cell::figure(used, |used| format!("{:.1}{of_size} GiB", used / GIB)),
    };
    // A partition has no index of its own.
    let index = match (&device.parent_id, device.index) {
        (Some(_), _) => "└".to_owned(),
        (None, index) => index.map_or_else(|| ABSENT.to_owned(), number),
    };
    let cells = vec![
        Cell::text(&index).sorted_by(Some(place as f64)),
        Cell::text(name),
        Cell::text(device.name.trim_start_matches("NVIDIA ")),
        busy,
        history,
        memory,
        reading(POWER),
        reading(TEMPERATURE),
        Cell::text(&owner(sample, device)),
    ];
    Row { key: device.id.clone(), tags: device.id.clone(), cells }
}

fn owner(sample: &Sample, device: &Device) -> String {
    match owners(device)[..] {
        [] if device.reserved || PROCESSES.value(device) > Some(0.0) => "others".to_owned(),
        [] if PROCESSES.value(device).is_some() => "free".to_owned(),
        [] => ABSENT.to_owned(),
        [id] => match sample.jobs.iter().find(|job| job.id == id) {
            Some(job) => format!("{} {}", names::job(job), sample.user(job.uid)),
            None => id.to_owned(),
        },
        [id, ref more @ ..] => format!("{id} +{}", more.len()),
    }
}

fn job_row(sample: &Sample, job: &Job) -> Row<'static> {
    let kind = Cell::text(verdict::kind(job)).styled(bars::verdict_style(job));
    let ended = if job.end_time.is_some() { "ended: " } else { "" };
    let cells = vec![
        Cell::text(names::job(job)).sorted_by(START_TIME.value(job)),
        Cell::text(&sample.user(job.uid)),
        kind.sorted_by(Some(f64::from(verdict::severity(job) as u8))),
        Cell::figure(age(job, sample.node.snapshot_time), seconds),
        Cell::text(&allocation::used_of_held(job)).sorted_by(Some(job.devices.len() as f64)),
        Cell::field(&RUNNING_PROCESSES, job),
        Cell::field(&Efficiency::HOST, job),
        Cell::field(&Efficiency::GPU, job),
        Cell::text(&format!("{ended}{}", job.command)),
    ];
    Row { key: job.id.clone(), tags: String::new(), cells }
}
