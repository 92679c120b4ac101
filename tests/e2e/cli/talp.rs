//! `--talp`, and what the real TALP-Pages makes of its files.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use libtest_mimic::Trial;

use super::{assert_fails, run};
use crate::cuda::script::{NEWEST, play};
use crate::support::Mpi::Open;
use crate::support::*;

pub fn cases() -> Vec<Trial> {
    let pages = Need::Tool("venv/bin/talp");
    vec![
        case!(talp_pages_shows_our_metrics, pages, Open.need()),
        case!(talp_pages_shows_gpu_metrics_only_where_known, pages, NEWEST.need()),
        case!(talp_pages_shows_regions_under_harmless_names, pages, Open.need()),
        case!(talp_pages_takes_runs_with_different_regions, pages, Open.need()),
        case!(talp_pages_takes_a_job_with_no_metrics, pages),
        case!(report_writes_the_file_only_for_a_job_that_it_found),
        case!(a_bad_file_is_refused_before_the_command_starts),
    ]
}

pub fn read(path: &Path) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

/// Runs a workload, with its TALP file where TALP-Pages looks for one. Gives the job and the warnings.
pub fn record(directory: &Path, name: &str, workload: &Command) -> (Value, String) {
    let (json, runs) = (directory.join("job"), directory.join("in/runs"));
    fs::create_dir_all(&runs).unwrap();
    let mut command = run(&["--talp"]);
    command.arg(runs.join(name).with_extension("json")).arg("--json").arg(&json);
    command.envs(workload.get_envs().filter_map(|(name, value)| Some((name, value?))));
    let finished = finish(command.arg("--").arg(workload.get_program()).args(workload.get_args()));
    (read(&json), finished.succeeded().stderr)
}

/// Gives the directory of the runs' pages.
pub fn build_pages(directory: &Path, flags: &[&str]) -> PathBuf {
    let mut command = Command::new(tools("venv/bin/python"));
    command.arg(repo("tests/workloads/offline.py")).arg(tools("venv/bin/talp"));
    command.args(["ci-report", "--no-badge", "-i", "in", "-o", "out"]).args(flags);
    finish(command.current_dir(directory)).succeeded();
    directory.join("out/runs")
}

/// The scaling page's tables, one for each region, as Plotly is given them.
pub fn tables(pages: &Path) -> Vec<Value> {
    let page = fs::read_to_string(pages.join("scaling.html")).unwrap();
    let table =
        |(at, _)| serde_json::Deserializer::from_str(&page[at..]).into_iter().next().unwrap().unwrap();
    page.match_indices(r#"{"cells":{"align":["left""#).map(table).collect()
}

#[track_caller]
pub fn cell<'a>(table: &'a Value, row: &str, column: &str) -> &'a Value {
    let position = |labels: &Value, wanted: &str| {
        let is_wanted = |label: &Value| label.as_str().unwrap().trim_matches(['-', ' ']) == wanted;
        items(labels).iter().position(is_wanted).unwrap_or_else(|| panic!("no {wanted} in {labels}"))
    };
    let cells = &table["cells"]["values"];
    &cells[position(&table["header"]["values"], &format!("<b>{column}</b>"))][position(&cells[0], row)]
}

fn talp_pages_shows_our_metrics() {
    let directory = scratch();
    let (job, warnings) =
        record(directory.path(), "two", &Open.launch(2, Open.compile("workloads/imbalance.c", &[])));
    assert!(!warnings.contains("TALP"), "{warnings}");
    let table = &tables(&build_pages(directory.path(), &[]))[0];
    for (row, figure) in [
        ("Parallel efficiency", &job["efficiency"]["parallel"]),
        ("MPI Parallel efficiency", &job["efficiency"]["mpiParallel"]),
        ("MPI Communication efficiency", &job["efficiency"]["mpiCommunication"]),
        ("MPI Load balance", &job["efficiency"]["mpiLoadBalance"]),
        ("Elapsed time [s]", &job["elapsedSeconds"]),
    ] {
        assert_near(row, number(cell(table, row, "2xMPI ")), number(figure), 0.0051);
    }
}

fn talp_pages_shows_gpu_metrics_only_where_known() {
    let directory = scratch();
    let script =
        "init; kernel 0 @0 @800 k; copy 0 @800 @900 DTOH 8 DEVICE PINNED 1; kernel 1 @0 @400 k; @1000 flush";
    let (job, _) = record(directory.path(), "traced", &play(script));
    let (_, warnings) =
        record(directory.path(), "untraced", play("init; resource 1 0").env("GPUTALLY_LEVEL", "states"));
    assert!(warnings.contains("null in the TALP file"), "{warnings}");
    let table = &tables(&build_pages(directory.path(), &[]))[0];
    for (row, key) in [
        ("GPU Parallel efficiency", "gpuParallel"),
        ("GPU Load Balance", "gpuLoadBalance"),
        ("GPU Communication efficiency", "gpuCommunication"),
        ("GPU Orchestration efficiency", "gpuOrchestration"),
    ] {
        assert_near(row, number(cell(table, row, "1xGPU 2xGPUs")), number(&job["efficiency"][key]), 0.0051);
        assert_eq!(cell(table, row, "1xGPU 1xGPUs"), &Value::Null);
    }
}

