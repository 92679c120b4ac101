//! The MPI adapter: wraps the calls in [`calls`], times each, and passes it on.
//!
//! The adapter uses no MPI header. Every argument of these calls is an integer, a pointer or a handle, and
//! so travels as one machine word under every MPI's ABI. Fortran passes addresses and lengths.

mod calls;
mod forms;

use core::ffi::c_int;
use core::ptr::null_mut;
use core::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};

use gputally_abi::codes::{Moment, Runtime, State, Status};

use self::calls::Kind;
use self::forms::Call;
use crate::process::Process;
use crate::thread::{self, CallId, Thread};
use crate::wrap::{Functions, Wrapped};

const SUCCESS: c_int = 0;
/// `.true.` to Intel's Fortran compilers. To the others it is 1.
const INTEL_TRUE: c_int = -1;

pub fn functions() -> Functions {
    Functions {
        hashes: &forms::HASHES,
        name: |number| Call::numbered(number).symbol(),
        relay: |number| relay(Call::numbered(number)).addr(),
        on_failure: || {
            MISSES_CALLS.store(true, Relaxed);
            Process::existing().inspect(|&process| note_unseen(process));
        },
    }
}

static MISSES_CALLS: AtomicBool = AtomicBool::new(false);

/// Says so if some of a library's calls could not be wrapped.
pub fn note_unseen(process: Process) {
    if MISSES_CALLS.load(Relaxed) {
        let reason = "its calls count as useful, because the system forbids writing to the library's symbol \
                      table, as MemoryDenyWriteExecute can, or because too many MPIs are loaded";
        process.report(Runtime::Mpi, Status::Failed, reason);
    }
}

/// Stands in for all calls that take `N` words.
struct Relay<const N: usize>;

macro_rules! relays {
    ($($count:literal($($argument:ident)*))*) => {
        $(impl Relay<$count> {
            relays!(c, false, $($argument)*);
            relays!(fortran, true, $($argument)*);

            /// For a C call that is only timed. It takes the usual case in fewer instructions.
            unsafe extern "C" fn only_timed(_: f64, wrapped: f64, $($argument: usize),*) -> c_int {
                type Target = unsafe extern "C" fn($($argument: usize),*) -> c_int;
                // SAFETY: as in `c`, which takes the same arguments.
                unsafe {
                    let wrapped = Wrapped::from_register(wrapped);
                    let Some(thread) = usual(Call::of(wrapped), $count) else {
                        return Self::unusual($($argument,)* wrapped);
                    };
                    let result = core::mem::transmute::<*const (), Target>(wrapped.target())($($argument),*);
                    thread.leave_usual(State::Mpi);
                    result
                }
            }

            #[cold]
            #[inline(never)]
            #[allow(clippy::too_many_arguments)]
            unsafe fn unusual($($argument: usize,)* wrapped: &'static Wrapped) -> c_int {
                // SAFETY: as in `c`.
                unsafe { Self::c(0.0, wrapped.in_register(), $($argument),*) }
            }
        })*

        fn relay(call: Call) -> *const () {
            match call.words() {
                $(
                    $count if call.is_fortran() => Relay::<$count>::fortran as _,
                    $count if call.kind().is_only_timed() => Relay::<$count>::only_timed as _,
                    $count => Relay::<$count>::c as _,
                )*
                _ => Relay::<MAX_WORDS>::fortran as _,
            }
        }
    };
    ($relay:ident, $is_fortran:literal, $($argument:ident)*) => {
        #[inline(never)]
        unsafe extern "C" fn $relay(_caller: f64, wrapped: f64, $($argument: usize),*) -> c_int {
            type Target = unsafe extern "C" fn($($argument: usize),*) -> c_int;
            // SAFETY: only this adapter's stubs lead here, and their targets take these arguments. What a
            // subroutine leaves in the result's register is only passed on.
            unsafe {
                let wrapped = Wrapped::from_register(wrapped);
                let invoke = || core::mem::transmute::<*const (), Target>(wrapped.target())($($argument),*);
                measure(Call::of(wrapped), $is_fortran, [$($argument),*], invoke)
            }
        }
    };
}

const MAX_WORDS: usize = 14;

// Every call has a relay.
const _: () = {
    let mut row = 0;
    while row < calls::ROWS {
        assert!(calls::KINDS[row].words_in_fortran(calls::WORDS[row] as usize) <= MAX_WORDS);
        row += 1;
    }
};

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
    process.segment.save_span_totals(moment, now);
    header.moment(moment).publish(now.0);
}
