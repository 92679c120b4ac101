//! The worker's rounds: it asks HIP for its ordinals, follows the clock, and says how far the
//! intervals are complete.

use core::ffi::c_void;
use core::ptr;
use core::sync::atomic::Ordering::{AcqRel, Release};

use gputally_abi::codes::Status;

use super::{Session, flight};
use crate::os::libc;
use crate::process::Process;
use crate::text::Message;
use crate::worker::Worker;

/// Call it when a device is first used. HIP has started by then, so the worker's calls start nothing,
/// and our exit handler runs before HIP's and the SDK's.
#[cold]
pub fn start(session: &'static Session) {
    if !session.needs_worker.swap(false, AcqRel) {
        return;
    }
    libc::unnoticed(|| {
        // SAFETY: the handler is in a library that is never unloaded.
        if unsafe { libc::__cxa_atexit(at_exit, ptr::null(), ptr::null()) } == 0
            && Worker::start(session, run)
        {
            session.has_worker.store(true, Release);
        } else {
            session.end(&(
                Status::Failed,
                Message::new().and("could not start the thread that follows HIP's work"),
            ));
        }
    });
}

pub fn stop(session: &Session, process: Process) {
    if session.has_worker.swap(false, AcqRel) {
        session.worker.stop(process.clock());
    }
}

extern "C" fn at_exit(_: *const c_void) {
    if let Some(session) = Session::existing() {
        session.process().inspect(|&process| libc::unnoticed(|| stop(session, process)));
    }
}

extern "C" fn run(session: &'static Session) -> *mut c_void {
    let Some(process) = session.process() else { return ptr::null_mut() };
    let mut is_first = true;
    session.worker.run(|_| {
        session.align_clocks(process.clock());
        let now = process.clock().nanos();
        for agent in session.agents.iter() {
            if let (Some(bound), Some(device)) = (agent.flight.turn(now), agent.entered(process)) {
                flight::publish(device, bound);
            }
        }
        if core::mem::take(&mut is_first) {
            super::runtime().inspect(|hip| session.agents.number(process, hip));
        }
    });
    ptr::null_mut()
}
