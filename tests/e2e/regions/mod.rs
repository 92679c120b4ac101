//! The job's side of regions: the interface in each language, NVTX, and the tags on device work.

mod interface;
mod languages;
mod launches;
mod nvtx;

use std::path::PathBuf;

use libtest_mimic::Trial;

use crate::support::*;

pub fn cases() -> Vec<Trial> {
    [interface::cases(), languages::cases(), launches::cases(), nvtx::cases()].into_iter().flatten().collect()
}

fn serial_mpi() -> String {
    compile("workloads/stub_mpi.c", &["-shared", "-fPIC"]).display().to_string()
}

/// Builds `workloads/marks.c`.
fn marks(compiler: &str, flags: &[&str]) -> PathBuf {
    let include = format!("-I{}", repo("shim/include").display());
    compile_with(compiler, "workloads/marks.c", &[&[&include, "-pedantic"], flags].concat())
}

#[track_caller]
fn region<'a>(job: &'a Value, name: &str) -> &'a Value {
    let found = items(&job["regions"]).iter().find(|region| region["name"] == name);
    found.unwrap_or_else(|| panic!("no region {name:?} in {job:#}"))
}

/// Asserts that the job has just these regions, each with its entries and its MPI calls.
#[track_caller]
fn assert_regions(job: &Value, expected: &[(&str, u32, u32)]) {
    let mut found: Vec<_> = items(&job["regions"])
        .iter()
        .map(|it| (it["name"].as_str().unwrap(), number(&it["entries"]), number(&it["host"]["mpiCalls"])))
        .collect();
    let mut expected: Vec<_> =
        expected.iter().map(|&(name, entries, calls)| (name, entries.into(), calls.into())).collect();
    found.sort_by_key(|row| row.0);
    expected.sort_by_key(|row| row.0);
    assert_eq!(found, expected);
}

/// Asserts the numbers of dropped begins and of ends without a begin.
#[track_caller]
fn assert_drops(job: &Value, expected: [u32; 2]) {
    let drops = ["regions", "unmatchedRegionEnds"].map(|name| number(&job["totals"]["dropped"][name]));
    assert_eq!(drops, expected.map(f64::from), "{job:#}");
}
