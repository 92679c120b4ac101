//! End-to-end tests: the real binary and shim against real runtimes.

mod api;
mod cli;
mod configuration;
mod cuda;
mod devices;
mod doctor;
mod fortran;
mod harms;
mod hip;
mod history;
mod html;
mod jobs;
mod lifetimes;
mod limits;
mod load;
mod metrics;
mod mpi;
mod nodes;
mod opencl;
mod openmp;
mod refusals;
mod region_figures;
mod regions;
mod scripted;
mod service;
mod shim_library;
mod slurm;
mod startup_lock;
mod stress;
mod support;
mod top;
mod verdicts;

fn main() -> std::process::ExitCode {
    let mut cases = Vec::new();
    cases.extend(api::cases());
    cases.extend(cli::cases());
    cases.extend(configuration::cases());
    cases.extend(cuda::cases());
    cases.extend(devices::cases());
    cases.extend(doctor::cases());
    cases.extend(fortran::cases());
    cases.extend(harms::cases());
    cases.extend(hip::cases());
    cases.extend(history::cases());
    cases.extend(html::cases());
    cases.extend(jobs::cases());
    cases.extend(lifetimes::cases());
    cases.extend(limits::cases());
    cases.extend(load::cases());
    cases.extend(metrics::cases());
    cases.extend(mpi::cases());
    cases.extend(nodes::cases());
    cases.extend(opencl::cases());
    cases.extend(openmp::cases());
    cases.extend(refusals::cases());
    cases.extend(region_figures::cases());
    cases.extend(regions::cases());
    cases.extend(service::cases());
    cases.extend(shim_library::cases());
    cases.extend(slurm::cases());
    cases.extend(startup_lock::cases());
    cases.extend(stress::cases());
    cases.extend(top::cases());
    cases.extend(verdicts::cases());
    libtest_mimic::run(&libtest_mimic::Arguments::from_args(), cases).exit_code()
}
