//! A job's report: heading, efficiency tree, ranks, totals, GPUs, regions, timeline and what was not seen.

use gputally_api::fields::job::{TOTALS, UNLISTED_PROCESSES};
use gputally_api::fields::job_device::{self, KERNELS, SAMPLED, UNKNOWN};
use gputally_api::fields::{Efficiency, Shown, names, rows};
use gputally_api::text::{seconds, shortened};
use gputally_proto::v1::{Job, JobDevice};

use super::table::Column::{Figure, Gpu, Optional, Rest, Text};
use super::table::Table;
use super::text::{
    INDENT, WIDTH, counted, escaped, figure, in_line, joined, known, number, or_absent, paragraph, time,
};
use super::verdict::verdict;
use super::{allocation, costs, jobs, nodes, ps, regions, stacks, tree};

pub fn report(job: &Job) -> String {
    let whole = if job.window_seconds.is_some() { ", over the whole job" } else { "" };
    let overview = [
        ("Verdict".to_owned(), verdict(job)),
        ("Stacks".to_owned(), stacks::of_job(job)),
        ("Efficiency".to_owned(), tree::tree(job)),
        ("Nodes".to_owned(), nodes::table(&job.nodes)),
        (format!("{}{whole}", if job.local_ranks > 0 { "Ranks" } else { "Processes" }), processes(job)),
    ];
    let costs = costs::tables(job)
        .map(|(title, _, first, rows)| (format!("{title}{whole}"), costs::table(job, first, rows)));
    let details = [
        (format!("Totals{whole}"), totals(job)),
        ("Allocation".to_owned(), allocation::allocation(job)),
        ("Device time".to_owned(), gpus(&job.devices).fields(job_device::TIME).to_string()),
        ("Device data".to_owned(), device_data(&job.devices)),
        (format!("Regions{whole}"), regions::host(job)),
        (format!("Device work launched in regions{whole}"), regions::devices(job)),
        ("Timeline".to_owned(), timeline(job)),
        ("Not seen".to_owned(), job.unseen.iter().map(|gap| paragraph("  - ", &gap.description)).collect()),
    ];
    let facts = scheduler_facts(job).into_iter().chain(labels(job)).map(|line| paragraph(INDENT, &line));
    title(job) + &facts.collect::<String>() + &sections(overview.into_iter().chain(costs).chain(details))
}

/// Each body that is not empty, under its title.
pub(super) fn sections(all: impl IntoIterator<Item = (String, String)>) -> String {
    let filled = all.into_iter().filter(|(_, body)| !body.is_empty());
    filled.map(|(title, body)| format!("\n{title}\n{body}")).collect()
}

pub(super) fn title(job: &Job) -> String {
    let title = paragraph("", &format!("gputally: job {} on {} ({})", job.id, job.hostname, outline(job)));
    let command = shortened(&escaped(&job.command), WIDTH - INDENT.len());
    let command = (!command.is_empty()).then(|| format!("{INDENT}{command}\n"));
    title + &command.unwrap_or_default()
}

/// One line of what the scheduler says about the whole job.
pub fn scheduler_facts(job: &Job) -> Option<String> {
    let facts = [
        job.alias.as_ref().map(|alias| format!("also {alias}")),
        job.total_nodes.map(|nodes| counted(nodes.into(), "node", "nodes")),
        (!job.steps.is_empty()).then(|| counted(job.steps.len() as u64, "step", "steps")),
    ];
    joined(facts)
}

/// Each label as "name: value", not yet escaped. A label on which merged nodes disagree is given for each node.
pub fn labels(job: &Job) -> impl Iterator<Item = String> {
    let of_nodes = job.nodes.iter().flat_map(|node| {
        let own = node.labels.iter().filter(|(name, _)| !job.labels.contains_key(*name));
        own.map(|(name, value)| format!("{name} on {}: {value}", node.name))
    });
    job.labels.iter().map(|(name, value)| format!("{name}: {value}")).chain(of_nodes)
}

/// The job's state, length and size.
pub fn outline(job: &Job) -> String {
    let span = seconds(job.elapsed_seconds);
    let facts = [
        Some(jobs::state(job)),
        Some(match (job.host, job.window_seconds) {
            (None, _) => format!("{span} elapsed"),
            (Some(_), None) => format!("{span} measured"),
            (Some(_), Some(_)) => format!("its last {span}"),
        }),
        Some(match job.local_ranks {
            0 => counted(job.process_count, "process", "processes"),
            ranks => counted(ranks.into(), "rank", "ranks"),
        })
        .filter(|_| job.process_count > 0),
        (!job.devices.is_empty()).then(|| counted(job.devices.len() as u64, "device", "devices")),
    ];
    joined(facts).unwrap_or_default()
}

fn processes(job: &Job) -> String {
    let processes = ps::measured(job).map(|(_, process)| process);
    let nodes: Vec<_> = processes.clone().filter_map(|process| process.node.clone()).collect();
    let mut nodes = names::short_nodes(&nodes).into_iter();
    let table = Table::new(INDENT, processes)
        .column(Optional("Rank"), |it| {
            or_absent(it.rank, |rank| number(rank) + if it.spawned { " spawned" } else { "" })
        })
        .column(Optional("Node"), |it| or_absent(it.node.as_ref().and_then(|_| nodes.next()), String::from))
        .column(Figure("PID"), |it| it.pid)
        .column(Text("Command"), |it| &it.command)
        .column(Text("State"), ps::process_state)
        .fields(rows::PROCESS)
        .column(Optional("Last call"), |it| or_absent(ps::last_call(it), str::to_owned));
    table.to_string() + &unlisted_note(job).map(|note| paragraph(INDENT, &note)).unwrap_or_default()
}

/// A sentence on the processes that a table of processes lacks, if there are any.
pub fn unlisted_note(job: &Job) -> Option<String> {
    let count = UNLISTED_PROCESSES.value(job).filter(|&count| count > 0.0 && !job.processes.is_empty())?;
    Some(format!("{}: {count}.", UNLISTED_PROCESSES.meaning))
}

fn totals(job: &Job) -> String {
    Table::new(INDENT, known(TOTALS, job))
        .column(Text("Total"), |field| field.title)
        .column(Figure("Value"), |field| figure(field.unit, field.value(job)))
        .column(Rest("Meaning"), |field| field.meaning)
        .to_string()
}

fn gpus(gpus: &[JobDevice]) -> Table<'_, JobDevice> {
    Table::new(INDENT, gpus).column(Gpu, names::gpu)
}

fn device_data(all: &[JobDevice]) -> String {
    if all.iter().all(|gpu| known(job_device::DATA, gpu).next().is_none()) {
        return String::new();
    }
    gpus(all).fields(job_device::DATA).notes(|gpu| in_line(job_device::COPY_DETAILS, gpu)).to_string()
}

fn timeline(job: &Job) -> String {
    Table::new(INDENT, &job.timeline)
        .column(Figure("From"), |slice| time(slice.start_time.unwrap_or_default()))
        .fields(&[rows::LENGTH])
        .fields(Efficiency::SUMMARY)
        .totals(&[KERNELS.shown(Shown::IfKnown), UNKNOWN, SAMPLED], |slice| &slice.devices)
        .fields(&[rows::POWER])
        .to_string()
}
