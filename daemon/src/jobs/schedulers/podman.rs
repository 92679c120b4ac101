//! Podman: `libpod-ID`, with `.scope` under systemd.

use super::scheduler::{Scheduler, container};

pub(super) const PODMAN: Scheduler = Scheduler {
    source: "podman",
    job: |_, directory| container(directory.strip_prefix("libpod-")?.trim_end_matches(".scope")),
    // A rootless container's processes may run as its user's subordinate IDs.
    delegated: |dir_owner, _| Some(dir_owner),
    ..Scheduler::PLAIN
};
