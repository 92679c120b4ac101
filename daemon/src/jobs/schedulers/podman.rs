//! Podman: `libpod-ID`, with `.scope` under systemd.

use super::scheduler::{Scheduler, container};

pub(super) struct Podman;

impl Scheduler for Podman {
    fn source(&self) -> &'static str {
        "podman"
    }

    fn job(&self, _: &[&str], directory: &str) -> Option<String> {
        container(directory.strip_prefix("libpod-")?.trim_end_matches(".scope"))
    }

    /// A rootless container's processes may run as its user's subordinate IDs.
    fn delegated(&self, dir_owner: u32, _: u32) -> Option<u32> {
        Some(dir_owner)
    }
}
