//! A fixed pool of stubs, each of which stands for one function of one library.

use core::ptr;
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::os::loader;

/// Room for several whole MPIs, each with its Fortran bindings and a profiling tool.
const STUBS: usize = 4096;
/// The bytes of a stub's code.
const STUB_SIZE: usize = if cfg!(target_arch = "x86_64") { 25 } else { 20 };

/// What a stub stands for.
///
/// The stub jumps to its relay with the call's return address, the address of this record and the stack
/// pointer as the bits of three leading `f64` arguments, of which a relay may leave out the last. Those travel
/// in registers of their own, so the real arguments, of which none may be a floating-point number, stay where
/// they are.
#[repr(C)]
pub struct Wrapped {
    relay: AtomicUsize,
    target: AtomicUsize,
    number: AtomicUsize,
    /// The word of the library's symbol table that leads to the stub.
    symbol: AtomicUsize,
}

#[unsafe(link_section = ".bss.tables")]
static POOL: [Wrapped; STUBS] = [const {
    Wrapped {
        relay: AtomicUsize::new(0),
        target: AtomicUsize::new(0),
        number: AtomicUsize::new(0),
        symbol: AtomicUsize::new(0),
    }
}; STUBS];

#[unsafe(naked)]
unsafe extern "C" fn code() {
    #[cfg(target_arch = "x86_64")]
    core::arch::naked_asm!(
        ".set .Lrecord, 0",
        ".rept {stubs}",
        "lea r11, [rip + {pool} + .Lrecord]",
        "movq xmm0, [rsp]",
        "movq xmm1, r11",
        "movq xmm2, rsp",
        "jmp [r11]",
        ".set .Lrecord, .Lrecord + {size}",
        ".endr",
        stubs = const STUBS, pool = sym POOL, size = const size_of::<Wrapped>(),
    );
    #[cfg(target_arch = "aarch64")]
    core::arch::naked_asm!(
        ".set .Lrecord, 0",
        ".rept {stubs}",
        "adrp x16, {pool} + .Lrecord",
        "add x16, x16, :lo12:{pool} + .Lrecord",
        "fmov d0, x30",
        "fmov d1, x16",
        "b 2f",
        ".set .Lrecord, .Lrecord + {size}",
        ".endr",
        "2: mov x17, sp",
        "fmov d2, x17",
        "ldr x17, [x16]",
        "br x17",
        stubs = const STUBS, pool = sym POOL, size = const size_of::<Wrapped>(),
    );
}

impl Wrapped {
    /// # Safety
    /// `register` is a relay's second argument, as a stub gave it.
    #[inline(always)]
    #[allow(clippy::cast_possible_truncation)]
    pub unsafe fn from_register(register: f64) -> &'static Self {
        // SAFETY: the caller's promise.
        unsafe { &*ptr::with_exposed_provenance(register.to_bits() as usize) }
    }

    /// The record that lies at an address.
    pub fn at(address: usize) -> Option<&'static Self> {
        POOL.get(address.wrapping_sub(POOL.as_ptr().addr()) / size_of::<Self>())
    }

    /// The library's own function.
    #[inline(always)]
    pub fn target(&self) -> *const () {
        ptr::with_exposed_provenance(self.target.load(Acquire))
    }

    /// The adapter's number for the function.
    #[inline(always)]
    pub fn number(&self) -> usize {
        self.number.load(Relaxed)
    }

    /// Whether a loaded library's symbol still leads to `stub`, which is this record's.
    fn is_in_use(&self, stub: usize) -> bool {
        let symbol = self.symbol.load(Relaxed);
        loader::any(|library| {
            // SAFETY: the word is aligned, and lies in a loaded library.
            let value = || unsafe { ptr::with_exposed_provenance::<usize>(symbol).read_volatile() };
            library.contains(symbol) && library.base().wrapping_add(value()) == stub
        })
    }
}

fn address(index: usize) -> usize {
    (code as *const () as usize).wrapping_add(index.wrapping_mul(STUB_SIZE))
}

/// Gives the address of a stub for `target`.
pub fn claim(relay: usize, number: usize, target: usize, symbol: *mut usize) -> Option<usize> {
    static CLAIMS: AtomicUsize = AtomicUsize::new(0);

    // Once every stub has been used, those of libraries that were unloaded are used again.
    let claims = core::iter::repeat_with(|| CLAIMS.fetch_add(1, Relaxed)).take(STUBS);
    let mut free =
        claims.filter(|&claim| claim < STUBS || !POOL[claim % STUBS].is_in_use(address(claim % STUBS)));
    let index = free.next()? % STUBS;
    let wrapped = &POOL[index];
    wrapped.relay.store(relay, Relaxed);
    wrapped.number.store(number, Relaxed);
    wrapped.symbol.store(symbol.expose_provenance(), Relaxed);
    wrapped.target.store(target, Release);
    Some(address(index))
}

/// The record of the stub at an address, if there is one.
pub fn at(stub: usize) -> Option<&'static Wrapped> {
    POOL.get(stub.wrapping_sub(address(0)) / STUB_SIZE)
}
