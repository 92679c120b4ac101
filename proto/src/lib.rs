//! The gputally.v1 gRPC API.
