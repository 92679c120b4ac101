//! The verdicts on a job that makes no progress.

use std::collections::HashMap;
use std::time::Duration;

use super::diagnosis::{Diagnosis, DiagnosisKind, Member, WaitGroup};
use super::nccl::Nccl;
use super::pause::{Group, NAMED};
use super::process::{Activity, ProcessEvidence, ProcessState, Spin};
use super::wait_for::WaitFor;
use super::words::{names, out_of_sight, percent, time};
use super::{Evidence, Kind, Thresholds, Verdict, torch};

/// The groups that a reason describes.
const GROUPS_IN_REASON: usize = 4;

/// A verdict on a job that makes no progress.
pub(super) struct Stall {
    pub verdict: Verdict,
    /// The evidence shows a hang, even if it has not lasted long enough to call the job stalled.
    pub is_hang: bool,
    /// Some rank had ended before.
    pub follows_death: bool,
    /// No process waits for another or for a device. The job merely sleeps.
    pub is_asleep: bool,
}

impl Stall {
    /// Whether the job is stalled, or has long looked so by devices that spin, and no death has caused that.
    pub fn looks_hung(&self, evidence: &Evidence, thresholds: &Thresholds) -> bool {
        let spins = self.verdict.diagnosis.as_ref().is_some_and(|it| it.kind == DiagnosisKind::DevicesSpin);
        (self.verdict.kind == Kind::Stalled || spins)
            && !self.follows_death
            && evidence.pause.quiet_for >= thresholds.diagnose_after()
    }
}

/// Whether the job is in a hang, or in what looks like one, that a rank's watchdog may give up on.
pub fn looks_hung(evidence: &Evidence, thresholds: &Thresholds) -> bool {
    judge(evidence, thresholds).is_some_and(|stall| stall.looks_hung(evidence, thresholds))
}

/// What holds a job up.
struct Finding {
    kind: DiagnosisKind,
    /// Whether each member is at fault.
    is_culprit: Vec<bool>,
    /// What to add to the groups' description.
    remark: Option<String>,
}

