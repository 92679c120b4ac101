//! Jobs whose processes are not measured: when they end, and how many there may be.

use std::process::{Child, Command, Stdio};
use std::time::SystemTime;

use gputally_model::report::Gap;

use super::table::JobTable;
use crate::collector::context::TestNode;
use crate::collector::fuzz::segment;
use crate::collector::memory::USED_UP;
use crate::collector::unmeasured::UnmeasuredProcesses;
use crate::jobs::Resolver;
use crate::os::{Pid, ProcessInfo, ProcessKey};
use crate::segments::{Registry, admit_own};

const USER: u32 = 64_001;

fn job_table() -> JobTable {
    let mut job_table = JobTable::default();
    job_table.resolver = Some(Resolver::Node(Default::default()));
    job_table
}

/// A process that runs until [`end`].
fn start() -> Child {
    Command::new("cat").stdin(Stdio::piped()).spawn().unwrap()
}

fn end(mut child: Child) {
    child.kill().unwrap();
    child.wait().unwrap();
}

/// The child as if it were in that user's session, wherever the test runs.
fn in_session(child: &Child, uid: u32, session: u32) -> ProcessInfo {
    let process = ProcessInfo::of(Pid(child.id())).unwrap();
    ProcessInfo { uid, login_session: Some(session), cgroups: None, lineage: Default::default(), ..process }
}

#[test]
fn a_job_that_finds_no_memory_runs_until_its_last_process_ends() {
    let (node, mut job_table, registry) = (TestNode::new(), job_table(), Registry::new().unwrap());
    let (poll, children) = (node.poll(), [start(), start()]);
    job_table.memory.add(USER, 256 << 20);
    for child in &children {
        let mut admitted = admit_own(&registry, &segment()).unwrap();
        admitted.owner = in_session(child, USER, 1);
        assert!(job_table.admit(admitted, &poll).is_none());
    }
    for child in children {
        let jobs = job_table.update(&poll);
        assert_eq!((jobs.len(), jobs[0].ended), (1, None));
        assert_eq!(jobs[0].gaps, [Gap::Refused { count: 2, reason: USED_UP.into() }]);
        end(child);
    }
    assert!(job_table.update(&poll)[0].ended.is_some());
}

#[test]
fn such_jobs_count_in_their_users_memory() {
    let (node, mut job_table, child) = (TestNode::new(), job_table(), start());
    let whole = job_table.memory.room(USER);
    job_table.note_refusal(&in_session(&child, USER, 1), "".into(), &node.poll());
    for _ in 0..2 {
        assert!(job_table.memory.room(USER) < whole);
        job_table.update(&node.poll());
    }
    end(child);
    job_table.update(&node.poll());
    assert_eq!(job_table.memory.room(USER), whole);
}

#[test]
fn a_user_may_open_half_of_the_unmeasured_jobs_that_others_leave() {
    let (node, mut job_table, child) = (TestNode::new(), job_table(), start());
    let mut open = |child: &Child, uid| {
        for session in 0..300 {
            job_table.note_refusal(&in_session(child, uid, session), "".into(), &node.poll());
        }
        job_table.update(&node.poll()).iter().filter(|job| job.uid == uid && job.ended.is_none()).count()
    };
    let counts = Vec::from_iter((USER..USER + 10).chain([0]).map(|uid| open(&child, uid)));
    assert_eq!(counts, [256, 128, 64, 32, 16, 8, 4, 4, 4, 4, 300]);
    end(child);
    let child = start();
    // The first update finds that the others have ended.
    open(&child, USER + 10);
    assert_eq!(open(&child, USER + 10), 256);
    end(child);
}

#[test]
fn processes_that_have_ended_do_not_pile_up_behind_one_that_runs() {
    let (mut processes, child) = (UnmeasuredProcesses::default(), start());
    let living = ProcessKey::of(&in_session(&child, USER, 1));
    processes.add(living, true);
    let one = processes.memory();
    for later in 1..100 {
        processes.add(ProcessKey { start_time: living.start_time + later, ..living }, true);
    }
    assert!(processes.memory() <= 2 * one && processes.any_runs(SystemTime::now()));
    end(child);
    assert!(!processes.any_runs(SystemTime::now()));
}

#[test]
fn a_process_counts_as_refused_once() {
    let (mut processes, process) =
        (UnmeasuredProcesses::default(), ProcessKey { pid: Pid(1), start_time: 0 });
    assert_eq!(
        [false, true, false, true].map(|is_refusal| processes.add(process, is_refusal)),
        [false, true, false, false]
    );
}
