//! Which devices a job holds, beside those that it uses.

use std::process::Command;

use libtest_mimic::Trial;
use serde_json::json;

use super::node::{Layout, Node, started};
use super::{ALICE, BOB, SCOPE, command, devices, has_ended, job_of, job_when, on_node};
use crate::cuda::script::{NEWEST, card, play};
use crate::devices::fake_nvml::{FakeNvml, NOT_SUPPORTED, uuid};
use crate::support::{Running, Value, assert_near, items, number};

pub fn cases() -> Vec<Trial> {
    vec![
        on_node!(slurms_numbers_follow_the_order_that_is_set("minor", 2)),
        on_node!(slurms_numbers_follow_the_order_that_is_set("pci", 0)),
        on_node!(without_an_order_they_are_unconfirmed_until_a_process_shows_it),
        on_node!(jobs_that_count_from_zero_hold_the_gpus_of_their_device_cgroups),
        on_node!(a_pod_holds_what_its_containers_may_open),
        on_node!(a_container_holds_the_gpus_whose_files_it_has),
        on_node!(a_device_cgroup_that_only_denies_tells_nothing),
        on_node!(two_instances_and_a_whole_card_are_three_jobs_own),
        on_node!(unused_devices_are_idle_and_one_that_is_not_held_is_named),
        on_node!(a_job_with_no_process_on_its_devices_is_listed),
        on_node!(the_grace_period_after_a_job_is_no_idle_time),
        on_node!(a_device_whose_processes_are_not_listed_is_not_called_idle),
        on_node!(an_unused_device_counts_in_the_efficiencies, NEWEST.need()),
        on_node!(a_run_holds_its_schedulers_devices_only_if_it_has_them_all("0,1", 2), NEWEST.need()),
        on_node!(a_run_holds_its_schedulers_devices_only_if_it_has_them_all("0", 0), NEWEST.need()),
        on_node!(the_runtime_says_which_of_two_different_gpus_is_its_first, NEWEST.need()),
    ]
}

fn task(node: &Node, job: u32, variables: &str) -> Running {
    node.start(&format!("{SCOPE}/job_{job}/step_0/user/task_0"), ALICE, variables)
}

fn holding(node: &Node, id: &str, count: usize) -> Value {
    job_when(&node.daemon, id, |job| devices(job, "allocated").len() == count)
}

/// The fake's minor numbers are 2, 3, 0 and 1 in PCI order.
fn slurms_numbers_follow_the_order_that_is_set(order: &str, expected: usize) {
    let node = Node::with(Layout::V2, FakeNvml::with_cards(4), &format!("slurm_gpu_order = {order:?}"));
    let _task = task(&node, 1, "SLURM_JOB_GPUS=0 CUDA_VISIBLE_DEVICES=0 SLURM_JOB_NUM_NODES=4");
    let job = holding(&node, "slurm:1", 1);
    assert_eq!(devices(&job, "allocated"), [uuid(expected)]);
    assert_eq!(
        json!([job["allocation"]["evidence"], job["totalNodes"]]),
        json!(["ALLOCATION_EVIDENCE_VARIABLES", 4])
    );
}

fn the_grace_period_after_a_job_is_no_idle_time() {
    let nvml = FakeNvml::with_cards(1);
    nvml.set("0.utilization 0");
    let node = Node::with(Layout::V2, nvml, "end_grace = 8\n[verdicts]\nidle_after = 5");
    let mut process = task(&node, 1, "SLURM_JOB_GPUS=0");
    holding(&node, "slurm:1", 1);
    process.wait();
    let job = job_when(&node.daemon, "slurm:1", has_ended);
    let could_be_idle = number(&job["allocation"]["heldSeconds"]) >= 4.0;
    assert!(job["verdict"]["kind"] != "VERDICT_KIND_IDLE" || could_be_idle, "{job:#}");
}

fn without_an_order_they_are_unconfirmed_until_a_process_shows_it() {
    let node = Node::new(Layout::V2, 4);
    let process = task(&node, 1, "SLURM_JOB_GPUS=0,1");
    let job = job_when(&node.daemon, "slurm:1", |job| job["allocation"]["unconfirmedDevices"] == 2);
    assert!(items(&job["devices"]).is_empty(), "{job}");
    let report = command(&node.daemon, "report slurm:1").succeeded().stdout;
    assert!(report.contains("jobs.slurm_gpu_order"), "{report}");

    node.list("3", &[&process]);
    let job = holding(&node, "slurm:1", 2);
    assert_eq!((devices(&job, "allocated"), devices(&job, "used")), (vec![uuid(2), uuid(3)], vec![uuid(3)]));
    assert_eq!(job["allocation"]["unconfirmedDevices"], 0);
}

