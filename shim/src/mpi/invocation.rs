//! One call on its way through the shim: times it, has it recorded, and tells a call inside another from one
//! that follows an exception or a `longjmp`.

use core::cell::Cell;
use core::ffi::c_int;
use core::ptr;
use core::sync::atomic::Ordering::Relaxed;

use gputally_abi::clock::{Ticks, cycles};
use gputally_abi::codes::{Exit, Runtime, State};
use gputally_abi::layout::Activity;
use gputally_abi::mpi::Phase;

use super::arguments::{Arguments, SUCCESS};
use super::calls::Kind;
use super::effects::Effect;
use super::forms::Call;
use super::payload::{Finished, PAYLOADS, Payload};
use super::rank::{Rank, unlikely};
use super::waits::Recorder;
use super::{error_handlers, nested, span, startup};
use crate::os::memory;
use crate::process::Process;
use crate::thread::usual::UsualThread;
use crate::thread::{CallId, Thread};
use crate::wrap::Wrapped;

/// The bit of [`Thread::frame`] that marks a call which is not timed.
const UNTIMED: usize = 1;

#[derive(Clone, Copy)]
pub struct Invocation {
    wrapped: &'static Wrapped,
    caller: u64,
    /// The stack pointer at the call.
    frame: usize,
}

impl Invocation {
    /// # Safety
    /// The arguments are those that one of this adapter's stubs gave.
    #[inline(always)]
    #[allow(clippy::cast_possible_truncation)]
    pub unsafe fn new(caller: f64, wrapped: f64, frame: f64) -> Self {
        // SAFETY: the caller's promise.
        let wrapped = unsafe { Wrapped::from_register(wrapped) };
        Self { wrapped, caller: caller.to_bits(), frame: frame.to_bits() as usize }
    }

    #[inline(always)]
    pub fn target(self) -> *const () {
        self.wrapped.target()
    }

    #[inline(always)]
    fn call(self) -> Call {
        // SAFETY: the promise to `new`.
        unsafe { Call::of(self.wrapped) }
    }

    /// Tells the function from every other.
    #[inline(always)]
    fn function(self) -> u64 {
        ptr::from_ref(self.wrapped).addr() as u64
    }

    #[inline(always)]
    fn describe(self, recorder: Recorder, activity: Activity, since: Ticks, function: u64) {
        let waiter = recorder.waiter;
        // A loop of polls makes one call again and again, and reading is cheaper than writing.
        if waiter.caller.settled() != self.caller || waiter.function.settled() != function || function == 0 {
            waiter.activity.set(activity.0.into());
            waiter.caller.set(self.caller);
            waiter.function.set(function);
        }
        waiter.since.set(since.0);
    }

    /// Makes a timed call of a real MPI if nothing about it is unusual, in fewer instructions than
    /// [`Invocation::general`]. Otherwise it does nothing.
    ///
    /// # Safety
    /// The words are the call's, which has that effect and payload, no large counts, and that kind if it is a poll.
    #[inline(always)]
    pub unsafe fn usual(
        self,
        (kind, effect, payload): (Kind, Effect, Payload),
        is_fortran: bool,
        words: &[Cell<usize>],
        invoke: impl FnOnce() -> c_int,
    ) -> Option<c_int> {
        if words.len() >= 4 && crate::cuda::counts_mpi_buffers() {
            return None;
        }
        let call = self.call();
        let counted = if is_fortran { call.in_c() } else { call };
        let Some(usual) = UsualThread::current().filter(|usual| usual.is_outside_calls()) else {
            unlikely();
            return None;
        };
        let (thread, rank) = (usual.thread(), Recorder::of(usual.thread())?.rank);
        let recorder = rank.is_running().then_some(Recorder { rank, waiter: &rank.0.waiters[0] })?;
        // The processor reads the clock and searches at once, if the clock comes first.
        let now = cycles();
        let known = usual.known_call(CallId::new(Runtime::Mpi, counted.number()), self.caller)?;
        let activity = known.activity;
        thread.frame.store(self.frame, Relaxed);
        usual.enter(known, State::Mpi, now);
        self.describe(recorder, activity, now, self.function());

        // SAFETY: the caller's promise.
        let (arguments, code) =
            (unsafe { Arguments::new(words, call, is_fortran, kind) }, Cell::new(SUCCESS));
        arguments.ask_for_error_code(&code);
        recorder.before_while_running(effect, activity.name(), arguments);
        known.entry.count.add_alone(1);
        close_on_unwinding();
        let result = invoke();
        if !is_still_open(thread, self.frame) {
            return Some(result);
        }
        let is_alone = thread.is_in_outermost_call();
        // Here too the clock comes first, unless the records must tell whether the call made progress.
        if is_alone && !effect.is_poll() {
            usual.stop(known, State::Mpi, true);
        }
        let succeeded = arguments.succeeded(result);
        let progressed = recorder.after(effect, activity.name(), arguments, succeeded);
        if is_alone && effect.is_poll() {
            usual.stop(known, State::Mpi, progressed);
        }
        if payload != Payload::None && succeeded {
            let finished = Finished { rank: recorder.rank, arguments, effect, is_large: false };
            match finished.bytes(payload) {
                Some(bytes) => known.entry.bytes.add_alone(bytes),
                None => thread.size_call(None),
            }
        }
        usual.leave(is_alone, progressed);
        thread.frame.store(0, Relaxed);
        Some(result)
    }

