//! Verdicts and their evidence.

use std::time::Duration;

use gputally_model::process_facts::CpuUse;
use gputally_model::report::JobVerdict;
use gputally_model::verdict::{
    Activity, Coverage, DeathCause, DeviceUse, Evidence, FirstDeath, Group, Hosts, Kind, PowerDraw, Presence,
    Shares, StallEvidence, Thresholds, Wait,
};
use gputally_model::{DeviceId, ProcessName};
use gputally_proto::v1 as pb;

use super::convert::{Wire, enums, messages};
use super::diagnosis::diagnosis;
use super::scalar::{decode_fraction, decode_seconds, timestamp};

enums! {
    Presence => pb::Presence { Running; Suspended, Absent };
    DeathCause => pb::DeathCause { Unclear; Failure, Cancellation, Launcher, Tie };
}

messages! {
    Evidence => pb::VerdictEvidence {
        time, window: window_seconds, reach, pause, processes, first_death, presence, has_ended: ended,
        hosts, devices, missing
    } except thresholds;
    Coverage => pb::Reach { nodes, total_nodes, silent_nodes, ranks, total_ranks, communicates, unconfirmed_devices };
    Hosts => pb::VerdictHosts { time, mpi, straggler, sampled: sampled_seconds, busy: busy_seconds, cpu };
    CpuUse => pb::VerdictCpu { covered: covered_seconds, running: running_seconds, queued: queued_seconds };
    FirstDeath => pb::FirstDeath { process, status: exit, at: time, cause, last_call };
    PowerDraw => pb::PowerDraw { utilization, watts, limit_watts };
    ProcessName => pb::ProcessName { rank, pid };
}

pub(super) fn verdict(JobVerdict { verdict, since, .. }: &JobVerdict) -> pb::Verdict {
    pb::Verdict {
        kind: kind(verdict.kind).into(),
        reason: verdict.reason.clone(),
        since: Some(timestamp(*since)),
        advice: verdict.advice.clone(),
        loss: verdict.loss,
        culprits: verdict.culprits.encode(),
        idle_device_ids: verdict.idle_devices.iter().map(ToString::to_string).collect(),
        evidence: None,
        diagnosis: verdict.diagnosis.as_ref().map(diagnosis),
    }
}

/// A verdict with its evidence and thresholds.
pub fn with_evidence(judgement: &JobVerdict) -> pb::Verdict {
    let Thresholds { stall_after, idle_after, idle_below, computing_from } = judgement.thresholds;
    let thresholds = Some(pb::VerdictThresholds {
        stall_after_seconds: stall_after.as_secs_f64(),
        idle_after_seconds: idle_after.as_secs_f64(),
        idle_below,
        computing_from,
    });
    let evidence = pb::VerdictEvidence { thresholds, ..judgement.evidence.encode() };
    pb::Verdict { evidence: Some(evidence), ..verdict(judgement) }
}

