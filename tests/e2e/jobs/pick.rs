//! `gputally pick`.

use libtest_mimic::Trial;

use super::allocation::{allow_only, partitioned};
use super::node::{Layout, Node};
use super::{ALICE, SCOPE, command, devices, job_when, on_node};
use crate::devices::fake_nvml::{FakeNvml, GPU_IS_LOST, NOT_SUPPORTED, NVML, uuid};
use crate::devices::fake_sysfs::{self, FakeSysfs, in_card};
use crate::support::{Daemon, Running, case, items, scratch, wait_for};

pub fn cases() -> Vec<Trial> {
    vec![
        on_node!(it_passes_over_what_is_held_used_or_unfit),
        on_node!(it_offers_nothing_that_a_scheduled_jobs_variables_claim),
        case!(an_mps_server_is_no_job_and_leaves_its_gpu_free, NVML),
        case!(the_best_come_first_and_nothing_is_reserved, NVML),
        case!(an_unconfirmed_registration_withholds_all_that_it_may_mean, NVML),
        case!(a_partitioned_card_gives_one_instance_at_a_time, NVML),
        case!(amds_gpus_are_named_for_rocr),
    ]
}

fn idle_gpus(count: usize) -> FakeNvml {
    let nvml = FakeNvml::with_cards(count);
    (0..count).for_each(|card| nvml.set(&format!("{card}.utilization 0")));
    nvml
}

#[track_caller]
fn await_pick(daemon: &Daemon, words: &str, expected: &[String]) {
    let line = expected.join(",") + "\n";
    wait_for(&line, || (command(daemon, &format!("pick {words}")).stdout == line).then_some(()));
}

fn it_passes_over_what_is_held_used_or_unfit() {
    let nvml = idle_gpus(8);
    (4..8).for_each(|card| nvml.set(&format!("{card}.minor {card}")));
    let node = Node::with(Layout::V1, nvml, "");
    await_pick(&node.daemon, "-n 8", &[0, 1, 2, 3, 4, 5, 6, 7].map(uuid));

    command(&node.daemon, "register lsf:1 --user 7 --devices 0").succeeded();
    let cgroup = format!("docker/{}", "a".repeat(64));
    allow_only(&node, &cgroup, &[3]);
    let mut holder = node.start(&cgroup, ALICE, "");
    node.nvml.set(&format!("2.compute 5000001:1\n3.utilization 80\n4.handle {GPU_IS_LOST}\n5.remap 0 1"));
    node.nvml.set(&format!("6.compute {NOT_SUPPORTED}"));
    let expected = "gputally: too few devices: 2 wanted, 1 free, 2 held by a job, 2 in use, 2 not healthy, \
                    1 without a current list of processes\n";
    wait_for("the refusal", || (command(&node.daemon, "pick -n 2").stderr == expected).then_some(()));
    assert_eq!(command(&node.daemon, "pick -n 2").stdout, "");
    await_pick(&node.daemon, "", &[uuid(7)]);

    command(&node.daemon, "end lsf:1").succeeded();
    holder.wait();
    await_pick(&node.daemon, "-n 3", &[0, 1, 7].map(uuid));
}

fn it_offers_nothing_that_a_scheduled_jobs_variables_claim() {
    let node = Node::with(Layout::V2, idle_gpus(3), "");
    let _task = node.start(
        &format!("{SCOPE}/job_1/step_0/user/task_0"),
        ALICE,
        &format!("CUDA_VISIBLE_DEVICES={},{}", uuid(0), uuid(1)),
    );
    job_when(&node.daemon, "slurm:1", |job| devices(job, "allocated").len() == 2);
    await_pick(&node.daemon, "", &[uuid(2)]);
    assert!(command(&node.daemon, "pick -n 2").stderr.contains("2 held by a job"));
}

fn the_best_come_first_and_nothing_is_reserved() {
    let nvml = idle_gpus(3);
    nvml.set("0.graphics 5000001:1\n2.memory 0 85899345920");
    let daemon = nvml.daemon();
    await_pick(&daemon, "-n 3", &[2, 1, 0].map(uuid));
    let line = command(&daemon, "pick --min-memory 40GiB --export").succeeded().stdout;
    assert_eq!(line, format!("export CUDA_VISIBLE_DEVICES={}\n", uuid(2)));
    assert!(
        command(&daemon, "pick -n 2 --min-memory 40GiB").stderr.contains("2 not known to have that much")
    );
    assert!(command(&daemon, "pick --vendor amd").stderr.contains("3 of another vendor"));
    assert_eq!(command(&daemon, "pick -n 0").status.code(), Some(2));
    assert_eq!(daemon.query(&["pick"])["devices"][0]["id"], uuid(2));
}

fn an_unconfirmed_registration_withholds_all_that_it_may_mean() {
    let nvml = idle_gpus(4);
    let daemon = nvml.daemon();
    let registered = command(&daemon, "register slurm:1 --user 7 --devices 0").succeeded();
    assert!(registered.stderr.contains("jobs.slurm_gpu_order"), "{registered:?}");
    await_pick(&daemon, "-n 2", &[1, 3].map(uuid));
}

fn a_partitioned_card_gives_one_instance_at_a_time() {
    let (nvml, [three, five]) = partitioned();
    let daemon = nvml.daemon();
    await_pick(&daemon, "", &[uuid(1)]);
    assert!(command(&daemon, "pick -n 2").stderr.contains("2 in MIG"));
    command(&daemon, &format!("register lsf:1 --user 7 --devices 1,{three}")).succeeded();
    await_pick(&daemon, "", &[five]);
}

fn amds_gpus_are_named_for_rocr() {
    let tree = FakeSysfs::with_cards(3);
    (0..3).for_each(|card| tree.write(&in_card(card, "gpu_busy_percent"), "0"));
    tree.hold(5_000_001, 0, 4096);
    tree.remove(&in_card(2, "unique_id"));
    let daemon = tree.daemon();
    let answer = wait_for("two cards", || {
        serde_json::from_str::<serde_json::Value>(&command(&daemon, "pick -n 2 --json").stdout).ok()
    });
    let mut names: Vec<_> = answer["value"].as_str().unwrap().split(',').collect();
    names.sort_unstable();
    assert_eq!(
        (answer["variable"].as_str().unwrap(), names),
        ("ROCR_VISIBLE_DEVICES", vec!["2", &fake_sysfs::uuid(1)])
    );
}

fn an_mps_server_is_no_job_and_leaves_its_gpu_free() {
    let (nvml, directory) = (idle_gpus(2), scratch());
    let program = directory.path().join("nvidia-cuda-mps-server");
    std::os::unix::fs::symlink("/bin/cat", &program).unwrap();
    let [server, impostor]: [Running; 2] =
        [(); 2].map(|()| super::node::started(&mut std::process::Command::new(&program)));
    nvml.set(&format!("0.compute {}:30000000\n1.compute {}:900000000", server.pid(), impostor.pid()));
    let daemon = nvml.daemon();
    daemon.process_when(impostor.pid(), |_| true);
    await_pick(&daemon, "", &[uuid(0)]);
    assert!(items(&daemon.query(&["ps"])["processes"]).iter().all(|it| it["pid"] != server.pid()));
}
