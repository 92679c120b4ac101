//! Builds `workloads/cuda_script.c` and the fakes on which it plays.

use std::path::PathBuf;
use std::process::Command;

pub use crate::scripted::*;
use crate::support::*;

/// A major release of CUDA, as NVIDIA's wheels lay it out.
#[derive(Clone, Copy)]
pub struct Cuda(pub u32);

pub const NEWEST: Cuda = Cuda(13);

impl Cuda {
    pub fn need(self) -> Need {
        Need::Tool(["cuda11/nvidia", "cuda12/nvidia", "cuda13/nvidia"][self.0 as usize - 11])
    }

    /// `part` is `cupti`, `runtime` or `nvcc`.
    pub fn directory(self, part: &str) -> String {
        let wheel = if self.0 >= 13 { format!("cu{}", self.0) } else { format!("cuda_{part}") };
        tools(&format!("cuda{}/nvidia/{wheel}", self.0)).display().to_string()
    }

    pub fn includes(self) -> Vec<String> {
        let mut flags = ["cupti", "runtime", "nvcc"]
            .map(|part| format!("-isystem{}/include", self.directory(part)))
            .to_vec();
        flags.push(format!("-I{}", repo("tests/fakes").display()));
        flags
    }

    pub fn compile(self, source: &str, flags: &[&str]) -> PathBuf {
        let includes = self.includes();
        compile(source, &includes.iter().map(String::as_str).chain(flags.iter().copied()).collect::<Vec<_>>())
    }

    pub fn fake_cupti(self) -> PathBuf {
        let headers = format!("-DHEADERS=\"{}/include\"", self.directory("cupti"));
        let soname = format!("-Wl,-soname,libcupti.so.{}", self.0);
        self.compile("fakes/cupti.c", &["-shared", "-fPIC", &headers, &soname])
    }

    pub fn fake_driver(self) -> PathBuf {
        self.compile("fakes/cuda_driver.c", &["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"])
    }

    /// Plays a script, written as for [`lines`].
    pub fn play(self, script: &str) -> Command {
        let mut command = Command::new(compile_serial("workloads/cuda_script.c"));
        command.arg(self.fake_driver()).arg(self.fake_cupti()).args(lines(script));
        command.env("GPUTALLY_CUPTI", self.fake_cupti());
        command
    }
}

pub fn play(script: &str) -> Command {
    NEWEST.play(script)
}

/// The node-unique ID of one of the fake driver's cards.
pub fn card(number: u8) -> String {
    let hex = |bytes: usize| format!("a{number}").repeat(bytes);
    format!("GPU-{}-{}-{}-{}-{}", hex(4), hex(2), hex(2), hex(2), hex(6))
}

/// The status and reason of a process's CUDA adapter.
#[track_caller]
pub fn status(process: &Value) -> (&str, &str) {
    runtime_status(process, "CUDA")
}
