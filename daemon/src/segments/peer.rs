//! Who is at the other end of a connection.

#![allow(unsafe_code)]

use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;

use super::admit::SegmentHolder;
use crate::os::{Discovery, Pid};

/// The PID is 0 for a sender outside the daemon's PID namespace, which rustix's type cannot hold.
pub(super) fn of(stream: &UnixStream) -> SegmentHolder {
    let mut peer = libc::ucred { pid: 0, uid: u32::MAX, gid: u32::MAX };
    let mut length = libc::socklen_t::try_from(size_of_val(&peer)).unwrap_or(0);
    // SAFETY: the buffer is a `ucred` of that length. A failure leaves it naming nobody.
    unsafe {
        libc::getsockopt(
            stream.as_raw_fd(),
            libc::SOL_SOCKET,
            libc::SO_PEERCRED,
            (&raw mut peer).cast(),
            &mut length,
        )
    };
    SegmentHolder { pid: Pid(peer.pid.try_into().unwrap_or(0)), uid: peer.uid, discovery: Discovery::Socket }
}
