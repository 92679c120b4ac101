//! Every name in the records that a release stored is still read and written.
//!
//! A renamed `Option` would otherwise read as `None` in silence, and any other rename would end running jobs.

use std::io::Read;
use std::path::Path;

use flate2::read::GzDecoder;
use gputally_model::report::{self, Event};
use rusqlite::{Connection, OpenFlags};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::stored::State;
use crate::collector::job::Job;
use crate::jobs::JobKey;

/// A variant that the fixtures have, and the released variants of the same enum that they lack.
const VARIANTS: &[(&str, &[&str])] = &[
    (r#""Stalled""#, &[r#""TransferBound""#]),
    (r#""Polling""#, &[r#""InFlight""#]),
    (r#""Io""#, &[r#""Kernel""#]),
    (r#""Driver""#, &[r#""Slurm""#, r#""Pci""#]),
    (r#""Socket""#, &[r#""Sweep""#]),
    (r#""Asleep""#, &[r#""Disk""#, r#""Stopped""#]),
    (r#""Nvidia""#, &[r#""Amd""#]),
    (r#""Degraded""#, &[r#""Healthy""#, r#""Unresponsive""#, r#""Lost""#, r#""Released""#, r#""Unknown""#]),
    (r#""Uuid""#, &[r#""PciAddress""#, r#""VisibleUuid""#]),
    (r#""Exited""#, &[r#""Replaced""#]),
    (r#""Registration""#, &[r#""DeviceCgroup""#, r#""Variables""#]),
    (r#""Cuda""#, &[r#""Hip""#]),
    (r#""Failed""#, &[r#""Partial""#]),
    (r#"{"Xid":{"code":31,"count":1}}"#, &[r#""History""#]),
    (
        r#"{"WithoutShim":1}"#,
        &[
            r#""NoRuntime""#,
            r#""CutShort""#,
            r#"{"EndedInInit":1}"#,
            r#"{"StillRunning":1}"#,
            r#"{"Refused":{"count":1,"reason":""}}"#,
            r#"{"EstimatedDeviceTime":{"device":"","time":{"secs":1,"nanos":0}}}"#,
        ],
    ),
    (
        r#""UnmatchedRegions""#,
        &[
            r#""Threads""#,
            r#""Devices""#,
            r#""Intervals""#,
            r#""CommandTimes""#,
            r#""Regions""#,
            r#""RegionNames""#,
            r#""RegionCommands""#,
            r#""RegionVisits""#,
            r#""RegionIntervals""#,
            r#""RegionDevices""#,
            r#""PinnedAllocations""#,
        ],
    ),
];

type Check = fn(&str);

/// Each record's JSON, and the check for its type.
fn records() -> Vec<(String, Check)> {
    let columns: [(&str, Check); 4] = [
        ("summary FROM jobs", assert_round_trip::<report::Job>),
        ("detail FROM jobs", assert_round_trip::<report::Job>),
        ("state FROM jobs", assert_round_trip::<State<JobKey, Job>>),
        ("body FROM events", assert_round_trip::<Event>),
    ];
    let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures/history");
    let files = fixtures.read_dir().unwrap().map(|entry| entry.unwrap().path().join("history.db"));
    let mut records = Vec::new();
    for file in files.filter(|file| file.exists()) {
        let database = Connection::open_with_flags(file, OpenFlags::SQLITE_OPEN_READ_ONLY).unwrap();
        for (column, check) in columns {
            let mut query = database.prepare(&format!("SELECT {column}")).unwrap();
            let texts = query.query_map([], |row| row.get(0).or_else(|_| row.get(0).map(unpack))).unwrap();
            records.extend(texts.map(|text| (text.unwrap(), check)));
        }
    }
    assert!(records.len() > 40, "the fixtures are missing");
    records
}

fn unpack(packed: Vec<u8>) -> String {
    let mut text = String::new();
    GzDecoder::new(&packed[..]).read_to_string(&mut text).unwrap();
    text
}

fn assert_round_trip<T: Serialize + DeserializeOwned>(text: &str) {
    let again = serde_json::to_value(serde_json::from_str::<T>(text).unwrap()).unwrap();
    assert_keeps(&again, &serde_json::from_str(text).unwrap(), "");
}

/// A later release may add keys, and zeros at the end of a list of counts.
fn assert_keeps(now: &Value, then: &Value, path: &str) {
    match (now, then) {
        (Value::Object(now), Value::Object(then)) => {
            // Threads are read anew from the segments, and efficiencies are derived from the sums.
            for (key, then) in
                then.iter().filter(|(key, _)| !["threads", "efficiency"].contains(&key.as_str()))
            {
                let path = format!("{path}.{key}");
                assert_keeps(now.get(key).unwrap_or_else(|| panic!("{path} is lost")), then, &path);
            }
        }
        (Value::Array(now), Value::Array(then)) => {
            let (mut now, mut then) = (Vec::from_iter(now), Vec::from_iter(then));
            // This list holds a hash map's pairs, in no order.
            if path.ends_with(".marks.work") {
                [&mut now, &mut then].into_iter().for_each(|pairs| pairs.sort_by_key(|it| it[0].to_string()));
            }
            assert!(now.get(then.len()..).is_some_and(|added| added.iter().all(|it| **it == 0)), "{path}");
            now.into_iter().zip(then).for_each(|(now, then)| assert_keeps(now, then, path));
        }
        _ => assert_eq!(now, then, "{path}"),
    }
}

#[test]
fn released_records_keep_every_key_and_value() {
    records().iter().for_each(|(text, check)| check(text));
}

#[test]
fn released_variants_keep_their_names() {
    let records = records();
    for (present, others) in VARIANTS {
        let (text, check) = records.iter().find(|(text, _)| text.contains(present)).expect(present);
        others.iter().for_each(|other| check(&text.replace(present, other)));
    }
}
