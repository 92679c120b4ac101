//! `report --merge` refuses files that are not parts of one job, and takes those that are.

use std::process::Command;

use libtest_mimic::Trial;
use serde_json::json;

use crate::support::*;

pub fn cases() -> Vec<Trial> {
    vec![
        case!(two_runs_of_a_program_are_refused),
        case!(a_run_for_each_rank_merges, Mpi::Open.need()),
        case!(each_mismatch_is_named),
        case!(what_differs_within_one_job_merges),
    ]
}

fn merge(dir: &tempfile::TempDir) -> Finished {
    finish(gputally().args(["report", "--json", "--merge"]).arg(dir.path()))
}

fn saved(jobs: &[Value]) -> tempfile::TempDir {
    let dir = scratch();
    for (number, job) in (1..).zip(jobs) {
        std::fs::write(dir.path().join(format!("n{number}.json")), job.to_string()).unwrap();
    }
    dir
}

#[track_caller]
fn assert_refused(jobs: &[Value], cause: &str) {
    let refused = merge(&saved(jobs));
    assert_eq!((refused.status.code(), &*refused.stdout), (Some(1), ""), "{cause}");
    assert!(["n1.json", "n2.json", cause].iter().all(|words| refused.stderr.contains(words)), "{refused:?}");
}

fn program() -> std::path::PathBuf {
    Mpi::Open.compile("workloads/region_ranks.c", &[&format!("-I{}", repo("shim/include").display())])
}

fn two_runs_of_a_program_are_refused() {
    let run = |(rank, size): (&str, &str)| {
        let mut command = Command::new(compile_serial("workloads/steps.c"));
        command.args(["init", "barrier", "finalize"]);
        measure(command.env("OMPI_COMM_WORLD_RANK", rank).env("OMPI_COMM_WORLD_SIZE", size)).0
    };
    assert_refused(&[("0", "2"), ("1", "2")].map(run), "different runs");
}

