//! Merged stacks, and those that the daemon takes by itself.

use std::process::Command;

use libtest_mimic::Trial;
use rustix::process::Signal;

use super::{JOB, own_functions, own_user};
use crate::support::{Daemon, Mpi, Running, Value, case, compile, finish, items, wait_for};
use crate::top::{TMUX, Terminal, job};
use crate::verdicts::launch;

pub fn cases() -> Vec<Trial> {
    vec![
        case!(the_odd_one_of_256_ranks_comes_first_on_one_screen),
        case!(a_hang_leaves_its_stacks_in_every_view_and_the_history, Mpi::Mpich.need(), TMUX),
    ]
}

fn the_odd_one_of_256_ranks_comes_first_on_one_screen() {
    const SCRIPT: &str = r#"exec 3<&0; for rank in $(seq 0 255); do
        RANK=$rank "$0" "$([ $rank = 77 ] && echo signal)" <&3 & done; wait"#;
    let daemon = Daemon::start();
    let mut ranks =
        Running::start(Command::new("sh").args(["-c", SCRIPT]).arg(compile("workloads/stacks.c", &["-g"])));
    (0..256).for_each(|_| drop(ranks.read_line()));
    daemon.query(&["register", JOB, "--user", &own_user().to_string(), "--pid", &ranks.pid().to_string()]);
    let text = finish(daemon.client().args(["stacks", JOB])).succeeded().stdout;
    let titles = Vec::from_iter(text.lines().filter(|line| line.starts_with("  rank")));
    assert_eq!(titles, ["  rank 77 (stacks)", "  ranks 0-76,78-255 (stacks)"], "{text}");
    assert!(text.lines().count() <= 24 && text.contains("> handler at "), "{text}");
}

fn a_hang_leaves_its_stacks_in_every_view_and_the_history() {
    let mut daemon = Daemon::configured("verdicts = { window = 2, stall_after = 2 }\njobs.end_grace = 1");
    let ranks =
        job(&daemon, JOB, &["--nodes", "1"], &launch(Mpi::Mpich, 3, "messages.c receive_beside_barrier"));
    let by_rank = |report: &Value| {
        let of_ranks = items(&report["stacks"])
            .iter()
            .filter(|it| it["mainThread"] == true && !items(&it["ranks"]).is_empty());
        let each = of_ranks
            .map(|it| (items(&it["ranks"]).len(), own_functions(it).contains(&"receive_beside_barrier")));
        Vec::from_iter(each)
    };
    // The ranks spin, each somewhere else inside MPI.
    let report = wait_for("the stacks", || {
        Some(daemon.query(&["report", JOB]))
            .filter(|it| it["verdict"]["kind"] == "VERDICT_KIND_STALLED" && it["stacksTime"].is_string())
    });
    assert_eq!(by_rank(&report), [(1, true), (2, true)], "{report:#}");

    let terminal = Terminal::start(&daemon);
    terminal.press(&[&format!("gputally top {JOB}"), "Enter"]).shows(&["c stacks"]);
    terminal.press(&["c"]).shows(&["innermost frame first", "> receive_beside_barrier"]);
    terminal.press(&["Left"]).shows(&["TIME BY STATE"]);

    ranks.signal(Signal::TERM);
    wait_for("the end", || (daemon.query(&["report", JOB])["state"] == "JOB_STATE_ENDED").then_some(()));
    daemon.stop(Signal::TERM);
    daemon.restart();
    let page = daemon.dir().join("page.html");
    let text = finish(daemon.client().args(["report", JOB, "--html"]).arg(&page)).succeeded().stdout;
    assert!(text.contains("\nStacks\n") && text.contains("> receive_beside_barrier"), "{text}");
    assert!(std::fs::read_to_string(page).unwrap().contains(r#"<code class="own">receive_beside_barrier"#));
    assert_eq!(by_rank(&daemon.query(&["stacks", JOB])), [(1, true), (2, true)]);
}
