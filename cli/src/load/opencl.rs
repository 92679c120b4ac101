//! A load through OpenCL. Handles and addresses are machine words.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_void};
use std::ptr;
use std::sync::LazyLock;
use std::time::Duration;

use anyhow::{Result, bail, ensure};

use super::engine::{
    Block, Device, Direction, Engine, Handles, KernelTime, Runtime, VECTOR, call, functions, loaded,
};
use super::options::Memory;

const KERNELS: &str = concat!(include_str!("kernels.cl"), "\0");
const ANY_TYPE: u64 = 0xFFFF_FFFF;
const CPU: usize = 2;
const NVIDIA: usize = 0x10DE;

/// The keys of `clGetDeviceInfo`.
mod query {
    pub const TYPE: u32 = 0x1000;
    pub const VENDOR_ID: u32 = 0x1001;
    pub const COMPUTE_UNITS: u32 = 0x1002;
    pub const MAX_WORK_GROUP_SIZE: u32 = 0x1004;
    pub const MAX_MEM_ALLOC_SIZE: u32 = 0x1010;
    pub const MEMORY: u32 = 0x101F;
    pub const NAME: u32 = 0x102B;
    pub const HOST_UNIFIED_MEMORY: u32 = 0x1035;
    pub const SVM: u32 = 0x1053;
}
/// The kinds of memory that rest on shared virtual memory, with the capability that each takes.
const SVM_KINDS: [(Memory, usize); 2] = [(Memory::Managed, 1), (Memory::Malloc, 4)];
const PROFILING: u64 = 2;
const READ_WRITE: u64 = 1;
const ALLOC_HOST_PTR: u64 = 16;
const COMMAND_START: u32 = 0x1282;
const COMMAND_END: u32 = 0x1283;
const GROUP_SIZE: usize = 64;
const GROUPS_PER_UNIT: usize = 16;

functions!(Api {
    clGetPlatformIDs(u32, *mut usize, &mut u32);
    clGetDeviceIDs(usize, u64, u32, *mut usize, &mut u32);
    clGetDeviceInfo(usize, u32, usize, *mut u8, usize);
    clCreateContext(usize, u32, &usize, usize, usize, &mut i32) -> usize;
    clCreateCommandQueue(usize, usize, u64, &mut i32) -> usize;
    clCreateProgramWithSource(usize, u32, &*const u8, usize, &mut i32) -> usize;
    clBuildProgram(usize, u32, &usize, usize, usize, usize);
    clCreateKernel(usize, *const c_char, &mut i32) -> usize;
    clCreateBuffer(usize, u64, usize, usize, &mut i32) -> usize;
    clSetKernelArg(usize, u32, usize, *const c_void);
    clEnqueueWriteBuffer(usize, usize, u32, usize, usize, *const u32, u32, usize, usize);
    clEnqueueReadBuffer(usize, usize, u32, usize, usize, *mut u32, u32, usize, usize);
    clEnqueueNDRangeKernel(usize, usize, u32, usize, &usize, &usize, u32, usize, &mut usize);
    clFinish(usize);
    clGetEventProfilingInfo(usize, u32, usize, &mut u64, usize);
    clReleaseEvent(usize);
    clReleaseMemObject(usize);
    clReleaseKernel(usize);
    clReleaseProgram(usize);
    clReleaseCommandQueue(usize);
    clReleaseContext(usize);
});

// A loader of OpenCL 1.2 lacks these.
functions!(Svm {
    clSVMAlloc(usize, u64, usize, u32) -> usize;
    clSVMFree(usize, usize) -> ();
    clSetKernelArgSVMPointer(usize, u32, usize);
    clEnqueueSVMMemcpy(usize, u32, usize, usize, usize, u32, usize, usize);
});

const LOADER: &str = "libOpenCL.so.1";
static API: LazyLock<Result<Api, String>> = LazyLock::new(|| Api::load(LOADER));
static SVM: LazyLock<Result<Svm, String>> = LazyLock::new(|| Svm::load(LOADER));

/// Like `call!`, for a function that returns a handle and takes a pointer to its status last.
macro_rules! create {
    ($api:expr, $name:ident($($argument:expr),*)) => {{
        let mut code = 0;
        // SAFETY: as in `call!`.
        let handle = unsafe { ($api.$name)($($argument,)* &mut code) };
        check(stringify!($name), code).map(|()| handle)
    }};
}

