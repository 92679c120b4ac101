//! What is particular to one scheduler or another.

use std::fs;
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::Path;
use std::time::Instant;

use libtest_mimic::Trial;
use serde_json::json;

use super::node::{Layout, Node, as_user, started};
use super::{ALICE, BOB, SCOPE, command, devices, has_ended, job_of, job_when, on_node};
use crate::devices::fake_nvml::{FakeNvml, uuid};
use crate::lifetimes::{reach, steps};
use crate::support::{Running, scratch, wait_for};

pub fn cases() -> Vec<Trial> {
    vec![
        on_node!(condors_next_job_in_a_slot_is_another_job(Layout::Hybrid)),
        on_node!(slurm_in_a_pod_keeps_its_registered_jobs),
        on_node!(slurms_numbers_count_in_a_list_of_some_gpus("slurm_gpu_order = '/dev/nvidia[1-3]'", "")),
        on_node!(slurms_numbers_count_in_a_list_of_some_gpus("slurm_gpu_order = [1, 2, 3]", "")),
        on_node!(slurms_numbers_count_in_a_list_of_some_gpus("", "Name=gpu File=/dev/nvidia[1-3]\n")),
        on_node!(two_jobs_hold_shards_of_one_gpu),
        on_node!(an_overwritten_environment_may_name_any_gpu),
        on_node!(a_registered_job_without_a_command_takes_that_of_a_process),
        on_node!(pbs_gives_its_nodes_in_a_file_of_roots),
        on_node!(a_new_job_is_found_before_a_slow_search_is_due),
    ]
}

fn condors_next_job_in_a_slot_is_another_job(layout: Layout) {
    let node = Node::with(layout, FakeNvml::with_cards(2), "end_grace = 5");
    let slot = "htcondor/condor_var_lib_condor_execute_slot1_1@n1";
    let start = |card| node.start(slot, ALICE, &format!("_CONDOR_AssignedGPUs={}", &uuid(card)[..12]));
    let mut first = start(0);
    job_when(&node.daemon, "condor:slot1_1", |job| devices(job, "allocated") == [uuid(0)]);
    first.wait();
    for directory in node.tree.make(slot) {
        wait_for("the cgroup's removal", || fs::remove_dir(&directory).ok());
    }
    let second = start(1);
    node.list("1", &[&second]);
    let id = job_of(&node.daemon, second.pid());
    let job = job_when(&node.daemon, &id, |job| devices(job, "allocated").contains(&uuid(1)));
    assert_eq!(json!([id, devices(&job, "allocated")]), json!(["condor:slot1_1.2", [uuid(1)]]));
    assert_eq!(devices(&job_when(&node.daemon, "condor:slot1_1", has_ended), "allocated"), [uuid(0)]);
}

fn slurm_in_a_pod_keeps_its_registered_jobs() {
    let node = Node::new(Layout::V2, 1);
    let (uid, pod) = ("0f".repeat(16), format!("kubepods/pod{}/{}", "0f".repeat(16), "a".repeat(64)));
    command(&node.daemon, &format!("register slurm:11 --user {ALICE}")).succeeded();
    let start = |job, user| node.start(&format!("{pod}/{SCOPE}/job_{job}/step_0/user/task_0"), user, "");
    let [own, intruder, unregistered] = [start(11, ALICE), start(11, BOB), start(12, ALICE)];
    node.list("0", &[&own, &intruder, &unregistered]);
    let listed = node.daemon.process_when(own.pid(), |_| true);
    assert_eq!(json!([listed["jobId"], listed["step"]]), json!(["slurm:11", "0"]));
    for other in [intruder, unregistered] {
        assert_eq!(job_of(&node.daemon, other.pid()), format!("k8s:{uid}"));
    }
}

/// The fake's minor numbers are 2, 3, 0 and 1 in PCI order.
fn slurms_numbers_count_in_a_list_of_some_gpus(config: &str, gres_conf: &str) {
    let directory = scratch();
    fs::write(directory.path().join("gres.conf"), gres_conf).unwrap();
    let slurm_conf = [("SLURM_CONF", directory.path().join("slurm.conf"))];
    let node = Node::with_variables(Layout::V2, FakeNvml::with_cards(4), config, &slurm_conf);
    let _task = node.start(&format!("{SCOPE}/job_1/step_batch"), ALICE, "SLURM_JOB_GPUS=0");
    job_when(&node.daemon, "slurm:1", |job| devices(job, "allocated") == [uuid(3)]);
    command(&node.daemon, &format!("register slurm:2 --user {BOB} --devices 2")).succeeded();
    job_when(&node.daemon, "slurm:2", |job| devices(job, "allocated") == [uuid(1)]);
    command(&node.daemon, &format!("register slurm:3 --user {BOB} --devices 3")).succeeded();
    job_when(&node.daemon, "slurm:3", |job| job["allocation"]["unconfirmedDevices"] == 1);
}

