//! Regions around and inside teams, in the report and in TALP-Pages.

use libtest_mimic::Trial;

use super::*;
use crate::cli::talp::{build_pages, cell, read, record, tables};

const NAMES: [&str; 3] = ["main", "step", "team"];

pub fn cases() -> Vec<Trial> {
    let (clang, mpi) = (need_clang(), Mpi::Open.need());
    vec![
        case!(hybrid_regions_match("early"), clang, mpi),
        case!(hybrid_regions_match("late"), clang, mpi),
        case!(talp_pages_shows_hybrid_regions, clang, mpi, Need::Tool("venv/bin/talp")),
    ]
}

fn region<'a>(job: &'a Value, name: &str) -> &'a Value {
    items(&job["regions"]).iter().find(|region| region["name"] == name).unwrap()
}

/// `main` holds `MPI_Init`, `step` has a visit before any team, and every thread begins `team`.
fn hybrid_regions_match(start: &str) {
    let (job, finished) = measure(&two_ranks("openmp_regions", start));
    let accounts = finished.accounts();
    for (name, entries) in NAMES.into_iter().zip([2.0, 4.0, 6.0]) {
        let own = accounts.iter().filter(|own| own["name"] == name);
        let sum = |field: &str| own.clone().map(|own| number(&own[field])).sum::<f64>();
        let (found, all) = (region(&job, name), 3.0 * sum("elapsed"));
        assert_eq!(number(&found["entries"]), entries);
        for (figure, expected) in [
            ("/usefulSeconds", sum("useful")),
            ("/mpiSeconds", sum("mpi")),
            ("/openmp/waitingForMpiSeconds", 2.0 * sum("mpi")),
            ("/openmp/workerSeconds", 2.0 * sum("elapsed")),
        ] {
            let seconds = number(found["host"].pointer(figure).unwrap());
            assert_near(&format!("{name}{figure}"), seconds / all, expected / all, 0.03);
        }
        let parallel = sum("useful") / all;
        assert_near(name, number(&found["efficiency"]["parallel"]), parallel, 0.03);
    }
}

fn talp_pages_shows_hybrid_regions() {
    let directory = scratch();
    let (job, warnings) = record(directory.path(), "hybrid", &two_ranks("openmp_regions", "late"));
    assert!(!warnings.contains("TALP"), "{warnings}");
    let file = read(&directory.path().join("in/runs/hybrid.json"));
    let tables = tables(&build_pages(directory.path(), &[&["--regions"][..], &NAMES].concat()));
    assert_eq!(tables.len(), 4);
    let parts = [("Global", &job)].into_iter().chain(NAMES.map(|name| (name, region(&job, name))));
    for (table, (name, part)) in tables.iter().zip(parts) {
        assert_eq!(file["Application"][name]["numCpus"], 6, "{name}");
        for (row, key) in [
            ("Parallel efficiency", "parallel"),
            ("MPI Load balance", "mpiLoadBalance"),
            ("OpenMP Parallel efficiency", "openmpParallel"),
            ("OpenMP Load balance", "openmpLoadBalance"),
            ("OpenMP Serialization efficiency", "openmpSerialization"),
        ] {
            let shown = number(cell(table, row, "2xMPI 3xOpenMP"));
            assert_near(row, shown, number(&part["efficiency"][key]), 0.0051);
        }
    }
}
