//! The HIP adapter: a tool of rocprofiler-sdk, which finds the preloaded `rocprofiler_configure`.
//! The SDK's callbacks give host states, and each kernel and copy as it is enqueued and as it ends.

mod agents;
mod api;
mod calls;
mod handover;
mod in_flight;
mod poll;
mod sdk_start;
mod symbols;
mod work;

use core::cell::UnsafeCell;
use core::ffi::{c_char, c_int, c_void};
use core::mem::MaybeUninit;
use core::ptr;
use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64};

use gputally_abi::codes::{Runtime, Status};
use gputally_abi::layout::Fixed;

use self::api::{Hip, Major, Sdk};
pub use self::handover::functions;
use crate::clock::Clock;
use crate::collectives::Collectives;
use crate::os::libc;
use crate::os::loader::{self, Library};
use crate::os::memory::{Mapping, field};
use crate::process::Process;
use crate::settings;
use crate::text::Message;
use crate::worker::Worker;

static SESSION: AtomicPtr<Session> = AtomicPtr::new(ptr::null_mut());
static STOOD_DOWN: AtomicBool = AtomicBool::new(false);

/// The shim's use of the SDK. Zeros are a valid start for every field after `collectives`.
#[repr(C)]
struct Session {
    sdk: Sdk,
    collectives: Collectives,
    context: api::Context,
    /// The segment of the first process to call HIP. A child forked after that inherits the
    /// callbacks, but cannot use HIP.
    owner: AtomicPtr<Fixed>,
    worker: Worker,
    needs_worker: AtomicBool,
    /// Written once, by the thread that sets `owner`. The worker must not search for it: a child that
    /// is forked meanwhile would find the loader locked for good.
    hip: UnsafeCell<MaybeUninit<Hip>>,
    has_hip: AtomicBool,
    /// What to add to the SDK's time, which is `CLOCK_BOOTTIME`, to get `CLOCK_MONOTONIC`.
    offset: AtomicU64,
    hooks: calls::Hooks,
    agents: agents::Agents,
    kernels: work::Kernels,
}

// SAFETY: `hip` is read only once `has_hip` is set, and all else is constant or atomic by then.
unsafe impl Sync for Session {}

type Failure = (Status, Message);

/// The SDK calls this as it starts, and then the tool's `initialize`.
#[unsafe(no_mangle)]
unsafe extern "C" fn rocprofiler_configure(
    version: u32,
    _: *const c_char,
    _: u32,
    client: *mut u8,
) -> Option<&'static api::Tool> {
    // Exit needs no `finalize`: the SDK reports all work before that, and the worker stops earlier still.
    static TOOL: api::Tool = api::Tool { size: api::TOOL_SIZE, initialize, finalize: None, data: 0 };
    libc::unnoticed(|| {
        may_measure().then_some(())?;
        let major = major(version / 10_000).inspect_err(stand_down).ok()?;
        // SAFETY: the client's name is ours to set.
        unsafe {
            client.add(major.pick(api::CLIENT_NAME)).cast::<*const c_char>().write(c"gputally".as_ptr())
        };
        Some(&TOOL)
    })
}

extern "C" fn initialize() -> c_int {
    libc::unnoticed(|| start().inspect_err(stand_down).map_or(-1, |()| 0))
}

