//! What every part of the collector needs during one poll.

use std::collections::HashMap;
use std::time::Duration;

use super::events::Events;
use super::listed::Listing;
use crate::devices::Inventory;
use crate::jobs::JobKey;
use crate::kubernetes::{Pod, Pods};
use crate::os::{Clock, Pid};
use crate::places::Places;
use crate::settings::Settings;
use crate::stacks::StackReader;

/// A report is in memory up to so many times: as the newest, in older snapshots, and in a checkpoint.
pub(super) const REPORT_COPIES: usize = 3;

/// The inputs that all jobs share in one poll.
pub(super) struct PollContext<'a> {
    pub clock: &'a Clock,
    pub settings: &'a Settings,
    pub events: &'a Events,
    pub places: &'a Places,
    pub stacks: &'a StackReader,
    pub inventory: &'a Inventory,
    /// `None` on a node without Kubernetes.
    pub pods: Option<&'a Pods>,
    pub listings: &'a HashMap<Pid, Vec<Listing>>,
    /// The time since the last full poll, less any for which the daemon was stopped.
    pub period: Duration,
    /// The number of jobs that have running processes.
    pub jobs: usize,
    /// The daemon has not been stopped since the collector's last step.
    pub watching: bool,
    /// Device IDs are final.
    pub can_resolve: bool,
    /// No snapshot will follow this one.
    pub last: bool,
}

impl PollContext<'_> {
    /// The pod that a job is.
    pub fn pod(&self, job: &JobKey) -> Option<&Pod> {
        self.pods?.by_job.get(&job.name).filter(|_| job.uid == 0)
    }
}

/// Owns the inputs of a poll on a node with no devices.
#[cfg(test)]
pub(super) struct TestNode {
    pub clock: Clock,
    settings: Settings,
    events: Events,
    places: Places,
    stacks: StackReader,
    inventory: Inventory,
    listings: HashMap<Pid, Vec<Listing>>,
}

#[cfg(test)]
impl TestNode {
    pub fn new() -> Self {
        Self {
            clock: Clock::new(),
            settings: Settings::default(),
            events: Events::new(0),
            places: Places::start(),
            stacks: StackReader::default(),
            inventory: Inventory::default(),
            listings: HashMap::new(),
        }
    }

    pub fn poll(&self) -> PollContext<'_> {
        let Self { clock, settings, events, places, stacks, inventory, listings } = self;
        PollContext {
            clock,
            settings,
            events,
            places,
            stacks,
            inventory,
            pods: None,
            listings,
            period: Duration::from_millis(200),
            jobs: 1,
            watching: true,
            can_resolve: true,
            last: false,
        }
    }
}
