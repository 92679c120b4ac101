//! The job's processes that use no runtime, such as a script that feeds the ranks through a pipe.

use std::collections::BTreeMap;
use std::sync::Arc;

use gputally_model::ProcessName;
use gputally_model::verdict::watch::{Interval, ProcessWatch};
use gputally_model::verdict::{ProcessEvidence, ProcessState};

use super::input::{Subject, Tick};
use crate::os::sample::TreeSample;
use crate::os::tasks::KnownPids;
use crate::os::{Pid, ProcessInfo, ProcessKey};

/// The most process trees that are sampled.
const MAX_TREES: usize = 64;

/// Each tree's root, with its latest sample and the process in it that was busiest.
#[derive(Default)]
pub(super) struct Auxiliaries(BTreeMap<Pid, (ProcessInfo, TreeSample, ProcessWatch, u32)>);

impl Auxiliaries {
    /// Samples the processes of the job's cgroup, and all below the process that the job is known by.
    pub fn sample(&mut self, job: &Subject, measured: &KnownPids, tick: &Tick) {
        let roots = job.lifecycle.root().into_iter().chain(job.lifecycle.members.iter().copied());
        let roots: BTreeMap<_, _> =
            roots.filter(|it| !measured.contains(&it.pid)).take(MAX_TREES).map(|it| (it.pid, it)).collect();
        let known = Arc::new(measured.iter().chain(roots.keys()).copied().collect());
        let mut earlier = std::mem::take(&mut self.0);
        let sampled = roots.into_iter().filter_map(|(pid, key)| {
            let Some((process, before, mut watch, _)) =
                earlier.remove(&pid).filter(|it| ProcessKey::of(&it.0) == key)
            else {
                let process = ProcessInfo::of(pid).filter(|it| ProcessKey::of(it) == key)?;
                let tree = TreeSample::take(&process, &known, None).ok()?;
                return Some((pid, (process, tree, ProcessWatch::default(), pid.0)));
            };
            let tree = TreeSample::take(&process, &known, Some(&before)).ok()?;
            let change = tree.since(&before);
            let interval = Interval::without_shim(&change);
            let state = watch.judge(&interval, tick.work_thresholds());
            watch.note(state, change.elapsed);
            let busiest = change.threads.iter().filter(|it| it.is_essential).max_by_key(|it| it.cpu);
            Some((pid, (process, tree, watch, busiest.map_or(pid.0, |thread| thread.id))))
        });
        self.0 = sampled.collect();
    }

    /// The one that has been at work for longest.
    pub fn evidence(&self) -> Option<ProcessEvidence> {
        let states = self.0.values().filter_map(|(.., watch, pid)| Some((watch.state.clone()?, *pid)));
        let working = states.filter(|((state, _), _)| matches!(state, ProcessState::Working(_)));
        let ((state, state_for), pid) = working.max_by_key(|((_, length), _)| *length)?;
        Some(ProcessEvidence {
            is_auxiliary: true,
            state_for,
            ..ProcessEvidence::new(ProcessName { rank: None, pid }, state)
        })
    }
}
