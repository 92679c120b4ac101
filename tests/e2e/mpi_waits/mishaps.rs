//! Ranks that fail, throw or end, and those whose waits cannot be recorded.

use std::process::Command;

use gputally_daemon::RankFile;
use gputally_model::process_facts::ExitStatus::{self, Aborted, Code};
use libtest_mimic::Trial;

use super::Library::{self, Mpich, Open, Standard};
use super::account::account;
use super::{preloaded, segment_of};
use crate::support::*;

pub fn cases() -> Vec<Trial> {
    let (open, mpich, recent, cxx) = (Open.need(), Mpich.need(), Standard.need(), Need::Program("g++"));
    vec![
        case!(bad_arguments_fail_as_without_the_shim(Open), open, cxx),
        case!(bad_arguments_fail_as_without_the_shim(Mpich), mpich, cxx),
        case!(bad_arguments_fail_as_without_the_shim(Standard), mpich, recent, cxx),
        case!(a_call_that_throws_is_closed(Open), open, cxx),
        case!(a_call_that_throws_is_closed(Mpich), mpich, cxx),
        case!(an_end_is_declared(Open, "abort", Aborted(300)), open, cxx),
        case!(an_end_is_declared(Mpich, "abort", Aborted(300)), mpich, cxx),
        case!(an_end_is_declared(Mpich, "return", Code(2)), mpich, cxx),
        case!(an_end_is_declared(Mpich, "exit", Code(3)), mpich, cxx),
        case!(an_end_is_declared(Mpich, "_exit", Code(4)), mpich, cxx),
        case!(an_end_is_declared(Mpich, "quick_exit", Code(5)), mpich, cxx),
        case!(a_killed_rank_keeps_its_wait, mpich, cxx),
        case!(records_that_could_be_wrong_are_withheld, open, mpich, cxx),
        case!(an_unknown_abi_is_only_timed),
    ]
}

fn command(library: Library, flags: &[&str], arguments: &[&str]) -> Command {
    let program = library.compile("workloads/mpi_mishaps.cpp", &[flags, &["-lstdc++", "-ldl"]].concat());
    let mut command = library.launcher().launch(1, program);
    command.args(arguments);
    command
}

/// Lets the rank go on, once its segment is open.
fn start(mut command: Command) -> (Running, RankFile) {
    let mut running = Running::start(preloaded(&mut command));
    let rank = segment_of(&running.read_line());
    assert_eq!(rank.declared_exit(), None);
    running.send_line("");
    (running, rank)
}

fn ended(command: Command) -> RankFile {
    let (mut running, rank) = start(command);
    running.wait();
    rank
}

fn bad_arguments_fail_as_without_the_shim(library: Library) {
    let mut command = command(library, &[], &["errors"]);
    let plain = finish(&mut command).succeeded().stdout;
    assert!(plain.lines().filter(|&class| class != "0").count() > 20, "{plain}");
    assert_eq!(finish(preloaded(&mut command)).succeeded().stdout, plain);
}

fn a_call_that_throws_is_closed(library: Library) {
    let (mut running, rank) = start(command(library, &[], &["exception"]));
    for (line, last_call) in [("caught", "MPI_Recv"), ("caught", "MPI_Recv"), ("went on", "MPI_Barrier")] {
        assert_eq!(running.read_line().trim(), line);
        assert_eq!(account(&rank.mpi().unwrap()), "WORLD:uncounted WORLD:untracked");
        assert_eq!(&*rank.last_mpi_call().unwrap(), last_call);
        running.send_line("");
    }
    assert_eq!(running.wait_with_input_open().code(), Some(2));

    let (job, _) = measure(
        Command::new("sh")
            .args(["-c", r#""$@" </dev/null; true"#, "sh"])
            .arg(repo("scripts/mpirun.sh"))
            .args(command(library, &[], &["exception"]).get_args()),
    );
    assert_eq!(number(&job["host"]["mpiCalls"]), 3.0);
}

fn an_end_is_declared(library: Library, how: &str, expected: ExitStatus) {
    assert_eq!(ended(command(library, &[], &[how])).declared_exit(), Some(expected));
}

fn a_killed_rank_keeps_its_wait() {
    let rank = ended(command(Mpich, &[], &["killed"]));
    let reading = rank.mpi().unwrap();
    assert_eq!(account(&reading), "MPI_Recv all(Receive MPI_Recv WORLD 0 6 #1)");
    assert_eq!(rank.last_mpi_call(), Some("MPI_Recv".into()));
    assert_eq!(rank.declared_exit(), None);
}

fn records_that_could_be_wrong_are_withheld() {
    for (flags, arguments, reason) in [
        (&[][..], &["failure"][..], "had a collective fail"),
        (&[], &["second", "libmpi.so.40"], "has loaded more than one MPI"),
        (&["-DBYPASS"], &["return"], "makes MPI calls that the shim does not see"),
    ] {
        let rank = ended(command(Mpich, flags, arguments));
        assert_eq!((rank.mpi(), rank.declared_exit()), (Err(reason), Some(Code(2))));
        assert_eq!(&*rank.last_mpi_call().unwrap(), "MPI_Finalize");
    }
}

fn an_unknown_abi_is_only_timed() {
    let daemon = Daemon::start();
    let mut running = Running::start(&mut daemon.injected(compile_serial("workloads/serial_wait.c")));
    let row = daemon.process_when(running.pid(), |row| row["threads"][0]["call"] == "MPI_Recv");
    assert!(!row.to_string().contains("FAILED"), "{row:#}");
    let rank = segment_of(&running.pid().to_string());
    assert_eq!(rank.mpi(), Err("uses an MPI whose ABI is unknown"));
    assert_eq!(&*rank.last_mpi_call().unwrap(), "MPI_Recv");
    running.send_line("");
    assert!(running.wait().success());
}
