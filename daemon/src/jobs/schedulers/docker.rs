//! Docker: `docker/ID`, or `docker-ID.scope` with the systemd driver.

use super::{Scheduler, container};

pub(super) struct Docker;

impl Scheduler for Docker {
    fn source(&self) -> &'static str {
        "docker"
    }

    fn job(&self, above: &[&str], folder: &str) -> Option<String> {
        match above {
            [.., "docker"] => container(folder),
            _ => container(folder.strip_prefix("docker-")?.strip_suffix(".scope")?),
        }
    }

    fn delegated(&self, keeper: u32, _: u32) -> Option<u32> {
        Some(keeper)
    }
}
