//! The tables of the costliest calls, call sites and kernels, and regions' spread over ranks.

use std::collections::BTreeMap;
use std::process::Command;

use libtest_mimic::Trial;
use rustix::process::Signal;
use serde_json::json;

use crate::support::Mpi::{Mpich, Open};
use crate::support::*;
use crate::{cuda, hip};

pub fn cases() -> Vec<Trial> {
    let cupti = cuda::script::NEWEST.need();
    vec![
        case!(counts_and_bytes_equal_the_programs_own(Open), Open.need()),
        case!(counts_and_bytes_equal_the_programs_own(Mpich), Mpich.need()),
        case!(a_datatype_that_another_thread_frees_is_left_alone(Open), Open.need()),
        case!(a_datatype_that_another_thread_frees_is_left_alone(Mpich), Mpich.need()),
        case!(lammps_agrees_with_an_independent_profile, Open.need(), Need::Program("lmp")),
        case!(an_open_call_counts_at_its_line_but_not_while_suspended, Mpich.need()),
        case!(kernels_are_demangled_and_spread_over_processes(cuda::script::play), cupti),
        case!(kernels_are_demangled_and_spread_over_processes(hip::script::play)),
        case!(kernels_past_the_limit_are_summed_and_merge_as_lower_bounds, cupti),
        case!(a_loaders_worker_is_no_rank, Need::Tool("venv/bin/python")),
    ]
}

#[track_caller]
pub fn row<'a>(rows: &'a Value, name: &str) -> &'a Value {
    items(rows).iter().find(|row| row["name"] == name).unwrap_or_else(|| panic!("no {name} in {rows:#}"))
}

/// The sum of one field over the ranks' own accounts, by function.
fn totals(finished: &Finished, field: &str) -> BTreeMap<String, f64> {
    let mut totals = BTreeMap::new();
    for own in finished.accounts() {
        *totals.entry(own["name"].as_str().unwrap().to_owned()).or_default() += number(&own[field]);
    }
    totals
}

fn counts_and_bytes_equal_the_programs_own(mpi: Mpi) {
    let (job, finished) = measure(&mpi.launch(3, mpi.compile("workloads/mpi_sizes.c", &[])));
    for field in ["count", "bytes"] {
        let listed =
            items(&job["calls"]).iter().filter(|row| row["name"].as_str().unwrap().starts_with("MPI_"));
        let listed = listed.map(|row| (row["name"].as_str().unwrap().to_owned(), number(&row[field])));
        assert_eq!(BTreeMap::from_iter(listed), totals(&finished, field), "{field}");
    }
    let sum = |rows: &Value| items(rows).iter().map(|row| number(&row["count"])).sum::<f64>();
    assert!(sum(&job["callSites"]) == number(&job["host"]["mpiCalls"]), "{job:#}");
}

fn a_datatype_that_another_thread_frees_is_left_alone(mpi: Mpi) {
    let (job, _) = measure(&mpi.launch(2, mpi.compile("workloads/mpi_freed_type.c", &["-pthread"])));
    let (derived, predefined) = (row(&job["calls"], "MPI_Ssend"), row(&job["calls"], "MPI_Send"));
    assert_eq!((&derived["bytes"], &predefined["bytes"]), (&Value::Null, &json!("8")), "{job:#}");
    assert_eq!(row(&job["calls"], "MPI_Allreduce")["bytes"], "16");
}

