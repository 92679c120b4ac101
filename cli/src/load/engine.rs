//! The interface that a load needs from a runtime, and the loading of the runtime's library.
#![allow(unsafe_code)]

use std::ptr;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use itertools::Itertools;
use memmap2::MmapMut;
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

impl Device {
    /// The kinds of memory, as `--memory` takes them.
    pub fn kinds(&self) -> String {
        self.memory_kinds.iter().join(", ")
    }
}

/// Completed kernels, and their time by the runtime's own clock.
pub struct KernelTime {
    pub kernels: u64,
    pub time: Duration,
}

/// One allocation of an [`Engine`]'s.
pub struct Block {
    pub memory: Memory,
    /// The address, or the runtime's handle where it gives no address.
    pub handle: usize,
    bytes: usize,
    /// Whether the host reads and writes at that address itself.
    is_direct: bool,
    _pages: Option<MmapMut>,
}

impl Block {
    /// The block must be used with no other engine, and dropped after this one.
    pub fn new(engine: &mut dyn Engine, memory: Memory, bytes: usize) -> Result<Self> {
        let pages = (memory == Memory::Malloc).then(|| MmapMut::map_anon(bytes)).transpose();
        let mut pages = pages.ok().context("the host has no memory left; give a smaller --size")?;
        let (handle, is_direct) = match &mut pages {
            Some(pages) => (pages.as_mut_ptr().expose_provenance(), true),
            None => engine.allocate(memory, bytes)?,
        };
        Ok(Self { memory, handle, bytes, is_direct, _pages: pages })
    }

    /// The offset of the `start`th vector. Panics unless the block has `bytes` from there on.
    pub fn offset(&self, start: usize, bytes: usize) -> usize {
        assert!(start * VECTOR + bytes <= self.bytes);
        start * VECTOR
    }

    /// Copies words to or from the `start`th vector. Returns whether the runtime copied them, and not the host.
    pub fn copy(&self, engine: &dyn Engine, way: Direction, start: usize, words: &mut [u32]) -> Result<bool> {
        let offset = self.offset(start, size_of_val(words));
        if !self.is_direct {
            return engine.copy(way, self, offset, words).map(|()| true);
        }
        let place = ptr::with_exposed_provenance_mut(self.handle + offset);
        // SAFETY: `offset` has checked that the block holds that many words, and no kernel is running.
        let own = unsafe { std::slice::from_raw_parts_mut(place, words.len()) };
        if way == Direction::ToDevice {
            own.copy_from_slice(words)
        } else {
            words.copy_from_slice(own)
        }
        Ok(false)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Direction {
    ToDevice,
    ToHost,
}

/// An open device. Every call waits for its work, and dropping the engine frees all that it allocated.
pub trait Engine: Send {
    fn free_bytes(&self) -> Result<u64>;
    /// The most bytes in one block, and the most passes in one call of [`Self::sweep`].
    fn limits(&self) -> (usize, usize);
    /// Gives an address or a handle, and whether the host reads and writes there itself.
    fn allocate(&mut self, memory: Memory, bytes: usize) -> Result<(usize, bool)>;
    /// For [`Block::copy`], which checks the range.
    fn copy(&self, way: Direction, block: &Block, offset: usize, words: &mut [u32]) -> Result<()>;
    /// Keeps every multiprocessor computing for this many rounds.
    fn spin(&mut self, rounds: u32) -> Result<KernelTime>;
    /// Adds 1 to every word of `count` vectors from the `start`th, `passes` times.
    fn sweep(&mut self, block: &Block, start: usize, count: usize, passes: usize) -> Result<KernelTime>;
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

/// Calls a function of the table, and has the calling module's `check` judge its status.
macro_rules! call {
    ($api:expr, $name:ident($($argument:expr),*)) => {
        // SAFETY: each handle is one that the runtime gave and we still hold, and each pointer covers its size.
        check(stringify!($name), unsafe { ($api.$name)($($argument),*) })
    };
}
pub(super) use call;

pub fn loaded<T>(table: &'static Result<T, String>) -> Result<&'static T> {
    table.as_ref().map_err(|why| anyhow!("{why}"))
}

/// Releases a runtime's objects, the latest first, when it is dropped.
#[derive(Default)]
pub struct Handles(Vec<Box<dyn FnOnce() + Send>>);

impl Handles {
    pub fn keep<T>(&mut self, release: impl FnOnce() -> T + Send + 'static) {
        self.0.push(Box::new(|| drop(release())));
    }

    /// Keeps a handle that `release` frees, and gives it back.
    pub fn own(&mut self, handle: usize, release: unsafe extern "C" fn(usize) -> i32) -> usize {
        // SAFETY: `release` is the function that frees this handle, which is not used again.
        self.keep(move || unsafe { release(handle) });
        handle
    }
}

impl Drop for Handles {
    fn drop(&mut self) {
        self.0.drain(..).rev().for_each(|release| release());
    }
}
