//! NVTX ranges as regions. Each library that holds a copy of NVTX loads the shim through
//! `NVTX_INJECTION64_PATH`, and has it fill in that copy's table of functions.

mod stack;
mod strings;

use core::ffi::{c_char, c_int, c_uint};
use core::ptr;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

use gputally_abi::codes::Tally;
use gputally_abi::layout::REGIONS;

use self::stack::Stack;
use self::strings::{Handle, Name};
use super::{RegionId, timing_process, unmatched};
use crate::os::{libc, loader};
use crate::process::Process;
use crate::settings;

const CALLBACKS: u32 = 1;
const CORE: c_int = 1;
const CORE2: c_int = 5;
/// A range that is no region.
const NO_RANGE: u64 = u64::MAX;
/// What a push or a pop gives where the level is not known.
const NO_LEVEL: c_int = -2;

#[repr(C)]
struct Callbacks {
    size: usize,
    table: unsafe extern "C" fn(c_int, &mut *const *mut *const (), &mut c_uint) -> c_int,
}

type Exports = unsafe extern "C" fn(u32) -> *const Callbacks;
type Initialise = unsafe extern "C" fn(Exports) -> c_int;

/// `nvtxEventAttributes_t`.
#[repr(C)]
struct Attributes {
    version: u16,
    size: u16,
    unused: [u32; 7],
    message_kind: u32,
    message: usize,
}

#[derive(Clone, Copy)]
enum Message {
    Narrow(*const c_char),
    Wide(*const u32),
    Registered(Handle),
}

/// # Safety
/// Only NVTX calls this.
#[unsafe(no_mangle)]
unsafe extern "C" fn InitializeInjectionNvtx2(exports: Exports) -> c_int {
    libc::unnoticed(|| {
        if settings::is_on(c"GPUTALLY_NVTX") && settings::level().is_some() && is_the_hook() {
            // SAFETY: the caller's promise.
            return (strings::prepare() && stack::prepare() && unsafe { install(exports) }.is_some()).into();
        }
        // Preloading has put this definition before that of the tool that was meant.
        let Some(theirs) = loader::next(c"InitializeInjectionNvtx2") else { return 0 };
        // SAFETY: every definition has this type.
        unsafe { core::mem::transmute::<loader::Symbol, Initialise>(theirs)(exports) }
    })
}

fn is_the_hook() -> bool {
    let library = libc::variable(c"NVTX_INJECTION64_PATH").and_then(loader::Library::loaded);
    library.and_then(|library| library.symbol(c"InitializeInjectionNvtx2")).is_some_and(loader::is_ours)
}

/// NVTX turns the functions that are left out into ones that do nothing.
unsafe fn install(exports: Exports) -> Option<()> {
    let core: &[(usize, *const ())] = &[
        (4, start_ex as _),
        (5, start_a as _),
        (6, start_w as _),
        (7, end as _),
        (8, push_ex as _),
        (9, push_a as _),
        (10, push_w as _),
        (11, pop as _),
    ];
    let domains: &[(usize, *const ())] = &[
        (2, domain_start as _),
        (3, domain_end as _),
        (4, domain_push as _),
        (5, domain_pop as _),
        (10, register_a as _),
        (11, register_w as _),
        (12, create_a as _),
        (13, create_w as _),
    ];
    // SAFETY: NVTX gives tables of as many places as it says, and each function has its place's type.
    unsafe {
        let callbacks = exports(CALLBACKS).as_ref().filter(|found| found.size >= size_of::<Callbacks>())?;
        for (module, functions) in [(CORE, core), (CORE2, domains)] {
            let (mut table, mut count) = (ptr::null(), 0);
            if (callbacks.table)(module, &mut table, &mut count) == 0 || table.is_null() {
                continue;
            }
            for &(id, function) in functions.iter().filter(|(id, _)| *id < count as usize) {
                table.add(id).read().as_mut().into_iter().for_each(|place| *place = function);
            }
        }
    }
    Some(())
}

impl Message {
    unsafe fn of(attributes: *const Attributes) -> Self {
        // SAFETY: the caller gives null, or attributes that are as long as they say.
        let whole = unsafe {
            let size = if attributes.is_null() { 0 } else { (*attributes).size };
            (usize::from(size) >= size_of::<Attributes>()).then(|| &*attributes)
        };
        match whole.map(|attributes| (attributes.message_kind, attributes.message)) {
            Some((1, text)) => Self::Narrow(ptr::with_exposed_provenance(text)),
            Some((2, text)) => Self::Wide(ptr::with_exposed_provenance(text)),
            Some((3, handle)) => Self::Registered(Handle(handle)),
            _ => Self::Narrow(ptr::null()),
        }
    }

