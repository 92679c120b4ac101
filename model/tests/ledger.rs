//! Ledgers through time: unions, windows, late intervals and bounds.

use std::time::Duration;

use gputally_model::{
    Busy, DeviceCounts, DeviceIndex, DeviceTime, Efficiency, Interval, Lanes, Ledger, Nanos, ProcessNumber,
    ProcessTime, ThreadTotals, Timeline, Work,
};
use proptest::prelude::*;

const KINDS: [Work; 4] = [Work::Kernel, Work::Collective, Work::Copy, Work::Unknown];

fn at(seconds: u64) -> Nanos {
    Nanos((1000 + seconds) * 1_000_000_000)
}

fn between(start: u64, end: u64) -> Interval {
    Interval { start: at(start), end: at(end) }
}

fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

fn rank(number: u64, until: u64, in_mpi: u64) -> ProcessTime {
    let lanes = Lanes::fold(secs(until), &[ThreadTotals { mpi: secs(in_mpi), ..ThreadTotals::default() }]);
    ProcessTime { number: ProcessNumber(number), span: between(0, until), lanes, rank: true }
}

/// One process on one device.
struct Job {
    ledger: Ledger,
    device: DeviceIndex,
}

impl Job {
    fn new() -> Self {
        let mut ledger = Ledger::default();
        let device = ledger.add_device();
        ledger.count(device, DeviceCounts::default());
        Self { ledger, device }
    }

    fn record(&mut self, work: Work, start: u64, end: u64) {
        self.ledger.record(self.device, work, between(start, end));
    }

    fn update(&mut self, now: u64, complete: u64) -> Timeline {
        self.ledger.expect_from(self.device, at(complete));
        self.ledger.update(at(now), [rank(0, now, 0)]).clone()
    }
}

fn last(timeline: &Timeline, seconds: u64) -> DeviceTime {
    timeline.window(secs(seconds), false).sums.devices[0].time.unwrap()
}

/// Kernel, collective, copy, idle and unknown seconds.
fn shares(time: DeviceTime) -> [u64; 5] {
    [time.busy.kernel, time.busy.collective, time.busy.copy, time.idle(), time.unknown()]
        .map(|time| time.as_secs())
}

proptest! {
    /// Each interval is reported some time after its end, and the watermark is as late as that allows.
    #[test]
    fn every_window_agrees_with_brute_force(
        intervals in prop::collection::vec((0..4_usize, 0..90_u64, 0..15_u64, 0..15_u64), 0..40),
        period in 1..5_usize,
    ) {
        const END: u64 = 120;
        let (mut job, mut waiting, mut timeline) = (Job::new(), intervals.clone(), Timeline::default());
        for now in (0..=END).step_by(period) {
            for (kind, start, length, _) in waiting.extract_if(.., |(_, start, length, delay)| *start + *length + *delay <= now) {
                job.record(KINDS[kind], start, start + length);
            }
            timeline = job.update(now, waiting.iter().map(|interval| interval.1).fold(now, u64::min));
        }
        for from in timeline.points().filter(|&from| from < at(END)) {
            let length = at(END).since(from).as_secs();
            let mut expected = [0; 5];
            for second in END - length..END {
                let covering = intervals.iter().filter(|(_, start, length, _)| (*start..start + length).contains(&second));
                expected[covering.map(|interval| interval.0).min().map_or(3, |kind| [0, 1, 2, 4][kind])] += 1;
            }
            prop_assert_eq!(shares(last(&timeline, length)), expected, "over the last {} s", length);
            prop_assert_eq!(last(&timeline, length).estimated, Duration::ZERO);
        }
    }

    #[test]
    fn no_input_gives_a_share_outside_0_to_1(
        steps in prop::collection::vec((0..4_usize, any::<[u64; 5]>()), 1..20),
    ) {
        let mut job = Job::new();
        for (now, (kind, [start, end, complete, mpi, lost])) in (0..).step_by(7).zip(steps) {
            job.ledger.record(job.device, KINDS[kind], Interval { start: Nanos(start), end: Nanos(end) });
            job.ledger.estimate(job.device, Busy { copy: secs(lost), ..Busy::default() });
            job.ledger.expect_from(job.device, Nanos(complete));
            let timeline = job.ledger.update(at(now), [rank(0, now, mpi)]);
            for sums in [timeline.whole(), timeline.window(secs(10), false).sums] {
                let (time, it) = (sums.devices[0].time.unwrap(), Efficiency::of(&sums));
                prop_assert_eq!(time.busy.total() + time.idle() + time.unknown(), sums.elapsed);
                let figures = [it.parallel, it.mpi_load_balance, it.gpu_parallel, it.gpu_communication];
                prop_assert!(figures.into_iter().flatten().all(|share| (0.0..=1.0).contains(&share)));
            }
        }
    }
}

