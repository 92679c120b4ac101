//! The user's profiler wins. CUPTI serves one tool, so the shim defines the calls with which a
//! profiler starts, lets go of CUPTI at the first of them, and forwards it.
//!
//! A profiler that is linked against CUPTI, as PyTorch's is, reaches these because the shim is
//! preloaded. One that looks them up in libcupti itself, as JAX's does, reaches them because the
//! shim points libcupti's symbols here for as long as it is subscribed.

use core::ffi::CStr;
use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicBool, AtomicUsize};

use gputally_abi::codes::{Runtime, Status};

use super::Session;
use crate::os::libc;
use crate::os::loader::{self, Library, Symbol};

/// CUPTI's answer when it cannot start.
const NOT_INITIALIZED: u32 = 15;

static PROFILER_WAS_SEEN: AtomicBool = AtomicBool::new(false);
/// What libcupti's symbol table held for each of [`NAMES`], or 0.
static ORIGINALS: [AtomicUsize; NAMES.len()] = [const { AtomicUsize::new(0) }; NAMES.len()];

macro_rules! hooks {
    ($($index:literal $name:ident $text:literal)*) => {
        const NAMES: [&CStr; [$($index),*].len()] = [$($text),*];
        const HOOKS: [unsafe extern "C" fn(); NAMES.len()] = [$($name),*];
        $(loader::relayed!($name, $index, relay);)*
    };
}

hooks! {
    0 cuptiSubscribe c"cuptiSubscribe"
    1 cuptiSubscribe_v2 c"cuptiSubscribe_v2"
    2 cuptiActivityRegisterCallbacks c"cuptiActivityRegisterCallbacks"
    3 cuptiActivityRegisterTimestampCallback c"cuptiActivityRegisterTimestampCallback"
    4 cuptiActivityEnable c"cuptiActivityEnable"
    5 cuptiFinalize c"cuptiFinalize"
}

/// Whether a profiler started before CUDA did.
pub fn profiler_was_seen() -> bool {
    PROFILER_WAS_SEEN.load(Acquire)
}

/// Points libcupti's own symbols at the hooks.
pub fn watch(libcupti: &Library) {
    rewrite(libcupti, |index, value, base| {
        ORIGINALS.get(index)?.store(value, Release);
        Some((*HOOKS.get(index)? as usize).wrapping_sub(base))
    });
}

fn unwatch(libcupti: &Library) {
    rewrite(libcupti, |index, _, _| Some(ORIGINALS.get(index)?.load(Acquire)).filter(|&value| value != 0));
}

/// `change` gets a hook's index, its symbol's value and the library's base, and gives the new value.
fn rewrite(libcupti: &Library, change: impl Fn(usize, usize, usize) -> Option<usize>) {
    let Some(image) = libcupti.image() else { return };
    for (name, place) in image.exports() {
        let Some(index) = NAMES.iter().position(|&hooked| hooked == name) else { continue };
        // SAFETY: either value leads to a function that does what the name says.
        unsafe { change(index, place.read_volatile(), image.base()).map(|value| image.patch(place, value)) };
    }
}

/// None of the calls has more than four arguments, and each is one machine word.
unsafe extern "C" fn relay(caller: f64, number: f64, a: usize, b: usize, c: usize, d: usize) -> u32 {
    let [caller, index] = [caller, number].map(|register| usize::try_from(register.to_bits()).unwrap_or(0));
    let Some(target) = libc::unnoticed(|| prepare(caller, index)) else { return NOT_INITIALIZED };
    // SAFETY: CUPTI's function of the same name.
    unsafe {
        core::mem::transmute::<Symbol, unsafe extern "C" fn(usize, usize, usize, usize) -> u32>(target)(
            a, b, c, d,
        )
    }
}

/// Steps aside, and finds the function that the caller would have reached without the shim.
fn prepare(caller: usize, index: usize) -> Option<Symbol> {
    let name = *NAMES.get(index)?;
    let original = || {
        let value = Some(ORIGINALS.get(index)?.load(Acquire)).filter(|&value| value != 0)?;
        Symbol::new(core::ptr::with_exposed_provenance_mut(ours()?.image()?.base().wrapping_add(value)))
    };
    // CUPTI may call its own functions on the shim's behalf.
    let is_within = |image: Option<crate::os::elf::Image>| image.is_some_and(|image| image.contains(caller));
    if !is_within(loader::shim()) && !is_within(ours().and_then(Library::image)) {
        super::TURNS.take(step_aside);
    }
    loader::displaced(name, caller)
        .or_else(original)
        .or_else(|| loader::libraries().find_map(|library| library.shadowed(name)))
}

fn step_aside() {
    if PROFILER_WAS_SEEN.swap(true, AcqRel) {
        return;
    }
    ours().into_iter().for_each(unwatch);
    if let Some((session, process)) = Session::current().filter(|(session, _)| !session.is_over.load(Relaxed))
    {
        session.release(process);
        let reason = "the job started its own profiler, which needs CUPTI to itself; CUDA is not measured from then on";
        process.report(Runtime::Cuda, Status::SteppedAside, reason);
    }
}

/// The libcupti that the shim subscribed to. In a forked child it is the parent's.
fn ours() -> Option<&'static Library> {
    // SAFETY: null, or a session that is never unmapped.
    unsafe { super::SESSION.load(Acquire).as_ref() }.map(|session| &session.library)
}
