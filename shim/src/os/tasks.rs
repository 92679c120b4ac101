//! Lists the process's threads.

use super::file::{CLOSE_ON_EXEC, CURRENT_DIRECTORY, Descriptor};
use super::syscall::{self, call, input, output};
use crate::text;

const MAX_THREADS: usize = 512;

/// The IDs of the threads that lived at one time.
pub struct Tasks {
    ids: [u32; MAX_THREADS],
    count: usize,
}

impl Tasks {
    /// `None` if there are too many, or if `/proc` is missing or belongs to another PID namespace.
    pub fn now() -> Option<Self> {
        // Offsets in a `struct linux_dirent64`.
        const LENGTH: usize = 16;
        const NAME: usize = 19;

        // SAFETY: the path is a C string, and the directory is opened for reading.
        let opened =
            unsafe { call(syscall::OPENAT, [CURRENT_DIRECTORY, input(c"/proc/self/task"), CLOSE_ON_EXEC]) };
        let directory = Descriptor::adopt(opened, 3).ok()?;
        let (mut tasks, mut buffer) = (Self { ids: [0; MAX_THREADS], count: 0 }, [0_u8; 1024]);
        loop {
            // SAFETY: the buffer has that length.
            let length =
                unsafe { call(syscall::GETDENTS, [directory.number(), output(&mut buffer), buffer.len()]) };
            let mut rest = buffer.get(..length.ok()?)?;
            if rest.is_empty() {
                return tasks.contains(syscall::thread_id()).then_some(tasks);
            }
            while let Some(&length) = rest.get(LENGTH..).and_then(<[u8]>::first_chunk) {
                let (entry, later) = rest.split_at_checked(u16::from_ne_bytes(length).into())?;
                if let Some(id) = text::number(entry.get(NAME..)?.split(|&byte| byte == 0).next()?) {
                    *tasks.ids.get_mut(tasks.count)? = id.try_into().ok()?;
                    tasks.count += 1;
                }
                rest = later;
            }
        }
    }

    pub fn ids(&self) -> impl Iterator<Item = u32> {
        self.ids.iter().take(self.count).copied()
    }

    pub fn contains(&self, id: u32) -> bool {
        self.ids().any(|own| own == id)
    }
}
