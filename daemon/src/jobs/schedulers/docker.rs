//! Docker: `docker/ID`, or `docker-ID.scope` with the systemd driver.

use super::scheduler::{Scheduler, container};

pub(super) struct Docker;

impl Scheduler for Docker {
    fn source(&self) -> &'static str {
        "docker"
    }

    fn job(&self, above: &[&str], directory: &str) -> Option<String> {
        match above {
            [.., "docker"] => container(directory),
            _ => container(directory.strip_prefix("docker-")?.strip_suffix(".scope")?),
        }
    }

    fn delegated(&self, dir_owner: u32, _: u32) -> Option<u32> {
        Some(dir_owner)
    }
}
