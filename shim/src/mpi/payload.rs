//! How many bytes a call moves on behalf of its rank.
//!
//! MPI ignores some arguments on some ranks, and they may then hold anything. So only a call that has succeeded is
//! sized, and only by arguments that the standard makes significant on this rank. By then another thread may have
//! freed a derived datatype, so MPI is asked about one only if no other thread may call it.

use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

use gputally_abi::mpi::{Communicator, Run};

use super::arguments::Arguments;
use super::calls::{ROWS, Row};
use super::effects::{Effect, When};
use super::library::{self, Object};
use super::rank::Rank;

/// Where a call's size is. Positions count from 0, and a datatype follows its count unless it has a position.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Payload {
    /// The call moves nothing, or its arguments do not say how much, as a receive's only give an upper bound.
    None,
    /// A send, whose peer may be `MPI_PROC_NULL`.
    Message,
    /// One count.
    Buffer(u8),
    /// One count, in a collective whose root comes before its communicator.
    Rooted(u8),
    /// One count for each member.
    ToEach(u8),
    /// The sum of an array of counts, and the datatype.
    Sum(u8, u8),
    /// The rank's own element of an array of counts, and the datatype.
    Own(u8, u8),
    /// The root's count, and the other ranks'.
    Block(u8, u8),
    /// The root's array of counts with its datatype, and the other ranks' count.
    Blocks(u8, u8, u8),
}

macro_rules! payloads {
    ($($($name:ident)+ => $payload:expr;)*) => {
        pub static PAYLOADS: [Payload; ROWS] = {
            use Payload::*;
            let mut all = [None; ROWS];
            $($(all[Row::$name as usize] = $payload;)+)*
            all
        };
    };
}

payloads! {
    MPI_Send MPI_Bsend MPI_Rsend MPI_Ssend MPI_Isend MPI_Ibsend MPI_Irsend MPI_Issend => Message;
    MPI_Sendrecv MPI_Sendrecv_replace MPI_Isendrecv MPI_Isendrecv_replace => Message;
    MPI_Put MPI_Get MPI_Accumulate MPI_Rput MPI_Rget MPI_Raccumulate => Message;
    MPI_Allreduce MPI_Iallreduce MPI_Scan MPI_Iscan MPI_Exscan MPI_Iexscan => Buffer(2);
    MPI_Allgather MPI_Iallgather => Buffer(4);
    MPI_Bcast MPI_Ibcast => Rooted(1);
    MPI_Reduce MPI_Ireduce => Rooted(2);
    MPI_Alltoall MPI_Ialltoall => ToEach(4);
    MPI_Reduce_scatter_block MPI_Ireduce_scatter_block => ToEach(2);
    MPI_Alltoallv MPI_Ialltoallv => Sum(5, 7);
    MPI_Reduce_scatter MPI_Ireduce_scatter => Sum(2, 3);
    MPI_Allgatherv MPI_Iallgatherv => Own(4, 6);
    MPI_Gather MPI_Igather => Block(4, 1);
    MPI_Scatter MPI_Iscatter => Block(1, 4);
    MPI_Gatherv MPI_Igatherv => Blocks(4, 6, 1);
    MPI_Scatterv MPI_Iscatterv => Blocks(1, 3, 5);
    MPI_File_write MPI_File_write_all MPI_File_iwrite MPI_File_iwrite_all MPI_File_write_all_begin => Buffer(2);
    MPI_File_write_shared MPI_File_iwrite_shared MPI_File_write_ordered MPI_File_write_ordered_begin => Buffer(2);
    MPI_File_write_at MPI_File_write_at_all MPI_File_iwrite_at MPI_File_iwrite_at_all => Buffer(3);
    MPI_File_write_at_all_begin => Buffer(3);
}

/// A call of a real MPI that has succeeded.
#[derive(Clone, Copy)]
pub struct Finished<'a> {
    pub rank: Rank,
    pub arguments: Arguments<'a>,
    pub effect: Effect,
    /// The call's counts have 64 bits.
    pub is_large: bool,
}

