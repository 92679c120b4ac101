//! Carries the notes of Slurm's hooks to the collector, on a thread of its own.

use std::collections::HashMap;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use tracing::warn;

use super::directory::{list, make_private};
use super::note::Note;
use crate::commands::{CommandError, JobCommand};
use crate::handles::Handles;
use crate::history::Scope;
use crate::os::steady_clock::uptime;

/// How often a spool that cannot be watched is looked at, and a note that had to wait is offered again.
const PERIOD: Timespec = Timespec { tv_sec: 1, tv_nsec: 0 };
/// How often a spool that is watched is looked for, in case its watch has been lost.
const QUIET_PERIOD: Timespec = Timespec { tv_sec: 10, tv_nsec: 0 };
/// The time in which a daemon that was held up takes the segments that have queued, before it ends their jobs.
const CATCH_UP_TIME: Duration = Duration::from_millis(500);
const CHANGES: WatchFlags = WatchFlags::MOVED_TO.union(WatchFlags::ATTRIB).union(WatchFlags::MOVE_SELF);

/// Follows the spool until the collector stops.
pub(crate) fn follow(directory: PathBuf, handles: Handles) -> io::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build()?;
    let mut follower = Follower { directory, handles, done: HashMap::new(), problem: String::new() };
    let run = move || {
        // Only a daemon that runs as root can do this. For any other, the package and the hooks do.
        let _ = make_private(&follower.directory);
        let mut watcher = None;
        // The first Prolog after a boot makes the directory.
        let mut above = follower.directory.parent().and_then(|parent| watch(parent, WatchFlags::CREATE).ok());
        let mut is_due = true;
        while follower.handles.alive.has_changed().is_ok() {
            if watcher.is_none() && follower.directory.exists() {
                (watcher, above, is_due) = (watch(&follower.directory, CHANGES).ok(), None, true);
            }
            is_due = is_due && !runtime.block_on(follower.read());
            if wait(watcher.as_ref().or(above.as_ref()), is_due) {
                is_due = true;
                // The directory may have been replaced, and a watch stays with the old one.
                watcher = watcher.filter(|it| inotify::add_watch(it, &follower.directory, CHANGES).is_ok());
            }
        }
    };
    std::thread::Builder::new().name("spool".into()).spawn(run).map(drop)
}

fn watch(directory: &Path, events: WatchFlags) -> io::Result<OwnedFd> {
    let watcher = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?;
    inotify::add_watch(&watcher, directory, events)?;
    Ok(watcher)
}

/// Says whether the spool has changed.
fn wait(watcher: Option<&OwnedFd>, is_due: bool) -> bool {
    let mut ready: Vec<_> = watcher.map(|it| PollFd::new(it, PollFlags::IN)).into_iter().collect();
    let period = if is_due || watcher.is_none() { PERIOD } else { QUIET_PERIOD };
    let _ = rustix::event::poll(&mut ready, Some(&period));
    watcher.is_some_and(|it| rustix::io::read(it, &mut [MaybeUninit::<u8>::uninit(); 4096]).is_ok())
}

struct Follower {
    directory: PathBuf,
    handles: Handles,
    /// The version of each note that has been dealt with.
    done: HashMap<PathBuf, (u64, i64, i64)>,
    /// What was last logged about the directory.
    problem: String,
}

impl Follower {
    /// Offers the notes that have changed, and says whether none is left waiting.
    async fn read(&mut self) -> bool {
        let paths = list(&self.directory).unwrap_or_else(|error| {
            let is_denied = error.kind() == io::ErrorKind::PermissionDenied;
            let advice = if is_denied {
                "; give the daemon CAP_DAC_READ_SEARCH, as gputally.service does"
            } else {
                ""
            };
            let problem = format!("Slurm's spool {} is not used: {error}{advice}", self.directory.display());
            if std::mem::replace(&mut self.problem, problem) != self.problem {
                warn!("{}", self.problem);
            }
            Vec::new()
        });
        self.done.retain(|path, _| paths.binary_search(path).is_ok());
        let mut notes = Vec::new();
        for path in paths {
            let Ok(found) = path.symlink_metadata() else { continue };
            let version = (found.ino(), found.ctime(), found.ctime_nsec());
            if self.done.insert(path.clone(), version) != Some(version) {
                match Note::read(&path) {
                    Ok(note) => notes.push((path, note)),
                    Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                    Err(error) => warn!("the note {} is not used: {error}", path.display()),
                }
            }
        }
        // Running jobs come first, unless an earlier run of the same job must end before them.
        notes.sort_by_key(|(_, note)| (note.ended.is_some() || note.restarts > 0, note.started));
        if notes.iter().any(|(_, note)| note.ended.is_some_and(|it| it + CATCH_UP_TIME < SystemTime::now())) {
            tokio::time::sleep(CATCH_UP_TIME).await;
        }
        let mut is_done = true;
        for (path, note) in notes {
            is_done = is_done && self.offer(note).await;
            if !is_done {
                self.done.remove(&path);
            }
        }
        is_done
    }

    /// Says whether the note has been dealt with.
    async fn offer(&self, note: Note) -> bool {
        let id = note.id();
        let Some(since) = note.started.or(note.ended).filter(|&it| it + uptime() >= SystemTime::now()) else {
            return true;
        };
        // An earlier daemon may have dealt with it.
        if latest_end(&self.handles, &id).await > Some(since) {
            return true;
        }
        match self.handles.commands.ask(JobCommand::Hooks(Box::new(note.into_run()))).await {
            Err(CommandError::NotNow(_)) => return false,
            Err(CommandError::Invalid(why)) => warn!("the note on {id} is not used: {why}"),
            Err(CommandError::NoSuchJob(_)) | Ok(_) => {}
        }
        true
    }
}

/// When the latest job of this ID ended, if it has.
async fn latest_end(handles: &Handles, id: &str) -> Option<SystemTime> {
    let snapshot = handles.snapshot();
    if let Some(job) = snapshot.job(id) {
        return job.ended;
    }
    let (id, scope) = (id.to_owned(), Scope { uid: None, taken: snapshot.taken });
    let stored = handles.history.as_ref()?.ask(true, move |store| store.job(&id, None, scope));
    tokio::time::timeout(CATCH_UP_TIME, stored).await.ok()?.ok()??.job.ended
}
