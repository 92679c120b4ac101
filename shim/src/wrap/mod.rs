//! Puts the shim in front of other libraries' functions, without exporting their names.
//!
//! An exported `MPI_Init` would tell a program that probes for MPI that it has one. So the shim waits
//! until a library that defines such a function is loaded, and then points that library's own symbol at
//! a stub. The loader goes on deciding which library a name means, and a name that none defines stays
//! undefined.

mod stubs;

use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

pub use self::stubs::Wrapped;
use crate::os::elf::Image;
use crate::os::{libc, loader, seccomp};
use crate::settings;
use crate::text::Text;

pub type Name = Text<64>;

/// The functions that one adapter wraps. Each has a number: its index in `hashes`.
#[derive(Clone, Copy)]
pub struct Functions {
    /// The [GNU hash](crate::os::symbols::hash) of each name, or 0 where a number stands for no function.
    pub hashes: &'static [u32],
    pub name: fn(usize) -> Name,
    /// Looks at a library once, before its functions are wrapped.
    pub inspect: fn(Image) -> bool,
    /// The address of the function that is called in its place, given what `inspect` said. See [`Wrapped`]
    /// for its arguments.
    pub relay: fn(usize, bool) -> usize,
    /// Called when a function cannot be wrapped, for lack of a stub or of the right to write to its library.
    pub on_failure: fn(),
}

/// Wraps what the libraries that were loaded since the last call define, and shows each to `observe`.
///
/// Unless one of them defines such a function, this makes no system call and takes no memory.
///
/// # Safety
/// The loader is running those libraries' initialisers, and so unloads none meanwhile.
pub unsafe fn new_libraries(adapters: &[Functions], observe: fn(Image)) {
    static LOADS_SEEN: AtomicU64 = AtomicU64::new(0);

    let loads = loader::loads();
    let new = loads.saturating_sub(LOADS_SEEN.fetch_max(loads, Relaxed));
    // SAFETY: the caller's promise.
    unsafe {
        loader::each_of_latest(new, |library| {
            observe(library);
            // The program calls its own functions directly, so wrapping them would see only some calls.
            if !library.is_program() && definitions(library, adapters) {
                loader::each_of_latest(new, |user| rebind(user, library));
            }
        });
    }
}

/// Wraps a library's functions for every later lookup. Gives true if any was not wrapped before.
pub fn definitions(library: Image, adapters: &[Functions]) -> bool {
    let Some(symbols) = library.symbols() else { return false };
    let each_function = |found: &mut dyn FnMut(&Functions, usize, *mut usize)| {
        for functions in adapters {
            for (number, &hash) in functions.hashes.iter().enumerate() {
                if hash != 0 && symbols.may_define(hash) {
                    symbols.each_function(
                        hash,
                        || (functions.name)(number),
                        |value| found(functions, number, value),
                    );
                }
            }
        }
    };
    // SAFETY: the word is a function's value in the symbol table.
    let address = |value: *mut usize| library.base().wrapping_add(unsafe { value.read_volatile() });
    let mut wanted = None;
    // A value that leads out of the library has been wrapped already.
    each_function(&mut |functions, _, value| {
        wanted = wanted.or(library.contains(address(value)).then_some(functions.on_failure));
    });
    let Some(on_failure) = wanted.filter(|_| libc::unnoticed(settings::level).is_some()) else {
        return false;
    };
    seccomp::note_inherited();
    // The functions of one adapter come together.
    let (mut inspected, mut finding) = (core::ptr::null(), false);
    let wrap = &mut |functions: &Functions, number, value: *mut usize| {
        if library.contains(address(value)) {
            if !core::ptr::eq(inspected, functions) {
                (inspected, finding) = (core::ptr::from_ref(functions), (functions.inspect)(library));
            }
            match stubs::claim((functions.relay)(number, finding), number, address(value), value) {
                // SAFETY: the table is writable meanwhile, and the stub does what the function does.
                Some(stub) => unsafe { value.write_volatile(stub.wrapping_sub(library.base())) },
                None => (functions.on_failure)(),
            }
        }
    };
    let was_written = library.while_writable(symbols.bytes(), || each_function(wrap));
    if !was_written {
        on_failure();
    }
    was_written
}

/// Points at the stubs those of `user`'s references that the loader has bound to `library` already.
fn rebind(user: Image, library: Image) {
    let Some(symbols) = library.symbols() else { return };
    for (name, place) in user.references() {
        // SAFETY: the loader has written this word.
        let bound = unsafe { place.read_volatile() };
        if !library.contains(bound) {
            continue;
        }
        symbols.each_function_named(name, |value| {
            // SAFETY: the word is in the symbol table.
            let stub = library.base().wrapping_add(unsafe { value.read_volatile() });
            if stubs::at(stub).is_some_and(|wrapped| wrapped.target().addr() == bound) {
                // SAFETY: the stub does what the function does.
                unsafe { user.patch(place, stub) };
            }
        });
    }
}

/// Declares [`Functions`] that share one relay.
macro_rules! functions_with_one_relay {
    ($relay:path, $($name:literal),+ $(,)?) => {
        $crate::wrap::Functions {
            hashes: const { &[$($crate::os::symbols::hash($name.as_bytes())),+] },
            name: |number| $crate::wrap::Name::new().and([$($name),+].get(number).unwrap_or(&"")),
            inspect: |_| true,
            relay: |_, _| $relay as *const () as usize,
            on_failure: || $crate::settings::debug("cannot watch for a profiler's calls"),
        }
    };
}
pub(crate) use functions_with_one_relay;
