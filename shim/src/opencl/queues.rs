//! Switches profiling on for each queue, and keeps that from the program.

use core::sync::atomic::Ordering::{AcqRel, Relaxed};
use core::sync::atomic::{AtomicBool, AtomicU8, AtomicU32};

use gputally_abi::codes::Runtime;

use super::constants::*;
use super::next::Next;
use super::table::{Entry, Table};
use super::tracking::Tracking;
use super::twin::{self, LIST, Twin};
use super::{Call, Handle, address, failure, narrow, read, report_partial, succeeded, write};
use crate::os::libc;
use crate::os::memory::{Lazy, Zeroed};
use crate::text::Message;

struct Queue {
    /// The program's references. The entry stays at zero, for the sake of the queue's events.
    references: AtomicU32,
    hides_profiling: AtomicBool,
    /// The queue's [`Twin`], if it was made with profiling that the program did not ask for.
    twin: AtomicU8,
}

// SAFETY: atomics only.
unsafe impl Zeroed for Queue {}

impl Queue {
    fn twin(&self) -> Twin {
        Twin(self.twin.load(Relaxed))
    }
}

/// Like the queues themselves, it outlives a fork.
static QUEUES: Lazy<Table<Queue, 4096>> = Lazy::new();
/// The program can make queues behind our back, and one may get a released queue's address.
static HAS_OTHER_SOURCE: AtomicBool = AtomicBool::new(false);

fn find(queue: Handle) -> Option<&'static Queue> {
    let known = QUEUES.existing()?.find(queue)?.value;
    (known.references.load(Relaxed) > 0 || !HAS_OTHER_SOURCE.load(Relaxed)).then_some(known)
}

fn hides_profiling(queue: Handle) -> bool {
    find(queue).is_some_and(|queue| queue.hides_profiling.load(Relaxed))
}

/// `clCreateCommandQueue`.
pub fn create(call: Call<4>, device: Handle, flags: usize) -> usize {
    // SAFETY: that argument is the flags.
    let profiled = needs_profiling(flags).then(|| unsafe { call.with(2, flags | CL_QUEUE_PROFILING_ENABLE) });
    make(call, device, profiled, &[flags])
}

/// `clCreateCommandQueueWithProperties`.
///
/// # Safety
/// `properties` is null, or pairs of a name and a value up to a zero name.
pub unsafe fn create_with_list(call: Call<4>, device: Handle, properties: usize) -> usize {
    let mut copy = [0; LIST];
    // SAFETY: the caller's promise.
    let length = Tracking::full().and_then(|_| unsafe { add_profiling(properties, &mut copy) });
    // What tells one list from another: the copy, the length before the change, and whether there was a list.
    let mut arguments = copy;
    arguments[LIST - 1] = length.unwrap_or(0) << 1 | usize::from(properties == 0);
    // SAFETY: that argument is the list, and the copy outlives the call.
    make(call, device, length.map(|_| unsafe { call.with(2, address(&mut copy)) }), &arguments)
}

fn needs_profiling(flags: usize) -> bool {
    flags & (CL_QUEUE_PROFILING_ENABLE | CL_QUEUE_ON_DEVICE) == 0
}

/// Gives the number of pairs in the program's list. `None` if it needs no change, or is too long for one.
unsafe fn add_profiling(properties: usize, copy: &mut [usize; LIST]) -> Option<usize> {
    let mut has_flags = false;
    for (index, pair) in copy.as_chunks_mut::<2>().0.iter_mut().enumerate() {
        // SAFETY: the list has not ended before this name.
        if properties == 0 || unsafe { read::<usize>(properties, 2 * index) } == 0 {
            if !has_flags {
                *pair = [CL_QUEUE_PROPERTIES as usize, CL_QUEUE_PROFILING_ENABLE];
            }
            return Some(index);
        }
        // SAFETY: a name has a value.
        *pair = unsafe { read(properties, index) };
        if pair[0] == CL_QUEUE_PROPERTIES as usize {
            needs_profiling(pair[1]).then_some(())?;
            pair[1] |= CL_QUEUE_PROFILING_ENABLE;
            has_flags = true;
        }
    }
    None
}

