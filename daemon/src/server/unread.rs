//! Counts the bytes of answers that the daemon holds for its clients, and keeps them within a budget.
//!
//! A client below its share gets its next answer whatever the size, so that no job is too large to report.
//! If the budget lacks room for that answer, the other clients that hold the most lose their connections.
//! A refusal in that case would let a few clients that never read shut out all the others.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Weak};

use bytesize::ByteSize;
use tokio::sync::Notify;
use tokio::sync::futures::OwnedNotified;
use tonic::Status;

use crate::handles::ApiRefusals;
use crate::os::lock;

/// The bytes that the clients of all sockets may leave unread.
pub struct Budget {
    total: usize,
    share: usize,
    accounts: Mutex<Vec<Weak<Account>>>,
    refusals: Arc<ApiRefusals>,
}

/// What one client holds of the [`Budget`].
pub struct Account {
    budget: Arc<Budget>,
    bytes: AtomicUsize,
    eviction: Arc<Notify>,
}

/// Bytes that count against an [`Account`] until this is dropped.
pub struct Charge(Arc<Account>, usize);

impl Budget {
    pub fn new(total: usize, share: usize, refusals: Arc<ApiRefusals>) -> Arc<Self> {
        Arc::new(Self { total, share, accounts: Mutex::default(), refusals })
    }

    pub fn open_account(self: &Arc<Self>) -> Arc<Account> {
        let account =
            Arc::new(Account { budget: Arc::clone(self), bytes: 0.into(), eviction: Arc::default() });
        let mut accounts = lock(&self.accounts);
        accounts.retain(|account| account.strong_count() > 0);
        accounts.push(Arc::downgrade(&account));
        account
    }

    /// Evicts other clients, the largest holder first, until the rest fit.
    fn make_room(&self, served: &Arc<Account>) {
        let mut accounts: Vec<_> = lock(&self.accounts).iter().filter_map(Weak::upgrade).collect();
        let mut held: usize = accounts.iter().map(|account| account.held()).sum();
        accounts.retain(|account| account.held() > 0 && !Arc::ptr_eq(account, served));
        accounts.sort_by_key(|account| account.held());
        // However much one client holds, some room is left to the others.
        while held > self.total.max(served.held() + self.share)
            && let Some(largest) = accounts.pop()
        {
            held = held.saturating_sub(largest.held());
            largest.eviction.notify_waiters();
            self.refusals.unread_bytes.fetch_add(1, Relaxed);
        }
    }
}

impl Account {
    pub fn charge(self: &Arc<Self>, bytes: usize) -> Result<Charge, Status> {
        if self.held() >= self.budget.share {
            self.budget.refusals.unread_bytes.fetch_add(1, Relaxed);
            return Err(Status::resource_exhausted(format!(
                "your unread answers and open watches take {}, and the limit is {}; read or end them first",
                ByteSize(self.held() as u64),
                ByteSize(self.budget.share as u64),
            )));
        }
        self.bytes.fetch_add(bytes, Relaxed);
        self.budget.make_room(self);
        Ok(Charge(Arc::clone(self), bytes))
    }

    /// Completes when the connections that the client has now must be closed.
    pub fn evicted(&self) -> OwnedNotified {
        Arc::clone(&self.eviction).notified_owned()
    }

    fn held(&self) -> usize {
        self.bytes.load(Relaxed)
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.0.bytes.fetch_sub(self.1, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use std::task::{Context, Waker};

    use super::*;

    #[test]
    fn a_client_below_its_share_gets_an_answer_of_any_size() {
        let account = Budget::new(100, 25, Arc::default()).open_account();
        let (_small, large) = (account.charge(24).unwrap(), account.charge(1000).unwrap());
        assert!(account.charge(1).is_err());
        drop(large);
        assert!(account.charge(1).is_ok());
    }

    #[test]
    fn a_huge_answer_leaves_small_holders_alone() {
        let budget = Budget::new(100, 25, Arc::default());
        let (small, large) = (budget.open_account(), budget.open_account());
        let mut eviction = Box::pin(small.evicted());
        let _held = (small.charge(5).unwrap(), large.charge(1000).unwrap());
        assert!(eviction.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending());
    }

    #[test]
    fn the_largest_other_holders_make_room() {
        let budget = Budget::new(100, 25, Arc::default());
        let accounts = [(); 5].map(|()| budget.open_account());
        let evictions = accounts.each_ref().map(|account| Box::pin(account.evicted()));
        let _held: Vec<_> =
            accounts.iter().zip([20, 40, 10, 30, 70]).map(|(it, bytes)| it.charge(bytes).unwrap()).collect();
        let evicted =
            evictions.map(|mut it| it.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_ready());
        assert_eq!(evicted, [false, true, false, true, false]);
    }
}