fn talp_pages_shows_regions_under_harmless_names() {
    let directory = scratch();
    let names =
        [("solve", "solve"), ("Global", "Global~region"), ("\"><hostile>\n", "%22%3E%3Chostile%3E%0A")];
    let include = format!("-I{}", repo("shim/include").display());
    let mut ranks = Open.launch(2, Open.compile("workloads/uneven_regions.c", &[&include]));
    let (job, warnings) = record(directory.path(), "two", ranks.args(names.map(|(name, _)| name)));
    assert!(warnings.contains("2 of the regions"), "{warnings}");

    let pages = build_pages(directory.path(), &[&["--regions"][..], &names.map(|(_, safe)| safe)].concat());
    let tables = tables(&pages);
    assert_eq!(tables.len(), 4);
    for (table, (name, _)) in tables[1..].iter().zip(names) {
        let region = items(&job["regions"]).iter().find(|region| region["name"] == name).unwrap();
        for (row, figure) in [
            ("MPI Load balance", &region["efficiency"]["mpiLoadBalance"]),
            ("Elapsed time [s]", &region["elapsedSeconds"]),
        ] {
            assert_near(row, number(cell(table, row, "2xMPI ")), number(figure), 0.0051);
        }
    }
    for page in fs::read_dir(pages).unwrap() {
        let text = fs::read_to_string(page.unwrap().path()).unwrap();
        assert!(text.contains(names[2].1) && !text.contains("<hostile"));
    }
}

/// The new region's name sorts before `Global`.
fn talp_pages_takes_runs_with_different_regions() {
    let directory = scratch();
    let include = format!("-I{}", repo("shim/include").display());
    let program = Open.compile("workloads/uneven_regions.c", &[&include]);
    for (name, ranks, region) in [("old", 1, "solve"), ("later", 1, "solve"), ("new", 2, "Assemble")] {
        record(directory.path(), name, Open.launch(ranks, &program).arg(region));
    }
    let table = &tables(&build_pages(directory.path(), &[]))[0];
    assert!(number(cell(table, "Elapsed time [s]", "2xMPI ")) >= 0.1);
}

fn talp_pages_takes_a_job_with_no_metrics() {
    let directory = scratch();
    let (_, warnings) = record(directory.path(), "nothing", &Command::new("true"));
    assert!(warnings.contains("null in the TALP file") && warnings.contains("will not show"), "{warnings}");
    let file = read(&directory.path().join("in/runs/nothing.json"));
    assert_eq!(file["Application"]["Global"].get("parallelEfficiency"), Some(&Value::Null));
    assert_eq!(tables(&build_pages(directory.path(), &[])).len(), 1);
}

fn report_writes_the_file_only_for_a_job_that_it_found() {
    let daemon = Daemon::start();
    let mut rank = daemon.injected(compile_serial("workloads/steps.c"));
    let mut rank = Running::start(rank.args(["init", "barrier", "barrier", "finalize"]));
    rank.wait();
    let row = daemon.process_when(rank.pid(), |row| row["state"] == "PROCESS_STATE_EXITED");
    let (id, file) = (row["jobId"].as_str().unwrap(), daemon.dir().join("talp.json"));
    let report =
        |arguments: &[&str]| finish(daemon.client().arg("report").args(arguments).arg("--talp").arg(&file));

    assert!(report(&[id]).succeeded().stdout.contains("MPI parallel"));
    assert_fails(&report(&["run:none"]), 1, &["run:none"]);
    assert_fails(&report(&[id, "--window", "5"]), 2, &["--window", "--talp"]);
    assert_eq!(read(&file)["Application"]["Global"]["numMpiCalls"], 2);
}

fn a_bad_file_is_refused_before_the_command_starts() {
    let directory = scratch();
    let attempt = |flags: &[&str]| finish(run(flags).args(["echo", "ran"]).current_dir(&directory));
    assert_fails(&attempt(&["--talp", "missing/talp.json"]), 125, &["missing/talp.json", "No such file"]);
    assert_fails(&attempt(&["--talp", "one", "--json", "./one"]), 125, &["--talp", "same file"]);
    assert!(!directory.path().join("one").exists());

    let finished = finish(run(&["--json", "/dev/full", "--talp", "one", "false"]).current_dir(&directory));
    assert_fails(&finished, 1, &["cannot write the report to /dev/full"]);
    assert!(read(&directory.path().join("one"))["Application"].is_object());
}
