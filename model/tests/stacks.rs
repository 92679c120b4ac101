//! Merging stacks, and what they prove.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use gputally_model::process_facts::{Blocked, Place, ProcessChange, ThreadChange, ThreadState};
use gputally_model::stacks::{
    Frame, ProcessStacks, PythonFrame, StackFacts, Stacks, ThreadStack, interleave, is_passive_python,
};
use gputally_model::verdict::watch::{Interval, ProcessWatch, WorkThresholds};
use gputally_model::verdict::{Activity, ProcessState};

const TORCH: &str = "/env/site-packages/torch";

fn native(function: &str, module: &str, address: u64) -> Frame {
    let place = Place { function: function.into(), module: module.into(), address, ..Place::default() };
    Frame::native(place, &format!("/opt/{module}"), module == "app")
}

fn python(function: &str, file: &str) -> Frame {
    Frame::python(function.into(), file.into(), Some(7))
}

fn process(pid: u32, sleeps: Option<u64>, frames: &[Frame]) -> ProcessStacks {
    let threads = vec![ThreadStack { id: pid, sleeps, frames: frames.into(), ..ThreadStack::default() }];
    ProcessStacks { pid, rank: Some(pid), parent: None, threads }
}

fn functions(frames: &[Frame]) -> Vec<&str> {
    frames.iter().map(|frame| &*frame.place.function).collect()
}

#[test]
fn running_ranks_merge_up_to_their_call_and_sleeping_ones_only_if_equal() {
    let ranks = |sleeps| {
        let each = [("poll", 1, 9), ("progress", 2, 9), ("poll", 1, 9), ("poll", 1, 8)].into_iter().zip(0..);
        Vec::from_iter(each.map(|((inner, at, line), rank)| {
            process(
                rank,
                sleeps,
                &[
                    native(inner, "libmpi.so", 0),
                    native("MPI_Recv", "libmpi.so", at),
                    native("main", "app", line),
                ],
            )
        }))
    };
    let of = |processes: &[ProcessStacks]| Stacks::of(SystemTime::UNIX_EPOCH, processes);
    let (running, asleep) = (of(&ranks(None)), of(&ranks(Some(1))));
    let members = |stacks: &Stacks| Vec::from_iter(stacks.groups.iter().map(|group| group.ranks.clone()));
    assert_eq!(members(&running), [vec![3], vec![0, 1, 2]]);
    assert!(
        running.groups[1].inner_frames_differ && functions(&running.groups[1].frames) == ["MPI_Recv", "main"]
    );
    assert_eq!(members(&asleep), [vec![1], vec![3], vec![0, 2]]);
    for (whole, all) in [(running, ranks(None)), (asleep, ranks(Some(1)))] {
        assert_eq!(Stacks::merge(vec![of(&all[..2]), of(&all[2..])]), Some(whole));
    }
}

#[test]
fn threads_beyond_the_limit_are_counted() {
    let all =
        Vec::from_iter((0..200).map(|rank| process(rank, Some(1), &[native("main", "app", rank.into())])));
    let stacks = Stacks::of(SystemTime::UNIX_EPOCH, &all);
    assert_eq!((stacks.groups.len(), stacks.omitted_threads), (128, 72));
}

#[test]
fn python_frames_take_the_places_of_the_interpreters() {
    let interpreter = |name| native(name, "python3.12", 0);
    let all = vec![
        native("read", "libc.so.6", 0),
        interpreter("os_read"),
        interpreter("PyObject_Vectorcall"),
        interpreter("_PyEval_EvalFrameDefault"),
        native("Engine::execute", "libtorch.so", 0),
        interpreter("_PyEval_EvalFrameDefault"),
        interpreter("Py_RunMain"),
        native("__libc_start_main", "libc.so.6", 0),
    ];
    let frames = [("hook", true), ("step", false), ("<module>", true)]
        .map(|(name, is_entry)| PythonFrame { frame: python(name, "a.py"), is_entry });
    let expected = ["read", "os_read", "hook", "Engine::execute", "step", "<module>", "__libc_start_main"];
    assert_eq!(functions(&interleave(all.clone(), &frames)), expected);
    assert_eq!(functions(&interleave(all[..1].into(), &frames)), ["read", "hook", "step", "<module>"]);
}

