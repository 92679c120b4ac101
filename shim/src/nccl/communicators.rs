//! Writes the segment's table of NCCL communicators.

use core::ffi::c_char;
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use gputally_abi::nccl::communicator_flag::{CAPTURED, FREED, READY};
use gputally_abi::nccl::{COMMUNICATORS, Collective, Communicator, Entry, NCCL_PART, RECENT};

use super::api::Handle;
use crate::os::libc;
use crate::os::memory::{Zeroed, field};
use crate::process::{Process, ProcessPart};

/// A word that holds a name from the segment's names has it in this many of its low bits.
const NAME_BITS: u32 = 16;

/// The addresses of NCCL's names for operations and types, which are literals, each with its place in the segment.
struct Names([AtomicU64; 64]);

// SAFETY: zeros are no names, and no other part has that index.
unsafe impl Zeroed for Names {}
// SAFETY: as above.
unsafe impl ProcessPart for Names {
    const INDEX: usize = 3;
}

/// A collective, as an event describes it.
pub struct Call {
    operation: *const c_char,
    element: *const c_char,
    count: u64,
    root: u32,
}

impl Call {
    /// # Safety
    /// The event has the four fields at those offsets, and its names are null or C strings that last.
    #[inline(always)]
    pub unsafe fn at(event: *const u8, [operation, element, count, root]: [usize; 4]) -> Self {
        // SAFETY: the caller's promise.
        unsafe {
            Self {
                operation: field(event, operation),
                element: field(event, element),
                count: field(event, count),
                root: field(event, root),
            }
        }
    }
}

/// The process's rank in one communicator.
#[derive(Clone, Copy)]
pub struct Member {
    process: Process,
    communicator: &'static Communicator,
    recent: &'static [Entry; RECENT],
}

impl Member {
    /// Gives the communicator's handle, which is not 0. `None` if it is not recorded.
    pub fn add(id: u64, name: &[u8], size: u32, rank: u32) -> Option<Handle> {
        let process = Process::get().filter(|process| process.clock().is_readable())?;
        let all = &process.nccl_tables()?.communicators;
        let fresh = usize::try_from(process.header().parts[NCCL_PART].claimed.add(1)).ok();
        let reuse = |old: &Communicator| {
            let flags = old.flags.get();
            flags & FREED != 0 && old.flags.replace(flags, 0)
        };
        let place = fresh.filter(|&place| place < COMMUNICATORS).or_else(|| all.iter().position(reuse))?;
        let new = all.get(place)?;
        new.id.set(id);
        new.size.set(size.into());
        new.rank.set(rank.into());
        new.name.set(name);
        let counts = [&new.entered, &new.last_collective, &new.last_message];
        counts.into_iter().chain(&new.sequences).for_each(|word| word.set(0));
        new.flags.publish(READY);
        Some(place + 1)
    }

    #[inline(always)]
    pub fn of(handle: Handle) -> Option<Self> {
        let (process, place) = (Process::existing()?, handle.wrapping_sub(1));
        let tables = process.nccl_tables()?;
        Some(Self {
            process,
            communicator: tables.communicators.get(place)?,
            recent: tables.recent.get(place)?,
        })
    }

    #[inline(always)]
    pub fn enter(self, call: &Call) {
        let (number, now) = (self.communicator.entered.get().wrapping_add(1), self.process.clock().ticks().0);
        let [operation, element] = [call.operation, call.element].map(|name| self.name(name).into());
        self.recent[usize::try_from(number).unwrap_or(0) % RECENT].set(Collective {
            operation,
            element,
            count: call.count,
            root: call.root,
            entered_at: now,
        });
        self.communicator.last_collective.set(now);
        self.communicator.entered.publish(number);
    }

    #[inline(always)]
    pub fn enter_message(self) {
        self.communicator.last_message.set(self.process.clock().ticks().0);
    }

    pub fn note_capture(self) {
        self.communicator.flags.flag(CAPTURED);
    }

    /// Version 4 does not say that a collective is in a graph. But NCCL leaves those out of its own count.
    #[inline(always)]
    pub fn check_sequence(self, call: &Call, sequence: u64) {
        let name = self.name(call.operation);
        let mut words = self.communicator.sequences.iter();
        let Some(word) = words.find(|word| word.get() == 0 || low_name(word.get()) == name) else { return };
        if word.get() >> NAME_BITS != sequence {
            self.note_capture();
        }
        word.set(sequence.wrapping_add(1) << NAME_BITS | u64::from(name));
    }

    pub fn free(self) {
        self.communicator.flags.flag(FREED);
    }

    /// The place of a name among the segment's names, or that of the empty name.
    #[inline(always)]
    fn name(self, name: *const c_char) -> u16 {
        let key = (name.addr() as u64) << NAME_BITS;
        for known in &self.process.part::<Names>().0 {
            match known.load(Relaxed) {
                0 => return self.add_name(known, key, name),
                word if (word ^ key) >> NAME_BITS == 0 => return low_name(word),
                _ => {}
            }
        }
        0
    }

    /// A name that another thread overwrites here is only stored a second time.
    #[cold]
    fn add_name(self, known: &AtomicU64, key: u64, name: *const c_char) -> u16 {
        // SAFETY: the promise to `Call::at`.
        let Some(name) = (unsafe { libc::string(name) }) else { return 0 };
        let place = self.process.segment.intern(name.to_bytes());
        known.store(key | u64::from(place), Relaxed);
        place
    }
}

#[allow(clippy::cast_possible_truncation)]
fn low_name(word: u64) -> u16 {
    word as u16
}
