//! A load through OpenCL. Handles and addresses are machine words.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_void};
use std::ptr;
use std::sync::LazyLock;
use std::time::Duration;

use anyhow::{Result, anyhow, bail, ensure};

use super::Memory;
use super::engine::{Device, Engine, HostBlock, Ran, Runtime, Stretch, VECTOR, functions};

const KERNELS: &str = concat!(include_str!("kernels.cl"), "\0");
const ANY_TYPE: u64 = 0xFFFF_FFFF;
const CPU: u64 = 2;
const NVIDIA: u64 = 0x10DE;

/// What can be asked of a device.
mod query {
    pub const TYPE: u32 = 0x1000;
    pub const VENDOR_ID: u32 = 0x1001;
    pub const COMPUTE_UNITS: u32 = 0x1002;
    pub const LARGEST_GROUP: u32 = 0x1004;
    pub const LARGEST_ALLOCATION: u32 = 0x1010;
    pub const MEMORY: u32 = 0x101F;
    pub const NAME: u32 = 0x102B;
    pub const HOST_UNIFIED_MEMORY: u32 = 0x1035;
    pub const SVM: u32 = 0x1053;
}
/// The kinds of memory that rest on shared virtual memory, with the capability that each takes.
const SVM_KINDS: [(Memory, u64); 2] = [(Memory::Managed, 1), (Memory::Malloc, 4)];
const PROFILING: u64 = 2;
const READ_WRITE: u64 = 1;
const ALLOC_HOST_PTR: u64 = 16;
const COMMAND_START: u32 = 0x1282;
const COMMAND_END: u32 = 0x1283;
const GROUP: usize = 64;
const GROUPS_EACH: usize = 16;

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

