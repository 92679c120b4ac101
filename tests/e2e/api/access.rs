//! Who sees a job: each call, as its owner, as another user and as an operator.

use std::path::Path;
use std::process::Command;

use libtest_mimic::Trial;
use serde_json::json;

use super::{GRPCURL, NEEDS_GRPCURL, address, grpcurl, waiting_rank};
use crate::devices::fake_nvml::{FakeNvml, NVML, uuid};
use crate::lifetimes::steps;
use crate::support::{Daemon, Need, Running, Value, case, finish, items, scratch, tools};

/// The user that the step `nobody` becomes.
pub const OWNER: &str = "--reuid=65534 --regid=65534 --clear-groups";
pub const STRANGER: &str = "--reuid=65533 --regid=65534 --groups=65531";
const OPERATOR_BY_GROUP: &str = "--reuid=65533 --regid=65530 --clear-groups";
const OPERATOR_BY_LIST: &str = "--reuid=65533 --regid=65533 --groups=65531,65530";
const OPERATORS_GROUP: &str = "65530";

pub fn cases() -> Vec<Trial> {
    let setpriv = Need::Program("setpriv");
    vec![
        case!(only_its_owner_and_operators_see_a_job, Need::Root, setpriv, NEEDS_GRPCURL, NVML),
        case!(the_commands_hide_another_users_job, Need::Root, setpriv),
    ]
}

pub fn acting_as(user: &str, program: &Path) -> Command {
    let mut command = Command::new("setpriv");
    command.args(user.split(' ')).arg(program).current_dir("/");
    command
}

/// The first message of a stream, as JSON.
fn first_message(stream: &mut Running) -> String {
    let mut text = String::new();
    while serde_json::from_str::<Value>(&text).is_err() {
        text += &stream.read_line();
    }
    text
}

fn only_its_owner_and_operators_see_a_job() {
    let (fake, directory) = (FakeNvml::with_cards(1), scratch());
    let program = directory.path().join("grpcurl");
    finish(Command::new("cp").arg(tools(GRPCURL)).arg(&program)).succeeded();
    let daemon = fake.daemon_with(|command| _ = command.args(["--operators-group", OPERATORS_GROUP]));
    let rank = Running::start(&mut steps(&daemon, "nobody init recv"));
    let pid = rank.pid();
    daemon.process_when(pid, |listed| listed["threads"][0]["call"] == "MPI_Recv");
    fake.set(&format!("0.compute {pid}:4096"));
    let listed = daemon.process_when(pid, |listed| !items(&listed["devices"]).is_empty());
    let id = listed["jobId"].as_str().unwrap();

    for user in [OWNER, STRANGER, OPERATOR_BY_GROUP, OPERATOR_BY_LIST] {
        let sees = user != STRANGER;
        let call = |method, request| grpcurl(acting_as(user, &program), &daemon, method, request);
        let watch = |request: Value| {
            let mut command = acting_as(user, &program);
            command.args(["-plaintext", "-d", &request.to_string(), &address(&daemon)]);
            first_message(&mut Running::start(command.arg("gputally.v1.NodeService/Watch")))
        };
        let everything = json!({"includeEnded": true, "pageSize": 1000});

        let devices = call("ListDevices", json!({})).succeeded().stdout;
        let processes = call("ListProcesses", everything.clone()).succeeded().stdout;
        let jobs = call("ListJobs", everything).succeeded().stdout;
        let snapshot = watch(json!({}));
        for answer in [&devices, &processes, &jobs, &snapshot] {
            assert_eq!(answer.contains(&format!("\"{id}\"")), sees, "{user}: {answer}");
        }
        for answer in [&devices, &processes, &snapshot] {
            assert_eq!(answer.contains(&format!("\"pid\": {pid},")), sees, "{user}: {answer}");
        }
        assert!(devices.contains(&uuid(0)) && snapshot.contains(&uuid(0)), "{user}: {devices}");

        for answer in [
            call("GetJob", json!({"id": id})),
            call("ListProcesses", json!({"jobId": id})),
            call("ResolveDevice", json!({"pid": pid, "localId": 0})),
        ] {
            assert_eq!(answer.status.success(), sees, "{user}: {answer:?}");
            assert_eq!(answer.stderr.contains("Code: NotFound"), !sees, "{user}: {answer:?}");
        }
        if sees {
            assert!(watch(json!({"jobId": id})).contains(id));
        } else {
            assert!(call("Watch", json!({"jobId": id})).stderr.contains("Code: NotFound"));
        }
        let node = call("GetNode", json!({})).succeeded().stdout;
        assert_eq!(node.contains("\"callerIsOperator\": true"), sees && user != OWNER, "{user}: {node}");
    }
}

fn the_commands_hide_another_users_job() {
    let daemon = Daemon::start();
    let program = daemon.reachable_binary();
    let (_rank, id) = waiting_rank(&daemon, "nobody init");
    let query = |user, arguments: &[&str]| {
        finish(acting_as(user, &program).args(arguments).env("GPUTALLY_RUNTIME_DIR", daemon.dir()))
    };
    assert!(query(OWNER, &["report", &id]).succeeded().stdout.contains(&id));
    assert_eq!(query(STRANGER, &["jobs", "--all"]).succeeded().stdout, "No jobs.\n");
    assert_eq!(query(STRANGER, &["ps", "--all"]).succeeded().stdout, "No processes.\n");

    // The answer must not even tell that the job exists.
    let [hidden, missing] = [&id, "run:0"].map(|id| query(STRANGER, &["report", id]));
    assert_eq!((hidden.status.code(), hidden.stdout.as_str()), (Some(1), ""));
    assert_eq!(hidden.stderr.replace(&id, "run:0"), missing.stderr);
}
