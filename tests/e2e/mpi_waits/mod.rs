//! What the shim records of a rank's waits, as the daemon's reader finds it.

mod account;
mod mishaps;
mod scenes;

use std::fs::File;
use std::path::PathBuf;
use std::process::Command;

use gputally_daemon::RankFile;
use libtest_mimic::Trial;

use crate::support::*;

pub fn cases() -> Vec<Trial> {
    scenes::cases().into_iter().chain(mishaps::cases()).collect()
}

/// An MPI library and its ABI.
#[derive(Clone, Copy, PartialEq)]
enum Library {
    Open,
    Mpich,
    Mpich5,
    /// MPICH 5 with the ABI of MPI 5.0.
    Standard,
}

impl Library {
    /// The MPI whose launcher starts the ranks.
    fn launcher(self) -> Mpi {
        if self == Self::Open { Mpi::Open } else { Mpi::Mpich }
    }

    fn need(self) -> Need {
        match self {
            Self::Open | Self::Mpich => self.launcher().need(),
            Self::Mpich5 | Self::Standard => Need::Tool("mpich5/lib/libmpi_abi.so"),
        }
    }

    /// Compiles `tests/<source>`, which is C or C++.
    fn compile(self, source: &str, flags: &[&str]) -> PathBuf {
        let own: &[&str] = match self {
            Self::Open | Self::Mpich => return self.launcher().compile(source, flags),
            Self::Mpich5 => &["-lmpi"],
            Self::Standard => &["-DMPI_ABI", "-lmpi_abi"],
        };
        let root = tools("mpich5").display().to_string();
        let paths =
            [format!("-isystem{root}/include"), format!("-L{root}/lib"), format!("-Wl,-rpath,{root}/lib")];
        compile(source, &[&paths.each_ref().map(String::as_str), flags, own].concat())
    }
}

/// Has the command's ranks make segments, which no daemon reads.
fn preloaded(command: &mut Command) -> &mut Command {
    command.env("LD_PRELOAD", shim()).env("GPUTALLY_SOCKETS", ":")
}

fn segment_of(pid: &str) -> RankFile {
    let paths =
        std::fs::read_dir(format!("/proc/{}/fd", pid.trim())).unwrap().flatten().map(|entry| entry.path());
    let is_segment =
        |path: &PathBuf| path.read_link().is_ok_and(|link| link.to_string_lossy().contains("memfd:gputally"));
    RankFile::open(File::open(paths.into_iter().find(is_segment).unwrap()).unwrap()).unwrap()
}
