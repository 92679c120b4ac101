//! The running jobs' series. No label names a process, so their number does not grow with a job's processes.

use std::collections::HashMap;
use std::time::Duration;

use gputally_api::fields::{self, Efficiency, job_device, names, shares};
use gputally_api::wire;
use gputally_model::report::{Job, JobVerdict, pod};
use gputally_model::verdict::NodePart;
use gputally_proto::v1 as pb;

use super::page::{Page, Subject, flag, word};
use crate::snapshot::Snapshot;

/// Series are bounded, since any user can start jobs, and can name devices that only a runtime knows.
const MAX_JOBS: usize = 256;
const MAX_UNLISTED_DEVICES: usize = 8;
const MAX_COMMAND_CHARS: usize = 64;
/// Ratios are given for a recent window, since the sums behind them can be revised downwards.
const RECENT: Duration = Duration::from_secs(60);

pub fn write(page: &mut Page, snapshot: &Snapshot) {
    let mut node = page.node();
    let running = by_precedence(snapshot);
    node.put_each("gputally_jobs", "verdict", "Running jobs.", |kind| {
        running.iter().filter(|job| wire::verdict_kind(job.verdict.verdict.kind) == kind).count() as f64
    });
    let left_out = running.len().saturating_sub(MAX_JOBS) as f64;
    node.put("gputally_jobs_left_out", "Running jobs beyond the limit, which have no series.", left_out);

    for job in running.into_iter().take(MAX_JOBS) {
        let mut whole = wire::job(&snapshot.node.hostname, job, None);
        // Whoever scrapes sees every user's jobs, so the arguments that were read from a process stay out.
        whole.command = gputally_model::secrets::mask(&job.command);
        let recent = wire::job(&snapshot.node.hostname, job, Some(RECENT));
        let of_pod = names::POD_LABELS.into_iter().filter_map(|name| Some((name, job.labels.get(name)?)));
        let mut series = node.with_all(of_pod.chain([("job_id", &whole.id)]));
        summary(&mut series, &whole);
        match job.labels.contains_key(pod::GROUP) {
            true => stall_part(&mut series, &job.verdict, true),
            // The rules join nodes on this label, so a job that is no pod is a group of its own.
            false => stall_part(&mut series.with(pod::GROUP, &whole.id), &job.verdict, false),
        }
        series.with("span", "job").put_fields(Efficiency::ALL, &whole);
        series.with("span", "minute").put_fields(Efficiency::ALL, &recent);
        series.put_fields(shares::HOST, &job.timeline.window(RECENT, true).sums.host.shares());

        let mut unlisted = 0;
        for (index, (own, totals)) in job.devices.iter().zip(&whole.devices).enumerate() {
            let id = &own.device.id;
            let is_listed = snapshot.inventory.gpu(id).is_some();
            unlisted += usize::from(!is_listed);
            if is_listed || unlisted <= MAX_UNLISTED_DEVICES {
                let mut series = series.with("device", id.as_str());
                let (held, idle) = (flag(job.holds(id)), job.verdict.verdict.idle_devices.contains(id));
                series.put("gputally_job_device_held", "1 if the job holds the device now.", held);
                let help = "1 if the job is known to have left the device idle for verdicts.idle_after.";
                series.put("gputally_job_device_idle", help, idle.then_some(1.0));
                for group in [job_device::TIME, job_device::DATA, job_device::COPY_DETAILS] {
                    series.put_fields(group, totals);
                }
                if let Some(recent) = recent.devices.get(index) {
                    series.put_fields(job_device::BUSY, recent);
                }
            }
        }
    }
}

/// The running jobs: first those with reserved GPUs, then those with any GPU. Within each class users take
/// turns, oldest job first, so that one user's jobs cannot crowd out another's.
fn by_precedence(snapshot: &Snapshot) -> Vec<&Job> {
    let mut turns = HashMap::<_, usize>::new();
    let running = snapshot.jobs.iter().filter(|job| job.ended.is_none()).map(|job| {
        let has_reserved = job.allocation.as_ref().is_some_and(|allocation| !allocation.reserved.is_empty());
        let class = (!has_reserved, job.devices.is_empty());
        let turn = turns.entry((class, job.uid)).or_default();
        *turn += 1;
        ((class, *turn), &**job)
    });
    let mut ranked: Vec<_> = running.collect();
    ranked.sort_by_key(|(rank, _)| *rank);
    ranked.into_iter().map(|(_, job)| job).collect()
}

