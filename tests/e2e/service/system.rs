//! A real systemd, booted by `systemd-nspawn` from `.tools/systemd`. What it writes is gone when it ends.

use std::fs;
use std::path::Path;
use std::process::Command;

use rustix::process::{Pid, Signal, kill_process};

use crate::jobs::node::{Layout, Tree};
use crate::support::{Finished, Running, Value, finish, scratch, tools, wait_for};

/// The tree's own nspawn, on a `/run` of its own, so that the machine's systemd takes no part.
const BOOT: &str = r#"mount -t tmpfs none /run
    LD_LIBRARY_PATH=$(echo "$1"/usr/lib/*/systemd | tr ' ' :) SYSTEMD_NSPAWN_LOCK=0 exec "$1/usr/bin/systemd-nspawn" \
        --directory="$1" --volatile=overlay --bind="$2:/srv" --register=no --keep-unit --private-network \
        --link-journal=no --resolv-conf=off --timezone=off --console=passive --quiet --system-call-filter=perf_event_open \
        --boot systemd.unit=multi-user.target systemd.mask=console-getty.service"#;

pub struct System {
    init: String,
    _nspawn: Running,
    /// The booted system's `/srv`.
    shared: tempfile::TempDir,
    _cgroups: Tree,
}

impl System {
    pub fn boot() -> Self {
        let (cgroups, shared) = (Tree::new(Layout::Systemd), scratch());
        let mut command = Command::new("unshare");
        command.args(["--mount", "sh", "-ec", BOOT, "sh"]);
        command.arg(tools("systemd").canonicalize().unwrap()).arg(shared.path());
        let nspawn = Running::start(&mut cgroups.confine("machine", &command));
        let children = format!("/proc/{0}/task/{0}/children", nspawn.pid());
        let init = wait_for("systemd to listen", || {
            let listens = |pid: &&str| Path::new(&format!("/proc/{pid}/root/run/systemd/private")).exists();
            fs::read_to_string(&children).unwrap().split_whitespace().find(listens).map(str::to_owned)
        });
        let system = Self { init, _nspawn: nspawn, shared, _cgroups: cgroups };
        wait_for("the boot", || {
            system.try_sh("systemctl is-active multi-user.target").status.success().then_some(())
        });
        system
    }

    /// Copies a file to `/srv/NAME`.
    pub fn give(&self, file: &Path, name: &str) {
        finish(Command::new("install").arg(file).arg(self.shared.path().join(name))).succeeded();
    }

    /// A script that runs inside, as root.
    pub fn command(&self, script: &str) -> Command {
        let mut command = Command::new("nsenter");
        command.args(["--target", &self.init, "--mount", "--pid", "--net", "--uts", "--ipc", "--cgroup"]);
        command.args(["--root", "--wd", "/bin/sh", "-ec", script]);
        command.env_clear().env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin");
        command
    }

    pub fn try_sh(&self, script: &str) -> Finished {
        finish(&mut self.command(script))
    }

    /// What a script prints. It must succeed.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        let finished = self.try_sh(script);
        assert!(finished.status.success(), "{script}: {finished:#?}\n{}", self.journal(""));
        finished.stdout.trim_end().to_owned()
    }

    #[track_caller]
    pub fn query(&self, arguments: &str) -> Value {
        serde_json::from_str(&self.sh(&format!("gputally {arguments} --json"))).unwrap()
    }

    /// A property of the service.
    pub fn show(&self, property: &str) -> String {
        self.sh(&format!("systemctl show --value --property={property} gputally.service"))
    }

    /// The service's messages.
    pub fn journal(&self, filter: &str) -> String {
        self.try_sh(&format!("journalctl --output=cat --unit=gputally.service {filter}")).stdout
    }
}

impl Drop for System {
    /// systemd has a session of its own, so it would outlive nspawn. Its end is that of every process inside.
    fn drop(&mut self) {
        if let Some(init) = self.init.parse().ok().and_then(Pid::from_raw) {
            let _ = kill_process(init, Signal::KILL);
        }
    }
}
