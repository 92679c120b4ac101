//! Bars and histories. Each state has a glyph of its own, so that they can be read without colour.

use std::collections::VecDeque;

use gputally_api::fields::shares::{Bar, State};
use gputally_proto::v1::Job;
use ratatui::prelude::*;

use crate::view::verdict::{Severity, severity};

const IDLE: &str = "·";
const LEVELS: [char; 9] = [' ', '▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];

fn glyph_and_colour(state: State) -> (&'static str, Color) {
    match state {
        State::Useful | State::Compute => ("█", Color::Green),
        State::GpuRuntime | State::Sampled => ("▓", Color::Cyan),
        State::Openmp => ("▒", Color::Magenta),
        State::Copy => ("▒", Color::Blue),
        State::Mpi | State::Collective => ("░", Color::Yellow),
        State::Unknown => ("?", Color::Reset),
    }
}

pub fn verdict_style(job: &Job) -> Style {
    match severity(job) {
        Severity::Bad => Style::new().red().bold(),
        Severity::Poor => Style::new().yellow(),
        Severity::Neutral => Style::new(),
        Severity::Good => Style::new().green(),
    }
}

/// A share as the nearest whole number out of `steps`.
#[allow(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "the result is from 0 to `steps`")]
fn scaled(share: f64, steps: usize) -> usize {
    (share.clamp(0.0, 1.0) * steps as f64).round() as usize
}

pub fn bar(states: [State; 5], shares: Bar, width: usize) -> Line<'static> {
    let (mut line, mut sum, mut drawn) = (Line::default(), 0.0, 0);
    for ((glyph, colour), share) in states.map(glyph_and_colour).into_iter().zip(shares) {
        sum += share;
        let end = scaled(sum, width).max(drawn);
        line.push_span(glyph.repeat(end - std::mem::replace(&mut drawn, end)).fg(colour));
    }
    line + IDLE.repeat(width - drawn).dim()
}

/// A legend of the states that are visible in any of the bars.
pub fn legend(states: [State; 5], bars: &[Bar]) -> Line<'static> {
    let is_seen = |&(index, _): &(usize, State)| bars.iter().any(|bar| bar[index] > 0.005);
    let entry =
        |(_, state)| [glyph_and_colour(state).0.fg(glyph_and_colour(state).1), format!(" {state}  ").into()];
    let idle = [IDLE.dim(), " idle".into()].into_iter().filter(|_| states == State::DEVICE);
    states.into_iter().enumerate().filter(is_seen).flat_map(entry).chain(idle).collect()
}

/// The latest values, the newest on the right. An unknown value is a gap, and 0 is an underscore.
pub fn history(values: &VecDeque<Option<f64>>, width: usize, height: usize) -> Vec<Line<'static>> {
    // A value that rounds to 1% or more must look different from 0.
    let level = |share: f64| scaled(share, 8 * height).max(scaled(share, 100).min(1));
    let line = |row: usize| {
        let glyph = |value: &Option<f64>| match value.map(level) {
            Some(0) if row == 0 => '_',
            level => LEVELS[level.unwrap_or(0).saturating_sub(8 * row).min(8)],
        };
        let glyphs: String = values.iter().skip(values.len().saturating_sub(width)).map(glyph).collect();
        format!("{glyphs:>width$}").cyan().into()
    };
    (0..height).rev().map(line).collect()
}

#[test]
fn a_history_tells_small_zero_and_unknown_apart() {
    let values = [Some(0.0), Some(0.01), None, Some(1.0)].into();
    assert_eq!(history(&values, 4, 1)[0].to_string(), "_▁ █");
}
