//! The node.

use std::sync::atomic::Ordering::Relaxed;

use gputally_api::wire::timestamp;
use gputally_proto::v1 as pb;

use super::device::vendor;
use crate::devices::{Backend, BackendState};
use crate::handles::Handles;
use crate::history::History;
use crate::segments::Refusal;
use crate::server::access::Caller;
use crate::snapshot::Snapshot;

pub(crate) fn node(handles: &Handles, snapshot: &Snapshot, caller: &Caller) -> pb::Node {
    let refused = &handles.refusals;
    pb::Node {
        hostname: snapshot.node.hostname.clone(),
        version: env!("CARGO_PKG_VERSION").to_owned(),
        start_time: Some(timestamp(snapshot.node.started)),
        snapshot_time: Some(timestamp(snapshot.taken)),
        backends: snapshot.inventory.backends.iter().map(backend).collect(),
        caller_is_operator: caller.is_operator,
        accepted_segments: snapshot.segments_accepted,
        refused_segments: snapshot.refusals.iter().map(refusal).collect(),
        forgotten_jobs: snapshot.jobs_forgotten,
        history: Some(history(handles.history.as_ref())),
        surroundings: Some(crate::server::surroundings::surroundings()),
        api_refusals: Some(pb::ApiRefusals {
            connections: refused.connections.load(Relaxed),
            watchers: refused.watchers.load(Relaxed),
            calls: refused.calls.load(Relaxed),
            requests: refused.requests.load(Relaxed),
        }),
    }
}

fn history(history: Option<&History>) -> pb::History {
    let status = history.map(History::status);
    let state = match &status {
        None => pb::HistoryState::Disabled,
        Some(status) if status.failure.is_some() => pb::HistoryState::Failing,
        Some(_) => pb::HistoryState::Ok,
    };
    pb::History { state: state.into(), problem: status.unwrap_or_default().problem() }
}

fn backend(backend: &Backend) -> pb::Backend {
    let state = match backend.state {
        BackendState::Starting => pb::BackendState::Starting,
        BackendState::Active => pb::BackendState::Active,
        BackendState::Degraded => pb::BackendState::Degraded,
        BackendState::Absent => pb::BackendState::Absent,
        BackendState::Failed => pb::BackendState::Failed,
        BackendState::Released => pb::BackendState::Released,
    };
    pb::Backend {
        vendor: vendor(backend.vendor).into(),
        state: state.into(),
        reason: backend.reason.clone(),
        driver_version: backend.driver_version.clone(),
    }
}

fn refusal(&(cause, count): &(Refusal, u64)) -> pb::SegmentRefusal {
    let cause = match cause {
        Refusal::BadMessage => pb::RefusalCause::BadMessage,
        Refusal::NotMemfd => pb::RefusalCause::NotMemfd,
        Refusal::Unsealed => pb::RefusalCause::Unsealed,
        Refusal::Truncated => pb::RefusalCause::Truncated,
        Refusal::Oversized => pb::RefusalCause::Oversized,
        Refusal::Garbage => pb::RefusalCause::Garbage,
        Refusal::Version => pb::RefusalCause::Version,
        Refusal::NotOwner => pb::RefusalCause::NotOwner,
        Refusal::Limit => pb::RefusalCause::Limit,
        Refusal::Unreadable => pb::RefusalCause::Unreadable,
    };
    pb::SegmentRefusal { cause: cause.into(), count }
}
