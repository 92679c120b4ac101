//! The shim leaves a job's output and exit status as they are, whatever the job has done to itself.

use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::process::Command;

use libtest_mimic::Trial;
use rustix::process::Signal;

use crate::support::*;

pub const OLD_GLIBC: &str = "conda/x86_64-conda-linux-gnu/sysroot";

pub fn cases() -> Vec<Trial> {
    let strace = Need::Program("strace");
    vec![
        case!(unharmed("plain", 3)),
        case!(unharmed("forks", 103)),
        case!(unharmed("closed_descriptors", 4)),
        case!(unharmed("short_threads", 4000)),
        case!(unharmed("tiny_file_limit", 0)),
        case!(unharmed("small_file_limit", 3)),
        case!(unharmed("few_descriptors", 0)),
        case!(unharmed("closed_streams", 3)),
        case!(unharmed("locked_memory", 3)),
        case!(unharmed("pending_cancel", 3)),
        case!(unharmed("unwinding", 1)),
        case!(unharmed("forbidden_counter", 3)),
        case!(unharmed("weak_probe", 3)),
        case!(a_stopped_daemon_leaves_descriptor_passing_alone("queue_under_low_limit"), Need::Root),
        case!(a_stopped_daemon_leaves_descriptor_passing_alone("queue_under_fair_limit"), Need::Root),
        case!(a_closed_socket_raises_no_sigpipe, strace),
        case!(a_failed_system_call_is_survived("memfd_create:error=ENOSYS"), strace),
        case!(a_failed_system_call_is_survived("ftruncate:error=ENOSPC"), strace),
        case!(a_failed_system_call_is_survived("mremap:error=ENOMEM"), strace),
        case!(a_failed_system_call_is_survived("fcntl:error=EPERM"), strace),
        case!(a_failed_system_call_is_survived("socket:error=EACCES"), strace),
        case!(a_forked_child_has_a_segment_of_its_own),
        case!(a_child_that_a_signal_handler_forks_in_mid_call_survives, Mpi::Mpich.need()),
        case!(a_fork_is_seen_on_a_kernel_that_cannot_wipe_pages, strace),
        case!(there_is_a_segment_only_after_a_measured_call),
        case!(a_privileged_program_is_left_alone, Need::Root),
        case!(a_sanitized_program_still_starts),
        case!(it_works_under_musl, Need::Program("musl-gcc")),
        case!(it_works_under_glibc_2_17, Need::Tool(OLD_GLIBC)),
    ]
}

fn program() -> PathBuf {
    compile_serial("workloads/harms.c")
}

fn running(program: &Path, condition: &str) -> Command {
    let mut command = Command::new(program);
    command.arg(condition);
    command
}

fn workload(condition: &str) -> Command {
    running(&program(), condition)
}

/// The result of a run with no shim, in which the workload must have reached its end.
#[track_caller]
fn bare(command: &mut Command) -> Finished {
    let finished = finish(command);
    assert_eq!(finished.status.code(), Some(7), "{finished:?}");
    finished
}

fn preloaded(command: &mut Command, socket: &Path) -> Finished {
    finish(command.env("LD_PRELOAD", shim()).env("GPUTALLY_SOCKETS", socket))
}

/// Gives the same result with no daemon, a stopped one and a live one, which counts `calls`.
#[track_caller]
fn check(command: impl Fn() -> Command, calls: u32) {
    let expected = bare(&mut command());
    assert_eq!(preloaded(&mut command(), Path::new("/nonexistent/shim.sock")), expected, "with no daemon");

    let daemon = Daemon::start();
    daemon.process.signal(Signal::STOP);
    assert_eq!(preloaded(&mut command(), &daemon.dir().join("shim.sock")), expected, "with a stopped daemon");

    let (job, finished) = measure_with(gputally(), &command());
    assert_eq!((finished.status, &finished.stdout), (expected.status, &expected.stdout));
    assert!(finished.stderr.starts_with(&expected.stderr), "{finished:?}");
    if calls == 0 {
        assert!(job["host"].is_null(), "the shim should have stood down: {job:#}");
    } else {
        assert_eq!(number(&job["host"]["mpiCalls"]), f64::from(calls), "{job:#}");
    }
}

fn unharmed(condition: &str, calls: u32) {
    check(|| workload(condition), calls);
}

fn a_stopped_daemon_leaves_descriptor_passing_alone(condition: &str) {
    let daemon = Daemon::start();
    daemon.process.signal(Signal::STOP);
    let expected = bare(&mut workload(condition));
    assert_eq!(expected.stdout, "sent 0\n");
    assert_eq!(preloaded(&mut workload(condition), &daemon.dir().join("shim.sock")), expected);
}

/// The workload under the shim, with strace tampering with one system call.
fn tampered(fault: &str, condition: &str) -> Command {
    let mut command = Command::new("strace");
    command.args(["-f", "-o/dev/null", "-e", &format!("inject={fault}"), "-E"]);
    command.arg(format!("LD_PRELOAD={}", shim().display())).arg(program()).arg(condition);
    command.env("GPUTALLY_SOCKETS", "/nonexistent/shim.sock");
    command
}

