//! `gputally load`: a GPU load that keeps its own account.

mod account;
mod cuda;
mod engine;
mod opencl;
mod plan;
mod work;

use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use clap::{Args, ValueEnum};
use gputally_daemon::settings;
use serde::{Deserialize, Serialize};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::oneshot;

pub use self::account::{Account, DeviceAccount};
pub use self::engine::Runtime;
use self::plan::{Catalogue, Size};
use crate::arguments::{self, Form};
use crate::print;

#[derive(Args)]
#[group(id = "load")]
pub struct Arguments {
    /// List the devices, with the kinds of memory that each has, and exit
    #[arg(long)]
    list: bool,
    /// Which to load, with commas between: cuda:N, opencl:PLATFORM.N, or cuda, opencl:PLATFORM, opencl, all
    /// [default: the first GPU]
    #[arg(short, long, value_name = "LIST", value_delimiter = ',')]
    device: Vec<String>,
    /// The kind of memory to take
    #[arg(long, value_name = "KIND", default_value = "device")]
    memory: Memory,
    /// What the kernels do with it
    #[arg(long, value_name = "MODE", default_value = "continuous")]
    touch: Touch,
    /// How much for each device, such as 4GiB, or a share of its free memory, such as 80%
    #[arg(long, default_value = "256MiB", value_parser = Size::parse)]
    size: Size,
    /// The share of the time in which kernels run, such as 0.25 or 25%
    #[arg(long, value_name = "SHARE", default_value = "100%", value_parser = settings::parse_fraction)]
    duty: f64,
    /// For how long, once the memory is filled
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = arguments::window)]
    duration: Duration,
    #[command(flatten)]
    form: Form,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Memory {
    /// The device's own
    Device,
    /// Shared with the host, and moved by the driver
    Managed,
    /// The host's, locked in place
    Pinned,
    /// The host's ordinary memory
    Malloc,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Touch {
    /// Nothing touches it, and the kernels only compute
    None,
    /// The host fills it and the device goes over it once; then the kernels only compute
    Once,
    /// The host fills it, and the kernels read and write it round and round
    Continuous,
}

/// A value as the command line spells it.
fn spelled(value: impl ValueEnum) -> String {
    value.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
}

/// A first signal ends the load in good order. A second is for a driver that hangs, and waits for nothing.
#[tokio::main(flavor = "current_thread")]
pub async fn start(arguments: Arguments) -> Result<ExitCode> {
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let (stop, (reply, mut outcome)) = (Arc::new(AtomicBool::new(false)), oneshot::channel());
    let flag = Arc::clone(&stop);
    thread::Builder::new().spawn(move || reply.send(run(&arguments, &flag)))?;
    let mut signalled = None;
    loop {
        let number = tokio::select! {
            outcome = &mut outcome => return outcome?.map(|()| signalled.unwrap_or(ExitCode::SUCCESS)),
            _ = interrupt.recv() => libc::SIGINT,
            _ = terminate.recv() => libc::SIGTERM,
        };
        stop.store(true, Relaxed);
        if signalled.replace(ExitCode::from(u8::try_from(128 + number)?)).is_some() {
            engine::abandon(128 + number);
        }
    }
}

fn run(arguments: &Arguments, stop: &AtomicBool) -> Result<()> {
    let catalogue = Catalogue::search(&arguments.device);
    let devices = catalogue.select(&arguments.device, !arguments.list)?;
    print::warning(&catalogue.fault.unwrap_or_default());
    if arguments.list {
        let text = if arguments.form.json { account::list_json(&devices)? } else { account::list(&devices) };
        return print::answer(text.as_bytes());
    }
    let loads = plan::prepare(devices, arguments)?;
    let outcomes: Vec<_> = thread::scope(|scope| {
        let start = |load: plan::Load| {
            let name = load.device.name.clone();
            let work = || work::run(load, arguments, stop).inspect_err(|_| stop.store(true, Relaxed));
            (name, thread::Builder::new().spawn_scoped(scope, work))
        };
        let threads: Vec<_> = loads.into_iter().map(start).collect();
        let finish = |thread: std::io::Result<thread::ScopedJoinHandle<'_, _>>| {
            thread?.join().unwrap_or_else(|_| Err(anyhow!("its thread panicked")))
        };
        threads.into_iter().map(|(name, thread)| finish(thread).context(name)).collect()
    });

    let (mut devices, mut errors) = (Vec::new(), Vec::new());
    for outcome in outcomes {
        match outcome {
            Ok(account) => devices.push(account),
            Err(error) => errors.push(error),
        }
    }
    errors.extend(devices.iter().filter_map(DeviceAccount::damage));
    if !devices.is_empty() {
        let (&Arguments { memory, touch, duty, .. }, interrupted) = (arguments, stop.load(Relaxed));
        let account = Account { memory, touch, duty, interrupted, devices };
        let text = if arguments.form.json { print::json(&account)? } else { account.to_string() };
        print::answer(text.as_bytes())?;
    }
    print::errors(errors)
}
