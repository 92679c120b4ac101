//! `/metrics` for Prometheus. Each page is made from one snapshot, so no series outlives its subject.

mod daemon;
mod devices;
mod jobs;
mod listener;
mod page;

pub use self::listener::{check_metrics, serve_metrics};
