//! The first screen: the devices, and under them the jobs.

use std::collections::VecDeque;

use gputally_proto::v1::{Device, HealthState, Job};
use ratatui::prelude::*;

use super::feed::Sample;
use super::rows::Kind::{Figure, Ordinal, Rest, Text as Words};
use super::rows::{Cell, Column, Row, column};
use super::state::{Focus, Top, owners};
use super::{bars, job};
use crate::view::gpus::{self, cell, current};
use crate::view::text::{ABSENT, escaped, number, percent, seconds};
use crate::view::{allocation, verdict};

const GIB: f64 = (1u64 << 30) as f64;
const TALLEST_HISTORY: u16 = 4;

const DEVICES: [Column; 8] = [
    column("GPU", Ordinal, 0),
    column("MODEL", Words(22), 70),
    column("BUSY", Figure, 0),
    column("HISTORY", Rest(12), 0),
    column("MEMORY GiB", Figure, 56),
    column("POWER", Figure, 62),
    column("TEMP", Figure, 100),
    column("OWNER", Words(30), 0),
];

const JOBS: [Column; 9] = [
    column("JOB", Words(24), 0),
    column("USER", Words(10), 60),
    column("VERDICT", Words(19), 0),
    column("TIME", Figure, 50),
    column("GPUS", Figure, 70),
    column("PROCS", Figure, 76),
    column("HOST", Figure, 0),
    column("GPU", Figure, 0),
    column("COMMAND", Rest(8), 76),
];

pub fn draw(frame: &mut Frame, area: Rect, top: &mut Top) {
    let Some(sample) = &top.sample else { return };
    let troubles = gpus::backend_lines(&sample.devices, &sample.node.backends);
    let notes: Vec<_> =
        troubles.lines().take(2).map(|line| Line::from(format!(" {line}")).yellow()).collect();
    let [count, noted] =
        [sample.devices.len(), notes.len()].map(|count| u16::try_from(count).unwrap_or(u16::MAX));
    let room = (area.height / 2).saturating_sub(1 + noted).max(1);
    let height = (room / count.max(1)).clamp(1, TALLEST_HISTORY);
    let below = if area.height < 16 { 0 } else { 4 };
    let heights =
        [(1 + (count * height).clamp(1, room)).into(), (noted + 1).into(), Constraint::Fill(1), below.into()];
    let [upper, between, lower, detail] = area.layout(&Layout::vertical(heights));

    let rows = sample
        .devices
        .iter()
        .enumerate()
        .map(|(place, it)| device_row(sample, place, it, top.history.get(&it.id)));
    let mut lines =
        top.devices.lines(&DEVICES, rows.collect(), upper, height.into(), top.focus == Focus::Devices);
    lines.extend((count == 0).then(|| " No devices.".into()));
    frame.render_widget(Text::from(lines), upper);
    let more = top.devices.extent().filter(|_| top.focus != Focus::Devices);
    let more = more.map(|extent| Line::from(format!(" Devices {extent}; Tab scrolls them")).dim());
    frame.render_widget(Text::from_iter(notes.into_iter().chain(more)), between);

    let rows = sample.jobs.iter().map(|job| job_row(sample, job)).collect();
    let mut lines = top.jobs.lines(&JOBS, rows, lower, 1, top.focus == Focus::Jobs);
    let none = if sample.jobs.is_empty() {
        " No jobs are running; a adds those that have ended."
    } else {
        " No job matches."
    };
    lines.extend((lines.len() == 1).then(|| none.into()));
    frame.render_widget(Text::from(lines), lower);

    let said = match top.focus {
        Focus::Devices => {
            sample.devices.iter().find(|it| Some(it.id.as_str()) == top.devices.selected()).map(about)
        }
        _ => sample.jobs.iter().find(|it| Some(it.id.as_str()) == top.jobs.selected()).map(job::verdict),
    };
    let lines = job::wrapped(said.unwrap_or_default(), detail.width, detail.height);
    let spare = usize::from(detail.height).saturating_sub(lines.len());
    frame.render_widget(Text::from_iter(vec![Line::default(); spare].into_iter().chain(lines)), detail);
}

