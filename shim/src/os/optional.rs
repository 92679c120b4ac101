//! The imports that glibc before 2.34 keeps in `libdl.so.2` and `libpthread.so.0`.
//!
//! A minimal image may lack those files, and the loader would then start no program in it. So the shim
//! refers to the functions weakly, and loads the two libraries only when it needs one that is missing.

use core::ffi::{CStr, c_char, c_int, c_void};
use core::ptr::null_mut;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicPtr};

use super::libc::{AddressInfo, ThreadKey};

/// Declares a word that the loader sets to a symbol's address, or leaves null. Rust has no stable way
/// to write a weak reference.
macro_rules! weak {
    ($(#[$doc:meta])* static $word:ident = $symbol:ident) => {
        core::arch::global_asm!(
            concat!(".weak ", stringify!($symbol)),
            concat!(".pushsection .data.gputally_weak_", stringify!($symbol), ", \"aw\""),
            ".balign 8",
            concat!(".globl gputally_weak_", stringify!($symbol)),
            concat!(".hidden gputally_weak_", stringify!($symbol)),
            concat!("gputally_weak_", stringify!($symbol), ": .8byte ", stringify!($symbol)),
            ".popsection",
        );
        unsafe extern "C" {
            $(#[$doc])*
            #[link_name = concat!("gputally_weak_", stringify!($symbol))]
            safe static $word: core::sync::atomic::AtomicPtr<core::ffi::c_void>;
        }
    };
}
pub(crate) use weak;

weak!(static GLIBC_OPEN = __libc_dlopen_mode);
weak!(static GLIBC_FIND = __libc_dlsym);

macro_rules! optional {
    ($($library:literal {
        $($word:ident: fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty = $failure:expr;)*
    })*) => {
        $($(
            weak!(static $word = $name);

            /// # Safety
            /// As for the C library's function. Where that is missing, this fails as it would.
            #[inline(always)]
            pub unsafe fn $name($($argument: $type),*) -> $result {
                let Some(function) = address(&$word) else { return $failure };
                // SAFETY: that is the function's type, and the caller vouches for the arguments.
                unsafe {
                    core::mem::transmute::<*mut c_void, unsafe extern "C" fn($($type),*) -> $result>(function)($($argument),*)
                }
            }
        )*)*

        /// Whether the process has every function of this module, or can be given them.
        pub fn are_available() -> bool {
            $($(address(&$word).is_some() &&)*)* true
        }

        #[cold]
        fn load_missing() {
            $($(load($library, concat!(stringify!($name), "\0"), &$word);)*)*
        }
    };
}

const NOT_SUPPORTED: c_int = 38;

optional! {
    c"libpthread.so.0" {
        KEY_CREATE: fn pthread_key_create(key: &mut ThreadKey, on_exit: unsafe extern "C" fn(*mut c_void)) -> c_int = NOT_SUPPORTED;
        KEY_DELETE: fn pthread_key_delete(key: ThreadKey) -> c_int = NOT_SUPPORTED;
        GET_SPECIFIC: fn pthread_getspecific(key: ThreadKey) -> *mut c_void = null_mut();
        SET_SPECIFIC: fn pthread_setspecific(key: ThreadKey, value: *const c_void) -> c_int = NOT_SUPPORTED;
        CREATE: fn pthread_create(thread: &mut usize, attributes: *const c_void, body: *const c_void, context: *const c_void) -> c_int = NOT_SUPPORTED;
        DETACH: fn pthread_detach(thread: usize) -> c_int = NOT_SUPPORTED;
    }
    c"libdl.so.2" {
        OPEN: fn dlopen(path: *const c_char, flags: c_int) -> *mut c_void = null_mut();
        CLOSE: fn dlclose(handle: *mut c_void) -> c_int = NOT_SUPPORTED;
        SYMBOL: fn dlsym(handle: *mut c_void, name: *const c_char) -> *mut c_void = null_mut();
        ERROR: fn dlerror() -> *const c_char = core::ptr::null();
        DESCRIBE: fn dladdr(address: usize, info: &mut AddressInfo) -> c_int = 0;
    }
}

#[inline(always)]
fn address(word: &AtomicPtr<c_void>) -> Option<*mut c_void> {
    #[cold]
    fn late(word: &AtomicPtr<c_void>) -> Option<*mut c_void> {
        static WAS_TRIED: AtomicBool = AtomicBool::new(false);
        if !WAS_TRIED.load(Relaxed) {
            load_missing();
            WAS_TRIED.store(true, Relaxed);
        }
        Some(word.load(Relaxed)).filter(|function| !function.is_null())
    }

    Some(word.load(Relaxed)).filter(|function| !function.is_null()).or_else(|| late(word))
}

/// Uses the functions with which glibc loads its own modules. `name` ends with a NUL.
fn load(library: &CStr, name: &str, word: &AtomicPtr<c_void>) {
    type Open = unsafe extern "C" fn(*const c_char, u32) -> *mut c_void;
    type Find = unsafe extern "C" fn(*mut c_void, *const u8) -> *mut c_void;
    const LAZILY_AT_RUN_TIME: u32 = 0x8000_0001;

    let (open, find) = (GLIBC_OPEN.load(Relaxed), GLIBC_FIND.load(Relaxed));
    if open.is_null() || find.is_null() || !word.load(Relaxed).is_null() {
        return;
    }
    // SAFETY: those are the functions' types, and both names are C strings.
    unsafe {
        let handle = core::mem::transmute::<*mut c_void, Open>(open)(library.as_ptr(), LAZILY_AT_RUN_TIME);
        if !handle.is_null() {
            word.store(core::mem::transmute::<*mut c_void, Find>(find)(handle, name.as_ptr()), Relaxed);
        }
    }
}
