//! What the sockets and the sweep share: which segments are known, and what waits for the collector.

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};
use std::io;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use gputally_abi::read::Invalid;
use gputally_model::report::Adapter;

use super::admit::Admitted;
use super::lingering::LingeringSegments;
use super::queues::Missed;
use super::refusal::Refusal;
use super::torch_ranks::TorchRank;
use crate::os::{Pid, ProcessInfo, Waker, descriptor_limit, lock};

/// For each user: the segments that are being read or that linger, and the ranks that are watched without one.
const PROCESSES_FOR_EACH_USER: u64 = 4096;
/// How many ended and refused segments are remembered, so that each counts once.
const REMEMBERED: usize = 8192;
/// Refusals, or notes of another kind, that may wait to be given to their jobs.
const WAITING_NOTES: usize = 256;
/// Each user's refusals get this many lines in the log in each [`LOG_PERIOD`].
const LOG_LINES: u32 = 20;
const LOG_PERIOD: Duration = Duration::from_secs(60);

/// A memfd's inode number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Inode(pub u64);

/// Why something was refused.
#[derive(Debug)]
pub(super) struct Refused(pub Refusal, pub String);

impl From<Invalid> for Refused {
    fn from(invalid: Invalid) -> Self {
        let kind = match invalid {
            Invalid::Truncated(_) => Refusal::Truncated,
            Invalid::Oversized(_) => Refusal::Oversized,
            Invalid::Version(_) => Refusal::Version,
            Invalid::Unfinished | Invalid::Garbage | Invalid::Header(_) => Refusal::Garbage,
        };
        Self(kind, invalid.to_string())
    }
}

impl From<io::Error> for Refused {
    fn from(error: io::Error) -> Self {
        Self(Refusal::Unreadable, format!("the daemon cannot read it: {error}"))
    }
}

/// The latest [`REMEMBERED`] inodes.
#[derive(Default)]
struct Recent {
    members: HashSet<Inode>,
    order: VecDeque<Inode>,
}

impl Recent {
    /// Whether the inode is new.
    fn insert(&mut self, inode: Inode) -> bool {
        if !self.members.insert(inode) {
            return false;
        }
        if self.order.len() == REMEMBERED {
            self.order.pop_front().map(|oldest| self.members.remove(&oldest));
        }
        self.order.push_back(inode);
        true
    }
}

#[derive(Default)]
struct Bookkeeping {
    open: HashSet<Inode>,
    open_by_user: HashMap<u32, u64>,
    ended: Recent,
    refused: Recent,
    accepted: u64,
    refusals: BTreeMap<Refusal, u64>,
    log_period: Option<Instant>,
    logged_by_user: HashMap<u32, u32>,
}

/// What has come since the collector last looked.
#[derive(Default)]
pub(crate) struct Arrivals {
    pub segments: Vec<Admitted>,
    /// Whose segments were refused, and why.
    pub refusals: Vec<(ProcessInfo, Arc<str>)>,
    /// Processes with no segment, and their runtime that is not measured.
    pub unmeasured: Vec<(ProcessInfo, Adapter)>,
    /// A rank without a reservation counts only if its segment has been taken.
    pub torch_ranks: Vec<(TorchRank, Option<Reservation>)>,
    pub missed: Vec<Missed>,
}

impl Arrivals {
    pub fn is_empty(&self) -> bool {
        self.segments.is_empty()
            && self.refusals.is_empty()
            && self.unmeasured.is_empty()
            && self.torch_ranks.is_empty()
            && self.missed.is_empty()
    }
}

pub(crate) struct Registry {
    bookkeeping: Arc<Mutex<Bookkeeping>>,
    arrivals: Mutex<Arrivals>,
    /// Wakes the collector when something has arrived.
    pub waker: Arc<Waker>,
    pub lingering: LingeringSegments,
}

