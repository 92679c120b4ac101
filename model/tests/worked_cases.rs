//! The efficiencies of jobs small enough to work out by hand. Times are in milliseconds.

use std::time::Duration;

use gputally_model::Work::{Collective, Copy, Kernel};
use gputally_model::{
    DeviceCounts, Efficiency, Interval, Lanes, Ledger, Nanos, ProcessNumber, ProcessTime, Sums, ThreadTotals,
    Work,
};

const SECOND: Interval = Interval { start: at(0), end: at(1000) };

const fn at(millis: u64) -> Nanos {
    Nanos((5000 + millis) * 1_000_000)
}

fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

fn in_mpi(millis: u64) -> ThreadTotals {
    ThreadTotals { mpi: ms(millis), mpi_calls: 1, ..ThreadTotals::default() }
}

/// A job of one second, from each rank's threads and each device's intervals.
fn job(ranks: &[&[ThreadTotals]], devices: &[&[(Work, u64, u64)]]) -> Sums {
    let mut ledger = Ledger::default();
    for intervals in devices {
        let device = ledger.add_device();
        ledger.count(device, DeviceCounts::default());
        for &(work, start, end) in *intervals {
            ledger.record(device, work, Interval { start: at(start), end: at(end) });
        }
    }
    let processes = (0..).zip(ranks).map(|(number, threads)| ProcessTime {
        number: ProcessNumber(number),
        span: SECOND,
        lanes: Lanes::fold(SECOND.length(), threads),
        rank: true,
    });
    ledger.update(SECOND.end, processes).whole()
}

#[track_caller]
fn check<const N: usize>(found: [Option<f64>; N], expected: [f64; N]) {
    let near =
        |(found, expected): (&Option<f64>, f64)| found.is_some_and(|found| (found - expected).abs() < 1e-9);
    assert!(found.iter().zip(expected).all(near), "{found:?} is not {expected:?}");
}

fn mpi(sums: &Sums) -> [Option<f64>; 3] {
    let figures = Efficiency::of(sums);
    [figures.mpi_parallel, figures.mpi_load_balance, figures.mpi_communication]
}

fn gpu(devices: &[&[(Work, u64, u64)]]) -> [Option<f64>; 4] {
    let figures = Efficiency::of(&job(&[&[]], devices));
    [figures.gpu_parallel, figures.gpu_load_balance, figures.gpu_communication, figures.gpu_orchestration]
}

#[test]
fn two_ranks_compute_unequally_before_a_barrier() {
    let sums = job(&[&[in_mpi(0)], &[in_mpi(500)]], &[]);
    check(mpi(&sums), [0.75, 0.75, 1.0]);
    let figures = Efficiency::of(&sums);
    check([figures.parallel], [0.75]);
    assert_eq!([figures.openmp_parallel, figures.device_offload, figures.gpu_parallel], [None; 3]);
}

#[test]
fn the_same_on_a_pthread_of_each_rank() {
    let joining = ThreadTotals::default();
    let sums = job(&[&[joining, in_mpi(0)], &[joining, in_mpi(500)]], &[]);
    check(mpi(&sums), [0.75, 0.75, 1.0]);
    assert_eq!(sums.host.useful, ms(1500));
}

#[test]
fn overlapping_kernels_and_a_copy() {
    check(gpu(&[&[(Kernel, 0, 400), (Kernel, 200, 600), (Copy, 500, 800)]]), [0.6, 1.0, 0.75, 0.8]);
}

#[test]
fn two_ranks_with_a_device_each() {
    let devices: [&[_]; 2] = [&[(Kernel, 0, 800), (Copy, 800, 900)], &[(Kernel, 0, 400), (Copy, 400, 500)]];
    check(gpu(&devices), [0.6, 0.75, 8.0 / 9.0, 0.9]);
}

#[test]
fn two_ranks_take_turns_on_one_device() {
    check(gpu(&[&[(Kernel, 500, 1000), (Kernel, 0, 500)]]), [1.0; 4]);
}

#[test]
fn one_rank_with_two_devices() {
    check(gpu(&[&[(Kernel, 0, 800)], &[(Kernel, 100, 900)]]), [0.8, 1.0, 1.0, 0.8]);
}

#[test]
fn two_devices_allocated_and_one_used() {
    check(gpu(&[&[(Kernel, 0, 800)], &[]]), [0.4, 0.5, 1.0, 0.8]);
}

#[test]
fn a_collective_counts_where_no_kernel_runs_and_hides_a_copy() {
    let sums = job(&[&[]], &[&[(Kernel, 0, 300), (Collective, 200, 600), (Copy, 500, 700)]]);
    let time = sums.devices[0].time.unwrap();
    assert_eq!(
        [time.busy.kernel, time.busy.collective, time.busy.copy, time.idle()],
        [300, 300, 100, 300].map(ms)
    );
}

