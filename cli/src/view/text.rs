//! Formats figures, and makes users' text safe for a terminal.

use gputally_api::fields::{Field, Unit};
pub use gputally_api::text::counted;
use gputally_api::text::{seconds, shortened};
use gputally_api::wire::decode_timestamp;
use itertools::Itertools;
use unicode_width::UnicodeWidthStr;

/// The columns that a view may fill.
pub const WIDTH: usize = 100;

pub const INDENT: &str = "  ";

/// What stands for a figure that is unknown or does not apply.
pub const ABSENT: &str = "-";

/// Spells out whatever could move the cursor, or hide or reorder text.
pub fn escaped(text: &str) -> String {
    spelled_out(text, |letter| letter.escape_default().to_string())
}

/// Replaces each letter that is not safe on a terminal with what `spell` makes of it.
pub fn spelled_out(text: &str, spell: impl Fn(char) -> String) -> String {
    let mut plain = String::with_capacity(text.len());
    text.chars().for_each(|it| if is_unsafe(it) { plain += &spell(it) } else { plain.push(it) });
    plain
}

pub fn is_unsafe(letter: char) -> bool {
    letter.is_control()
        || matches!(letter, '\u{61c}' | '\u{200b}' | '\u{200e}' | '\u{200f}' | '\u{feff}')
        || matches!(letter, '\u{2028}'..='\u{202e}' | '\u{2060}'..='\u{206f}')
}

/// Escapes text and breaks it at spaces. The first line has `first_width` columns, and the others `width`.
/// A word that is wider than a line loses its middle.
pub fn wrap(text: &str, first_width: usize, width: usize) -> Vec<String> {
    let (mut lines, mut line, mut room) = (Vec::new(), String::new(), first_width);
    for (index, word) in escaped(text).split(' ').map(|word| shortened(word, width)).enumerate() {
        let gap = if index == 0 { "" } else { " " };
        if line.width() + gap.len() + word.width() <= room {
            line = line + gap + &word;
        } else {
            lines.push(std::mem::replace(&mut line, word));
            room = width;
        }
    }
    lines.push(line);
    lines
}

/// Escaped lines of at most [`WIDTH`], the first after `lead` and the others indented as far.
pub fn paragraph(lead: &str, text: &str) -> String {
    let room = WIDTH - lead.width();
    format!("{lead}{}\n", wrap(text, room, room).join(&format!("\n{}", " ".repeat(lead.width()))))
}

/// A value with its unit.
pub fn figure(unit: Unit, value: impl Into<Option<f64>>) -> String {
    or_absent(value.into(), |value| match unit {
        Unit::Seconds => seconds(value),
        #[allow(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "the cast saturates")]
        Unit::Bytes => bytes(value as u64),
        Unit::Count => format!("{value:.0}"),
        Unit::Ratio => percent(value),
        Unit::Joules => energy(value),
        Unit::Watts => format!("{value:.0} W"),
        Unit::Celsius => format!("{value:.0} °C"),
        Unit::Hertz => format!("{:.0} MHz", value / 1e6),
    })
}

/// The fields for which a message has a value worth showing.
pub fn known<'a, T>(fields: &'a [Field<T>], message: &T) -> impl Iterator<Item = &'a Field<T>> {
    fields.iter().filter(|field| field.value(message).is_some_and(|value| field.is_shown([Some(value)])))
}

/// The [`known`] fields in one line: "Host eff 20%, GPU eff 60%".
pub fn in_line<T>(fields: &[Field<T>], message: &T) -> Option<String> {
    joined(
        known(fields, message).map(|it| format!("{} {}", it.short_title, figure(it.unit, it.value(message)))),
    )
}

/// The parts with commas between, if there are any.
pub fn joined(parts: impl IntoIterator<Item = impl Into<Option<String>>>) -> Option<String> {
    Some(parts.into_iter().filter_map(Into::into).join(", ")).filter(|text| !text.is_empty())
}

pub fn or_absent<T>(value: Option<T>, show: impl FnOnce(T) -> String) -> String {
    value.map_or_else(|| ABSENT.to_owned(), show)
}

/// A time of day in UTC, to the second.
pub fn time(time: pbjson_types::Timestamp) -> String {
    humantime::format_rfc3339_seconds(decode_timestamp(time)).to_string()
}

fn energy(joules: f64) -> String {
    match joules {
        ..999.5 => format!("{joules:.0} J"),
        ..360_000.0 => format!("{:.1} kJ", joules / 1e3),
        _ => format!("{:.2} kWh", joules / 3.6e6),
    }
}

pub fn bytes(count: u64) -> String {
    bytesize::ByteSize(count).display().iec().to_string()
}

pub fn percent(fraction: f64) -> String {
    format!("{:.0}%", fraction * 100.0)
}

pub fn number(value: impl ToString) -> String {
    value.to_string()
}

/// An enum value's name as words: "power cap" for `THROTTLE_REASON_POWER_CAP`, and "unknown" for an unspecified one.
pub fn words(name: &str, prefix: &str) -> String {
    name.trim_start_matches(prefix).replace("UNSPECIFIED", "unknown").to_lowercase().replace('_', " ")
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
        assert_eq!([0, 1023, 1536, u64::MAX].map(bytes), ["0 B", "1023 B", "1.5 KiB", "16.0 EiB"]);
    }
}
