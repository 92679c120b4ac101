//! One mounted tree of cgroups.

use std::fs::{DirEntry, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use itertools::Itertools;
use procfs::process::MountInfo;

use super::paths::parts;
use crate::os::{cgroup_mounts, is_mount_of};

/// The v1 hierarchies in which schedulers keep their jobs.
const CONTROLLERS: [&str; 7] = ["freezer", "cpuset", "cpuacct", "memory", "devices", "pids", "name=systemd"];

pub(crate) struct Hierarchy {
    /// Empty for cgroup v2.
    controllers: Vec<String>,
    pub mount: PathBuf,
    /// The cgroup that is mounted there. In a container it may not be the topmost.
    pub top: Vec<String>,
}

impl Hierarchy {
    pub fn new(controllers: &[&str], mount: PathBuf, top: &str) -> Self {
        let owned = |names: &[&str]| names.iter().map(|&name| name.to_owned()).collect();
        Self { controllers: owned(controllers), mount, top: owned(&parts(top)) }
    }

    pub fn mounted() -> Vec<Self> {
        let all = cgroup_mounts().into_iter().filter_map(Self::of_mount);
        // Of several mounts of one hierarchy, the one that shows most is kept.
        let all = all.sorted_by_key(|it| (it.controllers.clone(), it.top.len()));
        all.dedup_by(|one, other| one.controllers == other.controllers).collect()
    }

    fn of_mount(mount: MountInfo) -> Option<Self> {
        let controllers: Vec<_> = CONTROLLERS.into_iter().filter(|it| is_mount_of(&mount, it)).collect();
        let is_wanted = mount.fs_type == "cgroup2" || !controllers.is_empty();
        (is_wanted && !mount.root.contains(".."))
            .then(|| Self::new(&controllers, mount.mount_point, &mount.root))
    }

    pub fn is_unified(&self) -> bool {
        self.controllers.is_empty()
    }

    /// Whether the hierarchy has one of the `controllers`, as `/proc/PID/cgroup` lists them.
    pub fn has(&self, controllers: &str) -> bool {
        match controllers {
            "" => self.is_unified(),
            _ => controllers.split(',').any(|name| self.controllers.iter().any(|own| own == name)),
        }
    }

    /// Where a cgroup is in the file system.
    pub fn directory(&self, path: &[&str]) -> Option<PathBuf> {
        let (top, rest) = path.split_at_checked(self.top.len())?;
        (self.top == top)
            .then(|| rest.iter().fold(self.mount.clone(), |directory, name| directory.join(name)))
    }

    /// Who can have made a directory under `path`: root alone, or one other user too. `None` if more could.
    pub fn dir_owner(&self, path: &[&str]) -> Option<u32> {
        let directory = self.directory(path)?;
        let mut directories = directory.ancestors().take(path.len() - self.top.len() + 1);
        directories.try_fold(0, |dir_owner, directory| {
            dir_owner_with(dir_owner, &directory.symlink_metadata().ok()?)
        })
    }
}

/// Extends [`Hierarchy::dir_owner`] by one more directory.
pub(super) fn dir_owner_with(dir_owner: u32, directory: &Metadata) -> Option<u32> {
    let is_shared = directory.mode() & 0o002 != 0 || directory.mode() & 0o020 != 0 && directory.gid() != 0;
    let is_other_users = dir_owner != 0 && ![0, dir_owner].contains(&directory.uid());
    (directory.is_dir() && !is_shared && !is_other_users).then_some(dir_owner.max(directory.uid()))
}

/// A directory has two links, and one more for each directory in it.
pub(super) fn is_leaf(directory: &Metadata) -> bool {
    directory.nlink() == 2
}

/// Up to `most` of a cgroup's children.
pub(super) fn children(directory: &Path, most: usize) -> Vec<(String, Metadata)> {
    let entries = std::fs::read_dir(directory).into_iter().flatten().flatten();
    let directories = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir())).take(most);
    let named = |entry: DirEntry| Some((entry.file_name().into_string().ok()?, entry.metadata().ok()?));
    directories.filter_map(named).collect()
}
