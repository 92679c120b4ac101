//! Says when a process has OpenMP that the tool cannot see, since no callback would.

use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicU64};

use gputally_abi::codes::{Runtime, Status};
use gputally_abi::reasons::{LIBGOMP, OTHER_TOOL, TOOLS_DISABLED};

use super::{START, offload};
use crate::os::loader::{self, Library};
use crate::os::optional::weak;
use crate::os::{file, libc};
use crate::process::Process;
use crate::text;

const NO_LOCK_EVENTS: &str = "waits for locks count as useful, because its runtime does not report them";
const UNCONNECTED: &str = "offload is in no figure, because libomptarget finds no file named libomp.so; \
    add the directory that holds it to LD_LIBRARY_PATH, since the program's rpath is not searched";
const NO_TARGET_EVENTS: &str = "offload is in no figure, because its runtime does not report target regions";
const ENDED_EARLY: &str = "its runtime ended the tool early, as a hard omp_pause_resource does, and any \
    later regions count as serial";

/// The process's threads when the runtime ended the tool, which it does after its workers. An ordinary
/// exit may do that before [`at_exit`] too, so only more threads show that the runtime started again.
static THREADS_AT_END: AtomicU64 = AtomicU64::new(u64::MAX);
static STARTED: AtomicBool = AtomicBool::new(false);
static HAS_LOCK_EVENTS: AtomicBool = AtomicBool::new(false);
static HAS_TARGET_EVENTS: AtomicBool = AtomicBool::new(false);

weak!(static GNU_ENTRY = GOMP_parallel);

/// Where code from GCC starts a parallel region, or 0 if the program was linked with no runtime.
fn gnu_entry() -> usize {
    GNU_ENTRY.load(Relaxed).addr()
}

pub fn tool_started(process: Process, has_lock_events: bool, has_target_events: bool) {
    HAS_LOCK_EVENTS.store(has_lock_events, Relaxed);
    STARTED.store(true, Relaxed);
    HAS_TARGET_EVENTS.store(has_target_events, Relaxed);
    review(process);
}

pub fn tool_ended() {
    THREADS_AT_END.store(libc::unnoticed(threads).unwrap_or(u64::MAX), Relaxed);
}

/// Publishes the status of a tool that has started.
pub fn review(process: Process) {
    let missed = libc::unnoticed(|| missed_offload().or_else(|| has_libgomp().then_some(LIBGOMP)));
    match missed.or((!HAS_LOCK_EVENTS.load(Relaxed)).then_some(NO_LOCK_EVENTS)) {
        Some(reason) => process.report(Runtime::OpenMp, Status::Partial, reason),
        None => process.report(Runtime::OpenMp, Status::Active, ""),
    }
}

pub fn mark_active(process: Process) {
    if !has_status(process) {
        process.report(Runtime::OpenMp, Status::Active, "");
    }
}

/// Looks for a runtime that will never start the tool.
pub fn note_unseen(process: Process) {
    if STARTED.load(Relaxed) || has_status(process) {
        return;
    }
    if has_libgomp() {
        process.report(Runtime::OpenMp, Status::Failed, LIBGOMP);
    } else if gnu_entry() != 0 && is_disabled() {
        process.report(Runtime::OpenMp, Status::Failed, TOOLS_DISABLED);
    } else if gnu_entry() != 0 && has_own_tool() {
        process.report(Runtime::OpenMp, Status::SteppedAside, OTHER_TOOL);
    }
}

/// Takes a last look, for libraries that came late. A process with no segment is left alone, since it may
/// have forbidden itself the system calls that make one. The daemon looks at such processes from outside.
pub fn at_exit() {
    let Some(process) = Process::existing() else { return };
    libc::unnoticed(|| {
        if has_resumed() {
            process.report(Runtime::OpenMp, Status::Partial, ENDED_EARLY);
        } else if STARTED.load(Relaxed) {
            review(process);
        } else {
            note_unseen(process);
        }
    });
}

fn has_status(process: Process) -> bool {
    process.header().adapter(Runtime::OpenMp).status.get() != 0
}

fn is_disabled() -> bool {
    libc::variable(c"OMP_TOOL").is_some_and(|value| value.to_bytes().eq_ignore_ascii_case(b"disabled"))
}

/// A tool in the program itself comes before the shim. LLVM's own definition only passes the call on.
fn has_own_tool() -> bool {
    Library::loaded(c"").and_then(|program| program.symbol(START)).is_some_and(|first| {
        !loader::is_ours(first) && !loader::in_one_object(first.addr().get(), gnu_entry())
    })
}

/// LLVM's runtime can stand in for GCC's, under its name or loaded before it.
fn has_libgomp() -> bool {
    loader::any_named("libgomp", |image| {
        (gnu_entry() == 0 || image.contains(gnu_entry())) && image.function(c"__kmpc_fork_call").is_none()
    })
}

fn has_resumed() -> bool {
    let at_end = THREADS_AT_END.load(Relaxed);
    at_end != u64::MAX && threads() > Some(at_end)
}

fn threads() -> Option<u64> {
    let mut buffer = [0; 512];
    let after_name = file::read(c"/proc/self/stat", &mut buffer).rsplit(|&byte| byte == b')').next();
    after_name.and_then(|fields| text::number(fields.split(|&byte| byte == b' ').nth(18)?))
}

/// libomptarget reaches the tool by opening the runtime under its unversioned name, and is silent if it cannot.
fn missed_offload() -> Option<&'static str> {
    if offload::has_devices() || !loader::any_named("libomptarget", |_| true) {
        None
    } else if !HAS_TARGET_EVENTS.load(Relaxed) {
        Some(NO_TARGET_EVENTS)
    } else {
        Library::loaded(c"libomp.so").is_none().then_some(UNCONNECTED)
    }
}
