//! Gives each communicator whose making is seen an identity that its members agree on, without a message.

use core::ffi::c_int;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

use gputally_abi::mpi::communicator_flag::{CLAIMED, FREED, READY, UNTRACKED};
use gputally_abi::mpi::{COMMUNICATORS, Communicator, Envelope, Kind, Operation, Run, SELF, Status, WORLD};

use super::library::{self, Abi, Predefined};
use super::rank::Rank;
use crate::os::libc;

/// `MPI_COMM_NULL`.
static NULL: AtomicU64 = AtomicU64::new(0);
/// The most members that the shim asks MPI to list.
static MAX_LISTED: AtomicU64 = AtomicU64::new(0);

/// Open MPI finds each member by a search of `MPI_COMM_WORLD`. So many steps take some milliseconds.
const MAX_SEARCH_STEPS: u64 = 1 << 24;

pub fn mix(hash: u64, word: u64) -> u64 {
    let round = |hash: u64| (hash ^ hash >> 31).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    round(round(hash.wrapping_add(1)) ^ word)
}

/// No handle has the key 0.
#[inline(always)]
fn key(handle: u64) -> u64 {
    handle << 1 | 1
}

impl Rank {
    /// The place of the communicator that has a handle. `None` for one that is not modelled, or not valid.
    #[inline(always)]
    pub fn place(self, handle: u64) -> Option<usize> {
        if handle == self.0.head.world.settled() {
            return Some(WORLD);
        }
        let place = self.0.handles.find(key(handle))?.values()[0].get();
        usize::try_from(place).ok().map(|place| place % COMMUNICATORS)
    }

    pub fn add_predefined(self, abi: Abi, predefined: &Predefined, rank: c_int, size: c_int) {
        NULL.store(predefined.null, Relaxed);
        let searched = if abi == Abi::OpenMpi { size.max(1).unsigned_abs().into() } else { 1 };
        MAX_LISTED.store(MAX_SEARCH_STEPS.checked_div(searched).unwrap_or(0), Relaxed);
        self.0.head.communicators.set(WORLD as u64);
        for (handle, name, first, count) in
            [(predefined.world, "MPI_COMM_WORLD", 0, size), (predefined.own, "MPI_COMM_SELF", rank, 1)]
        {
            let run = Run { first, count, stride: 1 }.encode();
            self.add(handle, mix(name.len() as u64, run), count.unsigned_abs().into(), 1, |new| {
                new.name.set(name.as_bytes());
                self.words(&new.members).iter().for_each(|word| word.set(run));
                true
            });
        }
    }

    /// Adds the communicator that the collective `creation` gave, which has the parent's members if it `is_copy`.
    /// A copy is not asked anything, because `MPI_Comm_idup`'s may not be used yet.
    #[inline(never)]
    pub fn add_child(self, creation: Operation, handle: u64, is_copy: bool) {
        if creation.kind() != Kind::Collective || handle == NULL.load(Relaxed) || handle == 0 {
            return;
        }
        let parent = self.communicator(creation.envelope.communicator());
        let id = mix(parent.id.get(), creation.number(parent.entered.get()).unwrap_or(0));
        if is_copy {
            let runs = self.words(&parent.members);
            return self.add(handle, id, parent.size.get(), runs.len(), |new| {
                self.words(&new.members).iter().zip(runs).for_each(|(word, run)| word.set(run.get()));
                true
            });
        }
        libc::unnoticed(|| {
            let Some(members) = Members::of(handle, self.0.head.world.settled()) else { return };
            let (mut id, mut runs, mut last) = (id, 0_usize, 0);
            if members.each_run(&mut |run| (id, runs, last) = (mix(id, run), runs.wrapping_add(1), run)) {
                self.add(handle, id, members.size.unsigned_abs().into(), runs, |new| {
                    let mut words = self.words(&new.members).iter();
                    let mut store = |run| words.next().into_iter().for_each(|word| word.set(run));
                    if runs == 1 {
                        store(last);
                    }
                    runs == 1 || members.each_run(&mut store)
                });
            }
        });
    }

    fn add(self, handle: u64, id: u64, size: u64, runs: usize, fill: impl FnOnce(&Communicator) -> bool) {
        self.free(handle);
        let overflow = || self.0.head.overflowed.set(1);
        let Some(place) = self.claim_place() else { return overflow() };
        let new = self.communicator(place);
        new.id.set(id);
        new.size.set(size);
        new.entered.set(0);
        new.name.set(b"");
        let is_filled = self.resize(&new.members, runs) && fill(new);
        let Some(entry) = is_filled.then(|| self.0.handles.claim(key(handle), true)).flatten() else {
            new.flags.publish(0);
            return overflow();
        };
        entry.values()[0].set(place as u64);
        new.flags.publish(READY);
    }

    fn used_places(self) -> core::ops::Range<usize> {
        WORLD..usize::try_from(self.0.head.communicators.get()).unwrap_or(0).min(COMMUNICATORS)
    }

