//! Reads a process's Python frames with py-spy, and finds the thread of each stack.

use std::sync::OnceLock;

use py_spy::config::LockingStrategy;
use py_spy::python_process_info::is_python_lib;
use py_spy::{Config, PythonSpy, StackTrace};

use super::memory::Memory;
use super::protocol::{MAX_FRAMES, PythonCall, Request, Walk};
use crate::os::maps::Mapping;
use crate::places::{MappedFile, ProcessFiles, program_of};

/// A running interpreter can change its frames while they are read.
const ATTEMPTS: usize = 5;

/// The memory that py-spy is to read.
static MEMORY: OnceLock<&Memory> = OnceLock::new();

/// Takes the place of the C library's function, which is py-spy's only way to a process. The kernel would refuse
/// that call to the daemon's child under Yama or the service's filter, and would let it reach any process.
///
/// # Safety
/// As for the system call.
#[allow(unsafe_code)]
#[unsafe(no_mangle)]
unsafe extern "C" fn process_vm_readv(
    pid: libc::pid_t,
    local: *const libc::iovec,
    local_count: libc::c_ulong,
    remote: *const libc::iovec,
    remote_count: libc::c_ulong,
    flags: libc::c_ulong,
) -> isize {
    // SAFETY: The caller's promise: each list has that many entries, and the local ones are writable.
    unsafe {
        let Some(memory) = MEMORY.get().filter(|_| (local_count, remote_count) == (1, 1)) else {
            let read = libc::syscall(
                libc::SYS_process_vm_readv,
                pid,
                local,
                local_count,
                remote,
                remote_count,
                flags,
            );
            return read.try_into().unwrap_or(-1);
        };
        let bytes = std::slice::from_raw_parts_mut((*local).iov_base.cast(), (*local).iov_len);
        if memory.read((*remote).iov_base.addr() as u64, bytes).is_ok() {
            return bytes.len().cast_signed();
        }
        *libc::__errno_location() = libc::EFAULT;
        -1
    }
}

/// Does nothing for a process without Python. py-spy's errors can quote a file, so none is passed on.
pub(super) fn read(request: &Request, files: &ProcessFiles, memory: &'static Memory, walks: &mut [Walk]) {
    let is_library = |mapping: &&Mapping| mapping.path.to_str().is_some_and(is_python_lib);
    let libraries = Vec::from_iter(memory.mappings.iter().filter(is_library));
    let is_python = |name: &std::ffi::OsStr| name.as_encoded_bytes().starts_with(b"python");
    if libraries.is_empty() && !program_of(request.process.pid).file_name().is_some_and(is_python) {
        return;
    }
    let (_, pid) = (MEMORY.set(memory), request.process.pid.0.cast_signed());
    let config = Config {
        blocking: LockingStrategy::NonBlocking,
        full_filenames: true,
        collect_thread_names: false,
        ..Config::default()
    };
    // py-spy opens the library by its path, where there may be a FIFO or another user's file by now.
    let traces = match libraries.iter().all(|library| files.is_at_its_path(&MappedFile::of(library))) {
        true => (0..ATTEMPTS)
            .find_map(|_| PythonSpy::new(pid, &config).and_then(|mut spy| spy.get_stack_traces()).ok())
            .ok_or("Python's frames could not be read"),
        false => Err("Python's frames could not be read, because its library has been replaced"),
    };
    match traces {
        Ok(traces) => {
            for trace in &traces {
                if let Some(walk) =
                    walks.get_mut(thread_of(trace, request, memory)).filter(|it| it.python.is_empty())
                {
                    walk.python = calls(trace);
                    walk.python_problem = (trace.frames.len() > MAX_FRAMES)
                        .then(|| format!("Python's stack is deeper than {MAX_FRAMES} frames"));
                }
            }
        }
        Err(problem) => walks.iter_mut().take(1).for_each(|walk| walk.python_problem = Some(problem.into())),
    }
}

/// Before 3.11 Python knows only the address of a thread's `pthread`, which is on that thread's stack. The first
/// thread's is not.
fn thread_of(trace: &StackTrace, request: &Request, memory: &Memory) -> usize {
    let stack = memory.mapping_at(trace.thread_id).map(|mapping| mapping.addresses.start..trace.thread_id);
    let threads = request.threads.iter().enumerate();
    let below =
        threads.clone().filter_map(|(index, (_, registers))| Some((registers.as_ref()?.stack, index)));
    let by_stack =
        below.filter(|(pointer, _)| stack.as_ref().is_some_and(|stack| stack.contains(pointer))).max();
    let by_id = threads.clone().find(|(_, (id, _))| Some(u64::from(*id)) == trace.os_thread_id);
    match by_id {
        Some((index, _)) => index,
        // The thread is newer than the capture.
        None if trace.os_thread_id.is_some() && stack.is_some() && by_stack.is_none() => usize::MAX,
        None => by_stack.map_or(0, |(_, index)| index),
    }
}

fn calls(trace: &StackTrace) -> Vec<PythonCall> {
    let each = trace.frames.iter().take(MAX_FRAMES).map(|frame| PythonCall {
        function: frame.name.clone(),
        file: frame.filename.clone(),
        line: u32::try_from(frame.line).ok().filter(|&line| line > 0),
        is_entry: frame.is_entry || frame.is_shim_entry,
    });
    each.collect()
}
