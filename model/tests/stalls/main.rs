//! The verdicts on jobs that make no progress, on evidence written out by hand.

mod nccl;
mod node_parts;
mod torch;

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use gputally_model::ProcessName;
use gputally_model::mpi_state::OperationKind::{self, Collective, Receive, Send, SynchronousSend};
use gputally_model::mpi_state::{Awaited, Channel, Communicator, MpiState, Operation, RankRun, prune};
use gputally_model::nccl_state::NcclCommunicator;
use gputally_model::process_facts::{Blocked, ExitStatus, Place};
use gputally_model::verdict::DiagnosisKind::{
    self, BlockerAtWork, BlockerStill, BlockerWaits, CollectiveMismatch, Deadlock, Incomplete, Matched,
    PeerGone,
};
use gputally_model::verdict::Kind::{self, Failed, Stalled, Unknown, Waiting};
use gputally_model::verdict::{
    Activity, Coverage, DeathCause, Evidence, FirstDeath, Presence, ProcessEvidence, ProcessState,
    StallEvidence, ThreadWait, Thresholds, Verdict,
};

const LONG: Duration = Duration::from_secs(300);
const THRESHOLDS: Thresholds =
    Thresholds { stall_after: LONG, idle_after: Duration::MAX, idle_below: 0.01, computing_from: 0.7 };
const COMPUTING: ProcessState = ProcessState::Working(Activity::Computing);
const ON_TIMER: ProcessState = ProcessState::Blocked(Blocked::Timer);
const STILL: ProcessState = ProcessState::Still { on: Blocked::Lock, has_timers: false };

/// A rank's part in a job. It counts what it posts, as the shim does.
#[derive(Clone)]
struct Rank {
    state: ProcessState,
    waits: Vec<ThreadWait>,
    mpi: MpiState,
    nccl: Vec<NcclCommunicator>,
    /// The setting of the rank's node.
    spin_is_hang: bool,
}

fn rank() -> Rank {
    let world = Communicator { name: "MPI_COMM_WORLD".into(), counted: true, ..Communicator::default() };
    Rank {
        state: ON_TIMER,
        waits: Vec::new(),
        mpi: MpiState { communicators: vec![world], ..MpiState::default() },
        nccl: Vec::new(),
        spin_is_hang: false,
    }
}

impl Rank {
    fn post(mut self, kind: OperationKind, call: &str, peer: Option<u32>, tag: u32) -> Self {
        let (world, channels) = (&mut self.mpi.communicators[0], &mut self.mpi.channels);
        let number = if kind == Collective {
            world.entered += 1;
            Some(world.entered)
        } else {
            world.wildcards |= peer.is_none();
            peer.map(|peer| {
                let found =
                    channels.iter().position(|it| (it.peer, it.tag) == (peer, tag)).unwrap_or_else(|| {
                        channels.push(Channel { peer, tag, ..Channel::default() });
                        channels.len() - 1
                    });
                let Channel { sent, received, .. } = &mut channels[found];
                let count = if kind == Receive { received } else { sent };
                *count += 1;
                *count
            })
        };
        let tag = (kind != Collective).then_some(tag);
        let operation = Operation { kind, call: call.into(), communicator: 0, peer, tag, number };
        world.recent.extend((kind == Collective).then(|| operation.clone()));
        self.mpi.operations.push(operation);
        self
    }

    /// The latest operation has completed.
    fn done(mut self) -> Self {
        self.mpi.operations.pop();
        self
    }

    /// Waits for the latest `count` operations.
    fn wait(mut self, call: &str, count: u32, needs_all: bool) -> Self {
        let all = u32::try_from(self.mpi.operations.len()).unwrap();
        let awaited = Awaited { operations: (all - count..all).collect(), needs_all };
        self.waits.push(ThreadWait { call: call.into(), awaited, ..ThreadWait::default() });
        self.is(ProcessState::InMpi)
    }

    fn is(self, state: ProcessState) -> Self {
        Self { state, ..self }
    }

    fn irecv(self, peer: u32, tag: u32) -> Self {
        self.post(Receive, "MPI_Irecv", Some(peer), tag)
    }

