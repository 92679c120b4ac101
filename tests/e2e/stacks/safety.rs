//! What a reading does not do to a job, and what a job cannot do to a reading.

use std::fs;
use std::process::Command;

use libtest_mimic::Trial;
use rustix::process::Signal;

use super::{JOB, main_stack, own_functions, own_user, stack_when, start};
use crate::slurm::NOBODY;
use crate::support::{
    Daemon, Need, Running, Value, case, compile, finish, items, repo, scratch, tools, wait_for,
};

const STRACE: Need = Need::Program("strace");

pub fn cases() -> Vec<Trial> {
    vec![
        case!(a_bad_process_costs_only_its_own_stack),
        case!(only_the_daemon_opens_the_memory_and_nothing_traces_or_signals, STRACE, Need::Root),
        case!(a_refused_sample_is_named, STRACE, Need::Root),
        case!(only_the_owner_and_operators_see_what_the_owner_could_read, Need::Root),
        case!(a_site_can_switch_stacks_off),
    ]
}

fn program() -> std::path::PathBuf {
    compile("workloads/stacks.c", &["-g"])
}

fn a_bad_process_costs_only_its_own_stack() {
    const SCRIPT: &str = r#"exec 3<&0
        cc -g -shared -fPIC -Dmain=run "$1" -o whole.so
        echo 'int run(int, char **); int main(int count, char **words) { return run(count, words); }' >main.c
        for name in corrupt python3.11; do cp whole.so lib$name.so; cc main.c -L. -l$name -Wl,-rpath,"$PWD" -o $name.out; done
        # The loader needs no section headers.
        printf '\377\377\377\377\377\377\377\177' | dd of=libcorrupt.so bs=1 seek=40 conv=notrunc status=none
        for program in "$0" ./corrupt.out ./python3.11.out; do "$program" <&3 >>pids & until grep -qs $! pids; do sleep 0.01; done; done
        rm libpython3.11.so; mkfifo libpython3.11.so
        cat pids; while [ -e pids ]; do sleep 0.01; done"#;
    let (daemon, directory, mut shell) = (Daemon::start(), scratch(), Command::new("sh"));
    shell.args(["-ec", SCRIPT]).args([program(), repo("tests/workloads/stacks.c")]).current_dir(&directory);
    let (mut job, whole) = start(&daemon, own_user(), &mut shell);
    let [corrupt, replaced] = [(); 2].map(|()| job.read_line().trim().parse().unwrap());
    wait_for("a process that ends while it is read", || {
        let answer = daemon.query(&["stacks", JOB]);
        let problem = |pid| main_stack(&answer, pid).unwrap()["problem"].as_str().unwrap();
        assert_eq!(
            (own_functions(main_stack(&answer, whole).unwrap()), problem(whole)),
            (vec!["innermost", "middle", "main"], "")
        );
        assert!(problem(corrupt).contains("ended early: libcorrupt.so has no unwind table"), "{answer:#}");
        assert!(problem(replaced).contains("its library has been replaced"), "{answer:#}");
        answer.to_string().contains("the process has ended").then_some(())
    });
}

/// Attaches strace to the daemon and the children that it starts.
fn trace(daemon: &Daemon, options: &[&str]) -> Running {
    let (mut command, pid) = (Command::new("strace"), daemon.process.pid().to_string());
    let tracer = Running::start(
        command.args(["-f", "-qq", "-p", &pid, "-o"]).arg(daemon.dir().join("trace")).args(options),
    );
    let is_traced = |task: std::io::Result<fs::DirEntry>| {
        fs::read_to_string(task.unwrap().path().join("status"))
            .is_ok_and(|it| !it.contains("TracerPid:\t0\n"))
    };
    wait_for("strace", || fs::read_dir(format!("/proc/{pid}/task")).unwrap().all(is_traced).then_some(()));
    tracer
}

