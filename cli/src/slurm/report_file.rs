//! Writes a report where its owner can read it, without lending root's rights to whoever controls the path.
//!
//! Root makes directories only along a path that no one else can change. The file itself is written as the owner.

use std::ffi::{CString, OsStr};
use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, lchown};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::Duration;

use gputally_daemon::spool::Note;
use rustix::fs::{AtFlags, Gid, Mode, OFlags, Uid};

/// Stands for the owner's name in the report directory.
const USER: &str = "%u";
const STICKY: u32 = 0o1000;
const MAX_LINKS: u32 = 16;
/// On a shared file system another node may have made the job's directory, and not yet given it away.
const CHOWN_RETRIES: u32 = 10;
const CHOWN_BACKOFF: Duration = Duration::from_millis(200);

pub fn write(report_dir: &Path, note: &Note, text: &str) -> io::Result<()> {
    let job =
        if note.restarts == 0 { note.job.to_string() } else { format!("{}.{}", note.job, note.restarts) };
    let (dir, file) = (std::path::absolute(report_dir)?, format!("{}.json", note.node));
    let dir = match dir.to_str().filter(|pattern| pattern.contains(USER)) {
        Some(pattern) => Path::new(&pattern.replace(USER, &note.user)).join(job),
        None => {
            // Where root may not write, as on NFS, the owner still may.
            let _ = prepare(&dir, &job, note);
            dir.join(job)
        }
    };
    let as_owner = || {
        become_owner(note)?;
        for _ in (0..CHOWN_RETRIES)
            .take_while(|_| note.uid != 0 && dir.symlink_metadata().is_ok_and(|it| it.uid() == 0))
        {
            thread::sleep(CHOWN_BACKOFF);
        }
        replace(&open(&dir, note.uid)?, file.as_ref(), text)
    };
    thread::scope(|scope| {
        thread::Builder::new().spawn_scoped(scope, as_owner)?.join().unwrap_or(Err(ErrorKind::Other.into()))
    })
}

/// Creates the report directory and the job's, as far as their parents are under root's sole control.
fn prepare(dir: &Path, job: &str, note: &Note) -> io::Result<()> {
    let create = |path: &Path, mode| match path.parent() {
        Some(parent) if only_root_controls(parent, MAX_LINKS) => DirBuilder::new().mode(mode).create(path),
        _ => Err(ErrorKind::PermissionDenied.into()),
    };
    let missing: Vec<_> = dir.ancestors().take_while(|path| path.symlink_metadata().is_err()).collect();
    missing.into_iter().rev().for_each(|path| _ = create(path, 0o755));
    create(&dir.join(job), 0o700)?;
    lchown(dir.join(job), Some(note.uid), Some(note.gid))
}

/// Whether only root can change where an absolute path leads. Each part is judged after those above it.
fn only_root_controls(path: &Path, links: u32) -> bool {
    let parts: Vec<_> = path.ancestors().collect();
    parts.into_iter().rev().all(|part| {
        let Some(found) = part.symlink_metadata().ok().filter(|found| found.uid() == 0) else { return false };
        if !found.is_symlink() {
            return found.is_dir() && (found.mode() & 0o022 == 0 || found.mode() & STICKY != 0);
        }
        // Anyone may have made a second name for one of root's links, in a sticky directory.
        let target = part.parent().zip(fs::read_link(part).ok()).filter(|_| links > 0 && found.nlink() == 1);
        target.is_some_and(|(parent, target)| {
            only_root_controls(&parent.join(target).components().collect::<PathBuf>(), links - 1)
        })
    })
}

/// Changes this thread's effective user. Its real user stays root, so that the owner cannot signal or trace it.
fn become_owner(note: &Note) -> io::Result<()> {
    let listed = nix::unistd::getgrouplist(&CString::new(note.user.as_str())?, note.gid.into());
    let groups: Vec<_> = listed.iter().flatten().map(|group| Gid::from_raw(group.as_raw())).collect();
    // To the kernel, this ID means "leave unchanged".
    if [note.uid, note.gid].contains(&u32::MAX) {
        return Err(ErrorKind::InvalidInput.into());
    }
    rustix::thread::set_thread_groups(&groups)?;
    rustix::thread::set_thread_res_gid(Gid::ROOT, Gid::from_raw(note.gid), Gid::ROOT)?;
    Ok(rustix::thread::set_thread_res_uid(Uid::ROOT, Uid::from_raw(note.uid), Uid::ROOT)?)
}

/// Opens the job's directory if the owner has it: another user may have made it first, to read the report.
fn open(dir: &Path, owner: u32) -> io::Result<OwnedFd> {
    DirBuilder::new().recursive(true).mode(0o700).create(dir)?;
    let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let opened = rustix::fs::open(dir, flags, Mode::empty())?;
    if rustix::fs::fstat(&opened)?.st_uid != owner {
        return Err(io::Error::other(format!("{} is another user's", dir.display())));
    }
    Ok(opened)
}

/// Writes by renaming, which follows no link and opens no existing file.
fn replace(dir: &OwnedFd, name: &OsStr, text: &str) -> io::Result<()> {
    let temporary = format!(".{}.{}.part", name.display(), std::process::id());
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    let mut file = File::from(rustix::fs::openat(dir, &temporary, flags, Mode::RUSR | Mode::WUSR)?);
    let written = file.write_all(text.as_bytes()).and_then(|()| file.sync_all());
    written
        .and_then(|()| Ok(rustix::fs::renameat(dir, &temporary, dir, name)?))
        .inspect_err(|_| _ = rustix::fs::unlinkat(dir, &temporary, AtFlags::empty()))
}
