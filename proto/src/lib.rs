//! The gRPC API. Each message's `serde` form is its protobuf JSON.

#![forbid(unsafe_code)]

/// The `gputally.v1` package.
#[allow(missing_docs, clippy::all, clippy::cast_possible_truncation)]
pub mod v1 {
    include!(concat!(env!("OUT_DIR"), "/gputally.v1.rs"));
    include!(concat!(env!("OUT_DIR"), "/gputally.v1.serde.rs"));

    /// The encoded `FileDescriptorSet`, for reflection.
    pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));
}
