//! The `Watch` stream, which holds one snapshot at most, however slow its client is.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use gputally_api::wire;
use gputally_model::report::{Job, JobId};
use gputally_proto::v1::watch_response::Update;
use gputally_proto::v1::{self as pb, WatchRequest, WatchResponse};
use tokio::sync::watch;
use tokio_stream::StreamExt;
use tokio_stream::wrappers::WatchStream;
use tonic::Status;

use super::access::{Answer, Call, Caller};
use super::events::Filter;
use super::messages;
use crate::snapshot::Snapshot;

const MAX_SKIPPED: u32 = 16;

pub type Updates = tonic::codegen::BoxStream<WatchResponse>;

/// The newest snapshot that is due, with its number in the stream.
type Due = (u64, Arc<Snapshot>);

pub async fn start(call: Call<'_>, request: WatchRequest) -> Answer<Updates> {
    let interval = request.interval_seconds.unwrap_or(1.0);
    if !(0.1..=3600.0).contains(&interval) {
        return Err(Status::invalid_argument("interval_seconds must be from 0.1 to 3600"));
    }
    let (handles, first, caller) = (call.handles.clone(), Arc::clone(call.snapshot), call.caller.clone());
    let job = match request.job_id.as_str() {
        "" => String::new(),
        id => caller.job(&first, id)?.id.to_string(),
    };
    let sequence = request.after_sequence.unwrap_or(first.events.latest());
    if sequence < first.events.after {
        return Err(Status::out_of_range(
            "the events after after_sequence are no longer in memory; catch up with ListEvents, and give its latest_sequence",
        ));
    }
    let ended = ended(&first, &caller);
    let filter = Filter { caller, job, device: String::new(), after: SystemTime::UNIX_EPOCH };
    let mut watcher = Watcher { filter, next: 0, sequence, ended };

    let (due, updates) = watch::channel((0, first));
    tokio::spawn(async move {
        tokio::select! {
            () = handles.stopped() => {}
            () = due.closed() => {}
            () = pace(handles.snapshots.clone(), Duration::from_secs_f64(interval), &due) => {}
        }
    });
    let last = tokio_stream::once(Err(Status::unavailable("the daemon is stopping")));
    Ok(Box::pin(WatchStream::new(updates).map(move |due| watcher.message(&due)).chain(last)))
}

async fn pace(mut snapshots: watch::Receiver<Arc<Snapshot>>, interval: Duration, due: &watch::Sender<Due>) {
    for number in 1.. {
        tokio::time::sleep(interval).await;
        let sent = due.borrow().1.taken;
        let Ok(newer) = snapshots.wait_for(|snapshot| snapshot.taken != sent).await.map(|it| it.clone())
        else {
            return;
        };
        due.send_replace((number, newer));
    }
}

struct Watcher {
    /// The caller, and the one job that it watches, if any.
    filter: Filter,
    /// The number of the snapshot that the client should get next.
    next: u64,
    /// The client has had the events up to this one.
    sequence: u64,
    /// The jobs whose end the client has been told of.
    ended: HashSet<(JobId, SystemTime)>,
}

impl Watcher {
    fn message(&mut self, (number, snapshot): &Due) -> Result<WatchResponse, Status> {
        let skipped = number - self.next;
        let Some(skipped_snapshots) = u32::try_from(skipped).ok().filter(|&count| count <= MAX_SKIPPED)
        else {
            return Err(Status::resource_exhausted(format!(
                "the client is lagging by {skipped} snapshots; watch again, and read faster or ask for a longer interval"
            )));
        };
        if self.sequence < snapshot.events.displaced {
            return Err(Status::resource_exhausted(
                "the client is lagging behind the events in memory; catch up with ListEvents, and watch again",
            ));
        }
        let filter @ Filter { caller, job: only, .. } = &self.filter;
        let events = snapshot.events.since(self.sequence).filter(|event| filter.passes(event));
        let wanted = |job: &&Arc<Job>| match only.as_str() {
            "" => job.ended.is_none_or(|end| !self.ended.contains(&(job.id.clone(), end))),
            id => job.id.as_str() == id,
        };
        let job = |job: &Arc<Job>| pb::Job {
            regions: if only.is_empty() { Vec::new() } else { wire::regions(job) },
            ..wire::job(&snapshot.node.hostname, job, None)
        };
        let update = Update::Snapshot(pb::Snapshot {
            time: Some(wire::timestamp(snapshot.taken)),
            devices: messages::devices(snapshot, caller),
            jobs: caller.jobs(snapshot).filter(wanted).map(job).collect(),
            skipped_snapshots,
            events: events.map(|event| messages::event(event, caller)).collect(),
        });
        self.sequence = self.sequence.max(snapshot.events.latest());
        self.next = number + 1;
        self.ended = ended(snapshot, caller);
        Ok(WatchResponse { update: Some(update) })
    }
}

fn ended(snapshot: &Snapshot, caller: &Caller) -> HashSet<(JobId, SystemTime)> {
    caller.jobs(snapshot).filter_map(|job| Some((job.id.clone(), job.ended?))).collect()
}
