//! Joins the nodes' evidence, and judges it as a daemon would.

use std::time::SystemTime;

use gputally_model::DeviceId;
use gputally_model::report::{JobVerdict, pod};
use gputally_model::verdict::{Evidence, Shares, Thresholds, Verdict};
use gputally_proto::v1 as pb;

use super::figures;
use super::part::Part;
use crate::wire;

/// `None` if no node gave evidence. A node that gave none counts as silent.
pub fn merge(parts: &[Part], silent: usize, ended: bool) -> Option<pb::Verdict> {
    let given =
        parts.iter().filter_map(|(node, job)| Some((node, job, job.verdict.as_ref()?.evidence.as_ref()?)));
    let given: Vec<_> = given.collect();
    let are_pods = parts.iter().all(|(_, job)| job.labels.contains_key(pod::POD));
    let measured = given.iter().filter(|(_, job, _)| job.host.is_some());
    let longest = measured.map(|(.., own)| own.window_seconds).fold(0.0, f64::max);
    let each = given.iter().map(|&(node, job, own)| {
        let (mut evidence, thresholds) = wire::decode_evidence(own);
        name_node(&mut evidence, node);
        // A released daemon did not say that a node had no process to judge by.
        let had_none = own.time.is_none() && job.host.is_none();
        if had_none || !ended && job.state() == pb::JobState::Ended {
            evidence.mark_gone();
        }
        // The other runs of a sweep go on without one that has failed.
        let is_other_running = || parts.iter().any(|(_, it)| it.id != job.id && it.running_process_count > 0);
        if are_pods
            && evidence.first_death.is_some()
            && !evidence.reach.may_lack_ranks()
            && is_other_running()
        {
            evidence.first_death = None;
        }
        // A final verdict covers the whole job, in which a node that finished early was idle for the rest.
        if ended && figures::saw_all_work(job) && own.window_seconds < longest {
            let shares = evidence.devices.iter_mut().filter_map(|device| device.shares.as_mut());
            for share in shares.flat_map(|Shares { kernel, collective, copy }| [kernel, collective, copy]) {
                *share *= wire::decode_fraction(own.window_seconds / longest);
            }
        }
        (evidence, thresholds)
    });
    let (mut evidence, thresholds) = each.reduce(|(mut all, one), (next, other)| {
        if are_pods {
            all.merge_pod(next)
        } else {
            all.merge(next)
        }
        (all, most_lenient(one, other))
    })?;
    evidence.reach.silent_nodes = (silent + parts.len() - given.len()).try_into().unwrap_or(u32::MAX);
    let (verdict, since) = (Verdict::of(&evidence, &thresholds), SystemTime::UNIX_EPOCH);
    let mut merged = wire::verdict_with_evidence(&JobVerdict { verdict, since, evidence, thresholds });
    // No node has followed the merged verdict through time.
    merged.since = None;
    Some(merged)
}

/// Adds the node's name to whatever a merged verdict may quote.
fn name_node(evidence: &mut Evidence, node: &str) {
    for device in &mut evidence.devices {
        device.id = DeviceId::new(format!("{node}/{}", device.id));
    }
    for clause in evidence.missing.iter_mut().chain(&mut evidence.pause.blind) {
        *clause = format!("on {node}, {clause}");
    }
}

/// Where nodes are configured differently, the job gets the benefit.
fn most_lenient(one: Thresholds, other: Thresholds) -> Thresholds {
    Thresholds {
        stall_after: one.stall_after.max(other.stall_after),
        idle_after: one.idle_after.max(other.idle_after),
        idle_below: one.idle_below.min(other.idle_below),
        computing_from: one.computing_from.min(other.computing_from),
    }
}
