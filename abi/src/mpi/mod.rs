//! The optional part of a segment that tells what an MPI rank has posted and waits for.
//!
//! A thread first shows its call as [`Status::Opaque`], then changes the tables, and only then says what it
//! waits for. So a thread that is stopped or killed between two stores claims no wait that it does not have.

#![allow(unsafe_code)]

mod operation;
mod table;

pub use self::operation::{Envelope, Kind, Operation, OperationWords, Run, operation_flag};
use self::table::entries_in;
pub use self::table::{Entry, Table, TableHead};
use crate::codes::codes;
use crate::layout::{Part, SLOTS, segment_size};
use crate::read::Format;
use crate::word::{AnyBits, Text, Word};

/// Places in the table of communicators. Place 0 is never used.
pub const COMMUNICATORS: usize = 1024;
/// The place of `MPI_COMM_WORLD`.
pub const WORLD: usize = 1;
/// The place of `MPI_COMM_SELF`.
pub const SELF: usize = 2;
/// The collectives that a communicator remembers.
pub const RECENT: usize = 8;
/// Words for communicators' members and for the request handles of threads' calls.
pub const POOL_WORDS: usize = 1 << 17;
/// Entries in the table of channels.
pub const CHANNELS: usize = entries_in(4);
/// Entries in the table of requests.
pub const REQUESTS: usize = entries_in(5);
/// The most ranks in `MPI_COMM_WORLD`.
pub const MAX_RANKS: u32 = (1 << 21) - 1;

/// The whole part.
#[repr(C, align(4096))]
pub struct Tables {
    /// The rank, and how much of each array is in use.
    pub head: Head,
    /// Indexed by [`Envelope::communicator`].
    pub communicators: [Communicator; COMMUNICATORS],
    /// One for each thread slot.
    pub waiters: [Waiter; SLOTS],
    /// What [`Span`]s point into.
    pub pool: [Word; POOL_WORDS],
    /// From a communicator's handle to its place. Only the shim reads this.
    pub handles: Table<{ entries_in(3) }, 0>,
    /// From an [`Envelope`] to the counts at [`SENT`] and [`RECEIVED`].
    pub channels: Table<CHANNELS, 0>,
    /// From a [`request_key`] to [`Entry::operation`] and [`Entry::poller`].
    pub requests: Table<REQUESTS, USES>,
}

/// The value of a channel that counts its sends.
pub const SENT: usize = 0;
/// The value of a channel that counts its receives.
pub const RECEIVED: usize = 1;

/// The bits of a request's key that count the requests with its handle. An MPI may give one handle to all
/// sends that completed at once. The count is 0 while the entry is being written.
pub const USES: u64 = (1 << 14) - 1;

/// The key of a request's operation. Only `MPI_Isendrecv` has a second one.
#[inline(always)]
pub const fn request_key(handle: u64, is_second: bool) -> u64 {
    handle << 16 | (is_second as u64) << 15 | (USES + 1)
}

codes! {
    /// Whether the tables are kept, or why not. Zero until `MPI_Init` has returned.
    enum Phase {
        /// The tables are kept.
        Running = 1,
        /// `MPI_Finalize` has returned, and the tables stay as they were.
        Finished = 2,
        /// The shim does not know the MPI's handles and constants.
        UnknownAbi = 3,
        /// The process has loaded several MPIs, whose handles cannot be told apart.
        SeveralMpis = 4,
        /// The program communicates through names that the shim does not wrap.
        Bypassed = 5,
        /// A collective failed, and so may or may not have taken its number.
        CollectiveFailed = 6,
        /// There are more than [`MAX_RANKS`] or too many error handlers, or a call had more requests than the pool holds.
        TooLarge = 7,
        /// One thread had several calls open, as user-level threads do.
        Interleaved = 8,
    }

    /// What a [`Waiter`] does.
    enum Status {
        /// The thread is outside MPI.
        Idle = 0,
        /// The thread is in a call that is not modelled.
        Opaque = 1,
        /// The thread posts its `operations`, but does not wait for them.
        Posting = 2,
        /// The thread needs all of its `operations`.
        Blocked = 3,
        /// The thread acts on its `requests`, but does not wait for them.
        Handling = 4,
        /// The thread needs all of its `requests`.
        WaitsForAll = 5,
        /// The thread needs one of its `requests`.
        WaitsForAny = 6,
        /// The thread is in a poll, or its latest calls were polls that found nothing.
        Polling = 7,
    }
}

/// What holds for the whole rank.
#[repr(C, align(64))]
pub struct Head {
    /// A [`Phase`], published after the rest.
    pub phase: Word,
    /// The bits of a machine word that a handle has in C.
    pub handle_mask: Word,
    /// The handle of `MPI_COMM_WORLD`.
    pub world: Word,
    /// 1 under `MPI_THREAD_MULTIPLE`.
    pub thread_multiple: Word,
    /// `MPI_REQUEST_NULL`.
    pub null_request: Word,
    /// A mask, and the value under it of the handles that only complete requests have.
    pub complete_request: [Word; 2],
    /// `MPI_PROC_NULL`, `MPI_ANY_SOURCE` and `MPI_ANY_TAG`, each as 32 bits.
    pub constants: [Word; 3],
    /// A hash of the launcher's name for the launch, or 0.
    pub launch: Word,
    /// The rank in `MPI_COMM_WORLD`.
    pub rank: Word,
    /// 1 once the rank will post nothing more.
    pub finalized: Word,
    /// 1 once a request or a communicator has found no room.
    pub overflowed: Word,
    /// Messages that matched probes have taken, less those that `MPI_Mrecv` has received.
    pub matched_messages: Word,
    /// The high-water mark of [`Tables::communicators`]. Like the next two, it can pass the capacity.
    pub communicators: Word,
    /// The high-water mark of [`Tables::waiters`].
    pub waiters: Word,
    /// The high-water mark of [`Tables::pool`].
    pub pool: Word,
    /// The threads that were started during `MPI_Init`, up to the first zero.
    pub library_threads: [Word; 62],
}

