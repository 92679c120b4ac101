//! The clock of host states.
//!
//! Host states are stamped in [`Ticks`] of the segment's [`ClockKind`](crate::codes::ClockKind).
//! Device times are always nanoseconds on `CLOCK_MONOTONIC`, because runtimes report them in
//! nanoseconds and the shim does not know the cycle counter's rate.

/// A reading of a segment's clock.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ticks(pub u64);

/// The file that names the kernel's clock source.
pub const CLOCK_SOURCE: &core::ffi::CStr =
    c"/sys/devices/system/clocksource/clocksource0/current_clocksource";

/// The clock source under which [`cycles`] is steady and the same on every core.
pub const SOUND_SOURCE: &[u8] = if cfg!(target_arch = "x86_64") { b"tsc\n" } else { b"arch_sys_counter\n" };

/// Reads the processor's cycle counter.
#[inline(always)]
#[allow(unsafe_code)]
pub fn cycles() -> Ticks {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: the instruction exists on every x86-64 processor and touches no memory.
    let count = unsafe { core::arch::x86_64::_rdtsc() };
    #[cfg(target_arch = "aarch64")]
    // SAFETY: Linux lets every process read this register, and the read touches no memory.
    let count = unsafe {
        let count: u64;
        core::arch::asm!("mrs {}, cntvct_el0", out(reg) count, options(nomem, nostack));
        count
    };
    Ticks(count)
}
