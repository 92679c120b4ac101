//! Made-up jobs, as TALP would have described them.

use gputally_proto::v1::Job;
use serde_json::{Value, json};

use super::convert;

fn converted(job: Value) -> (Value, Vec<String>) {
    let (document, warnings) = convert(&serde_json::from_value::<Job>(job).unwrap());
    (json!(document), warnings)
}

#[track_caller]
fn assert_has(figures: &Value, expected: &Value) {
    for (key, value) in expected.as_object().unwrap() {
        assert_eq!(figures.get(key), Some(value), "{key}");
    }
}

fn plain_host() -> Value {
    json!({"usefulSeconds": 1, "gpuRuntimeSeconds": 0, "gpuRuntimeCalls": 0})
}

#[test]
fn times_are_nanoseconds_and_collectives_are_communication() {
    let (file, _) = converted(serde_json::from_str(include_str!("../view/fixtures/job.json")).unwrap());
    let second = 1_000_000_000_u64;
    let expected = json!({
        "numCpus": 2, "numGpus": 2, "elapsedTime": 60 * second, "usefulTime": 18 * second, "mpiTime": 30 * second,
        "gpuRuntimeTime": 72 * second, "minMpiNormdProc": 0, "minMpiNormdNode": 15 * second,
        "gpuUsefulTime": 72 * second, "gpuCommunicationTime": 14 * second,
        "maxGpuUsefulTime": 48 * second, "maxGpuActiveTime": 54 * second,
        "parallelEfficiency": 0.15, "mpiLoadBalanceIn": 0.75, "mpiLoadBalanceOut": 1.0, "deviceOffloadEfficiency": 0.2,
        "gpuParallelEfficiency": 0.6, "gpuLoadBalance": 0.75, "gpuCommunicationEfficiency": 0.889,
        "gpuOrchestrationEfficiency": 0.9
    });
    assert_has(&file["Application"]["Global"], &expected);
}

#[test]
fn a_merged_jobs_imbalance_is_split_between_and_within_nodes() {
    let (file, _) = converted(json!({"elapsedSeconds": 1, "mpi": {}, "efficiency": {
        "mpiParallel": 0.25, "mpiLoadBalance": 0.4, "mpiBalanceBetweenNodes": 0.5, "mpiBalanceWithinNodes": 0.8
    }}));
    let expected = json!({"mpiLoadBalanceIn": 0.8, "mpiLoadBalanceOut": 0.5, "minMpiNormdNode": 500_000_000});
    assert_has(&file["Application"]["Global"], &expected);
}

#[test]
fn cpus_are_the_lanes_that_ran_together() {
    let rank = |start: u8, end: u8| {
        let time = |second| format!("2030-01-01T00:00:{second:02}Z");
        json!({
            "startTime": time(start), "endTime": time(end), "elapsedSeconds": 2, "mpi": {},
            "host": {"openmp": {"workerSeconds": 6}}
        })
    };
    let (file, _) = converted(json!({
        "endTime": "2030-01-01T00:00:09Z", "processes": [rank(0, 2), rank(1, 3), rank(5, 7), {}],
        "regions": [{"name": "solve", "processCount": 1, "elapsedSeconds": 1, "host": {"openmp": {"workerSeconds": 3}}}]
    }));
    assert_has(&file["resources"], &json!({"numCpus": 8, "numMpiRanks": 2}));
    assert_eq!(file["Application"]["solve"]["numCpus"], 4);
    assert_eq!(file["timestamp"], "2030-01-01T00:00:09");
}

#[test]
fn unused_models_read_as_in_talp() {
    let (file, warnings) = converted(json!({"host": plain_host(), "efficiency": {"parallel": 1}}));
    let expected = json!({
        "mpiLoadBalance": 1.0, "ompLoadBalance": 1.0, "deviceOffloadEfficiency": 1.0, "gpuLoadBalance": 0.0,
        "mpiTime": 0, "ompSchedulingTime": 0, "gpuUsefulTime": 0
    });
    assert_has(&file["Application"]["Global"], &expected);
    assert_eq!(warnings, [""; 0]);
}

#[test]
fn idle_devices_are_not_unknown() {
    let (file, warnings) = converted(json!({
        "host": plain_host(), "devices": [{"kernelSeconds": 0, "collectiveSeconds": 0, "copySeconds": 0}],
        "efficiency": {"parallel": 1, "gpuParallel": 0, "gpuOrchestration": 0}
    }));
    assert_has(
        &file["Application"]["Global"],
        &json!({"gpuLoadBalance": 0.0, "gpuCommunicationEfficiency": 0.0}),
    );
    assert_eq!(warnings, [""; 0]);
}

#[test]
fn unknown_figures_are_null_with_a_warning() {
    let without_ompt =
        json!([{"runtimes": [{"kind": "RUNTIME_KIND_OPENMP", "status": "RUNTIME_STATUS_FAILED"}]}]);
    for (job, keys) in [
        (json!({}), "parallelEfficiency mpiLoadBalance ompLoadBalance gpuLoadBalance usefulTime mpiTime"),
        (json!({"host": {}}), "usefulTime deviceOffloadEfficiency gpuParallelEfficiency gpuUsefulTime"),
        (json!({"host": plain_host(), "devices": [{}]}), "gpuParallelEfficiency maxGpuActiveTime"),
        (json!({"host": plain_host(), "processes": without_ompt}), "ompParallelEfficiency ompSchedulingTime"),
    ] {
        let (file, warnings) = converted(job);
        keys.split(' ').for_each(|key| assert_has(&file["Application"]["Global"], &json!({key: null})));
        assert!(warnings[0].contains("null"));
    }
}

#[test]
fn names_are_harmless_and_stay_apart() {
    let names = [
        ("Global", "Global~region"),
        ("Global~region", "Global%7Eregion"),
        ("", "~region"),
        ("<b a=\"'&\">", "%3Cb a=%22%27%26%22%3E"),
        ("%3C", "%253C"),
        ("../\n\x1b\u{202e}\\xff", "..%2F%0A%1B%E2%80%AE%5Cxff"),
        ("étape 2 (solve)", "étape 2 (solve)"),
    ];
    let regions = names.map(|(name, _)| json!({"name": name, "entries": 7}));
    let (file, warnings) = converted(json!({"regions": regions}));
    for (_, safe) in names {
        assert_eq!(file["Application"][safe]["numMeasurements"], 7, "{safe}");
    }
    assert_eq!(file["Application"]["Global"]["numMeasurements"], 0);
    assert!(warnings.last().unwrap().contains("6 of the regions"));
}
