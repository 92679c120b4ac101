//! Builds `workloads/hip_script.c` and the fakes on which it plays.

use std::path::{Path, PathBuf};
use std::process::Command;

pub use crate::scripted::*;
use crate::support::*;

const SDK: &str = "librocprofiler-sdk.so";

/// A major version of rocprofiler-sdk.
#[derive(Clone, Copy)]
pub struct Sdk(pub u32);

pub const NEWEST: Sdk = Sdk(1);

/// What a fake installation of ROCm has.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rocm {
    Whole,
    WithoutHip,
    WithoutSdk,
}

impl Sdk {
    pub fn flags(self) -> [String; 2] {
        [format!("-DROCPROFILER_VERSION_MAJOR={}", self.0), format!("-I{}", repo("tests/fakes").display())]
    }

    pub fn library(self, source: &str, flags: &[&str]) -> PathBuf {
        let [version, include] = self.flags();
        compile(source, &[&["-shared", "-fPIC", &version, &include], flags].concat())
    }

    pub fn fake(self) -> PathBuf {
        self.library("fakes/rocprofiler_sdk.c", &[&format!("-Wl,-soname,{SDK}")])
    }

    /// The runtime's library, with the SDK beside it as `rocm` says.
    fn install(self, rocm: Rocm) -> PathBuf {
        // Each set of flags is built in a directory of its own.
        let (own, hip) =
            (format!("-DROCM={rocm:?}"), if rocm == Rocm::WithoutHip { "-UWITH_HIP" } else { "-DWITH_HIP" });
        let runtime = self.library("fakes/rocm_runtime.c", &[&own, hip]);
        if rocm != Rocm::WithoutSdk {
            let _ = std::os::unix::fs::symlink(self.fake(), runtime.with_file_name(SDK));
        }
        runtime
    }

    /// Plays a script, written as for [`lines`].
    pub fn play_on(self, rocm: Rocm, script: &str) -> Command {
        let mut command = Command::new(compile_serial("workloads/hip_script.c"));
        command.arg(self.install(rocm)).args(lines(script));
        command
    }

    pub fn play(self, script: &str) -> Command {
        self.play_on(Rocm::Whole, script)
    }
}

pub fn play(script: &str) -> Command {
    NEWEST.play(script)
}

/// The library with HIP's own calls.
pub fn hip_library() -> String {
    text(&NEWEST.install(Rocm::Whole))
}

pub fn text(path: &Path) -> String {
    path.display().to_string()
}

/// The status and reason of the HIP adapter in a job's first process.
#[track_caller]
pub fn status(job: &Value) -> (&str, &str) {
    runtime_status(&job["processes"][0], "HIP")
}