    fn claim_place(self) -> Option<usize> {
        let take = |&place: &usize| {
            let flags = &self.communicator(place).flags;
            flags.get() == 0 && flags.replace(0, CLAIMED)
        };
        let fresh = core::iter::repeat_with(|| {
            usize::try_from(self.0.head.communicators.add(1)).unwrap_or(usize::MAX)
        });
        self.used_places().chain(fresh.take_while(|&place| place < COMMUNICATORS)).find(take)
    }

    /// Takes the name that the program has just given a communicator.
    #[inline(never)]
    pub fn rename(self, handle: u64) {
        let (Some(place), mut name) = (self.place(handle), [0; 512]) else { return };
        // SAFETY: MPI has just accepted the handle, and no ABI's names are as long as the buffer.
        if libc::unnoticed(|| unsafe { library::name(handle, &mut name, &mut 0) }) {
            self.communicator(place).name.set(&name);
        }
    }

    /// Forgets a handle, which MPI may give out again. The place stays for as long as an operation uses it.
    #[inline(never)]
    pub fn free(self, handle: u64) {
        let Some(place) = self.place(handle).filter(|&place| place > SELF) else { return };
        self.0.handles.find(key(handle)).inspect(|entry| _ = self.0.handles.remove(entry, key(handle), true));
        self.communicator(place).flags.flag(FREED);
        // Each look at a place searches the requests, so only a few that were freed earlier get one.
        let may_go = |other| self.communicator(other).flags.get() & (FREED | UNTRACKED) == FREED;
        let earlier = self.used_places().filter(|&other| other != place && may_go(other));
        core::iter::once(place).chain(earlier.take(4)).for_each(|place| self.vacate_if_unused(place));
    }

    fn vacate_if_unused(self, place: usize) {
        let flags = &self.communicator(place).flags;
        let before = flags.get();
        let uses = |operation: Operation| operation.envelope.communicator() == place;
        let waiters = self.0.waiters.iter().take(usize::try_from(self.0.head.waiters.get()).unwrap_or(0));
        let mut busy = waiters.filter(|waiter| {
            matches!(waiter.status(), Some(Status::Posting | Status::Blocked | Status::Polling))
        });
        // A transfer that no request shows may outlast its communicator.
        if before & (FREED | UNTRACKED) != FREED
            || busy.any(|waiter| waiter.operations.iter().any(|operation| uses(operation.get())))
            || self.0.requests.taken().any(|entry| uses(entry.operation.get()))
            || !flags.replace(before, CLAIMED)
        {
            return;
        }
        for channel in self.0.channels.taken() {
            let key = channel.key.get();
            if Envelope(key).communicator() == place {
                channel.values().iter().for_each(|count| count.set(0));
                self.0.channels.remove(channel, key, true);
            }
        }
        flags.publish(0);
    }
}

/// The groups of a communicator and of `MPI_COMM_WORLD`, freed on drop.
struct Members {
    groups: [u64; 2],
    size: c_int,
}

impl Members {
    fn of(handle: u64, world: u64) -> Option<Self> {
        let mut members = Self { groups: [0; 2], size: 0 };
        let [own, all] = &mut members.groups;
        // SAFETY: MPI has just made the communicator. A handle of 32 bits fills the low half of its word.
        let is_listed = unsafe {
            library::size(handle, &mut members.size)
                && u64::from(members.size.unsigned_abs()) <= MAX_LISTED.load(Relaxed)
                && library::group(handle, own)
                && library::group(world, all)
        };
        is_listed.then_some(members)
    }

    /// Shows `visit` the members' world ranks, in order, as encoded runs. False if one has no such rank.
    fn each_run(&self, visit: &mut dyn FnMut(u64)) -> bool {
        const BATCH: c_int = 256;
        let (mut open, mut start) = (None::<Run>, 0);
        while start < self.size {
            let (mut ranks, mut translated) = ([0; BATCH as usize], [-1; BATCH as usize]);
            ranks.iter_mut().zip(0..BATCH).for_each(|(rank, index)| *rank = start + index);
            let count = BATCH.min(self.size - start);
            // SAFETY: the groups are valid, and both arrays hold that many ranks.
            unsafe {
                library::translate(
                    self.groups[0],
                    count,
                    ranks.as_ptr(),
                    self.groups[1],
                    translated.as_mut_ptr(),
                )
            };
            for (rank, _) in translated.into_iter().zip(0..count) {
                open = Some(match open {
                    _ if rank < 0 => return false,
                    Some(run) if run.count == 1 => Run { count: 2, stride: rank - run.first, ..run },
                    Some(run) if rank == run.first + run.count * run.stride => {
                        Run { count: run.count + 1, ..run }
                    }
                    ended => {
                        ended.inspect(|run| visit(run.encode()));
                        Run { first: rank, count: 1, stride: 1 }
                    }
                });
            }
            start += count;
        }
        open.inspect(|run| visit(run.encode())).is_some()
    }
}

impl Drop for Members {
    fn drop(&mut self) {
        for group in self.groups.iter_mut().filter(|group| **group != 0) {
            // SAFETY: the group is ours.
            unsafe { library::free_group(group) };
        }
    }
}
