//! `libgputally.so`: publishes a job process's runtime states into its segment.
//!
//! It is loaded into other people's jobs, so it may lose a measurement but never change a result,
//! block, allocate from the host's heap or panic. `docs/shim.md` has the rules and their reasons.
//!
//! `cli/build.rs` builds the library itself, with `--cfg standalone`. Cargo builds this crate only
//! to lint it and to run its unit tests.

#![cfg_attr(not(test), no_std)]
#![allow(unsafe_code)]
// There is no heap in which to box an error.
#![allow(clippy::result_large_err)]

// The core, on which every adapter builds.
mod call_names;
mod clock;
mod collectives;
mod device;
mod os;
mod process;
mod regions;
mod register;
mod segment;
mod settings;
mod startup_lock;
mod text;
mod thread;
mod worker;

// One adapter for each runtime.
mod cuda;
mod hip;
mod mpi;
mod opencl;
mod openmp;

#[cfg(standalone)]
mod standalone {
    /// AddressSanitizer ends a program in which a preloaded library comes before it, for fear that
    /// the library replaces `malloc`. This one does not. The program's own options still win.
    #[unsafe(no_mangle)]
    extern "C" fn __asan_default_options() -> *const core::ffi::c_char {
        c"verify_asan_link_order=0".as_ptr()
    }

    #[panic_handler]
    fn panic(_: &core::panic::PanicInfo) -> ! {
        unsafe extern "C" {
            /// Defined nowhere. The build fails if the finished library refers to it.
            safe fn gputally_shim_can_panic() -> !;
        }
        gputally_shim_can_panic()
    }
}
