//! The OpenMP adapter: a tool for OMPT, the interface through which a runtime reports its events.
//!
//! The runtime finds `ompt_start_tool` by name when it starts. The adapter asks the runtime nothing,
//! since its queries can hang inside a callback.

mod host;
mod locks;
mod offload;
mod unseen;

use core::ffi::{CStr, c_char, c_int, c_uint, c_void};
use core::mem::transmute;
use core::ptr;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicU64};

use gputally_abi::codes::{Runtime, Status};
use gputally_abi::reasons;

pub use self::unseen::{at_exit, note_unseen};
use crate::os::libc;
use crate::os::loader::{self, Library, Symbol};
use crate::process::Process;
use crate::settings;

/// An `ompt_data_t`: a word that the runtime keeps for the tool. It may be absent.
type Data<'a> = Option<&'a AtomicU64>;
type Lookup = unsafe extern "C" fn(*const c_char) -> Option<Symbol>;
type Start = unsafe extern "C" fn(c_uint, *const c_char) -> *const Tool;

const START: &CStr = c"ompt_start_tool";

/// Values of `ompt_scope_endpoint_t`. A third stands for both at once.
const BEGIN: c_int = 1;
const END: c_int = 2;

/// An `ompt_start_tool_result_t`.
#[repr(C)]
struct Tool {
    initialize: unsafe extern "C" fn(Lookup, c_int, Data) -> c_int,
    finalize: extern "C" fn(Data),
    data: AtomicU64,
}

static TOOL: Tool = Tool { initialize, finalize, data: AtomicU64::new(0) };

/// The runtime's `ompt_set_callback`.
#[derive(Clone, Copy)]
#[repr(transparent)]
struct CallbackSetter(unsafe extern "C" fn(c_int, *const c_void) -> c_int);

impl CallbackSetter {
    /// Whether the runtime will make the callback, with an end for each beginning.
    ///
    /// # Safety
    /// `callback` is null, or has the type that OMPT gives for `event`.
    unsafe fn set(self, event: c_int, callback: *const c_void) -> bool {
        const SOMETIMES_PAIRED: c_int = 4;
        // SAFETY: the caller's promise.
        unsafe { self.0(event, callback) >= SOMETIMES_PAIRED }
    }
}

/// A runtime takes one tool, so any other that it would have found without the shim wins.
#[unsafe(no_mangle)]
unsafe extern "C" fn ompt_start_tool(version: c_uint, runtime: *const c_char) -> *const Tool {
    // LLVM's own definition only calls the next one, which is this if the runtime was preloaded first.
    static IS_ASKING: AtomicBool = AtomicBool::new(false);
    if IS_ASKING.swap(true, Relaxed) {
        return ptr::null();
    }
    let next = libc::unnoticed(|| loader::next(START).or_else(|| private_tool(runtime.addr())));
    // SAFETY: it is another definition of this function.
    let other =
        next.map_or(ptr::null(), |next| unsafe { transmute::<Symbol, Start>(next)(version, runtime) });
    IS_ASKING.store(false, Relaxed);
    if libc::unnoticed(settings::level).is_none() {
        return other;
    }
    let reason = if !other.is_null() {
        reasons::OTHER_TOOL
    } else if libc::variable(c"OMP_TOOL_LIBRARIES").is_some() {
        "OMP_TOOL_LIBRARIES names a tool, and the runtime takes only one; unset it to measure OpenMP"
    } else if libc::unnoticed(|| loader::first(c"__tsan_init")).is_some() {
        "ThreadSanitizer needs the runtime's one place for a tool"
    } else {
        return &raw const TOOL;
    };
    Process::get().inspect(|process| process.report(Runtime::OpenMp, Status::SteppedAside, reason));
    other
}

/// A runtime that was loaded privately also searches the library that brought it, and that library's
/// dependencies. `runtime` is an address in the runtime.
fn private_tool(runtime: usize) -> Option<Symbol> {
    let needs_runtime = |library: &Library| {
        library
            .symbol(c"omp_get_num_threads")
            .is_some_and(|it| loader::in_one_object(it.addr().get(), runtime))
    };
    let start = loader::libraries().find(needs_runtime)?.symbol(START);
    start.filter(|&start| Some(start) != loader::first(START) && !loader::is_ours(start))
}

unsafe extern "C" fn initialize(lookup: Lookup, _: c_int, _: Data) -> c_int {
    let Some(process) = Process::get() else { return 0 };
    // SAFETY: the name is a C string, and that is the entry point's type.
    let setter =
        unsafe { lookup(c"ompt_set_callback".as_ptr()).map(|set| transmute::<Symbol, CallbackSetter>(set)) };
    let Some(setter) = setter.filter(|&setter| host::register(setter)) else {
        let reason = "its runtime does not report regions, tasks and barriers; LLVM's libomp does";
        process.report(Runtime::OpenMp, Status::Failed, reason);
        return 0;
    };
    unseen::tool_started(process, locks::register(process, setter), offload::register(setter));
    1
}

extern "C" fn finalize(_: Data) {
    unseen::tool_ended();
}
