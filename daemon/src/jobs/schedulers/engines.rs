//! Container engines, whose every container is a job.

use super::scheduler::{Scheduler, container};

/// `libpod-ID`, with `.scope` under systemd.
pub(super) const PODMAN: Scheduler = Scheduler {
    source: "podman",
    job: |_, directory| container(directory.strip_prefix("libpod-")?.trim_end_matches(".scope")),
    // A rootless container's processes may run as its user's subordinate IDs.
    delegated: |dir_owner, _| Some(dir_owner),
    has_own_dev: true,
    ..Scheduler::PLAIN
};

/// `docker/ID`, or `docker-ID.scope` with the systemd driver.
pub(super) const DOCKER: Scheduler = Scheduler {
    source: "docker",
    job: docker_job,
    delegated: |dir_owner, _| Some(dir_owner),
    has_own_dev: true,
    ..Scheduler::PLAIN
};

fn docker_job(above: &[&str], directory: &str) -> Option<String> {
    match above {
        [.., "docker"] => container(directory),
        _ => container(directory.strip_prefix("docker-")?.strip_suffix(".scope")?),
    }
}