    /// Appends the text in UTF-8, as far as it fits.
    unsafe fn append(self, mut name: Name) -> Name {
        // SAFETY: the caller gives null or a string that is ended by a zero.
        unsafe {
            match self {
                Self::Narrow(text) => name = name.and(libc::bytes(text)),
                Self::Registered(handle) => name = name.and(handle.text()),
                Self::Wide(text) if text.is_null() => {}
                Self::Wide(text) => {
                    for unit in
                        (0..strings::BYTES).map(|at| text.add(at).read()).take_while(|&unit| unit != 0)
                    {
                        let character = char::from_u32(unit).unwrap_or(char::REPLACEMENT_CHARACTER);
                        name = name.and(character.encode_utf8(&mut [0; 4]));
                    }
                }
            }
        }
        name
    }

    /// Begins the region `message`, or `domain:message`.
    unsafe fn begin(self, process: Process, domain: Handle) -> Option<RegionId> {
        let prefix =
            if domain == Handle::NONE { Name::new() } else { Name::new().and(domain.text()).and(":") };
        let bare = prefix.as_ref().len();
        // SAFETY: the caller's promise.
        let name = unsafe { self.append(prefix) };
        let region = (name.as_ref().len() > bare).then(|| RegionId::named(process, name.as_ref())).flatten();
        match region {
            Some(region) => region.begin(process),
            None => drop(process.header().tally(Tally::DroppedRegions).add(1)),
        }
        region
    }

    /// A range's ID is a serial number, then bits of the process's ID, and then the region's index.
    unsafe fn start(self, domain: Handle) -> u64 {
        static SERIAL: AtomicU64 = AtomicU64::new(1);
        let Some(process) = timing_process() else { return NO_RANGE };
        // SAFETY: the caller's promise.
        let index = unsafe { self.begin(process, domain) }.map_or(REGIONS, |region| region.0);
        SERIAL.fetch_add(1, Relaxed) << 32 | stamp(process) << 9 | index as u64
    }

    unsafe fn push(self, domain: Handle) -> c_int {
        let Some(process) = timing_process() else { return NO_LEVEL };
        // SAFETY: the caller's promise.
        let begin = || unsafe { self.begin(process, domain) };
        Stack::own(process).and_then(|stack| stack.push(domain, begin)).unwrap_or_else(|| {
            process.header().tally(Tally::DroppedRegions).add(1);
            NO_LEVEL
        })
    }

    unsafe fn register(self) -> Handle {
        // SAFETY: the caller's promise.
        Handle::of(unsafe { self.append(Name::new()) }.as_ref())
    }
}

/// Tells a process's ranges from those that it inherited through a fork.
fn stamp(process: Process) -> u64 {
    process.header().pid.get() & 0x7f_ffff
}

extern "C" fn end(range: u64) {
    let Some(process) = timing_process().filter(|_| range != NO_RANGE) else { return };
    match (range & 0x1ff) as usize {
        _ if range >> 9 & 0x7f_ffff != stamp(process) => unmatched(process),
        index @ ..REGIONS => RegionId(index).end(process),
        _ => {}
    }
}

extern "C" fn domain_end(_: Handle, range: u64) {
    end(range);
}

extern "C" fn domain_pop(domain: Handle) -> c_int {
    let Some(process) = timing_process() else { return NO_LEVEL };
    Stack::own(process).map_or(NO_LEVEL, |stack| stack.pop(process, domain))
}

extern "C" fn pop() -> c_int {
    domain_pop(Handle::NONE)
}

macro_rules! entry_points {
    ($($name:ident($($argument:ident: $type:ty),*) -> $result:ty = $body:expr;)*) => {$(
        unsafe extern "C" fn $name($($argument: $type),*) -> $result {
            // SAFETY: NVTX's callers give null or valid strings and attributes.
            unsafe { $body }
        }
    )*};
}

entry_points! {
    start_ex(event: *const Attributes) -> u64 = Message::of(event).start(Handle::NONE);
    start_a(text: *const c_char) -> u64 = Message::Narrow(text).start(Handle::NONE);
    start_w(text: *const u32) -> u64 = Message::Wide(text).start(Handle::NONE);
    push_ex(event: *const Attributes) -> c_int = Message::of(event).push(Handle::NONE);
    push_a(text: *const c_char) -> c_int = Message::Narrow(text).push(Handle::NONE);
    push_w(text: *const u32) -> c_int = Message::Wide(text).push(Handle::NONE);
    domain_start(domain: Handle, event: *const Attributes) -> u64 = Message::of(event).start(domain);
    domain_push(domain: Handle, event: *const Attributes) -> c_int = Message::of(event).push(domain);
    register_a(_domain: Handle, text: *const c_char) -> Handle = Message::Narrow(text).register();
    register_w(_domain: Handle, text: *const u32) -> Handle = Message::Wide(text).register();
    create_a(text: *const c_char) -> Handle = Message::Narrow(text).register();
    create_w(text: *const u32) -> Handle = Message::Wide(text).register();
}
