//! Listens for a card's XIDs.
//!
//! Each card has a listener thread, because the XIDs that matter most come when its other calls hang or fail.

use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use gputally_model::DeviceId;
use nvml_wrapper::bitmasks::event::EventTypes;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{Device, EventSet};

use super::raw;
use crate::devices::driver::{XidEvent, XidSink};
use crate::devices::readings::{ReadError, ReadingStatus, Result};

const MAX_WAIT: Duration = Duration::from_secs(10);

/// Keeps a flood of XIDs, or a wait that returns at once, from taking a core.
const XID_BACKOFF: Duration = Duration::from_millis(5);
const MIN_WAIT: Duration = Duration::from_millis(200);

/// The thread, or why it last failed. `None` before the first try.
#[derive(Default)]
pub struct Listener(Option<Result<JoinHandle<ReadError>>>);

impl Listener {
    /// Starts the listener unless it runs. Fails if XIDs would be missed.
    pub fn ensure_running(&mut self, card: &Device<'static>, id: &DeviceId, report: XidSink) -> Result<()> {
        let state = match self.0.take() {
            Some(Ok(thread)) if thread.is_finished() => {
                Err(thread.join().unwrap_or_else(|_| ReadError::stale("the listener failed")))
            }
            Some(Ok(thread)) => Ok(thread),
            Some(Err(fault)) if fault.status == ReadingStatus::Unsupported => Err(fault),
            _ => start(card, id.clone(), report),
        };
        self.0.insert(state).as_ref().map(drop).map_err(ReadError::clone)
    }
}

fn start(card: &Device<'static>, id: DeviceId, report: XidSink) -> Result<JoinHandle<ReadError>> {
    let set = card.nvml().create_event_set()?;
    let set = card.register_events(EventTypes::CRITICAL_XID_ERROR, set).map_err(|failure| failure.error)?;
    Ok(thread::spawn(move || listen(&set, &id, report)))
}

fn listen(set: &EventSet, card: &DeviceId, report: XidSink) -> ReadError {
    loop {
        let began = Instant::now();
        match raw::next_event(set, MAX_WAIT) {
            Ok((code, [gpu_instance, compute_instance])) => {
                let code = code.try_into().unwrap_or(u32::MAX);
                report(XidEvent { card: card.clone(), code, gpu_instance, compute_instance });
                thread::sleep(XID_BACKOFF);
            }
            Err(NvmlError::Timeout) => thread::sleep(MIN_WAIT.saturating_sub(began.elapsed())),
            Err(error) => return error.into(),
        }
    }
}
