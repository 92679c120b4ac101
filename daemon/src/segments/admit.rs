//! Validates a segment, whether it came on a socket or from the sweep of `/proc`.

use std::fs::{File, Metadata};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::{FileExt, MetadataExt};

use gputally_abi::layout::Header;
use gputally_abi::read::Format;
use rustix::fs::{Mode, OFlags, SealFlags};

use super::mapping::Segment;
use super::refusal::Refusal;
use super::registry::{Inode, Refused, Registry, Reservation};
use crate::os::{Discovery, ExitWatch, Pid, ProcessInfo, Stat};

/// A segment and its process.
pub(crate) struct Admitted {
    pub segment: Segment,
    /// Tells the segment from any other, for as long as the node is up.
    pub inode: u64,
    pub owner: ProcessInfo,
    pub watch: ExitWatch,
    pub _reservation: Reservation,
}

/// The process that holds a segment.
#[derive(Clone, Copy)]
pub(super) struct SegmentHolder {
    pub pid: Pid,
    pub uid: u32,
    /// On the socket, the kernel gives the holder's user even if the process is gone.
    pub discovery: Discovery,
}

/// Whether the descriptor is shared memory. Ask this first: it calls into no file system, and no
/// call on shared memory can be made to block.
pub(super) fn is_shared_memory(descriptor: impl AsFd) -> bool {
    rustix::fs::fcntl_get_seals(descriptor).is_ok()
}

/// Opens a description of the daemon's own, since holding the writer's would keep its lock alive.
pub(super) fn reopen(descriptor: BorrowedFd<'_>) -> io::Result<File> {
    let path = format!("/proc/self/fd/{}", descriptor.as_raw_fd());
    Ok(rustix::fs::open(path, OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty())?.into())
}

/// Takes shared memory that came on the socket.
pub(super) fn received(
    registry: &Registry,
    descriptor: OwnedFd,
    sender: SegmentHolder,
    pidfd: Option<OwnedFd>,
) {
    let inode = rustix::fs::fstat(&descriptor).ok().map(|stat| Inode(stat.st_ino));
    let file = match reopen(descriptor.as_fd()) {
        // Without /proc, all that is lost is that an `exec` goes unnoticed.
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(descriptor.into()),
        reopened => {
            drop(descriptor);
            reopened
        }
    };
    if let Err(refused) = file.map_err(Refused::from).and_then(|file| admit(registry, file, sender, pidfd)) {
        registry.refuse(sender.pid, sender.uid, inode, refused);
    }
}

/// Checks shared memory, and delivers it if it is its holder's segment and a new one.
/// The holder's `pidfd` gives the exit status of a holder that is gone.
pub(super) fn admit(
    registry: &Registry,
    file: File,
    holder: SegmentHolder,
    pidfd: Option<OwnedFd>,
) -> Result<(), Refused> {
    let metadata = check_file(&file)?;
    if metadata.uid() != holder.uid {
        return Err(Refused(Refusal::NotOwner, format!("it belongs to user {}", metadata.uid())));
    }
    let mut segment = Segment::map(file, metadata.size())??;
    let (owner, watch) = owner(&segment.fixed().header, holder)?;
    let watch = pidfd.filter(|_| matches!(watch, ExitWatch::Gone)).map_or(watch, ExitWatch::Pidfd);
    if let Some(reservation) = registry.reserve(Inode(metadata.ino()), holder.uid)? {
        let inode = metadata.ino();
        segment.count_against(holder.uid, registry.lingering.clone());
        registry.deliver(Admitted { segment, inode, owner, watch, _reservation: reservation });
    }
    Ok(())
}

/// Checks that shared memory is safe to map as a segment.
pub(super) fn check_file(file: &File) -> Result<Metadata, Refused> {
    let seals = rustix::fs::fcntl_get_seals(file).map_err(io::Error::from)?;
    if !seals.contains(SealFlags::SHRINK | SealFlags::GROW) {
        return Err(Refused(Refusal::Unsealed, "it is not sealed against shrinking and growing".into()));
    }
    if rustix::fs::fstatfs(file).map_err(io::Error::from)?.f_type != libc::TMPFS_MAGIC {
        return Err(Refused(Refusal::NotMemfd, "it is not an ordinary memfd".into()));
    }
    let metadata = file.metadata()?;
    let mut start = [0; 16];
    file.read_at(&mut start, 0)?;
    Format::precheck(metadata.size(), start)?;
    Ok(metadata)
}

/// A forked child holds its parent's segment too, so the header must name the holder.
fn owner(header: &Header, holder: SegmentHolder) -> Result<(ProcessInfo, ExitWatch), Refused> {
    let SegmentHolder { pid, uid, discovery } = holder;
    if pid.0 == 0 {
        return Err(Refused(Refusal::Unreadable, "its process is outside the daemon's PID namespace".into()));
    }
    let claimed = claims(header, holder);
    let not_owner = || Refused(Refusal::NotOwner, format!("it belongs to process {}", claimed.inner_pid));
    let watch = ExitWatch::open(pid);
    let watch = match ProcessInfo::of(pid) {
        Some(found)
            if found.inner_pid == claimed.inner_pid
                && [0, found.start_time].contains(&claimed.start_time) =>
        {
            let ProcessInfo { run, claimed_cgroups, .. } = claimed;
            let process = ProcessInfo { uid, discovery: Some(discovery), run, claimed_cgroups, ..found };
            return Ok((process, watch));
        }
        _ if discovery == Discovery::Sweep => return Err(not_owner()),
        // The sender is gone, and a later process has its PID.
        Some(found) if claimed.inner_pid == u64::from(pid.0) && claimed.start_time < found.start_time => {
            ExitWatch::Gone
        }
        Some(_) => return Err(not_owner()),
        // The sender is gone, or hidden from the daemon.
        None => watch,
    };
    let named = u32::try_from(claimed.inner_pid).ok().map(Pid).filter(|&named| named != pid);
    if named.and_then(Stat::of).is_some_and(|other| other.start_time == claimed.start_time) {
        return Err(not_owner());
    }
    Ok((claimed, watch))
}

fn claims(header: &Header, holder: SegmentHolder) -> ProcessInfo {
    ProcessInfo {
        pid: holder.pid,
        inner_pid: header.pid.get(),
        start_time: header.start_time.get(),
        uid: holder.uid,
        command: String::from_utf8_lossy(header.command.copy().bytes()).into(),
        login_session: header.login_session.get().checked_sub(1).and_then(|id| id.try_into().ok()),
        process_session: header.process_session.get().try_into().unwrap_or(0),
        lineage: Default::default(),
        run: Some(header.run.get()).filter(|&run| run != 0),
        discovery: Some(holder.discovery),
        cgroups: None,
        claimed_cgroups: Some(String::from_utf8_lossy(header.cgroup.copy().bytes()).into()),
    }
}

/// Offers a file as this very process's segment, and gives it if it is new and valid.
#[cfg(test)]
pub(crate) fn admit_own(registry: &Registry, file: &File) -> Option<Admitted> {
    let (pid, uid) = (Pid(std::process::id()), rustix::process::geteuid().as_raw());
    admit(registry, file.try_clone().ok()?, SegmentHolder { pid, uid, discovery: Discovery::Socket }, None)
        .ok()?;
    registry.take_arrivals().segments.pop()
}
