//! Puts the verdicts that a pod's owner must know of on the pod, as Kubernetes Events.
//!
//! A pod that is deleted often exits with an error, so the API server is first asked about each failure.

use std::collections::HashMap;
use std::io;
use std::time::{Duration, Instant, SystemTime};

use gputally_api::text::spelled_out;
use gputally_model::report::{Job, JobVerdict, pod};
use gputally_model::verdict::{DiagnosisKind, Kind};
use serde_json::{Value, json};
use tracing::warn;

use crate::commands::Command;
use crate::handles::Handles;

const CHECK_EVERY: Duration = Duration::from_millis(250);
const RETRY_AFTER: Duration = Duration::from_secs(10);
/// A verdict that comes and goes is told at most this often.
const REPEAT_AFTER: Duration = Duration::from_secs(60);
/// The API server refuses a longer message in its newer form of Events.
const MAX_MESSAGE_BYTES: usize = 1024;

/// Runs until the collector stops, if the daemon has a service account.
pub fn post_pod_events(handles: Handles) -> io::Result<()> {
    let Some(api) = handles.api_server.clone() else { return Ok(()) };
    let post = move || {
        // For each job and reason: the start of the verdict that was told last, and when that was.
        let mut told = HashMap::<(u64, &str), (SystemTime, Instant)>::new();
        // For each job: the latest failure that was asked about, and whether a deletion caused it.
        let mut asked = HashMap::<u64, (SystemTime, bool)>::new();
        while handles.alive.has_changed().is_ok() {
            let (snapshot, mut pause) = (handles.snapshot(), CHECK_EVERY);
            told.retain(|(record, _), _| snapshot.jobs.iter().any(|job| job.record == *record));
            asked.retain(|record, _| snapshot.jobs.iter().any(|job| job.record == *record));
            for (job, time) in snapshot.jobs.iter().filter_map(|job| Some((job, failure_time(job)?))) {
                let is_new =
                    asked.get(&job.record).is_none_or(|&(last, was_deleted)| !was_deleted && last != time);
                if let Some((namespace, name, uid)) = names(job).filter(|_| is_new) {
                    let was_deleted = api.was_deleted(namespace, name, uid, time).unwrap_or_else(|error| {
                        warn!("cannot tell whether {namespace}/{name} has failed or was deleted: {error:#}");
                        false
                    });
                    asked.insert(job.record, (time, was_deleted));
                    if was_deleted {
                        handles.commands.send(Command::CancelPod(job.record));
                    }
                }
            }
            let kept = snapshot.jobs.iter().filter(|job| !asked.get(&job.record).is_some_and(|it| it.1));
            for (job, reason) in kept.filter_map(|job| Some((job, reason(&job.verdict)?))) {
                let is_new =
                    |(since, at): &(_, Instant)| *since != job.verdict.since && at.elapsed() >= REPEAT_AFTER;
                let Some((namespace, event)) = event(job, reason, &snapshot.node.hostname)
                    .filter(|_| told.get(&(job.record, reason)).is_none_or(is_new))
                else {
                    continue;
                };
                if api.create_event(namespace, &event) {
                    told.insert((job.record, reason), (job.verdict.since, Instant::now()));
                } else {
                    pause = RETRY_AFTER;
                }
            }
            drop(snapshot);
            std::thread::sleep(pause);
        }
    };
    std::thread::Builder::new().name("pod-events".into()).spawn(post).map(drop)
}

/// When a process of the job ended abnormally, or else when the job was found to have lost a peer.
fn failure_time(job: &Job) -> Option<SystemTime> {
    let JobVerdict { verdict, evidence, since, .. } = &*job.verdict;
    evidence.first_death.as_ref().map(|death| death.at).or((verdict.kind == Kind::Failed).then_some(*since))
}

