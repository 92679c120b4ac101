//! Makes a process's segment.

use gputally_abi::codes::{Level, Moment, process_flag};
use gputally_abi::costs::costs_shape;
use gputally_abi::layout::{
    self, Fixed, Header, MAX_RECORDS, MIN_RECORDS, RING_OFFSET, Record, segment_size,
};
use gputally_abi::mpi::mpi_shape;
use gputally_abi::nccl::nccl_shape;

use crate::clock::Clock;
use crate::os::file::{self, Descriptor};
use crate::os::memory::Mapping;
use crate::os::syscall::{self, Errno, Limit, call, input};
use crate::settings;
use crate::text::{self, Message};

/// Above the numbers that programs and shells choose for themselves, and within the 64 that the
/// kernel's table starts with: growing that table stalls a threaded process for milliseconds.
const LOWEST_DESCRIPTOR: usize = 48;

/// A segment that is complete but for its magic number. Dropping it leaves no trace.
pub struct NewSegment {
    pub file: Descriptor,
    pub mapping: Mapping,
    pub records: usize,
    /// How many of the optional parts there was room for.
    optional: usize,
}

impl NewSegment {
    pub fn new(clock: Clock, level: Level) -> Result<Self, Message> {
        let failed = |step: &'static str| {
            move |Errno(code)| Message::new().and(step).and(" failed with errno ").and_number(code as u64)
        };
        if syscall::limit(Limit::OpenFiles) < 64 {
            return Err(Message::new().and("the limit on open files leaves none to spare"));
        }
        let (records, optional) = parts(level, syscall::limit(Limit::FileSize))
            .ok_or_else(|| Message::new().and("the limit on file size is below the smallest segment"))?;
        let size = segment_size(records) + optional_size(optional);
        let file = create(size).map_err(failed("creating the segment"))?;
        let mapping = Mapping::shared(&file, size).map_err(failed("mapping the segment"))?;
        seal(&file).map_err(failed("sealing the segment"))?;

        let draft = Self { file, mapping, records, optional };
        let header = &draft.fixed().header;
        header.describe(records, clock.kind(), level);
        header.describe_optional(optional_shapes(records).get(..optional).unwrap_or_default());
        header.moment(Moment::FirstCall).set(clock.ticks().0);
        identify(header);
        if lock(&draft.file).is_ok() {
            header.flags.flag(process_flag::LOCKED);
        }
        Ok(draft)
    }

    pub fn fixed(&self) -> &Fixed {
        // SAFETY: the mapping is page-aligned and large enough, and any bytes are a valid `Fixed`.
        unsafe { &*self.mapping.start() }
    }

    pub fn ring(&self) -> *const Record {
        self.mapping.start::<Record>().wrapping_byte_add(RING_OFFSET)
    }

    /// The start of an optional part. Null if the limit on file size left no room for it.
    pub fn optional_part<T>(&self, index: usize) -> *const T {
        let shape = optional_shapes(self.records).get(index).copied().filter(|_| index < self.optional);
        shape.map_or(core::ptr::null(), |[offset, ..]| self.mapping.start::<T>().wrapping_byte_add(offset))
    }
}

fn optional_shapes(records: usize) -> [[usize; 3]; 3] {
    [mpi_shape(records), nccl_shape(records), costs_shape(records)]
}

/// The bytes in the first `count` optional parts.
fn optional_size(count: usize) -> usize {
    optional_shapes(0).iter().take(count).map(|[_, size, _]| size).sum()
}

/// The ring's size, and how many of the optional parts fit beside it.
fn parts(level: Level, limit: usize) -> Option<(usize, usize)> {
    let with = |count| Some((ring_size(level, limit.saturating_sub(optional_size(count)))?, count));
    (0..=optional_shapes(0).len()).rev().find_map(with)
}

/// The largest useful ring within `RLIMIT_FSIZE`, past which `ftruncate` would raise SIGXFSZ.
fn ring_size(level: Level, limit: usize) -> Option<usize> {
    let largest = if level == Level::Full { MAX_RECORDS } else { MIN_RECORDS };
    core::iter::successors(Some(largest), |records| Some(records / 2))
        .take_while(|&records| records >= MIN_RECORDS)
        .find(|&records| segment_size(records) <= limit)
}

