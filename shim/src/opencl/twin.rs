//! What the runtime says of a queue that is not profiled, so that the layer makes up no answer.
//!
//! A twin is a queue made with the program's exact arguments. It is asked every kind of question at once and
//! released, since one that stayed would keep its context alive, and take one of the device's few hardware queues.
//! Its marker may be stuck behind a kernel that waits for the program, so no call here waits for it without limit.

use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicU64, AtomicUsize};

use super::constants::*;
use super::layer::answer;
use super::next::Next;
use super::table::Table;
use super::{Call, Handle, address, narrow, succeeded};
use crate::os::memory::{Lazy, Zeroed};
use crate::os::syscall::{self, input};

/// Room for a list of properties.
pub const LIST: usize = 33;
/// A name of each kind: one that every runtime knows, one that only later ones do, and none.
const NAMES: [u32; 3] = [CL_PROFILING_COMMAND_END, CL_PROFILING_COMMAND_COMPLETE, 0];
/// A buffer of each kind: none, one that is too small, and one that will do.
const ROOMS: [usize; 3] = [0, 1, size_of::<u64>()];
/// The pauses between looks at a twin's marker, in nanoseconds, double from the first up to the last.
const PAUSES: [u64; 2] = [20_000, 10_000_000];
/// The bits of a note that hold the event's address.
const ADDRESS: u64 = u64::MAX >> 8;

/// A twin's answers.
pub struct Answers {
    /// The results of `clGetEventProfilingInfo` on a finished marker, by name and buffer.
    profiling: [[AtomicUsize; 3]; 3],
    /// The results of asking for the list of properties, by buffer.
    list_results: [AtomicUsize; 3],
    list: [AtomicUsize; LIST],
    length: AtomicUsize,
    /// The twin and its marker, until the marker has ended: some runtimes wait for that when a queue is released.
    queue: AtomicUsize,
    marker: AtomicUsize,
    /// The runtime that they are of.
    next: AtomicUsize,
}

struct Twins {
    /// By a hash of the device and the arguments.
    answers: Table<Answers, 255>,
    /// The latest events of hidden queues that the program holds, each with its [`Twin`] in the top byte.
    events: [AtomicU64; 1024],
}

// SAFETY: atomics only.
unsafe impl Zeroed for Twins {}

static TWINS: Lazy<Twins> = Lazy::new();

/// The place of a twin's answers plus one, or 0 for none.
#[derive(Clone, Copy)]
pub struct Twin(pub u8);

impl Twin {
    /// The twin for a call that makes a queue. `arguments` are its flags or properties.
    pub fn of(as_asked: Call<4>, device: Handle, arguments: &[usize]) -> Option<Self> {
        let words = [as_asked.index, device].into_iter().chain(arguments.iter().copied());
        let key = words
            .fold(0_usize, |hash, word| (hash.rotate_left(23) ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15))
            | 2;
        let table = &TWINS.get()?.answers;
        if let Some(known) = table.find(key) {
            return u8::try_from(known.index + 1).ok().map(Self);
        }
        let entry = table.reserve(|_| true)?;
        let is_asked = entry.value.ask(as_asked);
        entry.publish(if is_asked { key } else { 0 });
        u8::try_from(entry.index + 1).ok().filter(|_| is_asked).map(Self)
    }

    pub fn answers(self) -> Option<&'static Answers> {
        TWINS.existing()?.answers.values.get(usize::from(self.0).checked_sub(1)?)
    }

    /// Notes that an event is of a queue with this twin. A runtime may forget its queue once that is released.
    pub fn note(self, event: Handle) {
        place(event).inspect(|place| place.store(u64::from(self.0) << 56 | event as u64 & ADDRESS, Release));
    }

    /// What was noted of an event.
    pub fn noted(event: Handle) -> Self {
        let note =
            place(event).map(|place| place.load(Acquire)).filter(|note| note & ADDRESS == event as u64);
        Self(note.map_or(0, |note| note.to_be_bytes()[0]))
    }
}

/// Releases the twins whose markers ended late.
pub fn release_idle(next: &Next) {
    for answers in TWINS.existing().iter().flat_map(|twins| &twins.answers.values) {
        answers.release_if_idle(next);
    }
}

fn is_pending(next: &Next, marker: Handle) -> bool {
    next.status(marker).is_some_and(|status| status > CL_COMPLETE)
}

