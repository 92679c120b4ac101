//! A process's life as the daemon sees it: how it is found, what it is doing, and how it ends.

use std::process::Command;

use libtest_mimic::Trial;
use rustix::process::Signal;

use crate::support::{
    Daemon, Need, Running, Value, case, compile_serial, finish, gputally, items, measure, number, scratch,
    wait_for,
};

pub fn cases() -> Vec<Trial> {
    vec![
        case!(a_blocked_rank_shows_its_call_and_keeps_its_totals_when_killed),
        case!(on_a_crowded_node_a_killed_rank_never_goes_back_to_an_older_state),
        case!(the_span_runs_from_init_to_finalize),
        case!(a_process_of_a_millisecond_is_counted),
        case!(an_end_without_exit_handlers_is_no_kill("_exit")),
        case!(an_end_without_exit_handlers_is_no_kill("_Exit")),
        case!(an_end_without_exit_handlers_is_no_kill("quick_exit")),
        case!(the_end_of_a_vforked_child_is_not_its_parents),
        case!(a_stopped_daemon_counts_what_came_and_went_meanwhile),
        case!(a_new_daemon_finds_a_hung_process_once_and_whole),
        case!(a_process_without_the_socket_is_found),
        case!(a_registration_without_a_descriptor_is_followed_up),
        case!(exec_ends_a_segment_and_closing_descriptors_does_not),
        case!(ends_are_seen_on_a_kernel_without_pidfds, Need::Program("strace")),
        case!(an_odd_name_is_kept_as_text),
        case!(a_process_in_a_pid_namespace_has_the_hosts_pid, Need::Root, Need::Program("unshare")),
        case!(a_session_is_a_job_for_each_user_and_resumes, Need::Root),
        case!(two_runs_with_one_pid_are_two_jobs, Need::Root, Need::Program("unshare")),
        case!(run_counts_every_process_and_lists_the_latest),
        case!(run_names_what_outlives_it_and_the_ranks_elsewhere),
        case!(a_second_daemon_is_refused_and_a_dead_ones_sockets_are_replaced),
    ]
}

/// `workloads/steps.c`, in a job that no other test shares: the daemon's run, or the step `session`.
pub fn steps(daemon: &Daemon, steps: &str) -> Command {
    let mut command = daemon.injected(compile_serial("workloads/steps.c"));
    command.args(steps.split(' '));
    if steps.contains("session") {
        command.env_remove("GPUTALLY_RUN");
    }
    command
}

/// Reads up to the next report of `step`, and gives its time in seconds.
pub fn reach(process: &mut Running, step: &str) -> f64 {
    loop {
        if let Some((_, time)) = process.read_line().split_once(' ').filter(|(name, _)| *name == step) {
            return time.parse().unwrap();
        }
    }
}

fn monotonic() -> f64 {
    let time = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
    time.tv_sec as f64 + time.tv_nsec as f64 / 1e9
}

pub fn has_ended(process: &Value) -> bool {
    process["state"] != "PROCESS_STATE_RUNNING"
}

fn in_recv_for(seconds: f64) -> impl Fn(&Value) -> bool {
    move |process| {
        let thread = &process["threads"][0];
        thread["call"] == "MPI_Recv" && number(&thread["stateSeconds"]) >= seconds
    }
}

fn processes_where(daemon: &Daemon, wanted: impl Fn(&Value) -> bool) -> Vec<Value> {
    items(&daemon.query(&["ps", "--all"])["processes"])
        .iter()
        .filter(|found| wanted(found))
        .cloned()
        .collect()
}

#[track_caller]
fn assert_between(what: &str, value: &Value, least: f64, most: f64) {
    const CLOCKS: f64 = 1e-3;
    assert!(
        (least - CLOCKS..=most + CLOCKS).contains(&number(value)),
        "{what}: {value} is not in {least}..{most}"
    );
}

