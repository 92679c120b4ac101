//! Deletes jobs and events: for their age, and then for the file's size. Running jobs' checkpoints stay.

use std::collections::HashMap;
use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use rusqlite::params;

use super::quota::{Eviction, QuotaHolder, QuotaHolders};
use super::store::{Failure, Store};

/// The percentage of `max_size` that an eviction leaves, so that the next is not due at once.
const FILL_PERCENT: u64 = 95;
/// While running jobs' checkpoints keep the file too big, it is searched this often unless it grows.
const SEARCH_EVERY: Duration = Duration::from_secs(60);
/// About the bytes that a row takes beside its JSON, with its entries in the indexes.
const ROW_OVERHEAD: u64 = 200;

/// What has been deleted for lack of space.
#[derive(Clone, Copy, Default)]
pub(crate) struct Evicted {
    pub jobs: u64,
    pub events: u64,
    /// The holder with the most data at the latest eviction.
    pub greatest_holder: Option<QuotaHolder>,
}

/// A job's or an event's row.
struct RowInfo {
    is_job: bool,
    key: i64,
    holder: QuotaHolder,
    bytes: u64,
    is_running: bool,
}

impl Store {
    pub(super) fn delete_old(&mut self, keep_for: Duration) -> Result<(), Failure> {
        let (cutoffs, transaction) = (self.calendar.cutoffs(keep_for), self.database.transaction()?);
        for (boot, cutoff) in &cutoffs {
            transaction.execute(
                "DELETE FROM jobs WHERE boot = ?1 AND until_us <= ?2 AND NOT (running AND boot = ?3)",
                params![boot, cutoff, self.boot],
            )?;
            transaction
                .execute("DELETE FROM events WHERE boot = ?1 AND time_us <= ?2", params![boot, cutoff])?;
        }
        transaction.commit()?;
        self.calendar.forget(&cutoffs);
        Ok(())
    }

    /// Deletes from whoever holds most until the file fits, and adds that to `evicted`.
    pub(super) fn make_room(&mut self, max_size: u64, evicted: &mut Evicted) -> Result<(), Failure> {
        const SIZE: &str = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size";
        let target = max_size / 100 * FILL_PERCENT;
        self.oversize.take_if(|(_, since)| since.elapsed() >= SEARCH_EVERY);
        loop {
            let size: u64 = self.database.query_row(SIZE, [], |row| row.get(0))?;
            if size <= self.oversize.map_or(max_size, |(size, _)| size + (max_size - target)) {
                return Ok(());
            }
            self.oversize = (!self.evict(target, size, evicted)?).then(|| (size, Instant::now()));
        }
    }

    /// Shrinks the rows by the ratio of `target` to `size`. Returns whether any was deleted.
    fn evict(&mut self, target: u64, size: u64, evicted: &mut Evicted) -> Result<bool, Failure> {
        let mut held = HashMap::<_, u64>::new();
        self.visit(|info| {
            *held.entry(info.holder).or_default() += info.bytes;
            ControlFlow::Continue(())
        })?;
        let budget = u128::from(held.values().sum::<u64>()) * u128::from(target) / u128::from(size);
        let mut eviction = Eviction::new(held, budget.try_into().unwrap_or(u64::MAX));
        let (greatest_holder, mut jobs, mut events) = (eviction.greatest_holder(), Vec::new(), Vec::new());
        self.visit(|info| {
            if !info.is_running && eviction.takes(info.holder, info.bytes) {
                if info.is_job { &mut jobs } else { &mut events }.push(info.key);
            }
            if eviction.is_done() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        })?;
        let transaction = self.database.transaction()?;
        for (table, keys) in [("jobs", &jobs), ("events", &events)] {
            let mut delete = transaction.prepare(&format!("DELETE FROM {table} WHERE rowid = ?1"))?;
            keys.iter().try_for_each(|key| delete.execute([key]).map(drop))?;
        }
        transaction.commit()?;
        evicted.jobs += jobs.len() as u64;
        evicted.events += events.len() as u64;
        evicted.greatest_holder = greatest_holder;
        Ok(jobs.len() + events.len() > 0)
    }

    /// Passes the rows to `visitor`, oldest first.
    fn visit(&self, mut visitor: impl FnMut(RowInfo) -> ControlFlow<()>) -> Result<(), Failure> {
        let holders = QuotaHolders::current();
        let mut query = self.database.prepare(
            "SELECT until_us, TRUE, number, uid, FALSE, length(summary) + length(detail) + length(state), running
             FROM jobs WHERE boot = ?1
             UNION ALL
             SELECT time_us, FALSE, sequence, owner, instr(body, '\"Xid\"'), octet_length(body), FALSE
             FROM events WHERE boot = ?1
             ORDER BY 1",
        )?;
        for boot in self.calendar.boots() {
            let mut rows = query.query([boot])?;
            while let Some(row) = rows.next()? {
                let info = RowInfo {
                    is_job: row.get(1)?,
                    key: row.get(2)?,
                    holder: holders.of_row(row.get(3)?, row.get(4)?),
                    bytes: ROW_OVERHEAD + row.get::<_, u64>(5)?,
                    is_running: row.get(6)? && boot == self.boot,
                };
                if visitor(info).is_break() {
                    return Ok(());
                }
            }
        }
        Ok(())
    }
}
