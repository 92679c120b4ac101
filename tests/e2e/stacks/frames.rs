//! The frames agree with those of eu-stack and py-spy, which may stop the process.

use std::path::Path;
use std::process::Command;

use libtest_mimic::Trial;

use super::{JOB, own_functions, own_user, stack_when, start};
use crate::slurm::NOBODY;
use crate::slurm::containers::{APPTAINER, make_image, on_node};
use crate::support::{
    Daemon, Need, Running, Value, case, compile, compile_with, finish, items, repo, scratch, tools, wait_for,
};

const EU_STACK: Need = Need::Program("eu-stack");
const PY_SPY: Need = Need::Tool("venv/bin/py-spy");

pub fn cases() -> Vec<Trial> {
    vec![
        case!(native_frames_agree("cc", "c"), EU_STACK, Need::Root),
        case!(native_frames_agree("g++", "cpp"), EU_STACK, Need::Root, Need::Program("g++")),
        case!(native_frames_agree("gfortran", "f90"), EU_STACK, Need::Root, Need::Program("gfortran")),
        case!(python_frames_agree("venv/bin/python"), PY_SPY, Need::Root),
        case!(python_frames_agree("torch/bin/python"), PY_SPY, Need::Root, Need::Tool("torch/bin/python")),
        case!(frames_in_apptainer_agree("sleep"), EU_STACK, Need::Root, APPTAINER),
        case!(frames_in_apptainer_agree("spin"), EU_STACK, Need::Root, APPTAINER),
    ]
}

/// The address of each frame within its module.
fn by_eu_stack(pid: u32) -> Vec<u64> {
    let text =
        finish(Command::new("eu-stack").args(["--build-id", "--pid", &pid.to_string()])).succeeded().stdout;
    text.lines()
        .filter_map(|line| u64::from_str_radix(line.split_once("]@")?.1.split_once("+0x")?.1, 16).ok())
        .collect()
}

/// A spinning thread's frames agree outside the function that loops.
fn assert_agrees(daemon: &Daemon, pid: u32, mode: &str, reference: u32) {
    let is_there = |stack: &Value| stack["running"] == (mode == "spin");
    let stack = stack_when(daemon, pid, is_there);
    let mut ours = Vec::from_iter(
        items(&stack["frames"]).iter().map(|it| it["address"].as_str().unwrap().parse::<u64>().unwrap()),
    );
    // Inlined functions have frames of their own.
    ours.dedup();
    let own = own_functions(&stack);
    assert!(own[0].contains("innermost") && own.iter().any(|name| name.contains("middle")), "{stack}");
    assert!(stack["problem"] == "" && !own.contains(&"litter"), "{stack}");
    let loops = items(&stack["frames"]).iter().find(|frame| frame["ownCode"] == true).unwrap();
    assert!(
        loops["file"].as_str().unwrap().contains("workloads/stacks.") && loops["line"].is_number(),
        "{loops}"
    );

    let looping = loops["address"].as_str().unwrap().parse::<u64>().unwrap();
    let outer = if mode == "spin" { ours.iter().position(|&it| it == looping).unwrap() + 1 } else { 0 };
    let theirs = by_eu_stack(reference);
    let theirs = &theirs[if mode == "spin" { theirs.len() - (ours.len() - outer) } else { 0 }..];
    // Only eu-stack gives the return from a signal's handler its exact address.
    let is_near = ours[outer..]
        .iter()
        .zip(theirs)
        .all(|(own, other)| own.abs_diff(*other) <= u64::from(mode == "signal"));
    assert!(
        is_near && ours.len() - outer == theirs.len() && theirs.len() >= 4,
        "{mode}: {ours:x?} {theirs:x?}"
    );
}

