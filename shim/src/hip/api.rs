//! What the shim declares of rocprofiler-sdk and of HIP.
//!
//! Each `const` must equal the C expression in the comment beside it. A pair is for the SDK's major
//! versions 0 and 1. `docs/hip.md` says which headers they are checked against, and how.

use core::ffi::{c_char, c_int, c_void};

use crate::os::loader::functions;

pub const SUCCESS: u32 = 0; // ROCPROFILER_STATUS_SUCCESS
pub const CLIENT_NAME: [usize; 2] = [0, 8]; // offsetof(rocprofiler_client_id_t, name)
pub const TOOL_SIZE: usize = 32; // sizeof(rocprofiler_tool_configure_result_t)

pub const CALLS: u32 = 5; // ROCPROFILER_CALLBACK_TRACING_HIP_RUNTIME_API
pub const CODE: u32 = 10; // ROCPROFILER_CALLBACK_TRACING_CODE_OBJECT
pub const DISPATCHES: u32 = 12; // ROCPROFILER_CALLBACK_TRACING_KERNEL_DISPATCH
pub const COPIES: u32 = 13; // ROCPROFILER_CALLBACK_TRACING_MEMORY_COPY

pub const RECORD_WORDS: [usize; 2] = [7, 8]; // sizeof(rocprofiler_callback_tracing_record_t) / 8
pub const KIND: [usize; 2] = [32, 40]; // offsetof(rocprofiler_callback_tracing_record_t, kind)
pub const OPERATION: [usize; 2] = [36, 44]; // offsetof(rocprofiler_callback_tracing_record_t, operation)
pub const PHASE: [usize; 2] = [40, 48]; // offsetof(rocprofiler_callback_tracing_record_t, phase)
pub const PAYLOAD: [usize; 2] = [48, 56]; // offsetof(rocprofiler_callback_tracing_record_t, payload)
pub const ENTER: u32 = 1; // ROCPROFILER_CALLBACK_PHASE_ENTER

pub const CALL_SIZE: usize = 0; // offsetof(Call, size)
pub const CALL_THIRD_ARGUMENT: usize = 24; // offsetof(Call, args) + 16
pub const CALL_RESULT_FROM_END: usize = 24; // sizeof(Call) - offsetof(Call, retval)

pub const CODE_LOADED: u32 = 1; // ROCPROFILER_CODE_OBJECT_LOAD
pub const CODE_AGENT: usize = 16; // offsetof(Code, rocp_agent)
pub const KERNEL_NAMED: u32 = 2; // ROCPROFILER_CODE_OBJECT_DEVICE_KERNEL_SYMBOL_REGISTER
pub const SYMBOL_KERNEL: usize = 8; // offsetof(Symbol, kernel_id)
pub const SYMBOL_NAME: usize = 24; // offsetof(Symbol, kernel_name)

pub const START: usize = 8; // offsetof(Dispatch, start_timestamp), offsetof(Copy, start_timestamp)
pub const END: usize = 16; // offsetof(Dispatch, end_timestamp), offsetof(Copy, end_timestamp)
pub const ENQUEUED: u32 = 1; // ROCPROFILER_KERNEL_DISPATCH_ENQUEUE
pub const COMPLETED: u32 = 2; // ROCPROFILER_KERNEL_DISPATCH_COMPLETE
pub const DISPATCH_AGENT: usize = 32; // offsetof(Dispatch, dispatch_info.agent_id)
pub const DISPATCH_KERNEL: usize = 48; // offsetof(Dispatch, dispatch_info.kernel_id)

pub const HOST_TO_DEVICE: u32 = 2; // ROCPROFILER_MEMORY_COPY_HOST_TO_DEVICE
pub const DEVICE_TO_HOST: u32 = 3; // ROCPROFILER_MEMORY_COPY_DEVICE_TO_HOST
pub const DEVICE_TO_DEVICE: u32 = 4; // ROCPROFILER_MEMORY_COPY_DEVICE_TO_DEVICE
pub const COPY_TARGET: usize = 24; // offsetof(Copy, dst_agent_id)
pub const COPY_SOURCE: usize = 32; // offsetof(Copy, src_agent_id)
pub const COPY_BYTES: usize = 40; // offsetof(Copy, bytes)

pub const AGENT_VERSION: u32 = 1; // ROCPROFILER_AGENT_INFO_VERSION_0
/// As much as is read. The SDK refuses a size above its own, which has grown within version 1.
pub const AGENT_SIZE: [usize; 2] = [272, 304]; // READ_OF_AGENT
pub const GPU: u32 = 2; // ROCPROFILER_AGENT_TYPE_GPU
pub const AGENT_ID: usize = 8; // offsetof(rocprofiler_agent_v0_t, id)
pub const AGENT_TYPE: usize = 16; // offsetof(rocprofiler_agent_v0_t, type)
pub const AGENT_LOCATION: usize = 108; // offsetof(rocprofiler_agent_v0_t, location_id)
pub const AGENT_DOMAIN: usize = 112; // offsetof(rocprofiler_agent_v0_t, domain)
pub const AGENT_NAME: usize = 264; // offsetof(rocprofiler_agent_v0_t, product_name)
pub const AGENT_UUID: [usize; 2] = [0, 296]; // SINCE_1(offsetof(rocprofiler_agent_v0_t, uuid))

/// One of the SDK's two layouts.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Major {
    Zero,
    One,
}

impl Major {
    #[inline(always)]
    pub const fn pick(self, [zero, one]: [usize; 2]) -> usize {
        if matches!(self, Self::Zero) { zero } else { one }
    }
}

/// What `rocprofiler_configure` gives.
#[repr(C)]
pub struct Tool {
    pub size: usize,
    pub initialize: extern "C" fn() -> c_int,
    pub finalize: Option<extern "C" fn()>,
    pub data: usize,
}

pub type Context = u64;
pub type Agents = unsafe extern "C" fn(u32, *const *const u8, usize, *mut c_void) -> u32;

functions! {
    pub struct Sdk {
        version = c"rocprofiler_get_version": fn(&mut u32, &mut u32, &mut u32) -> u32;
        timestamp = c"rocprofiler_get_timestamp": fn(&mut u64) -> u32;
        agents = c"rocprofiler_query_available_agents": fn(u32, Agents, usize, *mut c_void) -> u32;
        operation_name = c"rocprofiler_query_callback_tracing_kind_operation_name": fn(u32, u32, &mut *const c_char, &mut u64) -> u32;
        create_context = c"rocprofiler_create_context": fn(&mut Context) -> u32;
        trace = c"rocprofiler_configure_callback_tracing_service": fn(Context, u32, *const u32, usize, *const c_void, usize) -> u32;
        start = c"rocprofiler_start_context": fn(Context) -> u32;
        stop = c"rocprofiler_stop_context": fn(Context) -> u32;
    }
}

functions! {
    pub struct Hip {
        device_count = c"hipGetDeviceCount": fn(&mut u32) -> u32;
        address = c"hipDeviceGetPCIBusId": fn(*mut u8, c_int, u32) -> u32;
    }
}