fn a_blocked_rank_shows_its_call_and_keeps_its_totals_when_killed() {
    let daemon = Daemon::start();
    let mut rank = Running::start(&mut steps(&daemon, "init barrier recv"));
    let before_recv = reach(&mut rank, "barrier");
    let first = daemon.process_when(rank.pid(), in_recv_for(0.0));
    assert_eq!(first["threads"][0]["state"], "THREAD_STATE_MPI");
    let later =
        daemon.process_when(rank.pid(), in_recv_for(number(&first["threads"][0]["stateSeconds"]) + 0.3));
    assert_between("the age", &later["threads"][0]["stateSeconds"], 0.3, monotonic() - before_recv);

    rank.signal(Signal::KILL);
    let killed = daemon.process_when(rank.pid(), has_ended);
    assert_eq!(killed["state"], "PROCESS_STATE_KILLED");
    assert_eq!(number(&killed["host"]["mpiCalls"]), 2.0);
    for field in ["mpiSeconds", "usefulSeconds"] {
        assert!(number(&killed["host"][field]) >= number(&later["host"][field]), "{later} became {killed}");
    }
    assert!(number(&killed["host"]["mpiSeconds"]) >= 0.3);
}

/// With this many processes, threads' states are published between readings too.
fn on_a_crowded_node_a_killed_rank_never_goes_back_to_an_older_state() {
    let daemon = Daemon::start();
    // 64 at a time fit in the socket's backlog. With their descriptors closed, other tests' daemons do not find them.
    let gather = |_| {
        let mut group =
            Running::start(&mut steps(&daemon, &format!("{}barrier close wait", "fork ".repeat(6))));
        (0..64).for_each(|_| _ = reach(&mut group, "close"));
        daemon.process_when(group.pid(), |_| true);
        group
    };
    let _crowd: Vec<_> = (0..4).map(gather).collect();
    for _ in 0..6 {
        let mut rank = Running::start(&mut steps(&daemon, "barrier wait recv"));
        daemon.process_when(rank.pid(), |listed| listed["threads"][0]["state"] == "THREAD_STATE_USEFUL");
        rank.send_line("");
        daemon.process_when(rank.pid(), in_recv_for(0.0));
        rank.signal(Signal::KILL);
        daemon.process_when(rank.pid(), |listed| {
            assert!(has_ended(listed) || listed["threads"][0]["call"] == "MPI_Recv", "{listed:#}");
            has_ended(listed)
        });
    }
}

fn the_span_runs_from_init_to_finalize() {
    let daemon = Daemon::start();
    let script = "barrier wait init wait recv nap finalize barrier wait";
    let mut rank = Running::start(&mut steps(&daemon, script));
    let pid = rank.pid();
    let shows =
        |field: &'static str| move |found: &Value| found.pointer(field).is_some_and(|it| number(it) > 0.2);

    daemon.process_when(pid, shows("/elapsedSeconds"));
    rank.send_line("");
    let (before_init, after_init) = (reach(&mut rank, "wait"), reach(&mut rank, "init"));
    daemon.process_when(pid, shows("/mpi/outsideSeconds"));
    rank.send_line("");
    let before_recv = reach(&mut rank, "wait");
    daemon.process_when(pid, in_recv_for(0.2));
    rank.send_line("");
    let [after_recv, before_finalize, after_finalize] =
        ["recv", "nap", "finalize"].map(|step| reach(&mut rank, step));
    daemon.process_when(pid, shows("/totals/shutdownSeconds"));
    assert!(rank.wait().success());

    let ended = daemon.process_when(pid, has_ended);
    assert_eq!(ended["state"], "PROCESS_STATE_EXITED");
    assert_between(
        "the span",
        &ended["elapsedSeconds"],
        before_finalize - after_init,
        after_finalize - before_init,
    );
    assert_between("MPI time", &ended["host"]["mpiSeconds"], 0.2, after_recv - before_recv);
    assert_eq!(number(&ended["host"]["mpiCalls"]), 1.0, "the barriers are outside the span");
    assert!(number(&ended["totals"]["startupSeconds"]) > 0.2);
}

fn a_process_of_a_millisecond_is_counted() {
    let daemon = Daemon::start();
    for _ in 0..20 {
        let mut brief = Running::start(&mut steps(&daemon, "init barrier nap barrier finalize"));
        assert!(brief.wait().success());
        let seen = daemon.process_when(brief.pid(), has_ended);
        assert_eq!((number(&seen["host"]["mpiCalls"]), &seen["command"]), (2.0, &"steps".into()));
        assert!(number(&seen["host"]["usefulSeconds"]) >= 0.001);
    }
}

