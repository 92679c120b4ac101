//! The OpenCL adapter: an ICD layer that times calls, and follows each command to its end.
//!
//! The adapter uses no OpenCL header. Every argument and result is an integer, a pointer or a handle, and so
//! travels as one machine word. Handles are never dereferenced here, only given back to the runtime.
//! `docs/opencl.md` has the rules by which work is counted.

mod calls;
mod commands;
mod completion;
mod constants;
mod devices;
mod effect;
mod layer;
mod next;
mod pending;
mod queues;
mod table;
mod timer;
mod tracking;
mod twin;

use gputally_abi::codes::{Runtime, State, Status};

use self::constants::CL_SUCCESS;
use self::next::Next;
use crate::os::libc;
use crate::process::Process;
use crate::thread::{self, CallId};

/// An OpenCL object.
type Handle = usize;

/// One call by the program, which has yet to be passed on.
#[derive(Clone, Copy)]
struct Call<const N: usize> {
    next: &'static Next,
    index: usize,
    name: &'static str,
    arguments: [usize; N],
    invoke: unsafe fn(&Next, [usize; N]) -> usize,
}

impl<const N: usize> Call<N> {
    #[inline(always)]
    fn forward(self) -> usize {
        // SAFETY: the arguments are the program's own, or `with` vouches for them.
        unsafe { (self.invoke)(self.next, self.arguments) }
    }

    /// # Safety
    /// The runtime may use `value` as that argument whenever the call is forwarded.
    #[inline(always)]
    unsafe fn with(mut self, position: usize, value: usize) -> Self {
        if let Some(argument) = self.arguments.get_mut(position) {
            *argument = value;
        }
        self
    }

    #[inline(always)]
    fn timed(
        self,
        state: State,
        run: impl FnOnce() -> usize,
        progressed: impl FnOnce(&usize) -> bool,
    ) -> usize {
        thread::timed(CallId::new(Runtime::OpenCl, self.index), || (state, self.name), run, progressed)
    }
}

/// A 32-bit argument or result. The rest of its word is undefined.
#[allow(clippy::cast_possible_truncation)]
const fn narrow(word: usize) -> u32 {
    word as u32
}

const fn succeeded(result: usize) -> bool {
    narrow(result).cast_signed() == CL_SUCCESS
}

/// The result of a call that fails with `code`.
const fn failure(code: i32) -> usize {
    code.cast_unsigned() as usize
}

/// A pointer, as an argument through which the runtime may read and write.
fn address<T>(value: &mut T) -> usize {
    core::ptr::from_mut(value).expose_provenance()
}

/// Item `index` of an array of the program's.
///
/// # Safety
/// The value is readable, as it is when the runtime has just accepted or written it.
unsafe fn read<T>(array: usize, index: usize) -> T {
    // SAFETY: the caller's promise.
    unsafe { core::ptr::with_exposed_provenance::<T>(array).add(index).read_unaligned() }
}

/// Writes a result for the program, unless it gave a null pointer.
///
/// # Safety
/// `place` is null or writable.
unsafe fn write<T>(place: usize, value: T) {
    if place != 0 {
        // SAFETY: the caller's promise.
        unsafe { core::ptr::with_exposed_provenance_mut::<T>(place).write_unaligned(value) };
    }
}

/// Says that something is being missed. The first reason stays.
#[cold]
fn report_partial(process: Process, reason: impl AsRef<[u8]>) {
    if process.header().adapter(Runtime::OpenCl).status.get() != Status::Partial as u64 {
        libc::unnoticed(|| process.report(Runtime::OpenCl, Status::Partial, reason));
    }
}
