//! What a process does, going by its threads' samples.

use std::time::Duration;

use gputally_abi::codes::State;
use gputally_model::process_facts::Blocked::{self, Child, Lock, Socket, Timer};
use gputally_model::process_facts::{ProcessChange, ThreadChange, ThreadState};
use gputally_model::verdict::watch::{
    Interval, MpiFacts, ProcessWatch, SlotSample, ThreadCalls, WorkThresholds,
};
use gputally_model::verdict::{Activity, ProcessState};

const SPAN: Duration = Duration::from_secs(2);
const COMPUTING: ProcessState = ProcessState::Working(Activity::Computing);
const LIBRARY: u32 = 9;
/// A thread whose stack has none of the user's code.
const FOREIGN: u32 = 8;

type Thread = (ThreadChange, Option<ThreadCalls>);

/// Thread 1 is the process's first, and those from 100 on are a child's.
fn thread(id: u32, state: ThreadState, cpu_share: f64, sleeps: u64) -> Thread {
    let (inner_id, is_essential) = ((id < 100).then_some(id), id % 100 == 1);
    (
        ThreadChange {
            all_sleeps: 0,
            reads: 0,
            writes: 0,
            id,
            inner_id,
            is_essential,
            name: "t".into(),
            cpu: SPAN.mul_f64(cpu_share),
            sleeps,
            state,
        },
        None,
    )
}

fn asleep(id: u32, on: Blocked, sleeps: u64) -> Thread {
    thread(id, ThreadState::Blocked(on), 0.0, sleeps)
}

fn logging(id: u32) -> Thread {
    (ThreadChange { writes: 3, ..asleep(id, Timer, 3).0 }, None)
}

fn spinning(id: u32) -> Thread {
    thread(id, ThreadState::Runnable, 1.0, 0)
}

fn inside((change, _): Thread, state: State) -> Thread {
    let slot = SlotSample { thread: change.id, open: Some((state, 5)), ..SlotSample::default() };
    (change, Some(ThreadCalls { before: slot, after: slot, ..ThreadCalls::default() }))
}

fn polling((change, _): Thread, polls: u64, share_inside: f64) -> Thread {
    let before = SlotSample { thread: change.id, ..SlotSample::default() };
    let after = SlotSample { mpi_calls: polls, time_in_calls: SPAN.mul_f64(share_inside), ..before };
    (change, Some(ThreadCalls { before, after, ..ThreadCalls::default() }))
}

fn next(watch: &mut ProcessWatch, threads: &[Thread], is_exclusive: bool, data_bytes: u64) -> ProcessState {
    let (changes, calls): (Vec<_>, Vec<_>) = threads.iter().cloned().unzip();
    let interval = Interval {
        progress_threads: &[],
        foreign_threads: &[FOREIGN],
        passive_threads: &[2],
        uses_nccl: false,
        change: &ProcessChange { elapsed: SPAN, threads: changes, ended_cpu: Duration::ZERO, data_bytes },
        calls: &Vec::from_iter(calls.into_iter().flatten()),
        mpi: MpiFacts { is_exclusive, library_threads: &[LIBRARY] },
        has_work_in_flight: false,
    };
    watch.judge(&interval, WorkThresholds { active_cpu: 0.05, horizon: 5 * SPAN })
}

fn state(threads: &[Thread]) -> ProcessState {
    next(&mut ProcessWatch::default(), threads, false, 0)
}

#[test]
fn other_threads_matter_only_if_they_may_call_mpi() {
    let blocked = inside(spinning(1), State::Mpi);
    let beside = |other| state(&[blocked.clone(), other]);
    assert_eq!(
        next(&mut ProcessWatch::default(), &[blocked.clone(), spinning(2)], true, 0),
        ProcessState::InMpi
    );
    assert_eq!(beside(spinning(2)), COMPUTING);
    assert_eq!(beside(spinning(LIBRARY)), ProcessState::InMpi);
    assert_eq!(beside(inside(spinning(2), State::OpenMpBarrier)), ProcessState::InMpi);
    assert_eq!(beside(logging(2)), ProcessState::InMpi);
    assert_eq!(beside(logging(3)), ProcessState::Blocked(Timer), "a logger whose code may send");
    assert_eq!(beside(asleep(2, Timer, 3)), ProcessState::Blocked(Timer), "a poller that may send");
    assert_eq!(beside(asleep(FOREIGN, Timer, 3)), ProcessState::InMpi, "a library's monitor");
    assert_eq!(beside(asleep(2, Socket, 0)), ProcessState::Blocked(Socket), "a reader that may send");
    assert_eq!(beside(asleep(2, Timer, 0)), ProcessState::Blocked(Timer), "a sleeper that has yet to wake");
    assert_eq!(
        state(&[asleep(1, Socket, 0), inside(spinning(2), State::Mpi)]),
        ProcessState::Blocked(Socket)
    );
}

