//! From a snapshot's types to the API's.

mod accounting;
mod allocation;
mod device;
mod event;
mod job;
mod node;
mod process;
mod region;
mod unseen;
mod verdict;

use std::time::{Duration, SystemTime};

pub(super) use device::{device, evidence};
pub(super) use event::event;
pub(super) use job::{Timelines, job, report};
pub(super) use node::node;
pub(super) use process::{process, runtime_kind};
pub(super) use region::regions;
pub(super) use verdict::kind as verdict_kind;

/// The model's figures as the API gives them, for whoever merges nodes.
pub mod encode {
    pub use super::accounting::{efficiency, host, mpi};
    pub use super::unseen::unseen;
    pub use super::verdict::with_evidence as verdict;
}

/// The end of the year 9999, past which a timestamp has no JSON form.
const LAST_SECOND: i64 = 253_402_300_799;

pub(super) fn timestamp(time: SystemTime) -> pbjson_types::Timestamp {
    let since = time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
    pbjson_types::Timestamp {
        seconds: since.as_secs().try_into().unwrap_or(LAST_SECOND).min(LAST_SECOND),
        nanos: since.subsec_nanos().cast_signed(),
    }
}

/// A request's time, which is the earliest there is if it is absent.
pub(super) fn time(field: &str, time: Option<pbjson_types::Timestamp>) -> Result<SystemTime, tonic::Status> {
    let pbjson_types::Timestamp { seconds, nanos } = time.unwrap_or_default();
    let nanos = u32::try_from(nanos).ok().filter(|&nanos| nanos < 1_000_000_000 && seconds <= LAST_SECOND);
    let nanos =
        nanos.ok_or_else(|| tonic::Status::invalid_argument(format!("{field} is not a valid timestamp")))?;
    Ok(SystemTime::UNIX_EPOCH
        + seconds.try_into().map_or(Duration::ZERO, |seconds| Duration::new(seconds, nanos)))
}
