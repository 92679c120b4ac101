//! The hooks by themselves, with the variables that Slurm gives them.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, lchown, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;

use libtest_mimic::Trial;
use rustix::process::Signal;

use super::{NOBODY, report};
use crate::jobs::has_ended;
use crate::jobs::node::as_user;
use crate::support::{Daemon, Need, case, finish, gputally, items, scratch, shim, wait_for};

pub fn cases() -> Vec<Trial> {
    vec![
        case!(a_task_gets_the_shim_once_beside_other_tools),
        case!(a_task_or_the_site_chooses_the_level),
        case!(a_stuck_daemon_holds_up_no_hook, Need::Root),
        case!(a_directory_that_hangs_holds_up_no_hook, Need::Root, Need::File("/dev/fuse")),
        case!(each_run_of_a_job_has_one_report, Need::Root),
        case!(a_job_that_is_requeued_while_the_daemon_is_down_keeps_each_run, Need::Root),
        case!(a_full_disk_only_delays_a_report, Need::Root),
        case!(an_owner_cannot_lead_root_astray, Need::Root),
        case!(a_spool_that_others_can_write_is_not_used, Need::Root),
        case!(no_other_user_can_read_the_spool, Need::Root, Need::Program("setpriv")),
    ]
}

/// The TaskProlog's lines, less those for Apptainer.
fn task_lines(config: &str, variables: &[(&str, &str)]) -> Vec<String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, config).unwrap();
    let mut command = gputally();
    command.env_clear().envs(variables.iter().copied()).args(["slurm", "task-prolog", "--shim"]).arg(shim());
    let lines = finish(command.arg("--config").arg(file.path())).succeeded().stdout;
    let lines = lines.replace(shim().to_str().unwrap(), "SHIM");
    lines.lines().filter(|line| !line.contains("APPTAINERENV_")).map(str::to_owned).collect()
}

fn a_task_gets_the_shim_once_beside_other_tools() {
    let others = [
        ("LD_PRELOAD", "libm.so.6:/old/libgputally.so"),
        ("OPENCL_LAYERS", "/a.so\nexport PATH=/"),
        ("CUDA_INJECTION64_PATH", "/nsys.so"),
    ];
    let expected = [
        "export LD_PRELOAD=SHIM:libm.so.6",
        "export NCCL_SET_THREAD_NAME=1",
        "export GPUTALLY_CUDA_HIP_LEVEL=states",
    ];
    assert_eq!(task_lines("", &others), expected);
    let missing = finish(gputally().args(["slurm", "task-prolog", "--shim", "/no/libgputally.so"]));
    assert!(missing.stdout.is_empty() && missing.stderr.contains("/no/libgputally.so"), "{missing:?}");
}

fn a_task_or_the_site_chooses_the_level() {
    let shim = shim();
    let inherited = format!("{}:libm.so.6", shim.display());
    for level in ["off", "0"] {
        let variables = [
            ("GPUTALLY_LEVEL", level),
            ("LD_PRELOAD", &inherited),
            ("OPENCL_LAYERS", shim.to_str().unwrap()),
        ];
        assert_eq!(task_lines("", &variables)[..2], ["export LD_PRELOAD=libm.so.6", "unset OPENCL_LAYERS"]);
    }
    let config = "[slurm]\ninject = false\ncuda_hip_level = 'full'";
    assert_eq!(task_lines(config, &[]), ["export GPUTALLY_CUDA_HIP_LEVEL=full"]);
    let mistyped = "[slurm]\ninject = false\ncuda_hip = 'full'";
    assert_eq!(task_lines(mistyped, &[]), ["export GPUTALLY_CUDA_HIP_LEVEL=states"]);
    for config in [config, mistyped] {
        assert_eq!(task_lines(config, &[("GPUTALLY_LEVEL", "states")])[0], "export LD_PRELOAD=SHIM");
    }
}

struct HookNode {
    daemon: Daemon,
    directory: tempfile::TempDir,
}

