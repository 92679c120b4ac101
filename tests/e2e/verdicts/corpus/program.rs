//! Builds a case's program, and gives the command that starts its ranks.

use std::path::{Path, PathBuf};
use std::process::Command;

use super::case::{Case, Runtime};
use crate::cuda::script::NEWEST;
use crate::devices::fake_nvml::NVML;
use crate::nccl::fake;
use crate::opencl::{POCL, on_pocl};
use crate::openmp::need_clang;
use crate::support::{Mpi, Need, compile, compile_with, finish, repo, tools};

fn extension(case: &Case) -> Option<&str> {
    Path::new(case.program()).extension()?.to_str()
}

fn cxx_compiler(mpi: Mpi) -> &'static str {
    if mpi == Mpi::Open { "mpicxx.openmpi" } else { "mpicxx.mpich" }
}

pub fn needs(case: &Case, mpi: Option<Mpi>) -> Vec<Need> {
    let uses_python = extension(case) == Some("py") || case.script.iter().any(|it| it.contains("$PYTHON"));
    let language = match (extension(case), case.runtime) {
        (_, Some(Runtime::OpenMp)) => Some(need_clang()),
        (_, Some(Runtime::OpenCl)) => Some(POCL),
        (_, Some(Runtime::Nccl)) => Some(NEWEST.need()),
        (_, Some(Runtime::Torch)) => Some(Need::Tool("torch/bin/torchrun")),
        (Some("F90"), _) => Some(Need::Program("gfortran")),
        (Some("cpp"), _) => Some(Need::Program("g++")),
        (None, _) => Some(Need::Program(case.program().to_owned().leak())),
        _ => None,
    };
    let nvml = matches!(case.runtime, Some(Runtime::Nccl)).then_some(NVML);
    let root = matches!(case.runtime, Some(Runtime::Torch)).then_some(Need::Root);
    [mpi.map(Mpi::need), language, nvml, root, uses_python.then_some(Need::Tool("venv/bin/tqdm"))]
        .into_iter()
        .flatten()
        .collect()
}

/// `directory` is the job's own.
pub fn command(case: &Case, mpi: Option<Mpi>, directory: &Path) -> Command {
    if let (Some(Runtime::Torch), Some(ranks), Some((file, fault))) =
        (case.runtime, case.ranks, case.command.split_once(' '))
    {
        let mut command = Command::new(repo("tests/workloads/torchrun.sh"));
        command.arg(ranks.to_string()).arg(repo("tests/corpus/programs").join(file)).arg(fault);
        command.envs(&case.environment).env("TMPDIR", directory);
        return command;
    }
    let program = build(case, mpi);
    let mut command = match (mpi.zip(case.ranks), case.runtime) {
        (Some((mpi, ranks)), _) => mpi.launch(ranks, program),
        (None, Some(Runtime::OpenCl)) => on_pocl(Command::new(program), "pthread"),
        (None, _) => Command::new(program),
    };
    if extension(case) == Some("py") {
        command.arg(repo("tests/corpus/programs").join(case.program()));
        choose_mpi4py_library(&mut command, mpi.unwrap(), directory);
    }
    command.args(case.command.split(' ').skip(1)).envs(&case.environment);
    command
}

fn build(case: &Case, mpi: Option<Mpi>) -> PathBuf {
    let source = format!("corpus/programs/{}", case.program());
    let mut flags: Vec<_> = case.flags.iter().map(String::as_str).collect();
    flags.push("-g");
    match (extension(case), mpi, case.runtime) {
        (None, ..) => case.program().into(),
        (Some("py"), ..) => tools("venv/bin/python"),
        (Some("F90"), Some(mpi), _) => mpi.compile_fortran(&source, &flags),
        (Some("cpp"), Some(mpi), _) => compile_with(cxx_compiler(mpi), &source, &flags),
        (_, Some(mpi), _) => mpi.compile(&source, &[&flags[..], &["-fopenmp"]].concat()),
        (_, None, Some(Runtime::Nccl)) => fake::link(&source, &fake::library("nccl")),
        (_, None, Some(Runtime::OpenCl)) => compile(&source, &[&flags[..], &["-lOpenCL"]].concat()),
        (_, None, _) => {
            let Need::Program(clang) = need_clang() else { unreachable!() };
            compile_with(clang, &source, &[&flags[..], &["-fopenmp"]].concat())
        }
    }
}

/// mpi4py's wheel asks for MPICH by its upstream name, which Debian changes.
fn choose_mpi4py_library(command: &mut Command, mpi: Mpi, directory: &Path) {
    if mpi == Mpi::Open {
        command.env("MPI4PY_LIBMPI", "libmpi.so.40");
        return;
    }
    let debians = finish(Command::new("cc").arg("-print-file-name=libmpich.so.12")).succeeded().stdout;
    std::os::unix::fs::symlink(debians.trim(), directory.join("libmpi.so.12")).unwrap();
    command.env("MPI4PY_LIBMPI", "libmpi.so.12").env("LD_LIBRARY_PATH", directory);
}