fn native_frames_agree(compiler: &str, extension: &str) {
    let modules = format!("-J{}", env!("CARGO_TARGET_TMPDIR"));
    for build in ["-O0", "-O2 -fomit-frame-pointer", "-O2 -fno-omit-frame-pointer -fstack-clash-protection"] {
        let mut flags = Vec::from_iter(build.split(' ').chain(["-g", "-fPIE", "-pie"]));
        flags.extend((extension == "f90").then_some([&*modules, "-fno-inline"]).into_iter().flatten());
        let program = compile_with(compiler, &format!("workloads/stacks.{extension}"), &flags);
        for mode in
            ["sleep", "spin"].into_iter().chain(["signal", "array"].into_iter().filter(|_| extension == "c"))
        {
            let daemon = Daemon::start();
            let (_job, pid) = start(&daemon, own_user(), Command::new(&program).arg(mode));
            assert_agrees(&daemon, pid, mode, pid);
        }
        if extension == "c" {
            let daemon = Daemon::start();
            let (_job, pid) = start(&daemon, own_user(), Command::new(&program).arg("pointer"));
            let stack = stack_when(&daemon, pid, |stack| stack["running"] == false);
            assert!(!own_functions(&stack).contains(&"earlier"), "{stack}");
        }
    }
}

fn python_frames_agree(python: &str) {
    for mode in ["sleep", "spin"] {
        let daemon = Daemon::start();
        let (_job, pid) = start(
            &daemon,
            own_user(),
            Command::new(tools(python)).arg(repo("tests/workloads/stacks.py")).arg(mode),
        );
        let python_frames = |stack: &Value| {
            let frames = items(&stack["frames"]).iter().filter(|frame| frame["python"] == true);
            Vec::from_iter(frames.map(|it| format!("{} {}:{}", it["function"], it["file"], it["line"])))
        };
        let answer = wait_for("both threads", || {
            let answer = daemon.query(&["stacks", JOB]);
            let innermost = Vec::from_iter(
                items(&answer["stacks"]).iter().filter_map(|it| own_functions(it).first().copied()),
            );
            (innermost == ["innermost", "helper"]).then(|| answer.clone())
        });
        let dump = finish(Command::new(tools("venv/bin/py-spy")).args([
            "dump",
            "--json",
            "--pid",
            &pid.to_string(),
        ]));
        let dump: Value = serde_json::from_str(&dump.succeeded().stdout).unwrap();
        assert_eq!(items(&dump).len(), 2);
        for thread in items(&dump) {
            let theirs = items(&thread["frames"])
                .iter()
                .map(|it| format!("{} {}:{}", it["name"], it["filename"], it["line"]));
            let ours = &answer["stacks"][usize::from(thread["os_thread_id"] != pid)];
            assert_eq!(python_frames(ours), Vec::from_iter(theirs));
        }
        let helper = items(&answer["stacks"][1]["frames"]);
        assert!(
            helper[0]["module"] == "libc.so.6" && helper[helper.len() - 1]["module"] == "libc.so.6",
            "{answer:#}"
        );
        assert!(!answer.to_string().contains("notshown"));
    }
}

/// eu-stack cannot open a container's files, so it reads the same program outside.
fn frames_in_apptainer_agree(mode: &str) {
    let (directory, daemon) = (scratch(), Daemon::start());
    let program = compile("workloads/stacks.c", &["-g", "-fno-omit-frame-pointer", "-fPIE", "-pie"]);
    std::fs::create_dir_all(directory.path().join("root/usr")).unwrap();
    make_image(directory.path(), &program);
    let script = format!(
        "exec setpriv --reuid={NOBODY} --regid={NOBODY} --clear-groups env HOME=/tmp {} exec --no-home --pwd / image /program {mode}",
        Path::display(&tools("apptainer").canonicalize().unwrap().join("bin/apptainer"))
    );
    let (job, pid) = start(&daemon, NOBODY, &mut on_node(directory.path(), daemon.dir(), &script));
    let mut outside = Running::start(Command::new(&program).arg(mode));
    outside.read_line();
    let checked = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
        assert_agrees(&daemon, pid, mode, outside.pid())
    }));
    let inside = rustix::process::Pid::from_raw(pid.cast_signed()).unwrap();
    rustix::process::kill_process(inside, rustix::process::Signal::KILL).unwrap();
    drop(job);
    checked.unwrap();
}
