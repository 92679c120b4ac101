//! Runs the commands in the guides' `console` blocks, on a node of their own.

use std::process::Command;

use libtest_mimic::Trial;

use crate::support::*;

const TORCHRUN: Need = Need::Tool("torch/bin/torchrun");
const POCL: Need = Need::File("/etc/OpenCL/vendors/pocl.icd");

/// A shell with only loopback, its own processes and no node daemon. Open MPI names its files after process IDs,
/// so their directories are its own too. `gputally`, `mpicc` and the launchers are real.
const NODE: &str = r#"
    ip link set lo up; for directory in /run /var/lib /dev/shm; do mount -t tmpfs none $directory; done
    export TMPDIR=/run
    mkdir bin; ln -s "$REPO/examples" examples; ln -s "$GPUTALLY" bin/gputally
    printf '#!/bin/sh\nexec mpicc.openmpi "$@"' >bin/mpicc
    printf '#!/bin/sh\nshift; exec "$REPO/scripts/mpirun.sh" openmpi "$@"' >bin/mpirun
    printf '#!/bin/sh\nshift; exec "$REPO/tests/workloads/torchrun.sh" "$@"' >bin/torchrun
    chmod +x bin/mpi* bin/torchrun
    PATH="$PWD/bin:$PATH" exec sh 2>&1"#;

/// For each command of a guide: its exit status, and what both the guide and the real output show.
type Expected = &'static [(i32, &'static [&'static str])];

const HANGS: Expected = &[
    (0, &[]),
    (123, &["STALLED", "At fault: rank 2 waits in MPI_Recv from rank 1, tag 7", "hang.c:12"]),
    (0, &[]),
    (0, &["MPI_Allreduce", "MPI_Recv"]),
    (0, &["rank 2 (hang", "> exchange at", "hang.c:12"]),
    (0, &["WAITING", "hang.c:12"]),
    (0, &[]),
];
const SLOW: Expected =
    &[(0, &[]), (0, &["Costliest calls", "MPI_Allreduce", "in main", "Costliest kernels", "relax"])];
const PYTORCH: Expected =
    &[(0, &["Regions", "load", "rank 1"]), (123, &["STALLED", "train.py:28", "train.py:25"])];
const CLUSTER: Expected =
    &[(0, &[]), (0, &["injection"]), (0, &[]), (0, &[]), (0, &[]), (0, &["launch:", "hang"])];

pub fn cases() -> Vec<Trial> {
    let mpi = Mpi::Open.need();
    vec![
        case!(the_commands_work("hangs", HANGS), mpi, Need::Root),
        case!(the_commands_work("slow", SLOW), mpi, POCL, Need::Root),
        case!(the_commands_work("pytorch", PYTORCH), TORCHRUN, Need::Root),
        case!(the_commands_work("cluster", CLUSTER), mpi, Need::Root),
    ]
}

/// Each command, with the output that the guide shows for it.
fn commands(guide: &str) -> Vec<(String, String)> {
    let text = std::fs::read_to_string(repo(&format!("docs/guides/{guide}.md"))).unwrap();
    let blocks = text.split("```console").skip(1).map(|rest| rest.split_once("```").unwrap().0);
    let each = blocks
        .flat_map(|block| block.split("\n$ ").skip(1))
        .map(|it| it.split_once('\n').unwrap_or((it, "")));
    each.map(|(command, output)| (command.into(), output.into())).collect()
}

fn the_commands_work(guide: &str, expected: Expected) {
    let (directory, own) = (scratch(), gputally());
    let mut node = Command::new("unshare");
    node.args(["--net", "--pid", "--mount-proc", "--fork", "--kill-child", "sh", "-ec", NODE]);
    node.envs(own.get_envs().filter_map(|(name, value)| Some((name, value?))))
        .env_remove("GPUTALLY_RUNTIME_DIR");
    node.env("REPO", repo("")).env("GPUTALLY", own.get_program()).env("PYTHONPATH", repo("shim/python"));
    node.env("PATH", format!("{}:/usr/sbin:/sbin", std::env::var("PATH").unwrap()));
    let mut shell = Running::start(node.current_dir(directory.path()));
    let commands = commands(guide);
    assert_eq!(commands.len(), expected.len(), "{commands:#?}");
    for ((command, shown), &(status, phrases)) in commands.iter().zip(expected) {
        let has_all = |text: &str| {
            let text = text.split_whitespace().collect::<Vec<_>>().join(" ");
            phrases.iter().all(|phrase| text.contains(phrase))
        };
        assert!(has_all(shown), "the guide lacks some of {phrases:?}");
        let mut run = || {
            shell.send_line(&format!("{{ {command}\n}} </dev/null; echo \"status $?\""));
            let mut output = String::new();
            loop {
                let line = shell.read_line();
                match line.strip_prefix("status ").and_then(|code| code.parse::<i32>().ok()) {
                    Some(code) => {
                        return (code == status && has_all(&output)).then_some(()).ok_or(output + &line);
                    }
                    None => output += &(line + "\n"),
                }
            }
        };
        // A query is about what runs in the background, and is repeated until that has got so far.
        if command.starts_with("gputally ") && !command.starts_with("gputally run") && !command.ends_with('&')
        {
            wait_for(&format!("`{command}` to show {phrases:?}"), || run().ok());
        } else {
            run().unwrap_or_else(|output| panic!("{command}\n{output}"));
        }
    }
}
