//! `gputally register` and `gputally end`.

use std::path::Path;

use libtest_mimic::Trial;
use rustix::process::Signal;
use serde_json::json;

use super::membership::assert_outlives;
use super::node::{Layout, Node, as_user, started};
use super::{ALICE, BOB, SCOPE, command, devices, has_ended, job_of, job_when, on_node};
use crate::devices::fake_nvml::{FakeNvml, NVML, uuid};
use crate::support::{Daemon, Running, Value, case, scratch, wait_for};

pub fn cases() -> Vec<Trial> {
    vec![
        on_node!(a_registered_process_brings_its_descendants_and_its_end_ends_the_job),
        on_node!(a_registered_cgroup_waits_for_its_processes),
        on_node!(a_registration_merges_with_the_cgroups_job),
        on_node!(an_alias_joins_a_sluid_to_its_number),
        on_node!(a_process_on_a_device_outlives_a_job_that_is_ended),
        on_node!(
            a_later_process_with_the_registered_pid_brings_nothing,
            crate::support::Need::Program("unshare")
        ),
        case!(a_job_without_a_command_is_named_by_its_process),
        case!(a_bad_registration_is_refused_with_its_cause, NVML),
        case!(a_registration_survives_a_crash_and_its_id_can_come_again, NVML),
    ]
}

fn answer(daemon: &Daemon, words: &str) -> Value {
    serde_json::from_str(&command(daemon, &format!("{words} --json")).succeeded().stdout).unwrap()
}

