//! Events.

use gputally_api::wire::{timestamp, verdict_kind};
use gputally_model::report::{Event, EventKind};
use gputally_proto::v1::{self as pb, EventKind as Kind};

use super::device::{health_state, tally};
use crate::devices::XidCount;
use crate::server::access::Caller;

pub(crate) fn event(event: &Event, caller: &Caller) -> pb::Event {
    let jobs = caller.jobs_in(event);
    let of = |kind: Kind| pb::Event {
        sequence: event.sequence,
        time: Some(timestamp(event.time)),
        kind: kind.into(),
        message: event.message.clone(),
        job_ids: jobs.map(ToString::to_string).collect(),
        device_id: event.device.as_ref().map(ToString::to_string).unwrap_or_default(),
        ..pb::Event::default()
    };
    match event.kind {
        EventKind::ProcessOutlivedJob { pid } => pb::Event { pid: Some(pid), ..of(Kind::ProcessOutlivedJob) },
        EventKind::History => of(Kind::History),
        EventKind::Verdict { from, to } => pb::Event {
            verdict: Some(verdict_kind(to).into()),
            previous_verdict: Some(verdict_kind(from).into()),
            ..of(Kind::Verdict)
        },
        EventKind::DeviceHealth { state, ref reason, previous } => pb::Event {
            health: Some(pb::DeviceHealth { state: health_state(state).into(), reason: reason.clone() }),
            previous_health: previous.map(|state| health_state(state).into()),
            ..of(Kind::DeviceHealth)
        },
        EventKind::Xid { code, count } => {
            pb::Event { xid: Some(tally((&code, &XidCount { count, latest: event.time }))), ..of(Kind::Xid) }
        }
    }
}