fn make(as_asked: Call<4>, device: Handle, profiled: Option<Call<4>>, arguments: &[usize]) -> usize {
    // Profiling is added only once there is a place in which to note that it must be hidden.
    let entry = Tracking::full().and_then(|_| reserve());
    let attempt = profiled.filter(|_| entry.is_some()).and_then(|call| {
        let twin = Twin::of(as_asked, device, arguments)?;
        Some((call.forward(), twin))
    });
    let changed = attempt.filter(|&(queue, _)| queue != 0);
    let queue = changed.map_or_else(|| as_asked.forward(), |(queue, _)| queue);

    if let Some(earlier) = QUEUES.existing().and_then(|queues| queues.find(queue)) {
        earlier.free();
    }
    if let Some(entry) = entry {
        entry.value.references.store(1, Relaxed);
        entry.value.hides_profiling.store(changed.is_some(), Relaxed);
        entry.value.twin.store(changed.map_or(0, |(_, twin)| twin.0), Relaxed);
        // A null key frees the place.
        entry.publish(queue);
    }
    if let Some(tracking) = Tracking::get().filter(|_| queue != 0) {
        drop_tracks(queue);
        tracking.queue_made(as_asked.next, device);
        if tracking.process.traces(Runtime::OpenCl) && profiled.is_some() && changed.is_none() {
            let reason = "an OpenCL queue could not be profiled, so its commands have no times";
            report_partial(tracking.process, reason);
        }
    }
    queue
}

fn reserve() -> Option<Entry<'static, Queue>> {
    let queues = QUEUES.get()?;
    let is_released = |entry: &Entry<Queue>| entry.value.references.load(Relaxed) == 0;
    queues.reserve(|_| true).or_else(|| queues.places().filter(is_released).find_map(Entry::take))
}

/// Lets the queue's tracks go to other queues once their commands have ended.
fn drop_tracks(queue: Handle) {
    for track in Tracking::existing().iter().flat_map(|tracking| tracking.arena.tracks.all(queue)) {
        track.free();
    }
}

/// `clRetainCommandQueue`.
pub fn retain(call: Call<1>, queue: Handle) -> usize {
    let result = call.forward();
    if let Some(known) = find(queue).filter(|_| succeeded(result)) {
        known.references.fetch_add(1, Relaxed);
    }
    result
}

/// `clReleaseCommandQueue`. Our part comes first, since the address may be reused at once.
pub fn release(call: Call<1>, queue: Handle) -> usize {
    let count_down =
        |known: &Queue| known.references.fetch_update(AcqRel, Relaxed, |count| count.checked_sub(1)).ok();
    if find(queue).and_then(count_down).is_some_and(|before| before > 1) {
        return call.forward();
    }
    drop_tracks(queue);
    twin::release_idle(call.next);
    super::completion::wait(call)
}

/// `clGetCommandQueueInfo`.
///
/// # Safety
/// The call's arguments are valid.
pub unsafe fn info(call: Call<5>) -> usize {
    let [queue, name, _, value, _] = call.arguments;
    let twin =
        find(queue).filter(|_| narrow(name) == CL_QUEUE_PROPERTIES_ARRAY).and_then(|it| it.twin().answers());
    if let Some(twin) = twin {
        // SAFETY: the caller's promise.
        return unsafe { twin.give_list(call.arguments) };
    }
    let result = call.forward();
    if narrow(name) == CL_QUEUE_PROPERTIES && succeeded(result) && hides_profiling(queue) {
        // SAFETY: the call has written the flags.
        unsafe { clear_profiling(value) };
    }
    result
}

unsafe fn clear_profiling(flags: usize) {
    if flags != 0 {
        // SAFETY: the caller gives flags that the runtime has just written.
        unsafe { write(flags, read::<usize>(flags, 0) & !CL_QUEUE_PROFILING_ENABLE) };
    }
}

/// `clSetCommandQueueProperty`, of OpenCL 1.0. Switching profiling off only hides it.
///
/// # Safety
/// The call's arguments are valid.
pub unsafe fn set_property(call: Call<4>) -> usize {
    let [queue, flags, enable, old_flags] = call.arguments;
    let Some(known) = find(queue) else { return call.forward() };
    let (enables, was_hidden) = (narrow(enable) != 0, known.hides_profiling.load(Relaxed));
    let real: Option<usize> = call.next.info(Next::clGetCommandQueueInfo, queue, CL_QUEUE_PROPERTIES);
    let keeps = !enables && real.is_some_and(|real| real & flags & CL_QUEUE_PROFILING_ENABLE != 0);
    // SAFETY: that argument is the flags.
    let result =
        unsafe { call.with(1, if keeps { flags & !CL_QUEUE_PROFILING_ENABLE } else { flags }) }.forward();
    if succeeded(result) {
        if was_hidden {
            // SAFETY: the call has written the old flags.
            unsafe { clear_profiling(old_flags) };
        }
        if flags & CL_QUEUE_PROFILING_ENABLE != 0 {
            known.hides_profiling.store(keeps, Relaxed);
        }
        // The queue's order may have changed.
        drop_tracks(queue);
    }
    result
}

