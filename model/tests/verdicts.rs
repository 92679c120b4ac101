//! The verdicts that follow from efficiency and idleness, on evidence written out by hand.

use std::time::Duration;

use gputally_model::ProcessName;
use gputally_model::process_facts::CpuUse;
use gputally_model::verdict::{Coverage, DeviceUse, Evidence, Hosts, Kind, Shares, Thresholds, Verdict};
use gputally_model::{Additive, DeviceId, Efficiency, Lanes, Sums, ThreadTotals};
use proptest::prelude::*;

const MINUTE: Duration = Duration::from_secs(60);
const WINDOW: Duration = Duration::from_secs(300);
const THRESHOLDS: Thresholds = Thresholds {
    stall_after: WINDOW,
    idle_after: Duration::from_secs(600),
    idle_below: 0.01,
    computing_from: 0.7,
};

fn rank(rank: u32) -> ProcessName {
    ProcessName { rank: Some(rank), pid: 1000 + rank }
}

/// Checks the kind, and that the reason has each of `words`.
#[track_caller]
fn expect(evidence: &Evidence, kind: Kind, words: &[&str]) -> Verdict {
    let verdict = Verdict::of(evidence, &THRESHOLDS);
    assert_eq!(verdict.kind, kind, "{verdict:?}");
    assert!(words.iter().all(|word| verdict.reason.contains(word)), "{verdict:?}");
    assert_eq!(verdict.advice.is_empty(), kind == Kind::Computing, "{verdict:?}");
    verdict
}

#[track_caller]
fn assert_loss(verdict: &Verdict, loss: f64) {
    assert!((verdict.loss.unwrap() - loss).abs() < 1e-6, "{verdict:?}");
}

/// Ranks with these shares in MPI and in the GPU runtime, each with `workers` that idle meanwhile.
fn hosts(ranks: &[(f64, f64)], workers: usize) -> Hosts {
    let mut hosts = Hosts::default();
    for (number, &(mpi, runtime)) in (0..).zip(ranks) {
        let (mpi, gpu_runtime) = (WINDOW.mul_f64(mpi), WINDOW.mul_f64(runtime));
        let mut threads =
            vec![ThreadTotals { worker: true, serial_idle: mpi, ..Default::default() }; workers];
        threads.push(ThreadTotals { mpi, gpu_runtime, ..Default::default() });
        let lanes = Lanes::fold(WINDOW, &threads);
        if lanes.main.outside_mpi() > Some(hosts.mpi.best_rank) {
            hosts.straggler = Some(rank(number));
        }
        hosts.time = hosts.time.plus(lanes.host);
        hosts.mpi.add(lanes.main);
    }
    hosts
}

/// A job on one node, with a device for each rank, and its kernel, collective and copy shares.
fn job(devices: &[(f64, f64, f64)], hosts: Hosts) -> Evidence {
    let devices = (0..).zip(devices).map(|(number, &(kernel, collective, copy))| DeviceUse {
        is_sampled: false,
        late: None,
        xid: None,
        id: DeviceId::new(format!("GPU-{number}")),
        held: true,
        user: Some(rank(number)),
        shares: Some(Shares { kernel, collective, copy }),
        sampled: None,
        idle_for: Duration::ZERO,
    });
    let reach =
        Coverage { nodes: 1, ranks: 8, total_ranks: Some(8), communicates: true, ..Coverage::default() };
    Evidence { window: WINDOW, reach, hosts, devices: devices.collect(), ..Evidence::default() }
}

fn idle(minutes: &[u32]) -> Evidence {
    let mut evidence = job(&vec![(0.0, 0.0, 0.0); minutes.len()], Hosts::default());
    for (device, &minutes) in evidence.devices.iter_mut().zip(minutes) {
        (device.shares, device.sampled, device.idle_for) = (None, Some(0.0), MINUTE * minutes);
    }
    evidence
}

fn merged(mut one: Evidence, other: &Evidence) -> Evidence {
    one.merge(other.clone());
    one
}

