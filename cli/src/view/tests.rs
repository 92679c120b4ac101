//! Each view of made-up messages, against the text under `snapshots/`.

use gputally_api::fields::job::TOTALS;
use gputally_proto::v1::{Backend, Device, Job, Process, Region};
use insta::assert_snapshot;
use serde_json::json;
use unicode_width::UnicodeWidthStr;

use super::text::{WIDTH, figure, is_unsafe};
use super::{gpu_detail, gpus, jobs, ps, report, summary};

fn job() -> Job {
    serde_json::from_str(include_str!("fixtures/job.json")).unwrap()
}

fn devices() -> Vec<Device> {
    serde_json::from_str(include_str!("fixtures/devices.json")).unwrap()
}

fn unmeasured_job() -> Job {
    let job = json!({
        "id": "session:3", "hostname": "gpu07", "uid": 1001, "command": "python", "state": "JOB_STATE_RUNNING",
        "elapsedSeconds": 7200, "processCount": 1,
        "processes": [{"pid": 977, "jobId": "session:3", "command": "python", "state": "PROCESS_STATE_RUNNING"}],
        "devices": [{"deviceId": "0000:c1:00.0", "sampledUtilization": 0.4, "peakMemoryBytes": 1 << 30}],
        "unseen": [{"description": "Only a driver saw 1 process."}],
    });
    serde_json::from_value(job).unwrap()
}

fn processes() -> Vec<Process> {
    [job().processes, unmeasured_job().processes].concat()
}

#[test]
fn the_report() {
    assert_snapshot!(report(&job()));
}

#[test]
fn the_report_without_the_shim() {
    assert_snapshot!(report(&unmeasured_job()));
}

fn regions() -> Vec<Region> {
    serde_json::from_str(include_str!("fixtures/regions.json")).unwrap()
}

#[test]
fn the_regions() {
    let text = report(&Job { regions: regions(), window_seconds: Some(60.0), unseen: Vec::new(), ..job() });
    assert_snapshot!(text[text.find("Regions").unwrap()..]);
}

#[test]
fn the_lists() {
    let backend =
        json!([{"vendor": "VENDOR_NVIDIA", "state": "BACKEND_STATE_DEGRADED", "reason": "a GPU is silent"}]);
    let backends: Vec<Backend> = serde_json::from_value(backend).unwrap();
    let lists = [gpus(&devices(), &backends), jobs(&[job(), unmeasured_job()], true), ps(&processes(), true)];
    assert_snapshot!(lists.join("\n"));
}

#[test]
fn a_device_in_detail() {
    let backend = Backend { vendor: 1, driver_version: Some("580.82".to_owned()), ..Backend::default() };
    assert_snapshot!(gpu_detail(&devices()[..1], &[backend]));
}

#[test]
fn any_text_stays_plain_and_on_the_page() {
    for text in ["\x1b[2J\r\n\u{202e}".repeat(40), "計".repeat(300), "a b ".repeat(100)] {
        let (mut job, mut devices) = (Job { regions: regions(), ..job() }, devices());
        let (process, device) = (&mut job.processes[0], &mut devices[0]);
        let verdict = job.verdict.as_mut().unwrap();
        for field in [
            &mut process.command,
            &mut process.job_id,
            process.threads[0].call.as_mut().unwrap(),
            &mut process.devices[0].device_id,
            &mut device.id,
            &mut device.name,
            &mut job.id,
            &mut job.command,
            &mut job.regions[0].name,
            &mut job.devices[0].device_id,
            &mut job.unseen[0].description,
            &mut verdict.reason,
            &mut verdict.idle_device_ids[0],
        ] {
            field.clone_from(&text);
        }
        job.labels.insert(text.clone(), text);
        let views = [
            report(&job),
            ps(&job.processes, true),
            gpus(&devices, &[]),
            gpu_detail(&devices, &[]),
            jobs(&[job], true),
        ];
        for line in views.concat().split('\n') {
            assert!(line.width() <= WIDTH && !line.contains(is_unsafe), "{line:?}");
        }
    }
}

/// A job with every total and a label, and the words that each output must then have.
pub fn job_with_totals_and_a_label() -> (Job, Vec<[String; 2]>) {
    let mut json = json!({"id": "slurm:4711", "labels": {"pod": "<b>train\x1b"}});
    let mut words = vec![["pod:".to_owned(), r"train\u{1b}".to_owned()]];
    for (field, number) in TOTALS.iter().zip(41_u32..) {
        *field.path.split('/').skip(1).fold(&mut json, |json, key| &mut json[key]) = number.into();
        words.push([field.title.to_owned(), figure(field.unit, f64::from(number))]);
    }
    (serde_json::from_value(json).unwrap(), words)
}

#[test]
fn every_total_and_label_is_in_the_report() {
    let (job, expected) = job_with_totals_and_a_label();
    let text = report(&job);
    for words in expected {
        assert!(text.lines().any(|line| words.iter().all(|word| line.contains(word))), "{words:?} in {text}");
    }
}

