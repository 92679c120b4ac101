//! The database file: its schema, writing, and retention.

use std::cell::RefCell;
use std::collections::HashSet;
use std::fs::{DirBuilder, File};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use flate2::Compression;
use flate2::write::GzEncoder;
use rusqlite::{Connection, ErrorCode, OpenFlags, params};
use rustix::fs::{FlockOperation, OFlags};
use serde::Serialize;

use super::Checkpoint;
use crate::snapshot::Event;

const FILE: &str = "history.db";
/// "GTLY".
const APPLICATION: i32 = 0x4754_4c59;
/// Entry N takes the schema from version N to N + 1. One that has been released never changes.
const MIGRATIONS: [&str; 1] = ["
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
"];

/// Why the database cannot be used. Each is a clause that names the cure, if there is one.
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
    /// The records and sequence numbers of rows that could not be decoded.
    pub(super) damaged: RefCell<HashSet<i64>>,
    inode: u64,
    /// The lock is on a file of its own, since on NFS one on the database would shut SQLite out.
    _claim: File,
}

impl Store {
    pub(super) fn path(directory: &Path) -> PathBuf {
        directory.join(FILE)
    }

    pub(super) fn open(directory: &Path) -> Result<Self, Failure> {
        DirBuilder::new().recursive(true).mode(0o700).create(directory)?;
        let path = Self::path(directory);
        // It holds every user's jobs, and SQLite would make it readable for all.
        let mut options = File::options();
        options.write(true).create(true).mode(0o600).custom_flags(OFlags::NONBLOCK.bits().cast_signed());
        let claim = options.open(directory.join(format!("{FILE}.lock")))?;
        if rustix::fs::flock(&claim, FlockOperation::NonBlockingLockExclusive)
            == Err(rustix::io::Errno::AGAIN)
        {
            return Err(Failure::InUse);
        }
        let inode = options.open(&path)?.metadata()?.ino();
        let mut database = Connection::open_with_flags(&path, OpenFlags::SQLITE_OPEN_READ_WRITE)?;
        database.busy_timeout(Duration::from_secs(1))?;
        database.pragma_update(None, "cache_size", -512)?;
        migrate(&mut database)?;
        let boot = procfs::sys::kernel::random::boot_id().unwrap_or_default();
        Ok(Self { database, boot, damaged: RefCell::default(), inode, _claim: claim })
    }

    /// Whether its file has been deleted or replaced, after which SQLite refuses to write.
    pub(super) fn has_moved(&self, directory: &Path) -> bool {
        let found = Self::path(directory).metadata();
        found.map_or_else(|error| error.kind() == io::ErrorKind::NotFound, |file| file.ino() != self.inode)
    }

    /// Gives a damaged database a name that no file has, with its journal.
    pub(super) fn set_aside(directory: &Path) -> io::Result<PathBuf> {
        let mut names = (1..).map(|count: u32| format!("{FILE}.damaged-{count}"));
        let name = names.find(|name| directory.join(name).symlink_metadata().is_err()).unwrap_or_default();
        std::fs::rename(Self::path(directory), directory.join(&name))?;
        let _ = std::fs::rename(
            directory.join(format!("{FILE}-journal")),
            directory.join(format!("{name}-journal")),
        );
        Ok(directory.join(name))
    }

    pub(super) fn unreadable(&self) -> usize {
        self.damaged.borrow().len()
    }

    /// Writes all or nothing.
    pub(super) fn write(&mut self, jobs: &[Checkpoint], events: &[Arc<Event>]) -> Result<(), Failure> {
        let transaction = self.database.transaction()?;
        for Checkpoint { view, state } in jobs {
            let mut packer = packer();
            packer.write_all(state)?;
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
                    micros(view.ended.unwrap_or(view.updated)),
                    pack(&view.summary())?,
                    pack(view)?,
                    packer.finish()?,
                    view.alias.as_deref(),
                ],
            )?;
        }
        for event in events {
            let body = serde_json::to_string(event).map_err(io::Error::from)?;
            transaction.execute(
                "INSERT OR REPLACE INTO events VALUES (?1, ?2, ?3, ?4)",
                params![event.sequence, micros(event.time), event.owner, body],
            )?;
        }
        Ok(transaction.commit()?)
    }

    /// Deletes what is from before `oldest`, and then the oldest of the rest until the file fits.
    pub(super) fn prune(&mut self, oldest: SystemTime, most_bytes: u64) -> Result<(), Failure> {
        const SIZE: &str = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size";
        const TIMES: &str = "SELECT until_us AS time FROM jobs WHERE NOT (running AND boot = ?1)
                             UNION ALL SELECT time_us FROM events";
        self.delete_until(micros(oldest))?;
        while self.database.query_row(SIZE, [], |row| row.get::<_, u64>(0))? > most_bytes {
            let query = format!(
                "SELECT max(time) FROM ({TIMES} ORDER BY time LIMIT 1 + (SELECT count(*) FROM ({TIMES})) / 20)"
            );
            let Some(time) = self.database.query_row(&query, [&self.boot], |row| row.get(0))? else { break };
            self.delete_until(time)?;
        }
        Ok(())
    }

    /// The checkpoints of running jobs stay.
    fn delete_until(&mut self, time: i64) -> Result<(), Failure> {
        let transaction = self.database.transaction()?;
        transaction.execute(
            "DELETE FROM jobs WHERE until_us <= ?2 AND NOT (running AND boot = ?1)",
            params![self.boot, time],
        )?;
        transaction.execute("DELETE FROM events WHERE time_us <= ?1", [time])?;
        Ok(transaction.commit()?)
    }
}

fn migrate(database: &mut Connection) -> Result<(), Failure> {
    let (application, version, tables): (i32, usize, u64) = database.query_row(
        "SELECT application_id, max(user_version, 0), (SELECT count(*) FROM sqlite_schema)
         FROM pragma_application_id, pragma_user_version",
        [],
        |row| row.try_into(),
    )?;
    if application != APPLICATION && (application, version, tables) != (0, 0, 0) {
        return Err(Failure::Foreign);
    }
    let steps = MIGRATIONS.get(version..).ok_or(Failure::Newer(version))?;
    if version == 0 {
        database.pragma_update(None, "auto_vacuum", "full")?;
    }
    if !steps.is_empty() {
        let transaction = database.transaction()?;
        steps.iter().try_for_each(|step| transaction.execute_batch(step))?;
        transaction.pragma_update(None, "application_id", APPLICATION)?;
        transaction.pragma_update(None, "user_version", MIGRATIONS.len())?;
        transaction.commit()?;
    }
    Ok(())
}

pub(super) fn micros(time: SystemTime) -> i64 {
    let since = time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
    since.as_micros().try_into().unwrap_or(i64::MAX)
}

/// Gzip, whose checksum shows the damage that SQLite does not.
fn packer() -> GzEncoder<Vec<u8>> {
    GzEncoder::new(Vec::new(), Compression::fast())
}

fn pack(value: &impl Serialize) -> io::Result<Vec<u8>> {
    let mut text = BufWriter::new(packer());
    serde_json::to_writer(&mut text, value)?;
    text.into_inner()?.finish()
}
