//! The scheduler's client under `examples/`.

use std::path::Path;
use std::process::Command;

use libtest_mimic::Trial;
use rustix::process::Signal;

use crate::devices::fake_nvml::{FakeNvml, NVML, uuid};
use crate::support::{Daemon, Need, Running, Value, case, finish, items, repo, scratch, tools, wait_for};

const JOB: &str = "mine:17";

pub fn cases() -> Vec<Trial> {
    vec![case!(it_runs_a_job_and_misses_no_verdict, NVML, Need::Tool("venv/bin/protoc-gen-mypy"))]
}

fn client(stubs: &Path, daemon: &Daemon, words: &str) -> Command {
    let mut command = Command::new(tools("venv/bin/python"));
    command.arg(repo("examples/scheduler/client.py")).env("PYTHONPATH", stubs);
    command.arg("--socket").arg(daemon.dir().join("api.sock")).args(words.split(' '));
    command
}

/// The sequence numbers of the job's verdicts, once the latest is of this kind.
fn verdicts_up_to(daemon: &Daemon, kind: &str) -> Vec<String> {
    wait_for(kind, || {
        let answer = daemon.query(&["events", "--job", JOB]);
        let events: Vec<_> = items(&answer["events"]).iter().filter(|it| it["verdict"].is_string()).collect();
        let numbers = events.iter().map(|event| event["sequence"].as_str().unwrap().to_owned());
        (events.last()?["verdict"] == format!("VERDICT_KIND_{kind}")).then(|| numbers.collect())
    })
}

fn it_runs_a_job_and_misses_no_verdict() {
    let (stubs, fake) = (scratch(), FakeNvml::with_cards(2));
    let path = format!("{}:/usr/bin:/bin", tools("venv/bin").display());
    finish(Command::new(repo("examples/scheduler/stubs.sh")).arg(stubs.path()).env("PATH", path)).succeeded();
    fake.set("0.handle error 15\n1.utilization 0");
    let mut daemon = Daemon::configured_with("verdicts = { window = 1, idle_after = 1 }", |command| {
        fake.script(command).arg("--nvml-library").arg(FakeNvml::library());
    });
    wait_for("a free card", || finish(daemon.client().arg("pick")).status.success().then_some(()));

    let process = Running::start(&mut Command::new("cat"));
    let start =
        |job| format!("start {job} --uid {} --pid {}", rustix::process::geteuid().as_raw(), process.pid());
    let picked = finish(&mut client(stubs.path(), &daemon, &start(JOB))).succeeded();
    assert_eq!(picked.stdout, format!("CUDA_VISIBLE_DEVICES={}\n", uuid(1)));
    let refused = finish(&mut client(stubs.path(), &daemon, &start("mine:18")));
    assert!(!refused.status.success() && refused.stderr.contains("FAILED_PRECONDITION"), "{refused:?}");

    let cursor = stubs.path().join("cursor");
    let mut watch = client(stubs.path(), &daemon, &format!("watch --cursor {}", cursor.display()));
    let mut printed = Vec::new();
    let mut follow = |watcher: &mut Running, expected: Vec<String>| {
        while printed.len() < expected.len() {
            let line: Value = serde_json::from_str(&watcher.read_line()).unwrap();
            printed.extend((line["job"] == JOB).then(|| line["sequence"].to_string()));
        }
        assert_eq!(printed, expected);
        let last: u64 = expected.last().unwrap().parse().unwrap();
        wait_for("the cursor", || {
            std::fs::read_to_string(&cursor).ok()?.parse().ok().filter(|&at: &u64| at >= last)
        });
    };
    let mut watcher = Running::start(&mut watch);
    follow(&mut watcher, verdicts_up_to(&daemon, "IDLE"));

    // The client is down while the verdict changes, and then the daemon is.
    drop(watcher);
    fake.set(&format!("1.utilization 90\n1.compute {}:4096", process.pid()));
    let missed = verdicts_up_to(&daemon, "ACTIVE");
    let mut watcher = Running::start(&mut watch);
    follow(&mut watcher, missed);
    daemon.stop(Signal::TERM);
    fake.set("1.utilization 0");
    daemon.restart();
    follow(&mut watcher, verdicts_up_to(&daemon, "IDLE"));

    let ended = finish(&mut client(stubs.path(), &daemon, &format!("end {JOB}"))).succeeded();
    let report: Value = serde_json::from_str(&ended.stdout).unwrap();
    assert_eq!(report["state"], "JOB_STATE_ENDED");
    assert_eq!(report["devices"][0]["deviceId"], uuid(1));
}
