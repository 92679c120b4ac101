//! Parallel regions, barriers and tasks, as host states.
//!
//! Each task's word says whether it waits, so a thread takes the state of the task that it turns to.

use core::ffi::{c_int, c_uint, c_void};
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicU64, AtomicUsize};

use gputally_abi::codes::State;

use super::{BEGIN, CallbackSetter, Data, END, unseen};
use crate::os::{libc, loader, syscall};
use crate::process::Process;
use crate::regions::gputally_thread_observe;
use crate::thread::{Thread, lanes};

/// Bits of a task's word. An implicit task's also has its team's number.
const WAITING: u64 = 1;
/// An implicit task of a worker.
const WORKS: u64 = 1 << 1;
/// An implicit task whose thread has workers.
const LEADS: u64 = 1 << 2;
/// A thread's initial task, before its first parallel region.
const FRESH: u64 = 1 << 3;

/// Teams are numbered in steps of this.
const TEAM: u64 = 1 << 4;
/// The team of hidden helper threads, which the runtime starts for `target nowait`.
const HIDDEN: u64 = TEAM;

static NEXT_TEAM: AtomicU64 = AtomicU64::new(HIDDEN + TEAM);
/// An address in the runtime's library.
static RUNTIME: AtomicUsize = AtomicUsize::new(0);

/// Gives false if the runtime lacks one of the events.
pub fn register(setter: CallbackSetter) -> bool {
    RUNTIME.store(setter.0 as usize, Relaxed);
    let callbacks = [
        (3, parallel_begin as *const c_void),
        (4, parallel_end as _),
        (6, task_schedule as _),
        (7, implicit_task as _),
        (16, sync_region_wait as _),
    ];
    // SAFETY: each has its event's type.
    callbacks.into_iter().all(|(event, callback)| unsafe { setter.set(event, callback) })
}

fn switch(state: State) {
    if let Some(thread) = Thread::current() {
        thread.switch(state);
    }
}

fn read(data: Data) -> u64 {
    data.map_or(0, |word| word.load(Relaxed))
}

fn write(data: Data, value: u64) {
    data.inspect(|word| word.store(value, Relaxed));
}

extern "C" fn parallel_begin(task: Data, _frame: usize, region: Data, _: c_uint, _: c_int, caller: usize) {
    if read(task) & FRESH != 0 {
        write(task, 0);
        if is_runtimes_own(caller) {
            write(region, HIDDEN);
            return gputally_thread_observe();
        }
    }
    write(region, NEXT_TEAM.fetch_add(TEAM, Relaxed));
    switch(State::OpenMpScheduling);
    // A forked child has a new segment, and its runtime does not start the tool again.
    Process::existing().inspect(|&process| unseen::mark_active(process));
}

/// OMPT does not mark hidden helpers. Theirs is the one team that the runtime opens by itself, on a
/// thread of its own.
#[cold]
fn is_runtimes_own(caller: usize) -> bool {
    syscall::thread_id() != syscall::process_id()
        && libc::unnoticed(|| loader::in_one_object(RUNTIME.load(Relaxed), caller))
}

extern "C" fn parallel_end(_region: Data, _task: Data, _: c_int, _caller: usize) {
    switch(State::Useful);
}

extern "C" fn implicit_task(
    endpoint: c_int,
    region: Data,
    task: Data,
    threads: c_uint,
    index: c_uint,
    _: c_int,
) {
    match endpoint {
        BEGIN => write(task, begin_implicit(read(region), threads, index)),
        END => end_implicit(read(task)),
        _ => {}
    }
}

/// Gives the task's word.
fn begin_implicit(team: u64, threads: c_uint, index: c_uint) -> u64 {
    match (team, index) {
        (0, _) => FRESH,
        (HIDDEN, _) => {
            gputally_thread_observe();
            0
        }
        (_, 0) => {
            switch(State::Useful);
            if threads > 1 { team | LEADS } else { 0 }
        }
        _ => {
            Thread::worker().inspect(|thread| thread.join(team));
            team | WORKS
        }
    }
}

fn end_implicit(task: u64) {
    if task & LEADS != 0 {
        // A worker may hear of this only when its next region starts.
        lanes::dismiss(task & !(TEAM - 1));
        switch(State::OpenMpScheduling);
    } else if task & WORKS != 0 {
        // The worker is at the barrier until its team is dismissed, which may be before or after this.
        switch(State::OpenMpBarrier);
    }
}

/// A wait at a barrier, a `taskwait` or the end of a `taskgroup`.
extern "C" fn sync_region_wait(_kind: c_int, endpoint: c_int, _region: Data, task: Data, _caller: usize) {
    match endpoint {
        BEGIN => {
            write(task, read(task) | WAITING);
            switch(State::OpenMpBarrier);
        }
        END => {
            write(task, read(task) & !WAITING);
            switch(State::Useful);
        }
        _ => {}
    }
}

extern "C" fn task_schedule(_prior: Data, _status: c_int, next: Data) {
    // With no next task, the event only tells of one that was completed from afar.
    if next.is_some() {
        switch(if read(next) & WAITING == 0 { State::Useful } else { State::OpenMpBarrier });
    }
}
