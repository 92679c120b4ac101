//! What a sleeping thread waits for, from the system call that it is in.

use gputally_model::process_facts::Blocked;

use super::channels::Channel;
use super::descriptors::{ProcDir, Target};
use crate::os::tasks::number;

/// The most descriptors of one wait that are resolved.
const MAX_WATCHED: usize = 64;
/// The highest descriptor of a `select`, and the longest array of a `poll`, that are read.
const MAX_LISTED: u64 = 1 << 16;
/// Where glibc's mutex has its owner's thread ID.
const MUTEX_OWNER: u64 = 8;
/// What a wait for several things is called: the first of these that it includes.
const PRECEDENCE: [Blocked; 6] =
    [Blocked::Socket, Blocked::Pipe, Blocked::Other, Blocked::Signal, Blocked::Timer, Blocked::OwnPipe];

/// A wait, as far as it is known without the rest of the tree.
#[derive(Clone)]
pub(super) enum Wait {
    Plain(Blocked),
    /// A futex without the private flag, which the mapping at its address has decided.
    SharedFutex {
        address: u64,
        value: u32,
        timed: bool,
        blocked: Blocked,
    },
    /// For what may be a pthread mutex, whose owner then has this inner ID.
    Mutex(u32),
    /// For a child with this inner ID, or for any.
    Child(Option<u32>),
    Descriptors(Watched),
}

#[derive(Clone)]
pub(super) struct Watched {
    channels: Vec<Channel>,
    /// What the other descriptors and the time limit stand for.
    others: Vec<Blocked>,
}

impl Wait {
    /// `call` and `place` are the thread's `syscall` and `wchan`, or empty if the kernel refuses them.
    pub fn of(thread: &ProcDir, call: &str, place: &str, previous: Option<&Self>) -> Self {
        let wait = parse(call).and_then(|(call, args)| Self::in_call(thread, call, args, place, previous));
        wait.unwrap_or(Self::Plain(Blocked::Other))
    }

    fn in_call(
        thread: &ProcDir,
        call: libc::c_long,
        args: [u64; 6],
        place: &str,
        previous: Option<&Self>,
    ) -> Option<Self> {
        let plain = |blocked| Some(Self::Plain(blocked));
        let watch = |descriptors, timed| Some(Self::Descriptors(Watched::of(thread, descriptors, timed)));
        let child = |id: u64| Self::Child(u32::try_from(int(id)).ok().filter(|&id| id > 0));
        match call {
            libc::SYS_nanosleep | libc::SYS_clock_nanosleep | libc::SYS_restart_syscall => {
                plain(Blocked::Timer)
            }
            libc::SYS_futex => Self::on_futex(thread, args, previous),
            libc::SYS_semop | libc::SYS_semtimedop => plain(Blocked::SharedMemory),
            libc::SYS_wait4 => Some(child(args[0])),
            libc::SYS_waitid => Some(child(if args[0] == u64::from(libc::P_PID) { args[1] } else { 0 })),
            libc::SYS_rt_sigsuspend | libc::SYS_rt_sigtimedwait => plain(Blocked::Signal),
            libc::SYS_flock => plain(Blocked::FileLock),
            libc::SYS_fcntl if [libc::F_SETLKW, libc::F_OFD_SETLKW].contains(&int(args[1])) => {
                plain(Blocked::FileLock)
            }
            libc::SYS_accept
            | libc::SYS_accept4
            | libc::SYS_connect
            | libc::SYS_recvfrom
            | libc::SYS_recvmsg
            | libc::SYS_recvmmsg
            | libc::SYS_sendto
            | libc::SYS_sendmsg
            | libc::SYS_sendmmsg => plain(Blocked::Socket),
            libc::SYS_read
            | libc::SYS_readv
            | libc::SYS_pread64
            | libc::SYS_preadv
            | libc::SYS_preadv2
            | libc::SYS_write
            | libc::SYS_writev
            | libc::SYS_pwrite64
            | libc::SYS_pwritev
            | libc::SYS_pwritev2
            | libc::SYS_sendfile => {
                let descriptor = int(args[0]).try_into().ok()?;
                match thread.target(descriptor)? {
                    // A socket may have a time limit of its own, which nothing shows.
                    Target::Socket(_) => plain(Blocked::Socket),
                    Target::File(_) if place.contains("pipe") => plain(Blocked::Pipe),
                    Target::File(_) => plain(Blocked::Disk),
                    _ if call == libc::SYS_sendfile => None,
                    _ => watch(vec![descriptor], false),
                }
            }
            libc::SYS_fsync
            | libc::SYS_fdatasync
            | libc::SYS_msync
            | libc::SYS_sync
            | libc::SYS_syncfs
            | libc::SYS_io_getevents => plain(Blocked::Disk),
            // This is `pause` on aarch64, which has no system call of that name.
            libc::SYS_ppoll if int(args[1]) == 0 && args[2] == 0 => plain(Blocked::Signal),
            libc::SYS_ppoll => watch(polled(thread, args)?, args[2] != 0),
            libc::SYS_pselect6 => watch(selected(thread, args)?, args[4] != 0),
            libc::SYS_epoll_pwait => watch(registered(thread, args)?, int(args[3]) >= 0),
            libc::SYS_epoll_pwait2 => watch(registered(thread, args)?, args[3] != 0),
            #[cfg(target_arch = "x86_64")]
            libc::SYS_poll => watch(polled(thread, args)?, int(args[2]) >= 0),
            #[cfg(target_arch = "x86_64")]
            libc::SYS_select => watch(selected(thread, args)?, args[4] != 0),
            #[cfg(target_arch = "x86_64")]
            libc::SYS_epoll_wait => watch(registered(thread, args)?, int(args[3]) >= 0),
            #[cfg(target_arch = "x86_64")]
            libc::SYS_pause => plain(Blocked::Signal),
            // The opening of a FIFO waits for the other end.
            _ if ["wait_for_partner", "fifo_open", "pipe_wait"].contains(&place) => plain(Blocked::Pipe),
            _ => None,
        }
    }

