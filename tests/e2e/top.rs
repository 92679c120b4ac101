//! `gputally top`, driven by keys in tmux.

use std::process::Command;

use libtest_mimic::Trial;
use rustix::process::{Pid, Signal};

use crate::devices::fake_nvml::{FakeNvml, NVML};
use crate::support::*;

pub const TMUX: Need = Need::Program("tmux");
const PROMPT: &str = "prompt>";

pub fn cases() -> Vec<Trial> {
    vec![
        case!(keys_lead_to_a_stuck_rank_through_a_restart, TMUX, NVML, Mpi::Open.need()),
        case!(a_job_of_256_ranks_fits, TMUX),
        case!(the_terminal_is_restored_however_top_ends, TMUX),
        case!(top_needs_a_terminal_and_a_daemon, TMUX),
    ]
}

/// A shell in a terminal of 80 x 24, on a tmux server of its own.
pub struct Terminal(tempfile::TempDir);

impl Terminal {
    pub fn start(daemon: &Daemon) -> Self {
        let terminal = Self(scratch());
        let binaries = std::path::Path::new(env!("CARGO_BIN_EXE_gputally")).parent().unwrap();
        let shell = format!(
            "env -i TERM=xterm-256color PS1='{PROMPT}' PATH={}:/usr/bin:/bin GPUTALLY_RUNTIME_DIR={} dash",
            binaries.display(),
            daemon.dir().display()
        );
        terminal.tmux(&["new-session", "-d", "-x", "80", "-y", "24", &shell]);
        terminal.shows(&[PROMPT]);
        terminal
    }

    fn command(&self) -> Command {
        let mut command = Command::new("tmux");
        command
            .args(["-u", "-f", "/dev/null", "-S"])
            .arg(self.0.path().join("socket"))
            .env("SHELL", "/bin/sh");
        command
    }

    fn tmux(&self, words: &[&str]) -> String {
        finish(self.command().args(words)).succeeded().stdout
    }

    /// Presses keys. A word that names no key is typed as text.
    pub fn press(&self, keys: &[&str]) -> &Self {
        self.tmux(&[&["send-keys"], keys].concat());
        self
    }

    #[track_caller]
    fn when(&self, what: &str, accept: impl Fn(&str) -> bool) -> String {
        wait_for(what, || Some(self.tmux(&["capture-pane", "-p"])).filter(|screen| accept(screen)))
    }

    #[track_caller]
    pub fn shows(&self, words: &[&str]) -> String {
        self.when(&format!("{words:?}"), |screen| words.iter().all(|word| screen.contains(word)))
    }

    fn has_colour(&self) -> bool {
        let codes = self.tmux(&["capture-pane", "-p", "-e"]);
        codes.contains("[38;") || (0..8).any(|colour| codes.contains(&format!("[3{colour}m")))
    }

    /// Waits for the shell, and checks the screen, the cursor and the line's modes.
    fn assert_restored(&self, modes: &str) {
        self.when("the shell", |screen| screen.trim_end().ends_with(PROMPT));
        assert_eq!(self.tmux(&["display", "-p", "#{alternate_on} #{cursor_flag}"]), "0 1\n");
        assert_eq!(self.modes(), modes);
    }

    fn modes(&self) -> String {
        let line = self.tmux(&["display", "-p", "#{pane_tty}"]);
        finish(Command::new("stty").args(["-g", "-F", line.trim()])).succeeded().stdout
    }

    /// The PID of the program that the shell is running.
    fn program(&self) -> u32 {
        let shell = self.tmux(&["display", "-p", "#{pane_pid}"]);
        let mut pid = shell.trim().to_owned();
        while let Some(child) = std::fs::read_to_string(format!("/proc/{pid}/task/{pid}/children"))
            .unwrap()
            .split_whitespace()
            .next()
        {
            pid = child.to_owned();
        }
        pid.parse().unwrap()
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}", finish(self.command().args(["capture-pane", "-p"])).stdout);
        }
        finish(self.command().arg("kill-server"));
    }
}

pub fn line_with<'a>(screen: &'a str, word: &str) -> &'a str {
    screen.lines().find(|line| line.contains(word)).unwrap_or_default()
}