/// `clGetEventProfilingInfo`.
pub fn profiling_info(call: Call<5>, event: Handle) -> usize {
    let queue =
        QUEUES.existing().and_then(|_| call.next.info(Next::clGetEventInfo, event, CL_EVENT_COMMAND_QUEUE));
    let twin = match queue.filter(|&queue| queue != 0) {
        Some(queue) => find(queue).filter(|known| known.hides_profiling.load(Relaxed)).map(Queue::twin),
        None => Some(Twin::noted(event)).filter(|twin| twin.0 != 0),
    };
    // A queue whose profiling the program has switched off has no twin.
    let error = twin.and_then(|twin| match twin.answers() {
        Some(answers) => answers.profiling_error(call.arguments),
        None => Some(failure(CL_PROFILING_INFO_NOT_AVAILABLE)),
    });
    error.unwrap_or_else(|| call.forward())
}

/// Notes the queue of an event that the program has been given.
pub fn note_event(queue: Handle, event: Handle) {
    find(queue).filter(|known| known.hides_profiling.load(Relaxed)).map_or(Twin(0), Queue::twin).note(event);
}

/// `clReleaseEvent`. The address may go to another event.
pub fn release_event(call: Call<1>, event: Handle) -> usize {
    if Twin::noted(event).0 != 0 {
        Twin(0).note(event);
    }
    call.forward()
}

/// `clGetExtensionFunctionAddress` and its like, which give functions that bypass every layer.
///
/// # Safety
/// `name` is the call's own argument.
pub unsafe fn extension<const N: usize>(call: Call<N>, name: usize) -> usize {
    let function = call.forward();
    let name = core::ptr::with_exposed_provenance(name);
    // SAFETY: the runtime has just found a function by this string.
    let name = if function == 0 { &[] } else { unsafe { libc::bytes(name) } };
    if name.starts_with(b"clCreateCommandQueue") {
        HAS_OTHER_SOURCE.store(true, Relaxed);
    }
    let moves_no_data = [&b"Acquire"[..], b"Release", b"WaitSemaphores", b"SignalSemaphores"];
    let is_work = |rest: &[u8]| !moves_no_data.iter().any(|verb| rest.starts_with(verb));
    if name.strip_prefix(b"clEnqueue").is_some_and(is_work)
        && let Some(tracking) = Tracking::full()
    {
        let effect = ", which bypasses OpenCL layers: any work sent through it is not counted";
        report_partial(tracking.process, Message::new().and("the program looked up ").and(name).and(effect));
    }
    function
}

#[cfg(test)]
mod tests {
    use super::*;

    const FLAGS: usize = CL_QUEUE_PROPERTIES as usize;
    const PRIORITY: usize = 0x1096;

    fn profiled(list: &[usize]) -> Option<(Vec<usize>, usize)> {
        let mut copy = [0; LIST];
        // SAFETY: each list below ends in a zero, or is null.
        let pairs = unsafe {
            add_profiling(if list.is_empty() { 0 } else { list.as_ptr().expose_provenance() }, &mut copy)
        }?;
        Some((copy[..=copy.iter().step_by(2).position(|&name| name == 0)? * 2].to_vec(), pairs))
    }

    #[test]
    fn every_list_gains_profiling_and_keeps_the_rest() {
        for given in [&[][..], &[0], &[PRIORITY, 1, 0], &[FLAGS, 0, 0], &[FLAGS, 1, PRIORITY, 2, 0]] {
            let (list, pairs) = profiled(given).unwrap();
            assert!(list.chunks(2).any(|pair| pair[0] == FLAGS && pair[1] & CL_QUEUE_PROFILING_ENABLE != 0));
            assert_eq!((pairs, list.contains(&PRIORITY)), (given.len() / 2, given.contains(&PRIORITY)));
        }
    }

    #[test]
    fn profiled_on_device_and_overlong_lists_are_left_alone() {
        let overlong = [[PRIORITY, 1].repeat(LIST / 2), vec![0]].concat();
        for given in
            [&[FLAGS, CL_QUEUE_PROFILING_ENABLE, 0][..], &[FLAGS, CL_QUEUE_ON_DEVICE | 1, 0], &overlong]
        {
            assert_eq!(profiled(given), None);
        }
    }
}
