//! How each scheduler and container engine names its cgroups, and what its environment variables say.

mod condor;
mod engines;
mod flux;
mod grid_engine;
mod kubernetes;
mod lsf;
mod nomad;
mod pbs;
mod scheduler;
pub(super) mod slurm;
#[cfg(test)]
mod tests;

pub(super) use self::scheduler::Scheduler;
use self::scheduler::is_hex;

/// Where hierarchies disagree about a process, the earlier one here has it.
pub(super) const ALL: [&Scheduler; 10] = [
    &slurm::SLURM,
    &pbs::PBS,
    &flux::FLUX,
    &lsf::LSF,
    &grid_engine::GRID_ENGINE,
    &condor::CONDOR,
    &nomad::NOMAD,
    &kubernetes::KUBERNETES,
    &engines::DOCKER,
    &engines::PODMAN,
];

/// The scheduler that a job's ID names.
pub(super) fn of_job(id: &str) -> Option<&'static Scheduler> {
    ALL.into_iter().find(|scheduler| Some(scheduler.source) == id.split(':').next())
}

/// Whether a job's ID names a scheduler or a container engine.
pub(crate) fn is_schedulers_job(id: &str) -> bool {
    of_job(id).is_some()
}

/// Whether a process with this name is a scheduler's own.
pub(crate) fn is_schedulers_command(command: &str) -> bool {
    ALL.iter().any(|scheduler| scheduler.own_commands.contains(&command))
}

/// Whether a process with this name only holds a pod's namespaces, or has yet to become a container's program.
pub(crate) fn is_sandbox_command(command: &str) -> bool {
    // runc starts itself again from /proc/self/fd/N.
    command == "pause" || command.starts_with("runc:[") || command.len() < 3 && command.parse::<u8>().is_ok()
}

/// Whether a cgroup is named after a container, as nearly every engine names them. Podman's and CRI-O's
/// monitor, conmon, runs on the host.
pub(super) fn is_container(directory: &str) -> bool {
    directory.split(['-', '.', ':', '_']).any(|word| is_hex(word, 64)) && !directory.contains("conmon-")
        || ["lxc.payload", "machine-", "systemd-nspawn@"].iter().any(|start| directory.starts_with(start))
        || directory == "lxc"
}

/// Whether a cgroup is named after a pod, wherever it is.
pub(super) fn is_pod(directory: &str) -> bool {
    [&["kubepods"][..], &[]].iter().any(|above| (kubernetes::KUBERNETES.job)(above, directory).is_some())
}
