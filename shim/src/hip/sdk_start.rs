//! Decides whether rocprofiler-sdk starts.
//!
//! Each ROCm runtime hands its table of functions to librocprofiler-register. Once that sees any
//! `rocprofiler_configure`, it loads the SDK or else ends the process, and a started SDK admits no
//! further tool. But it first looks for the SDK's entry point among the loaded libraries. So the shim
//! defines that too, and passes a table on only if that harms nobody. A runtime whose table is
//! declined goes on as it does with no tool.

use core::ffi::{CStr, c_char, c_int, c_void};
use core::sync::atomic::Ordering::{Acquire, Release};
use core::sync::atomic::{AtomicBool, AtomicPtr};

use gputally_abi::codes::Status;

use super::{Failure, handover};
use crate::os::libc::{self, variable};
use crate::os::loader::{self, Library, Path, Symbol};
use crate::settings;
use crate::text::Message;

const ENTRY: &CStr = c"rocprofiler_set_api_table";
const NAMES: [&CStr; 3] = [c"librocprofiler-sdk.so", c"librocprofiler-sdk.so.1", c"librocprofiler-sdk.so.0"];
const DECLINED: c_int = 1;

/// The SDK's own entry point, once it has been given a table.
static TARGET: AtomicPtr<c_void> = AtomicPtr::new(core::ptr::null_mut());
static DECLINED_HSA: AtomicBool = AtomicBool::new(false);

/// Whether HSA, the layer below HIP, runs without the SDK, which then sees no device work.
pub fn missed_hsa() -> bool {
    DECLINED_HSA.load(Acquire)
}

/// Jumps to [`relay`] with the return address, in a register that the real arguments do not use.
#[unsafe(naked)]
#[unsafe(no_mangle)]
unsafe extern "C" fn rocprofiler_set_api_table() {
    #[cfg(target_arch = "x86_64")]
    core::arch::naked_asm!("movq xmm0, [rsp]", "jmp {}", sym relay);
    #[cfg(target_arch = "aarch64")]
    core::arch::naked_asm!("fmov d0, x30", "b {}", sym relay);
}

unsafe extern "C" fn relay(caller: f64, name: *const c_char, a: u64, b: u64, c: u64, d: u64) -> c_int {
    type Entry = unsafe extern "C" fn(*const c_char, u64, u64, u64, u64) -> c_int;
    // SAFETY: the first argument names the runtime.
    let runtime = unsafe { libc::bytes(name) };
    let caller = usize::try_from(caller.to_bits()).unwrap_or(0);
    let target = Symbol::new(TARGET.load(Acquire)).or_else(|| libc::unnoticed(|| open(runtime, caller)));
    if runtime == b"hsa" {
        DECLINED_HSA.store(target.is_none(), Release);
    }
    // SAFETY: the SDK's function of the same name.
    target
        .map_or(DECLINED, |target| unsafe { core::mem::transmute::<Symbol, Entry>(target)(name, a, b, c, d) })
}

fn open(runtime: &[u8], register: usize) -> Option<Symbol> {
    let is_asked_for = another_tool_asks();
    // The other tables come as libraries load, before a framework's profiler has had its turn. HSA
    // without HIP is a launcher, a network library or OpenCL.
    let is_wanted = || match runtime {
        b"hip" => super::may_measure(),
        b"hsa" => super::may_measure() && super::runtime().is_some(),
        _ => false,
    };
    if !is_asked_for && !is_wanted() {
        return None;
    }
    let sdk = if is_asked_for { for_another_tool(register) } else { for_ourselves(register) };
    let sdk = sdk.inspect_err(|failure| {
        if runtime == b"hip" {
            super::stand_down(failure);
        }
    });
    let sdk = core::mem::ManuallyDrop::new(sdk.ok()?);
    sdk.symbol(ENTRY)
        .filter(|&entry| !loader::is_ours(entry))
        .inspect(|target| TARGET.store(target.as_ptr(), Release))
}

/// Whether the SDK would start without the shim. `rocprofiler_force_configure` sets the first variable.
/// `ROCPROFILER_REGISTER_LIBRARY` only says where the SDK is, and ROCm sets it for every child of its users.
fn another_tool_asks() -> bool {
    settings::is_on(c"ROCPROFILER_REGISTER_FORCE_LOAD")
        || variable(c"ROCP_TOOL_LIBRARIES").is_some()
        // PyTorch's profiler is in a library that Python loads privately.
        || loader::others_named(c"rocprofiler_configure").next().is_some()
}

/// The SDK that the tool would have got.
fn for_another_tool(register: usize) -> Result<Library, Failure> {
    let named = || Library::load_for_all(variable(c"ROCPROFILER_REGISTER_LIBRARY")?);
    let in_system = || NAMES.into_iter().find_map(Library::load_for_all);
    loaded().or_else(named).or_else(|| beside(register)).or_else(in_system).ok_or_else(not_found)
}

/// Only the SDK that was installed with the job's runtime will do: one from another release may not fit.
fn for_ourselves(register: usize) -> Result<Library, Failure> {
    let aside = |reason: &str| Err((Status::SteppedAside, Message::new().and(reason)));
    // A declined HSA table may have left our own copy loaded.
    static WAS_LOADED_BY_US: AtomicBool = AtomicBool::new(false);
    if variable(c"HSA_TOOLS_LIB").is_some() {
        return aside("HSA_TOOLS_LIB names a tool, which ROCm would not load beside rocprofiler-sdk");
    }
    handover::check()?;
    if !WAS_LOADED_BY_US.load(Acquire) && loaded().is_some() {
        return aside(
            "the job has loaded rocprofiler-sdk, and could not start its own profiler after ours; \
             to be measured instead, set ROCPROFILER_REGISTER_FORCE_LOAD=1",
        );
    }
    let sdk = core::mem::ManuallyDrop::new(beside(register).ok_or_else(not_found)?);
    WAS_LOADED_BY_US.store(true, Release);
    super::examine(&sdk)?;
    Ok(core::mem::ManuallyDrop::into_inner(sdk))
}

/// The SDK, if the process has it.
pub fn loaded() -> Option<Library> {
    Library::around(loader::others_named(ENTRY).next()?.addr().get())
}

fn beside(register: usize) -> Option<Library> {
    let path = Library::around(register)?.path()?;
    let directory = path.as_ref().rsplitn(2, |&byte| byte == b'/').nth(1)?;
    let load = |name: &CStr| {
        Library::load_for_all(Path::new().and(directory).and("/").and(name.to_bytes()).as_c_str())
    };
    NAMES.into_iter().find_map(load)
}

fn not_found() -> Failure {
    let reason = "no librocprofiler-sdk.so loads from the directory of the job's librocprofiler-register.so; \
                  install ROCm's rocprofiler-sdk package, or a framework's wheel that has it";
    super::failure(reason)
}
