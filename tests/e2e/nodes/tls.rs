//! Who gets in over TCP, and what they may do.

use std::net::TcpStream;
use std::process::Command;

use libtest_mimic::Trial;

use super::{OPENSSL, Site, address};
use crate::api::{GRPCURL, NEEDS_GRPCURL, waiting_rank};
use crate::support::*;

pub fn cases() -> Vec<Trial> {
    vec![
        case!(only_a_signed_certificate_gets_in_and_only_a_listed_one_changes, OPENSSL, NEEDS_GRPCURL),
        case!(a_revoked_certificate_is_refused_without_a_restart, OPENSSL),
        case!(unusable_certificates_stop_the_start_with_their_cause, OPENSSL),
    ]
}

fn only_a_signed_certificate_gets_in_and_only_a_listed_one_changes() {
    let (site, elsewhere) = (Site::new(), Site::new());
    let daemon = Daemon::configured(&site.config());
    let ((_rank, job), address) = (waiting_rank(&daemon, "init"), address(&daemon));
    // A peer that says nothing holds up no other.
    let _silent = TcpStream::connect(&address).unwrap();
    let call = |holder: Option<(&Site, &str)>, method: &str, request: &str| {
        let mut command = Command::new(tools(GRPCURL));
        command.args([
            "-connect-timeout",
            if holder.is_some_and(|it| std::ptr::eq(it.0, &site)) { "60" } else { "2" },
        ]);
        command.arg("-cacert").arg(site.file("ca.pem")).args(["-d", request]);
        if let Some((site, name)) = holder {
            command.arg("-cert").arg(site.file(&format!("{name}.pem")));
            command.arg("-key").arg(site.file(&format!("{name}.key")));
        }
        finish(command.arg(&address).arg(format!("gputally.v1.NodeService/{method}")))
    };
    assert!(call(Some((&site, "reader")), "ListJobs", "{}").succeeded().stdout.contains(&job));
    for holder in [None, Some((&elsewhere, "operator"))] {
        let answer = call(holder, "ListJobs", "{}");
        assert!(!answer.status.success() && answer.stdout.is_empty(), "{answer:?}");
    }
    let plain = ["-plaintext", "-connect-timeout", "2", &address, "list"];
    assert!(!finish(Command::new(tools(GRPCURL)).args(plain)).status.success());
    wait_for("the log", || daemon.log().contains("refused a TLS client at 127.0.0.1").then_some(()));

    let registration = r#"{"id": "remote:1", "uid": 0}"#;
    for (method, request) in [
        ("RegisterJob", registration),
        ("EndJob", r#"{"id": "remote:1"}"#),
        ("ReclaimDrivers", "{}"),
        ("GetStacks", &format!(r#"{{"job_id": "{job}"}}"#)),
    ] {
        let refused = call(Some((&site, "reader")), method, request).stderr;
        assert!(refused.contains("PermissionDenied") && refused.contains("tcp.operators"), "{refused}");
        call(Some((&site, "operator")), method, request).succeeded();
    }

    let ask = |mut command: Command| finish(command.args([&job, "--nodes", &address])).stderr;
    assert!(ask(elsewhere.report("reader")).contains("TLS failed"));
    let mut stranger = elsewhere.report("reader");
    stranger.env("GPUTALLY_CA", site.file("ca.pem"));
    let said = ask(stranger);
    assert!(said.contains("the daemon refused the certificate"), "{said}");
}

fn a_revoked_certificate_is_refused_without_a_restart() {
    let site = Site::new();
    let database = "[ca]\ndefault_ca = own\n[own]\ndatabase = index\ncrlnumber = number\ndefault_md = sha256\ndefault_crl_days = 2\ncrl_extensions = more\n[more]\nauthorityKeyIdentifier = keyid\n";
    for (name, text) in [("ca.cnf", database), ("index", ""), ("number", "01\n")] {
        std::fs::write(site.file(name), text).unwrap();
    }
    let authority =
        |words: &str| site.openssl(&format!("ca -config ca.cnf -cert ca.pem -keyfile ca.key {words}"));
    authority("-gencrl -out revoked.pem");
    let daemon = Daemon::configured(&format!("{}revoked = {:?}", site.config(), site.file("revoked.pem")));
    let (_rank, job) = waiting_rank(&daemon, "init");
    let ask = |name| finish(site.report(name).args([&job, "--nodes", &address(&daemon)]));
    ask("reader").succeeded();
    authority("-revoke reader.pem");
    authority("-gencrl -out revoked.pem");
    wait_for("the refusal", || ask("reader").stderr.contains("Revoked").then_some(()));
    ask("operator").succeeded();
}

fn unusable_certificates_stop_the_start_with_their_cause() {
    let site = Site::new();
    for (old, new, cause) in [
        ("authority =", "#", "tcp.authority must be set"),
        ("node.key", "reader.key", "reader.key as the certificate's key"),
        ("node.key", "node.pem", "node.pem as a private key"),
        ("ca.pem", "none.pem", "No such file"),
    ] {
        std::fs::write(site.file("config"), site.config().replace(old, new)).unwrap();
        for mode in [&["--check"][..], &[]] {
            let mut command = gputally();
            command.arg("daemon").args(mode).arg("--config").arg(site.file("config"));
            let refused = finish(command.arg("--runtime-dir").arg(site.file("run")));
            assert!(refused.status.code() == Some(1) && refused.stderr.contains(cause), "{refused:?}");
        }
    }
}
