//! Which job a cgroup makes, what it takes of the host, and when it ends.

use std::path::Path;
use std::process::Command;

use libtest_mimic::Trial;
use rustix::process::Signal;
use serde_json::json;

use super::node::{Layout, Node, as_user, started};
use super::{ALICE, BOB, SCOPE, command, devices, has_ended, job_of, job_when, on_node};
use crate::devices::fake_nvml::uuid;
use crate::lifetimes::{reach, steps};
use crate::support::{
    Daemon, Mpi, Need, Running, Value, case, finish, items, measure, number, scratch, wait_for,
};
use crate::verdicts::{diagnosis_kind, launch};

pub fn cases() -> Vec<Trial> {
    vec![
        on_node!(every_schedulers_cgroup_names_its_job(Layout::V1)),
        on_node!(every_schedulers_cgroup_names_its_job(Layout::V2)),
        on_node!(every_schedulers_cgroup_names_its_job(Layout::Hybrid)),
        on_node!(a_sluid_names_a_job_and_slurmstepd_gives_its_number),
        on_node!(a_rank_comes_from_the_innermost_launcher),
        on_node!(a_container_with_its_own_namespaces_is_placed, Need::Program("unshare")),
        on_node!(a_process_that_is_gone_stays_in_its_job),
        on_node!(a_job_has_its_cgroups_cpu_time_and_its_memory(Layout::V1)),
        on_node!(a_job_has_its_cgroups_cpu_time_and_its_memory(Layout::V2)),
        on_node!(a_dead_jobs_cgroup_ends_it_and_it_accrues_no_more),
        on_node!(a_process_that_leaves_its_cgroup_outlives_its_job),
        on_node!(a_rank_may_wait_for_any_process_in_its_jobs_cgroup),
        case!(a_session_has_its_processes_cpu_time_and_memory),
        case!(a_run_has_the_cpu_time_of_all_that_it_waited_for),
    ]
}

fn every_schedulers_cgroup_names_its_job(layout: Layout) {
    let node = Node::new(layout, 1);
    let container = |digit: &str| digit.repeat(64);
    let (pod, user) = ("0b1c2d3e_4f50_6172_8394_a5b6c7d8e9f0", format!("user.slice/user@{ALICE}.service"));
    node.tree.delegate(&user, ALICE);
    let cases = [
        (format!("slurm/uid_{ALICE}/job_7/step_batch/task_0"), "slurm:7", json!(["batch", 0])),
        (format!("{SCOPE}/job_8/step_2/user/task_5"), "slurm:8", json!(["2", 5])),
        (
            format!("kubepods.slice/kubepods-pod{pod}.slice/cri-containerd-{}.scope", container("a")),
            "k8s:0b1c2d3e-4f50-6172-8394-a5b6c7d8e9f0",
            json!(["aaaaaaaaaaaa", null]),
        ),
        ("pbs_jobs.service/jobid/9.server".to_owned(), "pbs:9.server", json!([null, null])),
        (format!("{user}/app.slice/shell-0-f2Kx9.service"), "flux:f2Kx9@64001", json!([null, null])),
        (format!("docker/{}", container("b")), "docker:bbbbbbbbbbbb", json!([null, null])),
        (
            format!("{user}/libpod-{}.scope/container", container("c")),
            "podman:cccccccccccc@64001",
            json!([null, null]),
        ),
        ("system.slice/serve@llm.service".to_owned(), "systemd:serve@llm.service", json!([null, null])),
    ];
    let processes = cases.each_ref().map(|(cgroup, ..)| node.start(cgroup, ALICE, ""));
    node.list("0", &processes.each_ref());
    for (process, (_, id, step)) in processes.iter().zip(cases) {
        let listed = node.daemon.process_when(process.pid(), |_| true);
        // A login session comes before a service.
        if id.starts_with("systemd:") && std::fs::read("/proc/self/sessionid").unwrap() != b"4294967295" {
            assert!(listed["jobId"].as_str().unwrap().starts_with("session:"), "{listed}");
            continue;
        }
        assert_eq!((&listed["jobId"], json!([listed["step"], listed["task"]])), (&json!(id), step));
        let job = job_when(&node.daemon, id, |job| !job["devices"][0]["sampledUtilization"].is_null());
        assert_eq!(job["uid"], ALICE, "{job}");
    }
}

