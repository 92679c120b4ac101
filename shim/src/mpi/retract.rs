//! Takes back the calls that the process's MPI does not have.
//!
//! mpi4py and others refer to newer calls by weak symbols, and use one if it is there. Under
//! Open MPI 4 they would find the shim's `MPI_Allreduce_c`, with nothing behind it. So once the
//! MPI is known, such references get the value that they would have had without the shim, and
//! libraries that are loaded later no longer find the names.

use core::ffi::CStr;
use core::sync::atomic::{AtomicU8, Ordering::Relaxed};

use crate::os::loader::{self, Library};
use crate::text::contains;

/// The bindings, as bits. Each may be a library of its own, and be loaded at any time.
const C: u8 = 1;
const FORTRAN: u8 = 2;
const FORTRAN_2008: u8 = 4;

/// What shows that a binding is there in full. A serial stub has no profiling interface, and says
/// nothing of the MPI that may be loaded beside it later.
fn full_bindings(has: impl Fn(&CStr) -> bool) -> u8 {
    let bit = |binding, is_there| if is_there { binding } else { 0 };
    bit(C, has(c"PMPI_Init"))
        | bit(FORTRAN, has(c"pmpi_init_"))
        | bit(FORTRAN_2008, has(c"pmpi_init_f08_") || has(c"pmpir_init_f08_"))
}

fn binding_of(name: &CStr) -> u8 {
    match name.to_bytes() {
        [b'M', b'P', b'I', b'_', ..] => C,
        [b'm', b'p', b'i', b'_', rest @ ..] if contains(rest, b"_f08") => FORTRAN_2008,
        [b'm', b'p', b'i', b'_', ..] => FORTRAN,
        _ => 0,
    }
}

/// `provider` is the library that a call was just forwarded to.
#[cold]
pub fn missing_calls(provider: &Library) {
    static DONE: AtomicU8 = AtomicU8::new(0);

    let has = |name: &CStr| loader::next(name).or_else(|| provider.symbol(name)).is_some();
    let present = full_bindings(has);
    let fresh = present & !DONE.fetch_or(present, Relaxed);
    if fresh == 0 {
        return;
    }
    // A Fortran binding that is not loaded keeps its names, for a plug-in that may yet bring it.
    // Weak references to it that are already bound are cleared with C's.
    let referred = if fresh & C == 0 { fresh } else { C | FORTRAN | FORTRAN_2008 };
    let Some(shim) = loader::shim() else { return };

    for (_, value) in shim.exports().filter(|(name, _)| binding_of(name) & fresh != 0 && !has(name)) {
        // SAFETY: a symbol with no value is merely not found.
        unsafe { shim.patch(value, 0) };
    }
    for library in loader::libraries() {
        let Some(image) = library.image() else { continue };
        for (name, place) in image.weak_imports() {
            // SAFETY: the loader wrote this word, and the new value is the library's own binding or
            // null, which a weak reference must expect.
            unsafe {
                if binding_of(name) & referred != 0 && shim.contains(place.read_volatile()) && !has(name) {
                    let own = library.symbol(name).map(|symbol| symbol.addr().get());
                    image.patch(place, own.filter(|&address| !shim.contains(address)).unwrap_or(0));
                }
            }
        }
    }
}
