//! Between the model's types and the API's messages, with one file for each family of messages.
//!
//! Most types convert in both directions through [`Wire`]. For the others, `x` makes a message from the model's type,
//! and `decode_x` beside it goes back. Each direction names every field of what it makes, so a new field does not compile
//! until it is handled. Where the model has no rule for adding two nodes' figures, `merge_x` is in the same file.

mod accounting;
mod advice;
mod allocation;
mod convert;
mod costs;
mod device;
mod diagnosis;
mod job;
mod process;
mod process_evidence;
mod region;
mod scalar;
mod stacks;
mod totals;
mod unseen;
mod verdict;

pub use self::accounting::{decode_host, decode_mpi, host, mpi};
pub use self::advice::with_fitted_advice;
pub(crate) use self::allocation::{merge_allocation, merge_resources};
pub use self::convert::Wire;
pub use self::costs::first_costs;
pub(crate) use self::costs::{costs, decode_costs};
pub use self::device::{decode_busy, decode_device_time, device, device_span};
pub use self::diagnosis::{decode_place, diagnosis};
pub use self::job::{Timelines, job, report};
pub use self::process::{evidence, process, runtime_kind};
pub use self::region::regions;
pub use self::scalar::{MAX_TIMESTAMP_SECONDS, decode_fraction, decode_seconds, decode_timestamp, timestamp};
pub use self::stacks::{decode_job_stacks, decode_stacks, stacks};
pub(crate) use self::totals::merge_totals;
pub use self::totals::{decode_totals, totals};
pub use self::unseen::unseen;
pub use self::verdict::{decode_evidence, kind as verdict_kind, with_evidence as verdict_with_evidence};
