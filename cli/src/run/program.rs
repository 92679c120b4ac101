//! Tells whether the loader will put the shim into a program.

use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use elf::ElfStream;
use elf::endian::AnyEndian;
use gputally_proto::v1::{Unseen, UnseenKind};
use rustix::fs::{Access, Mode};
use rustix::process::{getgid, getuid};

/// Why the shim cannot get into `program`, where that can be told from its file.
pub fn obstacle(program: &OsStr) -> Option<Unseen> {
    let path = locate(program)?;
    let unseen = |kind: UnseenKind, why: &str| {
        Some(Unseen { kind: kind.into(), description: format!("{} {why}", program.display()) })
    };

    let file = path.metadata().ok()?;
    let mode = Mode::from_raw_mode(file.mode());
    if mode.contains(Mode::SUID) && file.uid() != getuid().as_raw()
        || mode.contains(Mode::SGID) && file.gid() != getgid().as_raw()
    {
        return unseen(UnseenKind::SetIdBinary, "is set-uid or set-gid, so the shim is not loaded into it.");
    }

    let elf = ElfStream::<AnyEndian, _>::open_stream(File::open(&path).ok()?).ok()?;
    let has_loader = elf.segments().iter().any(|segment| segment.p_type == elf::abi::PT_INTERP);
    // The loader itself names no loader, and can be run as a command.
    let is_loader = path.file_name()?.as_bytes().starts_with(b"ld-");
    if has_loader || is_loader {
        return None;
    }
    unseen(
        UnseenKind::StaticBinary,
        "is a static binary, so the shim is not loaded into it; link it dynamically.",
    )
}

/// The file that `execvp` would run.
pub fn locate(program: &OsStr) -> Option<PathBuf> {
    if program.as_bytes().contains(&b'/') {
        return Some(program.into());
    }
    let folders = std::env::var_os("PATH").unwrap_or_else(|| "/bin:/usr/bin".into());
    std::env::split_paths(&folders)
        .map(|folder| folder.join(program))
        .find(|path| path.is_file() && rustix::fs::access(path, Access::EXEC_OK).is_ok())
}
