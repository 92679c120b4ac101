//! Lists a rank's open operations, and those that each thread waits for.

use std::collections::HashMap;

use gputally_abi::mpi::operation_flag::{DOUBTFUL, INACTIVE, PAIRED, PERSISTENT};
use gputally_abi::mpi::{
    self as raw, Kind, POOL_WORDS, Status, USES, Waiter, poll_flag, poll_stamp, request_key,
};
use gputally_model::mpi_state::{Awaited, MpiState, Operation};

use super::communicators::Communicators;
use super::tables::TablesCopy;
use super::{MpiReading, MpiThread};
use crate::segments::mapping::Segment;
use crate::segments::names::Names;

#[derive(Clone, Copy)]
struct Request {
    operation: raw::Operation,
    /// The operation's index, if it is open.
    index: Option<u32>,
}

/// What a thread waits for.
#[derive(Default)]
struct Wait {
    awaited: Awaited,
    /// The thread also waits for something that is not modelled.
    has_unknown: bool,
}

impl Wait {
    fn add(&mut self, request: Request) {
        match request.index {
            Some(index) if !request.operation.has(DOUBTFUL) => self.awaited.operations.push(index),
            Some(_) => self.has_unknown = true,
            // A complete request ends a wait for any, while a persistent one that is inactive is passed over.
            None => {
                let is_passed_over = request.operation.has(PERSISTENT) && request.operation.has(INACTIVE);
                self.has_unknown |= !self.awaited.needs_all && !is_passed_over;
            }
        }
    }
}

struct Reader<'a> {
    copy: &'a TablesCopy,
    names: Names<'a>,
    communicators: Communicators,
    operations: Vec<Operation>,
    by_key: HashMap<u64, Request>,
    by_poller: HashMap<u64, Vec<Request>>,
    /// The words of the pool that threads' requests may yet take.
    budget: usize,
}

/// `None` if the tables contradict themselves.
pub(super) fn read(segment: &Segment, copy: &TablesCopy) -> Option<MpiReading> {
    let (head, mut names) = (&copy.head, Names::new(segment));
    let communicators = Communicators::read(copy, &mut names)?;
    let size = communicators.world_size;
    let (by_key, by_poller) = Default::default();
    let mut reader =
        Reader { copy, names, communicators, operations: Vec::new(), by_key, by_poller, budget: POOL_WORDS };
    reader.list_requests();

    let mut threads = Vec::new();
    for (place, (waiter, slot)) in copy.waiters.iter().zip(segment.slots()).enumerate() {
        let status = waiter.status()?;
        let is_living = slot.thread != 0 && u64::from(slot.thread) == waiter.thread.get();
        if status == Status::Idle || status == Status::Polling && !is_living {
            continue;
        }
        // What a thread had posted stays posted if the thread is cancelled.
        let mut wait = reader.wait(place, waiter, status)?;
        if is_living {
            let call = reader.names.of_call(waiter);
            if wait.has_unknown {
                wait.awaited
                    .operations
                    .push(reader.list(Operation { call: call.clone(), ..Operation::default() }));
            }
            threads.push(MpiThread {
                thread: slot.thread,
                call,
                caller: waiter.caller.get(),
                awaited: wait.awaited,
            });
        }
    }

    let (communicators, channels) = reader.communicators.finish();
    let state = MpiState {
        launch: head.launch.get(),
        rank: u32::try_from(head.rank.get()).ok().filter(|&rank| rank < size)?,
        size,
        thread_multiple: head.thread_multiple.get() != 0,
        finalized: head.finalized.get() != 0,
        communicators,
        operations: reader.operations,
        channels,
        overflowed: head.overflowed.get() != 0,
    };
    let started =
        head.library_threads.iter().map_while(|id| u32::try_from(id.get()).ok().filter(|&id| id != 0));
    Some(MpiReading { state, threads, library_threads: started.collect() })
}

impl Reader<'_> {
    fn list(&mut self, operation: Operation) -> u32 {
        self.operations.push(operation);
        u32::try_from(self.operations.len() - 1).unwrap_or(u32::MAX)
    }

    fn list_if_open(&mut self, operation: raw::Operation) -> Option<u32> {
        (operation.kind() != Kind::Nothing && !operation.has(INACTIVE)).then(|| {
            let operation = self.communicators.operation(operation, &mut self.names);
            self.list(operation)
        })
    }

    fn list_requests(&mut self) {
        for entry in self.copy.requests.iter().filter(|entry| entry.key.get() & USES != 0) {
            let operation = entry.operation.get();
            let request = Request { operation, index: self.list_if_open(operation) };
            self.by_key.insert(entry.key.get() & !USES, request);
            self.by_poller.entry(entry.poller.get()).or_default().push(request);
        }
    }

    fn wait(&mut self, place: usize, waiter: &Waiter, status: Status) -> Option<Wait> {
        let mut wait = Wait::default();
        match status {
            Status::Idle | Status::Opaque | Status::Handling => {}
            Status::Posting | Status::Blocked => {
                let posted = waiter.operations.each_ref().map(|operation| self.list_if_open(operation.get()));
                if status == Status::Blocked {
                    wait.awaited =
                        Awaited { operations: posted.into_iter().flatten().collect(), needs_all: true };
                }
            }
            Status::WaitsForAll | Status::WaitsForAny => {
                wait.awaited.needs_all = status == Status::WaitsForAll;
                if waiter.requests.length.get() == 1 {
                    self.add_request(&mut wait, waiter.request.get());
                } else {
                    let handles = self.copy.words(&waiter.requests, &mut self.budget)?;
                    handles.for_each(|handle| self.add_request(&mut wait, handle));
                }
            }
            Status::Polling => {
                let polls = waiter.polls.get();
                wait.awaited.needs_all = polls & poll_flag::NEEDS_ALL != 0;
                let polled =
                    self.by_poller.remove(&poll_stamp(place, waiter.calls.get())).unwrap_or_default();
                // A request that has lost its stamp was completed, or polled, by another thread.
                wait.has_unknown =
                    polls & poll_flag::UNKNOWN != 0 || polled.len() as u64 != waiter.stamped.get();
                polled.into_iter().for_each(|request| wait.add(request));
                wait.awaited.operations.extend(self.list_if_open(waiter.operations[0].get()));
            }
        }
        Some(wait)
    }

    fn add_request(&self, wait: &mut Wait, handle: u64) {
        if handle == self.copy.head.null_request.get() {
            return;
        }
        let part = |is_second| self.by_key.get(&request_key(handle, is_second)).copied();
        let Some(first) = part(false) else {
            wait.has_unknown |= !(wait.awaited.needs_all && self.copy.head.is_complete(handle));
            return;
        };
        wait.add(first);
        if first.operation.has(PAIRED) {
            match part(true) {
                Some(second) => wait.add(second),
                None => wait.has_unknown = true,
            }
        }
    }
}
