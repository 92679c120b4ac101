//! Keeps the operation behind each request handle, from its posting to its completion.
//!
//! A request that is not in the table is not modelled. Only one thread at a time may use a request, but MPI can
//! give a handle out again before the thread that completed it has come here. Each entry therefore counts its uses.

use gputally_abi::mpi::communicator_flag::{UNCOUNTED, UNTRACKED};
use gputally_abi::mpi::operation_flag::{DOUBTFUL, INACTIVE, PAIRED, PERSISTENT};
use gputally_abi::mpi::{Entry, Kind, Operation, RECEIVED, SENT, USES, request_key};

use super::rank::Rank;

impl Rank {
    #[inline(always)]
    fn request(self, handle: u64, is_second: bool) -> Option<&'static Entry> {
        self.0.requests.find(request_key(handle, is_second))
    }

    /// Whether a handle stands for no work: it is null, or was complete from the start.
    #[inline(always)]
    pub fn is_empty(self, handle: u64) -> bool {
        handle == self.0.head.null_request.settled() || self.0.head.is_complete(handle)
    }

    /// The entries of a request's operations.
    pub fn entries(self, handle: u64) -> impl Iterator<Item = &'static Entry> {
        let first = self.request(handle, false);
        let second =
            first.filter(|first| first.operation.get().has(PAIRED)).and_then(|_| self.request(handle, true));
        first.into_iter().chain(second)
    }

    #[inline(always)]
    pub fn insert(self, handle: u64, is_second: bool, operation: Operation) {
        if operation.kind() == Kind::Unknown || self.is_empty(handle) {
            return;
        }
        let key = request_key(handle, is_second);
        if !self.is_shared() && self.0.requests.is_bucket_vacant(key) {
            return fill(self.0.requests.likeliest(key), key, operation);
        }
        self.insert_anywhere(key, operation);
    }

    #[inline(never)]
    fn insert_anywhere(self, key: u64, operation: Operation) {
        if self.0.requests.find(key).is_some_and(|entry| use_again(entry, key, operation)) {
            return;
        }
        let Some(entry) = self.0.requests.claim(key, self.is_shared()) else {
            self.0.head.overflowed.set(1);
            return self.distrust(operation);
        };
        fill(entry, key, operation);
    }

    /// Ends one use of an entry.
    #[inline(always)]
    fn release(self, entry: &Entry) {
        // A retry follows only another thread's change.
        loop {
            let word = entry.key.get();
            let is_done = match word & USES {
                0 => true,
                1 => self.0.requests.remove(entry, word, self.is_shared()),
                _ => entry.key.replace(word, word - 1),
            };
            if is_done {
                return;
            }
        }
    }

    /// Ends a request that a wait or a test has completed. False if it was null or inactive, so that nothing ended.
    #[inline(always)]
    pub fn complete(self, handle: u64) -> bool {
        if self.is_empty(handle) {
            return handle != self.0.head.null_request.settled();
        }
        let key = request_key(handle, false);
        let entry = self.0.requests.likeliest(key);
        let is_plain = || !entry.operation.get().has(PERSISTENT | PAIRED | INACTIVE);
        if !self.is_shared() && entry.key.settled() == key | 1 && is_plain() {
            entry.key.set(0);
            return true;
        }
        self.complete_anywhere(handle)
    }

    #[inline(never)]
    fn complete_anywhere(self, handle: u64) -> bool {
        let Some(entry) = self.request(handle, false) else { return true };
        let operation = entry.operation.get();
        if operation.has(PERSISTENT) && entry.key.get() & USES == 1 {
            entry.operation.set(operation.with(INACTIVE));
        } else {
            if operation.has(PAIRED) {
                self.release_second(handle);
            }
            self.release(entry);
        }
        !operation.has(INACTIVE)
    }

    #[cold]
    fn release_second(self, handle: u64) {
        self.request(handle, true).inspect(|entry| self.release(entry));
    }

    /// Notes that a request is complete, though the program keeps it. False if that was known.
    pub fn note_complete(self, handle: u64) -> bool {
        let mut is_news = !self.is_empty(handle);
        for entry in self.entries(handle) {
            is_news = !entry.operation.get().has(INACTIVE);
            entry.operation.set(entry.operation.get().with(INACTIVE));
        }
        is_news
    }

    #[inline(always)]
    pub fn start(self, handle: u64) {
        if let Some(entry) = self.request(handle, false).filter(|entry| entry.operation.get().has(PERSISTENT))
        {
            let message = entry.operation.get().without(INACTIVE | DOUBTFUL);
            let side = if message.kind() == Kind::Receive { RECEIVED } else { SENT };
            entry.operation.set(self.count(message, side));
        }
    }

    /// Follows a persistent request to the new handle that `MPI_Start` has given it.
    #[cold]
    pub fn rehandle(self, old: u64, new: u64) {
        if let Some(entry) = self.request(old, false) {
            self.insert(new, false, entry.operation.get());
            self.release(entry);
        }
    }

    pub fn cancel(self, handle: u64) {
        for entry in self.entries(handle) {
            self.flag(entry.operation.get(), UNCOUNTED);
            entry.operation.set(entry.operation.get().with(DOUBTFUL));
        }
    }

    pub fn free_request(self, handle: u64) {
        for entry in self.entries(handle) {
            if !entry.operation.get().has(INACTIVE) {
                self.flag(entry.operation.get(), UNTRACKED);
            }
            self.release(entry);
        }
    }

    /// Drops a request whose fate will not be seen.
    #[cold]
    pub fn lose(self, handle: u64) {
        for entry in self.entries(handle) {
            self.distrust(entry.operation.get());
            self.release(entry);
        }
    }
}

/// Gives a vacant or newly claimed entry its first use.
#[inline(always)]
fn fill(entry: &Entry, key: u64, operation: Operation) {
    entry.operation.set(operation);
    entry.poller.set(0);
    entry.key.publish(key | 1);
}

/// Gives a handle that is in use to its newest operation. False if the entry has gone meanwhile.
#[inline(never)]
fn use_again(entry: &Entry, key: u64, operation: Operation) -> bool {
    loop {
        let word = entry.key.get();
        if word & !USES != key {
            return false;
        }
        if word & USES == USES || entry.key.replace(word, word + 1) {
            break;
        }
    }
    // A receive that shares its handle is complete, and so is seen to be matched. An eager send is not.
    entry.operation.set(if operation.kind() == Kind::Receive { operation } else { operation.with(DOUBTFUL) });
    entry.poller.set(0);
    true
}
