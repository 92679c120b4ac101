//! The device files that an engine has put in a container, as it does under CDI.

use std::collections::BTreeSet;
use std::os::fd::OwnedFd;

use rustix::fs::{AtFlags, Dir, FileType, Mode, OFlags};

use crate::os::{Lock, Pid, guarded};

const MAX_ENTRIES: usize = 1024;
/// A container with one of these is privileged, and has all of the host's devices without holding any.
const HOST_FILES: [&str; 3] = ["kmsg", "mem", "loop-control"];

/// The major and minor numbers of the character devices in a process's own `/dev`. `None` if the read blocks.
pub(super) fn of_container(pid: Pid) -> Option<BTreeSet<(u32, u32)>> {
    guarded(Lock::Memory(pid.0), move || Ok(read(pid).unwrap_or_default())).ok()
}

fn read(pid: Pid) -> Option<BTreeSet<(u32, u32)>> {
    let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let dev = rustix::fs::open(format!("/proc/{pid}/root/dev"), flags, Mode::empty()).ok()?;
    let is_shared_with_daemon = rustix::fs::stat("/dev").ok()?.st_dev == rustix::fs::fstat(&dev).ok()?.st_dev;
    let has = |name: &&str| rustix::fs::statat(&dev, *name, AtFlags::SYMLINK_NOFOLLOW).is_ok();
    if is_shared_with_daemon || HOST_FILES.iter().any(has) {
        return None;
    }
    let below = ["dri", "nvidia-caps"].map(|name| rustix::fs::openat(&dev, name, flags, Mode::empty()));
    Some(below.into_iter().flatten().chain([dev]).flat_map(|directory| devices(&directory)).collect())
}

fn devices(directory: &OwnedFd) -> Vec<(u32, u32)> {
    let entries = Dir::read_from(directory).into_iter().flatten().map_while(Result::ok).take(MAX_ENTRIES);
    let stats = entries
        .filter_map(|it| rustix::fs::statat(directory, it.file_name(), AtFlags::SYMLINK_NOFOLLOW).ok());
    let devices = stats.filter(|stat| FileType::from_raw_mode(stat.st_mode) == FileType::CharacterDevice);
    devices.map(|stat| (rustix::fs::major(stat.st_rdev), rustix::fs::minor(stat.st_rdev))).collect()
}
