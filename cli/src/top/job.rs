//! The second screen: one job, with its devices and its ranks.

use std::collections::BTreeMap;

use gputally_proto::v1::{Job, JobDevice, Process};
use ratatui::prelude::*;
use unicode_width::UnicodeWidthStr;

use super::bars;
use super::feed::Sample;
use super::rows::Kind::{Figure, Ordinal, Rest, Text as Words};
use super::rows::{Cell, Column, Row, column};
use super::state::Top;
use crate::view::ps::doing;
use crate::view::states::{self, Shares, State};
use crate::view::text::{ABSENT, escaped, number, percent, seconds, shortened};
use crate::view::{self, report};

/// The columns of one device, where several share a line.
const DEVICE_WIDTH: usize = 19;

const RANKS: [Column; 9] = [
    column("RANK", Ordinal, 0),
    column("PID", Ordinal, 60),
    column("COMMAND", Words(15), 100),
    column("TIME BY STATE", Rest(14), 0),
    column("USEFUL", Figure, 70),
    column("GPU API", Figure, 70),
    column("MPI", Figure, 50),
    column("NOW", Words(26), 0),
    column("FOR", Figure, 0),
];

pub fn draw(frame: &mut Frame, area: Rect, top: &mut Top) {
    let Some(sample) = &top.sample else { return };
    let job = match sample.open.as_ref().filter(|(id, _)| Some(id) == top.open.as_ref()) {
        Some((_, Ok(job))) => job,
        Some((_, Err(error))) => {
            let said = vec![("Cannot show it:".red(), error.to_string())];
            return frame.render_widget(Text::from(wrapped(said, area.width, area.height)), area);
        }
        None => return,
    };
    let is_shown =
        |process: &&Process| top.with_ended || job.running_process_count == 0 || process.end_time.is_none();
    let processes: Vec<_> =
        view::measured_processes(job).map(|(_, process)| process).filter(is_shown).collect();

    let title = escaped(&format!("  {}  {}  {}", sample.user(job.uid), report::outline(job), job.command));
    let mut lines = vec![Line::from(format!(" {}", escaped(&job.id)).bold()) + Span::from(title)];
    lines.extend(wrapped(verdict(job), area.width, (area.height / 5).max(2)));
    if area.height >= 16 {
        lines.extend(efficiencies(job));
        lines.extend(devices(sample, job, area));
        lines.extend(wrapped(Vec::from_iter(calls(&processes)), area.width, 1));
    }
    let gaps = job.unseen.iter().map(|gap| ("Not seen:".dim(), gap.description.clone())).collect();
    lines.extend(wrapped(gaps, area.width, area.height / 20));
    let heights = [u16::try_from(lines.len()).unwrap_or(u16::MAX).into(), Constraint::Fill(1), 1.into()];
    let [upper, table, key] = area.layout(&Layout::vertical(heights));
    frame.render_widget(Text::from(lines), upper);

    let mut lines =
        top.ranks.lines(&RANKS, processes.iter().map(|process| row(process)).collect(), table, 1, true);
    let none = if processes.is_empty() {
        " No process of it has used a runtime or a device."
    } else {
        " No process matches."
    };
    lines.extend((lines.len() == 1).then(|| none.into()));
    frame.render_widget(Text::from(lines), table);
    let all: Vec<_> = processes.iter().map(|process| shares(process)).collect();
    frame.render_widget(bars::legend(State::HOST, &all), key.inner(Margin::new(1, 0)));
}

/// Its verdict and what to try, each with a word to lead it.
pub fn verdict(job: &Job) -> Vec<(Span<'static>, String)> {
    let Some(said) = &job.verdict else { return Vec::new() };
    let kind = Span::styled(format!("{}:", view::verdict::kind(job)), bars::verdict_style(job).bold());
    let advice = (!said.advice.is_empty()).then(|| ("Try:".bold(), format!("{}.", said.advice)));
    [(kind, format!("{}.", said.reason))].into_iter().chain(advice).collect()
}

