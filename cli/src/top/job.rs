//! The second screen: one job, with its devices and its ranks.

use std::cmp::Reverse;

use gputally_api::fields::job::TOTALS;
use gputally_api::fields::shares::{self, State, gpu_bar, process_bar};
use gputally_api::fields::{Efficiency, names};
use gputally_api::text::seconds;
use gputally_proto::v1::{Job, Process};
use itertools::Itertools;
use ratatui::prelude::*;
use unicode_width::UnicodeWidthStr;

use super::bars;
use super::feed::Sample;
use super::rows::Kind::{Figure, Ordinal, Rest, Text as Words};
use super::rows::{Cell, Column, Row, column};
use super::state::Top;
use crate::view::ps::{self, current_activity};
use crate::view::text::{ABSENT, escaped, in_line, joined, number, wrap};
use crate::view::{self, report};

/// The least width of a GPU's bar, where several share a line.
const MIN_BAR_WIDTH: usize = 10;

const RANKS: [Column; 9] = [
    column("Rank", Ordinal, 0),
    column("PID", Ordinal, 60),
    column("Command", Words(15), 106),
    column("Time by state", Rest(13), 0),
    column(shares::USEFUL.short_title, Figure, 76),
    column(shares::GPU_API.short_title, Figure, 80),
    column(shares::MPI.short_title, Figure, 50),
    column("Now", Words(36), 0),
    column("For", Figure, 0),
];

pub fn draw(frame: &mut Frame, area: Rect, top: &mut Top) {
    let Some(sample) = &top.sample else { return };
    let job = match sample.open.as_ref().filter(|(id, _)| Some(id) == top.query.job.as_ref()) {
        Some((_, Ok(job))) => job,
        Some((_, Err(error))) => {
            let message = vec![("Cannot show it:".red(), error.to_string())];
            return frame.render_widget(Text::from(wrapped(message, area.width, area.height)), area);
        }
        None => return,
    };
    let is_shown = |process: &&Process| {
        top.query.with_ended || job.running_process_count == 0 || process.end_time.is_none()
    };
    let processes: Vec<_> = ps::measured(job).map(|(_, process)| process).filter(is_shown).collect();

    let title = escaped(&format!("  {}  {}  {}", sample.user(job.uid), report::outline(job), job.command));
    let mut lines = vec![Line::from(format!(" {}", escaped(&job.id)).bold()) + Span::from(title)];
    lines.extend(wrapped(verdict(job), area.width, (area.height / 5).max(2)));
    let groups = view::verdict::groups(job).into_iter().map(|group| (group.lead.bold(), group.text));
    lines.extend(wrapped(groups.collect(), area.width, area.height / 4));
    if top.shows_all_totals {
        lines.extend(labels_and_totals(job, area.width, area.height));
    } else if area.height >= 16 {
        lines.extend(efficiencies(job, area.width));
        lines.extend(labels_and_totals(job, area.width, area.height / 12));
        lines.extend(devices(sample, job, area));
        lines.extend(wrapped(Vec::from_iter(calls(&processes)), area.width, 1));
    }
    let gaps = job.unseen.iter().map(|gap| ("Not seen:".dim(), gap.description.clone())).collect();
    lines.extend(wrapped(gaps, area.width, area.height / 20));
    let heights = [u16::try_from(lines.len()).unwrap_or(u16::MAX).into(), Constraint::Fill(1), 1.into()];
    let [upper, table, key] = area.layout(&Layout::vertical(heights));
    frame.render_widget(Text::from(lines), upper);

    let rows = processes.iter().map(|process| row(process)).collect();
    let empty = [" No process of this job has used a runtime or a device.", " No process matches."];
    let lines = top.ranks.lines(&RANKS, rows, table, 1, true, empty);
    frame.render_widget(Text::from(lines), table);
    let all: Vec<_> = processes.iter().map(|process| process_bar(process)).collect();
    frame.render_widget(bars::legend(State::HOST, &all), key.inner(Margin::new(1, 0)));
}

/// The job's verdict and advice, each with its lead word.
pub fn verdict(job: &Job) -> Vec<(Span<'static>, String)> {
    let Some(verdict) = &job.verdict else { return Vec::new() };
    let kind = Span::styled(format!("{}:", view::verdict::kind(job)), bars::verdict_style(job).bold());
    let advice = (!verdict.advice.is_empty()).then(|| ("Try:".bold(), format!("{}.", verdict.advice)));
    [(kind, format!("{}.", verdict.reason))].into_iter().chain(advice).collect()
}

