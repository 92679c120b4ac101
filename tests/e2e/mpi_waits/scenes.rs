//! Runs programs into known waits, and compares each reading with the program's own account.

use std::collections::BTreeSet;
use std::path::Path;
use std::time::{Duration, Instant};

use gputally_daemon::{MpiReading, RankFile};
use libtest_mimic::Trial;

use super::Library::{self, Mpich, Mpich5, Open, Standard};
use super::account::{account, members};
use super::{preloaded, segment_of};
use crate::support::*;

pub fn cases() -> Vec<Trial> {
    let (open, mpich, recent, gfortran) =
        (Open.need(), Mpich.need(), Mpich5.need(), Need::Program("gfortran"));
    vec![
        case!(c_waits_are_read(Open, "single"), open),
        case!(c_waits_are_read(Open, "threads"), open),
        case!(c_waits_are_read(Mpich, "single"), mpich),
        case!(c_waits_are_read(Mpich, "threads"), mpich),
        case!(c_waits_are_read(Mpich5, "single"), mpich, recent),
        case!(c_waits_are_read(Standard, "single"), mpich, recent),
        case!(c_waits_are_read(Standard, "threads"), mpich, recent),
        case!(fortran_waits_are_read(Open, "-DMPIF"), open, gfortran),
        case!(fortran_waits_are_read(Open, "-DMODULE"), open, gfortran),
        case!(fortran_waits_are_read(Open, "-DF08"), open, gfortran),
        case!(fortran_waits_are_read(Mpich, "-DMPIF"), mpich, gfortran),
        case!(fortran_waits_are_read(Mpich, "-DMODULE"), mpich, gfortran),
        case!(fortran_waits_are_read(Mpich, "-DF08"), mpich, gfortran),
    ]
}

fn c_waits_are_read(library: Library, threads: &str) {
    play(library, &library.compile("workloads/mpi_waits.c", &["-ldl"]), threads);
}

fn fortran_waits_are_read(library: Library, binding: &str) {
    let flags = [binding, "-ffree-line-length-none"];
    play(library, &library.launcher().compile_fortran("workloads/mpi_waits.F90", &flags), "");
}

fn play(library: Library, program: &Path, argument: &str) {
    let directory = scratch();
    let mut running =
        Running::start(preloaded(library.launcher().launch(3, program).arg(directory.path()).arg(argument)));
    let pids: Vec<_> = running.read_line().split_whitespace().map(str::to_owned).collect();
    let ranks: Vec<_> = pids.iter().map(|pid| segment_of(pid)).collect();
    let maps = std::fs::read_to_string(format!("/proc/{}/maps", pids[0])).unwrap();
    for scene in 1.. {
        let expected = running.read_line();
        if expected.trim() == "end" {
            break;
        }
        let reading = await_account(&ranks, expected.trim());
        for thread in &reading.threads {
            assert!(
                file_at(&maps, thread.caller).is_some_and(|file| Path::new(file) == program),
                "{thread:x?}"
            );
        }
        if scene == 1 {
            check_threads(&reading, &pids[0]);
        }
        std::fs::write(directory.path().join(scene.to_string()), "").unwrap();
    }
    assert!(running.wait_with_input_open().success());

    let ended: Vec<_> = ranks.iter().map(|rank| rank.mpi().unwrap().state).collect();
    for (rank, state) in (0..).zip(&ended) {
        assert_eq!((state.rank, state.size, state.launch), (rank, 3, ended[0].launch));
        let untracked: Vec<_> =
            state.communicators.iter().filter(|it| it.untracked).map(|it| it.id).collect();
        assert!(state.finalized && state.operations.is_empty(), "{state:#?}");
        assert!(state.communicators.len() - untracked.len() <= 3, "{state:#?}");
        for channel in state.channels.iter().filter(|it| !untracked.contains(&it.communicator)) {
            let is_other_end = |other: &&gputally_model::mpi_state::Channel| {
                (other.communicator, other.peer, other.tag) == (channel.communicator, rank, channel.tag)
            };
            let other = ended[channel.peer as usize].channels.iter().find(is_other_end).unwrap();
            assert_eq!(channel.sent, other.received, "{channel:?}");
        }
    }
    assert_eq!(ended[0].launch != 0, library == Open);
    assert_eq!(&*ranks[0].last_mpi_call().unwrap(), "MPI_Finalize");
}

/// Waits until rank 0 reads as expected, and the other members know the communicators that it waits on.
fn await_account(ranks: &[RankFile], expected: &str) -> MpiReading {
    let began = Instant::now();
    loop {
        let reading = ranks[0].mpi();
        let found = reading.as_ref().map(account);
        if found.as_deref() == Ok(expected) && others_agree(ranks, reading.as_ref().unwrap()) {
            return reading.unwrap();
        }
        assert!(began.elapsed() < Duration::from_secs(60), "expected {expected}\nbut found {found:?}");
        std::thread::sleep(Duration::from_millis(2));
    }
}

fn others_agree(ranks: &[RankFile], MpiReading { state, .. }: &MpiReading) -> bool {
    let ids: BTreeSet<_> = state.communicators.iter().map(|communicator| communicator.id).collect();
    assert_eq!(ids.len(), state.communicators.len());
    let mut used = state
        .communicators
        .iter()
        .filter(|it| state.operations.iter().any(|open| open.communicator == it.id));
    used.all(|own| {
        members(own).into_iter().all(|member| {
            let theirs = ranks[member as usize].mpi().map(|reading| reading.state.communicators);
            theirs.is_ok_and(|theirs| theirs.iter().any(|it| it.id == own.id && it.members == own.members))
        })
    })
}

/// In the first scene, each thread either waits in MPI or is MPI's own.
fn check_threads(reading: &MpiReading, pid: &str) {
    let tasks = std::fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten();
    let living: BTreeSet<u32> =
        tasks.map(|task| task.file_name().to_string_lossy().parse().unwrap()).collect();
    let mut named: Vec<_> =
        reading.threads.iter().map(|thread| thread.thread).chain(reading.library_threads.clone()).collect();
    named.sort_unstable();
    assert_eq!(named, Vec::from_iter(living));
}

fn file_at(maps: &str, address: u64) -> Option<&str> {
    maps.lines().find_map(|line| {
        let (start, end) = line.split(' ').next()?.split_once('-')?;
        let [start, end] = [start, end].map(|text| u64::from_str_radix(text, 16).unwrap());
        (start..end).contains(&address).then(|| line.find('/').map(|at| &line[at..]))?
    })
}