/// `None` while the job makes progress, or its lack of progress says nothing.
pub(super) fn judge(evidence: &Evidence, thresholds: &Thresholds) -> Option<Stall> {
    let quiet_for = evidence.pause.quiet_for;
    if evidence.processes.is_empty() {
        return without_processes(evidence, thresholds);
    }
    let mut analysis = WaitFor::of(&evidence.processes);
    let spin_is_hang = evidence.pause.spin_is_hang;
    let nccl = Nccl::of(&evidence.processes, spin_is_hang, &mut analysis);
    let awaits_ranks = torch::add_waits(&evidence.processes, &mut analysis)
        || nccl.has_waiters
        || evidence.processes.iter().any(|process| process.state == ProcessState::InMpi);
    let members = evidence.processes.iter().zip(&analysis.standings).enumerate();
    let pending = |index| nccl.pending.get(index).copied().flatten();
    let members = members.map(|(index, (process, &standing))| Member::new(process, standing, pending(index)));
    let members: Vec<_> = members.collect();
    let has_waiters = evidence.processes.iter().any(|process| {
        process.is_waiting()
            || process.state == ProcessState::Working(Activity::Kernel)
            || !process.waits.is_empty() && !matches!(process.state, ProcessState::Still { .. })
    });
    // While some ranks make progress, only a deadlock among others that have long been blocked means anything.
    let deadlocked = members.iter().filter(|member| member.standing.is_deadlocked);
    let blocked_for = deadlocked.map(|member| member.process.state_for).min().unwrap_or_default();
    let is_partial = quiet_for < thresholds.diagnose_after()
        && blocked_for >= thresholds.diagnose_after()
        && !members.iter().any(|member| member.standing.is_missed)
        && (analysis.unseen.is_some() || members.iter().any(|member| !member.standing.is_deadlocked));
    if quiet_for < thresholds.diagnose_after() && !is_partial && !evidence.has_ended {
        return None;
    }
    let found = (in_nccl(&members, &nccl))
        .or_else(|| deadlock(&members, &analysis))
        .or_else(|| blockers(&members, &analysis, awaits_ranks, has_waiters))?;

    use DiagnosisKind::{
        BlockerAtWork, BlockerStill, CollectiveHung, CollectiveMismatch, Deadlock, DevicesSpin, PeerGone,
    };
    let may_hang =
        matches!(found.kind, Deadlock | CollectiveMismatch | CollectiveHung | PeerGone | BlockerStill);
    let needs_proof = may_hang && nccl.rests_on_spin;
    let Finding { kind, is_culprit, remark } =
        if needs_proof && !spin_is_hang { unless_in_kernel(found) } else { found };
    let is_hang = may_hang && kind != DevicesSpin;
    let due = match kind {
        BlockerAtWork => thresholds.stall_after,
        // A job that was interrupted in a deadlock has no use for advice on its efficiency.
        _ if may_hang => Duration::ZERO,
        _ => thresholds.diagnose_after(),
    };
    if quiet_for < due {
        return None;
    }
    let doubt = || nccl.doubt.clone().or_else(|| doubt(evidence, &members, &analysis));
    let doubt = (may_hang && !is_partial).then(doubt).flatten();
    let proven_for = quiet_for.min(proven_for(evidence.processes.iter().filter(|it| !it.is_auxiliary)));
    let is_stalled = is_hang && doubt.is_none() && proven_for >= thresholds.stall_after;

    // A process that has ended matters only if others wait for it.
    let matters = |(member, _): &(Member, bool)| !member.process.has_ended() || member.standing.is_missed;
    let shown: Vec<_> = members.iter().copied().zip(is_culprit).filter(matters).collect();
    let culprits =
        Group::from_iter(shown.iter().filter(|it| it.1).map(|(member, _)| member.process.name)).named;
    let diagnosis = Diagnosis::new(kind, &shown);
    let setting = "a spin counts as a hang because verdicts.spin_is_hang is set";
    let remarks = nccl.remark.iter().cloned().chain(remark).chain(draw(evidence)).chain(xids(evidence));
    let remarks = remarks.chain((needs_proof && spin_is_hang).then(|| setting.into()));
    let remarks = remarks.chain(doubt.map(|doubt| format!("but {doubt}")));
    let lead = match is_partial {
        true => format!("other ranks go on, but some have been blocked for {}", time(blocked_for)),
        false => format!("nothing has completed for {}", time(quiet_for)),
    };
    let reason =
        format!("{lead}: {}", clauses(&diagnosis, shown.len()).chain(remarks).collect::<Vec<_>>().join("; "));
    let verdict = Verdict::new(if is_stalled { Kind::Stalled } else { Kind::Waiting }, reason, advice(kind));
    let verdict = Verdict { culprits, diagnosis: Some(diagnosis), ..verdict };
    let follows_death = members.iter().any(|member| member.process.has_ended());
    Some(Stall { verdict, is_hang, follows_death, is_asleep: !may_hang && !has_waiters })
}

/// A saved report may say that processes waited, and not for what.
fn without_processes(evidence: &Evidence, thresholds: &Thresholds) -> Option<Stall> {
    let pause = &evidence.pause;
    (pause.stuck_for() >= thresholds.stall_after).then(|| {
        let (length, count) = (time(pause.quiet_for), pause.waiting.count);
        let reason = format!(
            "nothing has completed for {length} while {count} processes wait, but nothing says for what"
        );
        let verdict = Verdict::new(Kind::Waiting, reason, advice(DiagnosisKind::Incomplete));
        Stall { verdict, is_hang: false, follows_death: false, is_asleep: false }
    })
}

fn in_nccl(members: &[Member], nccl: &Nccl) -> Option<Finding> {
    let (kind, is_culprit) = match &nccl.mismatched {
        Some(mismatched) => (DiagnosisKind::CollectiveMismatch, mismatched.clone()),
        None => nccl.is_hung.then(|| (DiagnosisKind::CollectiveHung, vec![false; members.len()]))?,
    };
    Some(Finding { kind, is_culprit, remark: None })
}

/// A hang that rests on nothing but devices that spin. The driver shows some kernels in the same way.
fn unless_in_kernel(Finding { kind, is_culprit, .. }: Finding) -> Finding {
    let hang = if kind == DiagnosisKind::Deadlock { "a deadlock" } else { "a hang" };
    let remark =
        format!("this is {hang}, unless a GPU is in a long kernel that needs no memory and little power");
    Finding { kind: DiagnosisKind::DevicesSpin, is_culprit, remark: Some(remark) }
}

