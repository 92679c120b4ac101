//! What the packages hold and require.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{Command, Stdio};

use libtest_mimic::Trial;

use super::{DPKG, PACKAGES, Packages, RPM, package};
use crate::cli::install::{OLD_GLIBC, installed};
use crate::support::*;

pub fn cases() -> Vec<Trial> {
    vec![
        case!(both_packages_hold_the_whole_product, DPKG, RPM, Need::Program("git")),
        case!(a_binary_for_a_later_glibc_is_refused, DPKG, RPM),
        case!(the_rpm_asks_for_no_more_than_glibc_2_28_and_runs_on_it, DPKG, RPM, OLD_GLIBC, Need::Root),
    ]
}

/// What a script prints. Its arguments are paths.
#[track_caller]
fn bash(script: &str, paths: &[&Path]) -> String {
    let mut command = Command::new("bash");
    finish(command.args(["-eo", "pipefail", "-c", script, "bash"]).args(paths)).succeeded().stdout
}

fn unpacked(rpm: &Path) -> tempfile::TempDir {
    let root = scratch();
    bash(r#"rpm2archive - <"$1" | tar -xzC "$2""#, &[rpm, root.path()]);
    root
}

fn both_packages_hold_the_whole_product() {
    let Packages { deb, rpm } = &*PACKAGES;
    let listed = |script: &str, package: &Path| -> BTreeSet<String> {
        bash(script, &[package])
            .lines()
            .map(|line| line.replace("vendor-completions", "site-functions"))
            .collect()
    };
    let files = listed(
        r#"rpm -qp --qf '[%{FILEMODES:perms} %{FILEUSERNAME}/%{FILEGROUPNAME} .%{FILENAMES}\n]' "$1" | grep -v ^d"#,
        rpm,
    );
    assert_eq!(files, listed(r#"dpkg-deb --contents "$1" | awk '!/^d/ { print $1, $2, $6 }'"#, deb));
    for (mode, path) in [
        ("rwxr-xr-x", "usr/bin/gputally"),
        ("rwxr-xr-x", "usr/lib/gputally/libgputally.so"),
        ("rwxr-xr-x", "usr/lib/gputally/slurm/task-prolog"),
        ("rw-r--r--", "usr/lib/systemd/system/gputally.service"),
        ("rw-r--r--", "usr/lib/systemd/system/gputally.socket"),
        ("rw-r--r--", "usr/lib/sysusers.d/gputally.conf"),
        ("rw-r--r--", "usr/include/gputally.h"),
        ("rw-r--r--", "usr/share/gputally/fortran/gputally.f90"),
        ("rw-r--r--", "usr/share/gputally/proto/gputally/v1/node_service.proto"),
        ("rw-r--r--", "usr/share/doc/gputally/docs/install.md"),
        ("rw-r--r--", "usr/share/zsh/site-functions/_gputally"),
        ("rw-r--r--", "usr/share/fish/vendor_completions.d/gputally.fish"),
    ] {
        assert!(files.contains(&format!("-{mode} root/root ./{path}")), "no {mode} {path} in {files:#?}");
    }

    let root = unpacked(rpm);
    let read =
        |path: &str| fs::read(root.path().join(path)).unwrap_or_else(|error| panic!("{path}: {error}"));
    assert!(read("usr/lib/gputally/libgputally.so") == fs::read(shim()).unwrap());
    for name in bash(r#"git -C "$1" ls-files ':!*.c'"#, &[&repo("deploy")]).lines() {
        let directory = match name.split('/').next() {
            Some("gputally.toml") => "etc",
            Some("slurm" | "containers") => "usr/lib",
            _ => "usr/share",
        };
        assert_eq!(
            read(&format!("{directory}/gputally/{name}")),
            fs::read(repo("deploy").join(name)).unwrap()
        );
    }
    let kept =
        bash(r#"rpm -qp --qf '[%{FILENAMES} %{FILEFLAGS:fflags}\n]' "$1" | sed -n 's/ cn$//p'"#, &[rpm]);
    assert!(kept.contains("/etc/gputally/gputally.toml\n"), "{kept}");
    assert_eq!(bash(r#"dpkg-deb --info "$1" conffiles"#, &[deb]), kept);

    let page = bash(r#"zcat "$1/usr/share/man/man1/gputally-daemon.1.gz""#, &[root.path()]);
    assert!(page.contains(r"operators\-group") && page.contains(r"runtime\-dir"), "{page}");
    let complete = r#". "$1/usr/share/bash-completion/completions/gputally"
        COMP_WORDS=(gputally p) COMP_CWORD=1; _gputally gputally p gputally; printf '%s\n' "${COMPREPLY[@]}""#;
    let offered = bash(complete, &[root.path()]);
    assert!(offered.contains("ps\n") && !offered.contains("poll-devices"), "{offered}");
}

fn a_binary_for_a_later_glibc_is_refused() {
    let directory = scratch();
    let refused = finish(package(env!("CARGO_BIN_EXE_gputally").as_ref(), directory.path()).arg("2.9"));
    assert!(!refused.status.success() && refused.stderr.contains("later than 2.9"), "{refused:?}");
    assert_eq!(fs::read_dir(directory).unwrap().count(), 0);
}

fn the_rpm_asks_for_no_more_than_glibc_2_28_and_runs_on_it() {
    let directory = scratch();
    let Packages { deb, rpm } = Packages::made_by(package(installed(), directory.path()).arg("2.28"));
    assert!(bash(r#"dpkg-deb --field "$1" Depends"#, &[&deb]).starts_with("libc6 (>= 2.28),"));
    let requirements = bash(r#"rpm -qp --requires "$1""#, &[&rpm]);
    assert!(
        requirements.contains("libc.so.6(GLIBC_2.28)") && requirements.contains("systemd\n"),
        "{requirements}"
    );
    let base = "ld-linux libc.so.6 libdl.so.2 libm.so.6 libpthread.so.0 librt.so.1 libutil.so.1 libgcc_s.so.1 \
                rpmlib( rtld( config(gputally) systemd /bin/sh";
    for requirement in requirements.lines() {
        assert!(base.split(' ').any(|name| requirement.starts_with(name)), "it requires {requirement}");
    }

    // A root with the package, glibc 2.28 and libgcc, and nothing of this machine's.
    let root = unpacked(&rpm);
    let furnish = r#"cd "$1"; mkdir proc dev; touch dev/null; ln -s lib64 lib
        mkdir lib64; cp -L "$2"/*/sysroot/lib64/{ld-linux*,lib{c,dl,m,pthread,rt,util}.so.?} "$2/lib/libgcc_s.so.1" lib64
        grep -aq 'release version 2\.28' lib64/libc.so.6"#;
    bash(furnish, &[root.path(), &tools("glibc-2.28")]);
    let enter = r#"mount -t proc none proc; mount --bind /dev/null dev/null
        LD_BIND_NOW=1 exec /usr/sbin/chroot . /usr/bin/gputally daemon"#;
    let mut command = Command::new("unshare");
    command.args(["--mount", "sh", "-ec", enter]).current_dir(&root).env_remove("GPUTALLY_RUNTIME_DIR");
    let mut daemon = Running::start(command.stderr(Stdio::null()));
    let runtime_dir = root.path().join("run/gputally");
    wait_for("the daemon", || UnixStream::connect(runtime_dir.join("api.sock")).ok());
    let answer = finish(gputally().args(["jobs", "--all", "--runtime-dir"]).arg(runtime_dir)).succeeded();
    assert!(!answer.stderr.contains("history"), "{answer:?}");
    daemon.signal(rustix::process::Signal::TERM);
    assert!(daemon.wait().success() && root.path().join("var/lib/gputally/history.db").exists());
}
