//! Host states, from CUPTI's callbacks on the job's threads.

use core::ffi::{c_char, c_void};
use core::ptr;
use core::sync::atomic::AtomicU8;
use core::sync::atomic::Ordering::{Relaxed, Release};

use gputally_abi::codes::Runtime;

use super::Session;
use super::api::{self, Context, field};
use crate::call_names;
use crate::os::libc;
use crate::process::Process;
use crate::thread::{CallId, Thread};

/// Above the highest callback ID of either domain.
const IDS: u32 = 2048;

/// Frameworks make these by the million, and each takes less time than its callback would.
const TRIVIAL: &[&str] = &[
    "__cudaPopCallConfiguration",
    "__cudaPushCallConfiguration",
    "cuCtxGetCurrent",
    "cuCtxGetDevice",
    "cuCtxGetLimit",
    "cuDeviceGet",
    "cuDeviceGetAttribute",
    "cuDevicePrimaryCtxGetState",
    "cuDriverGetVersion",
    "cuFuncGetAttribute",
    "cuGetErrorString",
    "cuGetProcAddress",
    "cuKernelGetAttribute",
    "cuKernelGetName",
    "cuStreamGetCaptureInfo",
    "cuStreamIsCapturing",
    "cudaDeviceGetAttribute",
    "cudaGetDevice",
    "cudaGetErrorString",
    "cudaGetLastError",
    "cudaPeekAtLastError",
    "cudaStreamGetCaptureInfo",
    "cudaStreamIsCapturing",
];

/// What a call needs beyond being timed.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
enum CallHook {
    Nothing = 0,
    Poll,
    Launch,
    EndCapture,
    InstantiateWithFlags,
    InstantiateWithParameters,
    AllocatePinned,
    Pin,
    Unpin,
    Copy,
}

/// The [`CallHook`] of each call. IDs differ between releases, so calls are known by name.
pub struct CallHooks([AtomicU8; 2 * IDS as usize]);

impl CallHooks {
    #[inline(always)]
    fn get(&self, number: usize) -> CallHook {
        // SAFETY: only a `CallHook` is ever stored, and zero is one.
        self.0.get(number).map_or(CallHook::Nothing, |call_hook| unsafe {
            core::mem::transmute::<u8, CallHook>(call_hook.load(Relaxed))
        })
    }
}

#[inline(always)]
fn number(domain: u32, id: u32) -> usize {
    (id.min(IDS - 1) + if domain == api::DRIVER { IDS } else { 0 }) as usize
}

/// Switches the callbacks on. Gives CUPTI's error code if that fails.
pub fn enable(session: &Session) -> Result<(), u32> {
    let (cupti, subscriber) = (&session.cupti, session.subscriber.load(Relaxed));
    let check = |code| if code == api::SUCCESS { Ok(()) } else { Err(code) };
    for domain in [api::RUNTIME, api::DRIVER] {
        // SAFETY: our own subscription.
        check(unsafe { (cupti.enable_domain)(1, subscriber, domain) })?;
        for id in 1..IDS - 1 {
            let mut name = ptr::null();
            // SAFETY: CUPTI gives a lasting C string, or fails for an ID that it does not have.
            let name = unsafe {
                check((cupti.callback_name)(domain, id, &mut name)).ok().map(|()| plain_name(name))
            };
            let Some(name) = name else { continue };
            if TRIVIAL.iter().any(|trivial| trivial.as_bytes() == name) {
                // SAFETY: our own subscription.
                unsafe { (cupti.enable_callback)(0, subscriber, domain, id) };
            } else if let Some(place) = session.call_hooks.0.get(number(domain, id)) {
                place.store(call_hook(name) as u8, Relaxed);
            }
        }
    }
    // SAFETY: our own subscription. Older releases refuse this domain.
    unsafe { (cupti.enable_callback)(1, subscriber, api::STATE, api::FATAL_ERROR) };
    [api::INIT_FINISHED, api::CONTEXT_CREATED, api::CONTEXT_ENDING].into_iter().try_for_each(|id| {
        // SAFETY: our own subscription.
        check(unsafe { (cupti.enable_callback)(1, subscriber, api::RESOURCE, id) })
    })
}

/// # Safety
/// Only CUPTI calls this, with the data that goes with the domain.
pub unsafe extern "C" fn on_callback(_: *const c_void, domain: u32, id: u32, data: *const u8) {
    let Some((session, process)) = Session::current() else { return };
    // SAFETY: the caller's promise.
    unsafe {
        match domain {
            api::RUNTIME | api::DRIVER => on_call(session, process, number(domain, id), data),
            api::RESOURCE => on_resource(session, process, id, data),
            api::STATE if id == api::FATAL_ERROR => session.note_fatal_error(process),
            _ => {}
        }
    }
}

