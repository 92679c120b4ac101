//! The bytes through a tree's TCP sockets, from the kernel's `sock_diag` interface.
//!
//! `/proc/PID/io` misses `send` and `recv`.

use std::collections::{HashMap, HashSet};
use std::io;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use gputally_model::{Additive, Nanos};
use netlink_packet_core::{NLM_F_DUMP, NLM_F_REQUEST, NetlinkHeader, NetlinkMessage, NetlinkPayload};
use netlink_packet_sock_diag::inet::nlas::Nla;
use netlink_packet_sock_diag::inet::{ExtensionFlags, InetRequest, InetResponse, SocketId, StateFlags};
use netlink_packet_sock_diag::{AF_INET, AF_INET6, IPPROTO_TCP, SockDiagMessage, TCP_LISTEN, unix};
use procfs::FromRead;
use procfs::net::InterfaceDeviceStatus;
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink};

use super::descriptors::ProcDir;
use crate::os::clock::monotonic;
use crate::os::process::Pid;
use crate::os::reader::{Lock, guarded, lock};

/// One table serves all the samples of a round, since the kernel walks all its sockets to make it.
const TABLE_LIFE: Duration = Duration::from_millis(200);
/// Where `tcpi_bytes_acked` and `tcpi_bytes_received` are in `struct tcp_info`, whose length varies by kernel.
const BYTE_COUNTS: [usize; 2] = [120, 128];
/// The most that is ascribed to a connection which no sample saw open.
const MAX_UNSEEN_BYTES: u64 = 1 << 20;

/// The kernel's name for a socket, which outlasts its descriptor.
type Cookie = [u8; 8];

#[derive(Default)]
pub(super) struct SocketSample {
    /// The inodes of the tree's sockets, of every kind.
    inodes: HashSet<u64>,
    counters: Counters,
}

#[derive(Default)]
enum Counters {
    /// The tree has no socket, or nothing can be read.
    #[default]
    None,
    Sockets(Arc<TcpTable>),
    /// The bytes through all interfaces of a network namespace whose sockets cannot be listed.
    Namespace(u64),
}

/// The TCP sockets of the daemon's network namespace.
#[derive(Default)]
struct TcpTable {
    at: Nanos,
    /// Each open connection's bytes in both directions, by inode.
    bytes: HashMap<u64, u64>,
    /// Each listening socket's port, by inode.
    listeners: HashMap<u64, u16>,
    /// The connections that linger after their end, under each of their ports on this host.
    closed: HashMap<u16, HashSet<Cookie>>,
    interface_bytes: u64,
}

impl SocketSample {
    pub fn take(process: &ProcDir, inodes: HashSet<u64>, previous: Option<&Self>) -> Self {
        if inodes.is_empty() {
            return Self::default();
        }
        let daemon = ProcDir::of_process(Pid(std::process::id()));
        let is_here = process.link("ns/net") == daemon.link("ns/net");
        let table = is_here.then(|| TcpTable::recent(&daemon, previous.and_then(Self::table))).flatten();
        let counters =
            table.map(Counters::Sockets).or_else(|| interface_bytes(process).map(Counters::Namespace));
        Self { inodes, counters: counters.unwrap_or_default() }
    }

    fn table(&self) -> Option<&TcpTable> {
        match &self.counters {
            Counters::Sockets(table) => Some(table),
            _ => None,
        }
    }

    pub fn bytes_since(&self, before: &Self) -> u64 {
        match (&self.counters, &before.counters) {
            (Counters::Namespace(now), Counters::Namespace(then)) => now.minus(*then),
            (Counters::Sockets(table), _) => {
                let earlier = before.table();
                let open = self.inodes.iter().map(|inode| table.bytes_since(earlier, inode));
                let unseen = earlier.map_or(0, |earlier| table.served_since(earlier, &self.inodes));
                open.fold(unseen, Additive::plus)
            }
            _ => 0,
        }
    }
}

impl TcpTable {
    /// A table that is recent, and newer than `previous`.
    fn recent(daemon: &ProcDir, previous: Option<&Self>) -> Option<Arc<Self>> {
        static LATEST: Mutex<Weak<TcpTable>> = Mutex::new(Weak::new());
        let latest = lock(&LATEST).upgrade().filter(|table| {
            monotonic().since(table.at) < TABLE_LIFE && previous.is_none_or(|previous| previous.at < table.at)
        });
        latest.or_else(|| {
            let table = guarded(Lock::Sockets, Self::read).ok()?;
            let table = Arc::new(Self { interface_bytes: interface_bytes(daemon)?, ..table });
            *lock(&LATEST) = Arc::downgrade(&table);
            Some(table)
        })
    }

    fn read() -> io::Result<Self> {
        let mut table = Self::default();
        for (family, socket_id) in [(AF_INET, SocketId::new_v4()), (AF_INET6, SocketId::new_v6())] {
            let (extensions, states) = (ExtensionFlags::INFO, StateFlags::all() - StateFlags::SYN_RECV);
            let request = InetRequest { family, protocol: IPPROTO_TCP, extensions, states, socket_id };
            query(SockDiagMessage::InetRequest(request), NLM_F_DUMP, |answer| {
                if let SockDiagMessage::InetResponse(socket) = answer {
                    table.add(&socket);
                }
            })?;
        }
        Ok(Self { at: monotonic(), ..table })
    }