fn deadlock(members: &[Member], analysis: &WaitFor) -> Option<Finding> {
    let mut sizes = HashMap::<_, usize>::new();
    let is_finalized = |member: &Member| member.process.mpi.as_ref().is_some_and(|mpi| mpi.finalized);
    let is_dead = |member: &Member| member.standing.is_missed && !is_finalized(member);
    let is_involved = |member: &Member| member.standing.is_deadlocked || member.standing.is_missed;
    for member in members.iter().filter(|it| is_involved(it)) {
        *sizes.entry(member.call()).or_default() += 1;
    }
    let most = *sizes.values().max()?;
    let mut largest = sizes.iter().filter(|(_, size)| **size == most).map(|(call, _)| call);
    let largest = largest.next().filter(|_| largest.next().is_none() && sizes.len() > 1);
    let any_dead = members.iter().any(is_dead);
    let is_culprit = members.iter().map(|member| match any_dead {
        true => is_dead(member),
        false => is_involved(member) && Some(&member.call()) != largest,
    });
    let (kind, remark) = if analysis.has_mismatch {
        (DiagnosisKind::CollectiveMismatch, "these collectives do not match")
    } else if members.iter().any(|member| member.standing.is_missed) {
        (DiagnosisKind::PeerGone, "what they wait for can no longer come")
    } else {
        (DiagnosisKind::Deadlock, "this is a deadlock")
    };
    Some(Finding { kind, is_culprit: is_culprit.collect(), remark: Some(remark.into()) })
}

/// The first rule that holds for some blocker decides.
fn blockers(
    members: &[Member],
    analysis: &WaitFor,
    awaits_ranks: bool,
    has_waiters: bool,
) -> Option<Finding> {
    use ProcessState::{Blocked, InNccl, InTorch, OnDevice, Still, Stopped};
    // Where nothing says for whom the job waits, it may wait for any process.
    let is_blocker = |member: &Member| {
        !member.process.is_auxiliary
            && (member.standing.is_blocker || !awaits_ranks || analysis.has_unknown_wait)
    };
    let finding = |kind, holds: &dyn Fn(&Member) -> bool| {
        let is_culprit: Vec<_> = members.iter().map(|member| is_blocker(member) && holds(member)).collect();
        is_culprit.contains(&true).then_some(Finding { kind, is_culprit, remark: None })
    };
    let blameless = |kind, remark| Some(Finding { kind, is_culprit: vec![false; members.len()], remark });
    if let Some(found) = finding(DiagnosisKind::BlockerAtWork, &|member| member.process.is_working()) {
        return has_waiters.then_some(found);
    }
    let doubt = members.iter().filter(|member| is_blocker(member)).find_map(|member| member.process.doubt());
    if doubt.is_some() && !has_waiters {
        return None;
    }
    let any_at_work = members.iter().any(|member| member.process.is_working());
    // A device that spins is more likely held up by another blocker than by a kernel of its own.
    let all_spin =
        members.iter().filter(|it| is_blocker(it)).all(|it| it.process.state == InNccl(Spin::Spins));
    let waits_outside = |member: &Member| match member.process.state {
        InNccl(Spin::Spins) => all_spin || !awaits_ranks,
        Blocked(_) | Stopped | OnDevice | InNccl(_) | InTorch => true,
        // With nobody waiting for it, a process whose threads wake on timers may be doing its job.
        Still { has_timers, .. } => !awaits_ranks && member.wait.is_none() && (has_timers || any_at_work),
        _ => false,
    };
    if let Some(found) = finding(DiagnosisKind::BlockerWaits, &waits_outside) {
        let remark = analysis.missing.clone().filter(|_| analysis.has_unknown_wait);
        return match analysis.missing.clone() {
            _ if awaits_ranks => Some(Finding { remark, ..found }),
            missing @ Some(_) => blameless(DiagnosisKind::Incomplete, missing),
            None => blameless(found.kind, None),
        };
    }
    if let Some(missing) = doubt.or_else(|| analysis.missing.clone()) {
        return blameless(DiagnosisKind::Incomplete, Some(missing));
    }
    if analysis.has_match {
        let remark = "both sides are posted, so data may be moving";
        return blameless(DiagnosisKind::Matched, Some(remark.into()));
    }
    finding(DiagnosisKind::BlockerStill, &|member| matches!(member.process.state, Still { .. }))
}

