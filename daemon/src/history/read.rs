//! Queries on the database. One that would take long returns what it has, and the key from which to continue.

use std::io::Read;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use flate2::read::GzDecoder;
use gputally_model::report::{Event, Job};
use rusqlite::{Row, params};

use super::store::{Checkpoint, Failure, Store};
use crate::os::steady_clock::{Correction, SteadyClock, micros, unix_micros, uptime};

const MAX_QUERY_TIME: Duration = Duration::from_millis(500);
/// The longest time from a daemon's first reading of the clock to its collector's start.
const MAX_START_TIME: Duration = Duration::from_secs(60);
/// The ended jobs that a new daemon takes back into memory, where a new process can continue them.
/// Users take turns, so that one user's many jobs leave room for the others'.
const MAX_RESTORED_ENDED: u32 = 64;
/// How many health events a new daemon searches for each device's last state.
const MAX_HEALTH_EVENTS: u32 = 100_000;
/// Whether the user in `?1`, or anyone if that is null, has a later job with the same ID.
const SUPERSEDED: &str = "EXISTS (SELECT 1 FROM jobs AS later
    WHERE later.id = jobs.id AND later.record > jobs.record AND coalesce(later.uid = ?1, TRUE))";

/// Whether the job began after the snapshot that was taken at `:taken`, in this `:boot`. It is missing from
/// that snapshot, and must not pass for one that an earlier daemon left running. The two parameters come last.
const TOO_NEW: &str = "running AND record > :taken AND boot = :boot";

/// The state that an earlier daemon left.
#[derive(Default)]
pub(crate) struct Restored {
    /// The jobs of this boot that were running, and the latest that had ended. The newest is first.
    pub jobs: Vec<Checkpoint>,
    /// The latest changes of devices' health, oldest first.
    pub health: Vec<Event>,
    /// The clock in whose steady time `jobs` are.
    pub clock: Option<SteadyClock>,
    pub latest_record: u64,
    pub latest_sequence: u64,
}

/// One page of a list.
pub(crate) struct Batch<T, K> {
    pub items: Vec<T>,
    /// The key of the last row that was looked at, unless the list has ended.
    pub stopped_at: Option<K>,
}

/// A job that is no longer in memory.
pub(crate) struct StoredJob {
    /// The row's number, which tells the job from others with its ID.
    pub number: u64,
    pub superseded: bool,
    pub job: Job,
}

/// The jobs that one answer may draw on.
#[derive(Clone, Copy)]
pub(crate) struct Scope {
    /// The user whose jobs are visible; `None` for everyone's.
    pub uid: Option<u32>,
    /// The time of the snapshot that has the running jobs.
    pub taken: SystemTime,
}

pub(crate) struct JobFilter {
    pub scope: Scope,
    /// The ID and record after which the list starts. The list is sorted by them.
    pub after: (String, u64),
    pub ended_after: SystemTime,
    /// Whether the jobs need their processes and timelines.
    pub in_full: bool,
    pub limit: usize,
}