#[test]
fn the_rank_with_a_slow_loader_is_named() {
    let mut devices = [(0.5, 0.45, 0.0); 8];
    devices[5].1 = 0.05;
    let verdict = expect(&job(&devices, Hosts::default()), Kind::Imbalanced, &["rank 5", "5%", "40%"]);
    assert_loss(&verdict, 0.40);
    assert_eq!(verdict.culprits, [rank(5)]);
}

#[test]
fn a_rank_that_lags_is_named_unless_it_waits_for_longer() {
    let sampled = |devices: &[(f64, f64, f64)], late| {
        let mut evidence = job(devices, Hosts::default());
        for (number, device) in evidence.devices.iter_mut().enumerate() {
            let late = (number < 8).then_some(if number == 3 { late } else { 0.0 });
            (device.is_sampled, device.late) = (true, late);
        }
        expect(&evidence, Kind::Imbalanced, &[]).culprits
    };
    let mut devices = [(0.95, 0.0, 0.0); 8];
    devices[3].0 = 0.3;
    assert_eq!(sampled(&devices, 0.65), [rank(3)]);

    let mut devices = [(0.15, 0.75, 0.0); 8];
    devices[0] = (0.9, 0.0, 0.0);
    assert_eq!(sampled(&devices, 0.05), [rank(0)]);

    // The ninth device takes no part in the collectives.
    let mut devices = [(0.55, 0.4, 0.0); 9];
    (devices[3].0, devices[8]) = (0.2, (0.55, 0.0, 0.0));
    assert_eq!(sampled(&devices, 0.35), [rank(3)]);

    // With a communicator of its own, it is still not what the others wait for.
    let mut evidence = job(&devices, Hosts::default());
    evidence.devices.iter_mut().for_each(|device| (device.is_sampled, device.late) = (true, Some(0.0)));
    evidence.devices[3].late = Some(0.35);
    assert_eq!(expect(&evidence, Kind::CommunicationBound, &[]).culprits, []);
}

#[test]
fn even_collectives_are_communication() {
    assert_loss(
        &expect(&job(&[(0.5, 0.45, 0.0); 8], Hosts::default()), Kind::CommunicationBound, &["45%"]),
        0.45,
    );
}

#[test]
fn a_host_that_only_synchronises_is_computing() {
    expect(&job(&[(0.95, 0.0, 0.0)], hosts(&[(0.0, 1.0)], 0)), Kind::Computing, &["95%"]);
    expect(&job(&[(0.7, 0.0, 0.0); 3], Hosts::default()), Kind::Computing, &["70%", "3 devices"]);
}

#[test]
fn workers_that_wait_for_mpi_do_not_hide_it() {
    let hosts = hosts(&[(0.9, 0.0); 4], 63);
    let parallel = Efficiency::of(&Sums { host: hosts.time, ..Sums::default() }).parallel.unwrap();
    assert!((parallel - 0.1).abs() < 0.005, "{parallel}");
    assert_loss(&expect(&job(&[], hosts), Kind::CommunicationBound, &["90%"]), 0.9);
}

#[test]
fn the_hosts_say_why_devices_lack_work() {
    let with = |ranks: &[(f64, f64)], sampled, busy| {
        job(
            &[(0.15, 0.0, 0.0); 2],
            Hosts { sampled: MINUTE * sampled, busy: MINUTE * busy, ..hosts(ranks, 0) },
        )
    };
    assert_loss(&expect(&with(&[(0.0, 0.15); 2], 60, 0), Kind::Underused, &["15%", "slept"]), 0.85);
    expect(&with(&[(0.0, 0.15); 2], 60, 54), Kind::HostBound, &["15%", "90%"]);
    expect(&with(&[(0.0, 0.9); 2], 0, 0), Kind::HostBound, &["GPU runtime"]);
    expect(&with(&[(0.0, 0.15); 2], 0, 0), Kind::Unknown, &["not sampled"]);
    expect(&with(&[(0.8, 0.15); 2], 60, 60), Kind::CommunicationBound, &["80%"]);
    expect(&with(&[(0.85, 0.15), (0.85, 0.15), (0.0, 0.15)], 60, 60), Kind::Imbalanced, &["rank 2"]);
}