    fn on_futex(thread: &ProcDir, args: [u64; 6], previous: Option<&Self>) -> Option<Self> {
        let [address, operation, value, limit, ..] = args;
        let waits = [
            libc::FUTEX_WAIT,
            libc::FUTEX_WAIT_BITSET,
            libc::FUTEX_WAIT_REQUEUE_PI,
            libc::FUTEX_LOCK_PI,
            libc::FUTEX_LOCK_PI2,
        ];
        if !waits.contains(&(int(operation) & libc::FUTEX_CMD_MASK)) {
            return None;
        }
        let timed = limit != 0;
        let private = if timed { Blocked::Timer } else { Blocked::Lock };
        if int(operation) & libc::FUTEX_PRIVATE_FLAG != 0 {
            let is_contended =
                !timed && int(operation) & libc::FUTEX_CMD_MASK == libc::FUTEX_WAIT && int(value) == 2;
            let owner =
                is_contended.then(|| thread.memory(address.checked_add(MUTEX_OWNER)?, 4)?.try_into().ok());
            return Some(
                owner.flatten().map_or(Self::Plain(private), |it| Self::Mutex(u32::from_ne_bytes(it))),
            );
        }
        let blocked = match previous {
            Some(&Self::SharedFutex { address: same, timed: was_timed, blocked, .. })
                if (same, was_timed) == (address, timed) =>
            {
                blocked
            }
            _ if thread.pid.mapping_at(address)?.is_shared => Blocked::SharedMemory,
            _ => private,
        };
        Some(Self::SharedFutex { address, value: int(value).cast_unsigned(), timed, blocked })
    }

    /// Whether the reading may be kept for as long as the thread does not run.
    pub fn lasts(&self) -> bool {
        match self {
            // Another thread can add to an epoll set, and a reading that may prove a hang must be fresh.
            Self::Descriptors(watched) => !watched.others.is_empty(),
            // A mutex can pass from one thread to another while a third sleeps.
            Self::Mutex(_) => false,
            _ => true,
        }
    }

