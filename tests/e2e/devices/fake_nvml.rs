//! Scripts `tests/fakes/nvml.c`, whose first comment has the script's keys.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use rustix::fs::{FlockOperation, flock};

use crate::support::{Daemon, Need, compile, scratch, tools};

const INCLUDE: &str = "nvml/nvidia/cu13/include";
pub const NVML: Need = Need::Tool(INCLUDE);

/// NVML's codes.
pub const NOT_SUPPORTED: &str = "error 3";
pub const DRIVER_NOT_LOADED: &str = "error 9";
pub const GPU_IS_LOST: &str = "error 15";
pub const VERSION_MISMATCH: &str = "error 18";

pub struct FakeNvml {
    directory: tempfile::TempDir,
}

pub fn uuid(card: usize) -> String {
    format!("GPU-5e1f0c3{card}-7a2b-4c6d-8e9f-0123456789ab")
}

/// `name` is a hexadecimal digit.
pub fn mig_uuid(name: char) -> String {
    format!("MIG-{name}1b2c3d4-0000-5000-8000-0123456789ab")
}

impl FakeNvml {
    /// Like cards named `0`, `1` and so on, each with values of its own. No minor equals its index.
    pub fn with_cards(count: usize) -> Self {
        let fake = Self { directory: scratch() };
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

    /// Puts a card in MIG mode. Each instance has a name, and the IDs of its GPU and compute instances.
    pub fn divide(&self, card: usize, instances: &[(char, u32, u32)]) {
        let mut places = String::new();
        for &(n, gpu, compute) in instances {
            let id = mig_uuid(n);
            self.set(&format!("{n}.handle ok\n{n}.uuid {id}\n{n}.instance {gpu} {compute}\n{n}.memory {gpu} 4096\n{n}.compute"));
            places += &format!(" - {n}");
        }
        self.set(&format!("{card}.mig{places}"));
    }

    /// Adds lines to the script, all at one moment.
    pub fn set(&self, lines: &str) {
        let [script, next] = ["script", "next"].map(|name| self.directory.path().join(name));
        fs::write(&next, fs::read_to_string(&script).unwrap_or_default() + lines + "\n").unwrap();
        fs::rename(next, script).unwrap();
    }

    /// The processes that have initialised the library, in order.
    pub fn starts(&self) -> Vec<u32> {
        let starts = fs::read_to_string(self.device_file()).unwrap_or_default();
        starts.lines().map(|pid| pid.parse().unwrap()).collect()
    }

    /// The file that each process with the library loaded holds a shared lock on.
    pub fn device_file(&self) -> PathBuf {
        self.directory.path().join("starts")
    }

    /// Whether a process has the driver open, so that a reset would fail.
    pub fn is_open(&self) -> bool {
        let file = fs::File::open(self.device_file()).unwrap();
        let free = flock(&file, FlockOperation::NonBlockingLockExclusive).is_ok();
        // Another test's child may have a copy of the descriptor, until its `exec`.
        flock(&file, FlockOperation::Unlock).unwrap();
        !free
    }

    /// How often the library has been asked for a key.
    pub fn calls(&self, key: &str) -> usize {
        let calls = fs::read_to_string(self.directory.path().join("calls")).unwrap();
        calls.lines().filter(|line| *line == key).count()
    }

    pub fn library() -> PathBuf {
        Self::library_with(&[])
    }

    pub fn library_with(flags: &[&str]) -> PathBuf {
        compile(
            "fakes/nvml.c",
            &[&["-shared", "-fPIC", "-I", tools(INCLUDE).to_str().unwrap()], flags].concat(),
        )
    }

    /// Points the library, in `command` and its children, at this script.
    pub fn script<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        command.env("FAKE_NVML", self.directory.path().join("script"));
        command.env("FAKE_NVML_CALLS", self.directory.path().join("calls"));
        command.env("FAKE_NVML_STARTS", self.device_file())
    }

    pub fn daemon(&self) -> Daemon {
        self.daemon_with(|_| {})
    }

    pub fn configured_daemon(&self, config: &str) -> Daemon {
        Daemon::configured_with(config, |command| {
            _ = self.script(command).arg("--nvml-library").arg(Self::library())
        })
    }

    pub fn daemon_with(&self, adjust: impl FnOnce(&mut Command)) -> Daemon {
        Daemon::start_with(|command| adjust(self.script(command).arg("--nvml-library").arg(Self::library())))
    }
}
