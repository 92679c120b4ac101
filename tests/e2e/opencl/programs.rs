//! Real programs, and the demo.

use std::ffi::OsStr;
use std::process::Command;

use libtest_mimic::Trial;

use super::LayerPosition::Above;
use super::{POCL, assert_times, layered, measure_exactly, on_pocl, only};
use crate::costs::row;
use crate::support::{Mpi, Need, case, finish, items, measure, number, repo, scratch, tools};

const PYTHON: Need = Need::Tool("venv/bin/python");

pub fn cases() -> Vec<Trial> {
    vec![
        case!(clpeak_is_measured, POCL, Need::Program("clpeak")),
        case!(pyopencl_is_measured("bundled"), POCL, PYTHON),
        case!(pyopencl_is_measured("both"), POCL, PYTHON),
        case!(the_demo_is_imbalanced, POCL, Mpi::Open.need()),
        case!(the_demo_says_what_to_install, POCL, Mpi::Open.need()),
    ]
}

fn clpeak_is_measured() {
    let mut command = on_pocl(Command::new("clpeak"), "pthread");
    let (job, finished) = measure(&layered(command.arg("--kernel-latency"), Above, ""));
    let device = only(&job["devices"]);
    let seen = format!("the other layer saw {} kernels", number(&device["kernels"]));
    assert!(
        finished.stdout.contains("Kernel launch latency") && finished.stdout.contains(&seen),
        "{finished:#?}"
    );
    assert!(number(&device["kernels"]) > 1000.0 && number(&device["kernelSeconds"]) > 0.0);
}

fn pyopencl_is_measured(loaders: &str) {
    let mut command = on_pocl(Command::new(tools("venv/bin/python")), "pthread");
    command.arg(repo("tests/workloads/opencl_python.py")).arg(loaders).env("PYOPENCL_NO_CACHE", "1");
    let (job, finished) = measure_exactly(&command);
    let account = &finished.accounts()[0];
    assert!(account["loaders"].to_string().contains("pyopencl"), "{account}");
    assert_eq!(items(&account["loaders"]).len(), if loaders == "both" { 2 } else { 1 }, "{account}");
    assert_times(only(&job["devices"]), account);
}

fn demo(devices: &str, vendors: Option<&OsStr>) -> Command {
    let mut command =
        on_pocl(Mpi::Open.launch(3, Mpi::Open.compile("../examples/demo.c", &["-lOpenCL"])), devices);
    command.envs(vendors.map(|vendors| ("OCL_ICD_VENDORS", vendors)));
    command
}

fn the_demo_is_imbalanced() {
    let (job, finished) = measure(&demo("basic basic", None));
    assert!(finished.stdout.contains("rank 0 ran 20 steps of 2 kernels"), "{finished:#?}");
    let [first, second, _] = items(&job["processes"]) else { panic!("{job:#}") };
    assert_ne!(only(&first["devices"])["deviceId"], only(&second["devices"])["deviceId"]);
    let (launches, reads) =
        (row(&job["calls"], "clEnqueueNDRangeKernel"), row(&job["calls"], "clEnqueueReadBuffer"));
    assert_eq!([number(&reads["count"]), number(&reads["bytes"])], [60.0, 60.0 * 4.0 * 65536.0]);
    assert_eq!(
        (&only(&job["kernels"])["count"], &job["kernels"][0]["name"]),
        (&launches["count"], &"relax".into())
    );
    // Other tests may take the CPUs away, which slows compiling too.
    let verdict = &job["verdict"];
    if verdict["kind"] != "VERDICT_KIND_CPU_STARVED" && !verdict["reason"].to_string().contains("compiling") {
        assert!(
            verdict["kind"] == "VERDICT_KIND_IMBALANCED" && verdict["culprits"][0]["rank"] == 0,
            "{verdict:#}"
        );
        assert!(
            verdict["advice"].as_str().unwrap().contains("costliest MPI call is MPI_Allreduce"),
            "{verdict:#}"
        );
    }
}

fn the_demo_says_what_to_install() {
    let empty = scratch();
    let finished = finish(&mut demo("basic", Some(empty.path().as_os_str())));
    assert!(!finished.status.success() && finished.stderr.contains("pocl-opencl-icd"), "{finished:#?}");
}