/// Lets a cgroup open only the control file and these NVIDIA cards, and make any device file.
pub fn allow_only(node: &Node, cgroup: &str, minors: &[u32]) {
    node.tree.set_devices(cgroup, "devices.deny", "a");
    let cards = minors.iter().map(|minor| format!("c 195:{minor} rw"));
    for rule in ["c *:* m", "c 195:255 rw"].map(str::to_owned).into_iter().chain(cards) {
        node.tree.set_devices(cgroup, "devices.allow", &rule);
    }
}

fn jobs_that_count_from_zero_hold_the_gpus_of_their_device_cgroups() {
    let node = Node::new(Layout::V1, 4);
    let jobs = [(1, ALICE, 3, 1), (2, BOB, 1, 3)].map(|(job, user, minor, card)| {
        let cgroup = format!("pbs_jobs.service/jobid/{job}.server");
        allow_only(&node, &cgroup, &[minor]);
        (node.start(&cgroup, user, "CUDA_VISIBLE_DEVICES=0"), format!("pbs:{job}.server"), user, card)
    });
    for (_, id, user, card) in &jobs {
        let job = holding(&node, id, 1);
        assert_eq!(devices(&job, "allocated"), [uuid(*card)]);
        assert_eq!(job["devices"][0]["allocationEvidence"], "ALLOCATION_EVIDENCE_DEVICE_CGROUP");
        job_when(&node.daemon, id, |job| job["uid"] == *user);
    }

    let tasks = [0, 1].map(|task| {
        node.start(
            &format!("slurm/uid_{ALICE}/job_3/step_0/task_{task}"),
            ALICE,
            "SLURM_JOB_ID=3 CUDA_VISIBLE_DEVICES=0",
        )
    });
    node.list("0", &[&tasks[0]]);
    node.list("2", &[&tasks[1]]);
    for (task, card) in tasks.iter().zip([0, 2]) {
        let listed = node.daemon.process_when(task.pid(), |listed| listed["devices"][0]["localId"] == 0);
        assert_eq!(
            json!([listed["jobId"], listed["devices"][0]["deviceId"]]),
            json!(["slurm:3", uuid(card)])
        );
    }
}

fn a_pod_holds_what_its_containers_may_open() {
    let node = Node::new(Layout::Hybrid, 4);
    let pod = format!("kubepods/burstable/pod{}", "0f".repeat(16));
    let _containers = [("a", 65535, &[][..]), ("b", ALICE, &[2, 3])].map(|(digit, user, minors)| {
        let cgroup = format!("{pod}/{}", digit.repeat(64));
        allow_only(&node, &cgroup, minors);
        node.start(&cgroup, user, "")
    });
    let id = format!("k8s:{}", "0f".repeat(16));
    assert_eq!(devices(&holding(&node, &id, 2), "allocated"), [uuid(0), uuid(1)]);
    job_when(&node.daemon, &id, |job| job["uid"] == ALICE);
}

/// That is how Slurm confines a job on cgroup v1.
/// As under CDI on cgroup v2, where nothing else shows them. Other tests' daemons have no such minor numbers.
fn a_container_holds_the_gpus_whose_files_it_has() {
    let nvml = FakeNvml::with_cards(3);
    nvml.set("0.minor 50\n1.minor 51\n2.minor 52\n0.utilization 0\n1.utilization 0\n2.utilization 0");
    let node = Node::with(Layout::V2, nvml, "");
    let start = |cgroup: String, files: &str| {
        let script = format!("mount -t tmpfs none /dev; cd /dev; {files}; exec cat");
        started(
            &mut node.tree.confine(&cgroup, Command::new("unshare").args(["--mount", "sh", "-ec", &script])),
        )
    };
    let id = |digit: &str| digit.repeat(64);
    let _privileged = start(format!("docker/{}", id("a")), "mknod nvidia52 c 195 52; mknod kmsg c 1 3");
    let _docker = start(format!("docker/{}", id("b")), "mknod nvidia50 c 195 50; mknod nvidiactl c 195 255");
    let _podman = start(format!("libpod-{}.scope", id("c")), "mknod nvidia51 c 195 51");
    for (name, card) in [("docker:bbbbbbbbbbbb", 0), ("podman:cccccccccccc", 1)] {
        let job = holding(&node, name, 1);
        assert_eq!(devices(&job, "allocated"), [uuid(card)]);
        assert_eq!(job["allocation"]["evidence"], "ALLOCATION_EVIDENCE_DEVICE_FILES");
    }
    assert!(!command(&node.daemon, "jobs").succeeded().stdout.contains("docker:aaaa"));
    assert_eq!(command(&node.daemon, "pick").succeeded().stdout.trim(), uuid(2));
}

