//! The catalogue against the API's JSON and the manual.

use std::collections::{HashMap, HashSet};

use gputally_proto::v1::{Job, JobDevice, Slice};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::{Efficiency, Field, Metric, Unit, device, job, job_device, names, rows, shares};

/// Calls `check` with the fields of each type of message.
macro_rules! each_message {
    ($check:ident $(, $argument:expr)*) => {
        $check(&[job::TOTALS, job::OVERVIEW, job::DROPPED, Efficiency::ALL] $(, $argument)*);
        $check(&[job_device::TIME, job_device::DATA, job_device::COPY_DETAILS, job_device::BUSY] $(, $argument)*);
        $check(&[device::READINGS] $(, $argument)*);
        $check(&[rows::PROCESS] $(, $argument)*);
        $check(&[rows::REGION, rows::REGION_SPREAD, Efficiency::ALL] $(, $argument)*);
        $check(&[rows::COST, rows::COST_SPREAD] $(, $argument)*);
        $check(&[rows::NODE, Efficiency::ALL] $(, $argument)*);
        $check(&[rows::SLICE, Efficiency::ALL] $(, $argument)*);
    };
}

#[test]
fn every_path_is_in_the_json_and_equals_its_getter() {
    /// Fills a message with another number at each path. Parsing drops a path that the message lacks.
    fn check<T: Serialize + DeserializeOwned>(groups: &[&[Field<T>]]) {
        let fields = || groups.iter().copied().flatten().filter(|field| !field.path.is_empty()).zip(1_u32..);
        let mut filled = json!({"mpi": {}});
        for (field, number) in fields() {
            let (parents, key) = field.path.rsplit_once('/').unwrap();
            let parent = parents.split('/').skip(1).fold(&mut filled, |json, key| &mut json[key]);
            parent[key] = number.into();
            parent["status"] = "READING_STATUS_OK".into();
        }
        let message: T = serde_json::from_value(filled).unwrap();
        let json = serde_json::to_value(&message).unwrap();
        for (field, number) in fields() {
            // 64-bit counts are strings in the JSON.
            let parsed = |value: &Value| value.as_f64().or_else(|| value.as_str()?.parse().ok());
            assert_eq!(json.pointer(field.path).and_then(parsed), Some(number.into()), "{}", field.path);
            assert_eq!(field.value(&message), Some(number.into()), "{}", field.path);
        }
    }
    each_message!(check);
}

#[test]
fn every_metric_is_in_the_manual() {
    fn check<T>(groups: &[&[Field<T>]]) {
        let manual = include_str!("../../../docs/prometheus.md");
        let mut series = HashSet::new();
        for Metric { name, label, .. } in groups.iter().copied().flatten().filter_map(|field| field.metric) {
            let row = manual.lines().find(|line| line.contains(&format!("`{name}`")));
            let row = row.unwrap_or_else(|| panic!("add {name} to docs/prometheus.md"));
            assert!(label.is_none_or(|(label, _)| row.contains(&format!("`{label}`"))), "{row}");
            assert!(series.insert((name, label)), "two fields are {name} {label:?}");
        }
    }
    each_message!(check);
    check(&[shares::HOST]);
}

