//! Records what a thread's outermost MPI call posts and waits for.

use core::ptr;
use core::sync::atomic::Ordering::{Relaxed, Release};
use core::sync::atomic::{AtomicPtr, fence};

use gputally_abi::Word;
use gputally_abi::mpi::communicator_flag::{MATCHED_PROBES, UNTRACKED};
use gputally_abi::mpi::operation_flag::{INACTIVE, PAIRED, PERSISTENT};
use gputally_abi::mpi::{Entry, Kind, Operation, Phase, RECEIVED, SENT, Status, Tables, Waiter, poll_flag};

use super::arguments::Arguments;
use super::effects::{Effect, Mode, Of, When};
use super::library::Object;
use super::rank::Rank;
use crate::os::syscall;
use crate::process::Process;
use crate::thread::Thread;

/// The process's tables, for a thread that has a waiter. After a fork no thread has one.
static TABLES: AtomicPtr<Tables> = AtomicPtr::new(ptr::null_mut());

/// One thread's record. Only that thread uses it.
#[derive(Clone, Copy)]
pub struct Recorder {
    pub rank: Rank,
    pub waiter: &'static Waiter,
}

/// The operations that a call posts, or probes for. A collective is counted here; the caller counts messages.
#[inline(always)]
pub fn operations(rank: Rank, effect: Effect, name: usize, arguments: Arguments) -> Option<[Operation; 2]> {
    let last = |when| arguments.before_last(usize::from(when != When::Blocking));
    let first = match effect {
        Effect::Send(Mode::Synchronous, _) => rank.message(Kind::SynchronousSend, name, arguments, [3, 4, 5]),
        Effect::Send(..) => rank.message(Kind::Send, name, arguments, [3, 4, 5]),
        Effect::Receive(_) => rank.message(Kind::Receive, name, arguments, [3, 4, 5]),
        Effect::Probe(_) | Effect::MatchedProbe(_) => rank.message(Kind::Probe, name, arguments, [0, 1, 2]),
        Effect::Exchange(_) => {
            let [source, tag, communicator] = [3, 2, 1].map(|back| arguments.before_last(back));
            return Some([
                rank.message(Kind::Send, name, arguments, [3, 4, communicator]),
                rank.message(Kind::Receive, name, arguments, [source, tag, communicator]),
            ]);
        }
        Effect::Collective(when) => rank.collective(name, arguments, last(when), None),
        Effect::Rooted(when) => {
            rank.collective(name, arguments, last(when), Some(last(when).wrapping_sub(1)))
        }
        Effect::Create | Effect::Duplicate(_) => rank.collective(name, arguments, 0, None),
        _ => return None,
    };
    Some([first, Operation::NOTHING])
}

/// Does what must be done before a call that may free a handle, whichever thread makes it and however deep.
#[inline(always)]
pub fn release_handles(rank: Rank, effect: Effect, arguments: Arguments) {
    let first = |object| arguments.handle_at(&rank.0.head, object, 0, 0);
    match effect {
        Effect::Cancel => _ = first(Object::Request).inspect(|&handle| rank.cancel(handle)),
        Effect::FreeRequest => _ = first(Object::Request).inspect(|&handle| rank.free_request(handle)),
        Effect::Free => _ = first(Object::Communicator).inspect(|&handle| rank.free(handle)),
        _ => {}
    }
}

impl Recorder {
    /// A thread's record, if it has one.
    #[inline(always)]
    pub fn of(thread: &Thread) -> Option<Self> {
        // SAFETY: both lead into a segment that is never unmapped, and the tables are set before any waiter.
        unsafe {
            Some(Self {
                waiter: thread.waiter.load(Relaxed).as_ref()?,
                rank: Rank(ptr::NonNull::new_unchecked(TABLES.load(Relaxed)).as_ref()),
            })
        }
    }

