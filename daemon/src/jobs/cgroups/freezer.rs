//! Whether a process is frozen.

use super::Cgroups;
use crate::os::{Lock, Pid, guarded};

/// Where a frozen thread sleeps in the kernel.
const FROZEN_PLACES: [&[u8]; 3] = [b"do_freezer_trap", b"get_signal", b"__refrigerator"];

impl Cgroups {
    /// Whether the v1 or the v2 freezer holds the process, through its own cgroup or one above.
    pub fn is_frozen(&self, pid: Pid) -> bool {
        let Ok(text) = pid.cgroups() else { return false };
        let mut files = Vec::new();
        for (hierarchy, path) in self.memberships(&text) {
            let (name, line) = match hierarchy {
                _ if hierarchy.is_unified() => ("cgroup.events", "frozen 1"),
                _ if hierarchy.has("freezer") => ("freezer.state", "FROZEN"),
                _ => continue,
            };
            files.extend(hierarchy.directory(&path).map(|directory| (directory.join(name), line)));
        }
        // The process's cgroups are not mounted, or lie outside the daemon's namespace.
        if files.is_empty() {
            return pid.read("wchan").is_ok_and(|place| FROZEN_PLACES.contains(&place.as_slice()));
        }
        files.into_iter().any(|(file, line)| {
            let state = guarded(Lock::Cgroups, move || std::fs::read_to_string(&file));
            state.is_ok_and(|state| state.lines().any(|found| found == line))
        })
    }
}