fn check(call: &str, code: i32) -> Result<()> {
    match code {
        0 => Ok(()),
        -6..=-4 | -61 => {
            bail!(
                "{call} is out of memory (error {code}); give a smaller --size, or see who else uses the device"
            )
        }
        -11 => bail!("{call} failed: the platform's compiler does not work; try `clinfo`"),
        -1001 => bail!("no platform is installed in /etc/OpenCL/vendors"),
        _ => bail!("{call} failed with error {code}"),
    }
}

impl Api {
    /// A device's property, or zeros if the query fails.
    fn info<const BYTES: usize>(&self, device: usize, query: u32) -> [u8; BYTES] {
        let mut answer = [0; BYTES];
        let result = call!(self, clGetDeviceInfo(device, query, BYTES, answer.as_mut_ptr(), 0));
        result.map_or([0; BYTES], |()| answer)
    }

    fn number(&self, device: usize, query: u32) -> usize {
        usize::from_le_bytes(self.info(device, query))
    }
}

/// Asks for a list's length, and then for the list.
fn list_handles(info: impl Fn(u32, *mut usize, &mut u32) -> Result<()>) -> Result<Vec<usize>> {
    let mut count = 0;
    info(0, ptr::null_mut(), &mut count)?;
    let mut handles = vec![0; count as usize];
    if count > 0 {
        info(count, handles.as_mut_ptr(), &mut count)?;
    }
    Ok(handles)
}

pub fn devices() -> Result<Vec<Device>> {
    let (api, mut devices) = (loaded(&API)?, Vec::new());
    let platforms =
        list_handles(|capacity, list, count| call!(api, clGetPlatformIDs(capacity, list, count)))?;
    for (platform_number, platform) in platforms.into_iter().enumerate() {
        // A platform whose hardware is missing must not hide the others.
        let handles = list_handles(|capacity, list, count| {
            call!(api, clGetDeviceIDs(platform, ANY_TYPE, capacity, list, count))
        });
        for (number, handle) in handles.unwrap_or_default().into_iter().enumerate() {
            let svm = if SVM.is_ok() { api.number(handle, query::SVM) } else { 0 };
            let shared = SVM_KINDS.into_iter().filter(|(_, needed)| svm & needed != 0).map(|(kind, _)| kind);
            let (model, is_cpu) =
                (api.info::<1024>(handle, query::NAME), api.number(handle, query::TYPE) & CPU != 0);
            devices.push(Device {
                name: format!("opencl:{platform_number}.{number}"),
                model: CStr::from_bytes_until_nul(&model).unwrap_or_default().to_string_lossy().into_owned(),
                runtime: Runtime::Opencl,
                local_id: devices.len().try_into()?,
                memory_bytes: api.number(handle, query::MEMORY) as u64,
                memory_kinds: [Memory::Device, Memory::Pinned].into_iter().chain(shared).collect(),
                is_integrated: is_cpu || api.number(handle, query::HOST_UNIFIED_MEMORY) != 0,
                is_cpu,
                is_nvidia: api.number(handle, query::VENDOR_ID) == NVIDIA,
                handle,
            });
        }
    }
    Ok(devices)
}

pub fn open(device: &Device) -> Result<Box<dyn Engine>> {
    let (api, device) = (loaded(&API)?, device.handle);
    let mut handles = Handles::default();
    let context = handles.own(create!(api, clCreateContext(0, 1, &device, 0, 0))?, api.clReleaseContext);
    let queue = handles
        .own(create!(api, clCreateCommandQueue(context, device, PROFILING))?, api.clReleaseCommandQueue);
    let program = create!(api, clCreateProgramWithSource(context, 1, &KERNELS.as_ptr(), 0))?;
    call!(api, clBuildProgram(handles.own(program, api.clReleaseProgram), 1, &device, 0, 0, 0))?;
    let spin = handles.own(create!(api, clCreateKernel(program, c"spin".as_ptr()))?, api.clReleaseKernel);
    let sweep = handles.own(create!(api, clCreateKernel(program, c"sweep".as_ptr()))?, api.clReleaseKernel);
    let sink =
        handles.own(create!(api, clCreateBuffer(context, READ_WRITE, VECTOR, 0))?, api.clReleaseMemObject);
    let group = api.number(device, query::MAX_WORK_GROUP_SIZE).clamp(1, GROUP_SIZE);
    let threads = api.number(device, query::COMPUTE_UNITS).max(1) * GROUPS_PER_UNIT * group;
    let opencl = Opencl { api, device, context, queue, spin, sweep, group, threads, handles };
    opencl.set(spin, 0, &sink)?;
    Ok(Box::new(opencl))
}

struct Opencl {
    api: &'static Api,
    device: usize,
    context: usize,
    queue: usize,
    spin: usize,
    sweep: usize,
    group: usize,
    threads: usize,
    handles: Handles,
}

