//! The sockets on which registrations queue up, and what a full one means. `gputally_abi::sockets` has the
//! protocol.

use std::collections::BTreeSet;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::time::{Duration, Instant, SystemTime};

use gputally_abi::sockets::queue_of;
use gputally_model::Nanos;
use nix::sys::socket::{getsockopt, sockopt};
use rustix::buffer::spare_capacity;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::fs::{AtFlags, CWD, Timespec, Timestamps};

use super::admit::SegmentHolder;
use crate::os::{Discovery, Pid, monotonic};

/// Descriptors that queue up count against their senders' limits, so each queue is short.
pub(crate) const BACKLOG: u8 = 128;
/// How long a stopped `gputally run` can hold up its command's new processes.
const LEASE: Duration = Duration::from_secs(3);
pub(super) const RENEW_LEASE_EVERY: Duration = Duration::from_millis(500);

/// A daemon's listening sockets.
pub(crate) struct Listeners {
    pub shared: UnixListener,
    /// Each with its number.
    pub for_users: Vec<(u64, UnixListener)>,
    /// The shared socket's path, if processes are to wait for room in its queue.
    pub leased: Option<PathBuf>,
}

/// Some processes may have failed to register, and be gone before the sweep of `/proc` finds them.
pub(crate) struct Missed {
    /// When the daemon began to take the registrations that came before theirs.
    pub since: Nanos,
    queue: Option<u64>,
    senders: BTreeSet<u32>,
}

impl Missed {
    pub(super) fn one_of(user: u32) -> Self {
        Self { since: monotonic(), queue: None, senders: [user].into() }
    }

    pub(super) fn has_users_of(&self, other: &Self) -> bool {
        self.queue == other.queue && self.senders.is_superset(&other.senders)
    }

    /// Whether the processes may be this user's.
    pub fn concerns(&self, user: u32) -> bool {
        self.senders.contains(&user) || self.queue == Some(queue_of(user.into()))
    }
}

struct Queue {
    listener: UnixListener,
    number: Option<u64>,
    /// The connections that have been taken since the queue was last found empty.
    streak: Option<(usize, Missed)>,
}

struct Lease {
    socket: PathBuf,
    renewed: Option<Instant>,
    /// The lease has run out since the queue was last found empty.
    has_lapsed: bool,
}

pub(super) struct Queues {
    queues: Vec<Queue>,
    /// Readable while any queue holds a connection.
    pub waiting: OwnedFd,
    /// The connections that a full queue holds.
    capacity: usize,
    lease: Option<Lease>,
}

impl Queues {
    pub fn new(Listeners { shared, for_users, leased }: Listeners) -> io::Result<Self> {
        let all =
            for_users.into_iter().map(|(number, listener)| (Some(number), listener)).chain([(None, shared)]);
        let queues: Vec<_> = all.map(|(number, listener)| Queue { listener, number, streak: None }).collect();
        let waiting = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        for (index, queue) in (0..).zip(&queues) {
            epoll::add(&waiting, &queue.listener, EventData::new_u64(index), EventFlags::IN)?;
        }
        let kernel_limit = std::fs::read_to_string("/proc/sys/net/core/somaxconn").ok();
        let kernel_limit = kernel_limit.and_then(|text| text.trim().parse().ok()).unwrap_or(usize::MAX);
        let lease = leased.map(|socket| Lease { socket, renewed: None, has_lapsed: false });
        let mut queues = Self { queues, waiting, capacity: kernel_limit.min(BACKLOG.into()) + 1, lease };
        queues.renew_lease();
        Ok(queues)
    }

    pub fn has_lease(&self) -> bool {
        self.lease.is_some()
    }

    /// The indices of the queues that hold a connection.
    pub fn ready(&mut self) -> Vec<usize> {
        let mut events = Vec::with_capacity(self.queues.len());
        let _ = epoll::wait(&self.waiting, spare_capacity(&mut events), Some(&Timespec::default()));
        if events.is_empty() {
            self.renew_lease();
        }
        events.iter().filter_map(|event| event.data.u64().try_into().ok()).collect()
    }

    /// Takes a queue's next connection. `None` if it is empty.
    pub fn accept(&mut self, index: usize) -> io::Result<Option<(UnixStream, SegmentHolder)>> {
        let Queue { listener, number, streak } = &mut self.queues[index];
        let stream = match listener.accept() {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(None),
            accepted => accepted?.0,
        };
        // The PID is 0 for a sender outside the daemon's PID namespace, which rustix's type cannot hold.
        let peer = getsockopt(&stream, sockopt::PeerCredentials);
        let (pid, uid) = peer.map_or((0, u32::MAX), |peer| (peer.pid().try_into().unwrap_or(0), peer.uid()));
        let sender = SegmentHolder { pid: Pid(pid), uid, discovery: Discovery::Socket };
        let fresh = || (0, Missed { since: monotonic(), queue: *number, senders: BTreeSet::new() });
        let (count, missed) = streak.get_or_insert_with(fresh);
        *count += 1;
        missed.senders.insert(sender.uid);
        self.renew_lease();
        Ok(Some((stream, sender)))
    }

    /// Says who may have found a queue full. Ask once it is empty, or has given more than a full one holds.
    pub fn take_missed(&mut self, index: usize) -> Option<Missed> {
        let (count, missed) = self.queues[index].streak.take()?;
        let have_waited = self.lease.as_mut().is_some_and(|lease| !std::mem::take(&mut lease.has_lapsed));
        (count >= self.capacity && !have_waited).then_some(missed)
    }

    fn renew_lease(&mut self) {
        let Some(lease) = &mut self.lease else { return };
        if lease.renewed.is_some_and(|renewed| renewed.elapsed() < RENEW_LEASE_EVERY) {
            return;
        }
        let (now, until) = (Instant::now(), SystemTime::now() + LEASE);
        let until = until.duration_since(SystemTime::UNIX_EPOCH).ok().and_then(|time| time.try_into().ok());
        let is_renewed = until.is_some_and(|until| {
            let times = Timestamps { last_access: until, last_modification: until };
            rustix::fs::utimensat(CWD, &lease.socket, &times, AtFlags::empty()).is_ok()
        });
        let before = lease.renewed.replace(now);
        lease.has_lapsed |= !is_renewed || before.is_some_and(|before| before.elapsed() >= LEASE);
    }
}
