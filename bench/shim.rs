//! What the shim costs a job, each time with a daemon reading it.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Instant;

use crate::support::{
    Daemon, Mpi, Value, compile, finish, items, measure, number, repo, shim, tools, wait_for,
};
use crate::table::{Table, percentile, row};

/// Each result is the median of this many processes, which alternate with those that they are compared with.
const RUNS: usize = 7;

/// The accounts of each command's runs.
fn run_alternately<const N: usize>(mut commands: [Option<Command>; N]) -> [Vec<Value>; N] {
    let mut accounts = [const { Vec::new() }; N];
    for _ in 0..RUNS {
        for (command, accounts) in commands.iter_mut().zip(&mut accounts) {
            accounts.extend(command.as_mut().map(|command| finish(command).succeeded().accounts().remove(0)));
        }
    }
    accounts
}

fn median(accounts: &[Value], field: &str) -> f64 {
    percentile(accounts.iter().map(|account| number(&account[field])).collect(), 50)
}

fn with_shim(daemon: &Daemon, mut command: Command) -> Option<Command> {
    daemon.inject(&mut command);
    Some(command)
}

/// Fails unless the daemon has recorded the work, since a shim that has disabled itself meets every target.
fn assert_measured(daemon: &Daemon, pointers: &[&str]) {
    wait_for("the shim's counts", || {
        let jobs = daemon.query(&["jobs", "--all"]);
        let mut reports =
            items(&jobs["jobs"]).iter().map(|job| daemon.query(&["report", job["id"].as_str().unwrap()]));
        reports.find(|job| pointers.iter().all(|at| job.pointer(at).is_some_and(|count| number(count) > 1e5)))
    });
}

pub fn calls(table: &mut Table, peer: Option<&Path>) {
    let (daemon, include) = (Daemon::start(), format!("-I{}", repo("shim/include").display()));
    let program = Mpi::Open.compile("../bench/calls.c", &["-O2", &include]);
    let alone = || {
        let mut command = Command::new(&program);
        command.envs([
            ("OMPI_MCA_ess_singleton_isolated", "1"),
            ("OMPI_MCA_btl", "self"),
            ("OMPI_MCA_pml", "ob1"),
        ]);
        command
    };
    let talp = |arguments| {
        let mut command = alone();
        command.env("LD_PRELOAD", peer?).env("DLB_ARGS", format!("{arguments} --talp-summary=none"));
        Some(command)
    };
    let commands =
        [Some(alone()), with_shim(&daemon, alone()), talp("--talp --talp-external-profiler"), talp("--talp")];
    let [bare, ours, theirs, their_default] = run_alternately(commands);
    assert_measured(&daemon, &["/host/mpiCalls", "/regions/0/entries"]);
    let peers = |field| peer.map(|_| median(&theirs, field));

    let (call, reads) = (median(&ours, "addedNanos"), median(&ours, "twoReadsNanos"));
    table.add(row("Two bare reads of the cycle counter", reads, "ns"));
    for (name, nanos, instructions) in [
        ("Time added to MPI_Barrier", "addedNanos", "addedInstructions"),
        ("Time added to MPI_Irecv, MPI_Isend or MPI_Wait", "requestNanos", "requestInstructions"),
    ] {
        let defaults = |field| peer.map(|_| median(&their_default, field));
        let added = row(name, median(&ours, nanos), "ns").with_peer(defaults(nanos));
        table.add(match added.peer {
            Some(theirs) => added.at_most(theirs / 4.0, "1/4 of TALP's by default"),
            None => added,
        });
        table.add(
            row("  the same, against the counter", median(&ours, nanos), "ns")
                .at_most(1.5 * reads, "1.5 x two reads"),
        );
        if let Some(theirs) = peers(nanos) {
            table.add(
                row("  the same, against TALP with live data", median(&ours, nanos), "ns")
                    .with_peer(Some(theirs)),
            );
        }
        table.add(
            row("  its instructions", median(&ours, instructions), "").with_peer(defaults(instructions)),
        );
    }
    let region =
        row("Region begin + end", median(&ours, "regionNanos"), "ns").with_peer(peers("regionNanos"));
    table.add(match region.peer {
        Some(theirs) => region.at_most(theirs / 5.0, "1/5 of TALP's"),
        None => region,
    });
    let around = "regionAroundCallNanos";
    table.add(row("  the same, around an MPI call", median(&ours, around), "ns").with_peer(peers(around)));
    let more = |kib: f64| kib - median(&bare, "privateKib");
    let memory = row("Private memory added to an MPI process", more(median(&ours, "privateKib")), "KiB");
    table.add(memory.with_peer(peers("privateKib").map(more)).at_most(128.0, ""));
    lammps(table, call.max(median(&ours, "requestNanos")));
}

