//! Builds `fakes/nccl.c`, and programs on it.

use std::path::{Path, PathBuf};
use std::process::Command;

use crate::cuda::script::{NEWEST, card};
use crate::devices::fake_nvml::FakeNvml;
use crate::support::{Daemon, compile, items, repo, wait_for};

/// The library under the file name of `nccl` or `rccl`.
pub fn library(vendor: &str) -> PathBuf {
    let plugin = format!("-DPLUGIN=\"lib{vendor}-profiler.so\"");
    let built = compile("fakes/nccl.c", &["-shared", "-fPIC", &plugin]);
    let named = built.with_file_name(format!("lib{vendor}.so"));
    // Another test may have made the link already.
    let _ = std::os::unix::fs::symlink(built, &named);
    named
}

/// Builds a program that is linked with the library.
pub fn link(source: &str, library: &Path) -> PathBuf {
    compile(source, &[&format!("-I{}", repo("tests/fakes").display()), library.to_str().unwrap()])
}

/// Cards that have the fake CUDA driver's UUIDs.
pub fn cards(count: u8) -> FakeNvml {
    let nvml = FakeNvml::with_cards(count.into());
    (0..count).for_each(|number| nvml.set(&format!("{number}.uuid {}\n{number}.xids", card(number))));
    nvml
}

/// Gives a program that includes `fakes/gpu_node.h` one of the `cards` for each rank.
pub fn on_gpus(command: &mut Command, cards: &FakeNvml, ranks: u32) {
    cards.script(command).env("WORLD_SIZE", ranks.to_string()).env("GPUTALLY_CUDA_HIP_LEVEL", "states");
    command.env("FAKE_CUDA_DRIVER", NEWEST.fake_driver()).env("GPUTALLY_CUPTI", NEWEST.fake_cupti());
}

/// A daemon that has read the `cards` once.
pub fn daemon(cards: &FakeNvml, config: &str) -> Daemon {
    let daemon = cards.configured_daemon(config);
    let is_read = |card: &serde_json::Value| card["utilization"]["status"] == "READING_STATUS_OK";
    wait_for("the cards", || items(&daemon.query(&["gpus"])["devices"]).iter().any(is_read).then_some(()));
    daemon
}
