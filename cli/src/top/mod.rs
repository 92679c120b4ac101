//! `gputally top`: the node, live.

mod bars;
mod feed;
mod job;
mod keys;
mod node;
mod rows;
mod screen;
mod state;
#[cfg(test)]
mod tests;

use std::io::{self, IsTerminal};
use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::Args;
use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event};
use ratatui::crossterm::{cursor, execute, terminal};
use ratatui::prelude::CrosstermBackend;
use rustix::process::Signal;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;

use self::keys::Order;
use self::state::Top;
use crate::arguments;
use crate::client::Client;

const SHORTEST_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Args)]
#[group(id = "top")]
pub struct Arguments {
    /// Start with this job open
    job: Option<String>,
    /// The time between updates
    #[arg(short, long, value_name = "TIME", default_value = "1s", value_parser = arguments::window)]
    interval: Duration,
}

#[tokio::main(flavor = "current_thread")]
pub async fn start(arguments: &Arguments, runtime_dir: &Path) -> Result<ExitCode> {
    let is_able = io::stdout().is_terminal() && std::env::var_os("TERM").is_none_or(|name| name != "dumb");
    ensure!(is_able, "top needs a terminal; `gputally gpus`, `jobs` and `ps` print the same once");
    let has_colour = std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
    let mut top = Top::new(arguments.job.clone(), has_colour);
    // What is wrong from the start is told on the ordinary screen.
    let client = Client::connect(runtime_dir).await?;
    if let Some(id) = &arguments.job {
        feed::job(&client, id, None).await?;
    }
    let (wishes, mut samples) =
        feed::start(runtime_dir, arguments.interval.max(SHORTEST_INTERVAL), top.wish())?;

    let mut signals =
        signals(&[libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGTERM, libc::SIGTSTP, libc::SIGCONT])?;
    let mut screen = Screen::take().context("cannot take over the terminal")?;
    let (tell, mut input) = mpsc::unbounded_channel();
    std::thread::Builder::new()
        .spawn(move || while event::read().is_ok_and(|event| tell.send(event).is_ok()) {})?;
    loop {
        screen.0.draw(|frame| screen::draw(frame, &mut top)).context("cannot write to the terminal")?;
        let order = tokio::select! {
            Some(sample) = samples.recv() => { top.take(sample); Order::GoOn }
            event = input.recv() => match event.context("cannot read from the terminal")? {
                Event::Key(key) if !key.is_release() => keys::press(&mut top, key),
                _ => Order::GoOn,
            },
            Some(number) = signals.recv() => match number {
                libc::SIGTSTP => Order::Suspend,
                libc::SIGCONT => Order::Repaint,
                _ => return Ok(ExitCode::from(u8::try_from(128 + number)?)),
            },
        };
        match order {
            Order::GoOn => {}
            Order::Quit => return Ok(ExitCode::SUCCESS),
            Order::Suspend | Order::Repaint => {
                drop(screen);
                if order == Order::Suspend {
                    rustix::process::kill_process(rustix::process::getpid(), Signal::STOP)?;
                }
                screen = Screen::take()?;
            }
        }
        wishes.send_if_modified(|wish| std::mem::replace(wish, top.wish()) != *wish);
    }
}

fn signals(numbers: &[i32]) -> io::Result<mpsc::UnboundedReceiver<i32>> {
    let (tell, told) = mpsc::unbounded_channel();
    for &number in numbers {
        let (mut stream, tell) = (signal(SignalKind::from_raw(number))?, tell.clone());
        tokio::spawn(async move { while stream.recv().await.is_some() && tell.send(number).is_ok() {} });
    }
    Ok(told)
}

/// The terminal while we have it. Dropping it gives it back, in a panic too.
struct Screen(std::mem::ManuallyDrop<DefaultTerminal>);

impl Screen {
    fn take() -> io::Result<Self> {
        // Its own drop would panic on a terminal that has hung up.
        let screen =
            Self(std::mem::ManuallyDrop::new(DefaultTerminal::new(CrosstermBackend::new(io::stdout()))?));
        terminal::enable_raw_mode()?;
        execute!(io::stdout(), terminal::EnterAlternateScreen, terminal::Clear(terminal::ClearType::All))?;
        Ok(screen)
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        let _ = terminal::disable_raw_mode();
        let _ = execute!(io::stdout(), terminal::LeaveAlternateScreen, cursor::Show);
    }
}