fn await_briefly(next: &Next, marker: Handle) {
    let [mut pause, longest] = PAUSES;
    while pause < longest && is_pending(next, marker) {
        // SAFETY: the argument is a `timespec`.
        let _ = unsafe { syscall::call(syscall::NANOSLEEP, [input(&[0, pause])]) };
        pause *= 2;
    }
}

fn place(event: Handle) -> Option<&'static AtomicU64> {
    let events = &TWINS.existing()?.events;
    events.get((event.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 48) % events.len())
}

/// The place in [`ROOMS`] of a buffer for an answer of this `length`.
fn kind_of_buffer(room: usize, value: usize, length: usize) -> usize {
    if value == 0 { 0 } else { 1 + usize::from(room >= length) }
}

impl Answers {
    fn ask(&self, as_asked: Call<4>) -> bool {
        let (next, mut marker, mut scratch, mut size) = (as_asked.next, 0, [0_usize; LIST], 0_usize);
        // SAFETY: the last argument is the place for an error code, which may be null.
        let queue = unsafe { as_asked.with(3, 0) }.forward();
        if queue == 0 {
            return false;
        }
        // SAFETY: the queue and the marker are ours, and the runtime writes no more than the sizes given.
        unsafe {
            for (result, room) in self.list_results.iter().zip([0, 1, size_of_val(&scratch)]) {
                let (name, value) =
                    (CL_QUEUE_PROPERTIES_ARRAY as usize, if room == 0 { 0 } else { address(&mut scratch) });
                result
                    .store(next.clGetCommandQueueInfo(queue, name, room, value, address(&mut size)), Relaxed);
            }
            self.length.store(size / size_of::<usize>(), Relaxed);
            self.list.iter().zip(scratch).for_each(|(word, value)| word.store(value, Relaxed));

            let is_marked = succeeded(next.clEnqueueMarker(queue, address(&mut marker)));
            if is_marked {
                next.clFlush(queue);
                await_briefly(next, marker);
                for (results, name) in self.profiling.iter().zip(NAMES) {
                    for (result, room) in results.iter().zip(ROOMS) {
                        let value = if room == 0 { 0 } else { address(&mut scratch) };
                        result.store(
                            next.clGetEventProfilingInfo(marker, name as usize, room, value, 0),
                            Relaxed,
                        );
                    }
                }
                self.queue.store(queue, Relaxed);
                self.next.store(core::ptr::from_ref(next).addr(), Relaxed);
                self.marker.store(marker, Release);
                self.release_if_idle(next);
            } else {
                next.clReleaseCommandQueue(queue);
            }
            is_marked
        }
    }

    fn release_if_idle(&self, next: &Next) {
        if self.marker.load(Acquire) == 0 || self.next.load(Relaxed) != core::ptr::from_ref(next).addr() {
            return;
        }
        match self.marker.swap(0, Acquire) {
            0 => {}
            marker if is_pending(next, marker) => self.marker.store(marker, Release),
            // SAFETY: the marker and the queue are ours, and the swap gave them to this thread alone.
            marker => unsafe {
                next.clReleaseEvent(marker);
                next.clReleaseCommandQueue(self.queue.load(Relaxed));
            },
        }
    }

    /// The error of such a call of `clGetEventProfilingInfo`, unless the runtime has times for every queue.
    pub fn profiling_error(&self, [_, name, room, value, _]: [usize; 5]) -> Option<usize> {
        let kind = match narrow(name) {
            CL_PROFILING_COMMAND_QUEUED..=CL_PROFILING_COMMAND_END => 0,
            CL_PROFILING_COMMAND_COMPLETE => 1,
            _ => 2,
        };
        let result = self.profiling.get(kind)?.get(kind_of_buffer(room, value, size_of::<u64>()))?;
        Some(result.load(Relaxed)).filter(|&result| !succeeded(result))
    }

    /// Answers a call of `clGetCommandQueueInfo` for the list of properties.
    ///
    /// # Safety
    /// The call's arguments are valid.
    pub unsafe fn give_list(&self, [_, _, room, value, size]: [usize; 5]) -> usize {
        let copy = self.list.each_ref().map(|word| word.load(Relaxed));
        let list = copy.get(..self.length.load(Relaxed)).unwrap_or_default();
        let result = self.list_results.get(kind_of_buffer(room, value, size_of_val(list)));
        match result.map_or(0, |result| result.load(Relaxed)) {
            // SAFETY: the caller's promise.
            result if succeeded(result) => unsafe { answer(list, room, value, size) },
            error => error,
        }
    }
}