/// A context cannot be destroyed, but does nothing until it is started, which is the last step.
fn start() -> Result<(), Failure> {
    handover::check()?;
    let library =
        sdk_start::loaded().ok_or_else(|| failure("rocprofiler-sdk is not among the loaded libraries"))?;
    let (sdk, major) = examine(&library)?;
    library.keep();

    let pages = Mapping::private(size_of::<Session>()).map_err(|_| failure("out of memory"))?;
    let place = pages.start::<Session>();
    // SAFETY: the pages are zeroed, large enough and ours alone, and these are the fields that zeros do not suit.
    let session = unsafe {
        (&raw mut (*place).sdk).write(sdk);
        (&raw mut (*place).collectives).write(Collectives::from_environment());
        &mut *place
    };
    session.agents.list(&session.sdk, major)?;
    session.align_clocks(Clock::choose());
    // SAFETY: it writes one handle.
    check("rocprofiler_create_context", unsafe { (session.sdk.create_context)(&mut session.context) })?;

    let callback = match major {
        Major::Zero => on_callback::<{ api::RECORD_WORDS[0] }> as *const c_void,
        Major::One => on_callback::<{ api::RECORD_WORDS[1] }> as *const c_void,
    };
    let mut room = [0; calls::IDS];
    let timed = session.hooks.choose_calls(&session.sdk, &mut room)?;
    let timed = if can_choose(&session.sdk, timed, callback) { timed } else { &[] };
    // No operations means all. Dispatches come last, since asking for them has the SDK wrap every queue.
    let services: [(u32, &[u32]); 4] =
        [(api::CALLS, timed), (api::CODE, &[]), (api::COPIES, &[]), (api::DISPATCHES, &[])];
    let count = if settings::traces_costly_runtimes() { 4 } else { 2 };
    for (kind, operations) in services.into_iter().take(count) {
        // SAFETY: the callback takes this version's record, and ignores all until the session is published.
        let code = unsafe {
            (session.sdk.trace)(session.context, kind, operations.as_ptr(), operations.len(), callback, 0)
        };
        check("rocprofiler_configure_callback_tracing_service", code)?;
    }
    // SAFETY: our own context.
    check("rocprofiler_start_context", unsafe { (session.sdk.start)(session.context) })?;
    session.needs_worker.store(true, Relaxed);
    SESSION.store(place, Release);
    pages.keep();
    Ok(())
}

/// Some releases have more calls than their lists have room for. A refusal spoils a context, so a spare one asks.
fn can_choose(sdk: &Sdk, calls: &[u32], callback: *const c_void) -> bool {
    const LEAST_ROOM: u32 = 512;
    let mut spare = 0;
    // SAFETY: it writes one handle, and that context is never started.
    calls.last().filter(|&&last| last >= LEAST_ROOM).is_none_or(|last| unsafe {
        (sdk.create_context)(&mut spare) == api::SUCCESS
            && (sdk.trace)(spare, api::CALLS, last, 1, callback, 0) == api::SUCCESS
    })
}

/// The SDK's functions and layout, if the shim can use it.
fn examine(library: &Library) -> Result<(Sdk, Major), Failure> {
    let sdk = Sdk::load(library).map_err(|name| {
        let reason = Message::new().and("rocprofiler-sdk has no ").and(name.to_bytes());
        failure(reason.and("; ROCm 6.2 or later is needed"))
    })?;
    let mut version = 0;
    // SAFETY: it writes three numbers, and starts nothing.
    check("rocprofiler_get_version", unsafe { (sdk.version)(&mut version, &mut 0, &mut 0) })?;
    Ok((sdk, major(version)?))
}

fn major(number: u32) -> Result<Major, Failure> {
    match number {
        0 => Ok(Major::Zero),
        1 => Ok(Major::One),
        _ => {
            let reason = Message::new().and("rocprofiler-sdk ").and_number(number.into());
            Err(failure(reason.and(".x is newer than this gputally knows; upgrade gputally")))
        }
    }
}

fn failure(reason: impl AsRef<[u8]>) -> Failure {
    (Status::Failed, Message::new().and(reason))
}

fn check(step: &str, code: u32) -> Result<(), Failure> {
    if code == api::SUCCESS {
        return Ok(());
    }
    let reason = Message::new().and(step).and(" failed with status ").and_number(code.into());
    Err(failure(reason.and("; set ROCPROFILER_LOG_LEVEL=info for rocprofiler-sdk's own account")))
}

fn may_measure() -> bool {
    !STOOD_DOWN.load(Acquire) && settings::level().is_some()
}

/// Gives HIP up for good, and says why.
fn stand_down((status, reason): &Failure) {
    if !STOOD_DOWN.swap(true, AcqRel) {
        Process::get().inspect(|process| process.report(Runtime::Hip, *status, reason));
    }
}

/// Says what goes unmeasured, unless the status already says something of the kind.
fn report_gap(process: Process, reason: &str) {
    if process.header().adapter(Runtime::Hip).status.get() <= Status::Active as u64 {
        libc::unnoticed(|| process.report(Runtime::Hip, Status::Partial, reason));
    }
}

