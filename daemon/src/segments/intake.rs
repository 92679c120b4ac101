//! Takes the segments that come on the daemon's sockets. Nothing here waits for a client.

use std::io::IoSliceMut;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use gputally_abi::layout::MAGIC;
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};

use super::admit::{self, SegmentHolder};
use super::queues::{Missed, Queues, RENEW_LEASE_EVERY};
use super::refusal::Refusal;
use super::registry::{Refused, Registry};
use super::sweep::Request;
use crate::os::{Closer, Waker};

/// How long a client has to send its message.
const SEND_TIMEOUT: Duration = Duration::from_secs(10);
/// The wait when no connection can be taken.
const PAUSE: Duration = Duration::from_millis(100);
/// The most silent connections, and the most descriptors waiting to be closed, for each user.
const WAITING_FOR_EACH_USER: usize = 128;
/// More than the socket's backlog, so that one round takes all that was waiting.
const ACCEPTS_IN_A_ROUND: usize = 256;
/// While so many segments wait for the collector, processes that can wait are left in their queue.
const MAX_WAITING_SEGMENTS: usize = 64;
/// The most descriptors in one message. Any that did not fit would be closed on this thread.
const MAX_DESCRIPTORS: usize = 253;

struct Client {
    stream: UnixStream,
    sender: SegmentHolder,
    since: Instant,
}

pub(super) struct Intake {
    queues: Queues,
    registry: Arc<Registry>,
    sweep: mpsc::SyncSender<Request>,
    closer: Closer,
    /// Oldest first.
    silent: Vec<Client>,
    /// The log has said that connections had to wait for the closer.
    has_paused: bool,
}

impl Intake {
    pub fn new(queues: Queues, registry: Arc<Registry>, sweep: mpsc::SyncSender<Request>) -> Self {
        Self { queues, registry, sweep, closer: Closer::default(), silent: Vec::new(), has_paused: false }
    }

    /// Serves until `stop` is woken, and then one round more.
    pub fn run(mut self, stop: &Waker) {
        loop {
            let mut polled =
                vec![PollFd::new(stop, PollFlags::IN), PollFd::new(&self.queues.waiting, PollFlags::IN)];
            polled.extend(self.silent.iter().map(|client| PollFd::new(&client.stream, PollFlags::IN)));
            let has_timers = !self.silent.is_empty() || self.queues.has_lease();
            let timeout = RENEW_LEASE_EVERY.try_into().ok().filter(|_| has_timers);
            let _ = rustix::event::poll(&mut polled, timeout.as_ref());
            let is_readable: Vec<_> = polled[2..].iter().map(|client| !client.revents().is_empty()).collect();
            let stopping = stop.take();
            for (client, is_readable) in std::mem::take(&mut self.silent).into_iter().zip(is_readable) {
                if is_readable || stopping || client.since.elapsed() > SEND_TIMEOUT {
                    self.serve(client);
                } else {
                    self.silent.push(client);
                }
            }
            if !stopping && self.queues.has_lease() && self.registry.waiting() > MAX_WAITING_SEGMENTS {
                std::thread::sleep(Duration::from_millis(1));
                continue;
            }
            self.queues.ready().into_iter().for_each(|queue| self.accept(queue));
            if stopping {
                return std::mem::take(&mut self.silent).into_iter().for_each(|client| self.hang_up(client));
            }
        }
    }

    fn accept(&mut self, queue: usize) {
        for _ in 0..ACCEPTS_IN_A_ROUND {
            // Even turning a client away can leave a descriptor to close.
            if self.closer.is_full() {
                if !std::mem::replace(&mut self.has_paused, true) {
                    tracing::warn!(
                        "clients have sent too many descriptors whose close blocks; \
                         while that lasts, processes are found only through /proc"
                    );
                }
                return std::thread::sleep(PAUSE);
            }
            match self.queues.accept(queue) {
                Ok(Some((stream, sender))) => self.serve(Client { stream, sender, since: Instant::now() }),
                Ok(None) => break,
                // Out of descriptors. Clients keep their places in the backlog meanwhile.
                Err(_) => return std::thread::sleep(PAUSE),
            }
        }
        if let Some(missed) = self.queues.take_missed(queue) {
            self.registry.note_missed(missed);
        }
    }