/// Two nodes with long names whose GPUs have the same ID.
pub fn merged_job() -> Job {
    let mut job = job();
    for (gpu, number) in job.devices.iter_mut().zip(1..) {
        let node = format!("accelerated-partition-node{number}.cluster.example.org");
        (gpu.device_id, gpu.node) = ("GPU-5e1f0c30-7a2b-4c6d-8e9f-0123456789ab".to_owned(), Some(node));
    }
    job
}

#[test]
fn a_narrow_table_keeps_the_gpus_of_two_nodes_apart() {
    let text = report(&merged_job());
    assert!(
        text.contains("…tition-node1/GPU-5e1f0c30… ") && text.contains("…tition-node2/GPU-5e1f0c30… "),
        "{text}"
    );
}

#[test]
fn a_summary_of_many_nodes_fits_a_screen_and_names_the_odd_ones() {
    let node = |number: u32| {
        let verdict = if number == 700 { "VERDICT_KIND_HOST_BOUND" } else { "VERDICT_KIND_COMPUTING" };
        let parallel = [(5, 0.9), (9, 0.1)].iter().find(|it| it.0 == number).map_or(0.5, |it| it.1);
        json!({"name": format!("n{number}"), "verdict": verdict, "efficiency": {"parallel": parallel}})
    };
    let gap = |number| json!({"description": format!("n{number}: a gap.")});
    let (nodes, gaps) = (Vec::from_iter((0..1000).map(node)), Vec::from_iter((0..1000).map(gap)));
    let Job { nodes, unseen, .. } = serde_json::from_value(json!({"nodes": nodes, "unseen": gaps})).unwrap();
    let text = summary(&Job { nodes, unseen, ..job() });
    let rows = text.lines().skip_while(|line| !line.contains("OWN VERDICT")).skip(1);
    assert_eq!(Vec::from_iter(rows.map_while(|row| row.split_whitespace().next())), ["n700", "n5", "n9"]);
    assert!(text.lines().count() <= 50 && text.contains("And 996 more."), "{text}");
    assert!(text.contains("999 COMPUTING, 1 HOST_BOUND."), "{text}");

    let hung = json!({
        "nodes": Vec::from_iter((0..20).map(node)),
        "processes": [{"rank": 3, "node": "n3"}, {"rank": 13, "node": "n13"}],
        "verdict": {"diagnosis": {"groups": [{"ranks": [3]}, {"ranks": [13], "culprit": true}]}},
    });
    let text = summary(&serde_json::from_value(hung).unwrap());
    assert!(text.contains("At fault: rank 13 on n13.") && text.contains("\n  n13 "), "{text}");
}

/// The titles and cells of a report's table of ranks, by block.
fn rank_lines(processes: serde_json::Value) -> Vec<String> {
    let job = serde_json::from_value(json!({"localRanks": 2, "host": {}, "processes": processes})).unwrap();
    let text = report(&job);
    assert!(text.lines().all(|line| line.width() <= WIDTH), "{text}");
    let lines = text.lines().skip_while(|line| !line.contains("RANK ")).take_while(|line| !line.is_empty());
    lines.map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect()
}

#[test]
fn a_runtime_that_a_process_was_not_seen_in_has_no_figure() {
    let lines = rank_lines(json!([
        {"rank": 0, "pid": 7, "host": {"openmpSeconds": 2, "openmp": {}}},
        {"rank": 1, "pid": 8, "host": {"mpiSeconds": 3, "mpiCalls": 5}},
    ]));
    assert!(lines[0].ends_with("MPI MPI CALLS OPENMP"), "{lines:?}");
    assert!(lines[1].ends_with("- - 2.00 s") && lines[2].ends_with("3.00 s 5 -"), "{lines:?}");
}

#[test]
fn columns_that_do_not_fit_follow_under_the_same_rows() {
    let host = json!({
        "usefulSeconds": 90, "mpiSeconds": 30, "mpiCalls": 123_456_789_012_u64, "openmpSeconds": 20,
        "openmp": {"waitingForMpiSeconds": 10}, "gpuRuntimeSeconds": 40, "gpuRuntimeCalls": 987_654_321,
    });
    let process = |rank, site| json!({"rank": rank, "pid": 7, "node": format!("gpu01.{site}.example.org"), "host": host});
    let lines = rank_lines(json!([process(0, "north"), process(1, "south")]));
    assert_eq!(lines.len(), 6, "{lines:?}");
    assert!(lines[3].starts_with("RANK NODE PID ") && lines[3].ends_with("GPU CALLS"), "{lines:?}");
    assert!(
        lines[5].starts_with("1 gpu01.south.example.org 7 ") && lines[5].ends_with("987654321"),
        "{lines:?}"
    );
}