impl Registry {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            bookkeeping: Arc::default(),
            arrivals: Mutex::default(),
            waker: Arc::new(Waker::new()?),
            lingering: LingeringSegments::default(),
        })
    }

    pub fn take_arrivals(&self) -> Arrivals {
        std::mem::take(&mut lock(&self.arrivals))
    }

    /// Segments accepted, and those refused by cause.
    pub fn counts(&self) -> (u64, Vec<(Refusal, u64)>) {
        let bookkeeping = lock(&self.bookkeeping);
        (bookkeeping.accepted, bookkeeping.refusals.iter().map(|(&kind, &count)| (kind, count)).collect())
    }

    pub(super) fn knows(&self, inode: Inode) -> bool {
        lock(&self.bookkeeping).knows(inode)
    }

    /// Counts a segment against its user's limit. `None` if the segment is known already.
    pub(super) fn reserve(&self, inode: Inode, uid: u32) -> Result<Option<Reservation>, Refused> {
        let limit = self.limit(uid);
        let mut bookkeeping = lock(&self.bookkeeping);
        if bookkeeping.knows(inode) {
            return Ok(None);
        }
        bookkeeping.count(uid, limit)?;
        bookkeeping.open.insert(inode);
        bookkeeping.accepted += 1;
        Ok(Some(Reservation { bookkeeping: Arc::clone(&self.bookkeeping), inode: Some(inode), uid }))
    }

    fn limit(&self, uid: u32) -> Limit {
        let lingering = self.lingering.by_user().get(&uid).map_or(0, |user| user.count);
        // Each process that is being read takes two descriptors, and one user may have half of them.
        Limit { most: PROCESSES_FOR_EACH_USER.min(descriptor_limit() / 4 + lingering), lingering }
    }

    pub(super) fn deliver(&self, segment: Admitted) {
        lock(&self.arrivals).segments.push(segment);
        self.waker.wake();
    }

    /// How many segments the collector has yet to take.
    pub(super) fn waiting(&self) -> usize {
        lock(&self.arrivals).segments.len()
    }

    pub(super) fn note_unmeasured(&self, process: ProcessInfo, adapter: Adapter) {
        let unmeasured = &mut lock(&self.arrivals).unmeasured;
        if unmeasured.len() < WAITING_NOTES {
            unmeasured.push((process, adapter));
        }
        self.waker.wake();
    }

    /// Counts a rank that has no segment against its user's limit.
    pub(super) fn reserve_rank(&self, uid: u32) -> Result<Reservation, Refused> {
        let limit = self.limit(uid);
        lock(&self.bookkeeping).count(uid, limit)?;
        Ok(Reservation { bookkeeping: Arc::clone(&self.bookkeeping), inode: None, uid })
    }

    pub(super) fn note_torch_rank(&self, rank: TorchRank, reservation: Option<Reservation>) {
        lock(&self.arrivals).torch_ranks.push((rank, reservation));
        self.waker.wake();
    }

    pub(super) fn refuse_rank(&self, process: ProcessInfo, refused: Refused) {
        self.log_refusal(process.pid, process.uid, &refused);
        self.note_refusal(process, refused);
        self.waker.wake();
    }

    pub(super) fn note_missed(&self, missed: Missed) {
        let notes = &mut lock(&self.arrivals).missed;
        // An earlier note about the same users covers this one.
        if !notes.iter().any(|earlier| earlier.has_users_of(&missed)) {
            notes.push(missed);
        }
        self.waker.wake();
    }

    /// Counts and logs a refusal, once for each inode. A refused segment may be offered again.
    pub(super) fn refuse(&self, pid: Pid, uid: u32, inode: Option<Inode>, refused: Refused) {
        if inode.is_some_and(|inode| !lock(&self.bookkeeping).refused.insert(inode)) {
            return;
        }
        self.log_refusal(pid, uid, &refused);
        if let Some(sender) = inode.and_then(|_| ProcessInfo::of(pid)).filter(|sender| sender.uid == uid) {
            self.note_refusal(sender, refused);
        }
        self.waker.wake();
    }

    fn log_refusal(&self, pid: Pid, uid: u32, Refused(kind, reason): &Refused) {
        let mut bookkeeping = lock(&self.bookkeeping);
        *bookkeeping.refusals.entry(*kind).or_default() += 1;
        let line = bookkeeping.next_log_line(uid);
        drop(bookkeeping);
        if line <= LOG_LINES {
            tracing::warn!("refused measurements from process {pid} of user {uid}: {reason}");
        }
        if line == LOG_LINES {
            tracing::warn!("further refusals for user {uid} in this minute are counted but not logged");
        }
    }

    /// Queues a refusal for the report of the process's job.
    fn note_refusal(&self, process: ProcessInfo, Refused(_, reason): Refused) {
        let refusals = &mut lock(&self.arrivals).refusals;
        if refusals.len() < WAITING_NOTES {
            refusals.push((process, reason.into()));
        }
    }
}

/// How many processes a user may have measured.
#[derive(Clone, Copy)]
struct Limit {
    most: u64,
    /// The user's segments that are still open after their processes have ended. They count too.
    lingering: u64,
}

impl Bookkeeping {
    fn count(&mut self, uid: u32, Limit { most, lingering }: Limit) -> Result<(), Refused> {
        let held = self.open_by_user.entry(uid).or_default();
        if *held + lingering >= most {
            return Err(Refused(
                Refusal::Limit,
                format!("its user has {most} measured processes, which is the limit"),
            ));
        }
        *held += 1;
        Ok(())
    }

    fn knows(&self, inode: Inode) -> bool {
        self.open.contains(&inode) || self.ended.members.contains(&inode)
    }

    fn next_log_line(&mut self, uid: u32) -> u32 {
        if self.log_period.is_none_or(|start| start.elapsed() >= LOG_PERIOD) {
            self.log_period = Some(Instant::now());
            self.logged_by_user.clear();
        }
        let lines = self.logged_by_user.entry(uid).or_default();
        *lines = lines.saturating_add(1);
        *lines
    }
}

/// Counts a process against its user until it is dropped.
pub(crate) struct Reservation {
    bookkeeping: Arc<Mutex<Bookkeeping>>,
    /// `None` for a rank that has no segment.
    inode: Option<Inode>,
    uid: u32,
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let mut bookkeeping = lock(&self.bookkeeping);
        if let Some(inode) = self.inode {
            bookkeeping.open.remove(&inode);
            bookkeeping.ended.insert(inode);
        }
        bookkeeping.open_by_user.entry(self.uid).and_modify(|held| *held -= 1);
        bookkeeping.open_by_user.retain(|_, held| *held > 0);
    }
}
