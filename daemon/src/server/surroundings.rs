//! The daemon's own capabilities, namespaces and cgroups.

use std::os::unix::fs::MetadataExt;
use std::sync::LazyLock;

use gputally_proto::v1 as pb;
use rustix::thread::CapabilitySet;

use crate::jobs::Cgroups;

const NEEDED: [(&str, CapabilitySet); 2] =
    [("CAP_SYS_PTRACE", CapabilitySet::SYS_PTRACE), ("CAP_DAC_READ_SEARCH", CapabilitySet::DAC_READ_SEARCH)];
/// The kernel gives the host's namespaces fixed inode numbers.
const HOST_NAMESPACES: [(&str, u64); 3] =
    [("pid", 0xEFFF_FFFC), ("cgroup", 0xEFFF_FFFB), ("user", 0xEFFF_FFFD)];

/// What the system lets this process see.
pub fn surroundings() -> pb::Surroundings {
    static FOUND: LazyLock<pb::Surroundings> = LazyLock::new(|| {
        let held = rustix::thread::capabilities(None).map_or(CapabilitySet::empty(), |sets| sets.effective);
        let missing = NEEDED.iter().filter(|(_, capability)| !held.contains(*capability));
        let private = HOST_NAMESPACES.iter().filter(|(kind, host)| {
            std::fs::metadata(format!("/proc/self/ns/{kind}")).is_ok_and(|own| own.ino() != *host)
        });
        let cgroups = Cgroups::mounted();
        let (cgroup_v1, cgroup_v2) = cgroups.versions();
        pb::Surroundings {
            uid: rustix::process::geteuid().as_raw(),
            missing_capabilities: missing.map(|(name, _)| name.to_string()).collect(),
            private_namespaces: private.map(|(kind, _)| kind.to_string()).collect(),
            cgroup_v1,
            cgroup_v2,
            sees_host_cgroups: crate::os::sees_host_cgroups() || cgroups.sees_own_pod(),
            kubernetes: None,
            // A kernel without the file has no time namespaces.
            clock_offset_seconds: clock_offset().unwrap_or(0.0),
            running_stacks_problem: crate::stacks::check_running_threads().unwrap_or_default(),
        }
    });
    FOUND.clone()
}

fn clock_offset() -> Option<f64> {
    let offsets = std::fs::read_to_string("/proc/self/timens_offsets").ok()?;
    let mut numbers = offsets.lines().next()?.split_whitespace().skip(1).map(|word| word.parse::<f64>().ok());
    Some(numbers.next()?? + numbers.next()?? / 1e9)
}