impl Finished<'_> {
    /// `None` if the bytes are unknown, as on an intercommunicator.
    #[inline(always)]
    pub fn bytes(self, payload: Payload) -> Option<u64> {
        let (arguments, head) = (self.arguments, &self.rank.0.head);
        let is_immediate =
            matches!(self.effect, Effect::Collective(When::Immediate) | Effect::Rooted(When::Immediate));
        let last = arguments.before_last(is_immediate.into());
        let (communicator, root) =
            (|| arguments.communicator(head, last), || arguments.int(last.wrapping_sub(1)));
        let known = || Some(self.rank.communicator(self.rank.place(communicator()?)?));
        let (members, own) = (|| Some(known()?.size.get()), || self.own_rank(known()?));
        let element = |counts: u8, index| {
            arguments.count_at(counts.into(), usize::try_from(index).ok()?, self.is_large)
        };
        match payload {
            _ if !self.rank.is_running() => None,
            Payload::None => None,
            Payload::Message
                if head.constants[0].settled() == u64::from(arguments.int(3)?.cast_unsigned()) =>
            {
                Some(0)
            }
            Payload::Message => self.buffer(1),
            Payload::Buffer(count) => self.buffer(count),
            Payload::Rooted(count) => root().filter(|&root| root >= 0).and_then(|_| self.buffer(count)),
            Payload::ToEach(count) => members()?.checked_mul(self.buffer(count)?),
            Payload::Sum(counts, datatype) => {
                let mut each = 0..i32::try_from(members()?).ok()?;
                self.sized(
                    each.try_fold(0_u64, |sum, index| sum.checked_add(element(counts, index)?))?,
                    datatype,
                )
            }
            Payload::Own(counts, datatype) => self.sized(element(counts, own()?)?, datatype),
            Payload::Block(at_root, elsewhere) => {
                self.buffer(if own()? == root()? { at_root } else { elsewhere })
            }
            Payload::Blocks(counts, datatype, _) if own()? == root()? => {
                self.sized(element(counts, root()?)?, datatype)
            }
            Payload::Blocks(.., elsewhere) => self.buffer(elsewhere),
        }
    }

    /// This rank's number in a communicator.
    fn own_rank(self, communicator: &Communicator) -> Option<i32> {
        let (own, mut before) = (i32::try_from(self.rank.0.head.rank.get()).ok()?, 0_i32);
        self.rank.words(&communicator.members).iter().map(|word| Run::decode(word.get())).find_map(|run| {
            let index =
                if own == run.first { Some(0) } else { own.wrapping_sub(run.first).checked_div(run.stride) };
            let is_own =
                |&index: &i32| (0..run.count).contains(&index) && run.first + index * run.stride == own;
            let found = index.filter(is_own).map(|index| before.wrapping_add(index));
            before = before.wrapping_add(run.count);
            found
        })
    }

    #[inline(always)]
    fn buffer(self, count: u8) -> Option<u64> {
        self.sized(self.arguments.count(count.into(), self.is_large)?, count.wrapping_add(1))
    }

    /// With no elements, an MPI may accept any datatype.
    #[inline(always)]
    fn sized(self, count: u64, datatype: u8) -> Option<u64> {
        if count == 0 {
            return Some(0);
        }
        let handle = self.arguments.handle(&self.rank.0.head, Object::Datatype, datatype.into())?;
        let known = SIZES[place(handle)].load(Relaxed);
        let size = match known ^ handle << SIZE_BITS {
            size @ 1..DERIVED => size,
            other => ask(self.rank, handle, other == DERIVED)?,
        };
        count.checked_mul(size)
    }
}

/// Datatypes' handles, each above its size. A derived type's handle may come to mean another, so its size is not kept.
static SIZES: [AtomicU64; 64] = [const { AtomicU64::new(0) }; 64];
const SIZE_BITS: u32 = 16;
const DERIVED: u64 = (1 << SIZE_BITS) - 1;

#[inline(always)]
#[allow(clippy::cast_possible_truncation)]
fn place(handle: u64) -> usize {
    ((handle as u32).wrapping_mul(0x9e37_79b1) >> 26) as usize
}

#[inline(never)]
fn ask(rank: Rank, handle: u64, is_known_as_derived: bool) -> Option<u64> {
    let is_predefined = !is_known_as_derived && is_predefined(rank, handle);
    let mut size = 0;
    // SAFETY: the call has just accepted the datatype, and no other thread can have freed it.
    let is_known = (is_predefined || !rank.is_shared()) && unsafe { library::type_size(handle, &mut size) };
    let size = u64::try_from(size).ok().filter(|_| is_known);
    let kept = size.filter(|size| is_predefined && (1..DERIVED).contains(size));
    SIZES[place(handle)].store(handle << SIZE_BITS | kept.unwrap_or(DERIVED), Relaxed);
    size
}

/// MPICH marks its own handles, MPI 5.0's are small numbers, and Open MPI's are addresses that are not on the heap.
/// Open MPI turns a freed type's Fortran handle into 0.
fn is_predefined(rank: Rank, handle: u64) -> bool {
    if rank.0.head.handle_mask.settled() != u64::MAX {
        // Its pairs, such as `MPI_DOUBLE_INT`, are numbered as the first derived types.
        return handle >> 30 == 1 || (0x8c00_0000..=0x8c00_0004).contains(&handle);
    }
    (1..4096).contains(&handle) || usize::try_from(handle).is_ok_and(library::is_variable)
}
