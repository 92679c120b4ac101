//! The port: when it is open, to whom, and what clients cannot do to it.

use std::io::Write;
use std::net::{TcpListener, TcpStream};

use libtest_mimic::Trial;

use super::{Exporter, request};
use crate::api::waiting_rank;
use crate::support::{Daemon, case, finish, gputally, scratch, wait_for};

pub fn cases() -> Vec<Trial> {
    vec![
        case!(no_port_is_open_unless_asked_for),
        case!(a_token_keeps_others_out),
        case!(without_a_token_no_series_names_a_job),
        case!(a_bad_address_or_token_stops_the_daemon),
        case!(idle_and_odd_clients_cost_nothing_lasting),
    ]
}

fn descriptors(daemon: &Daemon) -> Vec<String> {
    let all = std::fs::read_dir(format!("/proc/{}/fd", daemon.process.pid())).unwrap().flatten();
    all.filter_map(|entry| Some(std::fs::read_link(entry.path()).ok()?.display().to_string())).collect()
}

fn tcp_sockets(daemon: &Daemon) -> usize {
    let own = descriptors(daemon);
    let tables =
        ["tcp", "tcp6"].map(|name| std::fs::read_to_string(format!("/proc/net/{name}")).unwrap_or_default());
    let inodes =
        tables.iter().flat_map(|table| table.lines()).filter_map(|line| line.split_whitespace().nth(9));
    inodes.filter(|inode| own.contains(&format!("socket:[{inode}]"))).count()
}

fn no_port_is_open_unless_asked_for() {
    let (silent, asked) = (Daemon::start(), Daemon::configured("metrics.listen = 0"));
    wait_for("the port", || {
        (tcp_sockets(&asked) == 1 && asked.log().contains("http://127.0.0.1:")).then_some(())
    });
    silent.query(&["gpus"]);
    assert_eq!(tcp_sockets(&silent), 0);
}

fn a_token_keeps_others_out() {
    let directory = scratch();
    let file = directory.path().join("token");
    std::fs::write(&file, "sesame\n").unwrap();
    let exporter =
        Exporter::configured(&format!("metrics.listen = 0\nmetrics.token_file = {file:?}"), |_| {});
    for (given, expected) in
        [("Bearer sesame", 200), ("", 401), ("Bearer ", 401), ("Bearer sesam", 401), ("Basic sesame", 401)]
    {
        let headers = if given.is_empty() { String::new() } else { format!("Authorization: {given}\r\n") };
        let (status, body) = request(&exporter.address, "GET /metrics", &headers).unwrap();
        assert_eq!((status, body.contains("gputally_jobs")), (expected, expected == 200), "{given}");
    }
    assert!(doctor_output(&exporter.daemon).contains("every user can read the token"));
}

fn doctor_output(daemon: &Daemon) -> String {
    let doctor = finish(daemon.client().args(["doctor", "--json", "--config"]).arg(daemon.config_file()));
    serde_json::from_str::<serde_json::Value>(&doctor.stdout).unwrap()["checks"][0].to_string()
}

fn without_a_token_no_series_names_a_job() {
    let exporter = Exporter::configured("metrics.listen = 0", |_| {});
    let (_rank, id) = waiting_rank(&exporter.daemon, "init");
    exporter.when("the rank", |all| all["gputally_segments_accepted_total"] > 0.0);
    let page = exporter.page();
    for sign in [&id, "gputally_job_", "gputally_jobs{", "uid=", "command="] {
        assert!(!page.contains(sign), "{sign} in {page}");
    }
    for told in [exporter.daemon.log(), doctor_output(&exporter.daemon)] {
        assert!(told.contains("no job series") && told.contains("metrics.public_jobs"), "{told}");
    }
}

fn a_bad_address_or_token_stops_the_daemon() {
    let (directory, taken) = (scratch(), TcpListener::bind("127.0.0.1:0").unwrap());
    std::fs::write(directory.path().join("blank"), "\n").unwrap();
    for (config, expected) in [
        (format!("listen = '{}'", taken.local_addr().unwrap()), "in use"),
        ("listen = '127.0.0.1'".to_owned(), "line 2"),
        ("listen = 0\ntoken_file = 'missing'".to_owned(), "missing: No such file"),
        ("listen = 0\ntoken_file = 'blank'".to_owned(), "one word"),
    ] {
        let file = directory.path().join("config");
        std::fs::write(&file, format!("[metrics]\n{config}")).unwrap();
        let finished = finish(
            gputally().arg("daemon").arg("--config").arg(&file).arg("--runtime-dir").arg(directory.path()),
        );
        assert!(!finished.status.success() && finished.stderr.contains(expected), "{finished:?}");
        let checked = finish(gputally().args(["daemon", "--check", "--config"]).arg(&file));
        assert_eq!(checked.status.success(), expected == "in use", "{checked:?}");
    }
}

fn idle_and_odd_clients_cost_nothing_lasting() {
    let exporter = Exporter::start("", |_| {});
    assert_eq!(request(&exporter.address, "GET /", "").unwrap().0, 404);
    assert_eq!(request(&exporter.address, "POST /metrics", "").unwrap().0, 405);
    let huge = request(&exporter.address, "GET /metrics", &format!("A: {}\r\n", "a".repeat(100_000)));
    assert!(!matches!(huge, Ok((200, _))));

    let idlers = (0..120).map(|_| {
        let mut stream = TcpStream::connect(&exporter.address).unwrap();
        stream.write_all(b"GET /metrics HTTP/1.1\r\nHost: slow").unwrap();
        stream
    });
    let _idlers: Vec<_> = idlers.collect();
    let dropped =
        |count| exporter.when("drops", |all| all["gputally_metrics_connections_dropped_total"] >= count);
    dropped(56.0);
    assert!(tcp_sockets(&exporter.daemon) <= 1 + 64);
    exporter.daemon.query(&["jobs"]);
    dropped(120.0);
    wait_for("the idlers' sockets to be closed", || (tcp_sockets(&exporter.daemon) == 1).then_some(()));
}
