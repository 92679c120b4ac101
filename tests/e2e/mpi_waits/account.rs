//! Words a reading as the workloads word their own accounts.

use gputally_daemon::MpiReading;
use gputally_model::mpi_state::{Communicator, MpiState, Operation, OperationKind};

pub fn members(communicator: &Communicator) -> Vec<u32> {
    let runs = communicator.members.iter();
    let mut ranks: Vec<_> =
        runs.flat_map(|run| (0..run.count).map(|index| run.first + index * run.stride)).collect();
    ranks.sort_unstable();
    ranks
}

fn label(communicator: &Communicator) -> String {
    match communicator.name.trim_start_matches("MPI_COMM_") {
        "" => members(communicator).iter().map(u32::to_string).collect::<Vec<_>>().join(","),
        name => name.to_owned(),
    }
}

fn operation(state: &MpiState, operation: &Operation) -> String {
    let Operation { kind, call, communicator, peer, tag, number } = operation;
    if *kind == OperationKind::Unknown {
        return format!("Unknown {call}");
    }
    let communicator = state.communicators.iter().find(|listed| listed.id == *communicator).unwrap();
    assert!(
        *kind != OperationKind::Collective || communicator.recent.contains(operation),
        "{communicator:?}"
    );
    let [peer, tag] = [peer, tag].map(|value| value.map_or("*".into(), |value| value.to_string()));
    let number = number.map(|number| format!(" #{number}")).unwrap_or_default();
    format!("{kind:?} {call} {} {peer} {tag}{number}", label(communicator))
}

/// Each thread's wait, the other open operations, and whatever is in doubt.
pub fn account(MpiReading { state, threads, .. }: &MpiReading) -> String {
    let list = |indexes: &[u32]| {
        let mut texts: Vec<_> =
            indexes.iter().map(|&index| operation(state, &state.operations[index as usize])).collect();
        texts.sort();
        texts.join(", ")
    };
    let mut words = Vec::new();
    for thread in threads {
        let needs = if thread.awaited.needs_all { "all" } else { "any" };
        words.push(format!("{} {needs}({})", thread.call, list(&thread.awaited.operations)));
    }
    let is_awaited = |index: &u32| threads.iter().any(|thread| thread.awaited.operations.contains(index));
    let open: Vec<_> = (0..).take(state.operations.len()).filter(|index| !is_awaited(index)).collect();
    words.extend((!open.is_empty()).then(|| format!("open({})", list(&open))));
    for it in &state.communicators {
        let doubts = [(!it.counted, "uncounted"), (it.wildcards, "wildcards"), (it.untracked, "untracked")];
        words.extend(
            doubts.iter().filter(|(holds, _)| *holds).map(|(_, word)| format!("{}:{word}", label(it))),
        );
    }
    let flags = [
        (state.thread_multiple, "multiple"),
        (state.overflowed, "overflowed"),
        (state.finalized, "finalized"),
    ];
    words.extend(flags.iter().filter(|(holds, _)| *holds).map(|(_, word)| word.to_string()));
    words.join(" ")
}