impl HookNode {
    /// `reports` is the report directory, within the site's.
    fn new(reports: &str) -> Self {
        let directory = scratch();
        let config = format!(
            "[slurm]\nspool_dir = '{0}/spool'\nreport_dir = '{0}/{reports}'",
            directory.path().display()
        );
        Self { daemon: Daemon::configured(&config), directory }
    }

    fn path(&self, path: &str) -> PathBuf {
        self.directory.path().join(path)
    }

    fn command(&self, hook: &str, job: u32) -> Command {
        let mut command = self.daemon.client();
        command.args(["slurm", hook, "--config"]).arg(self.daemon.config_file());
        command.envs(["SLURM_JOB_UID", "SLURM_JOB_GID"].map(|name| (name, NOBODY.to_string())));
        command.envs([("SLURM_JOB_USER", "nobody"), ("SLURMD_NODENAME", "n1"), ("SLURM_JOB_NUM_NODES", "3")]);
        // The daemon has no such device, which must not cost the job its report.
        command.env("SLURM_JOB_ID", job.to_string()).env("SLURM_JOB_GPUS", "200");
        command
    }

    /// A script with mounts of its own, whose `$0` is the report directory and whose `$@` is the Epilog.
    fn epilog_under(&self, script: &str, job: u32) -> Command {
        let (epilog, mut command) = (self.command("epilog", job), Command::new("unshare"));
        command.args(["--mount", "sh", "-c", script]).arg(self.path("reports"));
        command.arg(epilog.get_program()).args(epilog.get_args());
        command.envs(epilog.get_envs().filter_map(|(name, value)| Some((name, value?))));
        command
    }

    /// Runs both hooks. Like slurmd, it waits until their output is closed.
    fn run_job(&self, job: u32) {
        for hook in ["prolog", "epilog"] {
            finish(&mut self.command(hook, job)).succeeded();
        }
    }

    fn log(&self) -> String {
        fs::read_to_string(self.path("spool/log")).unwrap_or_default()
    }

    fn notes(&self) -> usize {
        gputally_daemon::spool::list(&self.path("spool")).unwrap().len()
    }

    fn wait_until_through(&self) {
        wait_for("the spool to empty", || (self.notes() == 0).then_some(()));
    }
}

fn a_stuck_daemon_holds_up_no_hook() {
    let site = HookNode::new("reports");
    site.daemon.pause();
    site.run_job(910_001);
    assert_eq!(site.log(), "", "the hook came back before its worker gave up on the daemon");
    site.daemon.process.signal(Signal::CONT);
    finish(&mut site.command("flush", 0)).succeeded();
    let job = report(&site.path("reports/910001/n1.json"));
    assert!(has_ended(&job) && job["totalNodes"] == 3 && job["uid"] == NOBODY, "{job:#}");
}

/// A FUSE mount whose server never answers hangs every caller, as a lost NFS server does.
fn a_directory_that_hangs_holds_up_no_hook() {
    const SCRIPT: &str = r#"exec 7<>/dev/fuse
        mount -i -t fuse -o fd=7,rootmode=40000,user_id=0,group_id=0,allow_other hung "$0" || exit
        "$@" 7<&- && echo back && read _"#;
    let site = HookNode::new("reports");
    fs::create_dir(site.path("reports")).unwrap();
    finish(&mut site.command("prolog", 910_002)).succeeded();
    let mut hung = crate::support::Running::start(&mut site.epilog_under(SCRIPT, 910_002));
    assert_eq!(hung.read_line(), "back");
    assert_eq!((site.notes(), site.log()), (1, String::new()), "the report is still owed");
    finish(&mut site.command("flush", 0)).succeeded();
    assert!(has_ended(&report(&site.path("reports/910002/n1.json"))));
}

