//! What gputally costs, beside its targets. `make bench` runs it, and `docs/performance.md` has the methods.

mod code_order;
mod daemon;
mod diagnosis;
mod merge;
mod shim;
mod stacks;
mod table;
mod writer;

#[allow(dead_code)]
#[path = "../tests/e2e/devices/fake_nvml.rs"]
mod fake_nvml;
#[allow(dead_code, unused_imports, unused_macros)]
#[path = "../tests/e2e/support/mod.rs"]
mod support;

use std::path::PathBuf;

use clap::{Parser, ValueEnum};

use self::table::Table;

#[derive(Parser)]
struct Arguments {
    /// The measures to take [default: all]
    only: Vec<Measure>,
    /// DLB's libdlb_mpi.so, built for Open MPI, to add a column for TALP
    #[arg(long, value_name = "PATH", value_parser = library)]
    peer: Option<PathBuf>,
    /// Take no measure, but write cli/code-order.ld anew
    #[arg(long)]
    code_order: bool,
    /// Cargo passes this.
    #[arg(long, hide = true)]
    bench: bool,
    /// Be one of the processes that load a daemon.
    #[arg(long, hide = true, num_args = 3)]
    writer: Vec<u64>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Measure {
    Calls,
    Start,
    Opencl,
    Cuda,
    Nccl,
    Idle,
    Processes,
    Churn,
    Hung,
    Regions,
    Intervals,
    Freshness,
    Merge,
    Diagnosis,
    Stacks,
}

fn library(path: &str) -> Result<PathBuf, String> {
    let path = support::repo(".").join(path);
    if path.is_file() { Ok(path) } else { Err("there is no such file; name DLB's lib/libdlb_mpi.so".into()) }
}

fn main() {
    let Arguments { only, peer, writer, code_order, .. } = Arguments::parse();
    if let [rank, gpu, rate] = writer[..] {
        writer::run(rank, gpu, rate);
    }
    if code_order {
        return code_order::write();
    }
    let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile).maximum;
    let raised = rustix::process::Rlimit { current: limit, maximum: limit };
    rustix::process::setrlimit(rustix::process::Resource::Nofile, raised).unwrap();
    let (mut table, peer) = (Table::start(peer.is_some()), peer.as_deref());
    for measure in Measure::value_variants().iter().filter(|it| only.is_empty() || only.contains(it)) {
        match measure {
            Measure::Calls => shim::calls(&mut table, peer),
            Measure::Start => shim::start(&mut table, peer),
            Measure::Opencl => shim::opencl(&mut table),
            Measure::Cuda => shim::cuda(&mut table),
            Measure::Nccl => shim::nccl(&mut table),
            Measure::Idle => daemon::idle(&mut table),
            Measure::Processes => daemon::processes(&mut table),
            Measure::Churn => daemon::churn(&mut table),
            Measure::Hung => daemon::hung(&mut table),
            Measure::Regions => daemon::regions(&mut table),
            Measure::Merge => merge::reports(&mut table),
            Measure::Intervals => daemon::intervals(&mut table),
            Measure::Freshness => daemon::freshness(&mut table),
            Measure::Stacks => stacks::stacks(&mut table),
            Measure::Diagnosis => diagnosis::analysis(&mut table),
        }
    }
    table.finish();
}
