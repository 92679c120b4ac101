//! What the tests of the CUDA and HIP adapters share. Both play scripts on a fake vendor library.

use std::process::Command;

use serde_json::json;

use crate::support::*;

/// The lines of a script, which may also end in semicolons. `@N` stands for N milliseconds.
pub fn lines(script: &str) -> impl Iterator<Item = String> {
    let word =
        |word: &str| word.strip_prefix('@').map_or(word.to_owned(), |millis| format!("{millis}000000"));
    let words = move |line: &str| line.split_whitespace().map(word).collect::<Vec<_>>().join(" ");
    script.split([';', '\n']).map(words).filter(|line| !line.is_empty())
}

/// The status and reason of one of a process's adapters.
#[track_caller]
pub fn runtime_status<'a>(process: &'a Value, kind: &str) -> (&'a str, &'a str) {
    let found =
        items(&process["runtimes"]).iter().find(|runtime| runtime["kind"] == format!("RUNTIME_KIND_{kind}"));
    let found = found.unwrap_or_else(|| panic!("no {kind} in {process:#}"));
    (
        found["status"].as_str().unwrap().trim_start_matches("RUNTIME_STATUS_"),
        found["reason"].as_str().unwrap(),
    )
}

/// The kinds of what a job's report says it did not see.
pub fn unseen(job: &Value) -> Vec<&str> {
    let kinds = items(&job["unseen"]).iter().map(|gap| gap["kind"].as_str().unwrap());
    kinds.map(|kind| kind.trim_start_matches("UNSEEN_KIND_")).collect()
}

/// The worked cases last 1 s. A real span is a little longer, so shares of it are compared as seconds.
#[track_caller]
pub fn assert_case(job: &Value, [parallel, balance, communication, orchestration]: [f64; 4]) {
    let (efficiency, elapsed) = (&job["efficiency"], number(&job["elapsedSeconds"]));
    assert_near("parallel", number(&efficiency["gpuParallel"]) * elapsed, parallel, 0.002);
    assert_near("balance", number(&efficiency["gpuLoadBalance"]), balance, 0.002);
    assert_near("communication", number(&efficiency["gpuCommunication"]), communication, 0.002);
    assert_near("orchestration", number(&efficiency["gpuOrchestration"]) * elapsed, orchestration, 0.002);
    assert_eq!(unseen(job), [""; 0]);
}

#[track_caller]
pub fn assert_numbers(actual: &Value, expected: Value) {
    for (name, value) in expected.as_object().unwrap() {
        assert!(!actual[name].is_null(), "no {name} in {actual:#}");
        assert_near(name, number(&actual[name]), number(value), 0.002);
    }
}

/// `command` runs a kernel for its first 4 s and says "ended". It reports the kernel after a line of
/// input, and exits at the end of its input.
pub fn assert_long_kernel_is_credited_late(command: &mut Command) {
    let daemon = Daemon::start();
    let mut process = Running::start(daemon.inject(command));
    assert_eq!(process.read_line(), "ended");
    let id = daemon.process_when(process.pid(), |_| true)["jobId"].as_str().unwrap().to_owned();
    let report = |window: &[&str]| daemon.query(&[&["report", &id], window].concat());

    let after = |seconds: f64| {
        wait_for("time to pass", || Some(report(&[])).filter(|job| number(&job["elapsedSeconds"]) > seconds))
    };
    let earlier = after(4.0);
    let in_flight = after(number(&earlier["elapsedSeconds"]) + 0.5);
    let idle = |job: &Value| number(&job["devices"][0]["idleSeconds"]);
    assert_near("idle time while the kernel runs", idle(&in_flight), idle(&earlier), 0.002);
    assert_eq!(unseen(&in_flight), ["UNKNOWN_DEVICE_TIME"]);

    process.send_line("");
    wait_for("the record", || (report(&[])["devices"][0]["kernels"] == "1").then_some(()));
    assert!(process.wait().success());
    daemon.process_when(process.pid(), |process| !process["endTime"].is_null());
    let whole = report(&[]);
    assert_numbers(&whole["devices"][0], json!({"kernelSeconds": 4.0, "unknownSeconds": 0.0}));
    // Each window that starts within the kernel loses as much of it as it is shorter.
    let outside = number(&whole["elapsedSeconds"]) - 4.0;
    let [longer, shorter] = [3.2, 0.8].map(|more| report(&["--window", &format!("{}", outside + more)]));
    let less = |pick: fn(&Value) -> &Value| number(pick(&longer)) - number(pick(&shorter));
    let (span, kernel) =
        (less(|job| &job["elapsedSeconds"]), less(|job| &job["devices"][0]["kernelSeconds"]));
    assert!(kernel > 0.5 && kernel <= span + 0.002 && kernel >= span - outside, "{longer:#} {shorter:#}");
}

/// `play` makes a command of a script, and `poll` names a call that asks whether work has ended.
pub fn assert_only_a_successful_poll_is_progress(play: fn(&str) -> Command, poll: &str) {
    let daemon = Daemon::start();
    let script = format!("init; @500 enter {poll}; exit {poll} 600; wait; enter {poll}; exit {poll} 0; wait");
    let mut process = Running::start(daemon.inject(&mut play(&script)));
    // How long before the end of its last call the thread last made progress.
    let lag_after = |pid, polls: &str| {
        let seen = daemon.process_when(pid, |process| {
            process["totals"]["gpuSync"]["calls"] == polls
                && process["threads"][0]["state"] == "THREAD_STATE_USEFUL"
        });
        let thread = &seen["threads"][0];
        thread["progressAgeSeconds"].as_f64().map(|age| age - number(&thread["stateSeconds"]))
    };
    assert!(lag_after(process.pid(), "1").is_none_or(|lag| lag > 0.4));
    process.send_line("");
    assert_near("the lag", lag_after(process.pid(), "2").unwrap(), 0.0, 0.001);
}

/// C assertions that each `const` in a file of the shim equals the expressions in the comment beside it.
/// A pair is for major versions 0 and 1 of rocprofiler-sdk.
pub fn declaration_checks(file: &str) -> String {
    let source = std::fs::read_to_string(repo(file)).unwrap();
    let mut checks = String::from("#include <assert.h>\n#include <stddef.h>\n");
    for line in source.lines().filter(|line| line.starts_with("pub const")) {
        let (value, expressions) = line.split_once(" = ").unwrap().1.split_once("; // ").expect(line);
        let value =
            value.replace('[', "(ROCPROFILER_VERSION_MAJOR == 0 ? ").replace(',', " :").replace(']', ")");
        for expression in expressions.replace("), ", ")\n").lines() {
            checks += &format!("static_assert(({expression}) == {value}, \"{expression}\");\n");
        }
    }
    checks
}

#[track_caller]
pub fn assert_compiles(compiler: &mut Command, source: &str) {
    let file = tempfile::Builder::new().suffix(".c").tempfile().unwrap();
    std::fs::write(&file, source).unwrap();
    finish(compiler.arg("-fsyntax-only").arg(file.path())).succeeded();
}
