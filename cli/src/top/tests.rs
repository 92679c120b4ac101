//! The screens of a made-up node with 8 GPUs and 256 ranks, against the text under `snapshots/`.

use anyhow::anyhow;
use gputally_proto::v1::{Device, Job};
use insta::assert_snapshot;
use ratatui::backend::TestBackend;
use ratatui::crossterm::event::KeyCode;
use ratatui::prelude::*;
use serde_json::{Value, from_value, json};

use super::feed::Sample;
use super::state::Top;
use super::{keys, screen};
use crate::view::tests::job_with_totals_and_a_label;
use crate::view::text::is_unsafe;

fn reading(value: f64) -> Value {
    json!({"value": value, "status": "READING_STATUS_OK"})
}

fn device(index: u32, tick: u32) -> Device {
    let owner = if index < 6 { "slurm:4711" } else { "slurm:4720" };
    let busy = if index < 6 { f64::from((tick * (index + 1)) % 9) / 8.0 } else { 0.0 };
    let mut device = json!({
        "id": format!("GPU-5e1f0c3{index}-7a2b-4c6d-8e9f-0123456789ab"), "index": index, "name": "NVIDIA H100 80GB HBM3", "holderJobIds": [owner],
        "health": {"state": "HEALTH_STATE_HEALTHY"}, "utilization": reading(busy), "powerWatts": reading(70.0 + 600.0 * busy),
        "memoryUsedBytes": reading(f64::from(index) * 1e10), "memoryTotalBytes": reading(85.9e9), "temperatureCelsius": reading(61.0),
    });
    if index == 7 {
        device["health"] = json!({"state": "HEALTH_STATE_LOST", "reason": "it fell off the bus"});
        for field in ["utilization", "powerWatts", "memoryUsedBytes", "temperatureCelsius"] {
            device[field] = json!({"status": "READING_STATUS_LOST"});
        }
    }
    from_value(device).unwrap()
}

fn rank(rank: u32) -> Value {
    let mpi = if rank == 200 { 0.0 } else { f64::from(20 + rank % 5 * 5) };
    let thread = match rank {
        200 => {
            json!({"state": "THREAD_STATE_GPU_SYNC", "call": "cudaStreamSynchronize", "stateSeconds": 4.2})
        }
        _ => json!({"state": "THREAD_STATE_MPI", "call": "MPI_Allreduce", "stateSeconds": 3.9}),
    };
    json!({
        "pid": 9000 + rank, "rank": rank, "command": "solver", "state": "PROCESS_STATE_RUNNING", "elapsedSeconds": 100, "mpi": {},
        "host": {"usefulSeconds": 20, "mpiSeconds": mpi, "gpuRuntimeSeconds": 80.0 - mpi}, "threads": [thread],
    })
}

fn solver() -> Job {
    let used = |index: u32| {
        json!({
            "deviceId": format!("GPU-5e1f0c3{index}-7a2b-4c6d-8e9f-0123456789ab"), "allocated": true, "used": true, "kernelSeconds": 40 + 8 * index,
            "copySeconds": 10, "idleSeconds": 50 - 8 * index,
        })
    };
    let job = json!({
        "id": "slurm:4711", "uid": 1000, "command": "solver", "state": "JOB_STATE_RUNNING", "startTime": "2026-03-01T11:00:00Z",
        "elapsedSeconds": 100, "localRanks": 256, "processCount": 256, "runningProcessCount": 256, "host": {}, "allocation": {},
        "verdict": {
            "kind": "VERDICT_KIND_IMBALANCED", "advice": "share the work out more evenly",
            "reason": "over 5 min, the others waited for rank 200, whose device was busy for 90% of the time against a mean of 70%",
        },
        "efficiency": {"parallel": 0.2, "mpiLoadBalance": 0.7, "mpiCommunication": 1, "gpuParallel": 0.6, "gpuLoadBalance": 0.75},
        "devices": (0..6).map(used).collect::<Vec<_>>(), "processes": (0..256).map(rank).collect::<Vec<_>>(),
    });
    from_value(job).unwrap()
}

fn sample(tick: u32) -> Sample {
    let idle = json!({
        "id": "slurm:4720", "uid": 1001, "command": "jupyter-lab", "startTime": "2026-03-01T11:30:00Z", "allocation": {},
        "verdict": {"kind": "VERDICT_KIND_IDLE", "reason": "its 2 devices have been unused for 30 min"},
        "devices": [{"allocated": true}, {"allocated": true}],
    });
    let node = json!({"hostname": "gpu07", "snapshotTime": "2026-03-01T12:00:00Z", "callerIsOperator": true});
    Sample {
        is_tick: true,
        node: from_value(node).unwrap(),
        devices: (0..8).map(|index| device(index, tick)).collect(),
        jobs: vec![solver(), from_value(idle).unwrap()],
        users: [(1000, "user1".to_owned())].into(),
        open: Some(("slurm:4711".to_owned(), Ok(solver()))),
        ..Sample::default()
    }
}

