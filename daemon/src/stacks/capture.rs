//! Copies the registers and the top of the stack of each of a process's threads, while they go on.
//!
//! The kernel shows a sleeping thread's registers in `/proc`. A running thread's come from one sample of `perf`.
//! Yama lets only a process's ancestors open those files, which is why the daemon does this and not its child.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::time::{Duration, Instant};

use perf_event::data::Record;
use perf_event::events::Software;
use perf_event::{Builder, SampleFlag, Sampler};

use super::memory::{Memory, words};
use super::protocol::Registers;
use super::walk::ONLY_X86_64;
use crate::os::maps::Mapping;
use crate::os::tasks::number;
use crate::os::{ProcessKey, numbers};

/// The bytes of a stack that are copied at once. Those above them change rarely, and are read during the walk.
const COPIED_BYTES: u32 = 32 << 10;
const MAX_THREADS: usize = 1024;
/// The CPU time of a running thread before it is sampled.
const SAMPLE_AFTER: Duration = Duration::from_micros(200);
/// How long to wait for a sample, before looking whether the thread has gone to sleep.
const SAMPLE_WAIT: Duration = Duration::from_millis(20);
/// How long a thread, and all of a process's, may go without either a reading in `/proc` or a sample.
const THREAD_LIMIT: Duration = Duration::from_secs(2);
const PROCESS_LIMIT: Duration = Duration::from_secs(5);
/// The frame pointer, the stack pointer and the instruction pointer, as `perf` numbers them on x86-64.
const REGISTERS: u64 = 0b111 << 6;

pub(super) const ENDED: &str = "the process has ended, or has started another program";
const NOT_OWNERS: &str = "the job's owner may not read this process";
const REFUSED: &str =
    "the kernel refuses the process's memory: that takes CAP_SYS_PTRACE, or a lower kernel.yama.ptrace_scope";

pub(super) struct Thread {
    pub id: u32,
    pub inner_id: u32,
    pub name: String,
    /// How often the thread had gone to sleep, if it was asleep.
    pub sleeps: Option<u64>,
    pub has_time_limit: bool,
    pub registers: Result<Registers, String>,
}

/// Gives the process's memory and its threads, or why not. `user` must be able to read all that.
pub(super) fn capture(process: ProcessKey, user: u32) -> Result<(Memory, Vec<Thread>), &'static str> {
    let ids = Vec::from_iter(process.pid.threads().take(MAX_THREADS));
    let directory = |id| format!("/proc/{}/task/{id}", process.pid);
    // Once the first thread has ended, only the others show the memory.
    let maps = ids
        .iter()
        .find_map(|id| Some((id, fs::read(directory(*id) + "/maps").ok().filter(|it| !it.is_empty())?)));
    let (living, maps) = maps.ok_or_else(|| if process.is_running() { REFUSED } else { ENDED })?;
    let file = File::open(directory(*living) + "/mem");
    let file =
        file.map_err(|error| if error.kind() == ErrorKind::PermissionDenied { REFUSED } else { ENDED })?;
    // The kernel gives the files of a process to root if it has changed its user or runs an unreadable program.
    if user != 0 && !file.metadata().is_ok_and(|it| it.uid() == user) {
        return Err(NOT_OWNERS);
    }
    let (memory, end) =
        (Memory { file, mappings: Mapping::all(&maps).collect() }, Instant::now() + PROCESS_LIMIT);
    let threads = Vec::from_iter(ids.iter().filter_map(|&id| thread(id, &directory(id), &memory, end)));
    // After `exec` the open file gives nothing, and the registers may be those of a set-uid program.
    let is_same = !matches!(memory.file.read_at(&mut [0], 0), Ok(0)) && process.is_running();
    if is_same { Ok((memory, threads)) } else { Err(ENDED) }
}