fn a_stopped_daemon_counts_what_came_and_went_meanwhile() {
    let daemon = Daemon::start();
    let started = monotonic();
    let mut victim = Running::start(&mut steps(&daemon, "barrier recv"));
    daemon.process_when(victim.pid(), in_recv_for(0.1));
    daemon.pause();

    let mut brief = Running::start(&mut steps(&daemon, "barrier nap barrier"));
    assert!(brief.wait().success());
    victim.signal(Signal::KILL);
    victim.wait();
    let both_dead = monotonic();
    std::thread::sleep(std::time::Duration::from_secs(1));
    daemon.process.signal(Signal::CONT);

    for (process, least) in [(&brief, 0.001), (&victim, 0.1)] {
        let seen = daemon.process_when(process.pid(), has_ended);
        assert_eq!(number(&seen["host"]["mpiCalls"]), 2.0);
        assert_between(
            "its life, without the daemon's pause",
            &seen["elapsedSeconds"],
            least,
            both_dead - started,
        );
    }
}

fn a_new_daemon_finds_a_hung_process_once_and_whole() {
    let mut first = Daemon::start();
    let mut hung = Running::start(&mut steps(&first, "init barrier barrier holder recv"));
    let before = first.process_when(hung.pid(), in_recv_for(0.3));
    first.process.signal(Signal::KILL);
    first.process.wait();

    let second = Daemon::start();
    let after = second.process_when(hung.pid(), |_| true);
    assert!(in_recv_for(0.3)(&after), "{after}");
    assert_eq!((number(&after["host"]["mpiCalls"]), &after["jobId"]), (3.0, &before["jobId"]));
    reach(&mut hung, "holder");
    let children = std::fs::read_to_string(format!("/proc/{0}/task/{0}/children", hung.pid())).unwrap();
    let holder: u32 = children.trim().parse().unwrap();
    second.process_when(hung.pid(), in_recv_for(number(&after["threads"][0]["stateSeconds"]) + 0.5));
    assert_eq!(
        processes_where(&second, |found| found["pid"] == hung.pid() || found["pid"] == holder).len(),
        1
    );
}

fn a_process_without_the_socket_is_found() {
    let daemon = Daemon::start();
    let process = Running::start(steps(&daemon, "barrier recv").env("GPUTALLY_SOCKETS", "/nonexistent"));
    assert_eq!(number(&daemon.process_when(process.pid(), in_recv_for(0.0))["host"]["mpiCalls"]), 2.0);
}

/// Under a low limit on open files the shim sends no descriptor. The process is an orphan, which
/// the sweep of `run` passes over, so only its message can lead to it.
fn a_registration_without_a_descriptor_is_followed_up() {
    let directory = scratch();
    let script = r#"ulimit -n 100; mkfifo go in; exec 3<>in
        ( (exec 3>&-; read -r _ <go; exec "$0" recv <in >/dev/null 2>&1) & )
        echo >go
        for _ in $(seq 1000); do
            grep -q memfd:gputally "/proc/$PPID/maps" && break
            sleep 0.05
        done"#;
    let mut shell = Command::new("sh");
    shell.args(["-c", script]).arg(compile_serial("workloads/steps.c"));
    let (job, _) = measure(shell.current_dir(directory.path()));
    assert_eq!(job["processes"][0]["command"], "steps", "{job}");
}

fn exec_ends_a_segment_and_closing_descriptors_does_not() {
    let daemon = Daemon::start();
    let mut process = Running::start(&mut steps(&daemon, "barrier close recv exec wait barrier recv"));
    let pid = process.pid();
    assert!(!has_ended(&daemon.process_when(pid, in_recv_for(0.3))));
    process.send_line("");
    let old = daemon.process_when(pid, has_ended);
    assert_eq!((&old["state"], number(&old["host"]["mpiCalls"])), (&"PROCESS_STATE_REPLACED".into(), 2.0));
    process.send_line("");
    daemon.process_when(pid, in_recv_for(0.0));
    assert_eq!(processes_where(&daemon, |found| found["pid"] == pid).len(), 2);
}

