//! Opens files as a process sees them, and only those that its user may read.
//!
//! The daemon's capabilities would open any file, and it cannot become the user, so the checks are made here.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use memmap2::Mmap;
use procfs::FromRead;
use rustix::fs::{AtFlags, CWD, FileType, Mode, OFlags};
use rustix::io::Errno;

use super::protocol::MappedFile;
use crate::os::maps::Mapping;
use crate::os::{Pid, ProcessKey, numbers};

const READ: u32 = 0o4;
const SEARCH: u32 = 0o1;
/// The most symbolic links in one path, as in the kernel.
const MAX_LINKS: u32 = 40;
/// The attributes with access rules that a file's mode does not show.
const ACCESS_LISTS: [&str; 2] = ["system.posix_acl_access", "system.nfs4_acl"];

pub(crate) struct ProcessFiles {
    /// `/proc/PID`, which stays that process's even if its ID is reused.
    directory: OwnedFd,
    user: u32,
    groups: Vec<u32>,
    pub mappings: Vec<Mapping>,
}

/// The path of a process's program, as its mappings give it.
pub(crate) fn program_of(pid: Pid) -> PathBuf {
    let path = std::fs::read_link(format!("/proc/{pid}/exe")).unwrap_or_default().into_os_string().into_vec();
    OsString::from_vec(path.strip_suffix(b" (deleted)").unwrap_or(&path).into()).into()
}

impl ProcessFiles {
    pub fn of(process: ProcessKey) -> io::Result<Self> {
        let mut directory = locate(CWD, format!("/proc/{}", process.pid), OFlags::DIRECTORY)?;
        let stat = String::from_utf8_lossy(&read(&directory, "stat")?).into_owned();
        let stat = procfs::process::Stat::from_read(stat.as_bytes()).map_err(io::Error::other)?;
        let status = read(&directory, "status")?;
        // The real IDs, which a set-uid program does not change.
        let user = numbers(&status, "Uid:").next().filter(|_| stat.starttime == process.start_time);
        let groups = numbers(&status, "Gid:").take(1).chain(numbers(&status, "Groups:")).collect();
        let mut maps = read(&directory, "maps")?;
        // Once the first thread has ended, only the others show the process's files.
        if let Some(thread) = process.pid.threads().nth(1).filter(|_| maps.is_empty()) {
            directory = locate(&directory, format!("task/{thread}"), OFlags::DIRECTORY)?;
            maps = read(&directory, "maps")?;
        }
        let mappings = Mapping::all(&maps).collect();
        Ok(Self { directory, user: user.ok_or(Errno::SRCH)?, groups, mappings })
    }

    /// A mapped file's path from the process's root. `maps` gives it from above a `chroot`.
    pub fn path_inside(&self, file: &MappedFile) -> PathBuf {
        let root = read_link(&self.directory, "root").unwrap_or_default();
        Path::new("/").join(file.path().strip_prefix(root).unwrap_or(file.path()))
    }

    /// The very file that the process has mapped, even if its path now names another.
    pub fn mapped(&self, file: &MappedFile) -> io::Result<Mmap> {
        let range = &self.mappings.iter().find(|mapping| file.is_in(mapping)).ok_or(Errno::NOENT)?.addresses;
        // A process has opened what it maps, unless it ran an unreadable program or changed its user. The kernel
        // then gives its files to root.
        let has_read_it = rustix::fs::statat(&self.directory, "maps", AtFlags::empty())?.st_uid == self.user;
        let link = |name: &str| locate(&self.directory, name, OFlags::empty());
        let ways: [&dyn Fn() -> io::Result<OwnedFd>; 3] = [
            // This one finds a deleted library too, but takes CAP_SYS_ADMIN.
            &|| link(&format!("map_files/{:x}-{:x}", range.start, range.end)),
            &|| link("exe"),
            &|| self.resolve(&self.path_inside(file), |_| Ok(())),
        ];
        let open = |found: OwnedFd| {
            if !has_read_it {
                self.check(&found, READ)?;
            }
            map_same(&found, file)
        };
        let mut outcome = Err(ErrorKind::NotFound.into());
        for way in ways {
            outcome = outcome.or_else(|_| open(way()?));
        }
        outcome
    }

    /// Whether the path of a mapped file still leads to it.
    pub fn is_at_its_path(&self, file: &MappedFile) -> bool {
        self.resolve(file.path(), |_| Ok(())).and_then(|found| map_same(&found, file)).is_ok()
    }

    /// The file at a path in the process's file system.
    pub fn at(&self, path: &Path) -> io::Result<Mmap> {
        let found = self.resolve(path, |directory| self.check(directory, SEARCH))?;
        self.check(&found, READ)?;
        map(&found)
    }