#[inline(always)]
unsafe fn on_call(session: &Session, process: Process, number: usize, data: *const u8) {
    let (thread, call_hook) = (Thread::current(), session.call_hooks.get(number));
    // SAFETY: the data is a `CUpti_CallbackData`, and each call with a hook has those arguments
    // and gives an error code.
    unsafe {
        let argument = |offset| field::<usize>(field(data, api::CALL_ARGUMENTS), offset);
        if field::<u32>(data, api::CALL_SITE) == api::ENTER {
            if process.traces(Runtime::Cuda) {
                session.launches.note(process, || field(data, api::CALL_NUMBER));
            }
            if call_hook == CallHook::Launch && !session.expects_records.load(Relaxed) {
                session.expects_records.store(true, Relaxed);
            } else if call_hook == CallHook::Unpin {
                // Now, because another thread may be given the address before this call returns.
                session.pinned.remove(process, argument(api::PINNED_ADDRESS));
            }
            if let Some(thread) = thread {
                thread.enter_hook(CallId::new(Runtime::Cuda, number), || {
                    let name = plain_name(field(data, api::CALL_NAME));
                    (call_names::state(name), name)
                });
            }
            return;
        }
        let succeeded = || field::<*const u32>(data, api::CALL_RESULT).as_ref() == Some(&api::SUCCESS);
        let pin = |address| {
            session.pinned.add(process, address, argument(api::PINNED_SIZE), field(data, api::CALL_CONTEXT))
        };
        match call_hook {
            // A launch that failed, or went into a graph, leaves no record.
            CallHook::Launch if !succeeded() => session.expects_records.store(false, Relaxed),
            CallHook::EndCapture => session.expects_records.store(false, Relaxed),
            CallHook::InstantiateWithFlags if succeeded() => {
                session.note_graph(process, argument(api::GRAPH_FLAGS))
            }
            CallHook::InstantiateWithParameters if succeeded() => {
                let parameters = ptr::with_exposed_provenance(argument(api::GRAPH_FLAGS));
                session.note_graph(process, field(parameters, api::GRAPH_PARAMETER_FLAGS));
            }
            CallHook::AllocatePinned if succeeded() => {
                pin(*ptr::with_exposed_provenance(argument(api::PINNED_ADDRESS)))
            }
            CallHook::Pin if succeeded() => pin(argument(api::PINNED_ADDRESS)),
            CallHook::Copy => {
                let bytes = if succeeded() { argument(api::COPIED_SIZE) as u64 } else { 0 };
                thread.inspect(|thread| thread.size_call(Some(bytes)));
            }
            _ => {}
        }
        if let Some(thread) = thread {
            thread.leave_hook(call_hook != CallHook::Poll || succeeded());
        }
    }
}

#[cold]
unsafe fn on_resource(session: &Session, process: Process, id: u32, data: *const u8) {
    // SAFETY: for a context's events the data is a `CUpti_ResourceData`.
    let context = || unsafe { field::<Context>(data, api::RESOURCE_CONTEXT) };
    if id == api::CONTEXT_ENDING {
        return session.pinned.remove_context(process, context());
    }
    let mut ordinal = 0;
    // SAFETY: CUPTI allows this call in a callback.
    let mut find_device = || unsafe { (session.cupti.device_of)(context(), &mut ordinal) };
    if id == api::CONTEXT_CREATED && find_device() == api::SUCCESS {
        session.used.get(ordinal as usize).inspect(|used| used.store(true, Relaxed));
    }
    session.driver_is_ready.store(true, Release);
    session.worker.wake();
}

/// `cuMemcpyHtoD` for `cuMemcpyHtoD_v2_ptds`.
unsafe fn plain_name<'a>(name: *const c_char) -> &'a [u8] {
    // SAFETY: the caller gives one of CUPTI's names, or null.
    let name = unsafe { libc::bytes(name) };
    let suffix = name.iter().skip(2).position(|&byte| byte == b'_');
    suffix.and_then(|start| name.get(..start + 2)).unwrap_or(name)
}

/// The first version of the allocating calls, whose size had 32 bits, has been out of use since CUDA 3.2.
fn call_hook(name: &[u8]) -> CallHook {
    match name {
        b"cuStreamQuery" | b"cuEventQuery" | b"cudaStreamQuery" | b"cudaEventQuery" => CallHook::Poll,
        b"cuLaunchKernel" | b"cuLaunchKernelEx" | b"cudaLaunchKernel" | b"cudaLaunchKernelExC" => {
            CallHook::Launch
        }
        b"cuStreamEndCapture" | b"cudaStreamEndCapture" => CallHook::EndCapture,
        b"cuGraphInstantiateWithFlags" => CallHook::InstantiateWithFlags,
        b"cuGraphInstantiateWithParams" => CallHook::InstantiateWithParameters,
        b"cuMemHostAlloc" | b"cuMemAllocHost" => CallHook::AllocatePinned,
        b"cuMemHostRegister" => CallHook::Pin,
        b"cuMemFreeHost" | b"cuMemHostUnregister" => CallHook::Unpin,
        _ if call_names::has_size(name) => CallHook::Copy,
        _ => CallHook::Nothing,
    }
}