/// Each text after its lead, escaped and wrapped into at most `most` lines in all.
pub fn wrapped(paragraphs: Vec<(Span<'static>, String)>, width: u16, most: u16) -> Vec<Line<'static>> {
    let (mut lines, width) = (Vec::<Line>::new(), usize::from(width));
    for (lead, text) in paragraphs {
        lines.push(Line::from(" ") + lead);
        for word in escaped(&text).split(' ').map(|word| format!(" {}", shortened(word, width - 4))) {
            match lines.last_mut() {
                Some(line) if line.width() + word.width() < width => line.push_span(word),
                _ => lines.push(format!("  {word}").into()),
            }
        }
    }
    if lines.drain(lines.len().min(most.into())..).count() > 0 {
        lines.last_mut().into_iter().for_each(|line| line.push_span("…"));
    }
    lines
}

fn efficiencies(job: &Job) -> Option<Line<'static>> {
    let figures = job.efficiency?;
    let named = [
        ("host", figures.parallel),
        ("GPU", figures.gpu_parallel),
        ("MPI balance", figures.mpi_load_balance),
        ("MPI comm.", figures.mpi_communication),
        ("OpenMP", figures.openmp_parallel),
        ("GPU balance", figures.gpu_load_balance.filter(|_| job.devices.len() > 1)),
    ];
    let known: Vec<_> =
        named.iter().filter_map(|(name, value)| Some(format!("{name} {}", percent((*value)?)))).collect();
    (!known.is_empty()).then(|| Line::from(" Efficiency: ".bold()) + Span::from(known.join(", ")))
}

/// A bar for each, on as few lines as leave the ranks their room.
fn devices(sample: &Sample, job: &Job, area: Rect) -> Vec<Line<'static>> {
    if job.devices.is_empty() {
        return Vec::new();
    }
    let (width, most_lines) = (usize::from(area.width), usize::from(area.height / 8));
    let across = job.devices.len().div_ceil(most_lines).min(width / DEVICE_WIDTH);
    let entry = |(place, device): (usize, &JobDevice)| {
        let listed = sample.devices.iter().find(|it| it.id == device.device_id && it.parent_id.is_none());
        let name = listed
            .and_then(|it| it.index)
            .map_or_else(|| format!("dev {place}"), |index| format!("GPU {index}"));
        let bar = bars::bar(State::DEVICE, states::device(device), width / across - 8);
        [format!(" {name:6}").bold()].into_iter().chain(bar).chain([" ".into()]).collect::<Vec<_>>()
    };
    let entries: Vec<_> = job.devices.iter().enumerate().take(across * most_lines).map(entry).collect();
    let all: Vec<_> = job.devices.iter().map(states::device).collect();
    let more = Some(all.len() - entries.len())
        .filter(|&more| more > 0)
        .map(|more| format!("  and {more} more devices"));
    let key: Line = bars::legend(State::DEVICE, &all)
        .into_iter()
        .chain(more.map(Span::from))
        .chain([" ".into()])
        .collect();
    entries.chunks(across).map(|entries| Line::from(entries.concat())).chain([key.right_aligned()]).collect()
}

/// How many running processes are in each call, the commonest first.
fn calls(processes: &[&Process]) -> Option<(Span<'static>, String)> {
    let mut counts = BTreeMap::<_, usize>::new();
    for process in processes.iter().filter(|process| !process.threads.is_empty()) {
        *counts.entry(doing(process).0).or_default() += 1;
    }
    let mut counts: Vec<_> = counts.into_iter().collect();
    counts.sort_by_key(|&(_, count)| std::cmp::Reverse(count));
    let words: Vec<_> = counts.iter().map(|(call, count)| format!("{count} {call}")).collect();
    (!words.is_empty()).then(|| ("Now:".bold(), words.join(", ")))
}

fn shares(process: &Process) -> Shares {
    states::host(process.host.as_ref(), process.elapsed_seconds)
}

fn row(process: &Process) -> Row<'static> {
    let (shares, (call, age)) = (shares(process), doing(process));
    let [useful, gpu, _, mpi, _] = shares;
    let is_sure = process.host.is_some_and(|host| host.useful_seconds.is_some());
    let call = if process.end_time.is_none() && process.threads.is_empty() { ABSENT } else { call };
    let cells = vec![
        Cell::figure(process.rank.map(f64::from), number),
        Cell::figure(Some(process.pid.into()), number),
        Cell::text(&process.command),
        Cell::painted(move |width, _| vec![bars::bar(State::HOST, shares, width)]),
        Cell::figure(is_sure.then_some(useful), percent),
        Cell::figure(is_sure.then_some(gpu), percent),
        Cell::figure(process.mpi.map(|_| mpi), percent),
        // Calls come and go, and the table must not shift with them.
        Cell::text(&format!("{call:22}")),
        Cell::figure(age, |age| format!("{:>8}", seconds(age))),
    ];
    let tags: Vec<_> = process.devices.iter().filter(|it| it.used).map(|it| it.device_id.as_str()).collect();
    Row { key: format!("{} {:?}", process.pid, process.start_time), tags: tags.join(" "), cells }
}
