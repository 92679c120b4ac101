//! End-to-end tests: the real binary and shim against real runtimes.

mod devices;
mod lifetimes;
mod opencl;
mod refusals;
mod support;

fn main() -> std::process::ExitCode {
    let mut cases = Vec::new();
    cases.extend(devices::cases());
    cases.extend(lifetimes::cases());
    cases.extend(opencl::cases());
    cases.extend(refusals::cases());
    libtest_mimic::run(&libtest_mimic::Arguments::from_args(), cases).exit_code()
}
