//! No output and no file keeps a secret of a command line.

use std::fs;

use libtest_mimic::Trial;

use crate::support::{Daemon, case, finish, gputally, scratch};

pub fn cases() -> Vec<Trial> {
    vec![case!(a_run_passes_secrets_on_and_reports_none), case!(a_registered_command_is_masked)]
}

fn a_run_passes_secrets_on_and_reports_none() {
    let directory = scratch();
    let mut run = gputally();
    run.current_dir(directory.path()).args(["run", "--json", "a.json", "--html", "a.html", "--"]);
    let script = r#"API_KEY=sesame; echo "$2""#;
    let finished =
        finish(run.args(["sh", "-c", script, "sh", "--password", "open sesame", "--max-tokens", "5"]));
    assert_eq!(finished.stdout, "open sesame\n");
    let [json, html] =
        ["a.json", "a.html"].map(|name| fs::read_to_string(directory.path().join(name)).unwrap());
    for report in [finished.stderr, json, html] {
        assert!(report.contains("--password *** --max-tokens 5") && !report.contains("sesame"), "{report}");
    }
}

fn a_registered_command_is_masked() {
    let daemon = Daemon::start();
    let register = ["register", "lsf:1", "--user", "0", "--command", "fit db.password='open sesame' n=1"];
    finish(daemon.client().args(register)).succeeded();
    assert_eq!(daemon.query(&["report", "lsf:1"])["command"], "fit db.password='***' n=1");
}