fn two_jobs_hold_shards_of_one_gpu() {
    let node = Node::new(Layout::V2, 1);
    let _tasks = [(1, ALICE), (2, BOB)].map(|(job, user)| {
        command(&node.daemon, &format!("register slurm:{job} --user {user} --devices 0")).succeeded();
        let task = node.start(
            &format!("{SCOPE}/job_{job}/step_batch"),
            user,
            &format!("SLURM_SHARDS_ON_NODE={job}"),
        );
        let id = format!("slurm:{job}");
        job_when(&node.daemon, &id, |it| {
            it["labels"]["slurm_shards"] == *job.to_string() && devices(it, "allocated") == [uuid(0)]
        });
        assert!(command(&node.daemon, &format!("report {id}")).stdout.contains("only a share"));
        task
    });
}

fn an_overwritten_environment_may_name_any_gpu() {
    let (node, cgroup) = (Node::new(Layout::V2, 2), format!("{SCOPE}/job_1/step_batch"));
    // The daemon must not read the process before it has set its title.
    node.daemon.pause();
    let mut worker = as_user(ALICE, Path::new("/usr/bin/perl"));
    worker.args(["-e", "$0 = 'worker' x 100; $| = 1; print while <STDIN>"]).env("SLURM_JOB_GPUS", "0");
    let _worker = started(&mut node.tree.confine(&cgroup, &worker));
    node.daemon.process.signal(rustix::process::Signal::CONT);
    job_when(&node.daemon, "slurm:1", |job| job["allocation"]["unconfirmedDevices"] == 2);
    assert_eq!(command(&node.daemon, "pick").stdout, "");
    let _shell = node.start(&cgroup, ALICE, "SLURM_JOB_ID=1");
    job_when(&node.daemon, "slurm:1", |job| job["allocation"].is_null());
    command(&node.daemon, "pick").succeeded();
}

fn a_registered_job_without_a_command_takes_that_of_a_process() {
    let node = Node::new(Layout::V2, 1);
    command(&node.daemon, "register slurm:1 --user 0").succeeded();
    let mut process = Running::start(
        &mut node.tree.confine(&format!("{SCOPE}/job_1/step_0"), &steps(&node.daemon, "init recv")),
    );
    reach(&mut process, "init");
    job_when(&node.daemon, "slurm:1", |job| job["command"].as_str().unwrap().ends_with(" init recv"));
}

fn pbs_gives_its_nodes_in_a_file_of_roots() {
    let (node, directory) = (Node::new(Layout::V2, 1), scratch());
    fs::set_permissions(&directory, fs::Permissions::from_mode(0o755)).unwrap();
    for (job, owner, mode, nodes) in
        [(1, 0, 0o644, json!(2)), (2, 0, 0o600, json!(null)), (3, ALICE, 0o644, json!(null))]
    {
        let file = directory.path().join(job.to_string());
        fs::write(&file, "a\nb\na\n").unwrap();
        fs::set_permissions(&file, fs::Permissions::from_mode(mode)).unwrap();
        chown(&file, Some(owner), None).unwrap();
        let variables = format!("PBS_NODEFILE={} CUDA_VISIBLE_DEVICES={}", file.display(), uuid(0));
        let _task = node.start(&format!("pbs_jobs.service/jobs/{job}.1"), ALICE, &variables);
        let report = job_when(&node.daemon, &format!("pbs:{job}"), |job| !job["allocation"].is_null());
        assert_eq!(report["totalNodes"], nodes, "{file:?}");
    }
}

/// With so many cgroups the routine search comes every 30 s.
fn a_new_job_is_found_before_a_slow_search_is_due() {
    let node = Node::with(Layout::V2, FakeNvml::with_cards(1), "survey_every = 2");
    (0..150).for_each(|index| drop(node.tree.make(&format!("other/{index}/below"))));
    let began = Instant::now();
    let _tasks = [1, 2, 3].map(|job| {
        let task = node.start(&format!("{SCOPE}/job_{job}/step_batch"), ALICE, "SLURM_JOB_GPUS=0");
        job_when(&node.daemon, &format!("slurm:{job}"), |job| !job["allocation"].is_null());
        task
    });
    assert!(began.elapsed().as_secs() < 30, "{:?}", began.elapsed());
}