/// A pod's namespace, name and UID.
fn names(job: &Job) -> Option<(&str, &str, &str)> {
    let uid = job.id.as_str().strip_prefix("k8s:")?.split('.').next()?;
    Some((job.labels.get(pod::NAMESPACE)?, job.labels.get(pod::POD)?, uid))
}

fn reason(JobVerdict { verdict, evidence, thresholds, .. }: &JobVerdict) -> Option<&'static str> {
    // No node can prove these stalls, and the job's owner would otherwise hear nothing.
    let may_be_stalled = || {
        let is_unproven = |kind| match kind {
            DiagnosisKind::Incomplete => evidence.reach.may_lack_ranks(),
            kind => kind == DiagnosisKind::DevicesSpin,
        };
        evidence.pause.stuck_for() >= 2 * thresholds.stall_after
            && verdict.diagnosis.as_ref().is_some_and(|it| is_unproven(it.kind))
    };
    match verdict.kind {
        Kind::Stalled => Some("JobStalled"),
        Kind::Idle => Some("JobIdle"),
        Kind::Failed => Some("JobFailed"),
        Kind::Waiting if may_be_stalled() => Some("JobWaiting"),
        _ => None,
    }
}

/// The Event, and its namespace. Its name is the same after a restart of the daemon, so it is made only once.
fn event<'a>(job: &'a Job, reason: &str, node: &str) -> Option<(&'a str, Value)> {
    let (namespace, name, uid) = names(job)?;
    let JobVerdict { verdict, since, .. } = &*job.verdict;
    let seconds = since.duration_since(SystemTime::UNIX_EPOCH).ok()?.as_secs();
    let time = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
    let text = format!("{}: {}. Try: {}.", verdict.kind, verdict.reason, verdict.advice);
    let event = json!({
        "metadata": {"name": format!("gputally.{uid}.{}.{seconds}", reason.to_lowercase())},
        "involvedObject": {"apiVersion": "v1", "kind": "Pod", "namespace": namespace, "name": name, "uid": uid},
        "type": "Warning",
        "reason": reason,
        "message": message(&text),
        "source": {"component": "gputally", "host": node},
        "firstTimestamp": time,
        "lastTimestamp": time,
        "count": 1,
    });
    Some((namespace, event))
}

/// A reason quotes the job's own names of functions and files, and `kubectl` prints it.
fn message(text: &str) -> String {
    let mut shown = String::new();
    for letter in text.chars() {
        let piece: String = spelled_out(letter).collect();
        if shown.len() + piece.len() + '…'.len_utf8() > MAX_MESSAGE_BYTES {
            return shown + "…";
        }
        shown += &piece;
    }
    shown
}

#[test]
fn a_message_is_short_and_has_no_control_characters() {
    assert_eq!(message("in \"f\x1b[2J\""), r#"in "f\u{1b}[2J""#);
    assert_eq!(message(&"é".repeat(600)).len(), 1023);
}

#[test]
fn a_pod_is_told_of_devices_that_keep_spinning_and_of_no_other_wait() {
    use gputally_model::verdict::{Diagnosis, Evidence, Verdict};
    let thresholds = crate::settings::Verdicts::default().thresholds();
    let told = |kind, times| {
        let diagnosis =
            Diagnosis { kind, groups: Vec::new(), omitted_processes: 0, culprit_ranks: Vec::new() };
        let verdict = Verdict { kind: Kind::Waiting, diagnosis: Some(diagnosis), ..Verdict::default() };
        let (mut evidence, length) = (Evidence::default(), thresholds.stall_after * times);
        (evidence.pause.quiet_for, evidence.pause.waited_for) = (length, length);
        reason(&JobVerdict { verdict, since: SystemTime::UNIX_EPOCH, evidence, thresholds })
    };
    assert_eq!(told(DiagnosisKind::DevicesSpin, 2), Some("JobWaiting"));
    assert_eq!([told(DiagnosisKind::DevicesSpin, 1), told(DiagnosisKind::BlockerWaits, 2)], [None; 2]);
}