    fn isend(self, peer: u32, tag: u32) -> Self {
        self.post(Send, "MPI_Isend", Some(peer), tag)
    }

    fn recv(self, peer: impl Into<Option<u32>>, tag: u32) -> Self {
        self.post(Receive, "MPI_Recv", peer.into(), tag).wait("MPI_Recv", 1, true)
    }

    fn collective(self, call: &str, root: Option<u32>) -> Self {
        self.post(Collective, call, root, 0).wait(call, 1, true)
    }

    fn barrier(self) -> Self {
        self.collective("MPI_Barrier", None)
    }
}

/// The evidence of the node that has the ranks `here`, after `quiet_for` without progress.
fn node(ranks: &[Rank], here: std::ops::Range<u32>, quiet_for: Duration) -> Evidence {
    let size = u32::try_from(ranks.len()).unwrap();
    let mut own: Vec<_> = here.clone().map(|number| ranks[number as usize].clone()).collect();
    for (number, rank) in here.clone().zip(&mut own) {
        (rank.mpi.rank, rank.mpi.size) = (number, size);
        for world in &mut rank.mpi.communicators {
            world.members = vec![RankRun { first: 0, count: size, stride: 1 }];
        }
    }
    prune(&mut own.iter_mut().map(|rank| &mut rank.mpi).collect::<Vec<_>>());
    let spin_is_hang = own.iter().any(|rank| rank.spin_is_hang);
    let processes = own.into_iter().map(|Rank { state, waits, mpi, nccl, .. }| {
        let blank = ProcessEvidence::new(ProcessName { rank: Some(mpi.rank), pid: 1000 + mpi.rank }, state);
        ProcessEvidence {
            state_for: quiet_for,
            rested_for: quiet_for,
            waits,
            mpi: Some(Arc::new(mpi)),
            nccl,
            ..blank
        }
    });
    let mut processes: Vec<_> = processes.collect();
    nccl::place(&mut processes, size);
    Evidence {
        time: Some(SystemTime::UNIX_EPOCH + 10 * LONG),
        reach: Coverage {
            nodes: 1,
            ranks: here.end - here.start,
            total_ranks: Some(size),
            ..Coverage::default()
        },
        pause: StallEvidence { spin_is_hang, ..StallEvidence::of(quiet_for, &processes, None) },
        processes,
        ..Evidence::default()
    }
}

fn job(ranks: &[Rank]) -> Evidence {
    node(ranks, 0..ranks.len().try_into().unwrap(), LONG)
}

fn merged(nodes: impl IntoIterator<Item = Evidence>) -> Evidence {
    let all = nodes.into_iter().reduce(|mut all, next| {
        all.merge(next);
        all
    });
    all.unwrap()
}

#[track_caller]
fn check(evidence: &Evidence, kind: Kind, diagnosis: DiagnosisKind, culprits: &[u32]) -> Verdict {
    let verdict = Verdict::of(evidence, &THRESHOLDS);
    let given = verdict.diagnosis.as_ref().map(|it| (it.kind, &it.culprit_ranks[..]));
    assert_eq!((verdict.kind, given), (kind, Some((diagnosis, culprits))), "{}", verdict.reason);
    verdict
}

/// Checks the job on one node, and with each rank on a node of its own.
#[track_caller]
fn expect(ranks: &[Rank], kind: Kind, diagnosis: DiagnosisKind, culprits: &[u32]) -> String {
    let nodes = (0..ranks.len().try_into().unwrap()).map(|rank| node(ranks, rank..rank + 1, LONG));
    let (whole, of_nodes) =
        (check(&job(ranks), kind, diagnosis, culprits), check(&merged(nodes), kind, diagnosis, culprits));
    assert_eq!(whole, of_nodes);
    whole.reason
}

#[test]
fn the_odd_rank_of_a_deadlock_is_named_with_its_line() {
    let mut odd = rank().recv(1, 6);
    odd.waits[0].place = Some(Place { file: "/src/halo.c".into(), line: Some(41), ..Place::default() });
    let reason =
        expect(&[rank().barrier(), rank().barrier(), odd, rank().barrier()], Stalled, Deadlock, &[2]);
    let groups = "ranks 0-1,3 wait in MPI_Barrier #1 on MPI_COMM_WORLD; rank 2 waits in MPI_Recv from rank 1, tag 6 (halo.c:41)";
    assert!(reason.contains(groups), "{reason}");
}

