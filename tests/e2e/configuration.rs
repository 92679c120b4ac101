//! The configuration file, as the binary takes it. The daemon's unit tests cover its forms.

use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::Command;

use libtest_mimic::Trial;

use crate::support::{Daemon, Running, case, finish, gputally, repo, scratch, wait_for};

pub fn cases() -> Vec<Trial> {
    vec![
        case!(a_daemon_serves_where_its_file_says),
        case!(flags_beat_the_file),
        case!(the_state_follows_a_runtime_directory_that_is_not_the_default),
        case!(mistakes_stop_the_daemon_and_name_their_lines),
        case!(a_mistake_stops_run_before_its_command),
        case!(checking_does_not_disturb_a_running_daemon),
    ]
}

/// `gputally SUBCOMMAND --config FILE`, for a file with this text.
fn configured(subcommand: &str, folder: &Path, text: &str) -> Command {
    let file = folder.join("node.toml");
    std::fs::write(&file, text).unwrap();
    let mut command = gputally();
    command.env_remove("GPUTALLY_RUNTIME_DIR").arg(subcommand).arg("--config").arg(file);
    command
}

#[track_caller]
fn assert_in_force(command: &mut Command, lines: &[&str]) {
    let printed = finish(command.arg("--check")).succeeded().stdout;
    for line in lines {
        assert!(printed.lines().any(|found| found == *line), "no `{line}` in\n{printed}");
    }
}

fn a_daemon_serves_where_its_file_says() {
    let folder = scratch();
    let mut daemon = configured("daemon", folder.path(), "\u{feff}# Windows\r\nruntime_dir = 'run'\r\n");
    let _daemon = Running::start(daemon.stderr(std::process::Stdio::null()));
    wait_for("the socket", || UnixStream::connect(folder.path().join("run/api.sock")).ok());
}

fn flags_beat_the_file() {
    let folder = scratch();
    let text = "runtime_dir = '/a'\nstate_dir = '/b'\noperators_group = 'no such group'\n\
                devices = { sysfs = '/nonexistent', nvml_library = '/c' }\nverdicts.window = '1.5m'";
    let mut command = configured("daemon", folder.path(), text);
    command.args(["--operators-group", "7", "--sysfs", "/"]);
    assert_in_force(
        &mut command,
        &[r#"runtime_dir = "/a""#, r#"state_dir = "/b""#, r#"devices.nvml_library = "/c""#],
    );

    let mut command = configured("daemon", folder.path(), text);
    command.args(["--operators-group", "7", "--sysfs", "/", "--state-dir", "/e", "--nvml-library", "/f"]);
    let expected = [
        r#"runtime_dir = "/d""#,
        r#"state_dir = "/e""#,
        r#"operators_group = "7""#,
        r#"devices.sysfs = "/""#,
        r#"devices.nvml_library = "/f""#,
        r#"verdicts.window = "1m 30s""#,
    ];
    assert_in_force(command.args(["--runtime-dir", "/d"]), &expected);
}

fn the_state_follows_a_runtime_directory_that_is_not_the_default() {
    let folder = scratch();
    let example = std::fs::read_to_string(repo("deploy/gputally.toml")).unwrap();
    let defaults = [r#"runtime_dir = "/run/gputally""#, r#"state_dir = "/var/lib/gputally""#];
    assert_in_force(&mut configured("daemon", folder.path(), &example), &defaults);

    let elsewhere = folder.path().join("elsewhere");
    let mut command = configured("daemon", folder.path(), "");
    assert_in_force(
        command.env("GPUTALLY_RUNTIME_DIR", &elsewhere),
        &[&format!("state_dir = {elsewhere:?}")],
    );
    assert!(!elsewhere.exists());
}

fn mistakes_stop_the_daemon_and_name_their_lines() {
    let folder = scratch();
    for (text, expected) in [
        (
            "[verdicts]\nstal_after = 1\nwindow = 'soon'",
            &["line 2: ", "stall_after", "line 3: ", "'soon'"][..],
        ),
        ("\noperators_group = 'no such group'", &["line 2: ", "groupadd"]),
        ("\n[devices]\nsysfs = '/nonexistent'", &["line 3: ", "no such directory"]),
        ("\"\\u001b[2J\" = 1", &["line 1: "]),
    ] {
        let mut command = configured("daemon", folder.path(), text);
        let finished = finish(command.arg("--runtime-dir").arg(folder.path().join("run")));
        assert_eq!(finished.status.code(), Some(1));
        assert!(finished.stderr.lines().all(|line| line.contains("node.toml, line ")), "{finished:?}");
        assert!(expected.iter().all(|words| finished.stderr.contains(words)), "{finished:?}");
        assert!(!finished.stderr.contains('\u{1b}') && !folder.path().join("run").exists());
    }
    for (path, cause) in
        [("/nonexistent.toml", "No such file"), ("/", "Is a directory"), ("/dev/zero", "1 MiB")]
    {
        let finished = finish(gputally().args(["daemon", "--check", "--config", path]));
        assert!(finished.status.code() == Some(1) && finished.stderr.contains(cause), "{finished:?}");
    }
}

fn a_mistake_stops_run_before_its_command() {
    let folder = scratch();
    let run = |text| finish(configured("run", folder.path(), text).args(["--", "echo", "ran"]));
    let refused = run("verdicts.idle_below = 5");
    assert_eq!((refused.status.code(), refused.stdout.as_str()), (Some(125), ""));
    assert!(refused.stderr.contains("line 1: verdicts.idle_below cannot be 5"), "{refused:?}");

    // The node's keys are not for `run`.
    assert_eq!(run("operators_group = 'no such group'\nstate_dir = 'state'").succeeded().stdout, "ran\n");
    assert!(!folder.path().join("state").exists());
}

fn checking_does_not_disturb_a_running_daemon() {
    let daemon = Daemon::configured("verdicts.window = 7");
    let mut check = daemon.client();
    check.arg("daemon").arg("--config").arg(daemon.config_file());
    assert_in_force(&mut check, &[r#"verdicts.window = "7s""#]);
    assert!(daemon.query(&["jobs"]).is_object());
}
