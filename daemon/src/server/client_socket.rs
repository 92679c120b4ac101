//! A client's connection to the Unix socket, from which the server takes bytes and never a descriptor.
//!
//! A client can attach descriptors to its bytes. Whichever thread reads those bytes, or closes the connection
//! with them unread, closes the descriptors too, and a close can block for as long as the client likes. So a
//! connection that carries a descriptor is ended unread, and the [`Closer`] closes it.

use std::io::{self, ErrorKind, IoSliceMut};
use std::os::fd::AsRawFd;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use nix::sys::socket::{ControlMessageOwned, MsgFlags, UnixCredentials, recvmsg};
use procfs::process::Process;
use rustix::net::sockopt;
use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf};
use tokio::net::UnixStream;
use tokio::net::unix::UCred;

use super::sender::{Confirmation, SenderCheck};
use crate::os::Closer;

pub struct ClientSocket {
    /// `None` only during the drop.
    stream: Option<UnixStream>,
    closer: Closer,
    uid: u32,
    /// `None` once the sender is known, or if nobody asks.
    check: Option<SenderCheck>,
}

impl ClientSocket {
    /// The socket, and who connected.
    pub fn new(stream: UnixStream, closer: Closer) -> io::Result<(Self, UCred)> {
        let peer = stream.peer_cred();
        let uid = peer.as_ref().map_or(u32::MAX, UCred::uid);
        let socket = Self { stream: Some(stream), closer, uid, check: None };
        sockopt::set_socket_passcred(socket.stream()?, true)?;
        // A read would otherwise discard an out-of-band byte, and close its descriptors, which no peek has shown.
        sockopt::set_socket_oobinline(socket.stream()?, true)?;
        Ok((socket, peer?))
    }

    /// `process` must have been opened before it was examined, and the server must not have written yet.
    pub fn confirm_sender(&mut self, process: Process) -> io::Result<Confirmation> {
        let unread = rustix::io::ioctl_fionread(self.stream()?)?.try_into().unwrap_or(usize::MAX);
        let (check, confirmation) = SenderCheck::new(process, unread);
        self.check = Some(check);
        Ok(confirmation)
    }

    fn stream(&self) -> io::Result<&UnixStream> {
        self.stream.as_ref().ok_or_else(|| ErrorKind::NotConnected.into())
    }

    fn writer(&mut self) -> io::Result<Pin<&mut UnixStream>> {
        self.stream.as_mut().map(Pin::new).ok_or_else(|| ErrorKind::NotConnected.into())
    }
}

impl Drop for ClientSocket {
    fn drop(&mut self) {
        if let Some(Ok(stream)) = self.stream.take().map(UnixStream::into_std) {
            self.closer.hang_up(self.uid, stream);
        }
    }
}

impl AsyncRead for ClientSocket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let stream = self.stream()?;
        let (length, sender) = loop {
            ready!(stream.poll_read_ready(cx))?;
            match stream.try_io(Interest::READABLE, || receive(stream, buffer.initialize_unfilled())) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                received => break received?,
            }
        };
        buffer.advance(length);
        self.check = self.check.take().and_then(|check| check.after_read(length, sender));
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for ClientSocket {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.writer()?.poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.writer()?.poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.writer()?.poll_shutdown(cx)
    }
}

/// Reads bytes of one sender, and gives their number and the sender's PID, if the kernel names one.
/// Bytes that come with descriptors are an error, and stay unread.
fn receive(stream: &UnixStream, bytes: &mut [u8]) -> io::Result<(usize, Option<i32>)> {
    // The credentials fill this room, so the kernel reports descriptors as cut off, and installs none.
    let (mut parts, mut room) = ([IoSliceMut::new(bytes)], nix::cmsg_space!(UnixCredentials));
    let message = recvmsg::<()>(stream.as_raw_fd(), &mut parts, Some(&mut room), MsgFlags::MSG_PEEK)?;
    if message.flags.contains(MsgFlags::MSG_CTRUNC) {
        return Err(io::Error::new(ErrorKind::InvalidData, "the client has sent a descriptor"));
    }
    let sender = message.cmsgs().into_iter().flatten().find_map(|control| match control {
        ControlMessageOwned::ScmCredentials(sender) => Some(sender.pid()).filter(|&pid| pid != 0),
        _ => None,
    });
    let peeked = message.bytes;
    Ok((rustix::io::read(stream, &mut bytes[..peeked])?, sender))
}
