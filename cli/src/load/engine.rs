//! The interface that a load needs from a runtime, and the loading of the runtime's library.
#![allow(unsafe_code)]

use std::alloc::{self, Layout};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use serde::{Deserialize, Serialize};

use super::options::Memory;

/// The bytes that a kernel's thread reads and writes at once: four words.
pub const VECTOR: usize = 16;

#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Runtime {
    #[default]
    Cuda,
    Opencl,
}

#[derive(Clone, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Device {
    /// The name that `--device` takes.
    #[serde(rename = "device")]
    pub name: String,
    pub model: String,
    pub runtime: Runtime,
    /// The index among all of the runtime's devices, as a report's `localId` gives it.
    pub local_id: u32,
    pub memory_bytes: u64,
    pub memory_kinds: Vec<Memory>,
    /// Whether the device's memory is the host's.
    #[serde(skip)]
    pub is_integrated: bool,
    #[serde(skip)]
    pub is_cpu: bool,
    #[serde(skip)]
    pub is_nvidia: bool,
    /// The runtime's handle for the device.
    #[serde(skip)]
    pub handle: usize,
}

/// Completed kernels, and their time by the runtime's own clock.
pub struct KernelTime {
    pub kernels: u64,
    pub time: Duration,
}

/// A range of one block, in vectors.
#[derive(Clone, Copy)]
pub struct BlockRange {
    pub block: usize,
    pub start: usize,
    pub count: usize,
}

/// An open device. Every call waits for its work, and dropping the engine frees all that it allocated.
pub trait Engine: Send {
    fn free_bytes(&self) -> Result<u64>;
    fn max_block_bytes(&self) -> usize;
    /// The most passes in one call of [`Self::sweep`].
    fn max_passes(&self) -> usize;
    fn add_block(&mut self, memory: Memory, bytes: usize) -> Result<()>;
    /// Writes words at the `start`th vector of a block. Returns whether the runtime copied them, and not the host.
    fn write(&mut self, block: usize, start: usize, words: &[u32]) -> Result<bool>;
    /// The reverse of [`Self::write`].
    fn read(&mut self, block: usize, start: usize, words: &mut [u32]) -> Result<bool>;
    /// Keeps every multiprocessor computing for this many rounds.
    fn spin(&mut self, rounds: u32) -> Result<KernelTime>;
    /// Adds 1 to every word of the range, `passes` times.
    fn sweep(&mut self, range: BlockRange, passes: usize) -> Result<KernelTime>;
}

/// Declares a library's functions. Each returns a status code, unless another type is given.
macro_rules! functions {
    ($table:ident { $($name:ident($($argument:ty),*) $(-> $result:ty)?;)* }) => {
        #[allow(non_snake_case, clippy::type_complexity)]
        struct $table {
            $($name: unsafe extern "C" fn($($argument),*) -> functions!(@result $($result)?),)*
        }

        impl $table {
            /// The library is never unloaded, since its threads may outlive our use of it.
            fn load(file: &str) -> Result<Self, String> {
                // SAFETY: loading the vendor's library is what its programs do, and each type is its header's.
                unsafe {
                    let library = libloading::Library::new(file).map_err(|error| error.to_string())?;
                    let library = std::mem::ManuallyDrop::new(library);
                    Ok(Self {
                        $($name: *library.get(stringify!($name).as_bytes()).map_err(|error| error.to_string())?,)*
                    })
                }
            }
        }
    };
    (@result) => { i32 };
    (@result $result:ty) => { $result };
}
pub(super) use functions;

pub fn loaded<T>(table: &'static Result<T, String>) -> Result<&'static T> {
    table.as_ref().map_err(|why| anyhow!("{why}"))
}

type Release = unsafe extern "C" fn(usize) -> i32;

/// A runtime's handles, which are released in reverse order when this is dropped.
#[derive(Default)]
pub struct Handles(pub Vec<(usize, Release)>);

impl Handles {
    pub fn keep(&mut self, handle: usize, release: Release) -> usize {
        self.0.push((handle, release));
        handle
    }
}

impl Drop for Handles {
    fn drop(&mut self) {
        for &(handle, release) in self.0.iter().rev() {
            // SAFETY: `release` is the function that frees this handle, which is not used again.
            unsafe { release(handle) };
        }
    }
}

/// Memory from the host's allocator, which no one has touched yet.
pub struct HostBlock {
    pub address: usize,
    layout: Layout,
}

impl HostBlock {
    pub fn new(bytes: usize) -> Result<Self> {
        let layout = Layout::from_size_align(bytes.max(VECTOR), 4096).context("the size is too large")?;
        // SAFETY: the size is not zero.
        let address = unsafe { alloc::alloc(layout) }.expose_provenance();
        ensure!(address != 0, "the host has no memory left; give a smaller --size");
        Ok(Self { address, layout })
    }
}

impl Drop for HostBlock {
    fn drop(&mut self) {
        // SAFETY: the address came from `alloc` with this layout.
        unsafe { alloc::dealloc(std::ptr::with_exposed_provenance_mut(self.address), self.layout) }
    }
}

/// Exits without the runtimes' exit handlers, which would wait for the driver. The kernel frees the memory.
pub fn exit_now(status: i32) -> ! {
    // SAFETY: `_exit` has no precondition.
    unsafe { libc::_exit(status) }
}
