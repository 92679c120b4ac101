//! The span in which a rank is measured: from its first start of MPI, by `MPI_Init` or as a session, to its last end.

use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::{AcqRel, Acquire};

use gputally_abi::codes::Moment;

use crate::process::Process;

/// The sessions that are open, with `MPI_Init` as one.
static OPEN: AtomicU32 = AtomicU32::new(0);

/// Runs a call that starts MPI. A span that has ended goes on, as if it never had.
pub fn open<T>(start: impl FnOnce() -> T) -> T {
    OPEN.fetch_add(1, AcqRel);
    Process::existing().inspect(|process| process.header().moment(Moment::SpanEnded).publish(0));
    mark(Moment::InitCalled);
    let result = start();
    mark(Moment::SpanBegan);
    result
}

/// Runs a call that ends `MPI_Init`'s use of MPI, or a session's.
pub fn close<T>(end: impl FnOnce() -> T) -> T {
    if !matches!(OPEN.fetch_update(AcqRel, Acquire, |open| open.checked_sub(1)), Ok(2..)) {
        mark(Moment::SpanEnded);
    }
    end()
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
