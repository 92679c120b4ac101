//! Regions over several processes: host sums, device unions, uncertain time and bounds.

use std::time::Duration;

use gputally_model::{
    Busy, DeviceCounts, DeviceIndex, DeviceProgress, Efficiency, Interval, Lanes, Nanos, PendingRegionWork,
    ProcessName, RegionLedger, RegionSums, RegionTime, ThreadTotals, UnreportedWork, Work,
};

const FIRST: DeviceIndex = DeviceIndex(0);
const SECOND: DeviceIndex = DeviceIndex(3);

const PROCESS: ProcessName = ProcessName { rank: None, pid: 1 };

fn at(seconds: u64) -> Nanos {
    Nanos((1000 + seconds) * 1_000_000_000)
}

fn between(start: u64, end: u64) -> Interval {
    Interval { start: at(start), end: at(end) }
}

fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

fn inside(elapsed: u64, in_mpi: u64) -> RegionTime {
    let lanes = Lanes::fold(secs(elapsed), &[ThreadTotals { mpi: secs(in_mpi), ..ThreadTotals::default() }]);
    RegionTime { entries: 2, open: true, lanes, rank: true }
}

fn with_kernels(elapsed: u64, kernels: &[(DeviceIndex, u64, u64)]) -> RegionLedger {
    let mut region = RegionLedger::default();
    region.retire(PROCESS, &inside(elapsed, 0), false);
    for &(device, start, end) in kernels {
        region.count(device, Some(DeviceCounts::default()));
        region.record(device, Work::Kernel, between(start, end));
    }
    region
}

fn update(region: &mut RegionLedger, now: u64) -> RegionSums {
    region.update(at(now), secs(now), RegionLedger::room([&*region]))
}

/// Kernel, idle and unknown seconds of the first device.
fn shares(region: &RegionSums) -> [u64; 3] {
    let time = region.sums.devices[0].time.unwrap();
    [time.busy.kernel, time.idle(), time.unknown()].map(|time| time.as_secs())
}

#[test]
fn ranks_count_over_their_own_time_inside() {
    let mut region = RegionLedger::default();
    region.retire(PROCESS, &inside(6, 0), false);
    region.add_running(PROCESS, &inside(4, 4));
    let both = update(&mut region, 100);
    assert_eq!((both.entries, both.open, both.ranks, both.sums.elapsed), (4, true, 2, secs(6)));
    let figures = Efficiency::of(&both.sums);
    assert_eq!((figures.mpi_communication, figures.mpi_load_balance), (Some(1.0), Some(0.6)));

    region.retire(PROCESS, &inside(4, 4), false);
    assert_eq!(update(&mut region, 101), RegionSums { open: false, ..both });
}

#[test]
fn summed_workers_give_the_lanes_of_separate_ones() {
    let main = ThreadTotals { mpi: secs(2), ..ThreadTotals::default() };
    let worker = |idle, barrier| ThreadTotals {
        worker: true,
        serial_idle: secs(idle),
        barrier: secs(barrier),
        ..ThreadTotals::default()
    };
    let mut summed = Lanes::fold(secs(10), &[main]);
    summed.add_workers(2, secs(20), &worker(7, 3));
    assert_eq!(summed, Lanes::fold(secs(10), &[main, worker(3, 1), worker(4, 2)]));

    let mut late = Lanes::fold(secs(10), &[main]);
    late.add_workers(2, secs(14), &worker(1, 3));
    assert_eq!(late, summed);
}

#[test]
fn overlapping_work_counts_once_and_gaps_between_entries_not_at_all() {
    let mut region = with_kernels(10, &[(FIRST, 0, 3), (FIRST, 2, 4), (FIRST, 50, 52)]);
    for now in [60, 80, 100] {
        assert_eq!(shares(&update(&mut region, now)), [6, 4, 0]);
    }
}

