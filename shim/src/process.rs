//! The shim's state in one process, made at its first runtime call.
//!
//! The state lives in pages that a fork wipes, and they hold the only pointers to the segment. So a child
//! finds zeros wherever it looks, cannot write to its parent's segment, and starts anew.

use core::cell::UnsafeCell;
use core::ffi::c_int;
use core::ptr;
use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use core::sync::atomic::{AtomicBool, AtomicPtr};

use gputally_abi::codes::{Level, Runtime, Status};
use gputally_abi::layout::{Fixed, Header, MAGIC, Record};
use gputally_abi::{costs, mpi, nccl};

use crate::clock::{Anchor, Clock};
use crate::os::memory::{self, Mapping, Zeroed};
use crate::os::{libc, loader, optional};
use crate::segment::NewSegment;
use crate::text::Message;
use crate::{register, settings};

static CURRENT: AtomicPtr<State> = AtomicPtr::new(ptr::null_mut());
static ON_NEW_SEGMENT: AtomicPtr<()> = AtomicPtr::new(ptr::null_mut());
static STOOD_DOWN: AtomicBool = AtomicBool::new(false);

#[repr(C)]
struct State {
    fixed: *const Fixed,
    ring: *const Record,
    records: usize,
    mpi_tables: *const mpi::Tables,
    nccl_tables: *const nccl::Tables,
    cost_tables: *const costs::Tables,
    clock: Clock,
    traces_devices: bool,
    traces_costly_runtimes: bool,
    anchor: Anchor,
    parts: [Room; 5],
}

// SAFETY: null pointers, zero, `Clock::Cycles`, false, and parts that may be zeros.
unsafe impl Zeroed for State {}

/// Holds a [`ProcessPart`]. Its pages cost nothing until they are touched.
#[repr(C, align(64))]
struct Room(UnsafeCell<[u8; 128 << 10]>);

/// A higher module's share of the state, which a fork wipes with the rest.
///
/// # Safety
/// No other type has the same index.
pub unsafe trait ProcessPart: Zeroed + Sync {
    const INDEX: usize;
}

/// Has `hook` called for each new segment, before any daemon can read it.
pub fn on_new_segment(hook: fn(Process)) {
    ON_NEW_SEGMENT.store(hook as *mut (), Relaxed);
}

/// A process that is being measured. Get it afresh after any call into the host, which may fork.
#[derive(Clone, Copy)]
pub struct Process {
    state: &'static State,
    pub segment: &'static Fixed,
}

impl Process {
    /// The process, if it has a segment already.
    #[inline]
    pub fn existing() -> Option<Self> {
        // SAFETY: both pointers are null or lead to pages that are never unmapped.
        unsafe {
            let state = CURRENT.load(Acquire).as_ref()?;
            Some(Self { state, segment: state.fixed.as_ref()? })
        }
    }

    /// The process, given a segment now if it has none. `None` if it is not to be measured.
    #[inline]
    pub fn get() -> Option<Self> {
        Self::existing().or_else(Self::start)
    }

    #[cold]
    fn start() -> Option<Self> {
        if STOOD_DOWN.load(Relaxed) {
            return None;
        }
        libc::unnoticed(|| {
            let outcome = settings::level().map(create);
            if let Some(Err(reason)) = &outcome {
                settings::debug(Message::new().and("not measuring: ").and(reason));
            }
            STOOD_DOWN.fetch_or(!matches!(outcome, Some(Ok(()))), Relaxed);
        });
        Self::existing()
    }

