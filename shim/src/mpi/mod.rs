//! The MPI adapter: defines the calls in [`calls`], times each, and forwards it.
//!
//! It uses no MPI header. Every argument of these calls is an integer, a pointer or a handle, and
//! so travels as one machine word under every MPI's ABI.

mod calls;
mod forward;
mod retract;

use core::ffi::c_int;

use gputally_abi::codes::{Moment, Runtime, State, Status};
use gputally_abi::layout::Part;

use self::calls::{Call, Kind};
use crate::process::Process;
use crate::text::Message;
use crate::thread::{self, CallId};

const SUCCESS: c_int = 0;
/// An error class in every MPI.
const FAILURE: c_int = 16;

/// One of these stands behind all exported calls with the same number of arguments.
macro_rules! relays {
    ($($relay:ident($($argument:ident)*))*) => {$(
        pub unsafe extern "C" fn $relay(caller: f64, number: f64, $($argument: usize),*) -> c_int {
            let call = Call::from_register(number);
            let Some(target) = forward::target(call, caller.to_bits()) else { return undefined(call) };
            // SAFETY: the next definition of the same function takes the same arguments.
            let invoke = || unsafe {
                core::mem::transmute::<_, unsafe extern "C" fn($($argument: usize),*) -> c_int>(target)($($argument),*)
            };
            measure(call, [$($argument),*], invoke)
        }
    )*};
}

#[allow(clippy::missing_transmute_annotations)]
mod relay {
    use super::*;

    relays! {
        with_0()
        with_1(a)
        with_2(a b)
        with_3(a b c)
        with_4(a b c d)
        with_5(a b c d e)
        with_6(a b c d e f)
        with_7(a b c d e f g)
        with_8(a b c d e f g h)
        with_9(a b c d e f g h i)
        with_10(a b c d e f g h i j)
        with_12(a b c d e f g h i j k l)
        with_13(a b c d e f g h i j k l m)
    }
}

#[inline(always)]
fn measure<const N: usize>(call: Call, arguments: [usize; N], invoke: impl FnOnce() -> c_int) -> c_int {
    // Only calls with these numbers of arguments start or end MPI, so the others need not look.
    if matches!(N, 0 | 2 | 4) && matches!(call.kind(), Kind::Init | Kind::Finalize) {
        return start_or_end(call, invoke);
    }
    // Inside the timed call, so that asking the driver counts as no GPU call.
    let invoke = || {
        if N >= 4 {
            crate::cuda::note_mpi_buffers(|| {
                let Kind::Data(first, last) = call.kind() else { return None };
                Some([*arguments.get(usize::from(first))?, *arguments.get(usize::from(last))?])
            });
        }
        invoke()
    };
    timed(call, State::Mpi, invoke, |&result| {
        let Kind::Poll(flag) = call.kind() else { return true };
        let flag = arguments.get(usize::from(flag)).map_or(core::ptr::null(), |&flag| flag as *const c_int);
        // SAFETY: a poll that succeeded has just written this `int`.
        result == SUCCESS && unsafe { flag.as_ref() }.is_some_and(|&found| found > 0)
    })
}

#[inline(always)]
fn timed(
    call: Call,
    state: State,
    invoke: impl FnOnce() -> c_int,
    progressed: impl FnOnce(&c_int) -> bool,
) -> c_int {
    thread::timed(
        CallId::new(Runtime::Mpi, call.number()),
        || (state, call.name().to_bytes()),
        invoke,
        progressed,
    )
}

/// A rank is measured from the return of its first `MPI_Init` to its call of `MPI_Finalize`.
#[cold]
fn start_or_end(call: Call, invoke: impl FnOnce() -> c_int) -> c_int {
    let starts = call.kind() == Kind::Init;
    mark(if starts { Moment::InitCalled } else { Moment::SpanEnded });
    let result = timed(call, State::MpiSetup, invoke, |_| true);
    if starts {
        mark(Moment::SpanBegan);
    }
    result
}

/// Publishes a moment, once. At either end of the span it first saves every thread's totals.
fn mark(moment: Moment) {
    let Some(process) = Process::get().filter(|process| process.clock().is_readable()) else { return };
    let (header, now) = (process.header(), process.clock().ticks());
    if header.moment(moment).get() != 0 {
        return;
    }
    let slots = process.segment.slots.iter().zip(&process.segment.span_totals);
    for (slot, saved) in slots.take(header.used(Part::Slots)) {
        match moment {
            Moment::SpanBegan => saved.at_begin.store(&slot.copy().totals_at(now)),
            Moment::SpanEnded => saved.at_end.store(&slot.copy().totals_at(now)),
            _ => break,
        }
    }
    header.moment(moment).publish(now.0);
}

/// The program found our definition, by a weak symbol or `dlsym`, and has no MPI behind it.
#[cold]
fn undefined(call: Call) -> c_int {
    if let Some(process) = Process::get() {
        let reason = Message::new().and("the program called ").and(call.name().to_bytes());
        let advice =
            ", which no loaded library defines; if it probes for MPI, run it without the shim in LD_PRELOAD";
        process.report(Runtime::Mpi, Status::Partial, reason.and(advice));
    }
    FAILURE
}
