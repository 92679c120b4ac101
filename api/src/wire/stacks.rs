//! Stacks.

use gputally_model::process_facts::Place;
use gputally_model::stacks::{Frame, Stack, Stacks};
use gputally_proto::v1 as pb;

use super::scalar::{decode_timestamp, timestamp};

/// A job's stacks, or none.
pub fn stacks(stacks: Option<&Stacks>) -> pb::GetStacksResponse {
    let Some(Stacks { taken, groups, omitted_threads }) = stacks else { return Default::default() };
    let (stacks, time) = (groups.iter().cloned().map(stack).collect(), Some(timestamp(*taken)));
    pb::GetStacksResponse { stacks, time, omitted_threads: *omitted_threads }
}

/// The inverse of `stacks`.
pub fn decode_stacks(
    pb::GetStacksResponse { stacks, time, omitted_threads }: pb::GetStacksResponse,
) -> Option<Stacks> {
    let groups = stacks.into_iter().map(decode_stack).collect();
    Some(Stacks { taken: decode_timestamp(time?), groups, omitted_threads })
}

/// The stacks that a report holds.
pub fn decode_job_stacks(job: &pb::Job) -> Option<Stacks> {
    let (stacks, time, omitted_threads) = (job.stacks.clone(), job.stacks_time, job.stacks_omitted_threads);
    decode_stacks(pb::GetStacksResponse { stacks, time, omitted_threads })
}

fn stack(stack: Stack) -> pb::Stack {
    let Stack {
        ranks,
        pids,
        threads,
        thread_name,
        is_main_thread,
        is_child,
        is_running,
        frames,
        inner_frames_differ,
        problem,
    } = stack;
    pb::Stack {
        ranks,
        pids,
        frames: frames.iter().map(frame).collect(),
        threads,
        thread_name: thread_name.to_string(),
        main_thread: is_main_thread,
        child: is_child,
        running: is_running,
        inner_frames_differ,
        problem: problem.unwrap_or_default().to_string(),
    }
}

fn decode_stack(stack: pb::Stack) -> Stack {
    let pb::Stack {
        ranks,
        pids,
        frames,
        threads,
        thread_name,
        main_thread,
        child,
        running,
        inner_frames_differ,
        problem,
    } = stack;
    Stack {
        ranks,
        pids,
        threads,
        thread_name: thread_name.into(),
        is_main_thread: main_thread,
        is_child: child,
        is_running: running,
        frames: frames.into_iter().map(decode_frame).collect(),
        inner_frames_differ,
        problem: (!problem.is_empty()).then(|| problem.into()),
    }
}

fn frame(Frame { place, is_python, is_own }: &Frame) -> pb::Frame {
    let pb::Place { function, file, line, module, address } = super::diagnosis::place(place);
    pb::Frame { function, file, line, module, address, python: *is_python, own_code: *is_own }
}

fn decode_frame(pb::Frame { function, file, line, module, address, python, own_code }: pb::Frame) -> Frame {
    let place = Place { function: function.into(), file: file.into(), line, module: module.into(), address };
    Frame { place, is_python: python, is_own: own_code }
}