    /// Makes any call. A library that is no [real MPI](super::library::inspect) has its calls only timed.
    ///
    /// # Safety
    /// The words are the call's.
    #[inline(never)]
    pub unsafe fn general(self, is_real: bool, words: &[Cell<usize>], invoke: &dyn Fn() -> c_int) -> c_int {
        let call = self.call();
        if call.effect() == Effect::AddHandler {
            words.first().filter(|_| is_real).inspect(|word| word.set(error_handlers::replace(word.get())));
            return invoke();
        }
        // SAFETY: the caller's promise.
        let (arguments, code) =
            (unsafe { Arguments::new(words, call, call.is_fortran(), call.kind()) }, Cell::new(SUCCESS));
        if is_real {
            arguments.ask_for_error_code(&code);
        }
        let thread = Thread::current();
        if let Some((process, code)) =
            (call.effect() == Effect::Abort).then(|| Process::existing().zip(arguments.int(1))).flatten()
        {
            process.header().declare_exit(Exit::Aborted, code);
        }
        if let Some(thread) = thread.filter(|thread| thread.frame.load(Relaxed) != 0) {
            if self.is_inside_open_call(thread) {
                return self.inside(thread, is_real, arguments, invoke);
            }
            close_abandoned(thread);
        }
        let outermost = || match thread {
            Some(thread) => self.outermost(thread, is_real, arguments, invoke),
            None => self.unrecorded(None, is_real, arguments, invoke),
        };
        match call.effect() {
            Effect::Initialize => span::open(|| startup::around(outermost)),
            Effect::OpenSession => span::open(outermost),
            Effect::Finish | Effect::CloseSession => span::close(outermost),
            _ => outermost(),
        }
    }

    #[inline(always)]
    fn identity(self) -> (CallId, impl Fn() -> (State, crate::wrap::Name) + Copy) {
        let counted = self.call().in_c();
        let describe = move || {
            (if counted.effect().is_setup() { State::MpiSetup } else { State::Mpi }, counted.symbol())
        };
        (CallId::new(Runtime::Mpi, counted.number()), describe)
    }

    #[inline(never)]
    fn outermost(
        self,
        thread: &Thread,
        is_real: bool,
        arguments: Arguments,
        invoke: &dyn Fn() -> c_int,
    ) -> c_int {
        let (call, (id, describe)) = (self.call(), self.identity());
        let (is_timed, activity) = (call.effect().is_timed(), thread.activity(id, describe));
        let effect = if is_real { call.effect() } else { Effect::Opaque };
        let recorder = Recorder::of(thread).or_else(|| Recorder::attach(thread));
        let frame = if is_timed { self.frame } else { self.frame | UNTIMED };
        thread.frame.store(frame, Relaxed);
        if is_timed {
            thread.enter_from(id, describe, self.caller);
        }
        if let Some(recorder) = recorder {
            self.describe(recorder, activity, thread.since(), if is_real { self.function() } else { 0 });
            recorder.before(effect, activity.name(), arguments);
        }
        // Inside the timed call, so that asking the driver counts as no GPU call.
        crate::cuda::note_mpi_buffers(|| thread.is_in_outermost_call().then(|| buffers(call, arguments))?);
        close_on_unwinding();
        let result = invoke();
        if is_still_open(thread, frame) {
            let succeeded = arguments.succeeded(result);
            let recorded =
                recorder.map(|recorder| recorder.after(effect, activity.name(), arguments, succeeded));
            let found = || !call.effect().is_poll() || succeeded && arguments.found();
            let payload = PAYLOADS[call.row()];
            if payload != Payload::None {
                let rank = recorder.map(|recorder| recorder.rank).filter(|_| is_real);
                let finished =
                    rank.map(|rank| Finished { rank, arguments, effect, is_large: call.is_large() });
                thread.size_call(if succeeded { finished.and_then(|it| it.bytes(payload)) } else { Some(0) });
            }
            if is_timed {
                thread.leave(recorded.filter(|_| is_real).unwrap_or_else(found));
            }
            thread.frame.store(0, Relaxed);
        }
        result
    }

