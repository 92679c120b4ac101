//! What lies under the layer in one loader, and the questions that the adapter asks of it.

use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::Relaxed;

use super::constants::*;
use super::{Handle, address, succeeded};

/// The length of OpenCL 3.0's dispatch table. A loader's may be shorter or longer.
pub const ENTRIES: usize = 149;

/// One for each loader in the process. `calls` gives each its own entry points.
#[unsafe(link_section = ".bss.tables")]
pub static LOADERS: [Next; 4] = [const { Next([const { AtomicUsize::new(0) }; ENTRIES]) }; 4];

/// A copy of a dispatch table. `calls` gives it a method for each call.
pub struct Next(pub [AtomicUsize; ENTRIES]);

/// One of the `clGet...Info` methods.
pub type Getter = unsafe fn(&Next, Handle, usize, usize, usize, usize) -> usize;

/// A type of which any bytes are a value.
pub trait Plain: Default {}
impl Plain for i32 {}
impl Plain for u32 {}
impl Plain for u64 {}
impl Plain for usize {}
impl Plain for [u8; 16] {}
impl Plain for [u32; 4] {}
impl Plain for [u32; 6] {}

impl Next {
    #[inline(always)]
    pub fn entry(&self, index: usize) -> usize {
        self.0.get(index).map_or(0, |entry| entry.load(Relaxed))
    }

    #[inline]
    pub fn info<T: Plain>(&self, getter: Getter, object: Handle, name: u32) -> Option<T> {
        let mut value = T::default();
        // SAFETY: the runtime writes no more than the size given.
        let result = unsafe { getter(self, object, name as usize, size_of::<T>(), address(&mut value), 0) };
        succeeded(result).then_some(value)
    }

    /// An answer that is an array. It is empty if the query fails, or if `room` is too small.
    pub fn list<'a, T, const N: usize>(
        &self,
        getter: Getter,
        object: Handle,
        name: u32,
        room: &'a mut [T; N],
    ) -> &'a [T] {
        let mut size = 0_usize;
        // SAFETY: the runtime writes no more than the size given, and every `T` here is an integer.
        let result = unsafe {
            getter(self, object, name as usize, size_of_val(room), address(room), address(&mut size))
        };
        room.get(..size / size_of::<T>()).filter(|_| succeeded(result)).unwrap_or_default()
    }

    pub fn status(&self, event: Handle) -> Option<i32> {
        self.info(Self::clGetEventInfo, event, CL_EVENT_COMMAND_EXECUTION_STATUS)
    }

    pub fn platforms<'a>(&self, room: &'a mut [Handle; 32]) -> &'a [Handle] {
        let mut count = 0_u32;
        // SAFETY: the runtime writes no more than the number given.
        let result = unsafe { self.clGetPlatformIDs(room.len(), address(room), address(&mut count)) };
        listed(room, count, result)
    }

    pub fn devices<'a>(&self, platform: Handle, room: &'a mut [Handle; 128]) -> &'a [Handle] {
        let mut count = 0_u32;
        // SAFETY: the runtime writes no more than the number given.
        let result = unsafe {
            self.clGetDeviceIDs(platform, CL_DEVICE_TYPE_ALL, room.len(), address(room), address(&mut count))
        };
        listed(room, count, result)
    }
}

fn listed(room: &[Handle], count: u32, result: usize) -> &[Handle] {
    if succeeded(result) { room.get(..count as usize).unwrap_or(room) } else { &[] }
}
