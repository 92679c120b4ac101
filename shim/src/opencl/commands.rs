//! Gives a command to the runtime in such a way that we hear of its end.

use core::mem::ManuallyDrop;
use core::sync::atomic::Ordering::{Relaxed, Release};

use gputally_abi::codes::Tally;

use super::constants::*;
use super::devices::Ordinal;
use super::effect::{Action, Effect};
use super::next::Next;
use super::pending::{HeldCommand, QueueCommands};
use super::tracking::{TRACKS, Tracking};
use super::{Call, Handle, address, narrow, read, report_partial, succeeded};
use crate::regions::Tag;
use crate::thread::Thread;

/// For runtimes whose callbacks lag, every this many commands a queue is asked what it has done.
const COLLECT_EVERY: u64 = 4096;

/// A command that its call does not wait for. `effect` is called once the runtime has accepted it.
///
/// # Safety
/// The call's first argument is a queue, and its last the place for an event.
#[inline(always)]
pub unsafe fn enqueue<const N: usize>(call: Call<N>, effect: impl FnOnce() -> Effect) -> usize {
    // SAFETY: the caller's promise.
    unsafe { transfer(call, 0, effect) }
}

/// As [`enqueue`], for a call with a `blocking` argument.
#[inline(always)]
pub unsafe fn transfer<const N: usize>(
    call: Call<N>,
    blocking: usize,
    effect: impl FnOnce() -> Effect,
) -> usize {
    // SAFETY: the caller's promise.
    unsafe { follow(call, N - 1, blocking, |result| succeeded(result).then(effect)) }
}

/// As [`transfer`], for a call that returns an address and has the place for its error code last.
#[inline(always)]
pub unsafe fn map<const N: usize>(
    call: Call<N>,
    blocking: usize,
    effect: impl FnOnce(usize) -> Effect,
) -> usize {
    // SAFETY: the caller's promise.
    unsafe { follow(call, N - 2, blocking, |result| (result != 0).then(|| effect(result))) }
}

#[inline(always)]
unsafe fn follow<const N: usize>(
    call: Call<N>,
    event_position: usize,
    blocking: usize,
    effect: impl FnOnce(usize) -> Option<Effect>,
) -> usize {
    let Some(tracking) = Tracking::full() else { return call.forward() };
    let effect = |result| {
        let effect = effect(result)?;
        if !matches!(effect.action, Action::Kernel) {
            Thread::known().inspect(|thread| thread.size_call(Some(effect.bytes)));
        }
        Some(effect)
    };
    let argument = |position: usize| call.arguments.get(position).copied().unwrap_or(0);
    let (queue, their_place) = (argument(0), argument(event_position));
    let Some((index, held)) = tracking.begin(call.next, queue) else {
        let result = call.forward();
        if let Some(effect) = effect(result).filter(|_| tracking.is_current()) {
            tracking.count_unfollowed(call.next, queue, effect);
        }
        return result;
    };
    // Not dropped by an unwind or in a forked child, where the runtime must not be called.
    let held = ManuallyDrop::new(held);

    let mut own_event: Handle = 0;
    let place = if their_place == 0 { address(&mut own_event) } else { their_place };
    // SAFETY: either place outlives the call.
    let result = unsafe { call.with(event_position, place) }.forward();
    if tracking.is_current() {
        // SAFETY: a call that succeeds has written its event.
        let accepted = effect(result).map(|effect| (effect, unsafe { read::<Handle>(place, 0) }));
        accepted
            .as_ref()
            .filter(|_| their_place != 0)
            .inspect(|(_, event)| super::queues::note_event(queue, *event));
        tracking.end(
            index,
            ManuallyDrop::into_inner(held),
            accepted,
            their_place != 0,
            narrow(blocking) != 0,
        );
    }
    result
}