    /// Whether the thread's open call is still on the stack, above this one.
    fn is_inside_open_call(self, thread: &Thread) -> bool {
        /// So near an address is on the stack that is in use.
        const NEAR: usize = 4096;
        let open = thread.frame.load(Relaxed) & !UNTIMED;
        if self.frame >= open {
            return false;
        }
        // On x86-64 the call's return address lies at its frame, until other calls overwrite it.
        let Some(recorder) = Recorder::of(thread).filter(|_| cfg!(target_arch = "x86_64")) else {
            return true;
        };
        let caller = recorder.waiter.caller.get();
        if open - self.frame <= NEAR {
            // SAFETY: the address is aligned, and on the stack.
            return unsafe { ptr::with_exposed_provenance::<u64>(open).read_volatile() } == caller;
        }
        u32::try_from(caller & u64::from(u32::MAX)).is_ok_and(|low| memory::holds(open, low))
    }

    /// Makes a call inside another, whose time it is part of.
    fn inside(
        self,
        thread: &Thread,
        is_real: bool,
        arguments: Arguments,
        invoke: &dyn Fn() -> c_int,
    ) -> c_int {
        let Some(recorder) = Recorder::of(thread).filter(|_| is_real) else { return invoke() };
        let (open, own) = (recorder.waiter.function.get(), self.function());
        // Fortran's wrapper calls C's, and a tool may call the next definition of its function.
        let outer =
            usize::try_from(open).ok().and_then(Wrapped::at).map(|outer| Call::numbered(outer.number()));
        if open != own && outer.is_some_and(|outer| outer.row() == self.call().row()) {
            return invoke();
        }
        recorder.interrupt();
        recorder.waiter.function.set(own);
        let result = self.unrecorded(Some(thread), is_real, arguments, invoke);
        Recorder::of(thread).inspect(|recorder| recorder.waiter.function.set(open));
        result
    }

    #[inline(never)]
    fn unrecorded(
        self,
        thread: Option<&Thread>,
        is_real: bool,
        arguments: Arguments,
        invoke: &dyn Fn() -> c_int,
    ) -> c_int {
        let Some(rank) = Rank::running().filter(|_| is_real) else { return invoke() };
        let (id, describe) = self.identity();
        let name =
            Process::existing().map_or(0, |process| crate::thread::activity(process, id, describe).name());
        let is_collective = nested::before(rank, self.call().effect(), name, arguments);
        // With no thread to keep it in, a Fortran call is not told from the C call that it may make.
        if is_collective && thread.is_none() && self.call().is_fortran() {
            rank.give_up(Phase::Bypassed);
        }
        let result = invoke();
        if is_collective && !arguments.succeeded(result) {
            Rank::running().inspect(|rank| rank.give_up(Phase::CollectiveFailed));
        }
        result
    }
}

/// Whether a call that has returned is still its thread's open one. In a child that the call forked it is not,
/// and neither if the thread ran another call on another stack meanwhile.
#[inline(always)]
fn is_still_open(thread: &Thread, frame: usize) -> bool {
    #[cold]
    fn give_up() {
        Rank::running().inspect(|rank| rank.give_up(Phase::Interleaved));
    }

    let is_open = thread.frame.load(Relaxed) == frame;
    if !is_open {
        give_up();
    }
    is_open
}

/// Has the thread's open call closed when an exception leaves the function that this is inlined into, so that a
/// program which goes on computing is not read as waiting. That function's unwind table names a personality
/// routine, which costs a call nothing.
/// If it closes a call that goes on, [`is_still_open`] finds that out.
#[inline(always)]
fn close_on_unwinding() {
    #[cfg_attr(not(standalone), allow(dead_code))]
    extern "C" fn personality(_version: c_int, actions: c_int) -> c_int {
        const CLEANUP_PHASE: c_int = 2;
        const CONTINUE_UNWINDING: c_int = 8;
        if actions & CLEANUP_PHASE != 0 {
            Thread::known()
                .filter(|thread| thread.frame.load(Relaxed) != 0)
                .inspect(|thread| close_abandoned(thread));
        }
        CONTINUE_UNWINDING
    }

    // SAFETY: the directive emits no code. Its first number says that the address is a relative one of 4 bytes.
    #[cfg(standalone)]
    unsafe {
        core::arch::asm!(".cfi_personality 0x1b, {}", sym personality, options(nomem, nostack, preserves_flags));
    }
}

#[cold]
fn close_abandoned(thread: &Thread) {
    Recorder::of(thread).inspect(|recorder| recorder.abandon());
    if thread.frame.swap(0, Relaxed) & UNTIMED == 0 {
        thread.leave(false);
    }
}

/// The addresses of a call's data.
fn buffers(call: Call, arguments: Arguments) -> Option<[usize; 2]> {
    let Kind::Data(first, last) = call.kind() else { return None };
    let words = [first, last].map(|position| arguments.word(position.into()));
    if !call.takes_descriptors() {
        return Some(words);
    }
    // SAFETY: an array's descriptor starts with the address of its data.
    Some(words.map(|descriptor| unsafe { (descriptor as *const usize).as_ref() }.map_or(0, |&data| data)))
}
