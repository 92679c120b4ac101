//! Between the model's types and the API's messages.

mod accounting;
mod allocation;
mod job;
mod process;
mod region;
mod unseen;
mod verdict;

use std::time::SystemTime;

pub use self::accounting::{efficiency, host, mpi};
pub use self::job::{Timelines, job, report};
pub use self::process::{evidence, process, runtime_kind};
pub use self::region::regions;
pub use self::unseen::unseen;
pub use self::verdict::{kind as verdict_kind, with_evidence as verdict_with_evidence};

/// The end of the year 9999, past which a timestamp has no JSON form.
pub const LAST_SECOND: i64 = 253_402_300_799;

/// A time of day.
pub fn timestamp(time: SystemTime) -> pbjson_types::Timestamp {
    let since = time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
    pbjson_types::Timestamp {
        seconds: since.as_secs().try_into().unwrap_or(LAST_SECOND).min(LAST_SECOND),
        nanos: since.subsec_nanos().cast_signed(),
    }
}
