//! What each key does.

use ratatui::crossterm::event::{KeyCode, KeyEvent, KeyModifiers};

use super::rows::List;
use super::stacks::StacksScreen;
use super::state::{Focus, Top, owners};

pub const HELP: [(&str, &str); 13] = [
    ("↑ ↓  k j", "Move; also PgUp, PgDn, Home, End"),
    ("Enter", "Open the job, or the device's job"),
    ("Esc", "Clear the filter, or go back"),
    ("Tab", "Go between the devices and the jobs"),
    ("s  S", "Sort by the next column, or the previous one"),
    ("r", "Reverse the order"),
    ("/", "Filter: keep the rows that have each word that you type"),
    ("a", "Add ended processes, and the jobs that ended in the last hour"),
    ("w", "Give efficiencies for the last minute, or for the whole job"),
    ("t", "Show all of the open job's labels and totals"),
    ("c", "Show the job's call stacks, or read them again"),
    ("?  h", "This help"),
    ("q", "Quit"),
];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Action {
    Continue,
    ReadStacks,
    Repaint,
    Suspend,
    Quit,
}

pub fn press(top: &mut Top, key: KeyEvent) -> Action {
    if key.modifiers.contains(KeyModifiers::CONTROL) {
        return match key.code {
            KeyCode::Char('c' | '4' | '\\') => Action::Quit,
            KeyCode::Char('z') => Action::Suspend,
            KeyCode::Char('l') => Action::Repaint,
            // Some terminals send this for Backspace.
            KeyCode::Char('h') if top.is_typing => press(top, KeyCode::Backspace.into()),
            _ => Action::Continue,
        };
    }
    if let Some(screen) = top.stacks.as_mut().filter(|_| !top.shows_help) {
        const PAGE: i16 = 10;
        let step = match key.code {
            KeyCode::Up | KeyCode::Char('k') => -1,
            KeyCode::Down | KeyCode::Char('j') => 1,
            KeyCode::PageUp => -PAGE,
            KeyCode::PageDown => PAGE,
            KeyCode::Home => i16::MIN,
            KeyCode::End => i16::MAX,
            _ => 0,
        };
        screen.offset = screen.offset.saturating_add_signed(step);
    }
    match key.code {
        _ if top.shows_help => top.shows_help = false,
        KeyCode::Char(letter) if top.is_typing => top.list().filter.push(letter),
        KeyCode::Backspace if top.is_typing => _ = top.list().filter.pop(),
        KeyCode::Enter if top.is_typing => top.is_typing = false,
        KeyCode::Esc | KeyCode::Left | KeyCode::Backspace if top.stacks.is_some() => top.stacks = None,
        KeyCode::Esc if top.is_typing || !top.list().filter.is_empty() => {
            (top.is_typing, top.list().filter) = (false, String::new());
        }
        KeyCode::Char('q') => return Action::Quit,
        KeyCode::Char('?' | 'h') | KeyCode::F(1) => top.shows_help = true,
        KeyCode::Char('c') => {
            open(top);
            if top.query.job.is_some() {
                top.stacks = Some(StacksScreen::default());
                return Action::ReadStacks;
            }
        }
        _ if top.stacks.is_some() => {}
        KeyCode::Char('/') => top.is_typing = true,
        KeyCode::Char('a') => top.query.with_ended = !top.query.with_ended,
        KeyCode::Char('w') => top.query.recent = !top.query.recent,
        KeyCode::Char('t') => top.shows_all_totals = !top.shows_all_totals,
        KeyCode::Char('s') => top.list().sort_by_next(1),
        KeyCode::Char('S') => top.list().sort_by_next(-1),
        KeyCode::Char('r') => top.list().reverse(),
        KeyCode::Up | KeyCode::Char('k') => top.list().step(-1),
        KeyCode::Down | KeyCode::Char('j') => top.list().step(1),
        KeyCode::PageUp => top.list().turn_page(-1),
        KeyCode::PageDown => top.list().turn_page(1),
        KeyCode::Home | KeyCode::Char('g') => top.list().step(isize::MIN),
        KeyCode::End | KeyCode::Char('G') => top.list().step(isize::MAX),
        _ if top.is_typing => {}
        KeyCode::Enter | KeyCode::Right => open(top),
        KeyCode::Esc | KeyCode::Left | KeyCode::Backspace => (top.query.job, top.focus) = (None, Focus::Jobs),
        KeyCode::Tab | KeyCode::BackTab if top.focus == Focus::Devices => top.focus = Focus::Jobs,
        KeyCode::Tab | KeyCode::BackTab if top.focus == Focus::Jobs => top.focus = Focus::Devices,
        _ => {}
    }
    Action::Continue
}

fn open(top: &mut Top) {
    let chosen = match top.focus {
        Focus::Ranks => None,
        Focus::Jobs => top.jobs.selected(),
        Focus::Devices => top.selected_device().and_then(|device| owners(device).first().copied()),
    };
    if let Some(id) = chosen {
        (top.query.job, top.focus, top.ranks) = (Some(id.to_owned()), Focus::Ranks, List::default());
    }
}
