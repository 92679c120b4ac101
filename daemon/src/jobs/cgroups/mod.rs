//! The node's cgroups, on v1, v2 or both, and the jobs among them.

mod containers;
mod contents;
mod freezer;
mod hierarchy;
mod paths;
#[cfg(test)]
mod tests;

use std::collections::{HashMap, VecDeque};
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

pub(super) use self::contents::Contents;
pub(super) use self::hierarchy::Hierarchy;
use self::hierarchy::dir_owner_with;
use self::paths::lines;
pub(super) use self::paths::{is_within, joined, parts};
use crate::jobs::placement::{JobKey, Placement};
use crate::jobs::schedulers::ALL;
use crate::os::{ProcessInfo, own_cgroups};
use crate::settings;

/// The most directories of one hierarchy that are searched for jobs, and the most of those that one user owns.
const MAX_DIRECTORIES: usize = 16_384;
const MAX_DELEGATED: usize = 512;
const MAX_DEPTH: usize = 16;
/// The members of a cgroup that are asked whether a dead process's user was in it.
const MAX_USER_CHECKS: usize = 64;

/// The hierarchies that were mounted when the daemon started.
#[derive(Default)]
pub(crate) struct Cgroups {
    hierarchies: Vec<Hierarchy>,
    /// The daemon's own cgroups.
    own: Vec<Vec<String>>,
    /// The one user besides root who may start jobs for others.
    flux_user: Option<u32>,
}

/// The directory of a job, before it is known who runs in it.
struct JobDirectory {
    /// The scheduler's index in [`ALL`].
    scheduler: usize,
    name: String,
    /// The owner of the directories above the job's.
    dir_owner: u32,
    owner: Option<u32>,
    path: String,
    /// As in [`JobKey`].
    instance: u64,
}

impl Cgroups {
    pub fn mounted() -> Self {
        Self::new(Hierarchy::mounted(), &own_cgroups())
    }

    fn new(hierarchies: Vec<Hierarchy>, own: &str) -> Self {
        let own = lines(own).map(|(_, path)| path.into_iter().map(str::to_owned).collect());
        Self { hierarchies, own: own.collect(), flux_user: None }
    }

    pub fn with_flux_user(self, settings: &settings::Jobs) -> Self {
        Self { flux_user: settings.flux_uid(), ..self }
    }