#[test]
fn polling_is_told_from_computing_between_polls() {
    assert_eq!(state(&[polling(spinning(1), 20_000_000, 0.3)]), ProcessState::InMpi);
    assert_eq!(state(&[polling(spinning(1), 20_000, 0.999)]), ProcessState::InMpi, "slow polls");
    assert_eq!(state(&[polling(spinning(1), 1_000_000, 0.05)]), COMPUTING, "2 µs between polls");
    let dozing = polling(thread(1, ThreadState::Blocked(Timer), 0.1, 12_000), 12_000, 0.01);
    assert_eq!(state(std::slice::from_ref(&dozing)), ProcessState::InMpi);
    assert_eq!(state(&[polling(asleep(1, Socket, 20), 20, 0.0)]), ProcessState::Blocked(Socket));
}

#[test]
fn a_process_is_still_only_if_nothing_outside_can_wake_it() {
    let still = |on, has_timers| ProcessState::Still { on, has_timers };
    assert_eq!(state(&[asleep(1, Lock, 0), asleep(LIBRARY, Socket, 0)]), still(Lock, false));
    assert_eq!(state(&[asleep(1, Blocked::Mutex, 0), logging(2)]), still(Blocked::Mutex, true));
    assert_eq!(state(&[asleep(1, Lock, 0), logging(2)]), ProcessState::Blocked(Lock), "a future");
    assert_eq!(state(&[asleep(1, Lock, 0), asleep(2, Socket, 0)]), ProcessState::Blocked(Socket));
    assert_eq!(state(&[asleep(1, Child, 0), asleep(101, Lock, 0)]), still(Child, false));
    assert_eq!(state(&[asleep(1, Child, 0), asleep(101, Timer, 9)]), ProcessState::Blocked(Timer));
    assert_eq!(
        state(&[1, 2].map(|id| inside(spinning(id), State::OpenMpLock))),
        still(Blocked::Mutex, false)
    );
}

#[test]
fn work_counts_however_it_shows_but_for_short_bursts() {
    assert_eq!(state(&[thread(1, ThreadState::Runnable, 0.001, 0)]), COMPUTING, "on a crowded node");
    let mut watch = ProcessWatch::default();
    assert_eq!(
        next(&mut watch, &[asleep(1, Timer, 20)], false, 1 << 20),
        ProcessState::Working(Activity::Io)
    );
    let in_mpi = [inside(spinning(1), State::Mpi)];
    assert_eq!(next(&mut watch, &in_mpi, false, 1 << 20), ProcessState::InMpi, "a neighbour's traffic");

    let mut watch = ProcessWatch::default();
    let mut with = |share| {
        next(&mut watch, &[asleep(1, Lock, 0), thread(2, ThreadState::Blocked(Timer), share, 1)], false, 0)
    };
    let states = [0.0, 0.0, 0.1, 0.5].map(|share| with(share) == COMPUTING);
    assert_eq!(states, [false, false, false, true]);
}

#[test]
fn a_thread_that_has_just_woken_gets_a_moment_before_it_is_stuck() {
    let in_mpi = inside(spinning(1), State::Mpi);
    for (later, stuck) in [(asleep(1, Lock, 1), state(&[asleep(1, Lock, 0)])), (in_mpi, ProcessState::InMpi)]
    {
        let mut watch = ProcessWatch::default();
        let states = [asleep(1, Timer, 0), later.clone(), later].map(|thread| {
            let state = next(&mut watch, &[thread], false, 0);
            watch.note(state.clone(), SPAN);
            state
        });
        assert_eq!(states, [ProcessState::Blocked(Timer), ProcessState::Blocked(Timer), stuck]);
    }
}

#[test]
fn a_logger_is_ignored_only_while_it_logs_at_each_wake_and_keeps_its_rhythm() {
    let ignored = |steps: &str| {
        let mut watch = ProcessWatch::default();
        let each = steps.chars().map(|step| {
            let other = match step {
                'L' => logging(2),
                'r' => (ThreadChange { reads: 1, ..logging(2).0 }, None),
                'w' => asleep(2, Timer, 3),
                _ => asleep(2, Timer, 0),
            };
            let state = next(&mut watch, &[inside(spinning(1), State::Mpi), other], false, 0);
            if state == ProcessState::InMpi { 'y' } else { 'n' }
        });
        each.collect::<String>()
    };
    assert_eq!(ignored("Lwww"), "yynn", "one line, and then it polls");
    assert_eq!(ignored("rrrr"), "nnnn", "it says what it has read");
    assert_eq!(ignored("LL...."), "yyyynn", "a last line before a long sleep");
    assert_eq!(ignored("L....L....L"), "yyynnyyyyyy", "a slow logger");
}

#[test]
fn a_burst_of_a_heartbeat_is_no_moving_data() {
    let mut watch = ProcessWatch::default();
    let moves = [0, 0, 0, 0, 20_000, 1 << 20].map(|bytes| {
        next(&mut watch, &[asleep(1, Lock, 0)], false, bytes);
        watch.moves_data()
    });
    assert_eq!(moves, [false, false, false, false, false, true]);
}
