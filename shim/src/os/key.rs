//! A pthread key that is created at its first use.

use core::ffi::c_void;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::{AcqRel, Acquire};

use super::libc::{self, ThreadKey};

/// A key, or a value that is no key.
pub struct LazyKey(AtomicU64);

impl LazyKey {
    pub const fn new() -> Self {
        Self(AtomicU64::new(u64::MAX))
    }

    #[inline(always)]
    pub fn get(&self) -> Option<ThreadKey> {
        ThreadKey::try_from(self.0.load(Acquire)).ok()
    }

    /// `None` if there is no key to be had.
    ///
    /// # Safety
    /// `on_thread_exit` takes the values that the key will have.
    pub unsafe fn get_or_create(
        &self,
        on_thread_exit: unsafe extern "C" fn(*mut c_void),
    ) -> Option<ThreadKey> {
        let mut fresh = 0;
        if self.get().is_none()
            // SAFETY: the caller's promise.
            && unsafe { libc::pthread_key_create(&mut fresh, on_thread_exit) } == 0
            && self.0.compare_exchange(u64::MAX, fresh.into(), AcqRel, Acquire).is_err()
        {
            // SAFETY: another thread's key won, so this one was never used.
            unsafe { libc::pthread_key_delete(fresh) };
        }
        self.get()
    }
}
