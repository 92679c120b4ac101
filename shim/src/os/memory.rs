//! The shim's only source of memory.

use core::sync::atomic::AtomicPtr;
use core::sync::atomic::Ordering::{AcqRel, Acquire};

use super::file::Descriptor;
use super::syscall::{self, Errno, call};

const READ_WRITE: usize = 3;
const SHARED: usize = 0x01;
const PRIVATE_ANONYMOUS: usize = 0x22;

/// A type that can be had from fresh pages.
///
/// # Safety
/// All-zero bytes are a valid value, and its alignment is at most a page.
pub unsafe trait Zeroed {}

/// Readable and writable pages, unmapped on drop.
pub struct Mapping {
    address: usize,
    length: usize,
}

impl Mapping {
    /// Zeroed pages that cost nothing until they are touched.
    pub fn private(length: usize) -> Result<Self, Errno> {
        Self::new(length, PRIVATE_ANONYMOUS, usize::MAX)
    }

    pub fn shared(file: &Descriptor, length: usize) -> Result<Self, Errno> {
        Self::new(length, SHARED, file.number())
    }

    /// After `mlockall(MCL_FUTURE)` a new mapping is filled at once and charged to the job's lock
    /// limit. So map one inaccessible page, unlock it, and only then let it grow.
    fn new(length: usize, flags: usize, file: usize) -> Result<Self, Errno> {
        const MAY_MOVE: usize = 1;
        // SAFETY: every call acts on a new mapping of ours, at an address that the kernel chose.
        unsafe {
            let mut mapping = Self { address: call(syscall::MMAP, [0, 1, 0, flags, file])?, length: 1 };
            let _ = call(syscall::MUNLOCK, [mapping.address, 1]);
            mapping.address = call(syscall::MREMAP, [mapping.address, 1, length, MAY_MOVE])?;
            mapping.length = length;
            call(syscall::MPROTECT, [mapping.address, length, READ_WRITE])?;
            // Keeps one touched word from costing a huge page.
            mapping.advise(15);
            Ok(mapping)
        }
    }

    fn advise(&self, advice: usize) -> bool {
        // SAFETY: the range is ours, and no advice given here changes it in this process.
        unsafe { call(syscall::MADVISE, [self.address, self.length, advice]) }.is_ok()
    }

    /// Has a forked child see zeros here. False where the kernel cannot (before Linux 4.14).
    pub fn wipe_on_fork(&self) -> bool {
        self.advise(18)
    }

    pub fn start<T>(&self) -> *mut T {
        core::ptr::with_exposed_provenance_mut(self.address)
    }

    /// Keeps the pages for the life of the process.
    pub fn keep(self) {
        core::mem::forget(self);
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the range is ours, and nothing borrows it any more.
        let _ = unsafe { call(syscall::MUNMAP, [self.address, self.length]) };
    }
}

/// Pages that are mapped at their first use, and never unmapped.
pub struct Lazy<T>(AtomicPtr<T>);

impl<T: Zeroed> Lazy<T> {
    pub const fn new() -> Self {
        Self(AtomicPtr::new(core::ptr::null_mut()))
    }

    #[inline]
    pub fn existing(&self) -> Option<&'static T> {
        // SAFETY: null, or pages that started as a zeroed `T` and stay.
        unsafe { self.0.load(Acquire).as_ref() }
    }

    #[inline]
    pub fn get(&self) -> Option<&'static T> {
        self.existing().or_else(|| self.map())
    }

    #[cold]
    fn map(&self) -> Option<&'static T> {
        let pages = Mapping::private(size_of::<T>()).ok()?;
        if self.0.compare_exchange(core::ptr::null_mut(), pages.start(), AcqRel, Acquire).is_ok() {
            pages.keep();
        }
        self.existing()
    }
}

/// Turns the pages of a `T` from [`Mapping::private`] back into untouched zeros.
///
/// # Safety
/// No other thread is using it.
pub unsafe fn wipe<T: Zeroed>(value: *const T) {
    const FIXED: usize = 0x10;
    let arguments =
        [value.expose_provenance(), size_of::<T>(), READ_WRITE, PRIVATE_ANONYMOUS | FIXED, usize::MAX];
    // SAFETY: the caller's promise, and zeros are a valid `T`.
    let _ = unsafe { call(syscall::MMAP, arguments) };
}

/// A field of a vendor's structure.
///
/// # Safety
/// The structure has a `T` at that offset.
#[inline(always)]
pub unsafe fn field<T>(structure: *const u8, offset: usize) -> T {
    // SAFETY: the caller's promise.
    unsafe { structure.add(offset).cast::<T>().read_unaligned() }
}

/// Whether an aligned address is readable, and holds `value`. The kernel looks, so that nothing can fault.
pub fn holds(address: usize, value: u32) -> bool {
    const PRIVATE_COMPARE_AND_REQUEUE: usize = 128 | 4;
    // SAFETY: the call compares, and then wakes and moves no thread.
    unsafe { call(syscall::FUTEX, [address, PRIVATE_COMPARE_AND_REQUEUE, 0, 0, address, value as usize]) }
        .is_ok()
}

/// Asks for the 256 bytes at an address to be brought into the cache. The address need not be valid.
#[inline(always)]
pub fn prefetch(start: *const u8) {
    for line in [0, 64, 128, 192].map(|offset| start.wrapping_add(offset)) {
        // SAFETY: a prefetch never faults, and changes nothing.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            core::arch::asm!("prefetcht0 [{}]", in(reg) line, options(nostack, readonly, preserves_flags));
            #[cfg(target_arch = "aarch64")]
            core::arch::asm!("prfm pldl1keep, [{}]", in(reg) line, options(nostack, readonly, preserves_flags));
        }
    }
}
