//! What the kernel says of a job's cgroup.

use std::collections::{BTreeSet, VecDeque};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::hierarchy::{self, Hierarchy, children};
use crate::os::{Pid, user_of};

/// A job can make directories and processes without end.
const MAX_DIRECTORIES: usize = 2048;
const MAX_MEMBERS: usize = 8192;

#[derive(Debug, Default)]
pub(crate) struct Contents {
    /// The cgroup's processes, from the first hierarchy that has any.
    pub members: Vec<Pid>,
    /// Some processes could not be listed, so the cgroup may not be empty.
    pub is_incomplete: bool,
    /// The CPU time of all that ever ran in the cgroup.
    pub cpu: Option<Duration>,
    /// Anonymous and shared memory, without the page cache.
    pub memory_bytes: Option<u64>,
    /// The character devices that root has let the cgroup open by number, as major and minor.
    pub device_files: BTreeSet<(u32, u32)>,
}

impl Contents {
    /// Adds a job's directories in one hierarchy, each with whether root alone could have made it.
    pub(super) fn add(&mut self, hierarchy: &Hierarchy, directories: &[(PathBuf, bool)]) {
        let sum = |file: &str, keys: &[&str]| {
            let counters =
                directories.iter().filter_map(|(directory, _)| read_counter(&directory.join(file), keys));
            counters.reduce(u64::saturating_add)
        };
        if hierarchy.is_unified() {
            self.cpu = self.cpu.max(sum("cpu.stat", &["usage_usec"]).map(Duration::from_micros));
            self.memory_bytes = self.memory_bytes.max(sum("memory.stat", &["anon", "shmem"]));
        }
        if hierarchy.has("cpuacct") {
            self.cpu = self.cpu.max(sum("cpuacct.usage", &[]).map(Duration::from_nanos));
        }
        if hierarchy.has("memory") {
            self.memory_bytes = self.memory_bytes.max(sum("memory.stat", &["total_rss", "total_shmem"]));
        }
        let wants_members = self.members.is_empty();
        for (directory, is_made_by_root) in directories {
            if wants_members {
                self.add_members(directory);
            }
            if hierarchy.has("devices") && *is_made_by_root {
                self.add_devices(directory);
            }
        }
    }

    /// The users of the first few processes.
    pub fn users(&self, most: usize) -> Vec<u32> {
        self.members.iter().take(most).filter_map(|&pid| user_of(pid)).collect()
    }

    fn add_members(&mut self, top: &Path) {
        let (mut queue, mut room) = (VecDeque::from([(top.to_owned(), false)]), MAX_DIRECTORIES);
        while let Some((directory, is_leaf)) = queue.pop_front() {
            match std::fs::read_to_string(directory.join("cgroup.procs")) {
                Ok(list) => {
                    let pids = list.lines().filter_map(|line| line.parse().ok()).map(Pid);
                    self.members.extend(pids.take(MAX_MEMBERS - self.members.len()));
                }
                Err(error) => self.is_incomplete |= error.kind() == ErrorKind::PermissionDenied,
            }
            let below = if is_leaf { Vec::new() } else { children(&directory, room) };
            room -= below.len();
            self.is_incomplete |= room == 0;
            queue.extend(below.into_iter().map(|(name, it)| (directory.join(name), hierarchy::is_leaf(&it))));
        }
    }

    /// A cgroup that allows all but some devices lists only `a *:* rwm`, and so tells nothing. A pod's is
    /// such a one, and its containers have the lists.
    fn add_devices(&mut self, directory: &Path) {
        let list =
            |directory: &Path| std::fs::read_to_string(directory.join("devices.list")).unwrap_or_default();
        let list_below = |(name, _): &(String, _)| list(&directory.join(name));
        let own = list(directory);
        let lists = match own.starts_with('a') {
            true => children(directory, MAX_DIRECTORIES).iter().map(list_below).collect(),
            false => vec![own],
        };
        self.device_files.extend(lists.iter().flat_map(|list| list.lines()).filter_map(device_file));
    }
}

/// Reads a line such as `c 195:3 rw`. The right to make the file, `m`, opens nothing.
fn device_file(line: &str) -> Option<(u32, u32)> {
    let (numbers, rights) = line.strip_prefix("c ")?.split_once(' ')?;
    let (major, minor) = numbers.split_once(':').filter(|_| rights.contains(['r', 'w']))?;
    Some((major.parse().ok()?, minor.parse().ok()?))
}

/// The sum of a file's counters under these keys, or without keys its only counter.
fn read_counter(file: &Path, keys: &[&str]) -> Option<u64> {
    let text = std::fs::read_to_string(file).ok()?;
    if keys.is_empty() {
        return text.trim().parse().ok();
    }
    let pairs = text.lines().filter_map(|line| line.split_once(' ')).filter(|(key, _)| keys.contains(key));
    pairs.filter_map(|(_, value)| value.parse().ok()).reduce(u64::saturating_add)
}
