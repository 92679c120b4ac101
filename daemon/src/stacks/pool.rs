//! A few threads for work that may block without end, as on a process that is stuck in the kernel.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, mpsc};
use std::time::{Duration, Instant};

use crate::os::lock;

/// The threads for one list of tasks.
const THREADS: usize = 4;
/// The most threads of one user, with those that earlier lists have left blocked.
const MAX_THREADS: usize = 32;

/// Each of a user's threads holds a reference to that user's entry.
#[derive(Clone, Default)]
pub(super) struct Pool(Arc<Mutex<HashMap<u32, Arc<()>>>>);

impl Pool {
    /// Gives each task's result, or `None` if it was not ready in time.
    pub fn map<T: Send + 'static, R: Send + 'static>(
        &self,
        user: u32,
        tasks: Vec<T>,
        limit: Duration,
        work: impl Fn(T) -> R + Clone + Send + 'static,
    ) -> Vec<Option<R>> {
        let (end, (sender, done)) = (Instant::now() + limit, mpsc::channel());
        let mut results = Vec::from_iter(tasks.iter().map(|_| None));
        let tasks = Arc::new(Mutex::new(tasks.into_iter().enumerate()));
        let mut users = lock(&self.0);
        users.retain(|_, threads| Arc::strong_count(threads) > 1);
        let threads = users.entry(user).or_default();
        for _ in 0..THREADS.min(results.len()).min(MAX_THREADS.saturating_sub(Arc::strong_count(threads))) {
            let (counted, tasks, sender, work) =
                (Arc::clone(threads), Arc::clone(&tasks), sender.clone(), work.clone());
            let _ = std::thread::Builder::new().name("stacks".into()).spawn(move || {
                let (_counted, next) = (counted, || lock(&tasks).next());
                while next().is_some_and(|(index, task)| sender.send((index, work(task))).is_ok()) {}
            });
        }
        drop((users, sender));
        while let Ok((index, result)) = done.recv_timeout(end.saturating_duration_since(Instant::now())) {
            results[index] = Some(result);
        }
        results
    }
}
