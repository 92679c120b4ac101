//! The database file: a full disk, damage, other programs' files, and who may read it.

use std::fs;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::Path;
use std::process::Command;

use gputally_proto::v1::{GetNodeRequest, History, HistoryState, ListJobsRequest};
use libtest_mimic::Trial;
use rustix::process::Signal;

use super::{FILE, await_row, database, ended_job, id};
use crate::api::access::{OWNER, STRANGER, acting_as};
use crate::api::{connect, waiting_rank};
use crate::support::*;

pub fn cases() -> Vec<Trial> {
    vec![
        case!(a_full_disk_is_named_and_loses_nothing, Need::Root),
        case!(a_damaged_database_is_kept_and_a_new_one_begun(0)),
        case!(a_damaged_database_is_kept_and_a_new_one_begun(4096)),
        case!(a_damaged_record_is_left_out_and_named),
        case!(a_file_that_is_not_this_daemons_is_left_alone("user_version = 99", "from a later gputally")),
        case!(a_file_that_is_not_this_daemons_is_left_alone("application_id = 7", "another program's")),
        case!(a_second_daemon_does_not_share_the_history),
        case!(a_deleted_file_is_named_and_a_new_one_begun),
        case!(a_job_that_is_newer_than_the_snapshot_does_not_pass_for_ended),
        case!(old_jobs_are_deleted("'another'")),
        case!(old_jobs_are_deleted("boot")),
        case!(the_oldest_jobs_make_room_and_pages_give_the_rest_once),
        case!(a_history_that_is_off_writes_nothing),
        case!(stored_jobs_are_hidden_from_other_users, Need::Root, Need::Program("setpriv")),
    ]
}

#[tokio::main(flavor = "current_thread")]
async fn history(daemon: &Daemon) -> History {
    connect(daemon)
        .await
        .get_node(GetNodeRequest {})
        .await
        .unwrap()
        .into_inner()
        .node
        .unwrap()
        .history
        .unwrap()
}

/// The API, the commands, the events and the log all say these words, and jobs are still measured.
#[track_caller]
fn assert_says(daemon: &Daemon, state: HistoryState, words: &str) {
    wait_for(words, || Some(history(daemon)).filter(|it| it.state() == state && it.problem.contains(words)));
    let (_rank, job) = waiting_rank(daemon, "init");
    let listed = finish(daemon.client().args(["jobs", "--all"])).succeeded();
    assert!(listed.stdout.contains(&job) && listed.stderr.contains(words), "{listed:?}");
    wait_for("the event", || daemon.query(&["events"])["events"].to_string().contains(words).then_some(()));
    assert!(daemon.log().contains(words), "{}", daemon.log());
}

/// A stopped daemon whose history has one job, which a later one does not take back into memory.
fn with_a_stored_job(config: &str, script: &str) -> (Daemon, String) {
    let mut daemon = Daemon::configured(config);
    let job = ended_job(&daemon, script);
    daemon.stop(Signal::TERM);
    let database = database(daemon.dir());
    database.execute("DELETE FROM jobs WHERE id != ?1", [id(&job["id"])]).unwrap();
    assert_eq!(database.execute("UPDATE jobs SET boot = 'another'", []), Ok(1));
    (daemon, id(&job["id"]).to_owned())
}

struct Mounted<'a>(&'a Path);

impl Drop for Mounted<'_> {
    fn drop(&mut self) {
        let _ = Command::new("umount").arg("--lazy").arg(self.0).status();
    }
}

