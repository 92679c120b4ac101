//! The flags of `run`, and queries of runs on a node without a daemon.

use std::process::Command;

use libtest_mimic::Trial;
use rustix::process::Signal;

use crate::support::*;

pub fn cases() -> Vec<Trial> {
    vec![
        case!(queries_find_each_of_the_users_runs, Need::Root),
        case!(the_level_flag_wins_over_the_variable),
        case!(a_stalled_job_that_ignores_sigterm_is_killed, Mpi::Open.need()),
    ]
}

fn queries_find_each_of_the_users_runs() {
    let mut node = Command::new("unshare");
    node.args(["--net", "--mount", "sh", "-ec", "mount -t tmpfs none /run; echo ready; read -r _"]);
    let mut node = Running::start(&mut node);
    node.read_line();
    let on_node = |arguments: &[&str]| {
        let (own, mut command) = (gputally(), Command::new("nsenter"));
        command
            .envs(own.get_envs().filter_map(|(name, value)| Some((name, value?))))
            .env_remove("GPUTALLY_RUNTIME_DIR");
        command
            .args(["--net", "--mount", "--target", &node.pid().to_string()])
            .arg(own.get_program())
            .args(arguments);
        command
    };
    let query = |arguments: &[&str]| {
        serde_json::from_str::<Value>(&finish(on_node(arguments).arg("--json")).stdout).ok()
    };
    assert!(finish(&mut on_node(&["report"])).stderr.contains("no `gputally run` of yours is in progress"));

    let runs = [1, 2].map(|count| {
        let run = Running::start(&mut on_node(&["run", "--", "sh", "-c", "read -r _"]));
        wait_for("the run", || query(&["jobs"]).filter(|list| items(&list["jobs"]).len() == count));
        run
    });
    let [first, second] = runs.each_ref().map(|run| format!("run:{}", run.pid()));
    assert_eq!(query(&["report"]).unwrap()["id"], second);
    assert_eq!(query(&["report", &runs[0].pid().to_string()]).unwrap()["id"], first);
    assert!(finish(&mut on_node(&["ps", "ru"])).stderr.contains("fits 2 jobs"));
    assert!(!items(&query(&["stacks", &first]).unwrap()["stacks"]).is_empty());

    runs[1].pause();
    let listed = finish(&mut on_node(&["jobs"])).succeeded();
    assert!(listed.stdout.contains(&first) && listed.stderr.contains("does not answer"), "{listed:#?}");
    runs[1].signal(Signal::CONT);
    for mut run in runs {
        run.send_line("");
        run.wait();
    }
}

fn the_level_flag_wins_over_the_variable() {
    let run = |flags: &[&str]| {
        let mut command = gputally();
        command.env("GPUTALLY_LEVEL", "off").arg("run").args(flags);
        finish(command.args(["--", "sh", "-c", "echo $GPUTALLY_LEVEL ${LD_PRELOAD##*/}"]))
    };
    assert_eq!(run(&["--level", "states"]).stdout, "states libgputally.so\n");
    let (warned, refused) = (run(&["--kill-on-stall"]), run(&["--kill-on-stall", "--level", "off"]));
    assert!(warned.stdout == "off\n" && warned.stderr.contains("cannot see a stall"), "{warned:#?}");
    assert!(refused.stdout.is_empty() && refused.status.code() == Some(125), "{refused:#?}");
}

fn a_stalled_job_that_ignores_sigterm_is_killed() {
    const SCRIPT: &str = r#"trap '' TERM; sleep 600 & echo $!; "$@"; wait"#;
    let launch = Mpi::Open.launch(2, Mpi::Open.compile("../examples/hang.c", &["-g"]));
    let mut run = gputally();
    run.envs(launch.get_envs().filter_map(|(name, value)| Some((name, value?))));
    run.args(["run", "--stall-after", "2", "--kill-on-stall", "--", "sh", "-c", SCRIPT, "sh"]);
    // The output ends only once `sleep` has too.
    let finished = finish(run.arg(launch.get_program()).args(launch.get_args()));
    assert_eq!(finished.status.code(), Some(123), "{finished:#?}");
    assert!(
        ["STALLED", "\nStacks\n", "hang.c:12"].iter().all(|it| finished.stderr.contains(it)),
        "{finished:#?}"
    );
    let stat = std::fs::read_to_string(format!("/proc/{}/stat", finished.stdout.lines().next().unwrap()));
    assert!(stat.is_err() || stat.unwrap().contains(") Z "));
}