    /// Gives a thread its record.
    #[cold]
    pub fn attach(thread: &Thread) -> Option<Self> {
        let process = Process::existing()?;
        let (tables, place) = (process.mpi_tables()?, thread.place(process));
        let recorder = Self { rank: Rank(tables), waiter: tables.waiters.get(place)? };
        // The slot's last thread may have been cancelled in a call.
        if recorder.status() == Some(Status::Polling) {
            recorder.set_status(Status::Idle);
        }
        recorder.abandon();
        recorder.waiter.thread.set(syscall::thread_id().into());
        tables.head.waiters.raise(place as u64 + 1);
        TABLES.store(ptr::from_ref(tables).cast_mut(), Relaxed);
        thread.waiter.store(ptr::from_ref(recorder.waiter).cast_mut(), Relaxed);
        Some(recorder)
    }

    #[inline(always)]
    pub fn status(self) -> Option<Status> {
        self.waiter.status()
    }

    #[inline(always)]
    pub fn set_status(self, status: Status) {
        self.waiter.status.publish(status as u64);
    }

    /// Shows a new call as not modelled, before anything of the last one is overwritten.
    #[inline(always)]
    pub fn open(self) {
        self.waiter.status.set(Status::Opaque as u64);
        self.waiter.calls.set(self.waiter.calls.get().wrapping_add(1));
        fence(Release);
    }

    /// `name` is the word of the segment's names that names the call.
    #[inline(always)]
    pub fn before(self, effect: Effect, name: usize, arguments: Arguments) {
        if self.rank.is_running() { self.before_while_running(effect, name, arguments) } else { self.open() }
    }

    #[inline(always)]
    pub fn before_while_running(self, effect: Effect, name: usize, arguments: Arguments) {
        let rank = self.rank;
        if effect.is_poll() {
            return self.before_poll(effect, arguments);
        }
        self.open();
        release_handles(rank, effect, arguments);
        match effect {
            Effect::Start(of) | Effect::Wait(of) if self.save_requests(arguments, of).is_none() => {}
            Effect::Start(_) => {
                self.set_status(Status::Handling);
                for handle in self.saved() {
                    rank.start(handle);
                }
            }
            Effect::Wait(Of::One | Of::All) => self.set_status(Status::WaitsForAll),
            Effect::Wait(_) => self.set_status(Status::WaitsForAny),
            _ => {
                if let Some(posted) = operations(rank, effect, name, arguments) {
                    self.post(effect, posted);
                }
            }
        }
    }

    #[inline(always)]
    fn post(self, effect: Effect, [mut first, mut second]: [Operation; 2]) {
        let when = match effect {
            Effect::Send(_, when @ When::Persistent) | Effect::Receive(when @ When::Persistent) => {
                first = first.with(PERSISTENT | INACTIVE);
                when
            }
            Effect::Send(_, when) => {
                first = self.rank.count(first, SENT);
                when
            }
            Effect::Receive(when) => {
                first = self.rank.count(first, RECEIVED);
                when
            }
            Effect::Exchange(when) => {
                (first, second) = (self.rank.count(first, SENT), self.rank.count(second, RECEIVED));
                when
            }
            Effect::Collective(when) | Effect::Rooted(when) | Effect::Duplicate(when) => when,
            _ => When::Blocking,
        };
        let is_buffered = matches!(effect, Effect::Send(Mode::Buffered, _));
        if is_buffered {
            self.rank.flag(first, UNTRACKED);
        }
        self.waiter.operations[0].set(first);
        if matches!(effect, Effect::Exchange(_)) {
            self.waiter.operations[1].set(second);
        }
        self.set_status(if when == When::Blocking && !is_buffered {
            Status::Blocked
        } else {
            Status::Posting
        });
    }

    /// Copies a call's request handles, which MPI will overwrite. Says whether they differ from the last
    /// call's, or gives `None` if they are too many.
    #[inline(always)]
    pub fn save_requests(self, arguments: Arguments, of: Of) -> Option<bool> {
        let (span, (position, count)) = (&self.waiter.requests, arguments.requests(of));
        if count == 1 {
            return Some(self.save_only(arguments.handle_at(
                &self.rank.0.head,
                Object::Request,
                position,
                0,
            )));
        }
        let mut differs = span.length.get() != count as u64;
        if differs && !self.rank.resize(span, count) {
            self.rank.give_up(Phase::TooLarge);
            return None;
        }
        for (index, word) in (0..count).zip(self.rank.words(span)) {
            let handle = arguments.handle_at(&self.rank.0.head, Object::Request, position, index)?;
            differs |= word.get() != handle;
            word.set(handle);
        }
        Some(differs)
    }

