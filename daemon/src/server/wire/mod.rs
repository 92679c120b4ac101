//! From a snapshot's types to the API's.

mod accounting;
mod device;
mod job;
mod node;
mod process;
mod region;
mod unseen;

use std::time::SystemTime;

pub(super) use device::{device, evidence};
pub(super) use job::{job, report};
pub(super) use node::node;
pub(super) use process::{process, runtime_kind};
pub(super) use region::regions;

/// The end of the year 9999, past which a timestamp has no JSON form.
const LAST_SECOND: i64 = 253_402_300_799;

pub(super) fn timestamp(time: SystemTime) -> pbjson_types::Timestamp {
    let since = time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
    pbjson_types::Timestamp {
        seconds: since.as_secs().try_into().unwrap_or(LAST_SECOND).min(LAST_SECOND),
        nanos: since.subsec_nanos().cast_signed(),
    }
}
