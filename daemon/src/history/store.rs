//! The database file: its schema, and writing.

use std::cell::RefCell;
use std::collections::HashSet;
use std::fs::{DirBuilder, File};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use flate2::Compression;
use flate2::write::GzEncoder;
use gputally_model::report::{Event, Job};
use rusqlite::{Connection, ErrorCode, OpenFlags, OptionalExtension, params};
use rustix::fs::{FlockOperation, OFlags};
use serde::Serialize;

use super::calendar::Calendar;
use crate::os::steady_clock::{SteadyClock, boot_id, unix_micros, uptime};

const FILE: &str = "history.db";
/// SQLite's `application_id`: "GTLY".
const APPLICATION_ID: i32 = 0x4754_4c59;
/// How often the calendar is saved while nothing else is.
const CALENDAR_EVERY: Duration = Duration::from_secs(60);
/// Entry N takes the schema from version N to N + 1. One that has been released never changes.
const MIGRATIONS: [&str; 2] = [
    "
    CREATE TABLE jobs (
        number INTEGER PRIMARY KEY AUTOINCREMENT,
        record INTEGER NOT NULL UNIQUE,
        id TEXT NOT NULL,
        uid INTEGER NOT NULL,
        boot TEXT NOT NULL,
        running INTEGER NOT NULL,
        until_us INTEGER NOT NULL,
        summary BLOB NOT NULL,
        detail BLOB NOT NULL,
        state BLOB NOT NULL,
        alias TEXT
    );
    CREATE INDEX jobs_by_id ON jobs (id, record);
    CREATE INDEX jobs_by_alias ON jobs (alias) WHERE alias IS NOT NULL;
    CREATE INDEX jobs_by_time ON jobs (until_us);
    CREATE TABLE events (
        sequence INTEGER PRIMARY KEY,
        time_us INTEGER NOT NULL,
        owner INTEGER,
        body TEXT NOT NULL
    );
    CREATE INDEX events_by_time ON events (time_us);
",
    "
    ALTER TABLE events ADD COLUMN boot TEXT NOT NULL DEFAULT 'unknown';
    DROP INDEX jobs_by_time;
    DROP INDEX events_by_time;
    CREATE INDEX jobs_by_boot ON jobs (boot, until_us);
    CREATE INDEX events_by_boot ON events (boot, time_us);
    CREATE INDEX events_of_health ON events (sequence) WHERE instr(body, '\"DeviceHealth\"');
    CREATE TABLE calendar (only INTEGER PRIMARY KEY, body TEXT NOT NULL);
",
];

/// A job as it is stored, in steady time.
#[derive(Clone)]
pub(crate) struct Checkpoint {
    pub view: Arc<Job>,
    /// The collector's state for the job, as JSON, from which a new daemon continues it.
    /// An `Arc<[u8]>` would take a copy, of up to a few hundred megabytes.
    pub state: Arc<Vec<u8>>,
}

/// Why the database cannot be used. Each message is a clause that names the fix, if there is one.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Failure {
    #[error("{0}; check the state directory")]
    File(#[from] io::Error),
    #[error("{0}")]
    Sqlite(rusqlite::Error),
    #[error("the disk is full; free some space")]
    Full,
    #[error("another daemon has it; give each its own --state-dir")]
    InUse,
    #[error("it is another program's database; move it away")]
    Foreign,
    #[error("its schema is version {0}, from a later gputally; upgrade, or move it away")]
    Newer(usize),
}

impl From<rusqlite::Error> for Failure {
    fn from(error: rusqlite::Error) -> Self {
        if error.sqlite_error_code() == Some(ErrorCode::DiskFull) { Self::Full } else { Self::Sqlite(error) }
    }
}

impl Failure {
    pub(super) fn is_damage(&self) -> bool {
        let Self::Sqlite(error) = self else { return false };
        matches!(error.sqlite_error_code(), Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase))
    }
}