#[test]
fn a_kernel_in_flight_is_unknown_and_then_credited_to_when_it_ran() {
    let mut job = Job::new();
    let during = (0..=30).map(|now| job.update(now, now.min(10))).last().unwrap();
    assert_eq!(shares(last(&during, 30)), [0, 0, 0, 10, 20]);

    job.record(Work::Kernel, 10, 28);
    let after = job.update(31, 31);
    assert_eq!(shares(last(&after, 31)), [18, 0, 0, 13, 0]);
    assert_eq!(shares(last(&after, 5)), [2, 0, 0, 3, 0]);
    assert_eq!(shares(last(&during, 5)), [0, 0, 0, 0, 5], "a published timeline never changes");
}

#[test]
fn work_of_a_process_found_late_is_exact_within_the_margin_and_estimated_before_it() {
    let mut job = Job::new();
    job.record(Work::Kernel, 0, 4);
    (0..=56).for_each(|now| drop(job.update(now, now)));
    job.record(Work::Kernel, 54, 56);
    (57..60).for_each(|now| drop(job.update(now, now)));
    job.record(Work::Kernel, 53, 55);
    job.record(Work::Kernel, 2, 6);
    let timeline = job.update(60, 60);
    assert_eq!((last(&timeline, 60).busy.kernel, last(&timeline, 60).estimated), (secs(11), secs(4)));
    assert_eq!((last(&timeline, 30).busy.kernel, last(&timeline, 30).estimated), (secs(3), secs(0)));
}

#[test]
fn summed_durations_are_capped_at_the_span() {
    let mut job = Job::new();
    job.ledger.estimate(job.device, Busy { kernel: secs(8), copy: secs(8), ..Busy::default() });
    let time = last(&job.update(10, 10), 10);
    assert_eq!((shares(time), time.estimated), ([8, 0, 2, 0, 0], secs(10)));
}

#[test]
fn a_stuck_watermark_forces_a_fold_that_loses_no_work() {
    const KERNELS: u64 = 400_000;
    let mut job = Job::new();
    for start in (0..KERNELS).map(|index| at(0).0 + index * 10_000) {
        job.ledger.record(
            job.device,
            Work::Kernel,
            Interval { start: Nanos(start), end: Nanos(start + 5000) },
        );
    }
    job.update(4, 0);
    assert!(job.ledger.was_forced(job.device));
    let time = last(&job.update(5, 5), 5);
    assert_eq!(time.busy.kernel, secs(2));
    assert!(time.incomplete > secs(2), "the folded time stays incomplete");
}

#[test]
fn a_device_that_nothing_traces_has_no_time_and_no_counts() {
    let mut job = Job::new();
    job.ledger.add_device();
    let sums = job.update(5, 5).whole();
    assert_eq!((sums.devices[1].time, sums.devices[1].counts), (None, None));
    assert_eq!(Efficiency::of(&sums).gpu_parallel, None);
}

#[test]
fn a_window_has_its_own_best_rank_and_counts_one_that_ended_in_it() {
    let mut ledger = Ledger::default();
    // Rank 0 computes for 20 s and then waits. Rank 1 waits for 20 s, computes for 5 s and ends.
    for now in 0..25 {
        ledger.update(at(now), [rank(0, now, now.saturating_sub(20)), rank(1, now, now.min(20))]);
    }
    ledger.retire(at(25), &rank(1, 25, 20));
    let timeline = ledger.update(at(25), [rank(0, 25, 5)]);
    let (whole, window) =
        (Efficiency::of(&timeline.whole()), Efficiency::of(&timeline.window(secs(5), false).sums));
    assert_eq!((whole.mpi_communication, whole.mpi_parallel), (Some(0.8), Some(0.5)));
    assert_eq!((window.mpi_communication, window.mpi_parallel), (Some(1.0), Some(0.5)));
}

