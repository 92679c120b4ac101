//! Closes descriptors whose close may block, such as a lingering socket or a file on a stuck mount.

use std::collections::{HashMap, VecDeque};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};

use super::{descriptor_limit, lock};

const MAX_WAITING: u64 = 1 << 16;

/// Each user with something to close has a thread, so that one user delays only their own.
#[derive(Clone, Default)]
pub(crate) struct Closer(Arc<Mutex<HashMap<u32, Backlog>>>);

#[derive(Default)]
struct Backlog {
    waiting: VecDeque<OwnedFd>,
    has_thread: bool,
}

impl Closer {
    pub fn close(&self, uid: u32, descriptor: OwnedFd) {
        let mut queues = lock(&self.0);
        let queue = queues.entry(uid).or_default();
        queue.waiting.push_back(descriptor);
        if !queue.has_thread {
            let closer = self.clone();
            let work = move || std::iter::from_fn(|| closer.next(uid)).for_each(drop);
            queue.has_thread = std::thread::Builder::new().name("closer".into()).spawn(work).is_ok();
        }
    }

    /// Ends a user's connection. Closing a connection closes the descriptors that are still queued on it.
    pub fn hang_up(&self, uid: u32, stream: UnixStream) {
        let _ = stream.shutdown(Shutdown::Both);
        if rustix::io::ioctl_fionread(&stream) != Ok(0) {
            self.close(uid, stream.into());
        }
    }

    /// How many of a user's descriptors are still open.
    pub fn backlog(&self, uid: u32) -> usize {
        lock(&self.0).get(&uid).map_or(0, |queue| queue.waiting.len())
    }

    /// Whether the descriptors that are still open take a quarter of the daemon's.
    pub fn is_full(&self) -> bool {
        let queues = lock(&self.0);
        let waiting: usize = queues.values().map(|queue| queue.waiting.len()).sum();
        waiting > 0 && waiting as u64 >= MAX_WAITING.min(descriptor_limit() / 4)
    }

    fn next(&self, uid: u32) -> Option<OwnedFd> {
        let mut queues = lock(&self.0);
        let next = queues.get_mut(&uid)?.waiting.pop_front();
        if next.is_none() {
            queues.remove(&uid);
        }
        next
    }
}
