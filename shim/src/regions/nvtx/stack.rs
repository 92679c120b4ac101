//! Each thread's pushed ranges. NVTX has a stack for each thread and domain; here domains share one array.

use core::cell::Cell;
use core::ffi::{c_int, c_void};
use core::ptr;

use super::strings::Handle;
use super::{NO_LEVEL, stamp};
use crate::os::key::LazyKey;
use crate::os::libc::{self, ThreadKey};
use crate::os::memory::Mapping;
use crate::process::Process;
use crate::regions::{RegionId, unmatched};

const DEPTH: usize = 1000;

/// The key under which each thread keeps its [`Stack`].
static KEY: LazyKey = LazyKey::new();

#[derive(Clone, Copy)]
struct Range {
    domain: u16,
    /// The range's region's index plus one, or 0 if it was dropped.
    region: u16,
}

/// One page, which it owns.
#[repr(C)]
pub struct Stack {
    pages: Mapping,
    /// The [`stamp`] of the process that pushed the ranges.
    owner: Cell<u64>,
    depth: Cell<usize>,
    /// Pushes for which there was no room. They are the first to be popped.
    excess: Cell<usize>,
    ranges: [Cell<Range>; DEPTH],
}

/// Gives false if there is no key to be had.
pub fn prepare() -> bool {
    // SAFETY: the key's values are stacks.
    unsafe { KEY.get_or_create(on_thread_exit) }.is_some()
}

/// No other thread can pop what this one leaves, so its ranges end with it.
unsafe extern "C" fn on_thread_exit(stack: *mut c_void) {
    // SAFETY: the key's values are stacks, and this is never called with null. Nothing uses it afterwards.
    unsafe {
        let own = &*stack.cast::<Stack>();
        if let Some(process) = Process::existing().filter(|&process| stamp(process) == own.owner.get()) {
            own.open().iter().for_each(|range| range.get().end(process));
        }
        drop(stack.cast::<Mapping>().read());
    }
}

impl Range {
    fn end(self, process: Process) {
        usize::from(self.region).checked_sub(1).inspect(|&index| RegionId(index).end(process));
    }
}

impl Stack {
    /// The calling thread's stack. In a forked child it starts empty.
    pub fn own(process: Process) -> Option<&'static Self> {
        let key = KEY.get()?;
        // SAFETY: the key is ours, and its value lasts as long as this thread.
        let stack =
            unsafe { libc::pthread_getspecific(key).cast::<Self>().as_ref() }.or_else(|| Self::new(key))?;
        if stack.owner.replace(stamp(process)) != stamp(process) {
            stack.depth.set(0);
            stack.excess.set(0);
        }
        Some(stack)
    }

    #[cold]
    fn new(key: ThreadKey) -> Option<&'static Self> {
        let pages = Mapping::private(size_of::<Self>()).ok()?;
        let stack = pages.start::<Self>();
        // SAFETY: the key is ours, and zeros suit every field but the first.
        unsafe {
            (libc::unnoticed(|| libc::pthread_setspecific(key, stack.cast())) == 0).then(|| {
                ptr::write(&raw mut (*stack).pages, pages);
                &*stack
            })
        }
    }

    fn open(&self) -> &[Cell<Range>] {
        self.ranges.get(..self.depth.get()).unwrap_or_default()
    }

    fn level(&self, domain: u16) -> c_int {
        self.open().iter().map(|range| c_int::from(range.get().domain == domain)).sum()
    }

    /// Gives the new range's level in its domain, from 0. With no room, `begin` is not called.
    pub fn push(&self, domain: Handle, begin: impl FnOnce() -> Option<RegionId>) -> Option<c_int> {
        let (domain, depth) = (narrow(domain.0), self.depth.get());
        let Some(place) = self.ranges.get(depth).filter(|_| self.excess.get() == 0) else {
            self.excess.set(self.excess.get().saturating_add(1));
            return None;
        };
        let level = self.level(domain);
        place.set(Range { domain, region: begin().map_or(0, |region| narrow(region.0 + 1)) });
        self.depth.set(depth + 1);
        Some(level)
    }

    /// Ends the domain's latest range and gives its level, or -1 if there is none.
    pub fn pop(&self, process: Process, domain: Handle) -> c_int {
        if let Some(excess) = self.excess.get().checked_sub(1) {
            self.excess.set(excess);
            return NO_LEVEL;
        }
        let (domain, open) = (narrow(domain.0), self.open());
        let latest = open.iter().rposition(|range| range.get().domain == domain);
        let Some(rest @ [ended, later @ ..]) = latest.and_then(|at| open.get(at..)) else {
            unmatched(process);
            return -1;
        };
        ended.get().end(process);
        rest.iter().zip(later).for_each(|(place, next)| place.set(next.get()));
        self.depth.set(open.len() - 1);
        self.level(domain)
    }
}

fn narrow(number: usize) -> u16 {
    u16::try_from(number).unwrap_or(u16::MAX)
}
