//! Takes back the calls that the process's MPI does not have.
//!
//! mpi4py and others refer to newer calls by weak symbols, and use one if it is there. Under
//! Open MPI 4 they would find the shim's `MPI_Allreduce_c`, with nothing behind it. So once the
//! MPI is known, such references get the value that they would have had without the shim, and
//! libraries that are loaded later no longer find the names.

use core::ffi::CStr;
use core::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::os::loader::{self, Library};

/// `provider` is the library that a call was just forwarded to.
#[cold]
pub fn missing_calls(provider: &Library) {
    static DONE: AtomicBool = AtomicBool::new(false);

    let is_missing = |name: &CStr| {
        name.to_bytes().starts_with(b"MPI_") && loader::next(name).or_else(|| provider.symbol(name)).is_none()
    };
    // A serial stub says nothing of the full MPI that may be loaded beside it later.
    let is_full_mpi = || loader::next(c"PMPI_Init").or_else(|| provider.symbol(c"PMPI_Init")).is_some();
    if DONE.load(Relaxed) || !is_full_mpi() || DONE.swap(true, Relaxed) {
        return;
    }
    let Some(shim) = loader::shim() else { return };

    for (_, value) in shim.exports().filter(|(name, _)| is_missing(name)) {
        // SAFETY: a symbol with no value is merely not found.
        unsafe { shim.patch(value, 0) };
    }
    for library in loader::libraries() {
        let Some(image) = library.image() else { continue };
        for (name, place) in image.weak_imports() {
            // SAFETY: the loader wrote this word, and the new value is the library's own binding or
            // null, which a weak reference must expect.
            unsafe {
                if name.to_bytes().starts_with(b"MPI_")
                    && shim.contains(place.read_volatile())
                    && is_missing(name)
                {
                    let own = library.symbol(name).map(|symbol| symbol.addr().get());
                    image.patch(place, own.filter(|&address| !shim.contains(address)).unwrap_or(0));
                }
            }
        }
    }
}
