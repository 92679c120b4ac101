//! The node's cgroups, on v1, v2 or both, and the jobs among them.

mod containers;
mod contents;
mod hierarchy;
#[cfg(test)]
mod tests;

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

pub(super) use self::contents::Contents;
pub(super) use self::hierarchy::Hierarchy;
use super::schedulers::{ALL, Scheduler};
use super::{Identity, JobKey, Placement, Resolver};
use crate::settings;

/// The most folders of one hierarchy that are searched for jobs, and the most of those that one user keeps.
const MOST_FOLDERS: usize = 16_384;
const MOST_DELEGATED: usize = 512;
const DEEPEST: usize = 16;
/// The members of a cgroup that are asked whether a dead process's user was in it.
const MOST_WITNESSES: usize = 64;

/// The hierarchies that were mounted when the daemon started.
#[derive(Default)]
pub(crate) struct Cgroups {
    hierarchies: Vec<Hierarchy>,
    /// The daemon's own cgroups.
    own: Vec<Vec<String>>,
    /// The one user besides root who may start jobs for others.
    flux_user: Option<u32>,
}

/// The folder of a job, before it is known who runs in it.
struct Folder {
    /// Its scheduler's place in [`ALL`].
    scheduler: usize,
    name: String,
    /// Who owns the folders above it.
    keeper: u32,
    /// Whether that user's word counts for whose job it is. Anyone may have subordinate IDs to run as.
    is_trusted: bool,
    owner: Option<u32>,
    path: String,
}

impl Cgroups {
    pub fn mounted() -> Self {
        let own = std::fs::read("/proc/self/cgroup").unwrap_or_default();
        Self::new(Hierarchy::mounted(), &String::from_utf8_lossy(&own))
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
        self.hierarchies.iter().any(|hierarchy| hierarchy.folder(&parts(path)).is_some_and(|it| it.is_dir()))
    }

    /// What is in the cgroups at these paths. Unless an operator has `named` them, they count only in
    /// hierarchies where root or one user owns the folders above.
    pub(super) fn contents(&self, paths: &[String], named: Option<&str>) -> Contents {
        let mut contents = Contents::default();
        for hierarchy in &self.hierarchies {
            let folders = paths.iter().filter_map(|path| {
                let (is_named, path) = (Some(path.as_str()) == named, parts(path));
                let folder = hierarchy.folder(&path).filter(|folder| folder.is_dir())?;
                let keeper = hierarchy.keeper(path.split_last()?.1);
                (is_named || keeper.is_some()).then_some((folder, keeper == Some(0)))
            });
            contents.add(hierarchy, &folders.collect::<Vec<_>>());
        }
        contents
    }

    /// Every job that has a cgroup. A job that is in several hierarchies comes once for each.
    pub(super) fn search(&self) -> Vec<Placement> {
        let folders = self.hierarchies.iter().flat_map(|hierarchy| self.search_in(hierarchy));
        let place = |folder: Folder| {
            let users = || self.contents(std::slice::from_ref(&folder.path), None).users(MOST_WITNESSES);
            let user = if folder.keeper == 0 { 0 } else { users().into_iter().find(|&uid| uid != 0)? };
            folder.placement(user)
        };
        folders.filter_map(place).collect()
    }

    fn search_in(&self, hierarchy: &Hierarchy) -> Vec<Folder> {
        let top: Vec<_> = hierarchy.top().iter().map(String::as_str).collect();
        let mut queue =
            VecDeque::from_iter(hierarchy.keeper(&top).map(|keeper| (hierarchy.top().to_vec(), keeper)));
        let (mut found, mut delegated) = (Vec::new(), HashMap::<u32, usize>::new());
        let mut room = MOST_FOLDERS;
        while let Some((above, keeper)) = queue.pop_front() {
            let mut path: Vec<_> = above.iter().map(String::as_str).collect();
            let Some(folder) = hierarchy.folder(&path) else { continue };
            let spent = delegated.entry(keeper).or_default();
            let limit = if keeper == 0 { room } else { room.min(MOST_DELEGATED.saturating_sub(*spent)) };
            let children = hierarchy::children(&folder, limit);
            (room, *spent) = (room - children.len(), *spent + children.len());
            for (name, metadata) in &children {
                path.push(name);
                match self.job_at(hierarchy, &path) {
                    Some(job) => found.push(job),
                    None if hierarchy::is_leaf(metadata) || path.len() >= DEEPEST => {}
                    None => queue.extend(
                        hierarchy::keeper_with(keeper, metadata)
                            .map(|keeper| (path.iter().map(|&name| name.to_owned()).collect(), keeper)),
                    ),
                }
                path.pop();
            }
        }
        found
    }

