//! A load through CUDA's driver API. Handles and addresses are machine words.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_void};
use std::ptr;
use std::sync::LazyLock;
use std::time::Duration;

use anyhow::{Result, bail};

use super::engine::{
    Block, Device, Direction, Engine, Handles, KernelTime, Runtime, VECTOR, call, functions, loaded,
};
use super::options::Memory;

const KERNELS: &str = concat!(include_str!("kernels.ptx"), "\0");
const OUT_OF_MEMORY: i32 = 2;
const MULTIPROCESSORS: i32 = 16;
const INTEGRATED: i32 = 18;
/// Each kind of memory beside the device's own, with the attribute that says whether kernels can use it.
const KINDS: [(Memory, i32); 3] = [(Memory::Managed, 83), (Memory::Pinned, 19), (Memory::Malloc, 88)];
const ATTACH_GLOBAL: u32 = 1;
const DEVICE_MAP: u32 = 2;
const BLOCKING_SYNC: u32 = 1;
/// The whole grid is resident at once, so that each pass goes over the whole range and not a cached part.
const GROUPS_PER_UNIT: u32 = 4;
const GROUP_SIZE: u32 = 256;

functions!(Api {
    cuInit(u32);
    cuGetErrorName(i32, &mut *const c_char);
    cuDeviceGetCount(&mut i32);
    cuDeviceGet(&mut i32, i32);
    cuDeviceGetName(*mut u8, i32, i32);
    cuDeviceGetAttribute(&mut i32, i32, i32);
    cuDeviceTotalMem_v2(&mut u64, i32);
    cuDevicePrimaryCtxRetain(&mut usize, i32);
    cuDevicePrimaryCtxRelease_v2(i32);
    cuCtxSetCurrent(usize);
    cuModuleLoadData(&mut usize, *const u8);
    cuModuleGetFunction(&mut usize, usize, *const c_char);
    cuModuleUnload(usize);
    cuMemGetInfo_v2(&mut u64, &mut u64);
    cuMemAlloc_v2(&mut usize, usize);
    cuMemAllocManaged(&mut usize, usize, u32);
    cuMemHostAlloc(&mut usize, usize, u32);
    cuMemFree_v2(usize);
    cuMemFreeHost(usize);
    cuMemcpyHtoD_v2(usize, *const u32, usize);
    cuMemcpyDtoH_v2(*mut u32, usize, usize);
    cuEventCreate(&mut usize, u32);
    cuEventRecord(usize, usize);
    cuEventSynchronize(usize);
    cuEventElapsedTime(&mut f32, usize, usize);
    cuEventDestroy_v2(usize);
    cuLaunchKernel(usize, u32, u32, u32, u32, u32, u32, u32, usize, *const *const c_void, usize);
});

static API: LazyLock<Result<Api, String>> = LazyLock::new(|| Api::load("libcuda.so.1"));

/// Like `call!`, for a function that gives its result through its first argument.
macro_rules! get {
    ($api:expr, $name:ident($($argument:expr),*)) => {{
        let mut result = Default::default();
        call!($api, $name(&mut result $(, $argument)*)).map(|()| result)
    }};
}

fn check(call: &str, code: i32) -> Result<()> {
    let mut name = ptr::null();
    match code {
        0 => Ok(()),
        OUT_OF_MEMORY => {
            bail!("{call} is out of memory; give a smaller --size, or see who else uses the device")
        }
        // SAFETY: on success the name is a static C string.
        _ if unsafe { (loaded(&API)?.cuGetErrorName)(code, &mut name) } == 0 => {
            // SAFETY: as above.
            bail!("{call} failed with {}", unsafe { CStr::from_ptr(name) }.to_string_lossy())
        }
        _ => bail!("{call} failed with error {code}"),
    }
}

pub fn is_installed() -> bool {
    API.is_ok()
}

pub fn devices() -> Result<Vec<Device>> {
    let api = loaded(&API)?;
    call!(api, cuInit(0))?;
    let describe = |ordinal: i32| {
        let (device, mut model) = (get!(api, cuDeviceGet(ordinal))?, [0; 256]);
        call!(api, cuDeviceGetName(model.as_mut_ptr(), 255, device))?;
        let has =
            |attribute| get!(api, cuDeviceGetAttribute(attribute, device)).is_ok_and(|value| value != 0);
        let others = KINDS.into_iter().filter(|&(_, attribute)| has(attribute)).map(|(kind, _)| kind);
        Ok(Device {
            name: format!("cuda:{ordinal}"),
            model: CStr::from_bytes_until_nul(&model)?.to_string_lossy().into_owned(),
            runtime: Runtime::Cuda,
            local_id: ordinal.try_into()?,
            memory_bytes: get!(api, cuDeviceTotalMem_v2(device))?,
            memory_kinds: [Memory::Device].into_iter().chain(others).collect(),
            is_integrated: has(INTEGRATED),
            is_cpu: false,
            is_nvidia: true,
            handle: device.try_into()?,
        })
    };
    (0..get!(api, cuDeviceGetCount())?).map(describe).collect()
}

