//! The user's profiler wins. The SDK's own tools work beside ours, but roctracer, which older
//! releases of PyTorch and JAX profile with, reads the completion signals that the SDK replaces while
//! it traces kernels. So the shim defines the calls with which such a profiler starts, stops at the
//! first of them, and forwards it.

use core::ffi::{CStr, c_int};
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::{Acquire, Release};

use gputally_abi::codes::Status;

use super::{Failure, Session};
use crate::os::libc;
use crate::os::loader::{self, Symbol};
use crate::text::Message;

const NAMES: [&CStr; 2] = [c"roctracer_open_pool", c"roctracer_open_pool_expl"];
/// roctracer's answer when it fails.
const ERROR: c_int = -1;

static PROFILER_WAS_SEEN: AtomicBool = AtomicBool::new(false);

loader::relayed!(roctracer_open_pool, 0, relay);
loader::relayed!(roctracer_open_pool_expl, 1, relay);

/// Fails once a profiler has started.
pub fn check() -> Result<(), Failure> {
    let reason = "the job started its own profiler, which uses roctracer; HIP is not measured from then on";
    if PROFILER_WAS_SEEN.load(Acquire) {
        Err((Status::SteppedAside, Message::new().and(reason)))
    } else {
        Ok(())
    }
}

unsafe extern "C" fn relay(caller: f64, number: f64, a: usize, b: usize) -> c_int {
    let [caller, index] = [caller, number].map(|register| usize::try_from(register.to_bits()).unwrap_or(0));
    let target = libc::unnoticed(|| {
        let name = *NAMES.get(index)?;
        let target = loader::displaced(name, caller)
            .or_else(|| loader::libraries().find_map(|library| library.shadowed(name)))?;
        PROFILER_WAS_SEEN.store(true, Release);
        if let (Some(session), Err(failure)) = (Session::existing(), check()) {
            session.end(&failure);
        }
        Some(target)
    });
    // SAFETY: roctracer's function of the same name, whose arguments are one or two pointers.
    target.map_or(ERROR, |target| unsafe {
        core::mem::transmute::<Symbol, unsafe extern "C" fn(usize, usize) -> c_int>(target)(a, b)
    })
}
