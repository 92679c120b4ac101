//! What the daemon and its clients share about the API: converting reports, merging them, and describing their fields.

#![forbid(unsafe_code)]

pub mod fields;
pub mod merge;
pub mod text;
pub mod wire;
