//! The packages, and the daemon as a service.

mod booted;
mod packages;
mod protocol;
mod system;
mod wheel;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use libtest_mimic::Trial;

use crate::support::{Need, finish, repo};

const DPKG: Need = Need::Program("dpkg-deb");
const RPM: Need = Need::Program("rpmbuild");

pub fn cases() -> Vec<Trial> {
    [booted::cases(), packages::cases(), protocol::cases(), wheel::cases()].into_iter().flatten().collect()
}

struct Packages {
    deb: PathBuf,
    rpm: PathBuf,
}

/// The packages of the binary under test.
static PACKAGES: LazyLock<Packages> = LazyLock::new(|| {
    let directory = Path::new(env!("CARGO_TARGET_TMPDIR")).join("packages");
    Packages::made_by(&mut package(env!("CARGO_BIN_EXE_gputally").as_ref(), &directory))
});

fn package(binary: &Path, directory: &Path) -> Command {
    let mut command = Command::new(repo("scripts/package.sh"));
    command.arg(binary).arg(directory);
    command
}

impl Packages {
    fn made_by(script: &mut Command) -> Self {
        let printed = finish(script).succeeded().stdout;
        let (deb, rpm) = printed.trim_end().split_once('\n').unwrap();
        Self { deb: deb.into(), rpm: rpm.into() }
    }
}
