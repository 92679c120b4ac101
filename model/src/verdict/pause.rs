//! The verdicts on a job that makes no progress.

use super::words::{names, number, out_of_sight, percent, time, verb};
use super::{Activity, Evidence, Kind, StallEvidence, Thresholds, Verdict, Wait};

pub(super) fn judge(evidence: &Evidence, thresholds: &Thresholds) -> Option<Verdict> {
    let Evidence { pause, reach, .. } = evidence;
    if pause.stuck_for() < thresholds.stall_after {
        return None;
    }
    if pause.active.count > 0 {
        return Some(behind_active(pause));
    }
    let seen =
        format!("nothing has completed for {}{}{}", time(pause.quiet_for), waiters(pause), draw(pause));
    if reach.may_lack_ranks() {
        let reason = format!("{seen}, but {}", out_of_sight(reach));
        let advice = "ask the job's other nodes: it is stalled only if no rank is active on any";
        return Some(Verdict::new(Kind::Waiting, reason, advice));
    }
    let brief = || match pause.calm_for.as_millis() {
        0..100 => "its processes have not yet been seen at rest".to_owned(),
        _ => format!("its processes have been seen at rest for only {}", time(pause.calm_for)),
    };
    if let Some(doubt) = pause.blind.clone().or_else(|| (pause.calm_for < thresholds.stall_after).then(brief))
    {
        let advice = "look at the job before ending it: it may be stalled, or at work unseen";
        return Some(Verdict::new(Kind::Unknown, format!("{seen}, but {doubt}"), advice));
    }
    let resting = &pause.resting;
    let (reason, advice) = if resting.count > 0 {
        let does = verb(resting, "neither waits nor works", "neither wait nor work");
        (
            format!("{seen}, and {} {does}", names(resting)),
            "take a stack trace of what is not waiting, to see what holds it up, then end the job",
        )
    } else {
        (
            format!("{seen}, and nothing computes or does I/O"),
            "take a stack trace of each process and look for calls that do not match, then end the job",
        )
    };
    Some(Verdict { culprits: resting.named.clone(), ..Verdict::new(Kind::Stalled, reason, advice) })
}

fn behind_active(pause: &StallEvidence) -> Verdict {
    let (activity, length) = pause.activity.unwrap_or((Activity::Computing, pause.quiet_for));
    let (done, power, advice) = match activity {
        Activity::Computing => (
            "computed",
            String::new(),
            "let it run; if no step should take this long, see what is being computed",
        ),
        Activity::Io => (
            "done I/O",
            String::new(),
            "let it run; if this is a checkpoint, write it in parallel or in the background",
        ),
        Activity::Kernel => (
            "run a kernel",
            draw(pause),
            "let it run; if no kernel should take this long, see whether it loops",
        ),
    };
    let (who, has) = (names(&pause.active), verb(&pause.active, "has", "have"));
    let reason = format!("{who} {has} {done} for {}{power}{}", time(length), waiters(pause));
    Verdict { culprits: pause.active.named.clone(), ..Verdict::new(Kind::Waiting, reason, advice) }
}

fn waiters(StallEvidence { waiting, wait, .. }: &StallEvidence) -> String {
    let how = match wait {
        _ if waiting.count == 0 => return String::new(),
        Some(Wait::In(call)) => format!("{} in {call}", verb(waiting, "waits", "wait")),
        Some(Wait::Polling) => format!("{} in vain", verb(waiting, "polls", "poll")),
        Some(Wait::InFlight) => format!("{} device work in flight", verb(waiting, "has", "have")),
        None => verb(waiting, "waits", "wait").into(),
    };
    format!(" while {} {how}", number(waiting))
}

fn draw(pause: &StallEvidence) -> String {
    pause.draw.map_or_else(String::new, |draw| {
        let busy = draw.utilization.map(|share| format!("{} busy ", percent(share))).unwrap_or_default();
        format!(" (device {busy}at {:.0} W of {:.0} W)", draw.watts, draw.limit_watts)
    })
}
