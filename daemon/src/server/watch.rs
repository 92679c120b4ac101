//! The `Watch` stream, which holds no snapshot between its messages, however slow its client is.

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

type Snapshots = watch::Receiver<Arc<Snapshot>>;

pub async fn start(call: Call<'_>, request: WatchRequest) -> Answer<Updates> {
    let interval = request.interval_seconds.unwrap_or(1.0);
    if !(0.1..=3600.0).contains(&interval) {
        return Err(Status::invalid_argument("interval_seconds must be from 0.1 to 3600"));
    }
    let (handles, first, caller) = (call.handles.clone(), call.snapshot, call.caller.clone());
    let job = match request.job_id.as_str() {
        "" => String::new(),
        id => caller.job(first, id)?.id.to_string(),
    };
    let sequence = request.after_sequence.unwrap_or(first.events.latest());
    if sequence < first.events.after {
        return Err(Status::out_of_range(
            "the events after after_sequence are no longer in memory; catch up with ListEvents, and give its latest_sequence",
        ));
    }
    let ended = ended(first, &caller);
    let filter = Filter { caller, job, device: String::new(), after: SystemTime::UNIX_EPOCH };
    let watcher = Watcher { filter, next: 0, sent: None, sequence, ended };
    let (snapshots, stopped) = (handles.snapshots.clone(), async move { handles.stopped().await });
    Ok(updates(watcher, snapshots, Duration::from_secs_f64(interval), stopped))
}

/// Each message is made when the client can take it, from the snapshot that is the newest then.
fn updates(
    mut watcher: Watcher,
    snapshots: Snapshots,
    interval: Duration,
    stopped: impl Future<Output = ()> + Send + 'static,
) -> Updates {
    let ((due, numbers), paced) = (watch::channel(0), snapshots.clone());
    let first = snapshots.borrow().taken;
    tokio::spawn(async move {
        tokio::select! {
            () = stopped => {}
            () = due.closed() => {}
            () = pace(paced, first, interval, &due) => {}
        }
    });
    let update = move |number| {
        // The collector cannot publish while a snapshot is borrowed.
        let snapshot = Arc::clone(&snapshots.borrow());
        watcher.update(number, &snapshot)
    };
    let last = tokio_stream::once(Err(Status::unavailable("the daemon is stopping")));
    Box::pin(WatchStream::new(numbers).filter_map(update).chain(last))
}

/// Counts the messages that are due: one for each interval, once there is a newer snapshot.
async fn pace(mut snapshots: Snapshots, mut taken: SystemTime, interval: Duration, due: &watch::Sender<u64>) {
    for number in 1.. {
        tokio::time::sleep(interval).await;
        let Ok(newer) = snapshots.wait_for(|it| it.taken != taken).await.map(|it| it.taken) else { return };
        taken = newer;
        due.send_replace(number);
    }
}

struct Watcher {
    /// The caller, and the one job that it watches, if any.
    filter: Filter,
    /// The number of the message that the client should get next.
    next: u64,
    /// When the last message's snapshot was taken.
    sent: Option<SystemTime>,
    /// The client has had the events up to this one.
    sequence: u64,
    /// The jobs whose end the client has been told of.
    ended: HashSet<(JobId, SystemTime)>,
}

impl Watcher {
    /// `None` if the last message was so late that it had this snapshot already.
    fn update(&mut self, number: u64, snapshot: &Snapshot) -> Option<Answer<WatchResponse>> {
        let skipped = number - std::mem::replace(&mut self.next, number + 1);
        let is_new = self.sent.replace(snapshot.taken) != Some(snapshot.taken);
        is_new.then(|| self.message(skipped, snapshot))
    }

    fn message(&mut self, skipped: u64, snapshot: &Snapshot) -> Answer<WatchResponse> {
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
        self.ended = ended(snapshot, caller);
        Ok(WatchResponse { update: Some(update) })
    }
}

fn ended(snapshot: &Snapshot, caller: &Caller) -> HashSet<(JobId, SystemTime)> {
    caller.jobs(snapshot).filter_map(|job| Some((job.id.clone(), job.ended?))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::snapshot::Node;

    fn snapshot(second: u64) -> Arc<Snapshot> {
        let started = SystemTime::UNIX_EPOCH + Duration::from_secs(second);
        Arc::new(Snapshot::empty(Arc::new(Node { hostname: String::new(), started })))
    }

    fn watcher() -> Watcher {
        let after = SystemTime::UNIX_EPOCH;
        let filter = Filter { caller: Caller::ROOT, job: String::new(), device: String::new(), after };
        Watcher { filter, next: 0, sent: None, sequence: 0, ended: HashSet::new() }
    }

    #[tokio::test]
    async fn a_watch_holds_no_snapshot_between_its_messages() {
        let (publisher, snapshots) = watch::channel(snapshot(1));
        let mut updates = updates(watcher(), snapshots, Duration::from_secs(3600), std::future::pending());
        updates.next().await.unwrap().unwrap();
        assert_eq!(Arc::strong_count(&publisher.send_replace(snapshot(2))), 1);
    }

    #[test]
    fn a_snapshot_is_not_sent_twice() {
        let mut watcher = watcher();
        assert!(watcher.update(0, &snapshot(1)).is_some());
        assert!(watcher.update(1, &snapshot(1)).is_none());
        let Update::Snapshot(next) = watcher.update(2, &snapshot(2)).unwrap().unwrap().update.unwrap();
        assert_eq!(next.skipped_snapshots, 0);
    }
}
