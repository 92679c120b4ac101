//! Notices OpenMP in processes that have the shim but no segment. Their runtime never starts the shim's
//! tool, and the shim makes no system call in a process that calls no measured runtime.

use std::collections::BTreeSet;
use std::io;
use std::sync::{Arc, mpsc};

use gputally_abi::codes::{Runtime, Status};
use gputally_abi::reasons;
use gputally_model::report::Adapter;

use super::registry::Registry;
use crate::os::{Environment, Pid, ProcessInfo, Stat, cpu_time};

/// The pause after a look is this many times its CPU time.
const BACKOFF: u32 = 100;

/// Why OpenMP is not measured in a program, given its libraries' file names and its value of `OMP_TOOL`.
pub fn unmeasured_openmp(
    libraries: &BTreeSet<String>,
    omp_tool: Option<&str>,
    has_own_tool: bool,
) -> Option<Adapter> {
    let has = |prefix: &str| libraries.iter().any(|name| name.starts_with(prefix));
    let (status, reason) = if !["libomp.", "libomp-", "libiomp5"].into_iter().any(has) {
        has("libgomp").then_some((Status::Failed, reasons::LIBGOMP))?
    } else if omp_tool.is_some_and(|value| value.eq_ignore_ascii_case("disabled")) {
        (Status::Failed, reasons::TOOLS_DISABLED)
    } else {
        has_own_tool.then_some((Status::SteppedAside, reasons::OTHER_TOOL))?
    };
    Some(Adapter { runtime: Runtime::OpenMp, status, reason: reason.into() })
}

/// Starts the thread that examines the processes which it is sent. The sweep does not do that itself, because
/// these files are costly to read.
pub(super) fn start(registry: Arc<Registry>) -> io::Result<mpsc::SyncSender<Pid>> {
    let (sender, processes) = mpsc::sync_channel(1024);
    let work = move || {
        for pid in processes {
            let began = cpu_time();
            if let Some((process, adapter)) = look_at(pid) {
                registry.note_unmeasured(process, adapter);
            }
            std::thread::sleep((cpu_time() - began) * BACKOFF);
        }
    };
    std::thread::Builder::new().name("unmeasured".into()).spawn(work)?;
    Ok(sender)
}

/// Whether the process could have OpenMP's workers, which is cheap to tell.
pub(super) fn has_threads(pid: Pid) -> bool {
    Stat::of(pid).is_some_and(|stat| stat.threads > 1)
}

fn look_at(pid: Pid) -> Option<(ProcessInfo, Adapter)> {
    let maps = pid.read("maps").ok()?;
    let names = maps.split(|&byte| byte == b'\n').filter_map(|line| {
        let name = line.rsplit(|&byte| byte == b'/').next()?;
        name.starts_with(b"lib").then(|| String::from_utf8_lossy(name).into_owned())
    });
    let libraries: BTreeSet<_> = names.collect();
    libraries.iter().find(|name| name.starts_with("libgputally.so"))?;
    let environment = pid.read("environ").ok()?;
    let environment = Environment(&environment);
    if environment.get("GPUTALLY_LEVEL") == Some("off") || environment.is_overwritten() {
        return None;
    }
    let adapter = unmeasured_openmp(&libraries, environment.get("OMP_TOOL"), false)?;
    let run = environment.get("GPUTALLY_RUN").and_then(|tag| tag.parse().ok());
    Some((ProcessInfo { run, ..ProcessInfo::of(pid)? }, adapter))
}
