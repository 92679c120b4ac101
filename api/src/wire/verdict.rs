//! Verdicts. Their evidence is taken apart field by field, so that none can be left out of the API.

use std::time::Duration;

use gputally_model::process_facts::CpuUse;
use gputally_model::report::JobVerdict;
use gputally_model::verdict::{
    Activity, Coverage, DeathCause, DeviceUse, Evidence, FirstDeath, Group, Hosts, Kind, PowerDraw, Presence,
    Shares, StallEvidence, Thresholds, Wait,
};
use gputally_model::{DeviceId, ProcessName};
use gputally_proto::v1 as pb;

use super::diagnosis::diagnosis;
use super::process::{decode_exit_status, exit_status};
use super::scalar::{
    decode_fraction, decode_seconds, decode_timestamp, same_fields, same_variants, timestamp,
};
use super::{accounting, process_evidence};

same_variants! { presence, decode_presence: Presence => pb::Presence, Running => Unspecified; Suspended Absent }
same_variants! { cause, decode_cause: DeathCause => pb::DeathCause, Unclear => Unspecified; Failure Cancellation Launcher Tie }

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
        diagnosis: verdict.diagnosis.as_ref().map(diagnosis),
    }
}

/// A verdict with its evidence and thresholds.
pub fn with_evidence(judgement: &JobVerdict) -> pb::Verdict {
    let Evidence {
        time: gathered,
        window,
        reach,
        pause: paused,
        processes,
        first_death,
        presence: present,
        has_ended,
        hosts,
        devices,
        missing,
    } = &judgement.evidence;
    let Hosts { time, mpi, straggler, sampled, busy, cpu } = hosts;
    let Thresholds { stall_after, idle_after, idle_below, computing_from } = judgement.thresholds;
    let evidence = pb::VerdictEvidence {
        time: gathered.map(timestamp),
        processes: processes.iter().map(process_evidence::process).collect(),
        first_death: first_death.as_ref().map(death),
        presence: presence(*present).into(),
        ended: *has_ended,
        window_seconds: window.as_secs_f64(),
        reach: Some(same_fields! { *reach, Coverage => pb::Reach:
            nodes total_nodes silent_nodes ranks total_ranks communicates unconfirmed_devices
        }),
        pause: Some(pause(paused)),
        hosts: Some(pb::VerdictHosts {
            time: Some(accounting::host(time)),
            mpi: accounting::mpi(mpi),
            straggler: straggler.map(name),
            sampled_seconds: sampled.as_secs_f64(),
            busy_seconds: busy.as_secs_f64(),
            cpu: cpu.map(|CpuUse { covered, running, queued }| pb::VerdictCpu {
                covered_seconds: covered.as_secs_f64(),
                running_seconds: running.as_secs_f64(),
                queued_seconds: queued.as_secs_f64(),
            }),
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

/// The evidence and thresholds that [`with_evidence`] encoded.
pub fn decode_evidence(evidence: &pb::VerdictEvidence) -> (Evidence, Thresholds) {
    let pb::VerdictEvidence {
        window_seconds,
        reach,
        pause,
        hosts,
        devices,
        missing,
        thresholds,
        time: gathered,
        processes,
        first_death,
        presence: _,
        ended,
    } = evidence;
    let pb::VerdictHosts { time, mpi, straggler, sampled_seconds, busy_seconds, cpu } =
        hosts.unwrap_or_default();
    let evidence = Evidence {
        time: gathered.map(decode_timestamp),
        processes: processes.iter().map(process_evidence::decode_process).collect(),
        first_death: first_death.as_ref().map(decode_death),
        presence: decode_presence(evidence.presence()),
        has_ended: *ended,
        window: decode_seconds(*window_seconds),
        reach: same_fields! { reach.unwrap_or_default(), pb::Reach => Coverage:
            nodes total_nodes silent_nodes ranks total_ranks communicates unconfirmed_devices
        },
        pause: decode_pause(pause.clone().unwrap_or_default()),
        hosts: Hosts {
            time: time.as_ref().map(accounting::decode_host).unwrap_or_default(),
            mpi: accounting::decode_mpi(mpi),
            straggler: straggler.map(decode_name),
            sampled: decode_seconds(sampled_seconds),
            busy: decode_seconds(busy_seconds),
            cpu: cpu.map(|pb::VerdictCpu { covered_seconds, running_seconds, queued_seconds }| {
                let [covered, running, queued] =
                    [covered_seconds, running_seconds, queued_seconds].map(decode_seconds);
                CpuUse { covered, running, queued }
            }),
        },
        devices: devices.iter().map(decode_device).collect(),
        missing: (!missing.is_empty()).then(|| missing.clone()),
    };
    (evidence, decode_thresholds(thresholds.unwrap_or_default()))
}

/// A time limit that a file leaves out is never reached.
fn decode_thresholds(thresholds: pb::VerdictThresholds) -> Thresholds {
    let pb::VerdictThresholds { stall_after_seconds, idle_after_seconds, idle_below, computing_from } =
        thresholds;
    let limit =
        |seconds| Some(decode_seconds(seconds)).filter(|time| !time.is_zero()).unwrap_or(Duration::MAX);
    Thresholds {
        stall_after: limit(stall_after_seconds),
        idle_after: limit(idle_after_seconds),
        idle_below: decode_fraction(idle_below),
        computing_from: decode_fraction(computing_from),
    }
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
        Kind::Failed => pb::VerdictKind::Failed,
        Kind::Suspended => pb::VerdictKind::Suspended,
        Kind::CpuStarved => pb::VerdictKind::CpuStarved,
    }
}

pub(super) fn name(ProcessName { rank, pid }: ProcessName) -> pb::ProcessName {
    pb::ProcessName { pid, rank }
}

pub(super) fn decode_name(pb::ProcessName { pid, rank }: pb::ProcessName) -> ProcessName {
    ProcessName { rank, pid }
}

fn death(death: &FirstDeath) -> pb::FirstDeath {
    let FirstDeath { process, status, at, cause: why, ref last_call } = *death;
    pb::FirstDeath {
        process: Some(name(process)),
        exit: status.map(exit_status),
        time: Some(timestamp(at)),
        cause: cause(why).into(),
        last_call: last_call.as_deref().unwrap_or_default().into(),
    }
}

fn decode_death(death: &pb::FirstDeath) -> FirstDeath {
    let pb::FirstDeath { process, exit, time, cause: _, last_call } = death;
    FirstDeath {
        process: decode_name(process.unwrap_or_default()),
        status: exit.as_ref().and_then(decode_exit_status),
        at: decode_timestamp(time.unwrap_or_default()),
        cause: decode_cause(death.cause()),
        last_call: (!last_call.is_empty()).then(|| last_call.as_str().into()),
    }
}

fn group(Group { count, named }: &Group) -> Option<pb::ProcessGroup> {
    (*count > 0).then(|| pb::ProcessGroup { count: *count, named: named.iter().copied().map(name).collect() })
}

fn decode_group(group: Option<pb::ProcessGroup>) -> Group {
    let pb::ProcessGroup { count, named } = group.unwrap_or_default();
    Group { count, ..named.into_iter().take(count as usize).map(decode_name).collect() }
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
        draw: draw.map(|it| same_fields! { it, PowerDraw => pb::PowerDraw: utilization watts limit_watts }),
        blind: blind.clone().unwrap_or_default(),
    }
}

fn decode_pause(pause: pb::Pause) -> StallEvidence {
    let (wait, activity) = (pause.wait(), pause.activity());
    let pb::Pause {
        quiet_seconds,
        waited_seconds,
        calm_seconds,
        waiting,
        wait: _,
        call,
        active,
        activity: _,
        activity_seconds,
        resting,
        draw,
        blind,
    } = pause;
    let activity = match activity {
        pb::ActivityKind::Unspecified => None,
        pb::ActivityKind::Computing => Some(Activity::Computing),
        pb::ActivityKind::Io => Some(Activity::Io),
        pb::ActivityKind::Kernel => Some(Activity::Kernel),
    };
    StallEvidence {
        quiet_for: decode_seconds(quiet_seconds),
        waited_for: decode_seconds(waited_seconds),
        calm_for: decode_seconds(calm_seconds),
        waiting: decode_group(waiting),
        wait: match wait {
            pb::WaitKind::Unspecified => None,
            pb::WaitKind::InCall => Some(Wait::In(call)),
            pb::WaitKind::Polling => Some(Wait::Polling),
            pb::WaitKind::InFlight => Some(Wait::InFlight),
        },
        active: decode_group(active),
        activity: activity.map(|activity| (activity, decode_seconds(activity_seconds))),
        resting: decode_group(resting),
        draw: draw.map(|it| same_fields! { it, pb::PowerDraw => PowerDraw: utilization watts limit_watts }),
        blind: (!blind.is_empty()).then_some(blind),
    }
}

fn device(device: &DeviceUse) -> pb::VerdictDevice {
    let DeviceUse { id, held, user, shares, is_sampled, late, xid, sampled, idle_for } = device;
    pb::VerdictDevice {
        device_id: id.to_string(),
        held: *held,
        user: user.map(name),
        kernel_share: shares.map(|shares| shares.kernel),
        collective_share: shares.map(|shares| shares.collective),
        copy_share: shares.map(|shares| shares.copy),
        sampled_utilization: *sampled,
        idle_seconds: idle_for.as_secs_f64(),
        sampled_shares: *is_sampled,
        late_share: *late,
        xid: *xid,
    }
}

fn decode_device(device: &pb::VerdictDevice) -> DeviceUse {
    let pb::VerdictDevice {
        ref device_id,
        held,
        user,
        kernel_share,
        collective_share,
        copy_share,
        sampled_utilization,
        idle_seconds,
        sampled_shares,
        late_share,
        xid,
    } = *device;
    DeviceUse {
        id: DeviceId::new(device_id.as_str()),
        held,
        user: user.map(decode_name),
        shares: kernel_share.map(|kernel| Shares {
            kernel: decode_fraction(kernel),
            collective: collective_share.map_or(0.0, decode_fraction),
            copy: copy_share.map_or(0.0, decode_fraction),
        }),
        is_sampled: sampled_shares,
        late: late_share.map(decode_fraction),
        xid,
        sampled: sampled_utilization.map(decode_fraction),
        idle_for: decode_seconds(idle_seconds),
    }
}