#[test]
fn copies_and_uneven_devices_are_losses() {
    let of = |devices: &[_]| job(devices, Hosts::default());
    assert_loss(&expect(&of(&[(0.2, 0.0, 0.6)]), Kind::TransferBound, &["60%"]), 0.6);
    expect(&of(&[(0.3, 0.0, 0.0), (0.9, 0.0, 0.0)]), Kind::Imbalanced, &["rank 1", "busy for 90%"]);
    let one_of_four = of(&[(0.0, 0.0, 0.0), (0.9, 0.0, 0.0), (0.0, 0.0, 0.0), (0.0, 0.0, 0.0)]);
    expect(&one_of_four, Kind::Imbalanced, &["3 of its 4", "GPU-0, GPU-2 and 1 more"]);
}

#[test]
fn without_devices_mpi_and_openmp_decide() {
    expect(&job(&[], hosts(&[(0.0, 0.0), (0.5, 0.0)], 0)), Kind::Computing, &["75%"]);
    let straggling = job(&[], hosts(&[(0.8, 0.0), (0.0, 0.0), (0.7, 0.0)], 0));
    assert_loss(&expect(&straggling, Kind::Imbalanced, &["rank 1"]), 0.5);
    for (worker, kind, word) in [
        (ThreadTotals { serial_idle: WINDOW, ..Default::default() }, Kind::Imbalanced, "outside parallel"),
        (ThreadTotals { barrier: WINDOW, ..Default::default() }, Kind::Imbalanced, "barriers"),
        (ThreadTotals { scheduling: WINDOW, ..Default::default() }, Kind::HostBound, "scheduling"),
    ] {
        let time = Lanes::fold(WINDOW, &[ThreadTotals { worker: true, ..worker }]).host;
        assert_loss(&expect(&job(&[], Hosts { time, ..Hosts::default() }), kind, &[word]), 0.5);
    }
}

/// The hosts, whose processes were on a CPU and in a run queue for these shares of the time.
fn scheduled(hosts: Hosts, running: f64, queued: f64) -> Hosts {
    let cpu = CpuUse { covered: WINDOW, running: WINDOW.mul_f64(running), queued: WINDOW.mul_f64(queued) };
    Hosts { cpu: Some(cpu), ..hosts }
}

#[test]
fn sleep_is_not_computing() {
    let useful = hosts(&[(0.0, 0.0); 2], 0);
    expect(&job(&[], scheduled(useful, 0.95, 0.02)), Kind::Computing, &["100%"]);
    expect(&job(&[], scheduled(useful, 0.02, 0.0)), Kind::Underused, &["slept", "98%"]);
    expect(&job(&[], Hosts { cpu: Some(CpuUse::default()), ..useful }), Kind::Unknown, &["not sampled"]);
}

#[test]
fn waiting_for_a_cpu_is_a_loss() {
    for mpi in [0.0, 0.9] {
        let sharing = job(&[], scheduled(hosts(&[(mpi, 0.0); 2], 0), 0.5, 0.5));
        assert_loss(&expect(&sharing, Kind::CpuStarved, &["50%"]), 0.5);
    }
    expect(&job(&[], scheduled(hosts(&[(0.9, 0.0); 2], 0), 0.75, 0.25)), Kind::CommunicationBound, &[]);
    expect(
        &job(&[(0.2, 0.0, 0.0)], scheduled(hosts(&[(0.0, 0.1)], 0), 0.25, 0.75)),
        Kind::CpuStarved,
        &["75%"],
    );
}

#[test]
fn compiling_is_named() {
    let mut compiling = hosts(&[(0.0, 0.9)], 0);
    compiling.time.gpu_compile = WINDOW.mul_f64(0.8);
    for devices in [&[][..], &[(0.05, 0.0, 0.0)]] {
        expect(&job(devices, compiling), Kind::HostBound, &["80% of the time compiling kernels"]);
    }
    assert_ne!(Verdict::of(&Evidence { hosts: compiling, ..idle(&[10]) }, &THRESHOLDS).kind, Kind::Idle);
}