fn ends_are_seen_on_a_kernel_without_pidfds() {
    let mut daemon = Daemon::start();
    daemon.process.signal(Signal::TERM);
    daemon.process.wait();
    let (mut strace, trace) = (Command::new("strace"), daemon.dir().join("trace"));
    strace.args(["-f", "-e", "trace=pidfd_open", "-e", "inject=pidfd_open:error=ENOSYS", "-o"]).arg(&trace);
    strace.arg(gputally().get_program()).args(["daemon", "--runtime-dir"]).arg(daemon.dir());
    daemon.process = Running::start(strace.stderr(std::process::Stdio::null()));
    wait_for("the daemon", || finish(daemon.client().arg("jobs")).status.success().then_some(()));

    let mut heir = Running::start(&mut steps(&daemon, "barrier handover"));
    let victim = Running::start(&mut steps(&daemon, "barrier recv"));
    let has_waited = |thread: &Value| thread["call"] == "MPI_Recv" && number(&thread["stateSeconds"]) > 0.3;
    for process in [&heir, &victim] {
        let seen = daemon.process_when(process.pid(), |seen| {
            has_ended(seen) || items(&seen["threads"]).iter().any(has_waited)
        });
        assert!(!has_ended(&seen), "{seen}");
    }
    victim.signal(Signal::KILL);
    assert!(heir.wait().success());
    for (process, state) in [(&heir, "PROCESS_STATE_EXITED"), (&victim, "PROCESS_STATE_KILLED")] {
        let seen = daemon.process_when(process.pid(), has_ended);
        assert_eq!((&seen["state"], number(&seen["host"]["mpiCalls"])), (&state.into(), 2.0));
    }
    assert!(std::fs::read_to_string(trace).unwrap().contains("INJECTED"));
}

fn an_odd_name_is_kept_as_text() {
    let daemon = Daemon::start();
    let process = Running::start(steps(&daemon, "rename recv").env("GPUTALLY_SOCKETS", "/nonexistent"));
    assert_eq!(daemon.process_when(process.pid(), |_| true)["command"], "a) \u{fffd}\u{1b}[2J (");
}

fn a_process_in_a_pid_namespace_has_the_hosts_pid() {
    let daemon = Daemon::start();
    for sockets in [daemon.dir().join("shim.sock"), "/nonexistent".into()] {
        let mut command = daemon.injected("unshare");
        command.args(["--pid", "--fork", "--mount-proc", "--kill-child"]).env("GPUTALLY_SOCKETS", sockets);
        let mut outer =
            Running::start(command.arg(compile_serial("workloads/steps.c")).args(["barrier", "recv"]));
        reach(&mut outer, "barrier");
        let children = std::fs::read_to_string(format!("/proc/{0}/task/{0}/children", outer.pid())).unwrap();
        let pid = children.trim().parse().unwrap();
        assert_eq!(daemon.process_when(pid, in_recv_for(0.0))["threads"][0]["tid"], 1);
        assert!(outer.wait().success());
        assert_eq!(daemon.process_when(pid, has_ended)["state"], "PROCESS_STATE_EXITED");
    }
}

fn a_session_is_a_job_for_each_user_and_resumes() {
    let daemon = Daemon::start();
    let script =
        "session child barrier recv exit wait child nobody barrier barrier barrier recv exit barrier wait";
    let mut shell = Running::start(&mut steps(&daemon, script));
    let children = format!("/proc/{0}/task/{0}/children", shell.pid());
    let job_of_child = || {
        let pid = std::fs::read_to_string(&children).unwrap().trim().parse().unwrap();
        daemon.process_when(pid, in_recv_for(0.0))["jobId"].as_str().unwrap().to_owned()
    };
    let job_when = |id: &str, state: &str, calls: f64| {
        let wanted = |job: &Value| job["state"] == state && number(&job["host"]["mpiCalls"]) == calls;
        wait_for(state, || Some(daemon.query(&["report", id])).filter(wanted))
    };

    reach(&mut shell, "barrier");
    let roots = job_of_child();
    shell.send_line("");
    job_when(&roots, "JOB_STATE_ENDED", 2.0);
    shell.send_line("");
    reach(&mut shell, "nobody");
    let nobodys = job_of_child();
    assert_eq!(nobodys, format!("{roots}@65534"));
    shell.send_line("");
    assert_eq!(job_when(&nobodys, "JOB_STATE_ENDED", 4.0)["uid"], 65534);
    assert_eq!(number(&job_when(&roots, "JOB_STATE_RUNNING", 3.0)["processCount"]), 2.0);
}

