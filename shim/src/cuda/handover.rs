//! The user's profiler wins. CUPTI serves one tool, so the shim wraps the calls with which a profiler
//! starts, lets go of CUPTI at the first of them, and passes it on.

use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::{AcqRel, Relaxed};

use gputally_abi::codes::{Runtime, Status};

use super::Session;
use crate::os::{libc, loader};
use crate::wrap::{Functions, Wrapped, functions_with_one_relay};

/// Whether the job has started a profiler.
pub static PROFILER_WAS_SEEN: AtomicBool = AtomicBool::new(false);

pub fn functions() -> Functions {
    functions_with_one_relay!(
        relay,
        "cuptiSubscribe",
        "cuptiSubscribe_v2",
        "cuptiActivityRegisterCallbacks",
        "cuptiActivityRegisterTimestampCallback",
        "cuptiActivityEnable",
        "cuptiFinalize",
    )
}

/// None of the calls has more than four arguments, and each is one machine word.
unsafe extern "C" fn relay(caller: f64, wrapped: f64, a: usize, b: usize, c: usize, d: usize) -> u32 {
    type Target = unsafe extern "C" fn(usize, usize, usize, usize) -> u32;
    // SAFETY: only a stub leads here.
    let target = unsafe { Wrapped::from_register(wrapped) }.target();
    let caller = usize::try_from(caller.to_bits()).unwrap_or(0);
    libc::unnoticed(|| {
        // The shim's own calls come here too, and so do those that CUPTI makes on the shim's behalf.
        let is_own = loader::shim().is_some_and(|shim| shim.contains(caller));
        if !is_own && !loader::in_one_object(target.addr(), caller) {
            super::HANDOVER_LOCK.run(step_aside);
        }
    });
    // SAFETY: it is CUPTI's function.
    unsafe { core::mem::transmute::<*const (), Target>(target)(a, b, c, d) }
}

fn step_aside() {
    if PROFILER_WAS_SEEN.swap(true, AcqRel) {
        return;
    }
    if let Some((session, process)) = Session::current().filter(|(session, _)| !session.is_over.load(Relaxed))
    {
        session.release(process);
        let reason = "the job started its own profiler, which needs CUPTI to itself; CUDA is not measured from then on";
        process.report(Runtime::Cuda, Status::SteppedAside, reason);
    }
}