fn about(device: &Device) -> Vec<(Span<'static>, String)> {
    let reason =
        device.health.as_ref().map(|health| health.reason.as_str()).filter(|reason| !reason.is_empty());
    let health = reason.map(|reason| (format!("{}:", gpus::health(device)).yellow(), reason.to_owned()));
    [(escaped(&device.id).bold(), gpus::description(device))].into_iter().chain(health).collect()
}

fn device_row<'a>(
    sample: &Sample,
    place: usize,
    device: &Device,
    history: Option<&'a VecDeque<Option<f64>>>,
) -> Row<'a> {
    let reading =
        |reading, show: &dyn Fn(f64) -> String| Cell::text(&cell(reading, show)).valued(current(reading));
    let busy = match (current(&device.utilization), sample.busy(device)) {
        (None, Some(traced)) => Cell::figure(Some(traced), |share| format!("~{}", percent(share))),
        _ => reading(&device.utilization, &percent),
    };
    let course = match device.health.as_ref().map(|health| health.state()) {
        Some(
            HealthState::Lost | HealthState::Unresponsive | HealthState::Released | HealthState::Degraded,
        ) => Cell::text(&gpus::health(device).to_uppercase()).styled(Style::new().red().bold()),
        _ => Cell::painted(move |width, height| {
            history.map(|it| bars::history(it, width, height)).unwrap_or_default()
        }),
    };
    let of_total =
        current(&device.memory_total_bytes).map(|total| format!("/{:.0}", total / GIB)).unwrap_or_default();
    // A partition has no number of its own.
    let name = match (&device.parent_id, device.index) {
        (Some(_), _) => "└".to_owned(),
        (None, index) => index.map_or_else(|| ABSENT.to_owned(), number),
    };
    let cells = vec![
        Cell::text(&name).valued(Some(place as f64)),
        Cell::text(device.name.trim_start_matches("NVIDIA ")),
        busy,
        course,
        reading(&device.memory_used_bytes, &|used| format!("{:.1}{of_total}", used / GIB)),
        reading(&device.power_watts, &|watts| format!("{watts:.0} W")),
        reading(&device.temperature_celsius, &|degrees| format!("{degrees:.0} °C")),
        Cell::text(&owner(sample, device)),
    ];
    Row { key: device.id.clone(), tags: device.id.clone(), cells }
}

fn owner(sample: &Sample, device: &Device) -> String {
    match owners(device)[..] {
        [] if device.reserved || current(&device.process_count) > Some(0.0) => "others".to_owned(),
        [] if current(&device.process_count).is_some() => "free".to_owned(),
        [] => ABSENT.to_owned(),
        [id] => sample
            .jobs
            .iter()
            .find(|job| job.id == id)
            .map_or(id.to_owned(), |job| format!("{id} {}", sample.user(job.uid))),
        [id, ref more @ ..] => format!("{id} +{}", more.len()),
    }
}

fn job_row(sample: &Sample, job: &Job) -> Row<'static> {
    let (efficiency, has_ended) = (job.efficiency.unwrap_or_default(), job.end_time.is_some());
    let epoch =
        |time: Option<pbjson_types::Timestamp>| time.map(|it| it.seconds as f64 + f64::from(it.nanos) / 1e9);
    let age = epoch(job.end_time.or(sample.node.snapshot_time)).zip(epoch(job.start_time));
    let kind = Cell::text(verdict::kind(job)).styled(bars::verdict_style(job));
    let cells = vec![
        Cell::text(&job.id).valued(epoch(job.start_time)),
        Cell::text(&sample.user(job.uid)),
        kind.valued(Some(f64::from(verdict::tone(job) as u8))),
        Cell::figure(age.map(|(now, start)| (now - start).max(0.0)), seconds),
        Cell::text(&allocation::count(job)).valued(Some(job.devices.len() as f64)),
        Cell::figure(Some(job.running_process_count.into()), |count| {
            if has_ended { "ended".into() } else { number(count) }
        }),
        Cell::figure(efficiency.parallel, percent),
        Cell::figure(efficiency.gpu_parallel, percent),
        Cell::text(&job.command),
    ];
    Row { key: job.id.clone(), tags: String::new(), cells }
}
