//! Tells from a program's file whether the shim can get into it, and see its OpenMP.

use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use elf::ElfStream;
use elf::endian::AnyEndian;
use gputally_api::wire;
use gputally_daemon::unmeasured_openmp;
use gputally_model::report::Gap;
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
    if elf.ehdr.class == elf::file::Class::ELF32 {
        return unseen(UnseenKind::NoRuntime, "is a 32-bit program, so the shim is not loaded into it.");
    }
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

/// Why the OpenMP runtime that `program` is linked with is not measured. The daemon notices that in any
/// process that runs for a second or so, and this covers a command that is over sooner.
pub fn openmp_obstacle(program: &OsStr) -> Option<Unseen> {
    let mut elf = ElfStream::<AnyEndian, _>::open_stream(File::open(locate(program)?).ok()?).ok()?;
    let needed = elf.dynamic().ok()??.iter().filter(|entry| entry.d_tag == elf::abi::DT_NEEDED);
    let needed: Vec<_> = needed.filter_map(|entry| usize::try_from(entry.d_val()).ok()).collect();
    let (symbols, strings) = elf.dynamic_symbol_table().ok()??;
    let preload = std::env::var("LD_PRELOAD").unwrap_or_default();
    let libraries: Vec<_> = needed.into_iter().filter_map(|name| strings.get(name).ok()).collect();
    let has_openmp = libraries.iter().any(|name| name.contains("omp"));
    let paths = libraries.into_iter().chain(preload.split([':', ' ']).filter(|_| has_openmp));
    let names = paths.filter_map(|path| Some(path.rsplit('/').next()?.to_owned())).collect();
    let has_own_tool = symbols.iter().any(|symbol| {
        !symbol.is_undefined() && strings.get(symbol.st_name as usize).ok() == Some("ompt_start_tool")
    });
    let adapter = unmeasured_openmp(&names, std::env::var("OMP_TOOL").ok().as_deref(), has_own_tool)?;
    Some(wire::unseen(&Gap::Adapter { adapter, processes: 1 }))
}

/// The file that `execvp` would run.
pub fn locate(program: &OsStr) -> Option<PathBuf> {
    if program.as_bytes().contains(&b'/') {
        return Some(program.into());
    }
    let dirs = std::env::var_os("PATH").unwrap_or_else(|| "/bin:/usr/bin".into());
    std::env::split_paths(&dirs)
        .map(|dir| dir.join(program))
        .find(|path| path.is_file() && rustix::fs::access(path, Access::EXEC_OK).is_ok())
}
