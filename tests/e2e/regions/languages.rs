//! Each language's interface, with gputally and without it.

use std::process::Command;

use libtest_mimic::Trial;

use super::{assert_drops, assert_regions, marks, serial_mpi};
use crate::support::*;

pub fn cases() -> Vec<Trial> {
    vec![
        case!(c_family("cc", "-std=c99 -fPIE -pie")),
        case!(c_family("cc", "-std=c99 -fno-pie -no-pie")),
        case!(c_family("c++", "-fno-pie -no-pie"), Need::Program("c++")),
        case!(a_static_program_runs_unmeasured, Need::Program("musl-gcc")),
        case!(fortran("-fPIE -pie"), Need::Program("gfortran")),
        case!(fortran("-fno-pie -no-pie"), Need::Program("gfortran")),
        case!(python, Need::Tool("venv/bin/mypy")),
    ]
}

/// Runs the program alone, and then measured. Gives the job, and what the program read of its totals.
#[track_caller]
fn with_and_without(command: &mut Command) -> (Value, Value) {
    let alone = finish(command).succeeded();
    assert_eq!((&alone.accounts()[0]["measured"], &*alone.stderr), (&0.into(), ""));
    let (job, finished) = measure(command);
    let totals = finished.accounts().remove(0);
    assert_eq!([&totals["measured"], &totals["mpiCalls"]], [1, 4]);
    assert_drops(&job, [0, 0]);
    (job, totals)
}

fn c_family(compiler: &str, flags: &str) {
    let library = serial_mpi();
    let mut command = Command::new(marks(compiler, &flags.split(' ').chain([&*library]).collect::<Vec<_>>()));
    command.args("+outer +inner mpi mpi mpi -inner observer -outer totals".split(' '));
    let (job, totals) = with_and_without(&mut command);
    assert_regions(&job, &[("outer", 1, 4), ("inner", 1, 3)]);
    assert_eq!(totals["size"], 72);
}

fn a_static_program_runs_unmeasured() {
    let mut command = Command::new(marks("musl-gcc", &["-static", "-DWITHOUT_MPI"]));
    let (_, finished) = measure(command.args(["+a", "observer", "-a", "totals"]));
    assert_eq!([&finished.accounts()[0]["measured"], &finished.accounts()[0]["size"]], [0, 0]);
}

fn fortran(flags: &str) {
    let directory = scratch();
    let mut build = Command::new("gfortran");
    build.args(["-std=f2003", "-O2", "-Wall", "-Wextra", "-Werror", "-o", "marks"]).args(flags.split(' '));
    build.args([repo("shim/fortran/gputally.f90"), repo("tests/workloads/marks.f90")]).arg(serial_mpi());
    finish(build.current_dir(&directory)).succeeded();
    let (job, totals) = with_and_without(&mut Command::new(directory.path().join("marks")));
    assert_regions(&job, &[("outer", 1, 4), ("inner", 3, 3)]);
    assert_eq!([&totals["size"], &totals["lanes"]], [72, 1]);
}

fn python() {
    let (directory, program) = (scratch(), repo("tests/workloads/marks.py"));
    let python = || {
        let mut command = Command::new(tools("venv/bin/python"));
        command.env("PYTHONPATH", directory.path().join("site")).current_dir(&directory);
        command
    };
    let install = "-m pip install --no-index --no-build-isolation --disable-pip-version-check --target site";
    finish(python().args(install.split(' ')).arg(repo("shim/python"))).succeeded();
    // mypy takes an installed package's types only if it has `py.typed`.
    finish(python().args(["-m", "mypy", "--strict"]).arg(&program)).succeeded();

    let (job, _) = with_and_without(python().arg(program).arg(serial_mpi()));
    let odd = [("nul\\0inside", 1, 0), ("lone \\ud800", 1, 0), ("bytes", 1, 0)];
    let plain = [("outer", 1, 4), ("inner", 3, 3), ("raises", 1, 0), ("awaited", 1, 1)];
    assert_regions(&job, &[&odd[..], &plain].concat());
}
