//! Keeps count of the segments that the daemon has let go of, for as long as anyone else keeps them open.
//!
//! The daemon pays for each page that it was the first to touch, until the memfd is freed. The segment's seals forbid
//! giving the pages back. Inotify tells when the last descriptor and mapping of a memfd are gone.

use std::collections::HashMap;
use std::fs::File;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::{Arc, Mutex};

use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::io::Errno;

use crate::os::lock;

/// One user's lingering segments.
#[derive(Clone, Copy, Default)]
pub(crate) struct Lingering {
    pub count: u64,
    pub bytes: usize,
}

/// A handle on the lingering segments. It counts none before [`Self::start`].
#[derive(Clone, Default)]
pub(crate) struct LingeringSegments(Arc<Mutex<Watches>>);

#[derive(Default)]
struct Watches {
    inotify: Option<OwnedFd>,
    /// Each segment's user and bytes, by its watch.
    segments: HashMap<i32, (u32, usize)>,
    by_user: HashMap<u32, Lingering>,
    has_warned: bool,
}

impl LingeringSegments {
    pub fn start(&self) {
        let mut watches = lock(&self.0);
        let inotify = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK);
        watches.inotify = inotify.inspect_err(|&error| watches.warn(error)).ok();
    }

    /// Counts `bytes` against the user until the file is freed. A file that cannot be watched is not counted, since
    /// its count would never end.
    pub(super) fn add(&self, file: &File, uid: u32, bytes: usize) {
        let mut watches = lock(&self.0);
        let Some(inotify) = &watches.inotify else { return };
        match inotify::add_watch(
            inotify,
            format!("/proc/self/fd/{}", file.as_raw_fd()),
            WatchFlags::DELETE_SELF,
        ) {
            Ok(watch) => {
                // A segment that was admitted twice has the same watch.
                let bytes = bytes.max(watches.remove(watch));
                watches.segments.insert(watch, (uid, bytes));
                let user = watches.by_user.entry(uid).or_default();
                *user = Lingering { count: user.count + 1, bytes: user.bytes + bytes };
            }
            Err(error) => watches.warn(error),
        }
    }

    /// What lingers now, by UID. This makes no system call while nothing does.
    pub fn by_user(&self) -> HashMap<u32, Lingering> {
        let mut watches = lock(&self.0);
        if !watches.segments.is_empty() {
            watches.forget_freed();
        }
        watches.by_user.clone()
    }
}

impl Watches {
    fn forget_freed(&mut self) {
        let Some(inotify) = &self.inotify else { return };
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let (mut events, mut freed) = (inotify::Reader::new(inotify, &mut buffer), Vec::new());
        while let Ok(event) = events.next() {
            if event.events().contains(ReadFlags::QUEUE_OVERFLOW) {
                // Any of them may be gone.
                freed.extend(self.segments.keys());
            }
            freed.push(event.wd());
        }
        freed.into_iter().for_each(|watch| _ = self.remove(watch));
    }

    /// Gives the segment's bytes, or 0 if the watch is unknown.
    fn remove(&mut self, watch: i32) -> usize {
        let Some((uid, bytes)) = self.segments.remove(&watch) else { return 0 };
        if let Some(user) = self.by_user.remove(&uid).filter(|user| user.count > 1) {
            self.by_user.insert(uid, Lingering { count: user.count - 1, bytes: user.bytes - bytes });
        }
        bytes
    }

    fn warn(&mut self, error: Errno) {
        if !std::mem::replace(&mut self.has_warned, true) {
            tracing::warn!(
                "inotify fails ({error}), so a segment that is kept open after its process has ended may not count \
                 in its user's share of memory; check the fs.inotify limits"
            );
        }
    }
}
