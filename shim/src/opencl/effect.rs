//! What each command counts for. These run only once the runtime has accepted the arguments.

use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::Relaxed;

use gputally_abi::codes::{Bytes, Work};

use super::constants::*;
use super::next::Next;
use super::table::Table;
use super::tracking::Tracking;
use super::{Call, Handle, narrow, read, report_partial, succeeded};
use crate::device::WorkCounter;
use crate::kernels::Kernel;
use crate::os::memory::{Lazy, Zeroed};
use crate::process::Process;

#[derive(Clone, Copy)]
pub enum Action {
    Kernel,
    ToDevice,
    ToHost,
    WithinDevice,
    Fill,
}

impl Action {
    pub fn from_code(code: u8) -> Option<Self> {
        let all = [Self::Kernel, Self::ToDevice, Self::ToHost, Self::WithinDevice, Self::Fill];
        all.get(usize::from(code)).copied()
    }

    pub fn of(self, bytes: usize) -> Effect {
        Effect { action: self, bytes: bytes as u64, kernel: Kernel::OTHER }
    }
}

#[derive(Clone, Copy)]
pub struct Effect {
    pub action: Action,
    pub bytes: u64,
    pub kernel: Kernel,
}

impl Effect {
    pub fn record(self, counter: WorkCounter, times: Option<(u64, u64)>) {
        let (work, kind) = match self.action {
            Action::Kernel => {
                counter.record_kernel(self.kernel, times);
                return counter.record(Work::Kernel, times);
            }
            Action::ToDevice => (Work::Copy, Bytes::HostToDevice),
            Action::ToHost => (Work::Copy, Bytes::DeviceToHost),
            Action::WithinDevice => (Work::Copy, Bytes::DeviceToDevice),
            Action::Fill => (Work::Fill, Bytes::Filled),
        };
        counter.add_bytes(kind, self.bytes);
        counter.record(work, times);
    }
}

/// The launch of a kernel. A handle may come to mean another kernel, so its name is asked for each time.
pub fn launched(next: &Next, kernel: Handle) -> Effect {
    #[inline(never)]
    fn named<const ROOM: usize>(next: &Next, kernel: Handle) -> Option<Kernel> {
        let mut room = [0_u8; ROOM];
        let (_, name) =
            next.list(Next::clGetKernelInfo, kernel, CL_KERNEL_FUNCTION_NAME, &mut room).split_last()?;
        Some(Kernel::named(Process::existing()?, name))
    }

    let kernel = named::<128>(next, kernel).or_else(|| named::<4096>(next, kernel));
    Effect { kernel: kernel.unwrap_or(Kernel::OTHER), ..Action::Kernel.of(0) }
}

/// Memory that starts at its key in a table.
struct Extent {
    size: AtomicUsize,
    /// The mapped object, or null for shared virtual memory.
    object: AtomicUsize,
}

// SAFETY: atomics only.
unsafe impl Zeroed for Extent {}

type Extents = Lazy<Table<Extent, 16384>>;

// Like the objects that they describe, these outlive a fork.
static WRITE_MAPS: Extents = Lazy::new();
static SVM: Extents = Lazy::new();

fn remember(extents: &Extents, start: usize, size: usize, object: Handle) {
    let Some(tracking) = Tracking::full() else { return };
    let Some(entry) = extents.get().and_then(|table| table.reserve(|_| true)) else {
        let reason = "too many OpenCL maps or SVM allocations at once: some bytes are missing or misdirected";
        return report_partial(tracking.process, reason);
    };
    entry.value.size.store(size, Relaxed);
    entry.value.object.store(object, Relaxed);
    entry.publish(start);
}

/// Gives the size that was remembered.
fn forget(extents: &Extents, start: usize, object: Handle) -> Option<usize> {
    extents.existing()?.all(start).find_map(|entry| {
        let size = entry.value.size.load(Relaxed);
        (entry.value.object.load(Relaxed) == object && entry.free()).then_some(size)
    })
}

/// The size of the SVM allocation that holds an address.
fn svm_around(address: usize) -> Option<usize> {
    SVM.existing()?.places().find_map(|entry| {
        let size = entry.value.size.load(Relaxed);
        (address.checked_sub(entry.key()?)? < size).then_some(size)
    })
}

/// The product of a `region` argument.
pub unsafe fn volume(region: usize) -> usize {
    // SAFETY: the caller gives an accepted array of three sizes.
    unsafe { read::<[usize; 3]>(region, 0) }.into_iter().fold(1, usize::saturating_mul)
}

