//! What a load needs of a runtime, and the loading of its library.
#![allow(unsafe_code)]

use std::alloc::{self, Layout};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::Memory;

/// The bytes that a kernel's thread reads and writes at once: four words.
pub const VECTOR: usize = 16;

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Runtime {
    Cuda,
    Opencl,
}

#[derive(Clone, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Device {
    /// As `--device` takes it.
    #[serde(rename = "device")]
    pub name: String,
    pub model: String,
    pub runtime: Runtime,
    /// Its place among all of the runtime's devices, as a report's `localId` gives it.
    pub local_id: u32,
    pub memory_bytes: u64,
    pub memory_kinds: Vec<Memory>,
    /// Its memory is the host's.
    #[serde(skip)]
    pub is_integrated: bool,
    #[serde(skip)]
    pub is_cpu: bool,
    #[serde(skip)]
    pub is_nvidia: bool,
    /// The runtime's own name for it.
    #[serde(skip)]
    pub handle: usize,
}

/// Kernels that have ended, by the runtime's own clock.
pub struct Ran {
    pub kernels: u64,
    pub time: Duration,
}

/// A stretch of one block, in vectors.
#[derive(Clone, Copy)]
pub struct Stretch {
    pub block: usize,
    pub start: usize,
    pub count: usize,
}

/// An open device. Every call waits for its work, and dropping it frees all that it took.
pub trait Engine: Send {
    fn free_bytes(&self) -> Result<u64>;
    /// The most bytes in one block.
    fn largest_block(&self) -> usize;
    /// The most passes in one call of [`Self::sweep`].
    fn most_passes(&self) -> usize;
    fn add_block(&mut self, memory: Memory, bytes: usize) -> Result<()>;
    /// Puts words at the `start`th vector of a block. Says whether the runtime copied them, and not the host itself.
    fn write(&mut self, block: usize, start: usize, words: &[u32]) -> Result<bool>;
    /// The reverse of [`Self::write`].
    fn read(&mut self, block: usize, start: usize, words: &mut [u32]) -> Result<bool>;
    /// Keeps every multiprocessor computing for this many rounds.
    fn spin(&mut self, rounds: u32) -> Result<Ran>;
    /// Adds 1 to every word of the stretch, `passes` times over.
    fn sweep(&mut self, stretch: Stretch, passes: usize) -> Result<Ran>;
}

/// Declares a library's functions, which give a status unless a type follows them.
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
        // SAFETY: it came from `alloc` with this layout.
        unsafe { alloc::dealloc(std::ptr::with_exposed_provenance_mut(self.address), self.layout) }
    }
}

/// Exits without the runtimes' exit handlers, which would wait for the driver. The kernel frees the memory.
pub fn abandon(status: i32) -> ! {
    // SAFETY: it ends the process.
    unsafe { libc::_exit(status) }
}
