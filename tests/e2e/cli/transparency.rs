//! A command under `run` behaves as it does alone.

use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::process::Command;

use libtest_mimic::Trial;
use rustix::process::Signal;

use super::{assert_fails, run, shell};
use crate::support::{Need, Running, case, compile, finish, scratch};

const HEADING: &str = "gputally: job run:";

pub fn cases() -> Vec<Trial> {
    vec![
        case!(streams_arguments_and_status_are_the_commands),
        case!(the_command_inherits_what_run_did("exec")),
        case!(the_command_inherits_what_run_did("ulimit -Sn 100; umask 27; exec 0<&- 7</dev/null; exec")),
        case!(the_command_inherits_what_run_did(
            "exec env --ignore-signal=PIPE,CHLD,HUP --block-signal=TERM,PROF"
        )),
        case!(death_by_a_signal_is_passed_on_without_a_core(libc::SIGSEGV)),
        case!(death_by_a_signal_is_passed_on_without_a_core(libc::SIGPIPE)),
        case!(death_by_a_signal_is_passed_on_without_a_core(libc::SIGKILL)),
        case!(a_signal_arrives_once_whether_sent_to_run_or_its_group),
        case!(control_c_reaches_the_command_and_leaves_the_report, Need::Program("script")),
        case!(a_command_that_cannot_start_gets_a_shells_status),
        case!(a_full_error_stream_does_not_change_the_status),
        case!(any_tmpdir_will_do_and_is_left_clean),
    ]
}

fn streams_arguments_and_status_are_the_commands() {
    let script = r#"printf 'in\377' | "$0" run sh -c 'od -An -tx1; printf "%s|" "$@"; echo err >&2; exit 42' - --json '' -h"#;
    let finished = finish(&mut shell(script));
    assert_eq!((finished.status.code(), finished.stdout.as_str()), (Some(42), " 69 6e ff\n--json||-h|"));
    assert!(finished.stderr.starts_with(&format!("err\n\n{HEADING}")), "{}", finished.stderr);
}

fn the_command_inherits_what_run_did(set_up: &str) {
    for probe in
        ["grep -hE '^(Sig(Ign|Blk)|Umask|Max)' /proc/self/status /proc/self/limits", "ls /proc/self/fd"]
    {
        let [alone, wrapped] =
            ["", r#""$0" run --"#].map(|wrapper| finish(&mut shell(&format!("{set_up} {wrapper} {probe}"))));
        assert_eq!(wrapped.succeeded().stdout, alone.succeeded().stdout);
    }
}

fn death_by_a_signal_is_passed_on_without_a_core(signal: i32) {
    let script =
        format!(r#"ulimit -Sc "$(ulimit -Hc)"; exec "$0" run sh -c 'ulimit -c 0; kill -{signal} $$'"#);
    let finished = finish(shell(&script).current_dir(scratch().path()));
    assert_eq!((finished.status.signal(), finished.status.core_dumped()), (Some(signal), false));
    assert!(finished.stderr.contains(HEADING), "{}", finished.stderr);
}

fn a_signal_arrives_once_whether_sent_to_run_or_its_group() {
    let log = tempfile::NamedTempFile::new().unwrap();
    let mut command = run(&[]);
    let mut job =
        Running::start(command.arg(compile("workloads/signals.c", &[])).stderr(log.reopen().unwrap()));
    assert_eq!(job.read_line(), "ready");
    // Real-time signals queue, lowest first, so a second copy of one would be the next line.
    let (low, high) = (libc::SIGRTMIN() + 2, libc::SIGRTMIN() + 3);
    for (signal, group) in [(libc::SIGUSR1, ""), (low, "-"), (high, "")] {
        finish(&mut shell(&format!("kill -{signal} {group}{}", job.pid()))).succeeded();
        assert_eq!(job.read_line(), signal.to_string());
    }
    job.signal(Signal::TERM);
    assert_eq!(job.wait().signal(), Some(libc::SIGTERM));
    assert!(fs::read_to_string(log.path()).unwrap().contains(HEADING));
}

fn control_c_reaches_the_command_and_leaves_the_report() {
    let mut command =
        shell(r#"SHELL=/bin/sh BINARY=$0 exec script -qec 'exec "$BINARY" run "$PROGRAM"' /dev/null"#);
    let mut terminal = Running::start(command.env("PROGRAM", compile("workloads/signals.c", &[])));
    assert_eq!(terminal.read_line(), "ready");
    terminal.send_line("\x03");
    while !terminal.read_line().contains(HEADING) {}
    assert_eq!(terminal.wait().code(), Some(7));
}

fn a_command_that_cannot_start_gets_a_shells_status() {
    let directory = scratch();
    let attempt = |program| finish(run(&[program]).current_dir(&directory));
    assert_fails(&attempt("no-such-program"), 127, &["cannot run no-such-program", "PATH"]);
    fs::write(directory.path().join("script"), "#!/no/such/interpreter\n").unwrap();
    assert_fails(&attempt("./script"), 126, &["cannot run ./script", "Permission denied"]);
    finish(Command::new("install").args(["script", "runnable"]).current_dir(&directory)).succeeded();
    assert_fails(&attempt("./runnable"), 127, &["interpreter"]);
}

fn a_full_error_stream_does_not_change_the_status() {
    assert_eq!(finish(&mut shell(r#""$0" run sh -c 'exit 3' 2>/dev/full"#)).status.code(), Some(3));
}

fn any_tmpdir_will_do_and_is_left_clean() {
    let directory = scratch();
    for name in ["plain", "a:b", &"long".repeat(40)] {
        let tmpdir = directory.path().join(name);
        fs::create_dir(&tmpdir).unwrap();
        let mut command =
            run(&["sh", "-c", r#"echo "$GPUTALLY_SOCKETS"; test -S "${GPUTALLY_SOCKETS%%:*}""#]);
        let sockets = finish(command.env("TMPDIR", &tmpdir)).succeeded().stdout;
        let (private, node) = sockets.trim_end().split_once(':').unwrap();
        assert_eq!(node, "/nonexistent/shim.sock");
        assert!(!std::path::Path::new(private).parent().unwrap().exists());
    }
}
