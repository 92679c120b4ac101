//! The scheduler's counters of a process and its descendants.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::io::ErrorKind;
use std::sync::Arc;
use std::time::Duration;

use gputally_model::Additive;
use serde::{Deserialize, Serialize};

use super::process::{Pid, ProcessKey, Stat};
use super::reader::batch;
use super::steady_clock::uptime;
use super::tasks::MAX_THREADS;

#[derive(Serialize, Deserialize)]
struct ProcessCounters {
    start_time: u64,
    /// The CPU time of the process's threads, living or ended.
    own: Duration,
    /// The CPU time of the descendants that it has waited for.
    reaped: Duration,
    /// Each living thread's nanoseconds in a run queue.
    queued: BTreeMap<u32, u64>,
}

/// One reading of a process, and of those of its descendants that are not measured themselves.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct CpuSample {
    /// When the reading began, in the unit of a process's start time.
    taken: u64,
    processes: BTreeMap<Pid, ProcessCounters>,
    /// The descendants that were left out.
    measured: BTreeSet<Pid>,
    /// The CPU time of descendants that have gone, which was counted and has not shown as reaped yet.
    #[serde(default)]
    counted_early: Duration,
    /// The CPU time of descendants that was counted before they became measured, and is yet to be taken off.
    #[serde(default)]
    counted_twice: Duration,
}

impl CpuSample {
    /// `None` if the process is gone or stuck, or the kernel keeps no run-queue times.
    pub fn read(root: ProcessKey, measured: &Arc<HashSet<Pid>>) -> Option<Self> {
        let measured = Arc::clone(measured);
        batch(move || Self::walk(root, &measured))
    }

    fn walk(root: ProcessKey, measured: &HashSet<Pid>) -> Option<Self> {
        let taken = u64::try_from(uptime().as_millis()).ok()? * procfs::ticks_per_second() / 1000;
        let mut sample = Self { taken, ..Self::default() };
        let (mut unread, mut room) = (vec![root.pid], MAX_THREADS);
        while let Some(pid) = unread.pop() {
            let mut children = Vec::new();
            match read_process(pid, &mut children, &mut room) {
                Some(counters) => _ = sample.processes.insert(pid, counters),
                None if room == 0 || pid.is_stuck() => return None,
                None => continue,
            }
            let (left_out, others): (Vec<_>, _) =
                children.into_iter().partition(|pid| measured.contains(pid));
            sample.measured.extend(left_out);
            unread.extend(others);
        }
        (sample.processes.get(&root.pid)?.start_time == root.start_time).then_some(sample)
    }

    /// The number of threads that were read.
    pub fn threads(&self) -> usize {
        self.processes.values().map(|process| process.queued.len()).sum()
    }

    /// The time on a CPU and in a run queue since an `earlier` sample.
    ///
    /// A parent's counter does not say whose time it has gained by waiting. So that gain is left out
    /// where it may be a measured process's, as when `any_measured_ended` meanwhile.
    pub fn since(&mut self, earlier: &Self, any_measured_ended: bool) -> (Duration, Duration) {
        let (mut own, mut reaped, mut queued) = (Duration::ZERO, Duration::ZERO, 0);
        for (pid, now) in &self.processes {
            let before = earlier.processes.get(pid).filter(|before| before.start_time == now.start_time);
            // An older process that the earlier sample lacks may have been counted before that.
            if before.is_none() && now.start_time + 1 < earlier.taken {
                continue;
            }
            own = own.plus(now.own.minus(before.map(|it| it.own).unwrap_or_default()));
            reaped = reaped.plus(now.reaped.minus(before.map(|it| it.reaped).unwrap_or_default()));
            for (thread, nanos) in &now.queued {
                queued = queued.plus(nanos.minus(*before.and_then(|it| it.queued.get(thread)).unwrap_or(&0)));
            }
        }
        let is_gone = |pid: &Pid, before: &ProcessCounters| {
            !self.measured.contains(pid)
                && self.processes.get(pid).is_none_or(|now| now.start_time != before.start_time)
        };
        let gone = earlier.processes.iter().filter(|(pid, before)| is_gone(pid, before));
        let counted = gone.fold(Duration::ZERO, |sum, (_, before)| sum.plus(before.own).plus(before.reaped));
        // A child that is reaped just after its parent was read shows in the parent's next reading.
        let reaped = reaped.minus(earlier.counted_early);
        self.counted_early = counted.minus(reaped);
        if !any_measured_ended && earlier.measured.is_subset(&self.measured) {
            own = own.plus(reaped.minus(counted));
        }
        let now_measured = self.measured.iter().filter_map(|pid| earlier.processes.get(pid));
        let twice = now_measured.fold(earlier.counted_twice, |sum, before| sum.plus(before.own));
        self.counted_twice = twice.minus(own);
        (own.minus(twice), Duration::from_nanos(queued))
    }
}

/// Takes the process's threads out of `room`.
fn read_process(pid: Pid, children: &mut Vec<Pid>, room: &mut usize) -> Option<ProcessCounters> {
    let (stat, own, mut queued) = (Stat::of(pid)?, pid.cpu_time()?, BTreeMap::new());
    let mut has_run = false;
    for thread in pid.threads() {
        *room = room.checked_sub(1)?;
        let numbers = |file: &str| {
            let text =
                String::from_utf8_lossy(&pid.read_line(&format!("task/{thread}/{file}"))?).into_owned();
            std::io::Result::Ok(text.split_whitespace().flat_map(str::parse).collect::<Vec<u64>>())
        };
        match numbers("schedstat").as_deref() {
            Ok(&[_, waited, turns]) => {
                queued.insert(thread, waited);
                has_run |= turns > 0 || waited > 0;
            }
            Err(error) if error.kind() == ErrorKind::TimedOut => return None,
            _ => continue,
        }
        children.extend(numbers("children").into_iter().flatten().flat_map(u32::try_from).map(Pid));
    }
    // A kernel that keeps no such times has no file, or gives zeros.
    has_run.then_some(ProcessCounters { start_time: stat.start_time, own, reaped: stat.children_cpu, queued })
}
