//! CUDA and HIP report work long after its launch, and it still belongs to the regions of the launch.

use libtest_mimic::Trial;
use serde_json::json;

use super::region;
use crate::scripted::{assert_numbers, unseen};
use crate::support::*;
use crate::{cuda, hip};

pub fn cases() -> Vec<Trial> {
    let headers = cuda::script::NEWEST.need();
    vec![
        case!(cuda_work_belongs_to_its_launch, headers),
        case!(a_cuda_launch_too_old_to_recall_is_counted, headers),
        case!(a_real_gpus_graph_work_belongs_to_the_graphs_launch, headers),
        case!(hip_work_belongs_to_its_launch),
        case!(too_many_sets_of_regions_leave_the_jobs_counts_whole),
    ]
}

#[track_caller]
fn assert_work(job: &Value) {
    let outer = json!({"kernels": 2, "kernelSeconds": 0.15, "hostToDeviceBytes": 64, "peerToPeerBytes": 8});
    assert_numbers(&region(job, "outer")["devices"][0], outer);
    let inner = json!({"kernels": 1, "kernelSeconds": 0.05, "hostToDeviceBytes": 64, "peerToPeerBytes": 0});
    assert_numbers(&region(job, "inner")["devices"][0], inner);
    assert_numbers(&region(job, "meanwhile")["devices"][0], json!({"kernels": 0, "copies": 0}));
    assert_numbers(&job["devices"][0], json!({"kernels": 4, "hostToDeviceBytes": 64}));
    assert_eq!(unseen(job), [""; 0]);
}

fn cuda_work_belongs_to_its_launch() {
    let call = |work: &str| format!("enter cuGraphLaunch; {work}; exit cuGraphLaunch");
    let script = [
        format!("init; {}", call("kernel 0 @0 @10 before")),
        format!("begin outer; {}", call("kernel 0 @100 @200 k; copy 0 @1 @2 PTOP 8 DEVICE DEVICE 1")),
        format!(
            "begin inner; {}",
            call("kernel 0 @200 @250 k; copy 0 @3 @4 HTOD 64 PINNED DEVICE 1; fill 0 @5 @6 16")
        ),
        format!("stop outer; stop inner; {}", call("kernel 0 @250 @260 after")),
        "begin meanwhile; @300 stop meanwhile".to_owned(),
    ];
    let (job, _) = measure(&cuda::script::play(&script.join(";")));
    assert_work(&job);
    assert_numbers(&region(&job, "inner")["devices"][0], json!({"filledBytes": 16}));
}

fn a_cuda_launch_too_old_to_recall_is_counted() {
    let script = "init; begin old; number 7; enter cuGraphLaunch; exit cuGraphLaunch; stop old
        begin new; number 524295; enter cuGraphLaunch; exit cuGraphLaunch; number 8; kernel 0 @0 @1 k; @5 stop new";
    let (job, _) = measure(&cuda::script::play(script));
    assert_numbers(&job["devices"][0], json!({"kernels": 1}));
    assert_numbers(&region(&job, "new")["devices"][0], json!({"kernels": 0}));
    assert!(job["unseen"].to_string().contains("in no region's figures"), "{job:#}");
}

/// The recorded records have CUPTI's own numbers, which had reached 112 when the recording began.
fn a_real_gpus_graph_work_belongs_to_the_graphs_launch() {
    let recording = std::fs::read_to_string(repo("tests/fixtures/cuda/known.txt")).unwrap();
    let marked = recording
        .replace("enter cudaGraphLaunch", "begin graphs; enter cudaGraphLaunch")
        .replace("exit cudaGraphLaunch", "stop graphs; exit cudaGraphLaunch");
    let (job, _) = measure(&cuda::script::play(&format!("init; number 112; {marked}")));
    let expected = json!({"kernels": 8, "copies": 4, "hostToDeviceBytes": 4 << 20, "deviceToHostBytes": 0});
    assert_numbers(&region(&job, "graphs")["devices"][0], expected);
}

fn hip_work_belongs_to_its_launch() {
    let script = "init; hold; kernel 0 @0 @10 before; begin outer; kernel 0 @100 @200 k; copy 0 1 @1 @2 8
        begin inner; kernel 0 @200 @250 k; copy -1 0 @3 @4 64; stop outer; stop inner; kernel 0 @250 @260 after
        begin meanwhile; @300 release; @350 idle; stop meanwhile";
    assert_work(&measure(&hip::script::play(script)).0);
}

/// A Gray code changes one region at each step, and never repeats a set.
fn too_many_sets_of_regions_leave_the_jobs_counts_whole() {
    let step = |number: u32| {
        let bit = number.trailing_zeros();
        let edge = if (number ^ number >> 1) >> bit & 1 == 1 { "begin" } else { "stop" };
        format!("{edge} r{bit}; kernel 0 @1 @2 k;")
    };
    let script = format!("init; @3 idle; {} idle", (1..=1100).map(step).collect::<String>());
    let (job, _) = measure(&hip::script::play(&script));
    assert_numbers(&job["devices"][0], json!({"kernels": 1100}));
    assert_numbers(&region(&job, "r9")["devices"][0], json!({"kernels": 512}));
    let said = job["unseen"].to_string();
    assert!(said.contains("in no region's figures") && said.contains("77"), "{said}");
}
