//! Scripts `tests/fakes/nvml.c`, whose first comment has the script's keys.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use crate::support::{Daemon, Need, compile, scratch, tools};

const INCLUDE: &str = "nvml/nvidia/cu13/include";
pub const NVML: Need = Need::Tool(INCLUDE);

/// NVML's codes.
pub const NOT_SUPPORTED: &str = "error 3";
pub const GPU_IS_LOST: &str = "error 15";
pub const VERSION_MISMATCH: &str = "error 18";

pub struct FakeNvml {
    folder: tempfile::TempDir,
}

pub fn uuid(card: usize) -> String {
    format!("GPU-5e1f0c3{card}-7a2b-4c6d-8e9f-0123456789ab")
}

impl FakeNvml {
    /// Like cards named `0`, `1` and so on, each with values of its own. No minor equals its index.
    pub fn with_cards(count: usize) -> Self {
        let fake = Self { folder: scratch() };
        let names: Vec<_> = (0..count).map(|card| card.to_string()).collect();
        fake.set(&format!("init ok\ncards {}", names.join(" ")));
        for n in 0..count {
            let facts = format!(
                "handle ok|uuid {}|name Fake T4|pci 00000000:{n}B:00.0|minor {}",
                uuid(n),
                (n + 2) % 4
            );
            let values =
                format!("utilization {n}7|memory {n}024 17179869184|power 7{n}500|temperature 6{n}|compute");
            let lines: Vec<_> =
                facts.split('|').chain(values.split('|')).map(|line| format!("{n}.{line}")).collect();
            fake.set(&lines.join("\n"));
        }
        fake
    }

    /// Adds lines to the script, all at one moment.
    pub fn set(&self, lines: &str) {
        let [script, next] = ["script", "next"].map(|name| self.folder.path().join(name));
        fs::write(&next, fs::read_to_string(&script).unwrap_or_default() + lines + "\n").unwrap();
        fs::rename(next, script).unwrap();
    }

    /// The processes that have initialised the library, in order.
    pub fn starts(&self) -> Vec<u32> {
        let starts = fs::read_to_string(self.folder.path().join("starts")).unwrap_or_default();
        starts.lines().map(|pid| pid.parse().unwrap()).collect()
    }

    pub fn library() -> PathBuf {
        compile("fakes/nvml.c", &["-shared", "-fPIC", "-I", tools(INCLUDE).to_str().unwrap()])
    }

    /// Points the library, in `command` and its children, at this script.
    pub fn script<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        command.env("FAKE_NVML", self.folder.path().join("script"));
        command.env("FAKE_NVML_STARTS", self.folder.path().join("starts"))
    }

    pub fn daemon(&self) -> Daemon {
        self.daemon_with(|_| {})
    }

    pub fn daemon_with(&self, adjust: impl FnOnce(&mut Command)) -> Daemon {
        Daemon::start_with(|command| adjust(self.script(command).arg("--nvml-library").arg(Self::library())))
    }
}
