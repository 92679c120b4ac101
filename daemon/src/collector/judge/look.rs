//! Whether a process computed or did I/O between two looks at it.
//!
//! MPI and the GPU runtimes spin while they wait, so CPU time tells only thread by thread.

use std::collections::BTreeMap;
use std::time::Duration;

use gputally_model::verdict::Activity;
use gputally_model::{Additive, Nanos};
use serde::{Deserialize, Serialize};

use super::pulse::{may_spin, open_state, polls};
use crate::os::tasks::{KnownPids, ProcessTree, STUCK, ThreadState, Unreadable, jiffy, switches};
use crate::os::{ProcessInfo, Scale, monotonic};
use crate::segments::Segment;
use crate::settings::Verdicts;

/// The CPU time that a loop of polls may take for each, outside the call.
const FOR_A_POLL: Duration = Duration::from_micros(2);
/// The CPU time that it may take for each sleep or yield.
const FOR_A_SWITCH: Duration = Duration::from_micros(50);
/// The bytes a second that are more than a log or a heartbeat.
const ACTIVE_IO: f64 = 1024.0;
/// Fewer jiffies than this may be rounding.
pub(super) const FEWEST_JIFFIES: u32 = 3;

/// A measured thread, as its slot has it.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
struct Stance {
    /// The start of the call that it is in, if it may spin there.
    spinning_since: Option<u64>,
    polls: u64,
    in_polls: Duration,
    /// Its sleeps, and its other departures from the CPU.
    switches: [u64; 2],
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub(super) struct Look {
    pub at: Nanos,
    family: ProcessTree,
    /// By the kernel's thread ID.
    stances: BTreeMap<u32, Stance>,
    bytes: BTreeMap<u32, u64>,
    pub suspended: bool,
}

/// What happened between two looks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Finding {
    Active(Activity),
    Calm,
    /// A thread wants the CPU, and has had too little of it to tell what for.
    Unclear,
}

impl Look {
    pub fn take(
        process: &ProcessInfo,
        segment: Option<(&Segment, Scale)>,
        known: &KnownPids,
    ) -> Result<Self, Unreadable> {
        let family = ProcessTree::read(process, known)?;
        let threads = family.tasks.iter().filter_map(|(&thread, task)| Some((task.inner?, thread)));
        let threads: BTreeMap<_, _> = threads.collect();
        let stances = segment.into_iter().flat_map(|(segment, scale)| {
            let threads = &threads;
            segment.slots().filter_map(move |slot| {
                let (&thread, (polls, ticks)) = (threads.get(&slot.thread)?, polls(&slot));
                let spinning = slot.current.filter(|_| open_state(&slot).is_some_and(may_spin));
                let stance = Stance {
                    spinning_since: spinning.map(|(_, since)| since.0),
                    polls,
                    in_polls: Duration::from_nanos(scale.nanos(ticks)),
                    switches: (polls > 0)
                        .then(|| switches(process.pid, thread))
                        .flatten()
                        .unwrap_or_default(),
                };
                Some((thread, stance))
            })
        });
        let (stances, bytes, suspended) = (stances.collect(), family.bytes()?, family.is_suspended());
        if process.pid.is_stuck() {
            return Err(STUCK);
        }
        Ok(Self { at: monotonic(), family, stances, bytes, suspended })
    }

    /// Rates are taken over at most `longest`, so that a long gap cannot dilute a burst of work.
    pub fn since(&self, before: &Self, longest: Duration, settings: &Verdicts) -> Finding {
        let (elapsed, least) = (self.at.since(before.at), jiffy() * FEWEST_JIFFIES);
        let (mut computed, mut explained) = (Duration::ZERO, least);
        let (mut starved, mut eager, mut on_disk) = (false, false, false);
        for (thread, task) in &self.family.tasks {
            let earlier = before.family.tasks.get(thread);
            let cpu = task.cpu.minus(earlier.map(|task| task.cpu).unwrap_or_default());
            explained = explained.plus(cpu).plus(if cpu.is_zero() { cpu } else { least });
            let stances = self.stances.get(thread).zip(before.stances.get(thread));
            if stances.is_some_and(|(now, then)| now.only_waited(then, cpu, elapsed)) {
                continue;
            }
            computed = computed.plus(cpu);
            // On a crowded node a thread that computes may get little of the CPU, but it always wants more.
            let stayed = earlier.is_none_or(|earlier| earlier.run == task.run);
            starved |= stayed && task.run == ThreadState::Runnable;
            eager |= stayed && task.run == ThreadState::Runnable && cpu >= least;
            on_disk |= stayed && task.run == ThreadState::Disk;
        }
        let of_ended = self.family.cpu[0].minus(before.family.cpu[1]).minus(explained);
        let moved = self.bytes.iter().map(|(pid, bytes)| bytes.minus(*before.bytes.get(pid).unwrap_or(&0)));
        let (moved, over) = (moved.fold(0, Additive::plus), elapsed.min(longest));
        // The freezer of cgroup v1 shows as a wait for a disk.
        if on_disk && !self.suspended || moved as f64 >= ACTIVE_IO * over.as_secs_f64().max(1.0) {
            Finding::Active(Activity::Io)
        } else if eager || computed.plus(of_ended) >= over.mul_f64(settings.active_cpu).max(least) {
            Finding::Active(Activity::Computing)
        } else if starved {
            Finding::Unclear
        } else {
            Finding::Calm
        }
    }
}

