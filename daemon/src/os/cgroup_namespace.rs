//! Gives cgroups' paths as the host has them, in a daemon that has a cgroup namespace of its own.
//!
//! The kernel gives such a daemon every path relative to the namespace's root, as in `/../../pod1/container`.
//! If the host's cgroups are mounted, that root's place is found by looking for the daemon itself in them.

use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use itertools::Itertools;
use procfs::process::MountInfo;

/// The most cgroups of one depth that are searched.
const MAX_DIRECTORIES: usize = 65_536;

/// The root of the namespace in one hierarchy.
struct Root {
    /// As `/proc/PID/cgroup` lists them. Empty for cgroup v2.
    controllers: String,
    /// From the topmost cgroup that is mounted.
    path: Vec<String>,
}

static ROOTS: LazyLock<Vec<Root>> = LazyLock::new(|| {
    let own = std::fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let mounts = mounts();
    own.lines().filter_map(|line| Root::find(line, &mounts)).collect()
});

/// The mounted hierarchies, each with the path of its topmost cgroup as the kernel gives it.
fn mounts() -> Vec<MountInfo> {
    let table = std::fs::read("/proc/self/mountinfo").unwrap_or_default();
    let table = String::from_utf8_lossy(&table);
    let all = table.lines().filter_map(|line| MountInfo::from_line(line).ok());
    all.filter(|mount| ["cgroup", "cgroup2"].contains(&mount.fs_type.as_str())).collect()
}

/// The mounted hierarchies, with the host's paths.
pub(crate) fn cgroup_mounts() -> Vec<MountInfo> {
    let mut all = mounts();
    for mount in &mut all {
        if let Some(root) = ROOTS.iter().find(|root| is_mount_of(mount, &root.controllers)) {
            mount.root = root.resolve(&mount.root);
        }
    }
    all
}

/// This process's own `/proc/PID/cgroup`, with the host's paths.
pub(crate) fn own_cgroups() -> String {
    with_host_paths(&String::from_utf8_lossy(&std::fs::read("/proc/self/cgroup").unwrap_or_default()))
}

/// Whether this process sees cgroups outside its own namespace.
pub(crate) fn sees_host_cgroups() -> bool {
    !ROOTS.is_empty()
}

/// The text of a `/proc/PID/cgroup` that this process has read, with the host's paths.
pub(super) fn with_host_paths(text: &str) -> String {
    let resolved = text.split_inclusive('\n').map(|line| {
        let resolve = || {
            let [number, controllers, path] = line.strip_suffix('\n')?.splitn(3, ':').collect_array()?;
            let root = ROOTS.iter().find(|root| root.controllers == controllers)?;
            Some(format!("{number}:{controllers}:{}\n", root.resolve(path)))
        };
        resolve().unwrap_or_else(|| line.to_owned())
    });
    resolved.collect()
}

/// Whether a mount is of the hierarchy that `/proc/PID/cgroup` lists with these `controllers`.
pub(crate) fn is_mount_of(mount: &MountInfo, controllers: &str) -> bool {
    let has = |controller: &str| match controller.split_once('=') {
        Some((key, name)) => mount.super_options.get(key).is_some_and(|value| value.as_deref() == Some(name)),
        None => mount.super_options.contains_key(controller),
    };
    if controllers.is_empty() { mount.fs_type == "cgroup2" } else { controllers.split(',').all(has) }
}

impl Root {
    /// `line` is one of this process's own. `None` unless a cgroup above the namespace's root is mounted.
    fn find(line: &str, mounts: &[MountInfo]) -> Option<Self> {
        let [_, controllers, own] = line.splitn(3, ':').collect_array()?;
        let above = mounts.iter().filter(|mount| is_mount_of(mount, controllers)).filter_map(|mount| {
            let steps = mount.root.split('/').skip(1);
            steps.clone().all(|step| step == "..").then(|| (steps.count(), &mount.mount_point))
        });
        let (depth, top) = above.max()?;
        let found = (0..depth).fold(vec![top.clone()], |level, _| {
            level.iter().flat_map(|parent| children(parent)).take(MAX_DIRECTORIES).collect()
        });
        let pid = std::process::id().to_string();
        let has_self = |directory: &&PathBuf| {
            let members = directory.join(own.trim_start_matches('/')).join("cgroup.procs");
            std::fs::read_to_string(members).is_ok_and(|list| list.lines().any(|member| member == pid))
        };
        let path = found.iter().find(has_self)?.strip_prefix(top).ok()?.iter();
        let path = path.map(|name| name.to_string_lossy().into_owned()).collect();
        Some(Self { controllers: controllers.to_owned(), path })
    }

    /// A cgroup outside the mounted ones keeps a leading `..`.
    fn resolve(&self, relative: &str) -> String {
        let mut path: Vec<_> = self.path.iter().map(String::as_str).collect();
        for step in relative.split('/').filter(|step| !step.is_empty()) {
            match path.last() {
                Some(&last) if step == ".." && last != ".." => _ = path.pop(),
                _ => path.push(step),
            }
        }
        format!("/{}", path.join("/"))
    }
}

fn children(parent: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = std::fs::read_dir(parent).into_iter().flatten().flatten();
    entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir())).map(|entry| entry.path())
}

#[test]
fn a_path_is_resolved_as_far_as_the_mount_reaches() {
    let root = Root { controllers: String::new(), path: ["kubepods", "pod1", "a"].map(String::from).into() };
    for (relative, resolved) in [
        ("/", "/kubepods/pod1/a"),
        ("/../../pod2/b", "/kubepods/pod2/b"),
        ("/../../..", "/"),
        ("/../../../../../other", "/../../other"),
    ] {
        assert_eq!(root.resolve(relative), resolved);
    }
}