fn a_sluid_names_a_job_and_slurmstepd_gives_its_number() {
    let node = Node::new(Layout::V2, 1);
    let task = node.start(&format!("{SCOPE}/s5K1KKYAYG5D00/step_0/user/task_3"), ALICE, "");
    let bystander = node.start(&format!("{SCOPE}/system"), ALICE, "");
    node.list("0", &[&task, &bystander]);
    let listed = node.daemon.process_when(task.pid(), |_| true);
    assert_eq!(
        json!([listed["jobId"], listed["step"], listed["task"]]),
        json!(["slurm:s5K1KKYAYG5D00", "0", 3])
    );
    assert!(!job_of(&node.daemon, bystander.pid()).starts_with("slurm:"));

    let folder = crate::support::scratch();
    let program = folder.path().join("slurmstepd");
    std::os::unix::fs::symlink("/bin/cat", &program).unwrap();
    let mut stepd = Command::new("bash");
    stepd.args(["-c", r#"exec -a "slurmstepd: [4711.0 stepmgr]" "$0""#]).arg(program);
    let _stepd = started(&mut node.tree.confine(&format!("{SCOPE}/s5K1KKYAYG5D00/step_0/slurm"), &stepd));
    let job = job_when(&node.daemon, "slurm:4711", |_| true);
    assert_eq!(
        json!([job["id"], job["alias"], job["steps"]]),
        json!(["slurm:s5K1KKYAYG5D00", "slurm:4711", ["0"]])
    );
    let merged =
        command(&node.daemon, &format!("register slurm:4711 --user {ALICE} --nodes 3 --json")).succeeded();
    assert!(merged.stdout.contains(r#""id": "slurm:s5K1KKYAYG5D00""#), "{merged:?}");
}

fn a_rank_comes_from_the_innermost_launcher() {
    let node = Node::new(Layout::V2, 1);
    let (cgroup, srun) =
        (format!("{SCOPE}/job_3/step_0/user/task_0"), "SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2");
    let torchrun = "TORCHELASTIC_RUN_ID=x RANK=5 WORLD_SIZE=8";
    let plain = node.start(&cgroup, ALICE, &format!("{srun} {torchrun}"));
    node.list("0", &[&plain]);
    let mut command = steps(&node.daemon, "init recv");
    command.envs([("SLURM_PROCID", "1"), ("OMPI_COMM_WORLD_RANK", "6")]);
    let injected = Running::start(&mut node.tree.confine(&cgroup, &command));
    for (process, rank) in [(&plain, 5), (&injected, 6)] {
        let listed = node.daemon.process_when(process.pid(), |listed| !listed["rank"].is_null());
        assert_eq!(json!([listed["jobId"], listed["rank"]]), json!(["slurm:3", rank]));
    }
    job_when(&node.daemon, "slurm:3", |job| job["totalRanks"] == 8);
}

/// The container has its own PIDs, cgroup root and `/dev/shm`, and an odd name. It runs with the socket and without.
fn a_container_with_its_own_namespaces_is_placed() {
    let node = Node::new(Layout::Hybrid, 0);
    for (digit, sockets) in [("d", node.daemon.dir().join("shim.sock")), ("e", "/nonexistent".into())] {
        let inner = steps(&node.daemon, "rename barrier recv");
        let mut command = node.daemon.injected("unshare");
        command.args(["--pid", "--cgroup", "--fork", "--mount-proc", "--kill-child", "sh", "-c"]);
        command.arg(r#"mount -t tmpfs none /dev/shm && exec "$0" "$@""#);
        command.arg(inner.get_program()).args(inner.get_args()).env("GPUTALLY_SOCKETS", sockets);
        let mut outer =
            Running::start(&mut node.tree.confine(&format!("docker/{}", digit.repeat(64)), &command));
        reach(&mut outer, "barrier");
        let id = format!("docker:{}", digit.repeat(12));
        let job = job_when(&node.daemon, &id, |job| !job["resources"]["memoryBytes"].is_null());
        let children = std::fs::read_to_string(format!("/proc/{0}/task/{0}/children", outer.pid())).unwrap();
        assert_eq!(job["processes"][0]["pid"].to_string(), children.trim(), "{job}");
        assert!(outer.wait().success());
        job_when(&node.daemon, &id, has_ended);
    }
}

fn a_process_that_is_gone_stays_in_its_job() {
    let node = Node::new(Layout::V1, 0);
    let cgroup = "slurm/uid_65534/job_4/step_1/task_0";
    node.daemon.pause();
    let mut process = Running::start(&mut node.tree.confine(cgroup, &steps(&node.daemon, "nobody barrier")));
    assert!(process.wait().success());
    node.daemon.process.signal(Signal::CONT);
    let listed = node.daemon.process_when(process.pid(), |_| true);
    assert_eq!(json!([listed["jobId"], listed["step"]]), json!(["slurm:4", "1"]));
    assert_eq!(job_when(&node.daemon, "slurm:4", has_ended)["uid"], 65534);
}

/// Holds 16 MB, computes, and prints its CPU time in clock ticks, which are hundredths of a second.
const BURN: &str = r#"x=$(head -c 16000000 /dev/zero | tr '\0' x); i=0
    until [ "$i" = 100000 ]; do i=$((i + 1)); done
    set -- $(cat /proc/$$/stat); echo $((${14} + ${15})); read -r _"#;

fn cpu_used(process: &mut Running) -> f64 {
    let seconds = process.read_line().parse::<f64>().unwrap() / 100.0;
    assert!(seconds > 0.0);
    seconds
}

fn metric(job: &Value, name: &str) -> f64 {
    job["resources"].get(name).map_or(0.0, number)
}

fn a_job_has_its_cgroups_cpu_time_and_its_memory(layout: Layout) {
    let node = Node::new(layout, 1);
    let user = node.start(&format!("{SCOPE}/job_5/step_0/user/task_0"), ALICE, "");
    node.list("0", &[&user]);
    let mut shell = as_user(ALICE, Path::new("sh"));
    let batch = format!("{SCOPE}/job_5/step_batch/user/task_0");
    let mut helper = Running::start(&mut node.tree.confine(&batch, shell.args(["-c", BURN])));
    let seconds = cpu_used(&mut helper);
    let shows_it = |job: &Value| metric(job, "cpuSeconds") >= seconds && metric(job, "memoryBytes") >= 16e6;
    let job = job_when(&node.daemon, "slurm:5", shows_it);
    assert_eq!(job["resources"]["cpuFromCgroup"], true);
    assert!(metric(&job, "cpuSeconds") < 2.0 * seconds + 1.0, "{job}");

    helper.wait();
    let job = job_when(&node.daemon, "slurm:5", |job| metric(job, "memoryBytes") < 16e6);
    assert!(metric(&job, "cpuSeconds") >= seconds && metric(&job, "peakMemoryBytes") >= 16e6, "{job}");
}

fn a_session_has_its_processes_cpu_time_and_memory() {
    let daemon = Daemon::configured("[jobs]\nsurvey_every = \"100ms\"");
    let mut process = Running::start(&mut steps(&daemon, "barrier recv"));
    let id = job_of(&daemon, process.pid());
    let job = job_when(&daemon, &id, |job| metric(job, "memoryBytes") > 0.0);
    assert!(job["resources"]["cpuFromCgroup"] == false && !job["resources"]["cpuSeconds"].is_null(), "{job}");
    process.wait();
    let job = job_when(&daemon, &id, has_ended);
    assert!(job["resources"]["memoryBytes"].is_null() && metric(&job, "peakMemoryBytes") > 0.0, "{job}");
}

fn a_run_has_the_cpu_time_of_all_that_it_waited_for() {
    let (job, finished) = measure(Command::new("sh").args(["-c", r#"sh -c "$0"; true"#, BURN]));
    let seconds = finished.stdout.trim().parse::<f64>().unwrap() / 100.0;
    assert!(seconds > 0.0 && metric(&job, "cpuSeconds") >= seconds, "{seconds}: {job}");
}

fn a_dead_jobs_cgroup_ends_it_and_it_accrues_no_more() {
    let node = Node::new(Layout::Hybrid, 1);
    let start =
        |job, user| node.start(&format!("{SCOPE}/job_{job}/step_0/user/task_0"), user, "SLURM_JOB_GPUS=0");
    let mut first = start(1, ALICE);
    node.list("0", &[&first]);
    job_when(&node.daemon, "slurm:1", |job| {
        devices(job, "used") == devices(job, "allocated") && job["processCount"] == "1"
    });
    first.wait();
    let second = start(2, BOB);
    node.list("0", &[&second]);
    let ended = job_when(&node.daemon, "slurm:1", has_ended);

    let uses = |job: &Value| !devices(job, "used").is_empty();
    let seen = number(&job_when(&node.daemon, "slurm:2", uses)["elapsedSeconds"]);
    job_when(&node.daemon, "slurm:2", |job| {
        number(&job["elapsedSeconds"]) > seen + 1.0 && !job["allocation"].is_null()
    });
    assert_eq!(job_when(&node.daemon, "slurm:1", |_| true), ended);
    let gpus = node.daemon.query(&["gpus"]);
    let card = items(&gpus["devices"]).iter().find(|device| device["id"] == uuid(0)).unwrap();
    assert_eq!(json!([card["jobIds"], card["holderJobIds"]]), json!([["slurm:2"], ["slurm:2"]]));
    assert!(!node.daemon.query(&["events"]).to_string().contains("OUTLIVED"));
}

fn a_process_that_leaves_its_cgroup_outlives_its_job() {
    let node = Node::new(Layout::V2, 1);
    let process = node.start(&format!("{SCOPE}/job_6/step_0/user/task_0"), ALICE, "");
    node.list("0", &[&process]);
    assert_eq!(job_of(&node.daemon, process.pid()), "slurm:6");
    node.tree.move_to("elsewhere", process.pid());
    assert_outlives(&node.daemon, "slurm:6", process.pid());
}

/// One event tells of it, and it goes on in another job.
pub fn assert_outlives(daemon: &Daemon, id: &str, pid: u32) {
    let job = job_when(daemon, id, has_ended);
    assert_eq!(job["processes"][0]["state"], "PROCESS_STATE_OUTLIVED_JOB", "{job}");
    let events = || {
        let all = daemon.query(&["events"]);
        let found =
            items(&all["events"]).iter().filter(|event| event["kind"] == "EVENT_KIND_PROCESS_OUTLIVED_JOB");
        found.map(|event| json!([event["pid"], event["jobIds"], event["deviceId"]])).collect::<Vec<_>>()
    };
    wait_for("the event", || events().pop());
    daemon.process_when(pid, |listed| listed["jobId"] != id && listed["state"] == "PROCESS_STATE_RUNNING");
    assert_eq!(events(), [json!([pid, [id], uuid(0)])]);
}

fn a_rank_may_wait_for_any_process_in_its_jobs_cgroup() {
    let node = Node::with(
        Layout::V2,
        crate::devices::fake_nvml::FakeNvml::with_cards(1),
        "[verdicts]\nstall_after = 2",
    );
    let directory = scratch();
    let fifo = directory.path().join("fifo");
    finish(std::process::Command::new("mkfifo").arg(&fifo)).succeeded();
    // This end outlasts the feeder's, so that the rank goes on waiting.
    let _writer = std::fs::File::options().read(true).write(true).open(fifo).unwrap();
    let start = |step: u32, command: &std::process::Command| {
        let mut confined = node.tree.confine(&format!("{SCOPE}/job_3/step_{step}"), command);
        Running::start(confined.current_dir(directory.path()))
    };
    let feeder = start(0, std::process::Command::new("sh").args(["-c", "while :; do :; done >fifo"]));
    let _ranks = start(1, node.daemon.inject(&mut launch(Mpi::Open, 2, "blockers.c fifo")));
    let at_work = format!("process {} has computed", feeder.pid());
    let names_feeder = |job: &Value| job["verdict"]["reason"].to_string().contains(&at_work);
    let job = job_when(&node.daemon, "slurm:3", names_feeder);
    assert_eq!(diagnosis_kind(&job["verdict"]), "BLOCKER_WAITS", "{job}");
    drop(feeder);
    job_when(&node.daemon, "slurm:3", |job| {
        !names_feeder(job) && diagnosis_kind(&job["verdict"]) == "BLOCKER_WAITS"
    });
}
