//! Stacks.

use gputally_model::process_facts::Place;
use gputally_model::stacks::{Frame, Stack, Stacks};
use gputally_proto::v1 as pb;

use super::convert::{Wire, messages};
use super::scalar::decode_timestamp;

messages! {
    Stack => pb::Stack {
        ranks, pids, threads, thread_name, frames, inner_frames_differ, problem,
        is_main_thread: main_thread, is_child: child, is_running: running
    };
}

/// A job's stacks, or none.
pub fn stacks(stacks: Option<&Stacks>) -> pb::GetStacksResponse {
    let Some(Stacks { taken, groups, omitted_threads }) = stacks else { return Default::default() };
    pb::GetStacksResponse { stacks: groups.encode(), time: taken.encode(), omitted_threads: *omitted_threads }
}

/// The inverse of `stacks`.
pub fn decode_stacks(
    pb::GetStacksResponse { stacks, time, omitted_threads }: pb::GetStacksResponse,
) -> Option<Stacks> {
    Some(Stacks { taken: decode_timestamp(time?), groups: Wire::decode(&stacks), omitted_threads })
}

/// The stacks that a report holds.
pub fn decode_job_stacks(job: &pb::Job) -> Option<Stacks> {
    let (stacks, time, omitted_threads) = (job.stacks.clone(), job.stacks_time, job.stacks_omitted_threads);
    decode_stacks(pb::GetStacksResponse { stacks, time, omitted_threads })
}

impl Wire<pb::Frame> for Frame {
    fn encode(&self) -> pb::Frame {
        let pb::Place { function, file, line, module, address } = self.place.encode();
        pb::Frame { function, file, line, module, address, python: self.is_python, own_code: self.is_own }
    }

    fn decode(frame: &pb::Frame) -> Self {
        let pb::Frame { function, file, line, module, address, python, own_code } = frame.clone();
        let place = Place::decode(&pb::Place { function, file, line, module, address });
        Self { place, is_python: python, is_own: own_code }
    }
}