fn a_run_for_each_rank_merges() {
    let dir = scratch();
    let mut launch = Mpi::Open.launch(2, "sh");
    launch.args(["-c", r#"exec "$0" run --json "$1/$OMPI_COMM_WORLD_RANK.json" -- "$2""#]);
    launch.arg(gputally().get_program()).arg(dir.path()).arg(program());
    launch.envs(gputally().get_envs().filter_map(|(name, value)| Some((name, value?))));
    finish(&mut launch).succeeded();
    let job: Value = serde_json::from_str(&merge(&dir).succeeded().stdout).unwrap();
    assert_eq!(json!([job["localRanks"], job["totalRanks"], job["unseen"]]), json!([2, 2, []]));
}

/// The report of node `number` of a job with a rank on each, from 10:00 to 10:05, with these fields changed.
fn part(id: &str, number: u32, changes: &Value) -> Value {
    let mut job = json!({
        "id": if id == "run" { format!("run:{number}") } else { id.to_owned() },
        "hostname": format!("host{number}"), "uid": 1000, "command": "solver -n 100", "state": "JOB_STATE_ENDED",
        "startTime": at("10:00:00"), "endTime": at("10:05:00"), "host": {}, "localRanks": 1, "totalRanks": 3,
        "processes": [rank(number - 1, "solver")],
    });
    job.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    job
}

fn at(time: &str) -> String {
    format!("2030-01-01T{time}Z")
}

fn from_to(start: &str, end: &str) -> Value {
    json!({"startTime": at(start), "endTime": at(end)})
}

fn rank(number: u32, command: &str) -> Value {
    json!({"pid": 70 + number, "rank": number, "command": command, "startTime": at("10:00:00"), "host": {}})
}

fn each_mismatch_is_named() {
    let (same, no_ranks) = (json!({}), json!({"localRanks": 0, "totalRanks": null, "processes": []}));
    let again_on_host1 = json!({"hostname": "host1", "startTime": at("10:05:01"), "endTime": null});
    for (id, first, second, cause) in [
        ("run", &same, json!({"command": "other -n 100"}), "`solver -n 100` and n2.json ran `other -n 100`"),
        ("run", &no_ranks, json!({"command": "solver -n 200"}), "ran `solver -n 200`"),
        ("run", &same, json!({"totalRanks": 4}), "ranks is 3 in n1.json and 4"),
        ("run", &same, json!({"processes": [rank(0, "solver")]}), "both have rank 0"),
        ("run", &json!({"localRanks": 3, "processes": []}), json!({}), "has all of its job's ranks"),
        ("run", &same, from_to("10:05:10", "10:09:00"), "different runs, or their nodes' clocks disagree"),
        ("run", &same, json!({"id": "slurm:7"}), "has job slurm:7"),
        ("session:3", &same, json!({"command": "vim"}), "ran `vim`"),
        ("slurm:7", &same, from_to("10:07:00", "10:09:00"), "different runs"),
        ("slurm:7", &same, again_on_host1, "different runs;"),
        ("slurm:7", &same, json!({"uid": 1001}), "user 1001"),
        ("slurm:7", &json!({"totalNodes": 1}), json!({"totalNodes": 1}), "2 hosts, and the job has only 1"),
        ("slurm:sA", &json!({"alias": "slurm:7"}), json!({"id": "slurm:sB", "alias": "slurm:7"}), "slurm:sB"),
        ("slurm:7", &same, json!({"windowSeconds": 60}), "the whole job and n2.json covers its last 60 s"),
        ("slurm:7", &json!({"windowSeconds": 30}), json!({"windowSeconds": 60}), "its last 30 s"),
    ] {
        assert_refused(&[part(id, 1, first), part(id, 2, &second)], cause);
    }
    for processes in [&same, &no_ranks] {
        let mut jobs = [(); 2].map(|()| part("slurm:7", 1, processes));
        jobs[0]["endTime"] = Value::Null;
        assert_refused(&jobs, "both report the same processes on host1");
    }
}

fn what_differs_within_one_job_merges() {
    let ranks = |jobs: &[Value]| {
        serde_json::from_str::<Value>(&merge(&saved(jobs)).succeeded().stdout).unwrap()["localRanks"].clone()
    };
    let (same, window) = (json!({}), json!({"windowSeconds": 60}));
    let node_rank = |number: u8| json!({"command": format!("torchrun --node-rank {number} --master-addr {} train.py", ["localhost", "head"][usize::from(number)])});
    let launcher = json!({"localRanks": 2, "processes": [rank(0, "torchrun"), rank(1, "solver")]});
    let other_step = json!({"command": "other", "totalRanks": 1, "processes": [rank(0, "solver")]});
    for (id, first, second, expected) in [
        ("run", &same, json!({}), 2),
        ("run", &node_rank(0), node_rank(1), 2),
        ("run", &same, launcher, 2),
        ("run", &same, from_to("10:05:01", "10:09:00"), 2),
        ("slurm:7", &window, window.clone(), 2),
        ("slurm:7", &same, other_step, 1),
        ("slurm:7", &same, json!({"uid": 0}), 2),
        ("slurm:7", &same, json!({"id": "slurm:sA", "alias": "slurm:7"}), 2),
        ("slurm:7", &same, from_to("10:05:30", "10:09:00"), 2),
    ] {
        assert_eq!(ranks(&[part(id, 1, first), part(id, 2, &second)]), expected, "{second}");
    }
    let differing = merge(&saved(&[part("run", 1, &node_rank(0)), part("run", 2, &node_rank(1))])).stdout;
    assert!(differing.contains("DIFFERENT_COMMANDS"), "{differing}");
    let steps = [("10:00:00", "10:01:00"), ("10:50:00", "11:00:00"), ("10:00:00", "11:00:00")];
    let in_turn: Vec<_> =
        (1..).zip(steps).map(|(n, (from, to))| part("slurm:7", n, &from_to(from, to))).collect();
    assert_eq!(ranks(&in_turn), 3);
    assert_eq!(ranks(&[part("run", 1, &same), part("run", 1, &same)]), 1, "a copy counts once");
}
