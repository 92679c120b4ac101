//! Times, sizes and fractions as people write them. What could be read in two ways is refused.

use std::time::Duration;

use bytesize::ByteSize;

const TIME_FORMS: &str = r#"write a time such as 90, "5m", "1h 30m", "2 days" or "01:30:00""#;

/// Reads seconds, numbers with units, ISO 8601's `P1DT2H`, or Slurm's `[days-]hours:minutes:seconds`.
pub fn parse_time(text: &str) -> Result<Duration, String> {
    let text = text.trim();
    let time = if text.starts_with(['-', '−']) {
        return Err("a time cannot be negative".to_owned());
    } else if let Ok(seconds) = text.parse() {
        Duration::try_from_secs_f64(seconds).ok()
    } else if text.contains(':') {
        if text.matches(':').count() == 1 && !text.contains('-') {
            return Err("that could be hours and minutes, or minutes and seconds; give all three".to_owned());
        }
        parse_clock_form(text)
    } else if let Some(period) = text.strip_prefix('P') {
        let (date, time) = period.split_once('T').unwrap_or((period, ""));
        parse_with_units(&(date.replace('M', "months") + time).to_lowercase())
    } else if text.split(|letter: char| !letter.is_alphabetic()).any(|unit| unit == "M") {
        return Err(r#""M" could be minutes or months; write "min" or "months""#.to_owned());
    } else {
        parse_with_units(&text.to_lowercase())
    };
    time.ok_or_else(|| TIME_FORMS.to_owned())
}

fn parse_clock_form(text: &str) -> Option<Duration> {
    let (days, clock) = text.split_once('-').unwrap_or(("0", text));
    let whole = |digits: &str| digits.parse::<u32>().ok().map(u64::from);
    let mut parts = clock.splitn(3, ':');
    let (hours, minutes) = (whole(parts.next()?)?, whole(parts.next()?)?);
    let seconds = Duration::try_from_secs_f64(parts.next().unwrap_or("0").parse().ok()?).ok()?;
    let rest = Duration::from_secs(((whole(days)? * 24 + hours) * 60 + minutes) * 60);
    (minutes < 60 && seconds.as_secs() < 60).then(|| rest + seconds)
}

fn parse_with_units(text: &str) -> Option<Duration> {
    let text = text.replace(", ", " ").replace(" and ", " ").replace("milliseconds", "ms");
    let words: Vec<_> = text.split_whitespace().collect();
    // humantime would read "1 30m" as 130 minutes.
    let is_digit = |letter: char| letter.is_ascii_digit();
    if words.windows(2).any(|pair| pair[0].ends_with(is_digit) && pair[1].starts_with(is_digit)) {
        return None;
    }
    // humantime panics at the very top of its range, and needs a digit before a decimal point.
    if text.split(|letter| !is_digit(letter)).any(|digits| digits.len() > 10) {
        return None;
    }
    humantime::parse_duration(&format!("0{text}"))
        .ok()
        .filter(|_| text.starts_with(|it| it == '.' || is_digit(it)))
}

/// Reads bytes, with or without a decimal or binary unit.
pub fn parse_size(text: &str) -> Result<u64, String> {
    let spelled = text.trim().to_lowercase();
    let number = spelled.trim_end_matches(char::is_alphabetic);
    let unit = &spelled[number.len()..];
    let short = match unit.trim_end_matches('s').strip_suffix("byte") {
        None => unit,
        Some("") => "b",
        Some(prefix @ ("kilo" | "mega" | "giga" | "tera")) => &prefix[..1],
        Some(_) => unit,
    };
    let size = format!("{number}{short}").parse::<ByteSize>();
    size.map(|size| size.as_u64()).map_err(|_| r#"write a size such as "256MB" or "1.5 GiB""#.to_owned())
}

/// Reads a number from 0 to 1, or a percentage.
pub fn parse_fraction(text: &str) -> Result<f64, String> {
    let (number, whole) = text.trim().strip_suffix('%').map_or((text, 1.0), |number| (number, 100.0));
    let fraction = number.trim().parse::<f64>().ok().map(|number| number / whole);
    fraction.filter(|fraction| (0.0..=1.0).contains(fraction)).ok_or_else(|| {
        r#"write a fraction from 0 to 1, such as 0.05, or a percentage, such as "5%""#.to_owned()
    })
}

/// An address to listen at. A bare port is on the loopback interface, and `:PORT` on all.
pub fn parse_address(text: &str) -> Result<std::net::SocketAddr, String> {
    let whole = match text.rsplit_once(':') {
        None => format!("127.0.0.1:{text}"),
        Some(("localhost", port)) => format!("127.0.0.1:{port}"),
        Some(("", port)) => format!("0.0.0.0:{port}"),
        Some(_) => text.to_owned(),
    };
    let advice = r#"write an IP address and a port, such as "127.0.0.1:9410", "0.0.0.0:9410" or "[::]:9410""#;
    whole.parse().map_err(|_| advice.to_owned())
}