    /// The lines of a `/proc/PID/cgroup` whose hierarchies are mounted.
    pub(super) fn memberships<'a>(
        &'a self,
        text: &'a str,
    ) -> impl Iterator<Item = (&'a Hierarchy, Vec<&'a str>)> {
        lines(text).filter_map(|(controllers, path)| {
            Some((self.hierarchies.iter().find(|hierarchy| hierarchy.has(controllers))?, path))
        })
    }

    /// A container or service that the daemon itself runs in is its node, rather than a job.
    pub(super) fn is_own(&self, path: &[&str]) -> bool {
        self.own.iter().any(|own| own.get(..path.len()).is_some_and(|start| start == path))
    }

    /// Whether v1 and whether v2 is mounted.
    pub fn versions(&self) -> (bool, bool) {
        let has = |unified| self.hierarchies.iter().any(|hierarchy| hierarchy.is_unified() == unified);
        (has(false), has(true))
    }

    /// Whether any hierarchy has this cgroup.
    pub fn exists(&self, path: &str) -> bool {
        self.hierarchies.iter().filter_map(|it| it.directory(&parts(path))).any(|it| it.is_dir())
    }

    /// What is in the cgroups at these paths. Unless an operator has `named` them, they count only in
    /// hierarchies where root or one user owns the directories above.
    pub(super) fn contents(&self, paths: &[String], named: Option<&str>) -> Contents {
        let mut contents = Contents::default();
        for hierarchy in &self.hierarchies {
            let directories = paths.iter().filter_map(|path| {
                let (is_named, path) = (Some(path.as_str()) == named, parts(path));
                let directory = hierarchy.directory(&path).filter(|directory| directory.is_dir())?;
                let dir_owner = hierarchy.dir_owner(path.split_last()?.1);
                (is_named || dir_owner.is_some()).then_some((directory, dir_owner == Some(0)))
            });
            contents.add(hierarchy, &directories.collect::<Vec<_>>());
        }
        contents
    }

    /// Every job that has a cgroup. A job that is in several hierarchies comes once for each.
    pub(super) fn search(&self) -> Vec<Placement> {
        let directories = self.hierarchies.iter().flat_map(|hierarchy| self.search_in(hierarchy));
        let place = |directory: JobDirectory| {
            let users = || self.contents(std::slice::from_ref(&directory.path), None).users(MAX_USER_CHECKS);
            let user =
                if directory.dir_owner == 0 { 0 } else { users().into_iter().find(|&uid| uid != 0)? };
            directory.placement(user, self.flux_user)
        };
        directories.filter_map(place).collect()
    }

    fn search_in(&self, hierarchy: &Hierarchy) -> Vec<JobDirectory> {
        let top: Vec<_> = hierarchy.top.iter().map(String::as_str).collect();
        let first = hierarchy.dir_owner(&top).map(|dir_owner| (joined(&top), dir_owner));
        let mut queue = VecDeque::from_iter(first);
        let (mut found, mut delegated) = (Vec::new(), HashMap::<u32, usize>::new());
        let mut room = MAX_DIRECTORIES;
        while let Some((above, dir_owner)) = queue.pop_front() {
            let mut path = parts(&above);
            let Some(directory) = hierarchy.directory(&path) else { continue };
            let spent = delegated.entry(dir_owner).or_default();
            let limit = if dir_owner == 0 { room } else { room.min(MAX_DELEGATED.saturating_sub(*spent)) };
            let children = hierarchy::children(&directory, limit);
            (room, *spent) = (room - children.len(), *spent + children.len());
            for (name, metadata) in &children {
                path.push(name);
                match self.job_at(hierarchy, &path) {
                    Some(job) => found.push(job),
                    None if hierarchy::is_leaf(metadata) || path.len() >= MAX_DEPTH => {}
                    None => queue.extend(dir_owner_with(dir_owner, metadata).map(|it| (joined(&path), it))),
                }
                path.pop();
            }
        }
        found
    }

    /// The job whose directory is the last of `path`.
    fn job_at(&self, hierarchy: &Hierarchy, path: &[&str]) -> Option<JobDirectory> {
        // Root in a container may own its cgroup, whether its engine is known here or not.
        self.named_job(hierarchy, path).filter(|_| !self.is_in_foreign_container(&path[..path.len() - 1]))
    }

    /// As [`Self::job_at`], even inside a container.
    fn named_job(&self, hierarchy: &Hierarchy, path: &[&str]) -> Option<JobDirectory> {
        let (directory, above) = path.split_last()?;
        let (scheduler, name) =
            (0..).zip(ALL).find_map(|(place, it)| Some((place, (it.job)(above, directory)?)))?;
        let dir_owner = hierarchy.dir_owner(above).filter(|_| !self.is_own(path))?;
        let instance = if ALL[scheduler].reuses_names { self.instance(&joined(path))? } else { 0 };
        let name = format!("{}:{name}", ALL[scheduler].source);
        let owner = (ALL[scheduler].owner)(above);
        Some(JobDirectory { scheduler, name, dir_owner, owner, path: joined(path), instance })
    }

    /// Tells a cgroup from those that had its path before.
    pub(super) fn instance(&self, path: &str) -> Option<u64> {
        let mut directories = self.hierarchies.iter().filter_map(|it| it.directory(&parts(path)));
        directories.find_map(|directory| Some(directory.metadata().ok()?.ino()))
    }

    /// The jobs that the host's root has put a process in, even inside a container, as slurmd in a pod does.
    pub(super) fn nested(&self, process: &ProcessInfo) -> Vec<Placement> {
        let memberships = process.cgroups.iter().flat_map(|text| self.memberships(text));
        let each = memberships.flat_map(|(hierarchy, path)| {
            (1..=path.len().min(MAX_DEPTH)).filter_map(move |depth| {
                let directory = self.named_job(hierarchy, &path[..depth]).filter(|it| it.dir_owner == 0)?;
                let (step, task) = (ALL[directory.scheduler].step)(path[depth - 1], &path[depth..]);
                Some(Placement { step: step.map(Arc::from), task, ..directory.placement(0, None)? })
            })
        });
        each.collect()
    }

    /// Changes when a cgroup is made or removed, unless another makes up for it.
    pub(super) fn counts(&self) -> Vec<u8> {
        let unified =
            self.hierarchies.iter().filter(|it| it.is_unified()).map(|it| it.mount.join("cgroup.stat"));
        let v1 = self.versions().0.then(|| "/proc/cgroups".into());
        unified.chain(v1).flat_map(|file| std::fs::read(file).unwrap_or_default()).collect()
    }

    /// A process that is gone can only claim its cgroup, so its job's owner comes from the kernel alone.
    pub(super) fn resolve(&self, process: &ProcessInfo) -> Option<Placement> {
        if let Some(text) = &process.cgroups {
            return self.place(text, process.uid);
        }
        let placement = self.place(process.claimed_cgroups.as_ref()?, process.uid)?;
        let is_there =
            || self.contents(placement.cgroup.as_slice(), None).users(MAX_USER_CHECKS).contains(&process.uid);
        let exists = placement.cgroup.as_ref().is_some_and(|path| self.exists(path));
        let owner = placement.owner.filter(|_| exists).or_else(|| is_there().then_some(process.uid));
        Some(Placement { owner, is_claimed: true, ..placement })
    }

    /// The outermost job counts, since whoever is root inside a container can make any directory below its own.
    fn place(&self, text: &str, user: u32) -> Option<Placement> {
        let found = self.memberships(text).filter_map(|(hierarchy, path)| {
            let mut depths = 1..=path.len().min(MAX_DEPTH);
            let (depth, directory) =
                depths.find_map(|depth| Some((depth, self.job_at(hierarchy, &path[..depth])?)))?;
            let (step, task) = (ALL[directory.scheduler].step)(path[depth - 1], &path[depth..]);
            let order = (directory.dir_owner != 0, directory.scheduler, task.is_none(), step.is_none());
            let job = directory.placement(user, self.flux_user)?;
            Some((order, Placement { step: step.map(Arc::from), task, ..job }))
        });
        found.min_by_key(|(order, _)| *order).map(|(_, placement)| placement)
    }
}

impl JobDirectory {
    /// Only `flux_user` may start jobs for other users. Anyone may have subordinate IDs to run as.
    fn placement(self, user: u32, flux_user: Option<u32>) -> Option<Placement> {
        let scheduler = ALL[self.scheduler];
        let user = if flux_user == Some(self.dir_owner) { user } else { self.dir_owner };
        let uid = if self.dir_owner == 0 { 0 } else { (scheduler.delegated)(self.dir_owner, user)? };
        let owner = if uid == 0 { self.owner } else { Some(uid) };
        // Whoever makes the directory chooses the name, and could take that of a job that has yet to start.
        let name = if uid != 0 && uid == self.dir_owner { format!("{}@{uid}", self.name) } else { self.name };
        Some(Placement {
            owner,
            cgroup: Some(self.path),
            ..JobKey { name, uid, instance: self.instance }.into()
        })
    }
}
