//! The CUDA adapter. The driver loads the shim through `CUDA_INJECTION64_PATH`, and the shim
//! subscribes to CUPTI: callbacks give host states, and activity records give device time.

mod api;
mod buffers;
mod calls;
mod handover;
mod locate;
mod pinned;
mod poll;
mod records;

use core::ffi::{CStr, c_int, c_void};
use core::ptr;
use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};

use gputally_abi::codes::{Runtime, Status, Tally, process_flag};
use gputally_abi::layout::{DEVICES, Fixed};

use self::api::{Cupti, Driver};
pub use self::handover::functions;
use crate::os::libc;
use crate::os::loader::Library;
use crate::os::memory::Mapping;
use crate::process::Process;
use crate::regions::Launches;
use crate::settings;
use crate::text::Message;
use crate::thread::Threads;
use crate::worker::{BoundedLock, Worker};

static SESSION: AtomicPtr<Session> = AtomicPtr::new(ptr::null_mut());
/// Subscribing and handing over are each done whole.
static HANDOVER_LOCK: BoundedLock = BoundedLock::new();

/// The activity kinds that level `full` records. The first one does not serialise kernels.
const KINDS: [u32; 4] = [api::KERNEL, api::COPY, api::PEER_COPY, api::FILL];

/// One process's use of CUPTI. Zeros are a valid start for every field after `driver`.
#[repr(C)]
struct Session {
    /// The segment of the process that subscribed. A forked child inherits the subscription, but
    /// can use neither CUDA nor CUPTI.
    owner: &'static Fixed,
    cupti: Cupti,
    driver: Driver,
    subscriber: AtomicUsize,
    worker: Worker,
    is_over: AtomicBool,
    /// CUPTI has shut itself down, and must not be called again.
    has_failed: AtomicBool,
    /// The device may launch graphs itself, whose work leaves no records.
    has_device_graphs: AtomicBool,
    driver_is_ready: AtomicBool,
    counts_device_buffers: AtomicBool,
    /// A kernel was launched, and CUPTI has shown no sign of it yet.
    expects_records: AtomicBool,
    /// The last flush, at exit, left nothing unreported.
    ended_whole: AtomicBool,
    /// The ordinals on which a context was made.
    used: [AtomicBool; DEVICES],
    call_hooks: calls::CallHooks,
    buffers: buffers::Buffers,
    pinned: pinned::Pinned,
    launches: Launches,
}

type Failure = (Status, Message);

/// The driver calls this during `cuInit`.
#[unsafe(no_mangle)]
extern "C" fn InitializeInjection() -> c_int {
    if let Some(process) =
        Process::get().filter(|process| process.header().adapter(Runtime::Cuda).status.get() == 0)
    {
        process.note_use(Runtime::Cuda);
        process.report(Runtime::Cuda, Status::Active, "");
        if let Err((status, reason)) = libc::unnoticed(|| HANDOVER_LOCK.run(|| start(process))) {
            process.report(Runtime::Cuda, status, reason);
        }
    }
    1
}

fn start(process: Process) -> Result<(), Failure> {
    let session = probe(process)?;
    // SAFETY: `probe` made these pages a `Session`, and they are kept if CUPTI ever learns of them.
    let started = unsafe { &*session.start::<Session>() };
    let mut subscriber = 0;
    // SAFETY: the callback has CUPTI's type, and ignores everything until the session is published.
    match unsafe { (started.cupti.subscribe)(&mut subscriber, calls::on_callback, ptr::null()) } {
        api::SUCCESS => started.subscriber.store(subscriber, Relaxed),
        api::TAKEN => return Err(taken()),
        // After a failed subscription some releases crash in any further call.
        code => return Err(failed("cuptiSubscribe", code)),
    }
    SESSION.store(session.start(), Release);
    session.keep();
    started.begin(process).inspect_err(|_| started.release(process))
}

fn probe(process: Process) -> Result<Mapping, Failure> {
    let lacks = |library: &str, name: &CStr| {
        let reason = Message::new().and(library).and(" has no ").and(name.to_bytes());
        failure(reason.and("; CUDA 11.8 or later is needed"))
    };
    static WAS_TRIED: AtomicBool = AtomicBool::new(false);
    if WAS_TRIED.swap(true, AcqRel) {
        return Err(failure("it was forked after its parent had started CUDA, which CUPTI does not survive"));
    }
    if handover::PROFILER_WAS_SEEN.load(Acquire) {
        return Err(taken());
    }
    let libcuda = Library::loaded(c"libcuda.so.1").ok_or_else(|| failure("libcuda.so.1 is not loaded"))?;
    let driver = Driver::load(&libcuda).map_err(|name| lacks("the driver", name))?;
    let mut version = 0;
    // SAFETY: this call works before the driver is initialised.
    unsafe { (driver.version)(&mut version) };
    // Neither library survives being unloaded once CUPTI has run.
    libcuda.keep();
    let library = core::mem::ManuallyDrop::new(locate::cupti(version).map_err(failure)?);
    // Not every process tells the shim of new libraries, and a profiler must not go unnoticed.
    library.image().inspect(|&image| _ = crate::wrap::definitions(image, &[functions()]));
    let cupti = Cupti::load(&library).map_err(|name| lacks("libcupti", name))?;
    library.path().inspect(|path| settings::debug(Message::new().and("using ").and(path)));

    let pages = Mapping::private(size_of::<Session>()).map_err(|_| failure("out of memory"))?;
    let session = pages.start::<Session>();
    // SAFETY: the pages are zeroed and large enough, and these are the fields that zeros do not suit.
    unsafe {
        (&raw mut (*session).owner).write(process.segment);
        (&raw mut (*session).cupti).write(cupti);
        (&raw mut (*session).driver).write(driver);
    }
    Ok(pages)
}