fn lammps_agrees_with_an_independent_profile() {
    let mut command = Open.launch(2, "lmp");
    command.args(["-log", "none", "-screen", "none", "-in"]).arg(repo("tests/workloads/lammps.in"));
    command.env("LD_PRELOAD", Open.compile("workloads/pmpi_profile.c", &["-shared", "-fPIC"]));
    let (job, finished) = measure(command.env("OMP_NUM_THREADS", "1"));
    for (name, count) in totals(&finished, "count") {
        assert_eq!(number(&row(&job["calls"], &name)["count"]), count, "{name}");
    }
    // The shim's time includes the profile's, and any wait for a CPU between the two.
    let seconds = totals(&finished, "seconds");
    let top =
        items(&job["calls"]).iter().find(|row| seconds.contains_key(row["name"].as_str().unwrap())).unwrap();
    let (theirs, most) =
        (seconds[top["name"].as_str().unwrap()], seconds.values().copied().fold(0.0, f64::max));
    assert_near("the top function's time", number(&top["seconds"]), theirs, 0.05 + theirs / 10.0);
    assert_near("the most time", theirs, most, 0.05 + most / 10.0);
}

fn an_open_call_counts_at_its_line_but_not_while_suspended() {
    let daemon = Daemon::start();
    let program = Mpich.compile("../examples/hang.c", &["-g", "-O0"]);
    let _ranks = Running::start(daemon.inject(&mut Mpich.launch(2, program)));
    let when = |what, accept: &dyn Fn(&Value) -> bool| {
        let id = format!("run:{}", daemon.process.pid());
        let report =
            || serde_json::from_str(&finish(daemon.client().args(["report", &id, "--json"])).stdout).ok();
        wait_for(what, || report().filter(accept))
    };
    let waited = |job: &Value| {
        let site =
            items(&job["callSites"]).iter().find(|it| it["name"] == "MPI_Recv" && it["place"]["line"] == 12);
        site.map_or(0.0, |site| number(&site["spread"]["maxSeconds"]))
    };
    let job = when("the receive's line", &|job| waited(job) > 1.0);
    let site = row(&job["callSites"], "MPI_Recv");
    assert_eq!((&site["place"]["function"], number(&site["count"])), (&json!("exchange"), 20.0));
    assert!(site["bytes"].is_null() && site["spread"]["slowest"]["rank"] == 1, "{site:#}");

    let signal = |signal| {
        for rank in items(&job["processes"]).iter().filter(|it| !it["rank"].is_null()) {
            let pid = rustix::process::Pid::from_raw(rank["pid"].as_i64().unwrap().try_into().unwrap());
            // The launcher may have been quicker with the second rank.
            let _ = rustix::process::kill_process(pid.unwrap(), signal);
        }
    };
    signal(Signal::STOP);
    when("the suspension", &|job| number(&job["suspendedSeconds"]) > 3.0);
    signal(Signal::KILL);
    let job = when("the end", &|job| job["state"] == "JOB_STATE_ENDED");
    let rank = items(&job["processes"]).iter().find(|it| it["rank"] == 1).unwrap();
    let in_calls: f64 = items(&job["calls"]).iter().map(|it| number(&it["seconds"])).sum();
    assert!(waited(&job) <= number(&rank["host"]["mpiSeconds"]) + 0.1, "{job:#}");
    assert_near("the calls' time", in_calls, number(&job["host"]["mpiSeconds"]), 0.5);
}

fn kernels_are_demangled_and_spread_over_processes(play: fn(&str) -> Command) {
    let script = "ranks 2; init; 0: kernel 0 @0 @100 _Z4axpyIfEvPT_; 0: kernel 0 @100 @150 <b>plain
        1: kernel 1 @0 @200 _Z4axpyIfEvPT_; 1: kernel 1 @200 @500 _Z4axpyIfEvPT_; @600 idle";
    let is_cuda = play("").get_envs().any(|(name, _)| name == "GPUTALLY_CUPTI");
    let (job, finished) =
        measure(&play(&if is_cuda { script.replace("idle", "flush") } else { script.into() }));
    let [top, next] = items(&job["kernels"]) else { panic!("{job:#}") };
    assert_eq!(
        (&top["name"], &top["symbol"]),
        (&json!("void axpy<float>(float*)"), &json!("_Z4axpyIfEvPT_"))
    );
    assert_eq!(
        (number(&top["count"]), number(&next["count"]), &next["name"]),
        (3.0, 1.0, &json!("<b>plain"))
    );
    for (figure, expected) in [("/seconds", 0.6), ("/spread/minSeconds", 0.1), ("/spread/maxSeconds", 0.5)] {
        assert_near(figure, number(top.pointer(figure).unwrap()), expected, 1e-6);
    }
    let second = items(&job["processes"])
        .iter()
        .find(|it| items(&it["devices"]).iter().any(|it| it["kernels"] == "2" && it["localId"] == 1));
    let slowest = &top["spread"]["slowest"]["pid"];
    assert_eq!(Some(slowest), second.map(|it| &it["pid"]), "{job:#}");
    assert!(
        finished
            .stderr
            .lines()
            .any(|it| it.contains("axpy<float>") && it.ends_with(&format!("PID {slowest}"))),
        "{finished:#?}"
    );
}

