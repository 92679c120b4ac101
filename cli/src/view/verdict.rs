//! A job's verdict.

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
    if !verdict.advice.is_empty() {
        text += &paragraph("  Try: ", &format!("{}.", verdict.advice));
    }
    text + &idle_devices(job).map(|ids| paragraph("  Idle: ", &ids)).unwrap_or_default()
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
        VerdictKind::Stalled | VerdictKind::Idle => Severity::Bad,
        VerdictKind::Unspecified | VerdictKind::Unknown | VerdictKind::Active => Severity::Neutral,
        VerdictKind::Computing => Severity::Good,
        _ => Severity::Poor,
    }
}
