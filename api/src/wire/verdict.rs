//! Verdicts. Their evidence is taken apart field by field, so that none can be left out of the API.

use gputally_model::report::JobVerdict;
use gputally_model::verdict::{
    Activity, Coverage, DeviceUse, Evidence, Group, Hosts, Kind, PowerDraw, ProcessName, StallEvidence,
    Thresholds, Wait,
};
use gputally_proto::v1 as pb;

use super::{accounting, timestamp};

pub(super) fn verdict(JobVerdict { verdict, since, .. }: &JobVerdict) -> pb::Verdict {
    pb::Verdict {
        kind: kind(verdict.kind).into(),
        reason: verdict.reason.clone(),
        since: Some(timestamp(*since)),
        advice: verdict.advice.clone(),
        loss: verdict.loss,
        culprits: verdict.culprits.iter().copied().map(name).collect(),
        idle_device_ids: verdict.idle_devices.iter().map(ToString::to_string).collect(),
        evidence: None,
    }
}

/// A verdict with all that it rests on.
pub fn with_evidence(judgement: &JobVerdict) -> pb::Verdict {
    let Evidence { window, reach, pause: paused, hosts, devices, missing } = &judgement.evidence;
    let Coverage { nodes, total_nodes, silent_nodes, ranks, total_ranks, communicates, unconfirmed_devices } =
        *reach;
    let Hosts { time, mpi, straggler, sampled, busy } = hosts;
    let Thresholds { stall_after, idle_after, idle_below, computing_from } = judgement.thresholds;
    let evidence = pb::VerdictEvidence {
        window_seconds: window.as_secs_f64(),
        reach: Some(pb::Reach {
            nodes,
            total_nodes,
            silent_nodes,
            ranks,
            total_ranks,
            communicates,
            unconfirmed_devices,
        }),
        pause: Some(pause(paused)),
        hosts: Some(pb::VerdictHosts {
            time: Some(accounting::host(time)),
            mpi: accounting::mpi(mpi),
            straggler: straggler.map(name),
            sampled_seconds: sampled.as_secs_f64(),
            busy_seconds: busy.as_secs_f64(),
        }),
        devices: devices.iter().map(device).collect(),
        missing: missing.clone().unwrap_or_default(),
        thresholds: Some(pb::VerdictThresholds {
            stall_after_seconds: stall_after.as_secs_f64(),
            idle_after_seconds: idle_after.as_secs_f64(),
            idle_below,
            computing_from,
        }),
    };
    pb::Verdict { evidence: Some(evidence), ..verdict(judgement) }
}

/// A verdict's kind.
pub fn kind(kind: Kind) -> pb::VerdictKind {
    match kind {
        Kind::Unknown => pb::VerdictKind::Unknown,
        Kind::Stalled => pb::VerdictKind::Stalled,
        Kind::Waiting => pb::VerdictKind::Waiting,
        Kind::Idle => pb::VerdictKind::Idle,
        Kind::Active => pb::VerdictKind::Active,
        Kind::Computing => pb::VerdictKind::Computing,
        Kind::Imbalanced => pb::VerdictKind::Imbalanced,
        Kind::CommunicationBound => pb::VerdictKind::CommunicationBound,
        Kind::TransferBound => pb::VerdictKind::TransferBound,
        Kind::HostBound => pb::VerdictKind::HostBound,
        Kind::Underused => pb::VerdictKind::Underused,
    }
}

fn name(ProcessName { rank, pid }: ProcessName) -> pb::ProcessName {
    pb::ProcessName { pid, rank }
}

fn group(Group { count, named }: &Group) -> Option<pb::ProcessGroup> {
    (*count > 0).then(|| pb::ProcessGroup { count: *count, named: named.iter().copied().map(name).collect() })
}

fn pause(pause: &StallEvidence) -> pb::Pause {
    let StallEvidence {
        quiet_for,
        waited_for,
        calm_for,
        waiting,
        wait,
        active,
        activity,
        resting,
        draw,
        blind,
    } = pause;
    let (wait, call) = match wait {
        None => (pb::WaitKind::Unspecified, ""),
        Some(Wait::In(call)) => (pb::WaitKind::InCall, call.as_str()),
        Some(Wait::Polling) => (pb::WaitKind::Polling, ""),
        Some(Wait::InFlight) => (pb::WaitKind::InFlight, ""),
    };
    let activity_kind = activity.map_or(pb::ActivityKind::Unspecified, |(activity, _)| match activity {
        Activity::Computing => pb::ActivityKind::Computing,
        Activity::Io => pb::ActivityKind::Io,
        Activity::Kernel => pb::ActivityKind::Kernel,
    });
    pb::Pause {
        quiet_seconds: quiet_for.as_secs_f64(),
        waited_seconds: waited_for.as_secs_f64(),
        calm_seconds: calm_for.as_secs_f64(),
        waiting: group(waiting),
        wait: wait.into(),
        call: call.into(),
        active: group(active),
        activity: activity_kind.into(),
        activity_seconds: activity.map_or(0.0, |(_, length)| length.as_secs_f64()),
        resting: group(resting),
        draw: draw.map(|PowerDraw { utilization, watts, limit_watts }| pb::PowerDraw {
            utilization,
            watts,
            limit_watts,
        }),
        blind: blind.clone().unwrap_or_default(),
    }
}

fn device(DeviceUse { id, held, user, shares, sampled, idle_for }: &DeviceUse) -> pb::VerdictDevice {
    pb::VerdictDevice {
        device_id: id.to_string(),
        held: *held,
        user: user.map(name),
        kernel_share: shares.map(|shares| shares.kernel),
        collective_share: shares.map(|shares| shares.collective),
        copy_share: shares.map(|shares| shares.copy),
        sampled_utilization: *sampled,
        idle_seconds: idle_for.as_secs_f64(),
    }
}