    fn add(&mut self, InetResponse { header, nlas }: &InetResponse) {
        let (inode, id) = (u64::from(header.inode), &header.socket_id);
        if header.state == TCP_LISTEN {
            self.listeners.insert(inode, id.source_port);
        } else if inode == 0 {
            // The end that closes first lingers, which may be a client on this host.
            let is_local =
                id.destination_address.is_loopback() || id.destination_address == id.source_address;
            for port in [id.source_port].into_iter().chain(is_local.then_some(id.destination_port)) {
                self.closed.entry(port).or_default().insert(id.cookie);
            }
        } else if let Some(Nla::TcpInfo(info)) = nlas.iter().find(|nla| matches!(nla, Nla::TcpInfo(_))) {
            let counts = BYTE_COUNTS.iter().filter_map(|&at| info.get(at..)?.first_chunk().copied());
            self.bytes.insert(inode, counts.map(u64::from_ne_bytes).fold(0, Additive::plus));
        }
    }

    fn bytes_since(&self, earlier: Option<&Self>, inode: &u64) -> u64 {
        let of = |table: &Self| table.bytes.get(inode).copied().unwrap_or(0);
        of(self).minus(earlier.map_or(0, of))
    }

    /// An estimate for the connections to these listeners that have ended, whose counters are gone. Each gets an
    /// equal share of the interfaces' bytes that no open connection explains.
    fn served_since(&self, earlier: &Self, inodes: &HashSet<u64>) -> u64 {
        let newly_closed = |port: &u16| {
            let (now, then) = (self.closed.get(port), earlier.closed.get(port));
            now.into_iter().flatten().filter(|cookie| then.is_none_or(|then| !then.contains(*cookie))).count()
                as u64
        };
        let ports: HashSet<_> = inodes.iter().filter_map(|inode| self.listeners.get(inode)).collect();
        let own: u64 = ports.into_iter().map(newly_closed).sum();
        if own == 0 {
            return 0;
        }
        let explained = self.bytes.keys().map(|inode| self.bytes_since(Some(earlier), inode));
        let unexplained =
            explained.fold(self.interface_bytes.minus(earlier.interface_bytes), Additive::minus);
        // A connection within the host counts twice, both here and in the interfaces' bytes.
        let all: u64 = self.closed.keys().map(newly_closed).sum();
        (unexplained / all).min(MAX_UNSEEN_BYTES) * own
    }
}

/// The bytes received and sent in a process's network namespace.
fn interface_bytes(process: &ProcDir) -> Option<u64> {
    let interfaces = InterfaceDeviceStatus::from_read(process.text("net/dev").ok()?.as_bytes()).ok()?;
    Some(interfaces.0.values().flat_map(|it| [it.recv_bytes, it.sent_bytes]).fold(0, Additive::plus))
}

/// The inode at the other end of a Unix socket in the daemon's network namespace.
pub(super) fn unix_peer(inode: u64) -> Option<u64> {
    let request = unix::UnixRequest {
        state_flags: unix::StateFlags::all(),
        inode: inode.try_into().ok()?,
        show_flags: unix::ShowFlags::PEER,
        cookie: [u8::MAX; 8],
    };
    let find = move || {
        let mut peer = None;
        query(SockDiagMessage::UnixRequest(request.clone()), 0, |answer| {
            if let SockDiagMessage::UnixResponse(socket) = answer {
                peer = socket.peer();
            }
        })?;
        Ok(peer)
    };
    guarded(Lock::Sockets, find).ok()?.map(u64::from)
}

/// Fails if the kernel does not give this process the byte counts of TCP sockets.
pub fn check_socket_counters() -> io::Result<()> {
    guarded(Lock::Sockets, TcpTable::read).map(drop)
}

/// Sends the kernel one request, and passes on each answer.
fn query(request: SockDiagMessage, flags: u16, mut take: impl FnMut(SockDiagMessage)) -> io::Result<()> {
    let (family, protocol) = (AddressFamily::NETLINK, Some(netlink::SOCK_DIAG));
    let socket = rustix::net::socket_with(family, SocketType::DGRAM, SocketFlags::CLOEXEC, protocol)?;
    let mut header = NetlinkHeader::default();
    header.flags = NLM_F_REQUEST | flags;
    let mut message = NetlinkMessage::new(header, request.into());
    message.finalize();
    let mut buffer = vec![0; 32 << 10];
    message.serialize(&mut buffer[..message.buffer_len()]);
    rustix::net::send(&socket, &buffer[..message.buffer_len()], SendFlags::empty())?;
    loop {
        // The kernel has queued the next part by the time that the call before returns.
        let (length, _) = rustix::net::recv(&socket, &mut buffer[..], RecvFlags::DONTWAIT)?;
        let mut rest = &buffer[..length];
        while !rest.is_empty() {
            let answer = NetlinkMessage::<SockDiagMessage>::deserialize(rest).map_err(io::Error::other)?;
            rest = rest.get((answer.header.length as usize).next_multiple_of(4)..).unwrap_or_default();
            match answer.payload {
                NetlinkPayload::InnerMessage(answer) => take(answer),
                NetlinkPayload::Error(error) => return Err(error.to_io()),
                NetlinkPayload::Done(done) if done.code < 0 => {
                    return Err(io::Error::from_raw_os_error(-done.code));
                }
                _ => return Ok(()),
            }
        }
        if flags & NLM_F_DUMP == 0 {
            return Ok(());
        }
    }
}