/// Each text after its lead, escaped and wrapped into at most `max_lines` in all.
pub fn wrapped(paragraphs: Vec<(Span<'static>, String)>, width: u16, max_lines: u16) -> Vec<Line<'static>> {
    let (mut lines, room) = (Vec::<Line>::new(), usize::from(width) - 4);
    for (lead, text) in paragraphs {
        let mut parts = wrap(&text, (room + 1).saturating_sub(lead.width()), room).into_iter();
        lines.push(Line::from(" ") + lead + Span::from(format!(" {}", parts.next().unwrap_or_default())));
        lines.extend(parts.map(|part| format!("   {part}").into()));
    }
    if lines.drain(lines.len().min(max_lines.into())..).count() > 0 {
        lines.last_mut().into_iter().for_each(|line| line.push_span("…"));
    }
    lines
}

fn efficiencies(job: &Job, width: u16) -> Vec<Line<'static>> {
    use Efficiency as E;
    let balance = (job.devices.len() > 1).then_some(E::GPU_BALANCE);
    let fields = Vec::from_iter(
        [E::HOST, E::GPU, E::MPI_BALANCE, E::MPI_COMMUNICATION, E::OPENMP].into_iter().chain(balance),
    );
    let (text, room) = (in_line(&fields, job), usize::from(width) - 1);
    text.iter().flat_map(|text| wrap(text, room, room)).map(|line| format!(" {line}").into()).collect()
}

/// The job's labels and its totals, each cut to `max_lines`.
fn labels_and_totals(job: &Job, width: u16, max_lines: u16) -> impl Iterator<Item = Line<'static>> {
    let texts = [("Labels:", joined(report::labels(job))), ("Totals:", in_line(TOTALS, job))].into_iter();
    texts.flat_map(move |(lead, text)| {
        wrapped(Vec::from_iter(text.map(|text| (lead.bold(), text))), width, max_lines)
    })
}

/// A bar for each GPU, on few enough lines to leave room for the ranks.
fn devices(sample: &Sample, job: &Job, area: Rect) -> Vec<Line<'static>> {
    // The node's other GPUs count too, so that both screens shorten a name alike.
    let all = job.devices.iter().map(names::gpu).chain(sample.devices.iter().map(|it| it.id.clone()));
    let names = names::short_gpus(&Vec::from_iter(all.map(|name| escaped(&name))));
    let Some(name_width) = names.iter().take(job.devices.len()).map(|name| name.width()).max() else {
        return Vec::new();
    };
    let (width, max_lines, lead) = (usize::from(area.width), usize::from(area.height / 7), name_width + 2);
    let across = job.devices.len().div_ceil(max_lines).min(width / (lead + MIN_BAR_WIDTH)).max(1);
    let all: Vec<_> = job.devices.iter().map(gpu_bar).collect();
    let entry = |(name, shares): (&String, &_)| {
        let bar = bars::bar(State::DEVICE, *shares, (width / across).saturating_sub(lead));
        Vec::from_iter([format!(" {name:name_width$} ").bold()].into_iter().chain(bar))
    };
    let entries: Vec<_> = names.iter().zip(&all).take(across * max_lines).map(entry).collect();
    let more = all.len() - entries.len();
    let more = if more > 0 { format!("  and {more} more devices ") } else { " ".to_owned() };
    let key = bars::legend(State::DEVICE, &all) + Span::from(more);
    entries.chunks(across).map(|entries| Line::from(entries.concat())).chain([key.right_aligned()]).collect()
}

/// How many running processes are in each call, the commonest first.
fn calls(processes: &[&Process]) -> Option<(Span<'static>, String)> {
    let running = processes.iter().filter(|process| !process.threads.is_empty());
    let counts = running.counts_by(|process| current_activity(process).0);
    let counts = counts.into_iter().sorted_by_key(|&(call, count)| (Reverse(count), call));
    Some(("Now:".bold(), joined(counts.map(|(call, count)| format!("{count} {call}")))?))
}

fn row(process: &Process) -> Row<'static> {
    let (shares, bar, (call, age)) =
        (shares::of_process(process), process_bar(process), current_activity(process));
    let call = if process.end_time.is_none() && process.threads.is_empty() { ABSENT } else { call };
    let now = process.open_regions.last().map_or(call.to_owned(), |region| format!("{call} in {region}"));
    let cells = vec![
        Cell::figure(process.rank.map(f64::from), number),
        Cell::figure(Some(process.pid.into()), number),
        Cell::text(&process.command),
        Cell::painted(move |width, _| vec![bars::bar(State::HOST, bar, width)]),
        Cell::field(&shares::USEFUL, &shares),
        Cell::field(&shares::GPU_API, &shares),
        Cell::field(&shares::MPI, &shares),
        // The padding keeps the table from shifting as calls come and go.
        Cell::text(&format!("{now:22}")),
        Cell::figure(age, |age| format!("{:>8}", seconds(age))),
    ];
    let tags = process.devices.iter().filter(|it| it.used).map(|it| &it.device_id).join(" ");
    Row { key: format!("{} {:?}", process.pid, process.start_time), tags, cells }
}