#[test]
fn without_a_largest_group_all_are_at_fault() {
    expect(&[rank().recv(1, 0), rank().recv(0, 0)], Stalled, Deadlock, &[0, 1]);
    expect(&[rank().recv(1, 0), rank().barrier()], Stalled, Deadlock, &[0, 1]);
    expect(&[rank().recv(None, 0)], Stalled, Deadlock, &[0]);
}

#[test]
fn different_collectives_at_one_number_never_match() {
    let sum = || rank().collective("MPI_Allreduce", None);
    expect(&[sum(), rank().barrier(), sum()], Stalled, CollectiveMismatch, &[1]);
    let bcast = |root| rank().collective("MPI_Bcast", Some(root));
    expect(&[bcast(2), bcast(2), bcast(0)], Stalled, CollectiveMismatch, &[2]);
    let has_left = rank().post(Collective, "MPI_Bcast", Some(2), 0).done().barrier();
    expect(&[sum(), sum(), has_left], Stalled, CollectiveMismatch, &[2]);
}

#[test]
fn a_peer_that_is_gone_sends_nothing() {
    let dead = rank().is(ProcessState::Ended(Some(ExitStatus::Signal(9))));
    assert!(expect(&[rank().recv(1, 0), dead.clone()], Stalled, PeerGone, &[1]).contains("SIGKILL"));
    let mut left = rank().wait("MPI_Finalize", 0, true);
    left.mpi.finalized = true;
    expect(&[rank().barrier(), left.clone(), rank().barrier()], Stalled, PeerGone, &[1]);
    expect(&[left.clone(), rank().is(COMPUTING)], Waiting, BlockerAtWork, &[1]);
    left.mpi.communicators.clear();
    check(&job(&[rank().recv(1, 0), left]), Stalled, PeerGone, &[0, 1]);
    expect(&[rank().recv(None, 0), dead, rank()], Waiting, BlockerWaits, &[2]);
}

#[test]
fn a_blocker_decides_by_what_it_does() {
    let behind = |state| [rank().recv(1, 0), rank().recv(2, 0), rank().is(state)];
    assert!(
        expect(&behind(COMPUTING), Waiting, BlockerAtWork, &[2]).contains("rank 2 has computed for 5 min")
    );
    assert!(
        expect(&behind(ProcessState::Blocked(Blocked::Socket)), Waiting, BlockerWaits, &[2])
            .contains("socket")
    );
    expect(&behind(ProcessState::OnDevice), Waiting, BlockerWaits, &[2]);
    expect(&behind(ProcessState::Stopped), Waiting, BlockerWaits, &[2]);
    expect(&behind(STILL), Stalled, BlockerStill, &[2]);
    assert!(
        expect(&behind(ProcessState::Unknown("hides".into())), Waiting, Incomplete, &[])
            .contains("rank 2 hides")
    );
    expect(&[rank().barrier(), rank().is(STILL), rank()], Waiting, BlockerWaits, &[2]);
}

#[test]
fn a_hang_beside_a_rank_that_may_be_at_work_is_not_stalled() {
    let with = |others: &[Rank]| [&[rank().recv(1, 0), rank().recv(0, 0)], others].concat();
    assert!(expect(&with(&[rank().is(COMPUTING)]), Waiting, Deadlock, &[0, 1]).contains("rank 2 is at work"));
    expect(&with(&[rank().recv(3, 0), rank().isend(2, 0)]), Waiting, Deadlock, &[0, 1]);
    expect(&with(&[rank().wait("MPI_File_write", 0, true)]), Waiting, Deadlock, &[0, 1]);
    expect(&with(&[rank()]), Stalled, Deadlock, &[0, 1]);
    assert!(
        check(&node(&with(&[rank()]), 0..2, LONG), Waiting, Deadlock, &[0, 1])
            .reason
            .contains("2 of its 3 ranks")
    );
}