/// The bytes in a region of an image.
pub unsafe fn pixels(next: &Next, image: Handle, region: usize) -> usize {
    let element: usize = next.info(Next::clGetImageInfo, image, CL_IMAGE_ELEMENT_SIZE).unwrap_or(0);
    // SAFETY: the caller gives an accepted array of three sizes.
    element.saturating_mul(unsafe { volume(region) })
}

pub fn mapped(object: Handle, start: usize, flags: usize, size: usize) -> Effect {
    if flags & (CL_MAP_WRITE | CL_MAP_WRITE_INVALIDATE_REGION) != 0 {
        remember(&WRITE_MAPS, start, size, object);
    }
    Action::ToHost.of(if flags & CL_MAP_WRITE_INVALIDATE_REGION == 0 { size } else { 0 })
}

pub fn unmapped(object: Handle, start: usize) -> Effect {
    Action::ToDevice.of(forget(&WRITE_MAPS, start, object).unwrap_or(0))
}

pub fn svm_copied(to: usize, from: usize, size: usize) -> Effect {
    match (svm_around(from).is_some(), svm_around(to).is_some()) {
        (false, true) => Action::ToDevice.of(size),
        (true, false) => Action::ToHost.of(size),
        (true, true) => Action::WithinDevice.of(size),
        (false, false) => Action::WithinDevice.of(0),
    }
}

fn migrated(flags: usize, count: usize, size: impl Fn(usize) -> Option<usize>) -> Effect {
    let moved = if flags & CL_MIGRATE_MEM_OBJECT_CONTENT_UNDEFINED == 0 { narrow(count) as usize } else { 0 };
    let action = if flags & CL_MIGRATE_MEM_OBJECT_HOST == 0 { Action::ToDevice } else { Action::ToHost };
    action.of((0..moved).filter_map(size).fold(0, usize::saturating_add))
}

pub unsafe fn objects_migrated(next: &Next, count: usize, objects: usize, flags: usize) -> Effect {
    migrated(flags, count, |index| {
        // SAFETY: the caller gives an accepted array of `count` objects.
        next.info(Next::clGetMemObjectInfo, unsafe { read(objects, index) }, CL_MEM_SIZE)
    })
}

/// A missing or zero size stands for the whole allocation.
pub unsafe fn svm_migrated(count: usize, pointers: usize, sizes: usize, flags: usize) -> Effect {
    // SAFETY: the caller gives accepted arrays of `count` items, of which the second may be null.
    migrated(flags, count, |index| unsafe {
        let given = if sizes == 0 { 0 } else { read(sizes, index) };
        if given == 0 { svm_around(read(pointers, index)) } else { Some(given) }
    })
}

pub fn svm_allocate(call: Call<4>, size: usize) -> usize {
    let start = call.forward();
    if start != 0 {
        remember(&SVM, start, size, 0);
    }
    start
}

pub fn svm_free(call: Call<2>, start: usize) -> usize {
    forget(&SVM, start, 0);
    call.forward()
}

/// With a `callback`, it is for the program to free the memory.
pub unsafe fn svm_free_later(call: Call<8>, count: usize, pointers: usize, callback: usize) -> usize {
    let result = call.forward();
    if succeeded(result) && callback == 0 && pointers != 0 {
        for index in 0..narrow(count) as usize {
            // SAFETY: the caller gives an accepted array of `count` pointers.
            forget(&SVM, unsafe { read(pointers, index) }, 0);
        }
    }
    result
}

/// Creates a buffer of a given `size`, or an image.
#[inline(always)]
pub fn create<const N: usize>(call: Call<N>, context: Handle, flags: usize, size: Option<usize>) -> usize {
    let object = call.forward();
    if object != 0
        && flags & CL_MEM_COPY_HOST_PTR != 0
        && let Some(tracking) = Tracking::full()
    {
        let bytes = size.unwrap_or_else(|| image_size(call.next, object));
        tracking.context_given(call.next, context, bytes as u64);
    }
    object
}

fn image_size(next: &Next, image: Handle) -> usize {
    let factors =
        [CL_IMAGE_ELEMENT_SIZE, CL_IMAGE_WIDTH, CL_IMAGE_HEIGHT, CL_IMAGE_DEPTH, CL_IMAGE_ARRAY_SIZE];
    // A dimension that the image lacks is given as zero.
    let factor = |name| next.info::<usize>(Next::clGetImageInfo, image, name).unwrap_or(0).max(1);
    factors.into_iter().map(factor).fold(1, usize::saturating_mul)
}
