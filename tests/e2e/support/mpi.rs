//! The two real MPIs, and the serial stub.

use std::ffi::OsStr;
use std::path::PathBuf;
use std::process::Command;

use super::{Need, compile, compile_with, repo};

#[derive(Clone, Copy, PartialEq)]
pub enum Mpi {
    Open,
    Mpich,
}

impl Mpi {
    fn compiler(self) -> &'static str {
        match self {
            Self::Open => "mpicc.openmpi",
            Self::Mpich => "mpicc.mpich",
        }
    }

    pub fn fortran_compiler(self) -> &'static str {
        match self {
            Self::Open => "mpif90.openmpi",
            Self::Mpich => "mpif90.mpich",
        }
    }

    pub fn need(self) -> Need {
        Need::Program(self.compiler())
    }

    /// Compiles `tests/<source>`.
    pub fn compile(self, source: &str, flags: &[&str]) -> PathBuf {
        compile_with(self.compiler(), source, flags)
    }

    /// As [`Mpi::compile`]. `mpif.h` declares no interfaces, and much that goes unused.
    pub fn compile_fortran(self, source: &str, flags: &[&str]) -> PathBuf {
        let lenient = ["-fallow-argument-mismatch", "-w"];
        compile_with(self.fortran_compiler(), source, &[flags, &lenient].concat())
    }

    /// The launcher's command. Add the program's arguments to it.
    pub fn launch(self, ranks: u32, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(repo("scripts/mpirun.sh"));
        command.arg(if self == Self::Open { "openmpi" } else { "mpich" }).arg(ranks.to_string()).arg(program);
        command
    }
}

/// Compiles `tests/<source>` against the serial library that `workloads/stub_mpi.h` declares.
pub fn compile_serial(source: &str) -> PathBuf {
    let library = compile("workloads/stub_mpi.c", &["-shared", "-fPIC"]);
    compile(source, &[library.to_str().unwrap()])
}
