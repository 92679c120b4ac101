//! All that the screen shows: the latest sample, and what the keys have chosen.

use std::collections::{HashMap, VecDeque};

use anyhow::Result;
use gputally_proto::v1 as pb;

use super::feed::{Sample, Wish};
use super::rows::List;
use crate::view::gpus::current;

/// More than any terminal has columns for.
const HISTORY: usize = 512;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Focus {
    Devices,
    Jobs,
    Ranks,
}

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
    pub open: Option<String>,
    pub with_ended: bool,
    pub recent: bool,
    /// Keys go into the filter.
    pub is_typing: bool,
    pub shows_help: bool,
    pub has_colour: bool,
}

impl Top {
    pub fn new(open: Option<String>, has_colour: bool) -> Self {
        Self {
            sample: None,
            outage: None,
            history: HashMap::new(),
            focus: if open.is_some() { Focus::Ranks } else { Focus::Jobs },
            devices: List::default(),
            jobs: List::default(),
            ranks: List::default(),
            open,
            with_ended: false,
            recent: false,
            is_typing: false,
            shows_help: false,
            has_colour,
        }
    }

    pub fn wish(&self) -> Wish {
        Wish { job: self.open.clone(), with_ended: self.with_ended, recent: self.recent }
    }

    pub fn list(&mut self) -> &mut List {
        match self.focus {
            Focus::Devices => &mut self.devices,
            Focus::Jobs => &mut self.jobs,
            Focus::Ranks => &mut self.ranks,
        }
    }

    pub fn take(&mut self, answer: Result<Sample>) {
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
            history.drain(..history.len().saturating_sub(HISTORY));
        }
    }
}

impl Sample {
    pub fn busy(&self, device: &pb::Device) -> Option<f64> {
        current(&device.utilization).or_else(|| self.traced.get(&device.id).copied())
    }

    pub fn user(&self, uid: u32) -> String {
        self.users.get(&uid).cloned().unwrap_or_else(|| uid.to_string())
    }
}

/// The jobs that hold a device or use it.
pub fn owners(device: &pb::Device) -> Vec<&str> {
    let users = device.job_ids.iter().filter(|id| !device.holder_job_ids.contains(id));
    device.holder_job_ids.iter().chain(users).map(String::as_str).collect()
}
