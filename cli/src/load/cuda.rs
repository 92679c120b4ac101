//! A load through CUDA's driver API. Handles and addresses are machine words.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_void};
use std::ptr;
use std::sync::LazyLock;
use std::time::Duration;

use anyhow::{Result, bail};

use super::engine::{
    BlockRange, Device, Engine, Handles, HostBlock, KernelTime, Runtime, VECTOR, functions, loaded,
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

macro_rules! call {
    ($api:expr, $name:ident($($argument:expr),*)) => {
        // SAFETY: each handle is one that the driver gave and we still hold, and each pointer covers its size.
        $api.check(stringify!($name), unsafe { ($api.$name)($($argument),*) })
    };
}

impl Api {
    fn check(&self, call: &str, code: i32) -> Result<()> {
        let mut name = ptr::null();
        match code {
            0 => Ok(()),
            OUT_OF_MEMORY => {
                bail!("{call} is out of memory; give a smaller --size, or see who else uses the device")
            }
            // SAFETY: on success the name is a static C string.
            _ if unsafe { (self.cuGetErrorName)(code, &mut name) } == 0 => {
                // SAFETY: as above.
                bail!("{call} failed with {}", unsafe { CStr::from_ptr(name) }.to_string_lossy())
            }
            _ => bail!("{call} failed with error {code}"),
        }
    }

    fn attribute(&self, device: i32, attribute: i32) -> Result<u32> {
        let mut value = 0;
        call!(self, cuDeviceGetAttribute(&mut value, attribute, device))?;
        Ok(value.try_into()?)
    }
}

pub fn is_installed() -> bool {
    API.is_ok()
}

pub fn devices() -> Result<Vec<Device>> {
    let (api, mut count) = (loaded(&API)?, 0);
    call!(api, cuInit(0))?;
    call!(api, cuDeviceGetCount(&mut count))?;
    let describe = |ordinal: i32| {
        let (mut device, mut model, mut memory_bytes) = (0, [0; 256], 0);
        call!(api, cuDeviceGet(&mut device, ordinal))?;
        call!(api, cuDeviceGetName(model.as_mut_ptr(), 255, device))?;
        call!(api, cuDeviceTotalMem_v2(&mut memory_bytes, device))?;
        let has = |attribute| api.attribute(device, attribute).is_ok_and(|value| value != 0);
        let others = KINDS.into_iter().filter(|&(_, attribute)| has(attribute)).map(|(kind, _)| kind);
        Ok(Device {
            name: format!("cuda:{ordinal}"),
            model: CStr::from_bytes_until_nul(&model)?.to_string_lossy().into_owned(),
            runtime: Runtime::Cuda,
            local_id: ordinal.try_into()?,
            memory_bytes,
            memory_kinds: [Memory::Device].into_iter().chain(others).collect(),
            is_integrated: has(INTEGRATED),
            is_cpu: false,
            is_nvidia: true,
            handle: device.try_into()?,
        })
    };
    (0..count).map(describe).collect()
}

pub fn open(device: &Device) -> Result<Box<dyn Engine>> {
    let (api, device, mut context) = (loaded(&API)?, device.handle.try_into()?, 0);
    let groups = api.attribute(device, MULTIPROCESSORS)? * GROUPS_PER_UNIT;
    call!(api, cuDevicePrimaryCtxRetain(&mut context, device))?;
    let mut cuda = Cuda {
        api,
        device,
        context,
        groups,
        module: 0,
        spin: 0,
        sweep: 0,
        sink: 0,
        events: [0; 2],
        launched: Vec::new(),
        blocks: Vec::new(),
        handles: Handles::default(),
    };
    cuda.make_current()?;
    call!(api, cuModuleLoadData(&mut cuda.module, KERNELS.as_ptr()))?;
    cuda.handles.keep(cuda.module, api.cuModuleUnload);
    call!(api, cuModuleGetFunction(&mut cuda.spin, cuda.module, c"spin".as_ptr()))?;
    call!(api, cuModuleGetFunction(&mut cuda.sweep, cuda.module, c"sweep".as_ptr()))?;
    call!(api, cuMemAlloc_v2(&mut cuda.sink, VECTOR))?;
    cuda.handles.keep(cuda.sink, api.cuMemFree_v2);
    for event in &mut cuda.events {
        call!(api, cuEventCreate(event, BLOCKING_SYNC))?;
        cuda.handles.keep(*event, api.cuEventDestroy_v2);
    }
    Ok(Box::new(cuda))
}

struct Cuda {
    api: &'static Api,
    device: i32,
    context: usize,
    groups: u32,
    module: usize,
    spin: usize,
    sweep: usize,
    sink: usize,
    events: [usize; 2],
    /// The kernels that have run before.
    launched: Vec<usize>,
    blocks: Vec<Block>,
    handles: Handles,
}

/// Host and device have one address space, so one address serves both.
struct Block {
    memory: Memory,
    address: usize,
    bytes: usize,
    _host: Option<HostBlock>,
}

impl Cuda {
    /// Makes the context current, since the engine is opened on one thread and used on another.
    fn make_current(&self) -> Result<()> {
        call!(self.api, cuCtxSetCurrent(self.context))
    }

    /// The address of `bytes` at the `start`th vector of a block, and whether only the device can reach them.
    fn locate(&self, block: usize, start: usize, bytes: usize) -> (usize, bool) {
        let block = &self.blocks[block];
        assert!(start * VECTOR + bytes <= block.bytes);
        (block.address + start * VECTOR, block.memory == Memory::Device)
    }

    fn enqueue(&self, kernel: usize, arguments: &[*const c_void]) -> Result<()> {
        call!(
            self.api,
            cuLaunchKernel(kernel, self.groups, 1, 1, GROUP_SIZE, 1, 1, 0, 0, arguments.as_ptr(), 0)
        )
    }

    /// The events also time the launch, and a kernel's first launch is slow: the driver loads it, and a profiler sets
    /// itself up. So a warm-up launch with the arguments `no_work` comes before the events.
    fn launch(
        &mut self,
        kernel: usize,
        arguments: &[*const c_void],
        no_work: &[*const c_void],
    ) -> Result<KernelTime> {
        let (api, [before, after], mut milliseconds) = (self.api, self.events, 0.0);
        let is_first = !self.launched.contains(&kernel);
        if is_first {
            self.enqueue(kernel, no_work)?;
            self.launched.push(kernel);
        }
        call!(api, cuEventRecord(before, 0))?;
        self.enqueue(kernel, arguments)?;
        call!(api, cuEventRecord(after, 0))?;
        call!(api, cuEventSynchronize(after))?;
        call!(api, cuEventElapsedTime(&mut milliseconds, before, after))?;
        Ok(KernelTime {
            kernels: 1 + u64::from(is_first),
            time: Duration::try_from_secs_f64(f64::from(milliseconds) / 1e3)?,
        })
    }
}

fn argument<T>(value: &T) -> *const c_void {
    ptr::from_ref(value).cast()
}

impl Engine for Cuda {
    fn free_bytes(&self) -> Result<u64> {
        let (mut free, mut total) = (0, 0);
        self.make_current()?;
        call!(self.api, cuMemGetInfo_v2(&mut free, &mut total))?;
        Ok(free)
    }

    fn max_block_bytes(&self) -> usize {
        usize::MAX
    }

    fn max_passes(&self) -> usize {
        u32::MAX as usize
    }

    fn add_block(&mut self, memory: Memory, bytes: usize) -> Result<()> {
        self.make_current()?;
        let host = (memory == Memory::Malloc).then(|| HostBlock::new(bytes)).transpose()?;
        let mut address = host.as_ref().map_or(0, |host| host.address);
        match memory {
            Memory::Device => call!(self.api, cuMemAlloc_v2(&mut address, bytes))?,
            Memory::Managed => call!(self.api, cuMemAllocManaged(&mut address, bytes, ATTACH_GLOBAL))?,
            Memory::Pinned => call!(self.api, cuMemHostAlloc(&mut address, bytes, DEVICE_MAP))?,
            Memory::Malloc => {}
        }
        if host.is_none() {
            let free = if memory == Memory::Pinned { self.api.cuMemFreeHost } else { self.api.cuMemFree_v2 };
            self.handles.keep(address, free);
        }
        self.blocks.push(Block { memory, address, bytes, _host: host });
        Ok(())
    }

    fn write(&mut self, block: usize, start: usize, words: &[u32]) -> Result<bool> {
        let (address, on_device) = self.locate(block, start, size_of_val(words));
        if on_device {
            call!(self.api, cuMemcpyHtoD_v2(address, words.as_ptr(), size_of_val(words)))?;
        } else {
            // SAFETY: `locate` has checked that the block holds them, and no kernel is running.
            unsafe { words.as_ptr().copy_to(ptr::with_exposed_provenance_mut(address), words.len()) }
        }
        Ok(on_device)
    }

    fn read(&mut self, block: usize, start: usize, words: &mut [u32]) -> Result<bool> {
        let (address, on_device) = self.locate(block, start, size_of_val(words));
        if on_device {
            call!(self.api, cuMemcpyDtoH_v2(words.as_mut_ptr(), address, size_of_val(words)))?;
        } else {
            // SAFETY: as in `write`.
            unsafe { words.as_mut_ptr().copy_from(ptr::with_exposed_provenance(address), words.len()) }
        }
        Ok(on_device)
    }

    fn spin(&mut self, rounds: u32) -> Result<KernelTime> {
        let sink = self.sink;
        self.launch(self.spin, &[argument(&sink), argument(&rounds)], &[argument(&sink), argument(&1u32)])
    }

    fn sweep(&mut self, BlockRange { block, start, count }: BlockRange, passes: usize) -> Result<KernelTime> {
        let (first, passes) = (self.locate(block, start, count * VECTOR).0, u32::try_from(passes)?);
        let with = |count: &usize| [argument(&first), argument(count), argument(&passes)];
        self.launch(self.sweep, &with(&count), &with(&0))
    }
}

impl Drop for Cuda {
    fn drop(&mut self) {
        let _ = self.make_current();
        drop(std::mem::take(&mut self.handles));
        let _ = call!(self.api, cuDevicePrimaryCtxRelease_v2(self.device));
    }
}
