//! Formatting that views and error messages share.

use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

/// A duration in the unit that suits its size.
pub fn seconds(value: f64) -> String {
    match value {
        0.0 => "0 s".to_owned(),
        ..0.000_001 => "<1 µs".to_owned(),
        ..0.000_999_5 => format!("{:.0} µs", value * 1e6),
        ..0.099_95 => format!("{:.1} ms", value * 1e3),
        ..0.999_5 => format!("{:.0} ms", value * 1e3),
        ..99.995 => format!("{value:.2} s"),
        ..6_000.0 => format!("{:.1} min", value / 60.0),
        ..360_000.0 => format!("{:.1} h", value / 3_600.0),
        _ => format!("{:.1} d", value / 86_400.0),
    }
}

/// "1 rank", "2 ranks".
pub fn counted(count: u64, one: &str, many: &str) -> String {
    format!("{count} {}", if count == 1 { one } else { many })
}

/// A character as it is if it prints, and else spelled out, as in `\u{1b}`.
pub fn spelled_out(letter: char) -> impl Iterator<Item = char> {
    // Rust puts a backslash before these three, although they print.
    letter.escape_debug().skip(matches!(letter, '"' | '\'' | '\\').into())
}

/// Cuts out the middle, since IDs and paths differ at either end.
pub fn shortened(text: &str, width: usize) -> String {
    if text.width() <= width {
        return text.to_owned();
    }
    let room = width.saturating_sub(1);
    let head: String = fitting(text.chars(), room - room / 3).collect();
    let tail: Vec<char> = fitting(text.chars().rev(), room / 3).collect();
    format!("{head}…{}", tail.iter().rev().collect::<String>())
}

fn fitting(letters: impl Iterator<Item = char>, mut room: usize) -> impl Iterator<Item = char> {
    letters.map_while(move |letter| {
        room = room.checked_sub(letter.width().unwrap_or(0))?;
        Some(letter)
    })
}
