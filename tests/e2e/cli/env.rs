//! `gputally env`, and where the shim is unpacked.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Command;

use libtest_mimic::Trial;

use super::shell;
use crate::lifetimes::has_ended;
use crate::support::{Daemon, Need, Running, case, compile_serial, finish, scratch, shim};

pub fn cases() -> Vec<Trial> {
    vec![
        case!(applying_it_twice_changes_nothing),
        case!(the_users_own_hooks_are_kept_word_for_word),
        case!(it_points_programs_at_the_daemon),
        case!(a_damaged_shim_is_replaced),
        case!(an_unusable_cache_is_passed_over),
        case!(an_unusable_mount_is_passed_over("noexec"), Need::Root, Need::Program("unshare")),
        case!(an_unusable_mount_is_passed_over("ro"), Need::Root, Need::Program("unshare")),
    ]
}

fn applying_it_twice_changes_nothing() {
    let [never, once, twice] = [0, 1, 2].map(|times| {
        finish(&mut shell(&(r#"eval "$("$0" env)"; "#.repeat(times) + "env | sort"))).succeeded()
    });
    assert_eq!(once, twice);
    let added = once.stdout.lines().filter(|line| !never.stdout.lines().any(|old| old == *line));
    let names: Vec<_> = added.filter_map(|line| Some(line.split_once('=')?.0)).collect();
    assert_eq!(names, ["CUDA_INJECTION64_PATH", "GPUTALLY_SOCKETS", "LD_PRELOAD", "OPENCL_LAYERS"]);
}

fn the_users_own_hooks_are_kept_word_for_word() {
    let layer = "/my layers/it's \"$(echo x)\" `y` \\ !\n.so";
    let mut command =
        shell(r#"eval "$("$0" env)"; printf '%s|' "$LD_PRELOAD" "$OPENCL_LAYERS" "$CUDA_INJECTION64_PATH""#);
    command.env("LD_PRELOAD", "libm.so.6").env("CUDA_INJECTION64_PATH", "/profiler.so");
    let values =
        finish(command.env("OPENCL_LAYERS", format!("{layer}:/old/libgputally.so"))).succeeded().stdout;
    let ours = unpacked(|_| {}).display().to_string();
    assert_eq!(values, format!("{ours}:libm.so.6|{ours}:{layer}|/profiler.so|"));
}

fn it_points_programs_at_the_daemon() {
    let daemon = Daemon::start();
    let mut command = shell(r#"eval "$("$0" env)"; exec "$1" init barrier finalize"#);
    let mut rank = Running::start(
        command.arg(compile_serial("workloads/steps.c")).env("GPUTALLY_RUNTIME_DIR", daemon.dir()),
    );
    assert!(rank.wait().success());
    assert_eq!(daemon.process_when(rank.pid(), has_ended)["host"]["mpiCalls"], "1");
}

/// Where `env` says that the shim is. It must be there, whole.
fn unpacked(adjust: impl FnOnce(&mut Command)) -> PathBuf {
    let mut command = shell(r#"eval "$("$0" env)"; printf %s "$LD_PRELOAD""#);
    adjust(command.env_remove("LD_PRELOAD"));
    let path = PathBuf::from(finish(&mut command).succeeded().stdout);
    assert!(fs::read(&path).unwrap() == fs::read(shim()).unwrap(), "{} is not the shim", path.display());
    path
}

fn a_damaged_shim_is_replaced() {
    let home = scratch();
    let at_home = |command: &mut Command| _ = command.env_remove("XDG_CACHE_HOME").env("HOME", home.path());
    let path = unpacked(at_home);
    assert!(path.starts_with(home.path().join(".cache/gputally")), "{}", path.display());
    let mut bytes = fs::read(&path).unwrap();
    *bytes.last_mut().unwrap() ^= 1;
    fs::write(&path, bytes).unwrap();
    assert_eq!(unpacked(at_home), path);
}

fn an_unusable_cache_is_passed_over() {
    let (homes, tmpdir) = (scratch(), scratch());
    fs::write(homes.path().join("file"), "").unwrap();
    let open = homes.path().join("open/.cache/gputally");
    fs::create_dir_all(&open).unwrap();
    fs::set_permissions(open, fs::Permissions::from_mode(0o777)).unwrap();
    for home in [None, Some("a space"), Some("a:colon"), Some("$LIB"), Some("file"), Some("open")] {
        let path = unpacked(|command| {
            command.env_remove("XDG_CACHE_HOME").env_remove("HOME").env("TMPDIR", tmpdir.path());
            command.envs(home.map(|home| ("HOME", homes.path().join(home))));
        });
        assert!(path.starts_with(tmpdir.path()), "{home:?} gave {}", path.display());
    }
}

fn an_unusable_mount_is_passed_over(option: &str) {
    let (cache, home) = (scratch(), scratch());
    let inside = format!(r#"mount -t tmpfs -o {option} none "$XDG_CACHE_HOME" && exec "$0" env"#);
    let mut command = shell(r#"exec unshare --mount sh -c "$1" "$0""#);
    command.arg(inside).env("XDG_CACHE_HOME", cache.path()).env("HOME", home.path());
    let lines = finish(&mut command).succeeded().stdout;
    assert!(lines.contains(&format!("LD_PRELOAD={}/.cache/", home.path().display())), "{lines}");
}