    /// The job whose folder is the last of `path`.
    fn job_at(&self, hierarchy: &Hierarchy, path: &[&str]) -> Option<Folder> {
        let (folder, above) = path.split_last()?;
        let (scheduler, name) =
            (0..).zip(ALL).find_map(|(place, it)| Some((place, it.job(above, folder)?)))?;
        // Root in a container may own its cgroup, whether its engine is known here or not.
        let keeper =
            hierarchy.keeper(above).filter(|_| !self.is_own(path) && !self.is_in_foreign_container(above))?;
        let is_trusted = self.flux_user == Some(keeper);
        let name = format!("{}:{name}", ALL[scheduler].source());
        Some(Folder {
            scheduler,
            name,
            keeper,
            is_trusted,
            owner: ALL[scheduler].owner(above),
            path: joined(path),
        })
    }

    /// The outermost job counts, since whoever is root inside a container can make any folder below its own.
    fn place(&self, text: &str, user: u32) -> Option<Placement> {
        let found = self.memberships(text).filter_map(|(hierarchy, path)| {
            let mut depths = 1..=path.len().min(DEEPEST);
            let (depth, folder) =
                depths.find_map(|depth| Some((depth, self.job_at(hierarchy, &path[..depth])?)))?;
            let (step, task) = ALL[folder.scheduler].step(path[depth - 1], &path[depth..]);
            let order = (folder.keeper != 0, folder.scheduler, task.is_none(), step.is_none());
            Some((order, Placement { step: step.map(Arc::from), task, ..folder.placement(user)? }))
        });
        found.min_by_key(|(order, _)| *order).map(|(_, placement)| placement)
    }
}

impl Folder {
    fn placement(self, user: u32) -> Option<Placement> {
        let scheduler: &dyn Scheduler = ALL[self.scheduler];
        let user = if self.is_trusted { user } else { self.keeper };
        let uid = if self.keeper == 0 { 0 } else { scheduler.delegated(self.keeper, user)? };
        let owner = if uid == 0 { self.owner } else { Some(uid) };
        // Whoever makes the folder chooses the name, and could take that of a job that has yet to start.
        let name = if uid != 0 && uid == self.keeper { format!("{}@{uid}", self.name) } else { self.name };
        Some(Placement { owner, cgroup: Some(self.path), ..JobKey { name, uid, instance: 0 }.into() })
    }
}

impl Resolver for Arc<Cgroups> {
    /// A process that is gone has only its own word, so its job's owner is told from the kernel's.
    fn resolve(&self, process: &Identity) -> Option<Placement> {
        if let Some(text) = &process.cgroups {
            return self.place(text, process.uid);
        }
        let placement = self.place(process.claimed_cgroups.as_ref()?, process.uid)?;
        let is_there =
            || self.contents(placement.cgroup.as_slice(), None).users(MOST_WITNESSES).contains(&process.uid);
        let exists = placement.cgroup.as_ref().is_some_and(|path| self.exists(path));
        let owner = placement.owner.filter(|_| exists).or_else(|| is_there().then_some(process.uid));
        Some(Placement { owner, is_claimed: true, ..placement })
    }
}

/// Each line's controllers and path. A path may hold colons. A last line that was cut short is left out.
fn all_lines(text: &str) -> impl Iterator<Item = (&str, Vec<&str>)> {
    text.split_inclusive('\n').filter_map(|line| {
        let (controllers, path) = line.strip_suffix('\n')?.split_once(':')?.1.split_once(':')?;
        Some((controllers, parts(path)))
    })
}

/// Those whose cgroup is inside the daemon's cgroup namespace.
fn lines(text: &str) -> impl Iterator<Item = (&str, Vec<&str>)> {
    all_lines(text).filter(|(_, path)| !path.iter().any(|&folder| folder == ".." || folder == "."))
}

/// Whether a `/proc/PID/cgroup` has a path at or below `cgroup`.
pub(super) fn is_within(text: &str, cgroup: &str) -> bool {
    lines(text).any(|(_, path)| path.starts_with(&parts(cgroup)))
}

pub(super) fn parts(path: &str) -> Vec<&str> {
    path.split('/').filter(|folder| !folder.is_empty()).collect()
}

pub(super) fn joined(path: &[&str]) -> String {
    format!("/{}", path.join("/"))
}
