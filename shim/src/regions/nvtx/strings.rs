//! The names of domains, and registered strings. Like their handles, they outlive a fork.

use gputally_abi::{Text, TextCopy};

use crate::os::memory::{Lazy, Zeroed};
use crate::regions::index::{Hash, Index};

/// A longer name is cut.
pub const BYTES: usize = 256;
const STRINGS: usize = 4096;

pub type Name = crate::text::Text<{ BYTES + 1 }>;

static TABLE: Lazy<Table> = Lazy::new();

#[repr(C)]
struct Table {
    index: Index<STRINGS, { 2 * STRINGS }>,
    texts: [Text<{ BYTES / 8 }>; STRINGS],
}

// SAFETY: zeros are an empty table.
unsafe impl Zeroed for Table {}

/// Gives false if there is no memory for the table.
pub fn prepare() -> bool {
    TABLE.get().is_some()
}

/// What the program holds for a domain or a string: its index plus one.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub struct Handle(pub usize);

impl Handle {
    /// The default domain.
    pub const NONE: Self = Self(0);

    /// With no room, the handle's text is empty.
    pub fn of(text: &[u8]) -> Self {
        let index = TABLE.existing().and_then(|table| {
            table.index.find_or_add(Hash::of_bytes(text), |index, _| table.texts[index % STRINGS].set(text))
        });
        Self(index.unwrap_or(STRINGS) + 1)
    }

    pub fn text(self) -> impl AsRef<[u8]> {
        struct Copied(Option<TextCopy<{ BYTES / 8 }>>);
        impl AsRef<[u8]> for Copied {
            fn as_ref(&self) -> &[u8] {
                self.0.as_ref().map_or(&[], TextCopy::bytes)
            }
        }
        Copied(TABLE.existing().and_then(|table| table.texts.get(self.0.checked_sub(1)?)).map(Text::copy))
    }
}
