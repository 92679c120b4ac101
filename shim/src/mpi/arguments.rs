//! Reads a call's arguments alike in C and in Fortran. A null pointer gives `None`.

use core::cell::Cell;
use core::ffi::c_int;

use gputally_abi::mpi::Head;

use super::calls::Kind;
use super::effects::Of;
use super::forms::Call;
use super::library::{self, Object};

pub const SUCCESS: c_int = 0;
/// `.true.` to Intel's Fortran compilers. To the others it is 1.
const INTEL_TRUE: c_int = -1;

/// Positions count from 0, and are the same in both languages.
#[derive(Clone, Copy)]
pub struct Arguments<'a> {
    words: &'a [Cell<usize>],
    call: Call,
    /// This and the next are the call's, and are constants where a relay knows them.
    is_fortran: bool,
    kind: Kind,
}

impl<'a> Arguments<'a> {
    /// # Safety
    /// The words are those of a call of that kind. Positions are used as that call's row says, handles are read
    /// only for the MPI that `head` describes, and results only after success.
    #[inline(always)]
    pub unsafe fn new(words: &'a [Cell<usize>], call: Call, is_fortran: bool, kind: Kind) -> Self {
        Self { words, call, is_fortran, kind }
    }

    /// The position that lies `back` before that of the last argument in C.
    #[inline(always)]
    pub fn before_last(self, back: usize) -> usize {
        self.words.len().wrapping_sub(1 + back + usize::from(self.is_fortran))
    }

    #[inline(always)]
    pub fn word(self, position: usize) -> usize {
        self.words.get(position).map_or(0, Cell::get)
    }

    #[inline(always)]
    pub fn int(self, position: usize) -> Option<c_int> {
        #[allow(clippy::cast_possible_truncation, clippy::cast_possible_wrap)]
        if self.is_fortran { self.int_at(position, 0) } else { Some(self.word(position) as c_int) }
    }

    /// An element of the integers that an argument points to.
    #[inline(always)]
    pub fn int_at(self, position: usize, index: usize) -> Option<c_int> {
        let start = self.word(position) as *const c_int;
        // SAFETY: the promise to `new`.
        (!start.is_null()).then(|| unsafe { start.add(index).read_unaligned() })
    }

    /// A count, which has 64 bits if it `is_large`.
    #[inline(always)]
    pub fn count(self, position: usize, is_large: bool) -> Option<u64> {
        match (self.is_fortran, is_large) {
            (true, _) => self.count_at(position, 0, is_large),
            (false, true) => self.word(position).cast_signed().try_into().ok(),
            (false, false) => self.int(position)?.try_into().ok(),
        }
    }

    /// An element of the counts that an argument points to.
    #[inline(always)]
    pub fn count_at(self, position: usize, index: usize, is_large: bool) -> Option<u64> {
        if !is_large {
            return self.int_at(position, index)?.try_into().ok();
        }
        let start = self.word(position) as *const i64;
        // SAFETY: the promise to `new`.
        (!start.is_null()).then(|| unsafe { start.add(index).read_unaligned() })?.try_into().ok()
    }

    /// An element of a list of positions in an array, counted from 0.
    #[inline(always)]
    pub fn index_at(self, position: usize, index: usize) -> Option<usize> {
        usize::try_from(self.int_at(position, index)?).ok()?.checked_sub(self.is_fortran.into())
    }

    /// Whether [`Arguments::index_at`] is right. Some releases of MPICH count from 0 in `mpi_f08`.
    #[inline(always)]
    pub fn has_sure_indexes(self, head: &Head) -> bool {
        !(self.is_fortran && head.handle_mask.settled() != u64::MAX && self.call.is_f08())
    }

    #[inline(always)]
    pub fn communicator(self, head: &Head, position: usize) -> Option<u64> {
        self.handle(head, Object::Communicator, position)
    }

    /// The C handle of an object that C passes by value.
    #[inline(always)]
    pub fn handle(self, head: &Head, object: Object, position: usize) -> Option<u64> {
        if self.is_fortran {
            return self.handle_at(head, object, position, 0);
        }
        Some(self.word(position) as u64 & head.handle_mask.settled())
    }

    /// The C handle of an element of the handles that an argument points to.
    #[inline(always)]
    pub fn handle_at(self, head: &Head, object: Object, position: usize, index: usize) -> Option<u64> {
        if head.handle_mask.settled() != u64::MAX {
            return self.int_at(position, index).map(|handle| handle.cast_unsigned().into());
        }
        if self.is_fortran {
            return self.int_at(position, index).map(|handle| library::from_fortran(object, handle));
        }
        let start = self.word(position) as *const u64;
        // SAFETY: the promise to `new`.
        (!start.is_null()).then(|| unsafe { start.add(index).read_unaligned() })
    }

    /// The position and the length of the array of requests of a start, a wait or a test.
    #[inline(always)]
    pub fn requests(self, of: Of) -> (usize, usize) {
        let (position, count) = if of == Of::One { (0, Some(1)) } else { (1, self.int(0)) };
        let count = count.filter(|_| self.word(position) != 0).and_then(|count| usize::try_from(count).ok());
        (position, count.unwrap_or(0))
    }

    #[inline(always)]
    fn error_position(self) -> usize {
        self.words.len().wrapping_sub(1 + self.kind.lengths())
    }

    /// Has the error code left in `spare` if an `mpi_f08` caller wants none.
    #[inline(always)]
    pub fn ask_for_error_code(self, spare: &Cell<c_int>) {
        if let Some(word) =
            self.words.get(self.error_position()).filter(|word| self.is_fortran && word.get() == 0)
        {
            word.set(spare.as_ptr().expose_provenance());
        }
    }

    /// `result` is what the function returned, which means nothing in Fortran.
    #[inline(always)]
    pub fn succeeded(self, result: c_int) -> bool {
        let code = if self.is_fortran { self.int_at(self.error_position(), 0) } else { Some(result) };
        code.is_none_or(|code| code == SUCCESS)
    }

    /// False for a poll that succeeded but set neither its flag nor its count.
    #[inline(always)]
    pub fn found(self) -> bool {
        let Kind::Poll(flag) = self.kind else { return true };
        self.int_at(flag.into(), 0).is_some_and(|found| found > 0 || self.is_fortran && found == INTEL_TRUE)
    }
}