fn a_closed_socket_raises_no_sigpipe() {
    let directory = scratch();
    let socket = directory.path().join("shim.sock");
    let listener = UnixListener::bind(&socket).unwrap();
    std::thread::spawn(move || listener.incoming().for_each(drop));
    let expected = bare(&mut workload("plain"));
    wait_for("the socket to close between connect and send", || {
        let mut command = tampered("connect:delay_exit=100000", "plain");
        let finished = finish(command.env("GPUTALLY_SOCKETS", &socket).env("GPUTALLY_DEBUG", "1"));
        assert_eq!((finished.status, &finished.stdout), (expected.status, &expected.stdout));
        finished.stderr.contains(&format!("errno {}", libc::EPIPE)).then_some(())
    });
}

fn a_failed_system_call_is_survived(fault: &str) {
    assert_eq!(finish(&mut tampered(fault, "plain")), bare(&mut workload("plain")));
    let explained = finish(tampered(fault, "plain").env("GPUTALLY_DEBUG", "1")).stderr;
    assert!(explained.starts_with("gputally: ") && !explained.contains("errno 2\n"), "{explained}");
}

fn a_forked_child_has_a_segment_of_its_own() {
    assert_counted_apart(&workload("forks"));
}

fn a_fork_is_seen_on_a_kernel_that_cannot_wipe_pages() {
    assert_counted_apart(&tampered("madvise:error=EINVAL", "forks"));
}

fn a_child_that_a_signal_handler_forks_in_mid_call_survives() {
    let mut program = Command::new(Mpi::Mpich.compile("workloads/fork_in_handler.c", &["-O2"]));
    let finished = preloaded(&mut program, Path::new("/nonexistent/shim.sock"));
    assert_eq!(finished.stdout, "0 of 300 children were killed\n");
}

fn assert_counted_apart(forks: &Command) {
    let (job, finished) = measure_with(gputally(), forks);
    assert_eq!(finished.status.code(), Some(7));
    let mut calls: Vec<_> =
        items(&job["processes"]).iter().map(|row| number(&row["host"]["mpiCalls"])).collect();
    calls.sort_by(f64::total_cmp);
    assert_eq!(calls, [3.0, 100.0], "{job:#}");
}

fn there_is_a_segment_only_after_a_measured_call() {
    let segments = |condition, level| {
        preloaded(workload(condition).env("GPUTALLY_LEVEL", level), Path::new("/nonexistent/shim.sock"))
            .stdout
    };
    assert_eq!(segments("segments", "full"), "0 segments\n");
    assert_eq!(segments("call_then_segments", "full"), "1 segments\n");
    assert_eq!(segments("call_then_segments", "states"), "1 segments\n");
    assert_eq!(segments("call_then_segments", "off"), "0 segments\n");
}

/// The loader ignores `LD_PRELOAD` for such a program, so the shim is linked in, as `ld.so.preload` would.
fn a_privileged_program_is_left_alone() {
    let (shim, stub) = (shim(), compile("workloads/stub_mpi.c", &["-shared", "-fPIC"]));
    let search = format!("-Wl,--no-as-needed,-rpath,{}", shim.parent().unwrap().display());
    let linked = compile("workloads/harms.c", &[&search, shim.to_str().unwrap(), stub.to_str().unwrap()]);
    let run = || {
        let mut command = Command::new(&linked);
        bare(command.arg("call_then_segments").env("GPUTALLY_SOCKETS", "/nonexistent/shim.sock")).stdout
    };
    assert_eq!(run(), "1 segments\n");
    std::os::unix::fs::chown(&linked, None, Some(65534)).unwrap();
    std::fs::set_permissions(&linked, std::fs::Permissions::from_mode(0o2755)).unwrap();
    assert_eq!(run(), "0 segments\n");
}

fn a_sanitized_program_still_starts() {
    let stub = compile("workloads/stub_mpi.c", &["-shared", "-fPIC"]);
    let program = compile("workloads/harms.c", &["-fsanitize=address", stub.to_str().unwrap()]);
    check(|| running(&program, "plain"), 3);
}

fn under_another_libc(compiler: &str, flags: &[&str]) {
    let stub = compile_with(compiler, "workloads/stub_mpi.c", &[&["-shared", "-fPIC"], flags].concat());
    let program = compile_with(compiler, "workloads/harms.c", &[&[stub.to_str().unwrap()], flags].concat());
    for (condition, calls) in
        [("plain", 3), ("forks", 103), ("short_threads", 4000), ("forbidden_counter", 3)]
    {
        check(|| running(&program, condition), calls);
    }
}

fn it_works_under_musl() {
    under_another_libc("musl-gcc", &[]);
}

/// The compiler's flags for a program that runs on glibc 2.17.
pub fn old_glibc_flags() -> [String; 4] {
    let root = tools(OLD_GLIBC).display().to_string();
    [
        format!("--sysroot={root}"),
        format!("-B{root}/usr/lib64"),
        format!("-L{root}/usr/lib64"),
        format!("-Wl,--disable-new-dtags,-rpath,{root}/lib64,-dynamic-linker,{root}/lib64/ld-2.17.so"),
    ]
}

fn it_works_under_glibc_2_17() {
    let flags = old_glibc_flags();
    let flags: Vec<_> = flags.iter().map(String::as_str).collect();
    let version = compile("workloads/libc_version.c", &flags);
    assert_eq!(finish(&mut Command::new(version)).stdout, "2.17\n");
    under_another_libc("cc", &flags);
}