fn each_run_of_a_job_has_one_report() {
    let mut site = HookNode::new("reports");
    site.run_job(910_003);
    let first = report(&site.path("reports/910003/n1.json"));
    site.wait_until_through();
    finish(&mut site.command("epilog", 910_003)).succeeded();
    site.wait_until_through();

    let hook = |site: &HookNode, name| {
        finish(site.command(name, 910_003).env("SLURM_JOB_RESTART_COUNT", "1")).succeeded()
    };
    hook(&site, "prolog");
    wait_for("the second run", || {
        (!has_ended(&site.daemon.query(&["report", "slurm:910003"]))).then_some(())
    });
    site.daemon.stop(Signal::TERM);
    site.daemon.restart();
    hook(&site, "epilog");
    assert_ne!(report(&site.path("reports/910003.1/n1.json"))["startTime"], first["startTime"]);
    assert_eq!(report(&site.path("reports/910003/n1.json"))["startTime"], first["startTime"]);
    let jobs = site.daemon.query(&["jobs", "--all"]);
    let runs = items(&jobs["jobs"]).iter().filter(|job| job["id"].to_string().contains("slurm:910003"));
    assert_eq!(runs.count(), 2);
    assert_eq!(site.daemon.query(&["report", "910003"])["id"], "slurm:910003");
}

fn a_job_that_is_requeued_while_the_daemon_is_down_keeps_each_run() {
    let mut site = HookNode::new("reports");
    let requeued = |site: &HookNode, name| {
        finish(site.command(name, 910_004).env("SLURM_JOB_RESTART_COUNT", "1")).succeeded();
    };
    site.daemon.stop(Signal::TERM);
    finish(&mut site.command("prolog", 910_004)).succeeded();
    // Slurm has counted the restart by the time of the first run's Epilog.
    requeued(&site, "epilog");
    requeued(&site, "prolog");
    wait_for("both workers to give up", || (site.log().matches("no daemon").count() == 2).then_some(()));
    let runs = |site: &HookNode| {
        items(&site.daemon.query(&["jobs", "--all"])["jobs"])
            .iter()
            .filter(|job| job["id"].to_string().contains("slurm:910004"))
            .count()
    };
    site.daemon.restart();
    wait_for("both runs", || (runs(&site) == 2).then_some(()));
    let second = site.daemon.query(&["report", "slurm:910004"]);
    assert!(!has_ended(&second), "{second:#}");

    // The next daemon is given the first run's note again.
    site.daemon.stop(Signal::TERM);
    site.daemon.restart();
    site.run_job(910_005);
    let first = report(&site.path("reports/910004/n1.json"));
    assert!(has_ended(&first) && first["id"] == "slurm:910004" && first["startTime"] != second["startTime"]);
    requeued(&site, "epilog");
    assert_eq!(report(&site.path("reports/910004.1/n1.json"))["startTime"], second["startTime"]);
    assert_eq!(runs(&site), 2);
}

fn a_full_disk_only_delays_a_report() {
    const SCRIPT: &str = r#"mount -t tmpfs -o size=4k,mode=755 full "$0" && echo >"$0/filler" && exec "$@""#;
    let site = HookNode::new("reports");
    fs::create_dir(site.path("reports")).unwrap();
    finish(&mut site.command("prolog", 910_006)).succeeded();
    finish(&mut site.epilog_under(SCRIPT, 910_006)).succeeded();
    wait_for("the worker's end", || site.log().contains("reports not written: 1").then_some(()));
    assert!(site.log().contains("Z: no report was written for slurm:910006 yet"), "{}", site.log());
    finish(&mut site.command("flush", 0)).succeeded();
    assert!(has_ended(&report(&site.path("reports/910006/n1.json"))));
}

fn give(path: &Path, user: u32) {
    lchown(path, Some(user), Some(user)).unwrap();
}

