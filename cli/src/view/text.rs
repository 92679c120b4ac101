//! Figures and other people's text, made fit for a terminal.

use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

/// The columns that a view may fill.
pub const WIDTH: usize = 100;

/// What stands for a figure that is unknown or does not apply.
pub const ABSENT: &str = "-";

/// Spells out whatever could move the cursor, or hide or reorder text.
pub fn escaped(text: &str) -> String {
    let mut plain = String::with_capacity(text.len());
    for letter in text.chars() {
        if is_unsafe(letter) {
            plain.extend(letter.escape_default());
        } else {
            plain.push(letter);
        }
    }
    plain
}

pub fn is_unsafe(letter: char) -> bool {
    letter.is_control()
        || matches!(letter, '\u{61c}' | '\u{200b}' | '\u{200e}' | '\u{200f}' | '\u{feff}')
        || matches!(letter, '\u{2028}'..='\u{202e}' | '\u{2060}'..='\u{206f}')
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

/// Escaped lines of at most [`WIDTH`], the first after `lead` and the others indented as far.
pub fn paragraph(lead: &str, text: &str) -> String {
    let room = WIDTH - lead.width();
    let mut lines: Vec<String> = Vec::new();
    for word in escaped(text).split(' ').map(|word| shortened(word, room)) {
        match lines.last_mut() {
            Some(line) if line.width() + 1 + word.width() <= room => *line += &format!(" {word}"),
            _ => lines.push(word),
        }
    }
    format!("{lead}{}\n", lines.join(&format!("\n{}", " ".repeat(lead.width()))))
}

pub fn or_absent<T>(value: Option<T>, show: impl FnOnce(T) -> String) -> String {
    value.map_or_else(|| ABSENT.to_owned(), show)
}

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

/// In UTC, to the second.
pub fn time(time: pbjson_types::Timestamp) -> String {
    const LAST_SECOND: i64 = 253_402_300_799;
    let since = std::time::Duration::from_secs(time.seconds.clamp(0, LAST_SECOND).cast_unsigned());
    humantime::format_rfc3339_seconds(std::time::UNIX_EPOCH + since).to_string()
}

pub fn energy(joules: f64) -> String {
    match joules {
        ..999.5 => format!("{joules:.0} J"),
        ..360_000.0 => format!("{:.1} kJ", joules / 1e3),
        _ => format!("{:.2} kWh", joules / 3.6e6),
    }
}

pub fn bytes(mut count: f64) -> String {
    let mut unit = "B";
    for larger in ["KiB", "MiB", "GiB", "TiB", "PiB", "EiB"] {
        if count >= 1024.0 {
            (count, unit) = (count / 1024.0, larger);
        }
    }
    format!("{count:.digits$} {unit}", digits = usize::from(unit != "B"))
}

pub fn percent(fraction: f64) -> String {
    format!("{:.0}%", fraction * 100.0)
}

pub fn number(value: impl ToString) -> String {
    value.to_string()
}

/// An enum value's name as words: "power cap" for `THROTTLE_REASON_POWER_CAP`.
pub fn words(name: &str, prefix: &str) -> String {
    name.trim_start_matches(prefix).to_lowercase().replace('_', " ")
}

/// "1 rank", "2 ranks".
pub fn counted(count: u64, one: &str, many: &str) -> String {
    format!("{count} {}", if count == 1 { one } else { many })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn controls_are_spelt_out_and_letters_are_kept() {
        assert_eq!(escaped("a\x1b[2J\n\u{9b}\u{202e}é計"), r"a\u{1b}[2J\n\u{9b}\u{202e}é計");
    }

    #[test]
    fn wide_letters_count_twice() {
        assert_eq!(shortened("計算計算計算計算", 10), "計算計…算");
        assert_eq!(shortened("opencl:cpu:0", 12), "opencl:cpu:0");
    }

    #[test]
    fn a_figure_takes_the_unit_that_suits_it() {
        let times = [0.0, 0.000_02, 0.000_999_9, 0.25, 0.999_9, 150.0, 7_200.0, 864_000.0].map(seconds);
        assert_eq!(times, ["0 s", "20 µs", "1.0 ms", "250 ms", "1.00 s", "2.5 min", "2.0 h", "10.0 d"]);
        assert_eq!(
            [0.0, 1023.0, 1536.0, u64::MAX as f64].map(bytes),
            ["0 B", "1023 B", "1.5 KiB", "16.0 EiB"]
        );
    }
}
