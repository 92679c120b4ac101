//! Every function that the shim imports, beside the [optional](super::optional) ones and those that the
//! compiler adds (`memcpy` and the like).
//!
//! Imports are unversioned, so each must exist in glibc 2.17 and in musl, and behave alike in all
//! of glibc's versions of it. A test asserts the list.

use core::ffi::{CStr, c_char, c_int, c_uint, c_ulong, c_void};

pub use super::optional::{
    dladdr, dlclose, dlerror, dlopen, dlsym, pthread_create, pthread_detach, pthread_getspecific,
    pthread_key_create, pthread_key_delete, pthread_setspecific,
};

pub type ThreadKey = c_uint;

#[repr(C)]
pub struct AddressInfo {
    pub path: *const c_char,
    unused: [usize; 3],
}

/// The start of `struct dl_phdr_info`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ObjectInfo {
    pub base: usize,
    pub path: *const c_char,
    pub headers: *const super::elf::ProgramHeader,
    pub header_count: u16,
    /// How many objects the process has ever loaded. musl leaves out those that it started with.
    pub loads: u64,
}

unsafe extern "C" {
    safe fn __errno_location() -> *mut c_int;
    pub safe fn getauxval(kind: c_ulong) -> c_ulong;
    fn getenv(name: *const c_char) -> *const c_char;
    pub safe fn clock_gettime(clock: c_int, time: &mut [i64; 2]) -> c_int;
    pub safe fn sigfillset(set: &mut [u64; 16]) -> c_int;
    pub safe fn pthread_setcancelstate(state: c_int, before: &mut c_int) -> c_int;
    pub fn __cxa_atexit(
        handler: extern "C" fn(*const c_void),
        context: *const c_void,
        library: *const c_void,
    ) -> c_int;
    pub fn dl_iterate_phdr(
        visit: unsafe extern "C" fn(&ObjectInfo, usize, *mut c_void) -> c_int,
        context: *mut c_void,
    ) -> c_int;
}

/// An address that no other living thread has, which the C library keeps in a register.
#[inline(always)]
pub fn thread_pointer() -> usize {
    let pointer;
    // SAFETY: each architecture's ABI for thread-local storage puts the pointer there.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        core::arch::asm!("mov {}, fs:0", out(reg) pointer, options(nostack, readonly, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        core::arch::asm!("mrs {}, tpidr_el0", out(reg) pointer, options(nomem, nostack, preserves_flags));
    }
    pointer
}

/// A variable of the environment, if it is set and not empty. Use it at once: the host may change it.
pub fn variable(name: &CStr) -> Option<&'static CStr> {
    // SAFETY: the name is a C string.
    let value = unsafe { getenv(name.as_ptr()) };
    // SAFETY: `getenv` gives null or a C string.
    unsafe { string(value) }.filter(|value| !value.is_empty())
}

/// # Safety
/// `pointer` is null, or a C string that lasts for `'a`.
pub unsafe fn string<'a>(pointer: *const c_char) -> Option<&'a CStr> {
    // SAFETY: the caller's promise.
    (!pointer.is_null()).then(|| unsafe { CStr::from_ptr(pointer) })
}

/// As [`string`], with no bytes for null.
///
/// # Safety
/// As for [`string`].
pub unsafe fn bytes<'a>(pointer: *const c_char) -> &'a [u8] {
    // SAFETY: the caller's promise.
    unsafe { string(pointer) }.unwrap_or_default().to_bytes()
}

/// Hides a slow path from the thread that it borrows: `errno` is restored, and a pending
/// `pthread_cancel` waits for the host's own next cancellation point.
pub fn unnoticed<T>(work: impl FnOnce() -> T) -> T {
    const CANCEL_DISABLE: c_int = 1;
    let errno = __errno_location();
    // SAFETY: the pointer is this thread's `errno`.
    let saved = unsafe { *errno };
    let mut state = 0;
    pthread_setcancelstate(CANCEL_DISABLE, &mut state);
    let result = work();
    pthread_setcancelstate(state, &mut 0);
    // SAFETY: as above.
    unsafe { *errno = saved };
    result
}
