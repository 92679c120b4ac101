//! The child that the doctor starts with the shim. It makes the calls that a job would, and waits to be killed.
#![allow(unsafe_code)]

use std::ffi::{CString, c_char, c_int, c_uint};
use std::io;

use anyhow::{Result, anyhow, ensure};
use clap::Args;
use libloading::os::unix::Library;
use rustix::process::{Signal, set_parent_process_death_signal};

use crate::print;

/// The hidden subcommand.
pub const PROBE: &str = "doctor-probe";
/// The prefix of the probe's last line. The rest of that line is the error, if any.
pub const DONE: &str = "probe done: ";
pub const NO_LIBCUDA: &str = "cannot load libcuda.so.1";

#[derive(Args)]
pub struct Probe {
    /// The process name by which the doctor finds the probe.
    name: String,
    #[arg(long)]
    cuda: bool,
}

impl Probe {
    pub fn main(self) -> Result<()> {
        set_parent_process_death_signal(Some(Signal::KILL))?;
        rustix::thread::set_name(&CString::new(self.name)?)?;
        let outcome = if self.cuda { start_cuda() } else { call_shim() };
        let error = outcome.err().map(|error| error.to_string()).unwrap_or_default();
        print::aside(&format!("{DONE}{error}\n"));
        io::copy(&mut io::stdin(), &mut io::sink())?;
        Ok(())
    }
}

fn call_shim() -> Result<()> {
    let program = Library::this();
    for name in ["gputally_region_begin", "gputally_region_end"] {
        // SAFETY: both have this type in gputally.h, and take a C string.
        unsafe {
            let function = program.get::<unsafe extern "C" fn(*const c_char)>(name.as_bytes());
            function.map_err(|_| anyhow!("the loader did not preload the shim"))?(c"doctor".as_ptr());
        }
    }
    Ok(())
}

/// The driver loads the shim, which then looks for CUPTI as it does in a job.
fn start_cuda() -> Result<()> {
    // SAFETY: this is how every CUDA program starts. The library is never unloaded.
    let code = unsafe {
        let libcuda = Library::new("libcuda.so.1").map_err(|error| anyhow!("{NO_LIBCUDA} ({error})"))?;
        let libcuda = std::mem::ManuallyDrop::new(libcuda);
        libcuda.get::<unsafe extern "C" fn(c_uint) -> c_int>(b"cuInit")?(0)
    };
    ensure!(code == 0, "cuInit gave error {code}");
    Ok(())
}
