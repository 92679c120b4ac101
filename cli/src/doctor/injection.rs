//! The checks that start a child with the shim, and ask the daemon what arrived.

use std::io::{self, BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant, SystemTime};

use anyhow::Result;
use gputally_api::wire::decode_timestamp;
use gputally_daemon::run_tag;
use gputally_proto::v1::{BackendState, RuntimeKind, RuntimeStatus};

use super::daemon_link::DaemonLink;
use super::finding::Finding;
use super::probe::{DONE, NO_LIBCUDA, PROBE};
use crate::inject;

/// The most time by which a snapshot's readings can be older than its timestamp.
const MAX_READING_AGE: Duration = Duration::from_millis(500);

pub fn shim(link: &DaemonLink) -> Finding {
    let mut parts =
        vec![check_arrival(link).unwrap_or_else(|error| Finding::from_error("no child ran", &error))];
    if std::env::var_os("GPUTALLY_LEVEL").is_some_and(|level| level == "off") {
        parts.push(Finding::warning("GPUTALLY_LEVEL is off here, so jobs would not be measured", "unset it"));
    }
    Finding::of_all(parts)
}

fn check_arrival(link: &DaemonLink) -> Result<Finding> {
    let child = ProbeChild::start(link, &[])?;
    let printed = child.printed.join(", ");
    if let Some(error) = &child.error {
        let cure = "see whether the shim's directory is mounted noexec, and what SELinux or AppArmor logs";
        return Ok(Finding::failed(format!("the child failed: {error} {printed}").trim_end(), cure));
    }
    if !printed.contains("segment offered") {
        let cure = "see the sockets check, and unset GPUTALLY_SOCKETS unless it names the daemon's shim.sock";
        return Ok(Finding::failed(format!("the shim was loaded, but reached no daemon: {printed}"), cure));
    }
    let name = link.name();
    Ok(match link.wait_for(|| Ok(link.process(&child.name)?.filter(|found| found.level.is_some())))? {
        Some(_) => Finding::ok(format!("a child with the shim arrived at {name}")),
        None => Finding::failed(
            format!("a child offered its segment, but {name} does not list it"),
            "look for a refusal in the daemon's log, and see that it is in the host's PID namespace",
        ),
    })
}

pub fn cupti(link: &DaemonLink, nvidia: Option<BackendState>) -> Finding {
    match (nvidia, inject::other_cuda_tool()) {
        (Some(BackendState::Absent), _) => Finding::skipped("there is no NVIDIA driver"),
        (Some(BackendState::Active), Some(tool)) => Finding::warning(
            format!("CUDA_INJECTION64_PATH names {}, so CUDA is not measured", tool.display()),
            "unset it",
        ),
        (Some(BackendState::Active), None) => {
            check_adapter(link).unwrap_or_else(|error| Finding::from_error("CUDA was not tried", &error))
        }
        _ => Finding::skipped("NVIDIA's driver is not in order"),
    }
}

fn check_adapter(link: &DaemonLink) -> Result<Finding> {
    let child = ProbeChild::start(link, &["--cuda"])?;
    if let Some(error) = &child.error {
        let cure = if error.starts_with(NO_LIBCUDA) {
            "install the driver's compute libraries, or add their directory to LD_LIBRARY_PATH"
        } else {
            "see whether CUDA programs run here without gputally, and what CUDA_VISIBLE_DEVICES holds"
        };
        return Ok(Finding::failed(format!("a child could not start CUDA: {error}"), cure));
    }
    // The adapter counts as active while it starts, so only a later snapshot tells whether it succeeded.
    let started = SystemTime::now();
    let found = link.wait_for(|| {
        let is_later = link.node()?.snapshot_time.map(decode_timestamp) > Some(started + MAX_READING_AGE);
        let mut runtimes = link.process(&child.name)?.into_iter().flat_map(|found| found.runtimes);
        Ok(runtimes.find(|runtime| is_later && runtime.kind() == RuntimeKind::Cuda))
    })?;
    let Some(runtime) = found else {
        let cure = "use NVIDIA's own libcuda.so.1, and not a toolkit's stub";
        return Ok(Finding::failed("CUDA started, but did not load the shim", cure));
    };
    let fault =
        Finding::from_message(&runtime.reason, "name a libcupti that suits the driver in GPUTALLY_CUPTI");
    Ok(match runtime.status() {
        RuntimeStatus::Active => {
            let library = child.printed.iter().find_map(|line| line.strip_prefix("using "));
            Finding::ok(format!("CUDA loaded the shim, which subscribed to {}", library.unwrap_or("CUPTI")))
        }
        RuntimeStatus::Failed if runtime.reason.starts_with("no libcupti was found") => Finding::warning(
            "no libcupti was found, so only jobs that bring their own, as PyTorch does, have CUDA measured",
            fault.cure.unwrap_or_default(),
        ),
        RuntimeStatus::Failed => fault,
        _ => Finding::warning(fault.detail, fault.cure.unwrap_or_default()),
    })
}

/// A probe process that has finished its calls, or failed to. Dropping this kills it.
struct ProbeChild {
    process: Child,
    name: String,
    /// What the shim and the loader printed.
    printed: Vec<String>,
    error: Option<String>,
}

impl ProbeChild {
    fn start(link: &DaemonLink, flags: &[&str]) -> Result<Self> {
        let name = format!("doctor-{:08x}", run_tag() >> 32);
        let (output, input) = io::pipe()?;
        let process = Command::new("/proc/self/exe")
            .args([PROBE, &name])
            .args(flags)
            .envs(inject::hooks()?)
            .envs([("GPUTALLY_LEVEL", "full"), ("GPUTALLY_DEBUG", "1")])
            // The child must stay in the caller's job, which is the only one that a container may see.
            .env_remove("GPUTALLY_RUN")
            .env("GPUTALLY_SOCKETS", link.sockets()?)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(input)
            .spawn()?;
        let mut child = Self { process, name, printed: Vec::new(), error: None };

        let (sender, receiver) = mpsc::channel();
        let mut lines = BufReader::new(output).split(b'\n').map_while(Result::ok);
        std::thread::Builder::new().spawn(move || lines.try_for_each(|line| sender.send(line)))?;
        let deadline = Instant::now() + link.timeout;
        child.error = loop {
            let line = match receiver.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
                Ok(line) => String::from_utf8_lossy(&line).into_owned(),
                Err(RecvTimeoutError::Disconnected) => break Some("it died".to_owned()),
                Err(RecvTimeoutError::Timeout) => {
                    break Some(format!("it gave no answer in {}", humantime::format_duration(link.timeout)));
                }
            };
            match line.strip_prefix(DONE) {
                Some(error) => break Some(error.to_owned()).filter(|error| !error.is_empty()),
                None => child.printed.push(line.trim_start_matches("gputally: ").to_owned()),
            }
        };
        Ok(child)
    }
}

impl Drop for ProbeChild {
    /// The child is not waited for, since a process that is stuck in a driver outlives the signal.
    fn drop(&mut self) {
        let _ = self.process.kill();
    }
}