impl Stance {
    /// Whether it stayed in one wait, or spent most of its `cpu` on polling rather than between polls.
    fn only_waited(&self, before: &Self, cpu: Duration, elapsed: Duration) -> bool {
        let polls = self.polls.minus(before.polls);
        if polls == 0 {
            return self.spinning_since.is_some() && self.spinning_since == before.spinning_since;
        }
        let [sleeps, departures] = [0, 1].map(|kind| self.switches[kind].minus(before.switches[kind]));
        let times = |each: Duration, count: u64| each.as_secs_f64() * count as f64;
        let around = times(FOR_A_POLL, polls) + times(FOR_A_SWITCH, sleeps.plus(departures).min(polls));
        // A poll that yields or sleeps takes time without taking the CPU.
        let stays = sleeps.plus(departures) < polls / 10;
        let inside = if stays { self.in_polls.minus(before.in_polls).div_duration_f64(elapsed) } else { 0.0 };
        cpu >= jiffy() * FEWEST_JIFFIES && around >= cpu.as_secs_f64() * (0.5 - inside)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::os::tasks::Task;

    const SPAN: Duration = Duration::from_secs(10);
    const COMPUTING: Finding = Finding::Active(Activity::Computing);

    /// What ten seconds of one thread come to, in which it used `share` of a core.
    fn finding(
        run: ThreadState,
        share: f64,
        before: Stance,
        after: Stance,
        change: fn(&mut Look),
    ) -> Finding {
        let look = |at, cpu, stance| {
            let tasks = [(1, Task { inner: Some(1), run, cpu })].into();
            let family = ProcessTree { tasks, members: vec![1], cpu: [cpu; 2] };
            Look { at: Nanos(0).after(at), family, stances: [(1, stance)].into(), ..Look::default() }
        };
        let mut later = look(SPAN, SPAN.mul_f64(share), after);
        change(&mut later);
        later.since(&look(Duration::ZERO, Duration::ZERO, before), SPAN, &Verdicts::default())
    }

    fn polling(run: ThreadState, share: f64, polls: u64, inside: f64, switches: [u64; 2]) -> Finding {
        let after = Stance { polls, in_polls: SPAN.mul_f64(inside), switches, spinning_since: None };
        finding(run, share, Stance::default(), after, |_| {})
    }

    #[test]
    fn spinning_in_one_call_is_no_work() {
        let call = |since| Stance { spinning_since: Some(since), ..Stance::default() };
        assert_eq!(finding(ThreadState::Runnable, 1.0, call(5), call(5), |_| {}), Finding::Calm);
        assert_eq!(finding(ThreadState::Runnable, 1.0, call(5), call(6), |_| {}), COMPUTING);
    }

    #[test]
    fn polling_is_told_from_computing_between_polls() {
        assert_eq!(polling(ThreadState::Runnable, 1.0, 50_000_000, 0.3, [0, 100]), Finding::Calm);
        assert_eq!(polling(ThreadState::Runnable, 1.0, 100_000, 0.99, [0, 100]), Finding::Calm, "slow polls");
        assert_eq!(
            polling(ThreadState::Asleep, 0.1, 60_000, 0.01, [60_000, 0]),
            Finding::Calm,
            "short sleeps"
        );
        assert_eq!(polling(ThreadState::Runnable, 1.0, 100_000, 0.01, [0, 100]), COMPUTING);
        assert_eq!(polling(ThreadState::Runnable, 0.2, 2000, 0.8, [0, 2000]), COMPUTING, "polls that yield");
    }

    #[test]
    fn work_counts_however_it_shows() {
        let of = |run, share, change| finding(run, share, Stance::default(), Stance::default(), change);
        assert_eq!(of(ThreadState::Asleep, 0.01, |_| {}), Finding::Calm);
        assert_eq!(of(ThreadState::Runnable, 0.01, |_| {}), COMPUTING, "on a crowded node");
        assert_eq!(of(ThreadState::Runnable, 0.0, |_| {}), Finding::Unclear);
        assert_eq!(
            of(ThreadState::Asleep, 0.0, |look| look.family.cpu = [SPAN; 2]),
            COMPUTING,
            "threads that ended"
        );
        assert_eq!(of(ThreadState::Disk, 0.0, |_| {}), Finding::Active(Activity::Io));
        assert_eq!(
            of(ThreadState::Asleep, 0.0, |look| look.bytes = [(2, 1 << 20)].into()),
            Finding::Active(Activity::Io)
        );
        assert_eq!(
            of(ThreadState::Asleep, 0.0, |look| look.bytes = [(1, 800)].into()),
            Finding::Calm,
            "a log line"
        );
    }
}
