//! Host states, from the SDK's callbacks on the job's threads.

use core::ptr;

use gputally_abi::codes::Runtime;

use super::api::{self, Sdk};
use super::{Event, Failure, Session, failure};
use crate::call_names;
use crate::os::libc;
use crate::os::memory::field;
use crate::thread::{CallId, Thread};

/// Above the highest number of a call.
pub const IDS: usize = 2048;

/// Frameworks make these by the million, and each takes less time than its callback would.
const TRIVIAL: &[&str] = &[
    "hipCtxGetCurrent",
    "hipCtxGetDevice",
    "hipDeviceGet",
    "hipDeviceGetAttribute",
    "hipDevicePrimaryCtxGetState",
    "hipExtGetLastError",
    "hipFuncGetAttribute",
    "hipGetDevice",
    "hipGetLastError",
    "hipGetProcAddress",
    "hipPeekAtLastError",
    "hipStreamGetCaptureInfo",
    "hipStreamIsCapturing",
];

/// What a call needs beyond being timed.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
enum Hook {
    Nothing = 0,
    /// The call only asks whether work has ended.
    Poll,
    Copy,
    /// The call is not timed.
    Trivial,
}

/// The [`Hook`] of each call. Numbers differ between releases, so calls are known by name.
pub struct Hooks([Hook; IDS]);

impl Hooks {
    /// Notes the hooks, and gives the numbers of the calls that are worth timing.
    pub fn choose_calls<'a>(&mut self, sdk: &Sdk, room: &'a mut [u32; IDS]) -> Result<&'a [u32], Failure> {
        let mut count = 0;
        for (id, hook) in (0..u32::MAX).zip(&mut self.0) {
            let name = name(sdk, id);
            *hook = match name.strip_suffix(b"_spt").unwrap_or(name) {
                b"hipStreamQuery" | b"hipEventQuery" => Hook::Poll,
                _ if TRIVIAL.iter().any(|trivial| trivial.as_bytes() == name) => Hook::Trivial,
                plain if call_names::has_size(plain) => Hook::Copy,
                _ => Hook::Nothing,
            };
            if !name.is_empty() && *hook != Hook::Trivial {
                room[count % IDS] = id;
                count += 1;
            }
        }
        let nameless = || failure("rocprofiler-sdk names no HIP call");
        room.get(..count).filter(|chosen| !chosen.is_empty()).ok_or_else(nameless)
    }
}

/// # Safety
/// The event is a HIP call's.
#[inline(always)]
pub unsafe fn on_call(session: &Session, event: Event) {
    let number = event.operation as usize;
    let hook = session.hooks.0.get(number).copied();
    let Some(thread) = (hook != Some(Hook::Trivial)).then(Thread::current).flatten() else { return };
    if event.is_entry {
        return thread.enter_hook(CallId::new(Runtime::Hip, number), || {
            let name = libc::unnoticed(|| name(&session.sdk, event.operation));
            (call_names::state(name), name.strip_suffix(b"_spt").unwrap_or(name))
        });
    }
    // SAFETY: the payload starts with its size, and ends with the result, after arguments that grow
    // from release to release.
    let succeeded = || unsafe {
        let result = field::<usize>(event.payload, api::CALL_SIZE).checked_sub(api::CALL_RESULT_FROM_END);
        result.is_none_or(|offset| field::<u32>(event.payload, offset) == api::SUCCESS)
    };
    if hook == Some(Hook::Copy) {
        // SAFETY: such a call's first three arguments each take a word.
        let bytes = succeeded().then(|| unsafe { field(event.payload, api::CALL_THIRD_ARGUMENT) });
        thread.size_call(bytes.or(Some(0)));
    }
    thread.leave_hook(hook != Some(Hook::Poll) || succeeded());
}

/// Empty for a number that is no call's.
fn name(sdk: &Sdk, id: u32) -> &'static [u8] {
    let mut name = ptr::null();
    // SAFETY: the SDK gives a lasting C string, or none.
    unsafe {
        (sdk.operation_name)(api::CALLS, id, &mut name, &mut 0);
        libc::bytes(name)
    }
}
