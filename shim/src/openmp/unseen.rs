//! Says when a process has OpenMP that the tool cannot see, since no callback would.

use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicU64};

use gputally_abi::codes::{Runtime, Status};

use super::{START, offload};
use crate::os::loader::{self, Library};
use crate::os::{file, libc};
use crate::process::Process;
use crate::text;

pub const OTHER_TOOL: &str = "the program has an OMPT tool of its own, and the runtime takes only one";
const DISABLED: &str = "OMP_TOOL is disabled; unset it to measure OpenMP";
const GNU: &str = "GCC's libgomp has no tool interface, so its waits count as useful and its workers are in \
    no figure; to measure them, install LLVM's libomp and add libomp.so.5 to LD_PRELOAD";
const UNCONNECTED: &str = "offload is in no figure, because libomptarget finds no file named libomp.so; \
    add the folder that holds it to LD_LIBRARY_PATH, since the program's rpath is not searched";
const NO_TARGET_EVENTS: &str = "offload is in no figure, because its runtime does not report target regions";
const ENDED_EARLY: &str = "its runtime ended the tool early, as a hard omp_pause_resource does, and any \
    later regions count as serial";

/// The process's threads when the runtime ended the tool, which it does after its workers. An ordinary
/// exit may do that before [`at_exit`] too, so only more threads show that the runtime started again.
static THREADS_AT_END: AtomicU64 = AtomicU64::new(u64::MAX);
static STARTED: AtomicBool = AtomicBool::new(false);
static HAS_TARGET_EVENTS: AtomicBool = AtomicBool::new(false);

// A weak reference, which the loader fills in or leaves null. Rust has no stable way to write one.
core::arch::global_asm!(
    ".weak GOMP_parallel",
    ".pushsection .data.rel.ro.gputally_gomp, \"aw\"",
    ".balign 8",
    ".globl gputally_gomp_parallel",
    ".hidden gputally_gomp_parallel",
    "gputally_gomp_parallel: .8byte GOMP_parallel",
    ".popsection",
);

unsafe extern "C" {
    /// Where code from GCC starts a parallel region, if the program was linked with a runtime.
    #[link_name = "gputally_gomp_parallel"]
    safe static GNU_ENTRY: usize;
}

pub fn tool_started(process: Process, has_target_events: bool) {
    STARTED.store(true, Relaxed);
    HAS_TARGET_EVENTS.store(has_target_events, Relaxed);
    review(process);
}

pub fn tool_ended() {
    THREADS_AT_END.store(libc::unnoticed(threads).unwrap_or(u64::MAX), Relaxed);
}

/// Publishes the status of a tool that has started.
pub fn review(process: Process) {
    match libc::unnoticed(|| missed_offload().or_else(|| has_libgomp().then_some(GNU))) {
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
        process.report(Runtime::OpenMp, Status::Failed, GNU);
    } else if GNU_ENTRY != 0 && is_disabled() {
        process.report(Runtime::OpenMp, Status::Failed, DISABLED);
    } else if GNU_ENTRY != 0 && has_own_tool() {
        process.report(Runtime::OpenMp, Status::SteppedAside, OTHER_TOOL);
    }
}

/// Takes a last look, for libraries that came late and for a program that used no other runtime.
/// A process with neither a segment nor an OpenMP runtime pays for two comparisons.
pub fn at_exit() {
    let existing = Process::existing();
    if existing.is_none() && GNU_ENTRY == 0 {
        return;
    }
    libc::unnoticed(|| match existing {
        Some(process) if has_resumed() => {
            process.report(Runtime::OpenMp, Status::Partial, ENDED_EARLY);
        }
        Some(process) if STARTED.load(Relaxed) => review(process),
        Some(process) => note_unseen(process),
        // A new segment takes note by itself.
        None if has_threads() && (has_libgomp() || is_disabled() || has_own_tool()) => drop(Process::get()),
        None => {}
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
    Library::loaded(c"")
        .and_then(|program| program.symbol(START))
        .is_some_and(|first| !loader::is_ours(first) && !loader::in_one_object(first.addr().get(), GNU_ENTRY))
}

/// LLVM's runtime can stand in for GCC's, under its name or loaded before it.
fn has_libgomp() -> bool {
    loader::any_named("libgomp", |image| {
        (GNU_ENTRY == 0 || image.contains(GNU_ENTRY))
            && !image.exports().any(|(name, _)| name == c"__kmpc_fork_call")
    })
}

/// A runtime keeps its workers to the end, so a process with one thread has had none.
fn has_threads() -> bool {
    threads() > Some(1)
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
