//! A caller in a container sees its own job alone, and changes nothing.

use std::path::{Path, PathBuf};
use std::process::Command;

use libtest_mimic::Trial;
use serde_json::json;

use super::node::{Layout, Node, Tree, as_user};
use super::{ALICE, SCOPE, command, has_ended, job_of, job_when, on_node};
use crate::api::{GRPCURL, NEEDS_GRPCURL};
use crate::support::{Daemon, Finished, Need, Running, Value, case, finish, items, tools, wait_for};

const UNSHARE: Need = Need::Program("unshare");
const POD: &str = "0b1c2d3e-4f50-6172-8394-a5b6c7d8e9f0";
const OWN_PIDS: &str = r#"exec unshare --pid --fork "$@""#;
const OWN_USERS: &str = r#"exec unshare --map-root-user "$@""#;
const OWN_MOUNTS: &str = r#"exec unshare --mount "$@""#;
/// A root file system with the host's directories bound in, and no namespace but for mounts, as Apptainer has.
const OWN_ROOT: &str = r#"exec unshare --mount sh -ec 'mount -t tmpfs root /mnt
    for top in /*; do
        if [ -L $top ]; then cp -P $top /mnt; elif [ -d $top -a $top != /mnt ]; then
            mkdir /mnt$top; mount --rbind $top /mnt$top
        fi
    done; PATH=$PATH:/usr/sbin exec chroot /mnt "$@"' sh "$@""#;
const PLAIN: &str = r#"exec "$@""#;

pub fn cases() -> Vec<Trial> {
    vec![
        on_node!(no_call_tells_of_another_job(Layout::V1), NEEDS_GRPCURL),
        on_node!(no_call_tells_of_another_job(Layout::V2), NEEDS_GRPCURL),
        on_node!(namespaces_tell_of_a_container_inside_another_job, UNSHARE),
        on_node!(the_daemons_own_pod_and_named_containers_count_as_the_host(PLAIN), UNSHARE),
        on_node!(
            the_daemons_own_pod_and_named_containers_count_as_the_host(r#"exec unshare --cgroup "$@""#),
            UNSHARE
        ),
        case!(a_caller_that_the_daemon_cannot_see_gets_no_job, Need::Root, UNSHARE),
        case!(
            a_connection_gets_no_rights_from_the_next_process_with_its_pid,
            Need::Root,
            UNSHARE,
            Need::Program("python3")
        ),
    ]
}

/// The command under a script, as its `$@`.
fn under(script: &str, command: &Command) -> Command {
    let mut outer = Command::new("sh");
    outer.args(["-c", script, "sh"]).arg(command.get_program()).args(command.get_args());
    outer.envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
    outer
}

struct Caller<'a> {
    daemon: &'a Daemon,
    tree: &'a Tree,
    cgroup: &'a str,
    script: &'a str,
    user: u32,
    binary: &'a Path,
}

impl Caller<'_> {
    fn command(&self, program: &Path) -> Command {
        let inner = if self.user == 0 { Command::new(program) } else { as_user(self.user, program) };
        let mut command = self.tree.confine(self.cgroup, &under(self.script, &inner));
        command.env("GPUTALLY_RUNTIME_DIR", self.daemon.dir()).env("XDG_CACHE_HOME", self.daemon.dir());
        command
    }

    fn run(&self, words: &str) -> Finished {
        finish(self.command(self.binary).args(words.split(' ')))
    }

    fn jobs(&self) -> Vec<String> {
        let answer: Value = serde_json::from_str(&self.run("jobs --all --json").succeeded().stdout).unwrap();
        items(&answer["jobs"]).iter().map(|job| job["id"].as_str().unwrap().to_owned()).collect()
    }

    fn is_operator(&self) -> bool {
        let answer = self.run("release --end");
        assert!(answer.status.success() || answer.stderr.contains("trusted_containers"), "{answer:?}");
        answer.status.success()
    }
}

fn root_on<'a>(node: &'a Node, cgroup: &'a str) -> Caller<'a> {
    let binary = Path::new(env!("CARGO_BIN_EXE_gputally"));
    Caller { daemon: &node.daemon, tree: &node.tree, cgroup, script: PLAIN, user: 0, binary }
}

fn no_call_tells_of_another_job(layout: Layout) {
    let node = Node::new(layout, 2);
    let binary = node.daemon.reachable_binary();
    // Alice has a job that is over and has left an event, and one that runs.
    let others = [1, 2].map(|job| node.start(&format!("{SCOPE}/job_{job}/step_0"), ALICE, ""));
    node.list("0", &others.each_ref());
    others.iter().for_each(|process| _ = job_of(&node.daemon, process.pid()));
    command(&node.daemon, "end slurm:2").succeeded();
    wait_for("the event", || command(&node.daemon, "events").stdout.contains("slurm:2").then_some(()));

    let id = |digit: &str| digit.repeat(64);
    for (cgroup, own) in [
        (format!("system.slice/docker-{}.scope", id("a")), "docker:aaaaaaaaaaaa".to_owned()),
        (format!("machine.slice/libpod-{}.scope/container", id("b")), "podman:bbbbbbbbbbbb".to_owned()),
        (format!("kubepods/burstable/pod{POD}/{}", id("c")), format!("k8s:{POD}")),
    ] {
        let process = node.start(&cgroup, 0, "");
        node.list("1", &[&process]);
        assert_eq!(job_of(&node.daemon, process.pid()), own);
        let root = root_on(&node, &cgroup);
        assert_eq!(root.jobs(), [own.as_str()]);
        assert_eq!(Caller { user: ALICE, binary: &binary, ..root }.jobs(), [own.as_str()]);
        assert!(root.run(&format!("report {own}")).succeeded().stdout.contains(&own));

        let socket = format!("unix://{}/api.sock", node.daemon.dir().display());
        let call = |method: &str, request: Value| {
            let mut command = root.command(&tools(GRPCURL));
            command.args(["-plaintext", "-d", &request.to_string(), &socket]);
            command.arg(format!("gputally.v1.NodeService/{method}"));
            command
        };
        let (mut watch, mut snapshot) = (Running::start(&mut call("Watch", json!({}))), String::new());
        while serde_json::from_str::<Value>(&snapshot).is_err() {
            snapshot += &watch.read_line();
        }
        assert!(snapshot.contains(&own), "{snapshot}");
        let lists =
            ["ps --all --json", "gpus --json", "events --json"].map(|it| root.run(it).succeeded().stdout);
        for answer in lists.iter().chain([&snapshot]) {
            let has_pid = |other: &Running| answer.contains(&format!("\"pid\": {},", other.pid()));
            assert!(!answer.contains("slurm:") && !others.iter().any(has_pid), "{answer}");
        }
        for (method, request, code) in [
            ("GetJob", json!({"id": "slurm:2"}), "NotFound"),
            ("Watch", json!({"jobId": "slurm:1"}), "NotFound"),
            ("ResolveDevice", json!({"pid": others[0].pid()}), "NotFound"),
            ("EndJob", json!({"id": "slurm:1"}), "PermissionDenied"),
            ("RegisterJob", json!({"id": "lsf:1", "uid": 0}), "PermissionDenied"),
            ("ReleaseDrivers", json!({}), "PermissionDenied"),
        ] {
            let answer = finish(&mut call(method, request));
            assert!(answer.stderr.contains(&format!("Code: {code}")), "{method}: {answer:?}");
        }
    }
    assert!(!has_ended(&job_when(&node.daemon, "slurm:1", |_| true)));
}

fn namespaces_tell_of_a_container_inside_another_job() {
    let node = Node::new(Layout::V2, 1);
    let cgroups = [format!("{SCOPE}/job_1/step_0"), format!("{SCOPE}/job_2/step_0"), "batch/7".to_owned()];
    let processes = cgroups.each_ref().map(|cgroup| node.start(cgroup, ALICE, ""));
    let register = format!("register lsf:7 --user {ALICE} --cgroup {}", node.tree.path("batch/7"));
    command(&node.daemon, &register).succeeded();
    node.list("0", &processes.each_ref());
    processes.iter().for_each(|process| _ = job_of(&node.daemon, process.pid()));

    let forged = format!("lxc.payload.a/{SCOPE}/job_1");
    for script in [OWN_PIDS, OWN_USERS, OWN_ROOT] {
        for (cgroup, jobs) in [
            (&*cgroups[0], &["slurm:1"][..]),
            (&cgroups[2], &["lsf:7"]),
            ("lxc.payload.a", &[]),
            (&forged, &[]),
        ] {
            let caller = Caller { script, ..root_on(&node, cgroup) };
            assert_eq!(caller.jobs(), jobs, "{script}");
            assert!(!caller.is_operator(), "{script}");
        }
    }
    assert!(!root_on(&node, &format!("default/{}", "d".repeat(64))).is_operator());
    assert!(Caller { script: OWN_MOUNTS, ..root_on(&node, "system.slice/agent.service") }.is_operator());
    assert!(root_on(&node, &format!("machine.slice/libpod-conmon-{}.scope", "d".repeat(64))).is_operator());
    let run = Caller { script: OWN_ROOT, ..root_on(&node, &cgroups[0]) }.run("run -- true").succeeded();
    assert!(run.stderr.contains("run:"), "{run:?}");
}

/// The daemon is in a container under `script`.
fn the_daemons_own_pod_and_named_containers_count_as_the_host(script: &str) {
    let tree = Tree::new(Layout::V2);
    let container = |pod: &str, digit: &str| {
        format!(
            "kubepods.slice/kubepods-pod{}.slice/cri-containerd-{}.scope",
            pod.repeat(32),
            digit.repeat(64)
        )
    };
    let config = format!(
        "trusted_containers = ['docker:{}', '{}', 'systemd:agent.service']",
        "e".repeat(64),
        tree.path("agents")
    );
    let daemon = Daemon::configured_with(&config, |command| {
        let inner = under(script, &under(OWN_ROOT, command));
        let directory = PathBuf::from(command.get_args().last().unwrap());
        *command = tree.confine(&container("1", "a"), &inner);
        command.stderr(std::fs::File::create(directory.join("log")).unwrap());
    });
    let binary = Path::new(env!("CARGO_BIN_EXE_gputally"));
    let is_operator = |cgroup: &str, script| {
        Caller { daemon: &daemon, tree: &tree, cgroup, script, user: 0, binary }.is_operator()
    };
    finish(daemon.client().args(["release", "--end"])).succeeded();
    assert!(is_operator(&container("1", "a"), PLAIN));
    assert!(is_operator(&container("1", "b"), OWN_ROOT));
    assert!(!is_operator(&container("2", "c"), PLAIN));
    assert!(!is_operator(&format!("docker/{}", "d".repeat(64)), PLAIN));
    assert!(!is_operator("lxc.payload.a", OWN_ROOT));
    assert!(!is_operator("lxc.payload.a/system.slice/agent.service", OWN_PIDS));
    // A cgroup namespace hides the names.
    if script == PLAIN {
        assert!(is_operator(&format!("docker/{}", "e".repeat(64)), OWN_PIDS));
        assert!(is_operator(&format!("agents/docker-{}.scope", "f".repeat(64)), OWN_PIDS));
    }
}

fn a_caller_that_the_daemon_cannot_see_gets_no_job() {
    let daemon = Daemon::start_with(|command| {
        *command = under(r#"exec unshare --pid --fork --kill-child --mount-proc "$@" 2>/dev/null"#, command);
    });
    finish(daemon.client().arg("gpus")).succeeded();
    for words in [&["end", "lsf:1"][..], &["report", "lsf:1"]] {
        let refusal = finish(daemon.client().args(words));
        assert!(refusal.stderr.contains("whose process the daemon cannot see"), "{refusal:?}");
    }
}

fn a_connection_gets_no_rights_from_the_next_process_with_its_pid() {
    let (directory, mut command) = (crate::support::scratch(), Command::new("unshare"));
    command.args(["--pid", "--fork", "--kill-child", "--mount-proc", "python3"]);
    command.arg(crate::support::repo("tests/workloads/reused_pid.py"));
    let finished = finish(command.arg(env!("CARGO_BIN_EXE_gputally")).arg(directory.path())).succeeded();
    assert_eq!(finished.stdout, "own connection: operator\nconnection of an ended process: no operator\n");
}
