//! More samples than the API's pace allows, and the parsers of a job's code on damaged input.

use std::cell::Cell;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};

use gputally_model::stacks::is_passive_python;

use super::memory::Memory;
use super::protocol::Registers;
use super::reading::walk;
use super::walk::Walker;
use crate::os::maps::Mapping;
use crate::os::{Pid, ProcessInfo, ProcessKey, monotonic};

const CHILD: [&str; 3] = ["--ignored", "--exact", "stacks::tests::child"];

/// The test binary stands in for `gputally`, and this test for its hidden subcommand.
#[test]
#[ignore = "the other tests run this as their child process"]
fn child() {
    super::stacks_main();
}

fn reader() -> Command {
    let mut command = Command::new("/proc/self/exe");
    command.args(CHILD);
    command
}

fn reader_that_is_killed() -> Command {
    let mut command = Command::new("timeout");
    command.args(["--signal=KILL", &format!("0.0{:03}1", monotonic().0 % 200)]);
    command.arg(std::env::current_exe().unwrap()).args(CHILD);
    command
}

#[test]
fn a_wait_is_never_interrupted_even_if_the_reader_is_killed() {
    let directory = tempfile::tempdir().unwrap();
    let (source, program) = (
        concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/workloads/epoll_waiter.c"),
        directory.path().join("waiter"),
    );
    assert!(Command::new("cc").args([source, "-pthread", "-o"]).arg(&program).status().unwrap().success());
    let mut job = Command::new(program).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    BufReader::new(job.stdout.as_mut().unwrap()).read_line(&mut String::new()).unwrap();
    let process = ProcessInfo::of(Pid(job.id())).unwrap();

    let is_whole = |command| {
        walk(ProcessKey::of(&process), process.uid, command)
            .is_ok_and(|walked| matches!(&walked.threads[..], [(main, frames, _), _] if main.problem.is_none() && frames.len() > 2))
    };
    assert_eq!((0..1000).filter(|_| is_whole(reader)).count(), 1000);
    assert!((0..200).filter(|_| !is_whole(reader_that_is_killed)).count() > 0, "no reader was killed");
    drop(job.stdin.take());
    assert!(job.wait().unwrap().success());
}

/// Walks a stack through a program whose tables and code are damaged, from registers that are made up.
#[test]
fn fuzz_stack_walks() {
    const BASE: u64 = 1 << 32;
    let program = std::fs::read("/bin/cat").unwrap();
    let (path, length) = (Path::new("/bin/cat"), program.len() as u64);
    let mappings = vec![Mapping {
        addresses: BASE..BASE + length,
        is_shared: false,
        is_executable: true,
        offset: 0,
        device: (0, 0),
        inode: 1,
        path: path.into(),
    }];
    let memory = Memory { file: tempfile::tempfile().unwrap(), mappings };
    let after_calls = Vec::from_iter((5..program.len()).filter(|&end| program[end - 5] == 0xe8));
    let deepest = Cell::new(0);
    gputally_fuzz::explore(300, |input| {
        let (mut file, mut words) = (program.clone(), Vec::new());
        for &[kind, low, high, value] in input.as_chunks().0 {
            let place = usize::from(u16::from_le_bytes([low, high])) % file.len();
            match kind % 4 {
                0 => file[place] = value,
                1 => words.push(place as u64 + u64::from(value)),
                2 => words.push(BASE + place as u64),
                _ => words.push(BASE + after_calls[place % after_calls.len()] as u64),
            }
        }
        let Some(instruction) = words.pop() else { return };
        let frame = words.pop().filter(|word| word % 2 == 0);
        let mut walker = Walker::new(&memory, [(&memory.mappings[0], &file[..])].into_iter());
        let (frames, _) = walker.walk(&Registers { instruction, stack: 4096, frame, words });
        assert_eq!(frames[0], instruction);
        walker.is_passive(&frames, path);
        deepest.set(deepest.get().max(frames.len()));
    });
    assert!(!cfg!(target_arch = "x86_64") || deepest.get() > 1, "no input was unwound at all");
}

#[test]
fn fuzz_python_sources() {
    #[rustfmt::skip]
    let words = [
        "\n", "\n ", "\n  ", "\n\t", "def ", "async ", "watch", "other", "(", ")", ":", ": ", "while ", "for ", "print",
        "=", ".", "[", "]", ";", "#", "é", "lambda", "with ", "\r",
    ];
    gputally_fuzz::explore(3000, |input| {
        let body = String::from_utf8_lossy(&gputally_fuzz::text(input, &words)).into_owned();
        for line in 0..6 {
            is_passive_python(&body, "<lambda>", line);
            is_passive_python(&format!("def watch(other):{body}"), "watch", line);
        }
        assert!(!is_passive_python(&format!("def watch():\n  peer.send()\n{body}"), "watch", 2));
    });
}
