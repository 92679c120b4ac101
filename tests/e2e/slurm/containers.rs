//! Containers: a real Apptainer, and the hook for Enroot by itself.

use std::fs;
use std::path::Path;
use std::process::Command;

use libtest_mimic::Trial;

use super::{NOBODY, PRELOAD, install};
use crate::support::{
    Daemon, Finished, Need, Value, case, compile_serial, finish, gputally, items, number, repo, scratch,
    tools,
};

pub const APPTAINER: Need = Need::Tool("apptainer/bin/apptainer");
const SHIM: &str = "/usr/lib/gputally/libgputally.so";
const BY_PLATFORM: &str = "/usr/lib/gputally/preload";

pub fn cases() -> Vec<Trial> {
    vec![
        case!(a_job_in_apptainer_is_measured_and_says_nothing_more(""), Need::Root, APPTAINER),
        case!(a_job_in_apptainer_is_measured_and_says_nothing_more("--cleanenv"), Need::Root, APPTAINER),
        case!(enroots_hook_binds_only_what_the_node_has, Need::Root),
    ]
}

/// A script that runs where gputally is installed, with the daemon's directory at `/run/gputally`.
pub fn on_node(directory: &Path, runtime_dir: &Path, script: &str) -> Command {
    let mounts = format!(
        "mount -t overlay overlay -o lowerdir=root/usr:/usr /usr; mount -t tmpfs -o mode=755 tmpfs /run
        mkdir /run/gputally /run/apptainer; mount --bind {} /run/gputally",
        runtime_dir.display()
    );
    let mut command = Command::new("unshare");
    command.args(["--mount", "--net", "sh", "-ec", &format!("{mounts}\n{script}")]).current_dir(directory);
    command.env_clear().env("PATH", "/usr/bin:/bin");
    command
}

/// An image with a shell and a program, and with a preloaded library of its own.
pub fn make_image(directory: &Path, program: &Path) {
    const SCRIPT: &str = r#"mkdir -p image/etc image/.singularity.d/env; cd image
        mkdir -p proc sys dev tmp var/tmp; touch etc/passwd etc/group .singularity.d/env/99-base.sh; cp "$0" program
        for file in /bin/sh $(ldd /bin/sh "$0" | grep -o '/[^ ]* (' | tr -d '(') \
            $(ldconfig -p | grep -o '/.*/libm\.so\.6$'); do cp -L --parents "$file" .; done
        echo 'export LD_PRELOAD=libm.so.6${LD_PRELOAD:+:$LD_PRELOAD}' >.singularity.d/env/90-environment.sh
        chmod -R a+rX ."#;
    let mut command = Command::new("sh");
    finish(
        command
            .args(["-ec", SCRIPT])
            .arg(program)
            .env("PATH", "/usr/bin:/bin:/usr/sbin:/sbin")
            .current_dir(directory),
    )
    .succeeded();
}

fn a_job_in_apptainer_is_measured_and_says_nothing_more(flag: &str) {
    let (directory, daemon) = (scratch(), Daemon::start());
    let directory = directory.path();
    install(&directory.join("root"));
    make_image(directory, &compile_serial("workloads/in_container.c"));
    let apptainer = tools("apptainer").canonicalize().unwrap();
    let stock = fs::read_to_string(apptainer.join("etc/apptainer/apptainer.conf")).unwrap();
    let ours = fs::read_to_string(repo("deploy/containers/apptainer.conf")).unwrap();
    let cupti = tools("cuda13/nvidia/cu13/lib").canonicalize().unwrap();
    let ours =
        ours.replace("#bind", "bind").replace("/usr/local/cuda/extras/CUPTI/lib64", cupti.to_str().unwrap());

    let exec = |config: &str, variables: &str| -> Finished {
        fs::write(directory.join("apptainer.conf"), config).unwrap();
        let script = format!(
            "mount --bind apptainer.conf {0}/etc/apptainer/apptainer.conf
            exec setpriv --reuid={NOBODY} --regid={NOBODY} --clear-groups env HOME=/tmp {variables} \
                {0}/bin/apptainer exec --no-home --pwd / {flag} image /program",
            apptainer.display()
        );
        finish(&mut on_node(directory, daemon.dir(), &script)).succeeded()
    };
    // What the TaskProlog would give a task at this level.
    let task = |level: &str| {
        let mut command = gputally();
        command.env_clear().env("GPUTALLY_LEVEL", level).args(["slurm", "task-prolog", "--shim"]);
        let lines = finish(command.arg(directory.join("root").join(&SHIM[1..]))).succeeded().stdout;
        let lines = lines.replace(directory.join("root").to_str().unwrap(), "").replace("export ", "");
        let lines = lines.replace('$', r"\$");
        format!("GPUTALLY_LEVEL={level} {}", lines.replace('\n', " "))
    };
    let account = |finished: &Finished| -> Value { finished.accounts().remove(0) };

    let (plain, config) = (exec(&stock, ""), stock.clone() + &ours);
    assert!(plain.stderr.contains("the program's own line"), "{plain:?}");
    for (variables, level) in
        [(task(""), "LEVEL_FULL"), (task("states"), "LEVEL_STATES"), (String::new(), "LEVEL_FULL")]
    {
        let measured = exec(&config, &variables);
        let own = account(&measured);
        assert_eq!(measured.stderr, plain.stderr);
        assert_eq!(own["cuda"], SHIM);
        assert_eq!(own["preload"], format!("{PRELOAD}:libm.so.6"));
        assert!(
            own["cuda_hip_level"] == "states" && own["has_cupti"] == true && own["has_socket"] == true,
            "{own}"
        );
        let pid = own["pid"].as_u64().unwrap().try_into().unwrap();
        let process = daemon.process_when(pid, |process| process["endTime"].is_string());
        assert!(process["uid"] == NOBODY && process["level"] == level, "{process:#}");
        assert_eq!(number(&process["host"]["mpiCalls"]), 3.0, "{process:#}");
    }
    let pass = if flag.is_empty() { "" } else { "APPTAINERENV_" };
    assert_eq!(account(&exec(&config, &format!("{pass}CUDA_INJECTION64_PATH=/nsys.so")))["cuda"], "/nsys.so");
    let unwilling = exec(&config, &task("off"));
    assert_eq!((&account(&unwilling)["preload"], &unwilling.stderr), (&"libm.so.6".into(), &plain.stderr));
    let all = daemon.query(&["ps", "--all"]);
    assert!(!items(&all["processes"]).iter().any(|process| process["pid"] == account(&unwilling)["pid"]));
}

fn enroots_hook_binds_only_what_the_node_has() {
    let directory = scratch();
    install(&directory.path().join("root"));
    let script =
        "mount -t tmpfs tmpfs /usr/local; ENROOT_MOUNTS=mounts /usr/lib/gputally/containers/enroot-hook.sh";
    finish(&mut on_node(directory.path(), directory.path(), script)).succeeded();
    let mounts = fs::read_to_string(directory.path().join("mounts")).unwrap();
    let binds: Vec<Vec<_>> = mounts.lines().map(|line| line.split([' ', ',']).take(4).collect()).collect();
    assert_eq!(
        binds,
        [
            [SHIM, SHIM, "none", "x-create=file"],
            [BY_PLATFORM, BY_PLATFORM, "none", "x-create=dir"],
            ["/run/gputally", "/run/gputally", "none", "x-create=dir"]
        ]
    );
}