#[test]
fn allocation_use_is_against_the_time_held() {
    let sums = Sums { held: Some(ms(48_000)), ..job(&[&[]], &[&[(Kernel, 0, 1000)]]) };
    check([Efficiency::of(&sums).gpu_allocation_use], [1.0 / 48.0]);
}

#[test]
fn plain_threads_fold_by_their_largest_totals() {
    let on_gpu = ThreadTotals { gpu_runtime: ms(700), gpu_runtime_calls: 5, ..ThreadTotals::default() };
    let host = job(&[&[in_mpi(400), in_mpi(300), on_gpu]], &[]).host;
    assert_eq!([host.mpi, host.gpu_runtime, host.useful], [400, 600, 0].map(ms));
    assert_eq!((host.mpi_calls, host.gpu_runtime_calls), (2, 5));
}

#[test]
fn workers_that_wait_for_mpi_are_no_loss_of_openmp() {
    let mut threads =
        vec![ThreadTotals { worker: true, serial_idle: ms(900), ..ThreadTotals::default() }; 64];
    threads[0] = in_mpi(900);
    let figures = Efficiency::of(&job(&[&threads], &[]));
    check([figures.parallel, figures.openmp_parallel, figures.mpi_parallel], [0.1, 1.0, 0.1]);
}

#[test]
fn nor_are_workers_that_wait_for_it_at_a_barrier() {
    let mut threads = vec![ThreadTotals { worker: true, barrier: ms(500), ..ThreadTotals::default() }; 4];
    threads[0] = in_mpi(500);
    let it = Efficiency::of(&job(&[&threads], &[]));
    check([it.parallel, it.outside_mpi, it.mpi_parallel, it.openmp_parallel], [0.5, 0.5, 0.5, 1.0]);
}

#[test]
fn workers_that_work_during_mpi_calls_are_not_lost_to_them() {
    let mut threads = vec![ThreadTotals { worker: true, ..ThreadTotals::default() }; 4];
    threads[0] = in_mpi(1000);
    let it = Efficiency::of(&job(&[&threads], &[]));
    check([it.parallel, it.outside_mpi, it.mpi_parallel, it.openmp_parallel], [0.75, 0.75, 0.0, 1.0]);
}

#[test]
fn the_openmp_factors_and_offload() {
    let main = ThreadTotals { gpu_runtime: ms(200), ..in_mpi(100) };
    let worker = ThreadTotals {
        worker: true,
        serial_idle: ms(400),
        barrier: ms(200),
        scheduling: ms(100),
        ..ThreadTotals::default()
    };
    let it = Efficiency::of(&job(&[&[main, worker]], &[]));
    check(
        [it.openmp_serialization, it.openmp_load_balance, it.openmp_scheduling],
        [1.2 / 1.5, 1.5 / 1.7, 1.7 / 1.8],
    );
    check(
        [it.parallel, it.mpi_parallel, it.openmp_parallel, it.device_offload],
        [0.5, 0.9, 1.2 / 1.8, 1.0 / 1.2],
    );
}

#[test]
fn nodes_merge_by_adding() {
    let mut sums = job(&[&[in_mpi(0)], &[in_mpi(400)]], &[&[(Kernel, 0, 800)]]);
    sums.merge(&job(&[&[in_mpi(500)], &[in_mpi(700)]], &[&[(Kernel, 0, 400)]]));
    check(mpi(&sums), [0.6, 0.6, 1.0]);
    let it = Efficiency::of(&sums);
    check(
        [it.mpi_balance_between_nodes, it.mpi_balance_within_nodes, it.gpu_load_balance],
        [0.75, 0.8, 0.75],
    );
}

#[test]
fn work_outside_the_ranks_span_widens_the_job() {
    let sums = job(&[&[]], &[&[(Kernel, 0, 2000)]]);
    assert_eq!((sums.elapsed, sums.devices[0].time.unwrap().busy.kernel), (ms(2000), ms(2000)));
    check([Efficiency::of(&sums).gpu_parallel], [1.0]);
}

#[test]
fn unknown_time_is_left_out_and_too_much_of_it_voids_the_figures() {
    let with_unknown_from = |start| [(Kernel, 0, 300), (Kernel, 900, 950), (Work::Unknown, start, 1000)];
    check(gpu(&[&with_unknown_from(600)]), [0.5, 1.0, 1.0, 0.5]);
    assert_eq!(gpu(&[&with_unknown_from(400)]), [None; 4]);
    let time = job(&[&[]], &[&with_unknown_from(400)]).devices[0].time.unwrap();
    assert_eq!([time.busy.kernel, time.idle(), time.unknown()], [350, 100, 550].map(ms));
}
