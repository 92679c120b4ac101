//! The MPI adapter: defines the calls in [`calls`], times each, and forwards it.
//!
//! It uses no MPI header. Every argument of these calls is an integer, a pointer or a handle, and
//! so travels as one machine word under every MPI's ABI. Fortran passes addresses and lengths.

mod calls;
mod forms;
mod forward;
mod retract;

use core::ffi::c_int;
use core::ptr::null_mut;
use core::sync::atomic::{AtomicU32, Ordering::Relaxed};

use gputally_abi::codes::{Moment, Runtime, State, Status};
use gputally_abi::layout::Part;

use self::calls::Kind;
use self::forms::Call;
use crate::process::Process;
use crate::text::Message;
use crate::thread::{self, CallId, Thread};

const SUCCESS: c_int = 0;
/// An error class in every MPI.
const FAILURE: c_int = 16;
/// `.true.` to Intel's Fortran compilers. To the others it is 1.
const INTEL_TRUE: c_int = -1;

/// Stands behind all exported calls that take `N` words.
struct Relay<const N: usize>;

/// Stands before the relay for C, and takes the usual case of a call that is only timed in fewer instructions.
struct Entry<const N: usize, const ONLY_TIMED: bool>;

macro_rules! relays {
    ($($count:literal($($argument:ident)*))*) => {$(
        // Not every number of words occurs in both languages.
        #[allow(dead_code)]
        impl Relay<$count> {
            relays!(c, false, $($argument)*);
            relays!(fortran, true, $($argument)*);
        }

        #[allow(dead_code)]
        impl<const ONLY_TIMED: bool> Entry<$count, ONLY_TIMED> {
            #[allow(clippy::missing_transmute_annotations)]
            unsafe extern "C" fn c(caller: f64, number: f64, $($argument: usize),*) -> c_int {
                // SAFETY: only the exports lead here.
                let call = unsafe { Call::from_register(number) };
                // SAFETY: as in the relay, which takes the same arguments.
                unsafe {
                    let Some(target) = forward::global(call).filter(|_| ONLY_TIMED) else {
                        return Relay::<$count>::c(caller, number, $($argument),*);
                    };
                    let Some(thread) = usual(call, $count) else { return Self::unusual($($argument,)* call) };
                    type Target = unsafe extern "C" fn($($argument: usize),*) -> c_int;
                    let result = core::mem::transmute::<_, Target>(target)($($argument),*);
                    thread.leave_usual(State::Mpi);
                    result
                }
            }

            /// With a definition for all callers, the relay does not need this one's address.
            #[cold]
            #[inline(never)]
            #[allow(clippy::too_many_arguments)]
            unsafe fn unusual($($argument: usize,)* call: Call) -> c_int {
                // SAFETY: as in the relay.
                unsafe { Relay::<$count>::c(0.0, f64::from_bits(call.number() as u64), $($argument),*) }
            }
        }
    )*};
    ($relay:ident, $is_fortran:literal, $($argument:ident)*) => {
        #[allow(clippy::missing_transmute_annotations)]
        #[inline(never)]
        unsafe extern "C" fn $relay(caller: f64, number: f64, $($argument: usize),*) -> c_int {
            // SAFETY: only the exports lead here.
            let call = unsafe { Call::from_register(number) };
            let Some(target) = forward::target(call, caller.to_bits()) else {
                return undefined(call, if $is_fortran { ierror(call, &[$($argument),*]) } else { null_mut() });
            };
            // SAFETY: the next definition of the same function takes the same arguments. What a
            // subroutine leaves in the result's register is only passed on.
            let invoke = || unsafe {
                core::mem::transmute::<_, unsafe extern "C" fn($($argument: usize),*) -> c_int>(target)($($argument),*)
            };
            measure(call, $is_fortran, [$($argument),*], invoke)
        }
    };
}

relays! {
    0()
    1(a)
    2(a b)
    3(a b c)
    4(a b c d)
    5(a b c d e)
    6(a b c d e f)
    7(a b c d e f g)
    8(a b c d e f g h)
    9(a b c d e f g h i)
    10(a b c d e f g h i j)
    11(a b c d e f g h i j k)
    12(a b c d e f g h i j k l)
    13(a b c d e f g h i j k l m)
    14(a b c d e f g h i j k l m n)
}

