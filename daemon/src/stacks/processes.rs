//! Finds all of a job's processes, and the rank that each is or works for.

use std::collections::{BTreeMap, HashMap};

use crate::os::{Environment, Pid, ProcessKey, Stat, user_of};

/// The most processes of one job that are read.
const MAX_PROCESSES: usize = 4096;

/// What the collector knows of a job's processes.
pub(crate) struct Targets {
    /// The job's record number.
    pub record: u64,
    /// The job's owner.
    pub uid: u32,
    /// The processes that the job measures, with their ranks.
    pub measured: HashMap<Pid, Option<u32>>,
    /// The processes whose descendants are the job's too.
    pub roots: Vec<ProcessKey>,
}

#[derive(Clone)]
pub(super) struct Target {
    pub key: ProcessKey,
    pub name: String,
    pub rank: Option<u32>,
    /// The rank or measured process that this one descends from.
    pub parent: Option<Pid>,
}

impl Targets {
    /// A scheduler's own processes, which are root's, are left out of another user's job.
    pub(super) fn find(&self) -> Vec<Target> {
        let mut found = BTreeMap::<Pid, Stat>::new();
        let living =
            self.roots.iter().filter_map(|key| Some((key.pid, key.stat().filter(|it| !it.is_over())?)));
        let mut queue: Vec<_> = living.collect();
        while let Some((pid, stat)) = queue.pop().filter(|_| found.len() < MAX_PROCESSES) {
            if found.insert(pid, stat).is_none() {
                let children = pid.children().into_iter().filter_map(|child| Some((child, Stat::of(child)?)));
                queue.extend(children.filter(|(_, stat)| stat.parent == pid && !stat.is_over()));
            }
        }
        found.retain(|&pid, _| self.uid == 0 || user_of(pid) != Some(0));
        let principals = self.principals(&found);
        let each = found.iter().map(|(&pid, stat)| {
            let line =
                std::iter::successors(Some(pid), |pid| Some(found.get(pid)?.parent)).take(MAX_PROCESSES);
            let principal = line.filter_map(|pid| principals.get_key_value(&pid)).next();
            Target {
                key: stat.key(pid),
                name: stat.command.clone(),
                rank: principal.and_then(|(_, rank)| *rank),
                parent: principal.map(|(principal, _)| *principal).filter(|principal| *principal != pid),
            }
        });
        each.collect()
    }

    /// Without measured processes, a rank is one whose variables say so, unless it is a copy of its parent.
    fn principals(&self, found: &BTreeMap<Pid, Stat>) -> HashMap<Pid, Option<u32>> {
        if !self.measured.is_empty() {
            return self.measured.clone();
        }
        let rank = |pid: &Pid| Some((*pid, Environment(&pid.read("environ").ok()?).rank().0?));
        let ranks: HashMap<_, _> = found.keys().filter_map(rank).collect();
        let is_copy = |pid: &Pid| {
            let own = &found[pid];
            ranks.get(&own.parent) == ranks.get(pid)
                && (own.is_fork || found[&own.parent].command == own.command)
        };
        ranks.iter().filter(|(pid, _)| !is_copy(pid)).map(|(&pid, &rank)| (pid, Some(rank))).collect()
    }
}
