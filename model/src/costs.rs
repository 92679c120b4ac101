//! What costs most: time by function, by call site and by kernel, with its spread over processes.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::process_facts::Place;
use crate::{Additive, ProcessName, Spread};

/// The most rows that a report has of functions, of call sites and of kernels.
pub const REPORTED: [usize; 3] = [64, 32, 48];
/// The most rows that are told apart while tables are added up.
const MAX_ROWS: usize = 8192;

/// The sums over some calls or kernels.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cost {
    /// Their durations, added up even where they overlap.
    pub time: Duration,
    /// How many there were.
    pub count: u64,
    /// How many of them have no duration.
    pub untimed: u64,
    /// The bytes that they moved. `None` unless that is known of all.
    pub bytes: Option<u64>,
}

impl Cost {
    /// The sums over both.
    #[must_use]
    pub fn merge(self, other: Self) -> Self {
        Self {
            time: self.time.plus(other.time),
            count: self.count.plus(other.count),
            untimed: self.untimed.plus(other.untimed),
            bytes: self.bytes.zip(other.bytes).map(|(own, other)| own.plus(other)),
        }
    }
}

/// One function, call site or kernel.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CostRow {
    /// The function's name, or the kernel's as its runtime gives it.
    pub name: Arc<str>,
    /// A kernel's name as its source has it, once that has been worked out.
    #[serde(skip)]
    pub demangled: Option<Arc<str>>,
    /// Where a call site is.
    pub place: Option<Place>,
    /// The sums over all processes.
    pub cost: Cost,
    /// The spread of the time. `None` where a saved report lacks it.
    pub spread: Option<Spread>,
    /// Some processes' share may be in their tables' `other`, so the figures are lower bounds.
    pub is_partial: bool,
}

impl CostRow {
    /// A row that has no spread yet.
    pub fn new(name: Arc<str>, place: Option<Place>, cost: Cost) -> Self {
        Self { name, demangled: None, place, cost, spread: None, is_partial: false }
    }

    fn absorb(&mut self, other: Self) {
        self.cost = self.cost.merge(other.cost);
        self.spread = self.spread.zip(other.spread).map(|(own, other)| own.merge(other));
        self.is_partial |= other.is_partial;
        self.demangled = self.demangled.take().or(other.demangled);
        if self.place.as_ref().is_some_and(|place| place.function.is_empty() && place.file.is_empty()) {
            self.place = other.place;
        }
    }
}

/// Rows from the costliest, and the sum of the rest.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct CostTable {
    /// No two have the same name and place.
    pub rows: Vec<CostRow>,
    /// All that has no row. It is there, if only with zeros, whenever something may be missing from the rows.
    pub other: Option<Cost>,
}

impl CostTable {
    /// One process's table, from rows that may repeat each other.
    pub fn of_process(process: ProcessName, rows: Vec<CostRow>, other: Option<Cost>) -> Self {
        let mut sum = CostSum::default();
        sum.add(Self { rows, other });
        let mut table = sum.finish(MAX_ROWS);
        table.rows.iter_mut().for_each(|row| row.spread = Some(Spread::of(process, row.cost.time)));
        table
    }

    /// The time of all rows and of the rest.
    pub fn total_time(&self) -> Duration {
        let costs = self.rows.iter().map(|row| row.cost).chain(self.other);
        costs.fold(Duration::ZERO, |sum, it| sum.plus(it.time))
    }

    fn add_other(&mut self, cost: Cost) {
        self.other = Some(Cost { bytes: None, ..self.other.unwrap_or_default().merge(cost) });
    }
}

/// A row's name, and its place's module and address.
type RowKey = (Arc<str>, Option<(Arc<str>, u64)>);

/// Adds up tables, within a bounded size.
#[derive(Default)]
pub struct CostSum {
    table: CostTable,
    index: HashMap<RowKey, usize>,
    /// How many of the tables had an `other`.
    cut_tables: u64,
    /// For each row, how many of those had the row, and which was the last.
    found_in: Vec<(u64, u64)>,
}

