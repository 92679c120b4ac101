//! What the shim declares of CUPTI and of the CUDA driver, from 11.8 to 13.x.
//!
//! A test compiles each `const` here against the real headers: it must equal the C expression in
//! the comment beside it.

use core::ffi::{c_char, c_int, c_void};

use crate::os::loader::functions;
pub use crate::os::memory::field;

pub const SUCCESS: u32 = 0; // CUPTI_SUCCESS
pub const TAKEN: u32 = 39; // CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED

pub const DRIVER: u32 = 1; // CUPTI_CB_DOMAIN_DRIVER_API
pub const RUNTIME: u32 = 2; // CUPTI_CB_DOMAIN_RUNTIME_API
pub const RESOURCE: u32 = 3; // CUPTI_CB_DOMAIN_RESOURCE
pub const CONTEXT_CREATED: u32 = 1; // CUPTI_CBID_RESOURCE_CONTEXT_CREATED
pub const CONTEXT_ENDING: u32 = 2; // CUPTI_CBID_RESOURCE_CONTEXT_DESTROY_STARTING
pub const INIT_FINISHED: u32 = 5; // CUPTI_CBID_RESOURCE_CU_INIT_FINISHED
pub const RESOURCE_CONTEXT: usize = 0; // offsetof(CUpti_ResourceData, context)

pub const STATE: u32 = 6; // CUPTI_CB_DOMAIN_STATE
pub const FATAL_ERROR: u32 = 1; // CUPTI_CBID_STATE_FATAL_ERROR

pub const ENTER: u32 = 0; // CUPTI_API_ENTER
pub const CALL_SITE: usize = 0; // offsetof(CUpti_CallbackData, callbackSite)
pub const CALL_NAME: usize = 8; // offsetof(CUpti_CallbackData, functionName)
pub const CALL_ARGUMENTS: usize = 16; // offsetof(CUpti_CallbackData, functionParams)
pub const CALL_RESULT: usize = 24; // offsetof(CUpti_CallbackData, functionReturnValue)
pub const CALL_CONTEXT: usize = 40; // offsetof(CUpti_CallbackData, context)
pub const CALL_NUMBER: usize = 64; // offsetof(CUpti_CallbackData, correlationId)
pub const PINNED_ADDRESS: usize = 0; // offsetof(cuMemHostAlloc_params, pp), offsetof(cuMemAllocHost_v2_params, pp), offsetof(cuMemHostRegister_v2_params, p), offsetof(cuMemFreeHost_params, p), offsetof(cuMemHostUnregister_params, p)
pub const PINNED_SIZE: usize = 8; // offsetof(cuMemHostAlloc_params, bytesize), offsetof(cuMemAllocHost_v2_params, bytesize), offsetof(cuMemHostRegister_v2_params, bytesize)
pub const COPIED_SIZE: usize = 16; // offsetof(cudaMemcpy_v3020_params, count), offsetof(cudaMemcpyAsync_v3020_params, count), offsetof(cudaMemset_v3020_params, count), offsetof(cudaMemsetAsync_v3020_params, count), offsetof(cuMemcpy_params, ByteCount), offsetof(cuMemcpyAsync_params, ByteCount), offsetof(cuMemcpyHtoD_v2_params, ByteCount), offsetof(cuMemcpyHtoDAsync_v2_params, ByteCount), offsetof(cuMemcpyDtoH_v2_params, ByteCount), offsetof(cuMemcpyDtoHAsync_v2_params, ByteCount), offsetof(cuMemcpyDtoD_v2_params, ByteCount), offsetof(cuMemcpyDtoDAsync_v2_params, ByteCount), offsetof(cuMemsetD8_v2_params, N), offsetof(cuMemsetD8Async_params, N)
pub const GRAPH_FLAGS: usize = 16; // offsetof(cuGraphInstantiateWithFlags_params, flags), offsetof(cuGraphInstantiateWithParams_params, instantiateParams)
pub const GRAPH_PARAMETER_FLAGS: usize = 0; // offsetof(CUDA_GRAPH_INSTANTIATE_PARAMS, flags)
pub const DEVICE_LAUNCH: usize = 4; // CUDA_GRAPH_INSTANTIATE_FLAG_DEVICE_LAUNCH