pub(crate) struct Store {
    pub(super) database: Connection,
    /// Tells this boot from others, whose clocks and process IDs mean nothing now.
    pub(super) boot: String,
    /// The rows are stamped in their boots' steady time, which this relates to the date.
    pub(super) calendar: Calendar,
    calendar_saved: Option<Instant>,
    /// The file's size when nothing could be deleted to make it fit, and when that was.
    pub(super) oversize: Option<(u64, Instant)>,
    /// The records and sequence numbers of rows that could not be decoded.
    pub(super) damaged: RefCell<HashSet<i64>>,
    inode: u64,
    /// The lock is on a file of its own, since on NFS one on the database would shut SQLite out.
    _lock: File,
}

impl Store {
    pub(super) fn path(directory: &Path) -> PathBuf {
        directory.join(FILE)
    }

    pub(super) fn open(directory: &Path) -> Result<Self, Failure> {
        DirBuilder::new().recursive(true).mode(0o700).create(directory)?;
        let path = Self::path(directory);
        // The file holds every user's jobs, and SQLite would make it readable by all.
        let mut options = File::options();
        options.write(true).create(true).mode(0o600).custom_flags(OFlags::NONBLOCK.bits().cast_signed());
        let lock = options.open(directory.join(format!("{FILE}.lock")))?;
        if rustix::fs::flock(&lock, FlockOperation::NonBlockingLockExclusive) == Err(rustix::io::Errno::AGAIN)
        {
            return Err(Failure::InUse);
        }
        let inode = options.open(&path)?.metadata()?.ino();
        let mut database = Connection::open_with_flags(&path, OpenFlags::SQLITE_OPEN_READ_WRITE)?;
        database.busy_timeout(Duration::from_secs(1))?;
        database.pragma_update(None, "cache_size", -512)?;
        // The daemon may have no temporary directory to sort in.
        database.pragma_update(None, "temp_store", "memory")?;
        migrate(&mut database)?;
        let boot = boot_id();
        let calendar = read_calendar(&database, &boot)?;
        Ok(Self {
            database,
            boot,
            calendar,
            calendar_saved: None,
            oversize: None,
            damaged: RefCell::default(),
            inode,
            _lock: lock,
        })
    }

    /// Whether the file has been deleted or replaced, after which SQLite refuses to write.
    pub(super) fn has_moved(&self, directory: &Path) -> bool {
        let found = Self::path(directory).metadata();
        found.map_or_else(|error| error.kind() == io::ErrorKind::NotFound, |file| file.ino() != self.inode)
    }

    /// Renames a damaged database and its journal to an unused name.
    pub(super) fn set_aside(directory: &Path) -> io::Result<PathBuf> {
        let mut names = (1..).map(|count: u32| format!("{FILE}.damaged-{count}"));
        let name = names.find(|name| directory.join(name).symlink_metadata().is_err()).unwrap_or_default();
        std::fs::rename(Self::path(directory), directory.join(&name))?;
        let journal = |name: &str| directory.join(format!("{name}-journal"));
        let _ = std::fs::rename(journal(FILE), journal(&name));
        Ok(directory.join(name))
    }

