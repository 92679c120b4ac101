//! Docker: `docker/ID`, or `docker-ID.scope` with the systemd driver.

use super::scheduler::{Scheduler, container};

pub(super) const DOCKER: Scheduler =
    Scheduler { source: "docker", job, delegated: |dir_owner, _| Some(dir_owner), ..Scheduler::PLAIN };

fn job(above: &[&str], directory: &str) -> Option<String> {
    match above {
        [.., "docker"] => container(directory),
        _ => container(directory.strip_prefix("docker-")?.strip_suffix(".scope")?),
    }
}
