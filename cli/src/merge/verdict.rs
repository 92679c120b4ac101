//! Joins the nodes' evidence, and judges it as a daemon would.

use std::time::{Duration, SystemTime};

use gputally_api::wire;
use gputally_model::DeviceId;
use gputally_model::report::JobVerdict;
use gputally_model::verdict::{
    Activity, Coverage, DeviceUse, Evidence, Group, Hosts, PowerDraw, ProcessName, Shares, StallEvidence,
    Thresholds, Verdict, Wait,
};
use gputally_proto::v1 as pb;

use super::decode::{self, fraction, time};
use super::{Part, figures};

/// `None` if no node gave evidence. One that gave none counts as silent.
pub fn merge(parts: &[Part], silent: usize, ended: bool) -> Option<pb::Verdict> {
    let given =
        parts.iter().filter_map(|(node, job)| Some((node, job, job.verdict.as_ref()?.evidence.as_ref()?)));
    let given: Vec<_> = given.collect();
    let measured = given.iter().filter(|(_, job, _)| job.host.is_some());
    let longest = measured.map(|(.., own)| own.window_seconds).fold(0.0, f64::max);
    let each = given.iter().map(|&(node, job, own)| {
        // A final verdict covers the whole job, in which a node that finished early was idle for the rest.
        let is_shorter = ended && figures::is_whole(job) && own.window_seconds < longest;
        evidence(node, own, if is_shorter { own.window_seconds / longest } else { 1.0 })
    });
    let mut evidence = each.reduce(|mut all, next| {
        all.merge(&next);
        all
    })?;
    evidence.reach.silent_nodes = (silent + parts.len() - given.len()).try_into().unwrap_or(u32::MAX);
    let thresholds =
        given.iter().map(|(.., own)| thresholds(own.thresholds.unwrap_or_default())).reduce(gentlest)?;
    let verdict = Verdict::of(&evidence, &thresholds);
    let merged = wire::verdict_with_evidence(&JobVerdict {
        verdict,
        since: SystemTime::UNIX_EPOCH,
        evidence,
        thresholds,
    });
    // No node has followed the merged verdict through time.
    Some(pb::Verdict { since: None, ..merged })
}

fn thresholds(given: pb::VerdictThresholds) -> Thresholds {
    let patience = |seconds| Some(time(seconds)).filter(|time| !time.is_zero()).unwrap_or(Duration::MAX);
    Thresholds {
        stall_after: patience(given.stall_after_seconds),
        idle_after: patience(given.idle_after_seconds),
        idle_below: fraction(given.idle_below),
        computing_from: fraction(given.computing_from),
    }
}

/// Where nodes are set differently, the job gets the benefit.
fn gentlest(one: Thresholds, other: Thresholds) -> Thresholds {
    Thresholds {
        stall_after: one.stall_after.max(other.stall_after),
        idle_after: one.idle_after.max(other.idle_after),
        idle_below: one.idle_below.min(other.idle_below),
        computing_from: one.computing_from.min(other.computing_from),
    }
}

fn evidence(node: &str, given: &pb::VerdictEvidence, scale: f64) -> Evidence {
    let pb::Reach { nodes, total_nodes, silent_nodes, ranks, total_ranks, communicates, unconfirmed_devices } =
        given.reach.unwrap_or_default();
    let hosts = given.hosts.unwrap_or_default();
    let device = |device: &pb::VerdictDevice| DeviceUse {
        id: DeviceId::new(format!("{node}/{}", device.device_id)),
        held: device.held,
        user: device.user.map(who),
        shares: device.kernel_share.map(|kernel| Shares {
            kernel: fraction(kernel * scale),
            collective: fraction(device.collective_share() * scale),
            copy: fraction(device.copy_share() * scale),
        }),
        sampled: device.sampled_utilization.map(fraction),
        idle_for: time(device.idle_seconds),
    };
    Evidence {
        window: time(given.window_seconds),
        reach: Coverage {
            nodes,
            total_nodes,
            silent_nodes,
            ranks,
            total_ranks,
            communicates,
            unconfirmed_devices,
        },
        pause: pause(node, given.pause.clone().unwrap_or_default()),
        hosts: Hosts {
            time: hosts.time.as_ref().map(decode::host).unwrap_or_default(),
            mpi: decode::mpi(hosts.mpi),
            straggler: hosts.straggler.map(who),
            sampled: time(hosts.sampled_seconds),
            busy: time(hosts.busy_seconds),
        },
        devices: given.devices.iter().map(device).collect(),
        missing: on(node, &given.missing),
    }
}

fn pause(node: &str, given: pb::Pause) -> StallEvidence {
    let wait = match given.wait() {
        pb::WaitKind::Unspecified => None,
        pb::WaitKind::InCall => Some(Wait::In(given.call.clone())),
        pb::WaitKind::Polling => Some(Wait::Polling),
        pb::WaitKind::InFlight => Some(Wait::InFlight),
    };
    let activity = match given.activity() {
        pb::ActivityKind::Unspecified => None,
        pb::ActivityKind::Computing => Some(Activity::Computing),
        pb::ActivityKind::Io => Some(Activity::Io),
        pb::ActivityKind::Kernel => Some(Activity::Kernel),
    };
    StallEvidence {
        quiet_for: time(given.quiet_seconds),
        waited_for: time(given.waited_seconds),
        calm_for: time(given.calm_seconds),
        waiting: group(given.waiting),
        wait,
        active: group(given.active),
        activity: activity.map(|activity| (activity, time(given.activity_seconds))),
        resting: group(given.resting),
        draw: given.draw.map(|it| PowerDraw {
            utilization: it.utilization,
            watts: it.watts,
            limit_watts: it.limit_watts,
        }),
        blind: on(node, &given.blind),
    }
}

fn on(node: &str, clause: &str) -> Option<String> {
    (!clause.is_empty()).then(|| format!("on {node}, {clause}"))
}

fn group(given: Option<pb::ProcessGroup>) -> Group {
    let given = given.unwrap_or_default();
    Group { count: given.count, ..given.named.into_iter().take(given.count as usize).map(who).collect() }
}

fn who(name: pb::ProcessName) -> ProcessName {
    ProcessName { rank: name.rank, pid: name.pid }
}
