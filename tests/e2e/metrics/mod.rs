//! `/metrics`, read by hand and by a real Prometheus.

mod listener;
pub mod prometheus;
mod series;

use std::collections::BTreeMap;
use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::process::Command;

use libtest_mimic::Trial;

use crate::devices::fake_nvml::FakeNvml;
use crate::support::{Daemon, wait_for};

pub fn cases() -> Vec<Trial> {
    [listener::cases(), prometheus::cases(), series::cases()].into_iter().flatten().collect()
}

/// Gives the status and the body. HTTP/1.0 keeps the answer in one piece.
fn request(address: &str, line: &str, headers: &str) -> io::Result<(u16, String)> {
    let (mut stream, mut answer) = (TcpStream::connect(address)?, String::new());
    stream.write_all(format!("{line} HTTP/1.0\r\n{headers}\r\n").as_bytes())?;
    stream.read_to_string(&mut answer)?;
    let (head, body) = answer.split_once("\r\n\r\n").ok_or(io::ErrorKind::UnexpectedEof)?;
    Ok((head.split(' ').nth(1).unwrap().parse().unwrap(), body.to_owned()))
}

/// The address on which a daemon's log says that it serves metrics.
pub fn logged_address(log: impl Fn() -> String) -> String {
    wait_for("the address in the log", || {
        Some(log().split_once("http://")?.1.split_once("/metrics")?.0.to_owned())
    })
}

/// Each series, as it is written, with its value.
type Series = BTreeMap<String, f64>;

/// A daemon that serves metrics on a free port of the loopback interface.
pub struct Exporter {
    pub daemon: Daemon,
    address: String,
}

impl Exporter {
    /// With public job series.
    pub fn start(config: &str, adjust: impl FnOnce(&mut Command)) -> Self {
        Self::configured(&format!("metrics.public_jobs = true\n{config}"), adjust)
    }

    fn configured(config: &str, adjust: impl FnOnce(&mut Command)) -> Self {
        let daemon = Daemon::configured_with(config, |command| {
            adjust(command.args(["--metrics-listen", "127.0.0.1:0"]));
        });
        Self { address: logged_address(|| daemon.log()), daemon }
    }

    fn on(fake: &FakeNvml, config: &str) -> Self {
        Self::start(config, |command| _ = fake.script(command).arg("--nvml-library").arg(FakeNvml::library()))
    }

    pub fn page(&self) -> String {
        let (status, page) = request(&self.address, "GET /metrics", "").unwrap();
        assert_eq!(status, 200, "{page}");
        page
    }

    #[track_caller]
    pub fn when(&self, what: &str, accept: impl Fn(&Series) -> bool) -> Series {
        wait_for(what, || {
            let page = self.page();
            let samples = page.lines().filter(|line| !line.starts_with('#')).map(|line| {
                let (series, value) = line.rsplit_once(' ').unwrap();
                (series.to_owned(), value.parse().unwrap())
            });
            Some(samples.collect()).filter(&accept)
        })
    }
}
