//! Events, a line each, so that they can be followed and searched.

use gputally_proto::v1::{Event, EventKind};
use itertools::Itertools;

use super::text::{escaped, time};

pub fn event(event: &Event) -> String {
    let kind = match event.kind() {
        EventKind::Unspecified => "other".to_owned(),
        kind => kind.as_str_name().trim_start_matches("EVENT_KIND_").to_lowercase().replace('_', "-"),
    };
    let subjects = event.job_ids.iter().chain([&event.device_id]).filter(|id| !id.is_empty());
    let words = [time(event.time.unwrap_or_default()), kind].into_iter().chain(subjects.cloned());
    escaped(&format!("{}: {}", words.format(" "), event.message)) + "\n"
}
