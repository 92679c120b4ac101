//! Being loaded into a program changes nothing for it, and measures it however it is linked.

use std::path::{Path, PathBuf};
use std::process::Command;

use libtest_mimic::Trial;

use crate::harms::{OLD_GLIBC, old_glibc_flags};
use crate::support::*;

pub fn cases() -> Vec<Trial> {
    vec![
        case!(a_probe_finds_only_what_is_there("cc", "full")),
        case!(a_probe_finds_only_what_is_there("cc", "off")),
        case!(a_probe_finds_only_what_is_there("musl-gcc", "full"), Need::Program("musl-gcc")),
        case!(every_kind_of_reference_is_measured("-Wl,-z,lazy")),
        case!(every_kind_of_reference_is_measured("-Wl,-z,now,-z,relro")),
        case!(every_kind_of_reference_is_measured("-Wl,--hash-style=sysv")),
        case!(every_kind_of_reference_is_measured("-Wl,-z,noseparate-code")),
        case!(every_kind_of_reference_is_measured("-fno-plt")),
        case!(every_kind_of_reference_is_measured("-no-pie")),
        case!(every_kind_of_reference_is_measured("-pg")),
        case!(a_library_that_is_loaded_again_and_again_is_measured),
        case!(the_sanitizer_keeps_the_users_options("program")),
        case!(the_sanitizer_keeps_the_users_options("library")),
        case!(the_sanitizer_keeps_the_users_options("environment")),
        case!(two_copies_are_quiet_and_count_once),
        case!(without_a_measured_runtime_it_makes_no_system_call("exit")),
        case!(without_a_measured_runtime_it_makes_no_system_call("_exit")),
        case!(a_program_that_forbids_itself_sockets_is_found_through_proc),
        case!(a_short_rank_under_a_launchers_filter_is_counted),
        case!(a_library_that_cannot_be_wrapped_is_reported, Need::Program("strace")),
        case!(it_loads_in_an_image_that_has_only_libc(&[]), Need::Root),
        case!(it_loads_in_an_image_that_has_only_libc(&old_glibc_flags()), Need::Root, Need::Tool(OLD_GLIBC)),
        case!(it_fetches_the_threads_library_for_an_old_glibc, Need::Tool(OLD_GLIBC)),
    ]
}

fn text(path: &Path) -> &str {
    path.to_str().unwrap()
}

fn stub(flags: &[&str]) -> PathBuf {
    compile("workloads/stub_mpi.c", &[&["-shared", "-fPIC"], flags].concat())
}

/// Gives the result, which must be the same with the shim. The workloads end with status 7.
#[track_caller]
fn assert_unchanged(command: &mut Command) -> Finished {
    let expected = finish(command);
    assert_eq!(expected.status.code(), Some(7), "{expected:?}");
    command.env("LD_PRELOAD", shim()).env("GPUTALLY_SOCKETS", "/nonexistent/shim.sock");
    assert_eq!(finish(command), expected);
    expected
}

fn mpi_calls(command: &Command) -> f64 {
    number(&measure(command).0["host"]["mpiCalls"])
}

/// A plug-in probes before and after another has brought an MPI of its own, which lacks most of the names.
fn a_probe_finds_only_what_is_there(compiler: &str, level: &str) {
    let library =
        |source, flags: &[&str]| compile_with(compiler, source, &[&["-shared", "-fPIC"], flags].concat());
    let mpi = library("workloads/stub_mpi.c", &[]);
    let [early, with_mpi, late] = [&["-DEARLY"][..], &["-Wl,--no-as-needed", text(&mpi)], &["-DLATE"]]
        .map(|flags| library("workloads/probes.c", flags));
    let mut command = Command::new(compile_with(compiler, "workloads/probes.c", &["-fPIE", "-pie", "-ldl"]));
    let found = assert_unchanged(command.args([early, with_mpi, late]).env("GPUTALLY_LEVEL", level)).stdout;
    assert_eq!(found.matches("MPI_Init: weak 1").count(), 1, "{found}");
}

fn every_kind_of_reference_is_measured(flag: &str) {
    let stub = stub(if flag.starts_with("-Wl") { std::slice::from_ref(&flag) } else { &[] });
    let program = compile("workloads/bindings.c", &["-DLINKED", flag, text(&stub), "-ldl"]);
    assert_eq!(mpi_calls(Command::new(program).current_dir(scratch().path())), 4.0);
}

/// The library's functions take up more stubs than there are, unless those are used again.
fn a_library_that_is_loaded_again_and_again_is_measured() {
    let mut command = Command::new(compile("workloads/bindings.c", &["-ldl"]));
    assert_eq!(mpi_calls(command.arg(stub(&[])).arg("1000")), 1000.0);
}

