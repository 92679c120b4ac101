//! The runtime directory: its locks and its sockets.

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use gputally_abi::layout::STARTUP_LOCK;
use gputally_abi::sockets::{USER_QUEUES, USER_QUEUES_SUFFIX};
use rustix::fs::{FlockOperation, Mode, OFlags};
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

use crate::config;
use crate::os::lock;
use crate::segments::{BACKLOG, Listeners};

/// The name of the gRPC socket in the runtime directory.
pub const API_SOCKET: &str = "api.sock";
/// The name of the socket to which shims send their segments.
pub const SHIM_SOCKET: &str = "shim.sock";

/// Why a daemon cannot start. Each message holds its cause.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum StartError {
    #[error("another daemon is running in {0}; stop it, or choose another directory with --runtime-dir")]
    AlreadyRunning(PathBuf),
    #[error(
        "the socket path {0} is longer than the {SOCKET_PATH_BYTES} bytes that Linux allows; \
         choose a shorter runtime directory"
    )]
    PathTooLong(PathBuf),
    #[error("cannot {action} the runtime directory {path}: {cause}; choose another with --runtime-dir")]
    Directory { action: &'static str, path: PathBuf, cause: io::Error },
    #[error("cannot listen on {path}: {cause}")]
    Socket { path: PathBuf, cause: io::Error },
    #[error("cannot start the collector: {0}; check the limits on processes and open files")]
    Collector(io::Error),
    #[error("cannot use the pod's service account: {0:#}; see kubernetes.service_account")]
    ApiServer(anyhow::Error),
}

/// The most bytes in a Unix socket's path, less its NUL.
const SOCKET_PATH_BYTES: usize = 107;

/// A directory that this daemon has to itself. Dropping it removes the sockets that it made, and not
/// one that systemd listens on.
pub(crate) struct RuntimeDir {
    path: PathBuf,
    sockets: Mutex<Vec<PathBuf>>,
    _lock: File,
}

impl RuntimeDir {
    pub fn claim(path: &Path) -> Result<Self, StartError> {
        let failed = |action, cause| StartError::Directory { action, path: path.to_owned(), cause };
        let path = std::path::absolute(path).map_err(|cause| failed("find", cause))?;
        let longest = path.join(SHIM_SOCKET);
        if longest.as_os_str().len() > SOCKET_PATH_BYTES {
            return Err(StartError::PathTooLong(longest));
        }
        create(&path).map_err(|cause| failed("create", cause))?;
        let flags = OFlags::RDWR | OFlags::CREATE | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let lock = rustix::fs::open(path.join("lock"), flags, Mode::RUSR | Mode::WUSR)
            .map_err(|cause| failed("write in", cause.into()))?;
        match rustix::fs::flock(&lock, FlockOperation::NonBlockingLockExclusive) {
            Ok(()) => Ok(Self { path, sockets: Mutex::default(), _lock: lock.into() }),
            Err(Errno::WOULDBLOCK) => Err(StartError::AlreadyRunning(path)),
            Err(cause) => Err(failed("lock", cause.into())),
        }
    }

    /// Makes the file that programs of every user lock. The file outlives the daemon, as its holder may.
    fn offer_startup_lock(&self) -> Result<(), StartError> {
        let flags = OFlags::CREATE | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let readable = Mode::from_raw_mode(0o444);
        let file = rustix::fs::open(self.path.join(STARTUP_LOCK), flags, readable);
        file.and_then(|file| rustix::fs::fchmod(file, readable)).map_err(|cause| StartError::Directory {
            action: "make the start-up lock in",
            path: self.path.clone(),
            cause: cause.into(),
        })
    }

    /// The sockets for segments: one for a daemon that serves one command, and one for each queue if it serves every user.
    pub fn listen_for_segments(&self, mode: config::Mode) -> Result<Listeners, StartError> {
        if mode == config::Mode::Private {
            let leased = Some(self.path.join(SHIM_SOCKET));
            return Ok(Listeners { shared: self.listen(SHIM_SOCKET)?, for_users: Vec::new(), leased });
        }
        self.offer_startup_lock()?;
        let directory = format!("{SHIM_SOCKET}{USER_QUEUES_SUFFIX}");
        // A shim uses the shared socket in place of one that is missing, as when its path would be too long.
        let _ = shim_queues(&self.path);
        let listen = |number| Some((number, self.listen(&format!("{directory}/{number}")).ok()?));
        let for_users = (0..USER_QUEUES).filter_map(listen).collect();
        Ok(Listeners { shared: self.listen(SHIM_SOCKET)?, for_users, leased: None })
    }

    /// A non-blocking socket that every user may connect to, in place of any that a dead daemon left.
    pub fn listen(&self, name: &str) -> Result<UnixListener, StartError> {
        let path = self.path.join(name);
        let listen = || -> io::Result<_> {
            let (flags, address) =
                (SocketFlags::CLOEXEC | SocketFlags::NONBLOCK, SocketAddrUnix::new(&path)?);
            let open = || rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None);
            if is_socket(&path) {
                if name == API_SOCKET && rustix::net::connect(open()?, &address).is_ok() {
                    return Err(io::Error::other(
                        "another program listens there; if it is systemd, run `systemctl stop gputally.socket`",
                    ));
                }
                fs::remove_file(&path)?;
            }
            let socket = open()?;
            rustix::net::bind(&socket, &address).map_err(|cause| match cause {
                Errno::ADDRINUSE => io::Error::other("a file that is no socket is in the way; move it"),
                cause => cause.into(),
            })?;
            lock(&self.sockets).push(path.clone());
            fs::set_permissions(&path, Permissions::from_mode(0o666))?;
            rustix::net::listen(&socket, BACKLOG.into())?;
            Ok(socket.into())
        };
        listen().map_err(|cause| StartError::Socket { path, cause })
    }
}

impl Drop for RuntimeDir {
    fn drop(&mut self) {
        for path in lock(&self.sockets).drain(..).filter(|path| is_socket(path)) {
            let _ = fs::remove_file(path);
        }
    }
}

fn is_socket(path: &Path) -> bool {
    fs::symlink_metadata(path).is_ok_and(|found| found.file_type().is_socket())
}

/// Makes the directory of the users' sockets for segments. It outlives the daemon, since pods have it mounted.
pub fn shim_queues(runtime_dir: &Path) -> io::Result<PathBuf> {
    let directory = runtime_dir.join(format!("{SHIM_SOCKET}{USER_QUEUES_SUFFIX}"));
    create(&directory).map(|()| directory)
}

/// Whatever the umask, every user may enter the directories that this makes. Others keep their modes.
fn create(path: &Path) -> io::Result<()> {
    if path.is_dir() {
        return Ok(());
    }
    path.parent().map_or(Ok(()), create)?;
    match fs::create_dir(path) {
        Ok(()) => fs::set_permissions(path, Permissions::from_mode(0o755)),
        Err(error) if error.kind() == ErrorKind::AlreadyExists && path.is_dir() => Ok(()),
        Err(error) => Err(error),
    }
}
