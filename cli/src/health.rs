//! `gputally health`: one line on the GPUs' health, with node-problem-detector's exit statuses.

use std::path::Path;
use std::process::ExitCode;

use anyhow::Result;
use gputally_api::fields::names;
use gputally_proto::v1::{Backend, BackendState, Device, HealthState};

use crate::client::Client;
use crate::print;
use crate::view::gpus;
use crate::view::text::{counted, escaped, words};

const WELL: u8 = 0;
const FAULT: u8 = 1;
const UNKNOWN: u8 = 2;

#[tokio::main(flavor = "current_thread")]
pub async fn start(runtime_dir: &Path) -> ExitCode {
    let ask = async || -> Result<_> {
        let client = Client::connect(runtime_dir).await?;
        Ok(judge(&client.devices().await?, &client.node().await?.backends))
    };
    let (status, line) = ask().await.unwrap_or_else(|error| (UNKNOWN, format!("{error:#}")));
    // The detector reads only standard output, and cuts it short.
    print::answer(format!("{}\n", escaped(&line)).as_bytes()).map_or(UNKNOWN, |()| status).into()
}

fn judge(devices: &[Device], backends: &[Backend]) -> (u8, String) {
    // A partition has its card's health, and is lost when it is deleted. A job can make up a device without any.
    let cards = devices.iter().filter(|device| device.parent_id.is_none());
    let cards: Vec<_> = cards.filter_map(|card| Some((card, card.health.as_ref()?))).collect();
    let of_cards = cards.iter().map(|(card, health)| {
        let status = match health.state() {
            HealthState::Healthy => WELL,
            HealthState::Degraded | HealthState::Unresponsive | HealthState::Lost => FAULT,
            HealthState::Released | HealthState::Unknown | HealthState::Unspecified => UNKNOWN,
        };
        let name = names::short_gpus(std::slice::from_ref(&card.id)).concat();
        (status, format!("{name} is {}: {}", gpus::health(card), health.reason))
    });
    let of_drivers = backends.iter().map(|backend| {
        let status = match backend.state() {
            BackendState::Active | BackendState::Absent => WELL,
            _ => UNKNOWN,
        };
        let state = words(backend.state().as_str_name(), "BACKEND_STATE_");
        (status, format!("a driver is {state}: {}", backend.reason))
    });
    let findings: Vec<_> = of_cards.chain(of_drivers).collect();
    let first = |status| findings.iter().find(|(own, _)| *own == status).cloned();
    first(FAULT).or_else(|| first(UNKNOWN)).unwrap_or_else(|| match cards.len() {
        0 => (UNKNOWN, "no driver lists a GPU".into()),
        count => (WELL, format!("{} healthy", counted(count as u64, "GPU is", "GPUs are"))),
    })
}