#[test]
fn points_stay_few_and_windows_close() {
    const DAYS: u64 = 2 * 86_400;
    let mut ledger = Ledger::default();
    (0..DAYS).for_each(|now| _ = ledger.update(at(now), [rank(0, now, 0)]));
    let timeline = ledger.update(at(DAYS), [rank(0, DAYS, 0)]);
    assert!(timeline.points().len() < 200, "{}", timeline.points().len());
    for wanted in [1, 10, 300, 3600, 86_400] {
        let sums = timeline.window(secs(wanted), false).sums;
        assert!(sums.elapsed.abs_diff(secs(wanted)) <= secs(wanted) / 16, "{:?} for {wanted}", sums.elapsed);
        assert_eq!(sums.host.useful, sums.elapsed);
    }
}

#[test]
fn a_short_window_is_never_empty() {
    let mut ledger = Ledger::default();
    ledger.update(at(4), [rank(0, 4, 0)]);
    // A process is read a little after the time of the update is.
    let sums = ledger
        .update(at(6).before(Duration::from_micros(100)), [rank(0, 6, 1)])
        .window(secs(1) / 4, false)
        .sums;
    assert_eq!((sums.elapsed, Efficiency::of(&sums).parallel), (secs(2), Some(0.5)));
}

#[test]
fn slices_add_up_to_the_whole_job() {
    let mut job = Job::new();
    job.record(Work::Kernel, 100, 700);
    job.record(Work::Unknown, 800, 900);
    let timeline = (1..=1000).map(|now| job.update(now, now)).last().unwrap();
    let slices: Vec<_> = timeline.slices().collect();
    assert!(slices.len() < 100 && slices[1].length > secs(30) && slices.last().unwrap().length == secs(1));
    assert!(slices.windows(2).all(|pair| pair[0].age - pair[0].length == pair[1].age));
    let total =
        |part: usize| slices.iter().map(|slice| shares(slice.sums.devices[0].time.unwrap())[part]).sum();
    assert_eq!(std::array::from_fn::<u64, 5, _>(total), [600, 0, 0, 300, 100]);
    assert_eq!(slices.iter().map(|slice| slice.sums.host.useful).sum::<Duration>(), secs(1000));
}

#[test]
fn a_running_jobs_window_ends_now_and_an_ended_ones_with_its_span() {
    let mut ledger = Ledger::default();
    (1..10).for_each(|now| _ = ledger.update(at(now), [rank(0, now, 0)]));
    ledger.retire(at(10), &rank(0, 10, 0));
    let timeline = (10..=15).map(|now| ledger.update(at(now), []).clone()).last().unwrap();
    let useful = |length, running| timeline.window(secs(length), running).sums.host.useful;
    assert_eq!([useful(4, true), useful(8, true), useful(4, false)], [0, 3, 4].map(secs));
}

#[test]
fn a_suspension_is_in_no_sum_and_no_window() {
    let second = |count: u64| Nanos(count * 1_000_000_000);
    // The device works in every other second of the job's own time. The job stops for `pause` after 10 s.
    let run = |pause: u64| {
        let (mut ledger, mut timeline) = (Ledger::default(), gputally_model::Timeline::default());
        let device = ledger.add_device();
        ledger.count(device, Default::default());
        for now in 1..=20 + pause {
            let own = now.min(10).max(now.saturating_sub(pause));
            if own % 2 == 1 {
                ledger.record(device, Work::Kernel, Interval { start: second(now - 1), end: second(now) });
            }
            let (span, lanes) =
                (Interval { start: second(0), end: second(now) }, Lanes::fold(secs(own), &[]));
            let process = ProcessTime { number: ProcessNumber(1), span, lanes, rank: true };
            timeline = ledger.update(second(now), [process]).clone();
            if now == 10 {
                ledger.suspend(second(now));
            }
            if now == 10 + pause {
                ledger.end_suspension(second(now));
            }
        }
        timeline
    };
    let (plain, paused) = (run(0), run(100));
    assert_eq!((paused.whole(), paused.suspended()), (plain.whole(), secs(100)));
    let [plain, paused] = [plain, paused].map(|timeline| timeline.window(secs(15), true));
    assert_eq!((paused.sums, paused.age), (plain.sums, plain.age + secs(100)));
}
