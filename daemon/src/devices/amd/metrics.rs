//! The fields of `gpu_metrics`, whose layout depends on the version in its header.

use crate::devices::readings::{ReadError, Result};

/// IDs in a list of attributes.
const ENERGY_ATTRIBUTE: u64 = 7;
const FIRST_RESIDENCY_ATTRIBUTE: u64 = 10;

pub type Residencies = [u64; 5];

pub struct Metrics(pub Result<Vec<u8>>);

impl Metrics {
    /// Formats 2 and 3 are those of a GPU that is part of its CPU.
    pub fn is_of_apu(&self) -> bool {
        self.0.as_ref().is_ok_and(|bytes| matches!(bytes.get(2), Some(2 | 3)))
    }

    /// Earlier versions have a counter too, but its unit differs from card to card.
    pub fn energy(&self) -> Result<u64> {
        self.field(|revision, bytes| match revision {
            4 | 7 | 8 => word(bytes, 24),
            5 => word(bytes, 88),
            6 => word(bytes, 16),
            9 => attribute(bytes, ENERGY_ATTRIBUTE),
            _ => None,
        })
    }

    /// `indep_throttle_status`.
    pub fn throttles(&self) -> Result<u64> {
        self.field(|revision, bytes| word(bytes, 112).filter(|_| revision == 3))
    }

    /// For how many cycles the card has been throttled: by the processor's heat, by power, and by the heat of its
    /// socket, its voltage regulators and its memory.
    pub fn residencies(&self) -> Result<Residencies> {
        self.field(|revision, bytes| {
            let count = |index: usize| match revision {
                6 => number(bytes.get(36 + 4 * index..)?.get(..4)?),
                7 | 8 => number(bytes.get(44 + 4 * index..)?.get(..4)?),
                9 => attribute(bytes, FIRST_RESIDENCY_ATTRIBUTE + index as u64),
                _ => None,
            };
            Some([count(0)?, count(1)?, count(2)?, count(3)?, count(4)?])
        })
    }

    /// A field of format 1, from each revision that has it.
    fn field<T>(&self, find: impl Fn(u8, &[u8]) -> Option<T>) -> Result<T> {
        let bytes = self.0.as_ref().map_err(ReadError::clone)?;
        let value = match bytes[..] {
            [_, _, 1, revision, ..] => find(revision, bytes),
            _ => None,
        };
        value.ok_or_else(|| ReadError::unsupported("it is not read from this GPU's version of gpu_metrics"))
    }
}

fn word(bytes: &[u8], offset: usize) -> Option<u64> {
    Some(u64::from_le_bytes(*bytes.get(offset..)?.first_chunk()?))
}

/// The driver sets all bits of a value that it lacks.
fn number(bytes: &[u8]) -> Option<u64> {
    let is_known = bytes.iter().any(|&byte| byte != u8::MAX);
    is_known.then(|| bytes.iter().rfold(0, |value, &byte| value << 8 | u64::from(byte)))
}

/// After a count, each attribute has a word with its type, ID and number of values, and then those values.
fn attribute(bytes: &[u8], wanted: u64) -> Option<u64> {
    let mut offset = 8;
    for _ in 0..u32::from_le_bytes(*bytes.get(4..)?.first_chunk()?) {
        let code = word(bytes, offset)?;
        let size = *[1, 1, 2, 2, 4, 4, 8, 8].get(usize::try_from(code >> 20 & 0xf).ok()?)?;
        let length = size * usize::try_from(code & 0x3ff).ok()?;
        offset += 8;
        if code >> 10 & 0x3ff == wanted {
            return number(bytes.get(offset..)?.get(..size).filter(|_| length == size)?);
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
