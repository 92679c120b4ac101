//! The tables of what costs most: functions, call sites and kernels.

use gputally_api::fields::rows;
use gputally_api::wire::{decode_place, first_costs};
use gputally_proto::v1::{Cost, Job, ProcessName, Spread};
use itertools::Itertools;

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
    // A place in Python's interpreter or in mpi4py says nothing of the user's code.
    let is_in_program =
        |row: &Cost| row.place.as_ref().is_some_and(|it| !decode_place(it).is_in_interpreter());
    all.into_iter().filter(move |(_, list, _, rows)| {
        rows.iter().any(|row| if *list == "callSites" { is_in_program(row) } else { !row.other })
    })
}

pub fn table(job: &Job, title: &'static str, all: &[Cost]) -> String {
    let first = first_costs(all, MAX_ROWS);
    let shown = || first.iter();
    let table = Table::new(INDENT, shown()).column(Text(title), name);
    let table =
        if shown().any(|row| row.place.is_some()) { table.column(Rest("Called from"), site) } else { table };
    let table = table
        .fields(rows::COST)
        .fields(rows::if_several(job, rows::COST_SPREAD))
        .column(Optional("Slowest"), |row| slowest(job, row.spread));
    let more = all.iter().filter(|row| !row.other).count().saturating_sub(MAX_ROWS);
    let more = (more > 0).then(|| format!("The JSON and the web page name {more} more."));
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
        None if row.other => ABSENT.into(),
        None => "other places".into(),
    }
}

/// The process with the most time, where the job has several.
pub fn slowest(job: &Job, spread: Option<Spread>) -> String {
    let Some(ProcessName { pid, rank }) =
        spread.and_then(|spread| spread.slowest).filter(|_| job.process_count > 1)
    else {
        return ABSENT.into();
    };
    // On several nodes, a PID may belong to several processes.
    let process = job.processes.iter().filter(|it| it.pid == pid).exactly_one().ok();
    match (rank, process.and_then(|it| it.worker_of_rank)) {
        (Some(rank), _) => format!("rank {rank}"),
        (None, Some(rank)) => format!("worker of rank {rank}"),
        (None, None) => format!("PID {pid}"),
    }
}
