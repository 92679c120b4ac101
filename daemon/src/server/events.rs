//! Lists events, from the history and then from memory.

use std::time::SystemTime;

use gputally_model::report::{Event, JobId};
use gputally_proto::v1 as pb;

use super::access::{Answer, Call, Caller};
use super::page::Page;
use super::{jobs, messages};
use crate::devices::any_named;

/// Which events a client gets. An empty ID stands for any.
#[derive(Clone)]
pub struct Filter {
    pub caller: Caller,
    pub job: String,
    pub device: String,
    pub after: SystemTime,
}

impl Filter {
    pub fn passes(&self, event: &Event) -> bool {
        event.time > self.after
            && self.caller.sees_event(event)
            && (self.job.is_empty() || self.caller.jobs_in(event).any(|id| id.as_str() == self.job))
            && (self.device.is_empty() || event.device.as_ref().is_some_and(|id| id.as_str() == self.device))
    }
}

pub async fn list(call: Call<'_>, request: pb::ListEventsRequest) -> Answer<pb::ListEventsResponse> {
    let Call { handles, snapshot, caller } = call;
    let mut page = Page::new("events", request.page_size, &request.page_token)?;
    let after = page.after.and_then(|key| key.parse().ok()).unwrap_or(0).max(request.after_sequence);
    let time = messages::time("after_time", request.after_time)?;
    let job = match request.job_id.as_str() {
        "" => None,
        id => jobs::find(call, id).await.ok(),
    };
    // Events have the ID that the job had then, which is neither its alias nor `ID~N`.
    let job = job.map_or(request.job_id, |job| {
        JobId::split(job.id.as_str()).map_or(job.id.as_str(), |(id, _)| id).to_owned()
    });
    let device = match any_named(&snapshot.inventory, &request.device_id)[..] {
        [gpu] => gpu.id.to_string(),
        _ => request.device_id,
    };
    let filter = Filter { caller: caller.clone(), job, device: device.clone(), after: time };
    let recent = &snapshot.events;
    let mut events: Vec<_> = recent.since(after).filter(|event| filter.passes(event)).cloned().collect();
    let history_problem = match &handles.history {
        Some(history) if after < recent.after => {
            let (range, limit) = ((after, recent.after), page.size);
            let found = history.ask(caller.is_operator, move |store| {
                store.events(range, time, limit, |event| filter.passes(event))
            });
            match found.await {
                Ok(batch) => {
                    page.stop = batch.stopped_at.map(key);
                    events.extend(batch.items);
                    history.status().problem()
                }
                Err(problem) => problem,
            }
        }
        None if after < recent.displaced => {
            "The history is switched off, so earlier events are gone.".to_owned()
        }
        _ => String::new(),
    };
    let keyed = events.into_iter().map(|event| (key(event.sequence), event));
    let (events, next_page_token) = page.of(keyed, |event| messages::event(&event, caller));
    let latest_sequence = if next_page_token.is_empty() { recent.latest().max(after) } else { 0 };
    Ok(pb::ListEventsResponse {
        events,
        next_page_token,
        history_problem,
        latest_sequence,
        device_id: device,
    })
}

fn key(sequence: u64) -> String {
    format!("{sequence:020}")
}