/// The series that describe the job as a whole.
fn summary(series: &mut Subject, job: &pb::Job) {
    let command: String = job.command.chars().take(MAX_COMMAND_CHARS).collect();
    series
        .with_all([("uid", job.uid.to_string()), ("command", command)])
        .with_all(names::metric_labels(job))
        .put("gputally_job_info", "The job's owner, command and labels.", 1.0);
    if let Some(verdict) = &job.verdict {
        series.with("verdict", word(verdict.kind())).put("gputally_job_verdict", "The job's verdict.", 1.0);
        if let Some(diagnosis) = &verdict.diagnosis {
            let help = "What holds up a job that makes no progress.";
            series.with("diagnosis", word(diagnosis.kind())).put("gputally_job_diagnosis", help, 1.0);
        }
    }
    for group in [fields::job::OVERVIEW, fields::job::TOTALS, fields::job::DROPPED] {
        series.put_fields(group, job);
    }
}

/// The series from which the alert rules tell that a job of several nodes is stalled.
fn stall_part(series: &mut Subject, JobVerdict { evidence, thresholds, .. }: &JobVerdict, is_pod: bool) {
    let part = NodePart::of(evidence, is_pod);
    let Some(part) = part.filter(|it| it.blocked_for.is_none_or(|time| time >= thresholds.stall_after))
    else {
        return;
    };
    let help = "For how long the job has made no progress here, with no process at work or unknown.";
    series.put("gputally_job_blocked_seconds", help, part.blocked_for.map(|time| time.as_secs_f64()));
    let help = "The node's verdicts.stall_after.";
    series.put("gputally_job_blocked_threshold_seconds", help, thresholds.stall_after.as_secs_f64());
    series.put(
        "gputally_job_blocked_waiters",
        "The processes here that wait for other ranks.",
        part.waiters as f64,
    );
    for (name, tally) in &part.tallies {
        let mut series = series.with("of", name);
        series.put(
            "gputally_job_blocked_seen",
            "The nodes, ranks or members that are here.",
            tally.seen as f64,
        );
        let expected = tally.expected.map(|count| count as f64);
        series.put("gputally_job_blocked_expected", "What those must add up to over all nodes.", expected);
    }
    for needed in part.awaited {
        let (wait, number) = (needed.wait.to_string(), needed.number.to_string());
        let labels = [("wait", wait), ("channel", needed.channel), ("number", number), ("call", needed.call)];
        let help = "The number in its channel of an operation that a wait needs.";
        series.with_all(labels).put("gputally_job_blocked_awaited", help, needed.number as f64);
    }
    for (channel, count) in part.posted {
        let help = "The fewest operations that a rank here has posted in a channel.";
        series.with("channel", channel).put("gputally_job_blocked_posted", help, count as f64);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_total_with_a_metric_and_every_label_has_a_series() {
        let mut json = serde_json::json!({"labels": {"app.io/name": "a\"\n\x1b", "uid": "0"}, "uid": 7});
        json["totals"]["dropped"]["unmatchedRegionEnds"] = 3.into();
        json["verdict"]["diagnosis"]["kind"] = "DIAGNOSIS_KIND_DEVICES_SPIN".into();
        let mut expected = vec![
            r#"gputally_job_diagnosis{diagnosis="devices_spin"} 1"#.to_owned(),
            r#"gputally_job_info{uid="7",label_app_io_name="a\"\\n\\u{1b}",label_uid="0"} 1"#.to_owned(),
            r#"gputally_job_dropped_total{what="unmatched_region_ends"} 3"#.to_owned(),
        ];
        for (field, number) in fields::job::TOTALS.iter().zip(41_u32..) {
            *field.path.split('/').skip(1).fold(&mut json, |json, key| &mut json[key]) = number.into();
            expected.extend(field.metric.map(|fields::Metric { name, label, .. }| match label {
                Some((label, value)) => format!("{name}{{{label}=\"{value}\"}} {number}"),
                None => format!("{name} {number}"),
            }));
        }
        let mut page = Page::default();
        summary(&mut page.node(), &serde_json::from_value(json).unwrap());
        let text = page.into_text();
        for series in expected {
            assert!(text.lines().any(|line| line.trim_end_matches(".0") == series), "{series} in {text}");
        }
    }
}
