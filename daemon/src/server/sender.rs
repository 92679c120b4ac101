//! Confirms that the process which was examined under a client's PID is that client.
//!
//! The kernel gives the PID that a client had when it connected. The client may have exited since, left
//! the socket to a child, and the PID to a process with more rights. But HTTP/2 makes every client answer
//! the server's first frame, and the kernel names the sender of that answer too. If the examined process
//! has held the sender's PID all the while, it is the sender. This works on kernels without `SO_PEERPIDFD`.

use std::io::{self, ErrorKind, IoSliceMut};
use std::os::fd::AsRawFd;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use nix::sys::socket::{ControlMessageOwned, MsgFlags, UnixCredentials, recvmsg};
use procfs::process::Process;
use tokio::io::{AsyncRead, Interest, ReadBuf};
use tokio::net::UnixStream;
use tokio::net::unix::OwnedReadHalf;
use tokio::sync::watch;

/// Whether the sender is the examined process, once that is known.
pub type Confirmation = watch::Receiver<Option<bool>>;

/// The reading half of a connection.
pub struct ConfirmingReader {
    half: OwnedReadHalf,
    pending: Option<Pending>,
}

struct Pending {
    /// An open `/proc/PID`, which never passes to a later process with that PID.
    process: Process,
    /// The unread bytes that may have been sent before the process was examined.
    earlier_bytes: usize,
    confirmed: watch::Sender<Option<bool>>,
}

impl ConfirmingReader {
    /// `process` must have been opened before it was examined, and the server must not have written yet.
    pub fn new(half: OwnedReadHalf, process: Process) -> io::Result<(Self, Confirmation)> {
        rustix::net::sockopt::set_socket_passcred(half.as_ref(), true)?;
        let earlier_bytes = rustix::io::ioctl_fionread(half.as_ref())?.try_into().unwrap_or(usize::MAX);
        let (confirmed, confirmation) = watch::channel(None);
        Ok((Self { half, pending: Some(Pending { process, earlier_bytes, confirmed }) }, confirmation))
    }
}

impl AsyncRead for ConfirmingReader {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        let Some(pending) = &mut this.pending else { return Pin::new(&mut this.half).poll_read(cx, buffer) };
        let stream = this.half.as_ref();
        let (length, sender) = loop {
            ready!(stream.poll_read_ready(cx))?;
            match stream.try_io(Interest::READABLE, || receive(stream, buffer.initialize_unfilled())) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                received => break received?,
            }
        };
        buffer.advance(length);
        let is_later = length > pending.earlier_bytes;
        pending.earlier_bytes = pending.earlier_bytes.saturating_sub(length);
        if let Some(pid) = sender.filter(|_| is_later) {
            let is_same = pid == pending.process.pid && pending.process.open_relative("stat").is_ok();
            pending.confirmed.send_replace(Some(is_same));
            this.pending = None;
        }
        Poll::Ready(Ok(()))
    }
}

/// Bytes of one sender, and its PID if the kernel gives one. There is no room for descriptors, so none is taken.
fn receive(stream: &UnixStream, bytes: &mut [u8]) -> io::Result<(usize, Option<i32>)> {
    let (mut parts, mut room) = ([IoSliceMut::new(bytes)], nix::cmsg_space!(UnixCredentials));
    let message = recvmsg::<()>(stream.as_raw_fd(), &mut parts, Some(&mut room), MsgFlags::empty())?;
    let sender = message.cmsgs().into_iter().flatten().find_map(|control| match control {
        ControlMessageOwned::ScmCredentials(sender) => Some(sender.pid()).filter(|&pid| pid != 0),
        _ => None,
    });
    Ok((message.bytes, sender))
}
