//! Odd names, too many regions, and a table full of nonsense.

use std::ffi::OsStr;
use std::mem::offset_of;
use std::os::unix::ffi::OsStrExt;
use std::process::Command;

use gputally_abi::codes::{Runtime, Work, device_flag};
use gputally_abi::layout::{
    DEVICES, Device, Extent, Fixed, Interval, MIN_RECORDS, Part, REGIONS, RING_OFFSET, Record, SET_WORK,
};
use gputally_abi::region::{Region, SetWork};
use libtest_mimic::Trial;

use super::{job_when, live, program, region, steps};
use crate::opencl::POCL;
use crate::refusals::{SIZE, extent, memfd, offer, put, with_header};
use crate::support::{Daemon, Value, case, items, measure, number};

pub fn cases() -> Vec<Trial> {
    vec![
        case!(odd_names_stay_text_and_apart, POCL),
        case!(too_many_regions_and_a_stray_end_are_reported, POCL),
        case!(a_corrupted_region_table_gives_bounded_metrics, POCL),
    ]
}

fn odd_names_stay_text_and_apart() {
    let names: [&[u8]; 5] = [b"say \"hi\"\n", b"\x1b[2Jgone", b"a\xff", b"a\xfe", br"a\xff"];
    let long = ["1", "2"].map(|end| "long".repeat(50) + end);
    let mut command = Command::new(program());
    for name in names.into_iter().chain(long.iter().map(String::as_bytes)) {
        command.args([b"+", b"-"].map(|sign| OsStr::from_bytes(&[sign, name].concat()).to_owned()));
    }
    let (job, finished) = measure(&command);
    let found: Vec<_> =
        items(&job["regions"]).iter().map(|region| region["name"].as_str().unwrap()).collect();
    assert_eq!(found[..5], ["say \"hi\"\n", "\x1b[2Jgone", r"a\xff", r"a\xfe", r"a\\xff"]);
    assert_eq!(found.len(), 7);
    let (_, table) = finished.stderr.split_once("\nRegions\n").unwrap();
    assert!(table.contains(r#"say "hi"\n"#) && table.contains(r"\u{1b}[2Jgone"), "{table}");
    assert!(table.lines().all(|line| line.chars().count() <= 100 && !line.contains(char::is_control)));
}

fn too_many_regions_and_a_stray_end_are_reported() {
    // Each process has room for 256, and the job for 512.
    let mut command = Command::new("sh");
    command.args(["-c", r#""$0" many 300 -stray && "$0" many 256 && "$0" many 10"#]).arg(program());
    let (job, finished) = measure(&command);
    assert_eq!(items(&job["regions"]).len(), 512);
    assert_eq!(number(&job["totals"]["dropped"]["regions"]), 54.0);
    assert_eq!(number(&job["totals"]["dropped"]["unmatchedRegionEnds"]), 1.0);
    let (tables, unseen) = finished.stderr.split_once("\nNot seen\n").unwrap();
    assert!(tables.contains("only the JSON lists: 472."), "{tables}");
    assert!(unseen.contains("room: 54.") && unseen.contains("without having begun: 1."), "{unseen}");
}

fn a_corrupted_region_table_gives_bounded_metrics() {
    let daemon = Daemon::start();
    let bystander = live(&daemon, steps("+calm wait"));
    let mut seed = 0x2545_f491_4f6c_dd1d_u64;
    let mut random = move || {
        seed = seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        [seed >> 32 & 0xfe, seed >> 40, u64::MAX, u64::MAX - 1, seed >> 20, seed, 0, 2][(seed >> 61) as usize]
    };
    let file = with_header(memfd(SIZE, true));
    offer(&daemon, &file);
    let claim = |part, count| put(&file, extent(part) + offset_of!(Extent, claimed), &[count]);
    for device in 0..DEVICES {
        let at = offset_of!(Fixed, devices) + device * size_of::<Device>();
        put(&file, at + offset_of!(Device, runtime), &[Runtime::OpenCl as u64]);
        put(&file, at + offset_of!(Device, ordinal), &[device as u64]);
        put(&file, at, &[device_flag::READY | device_flag::USED | device_flag::TRACED]);
    }

    let mut before = Value::Null;
    for round in 1..=3 {
        let start = offset_of!(Fixed, regions);
        let mut words: Vec<_> = (start..RING_OFFSET).step_by(8).map(|_| random()).collect();
        for index in 0..REGIONS {
            // Each name comes twice.
            let name = (index * size_of::<Region>() + offset_of!(Region, name)) / 8;
            words[name] = 0x8080 | (index as u64 / 2) << 8;
        }
        for index in 0..SET_WORK {
            let key = (offset_of!(Fixed, set_work) - start + index * size_of::<SetWork>()) / 8;
            words[key] = (random() % 1100) << 16 | (random() % 130);
        }
        put(&file, start, &words);
        for number in (round - 1) * 500..round * 500 {
            let [device, regions] = [130, 1100].map(|most| u16::try_from(random() % most).unwrap());
            let record = Interval { device, work: Work::Kernel, regions, start: random(), end: random() };
            let index = usize::try_from(number).unwrap() % MIN_RECORDS;
            put(&file, RING_OFFSET + index * size_of::<Record>(), &record.encode(number));
        }
        claim(Part::Ring, round * 500);
        for part in [Part::Devices, Part::Regions, Part::RegionSets, Part::SetWork] {
            claim(part, u64::MAX);
        }

        let calm = |job: &Value| region(job, "calm").get("elapsedSeconds").map_or(0.0, number);
        for _ in 0..2 {
            let so_far = calm(&job_when(&daemon, bystander.pid(), |_| true));
            job_when(&daemon, bystander.pid(), |job| calm(job) > so_far + 0.1);
        }
        let job = job_when(&daemon, std::process::id(), |job| items(&job["regions"]).len() >= 100);
        check(&job, &before);
        before = job;
    }
}

/// The test's own process shares its session's job with other tests' processes.
fn check(job: &Value, before: &Value) {
    let regions = items(&job["regions"]);
    assert!(regions.iter().map(|region| items(&region["devices"]).len()).sum::<usize>() <= 4096);
    assert!(number(&job["totals"]["dropped"]["regions"]) > 0.0);
    for found in regions.iter().filter(|region| region["name"].as_str().unwrap().starts_with(r"\x80")) {
        assert_eq!(found["processCount"], "1");
        assert!(number(&found["elapsedSeconds"]) <= number(&job["elapsedSeconds"]) + 0.01, "{found}");
        let mut shares = found["efficiency"].as_object().unwrap().values();
        assert!(shares.all(|share| (0.0..=1.0).contains(&number(share))), "{found}");
        let earlier = region(before, found["name"].as_str().unwrap());
        for field in ["entries", "elapsedSeconds"] {
            assert!(number(&found[field]) >= earlier.get(field).map_or(0.0, number), "{field} of {found}");
        }
    }
}