fn an_owner_cannot_lead_root_astray() {
    let site = HookNode::new("way/reports");
    let [home, secret] = ["home", "secret"].map(|name| site.path(name));
    [&home, &secret].iter().for_each(|directory| fs::create_dir(directory).unwrap());
    fs::write(secret.join("file"), "kept").unwrap();
    give(&home, NOBODY);
    symlink("home", site.path("way")).unwrap();
    let plant = |link: &str, target: &Path| {
        symlink(target, home.join(link)).unwrap();
        give(&home.join(link), NOBODY);
    };
    let run = |job| {
        site.run_job(job);
        site.wait_until_through();
    };

    plant("reports", &secret);
    run(910_011);
    fs::remove_file(home.join("reports")).unwrap();
    run(910_012);
    assert_eq!(fs::metadata(home.join("reports/910012/n1.json")).unwrap().uid(), NOBODY);
    plant("reports/910013", &secret);
    run(910_013);
    for (job, owner) in [(910_014, NOBODY), (910_015, 64_001)] {
        let directory = home.join(format!("reports/{job}"));
        fs::create_dir(&directory).unwrap();
        fs::set_permissions(&directory, Permissions::from_mode(0o777)).unwrap();
        give(&directory, owner);
        plant(&format!("reports/{job}/n1.json"), &secret.join("file"));
        run(job);
        assert_eq!(directory.join("n1.json").is_symlink(), owner != NOBODY);
    }

    assert_eq!(fs::read_dir(&secret).unwrap().count(), 1);
    assert_eq!(fs::read_to_string(secret.join("file")).unwrap(), "kept");
    assert_eq!([&secret, &secret.join("file")].map(|it| it.metadata().unwrap().uid()), [0, 0]);
    let log = site.log();
    assert!(
        ["slurm:910011", "slurm:910013", "910015 is another user's"].iter().all(|it| log.contains(it)),
        "{log}"
    );
}

fn no_other_user_can_read_the_spool() {
    let mut site = HookNode::new("reports");
    let spool = site.path("spool");
    let can =
        |program: &str, path: &Path| finish(as_user(64_001, program.as_ref()).arg(path)).status.success();
    finish(&mut site.command("prolog", 910_031)).succeeded();
    let note = gputally_daemon::spool::list(&spool).unwrap().remove(0);
    let is_private =
        || !can("ls", &spool) && !can("cat", &note) && note.metadata().unwrap().mode() & 0o077 == 0;
    assert!(is_private());

    let open_as_released = || {
        fs::set_permissions(&spool, Permissions::from_mode(0o755)).unwrap();
        fs::set_permissions(&note, Permissions::from_mode(0o644)).unwrap();
        assert!(can("ls", &spool) && can("cat", &note));
    };
    site.daemon.stop(Signal::TERM);
    for hook in ["protect", "prolog"] {
        open_as_released();
        finish(&mut site.command(hook, 910_032)).succeeded();
        assert!(is_private(), "{hook}");
    }
    open_as_released();
    site.daemon.restart();
    wait_for("the daemon to close the spool", || is_private().then_some(()));

    // A directory that has another use is not closed, but its notes are.
    site.daemon.stop(Signal::TERM);
    fs::write(spool.join("other"), "").unwrap();
    open_as_released();
    finish(&mut site.command("protect", 0)).succeeded();
    assert!(can("ls", &spool) && !can("cat", &note));
}

fn a_spool_that_others_can_write_is_not_used() {
    let mut site = HookNode::new("%u/reports");
    site.daemon.stop(Signal::TERM);
    site.run_job(910_021);
    give(&site.path("spool"), NOBODY);
    site.daemon.restart();
    wait_for("the refusal", || site.daemon.log().contains("root must own it").then_some(()));
    assert!(!finish(site.daemon.client().args(["report", "slurm:910021"])).status.success());
    assert!(finish(&mut site.command("prolog", 910_022)).stderr.contains("root must own it"));

    fs::create_dir(site.path("nobody")).unwrap();
    give(&site.path("nobody"), NOBODY);
    give(&site.path("spool"), 0);
    finish(&mut site.command("flush", 0)).succeeded();
    assert!(super::misses_the_daemon(&report(&site.path("nobody/reports/910021/n1.json"))));
}
