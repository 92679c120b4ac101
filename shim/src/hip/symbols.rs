//! Keeps each loaded kernel's name until its first launch, since the SDK tells it only at the load.

use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicU8, AtomicU32, AtomicUsize};

use gputally_abi::costs::SYMBOL_BYTES;

use crate::kernels::{self, Kernel};
use crate::os::memory::{Lazy, Zeroed};
use crate::process::Process;

/// The most kernels that are told apart. The SDK numbers them from 1 as their code is loaded.
pub const IDS: usize = 1 << 22;
const POOL_BYTES: usize = 32 << 20;
const RECENT: usize = 1 << 16;
/// Marks a kernel's word as holding its [`Kernel`], and no longer the place of its name.
const LAUNCHED: u32 = 1 << 31;

struct Symbols {
    by_id: [AtomicU32; IDS],
    /// Places in the pool, by their names' hashes. Each GPU loads the same kernels, which share their names so.
    recent: [AtomicU32; RECENT],
    used: AtomicUsize,
    /// Names, each after a NUL and before one. Place 0 has the empty name.
    pool: [AtomicU8; POOL_BYTES],
}

// SAFETY: atomics only.
unsafe impl Zeroed for Symbols {}

static SYMBOLS: Lazy<Symbols> = Lazy::new();

impl Symbols {
    fn name(&self, place: u32) -> impl Iterator<Item = u8> {
        let rest = self.pool.get(place as usize..).unwrap_or_default();
        rest.iter().map(|byte| byte.load(Relaxed)).take_while(|&byte| byte != 0)
    }

    fn store(&self, name: &[u8]) -> Option<u32> {
        let recent = &self.recent[usize::try_from(kernels::hash(name) >> 48).ok()? % RECENT];
        let known = recent.load(Acquire);
        if self.name(known).eq(name.iter().copied()) {
            return Some(known);
        }
        let place = self.used.fetch_add(name.len() + 1, Relaxed).checked_add(1)?;
        let room = self.pool.get(place..place.checked_add(name.len())?)?;
        room.iter().zip(name).for_each(|(room, &byte)| room.store(byte, Relaxed));
        u32::try_from(place).ok().inspect(|&place| recent.store(place, Release))
    }
}

pub fn remember(id: usize, name: &[u8]) {
    // The SDK gives the name of the kernel's descriptor.
    let name = name.strip_suffix(b".kd").unwrap_or(name);
    if let Some((symbols, word)) = SYMBOLS.get().and_then(|symbols| Some((symbols, symbols.by_id.get(id)?))) {
        word.store(symbols.store(name.get(..SYMBOL_BYTES).unwrap_or(name)).unwrap_or(0), Release);
    }
}

/// The entry of the kernel with this ID.
#[inline]
pub fn kernel(process: Process, id: usize) -> Kernel {
    let Some((symbols, word)) =
        SYMBOLS.existing().and_then(|symbols| Some((symbols, symbols.by_id.get(id)?)))
    else {
        return Kernel::OTHER;
    };
    match word.load(Acquire) {
        known @ LAUNCHED.. => Kernel(u16::try_from(known - LAUNCHED).unwrap_or(0)),
        place => first_launch(process, symbols, word, place),
    }
}

#[cold]
#[inline(never)]
fn first_launch(process: Process, symbols: &Symbols, word: &AtomicU32, place: u32) -> Kernel {
    let mut name = [0; SYMBOL_BYTES];
    let length = name.iter_mut().zip(symbols.name(place)).map(|(room, byte)| *room = byte).count();
    let kernel = Kernel::named(process, name.get(..length).unwrap_or_default());
    word.store(LAUNCHED | u32::from(kernel.0), Release);
    kernel
}
