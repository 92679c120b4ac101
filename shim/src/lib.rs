//! `libgputally.so`: publishes a job process's runtime states into its segment.
//!
//! The shim is loaded into other people's jobs, so it may lose a measurement but never change a result,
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
mod exit;
mod kernels;
mod os;
mod process;
mod regions;
mod register;
mod sanitizer;
mod segment;
mod settings;
mod startup_lock;
mod text;
mod thread;
mod worker;
mod wrap;

// One adapter for each runtime.
mod cuda;
mod hip;
mod mpi;
mod nccl;
mod opencl;
mod openmp;

/// Wraps the functions that adapters ask for, in the libraries that were loaded since the last call.
///
/// glibc's start-up code in every library calls a function of this name, if there is one, before the
/// library's constructors. It is meant for `gprof`, whose programs have their own, which comes first.
#[cfg_attr(standalone, unsafe(export_name = "__gmon_start__"))]
extern "C" fn wrap_new_libraries() {
    process::on_new_segment(on_new_segment);
    // SAFETY: only libraries' initialisers call this.
    unsafe {
        wrap::new_libraries(&[mpi::functions(), cuda::functions(), hip::functions()], nccl::note_library)
    };
}

/// Lets adapters say in a new segment what they knew before there was one. The core names no adapter, so
/// this file wires them in.
fn on_new_segment(process: process::Process) {
    exit::watch();
    mpi::note_unseen(process);
    openmp::note_unseen(process);
}

/// Like [`AT_EXIT`], it makes no system call in a process that has no measured runtime.
#[used]
#[unsafe(link_section = ".init_array")]
static AT_LOAD: extern "C" fn() = {
    extern "C" fn at_load() {
        sanitizer::restore_name();
        exit::prepare();
        wrap_new_libraries();
    }
    at_load
};

#[used]
#[unsafe(link_section = ".fini_array")]
static AT_EXIT: extern "C" fn() = {
    extern "C" fn at_exit() {
        openmp::at_exit();
        exit::note();
    }
    at_exit
};

#[cfg(standalone)]
mod standalone {
    #[panic_handler]
    fn panic(_: &core::panic::PanicInfo) -> ! {
        unsafe extern "C" {
            /// Defined nowhere. The build fails if the finished library refers to it.
            safe fn gputally_shim_can_panic() -> !;
        }
        gputally_shim_can_panic()
    }

    // On aarch64 the compiler's 128-bit division names this personality routine, which only `std` defines. No
    // program could start with it undefined. This one answers `_URC_CONTINUE_UNWIND`.
    #[cfg(target_arch = "aarch64")]
    core::arch::global_asm!(
        ".globl rust_eh_personality",
        ".hidden rust_eh_personality",
        "rust_eh_personality: mov w0, 8",
        "ret",
    );
}