#[test]
fn matched_operations_may_be_moving() {
    expect(&[rank().isend(1, 0).barrier(), rank().recv(0, 0)], Waiting, Matched, &[]);
    expect(&[rank().isend(1, 0).barrier(), rank().recv(None, 0)], Waiting, Matched, &[]);
    expect(
        &[rank().irecv(1, 0).barrier(), rank().isend(0, 0).wait("MPI_Wait", 1, true)],
        Waiting,
        Matched,
        &[],
    );
    expect(&[rank().barrier(), rank().barrier()], Waiting, Matched, &[]);
}

#[test]
fn a_send_that_was_received_long_ago_matches_nothing() {
    expect(
        &[rank().isend(1, 1).recv(1, 7), rank().irecv(0, 1).done().recv(0, 1)],
        Stalled,
        Deadlock,
        &[0, 1],
    );
}

#[test]
fn a_request_that_may_be_complete_makes_no_cycle() {
    let waitall = |first: Rank| first.irecv(2, 0).wait("MPI_Waitall", 2, true);
    let sleeper = rank;
    expect(
        &[waitall(rank().irecv(1, 0)), rank().isend(0, 0).done().barrier(), sleeper()],
        Waiting,
        BlockerWaits,
        &[2],
    );
    expect(&[waitall(rank().isend(1, 0)), rank().barrier(), sleeper()], Waiting, BlockerWaits, &[2]);
    let synchronous = rank().post(SynchronousSend, "MPI_Issend", Some(1), 0);
    expect(&[waitall(synchronous), rank().barrier(), sleeper()], Stalled, Deadlock, &[0, 1]);
    expect(&[waitall(rank().irecv(1, 0)), rank().barrier(), sleeper()], Stalled, Deadlock, &[0, 1]);

    let mut uncounted = rank().barrier();
    uncounted.mpi.communicators[0].counted = false;
    expect(&[waitall(rank().irecv(1, 0)), uncounted, sleeper()], Waiting, BlockerWaits, &[2]);
}

#[test]
fn any_one_peer_or_thread_can_end_some_waits() {
    let waitany = rank().irecv(1, 0).irecv(2, 0).wait("MPI_Waitany", 2, false);
    expect(&[waitany, rank().barrier(), rank()], Waiting, BlockerWaits, &[2]);
    expect(&[rank().recv(None, 0), rank().barrier(), rank()], Waiting, BlockerWaits, &[2]);
    expect(&[rank().recv(1, 0).recv(2, 0), rank().recv(0, 0), rank()], Waiting, BlockerWaits, &[2]);
    expect(
        &[rank().collective("MPI_Bcast", Some(2)), rank().recv(0, 0), rank()],
        Waiting,
        BlockerWaits,
        &[2],
    );
}

#[test]
fn what_is_not_modelled_proves_nothing() {
    let fence = rank().wait("MPI_Win_fence", 0, true);
    assert!(expect(&[fence, rank().recv(0, 0)], Waiting, Incomplete, &[]).contains("peers are not followed"));
    let mut buffered = rank().isend(1, 0).done().barrier();
    buffered.mpi.communicators[0].untracked = true;
    assert!(expect(&[buffered, rank().recv(None, 0)], Waiting, Incomplete, &[]).contains("buffered send"));
    let mut listener = rank().recv(None, 0);
    listener.waits[0].is_polling = true;
    assert!(expect(&[listener, rank().recv(0, 0)], Waiting, Incomplete, &[]).contains("between its polls"));
    let mut full = rank().recv(1, 0);
    full.mpi.overflowed = true;
    expect(&[full, rank().recv(0, 0)], Waiting, Incomplete, &[]);

    let mut twice = job(&[rank().recv(1, 0), rank().recv(0, 0)]);
    twice.processes.extend(twice.processes.clone());
    assert!(check(&twice, Waiting, Incomplete, &[]).reason.contains("several MPI launches"));
    let mut foreign = job(&[rank().recv(1, 0), rank().recv(0, 0)]);
    (foreign.processes[1].mpi, foreign.processes[1].mpi_problem) = (None, Some("has an unknown ABI".into()));
    assert!(check(&foreign, Waiting, Incomplete, &[]).reason.contains("rank 1 has an unknown ABI"));
}