impl Tracking {
    /// Enters a command before the runtime can start it. Gives the index of its track too.
    fn begin(self, next: &'static Next, queue: Handle) -> Option<(usize, HeldCommand)> {
        let found = self.arena.tracks.find(queue).map(|entry| (entry.index, entry.value));
        let (index, track) = found.or_else(|| self.new_track(next, queue))?;
        let ordinal = track.ordinal.load(Relaxed);
        let (device, _) = self.device(Ordinal(ordinal))?;
        let now = self.now();
        let held = track.push(next, ordinal, now)?;
        held.command.regions.store(Tag::now(self.process).0, Relaxed);
        device.submit(now);
        Some((index, held))
    }

    /// Threads that race here give a queue two tracks, which does no harm.
    #[cold]
    fn new_track(self, next: &Next, queue: Handle) -> Option<(usize, &'static QueueCommands)> {
        let ordinal = self.device_of(next, queue)?;
        let properties: usize = next.info(Next::clGetCommandQueueInfo, queue, CL_QUEUE_PROPERTIES)?;
        let entry = self.arena.tracks.reserve(|track| track.tickets().is_empty())?;
        entry.value.ordinal.store(ordinal.0, Relaxed);
        entry.value.is_in_order.store(properties & CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE == 0, Relaxed);
        entry.value.floor.store(0, Relaxed);
        entry.publish(queue);
        Some((entry.index, entry.value))
    }

    fn device_of(self, next: &Next, queue: Handle) -> Option<Ordinal> {
        self.use_device(next, next.info(Next::clGetCommandQueueInfo, queue, CL_QUEUE_DEVICE)?)
    }

    fn end(
        self,
        index: usize,
        held: HeldCommand,
        accepted: Option<(Effect, Handle)>,
        is_shared: bool,
        blocked: bool,
    ) {
        let (next, track, command, ticket) = (held.next(), held.track, held.command, held.ticket);
        let Some((effect, event)) = accepted else { return self.settle(&held, false, None) };
        command.action.store(effect.action as u8, Relaxed);
        command.bytes.store(effect.bytes, Relaxed);
        command.kernel.store(effect.kernel.0, Relaxed);
        command.leads.store(track.is_in_order.load(Relaxed) && track.tickets().end == ticket + 1, Relaxed);
        // SAFETY: the event is valid, since the program has not been given it yet.
        if event == 0 || is_shared && !succeeded(unsafe { next.clRetainEvent(event) }) {
            return self.settle(&held, true, None);
        }
        command.event.store(event, Release);

        if blocked || ticket % COLLECT_EVERY == COLLECT_EVERY - 1 {
            self.collect_completed();
        }
        if !(blocked && self.poll(&held).is_none()) {
            let context = usize::try_from(ticket).unwrap_or(0).wrapping_mul(TRACKS).wrapping_add(index);
            let callback = (on_end as extern "C" fn(_, _, _)) as usize;
            // SAFETY: the callback has the right type, and the shim is never unloaded. If the
            // runtime refuses it, the command is found when the program next waits.
            unsafe {
                next.clSetEventCallback(event, CL_COMPLETE.cast_unsigned() as usize, callback, context)
            };
        }
        held.open();
    }

    /// With no room to follow a command, it is counted as it is enqueued, without a time.
    #[cold]
    fn count_unfollowed(self, next: &Next, queue: Handle, effect: Effect) {
        match self.device_of(next, queue).and_then(|ordinal| self.device(ordinal)) {
            Some((device, _)) => effect.record(device.counter(Tag::now(self.process)), None),
            None => drop(self.process.header().tally(Tally::DroppedRecords).add(1)),
        }
        let reason = "too many OpenCL queues or commands in flight: some commands have no times";
        report_partial(self.process, reason);
    }
}

/// May run inside the enqueueing call, on any thread, long after the command was collected, or never.
extern "C" fn on_end(event: Handle, status: i32, context: usize) {
    let Some(tracking) = Tracking::existing() else { return };
    let held = tracking.arena.tracks.values[context % TRACKS].hold((context / TRACKS) as u64);
    // A forked child may hear of its parent's command.
    let Some(held) = held.filter(|held| held.command.event.load(Relaxed) == event) else { return };
    let ordinal = Ordinal(held.command.ordinal.load(Relaxed));
    let now = tracking.ended(&held, status);
    drop(held);
    tracking.review(ordinal, now);
}