pub const FORCED: u32 = 1; // CUPTI_ACTIVITY_FLAG_FLUSH_FORCED
pub const COPY: u32 = 1; // CUPTI_ACTIVITY_KIND_MEMCPY
pub const FILL: u32 = 2; // CUPTI_ACTIVITY_KIND_MEMSET
pub const KERNEL: u32 = 10; // CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL
pub const PEER_COPY: u32 = 22; // CUPTI_ACTIVITY_KIND_MEMCPY2
pub const MIGRATION: u32 = 25; // CUPTI_ACTIVITY_KIND_UNIFIED_MEMORY_COUNTER

pub const KIND: usize = 0; // offsetof(CUpti_Activity, kind)
pub const START: usize = 16; // offsetof(Kernel, start), offsetof(Copy, start), offsetof(PeerCopy, start), offsetof(Fill, start)
pub const END: usize = 24; // offsetof(Kernel, end), offsetof(Copy, end), offsetof(PeerCopy, end), offsetof(Fill, end)
pub const KERNEL_DEVICE: usize = 40; // offsetof(Kernel, deviceId)
pub const KERNEL_NAME: usize = 104; // offsetof(Kernel, name)
pub const DEVICE: usize = 32; // offsetof(Copy, deviceId), offsetof(PeerCopy, deviceId), offsetof(Fill, deviceId)
pub const BYTES: usize = 8; // offsetof(Copy, bytes), offsetof(PeerCopy, bytes), offsetof(Fill, bytes), offsetof(Migration, value)
pub const KERNEL_CALL: usize = 92; // offsetof(Kernel, correlationId)
pub const CALL: usize = 44; // offsetof(Copy, correlationId), offsetof(Fill, correlationId)
pub const PEER_COPY_CALL: usize = 60; // offsetof(PeerCopy, correlationId)
pub const COPY_KIND: usize = 4; // offsetof(Copy, copyKind), offsetof(PeerCopy, copyKind)
pub const COPY_SOURCE: usize = 5; // offsetof(Copy, srcKind), offsetof(PeerCopy, srcKind)
pub const COPY_TARGET: usize = 6; // offsetof(Copy, dstKind), offsetof(PeerCopy, dstKind)
pub const COPY_FLAGS: usize = 7; // offsetof(Copy, flags), offsetof(PeerCopy, flags)
pub const ASYNCHRONOUS: u8 = 1; // CUPTI_ACTIVITY_FLAG_MEMCPY_ASYNC

pub const HOST_TO_DEVICE: u8 = 1; // CUPTI_ACTIVITY_MEMCPY_KIND_HTOD
pub const DEVICE_TO_HOST: u8 = 2; // CUPTI_ACTIVITY_MEMCPY_KIND_DTOH
pub const HOST_TO_ARRAY: u8 = 3; // CUPTI_ACTIVITY_MEMCPY_KIND_HTOA
pub const ARRAY_TO_HOST: u8 = 4; // CUPTI_ACTIVITY_MEMCPY_KIND_ATOH
pub const ARRAY_TO_ARRAY: u8 = 5; // CUPTI_ACTIVITY_MEMCPY_KIND_ATOA
pub const ARRAY_TO_DEVICE: u8 = 6; // CUPTI_ACTIVITY_MEMCPY_KIND_ATOD
pub const DEVICE_TO_ARRAY: u8 = 7; // CUPTI_ACTIVITY_MEMCPY_KIND_DTOA
pub const DEVICE_TO_DEVICE: u8 = 8; // CUPTI_ACTIVITY_MEMCPY_KIND_DTOD
pub const HOST_TO_HOST: u8 = 9; // CUPTI_ACTIVITY_MEMCPY_KIND_HTOH
pub const PEER_TO_PEER: u8 = 10; // CUPTI_ACTIVITY_MEMCPY_KIND_PTOP

pub const PAGEABLE: u8 = 1; // CUPTI_ACTIVITY_MEMORY_KIND_PAGEABLE
pub const PINNED: u8 = 2; // CUPTI_ACTIVITY_MEMORY_KIND_PINNED
pub const MANAGED: u8 = 5; // CUPTI_ACTIVITY_MEMORY_KIND_MANAGED
pub const MANAGED_STATIC: u8 = 7; // CUPTI_ACTIVITY_MEMORY_KIND_MANAGED_STATIC