    pub fn header(self) -> &'static Header {
        &self.segment.header
    }

    pub fn ring(self) -> &'static [Record] {
        // SAFETY: the ring has that many records, is never unmapped, and any bytes are valid.
        unsafe { core::slice::from_raw_parts(self.state.ring, self.state.records) }
    }

    pub fn mpi_tables(self) -> Option<&'static mpi::Tables> {
        // SAFETY: null, or a part of the segment, which is never unmapped and in which any bytes are valid.
        unsafe { self.state.mpi_tables.as_ref() }
    }

    #[inline]
    pub fn nccl_tables(self) -> Option<&'static nccl::Tables> {
        // SAFETY: as above.
        unsafe { self.state.nccl_tables.as_ref() }
    }

    #[inline]
    pub fn cost_tables(self) -> Option<&'static costs::Tables> {
        // SAFETY: as above.
        unsafe { self.state.cost_tables.as_ref() }
    }

    pub fn clock(self) -> Clock {
        self.state.clock
    }

    /// Whether the runtime's level is `full`, so that its device work is timed.
    #[inline]
    pub fn traces(self, runtime: Runtime) -> bool {
        if runtime.traits().is_costly_to_trace {
            self.state.traces_costly_runtimes
        } else {
            self.state.traces_devices
        }
    }

    /// Says that the process uses a runtime, whose level may be lower than the process's.
    pub fn note_use(self, runtime: Runtime) {
        if !self.traces(runtime) {
            self.header().level.set(Level::States as u64);
        }
    }

    #[inline]
    pub fn part<T: ProcessPart>(self) -> &'static T {
        const { assert!(size_of::<T>() <= size_of::<Room>() && align_of::<T>() <= align_of::<Room>()) };
        // SAFETY: the room starts as zeros, which are a valid `T`, and only ever holds a `T`.
        unsafe { &*self.state.parts[T::INDEX].0.get().cast() }
    }

    /// A moment near the process's first call.
    pub fn anchor(self) -> Anchor {
        self.state.anchor
    }

    /// Publishes an adapter's status and its reason.
    pub fn report(self, runtime: Runtime, status: Status, reason: impl AsRef<[u8]>) {
        self.header().adapter(runtime).report(status, reason.as_ref());
        if !reason.as_ref().is_empty() {
            settings::debug(reason);
        }
    }
}

/// Threads that make their first calls at once each build a segment, and all but one throw theirs
/// away. None waits for another, and none goes unmeasured.
fn create(level: Level) -> Result<(), Message> {
    let before = CURRENT.load(Acquire);
    if Process::existing().is_some() {
        return Ok(());
    }
    if !optional::are_available() {
        return Err(
            Message::new().and("this glibc needs libpthread.so.0 and libdl.so.2, and one does not load")
        );
    }
    let pages = Mapping::private(size_of::<State>()).map_err(|_| Message::new().and("out of memory"))?;
    if !pages.wipe_on_fork() && !wipe_in_fork_handler() {
        return Err(Message::new().and("no way to learn of a fork"));
    }
    let clock = Clock::choose();
    let draft = NewSegment::new(clock, level)?;
    // SAFETY: the pages are a zeroed `State` that no other thread knows of yet.
    let state = unsafe { &mut *pages.start::<State>() };
    (state.fixed, state.ring, state.records) = (draft.mapping.start(), draft.ring(), draft.records);
    (state.mpi_tables, state.nccl_tables) = (draft.optional_part(0), draft.optional_part(1));
    state.cost_tables = draft.optional_part(2);
    (state.clock, state.traces_devices) = (clock, level == Level::Full);
    state.traces_costly_runtimes = settings::traces_costly_runtimes();
    state.anchor = Anchor::now(clock);

    if CURRENT.compare_exchange(before, pages.start(), AcqRel, Acquire).is_ok() {
        // SAFETY: null, or what `on_new_segment` stored.
        let hook =
            unsafe { core::mem::transmute::<*mut (), Option<fn(Process)>>(ON_NEW_SEGMENT.load(Relaxed)) };
        hook.zip(Process::existing()).inspect(|(hook, process)| hook(*process));
        draft.fixed().header.magic.publish(MAGIC);
        register::offer(&draft.file);
        draft.file.abandon();
        draft.mapping.keep();
        pages.keep();
    }
    Ok(())
}

/// For kernels that cannot wipe pages themselves.
fn wipe_in_fork_handler() -> bool {
    extern "C" fn in_child() {
        if let Some(process) = Process::existing() {
            // SAFETY: a forked child has one thread.
            unsafe { memory::wipe(process.state) };
        }
    }

    in_each_child(in_child)
}

/// Registers a fork handler, and says whether that worked.
pub fn in_each_child(handler: extern "C" fn()) -> bool {
    type Handler = Option<extern "C" fn()>;
    type Register = extern "C" fn(Handler, Handler, Handler, usize) -> c_int;

    // glibc exports only the first name and musl only the second, which ignores the last argument.
    loader::first(c"__register_atfork").or_else(|| loader::first(c"pthread_atfork")).is_some_and(|symbol| {
        // SAFETY: that is the function's type.
        let register = unsafe { core::mem::transmute::<loader::Symbol, Register>(symbol) };
        register(None, None, Some(handler), 0) == 0
    })
}
