//! Fits a verdict's advice to its job: it names the costliest call or kernel, and no step that was taken already.

use gputally_model::verdict::HOW_TO_START;
use gputally_proto::v1::{self as pb, VerdictKind};

use super::diagnosis::decode_place;
use crate::text::{seconds, shortened};

/// A call that takes less of the host time than this explains no loss.
const MIN_SHARE: f64 = 0.05;
const MAX_NAME_WIDTH: usize = 80;

/// The job, with its advice so fitted. Without its tables of costs, nothing is added.
pub fn with_fitted_advice(mut job: pb::Job) -> pb::Job {
    let (clause, has_ended) = (costliest(&job), job.state() == pb::JobState::Ended);
    if let Some(pb::Verdict { advice, .. }) = job.verdict.as_mut().filter(|it| !it.advice.is_empty()) {
        if job.id.starts_with("run:") {
            *advice = advice.replace(HOW_TO_START, "");
        }
        if has_ended {
            *advice = advice.trim_start_matches("end the job, and ").into();
        }
        advice.extend(clause.map(|clause| format!("; {clause}")));
    }
    job
}

fn costliest(job: &pb::Job) -> Option<String> {
    let host = job.host?;
    let host_time =
        [host.useful_seconds, host.gpu_runtime_seconds].into_iter().flatten().sum::<f64>() + host.mpi_seconds;
    let call = |is_mpi: bool| {
        let top = job.calls.iter().find(|row| !row.other && row.name.starts_with("MPI_") == is_mpi)?;
        let time = top.seconds.filter(|&time| time > 0.0 && time >= MIN_SHARE * host_time)?;
        let site =
            job.call_sites.iter().find(|site| site.name == top.name).and_then(|site| site.place.as_ref());
        let site = site.map(decode_place).filter(|place| !place.is_in_interpreter());
        let site = site.map(|place| format!(", above all at {}", place.short())).unwrap_or_default();
        let runtime = if is_mpi { "MPI" } else { "GPU" };
        Some(format!("the costliest {runtime} call is {} ({} in all){site}", top.name, seconds(time)))
    };
    let kernel = || {
        let top = job.kernels.iter().find(|row| !row.other)?;
        let name = shortened(&top.name, MAX_NAME_WIDTH);
        Some(format!("the costliest kernel is {name} ({} in all)", seconds(top.seconds?)))
    };
    match job.verdict.as_ref()?.kind() {
        VerdictKind::CommunicationBound | VerdictKind::Imbalanced => call(true).or_else(kernel),
        VerdictKind::TransferBound | VerdictKind::HostBound => call(false).or_else(kernel),
        _ => None,
    }
}