fn a_device_cgroup_that_only_denies_tells_nothing() {
    let node = Node::new(Layout::V1, 2);
    let cgroup = format!("slurm/uid_{ALICE}/job_1");
    node.tree.set_devices(&cgroup, "devices.deny", "c 195:3 rwm");
    let process = node.start(&cgroup, ALICE, "");
    node.list("0", &[&process]);
    let job = job_when(&node.daemon, "slurm:1", |job| !job["resources"]["cpuSeconds"].is_null());
    assert!(job["allocation"].is_null() && devices(&job, "allocated").is_empty(), "{job}");
}

/// Card 0 has the GPU instances 3 and 5, and card 1 is whole.
pub fn partitioned() -> (FakeNvml, [String; 2]) {
    let nvml = FakeNvml::with_cards(2);
    let ids = [3, 5].map(|instance| format!("MIG-0000000{instance}-0000-5000-8000-0123456789ab"));
    nvml.set(&format!("0.utilization {NOT_SUPPORTED}\n1.utilization 0\n0.mig i3 i5"));
    for (n, id) in [3, 5].iter().zip(&ids) {
        nvml.set(&format!(
            "i{n}.handle ok\ni{n}.uuid {id}\ni{n}.instance {n} 0\ni{n}.memory 1 20\ni{n}.compute"
        ));
    }
    (nvml, ids)
}

fn two_instances_and_a_whole_card_are_three_jobs_own() {
    let (nvml, [three, five]) = partitioned();
    let node = Node::with(Layout::V2, nvml, "slurm_gpu_order = \"pci\"");
    let by_uuid = task(&node, 1, &format!("SLURM_JOB_GPUS=2 CUDA_VISIBLE_DEVICES={three}"));
    let by_prefix = task(&node, 2, &format!("SLURM_JOB_GPUS=1 CUDA_VISIBLE_DEVICES={}", &five[..12]));
    let by_number = task(&node, 3, "SLURM_JOB_GPUS=0 CUDA_VISIBLE_DEVICES=0");
    job_when(&node.daemon, "slurm:3", |job| job["allocation"]["unconfirmedDevices"] == 1);
    node.list("i3", &[&by_uuid]);
    node.list("i5", &[&by_prefix]);
    node.list("1", &[&by_number]);
    node.list("0", &[&by_uuid, &by_prefix]);
    for (id, device) in [("slurm:1", three), ("slurm:2", five), ("slurm:3", uuid(1))] {
        let expected = vec![device];
        let job = job_when(&node.daemon, id, |job| {
            !devices(job, "used").is_empty() && !devices(job, "allocated").is_empty()
        });
        assert_eq!((devices(&job, "allocated"), devices(&job, "used")), (expected.clone(), expected));
    }
}

fn unused_devices_are_idle_and_one_that_is_not_held_is_named() {
    let nvml = FakeNvml::with_cards(5);
    nvml.set("4.minor 4");
    let node = Node::with(Layout::V2, nvml, "");
    let process = task(&node, 1, "SLURM_JOB_GPUS=0,1,2,3");
    node.list("1", &[&process]);
    let job = job_when(&node.daemon, "slurm:1", |job| {
        devices(job, "allocated").len() == 4
            && devices(job, "used") == [uuid(1)]
            && items(&job["devices"]).iter().all(|it| it["used"] == true || number(&it["idleSeconds"]) > 0.0)
    });
    for device in items(&job["devices"]).iter().filter(|device| device["used"] == false) {
        let seconds = number(&device["idleSeconds"]) + number(&device["unknownSeconds"]);
        assert_near("the seconds", seconds, number(&job["elapsedSeconds"]), 1e-6);
        assert_eq!(number(&device["kernelSeconds"]), 0.0, "{device}");
    }

    node.list("4", &[&process]);
    let job = job_when(&node.daemon, "slurm:1", |job| devices(job, "used").len() == 2);
    assert_eq!(devices(&job, "allocated"), [0, 1, 2, 3].map(uuid));
    let report = command(&node.daemon, "report slurm:1").succeeded().stdout;
    assert_eq!(
        (report.matches("held, unused").count(), report.matches("used, not held").count()),
        (3, 1),
        "{report}"
    );
    let table = command(&node.daemon, "jobs").succeeded().stdout;
    assert!(table.lines().any(|line| line.starts_with("slurm:1 ") && line.contains(" 2/4 ")), "{table}");
}

