//! Stands in for the program's error handlers. A call that has run one has failed, and waits for nothing,
//! however long the handler takes and wherever it jumps to.

use core::ptr;
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::{AcqRel, Acquire};

use gputally_abi::mpi::Phase;

use super::rank::Rank;
use super::waits::Recorder;
use crate::thread::Thread;

/// A handler gets a communicator and a code, and from some MPIs further words. Fortran's ignore those.
type Handler = unsafe extern "C" fn(usize, usize, ...);
type StandIn = unsafe extern "C" fn(usize, usize, usize, usize, usize, usize);

/// The address of each stand-in's handler, or 0.
static HANDLERS: [AtomicUsize; 8] = [const { AtomicUsize::new(0) }; 8];

unsafe extern "C" fn stand_in<const INDEX: usize>(
    communicator: usize,
    code: usize,
    a: usize,
    b: usize,
    c: usize,
    d: usize,
) {
    Thread::known().and_then(Recorder::of).inspect(|recorder| recorder.interrupt());
    let handler = ptr::with_exposed_provenance::<()>(HANDLERS[INDEX].load(Acquire));
    // SAFETY: the program gave MPI this handler, and these are MPI's arguments for it.
    unsafe { core::mem::transmute::<*const (), Handler>(handler)(communicator, code, a, b, c, d) }
}

/// The address to give MPI in place of a handler's.
pub fn replace(handler: usize) -> usize {
    let stand_ins: [StandIn; HANDLERS.len()] = [
        stand_in::<0>,
        stand_in::<1>,
        stand_in::<2>,
        stand_in::<3>,
        stand_in::<4>,
        stand_in::<5>,
        stand_in::<6>,
        stand_in::<7>,
    ];
    let addresses = stand_ins.map(|function| (function as *const ()).expose_provenance());
    // A Fortran binding may pass a stand-in on to the C function.
    if handler == 0 || addresses.contains(&handler) {
        return handler;
    }
    let take = |place: &AtomicUsize| {
        place.compare_exchange(0, handler, AcqRel, Acquire).map_or_else(|taken| taken == handler, |_| true)
    };
    let found = HANDLERS.iter().zip(addresses).find(|(place, _)| take(place));
    found.map_or_else(
        || {
            Rank::running().inspect(|rank| rank.give_up(Phase::TooLarge));
            handler
        },
        |(_, address)| address,
    )
}
