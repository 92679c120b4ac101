//! The format's numbers. Running jobs depend on them, so a change here needs a new ABI version.

use std::mem::{offset_of, size_of};

use gputally_abi::codes::Work;
use gputally_abi::layout::{Header, Interval, MAX_RECORDS, Part, segment_size};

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
