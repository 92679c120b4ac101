//! The nodes' parts, joined as the alert rules join them, against the verdict on the merged evidence.

use std::collections::{BTreeMap, BTreeSet};

use gputally_model::verdict::{Needed, NodePart};

use super::nccl::SPINS;
use super::*;

fn is_joined_to_a_stall(nodes: &[Evidence]) -> bool {
    let parts: Vec<_> = nodes.iter().filter_map(|node| NodePart::of(node, false)).collect();
    let tallies = || parts.iter().flat_map(|part| &part.tallies);
    let seen = |name| tallies().filter(|(other, _)| *other == name).map(|(_, it)| it.seen).sum::<u64>();
    let is_unmatched = |it: &Needed| {
        let all = parts.iter().flat_map(|part| &part.awaited);
        let calls = all.filter(|other| (&other.channel, other.number) == (&it.channel, it.number));
        let posted = parts.iter().filter_map(|part| part.posted.get(&it.channel)).min();
        posted.is_none_or(|&posted| posted < it.number)
            || BTreeSet::from_iter(calls.map(|it| &it.call)).len() > 1
    };
    let is_held_up = |part: &NodePart| {
        let mut waits = BTreeMap::<_, bool>::new();
        part.awaited.iter().for_each(|it| *waits.entry(it.wait).or_default() |= is_unmatched(it));
        waits.into_values().all(|is_unmatched| is_unmatched)
    };
    parts.iter().any(|part| part.waiters > 0)
        && tallies().all(|(name, tally)| tally.expected.is_none_or(|expected| expected == seen(name)))
        && parts.iter().all(is_held_up)
}

fn on_two_nodes(ranks: &[Rank]) -> [Evidence; 2] {
    [0..2, 2..ranks.len().try_into().unwrap()].map(|here| {
        let mut evidence = node(ranks, here, LONG);
        evidence.reach.total_nodes = Some(2);
        evidence
    })
}

fn random_rank(random: &mut fastrand::Rng, size: u32, has_nccl: bool) -> Rank {
    let mut made = if has_nccl { rank().sums(0, &[1]) } else { rank() };
    for _ in 0..random.usize(0..3) {
        let (peer, tag) = (random.u32(0..size), random.u32(0..2));
        made = match random.u8(0..8) {
            0 | 1 => made.isend(peer, tag).done(),
            2 => made.irecv(peer, tag).done(),
            3 => made.post(Receive, "MPI_Recv", None, tag).done(),
            4 => made.isend(peer, tag),
            5 => made.irecv(peer, tag),
            _ if has_nccl => made.sums(random.u64(0..2), &[random.u64(1..3)]),
            _ => made.post(Collective, "MPI_Bcast", Some(0), 0).done(),
        };
    }
    let (peer, tag) = (random.u32(0..size), random.u32(0..2));
    match random.u8(0..if has_nccl { 24 } else { 14 }) {
        0..3 => made.recv(peer, tag),
        3 => made.recv(None, tag),
        4 => made.post(SynchronousSend, "MPI_Ssend", Some(peer), tag).wait("MPI_Ssend", 1, true),
        5 | 6 => made.irecv(peer, tag).isend(random.u32(0..size), tag).wait("MPI_Wait", 2, random.bool()),
        7..10 => made.barrier(),
        10 => made.collective("MPI_Bcast", Some(0)),
        11 => made.is(STILL),
        12 => made.is(if random.bool() { COMPUTING } else { ON_TIMER }),
        13 => Rank { mpi: made.mpi.after_end(), ..made }.is(ProcessState::Ended(None)),
        14 => Rank { spin_is_hang: true, ..made.is(SPINS) },
        _ => made.is(SPINS),
    }
}

#[test]
fn the_joined_parts_show_a_stall_only_where_the_merged_evidence_does() {
    let (mut joined, mut stalled) = (0, 0);
    for seed in 0..20_000 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (size, has_nccl) = (random.u32(3..5), random.bool());
        let nodes =
            on_two_nodes(&Vec::from_iter((0..size).map(|_| random_rank(&mut random, size, has_nccl))));
        let (is_joined, verdict) =
            (is_joined_to_a_stall(&nodes), Verdict::of(&merged(nodes.clone()), &THRESHOLDS));
        assert!(!is_joined || verdict.kind == Stalled, "seed {seed}: {}", verdict.reason);
        assert!(!is_joined_to_a_stall(&nodes[..1]) && !is_joined_to_a_stall(&nodes[1..]), "seed {seed}");
        (joined, stalled) = (joined + usize::from(is_joined), stalled + usize::from(verdict.kind == Stalled));
    }
    assert!(joined > stalled / 2 && joined > 1000, "{joined} of {stalled}");
}

#[test]
fn the_usual_hangs_are_shown_and_a_slow_transfer_is_not() {
    let is_shown = |ranks: &[Rank]| is_joined_to_a_stall(&on_two_nodes(ranks));
    let sum = || rank().collective("MPI_Allreduce", None);
    assert!(is_shown(&[
        sum(),
        rank().isend(2, 1).done().collective("MPI_Allreduce", None),
        rank().recv(1, 7)
    ]));
    assert!(is_shown(&[sum(), sum(), rank().barrier()]));
    assert!(is_shown(&[sum(), sum(), rank().is(STILL)]));
    assert!(!is_shown(&[sum(), sum(), sum()]));
    assert!(!is_shown(&[
        sum(),
        rank().isend(2, 7).done().collective("MPI_Allreduce", None),
        rank().recv(1, 7)
    ]));
}

#[test]
fn devices_that_spin_are_shown_as_a_stall_only_with_more_proof() {
    let spins = |sizes: &[u64]| rank().sums(0, sizes).is(SPINS);
    let is_shown = |last| is_joined_to_a_stall(&on_two_nodes(&[spins(&[8, 9]), spins(&[8, 9]), last]));
    assert!(!is_shown(spins(&[8, 9])));
    assert!(!is_shown(spins(&[8]).sums(1, &[8])));
    assert!(is_shown(Rank { spin_is_hang: true, ..spins(&[8, 9]) }));
    assert!(is_shown(spins(&[7, 9, 10])));
    assert!(!is_shown(spins(&[8, 9]).is(STILL)));
    assert!(is_shown(spins(&[8]).is(STILL)));
    assert!(is_shown(spins(&[8]).is(ProcessState::Ended(Some(ExitStatus::Code(0))))));
    // The second node waits on another communicator.
    let (late, apart) = (spins(&[8]).sums(1, &[8]).is(STILL), spins(&[8]).sums(1, &[8]));
    assert!(is_joined_to_a_stall(&on_two_nodes(&[spins(&[8, 9]), late, apart])));
}
