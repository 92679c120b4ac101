//! The names that one call has, in C and in Fortran's three bindings.

use gputally_abi::codes::Runtime;

use super::calls::{EFFECTS, FORM_SETS, KINDS, Kind, NAMES, ROWS, WORDS};
use super::effects::Effect;
use crate::os::symbols::hash;
use crate::wrap::{Name, Wrapped};

/// In the order of [`SUFFIXES`].
#[derive(Clone, Copy)]
pub enum Form {
    C,
    LargeC,
    /// `use mpi_f08`.
    F08,
    LargeF08,
    /// `use mpi_f08`, where buffers are passed by descriptor, as in MPICH.
    Ts,
    LargeTs,
    /// `mpif.h` and `use mpi`.
    Classic,
    /// The same, with a `type(c_ptr)` for an address.
    Pointer,
}

const FORMS: usize = 8;
const COUNT: usize = ROWS * FORMS;

const _: () = assert!(COUNT < Runtime::Mpi.call_numbers().end - Runtime::Mpi.call_numbers().start);

const SUFFIXES: [&str; FORMS] = ["", "_c", "_f08_", "_f08_large_", "_f08ts_", "_f08ts_large_", "_", "_cptr_"];

/// Sets of forms, with a bit for each.
pub mod sets {
    use super::Form::{C, Classic, F08, LargeC, LargeF08, LargeTs, Pointer, Ts};

    macro_rules! set {
        ($($form:ident)+) => { $(1 << $form as u8)|+ };
    }

    pub const BASIC: u8 = set!(C Classic F08);
    /// With a buffer of any type.
    pub const BUFFER: u8 = set!(C Classic F08 Ts);
    /// With a buffer and a count, which may be large.
    pub const COUNTED: u8 = set!(C LargeC Classic F08 Ts LargeTs);
    /// The same, where MPICH 4.0 has no large count for Fortran.
    pub const FILE: u8 = set!(C LargeC Classic F08 Ts);
    /// The same as [`COUNTED`], where only MPICH has the call.
    pub const RECENT: u8 = set!(C LargeC Classic Ts LargeTs);
    pub const DETACH: u8 = set!(C LargeC Classic F08 LargeF08);
    pub const ALLOCATE: u8 = set!(C LargeC Classic Pointer F08 LargeF08);
}

/// Words padded with NULs, so that a table of them holds no pointers.
const fn padded<const COUNT: usize, const WIDTH: usize>(words: [&str; COUNT]) -> [[u8; WIDTH]; COUNT] {
    let (mut table, mut index) = ([[0; WIDTH]; COUNT], 0);
    while index < COUNT {
        table[index].split_at_mut(words[index].len()).0.copy_from_slice(words[index].as_bytes());
        index += 1;
    }
    table
}

static PADDED_NAMES: [[u8; 36]; ROWS] = padded(NAMES);
static PADDED_SUFFIXES: [[u8; 16]; FORMS] = padded(SUFFIXES);

/// The hash of each call's [symbol](Call::symbol), or 0 for a form that the call does not have.
pub static HASHES: [u32; COUNT] = {
    let (mut hashes, mut number) = ([0; COUNT], 0);
    while number < COUNT {
        let (row, form) = (number / FORMS, number % FORMS);
        let mut bytes = [0; 64];
        let (name, rest) = bytes.split_at_mut(NAMES[row].len());
        name.copy_from_slice(NAMES[row].as_bytes());
        rest.split_at_mut(SUFFIXES[form].len()).0.copy_from_slice(SUFFIXES[form].as_bytes());
        if Call(number).is_fortran() {
            name.make_ascii_lowercase();
        }
        if FORM_SETS[row] & 1 << form != 0 {
            hashes[number] = hash(bytes.split_at(NAMES[row].len() + SUFFIXES[form].len()).0);
        }
        number += 1;
    }
    hashes
};

/// One form of one row of the table.
#[derive(Clone, Copy)]
pub struct Call(usize);

impl Call {
    /// The call that has a place in [`HASHES`].
    pub fn numbered(number: usize) -> Self {
        Self(number % COUNT)
    }

    /// A row's call in C.
    pub fn of_row(row: usize) -> Self {
        Self::numbered(row.wrapping_mul(FORMS))
    }

    /// # Safety
    /// `wrapped` is one of this adapter's functions.
    #[inline(always)]
    pub unsafe fn of(wrapped: &Wrapped) -> Self {
        Self(wrapped.number())
    }

    #[inline(always)]
    pub fn number(self) -> usize {
        // SAFETY: every call is made from a place in `HASHES`, or from another by `in_c`.
        unsafe { core::hint::assert_unchecked(self.0 < COUNT) };
        self.0
    }

    pub const fn is_fortran(self) -> bool {
        self.0 % FORMS > Form::LargeC as usize
    }

    /// The machine words that a caller passes.
    pub fn words(self) -> usize {
        let in_c = usize::from(WORDS[self.number() / FORMS]);
        if self.is_fortran() { self.kind().words_in_fortran(in_c) } else { in_c }
    }

    #[inline(always)]
    pub fn kind(self) -> Kind {
        KINDS[self.number() / FORMS]
    }

    #[inline(always)]
    pub fn effect(self) -> Effect {
        EFFECTS[self.row()]
    }

    /// The call's place in the table.
    #[inline(always)]
    pub fn row(self) -> usize {
        self.number() / FORMS
    }

    /// The call that a C program would have made, under whose name it is shown.
    #[inline(always)]
    pub fn in_c(self) -> Self {
        Self(self.0 / FORMS * FORMS + if self.is_large() { Form::LargeC } else { Form::C } as usize)
    }

    /// Whether the call's counts have 64 bits.
    #[inline(always)]
    pub fn is_large(self) -> bool {
        self.is([Form::LargeC, Form::LargeF08, Form::LargeTs])
    }

    pub fn is_f08(self) -> bool {
        self.is([Form::F08, Form::LargeF08, Form::Ts, Form::LargeTs])
    }

    pub fn takes_descriptors(self) -> bool {
        self.is([Form::Ts, Form::LargeTs])
    }

    /// The name under which an MPI exports it.
    #[cold]
    pub fn symbol(self) -> Name {
        let (name, suffix) = (&PADDED_NAMES[self.number() / FORMS], &PADDED_SUFFIXES[self.0 % FORMS]);
        name.iter().chain(suffix).filter(|&&letter| letter != 0).fold(Name::new(), |name, &letter| {
            name.and([if self.is_fortran() { letter.to_ascii_lowercase() } else { letter }])
        })
    }

    #[inline(always)]
    fn is<const N: usize>(self, forms: [Form; N]) -> bool {
        forms.into_iter().any(|form| self.0 % FORMS == form as usize)
    }
}
