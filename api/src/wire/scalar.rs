//! Conversions that all messages share. A file may hold any number, so decoding brings each into range.

use std::time::{Duration, SystemTime};

/// Longer than any job, and short enough to add up over any number of nodes.
const MAX_SECONDS: f64 = 1e13;

/// The end of the year 9999, past which a timestamp has no JSON form.
pub const MAX_TIMESTAMP_SECONDS: i64 = 253_402_300_799;

/// A time of day.
pub fn timestamp(time: SystemTime) -> pbjson_types::Timestamp {
    let since = time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
    pbjson_types::Timestamp {
        seconds: since.as_secs().try_into().unwrap_or(MAX_TIMESTAMP_SECONDS).min(MAX_TIMESTAMP_SECONDS),
        nanos: since.subsec_nanos().cast_signed(),
    }
}

/// The inverse of [`timestamp`].
pub fn decode_timestamp(time: pbjson_types::Timestamp) -> SystemTime {
    let seconds = time.seconds.clamp(0, MAX_TIMESTAMP_SECONDS).cast_unsigned();
    SystemTime::UNIX_EPOCH + Duration::new(seconds, time.nanos.clamp(0, 999_999_999).cast_unsigned())
}

/// A duration. A negative number or NaN gives zero.
pub fn decode_seconds(seconds: f64) -> Duration {
    Duration::try_from_secs_f64(seconds.clamp(0.0, MAX_SECONDS)).unwrap_or_default()
}

/// A fraction from 0 to 1. NaN gives 0.
pub fn decode_fraction(value: f64) -> f64 {
    if value > 0.0 { value.min(1.0) } else { 0.0 }
}