fn a_full_disk_is_named_and_loses_nothing() {
    let directory = scratch();
    finish(Command::new("mount").args(["-t", "tmpfs", "-o", "size=16m", "tmpfs"]).arg(directory.path()))
        .succeeded();
    let disk = Mounted(directory.path());
    let mut daemon = Daemon::start_with(|command| _ = command.arg("--state-dir").arg(disk.0));
    let early = ended_job(&daemon, "session init finalize");
    await_row(disk.0, id(&early["id"]), "NOT running");
    daemon.stop(Signal::TERM);
    fs::write(disk.0.join("filler"), vec![1; 16 << 20]).unwrap_err();
    daemon.restart();

    let late = ended_job(&daemon, "session init barrier finalize");
    assert_says(&daemon, HistoryState::Failing, "the disk is full");
    assert_eq!(daemon.query(&["report", id(&early["id"])]), early);
    fs::remove_file(disk.0.join("filler")).unwrap();
    await_row(disk.0, id(&late["id"]), "NOT running");
    wait_for("recovery", || daemon.query(&["events"]).to_string().contains("works again").then_some(()));
    assert_eq!(history(&daemon), History { state: HistoryState::Ok.into(), problem: String::new() });
    daemon.stop(Signal::KILL);
    daemon.restart();
    for job in [early, late] {
        assert_eq!(daemon.query(&["report", id(&job["id"])]), job);
    }
}

fn a_damaged_database_is_kept_and_a_new_one_begun(from: usize) {
    let (mut daemon, _) = with_a_stored_job("", "init finalize");
    let (file, earlier) = (daemon.dir().join(FILE), daemon.dir().join("history.db.damaged-1"));
    let rubbish = vec![0xa5; fs::read(&file).unwrap().len() - from];
    fs::File::options().write(true).open(&file).unwrap().write_all_at(&rubbish, from as u64).unwrap();
    fs::write(&earlier, "earlier").unwrap();
    let damaged = fs::read(&file).unwrap();
    daemon.restart();
    assert_says(&daemon, HistoryState::Ok, "history.db.damaged-2");
    assert_eq!(fs::read(daemon.dir().join("history.db.damaged-2")).unwrap(), damaged);
    assert_eq!(fs::read(earlier).unwrap(), b"earlier");
    await_row(daemon.dir(), id(&ended_job(&daemon, "init finalize")["id"]), "NOT running");
}

fn a_damaged_record_is_left_out_and_named() {
    let (mut daemon, job) = with_a_stored_job("", "session init finalize");
    database(daemon.dir()).execute("UPDATE jobs SET summary = substr(summary, 1, 99)", []).unwrap();
    daemon.restart();
    assert!(!daemon.query(&["jobs", "--all"]).to_string().contains(&format!("\"{job}\"")));
    assert_says(&daemon, HistoryState::Ok, "Damaged records");
}

fn a_file_that_is_not_this_daemons_is_left_alone(pragma: &str, words: &str) {
    let (mut daemon, job) = with_a_stored_job("", "session init finalize");
    database(daemon.dir()).execute_batch(&format!("PRAGMA {pragma}")).unwrap();
    let before = fs::read(daemon.dir().join(FILE)).unwrap();
    daemon.restart();
    assert_says(&daemon, HistoryState::Failing, words);
    assert!(finish(daemon.client().args(["report", &job])).stderr.contains(words));
    daemon.stop(Signal::TERM);
    assert!(fs::read(daemon.dir().join(FILE)).unwrap() == before);
}

fn a_second_daemon_does_not_share_the_history() {
    let first = Daemon::start();
    let second = Daemon::start_with(|command| _ = command.arg("--state-dir").arg(first.dir()));
    assert_says(&second, HistoryState::Failing, "another daemon has it");
    assert_eq!(history(&first).state(), HistoryState::Ok);
}

fn a_deleted_file_is_named_and_a_new_one_begun() {
    let daemon = Daemon::start();
    await_row(daemon.dir(), id(&ended_job(&daemon, "session init finalize")["id"]), "NOT running");
    fs::remove_file(daemon.dir().join(FILE)).unwrap();
    let later = ended_job(&daemon, "session init finalize");
    assert_says(&daemon, HistoryState::Ok, "was deleted or replaced");
    await_row(daemon.dir(), id(&later["id"]), "NOT running");
}

/// A job that starts while a query waits for the disk is in the file before the query reads it.
fn a_job_that_is_newer_than_the_snapshot_does_not_pass_for_ended() {
    let (mut daemon, job) = with_a_stored_job("", "session init finalize");
    daemon.restart();
    let is_found = || {
        let listed = daemon.query(&["jobs", "--all"]).to_string().contains(&format!("\"{job}\""));
        (listed, finish(daemon.client().args(["report", &job])).status.success())
    };
    assert_eq!(is_found(), (true, true));
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap();
    let begin = "UPDATE jobs SET running = TRUE, record = 2 * record, boot = ?1 WHERE id = ?2";
    database(daemon.dir()).execute(begin, [boot.trim(), &job]).unwrap();
    assert_eq!(is_found(), (false, false));
}

