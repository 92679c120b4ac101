//! Listens for a card's XIDs.
//!
//! Each card has a thread for it, because the XIDs that matter most come when its other calls hang or fail.

use std::sync::mpsc::SyncSender;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use nvml_wrapper::bitmasks::event::EventTypes;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{Device, EventSet};

use super::raw;
use crate::devices::ReadingStatus;
use crate::devices::driver::{Alarm, Fault};

const LONGEST_WAIT: Duration = Duration::from_secs(10);

/// Keeps a flood of XIDs, or a wait that returns at once, from taking a core.
const AFTER_XID: Duration = Duration::from_millis(5);
const SHORTEST_WAIT: Duration = Duration::from_millis(200);

#[derive(Default)]
pub enum Listener {
    #[default]
    Unstarted,
    Running(JoinHandle<Fault>),
    Unsupported(Fault),
}

impl Listener {
    /// Starts listening if need be, and says whether an XID would be heard.
    pub fn keep_up(
        &mut self,
        card: &Device<'static>,
        id: &str,
        alarms: &SyncSender<Alarm>,
    ) -> Result<(), Fault> {
        let outcome = match std::mem::take(self) {
            Self::Unstarted => register(card).map(|set| {
                let (id, alarms) = (id.to_owned(), alarms.clone());
                thread::spawn(move || listen(&set, &id, &alarms))
            }),
            Self::Running(thread) if thread.is_finished() => {
                Err(thread.join().unwrap_or_else(|_| Fault::stale("the listener failed")))
            }
            Self::Running(thread) => Ok(thread),
            Self::Unsupported(fault) => Err(fault),
        };
        match outcome {
            Ok(thread) => *self = Self::Running(thread),
            Err(fault) => {
                if fault.status == ReadingStatus::Unsupported {
                    *self = Self::Unsupported(fault.clone());
                }
                return Err(fault);
            }
        }
        Ok(())
    }
}

fn register(card: &Device<'static>) -> Result<EventSet<'static>, Fault> {
    let set = card.nvml().create_event_set()?;
    Ok(card.register_events(EventTypes::CRITICAL_XID_ERROR, set).map_err(|failure| failure.error)?)
}

fn listen(set: &EventSet, card: &str, alarms: &SyncSender<Alarm>) -> Fault {
    loop {
        let began = Instant::now();
        match raw::next_event(set, LONGEST_WAIT) {
            Ok((code, [gpu_instance, compute_instance])) => {
                let code = code.try_into().unwrap_or(u32::MAX);
                let _ = alarms.send(Alarm { card: card.to_owned(), code, gpu_instance, compute_instance });
                thread::sleep(AFTER_XID);
            }
            Err(NvmlError::Timeout) => thread::sleep(SHORTEST_WAIT.saturating_sub(began.elapsed())),
            Err(error) => return error.into(),
        }
    }
}
