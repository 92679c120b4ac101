//! How a process registers its segment with a daemon.
//!
//! The process connects to a Unix stream socket, sends [`MAGIC`](crate::layout::MAGIC) with its descriptor
//! attached, and closes. The same message with no descriptor asks the daemon to look in `/proc`.
//!
//! A socket's queue is short, and a process that finds it full does not register. So beside its shared
//! socket a node's daemon has [`USER_QUEUES`] more, and a process tries its user's first. One user's
//! burst of processes then leaves the others' queues free.
//!
//! The daemon of `gputally run` holds a *lease* instead: while it is taking registrations, it keeps its
//! socket's modification time a few seconds in the future. A process waits for room until that time.

/// Added to the shared socket's path, it names the directory of the users' queues, which are numbered.
pub const USER_QUEUES_SUFFIX: &str = ".d";
/// A prime, so that users whose IDs differ by a round number get different queues.
pub const USER_QUEUES: u64 = 127;
/// A modification time that is further ahead is no lease: the clock has been set back.
pub const MAX_LEASE_SECONDS: u64 = 10;

/// The number of a user's queue.
pub const fn queue_of(user: u64) -> u64 {
    user % USER_QUEUES
}