    /// Writes all or nothing.
    pub(super) fn write(
        &mut self,
        jobs: &[Checkpoint],
        events: &[Arc<Event>],
        clock: SteadyClock,
        keep_for: Duration,
    ) -> Result<(), Failure> {
        let is_due = !jobs.is_empty()
            || !events.is_empty()
            || self.calendar.clock(&self.boot) != Some(clock)
            || self.calendar_saved.is_none_or(|saved| saved.elapsed() >= CALENDAR_EVERY);
        let (transaction, mut calendar) = (self.database.transaction()?, self.calendar.clone());
        if let Some(earlier) = calendar.split(&self.boot, clock) {
            transaction.execute("UPDATE jobs SET boot = ?1 WHERE boot = ?2", [&earlier, &self.boot])?;
            transaction.execute("UPDATE events SET boot = ?1 WHERE boot = ?2", [&earlier, &self.boot])?;
        }
        calendar.advance(&self.boot, clock, uptime(), keep_for);
        if is_due {
            let body = serde_json::to_string(&calendar).map_err(io::Error::from)?;
            transaction.execute("INSERT OR REPLACE INTO calendar VALUES (0, ?1)", [body])?;
        }
        for Checkpoint { view, state } in jobs {
            let mut compressor = compressor();
            compressor.write_all(state)?;
            transaction.execute(
                "INSERT INTO jobs (record, id, uid, boot, running, until_us, summary, detail, state, alias)
                 VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10)
                 ON CONFLICT (record) DO UPDATE
                 SET id = ?2, uid = ?3, running = ?5, until_us = ?6, summary = ?7, detail = ?8, state = ?9, alias = ?10",
                params![
                    view.record,
                    view.id.as_str(),
                    view.uid,
                    self.boot,
                    view.ended.is_none(),
                    unix_micros(view.ended.unwrap_or(view.updated)),
                    compress(&view.summary())?,
                    compress(view)?,
                    compressor.finish()?,
                    view.alias.as_deref(),
                ],
            )?;
        }
        for event in events {
            let body = serde_json::to_string(event).map_err(io::Error::from)?;
            transaction.execute(
                "INSERT OR REPLACE INTO events VALUES (?1, ?2, ?3, ?4, ?5)",
                params![event.sequence, unix_micros(event.time), event.owner, body, self.boot],
            )?;
        }
        transaction.commit()?;
        self.calendar = calendar;
        self.calendar_saved = is_due.then(Instant::now).or(self.calendar_saved);
        Ok(())
    }
}

/// A calendar that is missing or damaged is rebuilt from the rows' timestamps.
fn read_calendar(database: &Connection, this_boot: &str) -> Result<Calendar, Failure> {
    let decode = |row: &rusqlite::Row| {
        Ok(row.get_ref(0)?.as_bytes().ok().and_then(|it| serde_json::from_slice(it).ok()))
    };
    let stored = database.query_row("SELECT body FROM calendar", [], decode).optional()?;
    let mut calendar: Calendar = stored.flatten().unwrap_or_default();
    let mut query = database.prepare(
        "SELECT boot, max(latest) FROM (SELECT boot, max(until_us) AS latest FROM jobs GROUP BY boot
         UNION ALL SELECT boot, max(time_us) FROM events GROUP BY boot) GROUP BY boot",
    )?;
    calendar.include(query.query_map([], |row| row.try_into())?.collect::<Result<_, _>>()?, this_boot);
    Ok(calendar)
}

fn migrate(database: &mut Connection) -> Result<(), Failure> {
    let (application, version, tables): (i32, usize, u64) = database.query_row(
        "SELECT application_id, max(user_version, 0), (SELECT count(*) FROM sqlite_schema)
         FROM pragma_application_id, pragma_user_version",
        [],
        |row| row.try_into(),
    )?;
    if application != APPLICATION_ID && (application, version, tables) != (0, 0, 0) {
        return Err(Failure::Foreign);
    }
    let steps = MIGRATIONS.get(version..).ok_or(Failure::Newer(version))?;
    if version == 0 {
        database.pragma_update(None, "auto_vacuum", "full")?;
    }
    if !steps.is_empty() {
        let transaction = database.transaction()?;
        steps.iter().try_for_each(|step| transaction.execute_batch(step))?;
        transaction.pragma_update(None, "application_id", APPLICATION_ID)?;
        transaction.pragma_update(None, "user_version", MIGRATIONS.len())?;
        transaction.commit()?;
    }
    Ok(())
}

/// Gzip, whose checksum shows the damage that SQLite does not.
fn compressor() -> GzEncoder<Vec<u8>> {
    GzEncoder::new(Vec::new(), Compression::fast())
}

fn compress(value: &impl Serialize) -> io::Result<Vec<u8>> {
    let mut text = BufWriter::new(compressor());
    serde_json::to_writer(&mut text, value)?;
    text.into_inner()?.finish()
}
