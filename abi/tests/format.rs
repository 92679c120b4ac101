//! The format's numbers. Running jobs depend on them, so a change here needs a new ABI version.

use std::mem::{offset_of, size_of};

use gputally_abi::codes::{ClockKind, Level, Work};
use gputally_abi::costs::costs_shape;
use gputally_abi::layout::{Header, Interval, MAGIC, MAX_RECORDS, Part, segment_size};
use gputally_abi::mpi::mpi_shape;
use gputally_abi::nccl::nccl_shape;
use gputally_abi::read::{Format, Invalid};

#[test]
fn version_1_keeps_its_shape() {
    let expected = [
        [4096, 448, 1024],
        [462_848, 576, 128],
        [536_576, 512, 1024],
        [1_060_864, 8, 8192],
        [1_126_400, 448, 256],
        [1_241_088, 32, 1024],
        [1_273_856, 384, 2048],
        [2_060_288, 32, 262_144],
    ];
    assert_eq!(Part::ALL.map(|part| part.shape(MAX_RECORDS)), expected);
    assert_eq!((size_of::<Header>(), offset_of!(Header, parts)), (4096, 3712));
    assert_eq!(segment_size(MAX_RECORDS), 10_448_896);
    assert_eq!(mpi_shape(MAX_RECORDS), [10_448_896, 3_276_800, 1]);
    assert_eq!(nccl_shape(MAX_RECORDS), [13_725_696, 1_597_440, 1]);
    assert_eq!(costs_shape(MAX_RECORDS), [15_323_136, 1_445_888, 1]);
}

/// The header of a segment with the MPI tables or without, and with `more` bytes of a later version's part.
fn check(has_mpi: bool, more: u64, size: usize) -> Result<Option<usize>, Invalid> {
    #[allow(unsafe_code)]
    // SAFETY: a header is made of words alone.
    let header: Header = unsafe { std::mem::zeroed() };
    header.describe(MAX_RECORDS, ClockKind::Cycles, Level::Full);
    if has_mpi {
        header.describe_optional(&[mpi_shape(MAX_RECORDS)]);
    }
    let later = [size as u64 - more, more, 1];
    header.parts[9].shape.iter().zip(later).filter(|_| more > 0).for_each(|(word, value)| word.set(value));
    header.magic.set(MAGIC);
    Format::check(size as u64, &header).map(|format| format.mpi())
}

#[test]
fn optional_parts_are_found_through_the_header() {
    let [start, length, _] = mpi_shape(MAX_RECORDS);
    assert_eq!(check(false, 0, start), Ok(None));
    assert_eq!(check(true, 0, start + length), Ok(Some(start)));
    assert_eq!(check(true, 4096, start + length + 4096), Ok(Some(start)));
    assert_eq!(check(true, 0, start), Err(Invalid::Header("size")));
    assert_eq!(check(true, 4096, start + length), Err(Invalid::Header("table of parts")));
}

#[test]
fn a_record_is_valid_only_whole_and_under_its_own_number() {
    let interval = Interval { device: 3, work: Work::Copy, regions: 9, start: 100, end: 250 };
    let words = interval.encode(41);
    assert_eq!(Interval::decode(41, words), Some(interval));
    assert_eq!(Interval::decode(42, words), None);
    assert_eq!(Interval::decode(0, [0; 4]), None);
    for changed in 0..4 {
        let mut torn = words;
        torn[changed] ^= 1;
        assert_eq!(Interval::decode(41, torn), None);
    }
}
