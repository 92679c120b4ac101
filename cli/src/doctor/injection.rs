//! The checks that start a child with the shim, and ask the daemon what arrived.

use std::io::{self, BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Instant, SystemTime};

use anyhow::Result;
use gputally_daemon::run_tag;
use gputally_proto::v1::{RuntimeKind, RuntimeStatus};

use super::driver::Nvidia;
use super::finding::Finding;
use super::probe::{DONE, NO_LIBCUDA, PROBE};
use super::witness::Witness;
use crate::inject;

/// The seconds by which a snapshot's readings can be older than its time.
const LONGEST_ROUND: f64 = 0.5;

pub fn shim(witness: &Witness) -> Finding {
    let mut parts =
        vec![arrival(witness).unwrap_or_else(|error| Finding::from_error("no child ran", &error))];
    if std::env::var_os("GPUTALLY_LEVEL").is_some_and(|level| level == "off") {
        parts.push(Finding::warning("GPUTALLY_LEVEL is off here, so jobs would not be measured", "unset it"));
    }
    Finding::of_all(parts)
}

fn arrival(witness: &Witness) -> Result<Finding> {
    let child = Patient::start(witness, &[])?;
    let said = child.said.join(", ");
    if let Some(trouble) = &child.trouble {
        let cure = "see whether the shim's folder is mounted noexec, and what SELinux or AppArmor logs";
        return Ok(Finding::failed(format!("the child failed: {trouble} {said}").trim_end(), cure));
    }
    if !said.contains("segment offered") {
        let cure = "see the sockets check, and unset GPUTALLY_SOCKETS unless it names the daemon's shim.sock";
        return Ok(Finding::failed(format!("the shim was loaded, but reached no daemon: {said}"), cure));
    }
    let daemon = witness.name();
    Ok(
        match witness.wait_for(|| Ok(witness.process(&child.name)?.filter(|found| found.level.is_some())))? {
            Some(_) => Finding::ok(format!("a child with the shim arrived at {daemon}")),
            None => Finding::failed(
                format!("a child offered its segment, but {daemon} does not list it"),
                "look for a refusal in the daemon's log, and see that it is in the host's PID namespace",
            ),
        },
    )
}

pub fn cupti(witness: &Witness, nvidia: Nvidia) -> Finding {
    match (nvidia, inject::other_cuda_tool()) {
        (Nvidia::Absent, _) => Finding::skipped("there is no NVIDIA driver"),
        (Nvidia::Unusable, _) => Finding::skipped("NVIDIA's driver is not in order"),
        (Nvidia::Usable, Some(tool)) => Finding::warning(
            format!("CUDA_INJECTION64_PATH names {}, so CUDA is not measured", tool.display()),
            "unset it",
        ),
        (Nvidia::Usable, None) => {
            adapter(witness).unwrap_or_else(|error| Finding::from_error("CUDA was not tried", &error))
        }
    }
}

fn adapter(witness: &Witness) -> Result<Finding> {
    let child = Patient::start(witness, &["--cuda"])?;
    if let Some(trouble) = &child.trouble {
        let cure = if trouble.starts_with(NO_LIBCUDA) {
            "install the driver's compute libraries, or add their folder to LD_LIBRARY_PATH"
        } else {
            "see whether CUDA programs run here without gputally, and what CUDA_VISIBLE_DEVICES holds"
        };
        return Ok(Finding::failed(format!("a child could not start CUDA: {trouble}"), cure));
    }
    // The adapter counts as active while it starts, so only a later look tells how that ended.
    let started = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64();
    let found = witness.wait_for(|| {
        let taken = witness.node()?.snapshot_time.unwrap_or_default();
        let is_later = taken.seconds as f64 + f64::from(taken.nanos) / 1e9 > started + LONGEST_ROUND;
        let mut runtimes = witness.process(&child.name)?.into_iter().flat_map(|found| found.runtimes);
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
            let library = child.said.iter().find_map(|line| line.strip_prefix("using "));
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

/// A probe that has done its part, or failed to. Dropping it kills it.
struct Patient {
    process: Child,
    name: String,
    /// What the shim and the loader printed.
    said: Vec<String>,
    trouble: Option<String>,
}

impl Patient {
    fn start(witness: &Witness, flags: &[&str]) -> Result<Self> {
        let name = format!("doctor-{:08x}", run_tag() >> 32);
        let (output, input) = io::pipe()?;
        let process = Command::new("/proc/self/exe")
            .args([PROBE, &name])
            .args(flags)
            .envs(inject::hooks()?)
            .envs([("GPUTALLY_LEVEL", "full"), ("GPUTALLY_DEBUG", "1")])
            // The child must stay in the caller's job, which is the only one that a container may see.
            .env_remove("GPUTALLY_RUN")
            .env("GPUTALLY_SOCKETS", witness.sockets()?)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(input)
            .spawn()?;
        let mut child = Self { process, name, said: Vec::new(), trouble: None };

        let (tell, told) = mpsc::channel();
        let mut lines = BufReader::new(output).split(b'\n').map_while(Result::ok);
        std::thread::Builder::new().spawn(move || lines.try_for_each(|line| tell.send(line)))?;
        let deadline = Instant::now() + witness.timeout;
        child.trouble = loop {
            let line = match told.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
                Ok(line) => String::from_utf8_lossy(&line).into_owned(),
                Err(RecvTimeoutError::Disconnected) => break Some("it died".to_owned()),
                Err(RecvTimeoutError::Timeout) => {
                    break Some(format!(
                        "it gave no answer in {}",
                        humantime::format_duration(witness.timeout)
                    ));
                }
            };
            match line.strip_prefix(DONE) {
                Some(trouble) => break Some(trouble.to_owned()).filter(|trouble| !trouble.is_empty()),
                None => child.said.push(line.trim_start_matches("gputally: ").to_owned()),
            }
        };
        Ok(child)
    }
}

impl Drop for Patient {
    /// It is not waited for, since a process that is stuck in a driver outlives the signal.
    fn drop(&mut self) {
        let _ = self.process.kill();
    }
}
