//! Reports through the wire conversion and the merge.

mod filled;
mod merge;
mod round_trip;
