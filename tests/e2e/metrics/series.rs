//! Which series there are, and for how long.

use std::process::Command;

use libtest_mimic::Trial;

use super::{Exporter, Series};
use crate::api::{connect, waiting_rank};
use crate::devices::fake_nvml::{FakeNvml, GPU_IS_LOST, NOT_SUPPORTED, NVML, mig_uuid, uuid};
use crate::lifetimes::steps;
use crate::support::{Running, case, finish};

pub fn cases() -> Vec<Trial> {
    vec![
        case!(a_reading_that_is_not_current_has_no_series, NVML),
        case!(a_partition_that_is_gone_leaves_no_series, NVML),
        case!(a_thousand_processes_add_no_series, NVML),
        case!(one_users_jobs_cannot_crowd_out_anothers),
    ]
}

fn of_gpu(name: &str, gpu: usize, more: &str) -> String {
    format!("gputally_device_{name}{{device=\"{}\"{more}}}", uuid(gpu))
}

/// The series whose names or labels contain `word`. A daemon also finds other tests' jobs.
fn with<'a>(all: &'a Series, word: &str) -> Vec<&'a String> {
    all.keys().filter(|series| series.contains(word)).collect()
}

fn a_reading_that_is_not_current_has_no_series() {
    let fake = FakeNvml::with_cards(3);
    fake.set(&format!("1.power {NOT_SUPPORTED}"));
    let exporter = Exporter::on(&fake, "");
    let is = |all: &Series, gpu, state| {
        all.get(&of_gpu("health", gpu, &format!(",state=\"{state}\""))) == Some(&1.0)
    };
    let all = exporter.when("the GPUs", |all| with(all, "temperature").len() == 3);
    for (name, value) in [("utilization_ratio", 0.27), ("power_watts", 72.5), ("memory_used_bytes", 2024.0)] {
        assert_eq!(all[&of_gpu(name, 2, "")], value);
    }
    assert!(!all.contains_key(&of_gpu("power_watts", 1, "")));
    assert_eq!(with(&all, "_ecc_").len() + with(&all, "_throttled").len(), 0);

    fake.set(&format!("1.utilization hang\n2.utilization {GPU_IS_LOST}"));
    let all = exporter.when("the faults", |all| {
        is(all, 1, "unresponsive") && is(all, 2, "lost") && with(all, "_utilization_").len() <= 1
    });
    assert!(!is(&all, 2, "healthy"));
    assert!(!all.contains_key(&of_gpu("utilization_ratio", 1, "")));
    assert!(!all.contains_key(&of_gpu("utilization_ratio", 2, "")));
}

fn a_partition_that_is_gone_leaves_no_series() {
    let fake = FakeNvml::with_cards(1);
    fake.divide(0, &[('a', 1, 0)]);
    let exporter = Exporter::on(&fake, "");
    exporter.when("the partition", |all| !with(all, &mig_uuid('a')).is_empty());
    fake.divide(0, &[('b', 2, 0)]);
    exporter.when("the new layout", |all| {
        with(all, &mig_uuid('a')).is_empty() && !with(all, &mig_uuid('b')).is_empty()
    });
}

fn a_thousand_processes_add_no_series() {
    let fake = FakeNvml::with_cards(1);
    let exporter = Exporter::on(&fake, "jobs.end_grace = '200ms'");
    let not_of_jobs = |all: &Series| -> Vec<String> {
        let lasting = |series: &&String| !series.contains("job_id") && !series.contains("energy");
        all.keys().filter(lasting).cloned().collect()
    };
    let baseline = exporter.when("the GPU", |all| !with(all, "power_watts").is_empty());

    let (mut rank, id) = waiting_rank(&exporter.daemon, "init");
    let label = format!("job_id=\"{id}\"");
    fake.set(&format!("0.compute {}:4096", rank.pid()));
    let with_one = exporter.when("the job", |all| {
        all.contains_key(&format!("gputally_job_device_peak_memory_bytes{{{label},device=\"{}\"}}", uuid(0)))
    });
    assert_eq!(with_one[&format!("gputally_job_processes{{{label}}}")], 1.0);
    assert_eq!(with_one[&format!("gputally_job_threads{{{label}}}")], 1.0);
    assert_eq!(with(&with_one, "gpu_parallel").iter().filter(|series| series.contains(&label)).count(), 0);

    // A hundred at a time fit in the socket's backlog.
    let mut with_many = with_one.clone();
    for _ in 0..10 {
        let due = with_many["gputally_segments_accepted_total"] + 100.0;
        finish(&mut steps(&exporter.daemon, "child barrier exit ".repeat(100).trim_end())).succeeded();
        with_many = exporter.when("the processes", |all| all["gputally_segments_accepted_total"] >= due);
    }
    assert!(with(&with_many, &label).len() < 50, "{with_many:#?}");
    assert_eq!(with(&with_many, "pid=").len(), 0);
    assert_eq!(not_of_jobs(&with_many), not_of_jobs(&baseline));

    fake.set("0.compute");
    rank.wait();
    let after = exporter.when("the job's end", |all| with(all, &label).is_empty());
    assert_eq!(not_of_jobs(&after), not_of_jobs(&baseline));
}

#[tokio::main(flavor = "current_thread")]
async fn one_users_jobs_cannot_crowd_out_anothers() {
    let exporter = Exporter::start("", |_| {});
    let (client, process) = (connect(&exporter.daemon).await, Running::start(&mut Command::new("cat")));
    let register = |id: String, uid| {
        let (uid, pid, mut client) = (Some(uid), Some(process.pid()), client.clone());
        let request = gputally_proto::v1::RegisterJobRequest { id, uid, pid, ..Default::default() };
        async move { client.register_job(request).await.unwrap() }
    };
    for batch in 0..6 {
        let many = (0..50).map(|number| register(format!("many:{batch}.{number}"), 64_001));
        many.collect::<tokio::task::JoinSet<_>>().join_all().await;
    }
    register("late:1".to_owned(), 64_002).await;
    let all = exporter.when("the late job", |all| !with(all, "late:1").is_empty());
    assert_eq!(with(&all, "gputally_job_info").len(), 256);
    assert!(all["gputally_jobs_left_out"] >= 45.0);
}