fn two_runs_with_one_pid_are_two_jobs() {
    let daemon = Daemon::start();
    for (id, script) in [("run:1", &["barrier"][..]), ("run:1.2", &["barrier", "barrier"])] {
        let (model, mut contained) = (daemon.client(), Command::new("unshare"));
        contained.args(["--pid", "--fork", "--mount-proc"]).arg(model.get_program()).arg("run");
        contained.env_clear().envs(model.get_envs().filter_map(|(name, value)| Some((name, value?))));
        finish(contained.arg(compile_serial("workloads/steps.c")).args(script)).succeeded();
        let job = wait_for(id, || {
            let listed = daemon.query(&["jobs", "--all"]);
            items(&listed["jobs"])
                .iter()
                .find(|job| job["id"] == id && job["state"] == "JOB_STATE_ENDED")
                .cloned()
        });
        assert_eq!(number(&job["host"]["mpiCalls"]), script.len() as f64);
    }
}

fn run_counts_every_process_and_lists_the_latest() {
    const PROCESSES: usize = 1100;
    let mut parent = Command::new(compile_serial("workloads/steps.c"));
    parent.args(["child", "barrier", "nap", "exit"].repeat(PROCESSES));
    let (job, _) = measure(&parent);
    assert_eq!([&job["host"]["mpiCalls"], &job["processCount"]].map(number), [PROCESSES as f64; 2]);
    assert_eq!(items(&job["processes"]).len(), 1024);
}

fn run_names_what_outlives_it_and_the_ranks_elsewhere() {
    let directory = scratch();
    let script = r#"mkfifo in out; exec 3<>in 4<>out
        OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_SIZE=8 "$0" init barrier wait <>in >out 2>&1 3>&- 4>&- &
        read -r _ <&4; read -r _ <&4"#;
    let mut shell = Command::new("sh");
    shell.args(["-c", script]).arg(compile_serial("workloads/steps.c")).current_dir(directory.path());
    let (job, _) = measure(&shell);
    std::fs::write(directory.path().join("in"), "\n").unwrap();
    let kinds: Vec<_> = items(&job["unseen"]).iter().map(|unseen| &unseen["kind"]).collect();
    assert_eq!(kinds, ["UNSEEN_KIND_RANKS_ELSEWHERE", "UNSEEN_KIND_STILL_RUNNING"]);
    let figures =
        [&job["localRanks"], &job["totalRanks"], &job["processes"][0]["rank"], &job["host"]["mpiCalls"]];
    assert_eq!(figures.map(number), [1.0, 8.0, 5.0, 1.0]);
}

fn a_second_daemon_is_refused_and_a_dead_ones_sockets_are_replaced() {
    let mut first = Daemon::start();
    let daemon_in = |directory: &std::path::Path| {
        let mut command = gputally();
        command.arg("daemon").arg("--runtime-dir").arg(directory).stderr(std::process::Stdio::piped());
        command
    };
    for (directory, complaint) in
        [(first.dir().to_owned(), "another daemon"), (first.dir().join("x".repeat(100)), "107")]
    {
        let refused = finish(&mut daemon_in(&directory));
        assert!(!refused.status.success() && refused.stderr.contains(complaint), "{refused:?}");
    }
    first.query(&["jobs"]);

    first.process.signal(Signal::KILL);
    first.process.wait();
    let _second = Running::start(&mut daemon_in(first.dir()));
    wait_for("the second daemon", || finish(first.client().arg("jobs")).status.success().then_some(()));
    let process = Running::start(&mut steps(&first, "barrier"));
    first.process_when(process.pid(), has_ended);
}

fn states_after(steps: &str) -> Vec<Value> {
    let mut command = Command::new(compile_serial("workloads/steps.c"));
    let (job, _) = crate::support::measure_with(gputally(), command.args(steps.split(' ')));
    items(&job["processes"]).iter().map(|process| process["state"].clone()).collect()
}

fn an_end_without_exit_handlers_is_no_kill(end: &str) {
    assert_eq!(states_after(&format!("barrier child barrier {end} exit {end}")), ["PROCESS_STATE_EXITED"; 2]);
}

fn the_end_of_a_vforked_child_is_not_its_parents() {
    assert_eq!(states_after("barrier vfork kill"), ["PROCESS_STATE_KILLED"]);
}
