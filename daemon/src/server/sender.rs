//! Confirms that the process which was examined under a client's PID is that client.
//!
//! The kernel gives the PID that a client had when it connected. The client may have exited since, left
//! the socket to a child, and the PID to a process with more rights. But HTTP/2 makes every client answer
//! the server's first frame, and the kernel names the sender of that answer too. If the examined process
//! has held the sender's PID all the while, it is the sender. This works on kernels without `SO_PEERPIDFD`.

use procfs::process::Process;
use tokio::sync::watch;

/// Whether the sender is the examined process, once that is known.
pub type Confirmation = watch::Receiver<Option<bool>>;

/// Waits for the first bytes that were sent after the process was examined.
pub struct SenderCheck {
    /// An open `/proc/PID`, which never passes to a later process with that PID.
    process: Process,
    /// The unread bytes that may have been sent before the process was examined.
    earlier_bytes: usize,
    confirmed: watch::Sender<Option<bool>>,
}

impl SenderCheck {
    pub fn new(process: Process, earlier_bytes: usize) -> (Self, Confirmation) {
        let (confirmed, confirmation) = watch::channel(None);
        (Self { process, earlier_bytes, confirmed }, confirmation)
    }

    /// Takes the length of a read and its sender's PID. Gives the check back if the read does not settle it.
    pub fn after_read(mut self, length: usize, sender: Option<i32>) -> Option<Self> {
        let is_later = length > self.earlier_bytes;
        self.earlier_bytes = self.earlier_bytes.saturating_sub(length);
        let Some(pid) = sender.filter(|_| is_later) else { return Some(self) };
        let is_same = pid == self.process.pid && self.process.open_relative("stat").is_ok();
        self.confirmed.send_replace(Some(is_same));
        None
    }
}