impl Opencl {
    fn set<T>(&self, kernel: usize, index: u32, value: &T) -> Result<()> {
        call!(self.api, clSetKernelArg(kernel, index, size_of::<T>(), ptr::from_ref(value).cast()))
    }

    /// The size of a group never changes, since some runtimes compile a kernel anew for each.
    fn launch(&self, kernel: usize, threads: usize, times: usize) -> Result<KernelTime> {
        let Self { api, queue, group, .. } = *self;
        let (threads, mut events, mut handles) =
            (threads.next_multiple_of(group), vec![0; times], Handles::default());
        for event in &mut events {
            call!(api, clEnqueueNDRangeKernel(queue, kernel, 1, 0, &threads, &group, 0, 0, event))?;
            handles.own(*event, api.clReleaseEvent);
        }
        call!(api, clFinish(self.queue))?;
        let mut time = Duration::ZERO;
        for event in events {
            let (mut start, mut end) = (0, 0);
            call!(api, clGetEventProfilingInfo(event, COMMAND_START, 8, &mut start, 0))?;
            call!(api, clGetEventProfilingInfo(event, COMMAND_END, 8, &mut end, 0))?;
            time += Duration::from_nanos(end.saturating_sub(start));
        }
        Ok(KernelTime { kernels: times as u64, time })
    }
}

impl Engine for Opencl {
    /// OpenCL does not say how much is in use.
    fn free_bytes(&self) -> Result<u64> {
        Ok(self.api.number(self.device, query::MEMORY) as u64)
    }

    fn limits(&self) -> (usize, usize) {
        (self.api.number(self.device, query::MAX_MEM_ALLOC_SIZE).clamp(1 << 20, 1 << 30), 256)
    }

    fn allocate(&mut self, memory: Memory, bytes: usize) -> Result<(usize, bool)> {
        let Self { api, context, .. } = *self;
        if memory != Memory::Managed {
            let flags = if memory == Memory::Pinned { READ_WRITE | ALLOC_HOST_PTR } else { READ_WRITE };
            let buffer = create!(api, clCreateBuffer(context, flags, bytes, 0))?;
            return Ok((self.handles.own(buffer, api.clReleaseMemObject), false));
        }
        let svm = loaded(&SVM)?;
        // SAFETY: the context is ours.
        let address = unsafe { (svm.clSVMAlloc)(context, READ_WRITE, bytes, 0) };
        ensure!(address != 0, "clSVMAlloc is out of memory; give a smaller --size");
        // SAFETY: the address came from `clSVMAlloc` in this context, and is not used again.
        self.handles.keep(move || unsafe { (svm.clSVMFree)(context, address) });
        Ok((address, false))
    }

    fn copy(&self, way: Direction, block: &Block, at: usize, words: &mut [u32]) -> Result<()> {
        let (queue, handle, bytes, host) = (self.queue, block.handle, size_of_val(words), words.as_mut_ptr());
        if block.memory == Memory::Managed {
            let (svm, own, host) = (loaded(&SVM)?, handle + at, host.expose_provenance());
            let (to, from) = if way == Direction::ToDevice { (own, host) } else { (host, own) };
            call!(svm, clEnqueueSVMMemcpy(queue, 1, to, from, bytes, 0, 0, 0))
        } else if way == Direction::ToDevice {
            call!(self.api, clEnqueueWriteBuffer(queue, handle, 1, at, bytes, host, 0, 0, 0))
        } else {
            call!(self.api, clEnqueueReadBuffer(queue, handle, 1, at, bytes, host, 0, 0, 0))
        }
    }

    fn spin(&mut self, rounds: u32) -> Result<KernelTime> {
        self.set(self.spin, 1, &rounds)?;
        self.launch(self.spin, self.threads, 1)
    }

    fn sweep(&mut self, block: &Block, start: usize, count: usize, passes: usize) -> Result<KernelTime> {
        if matches!(block.memory, Memory::Device | Memory::Pinned) {
            self.set(self.sweep, 0, &block.handle)?;
        } else {
            let svm = loaded(&SVM)?;
            call!(svm, clSetKernelArgSVMPointer(self.sweep, 0, block.handle))?;
        }
        self.set(self.sweep, 1, &(block.offset(start, count * VECTOR) / VECTOR))?;
        self.set(self.sweep, 2, &count)?;
        self.launch(self.sweep, count, passes)
    }
}

impl Drop for Opencl {
    fn drop(&mut self) {
        // After an error a kernel may still be running.
        let _ = call!(self.api, clFinish(self.queue));
    }
}