fn lammps(table: &mut Table, nanos_a_call: f64) {
    let mut command = Mpi::Open.launch(2, "lmp");
    command.args(["-log", "none", "-in"]).arg(repo("bench/lammps.in")).env("OMP_NUM_THREADS", "1");
    let (job, _) = measure(&command);
    let calls = items(&job["processes"])
        .iter()
        .filter(|it| it["rank"].is_number())
        .map(|it| number(&it["host"]["mpiCalls"]));
    let share = calls.fold(0.0, f64::max) * nanos_a_call / 1e9 / number(&job["elapsedSeconds"]);
    table.add(row("LAMMPS on 2 ranks: calls x cost / run time", 100.0 * share, "%").at_most(0.1, ""));

    let (daemon, mut injected) = (Daemon::start(), Command::new(command.get_program()));
    daemon.inject(injected.args(command.get_args()).env("OMP_NUM_THREADS", "1"));
    let mut times = [Vec::new(), Vec::new()];
    for _ in 0..RUNS {
        for (command, times) in [&mut command, &mut injected].into_iter().zip(&mut times) {
            let began = Instant::now();
            finish(command).succeeded();
            times.push(began.elapsed().as_secs_f64());
        }
    }
    for (name, times) in ["  its wall time without the shim", "  and with it"].into_iter().zip(times) {
        table.add(row(name, percentile(times, 50), "s"));
    }
}

pub fn start(table: &mut Table, peer: Option<&Path>) {
    let needs = ["-shared", "-fPIC", "-nostartfiles"];
    let libraries = [compile("../bench/empty.c", &needs), shim()];
    let mut command = Command::new(compile("../bench/start.c", &["-O2"]));
    let account = finish(command.args(libraries).args(peer)).succeeded().accounts().remove(0);
    let micros: Vec<_> = items(&account["micros"]).iter().map(number).collect();
    let start =
        row("Start of a process that uses no runtime", micros[1], "us").with_peer(micros.get(2).copied());
    table.add(start.at_most(1.05 * micros[0], "1.05 x that with an empty preload"));
}

pub fn opencl(table: &mut Table) {
    let (daemon, program) = (Daemon::start(), compile("../bench/opencl.c", &["-O2", "-lOpenCL"]));
    let command = |arguments: &[&str]| {
        let mut command = Command::new(&program);
        command
            .args(arguments)
            .env("OCL_ICD_VENDORS", "/etc/OpenCL/vendors/pocl.icd")
            .env("POCL_MAX_PTHREAD_COUNT", "1");
        command
    };
    let runs =
        run_alternately([Some(command(&[])), Some(command(&["callback"])), with_shim(&daemon, command(&[]))]);
    assert_measured(&daemon, &["/devices/0/kernels"]);
    let [plain, callback, ours] = runs.map(|accounts| median(&accounts, "nanos"));
    table.add(row("Empty OpenCL kernel, with no shim", plain, "ns"));
    table.add(
        row("  and at level full", ours, "ns").at_most(1.15 * callback, "1.15 x that with a bare callback"),
    );
}

pub fn cuda(table: &mut Table) {
    let headers = tools("cuda13/nvidia/cu13/include").display().to_string();
    let flags =
        ["-O2", &format!("-isystem{headers}"), &format!("-DHEADERS=\"{headers}\"")].map(str::to_owned);
    let library = |source: &str, soname: &str| -> PathBuf {
        let own = ["-shared", "-fPIC", soname];
        compile(source, &flags.iter().map(String::as_str).chain(own).collect::<Vec<_>>())
    };
    let driver = library("fakes/cuda_driver.c", "-Wl,-soname,libcuda.so.1");
    let cupti = library("../bench/cupti.c", "-Wl,-soname,libcupti.so.13");
    let (daemon, mut command) = (Daemon::start(), Command::new(compile("../bench/cuda.c", &[])));
    command.arg(driver).arg(&cupti).env("GPUTALLY_CUPTI", &cupti);
    let [ours] = run_alternately([with_shim(&daemon, command)]);
    assert_measured(&daemon, &["/host/gpuRuntimeCalls", "/devices/0/kernels"]);
    let most = 2.0 * median(&ours, "twoReadsNanos");
    for (name, field) in
        [("Our time for a CUDA call", "callNanos"), ("Our time for an activity record", "recordNanos")]
    {
        table.add(row(name, median(&ours, field), "ns").at_most(most, "2 x two reads"));
    }
}

pub fn nccl(table: &mut Table) {
    let library = compile("fakes/nccl.c", &["-O2", "-shared", "-fPIC"]);
    let include = format!("-I{}", repo("tests/fakes").display());
    let (daemon, program) =
        (Daemon::start(), compile("../bench/nccl.c", &["-O2", &include, library.to_str().unwrap()]));
    for version in ["5", "4"] {
        let command = || {
            let mut command = Command::new(&program);
            command.env("FAKE_NCCL_INTERFACE", version).env("FAKE_NCCL_PROXY", "0");
            command
        };
        let [bare, ours] = run_alternately([Some(command()), with_shim(&daemon, command())]);
        assert!(ours.iter().all(|account| account["plugin"] == "gputally"));
        let added = median(&ours, "callNanos") - median(&bare, "callNanos");
        table.add(
            row(&format!("Our time for an NCCL call, in version {version}"), added, "ns").at_most(100.0, ""),
        );
    }
}
