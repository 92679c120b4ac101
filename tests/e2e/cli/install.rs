//! `cargo install` gives a whole product.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use libtest_mimic::Trial;

use crate::support::{Mpi, Need, assert_near, case, finish, items, number, repo, scratch, tools};

const OLD_GLIBC_STAMP: &str = "glibc-2.28/.recipe";
pub const OLD_GLIBC: Need = Need::Tool(OLD_GLIBC_STAMP);

pub fn cases() -> Vec<Trial> {
    let needs = (Need::Program("git"), Need::Program("setpriv"), Mpi::Open.need());
    vec![case!(an_installed_binary_measures_mpi_for_an_ordinary_user, needs.0, needs.1, needs.2)]
}

fn an_installed_binary_measures_mpi_for_an_ordinary_user() {
    let home = scratch();
    fs::set_permissions(home.path(), fs::Permissions::from_mode(0o777)).unwrap();
    let files =
        [Mpi::Open.compile("workloads/imbalance.c", &[]), repo("scripts/mpirun.sh"), installed().into()];
    finish(Command::new("install").args(files).arg(home.path())).succeeded();

    let mut command = Command::new("setpriv");
    if rustix::process::geteuid().is_root() {
        command.args(["--reuid=65534", "--regid=65534", "--clear-groups"]);
    }
    command.arg(home.path().join("gputally")).args(["run", "--json", "job.json", "--"]);
    command.args(["./mpirun.sh", "openmpi", "2", "./imbalance"]).current_dir(&home).env_clear();
    command.env("PATH", "/usr/bin:/bin").env("HOME", home.path()).env("TMPDIR", home.path());
    let finished = finish(command.env("GPUTALLY_RUNTIME_DIR", "/nonexistent")).succeeded();

    let job: serde_json::Value =
        serde_json::from_slice(&fs::read(home.path().join("job.json")).unwrap()).unwrap();
    assert_ne!(job["uid"], 0);
    assert_eq!(items(&job["processes"]).len(), 2, "{job}");
    let waited = finished.accounts().iter().map(|own| number(&own["mpi"])).sum();
    assert_near("MPI time", number(&job["host"]["mpiSeconds"]), waited, 0.1);
    assert!(finished.stderr.contains("load balance"), "{}", finished.stderr);
}

/// The binary that `cargo install` makes, once in a run. Where [`OLD_GLIBC`] is at hand it is built against
/// that, as `make packages` does, so that the tests of the packages need no build of their own.
pub fn installed() -> &'static Path {
    static BINARY: LazyLock<PathBuf> = LazyLock::new(install);
    &BINARY
}

/// Installs from a repository of the working tree's files, and removes every trace of those.
/// Only the built dependencies are kept, which makes the next run quick.
fn install() -> PathBuf {
    let (source, lasting) = (scratch(), Path::new(env!("CARGO_TARGET_TMPDIR")).join("install"));
    let git = |arguments: &str| {
        let mut command = Command::new("git");
        command.env("GIT_CONFIG_GLOBAL", "/dev/null").env_remove("GIT_INDEX_FILE").current_dir(repo(""));
        command.env("GIT_DIR", source.path().join(".git")).env("GIT_WORK_TREE", repo(""));
        finish(command.args(arguments.split(' '))).succeeded();
    };
    git("init");
    git("add --all");
    git("-c user.name=test -c user.email=test@example.invalid commit --message=test");

    // A home of its own keeps Cargo's clone out of the user's, whose registry and settings it shares.
    let users = std::env::var_os("CARGO_HOME")
        .map(PathBuf::from)
        .or(std::env::home_dir().map(|home| home.join(".cargo")));
    let cargo_home = lasting.join("home");
    fs::create_dir_all(&cargo_home).unwrap();
    for name in ["registry", "config.toml", "config"] {
        let (shared, link) = (users.as_ref().unwrap().join(name), cargo_home.join(name));
        if shared.exists() && !link.exists() {
            symlink(shared, link).unwrap();
        }
    }

    let (launcher, target) = if tools(OLD_GLIBC_STAMP).exists() {
        (repo("scripts/for-old-glibc.sh"), lasting.join("target-old-glibc"))
    } else {
        ("env".into(), lasting.join("target"))
    };
    let root = &lasting.join("root");
    let _ = fs::remove_dir_all(root);
    fs::create_dir(root).unwrap();
    let mut cargo = Command::new(launcher);
    cargo.args([
        env!("CARGO"),
        "install",
        "--locked",
        "--debug",
        "--git",
        &format!("file://{}", source.path().display()),
        "gputally",
    ]);
    cargo.arg("--root").arg(root).arg("--target-dir").arg(&target);
    finish(cargo.env("CARGO_HOME", &cargo_home).env("CARGO_INCREMENTAL", "0").current_dir(root)).succeeded();

    fs::remove_dir_all(cargo_home.join("git")).unwrap();
    let mut find = Command::new("find");
    find.arg(target).args(["-name", "*gputally*", "-prune", "-exec", "rm", "-r", "{}", "+"]);
    finish(&mut find).succeeded();
    root.join("bin/gputally")
}