#[test]
fn a_job_that_nobody_waits_in_is_stalled_only_if_nothing_can_wake_it() {
    expect(&[rank().is(STILL), rank().is(STILL)], Stalled, BlockerStill, &[0, 1]);
    expect(
        &[rank().is(ProcessState::Still { on: Blocked::Lock, has_timers: true })],
        Waiting,
        BlockerWaits,
        &[],
    );
    expect(&[rank().is(STILL), rank()], Waiting, BlockerWaits, &[]);
    assert_eq!(Verdict::of(&job(&[rank().is(STILL), rank().is(COMPUTING)]), &THRESHOLDS).diagnosis, None);
}

#[test]
fn the_diagnosis_comes_long_before_the_stall() {
    let after = |seconds, ranks: &[Rank]| node(ranks, 0..2, Duration::from_secs(seconds));
    let (hung, behind) = ([rank().recv(1, 0), rank().barrier()], [rank().recv(1, 0), rank().is(COMPUTING)]);
    assert_eq!(Verdict::of(&after(9, &hung), &THRESHOLDS).diagnosis, None);
    check(&after(10, &hung), Waiting, Deadlock, &[0, 1]);
    check(&after(299, &hung), Waiting, Deadlock, &[0, 1]);
    check(&Evidence { has_ended: true, ..after(3, &hung) }, Waiting, Deadlock, &[0, 1]);
    assert_eq!(Verdict::of(&after(299, &behind), &THRESHOLDS).diagnosis, None);

    let mut lately = job(&[rank().recv(1, 0), rank().is(STILL)]);
    lately.processes[1].state_for = LONG / 2;
    check(&lately, Waiting, BlockerStill, &[1]);
}

#[test]
fn merged_nodes_prove_only_the_time_that_all_cover() {
    let ranks = [rank().recv(1, 0), rank().recv(0, 0)];
    let saved = |later: Duration| {
        let second = node(&ranks, 1..2, LONG);
        merged([node(&ranks, 0..1, LONG), Evidence { time: second.time.map(|time| time + later), ..second }])
    };
    check(&saved(LONG / 2), Waiting, Deadlock, &[0, 1]);
    assert_eq!(Verdict::of(&saved(LONG), &THRESHOLDS).diagnosis, None);

    let empty = Evidence { presence: Presence::Absent, ..Evidence::default() };
    check(&merged([empty.clone(), job(&ranks), empty]), Stalled, Deadlock, &[0, 1]);
    let mut unanswered = job(&ranks);
    unanswered.reach.silent_nodes = 1;
    check(&unanswered, Waiting, Deadlock, &[0, 1]);
}

#[test]
fn a_large_ring_fits_a_few_lines() {
    let ring: Vec<_> = (0..10_000).map(|me| rank().recv((me + 1) % 10_000, me)).collect();
    let verdict = check(&job(&ring), Stalled, Deadlock, &Vec::from_iter(0..10_000));
    assert!(
        verdict.reason.contains("ranks 0-9999 wait in MPI_Recv from ranks 0-9999;"),
        "{}",
        verdict.reason
    );
    assert_eq!(verdict.culprits.len(), 4);
}

fn death(rank: u32, status: ExitStatus, milliseconds: u64) -> FirstDeath {
    FirstDeath {
        process: ProcessName { rank: Some(rank), pid: 1000 + rank },
        status: Some(status),
        at: SystemTime::UNIX_EPOCH + Duration::from_millis(milliseconds),
        cause: DeathCause::of(Some(status), None).unwrap(),
        last_call: None,
    }
}

