//! `pip install` of the wheel gives the command and the Python API.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use libtest_mimic::Trial;

use crate::cli::install::{OLD_GLIBC, installed};
use crate::support::*;

const TOOLS: Need = Need::Tool("wheel/.recipe");
const PYTHON: &str = "/usr/bin/python3";

pub fn cases() -> Vec<Trial> {
    vec![
        case!(
            a_fresh_environment_measures_mpi_and_a_python_region,
            TOOLS,
            Need::File(PYTHON),
            Mpi::Open.need()
        ),
        case!(a_binary_for_glibc_2_28_gets_that_tag, TOOLS, OLD_GLIBC, Need::Program("git")),
        case!(a_binary_that_needs_another_library_gets_no_manylinux_tag, TOOLS),
    ]
}

fn wheel(binary: &Path, directory: &Path) -> PathBuf {
    let mut script = Command::new(repo("scripts/wheel.sh"));
    finish(script.arg(binary).arg(directory)).succeeded().stdout.trim_end().into()
}

#[track_caller]
fn assert_tag(binary: &Path, platform: &str) {
    let name = wheel(binary, scratch().path()).display().to_string();
    assert!(name.ends_with(&format!("-py3-none-{platform}_{}.whl", std::env::consts::ARCH)), "{name}");
}

fn a_fresh_environment_measures_mpi_and_a_python_region() {
    let home = scratch();
    let wheel = wheel(env!("CARGO_BIN_EXE_gputally").as_ref(), home.path());
    let command = |program: &str| {
        let mut command = Command::new(program);
        command.current_dir(&home).env_clear().env("HOME", home.path()).env("TMPDIR", home.path());
        command.env("PATH", format!("{}/venv/bin:/usr/bin:/bin", home.path().display()));
        command.env("GPUTALLY_RUNTIME_DIR", "/nonexistent");
        command
    };
    finish(command(PYTHON).args(["-m", "venv", "venv"])).succeeded();
    finish(command("pip").args(["install", "--no-index", "--disable-pip-version-check"]).arg(wheel))
        .succeeded();

    let version = env!("CARGO_PKG_VERSION");
    let packages =
        "from importlib.metadata import files; print(*(it.locate() for it in files('gputally')), sep='\\n')";
    let files = finish(command("python").args(["-c", packages])).succeeded().stdout;
    for (end, source) in [
        (format!("/gputally-{version}.dist-info/licenses/LICENSE-APACHE"), "LICENSE-APACHE"),
        (format!("/gputally-{version}.dist-info/licenses/LICENSE-MIT"), "LICENSE-MIT"),
        ("/gputally/py.typed".to_owned(), "shim/python/gputally/py.typed"),
    ] {
        let file = files.lines().find(|file| file.ends_with(&end));
        let file = file.unwrap_or_else(|| panic!("no {end} in {files}"));
        assert!(fs::read(file).unwrap() == fs::read(repo(source)).unwrap(), "{file} differs");
    }

    let installed = || command(home.path().join("venv/bin/gputally").to_str().unwrap());
    let (job, finished) =
        measure_with(installed(), &Mpi::Open.launch(2, Mpi::Open.compile("workloads/imbalance.c", &[])));
    let waited = finished.succeeded().accounts().iter().map(|own| number(&own["mpi"])).sum();
    assert_eq!(items(&job["processes"]).len(), 2, "{job}");
    assert_near("MPI time", number(&job["host"]["mpiSeconds"]), waited, 0.1);

    let program = "import gputally, time\nfor _ in range(3):\n with gputally.region('step'): time.sleep(0.1)";
    let (job, finished) = measure_with(installed(), Command::new("python").args(["-c", program]));
    finished.succeeded();
    let [region] = items(&job["regions"]) else { panic!("not one region in {job:#}") };
    assert_eq!((region["name"].as_str(), number(&region["entries"])), (Some("step"), 3.0));
    assert!(number(&region["elapsedSeconds"]) > 0.29, "{region:#}");
}

fn a_binary_for_glibc_2_28_gets_that_tag() {
    assert_tag(installed(), "manylinux_2_28");
}

/// As a binary with ROCm SMI does.
fn a_binary_that_needs_another_library_gets_no_manylinux_tag() {
    assert_tag(&compile_serial("workloads/serial_wait.c"), "linux");
}