impl CostSum {
    /// Adds a table of other processes.
    pub fn add(&mut self, CostTable { rows, other }: CostTable) {
        self.cut_tables += u64::from(other.is_some());
        other.inspect(|&other| self.table.add_other(other));
        for row in rows {
            let key =
                (Arc::clone(&row.name), row.place.as_ref().map(|it| (Arc::clone(&it.module), it.address)));
            let index = match self.index.get(&key) {
                Some(&index) => {
                    self.table.rows[index].absorb(row);
                    index
                }
                None if self.index.len() == MAX_ROWS => {
                    self.table.add_other(row.cost);
                    continue;
                }
                None => {
                    self.index.insert(key, self.found_in.len());
                    self.found_in.push((0, 0));
                    self.table.rows.push(row);
                    self.found_in.len() - 1
                }
            };
            let (count, last) = &mut self.found_in[index];
            if other.is_some() && *last != self.cut_tables {
                (*count, *last) = (*count + 1, self.cut_tables);
            }
        }
    }

    /// The sum, with at most `limit` rows.
    pub fn finish(self, limit: usize) -> CostTable {
        let mut table = self.table;
        for (row, (count, _)) in table.rows.iter_mut().zip(self.found_in) {
            row.is_partial |= count < self.cut_tables;
        }
        table.rows.sort_by_key(|row| Reverse((row.cost.time, row.cost.count)));
        for row in table.rows.split_off(limit.min(table.rows.len())) {
            table.add_other(row.cost);
        }
        table.rows.shrink_to_fit();
        table
    }
}

/// The three tables of a process, a job or a merged report.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Costs {
    /// The calls of MPI and of the GPU runtimes, by function.
    pub calls: CostTable,
    /// MPI's calls, by function and place.
    pub sites: CostTable,
    /// The kernels, by name.
    pub kernels: CostTable,
}

impl Costs {
    /// The tables of a process that could not be read, which make the rows of any sum lower bounds.
    pub fn unknown() -> Self {
        let table = CostTable { rows: Vec::new(), other: Some(Cost::default()) };
        Self { calls: table.clone(), sites: table.clone(), kernels: table }
    }

    /// Adds up tables, and cuts the sums of calls, sites and kernels to their `limits`.
    pub fn sum(all: impl IntoIterator<Item = Self>, limits: [usize; 3]) -> Self {
        let [mut calls, mut sites, mut kernels] = <[CostSum; 3]>::default();
        for one in all {
            calls.add(one.calls);
            sites.add(one.sites);
            kernels.add(one.kernels);
        }
        Self {
            calls: calls.finish(limits[0]),
            sites: sites.finish(limits[1]),
            kernels: kernels.finish(limits[2]),
        }
    }

    /// An estimate of the memory that the tables take, in bytes.
    pub fn size_estimate(&self) -> usize {
        let rows = [&self.calls, &self.sites, &self.kernels].into_iter().flat_map(|table| &table.rows);
        rows.map(|row| 256 + row.name.len()).sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn table(rank: u32, rows: &[(&str, u64)]) -> Costs {
        let row = |&(name, seconds): &(&str, u64)| {
            let cost = Cost { time: Duration::from_secs(seconds), count: 1, untimed: 0, bytes: Some(8) };
            CostRow::new(name.into(), None, cost)
        };
        let process = ProcessName { rank: Some(rank), pid: rank };
        Costs {
            calls: CostTable::of_process(process, rows.iter().map(row).collect(), None),
            ..Costs::default()
        }
    }

    #[test]
    fn a_process_counts_once_in_the_spread_however_many_entries_it_has() {
        let sum =
            Costs::sum([table(0, &[("a", 3), ("a", 4)]), table(1, &[("a", 5), ("b", 1)])], REPORTED).calls;
        let (row, spread) = (&sum.rows[0], sum.rows[0].spread.unwrap());
        assert_eq!((row.cost.time.as_secs(), row.cost.count, row.cost.bytes), (12, 3, Some(24)));
        assert_eq!((spread.processes, spread.least.as_secs(), spread.most.as_secs()), (2, 5, 7));
        assert_eq!((spread.slowest.rank, sum.other), (Some(0), None));
    }

    #[test]
    fn a_row_that_one_part_has_cut_off_is_a_lower_bound() {
        let cut = |costs| Costs::sum([costs], [2; 3]);
        let parts = [cut(table(0, &[("a", 9), ("b", 8), ("c", 1)])), cut(table(1, &[("a", 2), ("c", 30)]))];
        let sum = Costs::sum(parts, REPORTED).calls;
        let rows: Vec<_> = sum.rows.iter().map(|row| (&*row.name, row.is_partial)).collect();
        assert_eq!(rows, [("c", true), ("a", false), ("b", false)]);
        assert_eq!(sum.total_time().as_secs(), 50);
    }
}