#[test]
fn the_first_to_die_says_whether_the_job_failed() {
    use ExitStatus::{Aborted, Code, Signal};
    let after = |first, second, gap| {
        let nodes = [death(1, second, gap), death(0, first, 0)].map(|death| Evidence {
            first_death: Some(death),
            has_ended: true,
            presence: Presence::Absent,
            ..Evidence::default()
        });
        let verdict = Verdict::of(&merged(nodes), &THRESHOLDS);
        (verdict.kind, verdict.culprits.first().and_then(|it| it.rank), verdict.reason.contains("SIGKILL"))
    };
    assert_eq!(after(Signal(11), Signal(9), 1), (Failed, Some(0), false));
    assert_eq!(after(Code(1), Signal(15), 1), (Failed, Some(0), false));
    assert_eq!(after(Signal(15), Aborted(3), 1), (Failed, Some(1), false));
    assert_eq!(after(Signal(9), Signal(15), 1), (Failed, Some(0), true));
    assert_eq!(after(Signal(9), Code(4), 20), (Failed, Some(1), false));
    assert_eq!(after(Signal(9), Code(4), 300), (Failed, Some(0), true));
    assert_eq!(after(Signal(9), Aborted(3), 300), (Failed, Some(1), false));
    assert_eq!(after(Signal(9), Signal(9), 900), (Failed, Some(0), true));
    assert_eq!(after(Signal(9), Signal(9), 1), (Unknown, None, true));
    assert_eq!(after(Signal(15), Signal(6), 1), (Unknown, None, false));
    assert_eq!(after(Code(130), Code(1), 1), (Unknown, None, false));
}

#[test]
fn the_order_of_kills_is_trusted_only_on_free_cpus() {
    use gputally_model::process_facts::CpuUse;
    let named = |gap, covered, queued| {
        let killed =
            |rank, at| FirstDeath { cause: DeathCause::Failure, ..death(rank, ExitStatus::Signal(9), at) };
        let (covered, queued) = (Duration::from_secs(covered), Duration::from_secs(queued));
        let mut first = killed(0, 0);
        first.note_rival(&killed(1, gap), CpuUse { covered, queued, running: Duration::ZERO });
        let evidence = Evidence { first_death: Some(first), has_ended: true, ..Evidence::default() };
        let verdict = Verdict::of(&evidence, &THRESHOLDS);
        assert_eq!(verdict.kind, Failed);
        verdict.culprits.len()
    };
    assert_eq!([named(5, 100, 1), named(500, 100, 30)], [1, 1]);
    assert_eq!([named(5, 100, 30), named(5, 0, 0)], [0, 0]);
}

#[test]
fn a_failure_gives_way_to_the_stall_that_it_causes() {
    let ranks = [rank().recv(1, 0), rank().is(ProcessState::Ended(Some(ExitStatus::Signal(11))))];
    let after = |quiet_for| Evidence {
        first_death: Some(death(1, ExitStatus::Signal(11), 0)),
        ..node(&ranks, 0..2, quiet_for)
    };
    assert_ne!(Verdict::of(&after(Duration::ZERO), &THRESHOLDS).kind, Failed);
    assert!(check(&after(LONG / 2), Failed, PeerGone, &[1]).reason.contains("rank 1 was killed by SIGSEGV"));
    check(&after(LONG), Stalled, PeerGone, &[1]);
}

#[test]
fn a_job_is_suspended_only_if_all_its_nodes_are() {
    let ranks = [rank().is(ProcessState::Stopped), rank().recv(0, 0)];
    let stopped = Evidence { presence: Presence::Suspended, ..node(&ranks, 0..1, LONG) };
    assert_eq!(Verdict::of(&stopped, &THRESHOLDS).kind, Kind::Suspended);
    check(&merged([stopped, node(&ranks, 1..2, LONG)]), Waiting, BlockerWaits, &[0]);
}

#[test]
fn a_deadlock_is_named_while_other_ranks_go_on() {
    let blocked_for = |length| {
        let mut evidence = node(&[rank().recv(1, 0), rank().recv(0, 0), rank()], 0..2, length);
        evidence.pause.quiet_for = Duration::ZERO;
        evidence
    };
    assert!(check(&blocked_for(LONG), Waiting, Deadlock, &[0, 1]).reason.starts_with("other ranks go on"));
    assert_eq!(Verdict::of(&blocked_for(Duration::from_secs(9)), &THRESHOLDS).diagnosis, None);
}
