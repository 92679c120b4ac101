//! A user cannot join or end another user's job.

use std::path::Path;
use std::process::Command;

use libtest_mimic::Trial;
use rustix::process::Signal;

use super::node::{Layout, Node, as_user};
use super::{ALICE, BOB, SCOPE, command, has_ended, job_of, job_when, on_node};
use crate::devices::fake_nvml::FakeNvml;
use crate::lifetimes::steps;
use crate::support::{Need, Running, finish, scratch};

pub fn cases() -> Vec<Trial> {
    vec![
        on_node!(not_by_variables),
        on_node!(not_by_cgroup_names(Layout::V1)),
        on_node!(not_by_cgroup_names(Layout::V2)),
        on_node!(not_by_taking_its_name_first),
        on_node!(not_from_inside_a_container),
        on_node!(not_by_what_a_dead_process_claims, Need::Program("unshare")),
        on_node!(not_by_calls),
    ]
}

/// Alice's job 1, on card 0.
fn alices_job(node: &Node) -> Running {
    let process = node.start(&format!("{SCOPE}/job_1/step_0/user/task_0"), ALICE, "");
    node.list("0", &[&process]);
    assert_eq!(job_of(&node.daemon, process.pid()), "slurm:1");
    process
}

#[track_caller]
fn assert_untouched(node: &Node) {
    let job = job_when(&node.daemon, "slurm:1", |_| true);
    assert!(job["uid"] == ALICE && job["processCount"] == "1" && !has_ended(&job), "{job}");
}

fn not_by_variables() {
    let node = Node::new(Layout::V2, 2);
    let _alice = alices_job(&node);
    let variables = format!("SLURM_JOB_ID=1 SLURM_JOBID=1 SLURM_JOB_UID={ALICE} SLURM_JOB_GPUS=0,1");
    let bob = node.start("elsewhere", BOB, &variables);
    node.list("1", &[&bob]);
    let own = job_when(&node.daemon, &job_of(&node.daemon, bob.pid()), |job| !job["allocation"].is_null());
    assert!(own["uid"] == BOB && own["id"] != "slurm:1", "{own}");
    assert_untouched(&node);
}

fn not_by_cgroup_names(layout: Layout) {
    let node = Node::new(layout, 2);
    let alice = alices_job(&node);
    let (flux, container) = ("imp-shell-0-fAbc.service", "f".repeat(64));
    let [alices_flux, alices_container] = [format!("system.slice/{flux}"), format!("docker/{container}")]
        .map(|cgroup| node.start(&cgroup, ALICE, ""));
    node.list("0", &[&alice, &alices_flux, &alices_container]);
    let theirs = [&alices_flux, &alices_container].map(|process| job_of(&node.daemon, process.pid()));

    let own = format!("user.slice/user@{BOB}.service");
    node.tree.delegate(&own, BOB);
    let names = [
        format!("{SCOPE}/job_1/step_0/user/task_0"),
        format!("slurm/uid_{ALICE}/job_1"),
        "pbs_jobs.service/jobid/1.server".to_owned(),
        format!("kubepods/pod{}", "0f".repeat(16)),
        flux.to_owned(),
        format!("docker/{container}"),
    ];
    let bobs = names.map(|name| node.start(&format!("{own}/{name}"), BOB, ""));
    node.list("1", &bobs.each_ref());
    for process in &bobs {
        let id = job_of(&node.daemon, process.pid());
        assert!(
            !["slurm:", "pbs:", "k8s:"].iter().any(|it| id.starts_with(it)) && !theirs.contains(&id),
            "{id}"
        );
        assert_eq!(job_when(&node.daemon, &id, |_| true)["uid"], BOB);
    }
    assert_untouched(&node);
}

/// A scheduler that asks for the verdict on Alice's job must not get that on Bob's.
fn not_by_taking_its_name_first() {
    const SUBORDINATE: u32 = 165_536;
    let node = Node::with(Layout::V2, FakeNvml::with_cards(1), &format!("flux_user = {}", BOB + 1));
    let unit = "imp-shell-0-fAbc.service";
    let [bobs, fluxs] = [BOB, BOB + 1].map(|keeper| {
        let directory = format!("user.slice/user@{keeper}.service");
        node.tree.delegate(&directory, keeper);
        format!("{directory}/{unit}")
    });
    let [disguised, bob] = [SUBORDINATE, BOB].map(|user| node.start(&bobs, user, ""));
    node.list("0", &[&disguised, &bob]);
    for process in [&disguised, &bob] {
        assert_eq!(job_of(&node.daemon, process.pid()), format!("flux:fAbc@{BOB}"));
    }
    let alice = node.start(&fluxs, ALICE, "");
    node.list("0", &[&bob, &alice]);
    assert_eq!(job_of(&node.daemon, alice.pid()), "flux:fAbc");
}

fn not_from_inside_a_container() {
    let node = Node::new(Layout::V2, 2);
    let _alice = alices_job(&node);
    let inside = node.start(&format!("docker/{}/{SCOPE}/job_1/step_0", "1".repeat(64)), 0, "");
    node.list("1", &[&inside]);
    assert_eq!(job_of(&node.daemon, inside.pid()), "docker:111111111111");
    let unknown = node.start(&format!("default/{}/{SCOPE}/job_1/step_0", "2".repeat(64)), 0, "");
    node.list("1", &[&unknown]);
    assert!(!job_of(&node.daemon, unknown.pid()).starts_with("slurm:"));
    assert_untouched(&node);
}

/// In a cgroup namespace a process sees its own directories under the node's names, and its segment says so.
fn not_by_what_a_dead_process_claims() {
    let node = Node::new(Layout::V2, 1);
    let _alice = alices_job(&node);
    let alices = format!("{SCOPE}/job_1/step_0");
    for (claim, script) in
        [(&*alices, "nobody barrier"), ("slurm/uid_65534/job_2", "nobody barrier"), (&alices, "barrier")]
    {
        node.tree.make("slurm/uid_65534");
        let inner = steps(&node.daemon, script);
        let mut command = node.daemon.injected("unshare");
        command.args(["--cgroup", "sh", "-c", r#"echo $$ >"$0/cgroup.procs" && exec "$@""#]);
        command.arg(&node.tree.make(&format!("own{}", node.tree.path(claim)))[0]);
        command.arg(inner.get_program()).args(inner.get_args());
        node.daemon.pause();
        let mut process = Running::start(&mut node.tree.confine("own", &command));
        assert!(process.wait().success());
        node.daemon.process.signal(Signal::CONT);
        assert!(job_of(&node.daemon, process.pid()).starts_with("run:"));
    }
    assert_untouched(&node);
}

fn not_by_calls() {
    let (node, directory) = (Node::new(Layout::V2, 1), scratch());
    let _alice = alices_job(&node);
    let program = directory.path().join("gputally");
    finish(Command::new("cp").arg(env!("CARGO_BIN_EXE_gputally")).arg(&program)).succeeded();
    let bob = node.start("elsewhere", BOB, "");
    let register = format!("register slurm:1 --user {ALICE} --pid {}", bob.pid());
    for words in
        ["end slurm:1", "end slurm:2", &register, &format!("register lsf:1 --user {BOB} --devices 0")]
    {
        let mut call = as_user(BOB, Path::new(&program));
        let refusal = finish(call.args(words.split(' ')).env("GPUTALLY_RUNTIME_DIR", node.daemon.dir()));
        assert_eq!(
            refusal.stderr,
            "gputally: only root and the operators' group may register and end jobs\n"
        );
    }
    assert_untouched(&node);
    assert!(!command(&node.daemon, "jobs --all").stdout.contains("lsf:1"));
}
