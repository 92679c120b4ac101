//! The tables of what costs most.

use gputally_model::Spread;
use gputally_model::costs::{Cost, CostRow, CostSum, CostTable, Costs};
use gputally_proto::v1 as pb;

use super::convert::{Wire, messages};
use super::scalar::decode_seconds;

messages! {
    Spread => pb::Spread { processes: process_count, least: min_seconds, most: max_seconds, slowest };
}

/// A job's `calls`, `call_sites` and `kernels`.
pub(crate) fn costs(Costs { calls, sites, kernels }: &Costs) -> [Vec<pb::Cost>; 3] {
    [table(calls, false), table(sites, false), table(kernels, true)]
}

/// The inverse of [`costs`].
pub(crate) fn decode_costs(job: &pb::Job) -> Costs {
    // A report from before these tables has calls that none of them lists.
    let has_calls = job.host.is_some_and(|host| host.mpi_calls > 0 || host.gpu_runtime_calls > Some(0));
    if has_calls && job.calls.is_empty() {
        return Costs::unknown();
    }
    let [calls, sites, kernels] = [&job.calls, &job.call_sites, &job.kernels].map(|rows| decode_table(rows));
    Costs { calls, sites, kernels }
}

/// The first `limit` rows, and one that sums the rest.
pub fn first_costs(rows: &[pb::Cost], limit: usize) -> Vec<pb::Cost> {
    let mut sum = CostSum::default();
    sum.add(decode_table(rows));
    table(&sum.finish(limit), rows.iter().any(|row| !row.symbol.is_empty()))
}

fn table(CostTable { rows, other }: &CostTable, has_symbols: bool) -> Vec<pb::Cost> {
    let row = |CostRow { name, demangled, place, cost: sums, spread, is_partial }: &CostRow| pb::Cost {
        name: demangled.as_ref().unwrap_or(name).to_string(),
        symbol: if has_symbols { name.to_string() } else { String::new() },
        place: place.encode(),
        spread: spread.encode(),
        partial: *is_partial,
        ..cost(*sums)
    };
    let rest = other.filter(|other| other.count > 0);
    let rest = rest.map(|other| pb::Cost { name: "other".into(), other: true, ..cost(other) });
    rows.iter().map(row).chain(rest).collect()
}

fn cost(Cost { time, count, untimed, bytes }: Cost) -> pb::Cost {
    let seconds = (untimed < count).then_some(time.as_secs_f64());
    pb::Cost { seconds, count, untimed_count: untimed, bytes, ..pb::Cost::default() }
}

fn decode_table(rows: &[pb::Cost]) -> CostTable {
    let mut table = CostTable::default();
    for pb::Cost { name, symbol, place, seconds, count, untimed_count, bytes, spread, partial, other } in rows
    {
        let time = decode_seconds(seconds.unwrap_or(0.0));
        let cost = Cost { time, count: *count, untimed: *untimed_count, bytes: *bytes };
        if *other {
            table.other = Some(cost);
            continue;
        }
        table.rows.push(CostRow {
            name: if symbol.is_empty() { name } else { symbol }.as_str().into(),
            demangled: (!symbol.is_empty() && symbol != name).then(|| name.as_str().into()),
            place: Wire::decode(place),
            cost,
            spread: Wire::decode(spread),
            is_partial: *partial,
        });
    }
    table
}
