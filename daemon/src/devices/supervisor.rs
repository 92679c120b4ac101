//! Keeps one vendor's poller process running, and passes on what it says.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use gputally_model::report::Vendor;
use rustix::net::RecvFlags;

use super::board::Board;
use super::driver::{Report, Stopped, Task};
use super::{Options, POLLER_COMMAND, amd, nvidia};

/// This binary, even once its file has been replaced.
const PROGRAM: &str = "/proc/self/exe";

const SHORTEST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

/// How often a node without the driver is checked for it.
const ABSENT_PAUSE: Duration = Duration::from_secs(10);

/// A poller that says nothing at all for this long is replaced.
const SILENCE: Duration = Duration::from_secs(120);

const LONGEST_LINE: u64 = 16 << 20;

/// A round's reports come in a burst, and waking for each would be most of an idle daemon's cost.
const GATHERING: Duration = Duration::from_millis(5);

/// Runs until the board is closed.
pub fn supervise(vendor: Vendor, options: &Options, board: &Board) {
    let mut pause = SHORTEST_PAUSE;
    // Some systems have NVML but no sign of its kernel driver, so it gets one try in any case.
    let mut try_anyway = vendor == Vendor::Nvidia;
    loop {
        let present = match vendor {
            Vendor::Nvidia => nvidia::present(&options.sysfs),
            Vendor::Amd => amd::present(&options.sysfs),
        };
        let began = Instant::now();
        let (stopped, child) = if present || try_anyway {
            run(vendor, options, board)
        } else {
            (Stopped::Absent(format!("no {vendor} driver")), None)
        };
        try_anyway = matches!(stopped, Stopped::Failed(_));
        board.post(vendor, Report::Stopped(stopped));
        // A process that is stuck in the kernel outlives SIGKILL. Waiting keeps them from piling up.
        if let Some(mut child) = child {
            let _ = child.wait();
            board.discharge(vendor);
        }
        if began.elapsed() > LONGEST_PAUSE {
            pause = SHORTEST_PAUSE;
        }
        if !board.turn_after(vendor, if try_anyway { pause } else { ABSENT_PAUSE }) {
            return;
        }
        if try_anyway {
            pause = LONGEST_PAUSE.min(pause * 2);
        }
    }
}

/// One life of a poller. The child, if any, has been killed but maybe not reaped.
fn run(vendor: Vendor, options: &Options, board: &Board) -> (Stopped, Option<Child>) {
    let (socket, mut child) = match spawn() {
        Ok(started) => started,
        Err(error) => {
            return (Stopped::Failed(format!("cannot start the poller {PROGRAM}: {error}")), None);
        }
    };
    let heard = converse(vendor, options, &socket, board);
    let _ = child.kill();
    let stopped = match heard {
        Ok(Some(stopped)) => stopped,
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
            Stopped::Failed(format!("the driver did not answer for {} s", SILENCE.as_secs()))
        }
        Err(error) if error.kind() == io::ErrorKind::InvalidData => {
            Stopped::Failed(format!("the poller's report is unreadable: {error}"))
        }
        // Its end of the socket is closed, so it is already dying of its own cause.
        _ => Stopped::Failed(match child.wait() {
            Ok(status) => format!("the poller died ({status})"),
            Err(_) => "the poller died".to_owned(),
        }),
    };
    (stopped, Some(child))
}

fn spawn() -> io::Result<(UnixStream, Child)> {
    let (ours, theirs) = UnixStream::pair()?;
    let mut command = Command::new(PROGRAM);
    command.arg0("gputally").arg(POLLER_COMMAND);
    // A stuck poller must not hold the daemon's output open, nor may a vendor library print to it.
    command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).stderr(Stdio::null());
    // A terminal signals only its foreground group.
    command.process_group(0);
    for hook in ["LD_PRELOAD", "OPENCL_LAYERS", "CUDA_INJECTION64_PATH"] {
        command.env_remove(hook);
    }
    Ok((ours, command.env("GPUTALLY_LEVEL", "off").spawn()?))
}

/// Gives the poller's last words, if it has any.
fn converse(
    vendor: Vendor,
    options: &Options,
    mut socket: &UnixStream,
    board: &Board,
) -> io::Result<Option<Stopped>> {
    if !board.enlist(vendor, socket.try_clone()?) {
        return Ok(None);
    }
    socket.set_read_timeout(Some(SILENCE))?;
    // The loader looks for a bare name on its own path, and never in the working directory.
    let library = |file: &Path| if file.is_file() { Path::new(".").join(file) } else { file.to_owned() };
    let nvml_library = options.nvml_library.as_deref().map(|file| library(file).into());
    let task =
        Task { vendor, sysfs: options.sysfs.clone().into(), nvml_library, amd_backend: options.amd_backend };
    let mut line = serde_json::to_vec(&task)?;
    line.push(b'\n');
    socket.write_all(&line)?;

    let mut reports = BufReader::with_capacity(64 << 10, socket);
    loop {
        if reports.buffer().is_empty() {
            rustix::io::retry_on_intr(|| rustix::net::recv(socket, &mut [0], RecvFlags::PEEK))?;
            std::thread::sleep(GATHERING);
        }
        line.clear();
        if reports.by_ref().take(LONGEST_LINE).read_until(b'\n', &mut line)? == 0 {
            return Ok(None);
        }
        match serde_json::from_slice(&line)? {
            Report::Stopped(stopped) => return Ok(Some(stopped)),
            report => board.post(vendor, report),
        }
    }
}
