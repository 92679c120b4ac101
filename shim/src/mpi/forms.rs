//! The names under which one call is exported, for C and for Fortran's three bindings.

use super::calls::{KINDS, Kind, NAMES, ROWS};
use crate::text::Text;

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

pub const FORMS: usize = 8;
pub const COUNT: usize = ROWS * FORMS;

static SUFFIXES: &str = " _c _f08_ _f08_large_ _f08ts_ _f08ts_large_ _ _cptr_";

/// Exports a row in each form of a set.
macro_rules! forms {
    (basic, $row:tt) => { export!($row: C Classic F08); };
    // With a buffer of any type.
    (buffer, $row:tt) => { export!($row: C Classic F08 Ts); };
    // With a buffer and a count, which may be large.
    (counted, $row:tt) => { export!($row: C LargeC Classic F08 Ts LargeTs); };
    // The same, where MPICH 4.0 has no large count for Fortran.
    (file, $row:tt) => { export!($row: C LargeC Classic F08 Ts); };
    // The same as `counted`, where only MPICH has the call.
    (recent, $row:tt) => { export!($row: C LargeC Classic Ts LargeTs); };
    (detach, $row:tt) => { export!($row: C LargeC Classic F08 LargeF08); };
    (allocate, $row:tt) => { export!($row: C LargeC Classic Pointer F08 LargeF08); };
}
pub(super) use forms;

macro_rules! export {
    ($row:tt: $($form:ident)+) => { $(export!($form, $row);)+ };
    (C, $row:tt) => { export!(c C "", $row); };
    (LargeC, $row:tt) => { export!(c LargeC "_c", $row); };
    (F08, $row:tt) => { export!(fortran F08 "_f08_", $row); };
    (LargeF08, $row:tt) => { export!(fortran LargeF08 "_f08_large_", $row); };
    (Ts, $row:tt) => { export!(fortran Ts "_f08ts_", $row); };
    (LargeTs, $row:tt) => { export!(fortran LargeTs "_f08ts_large_", $row); };
    (Classic, $row:tt) => { export!(fortran Classic "_", $row); };
    (Pointer, $row:tt) => { export!(fortran Pointer "_cptr_", $row); };
    (c $form:ident $suffix:literal, ($row:expr, $name:ident $words:expr, $_name:ident $_words:expr)) => {
        export!($name $suffix, $row, $form, Entry::<{ $words }, { KINDS[$row].is_only_timed() }>::c);
    };
    (fortran $form:ident $suffix:literal, ($row:expr, $_name:ident $_words:expr, $name:ident $words:expr)) => {
        export!($name $suffix, $row, $form, Relay::<{ $words }>::fortran);
    };
    ($name:ident $suffix:literal, $row:expr, $form:ident, $relay:path) => {
        const _: () = {
            crate::os::loader::relayed!(
                $name as concat!(stringify!($name), $suffix),
                $row * FORMS + Form::$form as usize,
                $relay
            );
        };
    };
}
pub(super) use export;

/// One form of one row of the table.
#[derive(Clone, Copy)]
pub struct Call(usize);

impl Call {
    /// # Safety
    /// It is what one of the exports has put there.
    #[inline(always)]
    pub unsafe fn from_register(number: f64) -> Self {
        Self(usize::try_from(number.to_bits()).unwrap_or(0))
    }

    #[inline(always)]
    pub fn number(self) -> usize {
        // SAFETY: every call is made from the number of a row and a form, by an export or by `in_c`.
        unsafe { core::hint::assert_unchecked(self.0 < COUNT) };
        self.0
    }

    #[inline(always)]
    pub fn kind(self) -> Kind {
        KINDS[self.number() / FORMS]
    }

    /// The call that a C program would have made, under whose name it is shown.
    #[inline(always)]
    pub fn in_c(self) -> Self {
        let is_large = self.is([Form::LargeC, Form::LargeF08, Form::LargeTs]);
        Self(self.0 / FORMS * FORMS + if is_large { Form::LargeC } else { Form::C } as usize)
    }

    pub fn takes_descriptors(self) -> bool {
        self.is([Form::Ts, Form::LargeTs])
    }

    /// The name under which it is exported.
    #[cold]
    pub fn symbol(self) -> Text<64> {
        let word = |words: &'static str, index| words.as_bytes().split(|&byte| byte == b' ').nth(index);
        let is_c = self.is([Form::C, Form::LargeC]);
        let letters = word(NAMES, self.0 / FORMS).unwrap_or_default().iter();
        letters
            .fold(Text::new(), |name, &letter| {
                name.and([if is_c { letter } else { letter.to_ascii_lowercase() }])
            })
            .and(word(SUFFIXES, self.0 % FORMS).unwrap_or_default())
    }

    #[inline(always)]
    fn is<const N: usize>(self, forms: [Form; N]) -> bool {
        forms.into_iter().any(|form| self.0 % FORMS == form as usize)
    }
}
