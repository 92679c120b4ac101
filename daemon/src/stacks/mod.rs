//! Reads the stacks of a job's processes without stopping them: no `ptrace`, no signal and no write.
//!
//! A thread of the daemon copies each thread's registers and the top of its stack. A job's memory and files are
//! hostile input, so a child process walks the stacks, and others name the frames.

mod calls;
mod capture;
mod child;
mod memory;
mod names;
mod pool;
mod processes;
mod protocol;
mod python;
mod reading;
mod sources;
#[cfg(test)]
mod tests;
mod walk;
mod x86;

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use tokio::sync::oneshot;

pub(crate) use self::capture::check_running_threads;
pub use self::child::{STACKS_COMMAND, stacks_main};
use self::pool::Pool;
pub(crate) use self::processes::Targets;
pub(crate) use self::reading::Reading;
use crate::os::lock;

/// The least pause after a reading. One that took longer is followed by a pause as long.
const MIN_PAUSE: Duration = Duration::from_millis(500);

/// A reading, or why there is none.
pub(crate) type Outcome = Result<Arc<Reading>, &'static str>;
type Queue = VecDeque<(Targets, Vec<oneshot::Sender<Outcome>>)>;

/// Reads each user's jobs in turn, so that none can hold up another's. It has threads only meanwhile.
#[derive(Default)]
pub(crate) struct StackReader {
    /// A user has an entry for as long as a thread serves it.
    queues: Arc<Mutex<HashMap<u32, Queue>>>,
    pool: Pool,
}

impl StackReader {
    /// Answers with a reading that begins after now. Requests that wait for one job share a reading.
    pub fn request(&self, targets: Targets, reply: oneshot::Sender<Outcome>) {
        let (user, mut queues) = (targets.uid, lock(&self.queues));
        if !queues.contains_key(&user) {
            let (shared, pool) = (Arc::clone(&self.queues), self.pool.clone());
            let thread = std::thread::Builder::new().name("stacks".into());
            if thread.spawn(move || serve(&shared, user, &pool)).is_err() {
                let _ = reply.send(Err("the daemon cannot start a thread; try again"));
                return;
            }
        }
        let queue = queues.entry(user).or_default();
        match queue.iter_mut().find(|(waiting, _)| waiting.record == targets.record) {
            Some((_, replies)) => {
                replies.retain(|reply| !reply.is_closed());
                replies.push(reply);
            }
            None => queue.push_back((targets, vec![reply])),
        }
    }
}

fn serve(queues: &Mutex<HashMap<u32, Queue>>, user: u32, pool: &Pool) {
    loop {
        let mut all = lock(queues);
        let Some((targets, replies)) = all.get_mut(&user).and_then(VecDeque::pop_front) else {
            all.remove(&user);
            return;
        };
        drop(all);
        if replies.iter().all(oneshot::Sender::is_closed) {
            continue;
        }
        let began = Instant::now();
        let reading = Arc::new(Reading::take(&targets, pool));
        replies.into_iter().for_each(|reply| _ = reply.send(Ok(Arc::clone(&reading))));
        drop(reading);
        std::thread::sleep(began.elapsed().max(MIN_PAUSE));
    }
}
