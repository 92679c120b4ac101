//! Every name in the records that a release stored is still read and written.
//!
//! A renamed `Option` would otherwise read as `None` in silence, and any other rename would lose figures.

use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use flate2::read::GzDecoder;
use gputally_model::report::{self, Event, EventKind, Gap, HealthState};
use rusqlite::{Connection, OpenFlags};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::checkpoint::State;
use super::table::JobTable;
use super::upgrade::upgrade;
use crate::collector::context::TestNode;
use crate::history::{Checkpoint, Restored};

/// A variant that the fixtures have, and the released variants of the same enum that they lack.
const VARIANTS: &[(&str, &[&str])] = &[
    (r#""Stalled""#, &[r#""TransferBound""#]),
    (r#""Polling""#, &[r#""InFlight""#]),
    (r#""Io""#, &[r#""Kernel""#]),
    (r#""Driver""#, &[r#""Slurm""#, r#""Pci""#]),
    (r#""Socket""#, &[r#""Sweep""#]),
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
        ("state FROM jobs", assert_upgraded_round_trip),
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

fn assert_upgraded_round_trip(text: &str) {
    let mut upgraded = upgrade(serde_json::from_str(text).unwrap()).unwrap();
    // The upgrade has copied each region's index out of its state.
    let running = upgraded["job"]["running"].as_object_mut().unwrap().values_mut();
    for entry in running.filter_map(|it| it.pointer_mut("/place/table/marks/marks")?.as_array_mut()).flatten()
    {
        entry.get_mut("state").and_then(Value::as_object_mut).map(|state| state.remove("index"));
    }
    assert_round_trip::<State>(&upgraded.to_string());
}

/// A later release may add keys, and zeros at the end of a list of counts.
fn assert_keeps(now: &Value, then: &Value, path: &str) {
    match (now, then) {
        (Value::Object(now), Value::Object(then)) => {
            // Threads are read anew from the segments, and efficiencies are derived from the sums.
            // So is what a running job's processes have done since its last progress.
            let is_renewed = |key: &str| match path {
                ".job.judge" => key == "stall",
                // This list was emptied before each checkpoint.
                ".job.usage.regions.ledgers" => key == "running" && then[key] == Value::Array(Vec::new()),
                ".job.judge.progress" => key != "latest",
                _ => ["threads", "efficiency"].contains(&key),
            };
            for (key, then) in then.iter().filter(|(key, _)| !is_renewed(key)) {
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

/// The history's SQL finds these events by their variants' names.
#[test]
fn events_have_the_names_that_sql_searches_for() {
    let health =
        EventKind::DeviceHealth { state: HealthState::Healthy, reason: String::new(), previous: None };
    for (kind, name) in [(health, r#""DeviceHealth""#), (EventKind::Xid { code: 31, count: 1 }, r#""Xid""#)] {
        assert!(serde_json::to_string(&Event::of_node(kind, String::new())).unwrap().contains(name));
    }
}

/// The report and the checkpoint of each running job of the fixture that has GPUs, regions and a stall.
fn running_jobs() -> Vec<(Arc<report::Job>, Value)> {
    let file = Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures/history/2/history.db");
    let database = Connection::open_with_flags(file, OpenFlags::SQLITE_OPEN_READ_ONLY).unwrap();
    let mut query =
        database.prepare("SELECT detail, state FROM jobs WHERE running AND id LIKE 'batch:%'").unwrap();
    let rows =
        query.query_map([], |row| Ok([row.get(0)?, row.get(1)?].map(unpack))).unwrap().map(Result::unwrap);
    rows.map(|[view, state]| (serde_json::from_str(&view).unwrap(), serde_json::from_str(&state).unwrap()))
        .collect()
}

/// The job's next report after a restart, if it goes on.
fn resumed(view: &Arc<report::Job>, state: &Value) -> Option<Arc<report::Job>> {
    let jobs = vec![Checkpoint { view: Arc::clone(view), state: state.to_string().into_bytes().into() }];
    let (mut job_table, mut node) = (JobTable::default(), TestNode::new());
    job_table.restore(Restored { jobs, ..Restored::default() }, &mut node.clock);

    job_table.update(&node.poll()).pop()
}

#[test]
fn a_running_job_outlives_any_one_unreadable_part_and_says_what_it_lost() {
    let jobs = running_jobs();
    assert!(jobs.iter().any(|(view, _)| !view.regions.is_empty() && !view.devices.is_empty()));
    for (view, state) in jobs {
        let whole = resumed(&view, &state).unwrap();
        let members = |path: &'static str| {
            state.pointer(path).unwrap().as_object().unwrap().keys().map(move |key| format!("{path}/{key}"))
        };
        let parts = ["", "/job", "/job/running", "/job/usage", "/job/tenure"].into_iter().flat_map(members);
        // Without its registration, a job ends with its processes, and the fixture's are gone.
        for path in
            parts.filter(|path| !["/job", "/job/tenure", "/job/tenure/registration"].contains(&&**path))
        {
            let mut damaged = state.clone();
            *damaged.pointer_mut(&path).unwrap() = (-0.5).into();
            let job = resumed(&view, &damaged).expect(&path);
            assert_eq!((&job.id, job.record, job.ended), (&view.id, view.record, None), "{path}");
            let says_so = job.gaps.iter().any(|gap| matches!(gap, Gap::UnreadableCheckpoint(_)));
            let figures = |job: &report::Job| {
                let counts = Vec::from_iter(job.sums.devices.iter().map(|device| device.counts));
                (job.sums.host, counts, job.processes.len(), job.regions.len(), job.resources.cpu)
            };
            assert!(says_so || figures(&job) == figures(&whole), "{path}");
            assert!(!says_so || path != "/job/judge");
        }
    }
}

#[test]
fn a_later_releases_checkpoint_is_not_guessed_at() {
    let (view, mut state) = running_jobs().remove(0);
    state["version"] = (super::upgrade::VERSION + 1).into();
    assert!(resumed(&view, &state).is_none());
}
