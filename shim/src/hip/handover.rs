//! The user's profiler wins. The SDK's own tools work beside ours, but roctracer, which older
//! releases of PyTorch and JAX profile with, reads the completion signals that the SDK replaces while
//! it traces kernels. So the shim wraps the calls with which such a profiler starts, stops at the
//! first of them, and passes it on.

use core::ffi::c_int;
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::{Acquire, Release};

use gputally_abi::codes::Status;

use super::{Failure, Session};
use crate::os::libc;
use crate::text::Message;
use crate::wrap::{Functions, Wrapped, functions_with_one_relay};

static PROFILER_WAS_SEEN: AtomicBool = AtomicBool::new(false);

pub fn functions() -> Functions {
    functions_with_one_relay!(relay, "roctracer_open_pool", "roctracer_open_pool_expl")
}

/// Fails once a profiler has started.
pub fn check() -> Result<(), Failure> {
    let reason = "the job started its own profiler, which uses roctracer; HIP is not measured from then on";
    if PROFILER_WAS_SEEN.load(Acquire) {
        Err((Status::SteppedAside, Message::new().and(reason)))
    } else {
        Ok(())
    }
}

unsafe extern "C" fn relay(_caller: f64, wrapped: f64, a: usize, b: usize) -> c_int {
    type Target = unsafe extern "C" fn(usize, usize) -> c_int;
    libc::unnoticed(|| {
        PROFILER_WAS_SEEN.store(true, Release);
        if let (Some(session), Err(failure)) = (Session::existing(), check()) {
            session.end(&failure);
        }
    });
    // SAFETY: only a stub leads here, and roctracer's function takes one or two pointers.
    unsafe { core::mem::transmute::<*const (), Target>(Wrapped::from_register(wrapped).target())(a, b) }
}
