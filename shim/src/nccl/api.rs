//! What the shim declares of NCCL's profiler interface, in versions 4 and 5. RCCL has the same.
//!
//! A test evaluates the expression beside each `const` in the debug information of the real libraries. `Event`
//! stands for the event descriptor of each version that the constant's name does not rule out.

use core::ffi::{c_char, c_int, c_void};

pub const GROUP: u8 = 1; // ncclProfileGroup
pub const V4_COLLECTIVE: u8 = 2; // ncclProfileColl
pub const V4_MESSAGE: u8 = 4; // ncclProfileP2p
pub const V5_COLLECTIVE: u64 = 512; // ncclProfileCollApi
pub const V5_MESSAGE: u64 = 1024; // ncclProfileP2pApi

pub const TYPE: usize = 0; // offsetof(Event, type)
pub const V4_SEQUENCE: usize = 24; // offsetof(Event, coll.seqNumber)
pub const V4_OPERATION: usize = 32; // offsetof(Event, coll.func)
pub const V4_COUNT: usize = 56; // offsetof(Event, coll.count)
pub const V4_ROOT: usize = 64; // offsetof(Event, coll.root)
pub const V4_ELEMENT: usize = 72; // offsetof(Event, coll.datatype)
pub const V5_OPERATION: usize = 24; // offsetof(Event, collApi.func)
pub const V5_COUNT: usize = 32; // offsetof(Event, collApi.count)
pub const V5_ELEMENT: usize = 40; // offsetof(Event, collApi.datatype)
pub const V5_ROOT: usize = 48; // offsetof(Event, collApi.root)
pub const V5_IS_CAPTURED: usize = 64; // offsetof(Event, collApi.graphCaptured)
pub const V5_IS_MESSAGE_CAPTURED: usize = 56; // offsetof(Event, p2pApi.graphCaptured)

pub const SUCCESS: c_int = 0; // ncclSuccess

/// What NCCL keeps for the plug-in with each communicator, and with each event.
pub type Handle = usize;

/// The table that NCCL looks up. Only the arguments of `init` differ between the versions.
#[repr(C)]
pub struct Plugin<Init> {
    pub name: &'static u8,
    pub init: Init,
    pub start_event: unsafe extern "C" fn(Handle, &mut Handle, *const u8) -> c_int,
    pub stop_event: extern "C" fn(Handle) -> c_int,
    pub record_state: extern "C" fn(Handle, c_int, *const c_void) -> c_int,
    pub finalize: extern "C" fn(Handle) -> c_int,
}

/// The last four are the numbers of nodes and ranks, the rank, and a function that logs.
pub type InitV4 =
    unsafe extern "C" fn(&mut Handle, *mut c_int, *const c_char, u64, c_int, u32, u32, usize) -> c_int;
pub type InitV5 =
    unsafe extern "C" fn(&mut Handle, u64, *mut c_int, *const c_char, c_int, u32, u32, usize) -> c_int;
