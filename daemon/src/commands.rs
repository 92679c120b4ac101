//! The one channel on which other threads send commands to the collector.

use std::sync::{Arc, mpsc};

use gputally_model::process_facts::ExitStatus;
use gputally_model::report::JobId;
use tokio::sync::oneshot;

use crate::jobs::RegisterRequest;
use crate::os::steady_clock::Stamp;
use crate::os::{Pid, Waker};
use crate::settings::Settings;
use crate::stacks;

pub(crate) enum Command {
    /// Waits for the next full poll.
    Job(JobCommand, oneshot::Sender<Outcome>),
    /// Reads the stacks of the job with this record number.
    Stacks(u64, oneshot::Sender<stacks::Outcome>),
    /// Publishes the threads' states, unless the latest are [fresh](crate::snapshot::Snapshot::has_fresh_threads).
    ReadThreads,
    NameRun(Pid, Arc<str>),
    CancelRun,
    /// The pod with this record number has been told to end.
    CancelPod(u64),
    EndRun(ExitStatus),
    Reconfigure(Box<Settings>),
    Finish,
}

pub(crate) enum JobCommand {
    Register(Box<RegisterRequest>),
    End(String),
    Hooks(Box<HookRun>),
}

/// One run of a job, as a scheduler's hooks before and after it tell. The daemon may hear of it late.
pub(crate) struct HookRun {
    pub job: RegisterRequest,
    pub started: Option<Stamp>,
    pub ended: Option<Stamp>,
}

/// Why a command was not carried out. Each holds a sentence for the caller.
#[derive(Debug)]
pub(crate) enum CommandError {
    Invalid(String),
    NoSuchJob(String),
    NotNow(String),
}

pub(crate) type Outcome = Result<JobId, CommandError>;

/// The senders' end of the channel, and the waker of the collector.
#[derive(Clone)]
pub(crate) struct CommandTx(pub mpsc::Sender<Command>, pub Arc<Waker>);

impl CommandTx {
    pub fn send(&self, command: Command) {
        let _ = self.0.send(command);
        self.1.wake();
    }

    /// Answers once a snapshot shows the outcome.
    pub async fn ask(&self, command: JobCommand) -> Outcome {
        let (reply, answer) = oneshot::channel();
        self.send(Command::Job(command, reply));
        answer.await.unwrap_or_else(|_| Err(CommandError::NotNow("the daemon is stopping".into())))
    }
}