fn loaded<T>(table: &'static Result<T, String>) -> Result<&'static T> {
    table.as_ref().map_err(|why| anyhow!("{why}"))
}

macro_rules! call {
    ($api:expr, $name:ident($($argument:expr),*)) => {
        // SAFETY: each handle is one that the runtime gave and we still hold, and each pointer covers its size.
        check(stringify!($name), unsafe { ($api.$name)($($argument),*) })
    };
}

/// As `call!`, for a function that gives a handle and takes its status last.
macro_rules! make {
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
    /// Zeros where the device does not answer.
    fn ask<const BYTES: usize>(&self, device: usize, query: u32) -> [u8; BYTES] {
        let mut answer = [0; BYTES];
        let asked = call!(self, clGetDeviceInfo(device, query, BYTES, answer.as_mut_ptr(), 0));
        asked.map_or([0; BYTES], |()| answer)
    }

    fn number(&self, device: usize, query: u32) -> u64 {
        u64::from_le_bytes(self.ask(device, query))
    }

    fn size(&self, device: usize, query: u32) -> usize {
        usize::from_le_bytes(self.ask(device, query))
    }
}

/// Asks for a list's length, and then for the list.
fn listed(ask: impl Fn(u32, *mut usize, &mut u32) -> Result<()>) -> Result<Vec<usize>> {
    let mut count = 0;
    ask(0, ptr::null_mut(), &mut count)?;
    let mut handles = vec![0; count as usize];
    if count > 0 {
        ask(count, handles.as_mut_ptr(), &mut count)?;
    }
    Ok(handles)
}

pub fn devices() -> Result<Vec<Device>> {
    let (api, mut devices) = (loaded(&API)?, Vec::new());
    let platforms = listed(|room, list, count| call!(api, clGetPlatformIDs(room, list, count)))?;
    for (platform_number, platform) in platforms.into_iter().enumerate() {
        // A platform whose hardware is missing must not hide the others.
        let handles =
            listed(|room, list, count| call!(api, clGetDeviceIDs(platform, ANY_TYPE, room, list, count)));
        for (number, handle) in handles.unwrap_or_default().into_iter().enumerate() {
            let svm = if SVM.is_ok() { api.number(handle, query::SVM) } else { 0 };
            let shared = SVM_KINDS.into_iter().filter(|(_, needed)| svm & needed != 0).map(|(kind, _)| kind);
            let (model, is_cpu) =
                (api.ask::<1024>(handle, query::NAME), api.number(handle, query::TYPE) & CPU != 0);
            devices.push(Device {
                name: format!("opencl:{platform_number}.{number}"),
                model: CStr::from_bytes_until_nul(&model).unwrap_or_default().to_string_lossy().into_owned(),
                runtime: Runtime::Opencl,
                local_id: devices.len().try_into()?,
                memory_bytes: api.number(handle, query::MEMORY),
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
    let mut made = Made(Vec::new());
    let context = made.keep(make!(api, clCreateContext(0, 1, &device, 0, 0))?, api.clReleaseContext);
    let queue =
        made.keep(make!(api, clCreateCommandQueue(context, device, PROFILING))?, api.clReleaseCommandQueue);
    let program = make!(api, clCreateProgramWithSource(context, 1, &KERNELS.as_ptr(), 0))?;
    call!(api, clBuildProgram(made.keep(program, api.clReleaseProgram), 1, &device, 0, 0, 0))?;
    let spin = made.keep(make!(api, clCreateKernel(program, c"spin".as_ptr()))?, api.clReleaseKernel);
    let sweep = made.keep(make!(api, clCreateKernel(program, c"sweep".as_ptr()))?, api.clReleaseKernel);
    let sink = made.keep(make!(api, clCreateBuffer(context, READ_WRITE, VECTOR, 0))?, api.clReleaseMemObject);
    let group = api.size(device, query::LARGEST_GROUP).clamp(1, GROUP);
    let threads = api.size(device, query::COMPUTE_UNITS).max(1) * GROUPS_EACH * group;
    let opencl =
        Opencl { api, device, context, queue, spin, sweep, group, threads, blocks: Vec::new(), made };
    opencl.set(spin, 0, &sink)?;
    Ok(Box::new(opencl))
}

type Release = unsafe extern "C" fn(usize) -> i32;

/// Handles, which are released in the reverse order.
struct Made(Vec<(usize, Release)>);

impl Made {
    fn keep(&mut self, handle: usize, release: Release) -> usize {
        self.0.push((handle, release));
        handle
    }
}

impl Drop for Made {
    fn drop(&mut self) {
        for &(handle, release) in self.0.iter().rev() {
            // SAFETY: it is the function that undoes this handle, which is not used again.
            unsafe { release(handle) };
        }
    }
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
    /// Each with its size.
    blocks: Vec<(Block, usize)>,
    made: Made,
}

enum Block {
    Buffer(usize),
    Shared(usize),
    Host(HostBlock),
}

impl Opencl {
    fn set<T>(&self, kernel: usize, index: u32, value: &T) -> Result<()> {
        call!(self.api, clSetKernelArg(kernel, index, size_of::<T>(), ptr::from_ref(value).cast()))
    }

    /// A block, and the offset in it of `bytes` from its `start`th vector.
    fn place(&self, block: usize, start: usize, bytes: usize) -> (&Block, usize) {
        let (block, size) = &self.blocks[block];
        assert!(start * VECTOR + bytes <= *size);
        (block, start * VECTOR)
    }

    /// The size of a group never changes, since some runtimes compile a kernel anew for each.
    fn launch(&self, kernel: usize, threads: usize, times: usize) -> Result<Ran> {
        let (api, threads, mut events) = (self.api, threads.next_multiple_of(self.group), Made(Vec::new()));
        for _ in 0..times {
            let mut event = 0;
            call!(
                api,
                clEnqueueNDRangeKernel(self.queue, kernel, 1, 0, &threads, &self.group, 0, 0, &mut event)
            )?;
            events.keep(event, api.clReleaseEvent);
        }
        call!(api, clFinish(self.queue))?;
        let mut time = Duration::ZERO;
        for &(event, _) in &events.0 {
            let (mut start, mut end) = (0, 0);
            call!(api, clGetEventProfilingInfo(event, COMMAND_START, 8, &mut start, 0))?;
            call!(api, clGetEventProfilingInfo(event, COMMAND_END, 8, &mut end, 0))?;
            time += Duration::from_nanos(end.saturating_sub(start));
        }
        Ok(Ran { kernels: times as u64, time })
    }

    fn copy_shared(&self, to: usize, from: usize, bytes: usize) -> Result<()> {
        let svm = loaded(&SVM)?;
        call!(svm, clEnqueueSVMMemcpy(self.queue, 1, to, from, bytes, 0, 0, 0))
    }
}

impl Engine for Opencl {
    /// OpenCL does not say how much is in use.
    fn free_bytes(&self) -> Result<u64> {
        Ok(self.api.number(self.device, query::MEMORY))
    }

    fn largest_block(&self) -> usize {
        self.api.size(self.device, query::LARGEST_ALLOCATION).clamp(1 << 20, 1 << 30)
    }

    fn most_passes(&self) -> usize {
        256
    }

    fn add_block(&mut self, memory: Memory, bytes: usize) -> Result<()> {
        let block = match memory {
            Memory::Device | Memory::Pinned => {
                let flags = if memory == Memory::Pinned { READ_WRITE | ALLOC_HOST_PTR } else { READ_WRITE };
                let buffer = make!(self.api, clCreateBuffer(self.context, flags, bytes, 0))?;
                Block::Buffer(self.made.keep(buffer, self.api.clReleaseMemObject))
            }
            Memory::Managed => {
                // SAFETY: the context is ours.
                let address = unsafe { (loaded(&SVM)?.clSVMAlloc)(self.context, READ_WRITE, bytes, 0) };
                ensure!(address != 0, "clSVMAlloc is out of memory; give a smaller --size");
                Block::Shared(address)
            }
            Memory::Malloc => Block::Host(HostBlock::new(bytes)?),
        };
        self.blocks.push((block, bytes));
        Ok(())
    }

    fn write(&mut self, block: usize, start: usize, words: &[u32]) -> Result<bool> {
        let (from, bytes) = (words.as_ptr(), size_of_val(words));
        match self.place(block, start, bytes) {
            (&Block::Buffer(buffer), at) => {
                call!(self.api, clEnqueueWriteBuffer(self.queue, buffer, 1, at, bytes, from, 0, 0, 0))?;
            }
            (Block::Shared(address), at) => {
                self.copy_shared(address + at, from.expose_provenance(), bytes)?
            }
            (Block::Host(host), at) => {
                // SAFETY: `place` has checked that the block holds them, and no kernel is running.
                unsafe { from.copy_to(ptr::with_exposed_provenance_mut(host.address + at), words.len()) }
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn read(&mut self, block: usize, start: usize, words: &mut [u32]) -> Result<bool> {
        let (bytes, to) = (size_of_val(words), words.as_mut_ptr());
        match self.place(block, start, bytes) {
            (&Block::Buffer(buffer), at) => {
                call!(self.api, clEnqueueReadBuffer(self.queue, buffer, 1, at, bytes, to, 0, 0, 0))?;
            }
            (Block::Shared(address), at) => self.copy_shared(to.expose_provenance(), address + at, bytes)?,
            (Block::Host(host), at) => {
                // SAFETY: as in `write`.
                unsafe { to.copy_from(ptr::with_exposed_provenance(host.address + at), words.len()) }
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn spin(&mut self, rounds: u32) -> Result<Ran> {
        self.set(self.spin, 1, &rounds)?;
        self.launch(self.spin, self.threads, 1)
    }

    fn sweep(&mut self, Stretch { block, start, count }: Stretch, passes: usize) -> Result<Ran> {
        match self.place(block, start, count * VECTOR).0 {
            Block::Buffer(buffer) => self.set(self.sweep, 0, buffer)?,
            Block::Shared(address) | Block::Host(HostBlock { address, .. }) => {
                let svm = loaded(&SVM)?;
                call!(svm, clSetKernelArgSVMPointer(self.sweep, 0, *address))?;
            }
        }
        self.set(self.sweep, 1, &start)?;
        self.set(self.sweep, 2, &count)?;
        self.launch(self.sweep, count, passes)
    }
}

impl Drop for Opencl {
    fn drop(&mut self) {
        // After an error a kernel may still be running.
        let _ = call!(self.api, clFinish(self.queue));
        for (block, _) in &self.blocks {
            if let (Block::Shared(address), Ok(svm)) = (block, &*SVM) {
                // SAFETY: it came from `clSVMAlloc` in this context, and is not used again.
                unsafe { (svm.clSVMFree)(self.context, *address) };
            }
        }
    }
}
