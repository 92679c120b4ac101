//! A job's report: heading, efficiency tree, ranks, totals, GPUs, regions, timeline and what was not seen.

use gputally_api::fields::job::{TOTALS, UNLISTED_PROCESSES};
use gputally_api::fields::job_device::{self, KERNELS, SAMPLED, UNKNOWN};
use gputally_api::fields::{Efficiency, Shown, names, rows};
use gputally_api::text::{seconds, shortened};
use gputally_proto::v1::{Job, JobDevice};

use super::table::Column::{Figure, Gpu, Optional, Rest, Text};
use super::table::Table;
use super::text::{INDENT, WIDTH, counted, escaped, in_line, known, number, or_absent, paragraph, time};
use super::verdict::verdict;
use super::{allocation, jobs, nodes, ps, regions, tree};

pub fn report(job: &Job) -> String {
    let whole = if job.window_seconds.is_some() { ", over the whole job" } else { "" };
    let sections = [
        ("Verdict".to_owned(), verdict(job)),
        ("Efficiency".to_owned(), tree::tree(job)),
        ("Nodes".to_owned(), nodes::nodes(job)),
        (format!("{}{whole}", if job.local_ranks > 0 { "Ranks" } else { "Processes" }), processes(job)),
        (format!("Totals{whole}"), totals(job)),
        ("Allocation".to_owned(), allocation::allocation(job)),
        (
            "Device time".to_owned(),
            Table::of_gpus(INDENT, &job.devices).fields(job_device::TIME, &job.devices).to_string(),
        ),
        ("Device data".to_owned(), device_data(&job.devices)),
        (format!("Regions{whole}"), regions::host(job)),
        (format!("Device work launched in regions{whole}"), regions::devices(job)),
        ("Timeline".to_owned(), timeline(job)),
        ("Not seen".to_owned(), job.unseen.iter().map(|gap| paragraph("  - ", &gap.description)).collect()),
    ];
    let filled = sections.into_iter().filter(|(_, body)| !body.is_empty());
    heading(job) + &filled.map(|(title, body)| format!("\n{title}\n{body}")).collect::<String>()
}

fn heading(job: &Job) -> String {
    let title = paragraph("", &format!("gputally: job {} on {} ({})", job.id, job.hostname, outline(job)));
    let command = shortened(&escaped(&job.command), WIDTH - INDENT.len());
    let facts = scheduler_facts(job).into_iter().chain(labels(job)).map(|line| paragraph(INDENT, &line));
    title
        + &if command.is_empty() { command } else { format!("{INDENT}{command}\n") }
        + &facts.collect::<String>()
}

/// One line of what the scheduler says about the whole job.
pub fn scheduler_facts(job: &Job) -> Option<String> {
    let facts = [
        job.alias.as_ref().map(|alias| format!("also {alias}")),
        job.total_nodes.map(|nodes| counted(nodes.into(), "node", "nodes")),
        (!job.steps.is_empty()).then(|| counted(job.steps.len() as u64, "step", "steps")),
    ];
    facts.into_iter().flatten().reduce(|line, fact| format!("{line}, {fact}"))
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
        Some(jobs::state(job).to_owned()),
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
    facts.into_iter().flatten().collect::<Vec<_>>().join(", ")
}

fn processes(job: &Job) -> String {
    let processes = ps::measured(job).map(|(_, process)| process);
    let mut table = Table::new(
        INDENT,
        [Optional("Rank"), Optional("Node"), Figure("PID"), Text("Command"), Text("State")],
    );
    let nodes: Vec<_> = processes.clone().map(|process| process.node.clone().unwrap_or_default()).collect();
    for (process, node) in processes.clone().zip(names::short_nodes(&nodes)) {
        table.row([
            or_absent(process.rank, number),
            or_absent(process.node.as_ref(), |_| node),
            number(process.pid),
            process.command.clone(),
            ps::process_state(process).to_owned(),
        ]);
    }
    let note = unlisted_note(job).map(|note| paragraph(INDENT, &note));
    let calls = processes.clone().map(|process| or_absent(ps::last_call(process), str::to_owned));
    table.fields(rows::PROCESS, processes).column(Optional("Last call"), calls).to_string()
        + &note.unwrap_or_default()
}

/// A sentence on the processes that a table of processes lacks, if there are any.
pub fn unlisted_note(job: &Job) -> Option<String> {
    let count = UNLISTED_PROCESSES.value(job).filter(|&count| count > 0.0 && !job.processes.is_empty())?;
    Some(format!("{}: {count}.", UNLISTED_PROCESSES.meaning))
}

fn totals(job: &Job) -> String {
    let mut table = Table::new(INDENT, [Text("Total"), Figure("Value"), Rest("Meaning")]);
    known(TOTALS, job)
        .for_each(|(field, value)| table.row([field.title.to_owned(), value, field.meaning.to_owned()]));
    table.to_string()
}

fn device_data(gpus: &[JobDevice]) -> String {
    if gpus.iter().all(|gpu| known(job_device::DATA, gpu).next().is_none()) {
        return String::new();
    }
    let mut table = Table::new(INDENT, [Gpu]);
    for gpu in gpus {
        table.row([names::gpu(gpu)]);
        in_line(job_device::COPY_DETAILS, gpu).into_iter().for_each(|details| table.note(details));
    }
    table.fields(job_device::DATA, gpus).to_string()
}

fn timeline(job: &Job) -> String {
    let (slices, mut table) = (&job.timeline, Table::new(INDENT, [Figure("From")]));
    slices.iter().for_each(|slice| table.row([time(slice.start_time.unwrap_or_default())]));
    table
        .fields(&[rows::LENGTH], slices)
        .fields(Efficiency::SUMMARY, slices)
        .totals(&[KERNELS.shown(Shown::IfKnown), UNKNOWN, SAMPLED], slices.iter().map(|slice| &slice.devices))
        .fields(&[rows::POWER], slices)
        .to_string()
}