    /// As [`Recorder::save_requests`], for at most one.
    #[inline(always)]
    pub fn save_only(self, handle: Option<u64>) -> bool {
        let Waiter { requests, request, .. } = self.waiter;
        let differs = requests.length.settled() != 1 || Some(request.settled()) != handle;
        requests.length.set(handle.is_some().into());
        request.set(handle.unwrap_or(0));
        differs
    }

    #[inline(always)]
    fn saved_words(self) -> &'static [Word] {
        let Waiter { requests, request, .. } = self.waiter;
        if requests.length.get() == 1 { core::slice::from_ref(request) } else { self.rank.words(requests) }
    }

    #[inline(always)]
    pub fn saved(self) -> impl Iterator<Item = u64> {
        self.saved_words().iter().map(Word::get)
    }

    /// Closes the record of a call that has returned, and says whether the call made progress.
    #[inline(always)]
    pub fn after(self, effect: Effect, name: usize, arguments: Arguments, succeeded: bool) -> bool {
        if !succeeded {
            self.abandon();
            return !effect.is_poll();
        }
        if !self.rank.is_running() {
            self.set_status(Status::Idle);
            return arguments.found();
        }
        if effect.is_poll() {
            return self.after_poll(effect, name, arguments);
        }
        self.take_results(effect, arguments);
        if matches!(effect, Effect::Exchange(_)) {
            self.clear_second();
        }
        self.set_status(Status::Idle);
        true
    }

    /// Only an exchange has a second operation. It clears that as it ends, so that other calls need not.
    #[inline(always)]
    fn clear_second(self) {
        self.set_status(Status::Opaque);
        fence(Release);
        self.waiter.operations[1].set(Operation::NOTHING);
    }

    #[inline(always)]
    fn take_results(self, effect: Effect, arguments: Arguments) {
        let (rank, head) = (self.rank, &self.rank.0.head);
        let posted = |index: usize| self.waiter.operations[index % 2].get();
        let result = |object, back| arguments.handle_at(head, object, arguments.before_last(back), 0);
        let add_child = |back, is_copy| {
            result(Object::Communicator, back).inspect(|&handle| rank.add_child(posted(0), handle, is_copy));
        };
        match effect {
            Effect::Send(_, when)
            | Effect::Receive(when)
            | Effect::Collective(when)
            | Effect::Rooted(when)
                if when != When::Blocking =>
            {
                self.keep(arguments, false, posted(0));
            }
            Effect::Exchange(When::Immediate) => {
                self.keep(arguments, true, posted(1));
                self.keep(arguments, false, posted(0).with(PAIRED));
            }
            Effect::MatchedProbe(_) => {
                self.set_status(Status::Opaque);
                self.take_message(posted(0));
            }
            Effect::ReceiveMatched => _ = head.matched_messages.add(u64::MAX),
            Effect::Start(of) => {
                for (index, old) in self.saved().enumerate() {
                    let new = arguments.handle_at(head, Object::Request, arguments.requests(of).0, index);
                    new.filter(|&new| new != old).inspect(|&new| rank.rehandle(old, new));
                }
            }
            Effect::Wait(of) => {
                self.set_status(Status::Opaque);
                self.complete(of, arguments);
            }
            Effect::Create => add_child(0, false),
            Effect::Duplicate(When::Blocking) => add_child(0, true),
            Effect::Duplicate(_) => {
                add_child(1, true);
                self.keep(arguments, false, posted(0));
            }
            Effect::Rename => _ = arguments.communicator(head, 0).inspect(|&handle| rank.rename(handle)),
            Effect::Finish => {
                head.finalized.set(1);
                rank.give_up(Phase::Finished);
            }
            _ => {}
        }
    }

    /// Enters the request that a call gave in its last argument.
    #[inline(always)]
    fn keep(self, arguments: Arguments, is_second: bool, operation: Operation) {
        if let Some(handle) =
            arguments.handle_at(&self.rank.0.head, Object::Request, arguments.before_last(0), 0)
        {
            self.rank.insert(handle, is_second, operation);
        }
    }

    /// Counts the message that a matched probe has found as received.
    pub fn take_message(self, probe: Operation) {
        self.rank.0.head.matched_messages.add(1);
        self.rank.flag(probe, MATCHED_PROBES);
        self.rank.count(probe, RECEIVED);
    }

    /// Ends the saved requests that a wait or a test says it completed. False if none was active.
    #[inline(always)]
    pub fn complete(self, of: Of, arguments: Arguments) -> bool {
        if of == Of::One {
            let Waiter { requests, request, .. } = self.waiter;
            return requests.length.settled() == 1 && self.rank.complete(request.settled());
        }
        let (saved, mut ended) = (self.saved_words(), false);
        let (count, list) = match of {
            Of::Any => (1, 2),
            Of::Several => (arguments.int_at(2, 0).and_then(|count| count.try_into().ok()).unwrap_or(0), 3),
            _ => (saved.len(), 0),
        };
        if of != Of::All && !arguments.has_sure_indexes(&self.rank.0.head) {
            return self.complete_by_handles(arguments, list, count.min(saved.len()));
        }
        for index in 0..count.min(saved.len()) {
            let index = if of == Of::All { Some(index) } else { arguments.index_at(list, index) };
            if let Some(handle) = index.and_then(|index| saved.get(index)) {
                ended |= self.rank.complete(handle.get());
            }
        }
        ended
    }

    /// As [`Recorder::complete`], where the `count` indexes at `list` may count from 0 or from 1. A handle that has
    /// become null tells of most completions. A persistent request is lost if its neighbour may be the one meant.
    #[inline(never)]
    fn complete_by_handles(self, arguments: Arguments, list: usize, count: usize) -> bool {
        let (rank, saved) = (self.rank, self.saved_words());
        let old = |index: usize| saved.get(index).map(Word::get);
        let is_nulled = |index| old(index) != arguments.handle_at(&rank.0.head, Object::Request, 1, index);
        let nulled = (0..saved.len()).filter(|&index| is_nulled(index)).filter_map(old);
        let freed = nulled.inspect(|&handle| _ = rank.complete(handle)).count();
        let indexes = (0..count).filter_map(|index| usize::try_from(arguments.int_at(list, index)?).ok());
        let mut ended = freed > 0;
        for index in indexes.filter(|_| freed < count) {
            let is_started =
                |entry: &Entry| entry.operation.get().has(PERSISTENT) && !entry.operation.get().has(INACTIVE);
            // The handle, unless it was freed, of a request that may be the one meant.
            let candidate = |index: usize| match old(index)? {
                _ if is_nulled(index) => Some(None),
                handle => {
                    (!rank.is_empty(handle) && rank.entries(handle).all(is_started)).then_some(Some(handle))
                }
            };
            match [index.wrapping_sub(1), index].map(candidate) {
                [Some(Some(handle)), None] | [None, Some(Some(handle))] => _ = rank.complete(handle),
                both => both.into_iter().flatten().flatten().for_each(|handle| rank.lose(handle)),
            }
            ended = true;
        }
        ended
    }

    /// Closes the record of a call that failed, or that will never return.
    #[cold]
    pub fn abandon(self) {
        let status = self.status();
        self.set_status(Status::Opaque);
        match status {
            Some(Status::Posting | Status::Blocked) => {
                for operation in self.waiter.operations.iter().map(|operation| operation.get()) {
                    match operation.kind() {
                        Kind::Collective => self.rank.give_up(Phase::CollectiveFailed),
                        _ => self.rank.distrust(operation),
                    }
                }
            }
            Some(Status::Handling | Status::WaitsForAll | Status::WaitsForAny | Status::Polling) => {
                self.saved().for_each(|handle| self.rank.lose(handle));
            }
            _ => {}
        }
        self.clear_second();
        self.set_status(Status::Idle);
    }

    /// Keeps the open call from being read as a wait, while the thread runs other code inside it.
    pub fn interrupt(self) {
        self.waiter.polls.set(self.waiter.polls.get() | poll_flag::UNKNOWN);
        match self.status() {
            Some(Status::Blocked) => self.set_status(Status::Posting),
            Some(Status::WaitsForAll | Status::WaitsForAny) => self.set_status(Status::Handling),
            _ => {}
        }
    }
}