fn top() -> Top {
    let mut top = Top::new(None, true);
    (0..30).for_each(|tick| top.update(Ok(sample(tick))));
    top
}

/// Presses each key on a screen of this size. `\n` is Enter, and `\t` is Tab.
fn after(top: &mut Top, pressed: &str, width: u16, height: u16) -> TestBackend {
    let mut terminal = Terminal::new(TestBackend::new(width, height)).unwrap();
    for letter in pressed.chars() {
        terminal.draw(|frame| screen::draw(frame, top)).unwrap();
        let key = match letter {
            '\n' => KeyCode::Enter,
            '\t' => KeyCode::Tab,
            _ => KeyCode::Char(letter),
        };
        keys::press(top, key.into());
    }
    terminal.draw(|frame| screen::draw(frame, top)).unwrap();
    terminal.backend().clone()
}

#[test]
fn the_node() {
    assert_snapshot!(after(&mut top(), "", 80, 24));
}

#[test]
fn a_large_screen_with_the_devices_by_power() {
    assert_snapshot!(after(&mut top(), "\tsssss", 120, 40));
}

#[test]
fn a_job() {
    assert_snapshot!(after(&mut top(), "\n", 80, 24));
}

#[test]
fn the_ranks_that_spend_least_in_mpi() {
    assert_snapshot!(after(&mut top(), "\nssssr", 80, 24));
}

#[test]
fn a_filter() {
    assert_snapshot!(after(&mut top(), "\n/CUDA", 80, 24));
}

#[test]
fn the_help() {
    assert_snapshot!(after(&mut top(), "?", 80, 24));
}

#[test]
fn an_outage() {
    let mut top = top();
    (0..3).for_each(|_| top.update(Err(anyhow!("it is not running"))));
    assert_snapshot!(after(&mut top, "j", 80, 24));
}

#[test]
fn every_total_and_label_is_on_a_jobs_screen() {
    let (job, expected) = job_with_totals_and_a_label();
    for (pressed, width, height) in [("\n", 200, 50), ("\nt", 80, 24)] {
        let mut top = top();
        top.update(Ok(Sample { open: Some((job.id.clone(), Ok(job.clone()))), ..sample(0) }));
        let screen = after(&mut top, pressed, width, height).to_string();
        let text =
            screen.replace('"', " ").split_whitespace().collect::<Vec<_>>().join(" ").replace("<b>", "");
        for words in &expected {
            assert!(text.contains(&words.join(" ")), "{words:?} in {screen}");
        }
    }
}

#[test]
fn the_selection_follows_its_job() {
    let mut top = top();
    after(&mut top, "j", 80, 24);
    let mut later = sample(0);
    later.jobs[1].start_time.as_mut().unwrap().seconds = 0;
    top.update(Ok(later));
    after(&mut top, "\n", 80, 24);
    assert_eq!(top.query.job.as_deref(), Some("slurm:4720"));
}

#[test]
fn any_text_at_any_size_stays_text_and_has_no_colour_on_request() {
    let text = "\x1b[2J\r\n\u{202e}計 ".repeat(30);
    for (width, height) in [(1, 1), (40, 10), (41, 18), (61, 19), (80, 24), (250, 70)] {
        for pressed in ["", "\tG", "\nG", "\n/zz\nGsr", "/zz\nj\n", "\nt", "?"] {
            let (mut top, mut sample, mut job) = (Top::new(None, false), sample(1), solver());
            let (verdict, process) = (job.verdict.as_mut().unwrap(), &mut job.processes[255]);
            let (device, call) = (&mut sample.devices[7], process.threads[0].call.as_mut().unwrap());
            for field in [
                &mut verdict.reason,
                &mut verdict.advice,
                &mut job.command,
                &mut process.command,
                call,
                &mut device.name,
                &mut device.id,
                &mut sample.node.hostname,
            ] {
                field.clone_from(&text);
            }
            job.devices[0].device_id.clone_from(&text);
            job.labels.insert(text.clone(), text.clone());
            (sample.jobs[0], sample.open) = (job.clone(), Some((job.id.clone(), Ok(job))));
            top.update(Ok(sample));
            let screen = after(&mut top, pressed, width, height);
            assert!(
                screen
                    .buffer()
                    .content
                    .iter()
                    .all(|cell| !cell.symbol().contains(is_unsafe) && cell.fg == Color::Reset)
            );
            assert!(width < 80 || screen.to_string().contains(r"\u{1b}[2J"));
        }
    }
}
