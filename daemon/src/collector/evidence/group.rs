//! The verdict on a pod whose job has other pods on this node.

use std::collections::BTreeSet;
use std::time::Duration;

use gputally_model::report::{self, Process};
use gputally_model::verdict::{DeathCause, Evidence, Kind, Thresholds, Verdict};

use super::input::Subject;

/// A job can go on for this long after it has lost a rank.
const AFTERMATH: Duration = Duration::from_secs(10);

/// What the evidence of all those pods shows, where that is more than the pod's `own` verdict.
pub(super) fn joint_verdict(
    job: &Subject,
    evidence: &Evidence,
    own: &Verdict,
    thresholds: &Thresholds,
) -> Option<Verdict> {
    let is_settled = matches!(own.kind, Kind::Stalled | Kind::Failed | Kind::Suspended | Kind::Idle);
    let goes_on = evidence.processes.is_empty() && own.idle_devices.is_empty();
    if job.peers.is_empty() || !evidence.reach.may_lack_ranks() || is_settled || goes_on {
        return None;
    }
    let launched = job.members().map(|(_, view)| view.started).min();
    let last_progress = evidence.time?.checked_sub(evidence.pause.quiet_for.checked_add(AFTERMATH)?);
    let (mut joint, mut seen) = (evidence.clone(), ranks(job.listed.values().map(|it| &**it)));
    for peer in job.peers.iter().rev() {
        let mut other = peer.verdict.evidence.clone();
        // A pod that has all of its own ranks, or another number of them, is another launch.
        if !other.reach.may_lack_ranks() || other.reach.total_ranks != evidence.reach.total_ranks {
            continue;
        }
        let (its_ranks, end) = (ranks(peer.processes.iter().map(|it| &**it)), last_end(peer));
        match end {
            // The job has replaced that pod, or has gone on without it.
            Some(_) if !its_ranks.is_disjoint(&seen) || end < launched.max(last_progress) => continue,
            Some(_) if other.has_ended && !evidence.has_ended => other.mark_gone(),
            None if !its_ranks.is_disjoint(&seen) => return None,
            _ => {}
        }
        seen.extend(its_ranks);
        // Pods may share a GPU.
        other
            .devices
            .retain(|it| !joint.devices.iter().any(|own| own.id == it.id && own.idle_for <= it.idle_for));
        joint.devices.retain(|own| other.devices.iter().all(|it| it.id != own.id));
        joint.merge_pod(other);
    }
    let verdict = Verdict::of(&joint, thresholds);
    let says_more = match verdict.kind {
        Kind::Failed if job.view.was_signalled == Some(true) => false,
        Kind::Failed => joint.first_death.is_some_and(|death| death.cause != DeathCause::Unclear),
        kind => matches!(kind, Kind::Stalled | Kind::Waiting | Kind::Idle),
    };
    (says_more && joint.reach.nodes > 1)
        .then(|| Verdict { idle_devices: own.idle_devices.clone(), ..verdict })
}

fn ranks<'a>(processes: impl Iterator<Item = &'a Process>) -> BTreeSet<u32> {
    processes.filter_map(|process| process.rank).collect()
}

/// When the last of a pod's ranks ended, if all have.
fn last_end(pod: &report::Job) -> Option<std::time::SystemTime> {
    let ends = pod.processes.iter().filter(|it| it.rank.is_some()).map(|it| Some(it.ended?.0));
    ends.collect::<Option<Vec<_>>>().and_then(|ends| ends.into_iter().max()).or(pod.ended)
}