fn create(size: usize) -> Result<Descriptor, Errno> {
    const CLOSE_ON_EXEC_AND_SEALABLE: usize = 0x3;
    const NEVER_EXECUTABLE: usize = 0x8;
    // SAFETY: the name is a C string.
    let open = |flags| unsafe { call(syscall::MEMFD_CREATE, [input(layout::NAME), flags]) };
    // Old kernels refuse the second flag, and hardened ones its absence.
    let opened =
        open(CLOSE_ON_EXEC_AND_SEALABLE | NEVER_EXECUTABLE).or_else(|_| open(CLOSE_ON_EXEC_AND_SEALABLE));
    let file = Descriptor::adopt(opened, LOWEST_DESCRIPTOR)?;
    // SAFETY: the file is ours, and the size is within the limit.
    unsafe { call(syscall::FTRUNCATE, [file.number(), size]) }?;
    Ok(file)
}

/// Fixes the size. Where the kernel can, it also leaves our mapping as the only way to write.
fn seal(file: &Descriptor) -> Result<usize, Errno> {
    const ADD_SEALS: usize = 1033;
    const SEAL_SHRINK_GROW: usize = 0x7;
    const FUTURE_WRITE: usize = 0x10;
    file.control(ADD_SEALS, SEAL_SHRINK_GROW | FUTURE_WRITE)
        .or_else(|_| file.control(ADD_SEALS, SEAL_SHRINK_GROW))
}

/// Takes the lock whose absence tells a daemon of an `exec`.
fn lock(file: &Descriptor) -> Result<usize, Errno> {
    const SET_DESCRIPTION_LOCK: usize = 37;
    // A `struct flock` that asks for a write lock on the whole file.
    let mut request = [0_u16; 16];
    request[0] = 1;
    file.control(SET_DESCRIPTION_LOCK, input(&request))
}

/// Writes what a daemon needs to place a process that is gone before it looks.
fn identify(header: &Header) {
    header.pid.set(syscall::process_id().into());
    header.process_session.set(syscall::session_id().into());
    header.run.set(settings::number(c"GPUTALLY_RUN").unwrap_or(0));
    if let Some((rank, ranks)) = settings::rank() {
        header.rank.set(rank.wrapping_add(1));
        header.ranks.set(ranks.unwrap_or(0));
        if settings::is_on(c"PMI_SPAWNED") || crate::os::libc::variable(c"OMPI_PARENT_PORT").is_some() {
            header.flags.flag(gputally_abi::codes::process_flag::SPAWNED);
        }
    }
    let mut buffer = [0; 1280];
    header.cgroup.set(file::read(c"/proc/self/cgroup", &mut buffer));
    let session = text::number(file::read(c"/proc/self/sessionid", &mut buffer));
    header.login_session.set(session.filter(|&id| id < u32::MAX.into()).map_or(0, |id| id + 1));
    if let Some((command, start_time)) = parse_stat(file::read(c"/proc/self/stat", &mut buffer)) {
        header.command.set(command);
        header.start_time.set(start_time);
    }
}

/// The name and the start time. A name may itself hold spaces and parentheses.
fn parse_stat(stat: &[u8]) -> Option<(&[u8], u64)> {
    let mut halves = stat.rsplitn(2, |&byte| byte == b')');
    let start_time = text::number(halves.next()?.split(|&byte| byte == b' ').nth(20)?)?;
    Some((halves.next()?.splitn(2, |&byte| byte == b'(').nth(1)?, start_time))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_ring_shrinks_to_fit_the_file_size_limit() {
        assert_eq!(ring_size(Level::Full, usize::MAX), Some(MAX_RECORDS));
        assert_eq!(ring_size(Level::Full, segment_size(4096)), Some(4096));
        assert_eq!(ring_size(Level::Full, segment_size(4096) - 1), Some(2048));
        assert_eq!(ring_size(Level::Full, segment_size(MIN_RECORDS) - 1), None);
    }

    #[test]
    fn an_optional_part_goes_only_when_the_smallest_ring_leaves_no_room() {
        for count in [1, 2, 3] {
            let least = segment_size(MIN_RECORDS) + optional_size(count);
            assert_eq!(parts(Level::Full, least), Some((MIN_RECORDS, count)));
            assert_eq!(parts(Level::States, least - 1), Some((MIN_RECORDS, count - 1)));
        }
    }

    #[test]
    fn an_odd_name_does_not_shift_the_start_time() {
        let stat = b"7 (a) (b 1) S 1 7 7 0 -1 0 0 0 0 0 0 0 0 0 20 0 1 0 98765 4096 1\n";
        assert_eq!(parse_stat(stat), Some((&b"a) (b 1"[..], 98765)));
    }
}