pub fn open(device: &Device) -> Result<Box<dyn Engine>> {
    let (api, device, mut handles) = (loaded(&API)?, device.handle.try_into()?, Handles::default());
    let groups = u32::try_from(get!(api, cuDeviceGetAttribute(MULTIPROCESSORS, device))?)? * GROUPS_PER_UNIT;
    let context = get!(api, cuDevicePrimaryCtxRetain(device))?;
    handles.keep(move || call!(api, cuDevicePrimaryCtxRelease_v2(device)));
    call!(api, cuCtxSetCurrent(context))?;
    let module = handles.own(get!(api, cuModuleLoadData(KERNELS.as_ptr()))?, api.cuModuleUnload);
    let spin = get!(api, cuModuleGetFunction(module, c"spin".as_ptr()))?;
    let sweep = get!(api, cuModuleGetFunction(module, c"sweep".as_ptr()))?;
    let sink = handles.own(get!(api, cuMemAlloc_v2(VECTOR))?, api.cuMemFree_v2);
    let mut event =
        || get!(api, cuEventCreate(BLOCKING_SYNC)).map(|it| handles.own(it, api.cuEventDestroy_v2));
    let events = [event()?, event()?];
    Ok(Box::new(Cuda { api, context, groups, spin, sweep, sink, events, launched: Vec::new(), handles }))
}

struct Cuda {
    api: &'static Api,
    context: usize,
    groups: u32,
    spin: usize,
    sweep: usize,
    sink: usize,
    events: [usize; 2],
    /// The kernels that have run before.
    launched: Vec<usize>,
    handles: Handles,
}

impl Cuda {
    /// Makes the context current, since the engine is opened on one thread and used on another.
    fn make_current(&self) -> Result<()> {
        call!(self.api, cuCtxSetCurrent(self.context))
    }

    fn enqueue(&self, kernel: usize, arguments: &[*const c_void]) -> Result<()> {
        let Self { api, groups, .. } = *self;
        call!(api, cuLaunchKernel(kernel, groups, 1, 1, GROUP_SIZE, 1, 1, 0, 0, arguments.as_ptr(), 0))
    }

    /// The events also time the launch, and a kernel's first launch is slow: the driver loads it, and a profiler sets
    /// itself up. So a warm-up launch with the arguments `no_work` comes before the events.
    fn launch(
        &mut self,
        kernel: usize,
        arguments: &[*const c_void],
        no_work: &[*const c_void],
    ) -> Result<KernelTime> {
        let (api, [before, after]) = (self.api, self.events);
        let is_first = !self.launched.contains(&kernel);
        if is_first {
            self.make_current()?;
            self.enqueue(kernel, no_work)?;
            self.launched.push(kernel);
        }
        call!(api, cuEventRecord(before, 0))?;
        self.enqueue(kernel, arguments)?;
        call!(api, cuEventRecord(after, 0))?;
        call!(api, cuEventSynchronize(after))?;
        let time =
            Duration::try_from_secs_f64(f64::from(get!(api, cuEventElapsedTime(before, after))?) / 1e3)?;
        Ok(KernelTime { kernels: 1 + u64::from(is_first), time })
    }
}

fn argument<T>(value: &T) -> *const c_void {
    ptr::from_ref(value).cast()
}

impl Engine for Cuda {
    fn free_bytes(&self) -> Result<u64> {
        self.make_current()?;
        get!(self.api, cuMemGetInfo_v2(&mut 0))
    }

    fn limits(&self) -> (usize, usize) {
        (usize::MAX, u32::MAX as usize)
    }

    /// Host and device have one address space, so one address serves both.
    fn allocate(&mut self, memory: Memory, bytes: usize) -> Result<(usize, bool)> {
        self.make_current()?;
        let api = self.api;
        let (address, free) = match memory {
            Memory::Managed => (get!(api, cuMemAllocManaged(bytes, ATTACH_GLOBAL))?, api.cuMemFree_v2),
            Memory::Pinned => (get!(api, cuMemHostAlloc(bytes, DEVICE_MAP))?, api.cuMemFreeHost),
            _ => (get!(api, cuMemAlloc_v2(bytes))?, api.cuMemFree_v2),
        };
        Ok((self.handles.own(address, free), memory != Memory::Device))
    }

    fn copy(&self, way: Direction, block: &Block, offset: usize, words: &mut [u32]) -> Result<()> {
        let (address, bytes) = (block.handle + offset, size_of_val(words));
        match way {
            Direction::ToDevice => call!(self.api, cuMemcpyHtoD_v2(address, words.as_ptr(), bytes)),
            Direction::ToHost => call!(self.api, cuMemcpyDtoH_v2(words.as_mut_ptr(), address, bytes)),
        }
    }

    fn spin(&mut self, rounds: u32) -> Result<KernelTime> {
        let sink = self.sink;
        self.launch(self.spin, &[argument(&sink), argument(&rounds)], &[argument(&sink), argument(&1u32)])
    }

    fn sweep(&mut self, block: &Block, start: usize, count: usize, passes: usize) -> Result<KernelTime> {
        let (first, passes) = (block.handle + block.offset(start, count * VECTOR), u32::try_from(passes)?);
        let with = |count: &usize| [argument(&first), argument(count), argument(&passes)];
        self.launch(self.sweep, &with(&count), &with(&0))
    }
}

impl Drop for Cuda {
    fn drop(&mut self) {
        // The handles are released after this.
        let _ = self.make_current();
    }
}
