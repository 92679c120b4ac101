//! The time that the wait-for analysis takes for a large job, on evidence that is made up.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use gputally_model::ProcessName;
use gputally_model::mpi_state::{
    Awaited, Channel, Communicator, MpiState, Operation, OperationKind, RankRun, prune,
};
use gputally_model::verdict::{
    Coverage, Evidence, Kind, ProcessEvidence, ProcessState, StallEvidence, ThreadWait, Thresholds, Verdict,
    names,
};

use crate::table::{Table, percentile, row};

const RANKS: u32 = 100_000;
const RANKS_A_NODE: u32 = 100;
const QUIET: Duration = Duration::from_secs(300);
const THRESHOLDS: Thresholds =
    Thresholds { stall_after: QUIET, idle_after: Duration::MAX, idle_below: 0.01, computing_from: 0.7 };
/// How far a rank's six neighbours in a grid are from it.
const NEIGHBOURS: [u32; 6] = [1, 50, 2500, RANKS - 1, RANKS - 50, RANKS - 2500];

pub fn analysis(table: &mut Table) {
    let one_is_late = |rank| if rank == 77_777 { exchange(rank) } else { sum() };
    measure(table, "Diagnosis of 100,000 ranks, one outside a collective", one_is_late);
    measure(table, "Diagnosis of 100,000 ranks that each await 6 messages", exchange);
}

fn measure(table: &mut Table, name: &str, wait_of: impl Fn(u32) -> (&'static str, Vec<Operation>)) {
    let nodes: Vec<_> = (0..RANKS / RANKS_A_NODE).map(|number| node(number, &wait_of)).collect();
    let (mut seconds, mut verdict) = (Vec::new(), Verdict::default());
    for _ in 0..5 {
        let (mut all, rest, began) = (nodes[0].clone(), nodes[1..].to_vec(), Instant::now());
        rest.into_iter().for_each(|node| all.merge(node));
        verdict = Verdict::of(&all, &THRESHOLDS);
        seconds.push(began.elapsed().as_secs_f64());
    }
    assert_eq!(verdict.kind, Kind::Stalled, "{}", verdict.reason);
    table.add(row(name, percentile(seconds, 50), "s").at_most(1.0, ""));
    let groups = verdict.diagnosis.iter().flat_map(|diagnosis| &diagnosis.groups);
    let groups = groups.map(|group| format!("{} {}", names(&group.ranks, &group.pids), group.description));
    let lines: usize = groups.chain([verdict.reason.clone()]).map(|text| text.len().div_ceil(80)).sum();
    table.add(row("  its lines of 80 columns", lines as f64, "").at_most(24.0, "one screen"));
}

fn sum() -> (&'static str, Vec<Operation>) {
    let (kind, call) = (OperationKind::Collective, "MPI_Allreduce");
    (call, vec![Operation { kind, call: call.into(), number: Some(1), ..Operation::default() }])
}

/// Receives from all neighbours, none of which has sent.
fn exchange(rank: u32) -> (&'static str, Vec<Operation>) {
    let receive = |distance| Operation {
        kind: OperationKind::Receive,
        call: "MPI_Irecv".into(),
        communicator: 0,
        peer: Some((rank + distance) % RANKS),
        tag: Some(7),
        number: Some(1),
    };
    ("MPI_Waitall", NEIGHBOURS.map(receive).into())
}

fn node(number: u32, wait_of: impl Fn(u32) -> (&'static str, Vec<Operation>)) -> Evidence {
    let ranks = number * RANKS_A_NODE..(number + 1) * RANKS_A_NODE;
    let mut ranks: Vec<_> = ranks.map(|rank| posted(rank, wait_of(rank))).collect();
    prune(&mut ranks.iter_mut().map(|(mpi, _)| mpi).collect::<Vec<_>>());
    let processes = ranks.into_iter().map(|(mpi, wait)| ProcessEvidence {
        state_for: QUIET,
        rested_for: QUIET,
        waits: vec![wait],
        mpi: Some(Arc::new(mpi.clone())),
        ..ProcessEvidence::new(ProcessName { rank: Some(mpi.rank), pid: mpi.rank }, ProcessState::InMpi)
    });
    let processes: Vec<_> = processes.collect();
    Evidence {
        time: Some(SystemTime::UNIX_EPOCH),
        reach: Coverage { nodes: 1, ranks: RANKS_A_NODE, total_ranks: Some(RANKS), ..Coverage::default() },
        pause: StallEvidence::of(QUIET, &processes, None),
        processes,
        ..Evidence::default()
    }
}

fn posted(rank: u32, (call, operations): (&str, Vec<Operation>)) -> (MpiState, ThreadWait) {
    let recent: Vec<_> =
        operations.iter().filter(|it| it.kind == OperationKind::Collective).cloned().collect();
    let world = Communicator {
        name: "MPI_COMM_WORLD".into(),
        members: vec![RankRun { first: 0, count: RANKS, stride: 1 }],
        entered: recent.len() as u64,
        recent,
        counted: true,
        ..Communicator::default()
    };
    let channels = operations
        .iter()
        .filter_map(|it| Some(Channel { peer: it.peer?, tag: it.tag?, received: 1, ..Channel::default() }));
    let awaited = Awaited { operations: (0..).take(operations.len()).collect(), needs_all: true };
    let mpi = MpiState {
        rank,
        size: RANKS,
        communicators: vec![world],
        channels: channels.collect(),
        operations,
        ..MpiState::default()
    };
    (mpi, ThreadWait { call: call.into(), awaited, ..ThreadWait::default() })
}