/// `None` if the thread has ended.
fn thread(id: u32, directory: &str, memory: &Memory, end: Instant) -> Option<Thread> {
    let read = |name: &str| fs::read(format!("{directory}/{name}")).ok();
    let sleeps = |status: &[u8]| number(&String::from_utf8_lossy(status), "voluntary_ctxt_switches:");
    let (end, mut sampler) = (end.min(Instant::now() + THREAD_LIMIT), None);
    loop {
        let (status, call) = (read("status")?, read("syscall")?);
        let found = |sleeps, registers| Thread {
            id,
            inner_id: numbers(&status, "NSpid:").next_back().unwrap_or(id),
            name: String::from_utf8_lossy(read("comm").unwrap_or_default().trim_ascii_end()).into(),
            sleeps,
            // This is the fourth argument of `futex`.
            has_time_limit: call.split(|&byte| byte == b' ').nth(4) != Some(b"0x0"),
            registers,
        };
        if let Some((stack, instruction)) = asleep_at(&call) {
            // A zombie has no stack.
            let words = memory.words(Some(stack).filter(|&stack| stack != 0)?, COPIED_BYTES as usize / 8);
            if read("syscall")? == call && sleeps(&read("status")?) == sleeps(&status) {
                let registers =
                    Registers { instruction, stack, frame: None, words: words.unwrap_or_default() };
                return Some(found(sleeps(&status), Ok(registers)));
            }
        } else {
            match sampler.get_or_insert_with(|| start_sampling(id)) {
                Ok(sampler) => {
                    if let Some(registers) = sample(sampler) {
                        return Some(found(None, Ok(registers)));
                    }
                }
                Err(error) if error.raw_os_error() == Some(libc::ESRCH) => return None,
                Err(error) => return Some(found(None, Err(refusal(error)))),
            }
        }
        if Instant::now() >= end {
            return Some(found(None, Err("the thread runs in the kernel, or gets no CPU".into())));
        }
    }
}

/// The stack pointer and the instruction pointer, which end the `syscall` file unless the thread runs.
fn asleep_at(call: &[u8]) -> Option<(u64, u64)> {
    let words = str::from_utf8(call).ok()?.split_whitespace().rev();
    let mut numbers = words.map(|word| u64::from_str_radix(word.strip_prefix("0x")?, 16).ok());
    let instruction = numbers.next()??;
    Some((numbers.next()??, instruction))
}

fn start_sampling(thread: u32) -> io::Result<Sampler> {
    if !cfg!(target_arch = "x86_64") {
        return Err(ErrorKind::Unsupported.into());
    }
    let mut event = Builder::new(Software::TASK_CLOCK);
    event
        .observe_pid(thread.cast_signed())
        .sample_period(SAMPLE_AFTER.subsec_nanos().into())
        .wakeup_events(1);
    event.sample(SampleFlag::REGS_USER | SampleFlag::STACK_USER);
    event.sample_regs_user(REGISTERS).sample_stack_user(COPIED_BYTES);
    let mut sampler = event.build()?.sampled(2 * COPIED_BYTES as usize)?;
    sampler.enable()?;
    Ok(sampler)
}

fn sample(sampler: &mut Sampler) -> Option<Registers> {
    let record = sampler.next_blocking(Some(SAMPLE_WAIT))?;
    let Record::Sample(sample) = record.parse_record().ok()? else { return None };
    let &[frame, stack, instruction] = &*sample.regs_user()?.regs else { return None };
    Some(Registers { instruction, stack, frame: Some(frame), words: words(sample.stack_user()?) })
}

fn refusal(error: &io::Error) -> String {
    if !cfg!(target_arch = "x86_64") {
        return ONLY_X86_64.into();
    }
    format!("the kernel gives no sample of a running thread (perf_event_open: {error})")
}

/// Why this process could not read a running thread's stack, if that is so. No thread is sampled.
pub(crate) fn check_running_threads() -> Option<String> {
    const NO_THREAD: u32 = i32::MAX.cast_unsigned();
    let error = start_sampling(NO_THREAD).err()?;
    (error.raw_os_error() != Some(libc::ESRCH)).then(|| refusal(&error))
}
