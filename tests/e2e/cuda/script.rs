//! Builds `workloads/cuda_script.c` and the fakes on which it plays.

use std::path::PathBuf;
use std::process::Command;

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
    pub fn folder(self, part: &str) -> String {
        let wheel = if self.0 >= 13 { format!("cu{}", self.0) } else { format!("cuda_{part}") };
        tools(&format!("cuda{}/nvidia/{wheel}", self.0)).display().to_string()
    }

    pub fn includes(self) -> Vec<String> {
        let mut flags = ["cupti", "runtime", "nvcc"]
            .map(|part| format!("-isystem{}/include", self.folder(part)))
            .to_vec();
        flags.push(format!("-I{}", repo("tests/fakes").display()));
        flags
    }

    pub fn compile(self, source: &str, flags: &[&str]) -> PathBuf {
        let includes = self.includes();
        compile(source, &includes.iter().map(String::as_str).chain(flags.iter().copied()).collect::<Vec<_>>())
    }

    pub fn fake_cupti(self) -> PathBuf {
        let headers = format!("-DHEADERS=\"{}/include\"", self.folder("cupti"));
        let soname = format!("-Wl,-soname,libcupti.so.{}", self.0);
        self.compile("fakes/cupti.c", &["-shared", "-fPIC", &headers, &soname])
    }

    /// Plays `script`, whose lines may also end in semicolons. `@N` stands for N milliseconds.
    pub fn play(self, script: &str) -> Command {
        let driver = self.compile("fakes/cuda_driver.c", &["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"]);
        let word =
            |word: &str| word.strip_prefix('@').map_or(word.to_owned(), |millis| format!("{millis}000000"));
        let lines = script
            .split([';', '\n'])
            .map(|line| line.split_whitespace().map(word).collect::<Vec<_>>().join(" "));
        let mut command = Command::new(compile_serial("workloads/cuda_script.c"));
        command.arg(driver).arg(self.fake_cupti()).args(lines.filter(|line| !line.is_empty()));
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
    let cuda = items(&process["runtimes"]).iter().find(|runtime| runtime["kind"] == "RUNTIME_KIND_CUDA");
    let cuda = cuda.unwrap_or_else(|| panic!("no CUDA in {process:#}"));
    (cuda["status"].as_str().unwrap().trim_start_matches("RUNTIME_STATUS_"), cuda["reason"].as_str().unwrap())
}

/// The kinds of what a job's report says it did not see.
pub fn unseen(job: &Value) -> Vec<&str> {
    let kinds = items(&job["unseen"]).iter().map(|gap| gap["kind"].as_str().unwrap());
    kinds.map(|kind| kind.trim_start_matches("UNSEEN_KIND_")).collect()
}