/// Why a job with a hang in it may still be getting work done.
fn doubt(evidence: &Evidence, members: &[Member], analysis: &WaitFor) -> Option<String> {
    let others = || members.iter().filter(|it| !it.standing.is_deadlocked && !it.process.is_auxiliary);
    let is_busy =
        |member: &&Member| member.process.is_working() || member.process.state == ProcessState::OnDevice;
    let waits_on = others().find(|member| member.process.state == ProcessState::InMpi);
    (others().find(is_busy).map(|member| format!("{} is at work", member.process.name)))
        .or_else(|| others().find_map(|member| member.process.doubt()))
        .or_else(|| analysis.missing.clone().filter(|_| waits_on.is_some()))
        .or_else(|| {
            let mover = waits_on.filter(|_| analysis.has_match)?;
            Some(format!("{} may be moving data", mover.process.name))
        })
        .or_else(|| evidence.reach.may_lack_ranks().then(|| out_of_sight(&evidence.reach)))
        .or_else(|| analysis.unseen.clone())
}

/// For how long every process has been seen as it is now, or at least at rest if no rank depends on it.
pub(super) fn proven_for<'a>(processes: impl Iterator<Item = &'a ProcessEvidence>) -> Duration {
    let each = processes.map(|process| match process.state {
        ProcessState::Ended(_) => Duration::MAX,
        ProcessState::InMpi
        | ProcessState::InTorch
        | ProcessState::InNccl(Spin::Spins)
        | ProcessState::Still { .. } => process.state_for,
        _ => process.rested_for,
    });
    each.min().unwrap_or_default()
}

fn clauses(diagnosis: &Diagnosis, processes: usize) -> impl Iterator<Item = String> {
    let shown = &diagnosis.groups[..diagnosis.groups.len().min(GROUPS_IN_REASON)];
    let clause = |group: &WaitGroup| {
        let place = group.place.as_ref().map(|place| format!(" ({})", place.short())).unwrap_or_default();
        format!("{} {}{place}", names(&group.ranks, &group.pids), group.description)
    };
    let rest = processes - shown.iter().map(|group| group.ranks.len() + group.pids.len()).sum::<usize>();
    shown.iter().map(clause).chain((rest > 0).then(|| format!("the diagnosis has {rest} more")))
}

fn draw(evidence: &Evidence) -> Option<String> {
    let draw = evidence.pause.draw?;
    let busy = draw.utilization.map(|share| format!("{} busy ", percent(share))).unwrap_or_default();
    Some(format!("the device is {busy}at {:.0} W of {:.0} W", draw.watts, draw.limit_watts))
}

fn xids(evidence: &Evidence) -> impl Iterator<Item = String> {
    let each = evidence.devices.iter().filter_map(|it| Some(format!("{} has had XID {}", it.id, it.xid?)));
    each.take(NAMED)
}

fn advice(kind: DiagnosisKind) -> &'static str {
    match kind {
        DiagnosisKind::Deadlock => {
            "end the job, and see why the ranks at fault took another path, peer or tag"
        }
        DiagnosisKind::CollectiveMismatch => {
            "end the job, and make all ranks call a communicator's collectives in the same order"
        }
        DiagnosisKind::CollectiveHung => "end the job, and have the network and the GPUs checked",
        DiagnosisKind::DevicesSpin => {
            "if the job has no such kernel, end it, and check any rank at fault, the order of its NCCL calls, the network and the GPUs"
        }
        DiagnosisKind::PeerGone => "end the job, and see why that rank left early",
        DiagnosisKind::BlockerStill => "see the stacks of the processes at fault, then end the job",
        DiagnosisKind::BlockerAtWork => {
            "let it run; if no step should take this long, see what it is working on"
        }
        DiagnosisKind::BlockerWaits => {
            "let it run if that wait is expected; otherwise see what should end it"
        }
        DiagnosisKind::Matched => "let it run; if no transfer should take this long, check the network",
        DiagnosisKind::Incomplete => "look at the job before ending it: it may be stalled, or at work unseen",
    }
}
