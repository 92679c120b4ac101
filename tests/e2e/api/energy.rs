//! Each job's share of a card's energy, and windows of what only a driver tells.

use libtest_mimic::Trial;

use crate::devices::fake_nvml::{FakeNvml, NVML, uuid};
use crate::devices::fake_sysfs::{FakeSysfs, in_card};
use crate::lifetimes::{reach, steps};
use crate::support::*;

pub fn cases() -> Vec<Trial> {
    vec![
        case!(shares_follow_use_and_add_up_to_the_counter, NVML),
        case!(a_partitions_job_gets_its_part_of_the_card, NVML),
        case!(the_jobs_on_two_dies_share_their_cards_energy),
        case!(a_job_without_the_shim_has_windows_and_a_timeline, NVML),
    ]
}

/// A process without the shim, in a job of its own.
fn gpu_job(daemon: &Daemon) -> Running {
    let mut process = Running::start(&mut steps(daemon, "session wait"));
    reach(&mut process, "session");
    process
}

fn job_of(daemon: &Daemon, process: &Running) -> String {
    let listed = daemon.process_when(process.pid(), |listed| !items(&listed["devices"]).is_empty());
    listed["jobId"].as_str().unwrap().to_owned()
}

/// Moves the first card's counter to this many joules, and gives those that no job has.
fn burn(fake: &FakeNvml, daemon: &Daemon, joules: u32) -> f64 {
    fake.set(&format!("0.energy {joules}000"));
    let card = || Some(daemon.query(&["gpus"])["devices"][0].clone());
    let card =
        wait_for("the counter", || card().filter(|card| card["energyJoules"]["value"] == f64::from(joules)));
    number(&card["unattributedEnergyJoules"])
}

fn share(daemon: &Daemon, job: &str) -> f64 {
    number(&daemon.query(&["report", job])["devices"][0]["estimatedEnergyJoules"])
}

fn shares_follow_use_and_add_up_to_the_counter() {
    let fake = FakeNvml::with_cards(1);
    fake.set("0.energy 0");
    let daemon = fake.daemon();
    burn(&fake, &daemon, 0);
    assert_eq!(burn(&fake, &daemon, 300), 300.0);
    let [busy, light] = [(); 2].map(|()| gpu_job(&daemon));
    fake.set(&format!("0.compute {0}:1 {1}:1\n0.samples {0}:60 {1}:20", busy.pid(), light.pid()));
    let jobs = [&busy, &light].map(|process| job_of(&daemon, process));
    wait_for("their use", || daemon.query(&["gpus"])["devices"][0]["processes"][1]["utilization"].as_f64());
    let rest = [1200, 2100, 3000].map(|joules| burn(&fake, &daemon, joules))[2];
    let shares = jobs.each_ref().map(|job| share(&daemon, job));
    assert_near("the busy job's share", shares[0], 2025.0, 0.001);
    assert_near("the light job's share", shares[1], 675.0, 0.001);
    assert_near("all", shares[0] + shares[1] + rest, 3000.0, 1e-9);
    let text = finish(daemon.client().args(["report", &jobs[0]])).succeeded().stdout;
    assert!(text.contains("EST. ENERGY") && text.contains("2.0 kJ"), "{text}");

    fake.set("0.energy error 999");
    let recent = || daemon.query(&["report", &jobs[0], "--window", "1s"])["devices"][0].clone();
    wait_for("a window without readings", || {
        let energy = recent()["estimatedEnergyJoules"].as_f64();
        assert_ne!(energy, Some(0.0), "energy that is unknown is not zero");
        energy.is_none().then_some(())
    });
}

fn the_jobs_on_two_dies_share_their_cards_energy() {
    let tree = FakeSysfs::with_cards(2);
    // Card 1 comes first in PCI order.
    for (card, busy, power) in [(1, "75", "400000000"), (0, "25", "0")] {
        tree.write(&in_card(card, "device"), "0x7408");
        tree.write(&in_card(card, "gpu_busy_percent"), busy);
        tree.write(&in_card(card, "hwmon/hwmon4/power1_average"), power);
        tree.write(&in_card(card, "hwmon/hwmon4/power1_cap"), power);
    }
    tree.metrics(1, 5, 88, 0);
    let daemon = tree.daemon();
    let holders = [1, 0].map(|card| (card, gpu_job(&daemon)));
    holders.iter().for_each(|(card, holder)| tree.hold(holder.pid(), *card, 4096));
    let jobs = holders.each_ref().map(|(_, holder)| job_of(&daemon, holder));

    tree.metrics(1, 5, 88, 400 << 16);
    let dies = || Some(daemon.query(&["gpus"])["devices"].clone());
    let dies = wait_for("the counter", || dies().filter(|dies| dies[0]["energyJoules"]["value"] == 400.0));
    assert_eq!(dies[1]["powerWatts"]["status"], "READING_STATUS_UNSUPPORTED");
    assert_eq!(jobs.map(|job| share(&daemon, &job)), [300.0, 100.0]);
}

fn a_partitions_job_gets_its_part_of_the_card() {
    let fake = FakeNvml::with_cards(1);
    fake.set("0.energy 0\n0.mig m n");
    for (name, id, bytes) in [("m", 3, 1000), ("n", 5, 3000)] {
        let uuid = uuid(id).replace("GPU", "MIG");
        let keys = format!("handle ok|uuid {uuid}|name Slice|instance {id} 0|memory 0 {bytes}|compute");
        keys.split('|').for_each(|key| fake.set(&format!("{name}.{key}")));
    }
    let daemon = fake.daemon();
    burn(&fake, &daemon, 0);
    let process = gpu_job(&daemon);
    fake.set(&format!("m.compute {}:1", process.pid()));
    let job = job_of(&daemon, &process);
    assert_eq!((burn(&fake, &daemon, 400), share(&daemon, &job)), (300.0, 100.0));
}

fn a_job_without_the_shim_has_windows_and_a_timeline() {
    let fake = FakeNvml::with_cards(1);
    let daemon = fake.daemon();
    let process = gpu_job(&daemon);
    fake.set(&format!("0.utilization 80\n0.compute {}:1", process.pid()));
    let job = job_of(&daemon, &process);
    let sampled = |job: &Value| job["devices"][0]["sampledUtilization"].as_f64();
    let listed = |window: &[&str]| {
        let answer = daemon.query(&[&["jobs"], window].concat());
        items(&answer["jobs"]).iter().find(|listed| listed["id"] == *job).unwrap().clone()
    };
    wait_for("work", || sampled(&listed(&[])).filter(|&share| share > 0.5));
    fake.set("0.utilization 0");
    let recent =
        wait_for("rest", || Some(listed(&["--window", "1s"])).filter(|job| sampled(job) == Some(0.0)));
    let whole = daemon.query(&["report", &job, "--timeline"]);
    assert!(
        sampled(&whole) > Some(0.0) && number(&recent["elapsedSeconds"]) < number(&whole["elapsedSeconds"])
    );

    let slices = items(&whole["timeline"]);
    assert!(sampled(&slices[0]) > Some(0.0) && sampled(slices.last().unwrap()) == Some(0.0), "{whole:#}");
    assert!(slices.iter().all(|slice| slice["host"].is_null()));
    let text = finish(daemon.client().args(["report", &job, "--timeline"])).succeeded().stdout;
    assert!(text.split_once("\nTimeline\n").unwrap().1.contains("SAMPLED"), "{text}");
}
