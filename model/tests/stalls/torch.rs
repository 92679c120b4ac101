//! Ranks whose stacks show them in `torch.distributed`.

use gputally_model::process_facts::Place;

use super::*;

/// Each rank is in a state, and at a line.
fn job(ranks: &[(ProcessState, u32)]) -> Evidence {
    let mut evidence = node(
        &Vec::from_iter(ranks.iter().map(|(state, _)| rank().is(state.clone()))),
        0..ranks.len().try_into().unwrap(),
        LONG,
    );
    for (process, (_, line)) in evidence.processes.iter_mut().zip(ranks) {
        (process.mpi, process.place) =
            (None, Some(Place { file: "a.py".into(), line: Some(*line), ..Place::default() }));
    }
    evidence
}

#[test]
fn only_different_calls_or_a_still_rank_make_a_stall() {
    let with = |odd| job(&[(ProcessState::InTorch, 1), odd, (ProcessState::InTorch, 1)]);
    assert!(check(&with((ProcessState::InTorch, 2)), Stalled, Deadlock, &[1]).reason.contains("a.py:2"));
    check(&with((ProcessState::InTorch, 1)), Waiting, Incomplete, &[]);
    check(&with((STILL, 2)), Stalled, BlockerStill, &[1]);
    check(&with((ON_TIMER, 2)), Waiting, BlockerWaits, &[1]);
    check(&with((COMPUTING, 2)), Waiting, BlockerAtWork, &[1]);

    let mut part = with((ProcessState::InTorch, 2));
    part.reach.total_ranks = Some(4);
    check(&part, Waiting, Deadlock, &[1]);
}
