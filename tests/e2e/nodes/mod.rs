//! Several nodes: gRPC over TCP, and merged reports. Each node is a daemon on the loopback address.

mod merging;
mod mismatches;
mod tls;

use std::path::PathBuf;
use std::process::Command;

use libtest_mimic::Trial;

use crate::support::{Daemon, Need, finish, gputally, scratch, wait_for};

pub const OPENSSL: Need = Need::Program("openssl");

pub fn cases() -> Vec<Trial> {
    [merging::cases(), mismatches::cases(), tls::cases()].into_iter().flatten().collect()
}

/// An authority, and the certificates that it has signed: `node`, `reader` and `operator`.
pub struct Site(tempfile::TempDir);

impl Site {
    pub fn new() -> Self {
        let site = Self(scratch());
        site.make("ca", "");
        site.sign("node", "-addext subjectAltName=IP:127.0.0.1");
        ["reader", "operator"]
            .into_iter()
            .for_each(|name| site.sign(name, "-addext subjectAltName=DNS:client"));
        site
    }

    fn sign(&self, name: &str, more: &str) {
        self.make(name, &format!("-CA ca.pem -CAkey ca.key -addext basicConstraints=CA:FALSE {more}"));
    }

    fn make(&self, name: &str, more: &str) {
        let new = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2";
        self.openssl(&format!("{new} -subj /CN={name} -keyout {name}.key -out {name}.pem {more}"));
    }

    fn openssl(&self, words: &str) {
        finish(Command::new("openssl").args(words.split_whitespace()).current_dir(self.0.path())).succeeded();
    }

    fn file(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// A `[tcp]` section, to which more keys can be added.
    pub fn config(&self) -> String {
        let files = [
            ("certificate", "node.pem"),
            ("key", "node.key"),
            ("authority", "ca.pem"),
            ("operators", "operator.pem"),
        ];
        let keys = files.map(|(key, name)| format!("{key} = {:?}\n", self.file(name)));
        format!("[tcp]\nlisten = \"127.0.0.1:0\"\n{}", keys.concat())
    }

    /// `gputally report`, with one of this site's certificates.
    pub fn report(&self, name: &str) -> Command {
        let mut command = gputally();
        command.arg("report").env("GPUTALLY_CA", self.file("ca.pem"));
        command
            .env("GPUTALLY_CERT", self.file(&format!("{name}.pem")))
            .env("GPUTALLY_KEY", self.file(&format!("{name}.key")));
        command
    }
}

pub fn address(daemon: &Daemon) -> String {
    wait_for("the port", || {
        Some(daemon.log().split_once("serving TLS on ")?.1.split_once('\n')?.0.to_owned())
    })
}
