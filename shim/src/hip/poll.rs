//! What the worker thread does each time it wakes: it asks HIP for its ordinals, follows the clock, and says how far the
//! intervals are complete.

use core::ffi::c_void;
use core::ptr;
use core::sync::atomic::Ordering::AcqRel;

use super::{Session, failure, in_flight};
use crate::os::libc;

/// Call it when a device is first used. HIP has started by then, so the worker's calls start nothing,
/// and our exit handler runs before HIP's and the SDK's.
#[cold]
pub fn start(session: &'static Session) {
    if !session.needs_worker.swap(false, AcqRel) {
        return;
    }
    libc::unnoticed(|| {
        // SAFETY: the handler is in a library that is never unloaded.
        if unsafe { libc::__cxa_atexit(at_exit, ptr::null(), ptr::null()) } != 0
            || !session.worker.start(session, run)
        {
            session.end(&failure("could not start the thread that follows HIP's work"));
        }
    });
}

extern "C" fn at_exit(_: *const c_void) {
    if let Some(session) = Session::existing() {
        session.process().inspect(|&process| libc::unnoticed(|| session.worker.stop(process.clock())));
    }
}

extern "C" fn run(session: &'static Session) -> *mut c_void {
    let Some(process) = session.process() else { return ptr::null_mut() };
    let mut is_numbered = false;
    session.worker.run(|_| {
        session.align_clocks(process.clock());
        let now = process.clock().nanos();
        for agent in session.agents.iter() {
            if let (Some(bound), Some(device)) = (agent.flight.turn(now), agent.entered(process)) {
                in_flight::publish(device, bound);
            }
        }
        if let Some(hip) = session.hip().filter(|_| !is_numbered) {
            session.agents.number(process, hip);
            is_numbered = true;
        }
    });
    ptr::null_mut()
}