fn the_sanitizer_keeps_the_users_options(place: &str) {
    let library = compile("workloads/sanitized.c", &["-shared", "-fPIC", "-DOPTIONS"]);
    // A library's options count only if it comes before the sanitizer's, where only the user can put it.
    let options = if place == "library" { "-UOPTIONS" } else { "-DOPTIONS" };
    let mut command =
        Command::new(compile("workloads/sanitized.c", &["-fsanitize=address", "-DMAIN", options]));
    match place {
        "environment" => _ = assert_unchanged(command.env("ASAN_OPTIONS", "exitcode=9")),
        "library" => {
            command.env("ASAN_OPTIONS", "verify_asan_link_order=0");
            let preload = format!("{}:{}", shim().display(), library.display());
            assert_eq!(finish(command.env("LD_PRELOAD", preload)).status.code(), Some(7));
        }
        _ => _ = assert_unchanged(&mut command),
    }
}

fn two_copies_are_quiet_and_count_once() {
    let directory = scratch();
    let copy = directory.path().join("copy.so");
    std::fs::copy(shim(), &copy).unwrap();
    let program = compile("workloads/bindings.c", &["-DLINKED", text(&stub(&[])), "-ldl"]);
    let (job, finished) = measure(Command::new(program).env("LD_PRELOAD", copy));
    assert_eq!(number(&job["host"]["mpiCalls"]), 4.0);
    assert!(finished.stderr.starts_with("\ngputally: job"), "{}", finished.stderr);
}

fn sandboxed(scenario: &str) -> Command {
    let mut command = Command::new(compile("workloads/sandboxed.c", &["-fopenmp", text(&stub(&[]))]));
    command.arg(scenario);
    command
}

fn without_a_measured_runtime_it_makes_no_system_call(end: &str) {
    assert_unchanged(&mut sandboxed(end));
}

fn a_program_that_forbids_itself_sockets_is_found_through_proc() {
    let daemon = Daemon::start();
    let mut process = Running::start(daemon.inject(&mut sandboxed("mpi")));
    daemon.process_when(process.pid(), |found| found["threads"][0]["call"] == "MPI_Recv");
    assert_eq!(process.wait().code(), Some(7));
}

fn a_short_rank_under_a_launchers_filter_is_counted() {
    assert_eq!(mpi_calls(sandboxed("launch").arg(compile_serial("workloads/in_container.c"))), 3.0);
}

/// The first `mprotect` after the loader's own is made to fail, and a region gives the process a segment.
fn a_library_that_cannot_be_wrapped_is_reported() {
    let program = compile_serial("workloads/turns.c");
    let mut count = Command::new("strace");
    count.args(["-e", "trace=mprotect", "-E", &format!("LD_PRELOAD={}", shim().display())]).arg(&program);
    let calls = finish(count.env("GPUTALLY_SOCKETS", "/nonexistent/shim.sock")).stderr;
    let first_write = calls.lines().position(|call| call.contains("PROT_WRITE")).unwrap() + 1;
    let mut command = Command::new("strace");
    command
        .args(["-o/dev/null", "-e", &format!("inject=mprotect:error=EACCES:when={first_write}")])
        .arg(program);
    let (job, finished) = measure(&command);
    assert!(job["unseen"].to_string().contains("MPI was not measured in 1 process"), "{job:#}");
    assert!(finished.stdout.contains(r#""told": nan"#), "{}", finished.stdout);
}

/// A program that calls MPI and needs no library but its MPI and libc.
fn plain_program(flags: &[String]) -> PathBuf {
    let flags: Vec<_> = flags.iter().map(String::as_str).chain(["-Wl,--as-needed"]).collect();
    let program = compile("workloads/in_container.c", &[&flags[..], &[text(&stub(&flags))]].concat());
    let libraries = finish(Command::new("readelf").arg("-d").arg(&program)).stdout;
    assert!(!libraries.contains("libpthread") && !libraries.contains("libdl"), "{libraries}");
    program
}

fn it_loads_in_an_image_that_has_only_libc(flags: &[String]) {
    const COPY: &str = r#"for file in "$0" "$1" $(LD_TRACE_LOADED_OBJECTS=1 "$0" | grep -o '/[^ ]* (' | tr -d '('); do
        cp -L --parents "$file" .; done"#;
    let (image, program) = (scratch(), plain_program(flags));
    finish(Command::new("sh").args(["-ec", COPY]).args([&program, &shim()]).current_dir(&image)).succeeded();
    let mut command = Command::new("unshare");
    command.arg("--root").arg(image.path()).arg(program).env("LD_PRELOAD", shim());
    assert_eq!(finish(&mut command).succeeded().stderr, "the program's own line\n");
}

fn it_fetches_the_threads_library_for_an_old_glibc() {
    assert_eq!(mpi_calls(&Command::new(plain_program(&old_glibc_flags()))), 3.0);
}