#[test]
fn merged_nodes_name_the_straggler_of_all() {
    let slow = Hosts { straggler: Some(rank(9)), ..hosts(&[(0.0, 0.0), (0.9, 0.0)], 0) };
    let both = merged(job(&[], hosts(&[(0.9, 0.0); 2], 0)), &job(&[], slow));
    expect(&both, Kind::Imbalanced, &["rank 9"]);
}

#[test]
fn idle_takes_every_device_for_its_whole_time() {
    let verdict = expect(&idle(&[10, 12]), Kind::Idle, &["GPU-0 and GPU-1", "1%", "10 min"]);
    assert_eq!(verdict.idle_devices.len(), 2);
    let verdict = expect(&idle(&[9, 12]), Kind::Unknown, &["not for long enough"]);
    assert_eq!(verdict.idle_devices, [DeviceId::new("GPU-1")]);

    let mut node = idle(&[10]);
    let reach = Coverage { unconfirmed_devices: 3, ..node.reach };
    expect(&Evidence { reach, ..node.clone() }, Kind::Unknown, &["3 more"]);
    node.reach.total_nodes = Some(2);
    expect(&node, Kind::Unknown, &["1 of its 2 nodes"]);
    expect(&merged(node.clone(), &node), Kind::Idle, &[]);
}

#[test]
fn work_on_a_device_that_it_has_left_is_use() {
    let mut evidence = job(&[(0.0, 0.0, 0.0), (0.9, 0.0, 0.0)], Hosts::default());
    (evidence.devices[0].idle_for, evidence.devices[1].held) = (MINUTE * 10, false);
    expect(&evidence, Kind::Imbalanced, &["went unused"]);
    evidence.devices[1].shares = Some(Shares { kernel: 0.001, ..Shares::default() });
    expect(&evidence, Kind::Idle, &["GPU-0"]);
}

#[test]
fn an_idle_device_is_flagged_under_any_verdict() {
    let mut evidence = job(&[(1.0, 0.0, 0.0); 8], Hosts::default());
    (evidence.devices[7].shares, evidence.devices[7].idle_for) = (Some(Shares::default()), MINUTE * 10);
    assert_eq!(expect(&evidence, Kind::Computing, &[]).idle_devices, [DeviceId::new("GPU-7")]);
}

#[test]
fn sampled_use_is_active_and_no_figures_are_unknown() {
    let mut evidence = idle(&[0, 0]);
    evidence.devices[0].sampled = Some(0.8);
    expect(&evidence, Kind::Active, &["2 devices 40% busy"]);
    evidence.devices[0].sampled = None;
    evidence.missing = Some("the utilisation of GPU-0 is unsupported".into());
    expect(&evidence, Kind::Unknown, &["GPU-0 is unsupported"]);
    expect(&Evidence::default(), Kind::Unknown, &["no process"]);
}

proptest! {
    /// There are four losses, and they add up to what kernels leave.
    #[test]
    fn the_largest_loss_is_at_least_a_quarter(weights in prop::collection::vec(prop::array::uniform4(0.01..1.0_f64), 1..9)) {
        let shares = weights.iter().map(|own| {
            let all: f64 = own.iter().sum();
            (own[0] / all, own[1] / all, own[2] / all)
        });
        let shares: Vec<_> = shares.collect();
        let left = 1.0 - shares.iter().map(|own| own.0).sum::<f64>() / shares.len() as f64;
        let verdict = Verdict::of(&job(&shares, Hosts { sampled: MINUTE, ..Hosts::default() }), &THRESHOLDS);
        match verdict.loss {
            Some(loss) => prop_assert!((left / 4.0 - 1e-9..=left + 1e-9).contains(&loss), "{:?}", verdict),
            None => prop_assert!(verdict.kind == Kind::Computing && left < 0.300_001),
        }
    }
}
