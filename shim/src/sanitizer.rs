//! Lets a program that is built with GCC's AddressSanitizer start.
//!
//! The sanitizer ends a program in which another library was loaded before its own, for fear that this
//! library replaces `malloc`. The shim does not. The option that switches the check off belongs to the
//! user, who may set it in the program or the environment. But the check passes over libraries with no
//! name, so the shim has none until its constructor runs.

use core::ffi::c_char;
use core::ptr;
use core::sync::atomic::AtomicPtr;
use core::sync::atomic::Ordering::Relaxed;

use crate::os::optional::weak;

weak!(static SANITIZER = __asan_init);
weak!(static DEBUGGER_INTERFACE = _r_debug);

unsafe extern "C" {
    /// The shim's own dynamic section.
    safe static _DYNAMIC: u8;
}

/// The public start of glibc's `struct link_map`.
#[repr(C)]
struct Loaded {
    base: usize,
    name: *const c_char,
    dynamic: *const u8,
    next: *mut Loaded,
}

/// The start of `struct r_debug`.
#[repr(C)]
struct DebuggerInterface {
    version: u32,
    first: *mut Loaded,
}

static HIDDEN_NAME: AtomicPtr<c_char> = AtomicPtr::new(ptr::null_mut());

/// The sanitizer starts before every constructor, and only an indirect function's resolver runs earlier:
/// glibc calls it to bind the reference that follows the first jump.
///
/// musl has no indirect functions, and refuses a library whose references it cannot bind. So this one has
/// the name of something that musl defines and glibc does not. `cli/build.rs` knows the name too.
#[unsafe(naked)]
#[unsafe(no_mangle)]
unsafe extern "C" fn _dl_debug_addr() {
    #[cfg(target_arch = "x86_64")]
    core::arch::naked_asm!(".type _dl_debug_addr, %gnu_indirect_function", "jmp {}", "jmp _dl_debug_addr@PLT", sym hide_name);
    #[cfg(target_arch = "aarch64")]
    core::arch::naked_asm!(".type _dl_debug_addr, %gnu_indirect_function", "b {}", "b _dl_debug_addr", sym hide_name);
}

/// No library has been initialised yet, so this may call none.
extern "C" fn hide_name() -> usize {
    if let Some(own) = own_entry().filter(|_| !SANITIZER.load(Relaxed).is_null()) {
        // SAFETY: the loader is single-threaded here, and takes an empty name as it does the program's.
        unsafe { HIDDEN_NAME.store(ptr::replace(&raw mut (*own).name, c"".as_ptr()).cast_mut(), Relaxed) };
    }
    0
}

pub fn restore_name() {
    let name = HIDDEN_NAME.load(Relaxed);
    if let Some(own) = (!name.is_null()).then(own_entry).flatten() {
        // SAFETY: it is the loader's own string.
        unsafe { (*own).name = name };
    }
}

fn own_entry() -> Option<*mut Loaded> {
    // SAFETY: null, or glibc's list of loaded objects. None before the shim is unloaded while it starts.
    unsafe {
        let mut entry = DEBUGGER_INTERFACE.load(Relaxed).cast::<DebuggerInterface>().as_ref()?.first;
        while !ptr::eq(entry.as_ref()?.dynamic, &_DYNAMIC) {
            entry = (*entry).next;
        }
        Some(entry)
    }
}
