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
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::thread;

use anyhow::{Context, Result, anyhow};
use itertools::Itertools;
use signal_hook::flag;

pub use self::account::{Account, DeviceAccount};
pub use self::engine::Runtime;
pub use self::options::Arguments;
use self::plan::DeviceList;
use crate::print;

/// A first signal ends the load cleanly. A second exits at once, in case a driver hangs.
pub fn start(arguments: &Arguments) -> Result<ExitCode> {
    let (stop, is_signalled, status) = (Arc::default(), Arc::default(), Arc::<AtomicUsize>::default());
    for signal in [libc::SIGINT, libc::SIGTERM] {
        // This exits without the runtimes' exit handlers, which would wait for the driver.
        flag::register_conditional_shutdown(signal, 128 + signal, Arc::clone(&is_signalled))?;
        flag::register(signal, Arc::clone(&is_signalled))?;
        flag::register_usize(signal, Arc::clone(&status), usize::try_from(128 + signal)?)?;
        flag::register(signal, Arc::clone(&stop))?;
    }
    run(arguments, &stop)?;
    Ok(u8::try_from(status.load(Relaxed))?.into())
}

fn run(arguments: &Arguments, stop: &AtomicBool) -> Result<()> {
    let found = DeviceList::search(&arguments.device);
    let devices = found.select(&arguments.device, !arguments.list)?;
    print::warning(&found.fault.unwrap_or_default());
    if arguments.list {
        let json = serde_json::json!({ "devices": devices });
        let text = if arguments.form.json { print::json(&json)? } else { account::list(&devices) };
        return print::answer(text.as_bytes());
    }
    let loads = plan::prepare(devices, arguments)?;
    let (devices, mut errors): (Vec<_>, Vec<_>) = thread::scope(|scope| {
        let start = |load: plan::Load| {
            let name = load.device.name.clone();
            let work = || work::run(load, arguments, stop).inspect_err(|_| stop.store(true, Relaxed));
            (name, thread::Builder::new().spawn_scoped(scope, work))
        };
        let threads: Vec<_> = loads.into_iter().map(start).collect();
        let finish = |thread: std::io::Result<thread::ScopedJoinHandle<'_, _>>| {
            thread?.join().unwrap_or_else(|_| Err(anyhow!("its thread panicked")))
        };
        threads.into_iter().map(|(name, thread)| finish(thread).context(name)).partition_result()
    });
    errors.extend(devices.iter().filter_map(DeviceAccount::corruption));
    if !devices.is_empty() {
        let (&Arguments { memory, touch, duty, .. }, interrupted) = (arguments, stop.load(Relaxed));
        let account = Account { memory, touch, duty, interrupted, devices };
        let text = if arguments.form.json { print::json(&account)? } else { account.to_string() };
        print::answer(text.as_bytes())?;
    }
    print::errors(errors)
}
