//! Ranks that wait for their devices behind NCCL's operations.

use gputally_model::nccl_state::{self, NcclCollective, NcclCommunicator};
use gputally_model::verdict::DiagnosisKind::{CollectiveHung, DevicesSpin};
use gputally_model::verdict::Spin;

use super::*;

pub const SPINS: ProcessState = ProcessState::InNccl(Spin::Spins);
const UNSURE: ProcessState = ProcessState::InNccl(Spin::Unknown);
const WORKS: ProcessState = ProcessState::InNccl(Spin::DoesNotSpin);

impl Rank {
    /// Enters all-reduces of these sizes on one of two communicators.
    pub fn sums(mut self, on: u64, sizes: &[u64]) -> Self {
        if self.nccl.is_empty() {
            self.nccl =
                Vec::from_iter((0..2).map(|id| NcclCommunicator { id, ..NcclCommunicator::default() }));
        }
        self.nccl.sort_by_key(|it| it.id != on);
        self.nccl[0].entered += sizes.len() as u64;
        let each = sizes.iter().map(|&size| NcclCollective::new("AllReduce".into(), size, "ncclFloat32", 0));
        self.nccl[0].recent.extend(each);
        self
    }

    /// A wait for the device returns.
    fn synchronized(mut self) -> Self {
        self.nccl.iter_mut().for_each(|it| it.waited_past = it.entered);
        self
    }
}

/// Gives each rank its place in the communicators, and drops what a daemon would.
pub fn place(processes: &mut [ProcessEvidence], size: u32) {
    for process in processes.iter_mut() {
        process.nccl.iter_mut().for_each(|it| (it.rank, it.size) = (process.name.rank.unwrap(), size));
    }
    nccl_state::prune(processes.iter_mut().flat_map(|process| &mut process.nccl));
}

fn after(sizes: &[u64]) -> Rank {
    rank().sums(0, &[1; 40]).synchronized().sums(0, sizes).is(SPINS)
}

/// A hang that rests on devices that spin is a stall once one node knows a spin to be a hang, and never before.
#[track_caller]
fn expect_once_known<const N: usize>(
    mut ranks: [Rank; N],
    diagnosis: DiagnosisKind,
    culprits: &[u32],
) -> String {
    expect(&ranks, Waiting, DevicesSpin, culprits);
    ranks[N - 1].spin_is_hang = true;
    expect(&ranks, Stalled, diagnosis, culprits)
}

#[test]
fn the_rank_that_has_not_entered_is_named() {
    let job = |late| [after(&[8, 9]), after(&[]).is(late), after(&[8])];
    let reason = expect(&job(STILL), Stalled, BlockerStill, &[1]);
    assert!(reason.contains("rank 1 has not entered AllReduce #41, which ranks 0,2 have"), "{reason}");
    expect(&job(ON_TIMER), Waiting, BlockerWaits, &[1]);
    expect(&job(COMPUTING), Waiting, BlockerAtWork, &[1]);
    expect(&job(ProcessState::Ended(Some(ExitStatus::Code(0)))), Stalled, PeerGone, &[1]);
    // A kernel of its own holds it up, however that looks.
    expect(&job(SPINS), Waiting, BlockerWaits, &[1]);
}

#[test]
fn unequal_counts_blame_nobody_where_the_laggard_waits_in_a_collective_too() {
    let job = |laggard| [after(&[8, 9, 10]), after(&[8]).is(laggard), after(&[8, 9])];
    let reason = expect_once_known(job(SPINS), CollectiveHung, &[]);
    assert!(reason.contains("all ranks have entered AllReduce #41, and none has left it"), "{reason}");
    expect(&job(UNSURE), Waiting, Incomplete, &[]);
    expect(&job(ProcessState::OnDevice), Waiting, Incomplete, &[]);
    expect(&job(WORKS), Waiting, BlockerWaits, &[1]);
}

#[test]
fn no_stall_without_a_spinning_device_behind_a_collective() {
    expect(&[after(&[]), after(&[])], Waiting, BlockerWaits, &[]);
    expect(&[after(&[8]).is(WORKS), after(&[8]).is(WORKS)], Waiting, BlockerWaits, &[]);
    expect(&[after(&[8]).is(UNSURE), after(&[]).is(STILL)], Waiting, BlockerStill, &[1]);
    expect(&[after(&[8]).is(UNSURE), after(&[9]).is(UNSURE)], Waiting, CollectiveMismatch, &[0, 1]);
}

#[test]
fn a_mismatch_is_found_behind_later_collectives_unless_all_have_left_it() {
    let job = [after(&[8, 9, 10]), after(&[9, 10]), after(&[8, 9]), after(&[8])];
    let reason = expect(&job, Stalled, CollectiveMismatch, &[1]);
    assert!(reason.contains("as #41, ranks 0,2-3 entered AllReduce (8 x Float32) but rank 1"), "{reason}");
    let then = |size| after(&[size]).synchronized().sums(0, &[5]);
    expect(&[after(&[8]), then(7), after(&[8])], Stalled, CollectiveMismatch, &[1]);
    expect_once_known([then(8), then(7), then(8)], CollectiveHung, &[]);
}