    /// Follows a path without leaving the process's root. The service's filter forbids `openat2`, which would.
    fn resolve(&self, path: &Path, may_search: impl Fn(&OwnedFd) -> io::Result<()>) -> io::Result<OwnedFd> {
        let names = |path: &Path| path.iter().rev().map(OsString::from).collect::<Vec<_>>();
        let root = locate(&self.directory, "root", OFlags::DIRECTORY)?;
        let (mut trail, mut left, mut links) = (Vec::new(), names(path), 0);
        while let Some(name) = left.pop() {
            let here = trail.last().unwrap_or(&root);
            may_search(here)?;
            match name.to_str() {
                Some("/") => trail.clear(),
                Some(".") => {}
                Some("..") => drop(trail.pop()),
                _ => {
                    let next = locate(here, &name, OFlags::NOFOLLOW)?;
                    if FileType::from_raw_mode(rustix::fs::fstat(&next)?.st_mode) != FileType::Symlink {
                        trail.push(next);
                    } else if links < MAX_LINKS {
                        links += 1;
                        left.extend(names(&read_link(&next, "")?));
                    } else {
                        return Err(Errno::LOOP.into());
                    }
                }
            }
        }
        Ok(trail.pop().unwrap_or(root))
    }

    /// Fails unless the process's user certainly has this permission.
    fn check(&self, file: &OwnedFd, permission: u32) -> io::Result<()> {
        // Root may read all, and the kernel checks the user's own daemon.
        let has_no_capabilities =
            || rustix::thread::capabilities(None).is_ok_and(|sets| sets.effective.is_empty());
        if self.user == 0 || self.user == rustix::process::geteuid().as_raw() && has_no_capabilities() {
            return Ok(());
        }
        let stat = rustix::fs::fstat(file)?;
        let has = |list: &&str| rustix::fs::getxattr(own_path(file), *list, &mut [0_u8; 0][..]).is_ok();
        let granted = match () {
            () if stat.st_uid == self.user => stat.st_mode >> 6,
            () if ACCESS_LISTS.iter().any(has) => 0,
            () if self.groups.contains(&stat.st_gid) => stat.st_mode >> 3,
            () => stat.st_mode,
        };
        if granted & permission == 0 { Err(Errno::ACCESS.into()) } else { Ok(()) }
    }
}

/// Finds a file without opening it, which a device or a FIFO would notice.
fn locate(directory: impl AsFd, name: impl AsRef<Path>, flags: OFlags) -> io::Result<OwnedFd> {
    Ok(rustix::fs::openat(directory, name.as_ref(), flags | OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?)
}

fn own_path(file: &OwnedFd) -> String {
    format!("/proc/self/fd/{}", file.as_raw_fd())
}

fn read(directory: &OwnedFd, name: &str) -> io::Result<Vec<u8>> {
    let mut file = File::from(rustix::fs::openat(directory, name, OFlags::CLOEXEC, Mode::empty())?);
    let mut bytes = Vec::new();
    file.read_to_end(&mut bytes).map(|_| bytes)
}

fn read_link(directory: &OwnedFd, name: &str) -> io::Result<PathBuf> {
    Ok(OsString::from_vec(rustix::fs::readlinkat(directory, name, Vec::new())?.into_bytes()).into())
}

/// Maps a file that [`locate`] has found, if it is the `wanted` one.
fn map_same(found: &OwnedFd, wanted: &MappedFile) -> io::Result<Mmap> {
    let (bytes, stat) = (map(found)?, rustix::fs::fstat(found)?);
    let device = (rustix::fs::major(stat.st_dev), rustix::fs::minor(stat.st_dev));
    // On overlayfs and Btrfs `stat` gives other numbers than `maps`, so mapping is compared with mapping.
    let is_same = (device, stat.st_ino) == (wanted.device, wanted.inode)
        || Mapping::all(&std::fs::read("/proc/self/maps")?)
            .any(|own| own.addresses.contains(&(bytes.as_ptr().addr() as u64)) && wanted.is_in(&own));
    if is_same { Ok(bytes) } else { Err(io::Error::other("the file has been replaced")) }
}

/// Maps a regular file that [`locate`] has found.
#[allow(unsafe_code)]
fn map(found: &OwnedFd) -> io::Result<Mmap> {
    let stat = rustix::fs::fstat(found)?;
    let is_proc_or_sysfs =
        [libc::PROC_SUPER_MAGIC, libc::SYSFS_MAGIC].contains(&rustix::fs::fstatfs(found)?.f_type);
    if FileType::from_raw_mode(stat.st_mode) != FileType::RegularFile || stat.st_size == 0 || is_proc_or_sysfs
    {
        return Err(io::Error::other("not a regular file with contents"));
    }
    // Without the flag, a lease on the file would make this wait.
    let file = rustix::fs::open(own_path(found), OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty())?;
    // SAFETY: The file's owner can change or shorten it, which at worst garbles the answer or ends this process.
    // The bytes are read only once the process has no capabilities, and the daemon trusts no answer.
    unsafe { Mmap::map(&file) }
}
