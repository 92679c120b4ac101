//! The shim's state in one process, made at its first runtime call.
//!
//! It lives in pages that a fork wipes, and they hold the only pointers to the segment. So a child
//! finds zeros wherever it looks, cannot write to its parent's segment, and starts anew.

use core::ffi::c_int;
use core::ptr;
use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use core::sync::atomic::{AtomicBool, AtomicPtr};

use gputally_abi::codes::{Level, Runtime, Status};
use gputally_abi::layout::{Fixed, Header, MAGIC, Record};

use crate::clock::Clock;
use crate::os::memory::{self, Mapping, Zeroed};
use crate::os::{libc, loader, optional};
use crate::regions::{Anchor, Regions};
use crate::segment::Draft;
use crate::text::Message;
use crate::thread::Threads;
use crate::{exit, register, settings};

static CURRENT: AtomicPtr<State> = AtomicPtr::new(ptr::null_mut());
static STOOD_DOWN: AtomicBool = AtomicBool::new(false);

#[repr(C)]
struct State {
    fixed: *const Fixed,
    ring: *const Record,
    records: usize,
    clock: Clock,
    traces_devices: bool,
    traces_cuda_and_hip: bool,
    anchor: Anchor,
    threads: Threads,
    regions: Regions,
}

// SAFETY: null pointers, zero, `Clock::Cycles`, false, unclaimed threads and no regions.
unsafe impl Zeroed for State {}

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

    pub fn clock(self) -> Clock {
        self.state.clock
    }

    /// Whether the level is `full`.
    pub fn traces_devices(self) -> bool {
        self.state.traces_devices
    }

    /// Whether their level is `full`.
    pub fn traces_cuda_and_hip(self) -> bool {
        self.state.traces_cuda_and_hip
    }

    /// Says that the process uses CUDA or HIP, whose level may be the lower one.
    pub fn note_cuda_or_hip(self) {
        if !self.traces_cuda_and_hip() {
            self.header().level.set(Level::States as u64);
        }
    }

    pub fn threads(self) -> &'static Threads {
        &self.state.threads
    }

    pub fn regions(self) -> &'static Regions {
        &self.state.regions
    }

    /// A moment near the process's first call.
    pub fn anchor(self) -> Anchor {
        self.state.anchor
    }

    /// Publishes how an adapter fares. Its first call marks it as active unless it has said otherwise.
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
    let draft = Draft::new(clock, level)?;
    // SAFETY: the pages are a zeroed `State` that no other thread knows of yet.
    let state = unsafe { &mut *pages.start::<State>() };
    (state.fixed, state.ring, state.records) = (draft.mapping.start(), draft.ring(), draft.records);
    (state.clock, state.traces_devices) = (clock, level == Level::Full);
    state.traces_cuda_and_hip = settings::traces_cuda_and_hip();
    state.anchor = Anchor::now(clock);

    if CURRENT.compare_exchange(before, pages.start(), AcqRel, Acquire).is_ok() {
        Process::existing().inspect(|&process| crate::on_new_segment(process));
        draft.fixed().header.magic.publish(MAGIC);
        register::offer(&draft.file);
        // A forked child inherits its parent's handler.
        if before.is_null() {
            exit::watch_quick_exit();
        }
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