    fn serve(&mut self, client: Client) {
        let sender = client.sender;
        if self.closer.backlog(sender.uid) > WAITING_FOR_EACH_USER {
            return self.reject(client, Refusal::Limit, "its user's stray descriptors are not closed yet");
        }
        let (length, is_registration, mut descriptors) = match receive(&client.stream) {
            Ok(received) => received,
            Err(Errno::AGAIN | Errno::INTR) => return self.wait_for(client),
            Err(_) => return self.hang_up(client),
        };
        let pidfd = crate::os::peer_pidfd(&client.stream);
        self.hang_up(client);
        let refuse = |kind, reason: &str| self.refuse(sender, kind, reason);
        match descriptors.len() {
            // The client hung up, as one does that only checks for a daemon.
            _ if length == 0 => {}
            _ if !is_registration => refuse(Refusal::BadMessage, "the message is not a registration"),
            0 => {
                if self.sweep.try_send(Request::LookAt(sender)).is_err() {
                    self.registry.note_missed(Missed::one_of(sender.uid));
                }
            }
            1 if admit::is_shared_memory(&descriptors[0]) => {
                admit::received(&self.registry, descriptors.remove(0), sender, pidfd);
            }
            1 => refuse(Refusal::NotMemfd, "the descriptor is not a memfd"),
            _ => refuse(Refusal::BadMessage, "the message has more than one descriptor"),
        }
        descriptors.into_iter().for_each(|stray| self.closer.close(sender.uid, stray));
    }

    fn wait_for(&mut self, client: Client) {
        if client.since.elapsed() > SEND_TIMEOUT {
            return self.reject(client, Refusal::BadMessage, "it connected and sent nothing");
        }
        let uid = client.sender.uid;
        self.silent.push(client);
        // In a burst, many processes lose the CPU between connecting and sending, and `run` counts them all.
        if self.queues.has_lease() {
            return;
        }
        let mut theirs = self.silent.iter().enumerate().filter(|(_, client)| client.sender.uid == uid);
        if let Some((oldest, _)) = theirs.next().filter(|_| theirs.count() >= WAITING_FOR_EACH_USER) {
            let oldest = self.silent.remove(oldest);
            self.reject(oldest, Refusal::Limit, "its user has too many silent connections");
        }
    }

    fn reject(&self, client: Client, kind: Refusal, reason: &str) {
        self.refuse(client.sender, kind, reason);
        self.registry.note_missed(Missed::one_of(client.sender.uid));
        self.hang_up(client);
    }

    fn refuse(&self, sender: SegmentHolder, kind: Refusal, reason: &str) {
        self.registry.refuse(sender.pid, sender.uid, None, Refused(kind, reason.into()));
    }

    fn hang_up(&self, client: Client) {
        self.closer.hang_up(client.sender.uid, client.stream);
    }
}

/// The message's length, whether it is a registration, and its descriptors.
fn receive(stream: &UnixStream) -> Result<(usize, bool, Vec<OwnedFd>), Errno> {
    // A read would otherwise discard an out-of-band byte, and close its descriptors on this thread.
    rustix::net::sockopt::set_socket_oobinline(stream, true)?;
    let mut bytes = [0; size_of_val(&MAGIC)];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
    let length = rustix::net::recvmsg(stream, &mut [IoSliceMut::new(&mut bytes)], &mut control, flags)?.bytes;
    let mut descriptors = Vec::new();
    for message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(rights) = message {
            descriptors.extend(rights);
        }
    }
    Ok((length, bytes == MAGIC.to_ne_bytes(), descriptors))
}
