//! Chooses and reads the clock.

use gputally_abi::clock::{self, CLOCK_SOURCE, SOUND_SOURCE, Ticks};
use gputally_abi::codes::ClockKind;

use crate::os::syscall::{self, call, output};
use crate::os::{file, libc};

const MONOTONIC: u8 = 1;

#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub enum Clock {
    Cycles = 0,
    Monotonic,
    /// For a process that forbids the cycle counter, which libc's `clock_gettime` reads too.
    SystemCall,
}

impl Clock {
    pub fn choose() -> Self {
        if counter_is_forbidden() {
            Self::SystemCall
        } else if file::read(CLOCK_SOURCE, &mut [0; 32]) == SOUND_SOURCE {
            Self::Cycles
        } else {
            Self::Monotonic
        }
    }

    /// Whether the calling thread can read this clock without a fault.
    pub fn is_readable(self) -> bool {
        self == Self::SystemCall || !counter_is_forbidden()
    }

    pub fn kind(self) -> ClockKind {
        if self == Self::Cycles { ClockKind::Cycles } else { ClockKind::Monotonic }
    }

    /// The time for host states.
    #[inline(always)]
    pub fn ticks(self) -> Ticks {
        if self == Self::Cycles { clock::cycles() } else { Ticks(self.nanos()) }
    }

    /// The time for device activity: nanoseconds on `CLOCK_MONOTONIC`.
    pub fn nanos(self) -> u64 {
        self.read(MONOTONIC)
    }

    /// What to add to the time that `read` gives, to get [`Clock::nanos`]. The `known` offset stays
    /// unless the other clock has jumped, so that neighbouring intervals do not overlap.
    pub fn offset_from(self, read: impl Fn(&mut u64), known: u64) -> u64 {
        const NOISE_NANOS: u64 = 100_000;
        let mut offset = known;
        for _ in 0..8 {
            let (before, mut theirs) = (self.nanos(), 0);
            read(&mut theirs);
            let after = self.nanos();
            offset = after.wrapping_sub(theirs);
            if after.wrapping_sub(before) < NOISE_NANOS / 2 {
                break;
            }
        }
        if offset.wrapping_sub(known).cast_signed().unsigned_abs() > NOISE_NANOS { offset } else { known }
    }

    /// Nanoseconds on any of the kernel's clocks, by its ID.
    #[inline(never)]
    pub fn read(self, id: u8) -> u64 {
        let mut time = [0_i64; 2];
        if self == Self::SystemCall {
            // SAFETY: the buffer is a `struct timespec`.
            let _ = unsafe { call(syscall::CLOCK_GETTIME, [id.into(), output(&mut time)]) };
        } else {
            libc::clock_gettime(id.into(), &mut time);
        }
        time[0].wrapping_mul(1_000_000_000).wrapping_add(time[1]).cast_unsigned()
    }
}

/// One moment on the clock of host states and in nanoseconds. Two of them give that clock's rate.
#[derive(Clone, Copy)]
pub struct Anchor {
    pub ticks: Ticks,
    pub nanos: u64,
}

impl Anchor {
    /// The best of a few tries, since the thread may be descheduled in one.
    pub fn now(clock: Clock) -> Self {
        let read = || {
            let (before, nanos, ticks) = (clock.ticks(), clock.nanos(), clock.ticks());
            (ticks.0.wrapping_sub(before.0), Self { ticks, nanos })
        };
        [read(), read()].into_iter().fold(read(), |best, next| if next.0 < best.0 { next } else { best }).1
    }
}

/// After `prctl(PR_SET_TSC, PR_TSC_SIGSEGV)`, reading the counter faults.
fn counter_is_forbidden() -> bool {
    const GET_TSC: usize = 25;
    const FAULTS: u32 = 2;
    let mut mode = 0_u32;
    // SAFETY: the call writes one `int`.
    let _ = unsafe { call(syscall::PRCTL, [GET_TSC, output(&mut mode)]) };
    mode == FAULTS
}
