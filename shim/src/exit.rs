//! Notes that a process ended by itself, and with what status, which tells it from one that was killed.

use core::ffi::{CStr, c_int};
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicUsize};

use gputally_abi::codes::{Exit, Moment};

use crate::os::{loader, syscall};
use crate::process::Process;
use crate::thread::lanes::can_read_clock;

/// The definitions that the shim's own displace, or 0.
static NEXT_EXIT: AtomicUsize = AtomicUsize::new(0);
static NEXT_C99_EXIT: AtomicUsize = AtomicUsize::new(0);

/// Looks those up in advance, because `_exit` may be called where the loader may not, as in a signal handler.
pub fn prepare() {
    let find = |next: &AtomicUsize, name: &CStr| next.store(loader::after_shim(name).unwrap_or(0), Relaxed);
    find(&NEXT_EXIT, c"_exit");
    find(&NEXT_C99_EXIT, c"_Exit");
}

/// Has `quick_exit` noted too, and the status of any exit where the C library tells it.
pub fn watch() {
    type Register = extern "C" fn(*const (), usize) -> c_int;

    extern "C" fn on_exit(status: c_int, _: usize) {
        declare(status);
    }

    extern "C" fn on_quick_exit(_: usize, status: c_int) {
        declare(status);
        note();
    }

    // A forked child inherits its parent's handlers.
    static IS_WATCHED: AtomicBool = AtomicBool::new(false);
    if IS_WATCHED.swap(true, Relaxed) {
        return;
    }
    let register = |name, handler| {
        // SAFETY: each function takes such a handler, and takes or ignores one more word.
        loader::first(name)
            .map(|symbol| unsafe { core::mem::transmute::<loader::Symbol, Register>(symbol)(handler, 0) })
    };
    // glibc exports only the first two names. musl exports only the last, and tells a handler nothing.
    register(c"on_exit", on_exit as *const ());
    register(c"__cxa_at_quick_exit", on_quick_exit as *const ())
        .or_else(|| register(c"at_quick_exit", note as *const ()));
}

fn declare(status: c_int) {
    Process::existing().inspect(|process| process.header().declare_exit(Exit::Code, status & 0xff));
}

/// Dates the end. In a process with no segment it makes no system call.
pub extern "C" fn note() {
    if let Some(process) = Process::existing().filter(|&process| can_read_clock(process)) {
        process.header().moment(Moment::Exited).publish(process.clock().ticks().0);
    }
}

/// Forked workers, such as those of Python's `multiprocessing`, end this way and run no exit handlers.
#[cfg_attr(standalone, unsafe(no_mangle))]
#[cfg_attr(not(standalone), allow(dead_code))]
extern "C" fn _exit(status: c_int) -> ! {
    end(&NEXT_EXIT, status)
}

#[cfg_attr(standalone, unsafe(no_mangle))]
#[cfg_attr(not(standalone), allow(dead_code, non_snake_case))]
extern "C" fn _Exit(status: c_int) -> ! {
    end(&NEXT_C99_EXIT, status)
}

fn end(next: &AtomicUsize, status: c_int) -> ! {
    // A child of `vfork` shares its parent's memory.
    if Process::existing()
        .is_some_and(|process| process.header().pid.get() == u64::from(syscall::process_id()))
    {
        declare(status);
        note();
    }
    // SAFETY: null, or another definition of the same function.
    let next = unsafe { core::mem::transmute::<usize, Option<extern "C" fn(c_int)>>(next.load(Relaxed)) };
    if let Some(next) = next {
        next(status);
    }
    loop {
        // SAFETY: the host has asked to end.
        let _ = unsafe { syscall::call(syscall::EXIT_GROUP, [status.cast_unsigned() as usize]) };
    }
}