pub const MIGRATION_KIND: usize = 4; // offsetof(Migration, counterKind)
pub const MIGRATION_SOURCE: usize = 40; // offsetof(Migration, srcId)
pub const MIGRATION_TARGET: usize = 44; // offsetof(Migration, dstId)
pub const TO_DEVICE: u32 = 1; // CUPTI_ACTIVITY_UNIFIED_MEMORY_COUNTER_KIND_BYTES_TRANSFER_HTOD
pub const TO_HOST: u32 = 2; // CUPTI_ACTIVITY_UNIFIED_MEMORY_COUNTER_KIND_BYTES_TRANSFER_DTOH
pub const ALL_DEVICES: u32 = 2; // CUPTI_ACTIVITY_UNIFIED_MEMORY_COUNTER_SCOPE_PROCESS_ALL_DEVICES
pub const COUNTER_WORDS: usize = 4; // sizeof(CUpti_ActivityUnifiedMemoryCounterConfig) / 4
pub const COUNTER_SCOPE: usize = 0; // offsetof(CUpti_ActivityUnifiedMemoryCounterConfig, scope) / 4
pub const COUNTER_KIND: usize = 1; // offsetof(CUpti_ActivityUnifiedMemoryCounterConfig, kind) / 4
pub const COUNTER_ENABLE: usize = 3; // offsetof(CUpti_ActivityUnifiedMemoryCounterConfig, enable) / 4

pub const PCI_BUS: u32 = 33; // CU_DEVICE_ATTRIBUTE_PCI_BUS_ID
pub const PCI_DEVICE: u32 = 34; // CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID
pub const PCI_DOMAIN: u32 = 50; // CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID
pub const MEMORY_TYPE: u32 = 2; // CU_POINTER_ATTRIBUTE_MEMORY_TYPE
pub const DEVICE_MEMORY: u32 = 2; // CU_MEMORYTYPE_DEVICE

pub type Context = usize;
pub type Subscriber = usize;
pub type Callback = unsafe extern "C" fn(*const c_void, u32, u32, *const u8);
pub type Request = unsafe extern "C" fn(&mut *mut u8, &mut usize, &mut usize);
pub type Complete = unsafe extern "C" fn(Context, u32, *mut u8, usize, usize);

functions! {
    pub struct Cupti {
        subscribe = c"cuptiSubscribe": fn(&mut Subscriber, Callback, *const c_void) -> u32;
        unsubscribe = c"cuptiUnsubscribe": fn(Subscriber) -> u32;
        enable_domain = c"cuptiEnableDomain": fn(u32, Subscriber, u32) -> u32;
        enable_callback = c"cuptiEnableCallback": fn(u32, Subscriber, u32, u32) -> u32;
        callback_name = c"cuptiGetCallbackName": fn(u32, u32, &mut *const c_char) -> u32;
        device_of = c"cuptiGetDeviceId": fn(Context, &mut u32) -> u32;
        timestamp = c"cuptiGetTimestamp": fn(&mut u64) -> u32;
        register_buffers = c"cuptiActivityRegisterCallbacks": fn(Request, Complete) -> u32;
        enable = c"cuptiActivityEnable": fn(u32) -> u32;
        disable = c"cuptiActivityDisable": fn(u32) -> u32;
        configure_migrations = c"cuptiActivityConfigureUnifiedMemoryCounter": fn(*mut [u32; COUNTER_WORDS], u32) -> u32;
        flush = c"cuptiActivityFlushAll": fn(u32) -> u32;
        next_record = c"cuptiActivityGetNextRecord": fn(*mut u8, usize, &mut *const u8) -> u32;
        dropped = c"cuptiActivityGetNumDroppedRecords": fn(Context, u32, &mut usize) -> u32;
    }
}

functions! {
    pub struct Driver {
        version = c"cuDriverGetVersion": fn(&mut u32) -> u32;
        device_count = c"cuDeviceGetCount": fn(&mut u32) -> u32;
        device = c"cuDeviceGet": fn(&mut c_int, u32) -> u32;
        uuid = c"cuDeviceGetUuid_v2": fn(&mut [u8; 16], c_int) -> u32;
        name = c"cuDeviceGetName": fn(*mut u8, c_int, c_int) -> u32;
        attribute = c"cuDeviceGetAttribute": fn(&mut u32, u32, c_int) -> u32;
        pointer_attributes = c"cuPointerGetAttributes": fn(u32, &u32, &*mut u32, usize) -> u32;
    }
}
