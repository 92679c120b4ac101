//! One mounted tree of cgroups.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use procfs::process::MountInfo;

use super::parts;

/// The v1 hierarchies in which schedulers keep their jobs.
const CONTROLLERS: [&str; 7] = ["freezer", "cpuset", "cpuacct", "memory", "devices", "pids", "name=systemd"];

pub(in crate::jobs) struct Hierarchy {
    /// Empty for cgroup v2.
    controllers: Vec<String>,
    mount: PathBuf,
    /// The cgroup that is mounted there. In a container it may not be the topmost.
    top: Vec<String>,
}

impl Hierarchy {
    pub fn new(controllers: &[&str], mount: PathBuf, top: &str) -> Self {
        let owned = |names: &[&str]| names.iter().map(|&name| name.to_owned()).collect();
        Self { controllers: owned(controllers), mount, top: owned(&parts(top)) }
    }

    pub fn mounted() -> Vec<Self> {
        let table = std::fs::read("/proc/self/mountinfo").unwrap_or_default();
        let table = String::from_utf8_lossy(&table);
        let mut all: Vec<_> = table.lines().filter_map(Self::in_line).collect();
        all.sort_by(|one, other| {
            (&one.controllers, one.top.len()).cmp(&(&other.controllers, other.top.len()))
        });
        all.dedup_by(|later, first| later.controllers == first.controllers);
        all
    }

    fn in_line(line: &str) -> Option<Self> {
        let mount = MountInfo::from_line(line).ok()?;
        let options = line.rsplit(' ').next()?.split(',');
        let controllers: Vec<_> = options.filter(|option| CONTROLLERS.contains(option)).collect();
        let is_wanted = mount.fs_type == "cgroup2" || mount.fs_type == "cgroup" && !controllers.is_empty();
        (is_wanted && !mount.root.contains(".."))
            .then(|| Self::new(&controllers, mount.mount_point, &mount.root))
    }

    pub fn is_unified(&self) -> bool {
        self.controllers.is_empty()
    }

    /// Whether it has one of the `controllers`, as `/proc/PID/cgroup` lists them.
    pub fn has(&self, controllers: &str) -> bool {
        match controllers {
            "" => self.is_unified(),
            _ => controllers.split(',').any(|name| self.controllers.iter().any(|own| own == name)),
        }
    }

    pub fn top(&self) -> &[String] {
        &self.top
    }

    /// Where a cgroup is in the file system.
    pub fn folder(&self, path: &[&str]) -> Option<PathBuf> {
        let (top, rest) = path.split_at_checked(self.top.len())?;
        (self.top == top).then(|| rest.iter().fold(self.mount.clone(), |folder, name| folder.join(name)))
    }

    /// Who can have made a folder under `path`: root alone, or one other user too. `None` if more could.
    pub fn keeper(&self, path: &[&str]) -> Option<u32> {
        let folder = self.folder(path)?;
        let mut keeper = 0;
        for folder in folder.ancestors().take(path.len() - self.top.len() + 1) {
            let metadata = match folder.symlink_metadata() {
                Ok(metadata) if metadata.is_dir() => metadata,
                _ => return None,
            };
            let is_shared =
                metadata.mode() & 0o002 != 0 || metadata.mode() & 0o020 != 0 && metadata.gid() != 0;
            if is_shared || keeper != 0 && ![0, keeper].contains(&metadata.uid()) {
                return None;
            }
            keeper = keeper.max(metadata.uid());
        }
        Some(keeper)
    }
}

/// Up to `most` of a cgroup's children, each with whether it has none of its own.
pub(super) fn children(folder: &Path, most: usize) -> Vec<(String, bool)> {
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
    let folders = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir())).take(most);
    // A folder has two links, and one more for each folder in it.
    let child = |entry: std::fs::DirEntry| {
        Some((entry.file_name().into_string().ok()?, entry.metadata().ok()?.nlink() == 2))
    };
    folders.filter_map(child).collect()
}
