//! Keeps one vendor's poller process running, and forwards its messages.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{Child, Stdio};
use std::time::{Duration, Instant};

use gputally_model::report::Vendor;
use rustix::net::RecvFlags;

use super::driver::{PollerConfig, PollerMessage, StopReason};
use super::shared::Drivers;
use super::{amd, nvidia};
use crate::os::{OWN_PROGRAM, own_command, spawn_child};
use crate::settings;

/// The hidden subcommand, without arguments, that must call [`poller_main`](super::poller_main).
pub const POLLER_COMMAND: &str = "poll-devices";

const MIN_BACKOFF: Duration = Duration::from_millis(500);
const MAX_BACKOFF: Duration = Duration::from_secs(60);

/// How often a node without the driver is checked for it.
const ABSENT_BACKOFF: Duration = Duration::from_secs(10);

/// A poller that sends nothing for this long is replaced.
const POLLER_TIMEOUT: Duration = Duration::from_secs(120);

const MAX_LINE_BYTES: u64 = 16 << 20;

/// A round's messages come in a burst, and waking for each would be most of an idle daemon's cost.
const BATCH_DELAY: Duration = Duration::from_millis(5);

/// Runs until the shared state is closed.
pub fn supervise(vendor: Vendor, settings: &settings::Devices, drivers: &Drivers) {
    let mut backoff = MIN_BACKOFF;
    // Some systems have NVML but no sign of its kernel driver, so it gets one try in any case.
    let mut try_anyway = vendor == Vendor::Nvidia;
    loop {
        let present = match vendor {
            Vendor::Nvidia => nvidia::present(&settings.sysfs),
            Vendor::Amd => amd::present(&settings.sysfs),
        };
        let began = Instant::now();
        let (stopped, child) = if present || try_anyway {
            run(vendor, settings, drivers)
        } else {
            (StopReason::Absent(format!("no {vendor} driver")), None)
        };
        try_anyway = matches!(stopped, StopReason::Failed(_));
        drivers.apply_message(vendor, PollerMessage::Stopped(stopped));
        // A process that is stuck in the kernel outlives SIGKILL. Waiting keeps them from piling up.
        if let Some(mut child) = child {
            let _ = child.wait();
            drivers.set_poller(vendor, None);
        }
        if began.elapsed() > MAX_BACKOFF {
            backoff = MIN_BACKOFF;
        }
        if !drivers.wait_to_restart(vendor, if try_anyway { backoff } else { ABSENT_BACKOFF }) {
            return;
        }
        if try_anyway {
            backoff = MAX_BACKOFF.min(backoff * 2);
        }
    }
}

/// Runs one poller until it stops. The child, if any, has been killed but maybe not reaped.
fn run(vendor: Vendor, settings: &settings::Devices, drivers: &Drivers) -> (StopReason, Option<Child>) {
    let mut command = own_command(POLLER_COMMAND);
    command.env_remove("OPENCL_LAYERS").env_remove("CUDA_INJECTION64_PATH");
    let (socket, mut child) = match spawn_child(command, Stdio::null()) {
        Ok(started) => started,
        Err(error) => {
            return (StopReason::Failed(format!("cannot start the poller {OWN_PROGRAM}: {error}")), None);
        }
    };
    let outcome = forward_messages(vendor, settings, &socket, drivers);
    let _ = child.kill();
    let stopped = match outcome {
        Ok(Some(stopped)) => stopped,
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
            StopReason::Failed(format!("the driver did not answer for {} s", POLLER_TIMEOUT.as_secs()))
        }
        Err(error) if error.kind() == io::ErrorKind::InvalidData => {
            StopReason::Failed(format!("the poller's report is unreadable: {error}"))
        }
        // The poller has closed its socket, so it was dying already and its status tells why.
        _ => StopReason::Failed(match child.wait() {
            Ok(status) => format!("the poller died ({status})"),
            Err(_) => "the poller died".to_owned(),
        }),
    };
    (stopped, Some(child))
}

/// Configures the poller and forwards its messages. Returns its reason for stopping, if it sends one.
fn forward_messages(
    vendor: Vendor,
    settings: &settings::Devices,
    mut socket: &UnixStream,
    drivers: &Drivers,
) -> io::Result<Option<StopReason>> {
    if !drivers.set_poller(vendor, Some(socket.try_clone()?)) {
        return Ok(None);
    }
    socket.set_read_timeout(Some(POLLER_TIMEOUT))?;
    // The loader looks for a bare name on its own path, and never in the working directory.
    let library = |file: &Path| if file.is_file() { Path::new(".").join(file) } else { file.to_owned() };
    let nvml_library = settings.nvml_library.as_deref().map(|file| library(file).into());
    let (sysfs, amd_backend) = (settings.sysfs.clone().into(), settings.amd_backend);
    let mut line = serde_json::to_vec(&PollerConfig { vendor, sysfs, nvml_library, amd_backend })?;
    line.push(b'\n');
    socket.write_all(&line)?;

    let mut messages = BufReader::with_capacity(64 << 10, socket);
    loop {
        if messages.buffer().is_empty() {
            rustix::io::retry_on_intr(|| rustix::net::recv(socket, &mut [0], RecvFlags::PEEK))?;
            std::thread::sleep(BATCH_DELAY);
        }
        line.clear();
        if messages.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut line)? == 0 {
            return Ok(None);
        }
        match serde_json::from_slice(&line)? {
            PollerMessage::Stopped(stopped) => return Ok(Some(stopped)),
            message => drivers.apply_message(vendor, message),
        }
    }
}
