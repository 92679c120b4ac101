//! Finds the definition that a call would have reached without the shim.
//!
//! That is the next one of the same name, not `PMPI_*`, so that other profiling tools still work
//! and a serial stub library needs no profiling interface.

use core::ffi::{CStr, c_void};
use core::ptr::{self, NonNull};
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicPtr, AtomicU64};

use super::forms::{COUNT, Call};
use super::retract;
use crate::os::libc;
use crate::os::loader::{self, Library, Symbol};

/// Definitions in the global scope, which serve every caller.
static GLOBAL: [AtomicPtr<c_void>; COUNT] = [const { AtomicPtr::new(ptr::null_mut()) }; COUNT];

/// Definitions in privately loaded libraries, by call and caller. Two plug-ins, or two Python
/// modules, may each have brought a different MPI.
static PRIVATE: [Binding; 4096] =
    [const { Binding { key: AtomicU64::new(0), target: AtomicPtr::new(ptr::null_mut()) } }; 4096];

struct Binding {
    key: AtomicU64,
    target: AtomicPtr<c_void>,
}

/// `caller` is the call's return address.
#[inline(always)]
pub fn target(call: Call, caller: u64) -> Option<Symbol> {
    global(call).or_else(|| by_caller(call, caller))
}

/// The definition that serves every caller, once it has been found.
#[inline(always)]
pub fn global(call: Call) -> Option<Symbol> {
    NonNull::new(GLOBAL[call.number()].load(Acquire))
}

#[inline(never)]
fn by_caller(call: Call, caller: u64) -> Option<Symbol> {
    // A page of code belongs to one library.
    let key = (caller >> 12) << 12 | call.number() as u64;
    let first = (key.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 52) as usize;
    let nearby = || (first..first + 16).map(|index| &PRIVATE[index % PRIVATE.len()]);
    let known = nearby().find(|binding| binding.key.load(Relaxed) == key);
    if let Some(target) = known.and_then(|binding| NonNull::new(binding.target.load(Acquire))) {
        return Some(target);
    }
    libc::unnoticed(|| {
        let name = call.symbol();
        let global = loader::next(name.as_c_str());
        let target = global.or_else(|| private(name.as_c_str(), usize::try_from(caller).ok()?))?;
        if let Some(library) = Library::around(target.addr().get()) {
            retract::missing_calls(&library);
            library.keep();
        }
        if global.is_some() {
            GLOBAL[call.number()].store(target.as_ptr(), Release);
        } else if let Some(free) =
            nearby().find(|free| free.key.compare_exchange(0, key, Relaxed, Relaxed).is_ok())
        {
            free.target.store(target.as_ptr(), Release);
        }
        Some(target)
    })
}

/// Looks among the caller's own dependencies. A tail call hides the caller: then it takes any
/// loaded definition, and a full MPI before a stub.
#[cold]
fn private(name: &CStr, caller: usize) -> Option<Symbol> {
    Library::around(caller)
        .and_then(|library| library.shadowed(name))
        .or_else(|| {
            loader::libraries().find_map(|library| library.symbol(c"PMPI_Init").and(library.shadowed(name)))
        })
        .or_else(|| loader::libraries().find_map(|library| library.shadowed(name)))
}
