//! The API's messages for what only a daemon knows: its node, devices and events, as one caller may see them.

mod device;
mod event;
mod node;

use std::time::{Duration, SystemTime};

use gputally_api::wire::MAX_TIMESTAMP_SECONDS;

pub(super) use device::device;
pub(super) use event::event;
pub(super) use node::node;

/// A request's time, which is the earliest there is if it is absent.
pub(super) fn time(field: &str, time: Option<pbjson_types::Timestamp>) -> Result<SystemTime, tonic::Status> {
    let pbjson_types::Timestamp { seconds, nanos } = time.unwrap_or_default();
    let nanos =
        u32::try_from(nanos).ok().filter(|&nanos| nanos < 1_000_000_000 && seconds <= MAX_TIMESTAMP_SECONDS);
    let nanos =
        nanos.ok_or_else(|| tonic::Status::invalid_argument(format!("{field} is not a valid timestamp")))?;
    Ok(SystemTime::UNIX_EPOCH
        + seconds.try_into().map_or(Duration::ZERO, |seconds| Duration::new(seconds, nanos)))
}