fn a_job_with_no_process_on_its_devices_is_listed() {
    let node = Node::new(Layout::V2, 1);
    let _without = task(&node, 1, "CUDA_VISIBLE_DEVICES=-1 SLURM_JOB_GPUS=");
    node.tree.make(&format!("{SCOPE}/job_2"));
    let _holder = task(&node, 3, "SLURM_JOB_GPUS=0");
    let job = job_when(&node.daemon, "slurm:3", |job| {
        !job["devices"][0]["sampledUtilization"].is_null() && job["uid"] == ALICE
    });
    assert_eq!(json!([job["state"], job["processCount"]]), json!(["JOB_STATE_RUNNING", "0"]));
    assert_near("its use", number(&job["devices"][0]["sampledUtilization"]), 0.07, 1e-6);
    job_when(&node.daemon, "slurm:3", |job| job["efficiency"]["gpuAllocationUse"] == 0.0);
    let jobs = command(&node.daemon, "jobs --all").succeeded().stdout;
    assert!(!jobs.contains("slurm:1") && !jobs.contains("slurm:2"), "{jobs}");
}

fn a_device_whose_processes_are_not_listed_is_not_called_idle() {
    let nvml = FakeNvml::with_cards(1);
    nvml.set(&format!("0.compute {NOT_SUPPORTED}"));
    let node = Node::with(Layout::V2, nvml, "");
    let _task = task(&node, 1, "SLURM_JOB_GPUS=0");
    let job = job_when(&node.daemon, "slurm:1", |job| {
        job["devices"][0].get("unknownSeconds").is_some_and(|it| number(it) > 1.0)
    });
    assert!(
        job["efficiency"]["gpuAllocationUse"].is_null() && job["efficiency"]["gpuParallel"].is_null(),
        "{job}"
    );
}

/// A node whose cards are the fake CUDA driver's, with that driver's first on the later bus.
fn cuda_node() -> Node {
    let nvml = FakeNvml::with_cards(2);
    nvml.set(&format!("0.uuid {}\n1.uuid {}\n1.name Fake H100", card(1), card(0)));
    Node::with(Layout::V2, nvml, "")
}

/// Runs a kernel for 0.8 s on the first of Slurm's two cards, and waits until its variables are read.
fn one_of_two(node: &Node, cgroup: &str, visible: &str) -> (Running, String) {
    let mut script = play("init; kernel 0 @0 @800 k; @1000 flush; say done; wait");
    node.daemon.inject(&mut script).envs([("SLURM_JOB_ID", "1"), ("SLURM_JOB_NUM_NODES", "1")]);
    script.envs([("SLURM_JOB_GPUS", "0,1"), ("CUDA_VISIBLE_DEVICES", visible)]);
    let mut process = Running::start(&mut node.tree.confine(cgroup, &script));
    process.read_line();
    let id = job_of(&node.daemon, process.pid());
    job_when(&node.daemon, &id, |job| job["totalNodes"] == 1 && !devices(job, "used").is_empty());
    (process, id)
}

fn an_unused_device_counts_in_the_efficiencies() {
    let node = cuda_node();
    let mut batch = task(&node, 1, "SLURM_JOB_GPUS=0,1");
    job_when(&node.daemon, "slurm:1", |job| number(&job["elapsedSeconds"]) > 0.5);
    one_of_two(&node, &format!("{SCOPE}/job_1/step_1"), "0,1").0.wait();
    batch.wait();
    let job = job_when(&node.daemon, "slurm:1", has_ended);
    assert_eq!((devices(&job, "allocated").len(), devices(&job, "used")), (2, vec![card(0)]), "{job}");
    let figure = |name: &str| number(&job["efficiency"][name]);
    let (elapsed, held) = (number(&job["elapsedSeconds"]), number(&job["allocation"]["heldSeconds"]));
    assert_near("the balance", figure("gpuLoadBalance"), 0.5, 1e-6);
    assert_near("half of the kernel", figure("gpuParallel") * elapsed, 0.4, 0.002);
    assert_near("the same against the time held", figure("gpuAllocationUse") * held, 0.4, 0.002);
    assert!(held > elapsed + 0.4, "{job}");
}

fn a_run_holds_its_schedulers_devices_only_if_it_has_them_all(visible: &str, held: usize) {
    let node = cuda_node();
    let (_process, id) = one_of_two(&node, "elsewhere", visible);
    let job = job_when(&node.daemon, &id, |_| true);
    assert!(id.starts_with("run:") && devices(&job, "allocated").len() == held, "{job}");
}

fn the_runtime_says_which_of_two_different_gpus_is_its_first() {
    let node = cuda_node();
    let (process, _) = one_of_two(&node, "elsewhere", "0");
    let device = &node.daemon.process_when(process.pid(), |_| true)["devices"][0];
    assert_eq!(json!([device["localId"], device["deviceId"]]), json!([0, card(0)]));
}
