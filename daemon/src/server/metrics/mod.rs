//! `/metrics` for Prometheus. Each page is made from one snapshot, so no series outlives its subject.

mod daemon;
mod devices;
mod jobs;
mod listener;
mod page;

use std::time::Duration;

pub use self::listener::{MetricsError, check_metrics, serve_metrics};
use self::page::Page;
use super::overview;
use crate::Snapshot;

/// Prometheus would take an older snapshot's figures for current ones.
const OLDEST: Duration = Duration::from_secs(30);

fn render(snapshot: &Snapshot, has_jobs: bool, connections_dropped: u64) -> String {
    let mut page = Page::default();
    let (node, listed) = overview(snapshot);
    let age = snapshot.taken.elapsed().unwrap_or_default();
    daemon::write(&mut page, &node, age, connections_dropped);
    if age <= OLDEST {
        devices::write(&mut page, snapshot, &node, &listed);
        if has_jobs {
            jobs::write(&mut page, snapshot);
        }
    }
    page.into_text()
}
