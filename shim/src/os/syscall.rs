//! Raw system calls. Unlike libc's, they leave `errno` alone, are no cancellation points and pass
//! no other preloaded library.

use core::arch::asm;

/// An `errno` value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Errno(pub usize);

macro_rules! numbers {
    ($($name:ident = $x86_64:literal / $aarch64:literal,)*) => {
        $(pub const $name: usize = if cfg!(target_arch = "x86_64") { $x86_64 } else { $aarch64 };)*
    };
}

numbers! {
    READ = 0 / 63,
    WRITE = 1 / 64,
    CLOSE = 3 / 57,
    FSTAT = 5 / 80,
    MMAP = 9 / 222,
    MPROTECT = 10 / 226,
    MUNMAP = 11 / 215,
    SIGPROCMASK = 14 / 135,
    MREMAP = 25 / 216,
    MADVISE = 28 / 233,
    NANOSLEEP = 35 / 101,
    GETPID = 39 / 172,
    SOCKET = 41 / 198,
    CONNECT = 42 / 203,
    SENDMSG = 46 / 211,
    SETSOCKOPT = 54 / 208,
    FCNTL = 72 / 25,
    FLOCK = 73 / 32,
    FTRUNCATE = 77 / 46,
    FCHMOD = 91 / 52,
    GETRLIMIT = 97 / 163,
    GETEUID = 107 / 175,
    GETSID = 124 / 156,
    MUNLOCK = 150 / 229,
    PRCTL = 157 / 167,
    GETTID = 186 / 178,
    FUTEX = 202 / 98,
    GETDENTS = 217 / 61,
    CLOCK_GETTIME = 228 / 113,
    EXIT_GROUP = 231 / 94,
    OPENAT = 257 / 56,
    READLINKAT = 267 / 78,
    FSTATAT = 262 / 79,
    MEMFD_CREATE = 319 / 279,
}

/// Makes a system call with up to six arguments.
///
/// # Safety
/// The arguments are valid for that call, and it disturbs nothing that the host owns.
#[inline]
pub unsafe fn call<const N: usize>(number: usize, arguments: [usize; N]) -> Result<usize, Errno> {
    let [a, b, c, d, e, f] = core::array::from_fn(|index| arguments.get(index).copied().unwrap_or(0));
    let result: usize;
    #[cfg(target_arch = "x86_64")]
    // SAFETY: the caller's promise, in the kernel's calling convention.
    unsafe {
        asm!("syscall", inlateout("rax") number => result, in("rdi") a, in("rsi") b, in("rdx") c,
            in("r10") d, in("r8") e, in("r9") f, lateout("rcx") _, lateout("r11") _, options(nostack));
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: the caller's promise, in the kernel's calling convention.
    unsafe {
        asm!("svc 0", in("x8") number, inlateout("x0") a => result, in("x1") b, in("x2") c,
            in("x3") d, in("x4") e, in("x5") f, options(nostack));
    }
    if result > 4096_usize.wrapping_neg() { Err(Errno(result.wrapping_neg())) } else { Ok(result) }
}

/// An address that the kernel will read.
pub fn input<T: ?Sized>(value: &T) -> usize {
    core::ptr::from_ref(value).expose_provenance()
}

/// An address that the kernel will write.
pub fn output<T: ?Sized>(value: &mut T) -> usize {
    core::ptr::from_mut(value).expose_provenance()
}

fn id(number: usize) -> u32 {
    // SAFETY: these calls only give a number.
    unsafe { call(number, []) }.ok().and_then(|id| u32::try_from(id).ok()).unwrap_or(0)
}

pub fn process_id() -> u32 {
    id(GETPID)
}

pub fn thread_id() -> u32 {
    id(GETTID)
}

pub fn user_id() -> u32 {
    id(GETEUID)
}

pub fn session_id() -> u32 {
    id(GETSID)
}

#[derive(Clone, Copy)]
pub enum Limit {
    FileSize = 1,
    OpenFiles = 7,
}

/// A soft resource limit, or 0 if the kernel will not say.
pub fn limit(which: Limit) -> usize {
    let mut limits = [0_usize; 2];
    // SAFETY: the buffer is a `struct rlimit`.
    let _ = unsafe { call(GETRLIMIT, [which as usize, output(&mut limits)]) };
    limits[0]
}
