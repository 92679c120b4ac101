//! What `run` reports, and where.

use std::fs;
use std::process::Command;

use libtest_mimic::Trial;
use serde_json::json;

use super::{assert_fails, run, shell};
use crate::support::{
    Daemon, Need, Value, case, compile, compile_serial, finish, gputally, items, measure, measure_with, repo,
    scratch,
};

pub fn cases() -> Vec<Trial> {
    vec![
        case!(without_a_runtime_there_are_no_figures),
        case!(a_static_binary_is_named),
        case!(a_set_uid_binary_is_named, Need::Root),
        case!(two_of_eight_ranks_are_said_to_be_that),
        case!(odd_names_stay_text),
        case!(the_nodes_daemon_and_an_outer_run_see_the_job_too),
        case!(a_bad_report_file_is_refused_before_the_command_starts),
        case!(the_report_file_is_untouched_until_the_command_has_ended),
        case!(a_report_that_cannot_be_written_loses_no_status),
        case!(a_report_to_standard_output_follows_the_commands),
        case!(a_bad_level_is_refused),
    ]
}

fn unseen(job: &Value) -> Vec<&str> {
    items(&job["unseen"]).iter().map(|gap| gap["kind"].as_str().unwrap()).collect()
}

fn rank() -> Command {
    let mut command = Command::new(compile_serial("workloads/steps.c"));
    command.args(["init", "barrier", "finalize"]);
    command
}

fn without_a_runtime_there_are_no_figures() {
    let (job, finished) = measure(&Command::new("true"));
    assert_eq!(unseen(&job), ["UNSEEN_KIND_NO_RUNTIME"]);
    assert_eq!([&job["host"], &job["efficiency"], &job["devices"]], [&Value::Null, &json!({}), &json!([])]);
    assert!(finished.stderr.contains("No process used a runtime"), "{}", finished.stderr);
}

fn a_static_binary_is_named() {
    for flag in ["-static", "-static-pie"] {
        let program =
            compile("workloads/steps.c", &[flag, repo("tests/workloads/stub_mpi.c").to_str().unwrap()]);
        let mut command = Command::new("steps");
        let (job, finished) = measure(command.arg("init").env("PATH", program.parent().unwrap()));
        assert_eq!(unseen(&job), ["UNSEEN_KIND_STATIC_BINARY"]);
        assert!(finished.stderr.contains("steps is a static binary"), "{}", finished.stderr);
    }
}

fn a_set_uid_binary_is_named() {
    let directory = scratch();
    let program = directory.path().join("true");
    finish(Command::new("install").args(["-o", "65534", "-m", "4755", "/bin/true"]).arg(&program))
        .succeeded();
    assert_eq!(unseen(&measure(&Command::new(program)).0), ["UNSEEN_KIND_SET_ID_BINARY"]);
}

fn two_of_eight_ranks_are_said_to_be_that() {
    let mut command = Command::new("sh");
    command.args(["-c", r#"for rank in 5 4; do PMI_SIZE=8 PMI_RANK=$rank "$0" init barrier finalize; done"#]);
    let (job, finished) = measure(command.arg(rank().get_program()));
    assert_eq!((&job["localRanks"], &job["totalRanks"]), (&json!(2), &json!(8)));
    assert_eq!(items(&job["processes"]).iter().map(|row| &row["rank"]).collect::<Vec<_>>(), [4, 5]);
    assert!(finished.stderr.contains("2 of 8 ranks"), "{}", finished.stderr);
}

fn odd_names_stay_text() {
    let directory = scratch();
    let script = r#"exec "$0" run --json job.json sh -c '"$0" rename init' "$1" "$(printf '\033]0;x\007\n\377\302\233\342\200\256')""#;
    let finished = finish(shell(script).arg(rank().get_program()).current_dir(&directory)).succeeded();
    let file = fs::read_to_string(directory.path().join("job.json")).unwrap();
    for text in [&finished.stderr, &file] {
        assert!(!text.contains(['\x1b', '\x07', '\u{9b}', '\u{202e}']), "{text:?}");
    }
    assert!(finished.stderr.contains(r"\u{1b}[2J"), "{}", finished.stderr);
    let job: Value = serde_json::from_str(&file).unwrap();
    assert!(job["command"].as_str().unwrap().contains("\x1b]0;x\x07\n\u{fffd}\u{9b}\u{202e}"), "{job}");
}

fn the_nodes_daemon_and_an_outer_run_see_the_job_too() {
    let daemon = Daemon::start();
    let mut inner = Command::new(gputally().get_program());
    inner.arg("run").arg(rank().get_program()).args(rank().get_args());
    let (job, finished) = measure_with(daemon.client(), &inner);
    assert_eq!(job["host"]["mpiCalls"], "1");
    assert_eq!(finished.succeeded().stderr.matches("MPI parallel").count(), 2);
    let pid = job["processes"][0]["pid"].as_u64().unwrap().try_into().unwrap();
    daemon.process_when(pid, |listed| listed["host"]["mpiCalls"] == "1");
}

fn a_bad_report_file_is_refused_before_the_command_starts() {
    for (path, cause) in [("/nonexistent/job.json", "No such file"), ("/", "Is a directory")] {
        assert_fails(&finish(&mut run(&["--json", path, "echo", "ran"])), 125, &[path, cause]);
    }
}

fn the_report_file_is_untouched_until_the_command_has_ended() {
    let directory = scratch();
    let attempt = |arguments: &[&str]| finish(run(&["--json"]).args(arguments).current_dir(&directory));
    let old = "an earlier, longer report\n".repeat(1000);
    fs::write(directory.path().join("old"), &old).unwrap();
    for file in ["old", "new"] {
        assert_eq!(attempt(&[file, "no-such-program"]).status.code(), Some(127));
    }
    assert!(!directory.path().join("new").exists());
    assert_eq!(attempt(&["old", "cat", "old"]).succeeded().stdout, old);
    let job: Value = serde_json::from_slice(&fs::read(directory.path().join("old")).unwrap()).unwrap();
    assert_eq!(job["command"], "cat old");
}

fn a_report_that_cannot_be_written_loses_no_status() {
    let finished = finish(&mut run(&["--json", "/dev/full", "sh", "-c", "exit 9"]));
    assert_fails(&finished, 9, &["gputally: job run:", "cannot write the report to /dev/full"]);
}

fn a_report_to_standard_output_follows_the_commands() {
    let script = r#""$0" run --json /dev/stdout echo first >out && cat out"#;
    let text = finish(shell(script).current_dir(scratch().path())).succeeded().stdout;
    let job: Value = serde_json::from_str(text.strip_prefix("first\n").unwrap()).unwrap();
    assert_eq!(job["state"], "JOB_STATE_ENDED");
}

fn a_bad_level_is_refused() {
    let words = ["GPUTALLY_LEVEL", "\"ful\"", "off, states or full"];
    assert_fails(&finish(run(&["echo", "ran"]).env("GPUTALLY_LEVEL", "ful")), 125, &words);
    assert_fails(&finish(gputally().arg("env").env("GPUTALLY_LEVEL", "ful")), 1, &words);
    assert_eq!(unseen(&measure(rank().env("GPUTALLY_LEVEL", "off")).0), ["UNSEEN_KIND_LEVEL"]);
}
