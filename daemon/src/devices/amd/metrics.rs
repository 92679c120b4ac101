//! The fields of `gpu_metrics`, whose layout depends on the version in its header.

use crate::devices::readings::{ReadError, Result};

/// The ID of the energy counter in a list of attributes.
const ENERGY_ATTRIBUTE: u64 = 7;

pub struct Metrics(pub Result<Vec<u8>>);

impl Metrics {
    /// Formats 2 and 3 are those of a GPU that is part of its CPU.
    pub fn is_of_apu(&self) -> bool {
        self.0.as_ref().is_ok_and(|bytes| matches!(bytes.get(2), Some(2 | 3)))
    }

    /// Earlier versions have a counter too, but its unit differs from card to card.
    pub fn energy(&self) -> Result<u64> {
        self.field(|revision, bytes| match revision {
            4 | 7 | 8 => Some(24),
            5 => Some(88),
            6 => Some(16),
            9 => attribute_offset(bytes, ENERGY_ATTRIBUTE),
            _ => None,
        })
    }

    /// `indep_throttle_status`.
    pub fn throttles(&self) -> Result<u64> {
        self.field(|revision, _| (revision == 3).then_some(112))
    }

    /// A 64-bit field of format 1, from its offset in each revision that has it.
    fn field(&self, offset: impl Fn(u8, &[u8]) -> Option<usize>) -> Result<u64> {
        let bytes = self.0.as_ref().map_err(ReadError::clone)?;
        let value = match bytes[..] {
            [_, _, 1, revision, ..] => offset(revision, bytes).and_then(|offset| word(bytes, offset)),
            _ => None,
        };
        value.ok_or_else(|| ReadError::unsupported("it is not read from this GPU's version of gpu_metrics"))
    }
}

fn word(bytes: &[u8], offset: usize) -> Option<u64> {
    Some(u64::from_le_bytes(*bytes.get(offset..)?.first_chunk()?))
}

/// After a count, each attribute has a word with its type, ID and number of values, and then those values.
fn attribute_offset(bytes: &[u8], wanted: u64) -> Option<usize> {
    let mut offset = 8;
    for _ in 0..u32::from_le_bytes(*bytes.get(4..)?.first_chunk()?) {
        let code = word(bytes, offset)?;
        let size = *[1, 1, 2, 2, 4, 4, 8, 8].get(usize::try_from(code >> 20 & 0xf).ok()?)?;
        let length = size * usize::try_from(code & 0x3ff).ok()?;
        offset += 8;
        if code >> 10 & 0x3ff == wanted {
            return (size == 8 && length == 8).then_some(offset);
        }
        offset += length;
    }
    None
}

#[test]
fn the_energy_counter_is_found_in_each_version() {
    let energy = |revision, before: &[u8]| {
        Metrics(Ok([&[0, 0, 1, revision], before, &77_u64.to_le_bytes()].concat())).energy().ok()
    };
    assert_eq!([energy(6, &[9; 12]), energy(7, &[9; 20]), energy(8, &[9; 20])], [Some(77); 3]);
    let attribute = |kind: u64, id: u64, count: u64| (kind << 20 | id << 10 | count).to_le_bytes();
    let list = |count| [&[count, 0, 0, 0][..], &attribute(2, 1, 3), &[9; 6], &attribute(6, 7, 1)].concat();
    assert_eq!([energy(9, &list(2)), energy(9, &list(1)), energy(10, &list(2))], [Some(77), None, None]);
}
