//! The child process that walks one process's stacks. It gives up its capabilities before it unwinds.

use std::io;
use std::os::fd::AsFd;
use std::process::ExitCode;

use super::memory::Memory;
use super::protocol::{Answer, Request, Walk};
use super::python;
use super::sources::Sources;
use super::walk::Walker;
use crate::os::drop_privileges;
use crate::places::{MappedFile, ProcessFiles, program_of, serve};

/// The hidden subcommand, without arguments, that must call [`stacks_main`].
pub const STACKS_COMMAND: &str = "walk-stacks";

/// The main function of the child. Its standard input is a socket to the daemon.
pub fn stacks_main() -> ExitCode {
    serve("gputally stacks", walk)
}

fn walk(request: &Request, send: &dyn Fn(Answer)) -> io::Result<()> {
    let files = ProcessFiles::of(request.process)?;
    let file = io::stdout().as_fd().try_clone_to_owned()?.into();
    let memory = &*Box::leak(Box::new(Memory { file, mappings: files.mappings.clone() }));
    let unfinished = Some("the walk of the native frames failed, or ran out of time or memory".into());
    let mut walks = vec![Walk { native_problem: unfinished, ..Walk::default() }; request.threads.len()];
    python::read(request, &files, memory, &mut walks);
    send(walks.clone());

    let code = memory.mappings.iter().filter(|mapping| mapping.is_executable).filter_map(|mapping| {
        let bytes: Box<dyn AsRef<[u8]>> = if mapping.path.as_os_str() == "[vdso]" {
            let mut bytes = vec![0; usize::try_from(mapping.addresses.end - mapping.addresses.start).ok()?];
            memory.read(mapping.addresses.start, &mut bytes).ok()?;
            Box::new(bytes)
        } else {
            Box::new(files.mapped(&MappedFile::of(Some(mapping).filter(|it| it.inode != 0)?)).ok()?)
        };
        Some((mapping, bytes))
    });
    let code: Vec<_> = code.collect();
    let (sources, program) = (Sources::open(&files, &walks), program_of(request.process.pid));
    drop(files);
    drop_privileges(c"gputally-stacks")?;
    let mut walker = Walker::new(memory, code.iter().map(|(mapping, bytes)| (*mapping, (**bytes).as_ref())));
    for (walk, (_, registers)) in walks.iter_mut().zip(&request.threads) {
        (walk.native, walk.native_problem) = registers.as_ref().map(|it| walker.walk(it)).unwrap_or_default();
    }
    for walk in walks.iter_mut().skip(1) {
        walk.is_passive = match walk.python.is_empty() {
            true => walk.native_problem.is_none() && walker.is_passive(&walk.native, &program),
            false => walk.python_problem.is_none() && sources.are_passive(&walk.python),
        };
    }
    send(walks);
    Ok(())
}
