//! The hooks' side of the spool.

use std::env;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::PathBuf;
use std::str::FromStr;
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};
use gputally_daemon::spool::{self, Note};
use itertools::Itertools;
use rustix::fs::{FlockOperation, Mode};

use crate::view::text::escaped;

/// The size at which the log is rotated.
const MAX_LOG_BYTES: u64 = 1 << 20;

pub struct Spool {
    dir: PathBuf,
}

impl Spool {
    pub fn open(dir: PathBuf) -> Result<Self> {
        // Every user must be able to enter the directories above the spool and the reports, whatever slurmd's mask is.
        rustix::process::umask(Mode::WGRP | Mode::WOTH);
        let made = fs::DirBuilder::new().recursive(true).mode(0o755).create(&dir);
        made.and_then(|()| spool::make_private(&dir))
            .with_context(|| format!("cannot use the spool {}", dir.display()))?;
        Ok(Self { dir })
    }

    /// Records the job's start, and ends any earlier run of it whose Epilog never came.
    pub fn note_start(&self) -> Result<()> {
        let note = note_from_env()?;
        for (path, earlier) in self.of_job(note.job)? {
            match earlier.ended {
                None if earlier.restarts == note.restarts && earlier.uid == note.uid => return Ok(()),
                None => _ = self.write(Some(path), &earlier.end_now())?,
                Some(_) => {}
            }
        }
        self.write(None, &note.start_now()).map(drop)
    }

    /// Records the job's end, and returns the note's path. Slurm may run an Epilog twice, or without a Prolog.
    pub fn note_end(&self) -> Result<PathBuf> {
        let note = note_from_env()?;
        let latest = self.of_job(note.job)?.pop();
        match latest.filter(|(_, known)| known.restarts >= note.restarts || known.ended.is_none()) {
            Some((path, known)) if known.ended.is_some() => Ok(path),
            Some((path, known)) => self.write(Some(path), &known.end_now()),
            None => self.write(None, &note.end_now()),
        }
    }

    /// The notes of the jobs that have ended, the latest first.
    pub fn pending(&self) -> Result<Vec<(PathBuf, Note)>> {
        let ended = self.with_prefix("")?.into_iter().filter(|(_, note)| note.ended.is_some());
        Ok(ended.sorted_by_key(|(_, note)| std::cmp::Reverse(note.ended)).collect())
    }

    /// Locks the spool for working through [`Self::pending`]. `None` if another process has it and `waits` is false.
    pub fn lock(&self, waits: bool) -> Option<File> {
        let file = self.private_file("lock").ok()?;
        let how =
            if waits { FlockOperation::LockExclusive } else { FlockOperation::NonBlockingLockExclusive };
        rustix::fs::flock(&file, how).ok().map(|()| file)
    }

    pub fn log_file(&self) -> io::Result<File> {
        let path = self.dir.join("log");
        if path.metadata().is_ok_and(|found| found.len() > MAX_LOG_BYTES) {
            fs::rename(&path, path.with_extension("old"))?;
        }
        self.private_file("log")
    }

    pub fn log(&self, error: &anyhow::Error) {
        let line = format!("gputally: {}: {}\n", now(), escaped(&format!("{error:#}")));
        let _ = self.log_file().and_then(|mut log| log.write_all(line.as_bytes()));
    }

    fn private_file(&self, name: &str) -> io::Result<File> {
        File::options().append(true).create(true).mode(0o600).open(self.dir.join(name))
    }

    /// The notes of a job's runs, the earliest first.
    fn of_job(&self, job: u64) -> Result<Vec<(PathBuf, Note)>> {
        self.with_prefix(&format!("{job}."))
    }

    fn with_prefix(&self, start: &str) -> Result<Vec<(PathBuf, Note)>> {
        let mut paths = spool::list(&self.dir)?;
        paths.retain(|path| path.file_name().is_some_and(|it| it.to_string_lossy().starts_with(start)));
        Ok(paths.into_iter().filter_map(|path| Some((path.clone(), Note::read(&path).ok()?))).collect())
    }

    /// Writes by renaming, so that the daemon never reads half a note. A temporary file has mode 0600.
    fn write(&self, path: Option<PathBuf>, note: &Note) -> Result<PathBuf> {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos();
        let path = path.unwrap_or_else(|| self.dir.join(format!("{}.{now}.json", note.job)));
        let write = || -> io::Result<_> {
            let mut file = tempfile::NamedTempFile::new_in(&self.dir)?;
            file.write_all(&serde_json::to_vec(note)?)?;
            Ok(file.persist(&path)?)
        };
        write().with_context(|| format!("cannot write {}", path.display()))?;
        Ok(path)
    }
}

/// Adds the time to an error, for the spool's log.
pub fn with_time(error: anyhow::Error) -> anyhow::Error {
    error.context(now())
}

fn now() -> String {
    humantime::format_rfc3339_seconds(SystemTime::now()).to_string()
}

fn env_var<T: FromStr>(name: &str) -> Option<T> {
    env::var(name).ok().filter(|value| !value.is_empty())?.parse().ok()
}

fn required<T: FromStr>(name: &str) -> Result<T> {
    env_var(name).with_context(|| format!("{name} is missing or not valid; this is for slurmd to run"))
}

/// An environment variable whose value becomes one component of a path.
fn file_name(name: &str) -> Result<String> {
    let value: String = required(name)?;
    ensure!(!value.contains('/') && !value.starts_with('.'), "{name} is {value:?}, which cannot name a file");
    Ok(value)
}

fn note_from_env() -> Result<Note> {
    let list = |name| Some(env_var::<String>(name)?.split(',').map(str::to_owned).collect::<Vec<_>>());
    // Slurm names MIG instances by UUID, where its numbers would be ambiguous.
    let is_uuid = |entry: &String| entry.starts_with("GPU-") || entry.starts_with("MIG-");
    let uuids = list("CUDA_VISIBLE_DEVICES").filter(|entries| entries.iter().all(is_uuid));
    Ok(Note {
        job: required("SLURM_JOB_ID")?,
        restarts: env_var("SLURM_JOB_RESTART_COUNT").unwrap_or(0),
        sluid: env_var("SLURM_JOB_SLUID"),
        user: file_name("SLURM_JOB_USER")?,
        uid: required("SLURM_JOB_UID")?,
        gid: required("SLURM_JOB_GID")?,
        node: file_name("SLURMD_NODENAME")?,
        nodes: env_var("SLURM_JOB_NUM_NODES").filter(|&count| count > 0),
        devices: uuids.or_else(|| list("SLURM_JOB_GPUS")),
        started: None,
        ended: None,
        uptimes: spool::Uptimes::default(),
    })
}
