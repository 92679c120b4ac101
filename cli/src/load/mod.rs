//! `gputally load`: a GPU load that counts and times its own work.

mod account;
mod cuda;
mod engine;
mod opencl;
mod options;
mod plan;
mod work;

use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use anyhow::{Context, Result, anyhow};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::oneshot;

pub use self::account::{Account, DeviceAccount};
pub use self::engine::Runtime;
pub use self::options::Arguments;
use self::plan::DeviceList;
use crate::print;

/// A first signal ends the load cleanly. A second exits at once, in case a driver hangs.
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
            engine::exit_now(128 + number);
        }
    }
}

fn run(arguments: &Arguments, stop: &AtomicBool) -> Result<()> {
    let found = DeviceList::search(&arguments.device);
    let devices = found.select(&arguments.device, !arguments.list)?;
    print::warning(&found.fault.unwrap_or_default());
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
    errors.extend(devices.iter().filter_map(DeviceAccount::corruption));
    if !devices.is_empty() {
        let (&Arguments { memory, touch, duty, .. }, interrupted) = (arguments, stop.load(Relaxed));
        let account = Account { memory, touch, duty, interrupted, devices };
        let text = if arguments.form.json { print::json(&account)? } else { account.to_string() };
        print::answer(text.as_bytes())?;
    }
    print::errors(errors)
}
