//! The tables of what costs most: functions, call sites and kernels.

use gputally_api::fields::rows;
use gputally_api::wire::decode_place;
use gputally_proto::v1::{Cost, Job, Spread};

use super::table::Column::{Optional, Rest, Text};
use super::table::Table;
use super::text::{ABSENT, INDENT, paragraph};

/// The rows of each table that the text shows.
const MAX_ROWS: usize = 10;

/// Each table's title, its list in the JSON, the title of its first column, and its rows.
pub fn tables(job: &Job) -> impl Iterator<Item = (&'static str, &'static str, &'static str, &[Cost])> {
    let all = [
        ("Costliest calls", "calls", "Function", &job.calls[..]),
        ("Costliest MPI call sites", "callSites", "Function", &job.call_sites),
        ("Costliest kernels", "kernels", "Kernel", &job.kernels),
    ];
    all.into_iter().filter(|(.., rows)| rows.iter().any(|row| !row.other))
}

pub fn table(title: &'static str, all: &[Cost]) -> String {
    let shown = || all.iter().take(MAX_ROWS);
    let table = Table::new(INDENT, shown()).column(Text(title), name);
    let table =
        if shown().any(|row| row.place.is_some()) { table.column(Rest("Called from"), site) } else { table };
    let table = table.fields(rows::COST).column(Optional("Slowest"), |row| slowest(row.spread));
    let more = all.len().saturating_sub(MAX_ROWS);
    let more = (more > 0).then(|| format!("The JSON and the web page have {more} more."));
    let notes = note(shown()).map(String::from).into_iter().chain(more);
    table.to_string() + &notes.map(|note| paragraph(INDENT, &note)).collect::<String>()
}

pub fn name(row: &Cost) -> String {
    format!("{}{}", row.name, if row.partial { " *" } else { "" })
}

/// What the mark after a name means, if a row has it.
pub fn note<'a>(mut rows: impl Iterator<Item = &'a Cost>) -> Option<&'static str> {
    rows.any(|row| row.partial).then_some("* At least this much: some processes' share may be missing.")
}

/// "halo.c:41 in exchange".
pub fn site(row: &Cost) -> String {
    match row.place.as_ref().map(decode_place) {
        Some(place) if !place.file.is_empty() && !place.function.is_empty() => {
            format!("{} in {}", place.short(), place.function)
        }
        Some(place) => place.to_string(),
        None => ABSENT.into(),
    }
}

/// The process with the most time, where there are several.
pub fn slowest(spread: Option<Spread>) -> String {
    match spread.filter(|spread| spread.process_count > 1).and_then(|spread| spread.slowest) {
        Some(process) => process.rank.map_or(format!("PID {}", process.pid), |rank| format!("rank {rank}")),
        None => ABSENT.into(),
    }
}