fn failure(reason: impl AsRef<[u8]>) -> Failure {
    (Status::Failed, Message::new().and(reason))
}

fn taken() -> Failure {
    (Status::SteppedAside, Message::new().and("a profiler has CUPTI, which serves one tool at a time"))
}

fn failed(step: &str, code: u32) -> Failure {
    let reason = Message::new().and(step).and(" failed with CUPTI error ").and_number(code.into());
    let needs = "; CUPTI needs a supported GPU, and a release no newer than the driver (see GPUTALLY_CUPTI)";
    failure(reason.and(needs))
}

impl Session {
    #[inline(always)]
    fn current() -> Option<(&'static Self, Process)> {
        // SAFETY: null, or a session that is never unmapped.
        let session = unsafe { SESSION.load(Acquire).as_ref() }?;
        Some((session, Process::existing().filter(|process| ptr::eq(process.segment, session.owner))?))
    }

    fn begin(&'static self, process: Process) -> Result<(), Failure> {
        let check = |step, code| if code == api::SUCCESS { Ok(()) } else { Err(failed(step, code)) };
        if process.traces(Runtime::Cuda) {
            // SAFETY: the callbacks have CUPTI's types.
            let code = unsafe { (self.cupti.register_buffers)(buffers::on_request, buffers::on_complete) };
            check("cuptiActivityRegisterCallbacks", code)?;
            for kind in KINDS {
                // SAFETY: the buffers' callbacks are in place.
                check("cuptiActivityEnable", unsafe { (self.cupti.enable)(kind) })?;
            }
        }
        calls::enable(self).or_else(|code| check("enabling callbacks", code))?;
        // SAFETY: the handler is in a library that is never unloaded.
        if unsafe { libc::__cxa_atexit(at_exit, ptr::null(), ptr::null()) } != 0
            || !self.worker.start(self, poll::run)
        {
            return Err(failure("could not start the thread that reads CUPTI's records"));
        }
        process.header().flags.flag(process_flag::COUNTS_PINNED);
        if settings::is_on(c"GPUTALLY_MPI_DEVICE_BUFFERS") {
            self.counts_device_buffers.store(true, Relaxed);
            process.header().flags.flag(process_flag::COUNTS_DEVICE_BUFFERS);
        }
        Ok(())
    }

    #[cold]
    fn note_graph(&self, process: Process, flags: usize) {
        if flags & api::DEVICE_LAUNCH != 0 && process.traces(Runtime::Cuda) {
            self.has_device_graphs.store(true, Release);
            let reason = "CUPTI does not record graphs that a device launches, so device time is unknown from the first on";
            libc::unnoticed(|| process.report(Runtime::Cuda, Status::Partial, reason));
        }
    }

    /// CUPTI finalises itself after this, and the calls that are open get no closing callback.
    #[cold]
    fn note_fatal_error(&self, process: Process) {
        self.has_failed.store(true, Release);
        self.is_over.store(true, Release);
        process.part::<Threads>().abandon_hooks();
        let reason = "CUPTI shut itself down after a fatal error; CUDA is not measured from then on";
        libc::unnoticed(|| process.report(Runtime::Cuda, Status::Failed, reason));
    }

    /// Leaves CUPTI as if the shim had never used it, and holding none of our buffers.
    fn release(&self, process: Process) {
        if self.is_over.swap(true, AcqRel) {
            return;
        }
        // SAFETY: these undo `begin`, and are harmless for a step that it did not reach.
        unsafe {
            for kind in KINDS.into_iter().chain([api::MIGRATION]).filter(|_| process.traces(Runtime::Cuda)) {
                (self.cupti.disable)(kind);
            }
            self.worker.stop(process.clock());
            if process.traces(Runtime::Cuda) {
                // The worker may have been switching it on just then.
                (self.cupti.disable)(api::MIGRATION);
            }
            (self.cupti.unsubscribe)(self.subscriber.load(Relaxed));
        }
        process.part::<Threads>().abandon_hooks();
    }
}

extern "C" fn at_exit(_: *const c_void) {
    if let Some((session, process)) = Session::current() {
        libc::unnoticed(|| session.worker.stop(process.clock()));
    }
}

#[inline(always)]
pub fn counts_mpi_buffers() -> bool {
    // SAFETY: null, or a session that is never unmapped.
    unsafe { SESSION.load(Acquire).as_ref() }
        .is_some_and(|session| session.counts_device_buffers.load(Relaxed))
}

/// Counts an MPI call if one of its buffers is device memory. It never initialises CUDA.
#[inline(always)]
pub fn note_mpi_buffers(buffers: impl FnOnce() -> Option<[usize; 2]>) {
    #[inline(never)]
    fn examine([first, second]: [usize; 2]) {
        let Some((session, process)) = Session::current() else { return };
        let on_device = |address| {
            let mut kind = 0;
            // SAFETY: the driver is initialised, and answers with 0 for an address that it does not know.
            unsafe { (session.driver.pointer_attributes)(1, &api::MEMORY_TYPE, &&raw mut kind, address) };
            kind == api::DEVICE_MEMORY
        };
        if session.driver_is_ready.load(Acquire)
            && libc::unnoticed(|| on_device(first) || second != first && on_device(second))
        {
            process.header().tally(Tally::MpiDeviceBufferCalls).add(1);
        }
    }

    if counts_mpi_buffers() {
        buffers().into_iter().for_each(examine);
    }
}