impl Head {
    /// Whether a handle is that of a request which was complete when it was made.
    #[inline(always)]
    pub fn is_complete(&self, request: u64) -> bool {
        request & self.complete_request[0].settled() == self.complete_request[1].settled()
    }
}

/// A stretch of [`Tables::pool`]. Its owner keeps it for good, or leaves it for a larger one.
#[repr(C)]
pub struct Span {
    /// The first word.
    pub start: Word,
    /// The words in use.
    pub length: Word,
    /// The words that it has.
    pub capacity: Word,
}

/// Bits of [`Communicator::flags`]. A place with none is vacant.
pub mod communicator_flag {
    /// A thread is filling or emptying the place.
    pub const CLAIMED: u64 = 1;
    /// The place holds a communicator.
    pub const READY: u64 = 1 << 1;
    /// The program has freed the communicator, but an operation still uses it.
    pub const FREED: u64 = 1 << 2;
    /// The channels may be wrong.
    pub const UNCOUNTED: u64 = 1 << 3;
    /// A receive with a wildcard was posted.
    pub const WILDCARDS: u64 = 1 << 4;
    /// A transfer may be under way that no operation shows.
    pub const UNTRACKED: u64 = 1 << 5;
    /// A matched probe has taken a message.
    pub const MATCHED_PROBES: u64 = 1 << 6;
}

/// An intracommunicator whose making was seen.
#[repr(C, align(64))]
pub struct Communicator {
    /// Bits from [`communicator_flag`].
    pub flags: Word,
    /// The number of members.
    pub size: Word,
    /// The collectives that the rank has entered.
    pub entered: Word,
    /// The same for all members.
    pub id: Word,
    /// A [`Run`] in each word, in the order of the members' ranks in this communicator.
    pub members: Span,
    spare: Word,
    /// Collective `n` as [`Operation::brief`], at `n` modulo the length.
    pub recent: [Word; RECENT],
    /// The name that the program gave it.
    pub name: Text<8>,
}

/// Bits of [`Waiter::polls`].
pub mod poll_flag {
    /// A poll has found nothing.
    pub const FAILED: u64 = 1;
    /// Every poll was the same `MPI_Testall`.
    pub const NEEDS_ALL: u64 = 1 << 1;
    /// A poll was for something that is not modelled.
    pub const UNKNOWN: u64 = 1 << 2;
    /// The waiter's `requests` have its stamp already.
    pub const STAMPED: u64 = 1 << 3;
    /// The waiter's `requests` are those of the poll before.
    pub const REPEATED: u64 = 1 << 4;
    /// The bits that hold the tick at which the series began.
    pub const BEGAN: u64 = !0xff;
}

/// One thread's latest MPI call. Only that thread writes here.
#[repr(C, align(64))]
pub struct Waiter {
    /// A [`Status`].
    pub status: Word,
    /// The calls that were begun. A series of polls counts once.
    pub calls: Word,
    /// The call's [`Activity`](crate::layout::Activity).
    pub activity: Word,
    /// The call's return address.
    pub caller: Word,
    /// When the call began, in ticks.
    pub since: Word,
    /// What the call posts. While polling, the first is the widest probe.
    pub operations: [OperationWords; 2],
    /// The C handles of the call's requests, unless the length is 1.
    pub requests: Span,
    /// The C handle of the call's only request.
    pub request: Word,
    /// Bits from [`poll_flag`].
    pub polls: Word,
    /// How many entries the series of polls has given its [`poll_stamp`].
    pub stamped: Word,
    /// The thread's ID. The slot may have gone to another thread since.
    pub thread: Word,
    /// The shim's own name for the function that is open.
    pub function: Word,
}

impl Waiter {
    /// What the thread does, if that is a known code.
    #[inline(always)]
    pub fn status(&self) -> Option<Status> {
        Status::from_code(self.status.get())
    }
}

/// What a series of polls leaves in [`Entry::poller`], given its waiter's place and count of calls.
#[inline(always)]
pub const fn poll_stamp(place: usize, calls: u64) -> u64 {
    calls.wrapping_mul(SLOTS as u64).wrapping_add(place as u64)
}

/// The place of the [`Tables`] among the header's parts. They are optional, and follow the ring.
pub const MPI_PART: usize = Part::ALL.len();

/// The shape of the [`Tables`], as [`Part::shape`] gives the others'.
pub const fn mpi_shape(records: usize) -> [usize; 3] {
    [segment_size(records), size_of::<Tables>(), 1]
}

impl Format {
    /// Where the [`Tables`] start, if the segment has them.
    pub fn mpi(&self) -> Option<usize> {
        (self.optional[0] == mpi_shape(self.records)).then_some(segment_size(self.records))
    }
}

// SAFETY: each is made of words alone.
unsafe impl AnyBits for Head {}
// SAFETY: as above.
unsafe impl AnyBits for Communicator {}
// SAFETY: as above.
unsafe impl AnyBits for Waiter {}
// SAFETY: as above.
unsafe impl AnyBits for Entry {}
// SAFETY: as above.
unsafe impl AnyBits for TableHead {}
