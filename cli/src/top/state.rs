//! All that the screen shows: the latest sample, and what the user has chosen.

use std::collections::{HashMap, VecDeque};

use anyhow::Result;
use gputally_proto::v1 as pb;

use super::feed::{Query, Sample};
use super::rows::List;
use super::stacks::StacksScreen;

/// The samples kept for each GPU: more than any terminal has columns for.
const MAX_HISTORY: usize = 512;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Focus {
    Devices,
    #[default]
    Jobs,
    Ranks,
}

#[derive(Default)]
pub struct Top {
    /// `None` until the daemon has answered.
    pub sample: Option<Sample>,
    /// Why the sample is not current.
    pub outage: Option<String>,
    /// Each device's busy share at each update, the latest last.
    pub history: HashMap<String, VecDeque<Option<f64>>>,
    pub focus: Focus,
    pub devices: List,
    pub jobs: List,
    pub ranks: List,
    pub query: Query,
    /// Whether keys go into the filter.
    pub is_typing: bool,
    pub shows_help: bool,
    /// The open job's stacks, while they are shown.
    pub stacks: Option<StacksScreen>,
    /// Whether a job's labels and totals take all the lines that they need.
    pub shows_all_totals: bool,
    pub has_colour: bool,
}

impl Top {
    pub fn new(open: Option<String>, has_colour: bool) -> Self {
        let focus = if open.is_some() { Focus::Ranks } else { Focus::Jobs };
        Self { focus, query: Query { job: open, ..Query::default() }, has_colour, ..Self::default() }
    }

    pub fn list(&mut self) -> &mut List {
        match self.focus {
            Focus::Devices => &mut self.devices,
            Focus::Jobs => &mut self.jobs,
            Focus::Ranks => &mut self.ranks,
        }
    }

    pub fn selected_device(&self) -> Option<&pb::Device> {
        let id = self.devices.selected()?;
        self.sample.as_ref()?.devices.iter().find(|device| device.id == id)
    }

    pub fn show_stacks(&mut self, job: &str, text: String) {
        if let Some(screen) = self.stacks.as_mut().filter(|_| self.query.job.as_deref() == Some(job)) {
            screen.text = Some(text);
        }
    }

    pub fn update(&mut self, answer: Result<Sample>) {
        self.outage = answer.as_ref().err().map(ToString::to_string);
        match answer {
            Ok(sample) => {
                self.history.retain(|id, _| sample.devices.iter().any(|device| device.id == *id));
                for device in sample.devices.iter().filter(|_| sample.is_tick) {
                    self.history.entry(device.id.clone()).or_default().push_back(sample.busy(device));
                }
                self.sample = Some(sample);
            }
            Err(_) => self.history.values_mut().for_each(|history| history.push_back(None)),
        }
        for history in self.history.values_mut() {
            history.drain(..history.len().saturating_sub(MAX_HISTORY));
        }
    }
}

/// The jobs that hold a device or use it.
pub fn owners(device: &pb::Device) -> Vec<&str> {
    let users = device.job_ids.iter().filter(|id| !device.holder_job_ids.contains(id));
    device.holder_job_ids.iter().chain(users).map(String::as_str).collect()
}