/// Begins a call of so many `words`, if nothing about it is unusual.
#[inline(always)]
fn usual(call: Call, words: usize) -> Option<&'static Thread> {
    if words >= 4 && crate::cuda::counts_mpi_buffers() {
        return None;
    }
    Thread::enter_usual(CallId::new(Runtime::Mpi, call.number()))
}

#[inline(always)]
fn measure<const N: usize>(
    call: Call,
    is_fortran: bool,
    arguments: [usize; N],
    invoke: impl FnOnce() -> c_int,
) -> c_int {
    // Only calls with these numbers of arguments start or end MPI, so the others need not look.
    let may_bound = if is_fortran { matches!(N, 1 | 3) } else { matches!(N, 0 | 2 | 4) };
    if may_bound && matches!(call.kind(), Kind::Init | Kind::Finalize) {
        return start_or_end(call, invoke);
    }
    // Inside the timed call, so that asking the driver counts as no GPU call.
    let invoke = || {
        if N >= 4 {
            crate::cuda::note_mpi_buffers(|| {
                let Kind::Data(first, last) = call.kind() else { return None };
                buffers(call, [*arguments.get(usize::from(first))?, *arguments.get(usize::from(last))?])
            });
        }
        invoke()
    };
    let counted = if is_fortran { call.in_c() } else { call };
    timed(counted, State::Mpi, invoke, |&result| {
        let Kind::Poll(flag) = call.kind() else { return true };
        let flag = arguments.get(usize::from(flag)).map_or(core::ptr::null(), |&flag| flag as *const c_int);
        // SAFETY: `ierror` is null or the caller's integer, and so is the flag of a poll that succeeded.
        unsafe {
            let code = if is_fortran { ierror(call, &arguments).as_ref().copied() } else { Some(result) };
            code.is_none_or(|code| code == SUCCESS)
                && flag.as_ref().is_some_and(|&found| found > 0 || is_fortran && found == INTEL_TRUE)
        }
    })
}

/// Where a Fortran call leaves its error code. It is null if an `mpi_f08` caller wants none.
#[inline(always)]
fn ierror(call: Call, arguments: &[usize]) -> *mut c_int {
    arguments.iter().rev().nth(call.kind().lengths()).map_or(null_mut(), |&place| place as *mut c_int)
}

/// The addresses of a call's data, unless it is part of another call, as when Fortran's wrapper calls C's.
#[inline(never)]
fn buffers(call: Call, arguments: [usize; 2]) -> Option<[usize; 2]> {
    Thread::current().filter(|thread| thread.is_in_outermost_call())?;
    if !call.takes_descriptors() {
        return Some(arguments);
    }
    // SAFETY: an array's descriptor starts with the address of its data.
    Some(arguments.map(|descriptor| unsafe { (descriptor as *const usize).as_ref() }.map_or(0, |&data| data)))
}

#[inline(always)]
fn timed(
    call: Call,
    state: State,
    invoke: impl FnOnce() -> c_int,
    progressed: impl FnOnce(&c_int) -> bool,
) -> c_int {
    thread::timed(CallId::new(Runtime::Mpi, call.number()), || (state, call.symbol()), invoke, progressed)
}

/// A rank is measured from the return of its first `MPI_Init` to its call of `MPI_Finalize`.
#[cold]
fn start_or_end(call: Call, invoke: impl FnOnce() -> c_int) -> c_int {
    /// Fortran's `MPI_Init` may call C's, and the outer one decides.
    static OPEN: AtomicU32 = AtomicU32::new(0);

    let starts = call.kind() == Kind::Init;
    mark(if starts { Moment::InitCalled } else { Moment::SpanEnded });
    OPEN.fetch_add(1, Relaxed);
    let result = timed(call.in_c(), State::MpiSetup, invoke, |_| true);
    if OPEN.fetch_sub(1, Relaxed) == 1 && starts {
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
fn undefined(call: Call, ierror: *mut c_int) -> c_int {
    // SAFETY: null, or the caller's integer.
    if let Some(code) = unsafe { ierror.as_mut() } {
        *code = FAILURE;
    }
    if let Some(process) = Process::get() {
        let reason = Message::new().and("the program called ").and(call.symbol());
        let advice =
            ", which no loaded library defines; if it probes for MPI, run it without the shim in LD_PRELOAD";
        process.report(Runtime::Mpi, Status::Partial, reason.and(advice));
    }
    FAILURE
}