fn only_the_daemon_opens_the_memory_and_nothing_traces_or_signals() {
    let (daemon, mut python) = (Daemon::start(), Command::new(tools("venv/bin/python")));
    let (_job, pid) = start(&daemon, own_user(), python.arg(repo("tests/workloads/stacks.py")).arg("spin"));
    let mut tracer =
        trace(&daemon, &["-e", "trace=openat,execve,ptrace,process_vm_readv,process_vm_writev,kill,tgkill"]);
    stack_when(&daemon, pid, |stack| own_functions(stack).contains(&"middle"));
    tracer.signal(Signal::TERM);
    tracer.wait();

    let trace = fs::read_to_string(daemon.dir().join("trace")).unwrap();
    let calls = Vec::from_iter(trace.lines().filter_map(|line| line.split_once(' ')));
    let children =
        Vec::from_iter(calls.iter().filter(|(_, call)| call.contains("walk-stacks")).map(|(id, _)| id));
    let opens = Vec::from_iter(
        calls.iter().filter(|(_, call)| call.contains(&format!("/proc/{pid}/")) && call.contains("/mem\"")),
    );
    assert!(!children.is_empty() && !opens.is_empty(), "{trace}");
    assert!(opens.iter().all(|(id, call)| !children.contains(&id) && call.contains("O_RDONLY")), "{opens:?}");
    for forbidden in ["ptrace(", "process_vm_", &format!("kill({pid},")] {
        assert!(!trace.contains(forbidden), "{forbidden}");
    }
}

fn a_refused_sample_is_named() {
    let (daemon, mut python) = (Daemon::start(), Command::new(tools("venv/bin/python")));
    let _tracer =
        trace(&daemon, &["-e", "trace=perf_event_open", "-e", "inject=perf_event_open:error=EACCES"]);
    let (_job, pid) = start(&daemon, own_user(), python.arg(repo("tests/workloads/stacks.py")).arg("spin"));
    let stack = stack_when(&daemon, pid, |stack| stack["running"] == true);
    assert!(stack["problem"].as_str().unwrap().contains("perf_event_open: Permission denied"), "{stack:#}");
    assert_eq!(own_functions(&stack), ["innermost", "middle", "<module>"]);
    let doctor = finish(daemon.client().args(["doctor", "--json"])).stdout;
    assert!(doctor.contains("kernel.perf_event_paranoid"), "{doctor}");
}

fn only_the_owner_and_operators_see_what_the_owner_could_read() {
    let (daemon, directory) = (Daemon::start(), scratch());
    let as_user = |user: u32| {
        let mut command = Command::new("setpriv");
        command.args([format!("--reuid={user}"), format!("--regid={user}"), "--clear-groups".into()]);
        command.env("GPUTALLY_RUNTIME_DIR", daemon.dir()).current_dir(&directory);
        command
    };
    let install = |mode, name| {
        finish(Command::new("install").args(["-m", mode]).arg(program()).arg(directory.path().join(name)))
            .succeeded()
    };
    install("755", "open");
    install("711", "unreadable");
    let (mut job, one) =
        start(&daemon, NOBODY, as_user(NOBODY).args(["sh", "-c", "exec 3<&0; ./open <&3 & ./unreadable"]));
    let (other, binary) = (job.read_line().trim().parse().unwrap(), daemon.reachable_binary());
    let ask = |user| finish(as_user(user).arg(&binary).args(["stacks", JOB, "--json"]));

    assert!(ask(1).stderr.contains("no job"));
    for user in [NOBODY, 0] {
        let answer: Value = serde_json::from_str(&ask(user).succeeded().stdout).unwrap();
        let mut stacks = [one, other].map(|pid| main_stack(&answer, pid).unwrap());
        stacks.sort_by_key(|stack| stack["threadName"] != "open");
        assert_eq!(own_functions(stacks[0])[0], "innermost");
        assert!(
            items(&stacks[1]["frames"]).is_empty()
                && stacks[1]["problem"] == "the job's owner may not read this process",
            "{answer:#}"
        );
    }
}

fn a_site_can_switch_stacks_off() {
    let daemon = Daemon::configured("stacks.enabled = false");
    let (_job, pid) = start(&daemon, own_user(), &mut Command::new(program()));
    let refused = finish(daemon.client().args(["stacks", JOB]));
    assert!(!refused.status.success() && refused.stderr.contains("stacks.enabled"), "{refused:?}");
    fs::write(daemon.config_file(), "").unwrap();
    daemon.process.signal(Signal::HUP);
    wait_for("the reload", || finish(daemon.client().args(["stacks", JOB])).status.success().then_some(()));
    stack_when(&daemon, pid, |stack| own_functions(stack).contains(&"innermost"));
}
