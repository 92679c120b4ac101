//! The load's dealings with CUDA's driver. `make gpu-check` runs its kernels.

use std::fs::File;
use std::os::unix::fs::symlink;
use std::process::Command;

use libtest_mimic::Trial;
use rustix::process::Signal;

use super::{account, assert_refused};
use crate::cuda::script::Cuda;
use crate::opencl::{POCL, on_pocl};
use crate::support::{
    Running, Value, assert_near, case, finish, gputally, items, number, repo, scratch, wait_for,
};

/// CUDA 11's header has the function names that every driver since CUDA 11 has.
const CUDA: Cuda = Cuda(11);
const ALL_FREED: &str = "never freed: 0\n";

pub fn cases() -> Vec<Trial> {
    vec![
        case!(nvidias_assembler_takes_the_kernels, Cuda(12).need()),
        case!(each_kind_of_memory_is_filled_and_checked, CUDA.need()),
        case!(a_first_launch_is_counted_but_not_timed, CUDA.need()),
        case!(a_driver_that_fails_is_not_passed_over_in_silence, CUDA.need(), POCL),
        case!(an_error_frees_everything, CUDA.need()),
        case!(a_signal_frees_everything(Signal::INT, 130), CUDA.need()),
        case!(a_signal_frees_everything(Signal::TERM, 143), CUDA.need()),
    ]
}

struct Driver(tempfile::TempDir);

impl Driver {
    fn new() -> Self {
        let directory = scratch();
        symlink(
            CUDA.compile("fakes/cuda_load.c", &["-shared", "-fPIC"]),
            directory.path().join("libcuda.so.1"),
        )
        .unwrap();
        Self(directory)
    }

    fn load(&self, flags: &str) -> Command {
        let mut command = gputally();
        command.env("LD_LIBRARY_PATH", self.0.path()).args(["load", "--json"]).args(flags.split(' '));
        command
    }
}

fn nvidias_assembler_takes_the_kernels() {
    for card in ["sm_50", "sm_90", "sm_120"] {
        let mut ptxas = Command::new(format!("{}/bin/ptxas", Cuda(12).directory("nvcc")));
        finish(ptxas.args(["-arch", card, "-o", "/dev/null"]).arg(repo("cli/src/load/kernels.ptx")))
            .succeeded();
    }
}

fn each_kind_of_memory_is_filled_and_checked() {
    let driver = Driver::new();
    for (memory, copied) in [("device", 8 << 20), ("managed", 0), ("pinned", 0), ("malloc", 0)] {
        let finished =
            finish(&mut driver.load(&format!("--memory {memory} --size 25% --duration 0.2"))).succeeded();
        let own: &Value = &account(&finished)["devices"][0];
        assert!(
            own["device"] == "cuda:0" && own["sizeBytes"] == 8 << 20 && own["wrongWords"] == 0,
            "{own:#}"
        );
        assert!(own["hostToDeviceBytes"] == copied && number(&own["touchedBytes"]) > 0.0, "{own:#}");
        assert!(finished.stderr.ends_with(ALL_FREED), "{finished:?}");
    }
    let both = finish(&mut driver.load("-d cuda --size 1MB --duration 0.1")).succeeded();
    assert_eq!(items(&account(&both)["devices"]).len(), 2);
    assert_refused(&mut driver.load("-d cuda --memory managed"), "cuda:1 cannot use managed memory");
    assert_refused(
        &mut driver.load("--size 33MiB"),
        "33.0 MiB does not fit on cuda:0, which has 32.0 MiB free",
    );
    let damaged = assert_refused(
        driver.load("--size 1MB --duration 0.1").env("FAKE_CUDA_FLIP", "1"),
        "1 word came back wrong",
    );
    assert_eq!(account(&damaged)["devices"][0]["wrongWords"], 1);
}

fn a_first_launch_is_counted_but_not_timed() {
    let finished = finish(&mut Driver::new().load("--touch once --size 1MB --duration 0.2")).succeeded();
    let own: &Value = &account(&finished)["devices"][0];
    let firsts = if own["touchSeconds"] == own["kernelSeconds"] { 1.0 } else { 2.0 };
    let expected = 0.02 * (number(&own["kernels"]) - firsts);
    assert_near("the kernels' time", number(&own["kernelSeconds"]), expected, 0.001);
}

fn a_driver_that_fails_is_not_passed_over_in_silence() {
    let driver = Driver::new();
    let mut command = on_pocl(driver.load("-d all --size 1MB --duration 0.1"), "pthread");
    let finished = finish(command.env("FAKE_CUDA_FAIL", "cuInit")).succeeded();
    assert!(finished.stderr.contains("CUDA's devices are left out: cuInit failed"), "{finished:?}");
}

fn an_error_frees_everything() {
    let driver = Driver::new();
    for call in [
        "cuModuleLoadData",
        "cuModuleGetFunction",
        "cuEventCreate",
        "cuMemcpyHtoD_v2",
        "cuLaunchKernel",
        "cuMemcpyDtoH_v2",
    ] {
        let mut command = driver.load("-d cuda --size 1MB --duration 0.1");
        let failed = assert_refused(command.env("FAKE_CUDA_FAIL", call), "failed with CUDA_ERROR_UNKNOWN");
        assert!(failed.stderr.contains(call) && failed.stderr.ends_with(ALL_FREED), "{failed:?}");
    }
}

fn a_signal_frees_everything(signal: Signal, status: i32) {
    let driver = Driver::new();
    let log = driver.0.path().join("log");
    let said = || std::fs::read_to_string(&log).unwrap();
    let mut load = Running::start(
        driver.load("--touch once --size 1MB --duration 1d").stderr(File::create(&log).unwrap()),
    );
    wait_for("a kernel", || said().contains("running").then_some(()));
    load.signal(signal);
    assert_eq!(load.wait().code(), Some(status));
    assert!(said().ends_with(ALL_FREED), "{}", said());
    while load.read_line().trim() != "\"interrupted\": true," {}
}