/// Starts a command with the shim, as a registered job. Other tests' jobs are listed too, so a test filters for its own.
pub fn job(daemon: &Daemon, id: &str, flags: &[&str], workload: &Command) -> Running {
    let mut shell = daemon.injected("sh");
    let mut job = Running::start(
        shell
            .args(["-c", r#"read _; exec "$@""#, "sh"])
            .arg(workload.get_program())
            .args(workload.get_args()),
    );
    let (pid, user) = (job.pid().to_string(), rustix::process::geteuid().as_raw().to_string());
    daemon.query(&[&["register", id, "--user", &user, "--pid", &pid], flags].concat());
    job.send_line("");
    job
}

fn keys_lead_to_a_stuck_rank_through_a_restart() {
    let fake = FakeNvml::with_cards(8);
    let mut daemon = Daemon::configured_with("verdicts = { window = 2, stall_after = 2 }", |command| {
        fake.script(command).arg("--nvml-library").arg(FakeNvml::library());
    });
    let terminal = Terminal::start(&daemon);
    terminal
        .press(&["gputally top -i 0.1", "Enter"])
        .when("8 GPUs", |screen| (0..8).all(|gpu| screen.contains(&format!(" {gpu} GPU-5e1f0c3{gpu}…"))));
    let ranks = crate::verdicts::launch(Mpi::Open, 2, "messages.c receive_cycle");
    let flags = ["--devices", "7", "--nodes", "1", "--command", "\u{1b}[2J<script>"];
    let _job = job(&daemon, "top:1", &flags, &ranks);
    let screen = terminal.press(&["/", "top:1", "Enter"]).shows(&["STALLED:", r"\u{1b}"]);
    assert!(screen.lines().nth(9).unwrap().contains("top:1") && terminal.has_colour(), "{screen}");

    fake.set("3.utilization 100");
    terminal.when("the history", |screen| line_with(screen, "100%").contains("██"));
    terminal
        .press(&["Tab", "s", "s"])
        .when("the sorting", |screen| screen.lines().nth(2).unwrap().contains("100%"));
    terminal.press(&["/", "top:1", "Enter", "Enter"]).shows(&[
        "Now: 2 MPI_Recv",
        "░░░",
        r"\u{1b}[2J<script>",
    ]);
    terminal.press(&["?"]).shows(&["Reverse the order"]);
    terminal.press(&["Space"]).shows(&["TIME BY STATE"]);

    daemon.stop(Signal::KILL);
    terminal.shows(&["Waiting for the daemon", "MPI_Recv"]);
    daemon.restart();
    terminal
        .when("the daemon", |screen| !screen.contains("Waiting for") && screen.contains("Now: 2 MPI_Recv"));
    daemon.pause();
    terminal.shows(&["does not answer"]);
    terminal.press(&["Left"]).shows(&["VERDICT"]);
    terminal.press(&["q"]).shows(&[PROMPT]);
    daemon.process.signal(Signal::CONT);
    terminal.press(&["NO_COLOR=1 gputally top top:1", "Enter"]).shows(&["MPI_Recv", "░░░"]);
    assert!(!terminal.has_colour());
}

fn a_job_of_256_ranks_fits() {
    let (daemon, mut ranks) = (Daemon::start(), Command::new("sh"));
    let script = r#"exec 3<&0; for rank in $(seq 0 255); do
        OMPI_COMM_WORLD_RANK=$rank OMPI_COMM_WORLD_SIZE=256 "$0" init recv <&3 >/dev/null & done; wait"#;
    let _job =
        job(&daemon, "top:2", &[], ranks.args(["-c", script]).arg(compile_serial("workloads/steps.c")));
    let terminal = Terminal::start(&daemon);
    terminal.press(&["gputally top top:2", "Enter"]).shows(&["Now: 256 MPI_Recv", "of 256"]);
    let selected = |rank: &str| {
        terminal
            .when(rank, |screen| screen.lines().any(|line| line.split_whitespace().take(2).eq([">", rank])))
    };
    terminal.press(&["End"]);
    selected("255");
    terminal.press(&["Home", "Down", "j"]);
    selected("2");
    terminal.press(&["r"]);
    selected("255");
    terminal.tmux(&["resize-window", "-x", "30", "-y", "5"]);
    terminal.shows(&["top needs 40 x 10"]);
    terminal.tmux(&["resize-window", "-x", "120", "-y", "50"]);
    terminal.shows(&["COMMAND", "steps"]);
}

fn the_terminal_is_restored_however_top_ends() {
    let daemon = Daemon::start();
    let terminal = Terminal::start(&daemon);
    let modes = terminal.modes();
    let start = |command| {
        terminal.press(&[command, "Enter"]).shows(&["VERDICT"]);
        assert_ne!(terminal.modes(), modes);
    };
    for key in ["q", "C-c", "C-z"] {
        start("gputally top");
        terminal.press(&[key]).assert_restored(&modes);
    }
    start("fg");
    terminal.press(&["q"]).assert_restored(&modes);
    for signal in [Signal::TERM, Signal::HUP, Signal::QUIT] {
        start("gputally top");
        rustix::process::kill_process(Pid::from_raw(terminal.program().cast_signed()).unwrap(), signal)
            .unwrap();
        terminal.assert_restored(&modes);
    }
    start("gputally top");
    let pid = terminal.program();
    drop(terminal);
    let is_gone =
        || std::fs::read_to_string(format!("/proc/{pid}/stat")).map_or(true, |stat| stat.contains(") Z "));
    wait_for("top to end with its terminal", || is_gone().then_some(()));
}

fn top_needs_a_terminal_and_a_daemon() {
    let daemon = Daemon::start();
    let piped = finish(daemon.client().arg("top"));
    assert!(
        !piped.status.success() && piped.stdout.is_empty() && piped.stderr.contains("needs a terminal"),
        "{piped:?}"
    );
    let terminal = Terminal::start(&daemon);
    terminal.press(&["gputally top no:such", "Enter"]).shows(&["no job \"no:such\""]);
    terminal
        .press(&["gputally top --runtime-dir /nonexistent", "Enter"])
        .shows(&["no daemon at /nonexistent"]);
}
