//! What the shim asks of the kernel and of the C library.

pub mod elf;
pub mod file;
pub mod key;
pub mod libc;
pub mod loader;
pub mod memory;
pub mod optional;
pub mod seccomp;
pub mod symbols;
pub mod syscall;
pub mod tasks;
