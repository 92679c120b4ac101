//! A job's last progress, and what its processes have done since.

use std::collections::BTreeMap;
use std::time::Duration;

use gputally_model::report::Gap;
use gputally_model::verdict::{PowerDraw, StallEvidence};
use gputally_model::{Nanos, ProcessNumber};
use serde::{Deserialize, Serialize};

use super::input::{Subject, Tick, who};
use super::member::{Member, Rest, Sight};
use super::others::Others;
use crate::os::cpu_time;

/// The CPU time after which a tick looks at no more of a job's processes.
const SLICE: Duration = Duration::from_millis(20);
/// Looks then rest for this many times as long as they took.
const REST: u32 = 200;

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Progress {
    /// The latest moment at which the job made progress, or may have.
    pub latest: Nanos,
    members: BTreeMap<ProcessNumber, Member>,
    /// What `latest` was when the members' rests began.
    rests_from: Nanos,
    next_looks: Nanos,
    #[serde(default)]
    others: Others,
}

impl Progress {
    /// Whether it has read the process.
    pub fn knows(&self, serial: ProcessNumber) -> bool {
        self.members.contains_key(&serial)
    }

    /// A job with `peers` elsewhere is looked at even if nothing waits here, since they may be waiting for it.
    pub fn update(&mut self, job: &Subject, peers: bool, tick: &Tick) -> StallEvidence {
        self.forget_ended(job, tick.now);
        if job.members().any(|(process, _)| process.is_missed()) {
            return StallEvidence::default();
        }
        let mut may_wait = peers;
        for (process, view) in job.members() {
            let member = self.members.entry(process.serial()).or_default();
            self.latest = self.latest.max(member.progress(process, view, tick));
            may_wait = may_wait || member.may_wait(process, view, tick.now);
        }
        if self.members.is_empty() {
            return StallEvidence::default();
        }
        let quiet_for = tick.now.since(self.latest);
        // A date that is converted from ticks again can move a little, so only a later period starts anew.
        if !may_wait || self.latest.since(self.rests_from) > tick.look_period() {
            self.members.values_mut().for_each(|member| member.rest = Rest::default());
            (self.rests_from, self.others) = (self.latest, Others::default());
        }
        if !may_wait || quiet_for < tick.look_period() {
            return StallEvidence { quiet_for, ..StallEvidence::default() };
        }
        self.look(job, tick);
        let mut pause = StallEvidence { quiet_for, ..self.describe(job, tick) };
        self.others.amend(&mut pause, tick);
        pause
    }

    /// The death of an active process does not make the time before it calm.
    fn forget_ended(&mut self, job: &Subject, now: Nanos) {
        let ended = self.members.iter().filter(|(serial, _)| !job.running.contains_key(serial));
        if let Some(calm) = ended.map(|(_, member)| member.rest.calm).min() {
            self.members.retain(|serial, _| job.running.contains_key(serial));
            self.members.values_mut().for_each(|member| member.rest.calm = member.rest.calm.min(calm));
            self.others.note_end(now);
        }
    }

    /// Looks at the processes that are due, those first that have waited longest.
    fn look(&mut self, job: &Subject, tick: &Tick) {
        let tried = |serial| self.members.get(&serial).map(|member| member.rest.tried).unwrap_or_default();
        let all = job.members().map(|(process, _)| (tried(process.serial()), process));
        let mut due: Vec<_> = all.filter(|(tried, _)| tick.now.since(*tried) >= tick.look_period()).collect();
        if due.is_empty() || tick.now < self.next_looks {
            return;
        }
        let began = cpu_time();
        let known = job.known_pids();
        due.sort_by_key(|(tried, _)| *tried);
        for (_, process) in due.into_iter().take_while(|_| cpu_time() - began < SLICE) {
            if let Some(member) = self.members.get_mut(&process.serial()) {
                member.look(process, &known, self.latest, tick);
            }
        }
        self.others.look(job, &known, tick);
        self.next_looks = tick.now.after((cpu_time() - began) * REST);
    }

    fn describe(&mut self, job: &Subject, tick: &Tick) -> StallEvidence {
        let sights = job.members().filter_map(|(process, view)| {
            Some((
                who(view),
                self.members.get_mut(&process.serial())?.sight(process, view, self.latest, tick),
            ))
        });
        let sights: Vec<_> = sights.collect();
        let all = || sights.iter().map(|(_, sight)| sight);
        let group =
            |is_in: fn(&Sight) -> bool| sights.iter().filter(|own| is_in(&own.1)).map(|own| own.0).collect();
        let mut blind = all().find_map(|sight| sight.blind.clone());
        if all().all(|sight| sight.suspended) {
            self.members.values_mut().for_each(|member| member.rest.suspend(tick.now));
            blind = Some("it is suspended".into());
        } else if job.view.gaps.iter().any(|gap| matches!(gap, Gap::Refused { .. })) {
            blind = Some("the segments of some of its processes were refused".into());
        }
        let mut waits = BTreeMap::<_, usize>::new();
        for (_, wait) in
            all().filter(|sight| sight.activity.is_none()).filter_map(|sight| sight.wait.as_ref())
        {
            *waits.entry(wait).or_default() += 1;
        }
        let first_wait = all().filter_map(|sight| Some(sight.wait.as_ref()?.0)).min();
        StallEvidence {
            quiet_for: Duration::ZERO,
            waited_for: first_wait.map(|since| tick.now.since(since)).unwrap_or_default(),
            calm_for: all().map(|sight| sight.calm).min().unwrap_or_default(),
            waiting: group(|sight| sight.activity.is_none() && sight.wait.is_some()),
            wait: waits.into_iter().rev().max_by_key(|(_, count)| *count).map(|(wait, _)| wait.clone()),
            active: group(|sight| sight.activity.is_some()),
            activity: all().filter_map(|sight| sight.activity).max_by_key(|(_, length)| *length),
            resting: group(|sight| sight.activity.is_none() && sight.wait.is_none()),
            draw: PowerDraw::highest(all().filter_map(|sight| sight.draw)),
            blind,
        }
    }
}
