//! Listens for a card's XIDs.
//!
//! Each card has a listener thread, because the XIDs that matter most come when its other calls hang or fail.

use std::sync::mpsc::SyncSender;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use nvml_wrapper::bitmasks::event::EventTypes;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{Device, EventSet};

use super::raw;
use crate::devices::driver::{ReadError, Result, XidEvent};
use crate::devices::inventory::ReadingStatus;

const MAX_WAIT: Duration = Duration::from_secs(10);

/// Keeps a flood of XIDs, or a wait that returns at once, from taking a core.
const XID_BACKOFF: Duration = Duration::from_millis(5);
const MIN_WAIT: Duration = Duration::from_millis(200);

#[derive(Default)]
pub enum Listener {
    #[default]
    Unstarted,
    Running(JoinHandle<ReadError>),
    Unsupported(ReadError),
}

impl Listener {
    /// Starts the listener unless it runs. Fails if XIDs would be missed.
    pub fn ensure_running(
        &mut self,
        card: &Device<'static>,
        id: &str,
        events: &SyncSender<XidEvent>,
    ) -> Result<()> {
        let outcome = match std::mem::take(self) {
            Self::Unstarted => register(card).map(|set| {
                let (id, events) = (id.to_owned(), events.clone());
                thread::spawn(move || listen(&set, &id, &events))
            }),
            Self::Running(thread) if thread.is_finished() => {
                Err(thread.join().unwrap_or_else(|_| ReadError::stale("the listener failed")))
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

fn register(card: &Device<'static>) -> Result<EventSet<'static>> {
    let set = card.nvml().create_event_set()?;
    Ok(card.register_events(EventTypes::CRITICAL_XID_ERROR, set).map_err(|failure| failure.error)?)
}

fn listen(set: &EventSet, card: &str, events: &SyncSender<XidEvent>) -> ReadError {
    loop {
        let began = Instant::now();
        match raw::next_event(set, MAX_WAIT) {
            Ok((code, [gpu_instance, compute_instance])) => {
                let code = code.try_into().unwrap_or(u32::MAX);
                let _ = events.send(XidEvent { card: card.to_owned(), code, gpu_instance, compute_instance });
                thread::sleep(XID_BACKOFF);
            }
            Err(NvmlError::Timeout) => thread::sleep(MIN_WAIT.saturating_sub(began.elapsed())),
            Err(error) => return error.into(),
        }
    }
}
