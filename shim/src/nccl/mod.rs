//! The NCCL adapter: a profiler plug-in that records which operations each communicator has entered.
//!
//! The plug-in asks for events of the host only. Those of kernels and proxies slow NCCL, and have crashed jobs.
//! Every function succeeds, since NCCL drops a plug-in that fails, with a warning in the job's output.

mod api;
mod communicators;
mod discovery;

use core::ffi::{c_char, c_int, c_void};
use core::sync::atomic::{AtomicI32, Ordering::Relaxed};

use self::api::{Handle, InitV4, InitV5, Plugin, SUCCESS};
use self::communicators::{Call, Member};
pub use self::discovery::note_library;
use crate::os::libc;
use crate::os::memory::field;

const NAME: &u8 = &b"gputally\0"[0];

/// For NCCL 2.27, which tells of an operation when it has launched its kernel.
#[unsafe(export_name = "ncclProfiler_v4")]
static VERSION_4: Plugin<InitV4> =
    Plugin { name: NAME, init: init_v4, start_event: start_v4, stop_event, record_state, finalize };

/// For 2.28 and later, which tell of an operation when the program calls it.
#[unsafe(export_name = "ncclProfiler_v5")]
static VERSION_5: Plugin<InitV5> =
    Plugin { name: NAME, init: init_v5, start_event: start_v5, stop_event, record_state, finalize };

unsafe extern "C" fn init_v4(
    context: &mut Handle,
    mask: *mut c_int,
    name: *const c_char,
    id: u64,
    _nodes: c_int,
    size: u32,
    rank: u32,
    _log: usize,
) -> c_int {
    // SAFETY: NCCL gives its mask of events, which other threads may be reading, and null or a C string.
    unsafe {
        AtomicI32::from_ptr(mask).store((api::V4_COLLECTIVE | api::V4_MESSAGE).into(), Relaxed);
        *context = Member::add(id, libc::bytes(name), size, rank).unwrap_or(0);
    }
    SUCCESS
}

unsafe extern "C" fn init_v5(
    context: &mut Handle,
    id: u64,
    mask: *mut c_int,
    name: *const c_char,
    _nodes: c_int,
    size: u32,
    rank: u32,
    _log: usize,
) -> c_int {
    #[allow(clippy::cast_possible_truncation)]
    const EVENTS: c_int = (api::V5_COLLECTIVE | api::V5_MESSAGE) as c_int;
    // SAFETY: as above.
    unsafe {
        AtomicI32::from_ptr(mask).store(EVENTS, Relaxed);
        *context = Member::add(id, libc::bytes(name), size, rank).unwrap_or(0);
    }
    SUCCESS
}

unsafe extern "C" fn start_v4(context: Handle, handle: &mut Handle, event: *const u8) -> c_int {
    // SAFETY: each field is read only from the type of event that has it.
    unsafe {
        let kind = field::<u8>(event, api::TYPE);
        // NCCL tells of a group's operations only if the group has a handle.
        *handle = (kind == api::GROUP).into();
        match (kind, Member::of(context)) {
            (api::V4_COLLECTIVE, Some(member)) => {
                let call = Call::at(event, [api::V4_OPERATION, api::V4_ELEMENT, api::V4_COUNT, api::V4_ROOT]);
                member.check_sequence(&call, field(event, api::V4_SEQUENCE));
                member.enter(&call);
            }
            (api::V4_MESSAGE, Some(member)) => member.enter_message(),
            _ => {}
        }
    }
    SUCCESS
}

unsafe extern "C" fn start_v5(context: Handle, handle: &mut Handle, event: *const u8) -> c_int {
    *handle = 0;
    // SAFETY: as above.
    unsafe {
        let is_set = |offset| field::<u8>(event, offset) != 0;
        match (field(event, api::TYPE), Member::of(context)) {
            (api::V5_COLLECTIVE, Some(member)) if is_set(api::V5_IS_CAPTURED) => member.note_capture(),
            (api::V5_MESSAGE, Some(member)) if is_set(api::V5_IS_MESSAGE_CAPTURED) => member.note_capture(),
            (api::V5_COLLECTIVE, Some(member)) => {
                member.enter(&Call::at(
                    event,
                    [api::V5_OPERATION, api::V5_ELEMENT, api::V5_COUNT, api::V5_ROOT],
                ));
            }
            (api::V5_MESSAGE, Some(member)) => member.enter_message(),
            _ => {}
        }
    }
    SUCCESS
}

extern "C" fn stop_event(_: Handle) -> c_int {
    SUCCESS
}

extern "C" fn record_state(_: Handle, _: c_int, _: *const c_void) -> c_int {
    SUCCESS
}

extern "C" fn finalize(context: Handle) -> c_int {
    Member::of(context).inspect(|member| member.free());
    SUCCESS
}
