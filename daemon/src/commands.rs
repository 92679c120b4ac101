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

/// The most requests for stacks that the collector takes between two of its steps.
const STACKS_IN_A_BATCH: usize = 16;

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

/// Makes the channel. The waker is the collector's.
pub(crate) fn channel(waker: &Arc<Waker>) -> (CommandTx, CommandRx) {
    let (sender, receiver) = mpsc::channel();
    (CommandTx(sender, Arc::clone(waker)), CommandRx(receiver, Arc::clone(waker)))
}

/// The senders' end of the channel.
#[derive(Clone)]
pub(crate) struct CommandTx(mpsc::Sender<Command>, Arc<Waker>);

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

/// The collector's end of the channel.
pub(crate) struct CommandRx(mpsc::Receiver<Command>, Arc<Waker>);

impl CommandRx {
    /// The commands to carry out before the next step. If any may be left, the collector is woken again.
    ///
    /// A request for stacks takes a pass over its job's processes, and any user can make one. So those whose
    /// callers have gone are dropped, and the others are limited. Other commands are quicker to take than to send.
    pub fn batch(&self) -> impl Iterator<Item = Command> {
        let is_abandoned =
            |command: &Command| matches!(command, Command::Stacks(_, reply) if reply.is_closed());
        let mut stacks = 0;
        std::iter::from_fn(move || {
            if stacks == STACKS_IN_A_BATCH {
                self.1.wake();
                return None;
            }
            let command = self.0.try_iter().find(|command| !is_abandoned(command))?;
            stacks += usize::from(matches!(command, Command::Stacks(..)));
            Some(command)
        })
    }
}

#[test]
fn a_batch_has_few_requests_for_stacks_and_none_that_was_abandoned() {
    let waker = Arc::new(Waker::new().unwrap());
    let (commands, inbox) = channel(&waker);
    let ask = |record| {
        let (reply, answer) = oneshot::channel();
        commands.send(Command::Stacks(record, reply));
        answer
    };
    (0..100).for_each(|_| drop(ask(0)));
    let _waiting: Vec<_> = (0..=STACKS_IN_A_BATCH).map(|_| ask(1)).collect();
    let take = || inbox.batch().inspect(|command| assert!(matches!(command, Command::Stacks(1, _)))).count();
    waker.take();
    assert_eq!((take(), waker.take()), (STACKS_IN_A_BATCH, true));
    assert_eq!((take(), waker.take()), (1, false));
}