    /// The channels whose ownership decides what the wait is called, sockets first.
    pub fn channels(&self) -> impl Iterator<Item = Channel> {
        let channels = match self {
            Self::Descriptors(watched) => watched.channels.as_slice(),
            _ => &[],
        };
        channels.iter().copied()
    }
}

impl Watched {
    fn of(thread: &ProcDir, descriptors: Vec<u32>, timed: bool) -> Self {
        let (mut channels, mut others) = (Vec::new(), Vec::new());
        others.extend((timed || descriptors.is_empty()).then_some(Blocked::Timer));
        others.extend((descriptors.len() > MAX_WATCHED).then_some(Blocked::Other));
        for descriptor in descriptors.into_iter().take(MAX_WATCHED) {
            let target = thread.target(descriptor).unwrap_or(Target::Other);
            match (Channel::of(thread, descriptor, &target), target) {
                (Some(channel), _) => channels.push(channel),
                // A regular file is always ready, so this one is a FIFO.
                (_, Target::Terminal | Target::File(_)) => others.push(Blocked::Pipe),
                (_, Target::Timer) => others.push(Blocked::Timer),
                (_, Target::Signals) => others.push(Blocked::Signal),
                _ => others.push(Blocked::Other),
            }
        }
        channels.sort_unstable();
        Self { channels, others }
    }

    pub fn blocked(&self, is_own: impl Fn(Channel) -> bool) -> Blocked {
        let of_channels = self.channels.iter().map(|&channel| match channel {
            _ if is_own(channel) => Blocked::OwnPipe,
            Channel::Socket(_) => Blocked::Socket,
            Channel::Pipe(_) | Channel::Event(_) => Blocked::Pipe,
        });
        let all: Vec<_> = of_channels.chain(self.others.iter().copied()).collect();
        PRECEDENCE.into_iter().find(|kind| all.contains(kind)).unwrap_or(Blocked::Other)
    }
}

/// The call's number and arguments. A thread that sleeps outside a call has none.
fn parse(text: &str) -> Option<(libc::c_long, [u64; 6])> {
    let mut words = text.split_whitespace();
    let call = words.next()?.parse().ok()?;
    let args = words.take(6).map(|word| u64::from_str_radix(word.strip_prefix("0x")?, 16).ok());
    Some((call, args.collect::<Option<Vec<_>>>()?.try_into().ok()?))
}

/// An argument of type `int`. The upper half of its register is arbitrary.
fn int(register: u64) -> i32 {
    u32::try_from(register & u64::from(u32::MAX)).unwrap_or_default().cast_signed()
}

fn count(register: u64) -> Option<usize> {
    u64::try_from(int(register)).ok().filter(|&count| count <= MAX_LISTED)?.try_into().ok()
}

/// The descriptors in the array of a `poll`.
fn polled(thread: &ProcDir, [array, length, ..]: [u64; 6]) -> Option<Vec<u32>> {
    let bytes = thread.memory(array, count(length)? * size_of::<libc::pollfd>())?;
    let entries = bytes.chunks_exact(size_of::<libc::pollfd>());
    Some(entries.filter_map(|entry| i32::from_ne_bytes(*entry.first_chunk()?).try_into().ok()).collect())
}

/// The descriptors in the three sets of a `select`.
fn selected(thread: &ProcDir, args: [u64; 6]) -> Option<Vec<u32>> {
    let (limit, mut descriptors) = (count(args[0])?, Vec::new());
    for &set in args[1..4].iter().filter(|&&set| set != 0) {
        let bits = thread.memory(set, limit.div_ceil(8))?;
        let members = (0..limit).filter(|bit| bits[bit / 8] >> (bit % 8) & 1 == 1);
        descriptors.extend(members.filter_map(|bit| u32::try_from(bit).ok()));
    }
    Some(descriptors)
}

/// The descriptors in an epoll set.
fn registered(thread: &ProcDir, [set, ..]: [u64; 6]) -> Option<Vec<u32>> {
    let info = thread.text(&format!("fdinfo/{}", int(set))).ok()?;
    let entries = info.lines().filter_map(|line| number(line.split_once("events:")?.0, "tfd:"));
    Some(entries.filter_map(|descriptor| descriptor.try_into().ok()).collect())
}