/// Each thread's ID, the sleeps in its life and in the interval, and its wait.
fn change(threads: &[(u32, u64, u64, Blocked)], data_bytes: u64) -> ProcessChange {
    let each = threads.iter().map(|&(id, all_sleeps, sleeps, on)| ThreadChange {
        id,
        inner_id: Some(id),
        is_essential: true,
        name: "python".into(),
        cpu: Duration::ZERO,
        sleeps,
        all_sleeps,
        reads: 0,
        writes: 0,
        state: ThreadState::Blocked(on),
    });
    ProcessChange {
        elapsed: Duration::from_secs(1),
        threads: each.collect(),
        data_bytes,
        ..ProcessChange::default()
    }
}

fn refine(
    facts: &StackFacts,
    state: ProcessState,
    change: &ProcessChange,
) -> (ProcessState, Option<Arc<str>>, Option<Place>) {
    let mut watch = ProcessWatch::default();
    let interval = Interval::without_shim(change);
    watch.judge(&interval, WorkThresholds { active_cpu: 0.05, horizon: change.elapsed });
    facts.refine(state, change, &watch)
}

#[test]
fn a_stack_proves_a_wait_only_while_its_thread_has_not_woken() {
    let frames = [
        native("c10d::Work::wait()", "libtorch_cpu.so", 0),
        python("barrier", &format!("{TORCH}/distributed/distributed_c10d.py")),
        python("train", "a.py"),
    ];
    let (facts, asleep) =
        (StackFacts::of(1, &[process(1, Some(5), &frames)]).unwrap(), ProcessState::Blocked(Blocked::Lock));
    let given = |all, recent, bytes| {
        refine(&facts, asleep.clone(), &change(&[(1, all, recent, Blocked::Lock)], bytes))
    };
    assert_eq!(
        given(5, 0, 0),
        (ProcessState::InTorch, Some("torch.distributed.barrier".into()), Some(frames[2].place.clone()))
    );
    assert_eq!([given(6, 0, 0).0, given(5, 1, 0).0], [asleep.clone(), asleep.clone()]);
    assert_eq!(given(5, 0, 1 << 20).0, ProcessState::Working(Activity::Io));

    let mut with_sender = process(1, Some(5), &frames);
    with_sender.threads.push(ThreadStack {
        id: 2,
        frames: vec![python("report", "a.py")],
        is_passive: true,
        ..ThreadStack::default()
    });
    let facts = StackFacts::of(1, &[with_sender]).unwrap();
    let given = [(0, 0), (3, 0), (3, 3)].map(|(sleeps, writes)| {
        let mut both = change(&[(1, 5, 0, Blocked::Lock), (2, 4, sleeps, Blocked::Timer)], 0);
        both.threads[1].writes = writes;
        refine(&facts, asleep.clone(), &both).0
    });
    assert_eq!(given, [asleep.clone(), asleep, ProcessState::InTorch], "a sleeper, a poller and a logger");
}

#[test]
fn a_rank_that_something_of_the_users_may_release_is_not_proven_to_wait() {
    let (wait, own) = (native("c10d::Work::wait()", "libtorch_cpu.so", 0), python("train", "a.py"));
    let barrier =
        [wait.clone(), python("barrier", &format!("{TORCH}/distributed/distributed_c10d.py")), own.clone()];
    let standard = |function, file| python(function, &format!("/usr/lib/python3.12/{file}"));
    let is_proven = |main: &[Frame], has_time_limit, other: &[Frame], on| {
        let mut rank = process(1, Some(5), main);
        rank.threads[0].has_time_limit = has_time_limit;
        rank.threads.push(ThreadStack {
            id: 2,
            sleeps: Some(1),
            frames: other.into(),
            ..ThreadStack::default()
        });
        let both = change(&[(1, 5, 0, Blocked::Lock), (2, 1, 0, on)], 0);
        let facts = StackFacts::of(1, &[rank]).unwrap();
        refine(&facts, ProcessState::Blocked(Blocked::Timer), &both).0 == ProcessState::InTorch
    };
    let library = [standard("_feed", "multiprocessing/queues.py")];
    assert!(is_proven(&barrier, true, &library, Blocked::Timer));
    assert!(!is_proven(&barrier, false, &[standard("Timer.run", "threading.py")], Blocked::Timer));
    assert!(!is_proven(
        &barrier,
        false,
        &[standard("run_forever", "asyncio/base_events.py")],
        Blocked::Timer
    ));
    assert!(!is_proven(&barrier, false, &[python("upload", "a.py")], Blocked::Child));
    let direct = [wait, own.clone()];
    assert_eq!([false, true].map(|limit| is_proven(&direct, limit, &library, Blocked::Lock)), [true, false]);
    assert!(is_proven(&[standard("Thread.join", "threading.py"), own], false, &barrier, Blocked::Lock));
}