fn kernels_past_the_limit_are_summed_and_merge_as_lower_bounds() {
    let kernels: String = (1..=60).map(|length| format!("kernel 0 @0 @{length} k{length}; ")).collect();
    let (job, _) = measure(&cuda::script::play(&format!("init; {kernels} @100 flush")));
    let other = row(&job["kernels"], "other");
    assert_eq!(
        (items(&job["kernels"]).len(), number(&other["count"]), &other["other"]),
        (49, 12.0, &json!(true))
    );
    assert_near("the rest", number(&other["seconds"]), 0.078, 1e-6);

    let (mut second, _) =
        measure(&cuda::script::play("init; kernel 1 @0 @90 k1; kernel 1 @0 @5 k60; @100 flush"));
    for field in ["id", "command", "startTime", "endTime"] {
        second[field] = job[field].clone();
    }
    let directory = scratch();
    for (node, mut report) in [("a", job), ("b", second)] {
        report["hostname"] = node.into();
        std::fs::write(directory.path().join(format!("{node}.json")), report.to_string()).unwrap();
    }
    let merged = finish(gputally().args(["report", "--json", "--merge"]).arg(directory.path())).succeeded();
    let merged: Value = serde_json::from_str(&merged.stdout).unwrap();
    let figures = |name| row(&merged["kernels"], name).clone();
    assert_eq!([&figures("k1")["partial"], &figures("k60")["partial"]], [true, false]);
    assert_near("k60", number(&figures("k60")["seconds"]), 0.065, 1e-6);
    assert_eq!(items(&merged["kernels"]).iter().map(|row| number(&row["count"])).sum::<f64>(), 62.0);
}

fn a_loaders_worker_is_no_rank() {
    const SCRIPT: &str = "import gputally, os, sys
with gputally.region('load'):
    pass
with gputally.region('epoch'):
    if os.fork() == 0:
        with gputally.region('decode'):
            print(os.getpid(), flush=True)
            sys.stdin.read()
        os._exit(0)
    with gputally.region('load'):
        os.wait()";
    let daemon = Daemon::start();
    let mut command = daemon.injected(tools("venv/bin/python"));
    command
        .args(["-c", SCRIPT])
        .env("PYTHONPATH", repo("shim/python"))
        .envs([("RANK", "3"), ("WORLD_SIZE", "4")]);
    let mut rank = Running::start(&mut command);
    let worker =
        daemon.process_when(rank.read_line().parse().unwrap(), |it| it["openRegions"] == json!(["decode"]));
    let parent = daemon.process_when(rank.pid(), |it| it["openRegions"] == json!(["epoch", "load"]));
    assert_eq!((&parent["rank"], &worker["rank"]), (&json!(3), &Value::Null));
    assert_eq!(worker["workerOfRank"], 3);
    let text = finish(daemon.client().args(["ps", parent["jobId"].as_str().unwrap()])).succeeded().stdout;
    assert!(text.contains("epoch > load"), "{text}");
}