fn old_jobs_are_deleted(boot: &str) {
    let mut daemon = Daemon::configured("[history]\nkeep_for = \"2d\"");
    let job = id(&ended_job(&daemon, "session init finalize")["id"]).to_owned();
    daemon.stop(Signal::TERM);
    for kept in [true, false] {
        database(daemon.dir())
            .execute(&format!("UPDATE jobs SET until_us = until_us - 30 * 3600 * 1000000, boot = {boot}"), [])
            .unwrap();
        daemon.restart();
        assert_eq!(finish(daemon.client().args(["report", &job])).status.success(), kept);
        daemon.stop(Signal::TERM);
    }
}

#[tokio::main(flavor = "current_thread")]
async fn the_oldest_jobs_make_room_and_pages_give_the_rest_once() {
    const COPIES: u64 = 2000;
    let (mut daemon, job) = with_a_stored_job("[history]\nmax_size = \"2MB\"", "session init finalize");
    // Copy N has the row number N, and is N seconds older than the job.
    database(daemon.dir()).execute_batch(&format!(
        "UPDATE jobs SET number = 0;
         WITH RECURSIVE copies (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM copies WHERE n < {COPIES})
         INSERT INTO jobs SELECT n, record - n, id, uid, boot, running, until_us - n * 1000000, summary, detail, state, alias
         FROM jobs, copies"
    )).unwrap();
    daemon.restart();
    let mut client = connect(&daemon).await;
    let (mut copies, mut page_token) = (Vec::new(), String::new());
    loop {
        let request =
            ListJobsRequest { page_size: 37, page_token, include_ended: true, ..Default::default() };
        let page = client.list_jobs(request).await.unwrap().into_inner();
        copies.extend(
            page.jobs.iter().filter_map(|it| it.id.strip_prefix(&format!("{job}~"))?.parse::<u64>().ok()),
        );
        page_token = page.next_page_token;
        if page_token.is_empty() {
            break;
        }
    }
    daemon.stop(Signal::TERM);
    assert!((1_000_000..=2_000_000).contains(&fs::metadata(daemon.dir().join(FILE)).unwrap().len()));
    assert!((38..COPIES).contains(&(copies.len() as u64)), "{}", copies.len());
    assert!(copies.windows(2).all(|pair| pair[0] == pair[1] + 1) && copies.last() == Some(&1), "{copies:?}");
}

fn a_history_that_is_off_writes_nothing() {
    let mut daemon = Daemon::configured("[history]\nenabled = false");
    assert_eq!(ended_job(&daemon, "init barrier finalize")["host"]["mpiCalls"], "1");
    assert_eq!(history(&daemon).state(), HistoryState::Disabled);
    daemon.stop(Signal::TERM);
    assert!(!daemon.dir().join(FILE).exists());
}

fn stored_jobs_are_hidden_from_other_users() {
    let (mut daemon, job) = with_a_stored_job("", "nobody init finalize");
    daemon.restart();
    let program = daemon.reachable_binary();
    let number: u64 =
        database(daemon.dir()).query_row("SELECT min(number) FROM jobs", [], |row| row.get(0)).unwrap();
    let numbered = format!("{job}~{number}");
    for user in [OWNER, STRANGER] {
        for query in [
            &["report", &job][..],
            &["report", &numbered],
            &["jobs", "--all"],
            &["ps", "--all", "--job", &job],
        ] {
            let answer =
                finish(acting_as(user, &program).args(query).env("GPUTALLY_RUNTIME_DIR", daemon.dir()));
            assert_eq!(answer.stdout.contains(&job), user == OWNER, "{query:?}: {answer:?}");
        }
    }
    assert_eq!(fs::metadata(daemon.dir().join(FILE)).unwrap().permissions().mode() & 0o777, 0o600);
}