/// HIP's own functions, if the process has loaded it.
fn runtime() -> Option<Hip> {
    loader::libraries().find_map(|library| Hip::load(&library).ok().inspect(|_| library.keep()))
}

/// The SDK passes it by value, so its size is part of the callback's type.
#[repr(C)]
struct Record<const WORDS: usize>([u64; WORDS]);

/// What a callback tells.
#[derive(Clone, Copy)]
struct Event {
    operation: u32,
    is_entry: bool,
    payload: *const u8,
}

/// `note` is ours to write as something begins, and comes back as it ends.
unsafe extern "C" fn on_callback<const WORDS: usize>(record: Record<WORDS>, note: &mut u64, _: usize) {
    let major = if WORDS == api::RECORD_WORDS[0] { Major::Zero } else { Major::One };
    let record = ptr::from_ref(&record).cast::<u8>();
    // SAFETY: the record has this version's layout, and the payload that goes with its kind.
    unsafe {
        let kind = field::<u32>(record, major.pick(api::KIND));
        let event = Event {
            operation: field(record, major.pick(api::OPERATION)),
            is_entry: field::<u32>(record, major.pick(api::PHASE)) == api::ENTER,
            payload: field(record, major.pick(api::PAYLOAD)),
        };
        let Some(session) = Session::existing() else { return };
        match (kind, session.process()) {
            (api::CALLS, Some(_)) => calls::on_call(session, event),
            (api::CALLS, None) if session.claim() => calls::on_call(session, event),
            (api::CODE, process) => work::on_code(session, process, event),
            (api::DISPATCHES, Some(process)) => work::on_dispatch(session, process, event, note),
            (api::COPIES, Some(process)) => work::on_copy(session, process, event, note),
            _ => {}
        }
    }
}

impl Session {
    #[inline(always)]
    fn existing() -> Option<&'static Self> {
        // SAFETY: null, or a session that is never unmapped.
        unsafe { SESSION.load(Acquire).as_ref() }
    }

    /// This process, if it has called HIP and owns the session.
    #[inline(always)]
    fn process(&self) -> Option<Process> {
        Process::existing().filter(|process| ptr::eq(process.segment, self.owner.load(Acquire)))
    }

    /// A process is measured from its first HIP call, and not from the SDK's start.
    #[cold]
    fn claim(&self) -> bool {
        if self.owner.load(Acquire).is_null()
            && let Some(process) = Process::get()
            && self.owner.swap(ptr::from_ref(process.segment).cast_mut(), AcqRel).is_null()
        {
            if let Some(hip) = libc::unnoticed(runtime) {
                // SAFETY: only this thread found no owner.
                unsafe { (*self.hip.get()).write(hip) };
                self.has_hip.store(true, Release);
            }
            if sdk_start::missed_hsa() {
                let reason = "device work is not seen, as ROCm was started before HIP was loaded; \
                              set ROCPROFILER_REGISTER_FORCE_LOAD=1";
                report_gap(process, reason);
            }
        }
        self.process().is_some()
    }

    fn hip(&self) -> Option<&Hip> {
        // SAFETY: it is written before the flag is set, and never again.
        self.has_hip.load(Acquire).then(|| unsafe { (*self.hip.get()).assume_init_ref() })
    }

    fn align_clocks(&self, clock: Clock) {
        let read = |time: &mut u64| {
            // SAFETY: it writes one number.
            unsafe { (self.sdk.timestamp)(time) };
        };
        self.offset.store(clock.offset_from(read, self.offset.load(Relaxed)), Relaxed);
    }

    /// Stops measuring. Calls and work that have begun still get their closing callbacks.
    fn end(&self, failure: &Failure) {
        let process = self.process();
        let is_forked = process.is_none() && !self.owner.load(Acquire).is_null();
        if is_forked || STOOD_DOWN.load(Acquire) {
            return;
        }
        // First, so that no daemon takes the silence that follows for idleness.
        stand_down(failure);
        // SAFETY: our own context.
        unsafe { (self.sdk.stop)(self.context) };
        process.inspect(|&process| self.worker.stop(process.clock()));
    }
}
