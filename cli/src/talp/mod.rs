//! A job in the JSON of DLB TALP 3.7, which TALP-Pages reads.

mod figures;
#[cfg(test)]
mod tests;

use std::time::SystemTime;

use anyhow::Result;
use gputally_api::wire;
use gputally_proto::v1::{HostTime, Job, Process, Region, RuntimeKind, RuntimeStatus};
use itertools::Itertools;
use serde::{Serialize, Serializer};
use serde_json::{Map, Value, json};

use self::figures::Figures;
use crate::output::OutputFile;
use crate::print;
use crate::view::text::paragraph;

/// TALP's name for the whole run.
const GLOBAL: &str = "Global";

/// TALP-Pages picks its parser by the first two numbers.
const VERSION: &str = concat!("3.7.0+gputally-", env!("CARGO_PKG_VERSION"));

#[derive(Serialize)]
struct Document {
    #[serde(flatten)]
    head: Value,
    #[serde(rename = "Application", serialize_with = "global_first")]
    application: Map<String, Value>,
}

/// TALP-Pages matches the regions of different runs by their positions, and stops if they differ.
fn global_first<S: Serializer>(regions: &Map<String, Value>, serializer: S) -> Result<S::Ok, S::Error> {
    let others = regions.iter().filter(|(name, _)| *name != GLOBAL);
    serializer.collect_map(regions.get_key_value(GLOBAL).into_iter().chain(others))
}

/// Writes the file, and warns on standard error of what TALP-Pages would not show.
pub fn write(job: &Job, file: OutputFile) -> Result<()> {
    let (document, warnings) = convert(job);
    file.write(&print::json(&document)?)?;
    warnings.iter().for_each(|warning| print::aside(&paragraph("gputally: ", warning)));
    Ok(())
}

fn convert(job: &Job) -> (Document, Vec<String>) {
    let whole = whole_job(job);
    let mut application = Map::from_iter([(GLOBAL.to_owned(), whole.to_json())]);
    application.extend(job.regions.iter().map(|one| (safe_name(&one.name), region(one, &whole).to_json())));

    let mut warnings = Vec::new();
    let has_gap = |figures: &Value| figures.as_object().is_some_and(|all| all.values().any(Value::is_null));
    if application.values().any(has_gap) {
        warnings.push("figures that are unknown are null in the TALP file.".to_owned());
    }
    if !job.unseen.is_empty() {
        warnings.push("TALP-Pages will not show what the report lists as not seen.".to_owned());
    }
    let mut renamed = job.regions.iter().filter(|one| safe_name(&one.name) != one.name);
    if let Some(first) = renamed.next() {
        let (count, name) = (1 + renamed.count(), safe_name(&first.name));
        warnings
            .push(format!("the TALP file spells {count} of the regions differently, the first as {name}"));
    }

    let head = json!({
        "dlbVersion": VERSION,
        "timestamp": timestamp(job),
        "resources": {"numCpus": whole.cpus, "numNodes": whole.nodes, "numMpiRanks": whole.ranks, "numGpus": job.devices.len()},
        "gputally": {"job": job.id, "unseen": job.unseen},
    });
    (Document { head, application }, warnings)
}

fn whole_job(job: &Job) -> Figures {
    let lanes = |row: &Process| row.host.as_ref().map_or(0, |host| 1 + workers(host, row.elapsed_seconds()));
    let mut runtimes = job.processes.iter().flat_map(|row| &row.runtimes);
    Figures {
        cpus: max_concurrent(&job.processes, lanes).max(1),
        nodes: job.nodes.iter().filter(|node| node.problem.is_empty()).count().max(1),
        ranks: max_concurrent(&job.processes, |row| row.mpi.is_some().into()),
        measurements: job.process_count,
        elapsed: job.elapsed_seconds,
        host: job.host.as_ref().map(wire::decode_host),
        has_mpi: job.mpi.is_some(),
        efficiency: job.efficiency.unwrap_or_default(),
        devices: job.devices.iter().map(wire::decode_busy).collect(),
        misses_openmp: runtimes.any(|runtime| {
            runtime.kind() == RuntimeKind::Openmp
                && matches!(runtime.status(), RuntimeStatus::Failed | RuntimeStatus::SteppedAside)
        }),
    }
}

fn region(region: &Region, whole: &Figures) -> Figures {
    let workers = |host: &Option<HostTime>, elapsed| host.as_ref().map_or(0, |host| workers(host, elapsed));
    let by_rows = region.processes.iter().map(|row| workers(&row.host, row.elapsed_seconds));
    // The rows may be left out, and the sums alone can only give too few.
    let workers = by_rows.fold(0, u64::saturating_add).max(workers(&region.host, region.elapsed_seconds));
    Figures {
        cpus: region.process_count.saturating_add(workers).clamp(1, whole.cpus),
        nodes: whole.nodes,
        ranks: region.local_ranks.min(whole.ranks),
        measurements: region.entries,
        elapsed: region.elapsed_seconds,
        host: region.host.as_ref().map(wire::decode_host),
        has_mpi: region.mpi.is_some(),
        efficiency: region.efficiency.unwrap_or_default(),
        devices: region.devices.iter().map(wire::decode_busy).collect(),
        misses_openmp: whole.misses_openmp,
    }
}

/// The number of OpenMP workers. Each worker's lane is as long as its process's span.
#[allow(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "the cast saturates")]
fn workers(host: &HostTime, elapsed: f64) -> u64 {
    let lanes = wire::decode_host(host).worker_lanes.as_secs_f64();
    if elapsed > 0.0 { (lanes / elapsed).round() as u64 } else { 0 }
}

/// The largest total weight of processes that were running together.
fn max_concurrent(processes: &[Process], weight: impl Fn(&Process) -> u64) -> u64 {
    // Of the changes at one moment, the starts sort first.
    let changes = processes.iter().flat_map(|row| {
        let start = row.start_time.map(wire::decode_timestamp);
        let end = row.end_time.map(|end| (Some(wire::decode_timestamp(end)).max(start), true, weight(row)));
        end.into_iter().chain([(start, false, weight(row))])
    });
    let totals = changes.sorted_unstable().scan(0_u64, |total, (_, is_end, weight)| {
        *total = if is_end { total.saturating_sub(weight) } else { total.saturating_add(weight) };
        Some(*total)
    });
    totals.max().unwrap_or(0)
}

/// The job's end in UTC. The text names no zone, since TALP's files do not, and TALP-Pages cannot sort a mixture.
fn timestamp(job: &Job) -> String {
    let time = job.end_time.map_or_else(SystemTime::now, wire::decode_timestamp);
    humantime::format_rfc3339_seconds(time).to_string().replace('Z', "")
}

/// TALP-Pages puts names into HTML unescaped. Different names stay different.
fn safe_name(name: &str) -> String {
    if name == GLOBAL || name.is_empty() {
        return format!("{name}~region");
    }
    let mut safe = String::new();
    for letter in name.chars() {
        if letter.is_alphanumeric() || " _-.,:+=@()[]".contains(letter) {
            safe.push(letter);
        } else {
            safe.extend(letter.to_string().bytes().map(|byte| format!("%{byte:02X}")));
        }
    }
    safe
}
