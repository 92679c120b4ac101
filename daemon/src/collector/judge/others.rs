//! Whether the job's processes that use no runtime compute, as one that feeds the ranks through a pipe may.

use std::collections::{BTreeMap, HashSet};
use std::time::Duration;

use gputally_model::verdict::{Activity, ProcessName, StallEvidence};
use gputally_model::{Additive, Nanos};
use serde::{Deserialize, Serialize};

use super::input::{Subject, Tick};
use super::look::FEWEST_JIFFIES;
use crate::os::tasks::{KnownPids, ProcessTree, jiffy};
use crate::os::{Pid, ProcessInfo, ProcessKey, Stat, batch};

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Others {
    looked: Nanos,
    /// Each one's start time, and its CPU time with that of the children that it has waited for.
    cpu: Option<BTreeMap<Pid, (u64, Duration)>>,
    /// The one that last computed most, and the first and last sight of any computing.
    active: Option<(Pid, Nanos, Nanos)>,
}

impl Others {
    /// A measured process has ended. Its CPU time goes to its launcher, which must not seem to compute.
    pub fn note_end(&mut self, now: Nanos) {
        (self.looked, self.cpu) = (now, None);
    }

    /// Compares them with the look before, if that is due.
    pub fn look(&mut self, job: &Subject, known: &KnownPids, tick: &Tick) {
        let (before, elapsed) = (self.looked, tick.now.since(self.looked));
        if elapsed < tick.look_period() {
            return;
        }
        let earlier =
            self.cpu.iter().flatten().map(|(&pid, &(start_time, _))| ProcessKey { pid, start_time });
        let listed: HashSet<_> = job.lifecycle.members.iter().copied().chain(earlier).collect();
        let (below_root, known) = (descendants(job, known), KnownPids::clone(known));
        let present = batch(move || {
            let listed = listed.iter().map(|life| (life.pid, Some(life.start_time)));
            let all = listed
                .chain(below_root.iter().map(|&pid| (pid, None)))
                .filter(|(pid, _)| !known.contains(pid));
            let read = |(pid, start_time): (Pid, Option<u64>)| {
                Some((pid, account(pid).filter(|it| start_time.is_none_or(|time| time == it.0))?))
            };
            all.filter_map(read).collect::<BTreeMap<_, _>>()
        });

        if let Some(earlier) = &self.cpu {
            let used = present.iter().map(|(&pid, &(start_time, cpu))| {
                let earlier = earlier.get(&pid).filter(|it| it.0 == start_time);
                (earlier.map_or(cpu, |it| cpu.minus(it.1)), pid)
            });
            let total = used.clone().fold(Duration::ZERO, |sum, (cpu, _)| sum.plus(cpu));
            let least = elapsed.min(tick.look_period() * 2).mul_f64(tick.settings.active_cpu);
            if let Some((_, pid)) = used.max().filter(|_| total >= least.max(jiffy() * FEWEST_JIFFIES)) {
                self.active = Some((pid, self.recent(tick).map_or(before, |(_, first, _)| first), tick.now));
            }
        }
        (self.looked, self.cpu) = (tick.now, Some(present));
    }

    /// Names one that is active, unless a measured process is. That one's children are among these too.
    pub fn amend(&self, pause: &mut StallEvidence, tick: &Tick) {
        let Some((pid, first, last)) = self.recent(tick) else { return };
        pause.calm_for = pause.calm_for.min(tick.now.since(last));
        if pause.active.count == 0 {
            pause.active = std::iter::once(ProcessName { rank: None, pid: pid.0 }).collect();
            pause.activity = Some((Activity::Computing, last.since(first)));
        }
    }

    fn recent(&self, tick: &Tick) -> Option<(Pid, Nanos, Nanos)> {
        self.active
            .filter(|&(_, _, last)| last == self.looked || tick.now.since(last) < tick.settings.stall_after)
    }
}

fn account(pid: Pid) -> Option<(u64, Duration)> {
    Stat::of(pid).map(|stat| (stat.start_time, stat.cpu.plus(stat.children_cpu)))
}

/// The process that the job is known by, if there is one, and all below it but the measured ones' families.
fn descendants(job: &Subject, known: &KnownPids) -> Vec<Pid> {
    let root = job
        .lifecycle
        .root()
        .and_then(|root| ProcessInfo::of(root.pid).filter(|it| ProcessKey::of(it) == root));
    let family = root.and_then(|root| ProcessTree::read(&root, known).ok());
    family.into_iter().flat_map(|family| family.members).map(Pid).collect()
}
