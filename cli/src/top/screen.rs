//! The frame around the screens, and the help.

use gputally_api::fields::Efficiency;
use gputally_api::fields::shares::State;
use gputally_proto::v1::Job;
use ratatui::prelude::*;
use ratatui::widgets::{Paragraph, Wrap};

use super::state::{Focus, Top};
use super::{bars, job, keys, node, stacks};
use crate::view::text::{counted, escaped, time};

const MIN_SIZE: Size = Size::new(40, 10);

pub fn draw(frame: &mut Frame, top: &mut Top) {
    let area = frame.area();
    if area.width < MIN_SIZE.width || area.height < MIN_SIZE.height {
        let words = format!("top needs {} x {}; q quits", MIN_SIZE.width, MIN_SIZE.height);
        return frame.render_widget(Paragraph::new(words).wrap(Wrap { trim: true }), area);
    }
    let [head, body, foot] = area.layout(&Layout::vertical([1.into(), Constraint::Fill(1), 1.into()]));
    match top.focus {
        _ if top.shows_help => frame.render_widget(help(), body),
        Focus::Ranks => match &mut top.stacks {
            Some(screen) => stacks::draw(frame, body, screen),
            None => job::draw(frame, body, top),
        },
        Focus::Devices | Focus::Jobs => node::draw(frame, body, top),
    }
    if top.outage.is_some() && !top.shows_help {
        frame.buffer_mut().set_style(body, Style::new().dim());
    }
    frame.render_widget(heading(top), head);
    frame.render_widget(footer(top), foot);
    if !top.has_colour {
        frame.buffer_mut().set_style(area, Style::new().fg(Color::Reset).bg(Color::Reset));
    }
}

fn heading(top: &Top) -> Line<'static> {
    let taken = top.sample.as_ref().and_then(|sample| sample.node.snapshot_time).map(time);
    let taken = taken.map(|time| format!("{} UTC", &time[11..19]));
    match (&top.sample, &top.outage) {
        (_, Some(why)) => {
            let shown = taken.map(|time| format!("; this is as of {time}")).unwrap_or_default();
            format!(" Waiting for the daemon: {why}{shown} ").red().reversed().into()
        }
        (None, None) => " Asking the daemon".into(),
        (Some(sample), None) => {
            let whose = if sample.node.caller_is_operator { "" } else { " of yours" };
            let (devices, jobs) = (sample.devices.len() as u64, sample.jobs.len() as u64);
            let facts =
                format!("{}, {}{whose}", counted(devices, "device", "devices"), counted(jobs, "job", "jobs"));
            let span = if top.query.recent { "last minute" } else { "whole job" };
            let rest = format!("  {facts}  {}  efficiency: {span}", taken.unwrap_or_default());
            Line::from(format!(" {}", escaped(&sample.node.hostname)).bold()) + Span::from(rest)
        }
    }
}

fn footer(top: &mut Top) -> Line<'static> {
    let (filter, visible_range) = (escaped(&top.list().filter), top.list().visible_range());
    let (lead, keys) = match top.focus {
        _ if top.shows_help => (None, "Any key: closes this"),
        _ if top.stacks.is_some() => (None, "?: help, q: quit, Esc: back, c: read again, ↑↓: scroll"),
        _ if top.is_typing => (Some(format!("/{filter}▏")), "Enter: keep, Esc: clear"),
        _ if !filter.is_empty() => (Some(format!("/{filter}")), "Esc: clear, ?: help, q: quit"),
        Focus::Ranks => (None, "?: help, q: quit, Esc: back, s: sort, /: filter, c: stacks"),
        _ => (None, "?: help, q: quit, Enter: open, s: sort, /: filter, Tab: switch"),
    };
    let lead = lead.into_iter().chain(visible_range.filter(|_| !top.shows_help && top.stacks.is_none()));
    let keys = keys.split(", ").filter_map(|hint| hint.split_once(": "));
    let keys = keys.flat_map(|(key, does)| [format!(" {key}").bold(), format!(" {does} ").into()]);
    lead.map(|text| format!(" {text} ").yellow()).chain(keys).collect()
}

fn help() -> Text<'static> {
    let keys =
        keys::HELP.iter().map(|(key, does)| Line::from(format!(" {key:10}").bold()) + Span::from(*does));
    let legend = |title: &str, states| {
        Line::from_iter([format!(" {title:10}").bold()].into_iter().chain(bars::legend(states, &[[1.0; 5]])))
    };
    let notes = [
        " A rank's bar covers its whole life. GPUS is those used / those held.",
        " - is unknown or does not apply. ~ is from the jobs' traces, with no driver.",
        "",
    ];
    let meanings = [Efficiency::<Job>::HOST, Efficiency::GPU].map(|field| {
        Line::from(format!(" {:10}", field.short_title.to_uppercase()).bold())
            + Span::from(field.meaning.replace("1 =", "100% ="))
    });
    let legends = [legend("Ranks", State::HOST), legend("Devices", State::DEVICE)];
    keys.chain([Line::default()]).chain(meanings).chain(notes.map(Line::from)).chain(legends).collect()
}