#[test]
fn ranks_can_wait_for_each_other_across_communicators_and_libraries() {
    expect_once_known([after(&[8]), after(&[]).sums(1, &[8]), after(&[8])], Deadlock, &[1]);
    expect_once_known([after(&[8]), after(&[]).barrier(), after(&[8])], Deadlock, &[1]);
    expect(&[after(&[8]), after(&[]).recv(2, 0), after(&[]).is(ON_TIMER)], Waiting, BlockerWaits, &[2]);
}

#[test]
fn a_member_that_is_still_proves_nothing_if_it_has_entered_all() {
    let reason = expect_once_known([after(&[8]), after(&[8]).is(STILL)], BlockerStill, &[1]);
    assert!(reason.ends_with("a spin counts as a hang because verdicts.spin_is_hang is set"), "{reason}");
    expect(&[after(&[8]), after(&[8]).is(STILL), after(&[8]).recv(1, 0)], Stalled, BlockerStill, &[1]);
}

#[test]
fn a_job_that_ends_while_its_devices_spin_says_so() {
    let ended = |quiet_for, cause: Option<DeathCause>| {
        let first_death = cause.map(|cause| FirstDeath {
            process: ProcessName { rank: Some(0), pid: 1000 },
            status: Some(ExitStatus::Signal(6)),
            at: SystemTime::UNIX_EPOCH,
            cause,
            last_call: None,
        });
        let crossed = [after(&[8]), after(&[]).sums(1, &[8]), after(&[8])];
        Evidence { has_ended: true, first_death, ..node(&crossed, 0..3, quiet_for) }
    };
    let brief = Duration::from_secs(4);
    check(&ended(brief, Some(DeathCause::Cancellation)), Waiting, DevicesSpin, &[1]);
    let timed_out = check(&ended(LONG, Some(DeathCause::Failure)), Failed, DevicesSpin, &[1]);
    assert!(timed_out.reason.contains("SIGABRT; until then, nothing has completed"), "{}", timed_out.reason);
    let crashed = check(&ended(brief, Some(DeathCause::Failure)), Failed, DevicesSpin, &[1]);
    assert_eq!([timed_out, crashed].map(|it| it.culprits[0].rank), [Some(1), Some(0)]);

    // No watchdog ends its rank by `SIGSEGV` or `SIGKILL`.
    let (code, signal) = (ExitStatus::Code, ExitStatus::Signal);
    for (status, culprit) in [(code(1), 1), (code(134), 1), (code(139), 0), (signal(11), 0), (signal(9), 0)] {
        let mut evidence = ended(LONG, Some(DeathCause::Failure));
        evidence.first_death.as_mut().unwrap().status = Some(status);
        assert_eq!(check(&evidence, Failed, DevicesSpin, &[1]).culprits[0].rank, Some(culprit), "{status:?}");
    }
}

#[test]
fn a_communicator_that_the_waiters_have_gone_on_from_blames_nobody() {
    let survivor = || after(&[8]).synchronized().sums(1, &[1]).synchronized();
    let mut dead = after(&[]).is(ProcessState::Ended(Some(ExitStatus::Code(0))));
    dead.nccl.retain(|it| it.id == 0);
    expect(&[survivor().is(ON_TIMER), survivor().sums(1, &[1]), dead], Waiting, BlockerWaits, &[0]);
}

#[test]
fn a_laggard_whose_device_spins_is_not_blamed_beside_one_that_is_still() {
    expect(&[after(&[8]), after(&[]).is(STILL), after(&[])], Waiting, BlockerStill, &[1]);
}

#[test]
fn graphs_and_unseen_members_prove_nothing() {
    let mut captured = after(&[]).is(STILL);
    captured.nccl[0].is_captured = true;
    assert!(expect(&[after(&[8]), captured], Waiting, Incomplete, &[]).contains("CUDA graphs"));
    assert!(expect(&[after(&[8]), rank().is(STILL)], Waiting, Incomplete, &[]).contains("1 of the 2 ranks"));
    check(&node(&[after(&[8]), after(&[8])], 0..1, LONG), Waiting, Incomplete, &[]);
}

#[test]
fn only_a_reduction_has_a_type() {
    let collective = |name: &str, count, element| NcclCollective::new(name.into(), count, element, 0);
    assert_eq!(collective("AllGather", 4, "ncclBfloat16"), collective("AllGather", 8, "ncclFloat8e4m3"));
    assert_ne!(collective("ReduceScatter", 4, "ncclBfloat16"), collective("ReduceScatter", 4, "ncclFloat16"));
}