#[test]
fn one_title_means_one_thing() {
    fn check<T>(groups: &[&[Field<T>]], seen: &mut HashMap<String, (Unit, &'static str)>) {
        for field in groups.iter().copied().flatten() {
            for title in [field.title, field.short_title] {
                let sense = (field.unit, field.meaning);
                assert_eq!(*seen.entry(title.to_uppercase()).or_insert(sense), sense, "{title}");
            }
        }
    }
    let mut seen = HashMap::new();
    each_message!(check, &mut seen);
    check(&[shares::HOST], &mut seen);
}

#[test]
fn short_names_keep_gpus_apart() {
    let check = |names: &[&str], expected: &[&str]| {
        let names: Vec<_> =
            names.iter().map(|name| name.replace('*', "-7a2b-4c6d-8e9f-0123456789a")).collect();
        assert_eq!(names::short_gpus(&names), expected);
    };
    check(
        &["GPU-5e1f0c30*b", "MIG-5e1f0c30*b", "0000:c1:00.0"],
        &["GPU-5e1f0c30…", "MIG-5e1f0c30…", "0000:c1:00.0"],
    );
    check(&["GPU-0123456789abcdef-p0", "GPU-0123456789abcdef-p1"], &["GPU-01234567…-p0", "GPU-01234567…-p1"]);
    check(&["GPU-012345670abcdef0", "GPU-012345671abcdef0"], &["GPU-012345670…", "GPU-012345671…"]);
    check(&["opencl:pthread-skylake:0", "opencl:pthread-skylake:1"], &["opencl:pthre…:0", "opencl:pthre…:1"]);
    check(
        &["n1.example.org/0000:c1:00.0", "n2.example.org/0000:c1:00.0"],
        &["n1/0000:c1:00.0", "n2/0000:c1:00.0"],
    );
    check(&["n1.east/a", "n1.west/a", "10.0.0.1/a"], &["n1.east/a", "n1.west/a", "10.0.0.1/a"]);
    check(
        &["cluster-default-pool-x7k2/a", "cluster-default-pool-x7k3/a"],
        &["…lt-pool-x7k2/a", "…lt-pool-x7k3/a"],
    );
    let twins = ["GPU-5e1f0c30-7a2b-4c6d-8e9f-0123456789ab", "GPU-5e1f0c30-7a2b-4c6d-8e9f-0123456789ac"];
    check(&twins, &twins);
}

#[test]
fn label_names_are_safe_distinct_and_bounded() {
    let odd =
        ["a.b", "a/b", "job_id", "計\"\n", &"b".repeat(1000)].map(|name| (name.to_owned(), name.to_owned()));
    let mut job = Job { labels: odd.into(), ..Job::default() };
    let labels = names::metric_labels(&job);
    let long = format!("label_{}", "b".repeat(64));
    assert!(labels.keys().eq(["label____", "label_a_b", "label_a_b_", &long, "label_job_id"]), "{labels:?}");
    assert_eq!((labels["label_a_b"], labels["label_a_b_"]), ("a.b", "a/b"));
    job.labels.extend((0..100).map(|number| (number.to_string(), String::new())));
    assert_eq!(names::metric_labels(&job).len(), 16);
}

#[test]
fn a_gpu_that_the_driver_saw_busy_is_not_drawn_idle() {
    let held = JobDevice { sampled_utilization: Some(0.25), idle_seconds: Some(8.0), ..JobDevice::default() };
    assert_eq!(shares::gpu_bar(&held), [0.0, 0.0, 0.0, 0.25, 0.0]);
    let untraced = JobDevice { unknown_seconds: Some(8.0), ..held };
    assert_eq!(shares::gpu_bar(&untraced), [0.0, 0.0, 0.0, 0.25, 0.25]);
}

#[test]
fn a_process_has_no_share_of_a_runtime_that_it_was_not_seen_to_use() {
    let host = json!({"usefulSeconds": 2, "gpuRuntimeSeconds": 0, "gpuRuntimeCalls": 0, "mpiCalls": 1});
    let all =
        shares::of_process(&serde_json::from_value(json!({"host": host, "elapsedSeconds": 2})).unwrap());
    assert_eq!([all.useful, all.mpi, all.gpu_runtime], [Some(1.0), Some(0.0), None]);
}

#[test]
fn a_short_slice_has_no_power() {
    let gpu = JobDevice { estimated_energy_joules: Some(1500.0), ..JobDevice::default() };
    let power =
        |seconds| rows::POWER.value(&Slice { seconds, devices: vec![gpu.clone(); 2], ..Slice::default() });
    assert_eq!([power(10.0), power(1.0)], [Some(300.0), None]);
}
