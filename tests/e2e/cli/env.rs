//! `gputally env`, and where the shim is unpacked.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Command;

use libtest_mimic::Trial;

use super::shell;
use crate::lifetimes::has_ended;
use crate::support::{
    Daemon, Need, Running, case, compile_serial, compile_with, finish, scratch, shim, tools,
};

const LOADER_32: &str = "glibc-i386/lib32/ld-linux.so.2";

pub fn cases() -> Vec<Trial> {
    vec![
        case!(applying_it_twice_changes_nothing),
        case!(the_users_own_hooks_are_kept_word_for_word),
        case!(it_points_programs_at_the_daemon),
        case!(a_damaged_shim_is_replaced),
        case!(an_unusable_home_is_passed_over, Need::Root, Need::Program("unshare")),
        case!(a_32_bit_program_is_left_alone, Need::Tool(LOADER_32)),
        case!(the_preload_works_under_musl_and_through_a_shell, Need::Program("musl-gcc")),
        case!(another_user_and_an_emptied_cache_are_no_trouble, Need::Root, Need::Program("unshare")),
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
    assert_eq!(
        names,
        ["CUDA_INJECTION64_PATH", "GPUTALLY_SOCKETS", "LD_PRELOAD", "NCCL_SET_THREAD_NAME", "OPENCL_LAYERS"]
    );
}

fn the_users_own_hooks_are_kept_word_for_word() {
    let layer = "/my layers/it's \"$(echo x)\" `y` \\ !\n.so";
    let mut command =
        shell(r#"eval "$("$0" env)"; printf '%s|' "$LD_PRELOAD" "$OPENCL_LAYERS" "$CUDA_INJECTION64_PATH""#);
    command.env("LD_PRELOAD", "libm.so.6").env("CUDA_INJECTION64_PATH", "/profiler.so");
    let values =
        finish(command.env("OPENCL_LAYERS", format!("{layer}:/old/libgputally.so"))).succeeded().stdout;
    let ours = unpacked(shell(WHERE));
    let preload = finish(&mut shell(r#"eval "$("$0" env)"; printf %s "$LD_PRELOAD""#)).stdout;
    assert_eq!(values, format!("{preload}:libm.so.6|{}:{layer}|/profiler.so|", ours.display()));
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

const WHERE: &str = r#"eval "$("$0" env)"; printf %s "$CUDA_INJECTION64_PATH""#;

/// Where a shell that runs [`WHERE`] says that the shim is. It must be there, whole.
fn unpacked(mut shell: Command) -> PathBuf {
    let path = PathBuf::from(finish(&mut shell).succeeded().stdout);
    assert!(fs::read(&path).unwrap() == fs::read(shim()).unwrap(), "{} is not the shim", path.display());
    path
}

fn a_damaged_shim_is_replaced() {
    let home = scratch();
    let at_home = || {
        let mut command = shell(WHERE);
        command.env_remove("XDG_DATA_HOME").env("HOME", home.path());
        unpacked(command)
    };
    let path = at_home();
    assert!(path.starts_with(home.path().join(".local/share/gputally")), "{}", path.display());
    let mut bytes = fs::read(&path).unwrap();
    *bytes.last_mut().unwrap() ^= 1;
    fs::write(&path, bytes).unwrap();
    assert_eq!(at_home(), path);
}

/// A shell with mounts of its own, in which `/usr/local` is empty and mounted with `option`.
fn with_own_mounts(option: &str, script: &str) -> Command {
    let mut command = shell(r#"exec unshare --mount sh -ec "$1" "$0""#);
    command.arg(format!("mount -t tmpfs -o {option},mode=755 none /usr/local; {script}"));
    command.env_remove("XDG_DATA_HOME").env_remove("XDG_CACHE_HOME");
    command
}

fn an_unusable_home_is_passed_over() {
    let (homes, tmpdir) = (scratch(), scratch());
    fs::write(homes.path().join("file"), "").unwrap();
    for place in [".local/share", ".cache"] {
        let open = homes.path().join("open").join(place).join("gputally");
        fs::create_dir_all(&open).unwrap();
        fs::set_permissions(open, fs::Permissions::from_mode(0o777)).unwrap();
    }
    for home in [None, Some("a space"), Some("a:colon"), Some("$LIB"), Some("file"), Some("open")] {
        let mut command = with_own_mounts("ro", WHERE);
        command.env_remove("HOME").env("TMPDIR", tmpdir.path());
        command.envs(home.map(|home| ("HOME", homes.path().join(home))));
        let path = unpacked(command);
        assert!(path.starts_with(tmpdir.path()), "{home:?} gave {}", path.display());
    }
}

fn an_unusable_mount_is_passed_over(option: &str) {
    let home = scratch();
    let mut command = with_own_mounts(option, WHERE);
    command.env("XDG_DATA_HOME", "/usr/local/share").env("HOME", home.path());
    assert!(unpacked(command).starts_with(home.path()));
}

/// Run by itself, the C library prints its version.
fn a_32_bit_program_is_left_alone() {
    let run = |prefix: &str| {
        let mut command = shell(&format!(r#"{prefix} exec "$1" "$2""#));
        finish(command.args([tools(LOADER_32), tools("glibc-i386/lib32/libc.so.6")])).succeeded()
    };
    assert_eq!(run(r#"eval "$("$0" env)";"#), run(""));
}

/// musl replaces no token in `LD_PRELOAD`, and a launcher's remote shell replaces it with nothing.
fn the_preload_works_under_musl_and_through_a_shell() {
    let stub = compile_with("musl-gcc", "workloads/stub_mpi.c", &["-shared", "-fPIC"]);
    let under_musl = compile_with("musl-gcc", "workloads/harms.c", &[stub.to_str().unwrap()]);
    for (start, program) in [
        ("exec", under_musl),
        (r#"eval "LD_PRELOAD=$LD_PRELOAD"; exec"#, compile_serial("workloads/harms.c")),
    ] {
        let mut command = shell(&format!(r#"eval "$("$0" env)"; {start} "$1" call_then_segments"#));
        let finished = finish(command.arg(program));
        assert_eq!((finished.stdout.as_str(), finished.stderr.as_str()), ("1 segments\n", ""));
    }
}

fn another_user_and_an_emptied_cache_are_no_trouble() {
    const SCRIPT: &str = r#"umask 077; eval "$("$0" env)"; rm -rf "$HOME/.cache" "$TMPDIR"/*
        setpriv --reuid=65534 --regid=65534 --clear-groups grep -c libgputally /proc/self/maps"#;
    let (home, tmpdir) = (scratch(), scratch());
    fs::set_permissions(home.path(), fs::Permissions::from_mode(0o700)).unwrap();
    let mut command = with_own_mounts("rw", SCRIPT);
    assert_eq!(finish(command.env("HOME", home.path()).env("TMPDIR", tmpdir.path())).succeeded().stderr, "");
}