/// The evidence and thresholds that [`with_evidence`] encoded.
pub fn decode_evidence(evidence: &pb::VerdictEvidence) -> (Evidence, Thresholds) {
    (Evidence::decode(evidence), decode_thresholds(evidence.thresholds.unwrap_or_default()))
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

impl Wire<Option<pb::ProcessGroup>> for Group {
    fn encode(&self) -> Option<pb::ProcessGroup> {
        (self.count > 0).then(|| pb::ProcessGroup { count: self.count, named: self.named.encode() })
    }

    fn decode(group: &Option<pb::ProcessGroup>) -> Self {
        let pb::ProcessGroup { count, named } = group.clone().unwrap_or_default();
        Self { count, ..named.iter().take(count as usize).map(ProcessName::decode).collect() }
    }
}

impl Wire<Option<pb::Pause>> for StallEvidence {
    fn encode(&self) -> Option<pb::Pause> {
        let (wait, call) = match &self.wait {
            None => (pb::WaitKind::Unspecified, ""),
            Some(Wait::In(call)) => (pb::WaitKind::InCall, call.as_str()),
            Some(Wait::Polling) => (pb::WaitKind::Polling, ""),
            Some(Wait::InFlight) => (pb::WaitKind::InFlight, ""),
        };
        let activity = match self.activity {
            None => pb::ActivityKind::Unspecified,
            Some((Activity::Computing, _)) => pb::ActivityKind::Computing,
            Some((Activity::Io, _)) => pb::ActivityKind::Io,
            Some((Activity::Kernel, _)) => pb::ActivityKind::Kernel,
        };
        Some(pb::Pause {
            quiet_seconds: self.quiet_for.encode(),
            waited_seconds: self.waited_for.encode(),
            calm_seconds: self.calm_for.encode(),
            waiting: self.waiting.encode(),
            wait: wait.into(),
            call: call.into(),
            active: self.active.encode(),
            activity: activity.into(),
            activity_seconds: self.activity.map_or(0.0, |(_, length)| length.encode()),
            resting: self.resting.encode(),
            draw: self.draw.encode(),
            blind: self.blind.encode(),
            spin_is_hang: self.spin_is_hang,
        })
    }

    fn decode(pause: &Option<pb::Pause>) -> Self {
        let Some(pause) = pause else { return Self::default() };
        let activity = match pause.activity() {
            pb::ActivityKind::Unspecified => None,
            pb::ActivityKind::Computing => Some(Activity::Computing),
            pb::ActivityKind::Io => Some(Activity::Io),
            pb::ActivityKind::Kernel => Some(Activity::Kernel),
        };
        Self {
            quiet_for: decode_seconds(pause.quiet_seconds),
            waited_for: decode_seconds(pause.waited_seconds),
            calm_for: decode_seconds(pause.calm_seconds),
            waiting: Wire::decode(&pause.waiting),
            wait: match pause.wait() {
                pb::WaitKind::Unspecified => None,
                pb::WaitKind::InCall => Some(Wait::In(pause.call.clone())),
                pb::WaitKind::Polling => Some(Wait::Polling),
                pb::WaitKind::InFlight => Some(Wait::InFlight),
            },
            active: Wire::decode(&pause.active),
            activity: activity.map(|activity| (activity, decode_seconds(pause.activity_seconds))),
            resting: Wire::decode(&pause.resting),
            draw: Wire::decode(&pause.draw),
            blind: Wire::decode(&pause.blind),
            spin_is_hang: pause.spin_is_hang,
        }
    }
}

impl Wire<pb::VerdictDevice> for DeviceUse {
    fn encode(&self) -> pb::VerdictDevice {
        pb::VerdictDevice {
            device_id: self.id.to_string(),
            held: self.held,
            user: self.user.encode(),
            kernel_share: self.shares.map(|shares| shares.kernel),
            collective_share: self.shares.map(|shares| shares.collective),
            copy_share: self.shares.map(|shares| shares.copy),
            sampled_utilization: self.sampled,
            idle_seconds: self.idle_for.encode(),
            sampled_shares: self.is_sampled,
            late_share: self.late,
            xid: self.xid,
        }
    }

    fn decode(device: &pb::VerdictDevice) -> Self {
        Self {
            id: DeviceId::new(device.device_id.as_str()),
            held: device.held,
            user: Wire::decode(&device.user),
            shares: device.kernel_share.map(|kernel| Shares {
                kernel: decode_fraction(kernel),
                collective: device.collective_share.map_or(0.0, decode_fraction),
                copy: device.copy_share.map_or(0.0, decode_fraction),
            }),
            is_sampled: device.sampled_shares,
            late: device.late_share.map(decode_fraction),
            xid: device.xid,
            sampled: device.sampled_utilization.map(decode_fraction),
            idle_for: decode_seconds(device.idle_seconds),
        }
    }
}
