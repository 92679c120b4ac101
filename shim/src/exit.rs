//! Notes that a process ended by itself, which tells it from one that was killed.

use core::ffi::{CStr, c_int};
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicUsize};

use gputally_abi::codes::Moment;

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

/// Has `quick_exit` noted too.
pub fn watch_quick_exit() {
    type Register = extern "C" fn(extern "C" fn(), usize) -> c_int;

    // A forked child inherits its parent's handler.
    static IS_WATCHED: AtomicBool = AtomicBool::new(false);
    if IS_WATCHED.swap(true, Relaxed) {
        return;
    }
    // glibc exports only the first name and musl only the second, which ignores the last argument.
    if let Some(symbol) = loader::first(c"__cxa_at_quick_exit").or_else(|| loader::first(c"at_quick_exit")) {
        // SAFETY: that is the function's type.
        unsafe { core::mem::transmute::<loader::Symbol, Register>(symbol)(note, 0) };
    }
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
