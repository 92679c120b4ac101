//! Outside a scheduler, each launch is one job.

use std::process::Command;

use libtest_mimic::Trial;

use crate::support::Mpi::{Mpich, Open};
use crate::support::*;

const TORCHRUN: Need = Need::Tool("torch/bin/torchrun");
/// Writing a login user starts an audit session, and writing this one ends it.
const NO_LOGIN: u32 = u32::MAX;
const AUDIT: Need = Need::File("/proc/self/loginuid");

pub fn cases() -> Vec<Trial> {
    vec![
        case!(a_session_shows_its_latest_command),
        case!(two_launches_from_one_shell_are_two_jobs(Some(Open), 0), Open.need(), AUDIT, Need::Root),
        case!(two_launches_from_one_shell_are_two_jobs(Some(Open), NO_LOGIN), Open.need(), AUDIT, Need::Root),
        case!(two_launches_from_one_shell_are_two_jobs(Some(Mpich), 0), Mpich.need(), AUDIT, Need::Root),
        case!(
            two_launches_from_one_shell_are_two_jobs(Some(Mpich), NO_LOGIN),
            Mpich.need(),
            AUDIT,
            Need::Root
        ),
        case!(two_launches_from_one_shell_are_two_jobs(None, 0), TORCHRUN, AUDIT, Need::Root),
        case!(two_launches_from_one_shell_are_two_jobs(None, NO_LOGIN), TORCHRUN, AUDIT, Need::Root),
    ]
}

/// Without an MPI, the launcher is torchrun.
fn two_launches_from_one_shell_are_two_jobs(mpi: Option<Mpi>, login: u32) {
    const SCRIPT: &str = r#"set -e; printf "$LOGIN" >/proc/self/loginuid; eval "$("$0" env)"
        "$@" "$MARK-1" --token hunter2 & first=$!; "$@" "$MARK-2" & read -r _; kill $first $!; wait"#;
    let daemon = Daemon::configured("verdicts = { window = 2, stall_after = 2 }");
    let mark = format!("mark-{}-of", daemon.process.pid());
    let launch = mpi.map_or_else(
        || {
            let mut torchrun = Command::new(repo("tests/workloads/torchrun.sh"));
            torchrun.arg("2").arg(repo("examples/train.py")).arg("hang");
            torchrun
        },
        |mpi| mpi.launch(2, mpi.compile("../examples/hang.c", &[])),
    );
    let (client, mut shell) = (daemon.client(), Command::new("sh"));
    shell.envs(client.get_envs().chain(launch.get_envs()).filter_map(|(name, value)| Some((name, value?))));
    shell.env("LOGIN", login.to_string()).env("MARK", &mark).env("PYTHONPATH", repo("shim/python"));
    shell.args(["-c", SCRIPT]).arg(client.get_program()).arg(launch.get_program()).args(launch.get_args());
    let mut shell = Running::start(&mut shell);

    let jobs = wait_for("two stalled jobs", || {
        let all = daemon.query(&["jobs", "--all"]);
        let own = items(&all["jobs"]).iter().filter(|job| job["command"].as_str().unwrap().contains(&mark));
        let own: Vec<_> = own.cloned().collect();
        (own.iter().filter(|job| job["verdict"]["kind"] == "VERDICT_KIND_STALLED").count() >= 2)
            .then_some(own)
    });
    assert_eq!(jobs.len(), 2, "{jobs:#?}");
    for job in &jobs {
        let (id, command) = (job["id"].as_str().unwrap(), job["command"].as_str().unwrap());
        assert!(id.starts_with("launch:") && job["localRanks"] == 2, "{job:#}");
        assert!(command.starts_with(if mpi.is_some() { "hang" } else { "python" }), "{command}");
        assert!(command.ends_with("-1 --token ***") || command.ends_with("-2"), "{command}");
        assert_eq!(daemon.query(&["report", id.trim_start_matches("launch:")])["id"], id);
    }
    shell.send_line("");
    shell.wait();
}

fn a_session_shows_its_latest_command() {
    const SCRIPT: &str = r#"for argument in first second; do "$0" -c "$1" $argument; done"#;
    const PROGRAM: &str = "import gputally, os
with gputally.region('step'):
    print(os.getpid(), flush=True)
    input()";
    let daemon = Daemon::start();
    let mut shell = daemon.injected("setsid");
    shell.args([
        "--wait",
        "sh",
        "-c",
        &format!("printf 0 >/proc/self/loginuid; {SCRIPT}"),
        "python3",
        PROGRAM,
    ]);
    let mut shell = Running::start(shell.env_remove("GPUTALLY_RUN").env("PYTHONPATH", repo("shim/python")));
    for ending in ["' first", "' second (and earlier commands)"] {
        let process = daemon.process_when(shell.read_line().parse().unwrap(), |_| true);
        let job = daemon.query(&["report", process["jobId"].as_str().unwrap()]);
        assert!(job["command"].as_str().unwrap().ends_with(ending), "{job:#}");
        shell.send_line("");
    }
    shell.wait();
}