#[test]
fn a_loader_is_stuck_only_if_nothing_can_wake_its_worker() {
    let main = process(
        1,
        Some(5),
        &[python("_try_get_data", &format!("{TORCH}/utils/data/dataloader.py")), python("train", "a.py")],
    );
    let fetch =
        [python("__getitem__", "a.py"), python("fetch", &format!("{TORCH}/utils/data/_utils/fetch.py"))];
    let mut worker = ProcessStacks { parent: Some(1), ..process(2, Some(3), &fetch) };
    worker.threads.push(ThreadStack {
        id: 3,
        sleeps: Some(1),
        frames: vec![python("download", "a.py")],
        ..ThreadStack::default()
    });
    let facts = StackFacts::of(1, &[main, worker]).unwrap();
    let is_stuck = |on, helper| {
        let change = change(&[(1, 9, 1, Blocked::Timer), (2, 3, 0, on), (3, 1, 0, helper)], 0);
        matches!(refine(&facts, ProcessState::Blocked(Blocked::Timer), &change).0, ProcessState::Still { .. })
    };
    assert!(is_stuck(Blocked::Lock, Blocked::Lock));
    assert!(!is_stuck(Blocked::Timer, Blocked::Lock) && !is_stuck(Blocked::Lock, Blocked::Socket));
    assert!(!is_stuck(Blocked::SharedMemory, Blocked::Lock));
}

#[test]
fn a_python_thread_is_passive_only_if_nothing_in_or_after_its_loop_can_act() {
    let is_passive = |source: &str| {
        let line = source.lines().position(|line| line.contains("sleep")).unwrap();
        is_passive_python(source, "main.<locals>.watch", u32::try_from(line + 1).unwrap())
    };
    let with = |inside: &str, after: &str| {
        format!(
            "def tell():\n  world.Isend(x)\n\ndef watch(\n  path,\n):\n  try:\n    while not stop.is_set():\n\
             # a comment\n      time.sleep(1)\n      {inside}\n    {after}\n  finally:\n    print('bye')\n\nworld.recv()\n"
        )
    };
    assert!(is_passive(&with("print(world.Get_rank())", "logging.info('done')")));
    assert!(is_passive("def watch():\n\twhile True: print(); sleep(1)"));
    assert!(is_passive(&with("if state.step >= 3: print(state.step, flush=True); n = 1", "pass")));
    assert!(is_passive(&with(
        r#"print("it's \"1\" second(s) #", n)  # as watchdog(8) does"#,
        "'''a.b = (c)'''"
    )));
    assert!(!is_passive(&(with("print()", "pass") + "while thread.is_alive(): request.test()")));
    assert!(!is_passive(&with("print()", "other.push(1)")));
    let acts = ["tell()", "done.set()", "other.push(1)", "state.ready = True", "ready[0] += 1", "hooks[0]()"];
    for act in acts.into_iter().chain([
        "global ready",
        "with lock: pass",
        "raise Done",
        "path()",
        "gate.wait()",
        "print(f'{tell()}')",
    ]) {
        assert!(!is_passive(&with(&format!("if due: {act}"), "pass")), "{act}");
    }
    let passing = |argument: &str| {
        is_passive(&format!(
            "def tell():\n  state.ready = True\ndef every(action):\n  def watch():\n    while True: action(); sleep(1)\n\
             every({argument})\n"
        ))
    };
    assert!(passing("bar.refresh") && passing("lambda: print('alive')"));
    assert!(
        !passing("tell")
            && !passing("done.set")
            && !passing("go)\ngo = partial(world.send")
            && !passing("\n  tell,\n")
    );
    assert!(!is_passive("def edited_since():\n  sleep(1)"));
}