impl Store {
    pub(super) fn restore(&self, keep_for: Duration) -> Result<Restored, Failure> {
        let stored = self.calendar.clock(&self.boot).filter(|_| !self.boot.is_empty());
        let mut clock = stored.unwrap_or_else(SteadyClock::new);
        clock.follow();
        let oldest = unix_micros(clock.at(uptime())).saturating_sub(micros(keep_for));
        let (latest_record, latest_sequence) = self.database.query_row(
            "SELECT (SELECT coalesce(max(record), 0) FROM jobs), (SELECT coalesce(max(sequence), 0) FROM events)",
            [],
            |row| <(u64, u64)>::try_from(row),
        )?;
        // A daemon tells clients the time of its start as a sequence number, even if it stores no event.
        let announced = self.calendar.latest_before(&self.boot).saturating_add(micros(MAX_START_TIME));
        let latest_sequence = latest_sequence.max(announced.cast_unsigned());
        let mut query = self.database.prepare(
            "SELECT record, detail, state FROM jobs WHERE boot = ?1 AND boot != '' AND (running OR number IN
                (SELECT number FROM jobs WHERE boot = ?1 AND NOT running AND until_us > ?3
                 ORDER BY row_number() OVER (PARTITION BY uid ORDER BY until_us DESC), until_us DESC LIMIT ?2))
             ORDER BY record DESC",
        )?;
        let (mut rows, mut jobs) = (query.query(params![self.boot, MAX_RESTORED_ENDED, oldest])?, Vec::new());
        while let Some(row) = rows.next()? {
            let job = decode_job(row, 1).zip(decompress(row, 2));
            let job = job.map(|(view, state)| Checkpoint { view: Arc::new(view), state: state.into() });
            jobs.extend(self.note_damage(row, job));
        }
        let mut query = self.database.prepare(
            "SELECT body, boot FROM events WHERE instr(body, '\"DeviceHealth\"') ORDER BY sequence DESC LIMIT ?1",
        )?;
        let event = |row: &Row| {
            let boot: String = row.get(1)?;
            let correction =
                if boot == self.boot { clock.correction } else { self.calendar.correction(&boot) };
            Ok(decode_event(row, 0).map(|event| correction.apply_to_event(event)))
        };
        let health = query.query_map([MAX_HEALTH_EVENTS], event)?.filter_map(Result::transpose);
        let mut health = health.collect::<Result<Vec<_>, _>>()?;
        health.reverse();
        Ok(Restored { jobs, health, clock: Some(clock), latest_record, latest_sequence })
    }

    /// The jobs that pass the filter, and whose records are `wanted`.
    pub fn jobs(
        &self,
        filter: &JobFilter,
        wanted: impl Fn(u64) -> bool,
    ) -> Result<Batch<StoredJob, (String, u64)>, Failure> {
        let mut query = self.database.prepare(&format!(
            "SELECT record, {}, number, {SUPERSEDED}, boot, id, until_us FROM jobs
             WHERE (id, record) > (?2, ?3) AND until_us > ?4 AND coalesce(uid = ?1, TRUE) AND NOT ({TOO_NEW})
             ORDER BY id, record",
            if filter.in_full { "detail" } else { "summary" }
        ))?;
        let JobFilter { scope: Scope { uid, taken }, after: (id, record), ended_after, .. } = filter;
        let (earliest, taken) = (self.earliest_stamp(*ended_after), self.steady_micros(*taken));
        let rows = query.query(params![uid, id, signed(*record), earliest, taken, self.boot])?;
        batch(rows, filter.limit, |row| {
            let (record, until) =
                (row.get(0)?, row.get::<_, i64>(6)?.saturating_add(self.correction(row, 4)?.0));
            let is_wanted = wanted(record) && until.max(1) > unix_micros(*ended_after);
            Ok(((row.get(5)?, record), if is_wanted { self.stored(row)? } else { None }))
        })
    }

    /// The job with this ID and number, or else the latest with this ID or alias.
    pub fn job(&self, id: &str, number: Option<u64>, scope: Scope) -> Result<Option<StoredJob>, Failure> {
        let mut query = self.database.prepare(&format!(
            "SELECT record, detail, number, {SUPERSEDED}, boot FROM jobs
             WHERE (id = ?2 OR alias = ?2) AND coalesce(number = ?3, TRUE) AND coalesce(uid = ?1, TRUE) AND NOT ({TOO_NEW})
             ORDER BY record DESC LIMIT 1"
        ))?;
        let taken = self.steady_micros(scope.taken);
        let mut rows = query.query(params![scope.uid, id, number.map(signed), taken, self.boot])?;
        Ok(rows.next()?.map(|row| self.stored(row)).transpose()?.flatten())
    }

    /// The `wanted` events after the first sequence number, up to the second, and after `time`.
    pub fn events(
        &self,
        (after, until): (u64, u64),
        time: SystemTime,
        limit: usize,
        wanted: impl Fn(&Event) -> bool,
    ) -> Result<Batch<Arc<Event>, u64>, Failure> {
        let mut query = self.database.prepare(
            "SELECT sequence, body, boot FROM events WHERE sequence > ?1 AND sequence <= ?2 AND +time_us >= ?3
             ORDER BY sequence",
        )?;
        batch(query.query(params![signed(after), signed(until), self.earliest_stamp(time)])?, limit, |row| {
            let correction = self.correction(row, 2)?;
            let event = decode_event(row, 1).map(|event| correction.apply_to_event(event));
            Ok((row.get(0)?, self.note_damage(row, event).filter(&wanted).map(Arc::new)))
        })
    }

    fn stored(&self, row: &Row) -> rusqlite::Result<Option<StoredJob>> {
        let (record, number, superseded) = (row.get(0)?, row.get(2)?, row.get(3)?);
        let correction = self.correction(row, 4)?;
        Ok(self.note_damage(row, decode_job(row, 1)).map(|job| StoredJob {
            number,
            superseded,
            job: Job { record, ..correction.apply_to_job(job.cut_short()) },
        }))
    }

    /// The correction for the boot in this column.
    fn correction(&self, row: &Row, column: usize) -> rusqlite::Result<Correction> {
        Ok(self.calendar.correction(row.get_ref(column)?.as_str()?))
    }

    /// A row with an earlier stamp is from before `time`, whichever boot it has.
    fn earliest_stamp(&self, time: SystemTime) -> i64 {
        unix_micros(time).saturating_sub(self.calendar.greatest_correction())
    }

    /// This boot's stamp for `time`.
    fn steady_micros(&self, time: SystemTime) -> i64 {
        unix_micros(self.calendar.correction(&self.boot).undo(time))
    }

    /// Records the row, by its first column, as damaged if nothing was decoded from it.
    fn note_damage<T>(&self, row: &Row, decoded: Option<T>) -> Option<T> {
        self.damaged.borrow_mut().extend(row.get::<_, i64>(0).ok().filter(|_| decoded.is_none()));
        decoded
    }
}

fn batch<T, K>(
    mut rows: rusqlite::Rows,
    limit: usize,
    read: impl Fn(&Row) -> rusqlite::Result<(K, Option<T>)>,
) -> Result<Batch<T, K>, Failure> {
    let (mut items, mut last, began) = (Vec::new(), None, Instant::now());
    while let Some(row) = rows.next()? {
        if last.is_some() && (items.len() >= limit || began.elapsed() > MAX_QUERY_TIME) {
            return Ok(Batch { items, stopped_at: last });
        }
        let (key, item) = read(row)?;
        last = Some(key);
        items.extend(item);
    }
    Ok(Batch { items, stopped_at: None })
}

fn signed(number: u64) -> i64 {
    number.try_into().unwrap_or(i64::MAX)
}

fn decompress(row: &Row, column: usize) -> Option<Vec<u8>> {
    let mut text = Vec::new();
    GzDecoder::new(row.get_ref(column).ok()?.as_blob().ok()?).read_to_end(&mut text).ok()?;
    Some(text)
}

fn decode_job(row: &Row, column: usize) -> Option<Job> {
    serde_json::from_slice(&decompress(row, column)?).ok()
}

fn decode_event(row: &Row, column: usize) -> Option<Event> {
    serde_json::from_slice(row.get_ref(column).ok()?.as_bytes().ok()?).ok()
}
