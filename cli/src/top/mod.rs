//! `gputally top`: the node, live.

mod bars;
mod feed;
mod job;
mod keys;
mod node;
mod rows;
mod screen;
mod stacks;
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

use self::keys::Action;
use self::state::Top;
use crate::client::Client;
use crate::{arguments, job_name};

const MIN_INTERVAL: Duration = Duration::from_millis(100);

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
    let has_terminal =
        io::stdout().is_terminal() && std::env::var_os("TERM").is_none_or(|name| name != "dumb");
    ensure!(has_terminal, "top needs a terminal; `gputally gpus`, `jobs` and `ps` print the same once");
    let has_colour = std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
    // Errors at the start are printed before the terminal is taken over.
    let client = Client::connect_or_runs(runtime_dir).await?;
    let job = match &arguments.job {
        Some(given) => Some(job_name::resolve(&client, Some(given)).await?),
        None => None,
    };
    let mut top = Top::new(job, has_colour);
    let (queries, mut samples) =
        feed::start(runtime_dir, arguments.interval.max(MIN_INTERVAL), top.query.clone())?;

    let mut signals =
        signals(&[libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGTERM, libc::SIGTSTP, libc::SIGCONT])?;
    let mut screen = Screen::take().context("cannot take over the terminal")?;
    let (sender, mut input) = mpsc::unbounded_channel();
    std::thread::Builder::new()
        .spawn(move || while event::read().is_ok_and(|event| sender.send(event).is_ok()) {})?;
    let (stacks_sender, mut stacks_read) = mpsc::unbounded_channel::<(String, String)>();
    loop {
        screen.0.draw(|frame| screen::draw(frame, &mut top)).context("cannot write to the terminal")?;
        let action = tokio::select! {
            Some(sample) = samples.recv() => { top.update(sample); Action::Continue }
            Some((job, text)) = stacks_read.recv() => { top.show_stacks(&job, text); Action::Continue }
            event = input.recv() => match event.context("cannot read from the terminal")? {
                Event::Key(key) if !key.is_release() => keys::press(&mut top, key),
                _ => Action::Continue,
            },
            Some(number) = signals.recv() => match number {
                libc::SIGTSTP => Action::Suspend,
                libc::SIGCONT => Action::Repaint,
                _ => return Ok(ExitCode::from(u8::try_from(128 + number)?)),
            },
        };
        match action {
            Action::Continue => {}
            Action::ReadStacks => {
                let job = top.query.job.clone().unwrap_or_default();
                tokio::spawn(stacks::fetch(runtime_dir.to_owned(), job, stacks_sender.clone()));
            }
            Action::Quit => return Ok(ExitCode::SUCCESS),
            Action::Suspend | Action::Repaint => {
                drop(screen);
                if action == Action::Suspend {
                    rustix::process::kill_process(rustix::process::getpid(), Signal::STOP)?;
                }
                screen = Screen::take()?;
            }
        }
        queries.send_if_modified(|query| std::mem::replace(query, top.query.clone()) != *query);
    }
}

fn signals(numbers: &[i32]) -> io::Result<mpsc::UnboundedReceiver<i32>> {
    let (sender, receiver) = mpsc::unbounded_channel();
    for &number in numbers {
        let (mut stream, sender) = (signal(SignalKind::from_raw(number))?, sender.clone());
        tokio::spawn(async move { while stream.recv().await.is_some() && sender.send(number).is_ok() {} });
    }
    Ok(receiver)
}

/// The terminal in full-screen mode. Dropping a `Screen` restores the terminal, in a panic too.
struct Screen(std::mem::ManuallyDrop<DefaultTerminal>);

impl Screen {
    fn take() -> io::Result<Self> {
        // Ratatui's own drop would panic on a terminal that has hung up.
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
