//! The functions that stubs lead to: one for each number of arguments, and faster ones for frequent calls.

use core::cell::Cell;
use core::ffi::c_int;

use super::calls::{self, EFFECTS, KINDS, Row, WORDS};
use super::forms::Call;
use super::invocation::Invocation;
use super::payload::PAYLOADS;

/// Stands in for all calls that take `N` words.
struct Relay<const N: usize>;

const MAX_WORDS: usize = 14;

// Every call has a relay.
const _: () = {
    let mut row = 0;
    while row < calls::ROWS {
        assert!(KINDS[row].words_in_fortran(WORDS[row] as usize) <= MAX_WORDS);
        row += 1;
    }
};

macro_rules! relays {
    ($($count:literal($($argument:ident)*))*) => {
        $(impl Relay<$count> {
            /// Calls the library. What a subroutine leaves in the result's register is only passed on.
            #[inline(always)]
            unsafe fn invoke(target: *const (), words: &[Cell<usize>; $count]) -> c_int {
                type Target = unsafe extern "C" fn($($argument: usize),*) -> c_int;
                let [$($argument),*] = words;
                // SAFETY: only this adapter's stubs lead to its relays, and their targets take these arguments.
                unsafe { core::mem::transmute::<*const (), Target>(target)($($argument.get()),*) }
            }

            #[inline(never)]
            unsafe extern "C" fn general<const IS_REAL: bool>(caller: f64, wrapped: f64, frame: f64, $($argument: usize),*) -> c_int {
                let words = [$(Cell::new($argument)),*];
                // SAFETY: the arguments are a stub's.
                unsafe {
                    let invocation = Invocation::new(caller, wrapped, frame);
                    invocation.general(IS_REAL, &words, &|| Self::invoke(invocation.target(), &words))
                }
            }

            /// For the calls that have the arguments, the effect and the payload of the one in `ROW`.
            #[allow(dead_code)]
            unsafe extern "C" fn usual<const ROW: usize, const IS_FORTRAN: bool>(caller: f64, wrapped: f64, frame: f64, $($argument: usize),*) -> c_int {
                let words = [$(Cell::new($argument)),*];
                // SAFETY: as in `general`.
                unsafe {
                    let invocation = Invocation::new(caller, wrapped, frame);
                    let invoke = || Self::invoke(invocation.target(), &words);
                    let result = invocation.usual(const { (KINDS[ROW], EFFECTS[ROW], PAYLOADS[ROW]) }, IS_FORTRAN, &words, invoke);
                    result.unwrap_or_else(|| Self::general::<true>(caller, wrapped, frame, $($argument),*))
                }
            }
        })*

        fn general<const IS_REAL: bool>(words: usize) -> *const () {
            match words {
                $($count => Relay::<$count>::general::<IS_REAL> as _,)*
                _ => Relay::<MAX_WORDS>::general::<IS_REAL> as _,
            }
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

/// Each call that is named stands for all that have its effect, its payload and its number of arguments.
macro_rules! frequent {
    ($($name:ident)*) => {
        fn frequent(call: Call) -> Option<*const ()> {
            $({
                const ROW: usize = Row::$name as usize;
                const IN_C: usize = WORDS[ROW] as usize;
                let is_alike = (call.effect(), PAYLOADS[call.row()], WORDS[call.row()]) == (EFFECTS[ROW], PAYLOADS[ROW], WORDS[ROW]);
                if is_alike && call.kind().lengths() == 0 && !call.is_large() {
                    let (c, fortran) = (Relay::<IN_C>::usual::<ROW, false>, Relay::<{ IN_C + 1 }>::usual::<ROW, true>);
                    return Some(if call.is_fortran() { fortran as _ } else { c as _ });
                }
            })*
            None
        }
    };
}

frequent! {
    MPI_Send MPI_Recv MPI_Sendrecv MPI_Isend MPI_Irecv MPI_Start MPI_Startall
    MPI_Wait MPI_Waitall MPI_Waitany MPI_Test MPI_Testall MPI_Testany MPI_Testsome MPI_Iprobe
    MPI_Barrier MPI_Allreduce MPI_Allgather MPI_Bcast MPI_Reduce
    MPI_Put MPI_Accumulate MPI_Fetch_and_op MPI_Win_lock MPI_Win_flush MPI_Win_flush_all
}

/// The relay of a call in a library that is or is not a [real MPI](super::library::inspect).
pub fn relay(call: Call, is_real: bool) -> *const () {
    if !is_real {
        return general::<false>(call.words());
    }
    frequent(call).unwrap_or_else(|| general::<true>(call.words()))
}
