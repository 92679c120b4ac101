//! OpenCL's numbers, under the names that its headers give them. A test compares each with those.

pub const CL_SUCCESS: i32 = 0;
pub const CL_PROFILING_INFO_NOT_AVAILABLE: i32 = -7;
pub const CL_INVALID_VALUE: i32 = -30;
pub const CL_INVALID_OPERATION: i32 = -59;

pub const CL_LAYER_API_VERSION: u32 = 0x4240;
pub const CL_LAYER_NAME: u32 = 0x4241;
pub const CL_LAYER_API_VERSION_100: u32 = 100;

pub const CL_DEVICE_TYPE: u32 = 0x1000;
pub const CL_DEVICE_VENDOR_ID: u32 = 0x1001;
pub const CL_DEVICE_NAME: u32 = 0x102B;
pub const CL_DEVICE_PARENT_DEVICE: u32 = 0x1042;
pub const CL_DEVICE_UUID_KHR: u32 = 0x106A;
pub const CL_DEVICE_PCI_BUS_INFO_KHR: u32 = 0x410F;
pub const CL_DEVICE_TOPOLOGY_AMD: u32 = 0x4037;
pub const CL_DEVICE_TOPOLOGY_TYPE_PCIE_AMD: u32 = 1;
pub const CL_DEVICE_TYPE_CPU: usize = 0x2;
pub const CL_DEVICE_TYPE_ALL: usize = 0xFFFF_FFFF;

pub const CL_CONTEXT_DEVICES: u32 = 0x1081;

pub const CL_QUEUE_DEVICE: u32 = 0x1091;
pub const CL_QUEUE_PROPERTIES: u32 = 0x1093;
pub const CL_QUEUE_PROPERTIES_ARRAY: u32 = 0x1098;
pub const CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE: usize = 0x1;
pub const CL_QUEUE_PROFILING_ENABLE: usize = 0x2;
pub const CL_QUEUE_ON_DEVICE: usize = 0x4;

pub const CL_MEM_SIZE: u32 = 0x1102;
pub const CL_MEM_COPY_HOST_PTR: usize = 0x20;
pub const CL_IMAGE_ELEMENT_SIZE: u32 = 0x1111;
pub const CL_IMAGE_WIDTH: u32 = 0x1114;
pub const CL_IMAGE_HEIGHT: u32 = 0x1115;
pub const CL_IMAGE_DEPTH: u32 = 0x1116;
pub const CL_IMAGE_ARRAY_SIZE: u32 = 0x1117;
pub const CL_MAP_WRITE: usize = 0x2;
pub const CL_MAP_WRITE_INVALIDATE_REGION: usize = 0x4;
pub const CL_MIGRATE_MEM_OBJECT_HOST: usize = 0x1;
pub const CL_MIGRATE_MEM_OBJECT_CONTENT_UNDEFINED: usize = 0x2;

pub const CL_EVENT_COMMAND_QUEUE: u32 = 0x11D0;
pub const CL_KERNEL_FUNCTION_NAME: u32 = 0x1190;
pub const CL_EVENT_REFERENCE_COUNT: u32 = 0x11D2;
pub const CL_EVENT_COMMAND_EXECUTION_STATUS: u32 = 0x11D3;
pub const CL_COMPLETE: i32 = 0;
pub const CL_RUNNING: i32 = 1;
pub const CL_SUBMITTED: i32 = 2;
pub const CL_QUEUED: i32 = 3;
pub const CL_PROFILING_COMMAND_QUEUED: u32 = 0x1280;
pub const CL_PROFILING_COMMAND_START: u32 = 0x1282;
pub const CL_PROFILING_COMMAND_END: u32 = 0x1283;
pub const CL_PROFILING_COMMAND_COMPLETE: u32 = 0x1284;

// Queries of NVIDIA's drivers from before `cl_khr_pci_bus_info`. The Khronos headers lack them.
pub const NVIDIA_PCI_BUS: u32 = 0x4008;
pub const NVIDIA_PCI_SLOT: u32 = 0x4009;
pub const NVIDIA_PCI_DOMAIN: u32 = 0x400A;