#[test]
fn work_that_outlasts_the_region_keeps_its_balance() {
    let region = update(&mut with_kernels(1, &[(FIRST, 0, 8), (SECOND, 0, 4)]), 10);
    assert_eq!((region.sums.elapsed, &region.devices[..]), (secs(1), &[FIRST, SECOND][..]));
    let figures = Efficiency::of(&region.sums);
    assert_eq!([figures.gpu_orchestration, figures.gpu_load_balance], [Some(1.0), Some(0.75)]);
}

#[test]
fn pending_work_is_unknown_until_it_comes_and_lost_work_for_good() {
    let mut region = with_kernels(10, &[(FIRST, 0, 2)]);
    let work = UnreportedWork { during: between(20, 90), uncertain: secs(6) };
    region.expect(FIRST, work);
    let waiting = update(&mut region, 90);
    assert_eq!((shares(&waiting), Efficiency::of(&waiting.sums).gpu_parallel), ([2, 2, 6], None));
    assert_eq!(shares(&update(&mut region, 91)), [2, 8, 0]);
    region.lose(FIRST, work);
    for now in [92, 200] {
        assert_eq!(shares(&update(&mut region, now)), [2, 2, 6]);
    }
}

#[test]
fn an_untraced_device_has_no_times_and_an_estimate_stays_within_the_job() {
    let mut region = with_kernels(1, &[(FIRST, 0, 1)]);
    region.count(SECOND, None);
    region.estimate(FIRST, Busy { kernel: Duration::MAX, ..Busy::default() });
    let region = update(&mut region, 10);
    assert_eq!((shares(&region), region.sums.devices[1].time), ([10, 0, 0], None));
}

#[test]
fn regions_share_one_bound_on_intervals_and_lose_no_time_to_it() {
    let mut regions: Vec<_> = (0..8).map(|_| with_kernels(1, &[(FIRST, 0, 0)])).collect();
    let plenty = RegionLedger::room(&regions);
    for region in &mut regions {
        (0..50_000).for_each(|index| region.record(FIRST, Work::Kernel, between(2 * index, 2 * index + 1)));
        region.expect(FIRST, UnreportedWork { during: between(0, 100_000), uncertain: secs(1) });
    }
    let limit = RegionLedger::room(&regions);
    assert!(limit < 50_000);
    for region in &mut regions {
        assert_eq!(shares(&region.update(at(100_000), secs(100_000), limit))[0], 50_000);
    }
    assert_eq!(RegionLedger::room(&regions), plenty);
}

#[test]
fn only_the_time_since_the_complete_point_is_uncertain() {
    let mut pending = PendingRegionWork::default();
    let mut uncertain = |inside, last_inside, complete, now| {
        let progress = DeviceProgress { complete: at(complete), commands: None };
        pending.update(secs(inside), at(last_inside), progress, at(now)).map(|work| work.uncertain.as_secs())
    };
    assert_eq!(uncertain(1, 10, 0, 10), Some(1));
    assert_eq!(uncertain(2, 20, 10, 20), Some(1));
    assert_eq!(uncertain(12, 30, 27, 30), Some(3));
    assert_eq!(uncertain(12, 30, 30, 40), None);
}

#[test]
fn a_closed_region_waits_for_its_own_commands_only() {
    let mut pending = PendingRegionWork::default();
    let mut update = |complete, submitted, ended, now| {
        pending.update(
            secs(1),
            at(1),
            DeviceProgress { complete: at(complete), commands: Some((submitted, ended)) },
            at(now),
        )
    };
    assert!(update(0, 5, 0, 2).is_some());
    assert_eq!(update(6, 9, 4, 8), Some(UnreportedWork { during: between(6, 8), uncertain: secs(2) }));
    assert_eq!(update(7, 9, 5, 20), None);
}

#[test]
fn lost_time_counts_once() {
    let mut pending = PendingRegionWork::default();
    let lost = [between(0, 4), between(0, 5), between(8, 9)]
        .map(|during| pending.mark_lost(UnreportedWork { during, uncertain: during.length() }).uncertain);
    assert_eq!(lost, [4, 5, 6].map(secs));
}