fn a_registered_process_brings_its_descendants_and_its_end_ends_the_job() {
    let node = Node::new(Layout::V2, 2);
    let mut shell = as_user(ALICE, Path::new("sh"));
    shell.args(["-c", r#"read -r _; echo; read -r _; sh -c 'echo $$; exec cat'; true"#]);
    let mut root = started(&mut node.tree.confine("shepherd", &shell));
    let words = format!(
        "register lsf:12[3] --user {ALICE} --pid {} --devices 1 --nodes 2 --command train",
        root.pid()
    );
    let job = answer(&node.daemon, &words);
    assert_eq!(
        json!([job["id"], job["uid"], job["totalNodes"], job["command"]]),
        json!(["lsf:12[3]", ALICE, 2, "train"])
    );
    assert_eq!(devices(&job, "allocated"), [uuid(1)]);
    assert_eq!(job["allocation"]["evidence"], "ALLOCATION_EVIDENCE_REGISTRATION");

    root.send_line("");
    let child = root.read_line().parse().unwrap();
    let stranger = node.start("shepherd", ALICE, "");
    node.nvml.set(&format!("1.compute {child}:1 {}:1", stranger.pid()));
    assert_eq!(job_of(&node.daemon, child), "lsf:12[3]");
    assert_ne!(job_of(&node.daemon, stranger.pid()), "lsf:12[3]");
    root.wait();
    job_when(&node.daemon, "lsf:12[3]", has_ended);
}

fn a_registered_cgroup_waits_for_its_processes() {
    let node = Node::new(Layout::V1, 1);
    node.tree.make("grid/77");
    answer(
        &node.daemon,
        &format!("register sge:77 --user {ALICE} --cgroup {} --devices=", node.tree.path("grid/77")),
    );
    let job = job_when(&node.daemon, "sge:77", |job| {
        job["elapsedSeconds"].as_f64() > Some(2.0) && !job["resources"]["cpuSeconds"].is_null()
            || has_ended(job)
    });
    assert!(!has_ended(&job) && !job["allocation"].is_null(), "{job}");

    let [mut inside, beside] = ["grid/77/task", "grid/777"].map(|cgroup| node.start(cgroup, ALICE, ""));
    node.list("0", &[&inside, &beside]);
    assert_eq!(job_of(&node.daemon, inside.pid()), "sge:77");
    assert_ne!(job_of(&node.daemon, beside.pid()), "sge:77");
    inside.wait();
    let job = job_when(&node.daemon, "sge:77", has_ended);
    assert_eq!((devices(&job, "used"), devices(&job, "allocated")), (vec![uuid(0)], Vec::new()));
}

fn a_registration_merges_with_the_cgroups_job() {
    let node = Node::with(Layout::Hybrid, FakeNvml::with_cards(4), "slurm_gpu_order = \"minor\"");
    let register =
        |job| answer(&node.daemon, &format!("register slurm:{job} --user {ALICE} --devices 0 --nodes 2"));
    register(1);
    let mut tasks = [1, 2].map(|job| node.start(&format!("{SCOPE}/job_{job}/step_0/user/task_0"), ALICE, ""));
    node.list("2", &tasks.each_ref());
    assert_eq!(tasks.each_ref().map(|task| job_of(&node.daemon, task.pid())), ["slurm:1", "slurm:2"]);
    register(2);
    for id in ["slurm:1", "slurm:2"] {
        let job = answer(&node.daemon, &format!("register {id} --user {ALICE} --command again"));
        assert_eq!(json!([job["id"], job["processCount"], job["totalNodes"]]), json!([id, "1", 2]));
        assert_eq!((devices(&job, "allocated"), devices(&job, "used")), (vec![uuid(2)], vec![uuid(2)]));
    }
    let refusal = command(&node.daemon, &format!("register slurm:1 --user {BOB}"));
    assert!(refusal.stderr.contains(&format!("is running as user {ALICE}")), "{refusal:?}");

    // No `end` comes for it, as when an Epilog fails.
    tasks[0].wait();
    job_when(&node.daemon, "slurm:1", has_ended);
    assert!(has_ended(&answer(&node.daemon, "end slurm:1")));
}

fn an_alias_joins_a_sluid_to_its_number() {
    let node = Node::new(Layout::V2, 1);
    answer(&node.daemon, &format!("register slurm:9 --alias slurm:sEKNKTV3WPV500 --user {ALICE}"));
    let task = node.start(&format!("{SCOPE}/sEKNKTV3WPV500/step_0/user/task_0"), ALICE, "");
    node.list("0", &[&task]);
    assert_eq!(job_of(&node.daemon, task.pid()), "slurm:9");
    assert_eq!(answer(&node.daemon, "end slurm:sEKNKTV3WPV500")["id"], "slurm:9");
}

fn a_process_on_a_device_outlives_a_job_that_is_ended() {
    let node = Node::new(Layout::V2, 1);
    let cgroup = format!("{SCOPE}/job_1/step_0/user/task_0");
    let [stays, mut goes] = [(); 2].map(|()| node.start(&cgroup, ALICE, "SLURM_JOB_GPUS=0"));
    node.list("0", &[&stays]);
    job_of(&node.daemon, stays.pid());
    node.list("0", &[&stays, &goes]);
    job_of(&node.daemon, goes.pid());
    goes.wait();
    assert!(has_ended(&answer(&node.daemon, "end slurm:1")));
    assert_outlives(&node.daemon, "slurm:1", stays.pid());
    let running = command(&node.daemon, "jobs").succeeded().stdout;
    assert!(!running.contains("slurm:1"), "{running}");
}

/// In a PID namespace of its own, with the daemon, the script can choose the next PID.
fn a_later_process_with_the_registered_pid_brings_nothing() {
    let (nvml, directory) = (FakeNvml::with_cards(1), scratch());
    let script = r#"export GPUTALLY_RUNTIME_DIR=$PWD; echo 'jobs.end_grace = "1h"' >config
        "$0" daemon --config config --nvml-library "$1" 2>log &
        until "$0" gpus >/dev/null 2>&1; do sleep 0.05; done
        sleep 1000 & first=$!
        "$0" register lsf:1 --user 0 --pid $first || exit
        kill $first; wait $first 2>/dev/null; sleep 0.05
        until [ "${second:-}" = $first ]; do
            echo $((first - 1)) >/proc/sys/kernel/ns_last_pid; setsid sleep 1000 & second=$!
        done
        echo "0.compute $second:1" >>"$FAKE_NVML"
        until "$0" ps --json | grep jobId; do sleep 0.05; done"#;
    let mut command = std::process::Command::new("unshare");
    command.args(["--pid", "--fork", "--mount-proc", "--kill-child", "sh", "-c", script]);
    command.arg(env!("CARGO_BIN_EXE_gputally")).arg(FakeNvml::library()).current_dir(directory.path());
    let line = Running::start(nvml.script(&mut command)).read_line();
    assert!(line.contains("jobId") && !line.contains("lsf:1"), "{line}");
}

fn a_bad_registration_is_refused_with_its_cause() {
    let nvml = FakeNvml::with_cards(2);
    let daemon = nvml.daemon();
    let long = format!("lsf:{}", "1".repeat(200));
    for (words, cause) in [
        ("1234", "such as lsf:1234"),
        ("lsf:", "such as lsf:1234"),
        ("lsf:1@0", "such as lsf:1234"),
        ("lsf:\u{1b}[2J", "such as lsf:1234"),
        (&long, "at most 128"),
        ("session:1", "the daemon itself gives out"),
        ("lsf:1 --alias run:1", "the daemon itself gives out"),
        ("lsf:1 --nodes 0", "at least one node"),
        ("lsf:1 --pid 1", "every process descends"),
        ("lsf:1 --pid 4000000000", "no process 4000000000"),
        ("lsf:1 --cgroup /", "no job's cgroup"),
        ("lsf:1 --cgroup /..", "no job's cgroup"),
        ("lsf:1 --cgroup /gputally-test-none", "no job's cgroup"),
        ("lsf:1 --devices 2", "\"2\" names no device"),
        ("lsf:1 --devices 0,GPU-ffff", "\"GPU-ffff\" names no device"),
        ("lsf:1 --devices GPU-5e1f", "names more than one device"),
    ] {
        let refusal = command(&daemon, &format!("register --user 7 {words}"));
        assert!(!refusal.status.success() && refusal.stderr.contains(cause), "{words}: {refusal:?}");
        assert!(!refusal.stderr.contains('\u{1b}'));
    }
    assert!(command(&daemon, "register lsf:1 --user no-such-user").stderr.contains("no such user"));
    assert!(command(&daemon, "end lsf:1").stderr.contains("no job \"lsf:1\""));
    let job =
        answer(&daemon, &format!("register lsf:1 --user root --devices {},0000:1b:00.0", &uuid(0)[..12]));
    assert_eq!(devices(&job, "allocated"), [uuid(0), uuid(1)]);
}

fn a_registration_survives_a_crash_and_its_id_can_come_again() {
    let (nvml, state) = (FakeNvml::with_cards(2), scratch());
    let mut daemon = nvml.daemon_with(|command| _ = command.arg("--state-dir").arg(state.path()));
    answer(&daemon, &format!("register lsf:1 --user {ALICE}"));
    // A checkpoint is written a moment after the answer, so a crash can come too soon for it.
    wait_for("a checkpoint with the devices", || {
        answer(&daemon, &format!("register lsf:1 --user {ALICE} --devices 1 --nodes 3"));
        std::thread::sleep(std::time::Duration::from_millis(1500));
        daemon.stop(Signal::KILL);
        daemon.restart();
        serde_json::from_str::<Value>(&command(&daemon, "report lsf:1 --json").stdout)
            .ok()
            .filter(|job| job["totalNodes"] == 3)
    });
    let job = job_when(&daemon, "lsf:1", |_| true);
    assert!(!has_ended(&job) && devices(&job, "allocated") == [uuid(1)], "{job}");
    assert!(command(&daemon, "pick -n 2").stderr.contains("1 held by a job"));

    answer(&daemon, "end lsf:1");
    let again = answer(&daemon, &format!("register lsf:1 --user {BOB}"));
    assert_eq!(json!([again["id"], again["uid"], again["devices"]]), json!(["lsf:1", BOB, []]));
    wait_for("the first run", || command(&daemon, "jobs --all").stdout.contains("lsf:1~").then_some(()));
}

fn a_job_without_a_command_is_named_by_its_process() {
    let (daemon, user) = (Daemon::start(), rustix::process::geteuid().as_raw());
    let process = started(&mut std::process::Command::new("cat"));
    let words = format!("register lsf:1 --user {user} --pid {}", process.pid());
    assert_eq!(answer(&daemon, &words)["command"], "cat");
    assert_eq!(answer(&daemon, &format!("{words} --command train"))["command"], "train");
    assert_eq!(answer(&daemon, &words)["command"], "train");
}
