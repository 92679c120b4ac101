//! One reading of a job's stacks. No answer of a child process is trusted.

use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, Instant, SystemTime};

use gputally_model::stacks::{Frame, ProcessStacks, PythonFrame, Stacks, ThreadStack, interleave};

use super::capture::{ENDED, Thread, capture};
use super::child::STACKS_COMMAND;
use super::names::{Names, Site};
use super::pool::Pool;
use super::processes::{Target, Targets};
use super::protocol::{Answer, MAX_FRAMES, PythonCall, Request, Walk};
use crate::os::maps::Mapping;
use crate::os::{ProcessKey, own_command};
use crate::places::{MappedFile, ask, bounded, program_of};

/// The time for the walks of all processes.
const TIME_LIMIT: Duration = Duration::from_secs(25);

/// A job's stacks at one time.
pub(crate) struct Reading {
    pub processes: Vec<ProcessStacks>,
    pub merged: Stacks,
    pub took: Duration,
}

/// A process whose frames have no names yet.
pub(super) struct Walked {
    program: PathBuf,
    pub threads: Vec<(ThreadStack, Vec<Site>, Vec<PythonCall>)>,
}

impl Reading {
    pub(super) fn take(job: &Targets, pool: &Pool) -> Self {
        let (began, taken, user, targets) = (Instant::now(), SystemTime::now(), job.uid, job.find());
        let keys = targets.iter().map(|target| target.key).collect();
        let read = move |process| walk(process, user, || own_command(STACKS_COMMAND));
        let walked = pool.map(user, keys, TIME_LIMIT, read);
        let walked = Vec::from_iter(
            walked.into_iter().map(|it| it.unwrap_or(Err("the process was not read in time"))),
        );
        let sites = targets.iter().zip(&walked).flat_map(|(target, walked)| {
            let threads = walked.iter().flat_map(|walked| &walked.threads);
            threads.flat_map(|(_, sites, _)| sites).map(|site| (target.key, site))
        });
        let names = Names::look_up(sites, user, pool);
        let processes =
            Vec::from_iter(targets.iter().zip(walked).map(|(target, walked)| named(target, walked, &names)));
        Self { merged: Stacks::of(taken, &processes), processes, took: began.elapsed() }
    }
}

pub(super) fn walk(process: ProcessKey, user: u32, command: fn() -> Command) -> Result<Walked, &'static str> {
    let (memory, threads) = capture(process, user)?;
    let request = Request {
        process,
        threads: threads.iter().map(|it| (it.inner_id, it.registers.clone().ok())).collect(),
    };
    let failed = || {
        if process.is_running() {
            "the reader of the stacks failed, or ran out of time or memory"
        } else {
            ENDED
        }
    };
    let file = memory.file.try_clone().map_err(|_| failed())?;
    let answer =
        ask::<Answer>(command(), file.into(), &request).ok().filter(|answer| answer.len() == threads.len());
    let has_file = |it: &&Mapping| it.inode != 0 || it.path.as_os_str() == "[vdso]";
    let site = |address: u64| match memory.mapping_at(address).filter(has_file) {
        Some(mapping) => Site {
            file: Some(MappedFile::of(mapping)),
            offset: (address - mapping.addresses.start).wrapping_add(mapping.offset),
        },
        None => Site { file: None, offset: address },
    };
    let each = threads.into_iter().zip(answer.ok_or_else(failed)?).map(|(thread, walk)| {
        let Thread { id, name, sleeps, has_time_limit, registers, .. } = thread;
        let Walk { native, mut python, native_problem, python_problem, is_passive } = walk;
        let problems =
            Vec::from_iter([registers.err().or(native_problem), python_problem].into_iter().flatten());
        let problem = problems.first().map(|_| bounded(&problems.join("; ")));
        python.truncate(MAX_FRAMES);
        let (name, frames) = (bounded(&name), Vec::new());
        let stack = ThreadStack { id, name, sleeps, has_time_limit, is_passive, frames, problem };
        (stack, native.into_iter().take(MAX_FRAMES).map(site).collect(), python)
    });
    Ok(Walked { program: program_of(process.pid), threads: each.collect() })
}

fn named(target: &Target, walked: Result<Walked, &'static str>, names: &Names) -> ProcessStacks {
    let pid = target.key.pid.0;
    let threads = match walked {
        Err(problem) => vec![ThreadStack {
            id: pid,
            name: bounded(&target.name),
            problem: Some(problem.into()),
            ..ThreadStack::default()
        }],
        Ok(Walked { program, threads }) => {
            Vec::from_iter(threads.into_iter().map(|(thread, sites, python)| {
                let mut native = Vec::from_iter(sites.iter().flat_map(|site| names.frames(site, &program)));
                // In a program with symbols, code without one is the linker's.
                if native.iter().any(|frame| frame.is_own && !frame.place.function.is_empty()) {
                    native.iter_mut().for_each(|frame| frame.is_own &= !frame.place.function.is_empty());
                }
                // In one with lines, code without them is of a library that was linked in.
                if native.iter().any(|frame| frame.is_own && !frame.place.file.is_empty()) {
                    native.iter_mut().for_each(|frame| frame.is_own &= !frame.place.file.is_empty());
                }
                let python = python.iter().map(|call| PythonFrame {
                    frame: Frame::python(bounded(&call.function), bounded(&call.file), call.line),
                    is_entry: call.is_entry,
                });
                let mut frames = interleave(native, &Vec::from_iter(python));
                let is_cut = frames.len() > MAX_FRAMES;
                frames.truncate(MAX_FRAMES);
                let cut = is_cut.then(|| format!("the stack is deeper than {MAX_FRAMES} frames").into());
                ThreadStack { frames, problem: thread.problem.clone().or(cut), ..thread }
            }))
        }
    };
    ProcessStacks { pid, rank: target.rank, parent: target.parent.map(|parent| parent.0), threads }
}
