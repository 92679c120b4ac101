//! A job's verdict.

use gputally_api::wire::decode_place;
use gputally_model::verdict::names;
use gputally_proto::v1::{Job, VerdictKind};

use super::text::{ABSENT, paragraph, time};

/// The verdict's kind as the docs spell it: `HOST_BOUND`.
pub fn kind(job: &Job) -> &'static str {
    let kind =
        job.verdict.as_ref().map(|verdict| verdict.kind()).filter(|&kind| kind != VerdictKind::Unspecified);
    kind.map_or(ABSENT, |kind| kind.as_str_name().trim_start_matches("VERDICT_KIND_"))
}

pub fn verdict(job: &Job) -> String {
    let Some(verdict) = &job.verdict else { return String::new() };
    let since =
        verdict.since.filter(|_| job.end_time.is_none()).map(|since| format!(" since {}", time(since)));
    let mut text =
        paragraph("  ", &format!("{}{}: {}.", kind(job), since.unwrap_or_default(), verdict.reason));
    for Group { lead, text: line } in groups(job) {
        text += &paragraph(&format!("  {lead} "), &line);
    }
    if !verdict.advice.is_empty() {
        text += &paragraph("  Try: ", &format!("{}.", verdict.advice));
    }
    text + &idle_devices(job).map(|ids| paragraph("  Idle: ", &ids)).unwrap_or_default()
}

/// One line of a diagnosis.
pub struct Group {
    /// Says whether the processes are at fault.
    pub lead: &'static str,
    pub text: String,
}

/// The groups of the job's diagnosis, each with its place in the code.
pub fn groups(job: &Job) -> Vec<Group> {
    let Some(diagnosis) = job.verdict.as_ref().and_then(|it| it.diagnosis.as_ref()) else {
        return Vec::new();
    };
    let groups = diagnosis.groups.iter().map(|group| {
        let place =
            group.place.as_ref().map(|place| format!(", in {}", decode_place(place))).unwrap_or_default();
        let text = format!("{} {}{place}", names(&group.ranks, &group.pids), group.description);
        Group { lead: if group.culprit { "At fault:" } else { "Seen:" }, text }
    });
    let omitted = Some(diagnosis.omitted_processes).filter(|&count| count > 0);
    groups
        .chain(omitted.map(|count| Group { lead: "Seen:", text: format!("{count} more in smaller groups") }))
        .collect()
}

/// The idle GPUs, unless the verdict says that all are idle.
pub fn idle_devices(job: &Job) -> Option<String> {
    let verdict = job.verdict.as_ref().filter(|verdict| verdict.kind() != VerdictKind::Idle)?;
    Some(verdict.idle_device_ids.join(", ")).filter(|ids| !ids.is_empty())
}

/// How much a verdict calls for attention.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Severity {
    Bad,
    Poor,
    Neutral,
    Good,
}

pub fn severity(job: &Job) -> Severity {
    match job.verdict.as_ref().map(|verdict| verdict.kind()).unwrap_or_default() {
        VerdictKind::Stalled | VerdictKind::Idle | VerdictKind::Failed => Severity::Bad,
        VerdictKind::Unspecified | VerdictKind::Unknown | VerdictKind::Active | VerdictKind::Suspended => {
            Severity::Neutral
        }
        VerdictKind::Computing => Severity::Good,
        _ => Severity::Poor,
    }
}
